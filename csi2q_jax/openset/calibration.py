"""The operating point: thresholds for any scorer, from the distributions of its scores."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from csi2q_jax.openset.decision import OpenSetState
from csi2q_jax.openset.distributions import (
    Distributions,
    clip_rejected_scores,
    compute_fraction_below,
    get_quantile,
)
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, Scorer, State
from csi2q_jax.openset.sequential import SUSPECT_COUNT
from csi2q_jax.utils.interpreter import interpret

DEFAULT_FALSE_ACCEPTANCE_RATE = 0.1
# The widening for four captures. With fewer, a wider limit would accept most unknown devices.
_MAX_WIDENING = 1.6
_DRIFT_QUANTILE = 0.05
# Held-out captures understate how far a device drifts. Claim scores are logarithmic.
_ALERT_QUANTILE, _ALERT_MARGIN = 0.99, 0.3
# Between acceptance and an alert lies a range of scores without a verdict.
_MIN_INDECISION_WIDTH = 0.6
# The worst frames of a window score higher than as many consecutive ones.
_SELECTION_MARGIN = 0.2
# A threshold of 1 would accept everything.
_MAX_THRESHOLD = np.float32(1 - 1e-6)


class OperatingPoint(NamedTuple):
    """The target error rates. With both, the stricter threshold applies.

    Attributes:
        false_acceptance_rate: Fraction of unknown devices' windows to accept. It is 0.1 if neither
            rate is given.
        false_rejection_rate: Fraction of enrolled devices' windows to reject.
        drift: With `false_rejection_rate`, where impostor scores lie above the threshold, it moves
            this fraction of the way towards them.
    """

    false_acceptance_rate: float | None = None
    false_rejection_rate: float | None = None
    drift: float = 0


def calibrate_thresholds(
    scorer: Scorer, state: State, distributions: Distributions, point: OperatingPoint
) -> OpenSetState:
    """Sets the thresholds of identification and verification.

    Args:
        scorer: The open-set scorer.
        state: Its state.
        distributions: The scores of the calibration trials.
        point: The target error rates.

    Returns:
        The state with its thresholds. None of them accepts the noise trials.
    """
    limits = _select_limits(distributions, point)
    # A stream is tested many times, so a genuine verdict needs a stricter limit than one window.
    strict_limits = _select_limits(distributions, point, strictness=0.5)
    # The alert thresholds do not follow the operating point, which must not accuse a device.
    default_limits = _select_limits(distributions, OperatingPoint())
    impostor_thresholds = np.maximum(
        get_quantile(distributions["claim"], _ALERT_QUANTILE) + _ALERT_MARGIN,
        _convert_to_claim_scores(scorer, state, default_limits) + _MIN_INDECISION_WIDTH,
    )
    mixture_threshold = impostor_thresholds[WINDOW_LENGTHS.index(SUSPECT_COUNT)] + _SELECTION_MARGIN
    if "mixture" in distributions:
        genuine_limit = get_quantile(distributions["mixture"], _ALERT_QUANTILE) + _ALERT_MARGIN
        mixture_threshold = np.maximum(mixture_threshold, genuine_limit)
    return OpenSetState(
        scorer=state,
        thresholds=np.minimum(_normalize_scores(scorer, state, limits), _MAX_THRESHOLD),
        genuine_thresholds=np.minimum(
            _normalize_scores(scorer, state, strict_limits), _MAX_THRESHOLD
        ),
        impostor_thresholds=impostor_thresholds.astype(np.float32),
        mixture_threshold=np.float32(mixture_threshold),
        distributions=distributions,
    )


def estimate_error_rates(scorer: Scorer, open_set: OpenSetState) -> dict[str, dict[str, float]]:
    """Reads a model's expected performance from its calibration trials.

    Args:
        scorer: The open-set scorer.
        open_set: Its state, thresholds and distributions.

    Returns:
        For each of `WINDOW_LENGTHS` as text, the expected "accuracy", "far", "frr" and "ccr" as
        fractions. It is empty for a model without calibration trials.
    """
    if not (distributions := open_set.distributions):
        return {}

    def compute_accepted(name: str) -> Float[np.ndarray, " window_lengths"]:
        quantiles = np.asarray(distributions[name])
        rows = [_normalize_scores(scorer, open_set.scorer, row) for row in quantiles]
        return compute_fraction_below(np.stack(rows), np.asarray(open_set.thresholds))

    impostors = [compute_accepted(x) for x in ("impostor", "sibling") if x in distributions]
    columns = {
        "accuracy": distributions["accuracy"],
        "far": np.max(impostors, axis=0),
        "frr": 1 - compute_accepted("genuine"),
        "ccr": compute_accepted("correct"),
    }
    return {
        str(length): {name: round(float(values[index]), 4) for name, values in columns.items()}
        for index, length in enumerate(WINDOW_LENGTHS)
    }


def _select_limits(
    distributions: Distributions, point: OperatingPoint, strictness: float = 1
) -> Float[np.ndarray, " window_lengths"]:
    """Returns the largest unnormalized unknown scores to accept."""
    acceptance_rate, rejection_rate, drift = point
    if acceptance_rate is None and rejection_rate is None:
        acceptance_rate = DEFAULT_FALSE_ACCEPTANCE_RATE
    limits = [np.nextafter(get_quantile(distributions["noise"], 0), np.float32(-np.inf))]
    if acceptance_rate is not None:
        limits += [
            get_quantile(distributions[name], strictness * acceptance_rate)
            for name in ("impostor", "sibling")
            if name in distributions
        ]
    if rejection_rate is not None:
        limit = _compute_prediction_limit(distributions, rejection_rate)
        gap = get_quantile(distributions["impostor"], _DRIFT_QUANTILE) - limit
        limit += drift * np.maximum(gap, 0)
        limits.append(limit)
    return np.min(limits, axis=0).astype(np.float32)


def _compute_prediction_limit(distributions: Distributions, rate: float) -> np.ndarray:
    """Returns the genuine quantile, widened as Student's prediction limit is for a small sample."""
    # No limit accepts a window that is too weak, so its score would only admit impostors.
    genuine = clip_rejected_scores(distributions["genuine"])
    median, quantile = (get_quantile(genuine, x) for x in (0.5, 1 - rate))
    if not 0 < rate < 0.5:
        return quantile.astype(float)
    size = distributions["sample_size"].astype(float)
    # Enrollment imports this module, and would start 0.4 s later with SciPy.
    from scipy import special

    factor = special.stdtrit(size - 1, 1 - rate) * np.sqrt(1 + 1 / size) / special.ndtri(1 - rate)
    return median + (quantile - median) * np.minimum(factor, _MAX_WIDENING)


def _normalize_scores(scorer: Scorer, state: State, scores: np.ndarray) -> np.ndarray:
    return _apply_method(scorer.normalize_unknown_score, state, scores)


def _convert_to_claim_scores(scorer: Scorer, state: State, scores: np.ndarray) -> np.ndarray:
    return _apply_method(scorer.convert_to_claim_score, state, scores)


def _apply_method(method: Callable[..., Any], state: State, scores: np.ndarray) -> np.ndarray:
    return np.asarray(interpret(method)(state, scores))
