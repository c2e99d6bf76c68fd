"""A phase's resumable state, in `checkpoints/<phase>/<step>` of the workdir."""

from typing import NamedTuple

import numpy as np
from flax import serialization
from jaxtyping import Float

from csi2q_jax.errors import InputError
from csi2q_jax.inference.migration import migrate_checkpoint
from csi2q_jax.training.jobs import Job
from csi2q_jax.training.steps import TrainState
from csi2q_jax.training.workdir import require_ownership
from csi2q_jax.utils.paths import StoragePath
from csi2q_jax.utils.storage import list_steps, load_arrays, save_step
from csi2q_jax.utils.temporary import download_if_remote

type Curves = dict[str, Float[np.ndarray, " points"]]
"""Learning curves: "step", "validation_accuracy" and each metric of the train step."""


class Checkpoint(NamedTuple):
    """The state of a phase, and its learning curves so far."""

    state: TrainState
    curves: Curves


def restore_checkpoint(job: Job) -> Checkpoint:
    """Reads the newest checkpoint of a phase.

    Args:
        job: The phase.

    Returns:
        The checkpoint, or the initial state if there is none.

    Raises:
        InputError: The checkpoint is corrupt, or belongs to another network.
    """
    if not (paths := list_steps(_get_directory(job))):
        return Checkpoint(job.initial_state, {})
    with download_if_remote(paths[-1]) as local_path:
        try:
            tree = migrate_checkpoint(load_arrays(local_path))
            state = serialization.from_state_dict(job.initial_state, tree["state"])
        except ValueError, KeyError, FileNotFoundError, NotADirectoryError:
            raise InputError(
                f"{paths[-1]}: this checkpoint is damaged, or does not match the network. Delete "
                "it to restart the phase."
            ) from None
    return Checkpoint(state, tree["curves"])


def save_checkpoint(job: Job, checkpoint: Checkpoint) -> None:
    """Writes `checkpoint`, and then deletes the older ones of `job`."""
    require_ownership(job.workdir)
    tree = {"state": serialization.to_state_dict(checkpoint.state), "curves": checkpoint.curves}
    save_step(_get_directory(job), int(checkpoint.state.step), tree)


def _get_directory(job: Job) -> StoragePath:
    return job.workdir / "checkpoints" / job.name
