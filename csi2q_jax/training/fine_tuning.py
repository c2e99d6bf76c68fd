"""The inputs of a run with an initial model, and the record of that model in its workdir."""

import dataclasses
import logging
from typing import Any

from csi2q_jax.training.initial_model import NETWORK_SECTIONS, InitialModel, check_initial_model
from csi2q_jax.training.leakage import (
    UNRECORDED_FRAMES_NOTE,
    UNSEEN_VALIDATION_NOTE,
    exclude_seen_captures,
)
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.workdir import WorkdirInUseError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import StoragePath, path_exists, read_file
from csi2q_jax.utils.temporary import write_file

_log = logging.getLogger(__name__)
_DIGEST_NAME = "initial_model.sha256"


def attach_initial_model(run: RunInputs, initial: InitialModel | None) -> RunInputs:
    """Makes a run start from a saved model, and logs the warnings about that.

    Args:
        run: A run from random weights.
        initial: The result of `load_initial_model`.

    Returns:
        The run, whose validation and test frames the initial model has not seen.

    Raises:
        InputError: As for `check_initial_model` and `exclude_seen_captures`.
    """
    if initial is None:
        return run
    notes = check_initial_model(initial, run.settings, run.task.enrolled, run.architecture)
    task = dataclasses.replace(run.task, notes=run.task.notes + notes)
    task = exclude_seen_captures(task, run.settings, initial.model.card)
    for note in task.notes[len(run.task.notes) :]:
        _log.warning("%s", escape_control_characters(note))
    return dataclasses.replace(run, task=task, initial_model=initial)


def require_same_initial_model(workdir: StoragePath, initial: InitialModel | None) -> None:
    """Raises an `InputError` if `workdir` has checkpoints from a model other than `initial`."""
    path = workdir / _DIGEST_NAME
    has_started = any(path_exists(workdir / name) for name in ("checkpoints", "model"))
    if initial and has_started and path_exists(path) and read_file(path) != initial.digest.encode():
        raise WorkdirInUseError(workdir, "a run whose train.initial_model has changed since")


def record_initial_model(run: RunInputs) -> None:
    """Writes the digest of the initial model of `run`, which holds the lock on its workdir."""
    if run.initial_model:
        write_file(run.workdir / _DIGEST_NAME, run.initial_model.digest.encode())


def describe_fine_tuning(run: RunInputs, about: dict[str, Any]) -> dict[str, Any]:
    """Returns the card's `about` with the initial model of `run`, if it has one."""
    if not (initial := run.initial_model):
        return about
    stored = initial.model.card.about.get("settings", {})
    settings = {k: v for k, v in about["settings"].items() if not k.startswith(NETWORK_SECTIONS)}
    settings |= {k: v for k, v in stored.items() if k.startswith(NETWORK_SECTIONS)}
    prefixes = UNRECORDED_FRAMES_NOTE, UNSEEN_VALIDATION_NOTE
    return about | {
        "initial_model": initial.summarize(run.task.enrolled.names),
        "settings": settings,
        "trust": about["trust"] + [x for x in run.task.notes if x.startswith(prefixes)],
    }
