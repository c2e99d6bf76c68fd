"""Temporary directories that do not outlive their process for long, and atomic writes.

A directory's owner holds a file lock in it, which the kernel releases however the process ends.
Creating a temporary directory deletes those beside it whose lock is free.
"""

import contextlib
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import filelock

from csi2q_jax.errors import InputError
from csi2q_jax.utils import paths
from csi2q_jax.utils.paths import RemoteStorageError, StoragePath
from csi2q_jax.utils.system_errors import STORAGE_ERRNOS, WriteError, translate_write_errors

_PREFIX = ".csi2q-tmp-"
_LOCK_NAME, _CONTENT_NAME, _OWNER_PREFIX = "lock", "content", "owner@"
# Some network file systems keep locks per host, so a free lock proves nothing about another host.
_OTHER_HOST_TIMEOUT_SECONDS = 24 * 3600


@contextlib.contextmanager
def create_temporary_directory(parent: Path | None = None) -> Iterator[Path]:
    """Creates a directory for the duration of the block.

    Args:
        parent: An existing directory. The default is the system's temporary directory.

    Yields:
        An empty directory.
    """
    parent = parent or Path(tempfile.gettempdir())
    _remove_orphans(parent)
    with contextlib.ExitStack() as stack:
        with translate_write_errors(parent):
            root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            stack.callback(shutil.rmtree, root, ignore_errors=True)
            stack.enter_context(filelock.FileLock(root / _LOCK_NAME))
            # Only a directory with an owner file can be an orphan, so this follows the lock.
            (root / f"{_OWNER_PREFIX}{socket.gethostname()}").touch()
            (root / _CONTENT_NAME).mkdir()
            stack.callback(shutil.rmtree, root / _CONTENT_NAME, ignore_errors=True)
        yield root / _CONTENT_NAME


@contextlib.contextmanager
def write_atomically(path: StoragePath) -> Iterator[Path]:
    """Writes a file or a directory, which appears at `path` only if the block succeeds.

    Args:
        path: The local or remote destination. A file is replaced; a directory must not exist.
            Missing parent directories are created.

    Yields:
        A local path with the same name, at which the block creates the file or directory.

    Raises:
        WriteError: The disk is full, the location is read-only, or the file is too large.
        RemoteStorageError: The upload failed.
    """
    path = paths.parse_path(path)
    parent = path.parent if isinstance(path, Path) else Path(tempfile.gettempdir())
    is_in_block = False
    try:
        parent.mkdir(parents=True, exist_ok=True)
        with create_temporary_directory(parent) as directory:
            is_in_block = True
            yield directory / path.name
            is_in_block = False
            paths.remove_if_incomplete(path)
            if isinstance(path, Path):
                (directory / path.name).replace(path)
            else:
                paths.upload_path(directory / path.name, path)
    except RemoteStorageError:
        raise
    except OSError as error:
        # The block may also read files, and write elsewhere.
        is_own_file = not is_in_block or str(error.filename).startswith(str(directory))
        if not is_own_file and (error.filename or error.errno not in STORAGE_ERRNOS):
            raise
        name = str(path) if isinstance(path, Path) else f"{parent} (a local copy of {path})"
        raise WriteError(error.errno, error.strerror, name) from error


def write_file(path: StoragePath, content: bytes) -> None:
    """Writes `content` to the file `path` through `write_atomically`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


@contextlib.contextmanager
def download_if_remote(path: StoragePath, max_bytes: int = 2**33) -> Iterator[Path]:
    """Makes a file or a directory readable by libraries that need a local path.

    Args:
        path: An existing file or directory.
        max_bytes: The limit on the size of the download.

    Yields:
        `path` if it is local, or else a temporary copy.

    Raises:
        InputError: The download exceeds `max_bytes`.
        RemoteStorageError: The download failed.
    """
    if isinstance(path, Path):
        yield path
        return
    sizes = dict(paths.iter_remote_files(path))
    if sum(sizes.values()) > max_bytes:
        raise InputError(f"{path}: is larger than the limit of {max_bytes / 2**30:g} GiB.")
    with create_temporary_directory() as directory:
        for file in sizes:
            content, copy = paths.read_file(file), directory.joinpath(*file.parts[2:])
            with translate_write_errors(f"{tempfile.gettempdir()} (a local copy of {path})"):
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)
        yield directory.joinpath(*path.parts[2:])


def _remove_orphans(parent: Path) -> None:
    for owner_file in list(parent.glob(f"{_PREFIX}*/{_OWNER_PREFIX}*")):
        root = owner_file.parent
        # A held lock raises filelock.Timeout, which is an OSError.
        with contextlib.suppress(OSError):
            status = root.lstat()
            is_own = not root.is_symlink() and (os.name == "nt" or status.st_uid == os.getuid())
            is_same_host = owner_file.name == f"{_OWNER_PREFIX}{socket.gethostname()}"
            is_expired = time.time() - owner_file.stat().st_mtime > _OTHER_HOST_TIMEOUT_SECONDS
            if is_own and (is_same_host or is_expired):
                with filelock.FileLock(root / _LOCK_NAME, blocking=False):
                    shutil.rmtree(root / _CONTENT_NAME, ignore_errors=True)
                shutil.rmtree(root)
