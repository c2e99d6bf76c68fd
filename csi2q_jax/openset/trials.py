"""Genuine and impostor trials: the scores of windows of labeled frames."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from csi2q_jax.openset.scorer import (
    WINDOW_LENGTHS,
    FrameFeatures,
    Scorer,
    State,
    SufficientStatistics,
    compute_claim_scores,
    compute_frame_statistics,
)
from csi2q_jax.openset.sequential import MIXTURE_WINDOW_LENGTH, select_suspect_frames
from csi2q_jax.utils.batching import map_batches, map_rows, take_rows
from csi2q_jax.utils.concurrency import map_concurrently
from csi2q_jax.utils.grouping import find_run_starts, subsample_per_class
from csi2q_jax.utils.interpreter import interpret

_MAX_WINDOWS_PER_RUN = 8
_MAX_IMPOSTOR_CLASSES = 64
_MAX_CHUNK_FRAMES = 8192


class FrameRuns(NamedTuple):
    """Runs of consecutive usable frames of one device in one capture. No window spans two runs.

    Attributes:
        features: The network's results, as NumPy arrays.
        labels: Class index of each frame.
        capture_ids: An integer that the frames of one device in one capture share.
        run_ids: Ascending integers that the frames of one run share.
    """

    features: FrameFeatures
    labels: Int[np.ndarray, " frames"]
    capture_ids: Int[np.ndarray, " frames"]
    run_ids: Int[np.ndarray, " frames"]


class Trials(NamedTuple):
    """The scores of windows.

    Attributes:
        lengths: Number of frames, one of `WINDOW_LENGTHS`.
        labels: The true class.
        capture_ids: The capture.
        best_matches: The class with the highest score.
        scores: The unnormalized unknown score; infinite if the window is too weak to be accepted.
        claim_scores: The score of the claim that the window is from its true class.
    """

    lengths: Int[np.ndarray, " windows"]
    labels: Int[np.ndarray, " windows"]
    capture_ids: Int[np.ndarray, " windows"]
    best_matches: Int[np.ndarray, " windows"]
    scores: Float[np.ndarray, " windows"]
    claim_scores: Float[np.ndarray, " windows"]


def score_trials(scorer: Scorer, state: State, runs: FrameRuns, has_claims: bool = False) -> Trials:
    """Scores evenly spaced windows of each of `WINDOW_LENGTHS` in each run.

    Args:
        scorer: The open-set scorer.
        state: Its state.
        runs: At least one frame.
        has_claims: Whether to compute `Trials.claim_scores`, which are otherwise NaN.

    Returns:
        The trials.
    """
    score_windows = functools.partial(interpret(_score_windows), scorer, state)

    def score_chunk(chunk: FrameRuns, statistics: SufficientStatistics) -> Trials:
        starts, lengths = _list_windows(chunk.run_ids, WINDOW_LENGTHS)
        pooled = _sum_ranges(statistics, starts, starts + lengths)
        best_matches, scores = map_rows(score_windows, pooled)
        labels, claim_scores = chunk.labels[starts], np.full(len(starts), np.nan, np.float32)
        if has_claims:
            claim_scores = _score_claims(scorer, state, pooled, labels)
        return Trials(
            lengths, labels, chunk.capture_ids[starts], best_matches, scores, claim_scores
        )

    return _map_chunks(score_chunk, scorer, state, runs)


def score_impostor_trials(scorer: Scorer, state: State, runs: FrameRuns) -> Trials:
    """Scores the frames of each class as if that class were not enrolled.

    Args:
        scorer: The open-set scorer.
        state: Its state, with two or more classes.
        runs: Frames of the enrolled classes. At most 64 of their classes are used.

    Returns:
        The trials, whose best matches are indices among all classes.
    """

    def score_class(label: int) -> Trials:
        reduced_state = state | scorer.remove_class(state, label)
        trials = score_trials(scorer, reduced_state, take_rows(runs, runs.labels == label))
        return trials._replace(best_matches=trials.best_matches + (trials.best_matches >= label))

    labels = np.unique(runs.labels)
    labels = labels[subsample_per_class(np.zeros_like(labels), _MAX_IMPOSTOR_CLASSES)]
    parts = map_concurrently(score_class, labels.tolist())
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)


def score_mixture_trials(scorer: Scorer, state: State, runs: FrameRuns) -> Float[np.ndarray, " _"]:
    """Applies the test for interleaved impostor frames to genuine windows.

    Args:
        scorer: The open-set scorer.
        state: Its state.
        runs: Held-out frames of the enrolled classes.

    Returns:
        The claim score of the most suspect frames of each window; none if every run is too short.
    """

    def score_chunk(chunk: FrameRuns, statistics: SufficientStatistics) -> np.ndarray:
        starts, _ = _list_windows(chunk.run_ids, (MIXTURE_WINDOW_LENGTH,))
        if not len(starts):
            return np.zeros(0, np.float32)
        frame_scores = map_rows(
            lambda batch: interpret(scorer.rank_frames)(state, *batch),
            (statistics, chunk.labels.astype(np.int32)),
        )
        windows = starts[:, None] + np.arange(MIXTURE_WINDOW_LENGTH)
        suspects = starts[:, None] + select_suspect_frames(frame_scores[windows])
        pooled = jax.tree.map(lambda values: values[suspects].sum(1), statistics)
        return _score_claims(scorer, state, pooled, chunk.labels[starts])

    return _map_chunks(score_chunk, scorer, state, runs)


def _map_chunks(
    function: Callable[[FrameRuns, SufficientStatistics], Any],
    scorer: Scorer,
    state: State,
    runs: FrameRuns,
) -> Any:
    """Calls `function` on whole runs with their statistics, which may have a column per class."""
    run_starts = find_run_starts(runs.run_ids)
    starts = run_starts[find_run_starts(run_starts // _MAX_CHUNK_FRAMES)].tolist()
    accumulate = functools.partial(interpret(compute_frame_statistics), scorer, state)
    chunks = (take_rows(runs, slice(*x)) for x in zip(starts, [*starts[1:], None], strict=True))
    parts = [function(chunk, map_rows(accumulate, chunk.features)) for chunk in chunks]
    return jax.tree.map(lambda *columns: np.concatenate(columns), *parts)


def _list_windows(
    run_ids: Int[np.ndarray, " frames"], lengths: tuple[int, ...]
) -> tuple[Int[np.ndarray, " windows"], Int[np.ndarray, " windows"]]:
    """Returns the starts and lengths of windows that overlap by at most half."""
    run_starts, windows = find_run_starts(run_ids), []
    for start, size in zip(run_starts, np.diff(run_starts, append=len(run_ids)), strict=True):
        for length in (x for x in lengths if x <= size):
            count = min(2 * size // length - 1, _MAX_WINDOWS_PER_RUN)
            windows += [
                (start + x, length) for x in np.linspace(0, size - length, count).astype(int)
            ]
    starts, window_lengths = np.array(windows, int).reshape(-1, 2).T
    return starts, window_lengths


def _sum_ranges(
    statistics: SufficientStatistics, starts: np.ndarray, stops: np.ndarray
) -> SufficientStatistics:
    def sum_leaf(values: np.ndarray) -> np.ndarray:
        dtype = np.promote_types(values.dtype, float)
        sums = np.cumulative_sum(values, axis=0, dtype=dtype, include_initial=True)
        return (sums[stops] - sums[starts]).astype(values.dtype)

    return jax.tree.map(sum_leaf, statistics)


def _score_claims(
    scorer: Scorer, state: State, statistics: SufficientStatistics, claims: np.ndarray
) -> Float[np.ndarray, " rows"]:
    def get_arguments(rows: np.ndarray) -> tuple[Any, ...]:
        return scorer, state, take_rows(statistics, rows), claims[rows].astype(np.int32)

    return map_batches(interpret(compute_claim_scores), get_arguments, len(claims))


@functools.partial(jax.jit, static_argnums=0)
def _score_windows(
    scorer: Scorer, state: State, statistics: SufficientStatistics
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    scores = scorer.compute_scores(state, statistics)
    best_matches = scores.class_scores.argmax(-1)
    is_weak = scores.count_frames(statistics) < 0.5
    return best_matches, jnp.where(is_weak, jnp.inf, scores.unknown_score)
