import subprocess
import sys
import threading

import pytest

from csi2q_jax import Fingerprinter
from tests.watching.live import LiveWatch


@pytest.fixture
def watch(site, monkeypatch, capsys):
    """Runs `csi2q watch` in this process, without loading the site's model again."""
    load_model = Fingerprinter.load
    monkeypatch.setattr(
        Fingerprinter, "load", lambda x: site.model if x == str(site.model_path) else load_model(x)
    )
    return LiveWatch(site, monkeypatch, capsys)


@pytest.fixture
def start_watch(site):
    """Starts `csi2q watch` in a subprocess, which is killed after a timeout."""
    processes = []

    def start_process(*arguments, **streams):
        code = "import sys; from csi2q_jax.cli import main; sys.exit(main())"
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | streams
        process = subprocess.Popen(
            [sys.executable, "-c", code, "watch", site.model_path, *arguments], **streams
        )
        processes.append((process, threading.Timer(120, process.kill)))
        processes[-1][1].start()
        return process

    yield start_process
    for process, timer in processes:
        timer.cancel()
        with process:
            process.kill()
