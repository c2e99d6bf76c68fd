"""Infers which axes of an array hold frames, antennas, subcarriers and complex components."""

from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from csi2q_jax.captures.formats.esp32_layouts import (
    L_LTF_VALUE_COUNTS,
    convert_pairs,
    has_exact_l_ltf_nulls,
)
from csi2q_jax.captures.formats.subcarrier_order import clip_magnitudes
from csi2q_jax.captures.quality import compute_adjacent_correlation
from csi2q_jax.captures.reader import UnsupportedFormatError
from csi2q_jax.captures.subcarriers import make_complex
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Complex, Complex64

MAX_ANTENNAS = 16
SHAPE_REMEDY = (
    "Save complex values as [frames, 52] or [frames, antennas, 52], on subcarriers -26 to 26"
)
# Coherence along the subcarrier axis is near 1. Along the frame axis, a receiver's random phase
# makes it near 0, unless that phase was removed.
_MIN_SMOOTH_COHERENCE, _MAX_ROUGH_COHERENCE = 0.8, 0.6
_MIN_COHERENCE_LENGTH = 24
_SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH = 8, 32
_SCAN_FRAME_COUNT = 1 << 13

type _Encoding = Literal["complex", "cartesian", "radians", "degrees", "esp32"]


class ArrayFormat(NamedTuple):
    """How an array stores CSI.

    Attributes:
        encoding: "complex"; or a last axis of real and imaginary parts ("cartesian") or of
            amplitude and phase ("radians", "degrees"); or ESP32 buffers ("esp32").
        axes: The axes of frames, antennas and subcarriers, after missing axes are prepended.
    """

    encoding: _Encoding
    axes: tuple[int, int, int]

    def transpose_array(self, array: np.ndarray) -> np.ndarray:
        """Returns a view of `array` as [frames, antennas, subcarriers, optional components]."""
        has_components = self.encoding in ("cartesian", "radians", "degrees")
        shape = _pad_shape(array.shape[:-1] if has_components else array.shape)
        if has_components:
            return array.reshape(*shape, 2).transpose(*self.axes, 3)
        return array.reshape(shape).transpose(self.axes)

    def convert_to_complex(self, values: np.ndarray) -> Complex64[np.ndarray, "frames antennas n"]:
        """Returns a contiguous complex copy of some frames of `transpose_array`'s result."""
        with np.errstate(all="ignore"):
            if self.encoding == "cartesian":
                return make_complex(values[..., 0], values[..., 1])
            if self.encoding == "esp32":
                return convert_pairs(values[:, 0])[:, None]
            if self.encoding != "complex":
                phase = values[..., 1] * (np.pi / 180 if self.encoding == "degrees" else 1.0)
                values = values[..., 0] * np.exp(1j * phase)
            return np.array(values, np.complex64, order="C")


def sample_frames(get_frames: Callable[[], np.ndarray]) -> np.ndarray:
    """Selects a few runs of consecutive frames, spread over an array.

    Args:
        get_frames: Returns the array, with frames on the first axis.

    Returns:
        Up to 256 frames that are finite and not all zero. It is empty only if there are none.
    """

    def select_usable(frames: np.ndarray) -> np.ndarray:
        axes = tuple(range(1, frames.ndim))
        return frames[np.isfinite(frames).all(axis=axes) & frames.any(axis=axes)]

    frame_count, max_count = len(get_frames()), _SAMPLE_RUN_COUNT * _SAMPLE_RUN_LENGTH
    step = max(frame_count // _SAMPLE_RUN_COUNT, _SAMPLE_RUN_LENGTH)
    starts = range(0, frame_count, step)[:_SAMPLE_RUN_COUNT]
    frames = get_frames()
    sample = select_usable(np.concatenate([frames[i : i + _SAMPLE_RUN_LENGTH] for i in starts]))
    for start in range(0, frame_count, _SCAN_FRAME_COUNT):
        if len(sample):
            break
        sample = select_usable(get_frames()[start : start + _SCAN_FRAME_COUNT])[:max_count]
    return sample


def infer_array_format(
    get_array: Callable[[], np.ndarray],
    subcarrier_counts: Collection[int],
    frame_count: int | None = None,
    *,
    has_leading_frames: bool = False,
) -> ArrayFormat:
    """Infers the format of an array from its shape and, where that is not enough, its values.

    Args:
        get_array: Returns the array.
        subcarrier_counts: The lengths that the subcarrier axis may have.
        frame_count: The number of frames, if another variable gives it.
        has_leading_frames: Whether the first axis is known to hold the frames.

    Returns:
        The format.

    Raises:
        UnsupportedFormatError: The array is not CSI, or its format is ambiguous.
    """
    shape, dtype = get_array().shape, get_array().dtype
    description = f"an array of {dtype} with shape {shape}"
    encoding: _Encoding = "complex"
    if dtype.kind in "iuf" and shape[-1:] == (2,):
        encoding, shape = "cartesian", shape[:-1]
    elif dtype.kind in "iuf" and len(shape) == 2 and all(shape) and _has_esp32_buffers(get_array):
        return ArrayFormat("esp32", (1, 0, 2))
    elif dtype.kind != "c":
        raise UnsupportedFormatError(
            f"{description} is not complex, and does not show whether its values are amplitudes "
            f"or interleaved parts, or which part comes first. {SHAPE_REMEDY}."
        )
    axis_orders = _list_axis_orders(shape)
    shape = _pad_shape(shape)
    candidates = [
        ArrayFormat(encoding, axes)
        for axes in axis_orders
        if shape[axes[2]] in subcarrier_counts and not (has_leading_frames and axes[0] == 2)
    ]
    if not candidates:
        raise UnsupportedFormatError(
            f"{description} has no known layout. {SHAPE_REMEDY}, with one spatial stream and at "
            f"most {MAX_ANTENNAS} antennas. For other subcarriers, add a variable named "
            "subcarriers with the index of each, in a .npz or .mat file."
        )
    if encoding == "cartesian":
        components = sample_frames(lambda: candidates[0].transpose_array(get_array()))
        encoding = _infer_component_encoding(components, description)
        candidates = [x._replace(encoding=encoding) for x in candidates]
    if frame_count is not None:
        candidates = [x for x in candidates if shape[x.axes[0]] == frame_count] or candidates
    frame_axis, _, subcarrier_axis = candidates[0].axes
    is_conventional = subcarrier_axis == 2 or shape[frame_axis] < _MIN_COHERENCE_LENGTH
    if len(candidates) == 1 and (is_conventional or has_leading_frames):
        return candidates[0]
    return _select_by_coherence(get_array, candidates, shape, description)


def _pad_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Drops axes of length 1 from more than three axes, or prepends them to fewer."""
    if len(shape) > 3:
        shape = tuple(length for length in shape if length != 1)
    return (1,) * (3 - len(shape)) + shape


def _list_axis_orders(shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """Lists the plausible assignments of (frame, antenna, subcarrier) axes, most usual first."""
    is_matrix = sum(length != 1 for length in shape) <= 2 and len(shape) != 3
    shape = _pad_shape(shape)
    if len(shape) != 3 or not all(shape):
        return []
    if is_matrix or (shape[0] == 1 and shape[1] > MAX_ANTENNAS):
        return [(1, 0, 2), (2, 0, 1)]
    # [antennas, subcarriers, frames] is considered only if the last axis cannot be antennas.
    middle = (0, 2, 1) if shape[2] <= MAX_ANTENNAS else (2, 0, 1)
    return [axes for axes in ((0, 1, 2), (2, 1, 0), middle) if shape[axes[1]] <= MAX_ANTENNAS]


def _has_esp32_buffers(get_array: Callable[[], np.ndarray]) -> bool:
    if get_array().shape[1] not in L_LTF_VALUE_COUNTS:
        return False
    sample = sample_frames(get_array)
    is_signed_integer = len(sample) > 0 and sample.min() < 0 and (sample % 1 == 0).all()
    return bool(is_signed_integer and has_exact_l_ltf_nulls(sample).mean() > 0.5)


def _infer_component_encoding(sample: np.ndarray, description: str) -> _Encoding:
    """Distinguishes real and imaginary parts from amplitude and phase."""
    if not len(sample):
        return "cartesian"
    first, second = np.moveaxis(sample.astype(float), -1, 0)
    is_integral = bool((sample % 1 == 0).all())
    half_turns: dict[_Encoding, float] = {"radians": np.pi, "degrees": 180.0}
    for encoding, half_turn in half_turns.items():
        if first.min() >= 0 and _is_wrapped_phase(second, half_turn):
            return encoding
    # A random carrier phase gives real and imaginary parts both signs.
    could_be_amplitude = first.min() >= 0 and second.any()
    could_be_phase_first = second.min() >= 0 and first.any() and np.abs(first).max() <= 2 * np.pi
    could_be_decibels = _is_wrapped_phase(second, np.pi) and not _is_wrapped_phase(first, np.pi)
    if not is_integral and (could_be_amplitude or could_be_phase_first or could_be_decibels):
        raise UnsupportedFormatError(
            f"the last axis of {description} may hold amplitude and phase rather than real and "
            "imaginary parts. Save complex values: amplitude * exp(1j * phase) or I + 1j * Q."
        )
    return "cartesian"


def _is_wrapped_phase(values: np.ndarray, half_turn: float) -> bool:
    """Tests whether values fill one turn exactly, and jump between its two ends."""
    scaled = values / half_turn
    lowest, highest = scaled.min(), scaled.max()
    is_bounded = (lowest >= -1.001 and highest <= 1.001) or (lowest >= 0 and highest <= 2.001)
    largest_step = np.abs(np.diff(scaled, axis=-1)).max(initial=0)
    return bool(is_bounded and largest_step > 1.7)


def _measure_coherence(csi: Complex[np.ndarray, "*rows n"]) -> float:
    """Returns the median normalized correlation of adjacent values along the last axis."""
    clipped = clip_magnitudes(csi)
    with np.errstate(invalid="ignore"):
        coherence = np.abs(compute_adjacent_correlation(clipped))
        coherence /= compute_adjacent_correlation(np.abs(clipped))
    coherence = coherence[np.isfinite(coherence)]
    return float(np.median(coherence)) if len(coherence) else 0.0


def _select_by_coherence(
    get_array: Callable[[], np.ndarray],
    candidates: list[ArrayFormat],
    shape: tuple[int, ...],
    description: str,
) -> ArrayFormat:
    def load_sample(array_format: ArrayFormat) -> np.ndarray:
        frames = sample_frames(lambda: array_format.transpose_array(get_array()))
        return array_format.convert_to_complex(frames).astype(complex)

    samples = [load_sample(candidate) for candidate in candidates]
    if not len(samples[0]):
        return candidates[0]
    coherences = [_measure_coherence(sample) for sample in samples]
    best, *others = sorted(range(len(candidates)), key=lambda index: -coherences[index])
    if not others:
        is_rough = coherences[best] < _MAX_ROUGH_COHERENCE
        if is_rough and _measure_coherence(samples[best].T) > _MIN_SMOOTH_COHERENCE:
            frame_axis, _, subcarrier_axis = candidates[best].axes
            raise UnsupportedFormatError(
                f"{description} appears to hold {shape[subcarrier_axis]} frames of "
                f"{shape[frame_axis]} subcarriers, which is no known layout. Add a variable named "
                "subcarriers with the index of each, in a .npz or .mat file."
            )
        return candidates[best]
    if coherences[others[0]] < min(_MAX_ROUGH_COHERENCE, coherences[best] - 0.2):
        return candidates[best]
    # Without evidence, the documented shape applies if it is the only one with 52 subcarriers.
    has_52_subcarriers = [shape[x.axes[2]] == SUBCARRIER_COUNT for x in candidates]
    if candidates[0].axes[2] == 2 and not any(has_52_subcarriers[1:]):
        return candidates[0]
    raise UnsupportedFormatError(
        f"the values of {description} do not show which axis holds the frames. Remove one frame, "
        "or, if the two axes differ in length, add a variable named time with one value per frame."
    )
