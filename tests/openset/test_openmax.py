"""The paper's scorer and the decision rule."""

import jax
import numpy as np
from scipy import special, stats
from scipy.spatial.distance import cdist

from csi2q_jax import FrameFeatures
from csi2q_jax.openset.decision import REJECTED_INDEX, WINDOW_LENGTHS, OpenSetState, decide
from csi2q_jax.openset.openmax import OpenMaxScorer
from csi2q_jax.openset.scorer import compute_frame_statistics
from csi2q_jax.openset.weibull_scorer import gather_log_probabilities, initialize_classes

THRESHOLDS = np.full(len(WINDOW_LENGTHS), 0.15, np.float32)


class GivenDistanceScorer(OpenMaxScorer):
    """Reads each frame's distances from its embedding, so that a test can choose them."""

    def accumulate_statistics(self, state, features):
        return {
            "log_probabilities": gather_log_probabilities(state, features),
            "distances": features.embedding[:, 0, state["logit_indices"]],
        }


SCORER = GivenDistanceScorer()


def make_state(shape, scale):
    parameters = {"weibull_shape": shape, "weibull_scale": scale}
    parameters = {name: np.full(3, value, np.float32) for name, value in parameters.items()}
    return initialize_classes(np.zeros((3, 3), np.float32)) | parameters


def make_features(logits, distances):
    weights = np.ones(len(distances), np.float32)
    logits = np.full(distances.shape, logits, np.float32)
    return FrameFeatures(logits, np.float32(distances)[:, None], {}, weights[:, None], weights)


def draw_features(count, seed=0):
    rng = np.random.default_rng(seed)
    return make_features(3 * rng.normal(size=(count, 3)), rng.weibull(3, (count, 3)))


def decide_windows(state, features, window_length=1):
    statistics = jax.tree.map(
        lambda x: np.asarray(x).reshape(-1, window_length, *x.shape[1:]).sum(1),
        compute_frame_statistics(SCORER, state, features),
    )
    return decide(SCORER, OpenSetState(state, THRESHOLDS, None, None, None, {}), statistics)


def test_decision_follows_the_papers_equations_and_sums_to_one():
    features, shape, scale = draw_features(256), [2, 30, 900], [1, 1.5, 2]
    p = special.softmax(features.logits, -1)
    with np.errstate(all="ignore"):
        c = stats.weibull_min.sf(np.float64(features.embedding[:, 0]), shape, scale=scale)
    g = np.sum(p * (1 - c), -1)
    decision = decide_windows(make_state(shape, scale), features)
    np.testing.assert_allclose(decision.probabilities, np.c_[p * c, g], atol=1e-4)
    np.testing.assert_allclose(decision.probabilities.sum(-1), 1, atol=1e-6)
    best_match, accepted_class = decision.indices.T
    expected = np.where(g > 0.15, p.argmax(-1), (p * c).argmax(-1))
    np.testing.assert_array_equal(best_match, expected)
    np.testing.assert_array_equal(accepted_class, np.where(g > 0.15, REJECTED_INDEX, best_match))


def test_an_accepted_frame_gets_the_largest_product_of_probability_and_confidence():
    # The first class has the largest p, and the second the largest p * c.
    logits = np.log([[0.5, 0.49, 0.01]]).repeat(256, 0)
    distances = np.resize([[0.4, 0.1, 0.1], [3, 2, 2]], (256, 3))
    decision = decide_windows(make_state(2, 1), make_features(logits, distances))
    np.testing.assert_array_equal(decision.indices[:2], [[1, 1], [0, REJECTED_INDEX]])


def test_window_of_identical_frames_has_the_score_of_one_frame():
    features, state = draw_features(256), make_state([2, 30, 900], [1, 1.5, 2])
    repeated = jax.tree.map(lambda x: x.repeat(10, axis=0), features)
    np.testing.assert_allclose(
        decide_windows(state, repeated, 10).probabilities,
        decide_windows(state, features).probabilities,
        atol=1e-4,
    )


def test_distances_to_the_mean_logits_of_correct_frames_match_scipy():
    features, labels, scorer = draw_features(60), np.arange(60) % 3, OpenMaxScorer()
    is_correct = features.logits.argmax(-1) == labels
    means = [features.logits[is_correct & (labels == label)].mean(0) for label in range(3)]
    statistics = compute_frame_statistics(scorer, scorer.fit(features, labels, labels), features)
    np.testing.assert_allclose(
        scorer.compute_class_distances(statistics), cdist(features.logits, means), atol=1e-5
    )
