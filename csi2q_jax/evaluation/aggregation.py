"""The metrics of several folds, combined."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from csi2q_jax.evaluation.metrics import Scores


def aggregate_folds(all_scores: Sequence[Scores]) -> dict[str, Scores]:
    """Combines the results of `evaluate` on several folds.

    Args:
        all_scores: The metrics of each fold.

    Returns:
        By window length, starting with "1": each metric's "mean", sample "standard_deviation" and
        "fold_count" over the folds that define it, the mean curve in "det", and "per_device".
    """
    by_length = defaultdict(list)
    for scores in all_scores:
        for length, pooled in ({"1": scores} | scores["windows"]).items():
            by_length[length].append(pooled)
    return {length: _aggregate_length(by_length[length]) for length in sorted(by_length, key=int)}


def _aggregate_length(all_scores: Sequence[Scores]) -> Scores:
    summary: Scores = {
        name: _summarize_values([x[name] for x in all_scores if x[name] is not None])
        for name in all_scores[0]["intervals"]
    }
    summary["det"] = None
    if curves := [x["det"] for x in all_scores if x["det"]]:
        frr = np.mean([curve["frr"] for curve in curves], 0).tolist()
        summary["det"] = {"far": curves[0]["far"], "frr": frr}
    results = defaultdict(list)
    for scores in all_scores:
        for name, device_scores in scores["per_device"].items():
            results[name].append(device_scores)
    return summary | {"per_device": {x: _aggregate_device(results[x]) for x in sorted(results)}}


def _summarize_values(values: Sequence[float]) -> dict[str, Any]:
    return {
        "mean": statistics.fmean(values) if values else None,
        "standard_deviation": statistics.stdev(values) if len(values) > 1 else None,
        "fold_count": len(values),
    }


def _aggregate_device(results: Sequence[Scores]) -> Scores:
    """Each window has the same weight. The worst impostor is that of the worst fold."""
    enrolled, unknown = ([x for x in results if x["enrolled"] == flag] for flag in (True, False))
    impostors = [x["worst_impostor"] for x in enrolled if x["worst_impostor"]]
    rejected = _pool_rates(unknown, "refused")
    return {
        "enrolled_fold_count": len(enrolled),
        "unknown_fold_count": len(unknown),
        "accuracy": _pool_rates(enrolled, "accuracy"),
        "frr": _pool_rates(enrolled, "refused"),
        "far": None if rejected is None else 1 - rejected,
        "worst_impostor": max(
            impostors, key=lambda x: (x["acceptance_rate"], x["match_rate"]), default=None
        ),
    }


def _pool_rates(results: Sequence[Scores], name: str) -> float | None:
    weights = [x["window_count"] for x in results]
    return statistics.fmean([x[name] for x in results], weights) if results else None
