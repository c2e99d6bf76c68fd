import numpy as np
import pytest
from scipy.spatial.distance import squareform
from sklearn.manifold import TSNE, _t_sne, trustworthiness
from sklearn.metrics import pairwise_distances

from csi2q_jax.reporting.tsne import compute_affinities, compute_tsne

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def features():
    random = np.random.default_rng(0)
    return 2 * random.normal(size=(6, 8))[np.arange(120) % 6] + random.normal(size=(120, 8))


def test_affinities_are_those_of_scikit_learn(features):
    expected = _t_sne._joint_probabilities(pairwise_distances(features, squared=True), 30, 0)
    actual = compute_affinities(features @ features.T)
    np.testing.assert_allclose(actual, squareform(expected), rtol=1e-3, atol=1e-9)


def test_neighbors_are_preserved_as_well_as_by_scikit_learn(features):
    expected = TSNE(max_iter=400, method="exact", random_state=0).fit_transform(features)
    actual = compute_tsne(1e-6 * features + 1)
    assert trustworthiness(features, actual) > trustworthiness(features, expected) - 0.005


def test_duplicates_stay_finite_and_apart_from_other_points():
    points = compute_tsne(np.repeat(np.eye(2), 20, axis=0)).reshape(2, 20, 2)
    assert np.linalg.norm(np.subtract(*points.mean(1))) > 3 * points.std(1).max()
