"""The one path from samples to logits, shared by training, evaluation and identification."""

import functools
import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.features.front_end import State
from csi2q_jax.models.architecture import PRIMARY, Architecture
from csi2q_jax.models.heads import Classifier
from csi2q_jax.registry import Component
from csi2q_jax.utils.kernels import MATMUL_PRECISION

type Variables = dict[str, Any]
"""Flax collections: "params", "front_ends" (each branch's state), and an extractor's own, such as
"batch_stats"."""


class Outputs(NamedTuple):
    """The network's results for a batch with one antenna per row.

    Attributes:
        inputs: The output of each branch's front end, by branch name.
        usable: Whether every front end accepts the row.
        features: The output of the primary extractor, E_T.
        embedding: The classifier's hidden layer.
        logits: One value per class.
    """

    inputs: dict[str, Float[Array, "batch *shape"]]
    usable: Bool[Array, " batch"]
    features: Float[Array, "batch features"]
    embedding: Float[Array, "batch embedding"]
    logits: Float[Array, "batch classes"]


class Network(nn.Module):
    """Front ends, their extractors, and the classifier on the concatenated features.

    Attributes:
        architecture: The components and sizes.
    """

    architecture: Architecture

    def setup(self) -> None:
        architecture = self.architecture
        for name, branch in architecture.branches.items():
            if branch.extractor:
                setattr(self, name, branch.extractor())
        self.classifier = Classifier(
            architecture.class_count,
            architecture.embedding_size,
            architecture.cosine,
            architecture.dtype,
        )

    def __call__(self, samples: Complex[Array, "batch width"], train: bool = False) -> Outputs:
        inputs, features, usable = {}, {}, jnp.ones(len(samples), bool)
        for name, branch in self.architecture.branches.items():
            state: State = self.get_variable("front_ends", name, {})
            inputs[name], mask = apply_front_end(branch.front_end, state, samples)
            usable &= mask
            if branch.extractor:
                features[name] = call_extractor(getattr(self, name), inputs[name], train)
        embedding, logits = self.classifier(jnp.concatenate(list(features.values()), axis=-1))
        primary_features = features.get(PRIMARY, jnp.zeros((len(samples), 0)))
        return Outputs(inputs, usable, primary_features.astype(jnp.float32), embedding, logits)


def forward(
    architecture: Architecture, weights: Variables, samples: Complex[Array, "batch width"]
) -> Outputs:
    """Applies the network in inference mode. The function is pure and differentiable.

    Args:
        architecture: The components and sizes.
        weights: The network's Flax variables.
        samples: One antenna per row.

    Returns:
        The logits and the intermediate results.
    """
    outputs: Any = Network(architecture).apply(weights, samples)
    return outputs


# The inner jit lets initialization and the train step share one trace of the front end.
@functools.partial(jax.jit, static_argnums=0)
def apply_front_end(
    front_end: Component, state: State, samples: Complex[Array, "batch width"]
) -> tuple[Float[Array, "batch *shape"], Bool[Array, " batch"]]:
    """Returns the features and the mask of `front_end` for `samples`."""
    with jax.default_matmul_precision(MATMUL_PRECISION):
        return front_end().apply(state, samples)


def call_extractor(
    extractor: nn.Module, inputs: Float[Array, "batch *shape"], train: bool = False
) -> Float[Array, "batch features"]:
    """Calls a bound extractor at full float32 precision.

    Args:
        extractor: The module. It receives the mode if its `__call__` has a parameter named `train`,
            `training` or `deterministic`.
        inputs: The output of its front end.
        train: Whether to run in training mode.

    Returns:
        The module's output, flattened.
    """
    parameters = inspect.signature(type(extractor).__call__).parameters
    modes = {"train": train, "training": train, "deterministic": not train}
    with jax.default_matmul_precision(MATMUL_PRECISION):
        features = extractor(inputs, **{k: v for k, v in modes.items() if k in parameters})
    return features.reshape(len(features), -1)
