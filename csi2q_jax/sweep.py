"""A sweep: one run for each combination of settings and each seed, and one report of them all."""

import collections
import functools
import hashlib
import logging
import os
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from csi2q_jax.config.grid import Trial, expand_grid, format_values
from csi2q_jax.config.schema import FIELDS
from csi2q_jax.config.selection import select_extractor
from csi2q_jax.config.tree import accept_values, copy_config
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.pipeline import enumerate_runs, train_together
from csi2q_jax.reporting.sweep_report import (
    SWEEP_WINDOWS,
    SweepRun,
    summarize_sweep,
    write_sweep_report,
)
from csi2q_jax.reporting.tables import Table
from csi2q_jax.training.data import load_task
from csi2q_jax.training.effects import find_ineffective_settings, require_effective_changes
from csi2q_jax.training.initial_model import ModelLoader, load_initial_model
from csi2q_jax.training.loop import Progress
from csi2q_jax.training.settings import validate_names
from csi2q_jax.training.workdir import (
    WorkdirInUseError,
    list_outputs,
    require_same_settings,
    select_relevant_settings,
    serialize_settings,
)
from csi2q_jax.utils import paths
from csi2q_jax.utils.paths import StoragePath
from csi2q_jax.utils.storage import write_json

_log = logging.getLogger(__name__)
DEFAULT_GROUP_SIZE = 8
# Runs that differ only in these settings have the same train step.
_VMAP_SETTINGS = (
    *("seed", "train.learning_rate", "train.pretraining_learning_rate", "train.weight_decay"),
    *("train.label_smoothing", "train.echoes", "auxiliary.weight", "auxiliary.learning_rate"),
    "custom_kwargs",
)
_MARKER_NAME, _MAX_NAME_LENGTH = "sweep.json", 120


class Sweep(NamedTuple):
    """A finished sweep.

    Attributes:
        runs: Each run's swept values, seed, workdir and metrics.
        summary: One row per combination, with the mean and the standard deviation over seeds.
        notes: What the summary's figures do and do not show.
        report_path: The path of report.html.
    """

    runs: list[SweepRun]
    summary: Table
    notes: list[str]
    report_path: StoragePath


def run_sweep(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    grid: Mapping[str, Sequence[Any]],
    seed_count: int = 1,
    *,
    window: int = 10,
    group_size: int = DEFAULT_GROUP_SIZE,
    frames: Frames | None = None,
    test: Frames | None = None,
    progress: Progress | None = None,
) -> Sweep:
    """Trains and tests every combination of settings with every seed.

    All combinations and their data are validated first. A second call resumes the sweep, and may
    add values and seeds. A run that fails, as by divergence, does not stop the others.

    Args:
        config: The settings that the runs share, as from `load_config`.
        workdir: The directory or gs:// URL for the report and, under runs/, each run's workdir.
        grid: The values to try, by dotted name, such as `{"train.learning_rate": [1e-3, 4e-3]}`.
        seed_count: Number of consecutive seeds from `config.seed`, unless `grid` has "seed".
        window: The window length of the summary's metrics: 1, 10 or 100.
        group_size: Maximum number of runs that are in memory and under one vmap at a time.
        frames: Labeled frames to use instead of the config's data.
        test: Test frames to use with `frames`.
        progress: Is called with a phase's name, its completed steps and its total steps.

    Returns:
        The runs and their summary.

    Raises:
        InputError: An argument, a combination or its data is invalid, or `workdir` holds something
            else.
        OSError: A file cannot be written. A later call resumes from the last checkpoint.
    """
    if window not in SWEEP_WINDOWS:
        raise InputError(f"window must be one of {SWEEP_WINDOWS}, got {window}.")
    if group_size < 1:
        raise InputError(f"group_size must be at least 1, got {group_size}.")
    directory, trials = paths.parse_path(workdir), expand_grid(config, grid, seed_count)
    load_model = functools.cache(Fingerprinter.load)
    _validate_trials(directory, trials, frames, test, load_model)
    write_json(directory / _MARKER_NAME, {"swept": [*grid]})

    runs: dict[StoragePath, SweepRun] = {}

    def train_group(group: Sequence[Trial]) -> None:
        configs = [*map(_accept_ineffective_values, group)]
        workdirs = [_get_workdir(directory, trial) for trial in group]
        error = ""
        try:
            results = train_together(
                configs, workdirs, frames, test, progress, load_model=load_model
            )
            all_metrics = [result.metrics for result in results]
        except WorkdirInUseError:
            raise
        except InputError as cause:
            if len(group) > 1:
                # Each run resumes from its checkpoint, which shows the one that fails.
                for trial in group:
                    train_group([trial])
                return
            error, all_metrics = str(cause), [{}]
            _log.warning("%s", error)
        for trial, path, metrics in zip(group, workdirs, all_metrics, strict=True):
            runs[path] = SweepRun(trial.values, trial.settings.seed, path, metrics, error)

    for _, group in enumerate_runs(_group_trials(trials, group_size)):
        first = len(runs) + 1
        numbers = f"Runs {first} to {len(runs) + len(group)}" if group[1:] else f"Run {first}"
        _log.warning("%s of %d", numbers, len(trials))
        train_group(group)

    ordered_runs = [runs[_get_workdir(directory, trial)] for trial in trials]
    summary, notes = summarize_sweep(ordered_runs, window)
    all_values = [serialize_settings(trial.settings) for trial in trials]
    common = {k: v for k, v in all_values[0].items() if all(x.get(k) == v for x in all_values)}
    report_path = write_sweep_report(directory, ordered_runs, window, common)
    return Sweep(ordered_runs, summary, notes, report_path)


def _validate_trials(
    directory: StoragePath,
    trials: Sequence[Trial],
    frames: Frames | None,
    test: Frames | None,
    load_model: ModelLoader,
) -> None:
    list_outputs(directory, ("config.json", "report.html", "tables"), _MARKER_NAME, "sweep")
    require_effective_changes(trial.settings for trial in trials)
    _require_distinct_settings(trials)
    _require_one_automatic_extractor(trials)
    for trial in trials:
        load_initial_model(trial.settings, load_model)
        validate_names(trial.settings)
        require_same_settings(_get_workdir(directory, trial), trial.settings)
    # Each task is discarded at once, as those of all runs may not fit in memory together.
    for settings in {(x.settings.data, x.settings.simulator): x.settings for x in trials}.values():
        load_task(settings, frames, test)


def _require_distinct_settings(trials: Sequence[Trial]) -> None:
    """A config's own key reaches a run only through a FieldReference."""
    first_trials: dict[object, Trial] = {}
    for trial in trials:
        key = tuple(trial.settings.to_flat_dict().values())
        if (other := first_trials.setdefault(key, trial)) is not trial:
            raise InputError(
                f"{format_values(other.values)} and {format_values(trial.values)} give the same "
                "settings. Remove one, or make a setting refer to the swept key with get_ref()."
            )


def _require_one_automatic_extractor(trials: Sequence[Trial]) -> None:
    """Otherwise the rows would measure the addition of a network, and not the swept setting."""
    automatic = [x for x in trials if x.settings.model.extractor == "auto"]
    by_extractor = {select_extractor(x.settings, is_csi=True): x.values for x in automatic}
    if len(by_extractor) > 1:
        raise InputError(
            f"model.extractor=auto adds a TCN for {format_values(by_extractor['tcn'])} and not for "
            f"{format_values(by_extractor['none'])}, so the runs would not be comparable. Set "
            "model.extractor=tcn."
        )


def _accept_ineffective_values(trial: Trial) -> ConfigDict:
    """A setting may have no effect in some combinations, as `auxiliary.epochs` at a weight of 0."""
    config = copy_config(trial.config)
    accept_values(config, FIELDS.keys() - find_ineffective_settings(trial.settings).keys())
    return config


def _group_trials(trials: Sequence[Trial], max_size: int) -> Iterator[list[Trial]]:
    """Yields the runs that can share a vmap, in groups of similar size, which compile once."""
    groups = collections.defaultdict(list)
    for trial in trials:
        values = select_relevant_settings(trial.settings)
        groups[repr([v for k, v in values.items() if k not in _VMAP_SETTINGS])].append(trial)
    for group in groups.values():
        group_count = -(-len(group) // max_size)
        size = -(-len(group) // group_count)
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _get_workdir(directory: StoragePath, trial: Trial) -> StoragePath:
    """Names a run by its values, so that it is found again when the grid grows or is reordered."""
    text = format_values(dict(sorted(trial.values.items())))
    name = urllib.parse.quote(text, safe="=,+", errors="surrogateescape")
    if len(name) > _MAX_NAME_LENGTH:
        name = f"{name[:_MAX_NAME_LENGTH]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return directory / "runs" / f"{name}{',' if name else ''}seed={trial.settings.seed}"
