"""Nexmon CSI: Broadcom chips that send one UDP packet for each core and stream of a frame."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.channels import convert_channel_to_mhz
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.fields import (
    Offsets,
    group_by_layout,
    name_receive_chains,
    read_field,
    read_mac,
    read_rows,
)
from csi2q_jax.captures.formats.nexmon_csi import CHIPS, WORD_SIZE, covers_subband, decode_frames
from csi2q_jax.captures.formats.pcap import Packets, PcapStream, concatenate_packets, is_pcap
from csi2q_jax.captures.reader import Reader
from csi2q_jax.captures.subcarriers import get_subband_center
from csi2q_jax.phy.ofdm import FFT_SIZE

if TYPE_CHECKING:
    from jaxtyping import Float, Integer

_MAGIC, _ORIGINAL_MAGIC = 0x1111, 0x11111111
_SUBBAND_SIZE = WORD_SIZE * FFT_SIZE
_SUBBAND_COUNTS = (1, 2, 4, 8)
_MAX_CORE_COUNT = 4
# The packets of one frame follow each other within a few milliseconds.
_MAX_PACKET_INTERVAL_SECONDS = 0.02
_BCM4339_CODE = 0x0001
_CHANNEL_FREQUENCIES = convert_channel_to_mhz(np.arange(256))
_TRUNCATED = "truncated by the snapshot length"


class _Header(NamedTuple):
    """Byte offsets in one variant of the payload header; 0 for a field that it lacks.

    `radio` starts three 16-bit fields: core and stream, chanspec, and chip code.
    """

    size: int
    mac: int
    sequence: int
    radio: int
    rssi: int


_ORIGINAL_HEADER = _Header(18, mac=4, sequence=10, radio=12, rssi=0)
_CURRENT_HEADER = _ORIGINAL_HEADER._replace(rssi=2)
# By whether the magic number has four bytes, and by the payload size modulo that of a sub-band.
_HEADERS = {
    (True, 18): _ORIGINAL_HEADER,
    # The original header, with a trailer that the UDP length includes.
    (True, 22): _ORIGINAL_HEADER,
    (False, 18): _CURRENT_HEADER,
    # Three versions of nexmon_csi_gain, which puts gain settings before the CSI.
    **{(False, size): _CURRENT_HEADER._replace(size=size) for size in (22, 30, 70)},
    # The "-plus" branches of nexmonster, which copy all three addresses of the MAC header.
    (True, 44): _Header(44, mac=10, sequence=24, radio=38, rssi=26),
    # The 2018 extractor for the BCM4339, and its variant with a rate field.
    **{(True, size): _Header(size, mac=4, sequence=0, radio=0, rssi=0) for size in (10, 14)},
}
_MIN_HEADER_SIZE = min(size for _, size in _HEADERS)
# `_HEADERS` as an array, for looking up many packets at once. Unknown variants are all zeros.
_HEADER_TABLE = np.zeros((len(_Header._fields), 2 * _SUBBAND_SIZE), np.int64)
_HEADER_TABLE[:, [flag * _SUBBAND_SIZE + size for flag, size in _HEADERS]] = np.transpose(
    list(_HEADERS.values())
)


class _CsiPackets(NamedTuple):
    """The payloads that hold CSI of the first stream, with their header fields."""

    start: Offsets
    captured_size: Offsets
    original_size: Offsets
    time: Float[np.ndarray, " records"]
    header_size: Offsets
    rssi_offset: Offsets
    mac: Integer[np.ndarray, " records"]
    sequence: Integer[np.ndarray, " records"]
    core: Integer[np.ndarray, " records"]
    chanspec: Integer[np.ndarray, " records"]
    chip_code: Integer[np.ndarray, " records"]

    def select_packets(self, index: np.ndarray | slice) -> _CsiPackets:
        return _CsiPackets(*(column[index] for column in self))


class NexmonReader(Reader):
    """Reads pcap and pcapng files of Nexmon CSI and its forks."""

    format = "Nexmon"
    remedy = "Check the extractor's channel, and record with `tcpdump -i wlan0 -s 0 dst port 5500`."
    matches_header = staticmethod(is_pcap)

    def __init__(self) -> None:
        self._pcap = PcapStream()
        self._seen_core_mask = 0
        # The packets of a frame whose other cores may not have arrived yet.
        self._pending_data = b""
        self._pending_packets = concatenate_packets([])

    def has_pending_frames(self) -> bool:
        return bool(self._pending_data)

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        payloads, end = self._pcap.find_udp_payloads(data)
        if self._pending_data:
            pending = self._pending_packets._replace(start=self._pending_packets.start + len(data))
            payloads, data = concatenate_packets([pending, payloads]), data + self._pending_data
        packets = _parse_headers(data, payloads, collector)
        if not len(packets.start):
            return end

        frame_indices = _assign_frames(packets)
        is_last = frame_indices == frame_indices[-1]
        core_bits = 1 << packets.core
        self._seen_core_mask |= int(np.bitwise_or.reduce(core_bits[~is_last]))
        missing_core_mask = self._seen_core_mask & ~int(core_bits[is_last].sum())
        is_complete = self._seen_core_mask and not missing_core_mask
        ready_count = len(is_last) if is_final or is_complete else int(is_last.argmax())
        self._buffer_packets(data, packets.select_packets(slice(ready_count, None)))
        ready = slice(ready_count)
        _decode_packets(data, packets.select_packets(ready), frame_indices[ready], collector)
        return end

    def _buffer_packets(self, data: bytes, packets: _CsiPackets) -> None:
        sizes = packets.captured_size
        self._pending_data = b"".join(
            data[start : start + size] for start, size in zip(packets.start, sizes, strict=True)
        )
        self._pending_packets = Packets(
            sizes.cumsum() - sizes, sizes, packets.original_size, packets.time
        )


def _parse_headers(data: bytes, payloads: Packets, collector: Collector) -> _CsiPackets:
    start, captured_size, original_size, _ = payloads
    magic = read_field(data, start, "<u4")
    variant = (magic == _ORIGINAL_MAGIC) * _SUBBAND_SIZE + original_size % _SUBBAND_SIZE
    header_size, mac_offset, sequence_offset, radio_offset, rssi_offset = _HEADER_TABLE.take(
        variant, axis=1
    )
    # A truncated payload may not even include its magic number.
    is_truncated = captured_size < np.minimum(original_size, np.maximum(header_size, 4))
    is_csi = (original_size >= _MIN_HEADER_SIZE) & (magic & 0xFFFF == _MAGIC)
    is_usable = collector.count_rejected(~is_truncated, _TRUNCATED)
    is_usable &= collector.count_rejected(is_csi | ~is_usable, "not a Nexmon CSI packet")
    is_usable &= collector.count_rejected(
        (header_size > 0) | ~is_usable, "a header size that no known Nexmon version has"
    )

    # The 2018 extractor has one core, one stream and one chip, and does not record the channel.
    radio_fields = read_field(data, start + radio_offset - 2, "<i8") >> 16
    radio_fields = np.where(radio_offset > 0, radio_fields, _BCM4339_CODE << 32)
    # Firmware versions differ in which of the two bytes they use for core and stream.
    core_and_stream = (radio_fields | radio_fields >> 8) & 0x3F
    packets = _CsiPackets(
        *payloads,
        header_size=header_size,
        rssi_offset=rssi_offset,
        mac=read_mac(data, start + np.maximum(mac_offset, 2)),
        sequence=read_field(data, start + sequence_offset, "<u2"),
        core=core_and_stream & 7,
        chanspec=radio_fields >> 16 & 0xFFFF,
        chip_code=radio_fields >> 32 & 0xFFFF,
    )
    is_usable &= core_and_stream >> 3 == 0
    return packets if is_usable.all() else packets.select_packets(is_usable)


def _assign_frames(packets: _CsiPackets) -> Integer[np.ndarray, " records"]:
    """Numbers the frame to which each packet belongs.

    Some firmware leaves the sequence number at zero, and retransmissions repeat it, so a time gap
    or a repeated core also starts a new frame.
    """
    if (packets.core == packets.core[0]).all():
        return np.arange(len(packets.core))
    starts_frame = np.ones(len(packets.core), bool)
    starts_frame[1:] = np.abs(np.diff(packets.time)) > _MAX_PACKET_INTERVAL_SECONDS
    for column in packets.mac, packets.sequence, packets.chanspec, packets.chip_code:
        starts_frame[1:] |= np.diff(column) != 0
    frame_indices, frame_index, core_mask = [], -1, 0
    for is_start, core_bit in zip(starts_frame.tolist(), (1 << packets.core).tolist(), strict=True):
        if is_start or core_mask & core_bit:
            frame_index, core_mask = frame_index + 1, 0
        core_mask |= core_bit
        frame_indices.append(frame_index)
    return np.array(frame_indices)


def _decode_packets(
    data: bytes, packets: _CsiPackets, frame_indices: Offsets, collector: Collector
) -> None:
    for layout, members in group_by_layout(
        packets.chip_code,
        packets.chanspec >> 8 & 0x3F,
        packets.header_size,
        packets.rssi_offset,
        (packets.original_size - packets.header_size) // _SUBBAND_SIZE,
        (packets.captured_size - packets.header_size) // WORD_SIZE,
        packets.core < _MAX_CORE_COUNT,
    ):
        chip_code, channel_bits, header_size, rssi_offset, subband_count, word_count, has_core = (
            layout
        )
        starts_frame = np.diff(frame_indices[members], prepend=-1) != 0
        first = members[starts_frame]
        has_chanspec = header_size >= _ORIGINAL_HEADER.size
        # The chanspec encodes 20 MHz as 2, and each doubling as one more.
        matches_chanspec = not has_chanspec or 4 * subband_count == 1 << (channel_bits >> 3)
        is_valid_size = subband_count in _SUBBAND_COUNTS and matches_chanspec
        primary = channel_bits & 7
        if chip_code not in CHIPS:
            collector.count_skipped(f"unknown chip code {chip_code:#06x}", len(first))
            continue
        if not has_core or not is_valid_size or primary >= subband_count:
            collector.count_skipped("CSI that does not match its chanspec or core", len(first))
            continue
        chip = CHIPS[chip_code]
        word_count = min(word_count, subband_count * FFT_SIZE)
        if not covers_subband(word_count, subband_count, primary):
            collector.count_skipped(_TRUNCATED, len(first))
            continue
        words = read_rows(data, packets.start[members] + header_size, "<u4", word_count)
        cores = packets.core[members]
        core_masks = np.bitwise_or.reduceat(1 << cores, np.flatnonzero(starts_frame))
        for group in decode_frames(words, cores, starts_frame, chip, subband_count, primary):
            positions = first[group.frame_indices]
            center = get_subband_center(20 * subband_count, group.subband)
            rssi = read_field(data, packets.start[positions] + rssi_offset, "i1")
            collector.add_frames(
                chip.name,
                positions,
                group.estimates,
                packets.mac[positions],
                packets.time[positions],
                # Only the conversion to int16 changed between versions with the original header.
                has_ambiguous_header=has_chanspec and not rssi_offset and not chip.exponent_bits,
                # Collisions leave a few noise frames in most 20 MHz captures. The frame indices
                # and windows that saved results refer to include them.
                keep_isolated_noise=subband_count == 1,
                rssi_dbm=np.where((rssi < 0) & (rssi_offset > 0), rssi, np.nan),
                frequency_mhz=_CHANNEL_FREQUENCIES.take(packets.chanspec[positions] & 0xFF)
                + center * 20 / FFT_SIZE,
                bandwidth_mhz=group.bandwidth_mhz,
                receive_chain=name_receive_chains(core_masks[group.frame_indices]),
            )
