"""Normalized embeddings of the network's features, and their distances to class prototypes."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.openset.prototypes import compute_cosine_distances, fit_projection, fit_prototypes
from csi2q_jax.openset.scorer import AnyArray, FrameFeatures, State
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import subsample_per_class
from csi2q_jax.utils.interpreter import interpret
from csi2q_jax.utils.kernels import (
    MATMUL_PRECISION,
    compute_safe_sqrt,
    mask_maximum,
    normalize_length,
)

_PROJECTED_WIDTH = 32
_MAX_PROJECTION_ROWS = 16_384
# Antennas differ by more than noise, so only this power of the mean resultant length is corrected.
_DENOISING_EXPONENT = 0.75
# Without this limit, pure noise would match every class.
_MIN_RESULTANT_LENGTH = 0.5
_multiply = functools.partial(jnp.matmul, precision=MATMUL_PRECISION)


def fit_embeddings(
    features: FrameFeatures,
    labels: Int[np.ndarray, " frames"],
    groups: list[Int[np.ndarray, " _"]],
    prototype_count: int,
) -> State:
    """Whitens the embedding and the residual features within classes, and fits prototypes.

    Args:
        features: Training frames.
        labels: Class index of each frame.
        groups: The frames that represent each class.
        prototype_count: Number of k-means centers per class.

    Returns:
        The "projections" and the "prototypes".
    """
    frames, antennas = np.nonzero(features.antenna_weights)
    rows = subsample_per_class(labels[frames], -(-_MAX_PROJECTION_ROWS // (labels.max() + 1)))
    frames, antennas = frames[rows], antennas[rows]
    projections = {
        name: fit_projection(np.asarray(part[frames, antennas]), labels[frames], _PROJECTED_WIDTH)
        for name, part in _get_parts(features).items()
    }
    embeddings = map_rows(functools.partial(interpret(embed_frames), projections), features)
    prototypes = [fit_prototypes(embeddings[rows], prototype_count) for rows in groups]
    return {"projections": projections, "prototypes": np.stack(prototypes)}


def fit_new_prototypes(
    state: State, features: FrameFeatures
) -> Float[np.ndarray, "prototypes antennas width"]:
    """Returns the prototypes of a new class's `features`, shaped like those in `state`."""
    embeddings = map_rows(
        functools.partial(interpret(embed_frames), state["projections"]), features
    )
    _, prototype_count, antenna_count, _ = state["prototypes"].shape
    if antenna_count == 1:
        embeddings = embeddings[embeddings.any(-1)][:, None]
    embeddings = embeddings[:, np.arange(antenna_count) % embeddings.shape[1]]
    return fit_prototypes(embeddings, prototype_count)


@jax.jit
def embed_frames(
    projections: State, features: FrameFeatures
) -> Float[Array, "frames antennas width"]:
    """Returns normalized embeddings, which have unit length over all antennas of a frame."""
    parts = []
    for name, part in _get_parts(features).items():
        mean, matrix = projections[name]["mean"], projections[name]["matrix"]
        # Centering the narrow product costs less than centering `part`.
        projected = _multiply(part, matrix) - _multiply(mean, matrix)[None, None]
        parts.append(normalize_length(projected))
    scales = compute_safe_sqrt(features.antenna_weights / len(parts))
    return jnp.concatenate(parts, -1) * scales[..., None]


def accumulate_embeddings(
    state: State, features: FrameFeatures, should_sort: bool = False
) -> dict[str, Array]:
    """Computes the network's terms of the sums over a window.

    Args:
        state: The result of `fit_embeddings`.
        features: A batch of frames.
        should_sort: Whether the prototypes were fitted to the result of `sort_antennas`.

    Returns:
        Each frame's "distances" to the classes, and its "embedding" over all antennas.
    """
    embeddings, weights = embed_frames(state["projections"], features), features.antenna_weights
    ordered = sort_antennas(embeddings, weights) if should_sort else embeddings
    return {
        "distances": compute_cosine_distances(ordered, state["prototypes"]),
        "embedding": jnp.sum(compute_safe_sqrt(weights)[..., None] * embeddings, 1),
    }


def sort_antennas[Tree](tree: Tree, weights: Float[AnyArray, "frames antennas"]) -> Tree:
    """Orders the second axis of each array in `tree` by descending `weights`."""
    if weights.shape[1] == 1:
        return tree
    xp = weights.__array_namespace__()
    order = xp.argsort(-weights, axis=1)
    frames = xp.arange(len(order))[:, None]
    return jax.tree.map(lambda values: values[frames, order], tree)


def denoise_distances(means: dict[str, Array]) -> Float[Array, "rows classes"]:
    """Corrects mean cosine distances for noise, which shortens the mean embedding.

    Args:
        means: The means of `accumulate_embeddings` over windows.

    Returns:
        The distances of the mean embedding's direction.
    """
    squared_length = jnp.sum(means["embedding"] ** 2, -1, keepdims=True) + 1e-12
    divisor = jnp.maximum(squared_length ** (_DENOISING_EXPONENT / 2), _MIN_RESULTANT_LENGTH)
    return jnp.clip(1 - (1 - means["distances"]) / divisor, 0, 2)


def normalize_by_cohort(
    distances: Float[Array, "rows classes"], is_competing: Bool[Array, " classes"], exponent: float
) -> Float[Array, "rows classes"]:
    """Raises each distance as another class gets closer, as unknown devices lie between classes.

    Args:
        distances: Cosine distances.
        is_competing: The classes that count as competitors.
        exponent: Exponent p in `distance / nearest_competing_distance ** p`.

    Returns:
        The normalized distances.
    """
    competing = jnp.where(is_competing[None], jnp.clip(distances, 0.01, 1), 1)
    nearest = competing.min(-1, keepdims=True)
    is_nearest = mask_maximum(-competing)
    second_nearest = jnp.where(is_nearest, 1, competing).min(-1, keepdims=True)
    return distances * jnp.where(is_nearest, second_nearest**-exponent, nearest**-exponent)


def _get_parts(features: FrameFeatures) -> dict[str, Array | np.ndarray]:
    residual = {name: x for name, x in features.inputs.items() if name == "residual"}
    return {"embedding": features.embedding, **residual}
