import inspect
import json
import subprocess
import sys

import numpy as np
import pytest
from matplotlib.image import imread
from scipy.io import savemat

from csi2q_jax import Capture, read_capture
from csi2q_jax.captures.summary import summarize_capture
from csi2q_jax.cli import main
from csi2q_jax.reporting.capture_plot import compute_detrended_phase
from experiments.benchmarks.capture_files.builders import (
    MAC_PATTERN,
    SUBCARRIERS,
    channel,
    generate_rayleigh_channels,
    write_nexmon,
)


@pytest.mark.parametrize("name", ["inspect", "check"])
def test_commands_that_only_read_import_no_slow_library(tmp_path, name):
    (tmp_path / "device").mkdir()
    savemat(tmp_path / "device/a.mat", {"csi": channel(SUBCARRIERS)})
    code = "import sys; from csi2q_jax.cli import main; main(); print(*sys.modules)"
    command = [sys.executable, "-c", code, name, str(tmp_path)]
    words = set(subprocess.check_output(command, text=True).split())
    assert "Frames" in words
    assert not words & {"jax", "jaxtyping", "scipy", "matplotlib"}


def test_the_capture_signature_is_available_without_jaxtyping():
    assert "Complex64" in inspect.signature(Capture).parameters["csi"].annotation


def test_inspect_reports_and_plots(tmp_path, capsys):
    csi = channel(SUBCARRIERS, 5, 2) * np.array([1, 1, 0, 1, 1])[:, None, None]
    macs = [MAC_PATTERN] * 4 + ["02:00:00:00:00:02"]
    path = write_nexmon(tmp_path / "a\x1b[2J$^$.pcap", csi, macs, 1.7e9 + np.arange(5))
    assert main(["inspect", str(path), "--plot", str(tmp_path / "plot.png")]) == 0
    output = capsys.readouterr().out
    assert "\x1b" not in output
    assert {
        "Format Nexmon",
        "Receiver Broadcom 43455c0",
        "Antennas 2",
        "Chains AB",
        "Frequency 5180 MHz (channel 36)",
        "Bandwidth 20 MHz",
        "PHY format not recorded",
        "RSSI median -60.0 dBm, from -60.0 to -60.0",
        "Time 4.000 s, from 2023-11-14 22:13:20 UTC",
        "Frames 4",
        f"3 {MAC_PATTERN}",
        "1 all-zero CSI",
    } <= {" ".join(line.split()) for line in output.splitlines()}
    assert imread(tmp_path / "plot.png").std() > 0


def test_a_bad_file_does_not_hide_the_others(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("hello")
    valid = write_nexmon(tmp_path / "good.pcap", channel(SUBCARRIERS))
    assert main(["inspect", str(tmp_path / "notes.txt"), str(valid)]) == 2
    output = capsys.readouterr()
    assert "good.pcap" in output.out
    assert output.err.count("\n") == 1 and "notes.txt: not a CSI capture" in output.err


def test_plot_never_overwrites_a_capture(tmp_path):
    path = write_nexmon(tmp_path / "a.pcap", channel(SUBCARRIERS))
    before = path.read_bytes()
    assert main(["inspect", "--plot", str(path), str(path)]) == 2
    assert path.read_bytes() == before


def test_summary_frames_are_evenly_spaced_in_a_long_capture(tmp_path):
    indices = np.arange(30_000)
    np.save(tmp_path / "long.npy", np.repeat(indices[:, None] + 1j, 52, axis=1).astype("c8"))
    summary = summarize_capture(tmp_path / "long.npy")
    np.testing.assert_array_equal(summary.sample_csi[:, 0].real, indices[::8])
    assert summary.transmitters == {"": 30_000}


def test_plotted_phase_ignores_timing():
    phases = [
        compute_detrended_phase(channel(SUBCARRIERS, slope=slope)[:, 0]) for slope in (0, 2.0)
    ]
    np.testing.assert_allclose(*phases, atol=1e-9)


def test_json_describes_every_capture_in_a_directory(tmp_path, capsys):
    first = write_nexmon(tmp_path / "a/first.pcap", generate_rayleigh_channels(201, 1, snr_db=20))
    write_nexmon(tmp_path / "b/second.pcap", channel(SUBCARRIERS), header="2018")
    (tmp_path / "broken.pcap").write_text("not a capture")
    (tmp_path / "notes.txt").write_text("not a capture")
    assert main(["inspect", "--json", str(tmp_path)]) == 2
    output = capsys.readouterr()
    assert "NaN" not in output.out and "notes.txt, which is not a capture" in output.err
    documents = json.loads(output.out)
    assert [document["kind"] for document in documents] == ["capture", "capture", "error"]
    expected = {
        "path": str(first),
        "frames": 201,
        "frequency_mhz": {"5180": 201},
        "bandwidth_mhz": {"20": 201},
        "phy_format": {},
        "transmitters": {MAC_PATTERN: 201},
    }
    assert expected.items() <= documents[0].items()
    expected_snr = np.percentile(read_capture(first).snr_db, [0, 50, 100])
    np.testing.assert_allclose(list(documents[0]["snr_db"].values()), expected_snr, atol=0.051)
    assert (documents[1]["rssi_dbm"], documents[1]["frequency_mhz"]) == (None, {})


def test_a_directory_without_captures_is_an_error(tmp_path, capsys):
    assert main(["inspect", str(tmp_path)]) == 2
    assert "contains no capture" in capsys.readouterr().err


def test_json_gives_a_model_header_without_checksums(shared_data, capsys):
    assert main(["inspect", "--json", str(shared_data / "format-1/moved-default.zip")]) == 0
    output = capsys.readouterr().out
    assert "checksum" not in output
    assert "microwave" in json.loads(output)[0]["devices"]
