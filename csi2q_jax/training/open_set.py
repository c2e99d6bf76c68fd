"""Step 3 of Algorithm 1: fitting the open-set scorer and its thresholds to a trained network."""

import operator
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Complex, Complex64, Int

from csi2q_jax.errors import InputError
from csi2q_jax.openset.calibration import OperatingPoint, calibrate_thresholds
from csi2q_jax.openset.decision import OpenSetState
from csi2q_jax.openset.distributions import (
    Distributions,
    get_quantile,
    summarize_genuine_trials,
    summarize_scores,
)
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, FrameFeatures, State
from csi2q_jax.openset.trials import (
    FrameRuns,
    Trials,
    score_impostor_trials,
    score_mixture_trials,
    score_trials,
)
from csi2q_jax.phy.covariances import build_multipath_correlation
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.target import TargetNetwork, compute_features
from csi2q_jax.utils.batching import take_rows
from csi2q_jax.utils.concurrency import map_concurrently
from csi2q_jax.utils.grouping import encode_labels, group_indices, subsample_per_class
from csi2q_jax.utils.storage import require_storable

# More frames add time and memory, and no accuracy.
_MAX_FIT_FRAMES, _FIT_FRAMES_PER_CLASS = 40_000, (50, 3000)
_MAX_TRIAL_RUNS, _TRIAL_RUNS_PER_CLASS = 200, (1, 24)
_RUN_LENGTH = WINDOW_LENGTHS[-1]
_SIBLING_RUN_COUNT, _NOISE_RUN_COUNT = 64, 10
# For a single device, relative to `Scorer.sibling_deviation`. The delay spread is in samples.
_SINGLE_SIBLING_SCALE, _RIPPLE_SCALE, _RIPPLE_DELAY_SPREAD = 0.6, 1.3, 6


class Calibration(NamedTuple):
    """What carries over from the calibration network to the final one.

    Attributes:
        score_distribution: The result of `Scorer.fit_score_distribution`.
        genuine_trials: The windows of the held-out frames.
        distributions: Their summary.
    """

    score_distribution: State
    genuine_trials: Trials
    distributions: Distributions


class FittedOpenSet(NamedTuple):
    """A scorer's calibrated state, with the trials that the calibration rests on.

    Attributes:
        state: The scorer's state and the thresholds.
        genuine_trials: Windows of the enrolled devices.
        impostor_trials: The same, each without its own device; None for a single device.
    """

    state: OpenSetState
    genuine_trials: Trials
    impostor_trials: Trials | None


class _Selection(NamedTuple):
    """Enrolled frames for a scorer: those to fit it to, and runs of frames for its trials."""

    fit_rows: Int[np.ndarray, " selected"]
    trial_rows: Int[np.ndarray, " trial_frames"]
    run_ids: Int[np.ndarray, " trial_frames"]


class _ScorerInputs(NamedTuple):
    """A selection with one network's features."""

    selection: _Selection
    fit_features: FrameFeatures
    runs: FrameRuns


def fit_open_set(
    run: RunInputs, network: TargetNetwork, calibration_network: TargetNetwork | None
) -> FittedOpenSet:
    """Fits the scorer to all enrolled frames, runs impostor trials, and sets the thresholds.

    Args:
        run: The settings and the frames.
        network: The final network.
        calibration_network: A network that has not seen the validation frames, and may be
            `network`. Without it, the training frames serve as genuine trials, and a probabilistic
            scorer uses `openmax.threshold` as in the paper.

    Returns:
        The calibrated state and its trials.

    Raises:
        InputError: The scorer's state cannot be saved, or its scores are not finite.
    """
    scorer, settings = run.scorer, run.settings.openmax
    selection = _select_frames(run, np.ones(len(run.labels), bool), network.usable)
    simulate = partial(_simulate_impostors, run, network, selection.trial_rows, selection.run_ids)
    if calibration_network is None:
        (inputs,) = _extract_inputs(run, network, selection)
        state, simulated = _fit_scorer(run, inputs), simulate()
        labels = run.labels[selection.fit_rows]
        distribution = scorer.fit_score_distribution(state, inputs.fit_features, labels, False)
        calibration = _run_genuine_trials(run, state, distribution, inputs.runs)
    else:
        trial_mask = run.task.validation_mask & calibration_network.usable
        held_out_selection = _select_frames(run, run.task.train_mask, trial_mask)
        if calibration_network is network:
            inputs, held_out = _extract_inputs(run, network, selection, held_out_selection)
        else:
            (inputs,) = _extract_inputs(run, network, selection)
            (held_out,) = _extract_inputs(run, calibration_network, held_out_selection)
        calibrate = partial(_calibrate_on_validation_frames, run, held_out)
        calls = calibrate, partial(_fit_scorer, run, inputs), simulate
        results: list[Any] = map_concurrently(operator.call, calls)
        calibration, state, simulated = results
    state = jax.tree.map(np.asarray, state | calibration.score_distribution)
    require_storable(state, f"The state of the scorer {run.components.scorer.name!r}")

    trials = {name: score_trials(scorer, state, frames) for name, frames in simulated.items()}
    impostor_trials = None
    if run.architecture.class_count > 1:
        trials["impostor"] = impostor_trials = score_impostor_trials(scorer, state, inputs.runs)
    distributions = calibration.distributions | {k: summarize_scores(v) for k, v in trials.items()}
    quantiles = distributions["impostor"]
    gaps = get_quantile(quantiles, 0.1) - get_quantile(distributions["genuine"], 0.5)
    bias = scorer.estimate_impostor_bias(state, np.array(WINDOW_LENGTHS, float), gaps)
    distributions["impostor"] = quantiles - bias[:, None].astype(np.float32)
    point = OperatingPoint(
        settings.false_acceptance_rate, settings.false_refusal_rate, settings.drift
    )
    open_set = calibrate_thresholds(scorer, state, distributions, point)
    if calibration_network is None and scorer.is_probabilistic and point[:2] == (None, None):
        fixed = np.full(len(WINDOW_LENGTHS), settings.threshold, np.float32)
        strict = np.minimum(open_set.genuine_thresholds, fixed)
        open_set = open_set._replace(thresholds=fixed, genuine_thresholds=strict)
    return FittedOpenSet(open_set, calibration.genuine_trials, impostor_trials)


def require_impostor_trials(run: RunInputs) -> None:
    """Raises an `InputError` if `run` has one device and a scorer that needs several."""
    if run.architecture.class_count == 1 and not run.scorer.sibling_deviation:
        raise InputError(
            f"The scorer {run.components.scorer.name!r} needs two devices or more, and found "
            f"only {run.task.enrolled.names[0]}. Add a device, or use the default preset on CSI."
        )


def _calibrate_on_validation_frames(run: RunInputs, inputs: _ScorerInputs) -> Calibration:
    """Runs genuine trials on frames that neither the network nor the scorer has seen."""
    state, runs = _fit_scorer(run, inputs), inputs.runs
    distribution = run.scorer.fit_score_distribution(state, runs.features, runs.labels, True)
    return _run_genuine_trials(run, state, distribution, runs)


def _fit_scorer(run: RunInputs, inputs: _ScorerInputs) -> State:
    rows = inputs.selection.fit_rows
    state = run.scorer.fit(inputs.fit_features, run.labels[rows], run.capture_ids[rows])
    state = state | run.scorer.fit_capture_layout(run.labels, run.capture_ids)
    require_storable(state, f"The state of the scorer {run.components.scorer.name!r}")
    return state


def _run_genuine_trials(
    run: RunInputs, state: State, score_distribution: State, runs: FrameRuns
) -> Calibration:
    state = state | score_distribution
    trials = score_trials(run.scorer, state, runs, has_claims=True)
    if np.isnan(trials.scores).any() or not np.isfinite(trials.claim_scores).all():
        raise InputError(
            f"The scorer {run.components.scorer.name!r} gives unknown scores that are not finite "
            "for enrolled devices. Correct its compute_scores."
        )
    mixture_scores = score_mixture_trials(run.scorer, state, runs)
    return Calibration(score_distribution, trials, summarize_genuine_trials(trials, mixture_scores))


def _simulate_impostors(
    run: RunInputs,
    network: TargetNetwork,
    rows: Int[np.ndarray, " selected"],
    run_ids: Int[np.ndarray, " selected"],
) -> dict[str, FrameRuns]:
    """Returns runs of white "noise" and, if the scorer asks for them, of simulated devices."""
    rng, (_, antenna_count, width) = np.random.default_rng(run.settings.seed), run.samples.shape

    def draw_gaussian(*shape: int) -> Complex64[np.ndarray, "..."]:
        return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0] / 2**0.5

    noise = draw_gaussian(_NOISE_RUN_COUNT * _RUN_LENGTH, antenna_count, width)
    zeros, noise_ids = np.zeros(len(noise), int), np.arange(len(noise)) // _RUN_LENGTH
    features = compute_features(run, network.weights, noise)
    simulated = {"noise": FrameRuns(features, zeros, zeros, noise_ids)}
    if deviation := run.scorer.sibling_deviation:
        # Runs are reused if there are few, as each simulated unit is one trial.
        groups = group_indices(run_ids)
        groups = [
            groups[x] for x in np.arange(_SIBLING_RUN_COUNT) * len(groups) // _SIBLING_RUN_COUNT
        ]
        unit_ids = np.repeat(np.arange(len(groups)), [*map(len, groups)])
        rows = rows[np.concatenate(groups)]
        deviations = {"sibling": deviation * draw_gaussian(len(groups), width)}
        if run.architecture.class_count == 1:
            deviations = _adapt_to_single_device(deviations["sibling"])
        for name, values in deviations.items():
            gains = (1 + values[unit_ids, None]).astype(np.complex64)
            features = compute_features(run, network.weights, run.samples[rows] * gains)
            simulated[name] = FrameRuns(features, run.labels[rows], unit_ids, unit_ids)
    return simulated


def _adapt_to_single_device(
    deviations: Complex64[np.ndarray, "units 52"],
) -> dict[str, Complex[np.ndarray, "units 52"]]:
    """Simulates the closer impostors that leaving out a real device would show.

    Multipath and a receiver's smoothing hide much of a real fingerprint, and little of a white one.
    """
    variances, axes = np.linalg.eigh(build_multipath_correlation(_RIPPLE_DELAY_SPREAD))
    square_root = axes * np.sqrt(variances.clip(0)) @ axes.T
    return {
        "sibling": _SINGLE_SIBLING_SCALE * deviations,
        "impostor": _RIPPLE_SCALE * deviations @ square_root,
    }


def _select_runs(
    run: RunInputs, mask: Bool[np.ndarray, " frames"]
) -> tuple[Int[np.ndarray, " selected"], Int[np.ndarray, " selected"]]:
    """Returns the rows and indices of evenly spaced runs of each class's consecutive frames."""
    rows, runs = np.flatnonzero(mask), []
    for capture in group_indices(encode_labels(run.capture_ids[rows])):
        starts = range(0, max(len(capture) - _RUN_LENGTH, 0) + 1, _RUN_LENGTH)
        runs += [rows[capture[start : start + _RUN_LENGTH]] for start in starts]
    max_count = np.clip(_MAX_TRIAL_RUNS // run.architecture.class_count, *_TRIAL_RUNS_PER_CLASS)
    labels = run.labels[[run_rows[0] for run_rows in runs]]
    runs = [runs[index] for index in subsample_per_class(labels, int(max_count))]
    return np.concatenate(runs), np.repeat(np.arange(len(runs)), [*map(len, runs)])


def _select_frames(
    run: RunInputs, fit_mask: Bool[np.ndarray, " frames"], trial_mask: Bool[np.ndarray, " frames"]
) -> _Selection:
    rows = np.flatnonzero(fit_mask)
    max_count = np.clip(_MAX_FIT_FRAMES // run.architecture.class_count, *_FIT_FRAMES_PER_CLASS)
    fit_rows = rows[subsample_per_class(run.labels[rows], int(max_count))]
    return _Selection(fit_rows, *_select_runs(run, trial_mask))


def _extract_inputs(
    run: RunInputs, network: TargetNetwork, *selections: _Selection
) -> list[_ScorerInputs]:
    """Applies `network` once to each frame of `selections`, which overlap."""
    all_rows = np.unique(np.concatenate([rows for x in selections for rows in x[:2]]))
    features = compute_features(run, network.weights, run.samples[all_rows])

    def take_features(rows: np.ndarray) -> FrameFeatures:
        is_all = np.array_equal(rows, all_rows)
        return features if is_all else take_rows(features, np.searchsorted(all_rows, rows))

    def take_inputs(selection: _Selection) -> _ScorerInputs:
        fit_rows, rows, run_ids = selection
        runs = FrameRuns(take_features(rows), run.labels[rows], run.capture_ids[rows], run_ids)
        return _ScorerInputs(selection, take_features(fit_rows), runs)

    return [*map(take_inputs, selections)]
