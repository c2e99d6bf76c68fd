"""Decoding in chunks on two threads gives the results of decoding in one piece."""

import threading

import numpy as np
import pytest

from csi2q_jax.captures.chunks import map_chunks
from experiments.benchmarks.capture_files import builders as build


@pytest.mark.parametrize("row_count", [0, 10, 11, 95])
def test_chunks_cover_all_rows_in_order(row_count):
    rows = list(range(row_count))
    chunks = map_chunks(rows.__getitem__, row_count, 10)
    assert [row for chunk in chunks for row in chunk] == rows
    assert max(map(len, chunks)) <= 10


def test_the_worker_has_the_error_state_of_the_caller_and_its_exception_propagates():
    barrier, caller = threading.Barrier(2, timeout=60), threading.current_thread()

    def divide_by_zero_in_worker(_):
        barrier.wait()
        return np.ones(1) / (threading.current_thread() is caller)

    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        map_chunks(divide_by_zero_in_worker, 2, 1)


def test_the_frames_of_a_long_log_equal_those_of_its_pieces(read_bytes):
    csi = build.channel(build.INTEL_SUBCARRIERS, 15_000, 3)
    pieces = [
        build.intel5300_bytes(csi[:1], streams=2, antennas=(2, 0, 1)),
        build.intel5300_bytes(csi[1:300], antennas=(1, 0, 2)),
        build.intel5300_bytes(csi[300:700], streams=2),
        *(build.intel5300_bytes(block) for block in np.split(csi[700:], 11)),
    ]
    capture, expected = read_bytes(b"".join(pieces)), list(map(read_bytes, pieces))
    np.testing.assert_array_equal(capture.csi, np.concatenate([x.csi for x in expected]))
    expected_snr_db = np.concatenate([x.snr_db for x in expected])
    np.testing.assert_allclose(capture.snr_db, expected_snr_db, atol=0.01)
