"""Logs of the Linux 802.11n CSI Tool, for the Intel 5300."""

import struct
from functools import cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.clock import RelativeClock
from csi2q_jax.captures.collector import NO_MAC, Collector
from csi2q_jax.captures.fields import (
    BitFields,
    Offsets,
    group_by_layout,
    read_field,
    read_rows,
    read_transmitter,
)
from csi2q_jax.captures.framing import Framing
from csi2q_jax.captures.reader import CorruptRecordError, Reader
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Bool, Float, Integer, Shaped

RECEIVER = "Intel 5300"

_FRAMING = Framing(">H", 0, 2, 3, 8192)
_CSI_CODE, _PAYLOAD_CODE = 0xBB, 0xC1
# The driver can also log PHY status, noise and transmit reports, none of which is a frame.
_IS_KNOWN_CODE = np.isin(np.arange(256), [_CSI_CODE, 0x1C, 0xD0, 0xD1, *range(0xC0, 0xD0)])
_HEADER_SIZE = 23
_MAX_ANTENNA_COUNT = 3
_HT_FLAG, _40_MHZ_FLAG = 0x100, 0x800
# The tool's own conversion to dBm subtracts this constant and the AGC gain.
_RSSI_OFFSET_DB = 44
_RSSI_TO_POWER = np.r_[0, 10 ** (np.arange(1, 256) / 10)]


class Intel5300Reader(Reader):
    """Reads the files that `log_to_file` writes."""

    format = "Linux 802.11n CSI Tool"

    def __init__(self) -> None:
        self._clock = RelativeClock()
        self._pending_mac = NO_MAC

    @staticmethod
    def matches_header(head: bytes) -> bool:
        # There is no magic number, so follow the lengths to a consistent CSI header.
        start = 0
        while len(header := head[start : start + _HEADER_SIZE]) == _HEADER_SIZE:
            record_size = 2 + int.from_bytes(header[:2])
            if header[2] == _CSI_CODE:
                chain_count, stream_count, size = struct.unpack_from("<11xBB6xH", header)
                is_valid = is_valid_matrix(size, chain_count, stream_count)
                return bool(is_valid) and record_size == _HEADER_SIZE + size
            if not _FRAMING.min_size <= record_size <= _FRAMING.max_size:
                break
            start += record_size
        return False

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        starts, sizes, end = _FRAMING.find_records(data)
        codes = read_field(data, starts + 2, "u1")
        collector.count_rejected(_IS_KNOWN_CODE.take(codes), "record with an unknown code")
        is_relevant = (codes == _CSI_CODE) | (codes == _PAYLOAD_CODE)
        starts, sizes, is_csi = (
            starts[is_relevant],
            sizes[is_relevant],
            codes[is_relevant] == _CSI_CODE,
        )
        is_corrupt = is_csi & ~_has_consistent_header(data, starts, sizes)
        if is_corrupt.any():
            raise CorruptRecordError(
                "a CSI record's length does not match its dimensions", int(starts[is_corrupt][0])
            )
        # A frame's payload, if it is logged, precedes its CSI.
        macs = np.full(len(starts) + 1, NO_MAC)
        macs[0] = self._pending_mac
        if not is_csi.all():
            macs[1:][~is_csi] = read_transmitter(data, starts[~is_csi] + 3, sizes[~is_csi] - 3)
        self._pending_mac = int(macs[-1])

        starts, mac = starts[is_csi], macs[:-1][is_csi]
        time = self._clock.convert_to_seconds(read_field(data, starts + 3, "<u4"))
        antenna_selection = read_field(data, starts + 18, "u1")
        rssi_dbm = _read_total_rssi(data, starts)
        stream_counts = read_field(data, starts + 12, "u1")
        for (chain_count, rate_flags), members in group_by_layout(
            read_field(data, starts + 11, "u1"),
            read_field(data, starts + 21, "<u2") & (_HT_FLAG | _40_MHZ_FLAG),
        ):
            bandwidth = 40 if rate_flags & _40_MHZ_FLAG else 20
            matrix_starts, selection = starts[members] + _HEADER_SIZE, antenna_selection[members]
            # The log does not record which half of 40 MHz is the primary channel.
            estimates = decode_matrices(
                data, matrix_starts, selection, chain_count, stream_counts[members], bandwidth, 0
            )
            collector.add_frames(
                RECEIVER,
                members,
                estimates,
                mac[members],
                time[members],
                rssi_dbm=rssi_dbm[members],
                bandwidth_mhz=bandwidth,
                phy_format="HT" if rate_flags & _HT_FLAG else "",
                receive_chain=name_permuted_chains(selection, chain_count),
            )
        return end


def is_valid_matrix(size: Any, chain_count: Any, stream_count: Any) -> Any:
    """Checks a packed matrix's size against its dimensions. Arguments may be integers or arrays.

    Args:
        size: The number of bytes.
        chain_count: The number of receive chains.
        stream_count: The number of spatial streams.

    Returns:
        Whether the dimensions are possible and give that size.
    """
    path_count = chain_count * stream_count
    is_in_range = (chain_count <= _MAX_ANTENNA_COUNT) & (stream_count <= _MAX_ANTENNA_COUNT)
    return is_in_range & (path_count > 0) & (size == _compute_matrix_size(path_count))


def decode_matrices(
    data: bytes,
    starts: Offsets,
    antenna_selection: Integer[np.ndarray, " records"],
    chain_count: int,
    stream_counts: Integer[np.ndarray, " records"],
    bandwidth: int,
    subband: int,
) -> subcarriers.SubcarrierEstimates:
    """Decodes the first stream of packed matrices with the same chain count and bandwidth.

    Args:
        data: The buffer.
        starts: The offset of each matrix.
        antenna_selection: Each frame's `antenna_sel` byte.
        chain_count: The number of receive chains.
        stream_counts: Each frame's number of spatial streams.
        bandwidth: 20 or 40 MHz.
        subband: The 20 MHz sub-band to return, counted from the lowest.

    Returns:
        The CSI, ordered by physical antenna.
    """
    antennas = _build_antenna_table(chain_count).take(antenna_selection, axis=0)
    antenna_count = int(antennas.max()) + 1
    allocate = np.empty if antenna_count == chain_count else np.zeros
    csi = allocate((len(starts), antenna_count, SUBCARRIER_COUNT), np.complex64)
    for (stream_count,), members in group_by_layout(stream_counts):
        subcarrier_map, fields = _build_layout(chain_count, stream_count, bandwidth, subband)
        subcarrier_map.apply_in_chunks(
            partial(fields.read_values, data, starts[members]),
            csi,
            antenna_count * members[:, None] + antennas.take(members, axis=0),
        )
    return subcarriers.SubcarrierEstimates(csi, subcarrier_map.measured)


def name_permuted_chains(
    antenna_selection: Integer[np.ndarray, " records"], chain_count: int
) -> Shaped[np.ndarray, " records"]:
    """Names the RF chain to which the card switched each antenna.

    Args:
        antenna_selection: Each frame's `antenna_sel` byte.
        chain_count: The number of receive chains.

    Returns:
        Strings such as "BAC", with one letter per antenna in use.
    """
    return _build_chain_name_table(chain_count).take(antenna_selection)


def _compute_matrix_size(path_count: int) -> int:
    """Each subcarrier has three unused bits, then two bytes per path."""
    return (30 * (16 * path_count + 3) + 7) // 8


def _has_consistent_header(data: bytes, starts: Offsets, sizes: Offsets) -> Bool[np.ndarray, " n"]:
    size = read_field(data, starts + 19, "<u2")
    chain_count, stream_count = (read_field(data, starts + offset, "u1") for offset in (11, 12))
    return np.asarray(
        is_valid_matrix(size, chain_count, stream_count) & (sizes == _HEADER_SIZE + size)
    )


def _read_total_rssi(data: bytes, starts: Offsets) -> Float[np.ndarray, " records"]:
    """The power summed over the antennas, in dBm. An RSSI of 0 marks an unused antenna."""
    first, second, third, _, gain = read_rows(data, starts + 13, "u1", 5).T
    power = sum(_RSSI_TO_POWER.take(rssi) for rssi in (first, second, third))
    return np.asarray(10 * np.log10(np.where(power > 0, power, np.nan)) - _RSSI_OFFSET_DB - gain)


@cache
def _build_layout(
    chain_count: int, stream_count: int, bandwidth: int, subband: int
) -> tuple[subcarriers.SubcarrierMap, BitFields]:
    subcarrier_map = subcarriers.build_subband_map(
        subcarriers.GROUPED_SUBCARRIERS[bandwidth], bandwidth, subband
    )
    # By subcarrier, chain and stream: eight bits of real part, then eight of imaginary part.
    path_count = chain_count * stream_count
    subcarrier_offsets = subcarrier_map.columns[:, None] * (16 * path_count + 3) + 3
    offsets = subcarrier_offsets + 16 * stream_count * np.arange(chain_count)
    size = _compute_matrix_size(path_count)
    return subcarrier_map, BitFields.from_bit_offsets(np.stack([offsets, offsets + 8]), 8, size)


@cache
def _build_antenna_table(chain_count: int) -> Integer[np.ndarray, "256 chains"]:
    """The card sorts its chains by strength; `antenna_sel` gives each one's antenna in two bits."""
    antennas = np.arange(256)[:, None] >> 2 * np.arange(chain_count) & 3
    masks = np.bitwise_or.reduce(1 << antennas, axis=1)
    is_invalid = (np.bitwise_count(masks) != chain_count) | (masks >> _MAX_ANTENNA_COUNT != 0)
    antennas[is_invalid] = np.arange(chain_count)
    return antennas


@cache
def _build_chain_name_table(chain_count: int) -> Shaped[np.ndarray, " 256"]:
    chain_orders = _build_antenna_table(chain_count).argsort(axis=1).tolist()
    return np.array(["".join("ABC"[chain] for chain in order) for order in chain_orders])
