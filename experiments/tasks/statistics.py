"""Device-averaged metrics of stored scores, with bootstrap confidence intervals over captures."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Float

from csi2q_jax.evaluation import bootstrap
from csi2q_jax.evaluation.curves import DetCurve, compute_det_curve
from csi2q_jax.utils.grouping import encode_labels, group_indices
from experiments.framework.spread import Estimate
from experiments.tasks.scoring import TaskScores

INTERVAL_METHOD = (
    "Each device has the same weight, and only complete windows count. Brackets give the 95% "
    f"percentile interval of the mean over seeds, from {bootstrap.REPLICATE_COUNT:,} bootstrap "
    f"replicates that {bootstrap.RESAMPLING_METHOD} The intervals do not cover the variation "
    "between seeds, days or sites."
)

type _Replicates = Float[np.ndarray, " replicates"]
type _Weights = Float[np.ndarray, "replicates captures"]


def estimate_window_metrics(runs: Sequence[TaskScores], length: int) -> dict[str, Estimate]:
    """Computes the metrics of identification.

    Args:
        runs: One result per seed, on the same captures.
        length: The window length.

    Returns:
        The "accuracy", "auroc", "far", "frr" and "ccr". An undefined metric has NaN values.
    """
    counts = _count_windows(runs[0], length, True)
    enrolled, unknown = _draw_weights(runs[0], counts)
    replicates = {
        "accuracy": [enrolled @ _count_windows(x, length, x.is_match) for x in runs],
        "auroc": [((unknown @ _count_ordered_pairs(x, length)) * enrolled).sum(1) for x in runs],
        "far": [unknown @ _count_windows(x, length, x.is_accepted) for x in runs],
        "frr": [enrolled @ _count_windows(x, length, ~x.is_accepted) for x in runs],
        "ccr": [enrolled @ _count_windows(x, length, x.is_correct) for x in runs],
    }
    return {name: _summarize_replicates(x, name != "auroc") for name, x in replicates.items()}


def estimate_watch_rates(runs: Sequence[TaskScores]) -> dict[str, Estimate]:
    """Computes the rates of the verdicts of `watch`.

    Args:
        runs: One result per seed, on the same captures.

    Returns:
        "false_alert" and "verified" of the enrolled devices' captures, and "detected" and
        "falsely_genuine" of the unknown devices' captures.
    """
    enrolled, unknown = _draw_weights(runs[0], np.ones(len(runs[0].devices)))
    replicates = {
        "false_alert": [enrolled @ x.has_alert for x in runs],
        "verified": [enrolled @ x.ends_genuine for x in runs],
        "detected": [unknown @ x.has_alert for x in runs],
        "falsely_genuine": [unknown @ x.has_genuine_verdict for x in runs],
    }
    return {name: _summarize_replicates(values, True) for name, values in replicates.items()}


def pool_det_curve(runs: Sequence[TaskScores], length: int) -> DetCurve | None:
    """Computes the device-averaged DET curve of the windows of all seeds.

    Args:
        runs: One result per seed, on the same captures.
        length: The window length.

    Returns:
        The curve with its operating point, or None without windows of both kinds of device.
    """
    first, rows = runs[0], runs[0].lengths == length
    enrolled, unknown = (x[0] for x in _draw_weights(first, _count_windows(first, length, True)))
    if np.isnan([enrolled, unknown]).any():
        return None
    captures = np.tile(first.capture_indices[rows], len(runs))
    scores = np.concatenate([x.unknown_scores[rows] for x in runs])
    is_accepted = np.concatenate([x.is_accepted[rows] for x in runs])
    curve = compute_det_curve(first.is_enrolled[captures], scores, (enrolled + unknown)[captures])
    far = np.average(is_accepted, weights=unknown[captures])
    frr = np.average(~is_accepted, weights=enrolled[captures])
    return curve._replace(operating_point=(float(far), float(frr)))


def _draw_weights(
    scores: TaskScores, window_counts: Float[np.ndarray, " captures"]
) -> tuple[_Weights, _Weights]:
    """Returns the weight of one window of each capture, for enrolled and for unknown devices.

    Row 0 is the sample itself. In a row, the weights of all windows add up to 1, or are NaN if
    there are no windows.
    """
    is_used = window_counts > 0
    draws = np.zeros((1 + bootstrap.REPLICATE_COUNT, len(window_counts)))
    draws[:, is_used] = bootstrap.draw_capture_weights(
        scores.devices[is_used], scores.is_enrolled[is_used]
    )
    results = []
    for is_selected in (scores.is_enrolled, ~scores.is_enrolled):
        captures = np.flatnonzero(is_selected & is_used)
        weights = np.full_like(draws, 0 if len(captures) else np.nan)
        groups = [captures[x] for x in group_indices(encode_labels(scores.devices[captures]))]
        for group in groups:
            # A device with one capture is resampled as a whole, so its weight must vary.
            totals = draws[: None if len(group) > 1 else 1, group] @ window_counts[group]
            weights[:, group] = draws[:, group] / totals[:, None] / len(groups)
        results.append(weights)
    return results[0], results[1]


def _count_windows(
    scores: TaskScores, length: int, mask: Bool[np.ndarray, " windows"] | bool
) -> Float[np.ndarray, " captures"]:
    rows = (scores.lengths == length) & mask
    return np.bincount(scores.capture_indices[rows], minlength=len(scores.devices))


def _count_ordered_pairs(scores: TaskScores, length: int) -> Float[np.ndarray, "captures captures"]:
    """Entry [i, j] is the Mann-Whitney U of capture i's scores against enrolled capture j's."""
    rows, capture_count = scores.lengths == length, len(scores.devices)
    values, captures = scores.unknown_scores[rows], scores.capture_indices[rows]
    is_unknown, counts = ~scores.is_enrolled[captures], np.zeros((capture_count, capture_count))
    for index in np.flatnonzero(scores.is_enrolled):
        reference = np.sort(values[captures == index])
        ranks = [reference.searchsorted(values[is_unknown], side) for side in ("left", "right")]
        counts[:, index] = np.bincount(captures[is_unknown], np.mean(ranks, 0), capture_count)
    return counts


def _summarize_replicates(seed_replicates: Sequence[_Replicates], is_rate: bool) -> Estimate:
    interval = bootstrap.compute_interval(np.mean(seed_replicates, 0)[1:])
    return Estimate(tuple(float(x[0]) for x in seed_replicates), is_rate, interval=interval)
