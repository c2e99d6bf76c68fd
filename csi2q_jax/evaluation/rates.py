"""Metrics as functions of the captures' weights, which serve the estimates and the bootstrap."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse, special

from csi2q_jax.evaluation.bootstrap import REPLICATE_COUNT, compute_interval, draw_capture_weights
from csi2q_jax.evaluation.curves import (
    DetCurve,
    accumulate_histogram,
    compute_eer,
    compute_frr_at_far,
)

# With many captures, fewer replicates bound the time and the memory.
_MAX_WEIGHT_COUNT, _MIN_REPLICATE_COUNT = 4_000_000, 200
# The FARs at which the replicates' curves are sampled, evenly spaced in normal deviates.
_FAR_GRID = special.ndtr(np.linspace(-3.3, 3.3, 200))

type _Weights = Float[np.ndarray, "replicates captures"]
type _Metrics = dict[str, Float[np.ndarray, " replicates"]]


class Trials(NamedTuple):
    """The results of frames or windows, with devices and captures numbered from 0 without gaps.

    Attributes:
        captures: The capture of each row. A capture holds one device.
        devices: The true device.
        matches: The best match; -1 if the row is unusable, or if that device has no rows.
        is_enrolled: Whether the true device is enrolled.
        is_accepted: Whether the row got an enrolled name.
        is_correct: Whether that name is the true device's.
        unknown_scores: Higher for an unknown device.
    """

    captures: Int[np.ndarray, " rows"]
    devices: Int[np.ndarray, " rows"]
    matches: Int[np.ndarray, " rows"]
    is_enrolled: Bool[np.ndarray, " rows"]
    is_accepted: Bool[np.ndarray, " rows"]
    is_correct: Bool[np.ndarray, " rows"]
    unknown_scores: Float[np.ndarray, " rows"]


def estimate_metrics(trials: Trials, fars: Sequence[float]) -> dict[str, Any]:
    """Computes the metrics in which every row has the same weight.

    Args:
        trials: The rows.
        fars: The FARs at which to compute the true acceptance rate.

    Returns:
        The metrics by their keys in metrics.json. One that is undefined is None.
    """
    weights = np.ones((1, trials.captures.max(initial=-1) + 1))
    metrics = _compute_metrics(trials, weights, np.unique(trials.unknown_scores), fars, 1)
    return {name: float(metrics[name][0]) if name in metrics else None for name in _list_keys(fars)}


def estimate_intervals(trials: Trials, fars: Sequence[float]) -> dict[str, Any]:
    """Computes 95% bootstrap confidence intervals over captures.

    Args:
        trials: The rows.
        fars: The FARs at which to compute the true acceptance rate.

    Returns:
        The lower and the upper limit for each key of `estimate_metrics`. It is None if the
        enrolled or the unknown devices that the metric depends on have fewer than two captures.
    """
    rows = np.unique(trials.captures, return_index=True)[1]
    count = np.clip(_MAX_WEIGHT_COUNT // max(len(rows), 1), _MIN_REPLICATE_COUNT, REPLICATE_COUNT)
    weights = draw_capture_weights(trials.devices[rows], trials.is_enrolled[rows], int(count))[1:]
    thresholds = _select_thresholds(trials.unknown_scores[~trials.is_enrolled], fars)
    metrics = _compute_metrics(trials, weights, thresholds, fars, 2)
    return {
        name: [*compute_interval(metrics[name])] if name in metrics else None
        for name in _list_keys(fars)
    }


def _list_keys(fars: Sequence[float]) -> list[str]:
    return [
        *("accuracy", "balanced_accuracy", "macro_f1", "auroc", "eer", "oscr"),
        *map(_format_tar_key, fars),
        *("far", "frr", "enrolled_named", "open_world_accuracy"),
    ]


def _format_tar_key(far: float) -> str:
    return f"tar_at_far_{np.format_float_positional(far)}"


def _select_thresholds(
    impostor_scores: Float[np.ndarray, " rows"], fars: Sequence[float]
) -> Float[np.ndarray, " thresholds"]:
    """The FAR changes only at an impostor's score, so the corners of a curve are on either side."""
    scores = np.unique(impostor_scores)
    if len(scores) > len(_FAR_GRID):
        levels = np.concatenate([[0, 1], fars, _FAR_GRID])
        scores = np.quantile(impostor_scores, levels, method="higher")
    return np.unique([np.nextafter(scores, -np.inf), scores])


def _compute_metrics(
    trials: Trials,
    weights: _Weights,
    thresholds: Float[np.ndarray, " thresholds"],
    fars: Sequence[float],
    min_capture_count: int,
) -> _Metrics:
    """Omits a metric for which the enrolled or the unknown devices have too few captures."""
    is_enrolled, is_accepted = trials.is_enrolled, trials.is_accepted
    has_enrolled, has_unknown = (
        len(np.unique(trials.captures[mask])) >= min_capture_count
        for mask in (is_enrolled, ~is_enrolled)
    )

    def compute_rate(flags: np.ndarray, mask: np.ndarray) -> Float[np.ndarray, " replicates"]:
        sums = _sum_weights(trials, weights, mask, flags.astype(int), 2)
        return sums[:, 1] / sums.sum(1)

    metrics: _Metrics = {}
    if has_enrolled:
        metrics |= _compute_device_averages(trials, weights)
        metrics["accuracy"] = compute_rate(trials.matches == trials.devices, is_enrolled)
        metrics["frr"] = compute_rate(~is_accepted, is_enrolled)
        metrics["enrolled_named"] = compute_rate(trials.is_correct, is_enrolled)
    if has_unknown:
        metrics["far"] = compute_rate(is_accepted, ~is_enrolled)
    if has_enrolled or has_unknown:
        is_right = np.where(is_enrolled, trials.is_correct, ~is_accepted)
        metrics["open_world_accuracy"] = compute_rate(is_right, np.ones_like(is_enrolled))
    if has_enrolled and has_unknown:
        metrics |= _compute_curve_metrics(trials, weights, thresholds, fars, metrics["accuracy"])
    return metrics


def _compute_device_averages(trials: Trials, weights: _Weights) -> _Metrics:
    devices, matches, is_enrolled = trials.devices, trials.matches, trials.is_enrolled
    device_count = devices.max() + 1
    row_counts, correct_counts, predicted_counts = (
        _sum_weights(trials, weights, is_enrolled & mask, bins, device_count)
        for mask, bins in ((True, devices), (matches == devices, devices), (matches >= 0, matches))
    )
    # A device's weight is the mean of its captures', so it is 1 unless it has a single capture.
    is_first_row = np.zeros(len(devices), bool)
    is_first_row[np.unique(trials.captures, return_index=True)[1]] = True
    device_weights = _sum_weights(
        trials, weights, is_first_row & is_enrolled, devices, device_count
    ) / np.bincount(devices[is_first_row])
    row_counts = np.where(row_counts > 0, row_counts, 1)
    return {
        "balanced_accuracy": np.average(correct_counts / row_counts, 1, device_weights),
        "macro_f1": np.average(
            2 * correct_counts / (row_counts + predicted_counts), 1, device_weights
        ),
    }


def _compute_curve_metrics(
    trials: Trials,
    weights: _Weights,
    thresholds: Float[np.ndarray, " thresholds"],
    fars: Sequence[float],
    accuracy: Float[np.ndarray, " replicates"],
) -> _Metrics:
    bins, is_enrolled = np.searchsorted(thresholds, trials.unknown_scores), trials.is_enrolled
    far, tar, matched_tar = (
        accumulate_histogram(_sum_weights(trials, weights, mask, bins, len(thresholds) + 1))
        for mask in (~is_enrolled, is_enrolled, is_enrolled & (trials.matches == trials.devices))
    )
    curve = DetCurve(far, 1 - tar)
    # Integrating the complements keeps the area of perfect separation at exactly 1.
    metrics = {
        "auroc": 1 - np.trapezoid(curve.frr, far),
        "eer": compute_eer(curve),
        "oscr": accuracy * (1 - np.trapezoid(1 - matched_tar, far)),
    }
    # A FAR below one row of the unknown devices cannot be measured.
    min_far = 1 / np.count_nonzero(~is_enrolled)
    return metrics | {
        _format_tar_key(x): 1 - compute_frr_at_far(curve, x) for x in fars if x >= min_far
    }


def _sum_weights(
    trials: Trials,
    weights: _Weights,
    mask: Bool[np.ndarray, " rows"],
    bins: Int[np.ndarray, " rows"],
    bin_count: int,
) -> Float[np.ndarray, "replicates bins"]:
    """Returns the histogram of the rows in `mask`, each with the weight of its capture."""
    indices = trials.captures[mask], bins[mask]
    counts = sparse.csc_array((np.ones(len(indices[0])), indices), (weights.shape[1], bin_count))
    return np.asarray(weights @ counts)
