"""The two train steps of Algorithm 1, as pure functions."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray

from csi2q_jax.errors import InputError
from csi2q_jax.features.augmentation import add_multipath
from csi2q_jax.losses import Batch, Metrics, compute_auxiliary_loss
from csi2q_jax.models.architecture import PRIMARY, Architecture
from csi2q_jax.models.heads import AuxiliaryNetwork
from csi2q_jax.models.network import Network, Outputs, Variables, call_extractor
from csi2q_jax.registry import Component
from csi2q_jax.training.optimizer import Hyperparameters, create_optimizer
from csi2q_jax.utils.storage import Tree


class StepConfig(NamedTuple):
    """The static arguments of a train step.

    Attributes:
        architecture: The network's components and sizes.
        loss: The loss of its outputs.
        augmentation: Is applied to each batch.
        frozen: The key paths of the subtrees of `TrainState.params` that do not change. Frozen
            extractors run in inference mode, and keep their collections.
    """

    architecture: Architecture
    loss: Component
    augmentation: Component | None = None
    frozen: tuple[tuple[str, ...], ...] = ()


class TrainState(NamedTuple):
    """Everything that changes during a phase.

    Attributes:
        step: Number of completed steps.
        params: What the optimizer updates: the network's "params", and possibly A_T as "auxiliary"
            and trainable "front_ends".
        collections: The extractor's mutable collections, such as "batch_stats".
        optimizer_state: The optax state.
    """

    step: Int[Array, ""]
    params: Tree
    collections: Tree
    optimizer_state: Any


class Constants(NamedTuple):
    """The arrays that stay fixed during a phase.

    Attributes:
        hyperparameters: The optimizer's and the losses' settings.
        front_ends: The states of the front ends that are not trained, by branch.
        source: The variables of the source extractor E_S; empty without auxiliary learning.
        augmentation: The state of `StepConfig.augmentation`.
    """

    hyperparameters: Hyperparameters
    front_ends: Tree
    source: Variables
    augmentation: Tree


type Step = Callable[
    [StepConfig, TrainState, Constants, Array, Array, PRNGKeyArray], tuple[TrainState, Metrics]
]


def source_step(
    config: StepConfig,
    state: TrainState,
    constants: Constants,
    samples: Complex[Array, "batch width"],
    labels: Int[Array, " batch"],
    key: PRNGKeyArray,
) -> tuple[TrainState, Metrics]:
    """Step 1 (Eq. 19, 20): trains E_S and D to classify transmitters from IQ samples.

    Args:
        config: The source network and its loss.
        state: The state before the step.
        constants: The phase's fixed arrays.
        samples: Time-domain preambles.
        labels: Class index of each row.
        key: A new random key at each step.

    Returns:
        The state after the step, and the batch's metrics.
    """
    batch = make_batch(config, constants, samples, labels)

    def loss_fn(params: Tree) -> tuple[Array, tuple[Tree, Metrics]]:
        _, collections, metrics = _classify(
            config, params, state.collections, constants, batch, key
        )
        return metrics["loss"], (collections, metrics)

    gradients, (collections, metrics) = jax.grad(loss_fn, has_aux=True)(state.params)
    return _apply_gradients(config, state, gradients, collections, constants), metrics


def target_step(
    config: StepConfig,
    state: TrainState,
    constants: Constants,
    samples: Complex[Array, "batch width"],
    labels: Int[Array, " batch"],
    key: PRNGKeyArray,
) -> tuple[TrainState, Metrics]:
    """Step 2 (Eq. 21-23): trains E_T and C on the enrolled devices, and A_T beside them.

    Args:
        config: The target network, its loss and its augmentation.
        state: The state before the step.
        constants: The phase's fixed arrays.
        samples: CSI, or time-domain preambles.
        labels: Class index of each row.
        key: A new random key at each step.

    Returns:
        The state after the step, and the batch's metrics.
    """
    if config.augmentation:
        augmentation_key = jax.random.fold_in(key, 0x41)
        samples = config.augmentation().apply(
            constants.augmentation, augmentation_key, samples, labels
        )
    if (strength := constants.hyperparameters.multipath_strength) is not None:
        samples = add_multipath(key, samples, strength)
    batch = make_batch(config, constants, samples, labels)
    compute_gradients = jax.grad(compute_target_objective, argnums=1, has_aux=True)
    gradients, (collections, metrics) = compute_gradients(
        config, state.params, state.collections, constants, batch, key
    )
    return _apply_gradients(config, state, gradients, collections, constants), metrics


def compute_target_objective(
    config: StepConfig,
    params: Tree,
    collections: Tree,
    constants: Constants,
    batch: Batch,
    key: PRNGKeyArray,
) -> tuple[Float[Array, ""], tuple[Tree, Metrics]]:
    """Computes the target loss plus the auxiliary loss.

    Args:
        config: The target network and its loss.
        params: `TrainState.params`.
        collections: `TrainState.collections`.
        constants: The phase's fixed arrays. No gradient reaches E_S.
        batch: The augmented batch.
        key: The key of the network's random streams.

    Returns:
        The objective, and a pair of the updated collections and the metrics.
    """
    outputs, collections, metrics = _classify(config, params, collections, constants, batch, key)
    if (weight := constants.hyperparameters.auxiliary_weight) is None:
        return metrics["loss"], (collections, metrics)
    extractor = config.architecture.branches[PRIMARY].extractor
    assert extractor is not None
    source_features = extractor().apply(
        constants.source, outputs.inputs[PRIMARY], method=call_extractor
    )
    auxiliary_network = AuxiliaryNetwork(
        outputs.features.shape[-1], dtype=config.architecture.dtype
    )
    mapped_features: Any = auxiliary_network.apply(
        {"params": params["auxiliary"]}, jax.lax.stop_gradient(source_features)
    )
    objective, error = compute_auxiliary_loss(
        outputs.features, mapped_features, jnp.asarray(weight)
    )
    return metrics["loss"] + objective, (collections, metrics | {"auxiliary_loss": error})


def make_batch(
    config: StepConfig,
    constants: Constants,
    samples: Complex[Array, "batch width"],
    labels: Int[Array, " batch"],
) -> Batch:
    """Returns `samples` and `labels` with their smoothed one-hot targets."""
    one_hot = jax.nn.one_hot(labels, config.architecture.class_count)
    smoothing = jnp.asarray(constants.hyperparameters.label_smoothing)
    return Batch(samples, labels, jnp.asarray(optax.smooth_labels(one_hot, smoothing)))


def assemble_weights(params: Tree, collections: Tree, constants: Constants) -> Variables:
    """Returns the network's Flax variables, without E_S and A_T, which only training uses."""
    front_ends = constants.front_ends | params.get("front_ends", {})
    return {"params": params["params"], "front_ends": front_ends, **collections}


def _classify(
    config: StepConfig,
    params: Tree,
    collections: Tree,
    constants: Constants,
    batch: Batch,
    key: PRNGKeyArray,
) -> tuple[Outputs, Tree, Metrics]:
    outputs: Any
    is_training = ("params", PRIMARY) not in config.frozen
    outputs, updated_collections = Network(config.architecture).apply(
        assemble_weights(params, collections, constants),
        batch.samples,
        train=is_training,
        # Flax derives any other stream that a module names from "params".
        rngs={"params": jax.random.fold_in(key, 0x50), "dropout": jax.random.fold_in(key, 0x44)},
        mutable=list(collections),
    )
    loss, loss_metrics = _call_loss(config.loss, outputs, batch)
    accuracy = jnp.mean(outputs.logits.argmax(-1) == batch.labels)
    metrics = {"loss": loss, "auxiliary_loss": jnp.zeros(()), "accuracy": accuracy}
    return (
        outputs,
        dict(updated_collections) if is_training else collections,
        loss_metrics | metrics,
    )


def _call_loss(loss_fn: Component, outputs: Outputs, batch: Batch) -> tuple[Array, Metrics]:
    match loss_fn(outputs, batch):
        case (loss, dict(metrics)) if all(jnp.isscalar(x) for x in (loss, *metrics.values())):
            return loss, metrics
    raise InputError(
        f"The loss {loss_fn.name!r} must return a scalar and a dict of scalars, such as "
        "(losses.mean(), {})."
    )


def _apply_gradients(
    config: StepConfig, state: TrainState, gradients: Tree, collections: Tree, constants: Constants
) -> TrainState:
    optimizer = create_optimizer(constants.hyperparameters)
    # XLA omits the backward pass of gradients that are replaced.
    gradients = _select_frozen(config, optax.tree.zeros_like(gradients), gradients)
    updates, optimizer_state = optimizer.update(gradients, state.optimizer_state, state.params)
    # Weight decay would change a parameter without a gradient.
    params = _select_frozen(config, state.params, optax.apply_updates(state.params, updates))
    return TrainState(state.step + 1, params, collections, optimizer_state)


def _select_frozen(config: StepConfig, if_frozen: Any, if_trained: Any) -> Any:
    def select_leaf(path: tuple[Any, ...], frozen_leaf: Array, trained_leaf: Array) -> Array:
        keys = tuple(getattr(entry, "key", None) for entry in path)
        return frozen_leaf if any(keys[: len(x)] == x for x in config.frozen) else trained_leaf

    return jax.tree.map_with_path(select_leaf, if_frozen, if_trained)
