"""Nexmon's UDP datagrams as a source."""

import contextlib
import logging
import select
import socket
import struct
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.component_order import ComponentOrderDetector
from csi2q_jax.captures.formats.nexmon import NexmonReader
from csi2q_jax.errors import InputError
from csi2q_jax.watching.buffers import POLL_SECONDS, Batch, Batches, ByteBuffer
from csi2q_jax.watching.socket_addresses import parse_socket_address

UDP_PREFIX = "udp://"
MALFORMED, DROPPED = "malformed datagram", "datagram dropped under overload"

_log = logging.getLogger(__name__)
# This covers the compilation of the first batches, which takes seconds.
_BUFFER_BYTES = 8 << 20
_SOCKET_BUFFER_BYTES = 4 << 20
# The largest Nexmon payload has 2,118 bytes. A truncated one of this size matches no header.
_MAX_DATAGRAM_BYTES = 4096
# The Nexmon reader takes pcap, so each datagram becomes a raw IPv4 record in nanosecond format.
_PCAP_HEADER = struct.pack("<IHH8xII", 0xA1B23C4D, 2, 4, 0xFFFF, 101)
_RECORD_HEADER = struct.Struct("<IIII28s")
# A UDP length of 0xFFFF leaves the size of the payload to the record header.
_IP_AND_UDP_HEADERS = struct.pack(">B8xB14xH2x", 0x45, socket.IPPROTO_UDP, 0xFFFF)
# Linux's SO_MEMINFO, whose ninth value counts the datagrams that the socket has dropped.
_SO_MEMINFO, _MEMINFO = 55, struct.Struct("32xI")


def receive_datagrams(name: str) -> Batches:
    """Decodes the Nexmon datagrams that arrive at an address, with their arrival times.

    Args:
        name: udp://ADDRESS:PORT. The socket is bound when the first batch is requested.

    Returns:
        An endless iterator, which raises `InputError` if the address cannot be bound.

    Raises:
        InputError: `name` lacks the address or the port.
    """
    if not (address := parse_socket_address(name.removeprefix(UDP_PREFIX))):
        raise InputError(
            f"{name}: a UDP source needs the local address to bind and a port from 1 to 65535, "
            "as in udp://127.0.0.1:5500."
        )
    return _iter_batches(name, address)


def _iter_batches(name: str, address: tuple[str, int]) -> Batches:
    decoder = DatagramDecoder(name)
    with contextlib.closing(_Receiver(_bind_socket(name, address))) as receiver:
        reported_count = 0
        for block in receiver.buffer.iter_blocks():
            yield from decoder.decode_records(block)
            if (drop_count := receiver.count_drops()) > reported_count:
                if not reported_count:
                    _log.warning(
                        "%s: datagrams arrive faster than they are verified, so some are dropped. "
                        "Filter the sensor's addresses, or use a faster host.",
                        name,
                    )
                yield Batch(skipped={DROPPED: drop_count - reported_count})
                reported_count = drop_count


def _bind_socket(name: str, address: tuple[str, int]) -> socket.socket:
    with contextlib.ExitStack() as stack:
        try:
            family, *_, resolved = socket.getaddrinfo(*address, type=socket.SOCK_DGRAM)[0]
            udp_socket = stack.enter_context(socket.socket(family, socket.SOCK_DGRAM))
            udp_socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _SOCKET_BUFFER_BYTES)
            udp_socket.setblocking(False)
            udp_socket.bind(resolved)
        except OSError as error:
            raise InputError(
                f"{name}: cannot be bound: {error.strerror}. Give an address of this host, and a "
                "port that no other process uses."
            ) from None
        stack.pop_all()
    return udp_socket


class _Receiver:
    """Owns a socket, and a thread that drains it into `buffer` while frames are verified."""

    def __init__(self, udp_socket: socket.socket) -> None:
        self.buffer = ByteBuffer(_BUFFER_BYTES)
        self._socket, self._drop_count = udp_socket, 0
        self._thread = threading.Thread(target=self._drain_socket, daemon=True)
        self._thread.start()

    def count_drops(self) -> int:
        if sys.platform != "linux":
            return self._drop_count
        meminfo = self._socket.getsockopt(socket.SOL_SOCKET, _SO_MEMINFO, _MEMINFO.size)
        return self._drop_count + int(_MEMINFO.unpack(meminfo)[0])

    def close(self) -> None:
        self.buffer.close()
        with contextlib.suppress(PythonFinalizationError):
            self._thread.join()
        self._socket.close()

    def _drain_socket(self) -> None:
        while not self.buffer.is_closed:
            try:
                record = pack_record(self._socket.recv(_MAX_DATAGRAM_BYTES), time.time_ns())
                self._drop_count += not self.buffer.append_bytes(record, wait=False)
            except BlockingIOError:
                select.select([self._socket], [], [], POLL_SECONDS)
            except OSError as error:
                self.buffer.close(error)


def pack_record(datagram: bytes, time_ns: int) -> bytes:
    """Returns the record of a `datagram` that arrived at `time_ns`, for `DatagramDecoder`."""
    size = len(_IP_AND_UDP_HEADERS) + len(datagram)
    return _RECORD_HEADER.pack(*divmod(time_ns, 10**9), size, size, _IP_AND_UDP_HEADERS) + datagram


class _CollectorPerReceiver(Collector):
    """A `Collector` keeps the first receiver type only, which one bad datagram could set."""

    def __init__(self) -> None:
        super().__init__()
        self.collectors: defaultdict[tuple[str, bool], Collector] = defaultdict(Collector)

    def add_frames(self, receiver: str, *columns: Any, **options: Any) -> None:
        key = receiver, bool(options.get("has_ambiguous_header"))
        self.collectors[key].add_frames(receiver, *columns, **options)


class DatagramDecoder:
    """Converts datagrams to frames. A malformed datagram has no effect on later ones.

    Args:
        name: The source's name, for messages.
    """

    def __init__(self, name: str) -> None:
        self._name, self._has_warned = name, False
        self._reader = NexmonReader()
        self._reader.parse_records(_PCAP_HEADER, Collector(), False)
        self._detectors: defaultdict[tuple[str, bool], ComponentOrderDetector] = defaultdict(
            ComponentOrderDetector
        )

    def decode_records(self, records: bytes) -> Iterator[Batch]:
        """Decodes the next datagrams.

        Args:
            records: Results of `pack_record`. No record means that the socket is idle, so that
                the frame whose other cores were awaited is complete.

        Yields:
            A batch for each receiver type, and one with the number of malformed datagrams.
        """
        parsed = _CollectorPerReceiver()
        if records or self._reader.has_pending_frames():
            self._reader.parse_records(records, parsed, not records)
        for key, collector in parsed.collectors.items():
            part = collector.build_capture(self._reader.format)
            skipped = Counter(part.skipped if part else collector.skipped)
            yield Batch(self._detectors[key].correct_part(part, is_final=False), skipped)
        if parsed.skipped and not self._has_warned:
            self._has_warned = True
            _log.warning(
                "%s: skipped a malformed datagram (%s). Further ones are only counted.",
                self._name,
                next(iter(parsed.skipped)),
            )
        yield Batch(skipped={MALFORMED: parsed.skipped.total()}) if parsed.skipped else Batch()
