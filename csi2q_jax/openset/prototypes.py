"""Within-class whitening, k-means prototypes, and cosine distances to them."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.utils.kernels import MATMUL_PRECISION

_KMEANS_ITERATIONS = 8


def fit_projection(
    rows: Float[np.ndarray, "rows features"], labels: Int[np.ndarray, " rows"], width: int
) -> dict[str, Float[np.ndarray, "..."]]:
    """Fits a projection that whitens the within-class covariance and keeps the principal axes.

    Args:
        rows: Feature vectors.
        labels: Class index of each row.
        width: Maximum number of axes to keep.

    Returns:
        The "mean" to subtract and the "matrix" to multiply by.
    """
    mean, scatter = rows.mean(0), np.zeros((rows.shape[1],) * 2, rows.dtype)
    for indices in filter(len, group_indices(labels)):
        deviations = rows[indices]
        deviations -= deviations.mean(0)
        scatter += deviations.T @ deviations
    variances, axes = np.linalg.eigh(scatter / len(rows))
    whitener = axes / np.sqrt(np.abs(variances) + 0.01 * variances.mean() + 1e-9)
    whitened = (rows - mean) @ whitener
    whitened /= np.sqrt(np.vecdot(whitened, whitened, keepdims=True)) + 1e-12
    principal_axes = np.linalg.eigh(whitened.T @ whitened)[1][:, -width:]
    projection = {"mean": mean, "matrix": whitener @ principal_axes}
    return {name: values.astype(np.float32) for name, values in projection.items()}


def fit_prototypes(
    embeddings: Float[np.ndarray, "frames antennas width"], count: int
) -> Float[np.ndarray, "prototypes antennas width"]:
    """Fits k-means centers, initialized with the means of consecutive runs of frames.

    Args:
        embeddings: The frames of one class.
        count: Number of centers.

    Returns:
        The centers. An empty cluster keeps its initial center.
    """
    rows = embeddings.reshape(len(embeddings), -1)
    centers = np.stack([x.mean(0) if len(x) else rows[0] for x in np.array_split(rows, count)])
    # Importing SciPy's k-means would take a third of the time of `csi2q enroll`.
    for _ in range(_KMEANS_ITERATIONS):
        nearest = (np.square(centers).sum(1) - 2 * rows @ centers.T).argmin(1)
        for index in np.unique(nearest):
            centers[index] = rows[nearest == index].mean(0)
    return centers.reshape(count, *embeddings.shape[1:])


def compute_cosine_distances(
    embeddings: Float[Array, "frames antennas width"],
    prototypes: Float[Array, "classes prototypes prototype_antennas width"],
) -> Float[Array, "frames classes"]:
    """Computes the cosine distance to each class's nearest prototype.

    Args:
        embeddings: Unit length over each frame's antennas, with zeros for an absent antenna.
        prototypes: The centers of `fit_prototypes`. Antennas are matched by index, except that a
            frame with one antenna is compared with all of them.

    Returns:
        Distances from 0 to 2.
    """
    class_count, *_, width = prototypes.shape
    is_present = jnp.abs(embeddings).sum(-1) > 0

    def match_any_antenna() -> Float[Array, "frames classes"]:
        return _match_prototypes(
            embeddings.sum(1, keepdims=True),
            prototypes.reshape(class_count, -1, 1, width),
            is_present.any(1, keepdims=True),
        )

    if embeddings.shape[1] == 1:
        return match_any_antenna()
    distances = _match_prototypes(embeddings, prototypes, is_present)
    is_single = is_present.sum(1)[:, None] == 1
    return jax.lax.cond(
        is_single.any(),
        lambda: jnp.where(is_single, match_any_antenna(), distances),
        lambda: distances,
    )


def _match_prototypes(
    embeddings: Float[Array, "frames antennas width"],
    prototypes: Float[Array, "classes prototypes prototype_antennas width"],
    is_present: Bool[Array, "frames antennas"],
) -> Float[Array, "frames classes"]:
    frame_count, antenna_count, _ = embeddings.shape
    class_count, prototype_count, prototype_antennas, width = prototypes.shape
    repeats = -(-antenna_count // prototype_antennas)
    matched = jnp.tile(prototypes, (1, 1, repeats, 1))[:, :, :antenna_count]
    # Classes vary fastest, so that the maximum over prototypes vectorizes.
    columns = matched.transpose(2, 3, 1, 0).reshape(antenna_count * width, -1)
    products = jnp.matmul(embeddings.reshape(frame_count, -1), columns, precision=MATMUL_PRECISION)
    squares = jnp.square(matched).sum(-1).T.reshape(antenna_count, -1)
    if antenna_count > 1:
        squares = jnp.matmul(is_present.astype(products.dtype), squares, precision=MATMUL_PRECISION)
    cosines = products * jax.lax.rsqrt(squares + 1e-12)
    return jnp.maximum(1 - cosines.reshape(frame_count, prototype_count, class_count).max(1), 0)
