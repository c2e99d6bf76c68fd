"""Infers the subcarrier order where a file does not record them."""

from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.quality import compute_adjacent_correlation, compute_energy
from csi2q_jax.captures.subcarriers import make_complex

if TYPE_CHECKING:
    from jaxtyping import Complex, Float

_WINDOW_HALF_WIDTH = 4
_WINDOW_OFFSETS = np.arange(-_WINDOW_HALF_WIDTH, _WINDOW_HALF_WIDTH)
_ERROR_FLOOR = 1e-3
_POOLED_ERROR_FLOOR = 1e-5
# A smaller log10 power ratio between DC and the band edges, 1.5 dB, is not counted as a fade.
_MAX_FILTER_RIPPLE = 0.15

DECISIVE_CONTINUITY = 0.8
"""The DC filter of Broadcom chips gives single ascending frames a continuity as low as -0.72."""

SIGNIFICANT_STABILITY = 3.5
_MIN_STABILITY_FRAME_COUNT = 16
_SIGNIFICANT_POOLED_CONTINUITY = 1.1
_SIGNIFICANT_NOTCH_DEPTH = 0.2


class OrderEvidence(NamedTuple):
    """Statistics that are positive for ascending order and negative for FFT order.

    Attributes:
        continuity: The log10 ratio of the squared steps at the two possible positions of DC.
        stability: Compares, in standard deviations, how much the phase across those positions
            varies between frames. Timing jitter rotates the band edges against each other, but
            not adjacent subcarriers.
        windows: The normalized values around the center and around the junction, without the
            mean phase slope. Weaker evidence is computed from them only if it is needed.
        dc_gap: The difference between the indices of adjacent columns at DC.
    """

    continuity: Float[np.ndarray, " frames"]
    stability: float
    windows: Complex[np.ndarray, "2 frames 8"]
    dc_gap: int


def clip_magnitudes(csi: Complex[np.ndarray, "*rows n"]) -> Complex[np.ndarray, "*rows n"]:
    """Limits the influence of null subcarriers, in which some receivers leave huge values.

    Args:
        csi: Rows of values.

    Returns:
        The values, with magnitudes clipped at each row's 80th percentile.
    """
    magnitude = np.abs(csi)
    limit = np.quantile(magnitude, 0.8, axis=-1, keepdims=True, method="lower")
    return np.asarray(csi * (np.minimum(magnitude, limit) / np.where(magnitude > 0, magnitude, 1)))


def measure_order_evidence(
    csi: Complex[np.ndarray, "frames subcarriers"], dc_gap: int = 2
) -> OrderEvidence:
    """Compares the center of each row with the junction of its last and first columns.

    The subcarriers on either side of DC meet at the center in ascending order, and at that
    junction in FFT order. The band edges, whose values are unrelated, meet at the other.

    Args:
        csi: Rows with equally many subcarriers on each side of DC, with or without DC itself.
        dc_gap: The difference between the indices of adjacent columns at DC.

    Returns:
        The evidence.
    """
    tiny = np.finfo(float).tiny
    csi = np.ascontiguousarray(csi, complex)
    half = (csi.shape[1] + 1) // 2
    correlation = sum(map(compute_adjacent_correlation, (csi[:, :-half], csi[:, half:])))
    scale = np.sqrt(np.maximum(compute_energy(csi) / csi.shape[1], tiny))
    indices, basis, _ = _build_window_bases(dc_gap)
    # The window at the center, then the one at the junction, without the mean phase slope.
    windows = csi.take([half + _WINDOW_OFFSETS, _WINDOW_OFFSETS], axis=1).swapaxes(0, 1).copy()
    phases = -np.angle(correlation).astype(np.float32)[:, None] * indices.astype(np.float32)
    windows *= make_complex(np.cos(phases), np.sin(phases)) / scale[:, None]

    energies = np.abs(windows @ basis) ** 2
    residuals = (compute_energy(windows) - energies.sum(axis=2)).ravel()
    noise = np.sort(residuals)[len(residuals) // 2]
    center_step, junction_step = energies[..., 2] + noise + _ERROR_FLOOR

    left, right = np.split(windows[..., _WINDOW_HALF_WIDTH - 2 : _WINDOW_HALF_WIDTH + 2], 2, axis=2)
    products = np.vecdot(left, right)
    resultant = np.abs(products.sum(axis=1)) / np.maximum(np.abs(products).sum(axis=1), tiny)
    center_variance, junction_variance = 1 - resultant + _ERROR_FLOOR
    product_powers = np.mean(np.abs(products) ** 2, axis=1) + tiny
    input_powers = np.mean(compute_energy(left) + compute_energy(right), axis=1) + tiny
    center_power, junction_power = product_powers / input_powers
    ratio = np.log10(junction_variance / center_variance)
    # Noise alone makes the phase unstable in a fade, so the ratio must also hold per unit of power.
    fade = np.log10(junction_power / center_power)
    fade -= np.clip(fade, -_MAX_FILTER_RIPPLE, _MAX_FILTER_RIPPLE)
    # The base-10 logarithm of a ratio of two variances has a deviation of 0.87 / sqrt(n).
    stability = sorted([ratio, ratio + fade, 0.0])[1] * np.sqrt(len(csi)) / 0.87
    return OrderEvidence(np.log10(junction_step / center_step), float(stability), windows, dc_gap)


def infer_fft_order(evidence: OrderEvidence) -> bool | None:
    """Decides the order of an array whose columns are expected to ascend.

    Args:
        evidence: The evidence of its frames.

    Returns:
        True if FFT order is certain, None if it is only likely, and False otherwise.
    """
    continuity = evidence.continuity.mean() / DECISIVE_CONTINUITY
    stability = evidence.stability / SIGNIFICANT_STABILITY
    if stability > 1 or continuity > 1:
        return False
    notch = _measure_notch_depth(evidence.windows) / _SIGNIFICANT_NOTCH_DEPTH
    # A notch is a step at DC, so it can make FFT order look continuous.
    if continuity > 0.4 and notch >= -1:
        return False
    frame_count = len(evidence.continuity)
    # With many frames, a ratio of variances can be significant and yet too small to rely on.
    min_stability = 1.5 * max(np.sqrt(frame_count / 64), 1)
    if stability < -min_stability and frame_count >= _MIN_STABILITY_FRAME_COUNT:
        return True
    if notch > 1 and stability > -1 and continuity > -1:
        return False
    if continuity < -1:
        return True
    if continuity < -0.7 or stability < -1 or notch < -1:
        return None
    pooled = _measure_pooled_continuity(evidence) / _SIGNIFICANT_POOLED_CONTINUITY
    return None if notch < 0.4 and (pooled < -1 or (pooled < -0.45 and stability < -0.3)) else False


@cache
def _build_window_bases(dc_gap: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a window's subcarriers, and orthonormal bases for one frame and for a mean.

    The first is a line and a step. The second is a parabola, a step and a kink.
    """
    is_upper = _WINDOW_OFFSETS >= 0
    indices = _WINDOW_OFFSETS + (dc_gap - 1) * is_upper
    line = [np.ones(len(indices)), indices]
    basis, pooled_basis = (
        np.linalg.qr(np.stack(columns, axis=1)).Q
        for columns in ([*line, is_upper], [*line, indices**2, is_upper, indices * is_upper])
    )
    return indices, basis, pooled_basis


def _measure_pooled_continuity(evidence: OrderEvidence) -> float:
    """Returns the continuity of the mean of the phase-aligned frames, which has far less noise."""
    windows, (*_, basis) = evidence.windows, _build_window_bases(evidence.dc_gap)
    references: np.ndarray = windows[:, :1]
    products: np.ndarray = np.vecdot(references, windows)
    rotations = np.exp(-1j * np.angle(products))
    means = (rotations[:, None] @ windows)[:, 0] / windows.shape[1]
    energies = np.abs(means @ basis) ** 2
    noise = (compute_energy(means).sum() - energies.sum()) / (len(basis) - basis.shape[1])
    center_error, junction_error = energies[:, 3:].sum(axis=1) + noise + _POOLED_ERROR_FLOOR
    return float(np.log10(junction_error / center_error))


def _measure_notch_depth(windows: Complex[np.ndarray, "2 frames 8"]) -> float:
    """Returns how much deeper the notch is at the center than at the junction, in nepers.

    The DC filter of Broadcom chips gives about 0.5.
    """
    inner, outer = windows[..., [3, 4]], windows[..., [1, 6]]
    amplitude_drops = np.log((np.abs(outer) + _ERROR_FLOOR) / (np.abs(inner) + _ERROR_FLOOR))
    # A causal filter also rotates the two sides in opposite directions, unlike a roll-off.
    rotations = np.angle(inner * outer.conj()) * [1, -1]
    phase_swing = np.maximum(rotations.min(axis=2), -rotations.max(axis=2))
    depths = np.minimum(amplitude_drops.min(axis=2), phase_swing)
    center_depth, junction_depth = np.maximum(depths.mean(axis=1), 0)
    return float(center_depth - junction_depth)
