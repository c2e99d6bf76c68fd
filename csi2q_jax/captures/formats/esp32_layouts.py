"""Subcarrier layouts of the ESP32's CSI buffer, whose values are (imaginary, real) pairs.

The buffer's length and the positions of its null subcarriers identify the layout. The lengths are
from ESP-IDF's Wi-Fi vendor features guide. Real C5 and C6 captures are in ascending order where
that guide gives FFT order, so both orders are tested.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.channels import convert_channel_to_mhz, infer_primary_subband
from csi2q_jax.captures.fields import group_by_layout
from csi2q_jax.captures.formats.subcarrier_order import (
    DECISIVE_CONTINUITY,
    SIGNIFICANT_STABILITY,
    measure_order_evidence,
)
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float, Integer, Real

L_LTF_LENGTH = 2 * FFT_SIZE
L_LTF_VALUE_COUNTS = (128, 256, 376, 380, 384, 612)
"""The buffer lengths of the ESP32, S2, S3 and C3. Each begins with the 64 pairs of the L-LTF."""

_RADAR_VALUE_COUNT = 104
_SECONDARY_ABOVE, _SECONDARY_BELOW = 1, 2
# Some chips leak a little power into the null subcarriers.
_MAX_NULL_POWER_RATIO = 0.05
_MAX_ZERO_SUBCARRIER_COUNT = 8
_MIN_POOLED_CONTINUITY = 0.4


class Layout(NamedTuple):
    """The first training field of a buffer.

    Attributes:
        subcarrier_count: The number of pairs in the field.
        is_fft_order: Whether the nonnegative subcarriers come first; otherwise they ascend.
        edges: The lowest and highest subcarrier magnitude that is used.
        null_edges: The same for any frame format. Subcarriers outside this range are null.
        bandwidth_mhz: The bandwidth that the field spans.
        phy_format: The frame format, if the layout implies one.
    """

    subcarrier_count: int
    is_fft_order: bool
    edges: tuple[int, int] = (1, 26)
    null_edges: tuple[int, int] = (1, 28)
    bandwidth_mhz: int = 20
    phy_format: str = ""

    def get_subcarriers(self) -> Integer[np.ndarray, " subcarriers"]:
        """Returns the subcarrier index of each pair."""
        count = self.subcarrier_count
        indices = SUBCARRIERS if count == len(SUBCARRIERS) else np.arange(count) - count // 2
        return np.fft.ifftshift(indices) if self.is_fft_order else indices


class BufferFields(NamedTuple):
    """The fields of `wifi_csi_info_t` that affect decoding. NaN means not recorded."""

    secondary_channel: Float[np.ndarray, " frames"]
    channel: Float[np.ndarray, " frames"]
    first_word_invalid: Float[np.ndarray, " frames"]


def _make_both_orders(subcarrier_count: int, *attributes: object) -> tuple[Layout, ...]:
    return tuple(Layout._make((subcarrier_count, order, *attributes)) for order in (True, False))


_L_LTF = (Layout(64, True), Layout(64, False))
_HT20 = ((1, 28), (1, 28), 20, "")
_HT40 = ((2, 58), (2, 58), 40, "HT")
_HE20 = ((2, 122), (2, 122), 20, "HE")
# Where two layouts fit equally well, the earlier one is selected.
_LAYOUTS = dict.fromkeys(L_LTF_VALUE_COUNTS, _L_LTF) | {
    _RADAR_VALUE_COUNT: (Layout(52, True), Layout(52, False)),
    # The C5 and C61 omit the guard subcarriers. STBC frames have two fields.
    106: (Layout(53, True), Layout(53, False)),
    **dict.fromkeys((114, 228), _make_both_orders(57, *_HT20)),
    **dict.fromkeys((234, 468), _make_both_orders(117, *_HT40)),
    490: _make_both_orders(245, *_HE20),
    # The C6 includes them, and reports no L-LTF before an HT-LTF or HE-LTF.
    256: _L_LTF + _make_both_orders(128, *_HT40),
    512: _make_both_orders(128, *_HT40) + _make_both_orders(256, *_HE20),
}
VALUE_COUNTS = frozenset(_LAYOUTS)
"""Every buffer length that has a known layout."""


def convert_pairs(values: Real[np.ndarray, "frames values"]) -> Complex64[np.ndarray, "frames n"]:
    """Converts buffers to complex numbers.

    Args:
        values: Interleaved imaginary and real parts.

    Returns:
        One complex number per pair.
    """
    return subcarriers.make_complex(values[:, 1::2], values[:, ::2])


def has_exact_l_ltf_nulls(values: Real[np.ndarray, "frames values"]) -> Bool[np.ndarray, " frames"]:
    """Tests for the ESP32's L-LTF in data of unknown origin.

    Args:
        values: Candidate buffers of at least 128 values.

    Returns:
        Whether the 11 guard subcarriers of either order are zero, and nearly no others are.
    """
    is_zero = convert_pairs(values[:, :L_LTF_LENGTH]) == 0
    is_fft_order = is_zero[:, 27:38].all(axis=1)
    is_ascending = is_zero[:, np.r_[2:5, 60:64]].all(axis=1)
    is_sparse = is_zero.sum(axis=1) > 12 + _MAX_ZERO_SUBCARRIER_COUNT
    return np.asarray((is_fft_order | is_ascending) & ~is_sparse)


def decode_buffers(
    values: Real[np.ndarray, "frames values"], fields: BufferFields
) -> Iterator[
    tuple[Integer[np.ndarray, " n"], tuple[subcarriers.SubcarrierEstimates, Layout] | str]
]:
    """Extracts the 52 subcarriers of the primary channel from buffers of one length.

    Args:
        values: The buffers.
        fields: What the table records about each buffer.

    Yields:
        The row indices of each group of frames, with either their CSI and layout or the reason
        why they cannot be decoded.
    """
    layouts = _LAYOUTS.get(values.shape[1])
    if layouts is None:
        yield np.arange(len(values)), f"no known layout has {values.shape[1]} values"
        return
    pairs = convert_pairs(values[:, : 2 * layouts[-1].subcarrier_count])
    is_packed = np.zeros(len(values), bool)
    if values.shape[1] == _RADAR_VALUE_COUNT:
        layout_indices = _select_radar_order(pairs, fields.secondary_channel)
        reason = "subcarrier order is unclear without a secondary_channel column"
    else:
        layout_indices = _select_by_nulls(pairs, layouts, fields.secondary_channel)
        reason = f"null subcarriers match no known layout of {values.shape[1]} values"
    if values.shape[1] == 106:
        # In the 12-bit mode, every second byte holds only the upper four bits of a value.
        is_packed = ((values[:, 1:-2:2] >> 4) == 0).all(axis=1) & (np.ptp(values, axis=1) > 127)

    # An invalid first word shows as power on the null subcarrier at the start of the buffer.
    flag = fields.first_word_invalid
    is_invalid = np.where(np.isnan(flag), pairs[:, 0] != 0, flag != 0)
    is_upper_half = np.zeros(len(values), bool)
    if layouts[-1].subcarrier_count > FFT_SIZE:
        is_upper_half = np.where(
            np.isin(fields.secondary_channel, (_SECONDARY_ABOVE, _SECONDARY_BELOW)),
            fields.secondary_channel == _SECONDARY_BELOW,
            infer_primary_subband(convert_channel_to_mhz(fields.channel), 40),
        )
    for (packed, layout_index, invalid, upper_half), rows in group_by_layout(
        is_packed, layout_indices, is_invalid, is_upper_half
    ):
        if packed:
            yield rows, "12-bit L-LTF is not supported; set lltf_bit_mode to 8 bits"
        elif layout_index < 0:
            yield rows, reason
        else:
            layout = layouts[layout_index]
            subcarrier_map = _build_map(layout, bool(invalid), upper_half)
            if subcarrier_map is None:
                yield rows, "the invalid first word covers the outermost subcarriers"
            else:
                selected = pairs if len(rows) == len(pairs) else pairs[rows]
                selected = selected.take(subcarrier_map.columns, axis=1)
                yield rows, (subcarrier_map.apply(selected[:, None]), layout)


def _select_by_nulls(
    pairs: Complex64[np.ndarray, "frames pairs"],
    layouts: tuple[Layout, ...],
    secondary_channel: Float[np.ndarray, " frames"],
) -> Integer[np.ndarray, " frames"]:
    """Returns the index of the layout with the least power in its nulls, or -1 if none fits."""
    power = np.square(np.abs(pairs))
    null_power = np.stack([power[:, _get_null_columns(x)].mean(axis=1) for x in layouts], axis=1)
    best = null_power.argmin(axis=1)
    fits = null_power <= _MAX_NULL_POWER_RATIO * power[:, 2:].mean(axis=1, keepdims=True)
    is_valid = fits[np.arange(len(best)), best]
    if layouts[:2] != _L_LTF:
        # A truncated row with an L-LTF can have the length of a layout without guard subcarriers.
        for index, layout in enumerate(layouts):
            is_zero = power[:, : layout.subcarrier_count] == 0
            zero_count = is_zero.sum(axis=1) - len(_get_null_columns(layout))
            is_valid &= (best != index) | (zero_count <= _MAX_ZERO_SUBCARRIER_COUNT)
        return np.where(is_valid, best, -1)
    # The recorded secondary channel gives the order, unless exact zeros contradict it.
    stated = (secondary_channel > 0).astype(int)
    stated_null_power = null_power[np.arange(len(best)), stated]
    is_contradicted = (null_power.min(axis=1) == 0) & (stated_null_power > 0)
    is_contradicted &= (best >= len(_L_LTF)) | ~fits[np.arange(len(best)), stated]
    use_stated = ~np.isnan(secondary_channel) & ~is_contradicted
    return np.where(use_stated, stated, np.where(is_valid, best, -1))


def _select_radar_order(
    pairs: Complex64[np.ndarray, "frames 52"], secondary_channel: Float[np.ndarray, " frames"]
) -> Integer[np.ndarray, " frames"]:
    """Returns 0 for FFT order, 1 for ascending order and -1 if neither is evident."""
    order = np.where(np.isnan(secondary_channel), -1, secondary_channel > 0)
    is_unstated = order < 0
    if is_unstated.any():
        continuity, stability, *_ = measure_order_evidence(pairs[is_unstated])
        # A frame follows the others in its batch unless its own evidence is decisive.
        pooled = continuity.mean() / _MIN_POOLED_CONTINUITY + stability / SIGNIFICANT_STABILITY
        score = continuity / DECISIVE_CONTINUITY
        score = np.where(np.abs(score) > 1, score, pooled)
        order[is_unstated] = np.where(np.abs(score) > 1, score > 0, -1)
    return np.where((pairs == 0).sum(axis=1) > _MAX_ZERO_SUBCARRIER_COUNT, -1, order)


@cache
def _get_null_columns(layout: Layout) -> Integer[np.ndarray, " nulls"]:
    magnitudes = np.abs(layout.get_subcarriers())
    lowest, highest = layout.null_edges
    is_null = (magnitudes < lowest) | (magnitudes > highest)
    if layout.subcarrier_count == FFT_SIZE:
        # Chips interpolate the L-LTF's DC subcarrier, or report a cyclic shift in it.
        is_null &= magnitudes != 0
    if is_null[2:].any():
        # The first word may be invalid.
        is_null[:2] = False
    return np.flatnonzero(is_null)


@cache
def _build_map(
    layout: Layout, is_first_word_invalid: bool, primary_half: int
) -> subcarriers.SubcarrierMap | None:
    positions = layout.get_subcarriers().astype(float)
    lowest, highest = layout.edges
    positions[(np.abs(positions) < lowest) | (np.abs(positions) > highest)] = np.inf
    if is_first_word_invalid and layout.subcarrier_count == len(SUBCARRIERS):
        # esp-radar has removed the null subcarriers, and with them all of the first word but +1.
        positions[: int(layout.is_fft_order)] = np.inf
    elif is_first_word_invalid:
        positions[:2] = np.inf
    if layout.phy_format == "HE":
        positions /= subcarriers.HE_OVERSAMPLING
    center = subcarriers.get_subband_center(layout.bandwidth_mhz, primary_half)
    return subcarriers.build_subcarrier_map(positions - center)
