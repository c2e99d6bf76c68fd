"""The sequential test of a claimed identity, on the scores that identification uses.

A claim is tested on a sliding window. It is confirmed below a strict threshold and rejected above a
separate, higher one. Between the two there is no verdict, and the test continues.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.openset.decision import (
    REJECTED_INDEX,
    OpenSetState,
    apply_thresholds,
    interpolate_threshold,
)
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, Scorer, SufficientStatistics

MAX_WINDOW_LENGTH = WINDOW_LENGTHS[-1]
MIXTURE_WINDOW_LENGTH = 48
# Fewer frames would give many nearly independent chances of a wrong verdict.
MIN_FRAMES_TO_CONFIRM, MIN_FRAMES_TO_REJECT = 40, 16
SUSPECT_COUNT, REFERENCE_COUNT = 10, 24
# Selecting the worst frames biases their score more if they are noisy.
_WEAK_SUSPECT_SLOPE = 0.1


class WindowTest(NamedTuple):
    """The outcome of testing windows against their claimed classes.

    Attributes:
        margin: The claim score minus the impostor threshold; positive values reject the claim.
        drift_margin: The claim score minus `Scorer.compute_drift_scores`.
        accepted_class: The class that identification accepts the window as, or `REJECTED_INDEX`.
        is_confirmed: Whether the window is accepted under the strict threshold too.
        effective_frame_count: The window's length, reduced if its frames are weak.
        nearest_class: The best match, or `NO_MATCH_INDEX`.
        claim_score: The result of `Scorer.compute_claim_scores`.
    """

    margin: Float[Array, " rows"]
    drift_margin: Float[Array, " rows"]
    accepted_class: Int[Array, " rows"]
    is_confirmed: Bool[Array, " rows"]
    effective_frame_count: Float[Array, " rows"]
    nearest_class: Int[Array, " rows"]
    claim_score: Float[Array, " rows"]


@functools.partial(jax.jit, static_argnums=0)
def verify_windows(
    scorer: Scorer,
    state: OpenSetState,
    statistics: SufficientStatistics,
    claims: Int[Array, " rows"],
    is_suspect_subset: Bool[Array, " rows"],
) -> WindowTest:
    """Tests each window against a claimed class.

    Args:
        scorer: The open-set scorer.
        state: Its state, and the thresholds.
        statistics: One row per window.
        claims: The claimed class of each window, or -1 to test its best match.
        is_suspect_subset: Whether a row pools the result of `select_suspect_frames`, whose score
            is biased by that selection and has a threshold of its own.

    Returns:
        The outcomes.
    """
    scores = scorer.compute_scores(state.scorer, statistics)
    probabilities, indices = apply_thresholds(scorer, state, statistics, scores)
    frame_count = scores.count_frames(statistics)
    claims = jnp.where(claims < 0, jnp.maximum(indices[:, 0], 0), claims)
    thresholds = interpolate_threshold(state.impostor_thresholds, statistics.frame_count)
    thresholds = jnp.where(
        is_suspect_subset, _compute_suspect_thresholds(state, frame_count), thresholds
    )
    claim_scores = scorer.compute_claim_scores(state.scorer, statistics, claims)
    drift_margin = claim_scores - scorer.compute_drift_scores(state.scorer, statistics, claims)
    is_confirmed = probabilities[:, -1] <= interpolate_threshold(
        state.genuine_thresholds, frame_count
    )
    accepted_class = jnp.where(indices[:, 1] < 0, REJECTED_INDEX, indices[:, 1])
    return WindowTest(
        claim_scores - thresholds,
        drift_margin,
        accepted_class,
        jnp.asarray(is_confirmed),
        frame_count,
        jnp.asarray(indices[:, 0]),
        claim_scores,
    )


@functools.partial(jax.jit, static_argnums=0)
def screen_suspects(
    scorer: Scorer,
    state: OpenSetState,
    statistics: SufficientStatistics,
    claims: Int[Array, " rows"],
) -> Float[Array, " rows"]:
    """Returns only the `WindowTest.margin` of pooled suspect frames, at half the cost."""
    frame_count = scorer.compute_scores(state.scorer, statistics).count_frames(statistics)
    claim_scores = scorer.compute_claim_scores(state.scorer, statistics, claims)
    return claim_scores - _compute_suspect_thresholds(state, frame_count)


def select_suspect_frames(
    frame_scores: Float[np.ndarray, "*rows frames"],
) -> Int[np.ndarray, "*rows 10"]:
    """Selects the frames that fit a claim worst, since a mean would hide a minority of impostors.

    Args:
        frame_scores: The result of `Scorer.rank_frames` for the frames of a window.

    Returns:
        Indices along the last axis.
    """
    return np.argsort(frame_scores, axis=-1)[..., -SUSPECT_COUNT:]


def _compute_suspect_thresholds(state: OpenSetState, frame_count: Array) -> Array:
    return _WEAK_SUSPECT_SLOPE * jnp.log(SUSPECT_COUNT / frame_count) + state.mixture_threshold
