"""Extracts the UDP payloads from a pcap or pcapng stream."""

import struct
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.fields import Offsets, read_field
from csi2q_jax.captures.framing import Framing
from csi2q_jax.captures.reader import CorruptRecordError

if TYPE_CHECKING:
    from jaxtyping import Float

# The first four bytes give the byte order and the number of clock ticks per second.
_PCAP_MAGICS = {
    b"\xd4\xc3\xb2\xa1": ("<", 1e6),
    b"\xa1\xb2\xc3\xd4": (">", 1e6),
    b"\x4d\x3c\xb2\xa1": ("<", 1e9),
    b"\xa1\xb2\x3c\x4d": (">", 1e9),
}
_SECTION_MAGIC = b"\x0a\x0d\x0d\x0a"
_SECTION_BYTE_ORDERS = {b"\x4d\x3c\x2b\x1a": "<", b"\x1a\x2b\x3c\x4d": ">"}
_INTERFACE_BLOCK, _PACKET_BLOCK = 1, 6
_RESOLUTION_OPTION = 9
_FILE_HEADER_SIZE = 24
_MAX_RECORD_SIZE = 1 << 20
# Link header sizes: Ethernet, raw IP (twice), and the two forms of `tcpdump -i any`.
_LINK_HEADER_SIZES = {1: 14, 101: 0, 228: 0, 113: 16, 276: 20}
_VLAN_ETHERTYPES = (0x8100, 0x88A8, 0x9100)
_MAX_VLAN_TAG_COUNT = 2
_UDP_PROTOCOL, _UDP_HEADER_SIZE = 17, 8
# An Ethernet frame check sequence, or a driver's padding, can follow the datagram.
_MAX_TRAILER_SIZE = 8


class Packets(NamedTuple):
    """Byte ranges of packets in a buffer.

    Attributes:
        start: The offset of each packet's content.
        captured_size: The number of its bytes that were stored.
        original_size: Its size on the wire, which is larger if the snapshot length truncated it.
        time: Seconds since 1970.
    """

    start: Offsets
    captured_size: Offsets
    original_size: Offsets
    time: Float[np.ndarray, " records"]

    def strip_header(self, size: Offsets | int) -> Packets:
        """Removes a protocol header.

        Args:
            size: The header size of each packet.

        Returns:
            The packets' payloads. A size is negative if the header is incomplete.
        """
        return Packets(
            self.start + size, self.captured_size - size, self.original_size - size, self.time
        )


def is_pcap(head: bytes) -> bool:
    """Detects pcap and pcapng.

    Args:
        head: The first bytes of a stream.

    Returns:
        Whether they start with the magic number of either format.
    """
    is_pcapng = head[:4] == _SECTION_MAGIC and head[8:12] in _SECTION_BYTE_ORDERS
    return is_pcapng or head[:4] in _PCAP_MAGICS


class PcapStream:
    """An incremental parser that holds the file and interface headers of one stream."""

    def __init__(self) -> None:
        self._byte_order = ""
        self._is_pcapng = False
        # Each interface's link header size and clock ticks per second.
        self._interfaces: list[tuple[int, float]] = []

    def find_udp_payloads(self, data: bytes) -> tuple[Packets, int]:
        """Parses the complete records in a buffer.

        Args:
            data: The bytes that earlier calls have not consumed.

        Returns:
            Each packet's payload, of size 0 unless it is UDP over IPv4, and the number of bytes
            consumed.

        Raises:
            CorruptRecordError: The record boundaries are lost.
        """
        start = 0
        if not self._byte_order:
            if len(data) < _FILE_HEADER_SIZE:
                return concatenate_packets([]), 0
            start = self._read_file_header(data)
        parse = self._parse_pcapng if self._is_pcapng else self._parse_pcap
        packets, end = parse(data, start)
        return _strip_udp_headers(data, packets), end

    def _read_file_header(self, data: bytes) -> int:
        self._is_pcapng = data[:4] == _SECTION_MAGIC
        if self._is_pcapng:
            self._byte_order = _SECTION_BYTE_ORDERS[data[8:12]]
            return 0
        self._byte_order, tick_rate = _PCAP_MAGICS[data[:4]]
        (link_type,) = struct.unpack_from(self._byte_order + "I", data, 20)
        self._interfaces = [(_get_link_header_size(link_type & 0xFFFF), tick_rate)]
        return _FILE_HEADER_SIZE

    def _parse_pcap(self, data: bytes, start: int) -> tuple[Packets, int]:
        word = self._byte_order + "I"
        records, sizes, end = Framing(word, 8, 16, 17, _MAX_RECORD_SIZE).find_records(data, start)
        link_header_size, tick_rate = self._interfaces[0]
        time = read_field(data, records, word) + read_field(data, records + 4, word) / tick_rate
        packets = Packets(records + 16, sizes - 16, read_field(data, records + 12, word), time)
        return packets.strip_header(link_header_size), end

    def _parse_pcapng(self, data: bytes, start: int) -> tuple[Packets, int]:
        word = self._byte_order + "I"
        blocks, sizes, end = Framing(word, 4, 0, 12, _MAX_RECORD_SIZE).find_records(data, start)
        is_corrupt = read_field(data, blocks + sizes - 4, word) != sizes
        if is_corrupt.any():
            raise CorruptRecordError("a block's two lengths differ", int(blocks[is_corrupt][0]))
        block_types = read_field(data, blocks, word)
        is_header = (block_types == _INTERFACE_BLOCK) | (
            block_types == int.from_bytes(_SECTION_MAGIC)
        )
        parts, previous = [], 0
        for index in [*np.flatnonzero(is_header).tolist(), len(blocks)]:
            members = previous + np.flatnonzero(block_types[previous:index] == _PACKET_BLOCK)
            if len(members):
                parts.append(self._parse_packet_blocks(data, blocks[members], sizes[members]))
            if index < len(blocks):
                self._read_header_block(data[blocks[index] : blocks[index] + sizes[index]])
            previous = index
        return concatenate_packets(parts), end

    def _read_header_block(self, block: bytes) -> None:
        if block[:4] == _SECTION_MAGIC:
            self._interfaces = []
            return
        (link_type,) = struct.unpack_from(self._byte_order + "H", block, 8)
        tick_rate, offset = 1e6, 16
        while offset + 8 <= len(block):
            option, length, value = struct.unpack_from(self._byte_order + "HHB", block, offset)
            if option == _RESOLUTION_OPTION:
                tick_rate = 2.0 ** (value & 0x7F) if value & 0x80 else 10.0**value
            offset += 4 + (length + 3) // 4 * 4
        self._interfaces.append((_get_link_header_size(link_type), tick_rate))

    def _parse_packet_blocks(self, data: bytes, blocks: Offsets, sizes: Offsets) -> Packets:
        interface, high_ticks, low_ticks, captured_size, original_size = (
            read_field(data, blocks + offset, self._byte_order + "I") for offset in range(8, 28, 4)
        )
        is_corrupt = (interface >= len(self._interfaces)) | (captured_size > sizes - 32)
        if is_corrupt.any():
            raise CorruptRecordError(
                "a packet has an invalid length or interface", int(blocks[is_corrupt][0])
            )
        link_header_size, tick_rate = (
            np.array(column)[interface] for column in zip(*self._interfaces, strict=True)
        )
        time = (high_ticks * 2.0**32 + low_ticks) / tick_rate
        packets = Packets(blocks + 28, captured_size, original_size, time)
        return packets.strip_header(link_header_size)


def concatenate_packets(parts: list[Packets]) -> Packets:
    """Joins lists of packets that lie in one buffer.

    Args:
        parts: Any number of lists.

    Returns:
        All packets, in the given order.
    """
    no_offsets = np.zeros(0, np.int64)
    empty = Packets(no_offsets, no_offsets, no_offsets, np.zeros(0))
    return Packets(*map(np.concatenate, zip(empty, *parts, strict=True)))


def _get_link_header_size(link_type: int) -> int:
    # With this default, no packet on an unsupported link is long enough to have a payload.
    return _LINK_HEADER_SIZES.get(link_type, _MAX_RECORD_SIZE)


def _strip_udp_headers(data: bytes, packets: Packets) -> Packets:
    for _ in range(_MAX_VLAN_TAG_COUNT):
        ethertype = read_field(data, packets.start - 2, ">u2")
        is_tagged = np.equal.outer(_VLAN_ETHERTYPES, ethertype).any(axis=0)
        if not is_tagged.any():
            break
        packets = packets.strip_header(4 * is_tagged)
    version_and_length = read_field(data, packets.start, "u1")
    protocol = read_field(data, packets.start + 9, "u1")
    is_udp = (version_and_length >> 4 == 4) & (protocol == _UDP_PROTOCOL)
    start, captured_size, size, time = packets.strip_header(
        4 * (version_and_length & 15) + _UDP_HEADER_SIZE
    )
    size = np.maximum(size, captured_size)
    udp_size = read_field(data, start - 4, ">u2") - _UDP_HEADER_SIZE
    size = np.where((udp_size < size) & (size - udp_size <= _MAX_TRAILER_SIZE), udp_size, size)
    size = np.where(is_udp, np.maximum(size, 0), 0)
    return Packets(start, np.clip(captured_size, 0, size), size, time)
