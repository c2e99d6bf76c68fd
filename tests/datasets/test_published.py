import subprocess
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds

from csi2q_jax import load_config
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.builders import authors, public, simulated, smorffi, wisig
from csi2q_jax.datasets.published import DATASETS, load_dataset
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.errors import InputError
from csi2q_jax.phy.detection import find_preambles
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.phy.receiver import WINDOW_BACKOFF
from csi2q_jax.training.data import load_auxiliary, load_task
from experiments.framework.protocols import resolve_protocol
from tests.captures.iq_files import write_cells
from tests.phy.waveforms import PREAMBLE, compute_correlation, make_noise, make_recording

pytestmark = pytest.mark.usefixtures("forbid_network_access")


def test_the_names_are_those_of_the_builders():
    names = set()
    for module in authors, public, simulated, smorffi, wisig:
        for name, builder in vars(module).items():
            if getattr(builder, "__module__", "") == module.__name__ and name[0].isupper():
                names |= {builder.name, *(f"{builder.name}/{c}" for c in builder.builder_configs)}
    assert names == set(DATASETS)
    with pytest.raises(InputError, match="Choose from"):
        load_dataset("mnist")


def test_listing_the_names_imports_neither_tfds_nor_jax():
    check = "import sys, csi2q_jax.datasets.published; "
    check += "assert not {'jax', 'tensorflow_datasets'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


LOGGING_CHECK = """
import logging, sys
import absl.logging
from absl import flags
from csi2q_jax.datasets.published import load_dataset

def get_state():
    loggers = logging.root, absl.logging.get_absl_logger()
    settings = [(log.level, [*log.handlers], [*log.filters], log.propagate) for log in loggers]
    return settings, absl.logging.get_verbosity(), flags.FLAGS.is_parsed(), sys.stdout

before = get_state()
assert len(load_dataset("csi2q_lab", data_dir=sys.argv[1])["train"]) == 2
assert get_state() == before, (before, get_state())
"""


def test_loading_leaves_logging_unchanged(tmp_path):
    """Runs in a subprocess, because pytest installs root handlers. Uses the default manual_dir."""
    frames = make_noise(np.random.default_rng(0), 2, 320).astype(np.complex64)
    write_cells(tmp_path / "downloads/manual/IN_lab/packets_sltf_eq/router.mat", frames)
    subprocess.run([sys.executable, "-c", LOGGING_CHECK, tmp_path], check=True)


def test_simulated_sets_round_trip_exactly(load, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(simulated, "DEVICE_COUNT", 2)
    splits = load("simulated_csi/mmse")
    direct = simulated_csi(0, devices=2, places=10, frames=30, estimator="mmse")
    expected = direct[np.isin(direct.capture, splits["test"].capture)]
    assert (len(splits["train"]), len(splits["test"])) == (480, 120)
    for field in "samples", "device", "capture", "mac", "time", "receiver", "measured":
        np.testing.assert_array_equal(getattr(splits["test"], field), getattr(expected, field))
    assert load("simulated_iq")["train"].samples.shape == (600, 1, 320)
    assert capsys.readouterr().out == ""
    assert "tensorflow" not in sys.modules
    source = tfds.builder_from_directory(tmp_path / "tfds/simulated_iq/1.0.0").as_data_source()
    assert source["train"][0]["samples"].shape == (30, 1, 320, 2)


def test_wisig_keeps_the_transmitters_common_to_all_receivers(load, monkeypatch, tmp_path):
    with pytest.raises(InputError, match=r"manual/wisig.*wisig-process-raw"):
        load("wisig_iq")
    packet = make_recording([10], 700, up=5, down=4, taps=(1, 0.5))
    counts = {"a": [3, 0, 0, 3], "b": [3, 3, 2, 3], "c": [4, 3, 3, 3]}
    for receiver, by_node in counts.items():
        for node, count in enumerate(by_node):
            path = f"manual/wisig/day1/packets/{receiver}/packets_1-{node}.mat"
            write_cells(tmp_path / path, [packet] * count)
    with pytest.raises(InputError, match="85 transmitters"):
        load("wisig_iq/paper")
    for name, value in {"TRANSMITTER_COUNT": 3, "RECEIVER_COUNT": 2, "PACKET_COUNT": 3}.items():
        monkeypatch.setattr(wisig, name, value)
    frames = load("wisig_iq/paper_equalised")["train"]
    assert (len(frames), frames.names) == (18, ("1-0", "1-1", "1-3"))
    assert compute_correlation(frames.samples, PREAMBLE).min() > 0.995
    assert load("wisig_csi/all")["train"].samples.shape == (30, 1, 52)


def test_the_authors_frames_pass_unchanged(load, tmp_path):
    frames = make_noise(np.random.default_rng(0), 4, 320).astype(np.complex64)
    root = tmp_path / "manual/In_Lab/packets_sltf_eq"
    write_cells(root / "day1/packets_1-1.mat", frames[:2])
    write_cells(root / "day2/packets_1-1.mat", frames[2:3])
    write_cells(root / "router.mat", frames[3:], "csi_all")
    loaded = load("csi2q_lab")["train"]
    np.testing.assert_array_equal(loaded.samples[:, 0], frames)
    assert (loaded.names, loaded.is_csi) == (("1-1", "router"), False)
    with pytest.raises(InputError, match="PhyGroup"):
        load("csi2q_lab/no_cim")


def write_smorffi_table(path, mac, rows, header="Device Number,MAC_address,preamble"):
    """NumPy's own text is multiline, and pads the real parts with spaces."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join([header, *(f'1,{mac},"{row}"' for row in rows)]), "utf-8-sig")


def test_smorffi_rows_are_aligned_and_give_their_channel(load, tmp_path, capsys):
    root, taps = tmp_path / "manual/SMoRFFI", (1, 0, 0.5j)
    preamble = np.convolve(np.r_[PREAMBLE, 0], taps)
    row = preamble[33:321].round(5)
    write_smorffi_table(root / "a.csv", "02:00:00:00:00:0A", [row, row[:100], "[1+xj]", 2 * row])
    write_smorffi_table(root / "b.csv", "02:00:00:00:00:0b", [row], "Device,78:21:84,preamble")
    write_smorffi_table(root / "features.csv", "02:00:00:00:00:0c", [1.5], "Device,MAC,CFO")
    iq = load("smorffi_iq")["train"]
    messages = capsys.readouterr().err
    assert "Skipped 2 incomplete rows of 'a.csv'" in messages
    assert "Skipped 'features.csv'" in messages
    assert iq.device.tolist() == ["02:00:00:00:00:0a"] * 2 + ["02:00:00:00:00:0b"]
    np.testing.assert_allclose(iq.samples[0, 0], np.r_[np.zeros(33), preamble[33:320]], atol=1e-5)
    response = np.fft.fft(np.r_[np.zeros(WINDOW_BACKOFF), taps], 64)[SUBCARRIERS]
    assert compute_correlation(load("smorffi_csi")["train"].samples, response).min() > 0.9999


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b\n1,2", "no CSV file has a 'preamble' column"),
        (b'n,mac,preamble\n1,02:00:00:00:00:01,"[1+2j]"\n1', "a.csv: expected rows of one MAC"),
        ("n,mac,preamble".encode("utf-16"), "a.csv: it is not a UTF-8 CSV file"),
        (b"n,mac,preamble\n1,02:00:00:00:00:01," + b"nan+0j" * 288, "a.csv: some samples are NaN"),
    ],
)
def test_invalid_smorffi_files_are_explained(load, tmp_path, content, message):
    (tmp_path / "manual/smorffi").mkdir(parents=True)
    (tmp_path / "manual/smorffi/a.csv").write_bytes(content)
    with pytest.raises(InputError, match=message):
        load("smorffi_iq")


def test_real_smorffi_rows_serve_as_auxiliary_iq_and_as_csi(shared_data, tmp_path):
    overrides = resolve_protocol("smorffi_csi").overrides | {
        "auxiliary.dataset": "smorffi_iq",
        "data.dataset_dir": tmp_path,
        "data.manual_dir": shared_data / "iq",
    }
    config = load_config("fast", overrides)
    task, iq = load_task(config), load_auxiliary(parse_settings(config))
    assert (len(task.enrolled) + len(task.test), task.test.is_csi) == (180, True)
    assert (iq.samples.shape, iq.names) == ((180, 1, 320), task.enrolled.names)
    # The detector for continuous recordings gives the timing independently.
    signal = np.pad(iq.samples[:, 0], [(0, 0), (340, 340)]).ravel()
    timing_errors = find_preambles(signal) % 1000 - 340
    assert len(timing_errors) == 180 and np.abs(timing_errors).max() <= 1
    assert np.mean(timing_errors == 0) > 0.9
