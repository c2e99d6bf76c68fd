"""The batch that a loss receives, and the built-in losses."""

from typing import NamedTuple

import jax
import optax
from jaxtyping import Array, Complex, Float, Int

from csi2q_jax.models.network import Outputs
from csi2q_jax.registry import register_loss

type Metrics = dict[str, Float[Array, ""]]


class Batch(NamedTuple):
    """A global training batch, with one antenna of one frame per row.

    Attributes:
        samples: The network's input, after augmentation.
        labels: Class index of each row.
        targets: One-hot labels after `train.label_smoothing`.
    """

    samples: Complex[Array, "batch width"]
    labels: Int[Array, " batch"]
    targets: Float[Array, "batch classes"]


def compute_cross_entropy(outputs: Outputs, batch: Batch) -> tuple[Float[Array, ""], Metrics]:
    """Computes the mean softmax cross-entropy (Eq. 19, 21). It is registered as "cross_entropy".

    Args:
        outputs: The network's results for `batch`.
        batch: The training batch.

    Returns:
        The loss, and no additional metrics.
    """
    return optax.softmax_cross_entropy(outputs.logits, batch.targets).mean(), {}


def compute_auxiliary_loss(
    target_features: Float[Array, "batch features"],
    mapped_features: Float[Array, "batch features"],
    weight: Float[Array, ""],
) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Computes the mean squared error between E_T(U) and A_T(E_S(U)) (Eq. 22).

    Args:
        target_features: E_T(U).
        mapped_features: A_T(E_S(U)).
        weight: The paper's lambda.

    Returns:
        An objective that gives A_T the error's gradient and E_T `weight` times it, and the error.
    """
    stop_gradient = jax.lax.stop_gradient
    error = optax.squared_error(mapped_features, stop_gradient(target_features)).mean()
    extractor_error = optax.squared_error(target_features, stop_gradient(mapped_features)).mean()
    return error + weight * extractor_error, error


register_loss("cross_entropy", compute_cross_entropy)
