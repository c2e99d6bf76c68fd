"""Reservation of a workdir for one run, so that no run overwrites another."""

import contextlib
import json
import math
import os
import secrets
import socket
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import filelock
import jax

from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.config.schema import Settings
from csi2q_jax.errors import InputError
from csi2q_jax.inference.migration import migrate_settings, restore_preset_values
from csi2q_jax.training import distributed
from csi2q_jax.training.data import Task
from csi2q_jax.training.data_identity import (
    compute_data_identity,
    describe_other_data,
    is_same_data,
    restore_stored_task,
)
from csi2q_jax.training.effects import require_effective_changes, warn_of_overruled_epochs
from csi2q_jax.utils import paths
from csi2q_jax.utils.json_values import thaw_json
from csi2q_jax.utils.paths import StoragePath
from csi2q_jax.utils.storage import write_json
from csi2q_jax.utils.system_errors import translate_write_errors
from csi2q_jax.utils.temporary import write_file

RUN_FORMAT_VERSION = 2
_RUN_ENTRIES = (
    "checkpoints",
    "source",
    "model",
    "metrics.json",
    "report.html",
    "figures",
    "tables",
    "tensorboard",
)
_OWNER_NAME, _NONCE_PREFIX = ".owner", ".csi2q-nonce-"
_RECORD_KEYS = {"run_format_version", "data", "labels", "sums", "settings"}
# A config's own keys may hold paths. Like other keyword arguments, they stay out of a model's card.
_CUSTOM_ENTRY = "custom_kwargs"
# These change no result, so a run may resume with other values. Data is identified by its content.
_IRRELEVANT_SETTINGS = {
    "report",
    "train.checkpoint_seconds",
    "auxiliary.cache_dir",
    "data.path",
    "data.test_path",
    "data.iq_path",
    "data.dataset_dir",
    "data.manual_dir",
    "data.mac_names",
}


class WorkdirInUseError(InputError):
    """A workdir that holds something other than this run."""

    def __init__(self, workdir: StoragePath, content: str) -> None:
        super().__init__(f"{workdir}: holds {content}. Choose another workdir, or delete this one.")


def serialize_settings(settings: Settings) -> dict[str, Any]:
    """Returns `settings` as JSON values by dotted name. JSON has no infinity, so that is text."""
    values = settings.to_flat_dict()
    if settings.custom_values:
        values[_CUSTOM_ENTRY] = settings.custom_values
    return dict(json.loads(json.dumps(thaw_json(values)), parse_constant=str))


def select_relevant_settings(settings: Settings) -> dict[str, Any]:
    """Returns the entries of `serialize_settings` that can change a run's result."""
    return {k: v for k, v in serialize_settings(settings).items() if k not in _IRRELEVANT_SETTINGS}


def list_outputs(
    workdir: StoragePath, names: Iterable[str], record_name: str, owner: str
) -> list[str]:
    """Finds the outputs of an earlier attempt, and rejects files that would be overwritten.

    Args:
        workdir: The directory of a run, a sweep or a cross-validation, which need not exist.
        names: The entries that are written there, or that indicate other work.
        record_name: The file that is written before any of `names`.
        owner: The kind of work, for messages, such as "sweep".

    Returns:
        Those of `names` that exist.

    Raises:
        InputError: `workdir` is a file, or holds one of `names` without `record_name`.
    """
    if paths.path_exists(workdir) and not paths.is_directory(workdir):
        raise InputError(f"{workdir}: is a file. Give a directory as the workdir.")
    entries = [name for name in names if paths.path_exists(workdir / name)]
    if entries and not paths.path_exists(workdir / record_name):
        raise WorkdirInUseError(workdir, f"a {entries[0]} that is not a {owner}'s")
    return entries


def require_same_settings(workdir: StoragePath, settings: Settings) -> None:
    """Checks a workdir before any data is read.

    Args:
        workdir: The run's directory, which need not exist.
        settings: The run's settings.

    Raises:
        InputError: The workdir holds a run with other settings, or unrelated files.
    """
    if (record := _read_run_record(workdir)) and (difference := _find_difference(record, settings)):
        raise WorkdirInUseError(workdir, f"a run with {difference}")


def select_run_settings(workdir: StoragePath, settings: Settings) -> Settings:
    """Selects the settings with which a run starts or resumes.

    Args:
        workdir: The run's directory, which need not exist.
        settings: The settings that the user gives.

    Returns:
        `settings`, with the defaults that applied when the run in `workdir` was started.

    Raises:
        InputError: The run is new, and a value that the user has changed cannot affect it.
    """
    if record := _read_run_record(workdir):
        values = settings.to_flat_dict()
        if record["run_format_version"] == 1:
            values |= restore_preset_values(record["settings"], settings.changed_names)
        return parse_settings(settings, _migrate_values(record, values))
    require_effective_changes([settings])
    return settings


def select_run_task(workdir: StoragePath, task: Task) -> Task:
    """Returns `task` as the run in `workdir` was started on it; see `restore_stored_task`."""
    record = _read_run_record(workdir)
    return restore_stored_task(record, task) if record else task


@contextlib.contextmanager
def lock_workdir(workdir: StoragePath, settings: Settings, task: Task) -> Iterator[None]:
    """Reserves a workdir for a run, which may have started there before.

    Args:
        workdir: The run's directory. It is created, with its config.json.
        settings: The run's settings.
        task: The run's data.

    Raises:
        InputError: Another process has the lock, the workdir holds another run, or the hosts
            differ in their workdir, settings or data.
        WriteError: The workdir cannot be written.
    """
    with contextlib.ExitStack() as stack:
        if distributed.is_primary_host():
            if isinstance(workdir, Path):
                stack.enter_context(_acquire_file_lock(workdir))
            _register_run(workdir, settings, task)
        if jax.process_count() > 1:
            _require_shared(workdir)
        if not distributed.is_primary_host():
            _require_same_run_as_primary(workdir, settings, task)
        distributed.gather_text()
        yield


def require_ownership(workdir: StoragePath) -> None:
    """Stops a run whose remote workdir a later process has taken over.

    An object store has no lock that ends with its process, so the latest process owns the workdir.

    Args:
        workdir: A directory inside `lock_workdir`.

    Raises:
        InputError: Another process has started in `workdir` since.
    """
    if isinstance(workdir, Path):
        return
    if (owner := paths.read_file(workdir / _OWNER_NAME).decode()) != _describe_process():
        raise InputError(f"{workdir}: {owner} has resumed this run, so this process stops.")


def _acquire_file_lock(workdir: Path) -> contextlib.AbstractContextManager[object]:
    with translate_write_errors(workdir):
        workdir.mkdir(parents=True, exist_ok=True)
        try:
            return filelock.FileLock(workdir / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise WorkdirInUseError(workdir, "a run that is in progress") from None


def _register_run(workdir: StoragePath, settings: Settings, task: Task) -> None:
    require_same_settings(workdir, settings)
    record = _read_run_record(workdir)
    if record and not is_same_data(record, task):
        raise WorkdirInUseError(workdir, describe_other_data(record))
    if not isinstance(workdir, Path) and not paths.path_exists(workdir / "metrics.json"):
        write_file(workdir / _OWNER_NAME, _describe_process().encode())
    if not record:
        warn_of_overruled_epochs(settings, math.prod(task.enrolled.samples.shape[:2]))
        record = {"run_format_version": RUN_FORMAT_VERSION} | compute_data_identity(task)
        write_json(workdir / "config.json", record | {"settings": serialize_settings(settings)})


def _require_shared(workdir: StoragePath) -> None:
    """The nonce is a file's name, which no host can have cached a lookup of."""
    name = f"{_NONCE_PREFIX}{secrets.token_hex(16)}"
    if distributed.is_primary_host():
        write_file(workdir / name, b"")
    try:
        name = distributed.gather_text(name)[0]
        is_visible = paths.path_exists(workdir / name)
        hostnames = distributed.gather_text("" if is_visible else socket.gethostname())
    finally:
        for path in paths.list_directory(workdir) if distributed.is_primary_host() else ():
            if path.name.startswith(_NONCE_PREFIX):
                paths.remove_path(path)
    if isolated := [f"{rank} ({hostname})" for rank, hostname in enumerate(hostnames) if hostname]:
        raise distributed.ClusterError(
            f"{workdir}: is not shared: host {isolated[0]} cannot see a file that host 0 wrote "
            "there. Give all hosts one workdir on a shared file system, or a gs:// URL."
        )


def _require_same_run_as_primary(workdir: StoragePath, settings: Settings, task: Task) -> None:
    record = json.loads(paths.read_file(workdir / "config.json"))
    if difference := _find_difference(record, settings):
        raise InputError(f"Host 0 has {difference}. Give all hosts the same settings.")
    if not is_same_data(record, task):
        raise InputError("Host 0 has other data. Give all hosts the same captures.")


def _migrate_values(record: dict[str, Any] | None, values: dict[str, Any]) -> dict[str, Any]:
    return migrate_settings(values) if record and record["run_format_version"] == 1 else values


def _find_difference(record: dict[str, Any], settings: Settings) -> str | None:
    """Returns the first setting that differs, as "name=stored value, not given value"."""
    # A setting that is newer than the stored run had its default there.
    stored = _migrate_values(record, serialize_settings(Settings()) | record["settings"])
    values = select_relevant_settings(settings)
    values.setdefault(_CUSTOM_ENTRY, None)
    for name, value in values.items():
        if stored.get(name) != value:
            return f"{name}={stored.get(name)}, not {value}"
    return None


def _describe_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}"


def _read_run_record(workdir: StoragePath) -> dict[str, Any] | None:
    """Returns the content of config.json, or None if no run has produced anything yet."""
    entries = list_outputs(workdir, _RUN_ENTRIES, "config.json", "run")
    if not paths.path_exists(workdir / "config.json"):
        return None
    try:
        record = json.loads(paths.read_file(workdir / "config.json"))
        is_newer = record["run_format_version"] > RUN_FORMAT_VERSION
        is_complete = record.keys() >= _RECORD_KEYS
    except ValueError, KeyError, TypeError:
        is_newer = is_complete = False
    if is_newer:
        raise WorkdirInUseError(workdir, "a run of a newer release")
    if not is_complete:
        raise WorkdirInUseError(workdir, "a config.json that is not a run's")
    return record if entries else None
