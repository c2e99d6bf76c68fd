import json
import os
import pickle
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import sigmf
from scipy.io import savemat

from csi2q_jax.captures.formats.iq import exclude_sigmf_datasets, read_recording, read_recordings
from csi2q_jax.captures.formats.iq_packets import read_packets, read_pickle
from csi2q_jax.captures.formats.pickles import load_pickle
from csi2q_jax.errors import InputError
from csi2q_jax.phy.receiver import estimate_carrier_offset
from tests.captures.iq_files import build_compact_wisig, convert_to_int16, write_cells, write_sigmf
from tests.phy.waveforms import PREAMBLE, compute_correlation, make_recording

STARTS = [100, 900, 2000]
SIGNAL = make_recording(STARTS, 3000)


def read_start_indices(path, sample_rate=None):
    (preambles,) = read_recordings(path, sample_rate).values()
    return np.round(preambles.time * 20e6).astype(int).tolist()


@pytest.mark.parametrize("name", ["a.ci16", "a.CF32", "short.dat", "float.dat", "a.npy"])
def test_raw_recordings_of_either_type(tmp_path, name):
    path = tmp_path / name
    if name == "a.npy":
        np.save(path, SIGNAL.astype(">c16")[:, None])
    else:
        data = convert_to_int16(SIGNAL) if name in ("a.ci16", "short.dat") else SIGNAL
        path.write_bytes(data.tobytes()[:-3])
    samples, _ = read_recording(path)
    np.testing.assert_allclose(samples, [SIGNAL[s : s + 320] for s in STARTS], atol=1e-4)


@pytest.mark.parametrize("datatype", ["cf32_le", "ci16_le", "ci16_be"])
def test_sigmf_gives_its_own_rate_and_type(tmp_path, datatype):
    path = write_sigmf(tmp_path / "a", make_recording(STARTS, 3000, up=5, down=4), 25e6, datatype)
    assert read_start_indices(path) == STARTS
    sigmf.fromfile(path).archive(tmp_path / "b.sigmf")
    assert read_start_indices(tmp_path / "b.sigmf") == STARTS
    data = path.with_suffix(".sigmf-data")
    data.write_bytes(data.read_bytes()[:-1003])
    assert read_start_indices(path) == STARTS


def write_nonconforming_dataset(stem, signal):
    """Writes a recording whose `core:dataset` is a .bin file with a header and a trailer."""
    path = write_sigmf(stem, signal, 20e6)
    path.with_suffix(".sigmf-data").unlink()
    path.with_suffix(".bin").write_bytes(b"\xff" * 44 + signal.tobytes() + b"\xff" * 16)
    metadata = json.loads(path.read_text())
    metadata["global"] |= {"core:dataset": f"{stem.name}.bin", "core:trailing_bytes": 16}
    metadata["captures"][0]["core:header_bytes"] = 44
    path.write_text(json.dumps(metadata))
    return path


def write_archive(path, directory):
    files = sorted(file for file in directory.rglob("*") if file.is_file())
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for file in files:
                archive.write(file, file.relative_to(directory))
    else:
        with tarfile.open(path, "w:" + path.suffix[1:].removeprefix("sigmf")) as archive:
            for file in files:
                archive.add(file, file.relative_to(directory))
    return path


def test_sigmf_datasets_are_not_listed_as_recordings(tmp_path):
    expected = [
        write_nonconforming_dataset(tmp_path / "a", SIGNAL),
        write_sigmf(tmp_path / "b", SIGNAL, 20e6),
        tmp_path / "c.bin",
    ]
    SIGNAL.tofile(expected[-1])
    assert exclude_sigmf_datasets(sorted(tmp_path.iterdir())) == expected
    assert [read_start_indices(path) for path in expected] == [STARTS] * 3
    with pytest.raises(InputError, match="sigmf-meta file is missing"):
        exclude_sigmf_datasets([tmp_path / "b.sigmf-data"])


@pytest.mark.parametrize("suffix", [".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip"])
def test_every_recording_of_an_archive_is_read(tmp_path, suffix):
    directory = tmp_path / "recordings"
    write_sigmf(directory / "a/a", make_recording([300], 2000, up=5, down=4), 25e6, "ci16_le")
    write_nonconforming_dataset(directory / "b/b", SIGNAL)
    recordings = read_recordings(write_archive(tmp_path / f"both{suffix}", directory))
    indices = {name: np.round(time * 20e6).tolist() for name, (_, time) in recordings.items()}
    assert indices == {"a/a": [300], "b/b": STARTS}
    (directory / "b/b.bin").unlink()
    with pytest.raises(InputError, match=r"b/b\.sigmf-meta.*b\.bin is missing"):
        read_recordings(write_archive(tmp_path / f"both{suffix}", directory))


def test_an_archive_beyond_the_decompression_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("csi2q_jax.captures.formats.loading.MAX_DECOMPRESSED_BYTES", 50_000)
    write_sigmf(tmp_path / "recordings/a", np.pad(SIGNAL, (0, 100_000)), 20e6)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_recordings(write_archive(tmp_path / "a.sigmf.gz", tmp_path / "recordings"))
    path = write_archive(tmp_path / "a.sigmf", tmp_path / "recordings")
    assert read_start_indices(path) == STARTS


@pytest.mark.parametrize(("up", "down"), [(1, 1), (5, 4), (192, 125)])
def test_no_preamble_is_lost_or_duplicated_between_blocks(tmp_path, monkeypatch, up, down):
    monkeypatch.setattr("csi2q_jax.captures.formats.iq._BLOCK_LENGTH", 2048)
    expected = list(range(50, 60000, 683))
    make_recording(expected, 61000, up=up, down=down).tofile(tmp_path / "a.cf32")
    assert read_start_indices(tmp_path / "a.cf32", 20e6 * up / down) == expected
    samples, _ = read_recording(tmp_path / "a.cf32", 20e6 * up / down)
    assert compute_correlation(samples, PREAMBLE).min() > 0.99


def test_memory_does_not_grow_with_the_recording(tmp_path):
    path = tmp_path / "long.cf32"
    SIGNAL.tofile(path)
    os.truncate(path, 100_000_000)
    tracemalloc.start()
    assert read_start_indices(path) == STARTS
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6


def test_a_preamble_truncated_at_either_end_is_dropped(tmp_path):
    SIGNAL[105:2315].tofile(tmp_path / "a.cf32")
    assert read_start_indices(tmp_path / "a.cf32") == [795]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.ci16", b"", "no samples"),
        ("a.dat", b"some notes " * 500, "no 802.11 OFDM preamble"),
        ("a.cf32", np.append(SIGNAL, np.complex64("nan")).tobytes(), "NaN"),
        ("a.cf32", make_recording(STARTS, 3000, up=5, down=4).tobytes(), "Check the sample rate"),
        ("a.npy", b"junk", "cannot be read"),
        ("a.sigmf-meta", b"{", "cannot be read"),
        ("a.sigmf-meta", json.dumps({"global": {"core:datatype": "cf32_le"}}).encode(), "missing"),
    ],
    ids=range(7),
)
def test_bad_recordings_name_the_file_and_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        read_recording(tmp_path / name)


def test_a_rate_in_megahertz_is_rejected(tmp_path):
    with pytest.raises(InputError, match="samples per second"):
        read_recording(write_sigmf(tmp_path / "a", SIGNAL, 20))


@pytest.mark.parametrize(("rate", "count"), [(6, 20), (24, 19), (48, 17)])
def test_real_cabled_recordings(shared_data, rate, count):
    samples, _ = read_recording(shared_data / f"iq/cabled-{rate}mbps.ci16")
    assert len(samples) == count
    np.testing.assert_allclose(estimate_carrier_offset(samples) * 20e6, -35e3, atol=2e3)


def test_the_real_radiated_recording_against_a_plain_correlator(shared_data):
    """Its idle periods were removed, along with the L-STF of five of its 24 packets."""
    path = shared_data / "iq/radiated-26mbps.ci16"
    signal = np.fromfile(path, "<i2").astype(float).view(complex)
    windows = np.lib.stride_tricks.sliding_window_view(signal, 320)
    match = compute_correlation(windows[:, 192:], PREAMBLE[192:])
    repeats = compute_correlation(windows[:, 192:256], windows[:, 256:]) > 0.8
    peaks = np.flatnonzero(repeats & (match > 0.5))
    peaks = np.array([p for p in peaks if match[p] == match[max(p - 99, 0) : p + 99].max()])
    short = compute_correlation(windows[peaks, :144], windows[peaks, 16:160])
    assert len(peaks) == 24
    assert np.sum(short < 0.3) == 5
    assert read_start_indices(path) == peaks[short >= 0.3].tolist()


def test_packet_files_give_one_preamble_per_packet(tmp_path):
    packets = [make_recording([start], 1500, up=5, down=4) for start in (0, 40, 300)]
    packets += [packets[0][10:], packets[0][:400], make_recording([0, 660], 1500, up=5, down=4)]
    unusable = [packets[0][:300], packets[0][100:], make_recording([], 500), np.zeros(0)]
    samples = read_packets(write_cells(tmp_path / "a.mat", unusable + packets))
    assert len(samples) == len(packets)
    assert compute_correlation(samples, PREAMBLE).min() > 0.98
    assert len(read_packets(tmp_path / "a.mat", limit=2)) == 2


@pytest.mark.parametrize(
    ("cells", "cause"), [([np.ones(500)], "float64"), ([np.full(500, np.nan + 0j)], "NaN")]
)
def test_bad_packets_are_rejected(tmp_path, cells, cause):
    with pytest.raises(InputError, match=cause):
        read_packets(write_cells(tmp_path / "a.mat", cells))
    savemat(tmp_path / "b.mat", {"other": 1})
    with pytest.raises(InputError, match="packet_log"):
        read_packets(tmp_path / "b.mat")


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_pickled_arrays_round_trip(tmp_path, protocol):
    array_3d = np.arange(24.0).reshape(2, 3, 4)
    arrays = [
        array_3d,
        array_3d.T,
        array_3d.astype(">i2"),
        np.array(["a", "bé"]),
        np.zeros((0, 2)),
        np.int8(3),
    ]
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(arrays, protocol))
    for loaded, array in zip(load_pickle(tmp_path / "a.pkl"), arrays, strict=True):
        np.testing.assert_array_equal(loaded, array)


def test_a_pickle_cannot_run_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for content in DirectoryCreator(), np.array([DirectoryCreator()]):
        (tmp_path / "a.pkl").write_bytes(pickle.dumps({"data": content}))
        with pytest.raises(InputError, match=r"a\.pkl.*it holds"):
            read_pickle(tmp_path / "a.pkl")
    assert not (tmp_path / "made").exists()


def test_the_authors_pickles(tmp_path):
    data = np.random.default_rng(0).normal(size=(3, 320, 2))
    layouts = {"data": [data[:2], data[2:]], "node_list": [1, 2]}
    for content in layouts, {"data": data, "labels": np.array([[1.0], [1.0], [2.0]])}:
        (tmp_path / "a.pkl").write_bytes(pickle.dumps(content))
        first, second = read_pickle(tmp_path / "a.pkl")
        assert (first.device, second.device) == ("1", "2")
        np.testing.assert_allclose(first.samples, data[:2] @ [1, 1j], rtol=1e-6)


@pytest.mark.parametrize("kind", ["pickle", "sigmf", "archive", "npy"])
def test_mutated_files_give_frames_or_an_input_error(tmp_path, kind):
    if kind == "pickle":
        path, read = tmp_path / "a.pkl", read_pickle
        path.write_bytes(pickle.dumps(build_compact_wisig(packets=1), 3))
    elif kind == "sigmf":
        path, read = write_sigmf(tmp_path / "a", SIGNAL, 20e6), read_recording
    elif kind == "archive":
        write_sigmf(tmp_path / "recordings/a", SIGNAL, 20e6)
        path, read = (
            write_archive(tmp_path / "a.sigmf.gz", tmp_path / "recordings"),
            read_recordings,
        )
    else:
        path, read = tmp_path / "a.npy", read_recording
        np.save(path, SIGNAL)
    content, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    for trial in range(300):
        mutant = bytearray(content[: rng.integers(len(content))] if trial % 4 == 0 else content)
        for _ in range(2 if mutant else 0):
            mutant[rng.integers(min(len(mutant), 400))] = rng.integers(256)
        path.write_bytes(mutant)
        try:
            result = read(path)
        except InputError as error:
            assert path.name in str(error)
            rejected_count += 1
        else:
            parts = result if kind == "pickle" else [result[""] if kind == "archive" else result]
            assert all(np.isfinite(part.samples).all() for part in parts)
    assert rejected_count > 50
