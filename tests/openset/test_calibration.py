"""Trials, thresholds and expected error rates, with a scorer whose scores a test chooses."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from csi2q_jax import FrameFeatures, Scorer, Scores
from csi2q_jax.openset.calibration import OperatingPoint, calibrate_thresholds, estimate_error_rates
from csi2q_jax.openset.distributions import summarize_genuine_trials, summarize_scores
from csi2q_jax.openset.scorer import WINDOW_LENGTHS
from csi2q_jax.openset.trials import FrameRuns, Trials, score_impostor_trials, score_trials

STATE = {"centers": np.float32([0, 10, 30]), "score_median": 0.0, "score_deviation": 1.0}


@dataclasses.dataclass(frozen=True)
class NearestCenterScorer(Scorer):
    """A frame is one number. The unknown score is a window's distance to the nearest center."""

    def fit(self, features, labels, capture_ids):
        return STATE

    def accumulate_statistics(self, state, features):
        return features.logits

    def compute_scores(self, state, statistics):
        distances = jnp.abs(statistics.means - state["centers"][None])
        return Scores(-distances, distances.min(-1))

    def remove_class(self, state, class_index):
        return {"centers": np.delete(state["centers"], class_index)}


SCORER = NearestCenterScorer()


def make_runs(values, labels, run_ids):
    values, weights = np.float32(values)[:, None], np.ones(len(values), np.float32)
    features = FrameFeatures(values, values[:, None], {}, weights[:, None], weights)
    return FrameRuns(features, labels, run_ids, run_ids)


def make_trials(scores, labels=0, best_matches=0, capture_ids=None):
    """Returns trials of single frames, which then stand for every window length."""
    capture_ids = np.arange(len(scores)) if capture_ids is None else capture_ids
    columns = np.broadcast_arrays(1, labels, capture_ids, best_matches, *[np.float32(scores)] * 2)
    return Trials(*columns)


def calibrate_on_trials(genuine, impostor, noise=np.inf, **rates):
    distributions = summarize_genuine_trials(genuine, np.zeros(0)) | {
        "impostor": summarize_scores(impostor),
        "noise": summarize_scores(make_trials([noise])),
    }
    return calibrate_thresholds(SCORER, STATE, distributions, OperatingPoint(**rates))


def get_limit(open_set):
    """Returns the threshold of single frames as an unnormalized score."""
    return np.tan(np.pi * (np.float64(open_set.thresholds[0]) - 0.5))


def draw_trials(mean, count=20_000):
    return make_trials(np.random.default_rng(mean).normal(mean, 1, count))


def test_windows_lie_within_one_run_and_have_the_score_of_their_mean():
    sizes, offsets = np.array([100, 7, 30]), np.array([1, 2, 3])
    run_ids = np.arange(3).repeat(sizes)
    runs = make_runs((STATE["centers"] + offsets)[run_ids], run_ids, run_ids)
    trials = score_trials(SCORER, STATE, runs)
    np.testing.assert_allclose(trials.scores, offsets[trials.labels], atol=1e-4)
    np.testing.assert_array_equal(trials.best_matches, trials.labels)
    for label, size in enumerate(sizes):
        lengths = set(trials.lengths[trials.labels == label].tolist())
        assert lengths == {length for length in WINDOW_LENGTHS if length <= size}


def test_impostor_trials_score_each_class_against_the_others():
    labels = np.arange(3).repeat(10)
    trials = score_impostor_trials(
        SCORER, STATE, make_runs(STATE["centers"][labels], labels, labels)
    )
    assert set(trials.labels.tolist()) == {0, 1, 2}
    np.testing.assert_array_equal(trials.best_matches, np.array([1, 0, 1])[trials.labels])
    np.testing.assert_allclose(trials.scores, np.array([10, 10, 20])[trials.labels])


def test_trials_do_not_depend_on_the_chunk_size(monkeypatch):
    run_ids = np.arange(1000) // 60
    runs = make_runs(np.random.default_rng(0).normal(10, 9, 1000), run_ids % 3, run_ids)
    expected = score_trials(SCORER, STATE, runs, has_claims=True)
    monkeypatch.setattr("csi2q_jax.openset.trials._MAX_CHUNK_FRAMES", 200)
    actual = score_trials(SCORER, STATE, runs, has_claims=True)
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("rate", [None, 0.02, 0.3])
def test_threshold_is_the_impostor_quantile_at_the_false_acceptance_rate(rate):
    open_set = calibrate_on_trials(draw_trials(0), draw_trials(2), false_acceptance_rate=rate)
    assert stats.norm.cdf(get_limit(open_set), 2) == pytest.approx(rate or 0.1, rel=0.12)
    assert np.all(open_set.genuine_thresholds < open_set.thresholds)


@pytest.mark.parametrize("rate", [0.05, 0.2])
def test_threshold_is_the_genuine_quantile_at_the_false_rejection_rate(rate):
    open_set = calibrate_on_trials(draw_trials(0), draw_trials(2), false_rejection_rate=rate)
    assert stats.norm.sf(get_limit(open_set)) == pytest.approx(rate, rel=0.12)


def test_unattainable_false_rejection_rate_does_not_accept_every_impostor():
    """A fifth of the genuine windows are too weak to be accepted at any threshold."""
    genuine = draw_trials(0)
    genuine = genuine._replace(scores=np.where(genuine.capture_ids % 5, genuine.scores, np.inf))
    open_set = calibrate_on_trials(genuine, draw_trials(8), false_rejection_rate=0.05)
    expected = estimate_error_rates(SCORER, open_set)["1"]
    assert expected["far"] < 0.01 and expected["frr"] == pytest.approx(0.2, abs=0.02)


def test_device_with_many_windows_counts_once():
    labels = np.repeat([0, 1], [1000, 19_000])
    impostor = make_trials(draw_trials(0).scores + 100 * labels, labels)
    assert stats.norm.cdf(get_limit(calibrate_on_trials(draw_trials(1), impostor))) == (
        pytest.approx(0.2, abs=0.04)
    )


@pytest.mark.parametrize("target", ["false_acceptance_rate", "false_rejection_rate"])
def test_noise_trials_bound_every_operating_point(target):
    open_set = calibrate_on_trials(draw_trials(0), draw_trials(5), noise=0.5, **{target: 0.01})
    assert get_limit(open_set) == pytest.approx(0.5)


def test_false_rejection_threshold_is_widened_for_few_captures():
    """The windows of a capture share one score, so the sample size is 12."""
    rates, impostor = [], make_trials([100])
    for seed in range(200):
        scores = np.random.default_rng(seed).normal(size=12).repeat(10)
        genuine = make_trials(scores, capture_ids=np.arange(120) // 10)
        open_set = calibrate_on_trials(genuine, impostor, false_rejection_rate=0.05)
        rates.append(stats.norm.sf(get_limit(open_set)))
    # The maximum of 12 scores would give a rate of 1 / 13.
    assert 0.04 < np.mean(rates) < 0.9 / 13


@pytest.mark.parametrize(("impostor_score", "expected"), [(1.8, 1.2), (0.9, 1)])
def test_drift_adds_a_fraction_of_the_gap_to_impostor_scores(impostor_score, expected):
    genuine, impostor = make_trials([1, 1]), make_trials([impostor_score])
    open_set = calibrate_on_trials(genuine, impostor, false_rejection_rate=0.05, drift=0.25)
    assert get_limit(open_set) == pytest.approx(expected, rel=1e-3)


def test_expected_rates_match_counts_of_the_trials():
    genuine, impostor = draw_trials(0), draw_trials(2)
    genuine = genuine._replace(best_matches=(genuine.capture_ids % 4 == 0).astype(int))
    open_set = calibrate_on_trials(genuine, impostor)
    is_accepted, is_correct = genuine.scores <= get_limit(open_set), genuine.best_matches == 0
    counted = {
        "accuracy": 0.75,
        "far": np.mean(impostor.scores <= get_limit(open_set)),
        "frr": np.mean(~is_accepted),
        "ccr": np.mean(is_accepted & is_correct),
    }
    for expected in estimate_error_rates(SCORER, open_set).values():
        assert expected == pytest.approx(counted, abs=0.025)
