"""Logs of the Atheros CSI Tool, for the QCA9300 family."""

import struct
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.channels import infer_primary_subband
from csi2q_jax.captures.clock import RelativeClock
from csi2q_jax.captures.collector import NO_MAC, Collector
from csi2q_jax.captures.fields import (
    GROUP_ADDRESS_BIT,
    BitFields,
    Offsets,
    group_by_layout,
    read_field,
    read_transmitter,
)
from csi2q_jax.captures.framing import Framing, append_incomplete_record
from csi2q_jax.captures.reader import CorruptRecordError, Reader
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Bool, Integer

RECEIVER = "Atheros QCA9300"
BANDWIDTHS = {56: 20, 114: 40}
"""The bandwidth in MHz by the number of subcarriers."""

_HEADER_SIZE = 27
_MAX_ANTENNA_COUNT = 3
# Channels 8 and 9 can be either half of 40 MHz. Saved models were trained on the upper one.
_MIN_UPPER_CHANNEL = 8
_HT_RATE_FLAG = 0x80
_INVALID_RSSI = 0x80
# The first record's offset and byte order, by the marker byte with which one variant starts.
_VARIANTS = {b"": ((0, "<"), (0, ">")), b"\x00": ((1, "<"),), b"\xff": ((1, ">"),)}
_DATA_FRAME_TYPE, _EXTENSION_FRAME_TYPE = 2, 3
# The longest transmit opportunity, in microseconds.
_MAX_TYPICAL_DURATION = 8160
_MAX_REMEMBERED_ADDRESS_COUNT = 1 << 14


class AtherosReader(Reader):
    """Reads the files that `recvCSI` writes, in either byte order."""

    format = "Atheros CSI Tool"

    def __init__(self) -> None:
        self._byte_order = ""
        self._clock = RelativeClock()
        self._seen_addresses = np.zeros(0, np.int64)
        self._has_corrupt_headers = False

    @staticmethod
    def matches_header(head: bytes) -> bool:
        return _detect_variant(head) is not None

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        start = 0
        if not self._byte_order:
            start, self._byte_order = _detect_variant(data) or (0, "<")
        uint16 = self._byte_order + "H"
        starts, _, end = Framing(uint16, 0, 2, _HEADER_SIZE, 1 << 17).find_records(data, start)
        headers = append_incomplete_record(data, starts, end, _HEADER_SIZE)
        length, csi_size, payload_size = (
            read_field(data, headers + offset, uint16) for offset in (0, 10, 25)
        )
        is_corrupt = 2 + length != _HEADER_SIZE + csi_size + payload_size
        if is_corrupt.any():
            raise CorruptRecordError(
                "a record's lengths are inconsistent", int(headers[is_corrupt][0])
            )
        csi_size, payload_size = csi_size[: len(starts)], payload_size[: len(starts)]
        ticks = read_field(data, starts + 2, self._byte_order + "Q") & 0xFFFFFFFF
        time = self._clock.convert_to_seconds(ticks)
        has_phy_error = read_field(data, starts + 14, "u1") != 0
        payload_starts = starts + _HEADER_SIZE + csi_size
        mac = self._read_verified_transmitters(data, payload_starts, payload_size, has_phy_error)
        frequency = read_field(data, starts + 12, uint16)
        # The RSSI is relative to the noise floor, which most versions of the tool leave at 0.
        noise_floor, rssi = read_field(data, starts + 15, "i1"), read_field(data, starts + 21, "u1")
        rssi_dbm = np.where((noise_floor < 0) & (rssi < _INVALID_RSSI), noise_floor + rssi, np.nan)
        for (size, *shape, subband, is_ht), members in group_by_layout(
            csi_size,
            *(read_field(data, starts + offset, "u1") for offset in (18, 19, 20)),
            infer_primary_subband(frequency, 40, _MIN_UPPER_CHANNEL),
            read_field(data, starts + 16, "u1") & _HT_RATE_FLAG,
        ):
            subcarrier_count, chain_count, stream_count = shape
            if not size:
                collector.count_skipped("no CSI in the record", len(members))
            elif not is_valid_matrix(size, subcarrier_count, chain_count, stream_count):
                collector.count_skipped("CSI that does not match its dimensions", len(members))
            else:
                matrix_starts = starts[members] + _HEADER_SIZE
                collector.add_frames(
                    RECEIVER,
                    members,
                    decode_matrices(
                        data, matrix_starts, subcarrier_count, chain_count, stream_count, subband
                    ),
                    mac[members],
                    time[members],
                    rssi_dbm=rssi_dbm[members],
                    frequency_mhz=frequency[members],
                    bandwidth_mhz=BANDWIDTHS[subcarrier_count],
                    phy_format="HT" if is_ht else "legacy",
                )
        return end

    def _read_verified_transmitters(
        self, data: bytes, starts: Offsets, sizes: Offsets, has_phy_error: Bool[np.ndarray, " n"]
    ) -> Integer[np.ndarray, " records"]:
        """Reads transmitter addresses, with `NO_MAC` for those of corrupt MAC headers.

        The tool logs frames that failed their checksum, without marking them or keeping it. Random
        bytes sometimes form a valid header, but they do not repeat an address. A single occurrence
        is therefore trusted only if its header is typical and the log has no corrupt headers.
        """
        mac = read_transmitter(data, starts, sizes)
        is_valid, is_typical = _validate_mac_headers(data, starts, sizes)
        self._has_corrupt_headers |= bool((~is_valid & (mac != NO_MAC)).any())
        mac[~is_valid | has_phy_error] = NO_MAC
        distinct, counts = np.unique(mac, return_counts=True)
        is_new = ~np.isin(distinct, self._seen_addresses)
        self._seen_addresses = np.append(self._seen_addresses, distinct[is_new])
        self._seen_addresses = self._seen_addresses[-_MAX_REMEMBERED_ADDRESS_COUNT:]
        is_single = np.isin(mac, distinct[is_new & (counts == 1)])
        is_suspect = self._has_corrupt_headers | ~is_typical | (mac & GROUP_ADDRESS_BIT != 0)
        return np.where(is_single & is_suspect, NO_MAC, mac)


def is_valid_matrix(size: int, subcarrier_count: int, chain_count: int, stream_count: int) -> bool:
    """Checks a packed matrix's size against its dimensions, at 20 bits per value.

    Args:
        size: The number of bytes.
        subcarrier_count: The number of subcarriers.
        chain_count: The number of receive chains.
        stream_count: The number of spatial streams.

    Returns:
        Whether the dimensions are possible and fit in that size.
    """
    return (
        subcarrier_count in BANDWIDTHS
        and 0 < chain_count <= _MAX_ANTENNA_COUNT
        and 0 < stream_count <= _MAX_ANTENNA_COUNT
        and 8 * size >= 20 * subcarrier_count * chain_count * stream_count
    )


def decode_matrices(
    data: bytes,
    starts: Offsets,
    subcarrier_count: int,
    chain_count: int,
    stream_count: int,
    subband: int,
) -> subcarriers.SubcarrierEstimates:
    """Decodes the first stream of packed matrices that share one layout.

    Args:
        data: The buffer.
        starts: The offset of each matrix.
        subcarrier_count: 56 or 114.
        chain_count: The number of receive chains.
        stream_count: The number of spatial streams.
        subband: The 20 MHz sub-band to return, counted from the lowest.

    Returns:
        The CSI.
    """
    subcarrier_map, fields = _build_layout(subcarrier_count, chain_count, stream_count, subband)
    csi = np.empty((len(starts), chain_count, SUBCARRIER_COUNT), np.complex64)
    subcarrier_map.apply_in_chunks(partial(fields.read_values, data, starts), csi)
    return subcarriers.SubcarrierEstimates(csi, subcarrier_map.measured)


def _detect_variant(head: bytes) -> tuple[int, str] | None:
    for start, byte_order in _VARIANTS[b""] + _VARIANTS.get(head[:1], ()):
        if len(head) >= start + _HEADER_SIZE:
            size, csi_size, frequency, payload_size = struct.unpack_from(
                byte_order + "H8xHH11xH", head, start
            )
            if size + 2 == _HEADER_SIZE + csi_size + payload_size and 2000 <= frequency <= 6200:
                return start, byte_order
    return None


def _validate_mac_headers(
    data: bytes, starts: Offsets, sizes: Offsets
) -> tuple[Bool[np.ndarray, " records"], Bool[np.ndarray, " records"]]:
    """Returns whether the standard allows each header, and whether ordinary devices send it."""
    frame_control = read_field(data, starts, "<u2")
    protocol_version, frame_type = frame_control & 3, frame_control >> 2 & 3
    is_valid = (protocol_version == 0) & (frame_type != _EXTENSION_FRAME_TYPE)
    is_valid &= (frame_type == _DATA_FRAME_TYPE) | (frame_control >> 8 & 3 == 0)
    fragment_number = np.where(sizes >= 24, read_field(data, starts + 22, "u1") & 15, 0)
    duration = read_field(data, starts + 2, "<u2")
    return is_valid, (duration <= _MAX_TYPICAL_DURATION) & (fragment_number == 0)


@cache
def _build_layout(
    subcarrier_count: int, chain_count: int, stream_count: int, subband: int
) -> tuple[subcarriers.SubcarrierMap, BitFields]:
    bandwidth = BANDWIDTHS[subcarrier_count]
    occupied = subcarriers.get_occupied_subcarriers(bandwidth)
    subcarrier_map = subcarriers.build_subband_map(occupied, bandwidth, subband)
    # By subcarrier, stream and chain: ten bits of imaginary part, then ten of real part.
    path_count = stream_count * chain_count
    offsets = 20 * (subcarrier_map.columns[:, None] * path_count + np.arange(chain_count))
    size = subcarrier_count * path_count * 20 // 8
    return subcarrier_map, BitFields.from_bit_offsets(np.stack([offsets + 10, offsets]), 10, size)
