"""Infers the subcarrier index of each column of an array, and extracts the primary 20 MHz."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.channels import infer_primary_subband
from csi2q_jax.captures.fields import group_by_layout
from csi2q_jax.captures.formats.subcarrier_order import (
    clip_magnitudes,
    infer_fft_order,
    measure_order_evidence,
)
from csi2q_jax.captures.quality import compute_adjacent_correlation, compute_energy
from csi2q_jax.captures.reader import UnsupportedFormatError
from csi2q_jax.captures.subcarriers import HE_OVERSAMPLING, SubcarrierEstimates
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIER_COUNT, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex, Complex64, Float, Integer

_BANDWIDTHS_MHZ = (20, 40, 80, 160)
_INDEX_REMEDY = (
    "Add a variable named subcarriers with the index of each column, in a .npz or .mat file."
)
# Adjacent subcarriers of a channel have a similarity near 1; noise and nulls have one near 0.
_MIN_SIMILARITY = 0.7
_MIN_SUBBAND_POWER_RATIO = 0.01


class Layout(NamedTuple):
    """The subcarriers of an array.

    Attributes:
        indices: Each column's subcarrier index, counted from the center of the whole channel.
        bandwidth_mhz: The width of that channel.
        is_he: Whether the spacing is 78.125 kHz rather than 312.5 kHz.
        is_valid: False for each column that holds no channel estimate.
    """

    indices: Float[np.ndarray, " columns"]
    bandwidth_mhz: int
    is_he: bool
    is_valid: Bool[np.ndarray, " columns"]

    def build_subband_maps(self) -> list[subcarriers.SubcarrierMap | None]:
        """Returns the map of each 20 MHz subband, or None where the columns do not cover it."""
        spacing = HE_OVERSAMPLING if self.is_he else 1
        positions = np.where(self.is_valid, self.indices / spacing, np.inf)
        return [
            subcarriers.build_subcarrier_map(
                positions - subcarriers.get_subband_center(self.bandwidth_mhz, subband)
            )
            for subband in range(self.bandwidth_mhz // 20)
        ]


@cache
def list_standard_layouts() -> dict[int, list[Layout]]:
    """Lists the layouts that tools export.

    Returns:
        The layouts by column count, in ascending order of subcarriers. Each channel width and
        spacing has four: the occupied subcarriers, those without pilots, those with the nulls
        around DC, and all FFT bins.
    """
    layouts = defaultdict(list)
    channels = [(SUBCARRIERS, 20, False)] + [
        (subcarriers.get_occupied_subcarriers(bandwidth, is_he), bandwidth, is_he)
        for is_he in (False, True)
        for bandwidth in _BANDWIDTHS_MHZ
    ]
    for occupied, bandwidth, is_he in channels:
        half_size = FFT_SIZE * bandwidth // 40 * (HE_OVERSAMPLING if is_he else 1)
        for indices in (
            occupied,
            np.setdiff1d(occupied, subcarriers.get_pilot_subcarriers(bandwidth, is_he)),
            np.arange(occupied[0], occupied[-1] + 1),
            np.arange(-half_size, half_size),
        ):
            is_valid = np.isin(indices, occupied)
            layouts[len(indices)].append(Layout(indices, bandwidth, is_he, is_valid))
    # 52 columns are the legacy subcarriers, not the data subcarriers of HT20.
    del layouts[SUBCARRIER_COUNT][1:], layouts[FFT_SIZE][1:]
    for bandwidth, indices in subcarriers.GROUPED_SUBCARRIERS.items():
        layouts[len(indices)].append(Layout(indices, bandwidth, False, np.ones(len(indices), bool)))
    return dict(layouts)


def build_stated_layout(indices: np.ndarray, bandwidth_mhz: float, is_he: bool) -> Layout:
    """Builds the layout that a `subcarriers` variable describes.

    Args:
        indices: The variable.
        bandwidth_mhz: The stated bandwidth, or NaN.
        is_he: Whether the stated PHY format is HE.

    Returns:
        The layout in the narrowest channel that contains the indices.

    Raises:
        UnsupportedFormatError: The indices are invalid or cover no 20 MHz subband.
    """
    if indices.dtype.kind in "iuf" and len(np.unique(indices)) == len(indices):
        indices = indices.astype(float)
        span_mhz = np.abs(indices).max() * 40 / FFT_SIZE
        is_he = bool(is_he and span_mhz > 40) or bool(
            span_mhz > 2 * bandwidth_mhz or span_mhz > 160
        )
        span_mhz /= HE_OVERSAMPLING if is_he else 1
        for bandwidth in (width for width in _BANDWIDTHS_MHZ if width >= span_mhz):
            is_valid = np.isin(indices, subcarriers.get_occupied_subcarriers(bandwidth, is_he))
            layout = Layout(indices, bandwidth, is_he, is_valid)
            if any(layout.build_subband_maps()):
                return layout
            break
    raise UnsupportedFormatError(
        "subcarriers must hold distinct indices, counted from 0 at the center of the channel, "
        "that cover -25 to 25 of a 20 MHz subband with gaps of at most 4."
    )


def infer_layout(sample: Complex[np.ndarray, "frames columns"], bandwidth_mhz: float) -> Layout:
    """Infers the layout of an array with a standard number of columns.

    Args:
        sample: Some finite, nonzero frames of one antenna.
        bandwidth_mhz: The stated bandwidth, or NaN.

    Returns:
        The layout.

    Raises:
        UnsupportedFormatError: The bandwidth or the order of the columns is ambiguous.
    """
    column_count = sample.shape[1]
    candidates = list_standard_layouts()[column_count]
    if not len(sample):
        return candidates[0]
    sample = sample / np.sort(np.abs(sample).max(axis=1))[len(sample) // 2]
    layout = _select_bandwidth(candidates, sample, bandwidth_mhz)
    if column_count == len(subcarriers.GROUPED_SUBCARRIERS[20]):
        return layout
    if _is_fft_order(layout, sample):
        layout = layout._replace(
            indices=np.fft.ifftshift(layout.indices), is_valid=np.fft.ifftshift(layout.is_valid)
        )
    if column_count == SUBCARRIER_COUNT:
        return layout
    is_valid = layout.is_valid & sample.any(axis=0) & ~_find_invalid_pilots(layout, sample)
    reduced = layout._replace(is_valid=is_valid)
    return reduced if any(reduced.build_subband_maps()) else layout


def extract_primary_channel(
    csi: Complex64[np.ndarray, "frames antennas columns"],
    layout: Layout,
    frequency_mhz: Float[np.ndarray, " frames"],
) -> Iterator[tuple[Integer[np.ndarray, " n"], SubcarrierEstimates]]:
    """Extracts 52 subcarriers from each frame.

    A frame that is narrower than the array is read from the subband that holds its signal. A wider
    one is read from the primary subband, or from the lowest if `frequency_mhz` is NaN.

    Args:
        csi: Finite frames.
        layout: Their layout.
        frequency_mhz: The center frequency of each frame's primary channel.

    Yields:
        The row indices and the CSI of the frames of each subband.
    """
    maps = {index: x for index, x in enumerate(layout.build_subband_maps()) if x is not None}
    selected = np.full(len(csi), min(maps))
    if len(maps) > 1:
        power, coherence = np.zeros((2, layout.bandwidth_mhz // 20, len(csi)))
        for index, subcarrier_map in maps.items():
            values = csi.take(subcarrier_map.columns, axis=2).astype(complex)
            power[index] = compute_energy(values).sum(axis=1)
            coherence[index] = np.abs(compute_adjacent_correlation(values)).sum(axis=1)
        has_signal = coherence > _MIN_SIMILARITY * power
        has_signal &= power > _MIN_SUBBAND_POWER_RATIO * (power * has_signal).max(axis=0)
        primary = infer_primary_subband(frequency_mhz, layout.bandwidth_mhz)
        fallback = np.where(has_signal.any(axis=0), has_signal.argmax(axis=0), power.argmax(axis=0))
        selected = np.where(has_signal[primary, np.arange(len(csi))], primary, fallback)
        selected[~np.isin(selected, list(maps))] = min(maps)
    for (index,), rows in group_by_layout(selected):
        values = csi if len(rows) == len(csi) else csi[rows]
        if not np.array_equal(maps[index].columns, np.arange(csi.shape[2])):
            values = values.take(maps[index].columns, axis=2)
        # The collector skips a frame whose interpolation overflows.
        with np.errstate(over="ignore", invalid="ignore"):
            estimates = maps[index].apply(values)
        yield rows, estimates


def _estimate_slope(sample: Complex[np.ndarray, "frames n"]) -> Complex[np.ndarray, "frames 1"]:
    """Returns each frame's phase rotation from one column to the next, as a unit phasor."""
    correlation = compute_adjacent_correlation(clip_magnitudes(sample))
    return np.exp(1j * np.angle(correlation))[:, None]


def _measure_similarity(sample: Complex[np.ndarray, "frames n"]) -> Float[np.ndarray, " n"]:
    """Returns the median similarity of each column with the next one, cyclically."""
    slope = _estimate_slope(sample)
    following = np.roll(sample, -1, axis=1)
    power = np.abs(sample) ** 2 + np.abs(following) ** 2
    similarity = 2 * (following * (sample * slope).conj()).real / np.maximum(power, 1e-30)
    return np.median(similarity, axis=0)


def _has_empty_subband(similarity: Float[np.ndarray, " n"]) -> bool:
    quarters = np.array_split(similarity, 4)
    return any(np.mean(quarter > _MIN_SIMILARITY) < 0.3 for quarter in quarters)


def _select_bandwidth(candidates: list[Layout], sample: np.ndarray, bandwidth_mhz: float) -> Layout:
    """Chooses between VHT and HE, whose layouts at a quarter of the bandwidth are the same."""
    default = candidates[0]
    stated = [layout for layout in candidates if layout.bandwidth_mhz == bandwidth_mhz]
    if not any(layout.is_he for layout in candidates[1:]):
        return (stated or candidates)[0]
    similarity = _measure_similarity(sample)
    if _has_empty_subband(similarity):
        return default
    if stated:
        return stated[0]
    # Nexmon, which has no HE support, leaves arbitrary values in the null subcarriers.
    has_nonzero_nulls = (
        not np.all(default.is_valid) and sample.any(axis=0).sum() > len(similarity) - 3
    )
    # VHT rotates its lowest subband by half a turn, in whichever order the columns are.
    boundary = np.searchsorted(default.indices, -FFT_SIZE) - 1
    has_rotation = similarity[[boundary, boundary - len(similarity) // 2]].min() < -_MIN_SIMILARITY
    if has_rotation or (has_nonzero_nulls and np.mean(similarity < _MIN_SIMILARITY) > 0.02):
        return default
    choices = " or ".join(f"{x.bandwidth_mhz} ({'HE' if x.is_he else 'VHT'})" for x in candidates)
    raise UnsupportedFormatError(
        f"{len(similarity)} subcarriers fit more than one bandwidth. Add a variable named "
        f"bandwidth_mhz with the value {choices}, in a .npz or .mat file."
    )


def _is_fft_order(layout: Layout, sample: np.ndarray) -> bool:
    column_count = sample.shape[1]
    is_null = ~layout.is_valid
    if is_null.any():
        similarity = _measure_similarity(sample)
        # Adjacent values are dissimilar at the nulls of the true order only.
        is_null = is_null & (np.abs(layout.indices) > 28) if column_count == FFT_SIZE else is_null
        ascending, fft = (
            np.mean(similarity[mask | np.roll(mask, -1)] > _MIN_SIMILARITY)
            for mask in (is_null, np.fft.ifftshift(is_null))
        )
        if column_count % 2:
            # Without guard subcarriers, the band edges meet where the other order has its nulls.
            ascending, fft = (
                np.median(np.abs(sample[:, mask])) > 0.1 * np.median(np.abs(sample))
                for mask in (is_null, np.fft.ifftshift(is_null))
            )
        if abs(float(ascending) - float(fft)) > 0.3:
            return bool(ascending > fft)
    if layout.bandwidth_mhz > 20 and _has_empty_subband(_measure_similarity(sample)):
        # The two orders differ only in which subband is called occupied.
        return False
    indices = layout.indices
    dc_gap = int(indices[column_count // 2] - indices[column_count // 2 - 1])
    is_fft_order = infer_fft_order(measure_order_evidence(sample, dc_gap))
    if is_fft_order is None:
        raise UnsupportedFormatError(
            "the CSI appears to be in FFT order (positive subcarriers first), but the evidence is "
            f"not decisive. {_INDEX_REMEDY}"
        )
    return is_fft_order


def _find_invalid_pilots(layout: Layout, sample: np.ndarray) -> Bool[np.ndarray, " columns"]:
    """Finds the pilots that some receivers report far off the curve of their neighbors."""
    previous, following = np.roll(sample, 1, axis=1), np.roll(sample, -1, axis=1)
    slope = _estimate_slope(sample)
    prediction = (previous * slope + following * slope.conj()) / 2
    error = np.median(np.abs(sample - prediction) / np.maximum(np.abs(prediction), 1e-30), axis=0)
    is_pilot = np.zeros(len(error), bool)
    # A frame that is narrower than the array has the pilots of its own bandwidth.
    for width in (x for x in _BANDWIDTHS_MHZ if x <= layout.bandwidth_mhz):
        channel_size = FFT_SIZE * width // 20 * (HE_OVERSAMPLING if layout.is_he else 1)
        shift = channel_size // 2 if width == layout.bandwidth_mhz else 0
        offsets = (layout.indices + shift) % channel_size - channel_size // 2
        is_pilot |= np.isin(offsets, subcarriers.get_pilot_subcarriers(width, layout.is_he))
    local_error = np.minimum(np.roll(error, 2), np.roll(error, -2))
    return is_pilot & (error > 0.25) & (error > 4 * local_error)
