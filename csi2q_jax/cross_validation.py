"""Grouped cross-validation: one training run per fold, and one report for all of them."""

import functools
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from csi2q_jax.config.overrides import parse_settings, to_config_dict
from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.datasets.mac_names import read_mac_names
from csi2q_jax.errors import InputError
from csi2q_jax.evaluation import groups as grouping
from csi2q_jax.evaluation.aggregation import aggregate_folds
from csi2q_jax.evaluation.folds import (
    Fold,
    partition_devices,
    partition_groups,
    plan_folds,
    split_frames,
)
from csi2q_jax.evaluation.metrics import Scores
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.pipeline import enumerate_runs, train_together
from csi2q_jax.training.data import parse_unknown_devices, read_frames
from csi2q_jax.training.effects import require_effective_changes
from csi2q_jax.training.initial_model import load_initial_model
from csi2q_jax.training.loop import Progress
from csi2q_jax.training.workdir import (
    WorkdirInUseError,
    list_outputs,
    select_relevant_settings,
    serialize_settings,
)
from csi2q_jax.utils import paths
from csi2q_jax.utils.paths import StoragePath
from csi2q_jax.utils.storage import write_json

_log = logging.getLogger(__name__)
_RECORD_NAME = "folds.json"
_OUTPUT_NAMES = ("folds", "metrics.json", "report.html", "figures", "tables", "config.json")
# The folds receive their frames, and are not reported one by one.
_FOLD_OVERRIDES = {"data.test_path": "", "data.strangers": "", "report": False}


class CrossValidation(NamedTuple):
    """The result of a cross-validation.

    Attributes:
        folds: The held-out groups, the enrolled devices and the unknown devices of each fold.
        metrics: The content of metrics.json. After a dry run, it has only "notes".
        workdir: The directory of the report. Fold 1 is an ordinary run in folds/1.
    """

    folds: list[Fold]
    metrics: Scores
    workdir: StoragePath


def cross_validate(
    config: ConfigDict,
    workdir: str | os.PathLike[str],
    group_by: str | Sequence[str] | np.ndarray | None = None,
    *,
    group_by_metadata: str | None = None,
    frames: Frames | None = None,
    fold_count: int | None = None,
    unknown_set_count: int | None = None,
    all_combinations: bool = False,
    ungrouped: str = "error",
    dry_run: bool = False,
    progress: Progress | None = None,
) -> CrossValidation:
    """Trains and tests with each group of captures held out in turn. A second call resumes.

    Args:
        config: The settings, as from `load_config`. A test set in them is pooled with the rest.
        workdir: The directory or gs:// URL for the folds, metrics.json and report.html.
        group_by: A regular expression that finds the group in a capture's path. Or the group of
            each of `frames`, with the empty string for none.
        group_by_metadata: "day", "channel" or "capture", instead of `group_by`.
        frames: Labeled frames to use instead of the config's data.
        fold_count: Number of test sets. By default, each group is one, up to 10.
        unknown_set_count: Number of sets of devices that are unknown in turn; 0 rotates none. The
            default is 3, or 0 with `data.strangers` or with fewer than three devices.
        all_combinations: Pair every test set with every set of unknown devices.
        ungrouped: What to do with frames without a group: "error", "train" on them or "omit" them.
        dry_run: Return the folds, and neither train nor write.
        progress: Is called with a phase's name, its completed steps and its total steps.

    Returns:
        The folds and their metrics.

    Raises:
        InputError: A setting, the data or the grouping is invalid, or `workdir` holds other work.
        OSError: A file cannot be written. A later call resumes from the last checkpoint.
    """
    settings, directory = parse_settings(config), paths.parse_path(workdir)
    require_effective_changes([settings])
    if settings.data.test_fraction and "data.test_fraction" in settings.changed_names:
        raise InputError(
            "data.test_fraction has no effect, because the groups are the test sets. Remove it."
        )
    load_model = functools.cache(Fingerprinter.load)
    load_initial_model(settings, load_model)
    _validate_grouping(group_by, group_by_metadata, ungrouped)
    record = _read_record(directory, settings)
    notes: list[str] = []
    if frames is None:
        frames, notes = _read_all_frames(settings)
    groups = _assign_groups(frames, settings, group_by, group_by_metadata)
    frames, groups = _handle_ungrouped_frames(frames, groups, ungrouped, notes)
    notes += _describe_shared_captures(frames, groups)
    always_unknown = parse_unknown_devices(settings.data.strangers, set(frames.names))
    folds, coverage_notes = plan_folds(
        frames,
        groups,
        partition_groups(groups, fold_count),
        partition_devices(frames.names, always_unknown, unknown_set_count),
        settings.data.min_frames,
        all_combinations,
    )
    notes += coverage_notes
    plan = [fold._asdict() for fold in folds]
    if record and record["folds"] != plan:
        raise WorkdirInUseError(directory, "a cross-validation with other groups, folds or devices")
    for note in notes:
        _log.warning("%s", note)
    if dry_run:
        return CrossValidation(folds, {"notes": notes}, directory)

    write_json(directory / _RECORD_NAME, {"folds": plan, "settings": serialize_settings(settings)})
    fold_config, results = to_config_dict(parse_settings(settings, _FOLD_OVERRIDES)), []
    for number, fold in enumerate_runs(folds):
        _log.warning("Fold %d of %d holds out %s.", number, len(folds), format_list(fold.groups))
        training, test, fold_notes = split_frames(frames, groups, fold.groups, fold.enrolled)
        notes += [f"Fold {number}: {note}" for note in fold_notes]
        fold_directory = directory / "folds" / str(number)
        (run,) = train_together(
            [fold_config], [fold_directory], training, test, progress, load_model=load_model
        )
        results.append(run.metrics)

    notes += dict.fromkeys(note for result in results for note in result["notes"])
    metrics = {
        "group_by": group_by if isinstance(group_by, str) else group_by_metadata,
        "simulated": results[0]["simulated"],
        "notes": notes,
        "summary": aggregate_folds(results),
        "folds": [x | {"metrics": _drop_details(y)} for x, y in zip(plan, results, strict=True)],
    }
    write_json(directory / "metrics.json", metrics)
    if settings.report:
        from csi2q_jax.reporting.cross_validation_report import write_cross_validation_report

        write_cross_validation_report(directory, metrics, serialize_settings(settings))
    return CrossValidation(folds, metrics, directory)


def _validate_grouping(group_by: object, field: str | None, ungrouped: str) -> None:
    if (group_by is None) == (field is None):
        raise InputError("Give exactly one of group_by and group_by_metadata.")
    if isinstance(group_by, str):
        grouping.compile_group_pattern(group_by)
    if field not in (None, *grouping.METADATA_FIELDS):
        choices = ", ".join(grouping.METADATA_FIELDS)
        raise InputError(f"group_by_metadata must be one of {choices}, got {field!r}.")
    if ungrouped not in ("error", "train", "omit"):
        raise InputError(f"ungrouped must be error, train or omit, got {ungrouped!r}.")


def _read_record(directory: StoragePath, settings: Settings) -> dict[str, Any] | None:
    """Returns the content of folds.json, or None if no fold has started. Each checks its data."""
    entries = list_outputs(directory, _OUTPUT_NAMES, _RECORD_NAME, "cross-validation")
    if not paths.path_exists(directory / _RECORD_NAME):
        return None
    try:
        record = json.loads(paths.read_file(directory / _RECORD_NAME))
        record = {"folds": record["folds"], "settings": dict(record["settings"])}
    except ValueError, KeyError, TypeError:
        raise WorkdirInUseError(directory, f"an invalid {_RECORD_NAME}") from None
    for name, value in select_relevant_settings(settings).items() if entries else ():
        if (stored := record["settings"].get(name, value)) != value:
            raise WorkdirInUseError(
                directory, f"a cross-validation with {name}={stored}, not {value}"
            )
    return record if entries else None


def _read_all_frames(settings: Settings) -> tuple[Frames, list[str]]:
    names_path = settings.data.mac_names
    mac_names = read_mac_names(Path(names_path).expanduser()) if names_path else {}
    frames, test, notes = read_frames(settings, mac_names)
    if test is None:
        return frames, notes
    source = "data.test_path" if settings.data.test_path else "the data set's test split"
    notes.append(f"The captures of {source} are pooled with the others, and also trained on.")
    return concatenate([frames, test]), notes


def _assign_groups(
    frames: Frames,
    settings: Settings,
    group_by: str | Sequence[str] | np.ndarray | None,
    field: str | None,
) -> grouping.Groups:
    """Requires two groups or more."""
    if field:
        groups = grouping.read_groups(frames, field)
        cause = f"The {field} metadata"
        remedy = "Take the groups from the file names with --group-by."
    elif isinstance(group_by, str):
        data = settings.data
        roots = [Path(x).expanduser() for x in (data.path, data.iq_path, data.test_path) if x]
        groups = grouping.match_groups(frames, grouping.compile_group_pattern(group_by), roots)
        cause = f"The pattern '{group_by}'"
        remedy = r"Match the part that varies, as in 'room(\d+)', or use --group-by-metadata."
    else:
        groups, cause, remedy = np.asarray(group_by, str), "group_by", "Give more groups."
        if groups.shape != (len(frames),):
            raise InputError(
                f"group_by must have one group for each of the {len(frames):,} frames, got the "
                f"shape {groups.shape}."
            )
    if len(names := set(groups.tolist()) - {""}) < 2:
        found = f"only the group '{names.pop()}'" if names else "no group"
        raise InputError(
            f"{cause} gives {found} for captures such as {frames.capture[0]}, and cross-validation "
            f"needs two or more. {remedy}"
        )
    return groups


def _handle_ungrouped_frames(
    frames: Frames, groups: grouping.Groups, action: str, notes: list[str]
) -> tuple[Frames, grouping.Groups]:
    if not (is_ungrouped := groups == "").any():
        return frames, groups
    captures = sorted(set(frames.capture[is_ungrouped].tolist()))
    subject = f"{len(captures):,} of {len(set(frames.capture.tolist())):,} captures have no group"
    if action == "error":
        raise InputError(
            f"{subject}: {format_list(captures)}. Change the grouping, or give --ungrouped=train "
            "to train on them in every fold, or --ungrouped=omit."
        )
    if action == "train":
        notes.append(f"{subject}, and are trained on in every fold: {format_list(captures)}.")
        return frames, groups
    notes.append(f"{subject}, and are omitted: {format_list(captures)}.")
    return frames[~is_ungrouped], groups[~is_ungrouped]


def _describe_shared_captures(frames: Frames, groups: grouping.Groups) -> list[str]:
    capture_rows = frames.group_rows_by_capture()
    names = [name for name, rows in capture_rows.items() if (groups[rows] != groups[rows[0]]).any()]
    if not names:
        return []
    return [
        "These captures span several groups, so a fold can train and test on the same capture, "
        f"which gives optimistic scores: {format_list(names)}."
    ]


def _drop_details(metrics: Scores) -> dict[str, Scores]:
    """Returns a fold's metrics by window length. Its own metrics.json has the rest."""
    return {
        length: {x: scores[x] for x in (*scores["intervals"], "window_count", "intervals", "det")}
        for length, scores in ({"1": metrics} | metrics["windows"]).items()
    }
