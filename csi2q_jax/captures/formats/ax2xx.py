"""The CSI matrix and firmware header of Intel's AX200 and AX210, in PicoScenes and FeitCSI."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.fields import Offsets, name_receive_chains, read_field, read_rows
from csi2q_jax.phy.ofdm import SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, Shaped

FIRMWARE_CLOCK_OFFSET, RATE_FLAGS_OFFSET = 88, 92
"""Offsets in the firmware's CSI header."""

_MAX_ANTENNA_COUNT = 2
# The RSSI that the firmware reports for an inactive chain.
_INACTIVE_RSSI_DBM = -127
# At 160 MHz, some firmware puts padding between the two 80 MHz segments.
_PADDING_COUNT, _HE_PADDING_COUNT = 14, 28


class Layout(NamedTuple):
    """The bandwidth in MHz, and each value's legacy subcarrier index (infinite if invalid)."""

    bandwidth: int
    indices: Float[np.ndarray, " values"]


def find_layout(phy_format: str, subcarrier_count: int) -> Layout | None:
    """Identifies the subcarriers of a matrix.

    Args:
        phy_format: The frame's format, as in `Capture.phy_format`.
        subcarrier_count: The number of values per chain and stream.

    Returns:
        The layout, or None if it is unknown.
    """
    return _build_layouts(phy_format).get(subcarrier_count)


def is_valid_matrix(size: int, subcarrier_count: int, chain_count: int, stream_count: int) -> bool:
    """Checks a matrix's size against its dimensions.

    Args:
        size: The number of bytes.
        subcarrier_count: The number of values per chain and stream.
        chain_count: The number of receive chains.
        stream_count: The number of spatial streams.

    Returns:
        Whether the dimensions are possible and give that size.
    """
    is_in_range = 0 < chain_count <= _MAX_ANTENNA_COUNT and stream_count > 0
    return is_in_range and size == 4 * subcarrier_count * chain_count * stream_count


def decode_matrices(
    data: bytes, starts: Offsets, layout: Layout, chain_count: int, stream_count: int, subband: int
) -> subcarriers.SubcarrierEstimates:
    """Decodes the first stream of matrices that share one layout.

    Args:
        data: The buffer.
        starts: The offset of each matrix.
        layout: The result of `find_layout`.
        chain_count: The number of receive chains.
        stream_count: The number of spatial streams.
        subband: The 20 MHz sub-band to return, counted from the lowest.

    Returns:
        The CSI, read with the imaginary part first as PicoScenes does.
    """
    subcarrier_map = subcarriers.build_subband_map(layout.indices, layout.bandwidth, subband)
    first, last = int(subcarrier_map.columns.min()), int(subcarrier_map.columns.max())
    chain_offsets = len(layout.indices) * stream_count * np.arange(chain_count) + first
    words = read_rows(data, (starts[:, None] + 4 * chain_offsets).ravel(), "<u4", last - first + 1)
    words = words.take(subcarrier_map.columns - first, axis=1)
    components = words.view("<i2").reshape(len(starts), chain_count, -1)
    values = subcarriers.make_complex(components[..., 1::2], components[..., ::2])
    return subcarrier_map.apply(values)


def read_receive_chains(data: bytes, header_starts: Offsets) -> Shaped[np.ndarray, " records"]:
    """Reads the active receive chains from the rate flags.

    Args:
        data: The buffer.
        header_starts: The offset of each firmware header.

    Returns:
        "A", "B" or "AB".
    """
    return name_receive_chains(read_field(data, header_starts + RATE_FLAGS_OFFSET + 1, "u1") >> 6)


def average_chain_rssi(
    first: Integer[np.ndarray, " records"], second: Integer[np.ndarray, " records"]
) -> Float[np.ndarray, " records"]:
    """Averages the RSSI over the active chains.

    Args:
        first: Chain A's RSSI in dBm.
        second: Chain B's RSSI in dBm.

    Returns:
        The mean in dBm, or NaN if neither chain has a valid value.
    """
    chains = np.stack([first, second])
    is_active = (chains > _INACTIVE_RSSI_DBM) & (chains < 0)
    with np.errstate(invalid="ignore"):
        return np.asarray((chains * is_active).sum(axis=0) / is_active.sum(axis=0))


@cache
def _build_layouts(phy_format: str) -> dict[int, Layout]:
    he = phy_format in ("HE", "EHT")
    layouts = []
    for bandwidth in 20, 40, 80, 160:
        occupied = subcarriers.get_occupied_subcarriers(bandwidth, he)
        is_pilot = np.isin(occupied, subcarriers.get_pilot_subcarriers(bandwidth, he))
        # Except in legacy frames, the pilots hold no estimate. Older firmware omits them.
        indices = np.where(is_pilot, np.inf, occupied / (subcarriers.HE_OVERSAMPLING if he else 1))
        layouts += [Layout(bandwidth, indices), Layout(bandwidth, indices[~is_pilot])]
    padding = np.full(_HE_PADDING_COUNT if he else _PADDING_COUNT, np.inf)
    layouts.append(Layout(160, np.insert(indices, len(indices) // 2, padding)))
    if phy_format == "legacy":
        # A legacy frame lists its four pilots first, whatever bandwidth it reports.
        pilots = subcarriers.get_pilot_subcarriers(20)
        data_subcarriers = np.setdiff1d(SUBCARRIERS, pilots)
        layouts += [Layout(20, np.r_[pilots, data_subcarriers]), Layout(20, data_subcarriers)]
    return {len(layout.indices): layout for layout in layouts}
