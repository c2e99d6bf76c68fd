import contextlib
import socket
import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

from csi2q_jax import InputError, read_capture
from csi2q_jax.captures.capture import concatenate_captures
from csi2q_jax.watching.sources import listen, open_source
from csi2q_jax.watching.udp import DROPPED, MALFORMED, DatagramDecoder, pack_record
from experiments.benchmarks.capture_files.builders import SUBCARRIERS, channel, nexmon_bytes
from tests.watching.live import build_datagrams, find_free_port, send_datagrams


@pytest.fixture
def port():
    return find_free_port(socket.SOCK_DGRAM)


@pytest.mark.parametrize(
    ("antennas", "options"), [(1, {}), (4, {"chip": "4366c0", "bandwidth": 80, "streams": 2})]
)
def test_datagrams_give_the_frames_of_their_pcap_with_arrival_times(
    tmp_path, port, antennas, options
):
    csi = channel(SUBCARRIERS, 5, antennas, size=1000)
    (tmp_path / "same.pcap").write_bytes(nexmon_bytes(csi, **options))
    expected, start_time, parts = read_capture(tmp_path / "same.pcap"), time.time(), []
    with contextlib.closing(listen(f"udp://127.0.0.1:{port}")) as source:
        assert next(source) is None
        send_datagrams(build_datagrams(csi, **options), port)
        while sum(map(len, parts)) < len(expected):
            parts += filter(None, [next(source)])
    received = concatenate_captures(parts)
    for name in ("csi", "mac", "rssi_dbm", "frequency_mhz", "receiver"):
        np.testing.assert_array_equal(getattr(received, name), getattr(expected, name))
    assert start_time <= received.time.min() <= received.time.max() <= time.time()


@pytest.mark.parametrize("batch_length", [1, 1000])
def test_malformed_datagrams_give_one_line_and_change_no_frame(caplog, batch_length):
    csi = channel(SUBCARRIERS, 12, size=1000)
    valid, random = build_datagrams(csi), np.random.default_rng(0)
    malformed = [
        *(b"", b"\x11", b"\x11\x11", valid[0][:17], valid[0][:18], valid[0][:-1], valid[0] + b"x"),
        *(random.bytes(274), b"\x11\x11" + bytes(4094), valid[0] + bytes(256)),
        valid[0][:16] + b"\x77\x77" + valid[0][18:],
        valid[0][:12] + b"\x07\x00" + valid[0][14:],
    ]
    other_chip = build_datagrams(csi[:1], chip="4366c0")
    other_header = build_datagrams(csi[:1], header="original")

    def decode_datagrams(datagrams):
        decoder, records = DatagramDecoder("hall"), [pack_record(x, 0) for x in datagrams]
        starts = range(0, len(records) + batch_length, batch_length)
        blocks = [b"".join(records[start : start + batch_length]) for start in starts]
        batches = [batch for block in blocks for batch in decoder.decode_records(block)]
        parts = [x.part for x in batches if x.part and x.part.receiver == "Broadcom 43455c0"]
        return concatenate_captures(parts), sum((Counter(x.skipped) for x in batches), Counter())

    expected, _ = decode_datagrams(valid)
    mixed = [x for pair in zip(malformed, valid, strict=True) for x in pair]
    actual, skipped = decode_datagrams(other_chip + other_header + mixed)
    assert len(expected) == len(valid)
    np.testing.assert_array_equal(actual.csi, expected.csi)
    assert skipped == {MALFORMED: len(malformed)}
    assert len(caplog.messages) == 1 and "hall: skipped a malformed datagram" in caplog.text


@pytest.mark.parametrize("limit", ["_BUFFER_BYTES", "_SOCKET_BUFFER_BYTES"])
def test_every_datagram_of_a_flood_is_decoded_or_counted(monkeypatch, caplog, port, limit):
    monkeypatch.setattr(f"csi2q_jax.watching.udp.{limit}", 1)
    frame_count = drop_count = sent_count = 0
    datagrams = build_datagrams(channel(SUBCARRIERS, 100, size=1000))
    with contextlib.closing(open_source(f"udp://127.0.0.1:{port}").batches) as batches:
        next(batches)
        while not drop_count:
            send_datagrams(datagrams, port)
            sent_count += len(datagrams)
            while frame_count + drop_count < sent_count:
                part, skipped = next(batches)
                frame_count += len(part or ())
                drop_count += skipped.get(DROPPED, 0)
    assert frame_count + drop_count == sent_count
    assert caplog.text.count("some are dropped") == 1


def test_program_can_exit_without_closing_the_source(port):
    code = f"from {listen.__module__} import listen; next(x := listen('udp://127.0.0.1:{port}'))"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize(
    "address",
    ["", ":5500", "5500", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:70000", "[::1:5500", "a..b:5500"],
)
def test_address_and_port_are_required(address):
    with pytest.raises(InputError, match="needs the local address"):
        listen(f"udp://{address}")
