"""The PLDA model and its distances, against dense Gaussian algebra."""

import jax
import numpy as np
import pytest
from scipy import stats

from csi2q_jax.openset.plda import CapturePrior, fit_basis, fit_class
from csi2q_jax.openset.plda_distances import (
    compute_log_likelihoods,
    compute_mismatch,
    project_windows,
)
from tests.phy.channels import SUBCARRIERS

PRIOR = CapturePrior()
CLASS_COUNT, CLASS_FRAME_COUNT, NOISE_DEVIATION, MODE_DEVIATION = 3, 2000, 0.02, 0.1
CONSTANTS = {
    "noise_correlation": 0.01,
    "energy_exponent": 0.5,
    "cohort_weight": 0.3,
    "drift_limit": 10.0,
    "drift_prior_count": 10.0,
}
RNG = np.random.default_rng(0)
DEVIATIONS = 0.01 * RNG.normal(size=(CLASS_COUNT, 104))
# The last class also varies between frames along this direction.
MODE = np.linalg.qr(RNG.normal(size=(104, 1)))[0][:, 0]


def make_sums(deviations, frame_count=1):
    """Returns the front end's sums for windows whose frames have unit information."""
    return np.float32(frame_count * np.c_[deviations, np.ones((len(deviations), 52))])


@jax.jit
def score_windows(state, sums, classes):
    estimates = project_windows(state, sums, sums[:, -1])
    return compute_log_likelihoods(state, estimates), compute_mismatch(state, estimates, classes)


def build_dense_model(state, frame_count):
    """Returns the means, the covariance without subspaces, and the subspaces, per subcarrier."""
    inverse = np.linalg.inv(np.float64(state["basis"]))
    noise_scale = (1 + CONSTANTS["noise_correlation"] * (frame_count - 1)) / frame_count
    covariance = inverse.T @ np.diag(1 + noise_scale * state["noise_variances"]) @ inverse
    return state["means"] @ inverse, covariance, state["subspaces"] @ inverse


def compute_squared_length(vector, covariance):
    return vector @ np.linalg.solve(covariance, vector)


def draw_windows(frame_count):
    rng, labels = np.random.default_rng(1), np.arange(6) % CLASS_COUNT
    noise = NOISE_DEVIATION / frame_count**0.5 * rng.normal(size=(6, 104))
    return DEVIATIONS[labels] + noise + 0.02 * np.outer(labels == 2, MODE), labels


@pytest.fixture(scope="module")
def state():
    rng, labels = np.random.default_rng(2), np.arange(CLASS_COUNT).repeat(CLASS_FRAME_COUNT)
    deviations = DEVIATIONS[labels] + NOISE_DEVIATION * rng.normal(size=(len(labels), 104))
    deviations += np.outer((labels == 2) * rng.choice([-1, 1], len(labels)), MODE_DEVIATION * MODE)
    frames, capture_ids = make_sums(deviations), np.arange(len(labels)) // 500
    model = fit_basis(frames, labels, capture_ids, PRIOR)
    classes = [
        fit_class(model, frames[labels == x], capture_ids[labels == x], PRIOR)
        for x in range(CLASS_COUNT)
    ]
    means, subspaces = map(np.stack, zip(*classes, strict=True))
    return model | {"means": means, "subspaces": subspaces, "constants": CONSTANTS}


def test_fit_recovers_the_means_the_noise_and_a_transmit_mode(state):
    means, _, subspaces = build_dense_model(state, 1)
    assert np.abs(means - DEVIATIONS).max() < 5 * NOISE_DEVIATION / CLASS_FRAME_COUNT**0.5
    inverse = np.linalg.inv(state["basis"])
    noise = inverse.T @ np.diag(state["noise_variances"]) @ inverse
    expected = NOISE_DEVIATION**2 * np.eye(104) + MODE_DEVIATION**2 * np.outer(MODE, MODE) / 3
    np.testing.assert_allclose(noise, expected, atol=0.15 * NOISE_DEVIATION**2)
    assert not subspaces[:2].any()
    assert abs(subspaces[2, -1] @ MODE) > 0.9 * np.linalg.norm(subspaces[2, -1]) > 0


def test_long_capture_does_not_outweigh_a_short_one(state):
    capture_ids = np.repeat([0, 1], [2000, 20_000])
    mean, _ = fit_class(state, make_sums(DEVIATIONS[capture_ids]), capture_ids, PRIOR)
    first, second = DEVIATIONS[:2] @ state["basis"]
    assert np.median((mean - first) / (second - first)) < 0.7


@pytest.mark.parametrize("frame_count", [1, 100])
def test_log_likelihoods_match_gaussians_at_their_most_likely_scale(state, frame_count):
    windows, labels = draw_windows(frame_count)
    means, shared_covariance, subspaces = build_dense_model(state, frame_count)
    expected = np.zeros((len(windows), CLASS_COUNT))
    for row, column in np.ndindex(expected.shape):
        covariance = shared_covariance + subspaces[column].T @ subspaces[column]
        scale = compute_squared_length(windows[row] - means[column], covariance) / 104
        distribution = stats.multivariate_normal(means[column], scale * covariance)
        expected[row, column] = distribution.logpdf(windows[row])
    actual, _ = score_windows(state, make_sums(windows, frame_count), labels)
    np.testing.assert_allclose(actual - actual[:, :1], expected - expected[:, :1], atol=0.05)
    np.testing.assert_array_equal(actual.argmax(-1), labels)


@pytest.mark.parametrize("shift", [0, 1], ids=["genuine", "impostor"])
@pytest.mark.parametrize("frame_count", [1, 100])
def test_mismatch_matches_dense_mahalanobis_distances(state, frame_count, shift):
    windows, labels = draw_windows(frame_count)
    claims = (labels + shift) % CLASS_COUNT
    means, covariance, subspaces = build_dense_model(state, frame_count)
    reliable_count = np.trace(np.linalg.inv(state["basis"].T @ covariance @ state["basis"]))
    expected = []
    for window, claim in zip(windows, claims, strict=True):
        distances = [
            compute_squared_length(window - mean, covariance + subspace.T @ subspace)
            for mean, subspace in zip(means, subspaces, strict=True)
        ]
        distance, energy = distances.pop(claim), compute_squared_length(window, covariance)
        drift = max(distance - 104 + reliable_count, 0) / (reliable_count + 10)
        relative = distance / np.sqrt(104 * energy) * (distance / min(energy, *distances)) ** 0.3
        expected.append(np.log(relative) + 2.5 * np.log1p(0.4 * np.log1p((drift / 10) ** 8)))
    _, actual = score_windows(state, make_sums(windows, frame_count), claims)
    np.testing.assert_allclose(actual, expected, atol=0.01)


@pytest.mark.parametrize("delays", [[12], [-9], [10, 20.5]])
def test_late_paths_are_removed_and_a_deviation_of_equal_power_is_not(state, delays):
    windows, labels = draw_windows(100)
    paths = 0.02 * np.exp(0.7j - 2j * np.pi * np.outer(SUBCARRIERS, delays) / 64).sum(1)
    paths = np.r_[paths.real, paths.imag]
    clean, with_paths, with_deviation = (
        score_windows(state, make_sums(windows + offset, 100), labels)[1]
        for offset in (0, paths, np.random.default_rng(0).permutation(paths))
    )
    assert np.all(with_deviation > clean + 2)
    assert np.all(np.abs(with_paths - clean) < 0.15 * (with_deviation - clean))
