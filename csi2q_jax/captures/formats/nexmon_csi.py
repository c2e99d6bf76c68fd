"""Nexmon's CSI values: number formats, the sub-bands that a frame occupies, and invalid pilots.

The header describes the receiver's channel and not the frame, so the rest is inferred from the CSI.
"""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.fields import group_by_layout
from csi2q_jax.captures.quality import (
    compute_adjacent_correlation,
    compute_energy,
    select_strongest_antenna,
)
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIER_COUNT, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float, Float32, Integer, UInt32


class Chip(NamedTuple):
    """A chip's values are pairs of int16, unless they are packed floats with these bit widths."""

    name: str
    mantissa_bits: int = 0
    exponent_bits: int = 0


CHIPS = {
    code: chip
    for chip, codes in {
        Chip("Broadcom 4339"): (0x0001,),
        Chip("Broadcom 43455c0"): (0x0065, 0xA6DC),
        Chip("Broadcom 4358", 9, 5): (0x0003, 0xDEAD),
        Chip("Broadcom 4366c0", 12, 6): (0x006A, 0xE834),
    }.items()
    for code in codes
}
WORD_SIZE = 4

# Packed floats are scaled to peak just under 2 ** 11, as in Nexmon's own tools.
_PEAK_BITS = 11
# Temporaries of this many values stay in the cache.
_VALUES_PER_CHUNK = 1 << 14
# Subcarriers of each sub-band that hold no pilot or null at any bandwidth.
_PROBE_SUBCARRIERS = np.r_[-20:-7, 8:21]
# Noise exceeds this lag-1 coherence in about 2 of 100,000 sub-bands.
_MIN_OCCUPIED_COHERENCE = 0.6
# IQ imbalance mirrors a frame into an empty sub-band, coherently but 25 dB or more down.
_MIN_OCCUPIED_POWER_RATIO = 0.01
_IS_PILOT = np.isin(SUBCARRIERS, subcarriers.get_pilot_subcarriers(20))
_PILOT_COLUMNS = np.flatnonzero(_IS_PILOT)
_REFERENCE_COLUMNS = np.flatnonzero((np.abs(SUBCARRIERS) > 9) & (np.abs(SUBCARRIERS) < 19))
# Pilots are invalid if the errors of two exceed the first fraction of the RMS amplitude, or those
# of all four exceed the second. Narrowband interference affects fewer, or less.
_MIN_ERROR_OF_TWO_PILOTS, _MIN_ERROR_OF_ALL_PILOTS = 0.25, 0.1
_MIN_PILOT_ERROR_TO_NOISE_RATIO = 6


class FrameGroup(NamedTuple):
    """Decoded frames that share a sub-band, a bandwidth and a set of valid pilots."""

    frame_indices: Integer[np.ndarray, " frames"]
    estimates: subcarriers.SubcarrierEstimates
    subband: int
    bandwidth_mhz: float


def covers_subband(word_count: int, subband_count: int, subband: int) -> bool:
    """Checks whether a truncated packet includes all of a sub-band.

    Args:
        word_count: The number of FFT bins that were captured.
        subband_count: The receiver's bandwidth in units of 20 MHz.
        subband: The sub-band, counted from the lowest.

    Returns:
        Whether all 52 subcarriers are present.
    """
    return bool(_get_bins(subband_count, subband, SUBCARRIERS).max() < word_count)


def decode_frames(
    words: UInt32[np.ndarray, "packets captured_bins"],
    cores: Integer[np.ndarray, " packets"],
    starts_frame: Bool[np.ndarray, " packets"],
    chip: Chip,
    subband_count: int,
    primary: int,
) -> Iterator[FrameGroup]:
    """Decodes each frame in the primary sub-band, or else in the lowest one that it occupies.

    Args:
        words: Each packet's values in FFT order. They cover at least the primary sub-band.
        cores: The receive core of each packet.
        starts_frame: Whether each packet is the first of its frame.
        chip: The number format.
        subband_count: The receiver's bandwidth in units of 20 MHz.
        primary: The primary sub-band, counted from the lowest.

    Yields:
        Groups that together contain every frame once.
    """
    words = _stack_cores(words, cores, starts_frame)
    if subband_count == 1:
        layouts = [([0, 20], np.arange(len(words)))]
    else:
        layouts = list(group_by_layout(*_locate_frames(words, chip, subband_count, primary)))
    for (subband, bandwidth), members in layouts:
        member_words = words if len(layouts) == 1 else words[members]
        csi = _unpack_bins(member_words, _get_bins(subband_count, subband, SUBCARRIERS), chip)
        is_wide = np.zeros(len(csi), bool)
        if bandwidth > 20:
            # A non-HT duplicate frame has a null at each sub-band's center, and valid pilots.
            center_bins = _get_bins(subband_count, subband, np.array([-2, 0, 2]))
            lower, center, upper = np.abs(_unpack_bins(member_words, center_bins, chip)).sum(1).T
            is_wide = center > (lower + upper) / 4
        # Only the pilots of a wide frame are known to be invalid without testing them.
        pilot_bandwidth = np.full(len(csi), bandwidth)
        if not is_wide.all():
            pilot_bandwidth = np.where(is_wide, bandwidth, 20 * _detect_invalid_pilots(csi))
        for (pilots_of,), rows in group_by_layout(pilot_bandwidth):
            estimates = _interpolate_pilots(
                csi if len(rows) == len(csi) else csi[rows], pilots_of, subband
            )
            if chip.exponent_bits:
                _normalize_frames(estimates.csi)
            yield FrameGroup(members[rows], estimates, subband, bandwidth or np.nan)


def _get_bins(subband_count: int, subband: int, indices: np.ndarray) -> np.ndarray:
    center = subcarriers.get_subband_center(20 * subband_count, subband)
    return (center + indices) % (FFT_SIZE * subband_count)


def _stack_cores(
    words: UInt32[np.ndarray, "packets bins"],
    cores: Integer[np.ndarray, " packets"],
    starts_frame: Bool[np.ndarray, " packets"],
) -> UInt32[np.ndarray, "frames antennas bins"]:
    """A missing core is zero words, which decode to zero in both number formats."""
    frame_count, antenna_count = np.count_nonzero(starts_frame), int(cores.max()) + 1
    rows = (starts_frame.cumsum() - 1) * antenna_count + cores
    if not np.array_equal(rows, np.arange(frame_count * antenna_count)):
        stacked = np.zeros((frame_count * antenna_count, words.shape[1]), words.dtype)
        stacked[rows] = words
        words = stacked
    return words.reshape(frame_count, antenna_count, -1)


def _locate_frames(
    words: UInt32[np.ndarray, "frames antennas bins"], chip: Chip, subband_count: int, primary: int
) -> tuple[Integer[np.ndarray, " frames"], Integer[np.ndarray, " frames"]]:
    """Returns the sub-band to read and the bandwidth in MHz, which is 0 if it is undetermined."""
    subbands = np.array(
        [i for i in range(subband_count) if covers_subband(words.shape[2], subband_count, i)]
    )
    bins = np.stack([_get_bins(subband_count, i, _PROBE_SUBCARRIERS) for i in subbands.tolist()])
    probes = _unpack_bins(words, bins.ravel(), chip)
    probes = select_strongest_antenna(probes).reshape(len(words), *bins.shape)
    power, correlation = compute_energy(probes), np.abs(compute_adjacent_correlation(probes))
    coherent_power = np.where(correlation > _MIN_OCCUPIED_COHERENCE * power, power, 0).T.copy()
    is_occupied = coherent_power > _MIN_OCCUPIED_POWER_RATIO * coherent_power.max(axis=0)
    masks = ((1 << subbands)[:, None] * is_occupied).sum(axis=0)
    subband, bandwidth = _build_location_table(subband_count, primary).take(masks, axis=1)
    return subband, bandwidth if len(subbands) == subband_count else np.zeros_like(bandwidth)


@cache
def _build_location_table(subband_count: int, primary: int) -> Integer[np.ndarray, "2 masks"]:
    """The result of `_locate_frames` for each bit mask of occupied sub-bands."""
    locations = [(primary, 0)]
    for mask in range(1, 1 << subband_count):
        lowest, highest = (mask & -mask).bit_length() - 1, mask.bit_length() - 1
        # A frame's channel is the smallest aligned block that contains its occupied sub-bands.
        block_size = 1 << (lowest ^ highest).bit_length()
        contains_primary = primary // block_size == lowest // block_size
        locations.append((primary if contains_primary else lowest, 20 * block_size))
    return np.array(locations).T


def _detect_invalid_pilots(
    csi: Complex64[np.ndarray, "frames antennas 52"],
) -> Bool[np.ndarray, " frames"]:
    """Finds frames whose pilots lie far off the curve through their neighbors.

    With several streams, the pilots are not separated by stream as the data subcarriers are.
    """
    strongest = select_strongest_antenna(csi)
    slope = np.angle(compute_adjacent_correlation(strongest))
    rotation = subcarriers.make_complex(np.cos(slope), np.sin(slope))
    amplitude = np.sqrt(compute_energy(strongest) / SUBCARRIER_COUNT)
    errors = _compute_prediction_errors(strongest, rotation, _PILOT_COLUMNS)
    is_invalid = ((errors > _MIN_ERROR_OF_TWO_PILOTS * amplitude).sum(axis=0) >= 2) | (
        errors > _MIN_ERROR_OF_ALL_PILOTS * amplitude
    ).all(axis=0)
    if is_invalid.any():
        rows = np.flatnonzero(is_invalid)
        reference = _compute_prediction_errors(strongest[rows], rotation[rows], _REFERENCE_COLUMNS)
        min_error = _MIN_PILOT_ERROR_TO_NOISE_RATIO * np.sqrt(np.mean(reference**2, axis=0))
        is_invalid[rows] = (errors[:, rows] > min_error).sum(axis=0) >= 2
    return np.asarray(is_invalid)


def _compute_prediction_errors(
    csi: Complex64[np.ndarray, "frames 52"],
    rotation: Complex64[np.ndarray, " frames"],
    columns: Integer[np.ndarray, " columns"],
) -> Float[np.ndarray, "columns frames"]:
    """The distance of each value from a cubic through its four derotated neighbors."""
    neighbors = csi.take(np.arange(-2, 3)[:, None] + columns, axis=1)
    far_below, below, value, above, far_above = neighbors.transpose(1, 2, 0).copy()
    from_below = (4 * below - far_below * rotation) * rotation
    from_above = (4 * above - far_above * rotation.conj()) * rotation.conj()
    return np.asarray(np.abs(from_below + from_above - 6 * value) / 6)


def _interpolate_pilots(
    csi: Complex64[np.ndarray, "frames antennas 52"], bandwidth: int, subband: int
) -> subcarriers.SubcarrierEstimates:
    """Replaces the pilots of frames of `bandwidth` MHz, or none if that is 0."""
    if not bandwidth:
        return subcarriers.SubcarrierEstimates(csi, np.ones(SUBCARRIER_COUNT, bool))
    center = subcarriers.get_subband_center(bandwidth, subband)
    is_pilot = np.isin(center + SUBCARRIERS, subcarriers.get_pilot_subcarriers(bandwidth))
    subcarrier_map = subcarriers.build_subband_map(np.where(is_pilot, np.inf, SUBCARRIERS), 20, 0)
    return subcarrier_map.apply(csi[..., subcarrier_map.columns])


def _normalize_frames(csi: Complex64[np.ndarray, "frames antennas 52"]) -> None:
    """Scales in place. One power of two for all cores of a frame keeps their relative gain."""
    components = csi.view(np.float32)
    peak = np.abs(components).max(axis=(1, 2), keepdims=True)
    components *= np.ldexp(np.float32(1), _PEAK_BITS - np.frexp(peak)[1])


def _unpack_bins(
    words: UInt32[np.ndarray, "frames antennas bins"], bins: Integer[np.ndarray, " n"], chip: Chip
) -> Complex64[np.ndarray, "frames antennas n"]:
    if not chip.exponent_bits:
        return words.take(bins, axis=2).view("<i2").astype(np.float32).view(np.complex64)
    values = np.empty((*words.shape[:2], len(bins)), np.complex64)
    chunk_size = _VALUES_PER_CHUNK // values[0].size + 1
    for start in range(0, len(words), chunk_size):
        chunk = slice(start, start + chunk_size)
        real, imaginary = _unpack_floats(words[chunk].take(bins, axis=2), chip)
        values[chunk].real, values[chunk].imag = real, imaginary
    return values


def _unpack_floats(
    words: UInt32[np.ndarray, "*shape"], chip: Chip
) -> Iterator[Float32[np.ndarray, "*shape"]]:
    """Yields the real parts, then the imaginary parts.

    From the most significant bit, a word has the sign and magnitude of each, then one exponent.
    """
    bits, unused_bits = chip.mantissa_bits, 32 - chip.exponent_bits
    exponent = (words << unused_bits).view(np.int32) >> unused_bits
    scale = ((exponent + 127) << 23).view(np.uint32)
    for shift in chip.exponent_bits + bits, chip.exponent_bits:
        magnitude = (words >> shift & (1 << bits - 1) - 1).view(np.int32).astype(np.float32)
        signed_scale = scale | words >> shift + bits - 1 << 31
        yield magnitude * signed_scale.view(np.float32)
