"""A model's calibration on the scale of claim scores, on which sources can be compared."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from csi2q_jax.openset.decision import OpenSetState
from csi2q_jax.openset.distributions import LEVELS, compute_fraction_below, get_quantile
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, Scorer, State
from csi2q_jax.utils.interpreter import interpret

# Unknown scores of any scale. Their two monotonic maps relate thresholds to claim scores.
_SCORE_GRID = np.sinh(np.linspace(-16, 16, 16_001), dtype=np.float32)


class ClaimScale:
    """Converts acceptance thresholds, which apply to the normalized unknown score.

    Args:
        scorer: The open-set scorer.
        open_set: Its state, thresholds and distributions.
    """

    def __init__(self, scorer: Scorer, open_set: OpenSetState) -> None:
        self._open_set, distributions = open_set, jax.tree.map(np.asarray, open_set.distributions)
        self._grid = _Grid(
            *map(np.asarray, interpret(_map_grid)(scorer, open_set.scorer, _SCORE_GRID))
        )
        medians = [
            np.interp(get_quantile(distributions[name], 0.5), _SCORE_GRID, self._grid.claim_scores)
            for name in ("impostor", "sibling")
            if name in distributions
        ]
        self._impostor_medians = np.min(medians, 0) if medians else None
        self._false_alert_rates = None
        if distributions:
            limits = np.asarray(open_set.impostor_thresholds)
            rates = 1 - compute_fraction_below(distributions["claim"], limits)
            # The stored quantiles do not resolve a lower rate.
            self._false_alert_rates = np.maximum(rates, LEVELS[0])

    def compute_levels(
        self, frame_count: Float[np.ndarray, " rows"]
    ) -> Float[np.ndarray, "3 rows"]:
        """Gives the claim scores that fusion refers to.

        Args:
            frame_count: The effective length of each window.

        Returns:
            The acceptance threshold, the stricter one that confirms a claim, and the median score
            of unknown devices, which is at least the first.
        """
        acceptance, confirmation = (
            np.interp(_interpolate(thresholds, frame_count), *self._grid)
            for thresholds in (self._open_set.thresholds, self._open_set.genuine_thresholds)
        )
        if self._impostor_medians is None:
            return np.stack([acceptance, confirmation, acceptance])
        median = np.maximum(_interpolate(self._impostor_medians, frame_count), acceptance)
        return np.stack([acceptance, confirmation, median])

    def estimate_false_alert_rate(self, window_length: int) -> float | None:
        """Returns the fraction of genuine trials above the impostor threshold, if there are any."""
        if self._false_alert_rates is None:
            return None
        return float(_interpolate(self._false_alert_rates, np.array(max(window_length, 1))))


class _Grid(NamedTuple):
    normalized_scores: Float[np.ndarray, " points"]
    claim_scores: Float[np.ndarray, " points"]


def _map_grid(scorer: Scorer, state: State, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
    return scorer.normalize_unknown_score(state, scores), scorer.convert_to_claim_score(
        state, scores
    )


def _interpolate(values: jax.Array | np.ndarray, frame_count: np.ndarray) -> np.ndarray:
    return np.interp(np.log(frame_count), np.log(WINDOW_LENGTHS), values)
