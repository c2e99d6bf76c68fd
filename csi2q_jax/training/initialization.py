"""Initial weights, from each module's own initializers."""

import functools
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Complex, UInt32

from csi2q_jax.models.architecture import Architecture
from csi2q_jax.models.heads import AuxiliaryNetwork
from csi2q_jax.models.network import Network
from csi2q_jax.training.optimizer import Hyperparameters, create_optimizer
from csi2q_jax.training.steps import TrainState
from csi2q_jax.utils.interpreter import interpret
from csi2q_jax.utils.storage import Tree


def initialize_weights(
    architecture: Architecture,
    front_ends: Tree,
    samples: Complex[np.ndarray, "batch width"],
    seed: int,
    has_auxiliary_network: bool = False,
) -> tuple[Tree, Tree]:
    """Initializes a network.

    Args:
        architecture: The network's components and sizes.
        front_ends: The fitted front ends' states, by branch.
        samples: A training batch, for data-dependent initializers.
        seed: The random seed.
        has_auxiliary_network: Whether to initialize A_T too.

    Returns:
        `TrainState.params` and `TrainState.collections`, as NumPy arrays.
    """
    arguments = architecture, has_auxiliary_network, front_ends, samples, np.uint32(seed)
    collections = jax.device_get(interpret(_initialize_variables)(*arguments))
    params = {
        name: collections.pop(name) for name in ("params", "auxiliary") if name in collections
    }
    return params, collections


def create_train_state(params: Tree, collections: Tree) -> TrainState:
    """Returns the state before the first step, as NumPy arrays."""
    # Only the shapes are computed, since Adam's state starts at zero.
    shapes = jax.eval_shape(create_optimizer(Hyperparameters(1, 0.0)).init, params)
    optimizer_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
    step: Any = np.zeros((), np.int32)
    return TrainState(step, params, collections, optimizer_state)


# The function runs once, and optimizing it would take four times as long as compiling it.
@functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0}
)
def _initialize_variables(
    architecture: Architecture,
    has_auxiliary_network: bool,
    front_ends: Tree,
    samples: Complex[Array, "batch width"],
    seed: UInt32[Array, ""],
) -> Tree:
    key = jax.random.key(seed)
    outputs: Any

    def apply_network(network: Network) -> Any:
        for name, state in front_ends.items():
            network.put_variable("front_ends", name, state)
        # Training mode creates the variables of layers that inference skips.
        return network(samples, train=True)

    outputs, variables = Network(architecture).init_with_output(key, method=apply_network)
    variables = {k: v for k, v in variables.items() if k != "front_ends" and not _is_sown(v)}
    if has_auxiliary_network:
        auxiliary_network = AuxiliaryNetwork(outputs.features.shape[-1])
        variables["auxiliary"] = auxiliary_network.init(key, outputs.features)["params"]
    return variables


def _is_sown(collection: Tree) -> bool:
    """`Module.sow` appends to a tuple at each call, so such a collection is output, not state."""
    leaves = jax.tree.leaves(collection, is_leaf=lambda node: isinstance(node, tuple))
    return all(type(leaf) is tuple for leaf in leaves)
