import json
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.io
from scipy.io import loadmat, savemat

from csi2q_jax import InputError, read_capture
from csi2q_jax.captures import UnknownFormatError
from csi2q_jax.captures.formats.matlab import load_mat
from experiments.benchmarks.capture_files.builders import MAC_PATTERN, SUBCARRIERS, channel

CSI = channel(SUBCARRIERS, 6, 2).astype(np.complex64)


def make_cells(values):
    array = np.empty((1, len(values)), object)
    for index, value in enumerate(values):
        array[0, index] = value
    return array


def save_mat73(path, variables):
    """The layout of MATLAB's `save -v7.3`."""

    def store_dataset(file, name, value):
        if value.dtype == object:
            references = [
                store_dataset(file, f"#refs#/{name}{i}", cell).ref
                for i, cell in enumerate(value.T.flat)
            ]
            value = np.array(references, h5py.ref_dtype).reshape(value.T.shape).T
        elif value.dtype.kind == "c":
            value = np.rec.fromarrays([value.real, value.imag], names="real,imag")
        elif value.dtype.kind == "U":
            file[name] = np.array([[ord(c) for c in row] for row in value], "u2").T
            file[name].attrs["MATLAB_class"] = np.bytes_("char")
            return file[name]
        return file.create_dataset(name, data=value.T, dtype=value.dtype)

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            store_dataset(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM")


def save_npz(path, variables):
    with path.open("wb") as file:
        np.savez_compressed(file, **variables)


def save_npy(path, variables):
    with path.open("wb") as file:
        np.save(file, variables["csi"])


def save_mat7(path, variables):
    savemat(path, variables, appendmat=False, do_compression=True)


def save_mat5(path, variables):
    savemat(path, variables, appendmat=False)


MATLAB = [save_mat5, save_mat7, save_mat73]
SAVERS = [save_npy, save_npz, *MATLAB]


def save_and_read(tmp_path, save, **variables):
    save(tmp_path / "array", variables)
    return read_capture(tmp_path / "array")


@pytest.mark.parametrize("save", SAVERS)
def test_shapes(tmp_path, save):
    for array, expected in [
        (CSI, CSI),
        (CSI.T, CSI),
        (CSI[:, 0].astype(complex), CSI[:, :1]),
        (CSI[:, 0].T, CSI[:, :1]),
        (CSI.swapaxes(1, 2), CSI),
        (CSI[:, :, None], CSI),
        (CSI[0, 0], CSI[:1, :1]),
        (np.stack([CSI.real, CSI.imag], -1), CSI),
    ]:
        capture = save_and_read(tmp_path, save, csi=array)
        np.testing.assert_array_equal(capture.csi, expected)
        assert (capture.receiver, set(capture.mac)) == ("array", {""})


@pytest.mark.parametrize("save", SAVERS[1:])
def test_macs_and_times_follow_their_frames(tmp_path, save):
    csi = CSI * np.array([1, 0, 1, 1, 1, 0])[:, None, None]
    macs = np.array(["AA-BB-CC-00-11-22", MAC_PATTERN] * 3)
    capture = save_and_read(tmp_path, save, H=csi, mac=macs, time=np.arange(6.0))
    assert capture.mac.tolist() == ["aa:bb:cc:00:11:22"] * 2 + [MAC_PATTERN, "aa:bb:cc:00:11:22"]
    assert capture.time.tolist() == [0, 2, 3, 4]
    assert capture.skipped == {"all-zero CSI": 2}


@pytest.mark.parametrize("save", MATLAB)
def test_one_cell_per_frame(tmp_path, save):
    capture = save_and_read(tmp_path, save, csi_log=make_cells([frame[:1].T for frame in CSI]))
    np.testing.assert_array_equal(capture.csi, CSI[:, :1])
    assert load_mat(tmp_path / "array")["csi_log"].shape == (1, 6)


def assert_arrays_equal(actual, expected):
    assert actual.shape == expected.shape
    if actual.dtype == object:
        for actual_cell, expected_cell in zip(actual.flat, expected.flat, strict=True):
            assert_arrays_equal(actual_cell, expected_cell)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_files_that_matlab_wrote_are_read_as_scipy_reads_them():
    """SciPy ships files from MATLAB 5 to 7.4, on machines of both byte orders."""
    directory = Path(scipy.io.matlab.__file__).parent / "tests/data"
    kinds = "3dmatrix", "cell", "cellnest", "complex", "double", "emptycell", "multi", "matrix"
    kinds += "minus", "onechar", "scalarcell", "string", "stringarray", "unicode"
    paths = [path for kind in kinds for path in directory.glob(f"test{kind}_[5-7]*.mat")]
    if not paths:
        pytest.skip("this build of SciPy has no test files")
    for path in paths:
        actual = load_mat(path)
        expected = {name: value for name, value in loadmat(path).items() if name[:2] != "__"}
        assert actual.keys() == expected.keys()
        for name in expected:
            assert_arrays_equal(actual[name], expected[name])


@pytest.mark.parametrize("cell_index", [0, 1, 4])
@pytest.mark.parametrize("part_index", [0, 1])
def test_a_corrupt_type_in_any_cell_is_refused(tmp_path, cell_index, part_index):
    path, cells = tmp_path / "cells.mat", np.empty(5, object)
    cells[:] = list(CSI[:5, 0].astype(complex))
    scipy.io.savemat(path, {"csi": cells})
    tag = np.array([9, 8 * 52], "<u4").tobytes()
    pieces = path.read_bytes().split(tag)
    split_index = 2 * cell_index + part_index + 1
    path.write_bytes(
        tag.join(pieces[:split_index]) + b"c" + tag[1:] + tag.join(pieces[split_index:])
    )
    with pytest.raises(InputError, match="invalid type or size"):
        read_capture(path)


def test_cells_of_one_size_keep_their_shapes_and_types(tmp_path):
    block = CSI[0].astype(complex)
    values = [block, 2 * block, 3 * block, np.zeros((0, 0)), block, block.T, CSI[0], CSI[1], CSI[2]]
    save_mat5(tmp_path / "a", {"log": make_cells(values)})
    for cell, value in zip(load_mat(tmp_path / "a")["log"].flat, values, strict=True):
        np.testing.assert_array_equal(cell, value, strict=True)


@pytest.mark.parametrize("save", MATLAB[:2])
def test_other_matlab_classes_are_ignored(tmp_path, save):
    capture = save_and_read(tmp_path, save, settings={"gain": 3}, note="caf\u00e9", H=CSI)
    np.testing.assert_array_equal(capture.csi, CSI)


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.ones((6, 60), complex), r"shape \(6, 60\).*named subcarriers"),
        (np.ones((6, 52)), "float64"),
        (np.ones((6, 40, 52), complex), "shape"),
        (np.ones((0, 52), complex), "shape"),
        (np.zeros((6, 52), complex), "all-zero CSI: 6"),
        (CSI * np.array([1, 1, np.nan, 1, 1, 1])[:, None, None], "frame 2 holds NaN"),
    ],
)
def test_bad_arrays(tmp_path, save, array, cause):
    with pytest.raises(InputError, match=f"array: .*{cause}"):
        save_and_read(tmp_path, save, csi=array)


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"a": CSI, "b": CSI}, "cannot tell which"),
        ({"csi": CSI, "mac": np.array(["router"])}, "not a MAC"),
        ({"csi": CSI, "time": np.arange(4)}, "4 values for 6 frames"),
        ({"csi": CSI, "rssi": np.array(["loud"])}, "rssi must hold real numbers"),
        ({"csi": CSI, "phy_format": np.array(["n"])}, "phy_format must be"),
        ({"csi": CSI, "subcarriers": np.arange(52)}, "counted from 0 at the center"),
    ],
)
def test_invalid_metadata_variables(tmp_path, variables, cause):
    with pytest.raises(InputError, match=cause):
        save_and_read(tmp_path, save_npz, **variables)


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("save", [save_npy, save_npz])
def test_pickled_objects_are_not_run(tmp_path, save):
    with pytest.raises(InputError, match="objects"):
        save_and_read(tmp_path, save, csi=np.array([FileCreator(tmp_path / "ran")]))
    assert not (tmp_path / "ran").exists()


def test_a_declared_shape_allocates_nothing(tmp_path):
    header = {"descr": "<c8", "fortran_order": False, "shape": (10**10, 52)}
    with (
        zipfile.ZipFile(tmp_path / "big.npz", "w") as archive,
        archive.open("csi.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="declares more bytes"):
        read_capture(tmp_path / "big.npz")


def test_another_kind_of_archive_is_no_capture(tmp_path):
    with zipfile.ZipFile(tmp_path / "notes.xlsx", "w") as archive:
        archive.writestr("sheet.xml", "")
    with pytest.raises(UnknownFormatError):
        read_capture(tmp_path / "notes.xlsx")


@pytest.mark.parametrize("save", SAVERS[:-1])
def test_truncated_and_mutated_files_give_frames_or_an_input_error(tmp_path, save):
    path, rng = tmp_path / "array", np.random.default_rng(0)
    save(
        path,
        {"csi": make_cells(list(CSI)) if save in MATLAB else CSI, "mac": np.array([MAC_PATTERN])},
    )
    content = np.frombuffer(path.read_bytes(), np.uint8)
    for trial in range(200):
        mutant = content.copy()
        mutant[rng.integers(min(len(content), 300), size=2)] = rng.integers(256, size=2)
        path.write_bytes(mutant if trial % 4 else content[: rng.integers(len(content))])
        try:
            assert np.isfinite(read_capture(path).csi).all()
        except InputError as error:
            assert str(path) in str(error)


def test_values_whose_squares_overflow_or_underflow_are_kept(tmp_path):
    csi = np.array([1e30, 0, 1e-30j], np.complex64)[:, None].repeat(52, axis=1)
    np.save(tmp_path / "extreme.npy", csi)
    capture = read_capture(tmp_path / "extreme.npy")
    np.testing.assert_array_equal(capture.csi[:, 0], csi[::2])
    assert capture.skipped == {"all-zero CSI": 1}


@pytest.mark.parametrize("save", SAVERS[1:])
def test_radio_metadata(tmp_path, save):
    rssi = np.array([-40, np.nan, -42, -43, -44, -45])
    capture = save_and_read(tmp_path, save, H=CSI, rssi=rssi, channel=np.array([36]))
    np.testing.assert_array_equal(capture.rssi_dbm, rssi)
    assert set(capture.frequency_mhz) == {5180}
    fields = {
        "rssi_dbm": rssi,
        "frequency_mhz": np.full(6, 5955),
        "bandwidth_mhz": np.array([20, 80] * 3),
        "phy_format": np.array(["HT", "HE"] * 3),
        "receive_chain": np.array(["AB"] * 6),
    }
    capture = save_and_read(tmp_path, save, csi=CSI, **fields)
    for name, expected in fields.items():
        np.testing.assert_array_equal(getattr(capture, name), expected)


def test_rssi_per_antenna_gives_the_strongest(tmp_path):
    rssi = np.tile([-60, -50], (6, 1))
    assert set(save_and_read(tmp_path, save_npz, csi=CSI, rssi=rssi).rssi_dbm) == {-50}


def test_corrupt_mat_headers_are_refused(tmp_path):
    """Some of these files cause a segmentation fault in SciPy."""
    path, rng = tmp_path / "array", np.random.default_rng(0)
    save_mat5(path, {"csi": make_cells([CSI[0, 0, :2], "text", make_cells([1.0])]), "s": {"a": 1}})
    content, rejected_count = np.frombuffer(path.read_bytes(), np.uint8), 0
    for _ in range(500):
        mutant = content.copy()
        mutant[rng.integers(128, len(content), 2)] = rng.choice([0, 1, 8, 14, 15, 19, 127, 255], 2)
        path.write_bytes(mutant)
        try:
            load_mat(path)
        except InputError:
            rejected_count += 1
    assert 100 < rejected_count < 470


@pytest.mark.parametrize("save", [save_npz, save_mat7])
def test_the_decompression_limit(tmp_path, monkeypatch, save):
    monkeypatch.setattr("csi2q_jax.captures.formats.loading.MAX_DECOMPRESSED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="4 MiB, exceeds the limit of 1 MiB"):
        save_and_read(tmp_path, save, csi=np.ones((10_000, 52), np.complex64))


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_compressed_archive_is_read_in_constant_memory(tmp_path, order):
    csi = np.zeros((200_000, 52), np.complex64, order)
    csi[123_456] = CSI[0, 0]
    save_npz(tmp_path / "array", {"csi": csi})
    tracemalloc.start()
    capture = read_capture(tmp_path / "array")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(capture.csi, CSI[:1, :1])
    assert peak_bytes < csi.nbytes / 3


@pytest.mark.parametrize(
    ("save", "function"),
    [(save_npz, "zipfile.ZipExtFile.read"), (save_mat7, "zlib.decompressobj")],
)
def test_a_lack_of_memory_is_not_reported_as_corruption(tmp_path, monkeypatch, save, function):
    def raise_memory_error(*_):
        raise MemoryError

    monkeypatch.setattr(function, raise_memory_error)
    with pytest.raises(InputError, match="not enough memory"):
        save_and_read(tmp_path, save, csi=CSI)


def test_the_reported_vht80_export(shared_data):
    path = shared_data / "reported/array-tones-a.npy"
    expected = json.loads((shared_data / "reported/expected.json").read_text())[path.name]
    capture = read_capture(path)
    assert (len(capture), SUBCARRIERS[~capture.measured].tolist()) == (expected["frames"], [-7, 21])
    indices = np.setdiff1d(np.arange(-122, -69), [-103, -75]) + 96
    columns = np.load(path)[:, : len(indices)][:, indices != 0]
    np.testing.assert_array_equal(capture.csi[:, 0, capture.measured], columns)
