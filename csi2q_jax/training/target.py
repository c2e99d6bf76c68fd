"""Step 2 of Algorithm 1: the target network, which classifies the enrolled devices."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Complex, Int

from csi2q_jax.errors import InputError
from csi2q_jax.inference.scoring import extract_features
from csi2q_jax.models.architecture import PRIMARY, RESIDUAL
from csi2q_jax.models.network import Variables, apply_front_end
from csi2q_jax.openset.scorer import FrameFeatures
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SUBCARRIER_COUNT
from csi2q_jax.registry import Component
from csi2q_jax.training.checkpoints import Curves
from csi2q_jax.training.initialization import create_train_state, initialize_weights
from csi2q_jax.training.jobs import Job
from csi2q_jax.training.loop import Progress, run_training
from csi2q_jax.training.optimizer import Hyperparameters
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.steps import Constants, StepConfig, assemble_weights, target_step
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.concurrency import map_concurrently
from csi2q_jax.utils.grouping import subsample_per_class
from csi2q_jax.utils.interpreter import interpret
from csi2q_jax.utils.storage import Tree, require_storable

_log = logging.getLogger(__name__)
# With the batch size of `compute_features`, the masks share its trace of each front end.
_MASK_BATCH_FRAMES = 256
_MAX_VALIDATION_FRAMES = 512


class TargetNetwork(NamedTuple):
    """A trained network.

    Attributes:
        weights: Its Flax variables.
        curves: The learning curves, by phase.
        usable: Which enrolled frames have an antenna that the front end accepts.
    """

    weights: Variables
    curves: dict[str, Curves]
    usable: Bool[np.ndarray, " frames"]


class TargetPhase(NamedTuple):
    """The training of one network.

    Attributes:
        name: The phase's name.
        run: The settings and the frames.
        source: E_S; empty without auxiliary learning.
        hold_out: Whether to exclude the validation frames, and to measure accuracy on them.
    """

    name: str
    run: RunInputs
    source: Variables
    hold_out: bool


def train_target_networks(
    phases: Sequence[TargetPhase], progress: Progress | None = None
) -> list[TargetNetwork]:
    """Trains one network per phase: with `train.pretraining_loss` if it is set, then `train.loss`.

    Args:
        phases: Their runs either all have a pretraining loss, or all have none.
        progress: Receives the training progress.

    Returns:
        The networks.

    Raises:
        InputError: The front end rejects all frames, or training diverges.
    """
    created = map_concurrently(lambda phase: create_target_job(*phase), phases)
    jobs, usable_masks = zip(*created, strict=True)
    curves: list[dict[str, Curves]] = [{} for _ in phases]
    if phases[0].run.components.pretraining_loss:
        pretraining_jobs = [*map(_create_pretraining_job, [x.run for x in phases], jobs)]
        pretrained = run_training(pretraining_jobs, progress)
        curves = [{job.name: x.curves} for job, x in zip(pretraining_jobs, pretrained, strict=True)]
        jobs = tuple(
            dataclasses.replace(
                job, initial_state=create_train_state(state.params, state.collections)
            )
            for job, (state, _) in zip(jobs, pretrained, strict=True)
        )
    return [
        TargetNetwork(
            assemble_weights(state.params, state.collections, job.constants),
            earlier_curves | {job.name: phase_curves},
            usable,
        )
        for job, (state, phase_curves), earlier_curves, usable in zip(
            jobs, run_training(jobs, progress), curves, usable_masks, strict=True
        )
    ]


def create_target_job(
    phase: str, run: RunInputs, source: Variables, hold_out: bool
) -> tuple[Job, Bool[np.ndarray, " frames"]]:
    """Fits the front ends and the augmentation, and describes the training of E_T, C and A_T.

    Args:
        phase: The phase's name.
        run: The settings and the frames.
        source: E_S; empty without auxiliary learning.
        hold_out: Whether to exclude the validation frames, and to measure accuracy on them.

    Returns:
        The job, and which enrolled frames are usable.
    """
    settings, train, examples = run.settings, run.settings.train, run.examples
    train_mask = run.task.train_mask if hold_out else np.ones(len(run.labels), bool)
    front_ends, rows, usable = _fit_front_ends(run, train_mask)
    first_batch = examples.samples[np.resize(rows, train.batch_size)]
    if source:
        _require_preamble_features(run, front_ends, first_batch)
    params, collections = initialize_weights(
        run.architecture, front_ends, first_batch, settings.seed, bool(source)
    )
    frozen: tuple[tuple[str, ...], ...] = ()
    if initial := run.initial_model:
        params, collections = initial.copy_weights(params, collections, run.task.enrolled.names)
        frozen = initial.frozen_paths
    for name in [*front_ends]:
        if run.architecture.branches[name].front_end().trainable:
            params.setdefault("front_ends", {})[name] = front_ends.pop(name)
    augmentation = run.components.augmentation
    is_csi = examples.samples.shape[-1] == SUBCARRIER_COUNT
    step_count = max(train.min_steps, -(-train.epochs * len(rows) // train.batch_size))
    if run.architecture.class_count == 1 and train.loss == "cross_entropy":
        step_count = 1  # The loss is constant.
    hyperparameters = Hyperparameters(
        step_count=step_count,
        learning_rate=train.learning_rate,
        weight_decay=train.weight_decay,
        label_smoothing=train.label_smoothing,
        auxiliary_weight=settings.auxiliary_weight if source else None,
        multipath_strength=train.echoes if train.echoes and is_csi else None,
    )
    augmentation_state = augmentation().fit(*_take_examples(run, rows)) if augmentation else {}
    job = Job(
        name=phase,
        step=target_step,
        config=StepConfig(run.architecture, run.components.loss, augmentation, frozen),
        initial_state=create_train_state(params, collections),
        constants=Constants(hyperparameters, front_ends, source, augmentation_state),
        examples=examples,
        rows=rows,
        batch_size=train.batch_size,
        seed=settings.seed,
        workdir=run.workdir,
        checkpoint_seconds=train.checkpoint_seconds,
        validate=functools.partial(_compute_validation_accuracy, run) if hold_out else None,
    )
    return job, usable


def compute_features(run: RunInputs, weights: Variables, samples: np.ndarray) -> FrameFeatures:
    """Applies the network of `run` with `weights` to `samples`, which are frames."""
    # A run needs too few frames to repay compilation, unless it has an accelerator.
    if jax.default_backend() == "cpu":
        function = interpret(extract_features)
    else:
        function, weights = extract_features, jax.device_put(weights)
    return map_rows(functools.partial(function, run.architecture, run.scorer, weights), samples)


def warn_of_unusable_devices(run: RunInputs, usable: Bool[np.ndarray, " frames"]) -> None:
    """Logs a warning that names the devices of `run` without a `usable` frame."""
    names = np.array(run.task.enrolled.names)[np.bincount(run.labels, usable) == 0]
    if len(names):
        _log.warning("No frame of %s is usable, so the model cannot learn it.", ", ".join(names))


def _create_pretraining_job(run: RunInputs, job: Job) -> Job:
    assert run.components.pretraining_loss is not None
    learning_rate = run.settings.train.pretraining_learning_rate
    hyperparameters = job.constants.hyperparameters._replace(learning_rate=learning_rate)
    return dataclasses.replace(
        job,
        name=f"{job.name}_pretraining",
        config=job.config._replace(loss=run.components.pretraining_loss),
        constants=job.constants._replace(hyperparameters=hyperparameters),
        validate=None,
    )


def _fit_front_ends(
    run: RunInputs, train_mask: Bool[np.ndarray, " frames"]
) -> tuple[Tree, Int[np.ndarray, " selected"], Bool[np.ndarray, " frames"]]:
    """Returns the nonempty states, the usable training rows, and which frames are usable."""
    samples, antenna_count = run.examples.samples, run.samples.shape[1]
    is_training_row = np.repeat(train_mask, antenna_count)
    usable = samples.any(-1) & np.isfinite(samples).all(-1)
    states: Tree = {}
    # The other front ends are fitted to the rows that the primary one accepts.
    for names in ([PRIMARY], [name for name in run.architecture.branches if name != PRIMARY]):
        fit = functools.partial(_fit_front_end, run, np.flatnonzero(usable & is_training_row))
        states.update(zip(names, map_concurrently(fit, names), strict=True))
        # The residual front end accepts every row with a signal.
        for name in (name for name in names if name != RESIDUAL):
            arguments = run.architecture.branches[name].front_end, states[name]
            compute_mask = functools.partial(interpret(_compute_mask), *arguments)
            usable &= map_rows(compute_mask, samples, batch_size=_MASK_BATCH_FRAMES * antenna_count)
            _require_usable_frames(run, usable.reshape(-1, antenna_count).any(-1))
    return (
        {name: state for name, state in states.items() if state},
        np.flatnonzero(usable & is_training_row),
        np.asarray(usable.reshape(-1, antenna_count).any(-1)),
    )


def _fit_front_end(run: RunInputs, rows: Int[np.ndarray, " selected"], name: str) -> Tree:
    component = run.architecture.branches[name].front_end
    state = run.initial_model.get_front_end_state(name) if run.initial_model else None
    if state is None:
        front_end = component()
        rows_per_class = -(-front_end.max_fit_rows // run.architecture.class_count)
        rows = rows[subsample_per_class(run.examples.labels[rows], rows_per_class)]
        state = front_end.fit(*_take_examples(run, rows))
    require_storable(state, f"The state of the front end {component.name!r}")
    return state


def _take_examples(run: RunInputs, rows: Int[np.ndarray, " selected"]) -> tuple[np.ndarray, ...]:
    capture_ids = run.capture_ids[rows // run.samples.shape[1]]
    return run.examples.samples[rows], run.examples.labels[rows], capture_ids


@functools.partial(jax.jit, static_argnums=0)
def _compute_mask(
    front_end: Component, state: Tree, samples: Complex[jax.Array, "rows width"]
) -> Bool[jax.Array, " rows"]:
    return apply_front_end(front_end, state, samples)[1]


def _require_usable_frames(run: RunInputs, usable: np.ndarray) -> None:
    name, masks = run.components.front_end.name, (run.task.train_mask, run.task.validation_mask)
    if any(mask.any() and not usable[mask].any() for mask in masks):
        raise InputError(
            "Jitter correction drops all the frames, as it does where their phase is flat or "
            "noisy. Set transform.jitter=0."
            if name == "preamble"
            else f"The front end {name!r} masks all the frames. Correct its mask."
        )


def _require_preamble_features(run: RunInputs, front_ends: Tree, batch: np.ndarray) -> None:
    front_end = run.components.front_end
    features, _ = apply_front_end.eval_shape(front_end, front_ends.get(PRIMARY, {}), batch)
    if features.shape[1:] != (PREAMBLE_LENGTH, 2):
        raise InputError(
            f"Auxiliary learning needs features shaped like IQ preambles, [320, 2], and the front "
            f"end {front_end.name!r} gives {list(features.shape[1:])}. Set auxiliary.weight=0."
        )


def _compute_validation_accuracy(run: RunInputs, weights: Variables) -> float:
    """Returns the classifier's accuracy on evenly spaced validation frames."""
    rows = np.flatnonzero(run.task.validation_mask)
    rows = rows[subsample_per_class(np.zeros(len(rows), int), _MAX_VALIDATION_FRAMES)]
    logits = compute_features(run, weights, run.samples[rows]).logits
    return float(np.mean(logits.argmax(-1) == run.labels[rows]))
