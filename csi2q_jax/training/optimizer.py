"""The optimizer of every phase."""

from typing import NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from csi2q_jax.utils.storage import Tree


class Hyperparameters(NamedTuple):
    """The settings that are arrays, so that one compiled step serves many values, also under vmap.

    Attributes:
        step_count: Length of the phase.
        learning_rate: Initial value of the cosine schedule.
        weight_decay: Decoupled weight decay.
        label_smoothing: Smoothing of `Batch.targets`.
        auxiliary_weight: The paper's lambda. None leaves the loss out of the compiled step.
        multipath_strength: Amplitude of the multipath augmentation. None leaves it out.
    """

    step_count: ArrayLike
    learning_rate: ArrayLike
    weight_decay: ArrayLike = 0.0
    label_smoothing: ArrayLike = 0.0
    auxiliary_weight: ArrayLike | None = None
    multipath_strength: ArrayLike | None = None


def create_optimizer(hyperparameters: Hyperparameters) -> optax.GradientTransformation:
    """Creates AdamW with cosine decay.

    Args:
        hyperparameters: Its values may be traced.

    Returns:
        The optimizer. Its state's structure does not depend on the values.
    """
    # The schedule runs over the fraction of the phase, since optax needs a static length.
    schedule = optax.cosine_decay_schedule(hyperparameters.learning_rate, 1)
    return optax.adamw(
        lambda step: schedule(step / hyperparameters.step_count),
        weight_decay=hyperparameters.weight_decay,
        mask=_mask_decayed_params,
    )


def _mask_decayed_params(params: Tree) -> Tree:
    """Only the networks' matrices decay, so that a front end is never pulled towards zero."""
    return {
        name: jax.tree.map(lambda leaf, name=name: name != "front_ends" and leaf.ndim > 1, subtree)
        for name, subtree in params.items()
    }
