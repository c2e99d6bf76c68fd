"""examples/demo.py, on a small version of its config."""

import json
import re
import runpy
from pathlib import Path

import numpy as np

from csi2q_jax import load_folder, read_capture

ROOT = Path(__file__).parents[1]


# These give the array shapes of the `site` fixture. A cable makes the outcome certain.
SIMULATOR = {"devices": 4, "strangers": 2, "models": 2, "days": 5, "places": 2, "frames": 30}
SIMULATOR |= {"channel": "flat", "snr_db": 45.0, "drift": 0.0}
CONFIG = f"""
from csi2q_jax import load_config

def get_config():
    config = load_config("fast", {{"report": False}})
    config.simulator = load_config({str(ROOT / "configs/demo.py")!r}).simulator
    config.simulator.update({SIMULATOR!r})
    return config
"""


def test_the_demo_keeps_another_run_reports_what_watch_prints_and_repeats(tmp_path, capsys):
    config_path, workdir = tmp_path / "config.py", tmp_path / "demo"
    config_path.write_text(CONFIG)
    workdir.mkdir()
    (workdir / "metrics.json").write_text("earlier")
    main = runpy.run_path(str(ROOT / "examples/demo.py"))["main"]

    main(str(workdir), str(config_path))
    output = capsys.readouterr().out
    assert (tmp_path / "demo.1/metrics.json").read_text() == "earlier"
    assert json.loads((workdir / "metrics.json").read_text())["simulated"]
    assert "The devices are simulated" in output
    pattern = r"of (\d) addresses, (\d) were verified as genuine and (\d) raised"
    assert re.findall(pattern, output) == [("4", "4", "0"), ("2", "0", "2"), ("2", "0", "2")]

    test = load_folder(workdir / "captures/test")[0]
    spoofed = read_capture(workdir / "captures/spoofed.npz")
    is_unknown = np.strings.endswith(test.device.astype(str), "unit02")
    assert set(spoofed.mac) == set(test.mac[~is_unknown])
    assert np.isin(spoofed.csi, test.samples[is_unknown]).all()

    main(str(workdir), str(config_path))
    assert output.endswith(capsys.readouterr().out)
    assert not (tmp_path / "demo.2").exists()
