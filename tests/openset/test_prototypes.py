import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from csi2q_jax import SufficientStatistics
from csi2q_jax.openset.prototype_scorer import PrototypeScorer
from csi2q_jax.openset.prototypes import compute_cosine_distances, fit_projection, fit_prototypes
from csi2q_jax.openset.weibull_scorer import NO_LOGIT


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_pooling_removes_noise_and_pure_noise_matches_no_class(rng):
    def compute_distance(amplitude, frame_count):
        rows = amplitude * np.eye(64)[0] + rng.normal(size=(frame_count, 64)) / 8
        rows /= np.linalg.norm(rows, axis=1, keepdims=True)
        sums = {
            "distances": np.float32([[np.sum(1 - rows[:, :3].max(1))]]),
            "embedding": np.float32([rows.sum(0)]),
        }
        statistics = SufficientStatistics(sums, np.float32([frame_count]))
        return PrototypeScorer().compute_class_distances(statistics)[0, 0]

    assert compute_distance(1, 100) < np.mean([compute_distance(1, 1) for _ in range(20)]) / 2
    assert compute_distance(0, 100) > 0.7


def test_cohort_normalization_uses_only_classes_with_a_logit():
    distances, scorer = np.float32([[0.1, 0.25, 0.64]]), PrototypeScorer(normalization_exponent=0.5)
    normalized = scorer.normalize_distances({"logit_indices": np.arange(3)}, distances)
    np.testing.assert_allclose(normalized, distances / np.sqrt([0.25, 0.1, 0.1]), 1e-5)
    state = {"logit_indices": np.array([0, NO_LOGIT, 2])}
    assert scorer.normalize_distances(state, distances)[0, 0] == pytest.approx(0.1 / 0.8)


def test_cosine_distances_match_scipy(rng):
    rows = np.float32(rng.normal(size=(9, 2, 5)))
    rows /= np.linalg.norm(rows, axis=(1, 2), keepdims=True)
    centers = np.float32(rng.normal(size=(3, 4, 2, 5)))
    expected = cdist(rows.reshape(9, -1), centers.reshape(12, -1), "cosine").reshape(9, 3, 4)
    actual = jax.jit(compute_cosine_distances)(rows, centers)
    np.testing.assert_allclose(actual, expected.min(-1), atol=1e-5)


def test_single_antenna_matches_any_prototype_antenna_with_or_without_padding(rng):
    centers = np.float32(rng.normal(size=(3, 2, 3, 5)))
    single = centers[1, 0, 2][None, None] / np.linalg.norm(centers[1, 0, 2])
    compute_distances = jax.jit(compute_cosine_distances)
    padded = compute_distances(np.pad(single, ((0, 0), (0, 2), (0, 0))), centers)
    np.testing.assert_allclose(padded, compute_distances(single, centers), atol=1e-6)
    assert padded[0, 1] < 1e-6


def test_prototypes_are_the_modes_of_a_class(rng):
    modes = np.float32([[[5, 0]], [[0, 5]]])
    rows = modes[np.repeat([0, 1], [70, 30])] + 0.1 * rng.normal(size=(100, 1, 2))
    np.testing.assert_allclose(fit_prototypes(rows, 2), modes, atol=0.1)
    np.testing.assert_allclose(fit_prototypes(rows, 1)[0], rows.mean(0), atol=1e-5)
    assert np.isfinite(fit_prototypes(rows[:1], 4)).all()


def test_projection_keeps_the_between_class_axis(rng):
    labels = np.arange(400) % 2
    rows = rng.normal(size=(400, 3)) * [3, 3, 0.1] + labels[:, None] * [0, 0, 2]
    direction = np.abs(fit_projection(rows, labels, 1)["matrix"][:, 0])
    assert direction[2] > 10 * direction[:2].max()
