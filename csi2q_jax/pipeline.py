"""A whole run: load the data, train, calibrate, save, evaluate and report."""

import contextlib
import dataclasses
import importlib.metadata
import json
import logging
import math
import os
import platform
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict
from threadpoolctl import threadpool_limits

from csi2q_jax import __version__
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.evaluation.metrics import Scores, evaluate
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.serialization import update_about
from csi2q_jax.reporting.caveats import list_caveats
from csi2q_jax.training import distributed
from csi2q_jax.training.algorithm import TrainingResult, train_models
from csi2q_jax.training.data import Task, load_task
from csi2q_jax.training.fine_tuning import (
    attach_initial_model,
    describe_fine_tuning,
    record_initial_model,
    require_same_initial_model,
)
from csi2q_jax.training.initial_model import ModelLoader, load_initial_model
from csi2q_jax.training.loop import Progress
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.settings import validate_names
from csi2q_jax.training.tensorboard import write_scalars
from csi2q_jax.training.workdir import (
    lock_workdir,
    require_ownership,
    require_same_settings,
    select_run_settings,
    select_run_task,
    serialize_settings,
)
from csi2q_jax.utils.paths import StoragePath, parse_path, path_exists, read_file
from csi2q_jax.utils.storage import write_json

_log = logging.getLogger(__name__)
_LIBRARIES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
# A model is shared, so its card omits every setting that may hold a path.
_PATH_SUFFIXES = ("path", "_dir", "mac_names", "pretrained", "initial_model", "_kwargs")
_CARD_SCORES = ("accuracy", "macro_f1", "auroc", "strangers_refused", "enrolled_refused", "frames")
_RUNS_PER_CACHE = 10


class Run(NamedTuple):
    """A finished run.

    Attributes:
        model: The trained model.
        metrics: The content of metrics.json.
        workdir: The run's directory: a `pathlib.Path`, or an `epath.Path` for a gs:// URL.
    """

    model: Fingerprinter
    metrics: Scores
    workdir: StoragePath


def train_and_evaluate(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    frames: Frames | None = None,
    test: Frames | None = None,
    progress: Progress | None = None,
) -> Run:
    """Trains and tests a model. A second call resumes the run, or returns it if it is finished.

    Args:
        config: The settings, as from `load_config`.
        workdir: The directory or gs:// URL for the model, the metrics, the report and checkpoints.
        frames: Labeled frames to use instead of the config's data.
        test: Test frames to use with `frames`. Without them, some of `frames` are held out.
        progress: Is called with a phase's name, its completed steps and its total steps.

    Returns:
        The model and its metrics.

    Raises:
        InputError: A setting or the data is invalid, or `workdir` holds another run.
        OSError: A file cannot be written. A later call resumes from the last checkpoint.
    """
    return train_together([config], [workdir], frames, test, progress)[0]


def train_together(
    configs: Sequence[ConfigDict],
    workdirs: Sequence[str | os.PathLike[str]],
    frames: Frames | None = None,
    test: Frames | None = None,
    progress: Progress | None = None,
    *,
    load_model: ModelLoader | None = None,
) -> list[Run]:
    """Trains and tests several models at once, to fill an accelerator.

    Runs that differ only in their seed, learning rate, weight decay, label smoothing, multipath
    strength or auxiliary weight share each step through vmap. Other runs train in sequence.

    Args:
        configs: The settings of each run.
        workdirs: A different directory or gs:// URL for each run.
        frames: Labeled frames to use instead of the configs' data.
        test: Test frames to use with `frames`.
        progress: Is called with a phase's name, its completed steps and its total steps.
        load_model: Reads `train.initial_model` instead of `Fingerprinter.load`, as from a cache.

    Returns:
        The runs, in the order of `configs`.

    Raises:
        InputError: A setting or the data is invalid, or a workdir holds another run.
        OSError: A file cannot be written. A later call resumes from the last checkpoint.
    """
    with distributed.propagate_errors(), contextlib.ExitStack() as stack:
        runs = _prepare_runs(configs, workdirs, frames, test, load_model)
        # NumPy's matrices here are small, and its idle threads would compete with XLA's.
        stack.enter_context(threadpool_limits(1, "blas"))
        for run in runs:
            stack.enter_context(lock_workdir(run.workdir, run.settings, run.task))
        finished = {x: _read_run(x) for x in runs if path_exists(x.workdir / "metrics.json")}
        # A slow host must not mistake the files of this attempt for those of an earlier one.
        distributed.gather_text()
        pending = [run for run in runs if run not in finished]
        for run in pending if distributed.is_primary_host() else ():
            record_initial_model(run)

        start_time = time.monotonic()
        results = train_models(pending, progress)
        # The models are saved first, so that no later failure can lose one.
        models = [*map(_save_model, pending, results)]
        training_seconds = round(time.monotonic() - start_time, 2)

        for run, result, model in zip(pending, results, models, strict=True):
            metrics = evaluate(model, run.task.test) | _summarize_training(run, result, model)
            metrics["training_seconds"] = training_seconds
            model.card.about["scores"] = {name: metrics[name] for name in _CARD_SCORES}
            if distributed.is_primary_host():
                _write_results(run, model, metrics)
            finished[run] = Run(model, metrics, run.workdir)
    return [finished[run] for run in runs]


def enumerate_runs[T](runs: Iterable[T]) -> Iterator[tuple[int, T]]:
    """Numbers `runs` from 1, and clears JAX's caches periodically.

    Each run compiles for its own array shapes, and a hundred would exhaust Linux's memory maps.
    """
    for number, run in enumerate(runs, 1):
        yield number, run
        if number % _RUNS_PER_CACHE == 0:
            jax.clear_caches()


def _prepare_runs(
    configs: Sequence[ConfigDict],
    workdirs: Sequence[str | os.PathLike[str]],
    frames: Frames | None,
    test: Frames | None,
    load_model: ModelLoader | None,
) -> list[RunInputs]:
    """Checks the settings and the workdirs first, because loading the data is slow."""
    directories = [parse_path(workdir) for workdir in workdirs]
    if len({str(directory.resolve()) for directory in directories}) != len(configs):
        raise InputError("Each config needs a workdir of its own.")
    all_settings = [*map(select_run_settings, directories, map(parse_settings, configs))]
    for settings, directory in zip(all_settings, directories, strict=True):
        validate_names(settings)
        require_same_settings(directory, settings)
    initial_models = [load_initial_model(settings, load_model) for settings in all_settings]
    for directory, initial_model in zip(directories, initial_models, strict=True):
        require_same_initial_model(directory, initial_model)
    tasks = map(select_run_task, directories, _load_tasks(all_settings, frames, test))
    runs = map(RunInputs, all_settings, tasks, directories)
    return [*map(attach_initial_model, runs, initial_models)]


def _load_tasks(
    all_settings: Sequence[Settings], frames: Frames | None, test: Frames | None
) -> list[Task]:
    """Runs with the same data settings share one task."""
    keys = [
        (x.data, x.simulator, x.openmax.validation_fraction, x.openmax.hold_out_days)
        for x in all_settings
    ]
    tasks = {}
    for key, settings in dict(zip(keys, all_settings, strict=True)).items():
        tasks[key] = load_task(settings, frames, test)
        for note in tasks[key].notes:
            _log.warning("%s", note)
    return [tasks[key] for key in keys]


def _read_run(run: RunInputs) -> Run:
    _log.warning("%s holds this run, which is finished. It is not modified.", run.workdir)
    metrics = json.loads(read_file(run.workdir / "metrics.json"))
    return Run(Fingerprinter.load(run.workdir / "model"), metrics, run.workdir)


def _save_model(run: RunInputs, result: TrainingResult) -> Fingerprinter:
    path, model = run.workdir / "model", result.model
    if distributed.is_primary_host() and path_exists(path):
        # The run was interrupted after saving, and its scores must be those of the saved model.
        return Fingerprinter.load(path)
    model = dataclasses.replace(
        model, card=dataclasses.replace(model.card, about=_build_about(run) | result.limits)
    )
    if distributed.is_primary_host():
        require_ownership(run.workdir)
        model.save(path)
    return model


def _write_results(run: RunInputs, model: Fingerprinter, metrics: Scores) -> None:
    update_about(run.workdir / "model", model.card.about)
    if run.settings.report:
        from csi2q_jax.reporting.run_report import write_run_report

        for phase, curves in metrics["curves"].items():
            write_scalars(run.workdir, phase, curves)
        write_run_report(
            run.workdir, model, run.task.test, metrics, serialize_settings(run.settings)
        )
    # This file comes last, as it marks the run as finished.
    write_json(run.workdir / "metrics.json", metrics)


def _build_about(run: RunInputs) -> dict[str, Any]:
    frames, settings = run.task.enrolled, serialize_settings(run.settings)
    libraries = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    about = {
        "data": {
            "frames": len(frames),
            "captures": len(set(frames.capture)),
            "antennas": frames.samples.shape[1],
            "simulated": run.task.is_simulated,
        },
        "trust": list_caveats(run.task, run.settings),
        "settings": {k: v for k, v in settings.items() if not k.endswith(_PATH_SUFFIXES)},
        "versions": {"csi2q_jax": __version__, "python": platform.python_version()} | libraries,
    }
    return describe_fine_tuning(run, about)


def _summarize_training(run: RunInputs, result: TrainingResult, model: Fingerprinter) -> Scores:
    task, about = run.task, model.card.about
    return {
        "simulated": task.is_simulated,
        "split": {
            "test": task.test_split,
            "validation": task.validation_split,
            "training_frames": len(task.enrolled),
            "training_frames_dropped": result.dropped_frame_count,
            "validation_frames": int(task.validation_mask.sum()),
            "seed": run.settings.data.seed,
        },
        **{name: about.get(name, value) for name, value in result.limits.items()},
        "trust": about["trust"],
        "notes": task.notes,
        "seed": run.settings.seed,
        "versions": about["versions"],
        "hardware": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "curves": {
            phase: {
                name: [round(x, 5) if math.isfinite(x) else None for x in curve.tolist()]
                for name, curve in curves.items()
            }
            for phase, curves in result.curves.items()
        },
    }
