"""The library leaves the caller's threads and logging unchanged, and patches nothing."""

import ast
import json
import subprocess
import sys
from pathlib import Path

import pytest

import csi2q_jax

# Runs in a new interpreter, since pytest has configured logging and imported the modules.
SCRIPT = """
import importlib, json, logging, pkgutil, sys, threading
from concurrent.futures import Executor
import csi2q_jax

def get_logging_state():
    loggers = {name: logging.getLogger(name) for name in ("root", "absl", "csi2q_jax")}
    return logging.root.manager.disable, {
        name: [x.level, x.propagate, x.disabled, repr(x.handlers), repr(x.filters)]
        for name, x in loggers.items()
    }

modules = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(csi2q_jax.__path__, "csi2q_jax.")
]
result = {
    "modules": [module.__name__ for module in modules],
    "threads": [thread.name for thread in threading.enumerate()],
    "executors": [
        name for module in modules for name, x in vars(module).items() if isinstance(x, Executor)
    ],
    "root_handlers": repr(logging.root.handlers),
}
import absl.logging
result["logging_before"] = get_logging_state()
csi2q_jax.Fingerprinter.load(sys.argv[1]).save(sys.argv[2])
result["logging_after"] = get_logging_state()
print(json.dumps(result))
"""


@pytest.fixture(scope="module")
def observations(tmp_path_factory):
    model = Path(__file__).parent / "compatibility/format-1/model.zip"
    command = [sys.executable, "-c", SCRIPT, model, tmp_path_factory.mktemp("saved") / "model"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(result.stdout) | {"stderr": result.stderr}


def test_importing_every_module_starts_no_thread(observations):
    assert {"csi2q_jax.phy.transform", "csi2q_jax.utils.batching"} <= set(observations["modules"])
    assert (observations["threads"], observations["executors"]) == (["MainThread"], [])


def test_importing_loading_and_saving_leave_logging_unchanged(observations):
    assert observations["root_handlers"] == "[]"
    assert observations["logging_after"] == observations["logging_before"]
    assert observations["stderr"] == ""


def test_source_imports_no_mock_library():
    imported = set()
    for path in Path(csi2q_jax.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                imported |= {getattr(node, "module", None), *(x.name for x in node.names)}
    assert "jax" in imported
    assert not imported & {"unittest", "unittest.mock", "mock"}
