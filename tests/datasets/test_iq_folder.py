import pickle

import numpy as np
import pytest

from csi2q_jax.datasets.iq_folder import estimate_csi_frames, load_iq_folder
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SUBCARRIERS
from tests.captures.iq_files import build_compact_wisig, write_cells, write_sigmf
from tests.phy.waveforms import PREAMBLE, compute_correlation, make_recording

TAPS = (1, 0, 0.5j)


@pytest.fixture
def directory(tmp_path):
    write_sigmf(tmp_path / "phone/hall", make_recording([50, 900], 2000, taps=TAPS), 20e6)
    (tmp_path / "lamp/monday").mkdir(parents=True)
    make_recording([70], 1000, taps=TAPS).tofile(tmp_path / "lamp/monday/a.cf32")
    packet = make_recording([20], 900, taps=TAPS, up=5, down=4)
    write_cells(tmp_path / "packets/node1-1/packets_20-7.mat", [packet])
    write_cells(tmp_path / "packets/node1-1/packets_20-8.mat", [])
    for unrelated in "README.md", "lamp/.DS_Store", "lamp/._a.cf32", "phone/notes.txt":
        (tmp_path / unrelated).write_text("not IQ")
    (tmp_path / "lamp/loop").symlink_to(tmp_path)
    return tmp_path


def test_a_mixed_directory_is_labeled_by_subdirectory_or_by_wisigs_names(directory):
    frames = load_iq_folder(directory)
    assert frames.samples.shape == (4, 1, 320)
    assert frames.device.tolist() == ["lamp", "20-7", "phone", "phone"]
    assert len(set(frames.capture)) == 3
    np.testing.assert_allclose(frames.time[2:] * 20e6, [50, 900])


def test_csi_shows_multipath_and_equalization_removes_it(directory):
    csi = estimate_csi_frames(load_iq_folder(directory), "ls")
    assert (
        compute_correlation(abs(csi.samples), abs(np.fft.fft(TAPS, 64)[SUBCARRIERS])).min() > 0.999
    )
    equalized = load_iq_folder(directory, equalise=True)
    assert compute_correlation(equalized.samples, PREAMBLE).min() > 0.995
    with pytest.raises(InputError, match="Set equalise to False"):
        estimate_csi_frames(equalized, "ls")


def test_compact_pickles_are_zero_padded(tmp_path):
    (tmp_path / "ManyTx.pkl").write_bytes(pickle.dumps(build_compact_wisig()))
    frames = load_iq_folder(tmp_path / "ManyTx.pkl")
    assert (len(frames), frames.names, len(set(frames.capture))) == (6, ("1-1", "20-7"), 2)
    assert compute_correlation(frames.samples[..., :205], PREAMBLE[:205]).min() > 0.99
    assert not frames.samples[..., 205:].any()
    np.testing.assert_allclose(load_iq_folder(tmp_path, equalise=True).samples, 2 * frames.samples)
    with pytest.raises(InputError, match="cannot give CSI"):
        estimate_csi_frames(frames, "ls")
    write_sigmf(tmp_path / "phone/a", make_recording([50], 1000), 20e6)
    with pytest.raises(InputError, match="separate directories"):
        load_iq_folder(tmp_path)


def test_invalid_directories_are_explained(tmp_path):
    with pytest.raises(InputError, match="no such directory"):
        load_iq_folder(tmp_path / "absent")
    with pytest.raises(InputError, match="no preambles"):
        load_iq_folder(tmp_path)
    metadata = write_sigmf(tmp_path / "loose", make_recording([50], 1000), 20e6)
    with pytest.raises(InputError, match="which device"):
        load_iq_folder(tmp_path)
    metadata.unlink()
    with pytest.raises(InputError, match="sigmf-meta file is missing"):
        load_iq_folder(tmp_path)


@pytest.mark.parametrize(
    ("directories", "message"),
    [(("train/lamp", "val/lamp"), "holds train/ and val/"), (("lamp", "La mp"), "differ only in")],
)
def test_splits_and_variant_names_are_not_devices(tmp_path, directories, message):
    for name in directories:
        (tmp_path / name).mkdir(parents=True)
        make_recording([70], 1000).tofile(tmp_path / name / "a.cf32")
    with pytest.raises(InputError, match=message):
        load_iq_folder(tmp_path)
