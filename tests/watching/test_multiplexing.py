import contextlib
import dataclasses
import itertools
import os
import threading

import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.watching.buffers import Batch, ByteBuffer
from csi2q_jax.watching.health import SourceHealth
from csi2q_jax.watching.multiplexing import Multiplexer, SourceEnd
from csi2q_jax.watching.sources import Source, open_sources
from tests.simulated_site import make_capture


def build_file(name, times, part_length=700):
    capture = make_capture(np.ones((len(times), 1, 52), np.complex64), "02:00:00:00:00:01")
    parts = [
        dataclasses.replace(make_capture(capture.csi[rows], capture.mac[0]), time=times[rows])
        for rows in np.split(np.arange(len(times)), range(part_length, len(times), part_length))
    ]
    return Source(name, False, (Batch(part, {"noise": 1}) for part in parts))


def read_steps(*sources):
    """Returns the batches of each call to `poll_events`, by source."""
    with contextlib.closing(Multiplexer(sources)) as multiplexer:
        steps = []
        while multiplexer.has_open_sources:
            steps.append(dict(multiplexer.poll_events()))
    ended = [name for step in steps for name, x in step.items() if x == SourceEnd(None)]
    assert sorted(ended) == [x.name for x in sources]
    return [step for step in steps if any(isinstance(x, Batch) for x in step.values())]


def test_files_with_unix_times_advance_by_equal_periods():
    times = {"a": 1.7e9 + np.arange(2000) / 32, "b": 1.7e9 + np.arange(2000, 6000) / 64}
    steps = read_steps(*itertools.starmap(build_file, times.items()))
    step_times = [np.concatenate([x.part.time for x in step.values()]) for step in steps]
    assert all(a.max() <= b.min() for a, b in itertools.pairwise(step_times))
    assert len(steps) <= 3 + 6 and any(len(step) == 2 for step in steps)
    for name, expected in times.items():
        selected = [step[name] for step in steps if name in step]
        np.testing.assert_array_equal(np.concatenate([x.part.time for x in selected]), expected)
        assert sum(x.skipped.get("noise", 0) for x in selected) == -(-len(expected) // 700)


def test_files_whose_times_go_back_are_read_to_their_end():
    times = 1.7e9 + np.random.default_rng(0).random((2, 1500))
    steps = read_steps(build_file("a", times[0]), build_file("b", times[1]))
    assert sum(len(x.part) for step in steps for x in step.values()) == 3000


def test_files_with_uptime_clocks_advance_by_equal_frame_counts():
    files = build_file("a", np.arange(1000.0)), build_file("b", 9000 + np.arange(1000.0), 300)
    counts = [(len(step["a"].part), len(step["b"].part)) for step in read_steps(*files)]
    assert counts == [(x, x) for x in (300, 300, 100, 200, 100)]


def test_single_file_keeps_its_parts():
    assert [len(x["a"].part) for x in read_steps(build_file("a", np.arange(1000.0)))] == [700, 300]


def test_flooding_and_blocked_sources_hold_up_nothing_and_are_read_little_ahead():
    batch, released = next(build_file("", np.zeros(1)).batches), threading.Event()
    produced = itertools.count()

    def iter_blocked_batches():
        released.wait()
        yield batch

    flood = Source("flood", True, (batch for _ in produced))
    blocked = Source("blocked", True, iter_blocked_batches())
    names = []
    with contextlib.closing(Multiplexer([flood, blocked, build_file("file", np.zeros(3), 1)])) as x:
        while names.count("file") < 4 or names.count("flood") < 20:
            polled = [name for name, _ in x.poll_events()]
            assert len(polled) == len(set(polled))
            names += polled
        released.set()
    assert "blocked" not in names
    assert next(produced) <= names.count("flood") + 3


def test_full_buffer_drops_or_waits_and_keeps_what_precedes_an_error():
    buffer = ByteBuffer(capacity=4)
    assert [buffer.append_bytes(x, wait=False) for x in (b"ab", b"cd", b"ef")] == [
        True,
        True,
        False,
    ]
    (writer := threading.Thread(target=buffer.append_bytes, args=[b"gh"])).start()
    blocks = buffer.iter_blocks()
    assert next(blocks) == b"abcd"
    writer.join()
    buffer.close(OSError("unplugged"))
    assert next(blocks) == b"gh"
    with pytest.raises(OSError, match="unplugged"):
        next(blocks)


def test_same_source_under_any_name_is_rejected(tmp_path):
    (path := tmp_path / "a.pcap").touch()
    os.link(path, link := tmp_path / "b.pcap")
    for sources in (["-", "-"], [path, path], ["udp://127.0.0.1:5500"] * 2):
        with pytest.raises(InputError, match="is given twice"):
            open_sources([*map(str, sources)])
    with pytest.raises(InputError, match=r"b\.pcap: is the same file as .*a\.pcap"):
        open_sources([str(path), str(link)])


def test_silence_is_reported_at_doubling_intervals_up_to_hourly_and_when_it_ends(caplog):
    live, finished = SourceHealth("hall", True, 0), SourceHealth("file", False, 0)
    for now, source in itertools.product(range(0, 12_000, 10), (live, finished)):
        source.report_silence(now, timeout=60)
    live.record_frames(1, now=12_000)
    live.report_silence(12_059, timeout=60)
    assert caplog.messages[:-1] == [
        f"hall is silent: no frame for {seconds:,} s. Check the sensor and its channel."
        for seconds in (60, 120, 240, 480, 960, 1920, 3840, 7440, 11_040)
    ]
    assert caplog.messages[-1] == "hall has resumed after 12,000 s without a frame."
