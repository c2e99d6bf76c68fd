"""What a model's calibration trials say about its own limits."""

from typing import Any

import numpy as np

from csi2q_jax.datasets.check_report import recommend_captures, summarize_coverage
from csi2q_jax.openset.trials import Trials
from csi2q_jax.training.open_set import FittedOpenSet
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.utils.batching import take_rows
from csi2q_jax.utils.grouping import group_indices

# A pair is confusable if one is taken for the other in this fraction of its longest windows.
_CONFUSABLE_FRACTION = 0.2
_MAX_PAIR_COUNT = 20


def summarize_limits(run: RunInputs, fitted: FittedOpenSet) -> dict[str, Any]:
    """Lists the limits that do not depend on the operating point.

    Args:
        run: The settings and the frames.
        fitted: The calibration trials.

    Returns:
        "confusable_pairs", each with its two "devices" and the "rate" at which the first is taken
        for the second; "recommendations" on what to capture next; and in "validation", what the
        genuine trials were held out by.
    """
    names = run.task.enrolled.names
    rates = _measure_confusions(fitted)
    # Each pair is listed once, in the direction with the higher rate.
    directions: dict[frozenset[int], tuple[int, int]] = {}
    for pair in sorted(rates, key=lambda pair: -rates[pair]):
        directions.setdefault(frozenset(pair), pair)
    pairs = [*directions.values()][:_MAX_PAIR_COUNT]
    recommendations = [*recommend_captures(summarize_coverage(run.task.enrolled), [])]
    if pairs:
        recommendations.append(
            "For each confusable pair: both devices in the same locations, closer to the receiver."
        )
    return {
        "confusable_pairs": [
            {"devices": [names[a], names[b]], "rate": round(rates[a, b], 3)} for a, b in pairs
        ],
        "recommendations": recommendations,
        "validation": run.task.validation_split,
    }


def _measure_confusions(fitted: FittedOpenSet) -> dict[tuple[int, int], float]:
    """Counts misclassified genuine windows, and impostor windows that score like genuine ones."""
    genuine = _select_longest(fitted.genuine_trials)
    parts = [(genuine, genuine.best_matches != genuine.labels)]
    if fitted.impostor_trials:
        impostor = _select_longest(fitted.impostor_trials)
        parts.append(
            (impostor, impostor.scores <= np.quantile(genuine.scores, 0.75, method="lower"))
        )
    rates: dict[tuple[int, int], float] = {}
    for trials, is_error in parts:
        for label, rows in enumerate(group_indices(trials.labels)):
            counts = np.bincount(trials.best_matches[rows][is_error[rows]])
            for other in np.flatnonzero(
                counts >= max(_CONFUSABLE_FRACTION * len(rows), 1)
            ).tolist():
                rates[label, other] = max(
                    rates.get((label, other), 0), float(counts[other] / len(rows))
                )
    return rates


def _select_longest(trials: Trials) -> Trials:
    """Returns each class's windows of the longest length that it has."""
    longest = np.zeros(trials.labels.max() + 1, int)
    np.maximum.at(longest, trials.labels, trials.lengths)
    return take_rows(trials, trials.lengths == longest[trials.labels])
