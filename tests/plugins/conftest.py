"""The files and commands of docs/extending.md."""

import contextlib
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from csi2q_jax import Fingerprinter
from csi2q_jax.cli import main
from csi2q_jax.registry import import_plugin
from tests.simulated_site import DEVICE_COUNT

PAGE = Path(__file__).parents[2] / "docs" / "extending.md"


def find_code_blocks(heading, language):
    section = PAGE.read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


@pytest.fixture(scope="session")
def page(tmp_path_factory):
    """Writes the page's plugin and config file, and imports the plugin."""
    directory = tmp_path_factory.mktemp("extending")
    plugin_blocks = find_code_blocks("Write a plugin", "python")
    plugin, config = directory / "my_plugin.py", directory / "my_config.py"
    plugin.write_text("\n\n".join(plugin_blocks))
    config.write_text(*find_code_blocks("Use a plugin", "python"))
    import_plugin(str(plugin))
    (script,) = find_code_blocks("Use a plugin", "sh")
    (pyproject,) = find_code_blocks("Distribute a plugin", "toml")
    return SimpleNamespace(
        directory=directory,
        plugin=plugin,
        plugin_blocks=plugin_blocks,
        config=config,
        commands=[shlex.split(line)[1:] for line in script.replace("\\\n", "").splitlines()],
        pyproject=pyproject,
    )


@pytest.fixture(scope="session")
def plugin_run(page, captured_site, tiny_settings):
    """Runs the page's commands. Without residual features, only the transformer can learn."""
    shutil.copytree(captured_site.directory / "train", page.directory / "captures/train")
    for device in range(DEVICE_COUNT):
        captured_site.write_capture(page.directory / f"captures/test/radio{device}/a.pcap", device)
    overrides = {
        name: value
        for name, value in tiny_settings.items()
        if not name.startswith(("simulator.", "model.channels"))
    } | {"model.residual_width": 0, "report": True}
    flags = [f"--config.{name}={value}" for name, value in overrides.items()]
    train_command, evaluate_command = page.commands
    with contextlib.chdir(page.directory):
        assert main(train_command + flags) == 0
        assert main(evaluate_command) == 0
    workdir = page.directory / "runs/a"
    return SimpleNamespace(
        workdir=workdir,
        model_path=workdir / "model",
        model=Fingerprinter.load(workdir / "model"),
        flags=[flag for flag in train_command if flag.startswith("--config.")] + flags,
        test_directory=page.directory / "captures/test",
    )
