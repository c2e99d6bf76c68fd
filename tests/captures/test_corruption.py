"""Streams, and files that are compressed, truncated, corrupt or of another format."""

import gzip
import io
import lzma
import pickle
import tracemalloc

import numpy as np
import pytest

from csi2q_jax import InputError, read_capture
from csi2q_jax.captures import StreamDecoder, UnknownFormatError, iter_capture
from csi2q_jax.captures.capture import concatenate_captures
from csi2q_jax.captures.fields import read_field
from csi2q_jax.captures.framing import Framing
from experiments.benchmarks.capture_files import builders as build
from experiments.benchmarks.capture_files.esp32 import build_esp32_log
from experiments.benchmarks.capture_files.picoscenes import binary_examples

pytestmark = pytest.mark.filterwarnings("error")

FRAMES = 20


def build_examples(frames):
    return binary_examples(frames) | {
        "ESP32": build_esp32_log(build.channel(build.SUBCARRIERS, frames))
    }


EXAMPLES, SHORT_EXAMPLES = build_examples(FRAMES), build_examples(4)


def decode_chunks(*chunks):
    decoder = StreamDecoder("source")
    parts = [*map(decoder.feed, chunks), decoder.finish()]
    return concatenate_captures([part for part in parts if part is not None])


@pytest.mark.parametrize("name", EXAMPLES)
def test_chunks_of_any_size_give_the_same_frames(name):
    content = EXAMPLES[name]
    expected = decode_chunks(content)
    assert len(expected) == FRAMES
    boundaries = sorted(
        {*range(40), *np.random.default_rng(0).integers(len(content), size=100).tolist()}
    )
    chunked = decode_chunks(
        *(content[a:b] for a, b in zip(boundaries, [*boundaries[1:], None], strict=True))
    )
    np.testing.assert_allclose(chunked.csi, expected.csi, rtol=1e-5)
    np.testing.assert_array_equal(chunked.mac, expected.mac)
    np.testing.assert_array_equal(chunked.time, expected.time)
    assert chunked.skipped == {}


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_stream_gives_frames_without_waiting_for_more(name):
    assert len(StreamDecoder("source").feed(EXAMPLES[name])) == FRAMES


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "ESP32"])
def test_a_truncated_capture_gives_its_complete_frames(name):
    content = EXAMPLES[name]
    expected = decode_chunks(content)
    frame_size = (len(content) - len(SHORT_EXAMPLES[name])) // (FRAMES - 4)
    header = len(content) - FRAMES * frame_size
    for end in np.random.default_rng(1).integers(header + frame_size, len(content), 40):
        truncated, count = decode_chunks(content[:end]), (end - header) // frame_size
        np.testing.assert_allclose(truncated.csi[:count], expected.csi[:count], rtol=1e-5)
        # Some cores of a last Nexmon frame may have arrived.
        assert len(truncated) == count or ("cores" in name and not truncated.csi[count:, -1].any())
    for end in range(0, header + frame_size // 4, 7):
        with pytest.raises(InputError, match="source"):
            decode_chunks(content[:end])


def test_records_are_found_through_runs_of_one_size_or_two():
    rng = np.random.default_rng(4)
    runs = [np.resize(rng.integers(3, 7, 2), rng.integers(1, 900)) for _ in range(60)]
    expected = np.concatenate(runs).tolist()
    content = b"".join(bytes([size]) * size for size in expected)
    starts, sizes, end = Framing("B", 0, 0, 1, 9).find_records(content[:-1])
    assert sizes.tolist() == expected[:-1]
    assert [*starts, end] == [0, *np.cumsum(expected[:-1])]


@pytest.mark.parametrize("code", ["u1", "<u2", ">u4"])
def test_fields_of_many_records_at_any_spacing(code):
    data = np.random.default_rng(5).bytes(20_000)
    even = np.arange(3, 19_000, 7)
    for offsets in even, even[::-1], np.delete(even, 900), np.zeros_like(even):
        expected = [np.frombuffer(data, code, 1, offset)[0] for offset in offsets]
        assert read_field(data, offsets, code).tolist() == expected
    assert len(read_field(data[:9000], even, code)) == len(even)


@pytest.mark.parametrize("expected_parts", [1, 100])
def test_parts_of_any_width_are_joined(expected_parts):
    shapes = [(2, 1), (9, 2), (1, 3), (40, 1)]
    blocks = [build.channel(build.SUBCARRIERS, *shape).round() for shape in shapes]
    expected = concatenate_captures(
        (decode_chunks(build.nexmon_bytes(block)) for block in blocks), expected_parts
    )
    padded = [np.pad(block, [(0, 0), (0, 3 - block.shape[1]), (0, 0)]) for block in blocks]
    np.testing.assert_array_equal(expected.csi, np.concatenate(padded))
    assert len(expected.mac) == len(expected.time) == 52


def test_a_cut_log_gives_all_its_whole_rows():
    content = EXAMPLES["ESP32"]
    for end in np.random.default_rng(1).integers(1000, len(content), 40):
        assert len(decode_chunks(content[:end])) == content[:end].count(b"]")


@pytest.mark.parametrize("name", EXAMPLES)
def test_mutations_give_valid_frames_or_one_message(name):
    rng = np.random.default_rng(2)
    content = np.frombuffer(SHORT_EXAMPLES[name], np.uint8)
    error_count = 0
    for trial in range(250):
        mutant = content.copy()
        # Most mutations target the headers, where they can do more than change a value.
        offsets = rng.integers(len(content) if trial % 3 == 0 else 200, size=rng.integers(1, 5))
        mutant[offsets] = rng.choice([0, 1, 0x7F, 0x80, 0xFF, rng.integers(256)], len(offsets))
        try:
            capture = decode_chunks(mutant.tobytes())
        except InputError as error:
            assert str(error).startswith("source: ")
            error_count += 1
            continue
        assert capture.csi.shape[2] == 52
        assert len(capture) <= (7 if "cores" in name else 4)
        assert np.isfinite(capture.csi).all() and np.isfinite(capture.time).all()
        assert capture.csi.any(axis=(1, 2)).all()
    assert error_count < 250


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "ESP32"])
def test_missing_bytes_in_the_middle_are_reported(name):
    content = EXAMPLES[name]
    middle = len(content) // 2
    with pytest.raises(InputError, match=r"damaged at byte \d+"):
        decode_chunks(content[:middle] + content[middle + 37 :])


@pytest.mark.parametrize("name", [name for name in EXAMPLES if name != "ESP32"])
def test_frames_before_a_corrupt_record_precede_its_error(tmp_path, name):
    content, parts = EXAMPLES[name], []
    middle = len(content) // 2
    (tmp_path / "capture").write_bytes(content[:middle] + content[middle + 37 :])
    with pytest.raises(InputError, match="damaged at byte"):
        parts.extend(iter_capture(tmp_path / "capture"))
    expected = decode_chunks(content[:middle]).csi[:-1]
    np.testing.assert_array_equal(concatenate_captures(parts).csi[: len(expected)], expected)


@pytest.mark.parametrize("name", EXAMPLES)
def test_gzip_files_and_streams(read_bytes, name):
    content, expected = EXAMPLES[name], decode_chunks(EXAMPLES[name])
    compressed = gzip.compress(content[:999]) + gzip.compress(content[999:]) + bytes(8)
    chunks = [
        compressed[:1],
        compressed[1:2],
        *(compressed[i : i + 500] for i in range(2, len(compressed), 500)),
    ]
    for capture in read_bytes(compressed), decode_chunks(*chunks):
        np.testing.assert_allclose(capture.csi, expected.csi, rtol=1e-5)
        assert capture.skipped == {}
    assert 0 < len(read_bytes(gzip.compress(content)[:-40])) <= FRAMES


def test_gzip_arrays(read_bytes):
    csi, buffer = build.channel(build.SUBCARRIERS).astype(np.complex64), io.BytesIO()
    np.save(buffer, csi)
    np.testing.assert_array_equal(read_bytes(gzip.compress(buffer.getvalue())).csi, csi)


def test_gzip_content_of_several_blocks(read_bytes):
    assert len(read_bytes(gzip.compress(EXAMPLES["Atheros"] * 600, 1))) == 600 * FRAMES


def test_gzip_mutations_give_frames_or_one_message():
    rng = np.random.default_rng(6)
    content = np.frombuffer(gzip.compress(EXAMPLES["Atheros"]), np.uint8)
    for offset in rng.integers(10, len(content), 100):
        mutant = content.copy()
        mutant[offset] ^= 0x55
        with pytest.raises(InputError, match=r"^source: "):
            decode_chunks(mutant.tobytes())


def test_gzip_expansion_is_limited(read_bytes, monkeypatch):
    monkeypatch.setattr("csi2q_jax.captures.compression._UNCHECKED_OUTPUT_SIZE", 1 << 22)
    content = gzip.compress(EXAMPLES["Atheros"]) + gzip.compress(bytes(1 << 23))
    with pytest.raises(InputError, match="more than 200 times"):
        read_bytes(content)


def test_other_compression_is_named(read_bytes):
    with pytest.raises(InputError, match="compressed with xz"):
        read_bytes(lzma.compress(EXAMPLES["Atheros"]))


def test_running_out_of_memory_is_not_reported_as_corruption(read_bytes, monkeypatch):
    monkeypatch.setattr(Framing, "find_records", lambda *_: np.empty(1 << 60, np.uint8))
    with pytest.raises(InputError, match="not enough memory"):
        read_bytes(EXAMPLES["Atheros"])


def test_endless_zeros_take_no_memory():
    tracemalloc.start()
    assert len(decode_chunks(EXAMPLES["Atheros"], *[bytes(1 << 20)] * 64)) == FRAMES
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16e6


@pytest.mark.parametrize("name", EXAMPLES)
def test_zeros_left_by_a_crash_count_as_truncation(name):
    assert len(decode_chunks(EXAMPLES[name] + bytes(4096))) == FRAMES


UNRELATED_FILES = {
    "README": b"# Captures\nTaken in the lab.\n",
    ".DS_Store": b"\0\0\0\1Bud1" + bytes(6000),
    "zeros": bytes(3 << 20),
    "noise": np.random.default_rng(3).bytes(100_000),
    "pickle": pickle.dumps({"csi": np.ones((3, 52), complex)}),
}


@pytest.mark.parametrize("name", UNRELATED_FILES)
def test_unrelated_files(tmp_path, name):
    (tmp_path / name).write_bytes(UNRELATED_FILES[name])
    with pytest.raises(UnknownFormatError, match=f"{name}: not a CSI capture"):
        read_capture(tmp_path / name)


def test_empty_missing_and_directory_paths_are_input_errors(tmp_path):
    (tmp_path / "empty.pcap").touch()
    for name, cause in ("empty.pcap", "is empty"), ("gone", "No such file"), (".", "directory"):
        with pytest.raises(InputError, match=cause) as error:
            read_capture(tmp_path / name)
        assert not isinstance(error.value, UnknownFormatError)


def test_parts_add_up_to_the_whole_in_constant_memory(tmp_path):
    path = tmp_path / "long.dat"
    path.write_bytes(
        build.feitcsi_bytes(build.channel(build.SUBCARRIERS, 1000, 2)) * 100 + b"\x01\x02"
    )
    tracemalloc.start()
    parts = [(len(part), part.skipped) for part in iter_capture(path)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert sum(count for count, _ in parts) == len(read_capture(path)) == 100_000
    assert parts[-1][1] == {"cut short by the end of the file": 1}
