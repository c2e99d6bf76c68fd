"""The training loop. The data stays on the accelerators, and each dispatch runs many steps."""

import contextlib
import functools
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Int, UInt32

from csi2q_jax.errors import InputError
from csi2q_jax.losses import Metrics
from csi2q_jax.training import distributed
from csi2q_jax.training.checkpoints import Checkpoint, restore_checkpoint, save_checkpoint
from csi2q_jax.training.jobs import Job, draw_batches
from csi2q_jax.training.steps import Constants, Step, StepConfig, TrainState, assemble_weights
from csi2q_jax.training.tensorboard import write_scalars
from csi2q_jax.utils.interpreter import interpret

STEPS_PER_DISPATCH = 50
_VALIDATION_COUNT = 10
# Compilation takes as long as interpreting 600 small steps. A step costs at least 128 rows.
_MAX_INTERPRETED_ROWS, _MIN_STEP_ROWS = 400 * 256, 128

type Progress = Callable[[str, int, int], None]
"""Receives a phase's name, its completed steps and its total steps."""
type _CurvePoint = dict[str, Any]
"""One value per job for each learning curve."""


def run_training(jobs: Sequence[Job], progress: Progress | None = None) -> list[Checkpoint]:
    """Trains each job to its end, from its newest checkpoint.

    Args:
        jobs: Independent phases. Compatible ones of the same name train under one vmap.
        progress: Is called after each dispatch.

    Returns:
        The final checkpoint of each job.

    Raises:
        InputError: A job diverged, or its checkpoint is corrupt.
    """
    checkpoints = {job: restore_checkpoint(job) for job in jobs}
    has_several_runs = len({job.workdir for job in jobs}) > 1
    groups = defaultdict(list)
    for job, checkpoint in checkpoints.items():
        if (step := int(checkpoint.state.step)) < job.step_count:
            groups[job.name, step, job.vmap_key if has_several_runs else None].append(job)
    # A compiled step occupies little more than one core, so a CPU trains two groups at once.
    is_concurrent = _is_one_cpu() and not all(_is_short([job]) for job in jobs)
    for concurrent_groups in itertools.batched(groups.values(), 1 + is_concurrent, strict=False):
        _train_groups(concurrent_groups, checkpoints, progress or (lambda *_: None))
    return [*checkpoints.values()]


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def run_steps(
    step: Step,
    config: StepConfig,
    states: TrainState,
    constants: Constants,
    seeds: UInt32[Array, " jobs"],
    examples: tuple[Complex[Array, "rows width"], Int[Array, " rows"]],
    batches: Int[Array, "jobs steps batch"],
    step_count: Int[Array, ""],
) -> tuple[TrainState, Metrics]:
    """Runs consecutive steps of several jobs in one dispatch.

    Args:
        step: The train step.
        config: Its static arguments.
        states: The jobs' states, stacked on the first axis.
        constants: Their fixed arrays, stacked likewise.
        seeds: Their seeds.
        examples: The samples and labels that they share.
        batches: Indices into `examples`.
        step_count: Number of batches to use.

    Returns:
        The new states, and each job's metrics averaged over the steps.
    """
    samples, labels = examples

    def run_job(state: TrainState, constants: Constants, seed: Array, batches: Array) -> Any:
        # The inner jit traces the step once for both the metrics' shapes and the loop.
        @jax.jit
        def run_step(state: TrainState, rows: Array) -> tuple[TrainState, Metrics]:
            rows = distributed.shard_batch(rows)
            key = jax.random.fold_in(jax.random.key(seed), state.step)
            return step(config, state, constants, samples[rows], labels[rows], key)

        def accumulate_step(index: Array, carry: tuple[TrainState, Metrics]) -> Any:
            state, metrics = run_step(carry[0], batches[index])
            return state, jax.tree.map(lambda mean, x: mean + x / step_count, carry[1], metrics)

        zeros = {name: jnp.zeros(()) for name in run_step.eval_shape(state, batches[0])[1]}
        return jax.lax.fori_loop(0, step_count, accumulate_step, (state, zeros))

    arguments = states, constants, seeds, batches
    if len(seeds) > 1:
        results = jax.vmap(run_job)(*arguments)
    else:
        # XLA's batched matrix products are slower on CPUs, even for a batch of one.
        results = jax.tree.map(lambda x: x[None], run_job(*jax.tree.map(lambda x: x[0], arguments)))
    return distributed.constrain_replicated(results)


def _train_groups(
    groups: Sequence[list[Job]], checkpoints: dict[Job, Checkpoint], progress: Progress
) -> None:
    """Alternates between the dispatches of `groups`, and updates their `checkpoints`."""
    examples = {
        x: distributed.replicate((x.samples, x.labels))
        for x in dict.fromkeys(jobs[0].examples for jobs in groups)
    }
    with contextlib.ExitStack() as stack:
        trainers = []
        for jobs in groups:
            dispatch = interpret(run_steps) if _is_short(jobs) else run_steps
            if len(groups) > 1:
                # XLA runs the dispatches of one thread in sequence.
                executor = stack.enter_context(ThreadPoolExecutor(1))
                dispatch = functools.partial(_call_in_executor, executor, dispatch)
            arguments = examples[jobs[0].examples], checkpoints, progress, dispatch
            trainers.append(_train_group(jobs, *arguments))
        for _ in itertools.zip_longest(*trainers):
            pass


def _call_in_executor(executor: Executor, function: Callable[..., Any], *arguments: Any) -> Any:
    return executor.submit(function, *arguments).result()


def _train_group(
    jobs: Sequence[Job],
    examples: tuple[Array, Array],
    latest_checkpoints: dict[Job, Checkpoint],
    progress: Progress,
    dispatch: Callable[..., Any],
) -> Iterator[None]:
    """Trains `jobs` under one vmap, and yields after each call of `dispatch`."""
    checkpoints = [latest_checkpoints[job] for job in jobs]
    lead, first_step = jobs[0], int(checkpoints[0].state.step)
    states = _stack_trees([checkpoint.state for checkpoint in checkpoints])
    constants = _stack_trees([_cast_hyperparameters(job.constants) for job in jobs])
    seeds = _stack_trees([np.uint32(job.seed) for job in jobs])
    dispatch_count = -(-lead.step_count // STEPS_PER_DISPATCH)
    validation_interval = STEPS_PER_DISPATCH * -(-dispatch_count // _VALIDATION_COUNT)
    points: list[_CurvePoint] = []
    last_save_time = time.monotonic()
    progress(lead.name, first_step, lead.step_count)
    for start in range(first_step, lead.step_count, STEPS_PER_DISPATCH):
        stop = min(start + STEPS_PER_DISPATCH, lead.step_count)
        batches = _stack_trees([np.int32(draw_batches(j, start, STEPS_PER_DISPATCH)) for j in jobs])
        # The hosts' clocks differ, and this is also where they learn of each other's errors.
        is_save_due = distributed.is_true_on_all_hosts(
            time.monotonic() - last_save_time >= lead.checkpoint_seconds
        )
        states, metrics = dispatch(
            lead.step,
            lead.config,
            states,
            constants,
            seeds,
            examples,
            batches,
            np.int32(stop - start),
        )
        yield
        if points:
            # Waiting for the previous dispatch keeps the progress accurate and the queue full.
            _require_finite_loss(points[-1], jobs)
        if start > first_step:
            progress(lead.name, start, lead.step_count)
        is_last = stop == lead.step_count
        accuracies = np.full(len(jobs), np.nan)
        if (is_last or stop % validation_interval == 0) and any(job.validate for job in jobs):
            accuracies = np.array([*map(_validate, jobs, _unstack_tree(states, len(jobs)))])
        points.append(
            metrics | {"step": np.full(len(jobs), stop), "validation_accuracy": accuracies}
        )
        if is_last or is_save_due:
            _require_finite_loss(metrics, jobs)
            checkpoints = _extend_checkpoints(checkpoints, _unstack_tree(states, len(jobs)), points)
            points, last_save_time = [], time.monotonic()
            if distributed.is_primary_host():
                for job, checkpoint in zip(jobs, checkpoints, strict=True):
                    save_checkpoint(job, checkpoint)
                    if not is_last:
                        write_scalars(job.workdir, job.name, checkpoint.curves)
    latest_checkpoints.update(zip(jobs, checkpoints, strict=True))
    progress(lead.name, lead.step_count, lead.step_count)


def _is_one_cpu() -> bool:
    return jax.default_backend() == "cpu" and jax.device_count() == 1


def _is_short(jobs: Sequence[Job]) -> bool:
    """Whether `jobs` would finish on the host before XLA has compiled their step."""
    row_count = sum(job.step_count * max(job.batch_size, _MIN_STEP_ROWS) for job in jobs)
    return _is_one_cpu() and row_count <= _MAX_INTERPRETED_ROWS


def _cast_hyperparameters(constants: Constants) -> Constants:
    return constants._replace(hyperparameters=jax.tree.map(np.float32, constants.hyperparameters))


def _stack_trees(trees: Sequence[Any]) -> Any:
    return distributed.replicate(jax.tree.map(lambda *leaves: np.stack(leaves), *trees))


def _unstack_tree(tree: Any, count: int) -> list[Any]:
    # The arrays are copied, since the next dispatch reuses the state's memory.
    tree = jax.tree.map(np.array, tree)
    return [jax.tree.map(lambda leaf, i=index: leaf[i, ...], tree) for index in range(count)]


def _validate(job: Job, state: TrainState) -> float:
    if job.validate is None:
        return np.nan
    return job.validate(assemble_weights(state.params, state.collections, job.constants))


def _extend_checkpoints(
    checkpoints: Sequence[Checkpoint], states: Sequence[TrainState], points: Sequence[_CurvePoint]
) -> list[Checkpoint]:
    columns = {name: np.array([point[name] for point in points], np.float32) for name in points[0]}
    return [
        Checkpoint(
            state,
            {
                name: np.concatenate([checkpoint.curves.get(name, column[:0, 0]), column[:, index]])
                for name, column in columns.items()
            },
        )
        for index, (checkpoint, state) in enumerate(zip(checkpoints, states, strict=True))
    ]


def _require_finite_loss(metrics: _CurvePoint, jobs: Sequence[Job]) -> None:
    for job, loss in zip(jobs, np.asarray(metrics["loss"]), strict=True):
        if not np.isfinite(loss):
            raise InputError(
                f"{job.workdir}: the {job.name} phase diverged, with a loss of {loss}. Lower its "
                "learning rate, and train in a new workdir."
            )
