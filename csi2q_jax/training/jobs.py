"""The description of one phase of optimization: its step, its data and its batches."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Complex64, Int

from csi2q_jax.models.network import Variables
from csi2q_jax.training.steps import Constants, Step, StepConfig, TrainState
from csi2q_jax.utils.paths import StoragePath


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Training examples, with one row per antenna of each frame."""

    samples: Complex64[np.ndarray, "rows width"]
    labels: Int[np.ndarray, " rows"]

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 hash of the content."""
        content = hashlib.sha256(np.ascontiguousarray(self.samples).data)
        content.update(np.ascontiguousarray(self.labels).data)
        return content.hexdigest()


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One phase of one run.

    Attributes:
        name: The phase's name in checkpoints, progress bars and learning curves.
        step: The train step.
        config: Its static arguments.
        initial_state: The state before the first step.
        constants: The arrays that stay fixed.
        examples: The data.
        rows: The examples that batches are drawn from.
        batch_size: Global number of rows per step.
        seed: Seed of the batches and of the step's random keys.
        workdir: The run's directory.
        checkpoint_seconds: Interval between checkpoints.
        validate: Optionally maps the network's variables to a validation accuracy.
    """

    name: str
    step: Step
    config: StepConfig
    initial_state: TrainState
    constants: Constants
    examples: Examples
    rows: Int[np.ndarray, " selected"]
    batch_size: int
    seed: int
    workdir: StoragePath
    checkpoint_seconds: float
    validate: Callable[[Variables], float] | None = None

    @property
    def step_count(self) -> int:
        """Length of the phase."""
        return int(np.asarray(self.constants.hyperparameters.step_count))

    @property
    def vmap_key(self) -> tuple[Any, ...]:
        """Jobs with equal keys can train as one, under vmap."""
        leaves, structure = jax.tree.flatten((self.initial_state, self.constants))
        shapes = structure, tuple(map(np.shape, leaves))
        return (
            self.step,
            self.config,
            self.batch_size,
            self.step_count,
            shapes,
            self.examples.digest,
        )


def draw_batches(job: Job, first_step: int, step_count: int) -> Int[np.ndarray, "steps batch"]:
    """Draws batches from one permutation per epoch, which depends only on the seed.

    Args:
        job: The phase.
        first_step: Index of the first batch. A resumed run draws the same batches.
        step_count: Number of batches.

    Returns:
        Indices into `job.examples`.
    """
    row_count = len(job.rows)
    start, stop = first_step * job.batch_size, (first_step + step_count) * job.batch_size
    slices = [
        _shuffle_epoch(job.seed, epoch, row_count)[
            max(start - epoch * row_count, 0) : stop - epoch * row_count
        ]
        for epoch in range(start // row_count, (stop - 1) // row_count + 1)
    ]
    return job.rows[np.concatenate(slices)].reshape(step_count, job.batch_size)


@functools.lru_cache(maxsize=16)
def _shuffle_epoch(seed: int, epoch: int, row_count: int) -> Int[np.ndarray, " rows"]:
    return np.random.default_rng([seed, epoch]).permutation(row_count).astype(np.int32)
