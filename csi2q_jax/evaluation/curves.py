"""Open-set metrics over all thresholds. A row is accepted if its unknown score is low."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float


class DetCurve(NamedTuple):
    """A detection error tradeoff (DET) curve, from rejecting every row to accepting every row.

    Attributes:
        far: The false acceptance rate at each threshold, in increasing order.
        frr: The false rejection rate at each threshold.
        operating_point: The FAR and the FRR at the model's own threshold, if there is one.
    """

    far: Float[np.ndarray, "*batch thresholds"]
    frr: Float[np.ndarray, "*batch thresholds"]
    operating_point: tuple[float, float] | None = None


def compute_det_curve(
    is_enrolled: Bool[np.ndarray, " rows"],
    unknown_scores: Float[np.ndarray, " rows"],
    weights: Float[np.ndarray, " rows"] | None = None,
) -> DetCurve:
    """Sweeps the threshold over the scores.

    Args:
        is_enrolled: Whether each row is from an enrolled device. Both values must occur.
        unknown_scores: Higher for an unknown device.
        weights: The weight of each row; equal by default.

    Returns:
        The curve, without an operating point.
    """
    bins = np.unique(unknown_scores, return_inverse=True)[1]
    weights = np.ones(len(bins)) if weights is None else weights
    unknown, enrolled = (np.bincount(bins, weights * mask) for mask in (~is_enrolled, is_enrolled))
    return DetCurve(accumulate_histogram(unknown), 1 - accumulate_histogram(enrolled))


def accumulate_histogram(
    histogram: Float[np.ndarray, "*batch bins"],
) -> Float[np.ndarray, "*batch bins+1"]:
    """Returns the fraction of `histogram` below each bin edge; zeros if it is empty."""
    sums = np.cumulative_sum(histogram, axis=-1, include_initial=True)
    return sums / np.maximum(sums[..., -1:], np.finfo(float).tiny)


def compute_eer(curve: DetCurve) -> Float[np.ndarray, " *batch"]:
    """Returns the equal error rate of `curve`, interpolated linearly between two thresholds."""
    differences = curve.far - curve.frr
    index = np.argmax(differences >= 0, axis=-1, keepdims=True)
    far_before, far_after, before, after = (
        np.take_along_axis(values, index + offset, -1)[..., 0]
        for values in (curve.far, differences)
        for offset in (-1, 0)
    )
    return far_before + (far_after - far_before) * before / (before - after)


def compute_frr_at_far(curve: DetCurve, max_far: float) -> Float[np.ndarray, " *batch"]:
    """Returns the lowest FRR of `curve` at a FAR of at most `max_far`, without interpolation."""
    return np.min(curve.frr, axis=-1, where=curve.far <= max_far, initial=1)
