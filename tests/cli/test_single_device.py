"""A model of one device, through every command."""

import csv
import io
import json
import shutil

import numpy as np
import pytest

from csi2q_jax import Fingerprinter, read_capture
from csi2q_jax.cli import main
from tests.simulated_site import DEVICE_COUNT, get_mac, remove_drift_allowance, watch_captures


@pytest.fixture(scope="module")
def project(captured_site, tmp_path_factory):
    """radio0 is enrolled. Every test capture has its address."""
    root = tmp_path_factory.mktemp("single_device")
    shutil.copytree(captured_site.directory / "train/radio0", root / "train/radio0")
    for device in range(DEVICE_COUNT):
        captured_site.write_capture(root / f"test/radio{device}/a.pcap", device)
        captured_site.write_capture(root / f"spoofed/{device}.pcap", device, mac=get_mac(0))
    flags = [f"--config.data.path={root}/train", "--config.train.min_steps=100"]
    assert main(["train", "--workdir", str(root / "run"), *flags]) == 0
    return root


def test_train_reports_expected_rates_and_inspect_shows_the_device(project, run_command):
    expected = json.loads((project / "run/metrics.json").read_text())["expected"]["10"]
    assert expected["far"] <= 0.1 and expected["frr"] < 0.2
    assert (project / "run/report.html").exists()
    assert "radio0" in run_command("inspect", project / "run/model")
    assert json.loads(run_command("check", project / "train", "--json"))["ok"]


def test_identify_accepts_only_the_device(project, run_command):
    captures = sorted(project.glob("spoofed/*"))
    output = run_command("identify", project / "run/model", *captures, "--window", 10)
    devices = np.array([row["device"] for row in csv.DictReader(io.StringIO(output))])
    acceptance_rates = np.mean(devices.reshape(DEVICE_COUNT, -1) == "radio0", axis=1)
    assert acceptance_rates[0] > 0.9 and acceptance_rates[1:].mean() < 0.15


def test_evaluate_separates_the_device_from_the_others(project, run_command):
    output = run_command("evaluate", project / "run/model", project / "test", "--json")
    assert json.loads(output)["windows"]["10"]["auroc"] > 0.95


@pytest.mark.parametrize("device", range(DEVICE_COUNT))
def test_watch_verifies_only_the_device(project, run_command, device):
    output = run_command("watch", project / "run/model", project / f"spoofed/{device}.pcap")
    verdicts = [json.loads(line)["verdict"] for line in output.splitlines()]
    assert set(verdicts) == {"genuine"} if device == 0 else "genuine" not in verdicts
    # Devices 1 to 3 differ from it by no more than a real device drifts.
    assert verdicts[-1] == ("genuine", *["unknown"] * 3, "impostor", "impostor")[device]


@pytest.mark.parametrize("device", range(1, DEVICE_COUNT))
def test_watch_alerts_on_every_other_device_without_the_drift_allowance(project, device):
    model = remove_drift_allowance(Fingerprinter.load(project / "run/model"))
    capture = read_capture(project / f"spoofed/{device}.pcap")
    assert watch_captures(model, capture)[-1].verdict == "impostor"


def test_calibrate_moves_the_thresholds(project, run_command, tmp_path):
    paths = project / "run/model", tmp_path / "strict"
    run_command("calibrate", paths[0], "--false-acceptance-rate", 0.01, "--output", paths[1])
    default, strict = (Fingerprinter.load(path).open_set.thresholds for path in paths)
    assert np.all(strict < default)


def test_enroll_adds_a_second_device(project, captured_site, run_command, tmp_path):
    captures, output_path = captured_site.directory / "train/radio1", tmp_path / "two"
    run_command("enroll", project / "run/model", "--name", "new", captures, "--output", output_path)
    model = Fingerprinter.load(output_path)
    for device, expected in enumerate(["radio0", "new"]):
        assert (
            np.mean(model.identify(captured_site.get_capture(device), 10).device == expected) > 0.9
        )


def test_scorer_that_needs_two_devices_says_so(project, tmp_path, capsys):
    flags = ["--config", "paper", f"--config.data.path={project}/train"]
    assert main(["train", "--workdir", str(tmp_path), *flags]) == 2
    assert "needs two devices or more, and found only radio0" in capsys.readouterr().err
