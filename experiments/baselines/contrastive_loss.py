"""The loss of DeepCRF's first phase."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from csi2q_jax import Batch, Outputs
from csi2q_jax.losses import Metrics
from csi2q_jax.utils.kernels import normalize_length


def compute_supervised_contrastive_loss(
    outputs: Outputs, batch: Batch, temperature: float = 0.07
) -> tuple[Float[Array, ""], Metrics]:
    """Computes Eq. 2 of Khosla et al. (2020), averaged over the anchors.

    Args:
        outputs: The network's results. The classifier's hidden layer is the projection head.
        batch: The training batch. An anchor that is alone in its class contributes 0.
        temperature: Divisor of the cosine similarities.

    Returns:
        The loss, and no additional metrics.
    """
    projections = normalize_length(outputs.embedding)
    is_other = ~jnp.eye(len(projections), dtype=bool)
    similarities = projections @ projections.T / temperature
    log_probabilities = jax.nn.log_softmax(jnp.where(is_other, similarities, -1e9))
    is_positive = is_other & (batch.labels[:, None] == batch.labels[None])
    positive_counts = jnp.maximum(is_positive.sum(-1), 1)
    return -jnp.mean(jnp.sum(is_positive * log_probabilities, -1) / positive_counts), {}
