"""The distributions of calibration scores, which a model stores as quantiles."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int

from csi2q_jax.openset.scorer import WINDOW_LENGTHS
from csi2q_jax.openset.trials import Trials
from csi2q_jax.utils.batching import take_rows

type Distributions = dict[str, Any]
"""Arrays with one row for each of `WINDOW_LENGTHS`, of which some may be absent.

"genuine", "correct" (genuine with the right best match), "claim", "impostor", "sibling" and "noise"
hold the quantiles of scores at `LEVELS`. "accuracy" is the genuine trials' closed-set accuracy, and
"sample_size" their effective number. "mixture" has one row: the quantiles of the mixture test.
"""

LEVELS = 1 / (1 + np.exp(-np.linspace(-8, 8, 161)))
# Stands for the score of a window that is never accepted, as quantiles cannot interpolate infinity.
_MAX_SCORE = 1e6


def summarize_genuine_trials(
    trials: Trials, mixture_scores: Float[np.ndarray, " _"]
) -> Distributions:
    """Summarizes the trials of held-out frames.

    Args:
        trials: Windows of enrolled devices, with claim scores.
        mixture_scores: The result of `score_mixture_trials`.

    Returns:
        The entries of `Distributions` that describe genuine windows.
    """

    def summarize(part: Trials) -> dict[str, Any]:
        is_correct = part.best_matches == part.labels
        return {
            "genuine": _compute_quantiles(part.scores, part.labels),
            "correct": _compute_quantiles(np.where(is_correct, part.scores, np.inf), part.labels),
            "claim": _compute_quantiles(part.claim_scores, part.labels),
            "accuracy": np.average(is_correct, weights=_balance_classes(part.labels)),
            "sample_size": _estimate_sample_size(part),
        }

    rows = [*map(summarize, _split_by_length(trials))]
    distributions = {name: np.array([row[name] for row in rows], np.float32) for name in rows[0]}
    if len(mixture_scores):
        distributions["mixture"] = np.quantile(mixture_scores, LEVELS).astype(np.float32)
    return distributions


def summarize_scores(trials: Trials) -> Float[np.ndarray, "window_lengths levels"]:
    """Returns the quantiles of the scores of `trials`, in which every class counts equally."""
    return np.stack([_compute_quantiles(x.scores, x.labels) for x in _split_by_length(trials)])


def get_quantile(
    quantiles: Float[np.ndarray, "*rows levels"], level: float
) -> Float[np.ndarray, "*rows"]:
    """Returns the quantile at `level` of each row of `quantiles`, without interpolating upwards."""
    return np.asarray(quantiles)[..., max(int(np.searchsorted(LEVELS, level, "right")) - 1, 0)]


def clip_rejected_scores(
    quantiles: Float[np.ndarray, "rows levels"],
) -> Float[np.ndarray, "rows levels"]:
    """Replaces the `quantiles` of windows that are never accepted with the row's largest other."""
    is_finite = quantiles < _MAX_SCORE
    largest = np.max(quantiles, -1, keepdims=True, where=is_finite, initial=-_MAX_SCORE)
    return np.minimum(quantiles, largest)


def compute_fraction_below(
    quantiles: Float[np.ndarray, "rows levels"], limits: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, " rows"]:
    """Returns the fraction of each row's scores that do not exceed that row's limit."""
    levels = np.concatenate([[0], LEVELS[:-1], [1]])
    is_below: np.ndarray = quantiles <= limits[:, None]
    return levels[is_below.sum(-1)]


def _split_by_length(trials: Trials) -> list[Trials]:
    """A length that no capture reaches uses the trials of the longest that one does."""
    longest = trials.lengths.max()
    return [take_rows(trials, trials.lengths == min(x, longest)) for x in WINDOW_LENGTHS]


def _balance_classes(labels: Int[np.ndarray, " windows"]) -> Float[np.ndarray, " windows"]:
    return 1 / np.bincount(labels)[labels]


def _compute_quantiles(scores: np.ndarray, labels: np.ndarray) -> Float[np.ndarray, " levels"]:
    scores, weights = np.minimum(scores, _MAX_SCORE), _balance_classes(labels)
    return np.quantile(scores, LEVELS, weights=weights, method="inverted_cdf").astype(np.float32)


def _estimate_sample_size(trials: Trials) -> float:
    """Returns Kish's effective sample size, since the windows of a capture are correlated."""
    trials = take_rows(trials, np.isfinite(trials.scores))
    scores = trials.scores.astype(float)
    if len(scores) < 2 or scores.var() == 0:
        return 2
    _, captures, sizes = np.unique(trials.capture_ids, return_inverse=True, return_counts=True)
    between = (np.bincount(captures, scores) / sizes)[captures].var() / scores.var()
    return max(1 / (between / len(sizes) + (1 - between) / len(scores)), 2)
