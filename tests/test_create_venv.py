"""The script with which `make` creates .venv, on a PATH of mock executables."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts/create_venv.sh"
SUCCEED, FAIL = 'echo "${0##*/} $*" >> calls', "echo cause >&2; exit 1"
UV_CALL = "uv run --no-project --python 3.14 python -m venv .venv"


def run_script(directory, executables, python="python3.14"):
    (directory / "mkdir").symlink_to(shutil.which("mkdir"))
    for name, code in executables.items():
        (path := directory / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{code}\n")
        path.chmod(0o755)
    command, environment = ["/bin/sh", SCRIPT, python, "3.14"], {"PATH": str(directory)}
    return subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("executables", "last_call"),
    [
        ({"python3.14": SUCCEED, "uv": FAIL}, "python3.14 -m venv .venv"),
        ({"python3.14": FAIL, "uv": SUCCEED}, UV_CALL),
        (dict.fromkeys(["python3", ".uv/bin/pip", ".uv/bin/uv"], SUCCEED), UV_CALL),
    ],
)
def test_uv_is_used_only_without_a_working_interpreter(tmp_path, executables, last_call):
    assert run_script(tmp_path, executables).returncode == 0
    assert (tmp_path / "calls").read_text().splitlines()[-1] == last_call


@pytest.mark.parametrize(
    ("executables", "python", "message"),
    [
        ({"uv": FAIL}, "python3.14", "could not get Python 3.14"),
        ({"python3": FAIL}, "python3.14", "could not get Python 3.14"),
        ({"uv": SUCCEED}, "/absent/python", "PYTHON=/absent/python does not run"),
    ],
)
def test_failure_is_reported_in_one_line(tmp_path, executables, python, message):
    result = run_script(tmp_path, executables, python)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and message in line
