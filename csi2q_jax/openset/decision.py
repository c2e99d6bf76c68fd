"""The decision rule: accept a window under its best match, or reject it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# These imports register the built-in scorers.
import csi2q_jax.openset.fingerprint_scorer
import csi2q_jax.openset.openmax
import csi2q_jax.openset.prototype_scorer  # noqa: F401
from csi2q_jax.openset.scorer import (
    WINDOW_LENGTHS,
    AnyArray,
    Scorer,
    Scores,
    State,
    SufficientStatistics,
)

REJECTED_INDEX, UNUSABLE_INDEX, NO_MATCH_INDEX = -3, -2, -1


class OpenSetState(NamedTuple):
    """Everything about the enrolled devices that is not in the network.

    Attributes:
        scorer: The scorer's state.
        thresholds: The largest normalized unknown score to accept, for each of `WINDOW_LENGTHS`.
        genuine_thresholds: The stricter ones under which verification confirms a claim.
        impostor_thresholds: The claim scores above which verification rejects a claim.
        mixture_threshold: The same for the most suspect frames of a window.
        distributions: The scores of the calibration trials; empty for a model of format 1.
    """

    scorer: State
    thresholds: Float[AnyArray, " window_lengths"]
    genuine_thresholds: Float[AnyArray, " window_lengths"]
    impostor_thresholds: Float[AnyArray, " window_lengths"]
    mixture_threshold: Float[AnyArray, ""]
    distributions: dict[str, AnyArray]


class Decision(NamedTuple):
    """Decisions on windows.

    Attributes:
        probabilities: The paper's G. The last column is the normalized unknown score.
        indices: The best match, or `NO_MATCH_INDEX` without a signal; then the accepted class,
            `REJECTED_INDEX` or `UNUSABLE_INDEX`. They share an array, as each output costs time.
    """

    probabilities: Float[AnyArray, "rows classes+1"]
    indices: Int[AnyArray, "rows 2"]


def interpolate_threshold(
    thresholds: Float[AnyArray, " window_lengths"], frame_count: Float[AnyArray, " rows"]
) -> Float[Array, " rows"]:
    """Interpolates thresholds linearly in the logarithm of the window length.

    Args:
        thresholds: One for each of `WINDOW_LENGTHS`.
        frame_count: Length of each window. Lengths outside the range use the nearest threshold.

    Returns:
        The threshold of each window.
    """
    # `jnp.interp` would compile to a search loop.
    knots = np.log(WINDOW_LENGTHS, dtype=np.float32)[None]
    fractions = jnp.clip((jnp.log(frame_count)[:, None] - knots[:, :-1]) / np.diff(knots), 0, 1)
    return thresholds[0] + jnp.sum(fractions * jnp.diff(thresholds)[None], -1)


@functools.partial(jax.jit, static_argnums=0)
def decide(scorer: Scorer, state: OpenSetState, statistics: SufficientStatistics) -> Decision:
    """Accepts or rejects each window, independently of the others.

    Args:
        scorer: The open-set scorer.
        state: Its state, and the thresholds.
        statistics: One row per window.

    Returns:
        The probabilities and the decision. A window whose score is NaN is rejected.
    """
    scores = scorer.compute_scores(state.scorer, statistics)
    return apply_thresholds(scorer, state, statistics, scores)


def apply_thresholds(
    scorer: Scorer, state: OpenSetState, statistics: SufficientStatistics, scores: Scores
) -> Decision:
    """Does the work of `decide` for a caller that already has the `scores` of `statistics`."""
    class_scores, unknown_score, probabilities, _ = scores
    if probabilities is None:
        unknown = scorer.normalize_unknown_score(state.scorer, unknown_score)[:, None]
        probabilities = jnp.concatenate([jax.nn.softmax(class_scores) * (1 - unknown), unknown], -1)
    has_signal = statistics.frame_count > 0
    only_unknown = jax.nn.one_hot(class_scores.shape[-1], probabilities.shape[-1])
    probabilities = jnp.where(has_signal[:, None], probabilities, only_unknown[None])

    best_match = class_scores.argmax(-1)
    best_match = jnp.where(has_signal, best_match, NO_MATCH_INDEX)
    frame_count = scores.count_frames(statistics)
    is_accepted = probabilities[:, -1] <= interpolate_threshold(state.thresholds, frame_count)
    if scorer.is_probabilistic:
        # Eq. 28. With a threshold of 1, every class of an accepted window may have probability 0.
        class_probabilities = probabilities[:, :-1]
        is_decisive = is_accepted & (class_probabilities.max(-1) > 0)
        best_match = jnp.where(is_decisive, class_probabilities.argmax(-1), best_match)
    accepted = jnp.where(is_accepted & (frame_count >= 0.5), best_match, REJECTED_INDEX)
    accepted = jnp.where(statistics.frame_count < 0.5, UNUSABLE_INDEX, accepted)
    return Decision(probabilities, jnp.stack([best_match, accepted], -1))
