"""The directory in which a watch keeps its state from one run to the next."""

import itertools
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock

from csi2q_jax.errors import InputError
from csi2q_jax.utils.system_errors import STORAGE_ERRNOS, WriteError, translate_write_errors
from csi2q_jax.watching.frame_files import create_private_directory, write_private_file
from csi2q_jax.watching.health import OutputHealth

_log = logging.getLogger(__name__)
_FORMAT = 1


class StateDirectory:
    """Holds the lock of a state directory, and reads and writes its state.json.

    Args:
        path: The directory, which is created for the user only if it does not exist.

    Raises:
        InputError: Another process holds the lock.
        WriteError: The directory cannot be written, for a cause other than a full disk.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.health = path, OutputHealth("state")
        self._file = path / "state.json"
        self._lock = filelock.FileLock(path / ".lock", blocking=False)
        self._is_unreadable = False
        try:
            self._acquire_lock()
        except WriteError as error:
            if error.errno not in STORAGE_ERRNOS:
                raise
            self.record_failure(error)

    def load_state(self, restore_state: Callable[[dict[str, Any]], None]) -> None:
        """Restores the saved state, if there is one. A corrupt file is renamed and reported.

        Args:
            restore_state: Takes what was passed to `save_state`, and raises `InputError` or
                `KeyError` if that is corrupt.

        Raises:
            InputError: The file exists, and cannot be opened.
        """
        try:
            content = json.loads(self._file.read_bytes())
            if not isinstance(content, dict) or content.get("format") != _FORMAT:
                raise InputError(f"its format is not {_FORMAT}")
            restore_state(content)
        except FileNotFoundError:
            return
        except OSError as error:
            raise InputError(
                f"{self._file}: it could not be read: {error.strerror}. Check its permissions."
            ) from None
        except (ValueError, KeyError, RecursionError) as error:
            self._is_unreadable = True
            _log.error(
                "%s: is corrupt (%s), so the watch starts without it. The file is kept as %s.",
                self._file,
                f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip("."),
                self._find_backup_path().name,
            )
            return
        if content.get("is_running"):
            _log.warning(
                "The previous run did not stop cleanly. Continuing from its last state in %s.",
                self._file,
            )

    def save_state(self, state: dict[str, Any], is_running: bool) -> None:
        """Replaces the saved state atomically. A failure is reported through `health`.

        Args:
            state: JSON values.
            is_running: False for the last state of a run that stops cleanly.
        """
        text = json.dumps({"format": _FORMAT, "is_running": is_running} | state)
        try:
            self._acquire_lock()
            if self._is_unreadable and self._file.exists():
                self._file.rename(self._find_backup_path())
            self._is_unreadable = False
            write_private_file(self._file, text.encode())
        except (OSError, InputError) as error:
            self.record_failure(error)
        else:
            self.health.record_success()

    def record_failure(self, error: OSError | InputError) -> None:
        """Reports through `health` that `error` has prevented a write to the directory."""
        cause = error.strerror if isinstance(error, OSError) else "another watch is using it"
        self.health.record_failure(
            f"--state {self.path}: cannot be written: {cause}. Watching continues, and the state "
            "is saved once it can be."
        )

    def close(self) -> None:
        """Releases the lock."""
        self._lock.release()

    def _acquire_lock(self) -> None:
        if self._lock.is_locked:
            return
        with translate_write_errors(self.path):
            create_private_directory(self.path)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise InputError(
                    f"--state {self.path}: another watch is using it. Give each its own directory."
                ) from None

    def _find_backup_path(self) -> Path:
        paths = (self.path / f"state.json.corrupt-{number}" for number in itertools.count(1))
        return next(path for path in paths if not path.exists())
