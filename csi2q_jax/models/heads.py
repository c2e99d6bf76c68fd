"""The two-layer networks on top of an extractor: the classifier and the auxiliary network."""

import functools

import flax.linen as nn
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from csi2q_jax.utils.kernels import MATMUL_PRECISION, normalize_length

_Dense = functools.partial(nn.Dense, precision=MATMUL_PRECISION)
_COSINE_SCALE = 10.0


class Classifier(nn.Module):
    """Maps features to an embedding and to logits: C in the target network, D in the source one.

    Attributes:
        class_count: Number of logits.
        embedding_size: Width of the hidden layer.
        cosine: Whether a logit is the scaled cosine between the embedding and a class direction.
        dtype: Computation type of the hidden layer.
    """

    class_count: int
    embedding_size: int = 64
    cosine: bool = False
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(
        self, features: Float[Array, "batch features"]
    ) -> tuple[Float[Array, "batch embedding"], Float[Array, "batch classes"]]:
        embedding = _Dense(self.embedding_size, dtype=self.dtype)(features).astype(jnp.float32)
        if not self.cosine:
            return embedding, _Dense(self.class_count)(nn.relu(embedding))
        shape = (self.embedding_size, self.class_count)
        directions = self.param("directions", nn.initializers.lecun_normal(), shape)
        cosines = jnp.matmul(
            normalize_length(embedding),
            normalize_length(directions.T).T,
            precision=MATMUL_PRECISION,
        )
        return embedding, _COSINE_SCALE * cosines


class AuxiliaryNetwork(nn.Module):
    """A_T, which maps the source extractor's features to the target extractor's.

    Attributes:
        feature_count: Width of the target extractor's output.
        hidden_size: Width of the hidden layer.
        dtype: Computation type.
    """

    feature_count: int
    hidden_size: int = 128
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, source_features: Float[Array, "batch _"]) -> Float[Array, "batch features"]:
        hidden = nn.relu(_Dense(self.hidden_size, dtype=self.dtype)(source_features))
        return _Dense(self.feature_count, dtype=self.dtype)(hidden).astype(jnp.float32)
