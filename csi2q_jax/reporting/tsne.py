"""Exact t-SNE (van der Maaten and Hinton, 2008), for a few hundred points.

At that size, it takes less time than importing scikit-learn.
"""

import numpy as np
from jaxtyping import Float, Inexact
from threadpoolctl import threadpool_limits

_MAX_PERPLEXITY = 30
_BISECTION_STEP_COUNT = 24
# Step count, exaggeration and momentum of each phase.
_PHASES = ((100, 12, 0.5), (300, 1, 0.8))
_LEARNING_RATE = 50


def compute_tsne(
    features: Inexact[np.ndarray, "points features"],
) -> Float[np.ndarray, "points 2"]:
    """Embeds points in the plane. Time and memory grow with the square of their number.

    Args:
        features: Finite real or complex values.

    Returns:
        Coordinates, which are deterministic because they start from the principal components.
    """
    if np.iscomplexobj(features):
        features = np.concatenate([features.real, features.imag], 1)
    if len(features) < 2 or not (extent := np.ptp(features, axis=0).max()):
        return np.zeros((len(features), 2))
    # The initialization needs two principal components.
    features = np.pad((features - features.mean(0, float)) / extent, ((0, 0), (0, 1)))
    # At this size, more threads are no faster, and they make the result nondeterministic.
    with threadpool_limits(1):
        gram = features @ features.T
        affinities = compute_affinities(gram).astype(np.float32)
        variances, components = np.linalg.eigh(gram)
        points = components[:, :-3:-1] * np.sqrt(variances[:-3:-1].clip(0))
        return _minimize_divergence(affinities, (1e-4 * points / points[:, 0].std()).astype("f4"))


def compute_affinities(
    gram: Float[np.ndarray, "points points"],
) -> Float[np.ndarray, "points points"]:
    """Computes the joint probabilities of neighbors, with each point's kernel width by bisection.

    Args:
        gram: The inner products of at least two points.

    Returns:
        A symmetric matrix that sums to 1.
    """
    count = len(gram)
    is_other = ~np.eye(count, dtype=bool)
    distances = (np.diag(gram)[None] - 2 * gram)[is_other].reshape(count, count - 1)
    distances -= distances.min(1, keepdims=True)
    distances = np.float32(distances / (distances.mean(1, keepdims=True) + 1e-30))
    entropy = np.log(np.clip((count - 1) / 3, 1, _MAX_PERPLEXITY))
    log_precisions = np.zeros((count, 1), np.float32)
    for step in 16 * 0.5 ** np.arange(_BISECTION_STEP_COUNT, dtype=np.float32):
        energies = np.minimum(distances * np.exp(log_precisions), 40)
        conditionals = np.exp(-energies)
        totals = conditionals.sum(1, keepdims=True)
        conditionals /= totals
        entropies = np.log(totals) + np.sum(conditionals * energies, 1, keepdims=True)
        log_precisions += np.where(entropies > entropy, step, -step)
    affinities = np.zeros_like(gram)
    affinities[is_other] = conditionals.ravel()
    return (affinities + affinities.T) / (2 * count)


def _minimize_divergence(
    affinities: Float[np.ndarray, "points points"], points: Float[np.ndarray, "points 2"]
) -> Float[np.ndarray, "points 2"]:
    """Runs gradient descent with momentum and an adaptive gain per coordinate."""
    kernel, forces = np.empty_like(affinities), np.empty_like(affinities)
    ones = np.ones((len(points), 1), np.float32)
    for step_count, exaggeration, momentum in _PHASES:
        targets = exaggeration * affinities
        velocity, gains = np.zeros_like(points), np.ones_like(points)
        for _ in range(step_count):
            norms = np.sum(points**2, 1, keepdims=True)
            # One product gives 1 plus each squared distance, which rounding can take below 1.
            left, right = (
                np.hstack([points, ones, norms]),
                np.hstack([-2 * points, 1 + norms, ones]),
            )
            np.matmul(left, right.T, out=kernel)
            np.reciprocal(np.maximum(kernel, 1, out=kernel), out=kernel)
            np.fill_diagonal(kernel, 0)
            np.multiply(kernel, -1 / kernel.sum(), out=forces)
            forces += targets
            forces *= kernel
            sums = forces @ left[:, :3]
            gradient = 4 * (sums[:, 2:] * points - sums[:, :2])
            gains = np.maximum(np.where(velocity * gradient < 0, gains + 0.2, 0.8 * gains), 0.01)
            velocity = momentum * velocity - _LEARNING_RATE * gains * gradient
            points = points + velocity
    return points
