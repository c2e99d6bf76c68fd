"""Paths that are either local or in Google Cloud Storage, where etils.epath accesses them.

An object store cannot rename a directory atomically. While a directory is uploaded or deleted, a
marker object beside it therefore declares it incomplete, and it counts as missing.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from csi2q_jax.errors import InputError

if TYPE_CHECKING:
    from etils import epath

type StoragePath = Path | epath.Path

# pathlib collapses "gs://" to "gs:/". A single letter is a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+(.*)", re.DOTALL)
# fsspec expands wildcards in the paths that it deletes.
_BUCKET_AND_KEY = re.compile(r"[a-z0-9][a-z0-9._-]*(/[^*?\[\]#]*)?")
_INCOMPLETE_SUFFIX = ".csi2q-incomplete"


class RemoteStorageError(OSError):
    """A failed request to Google Cloud Storage."""


def parse_path(path: str | os.PathLike[str]) -> StoragePath:
    """Parses the location of a workdir, a model or another output.

    Args:
        path: A local path, which may start with ~, or a gs:// URL.

    Returns:
        A `pathlib.Path`, or an `epath.Path` for a URL.

    Raises:
        InputError: `path` is a malformed URL, or has another scheme.
    """
    if not (match := _URL.fullmatch(os.fspath(path))):
        return Path(path).expanduser()
    scheme, key = match.groups()
    if scheme != "gs":
        raise InputError(
            f"{scheme}://{key}: {scheme}:// is not supported. Give a local path or a gs:// URL."
        )
    if not _BUCKET_AND_KEY.fullmatch(key) or ".." in key.split("/"):
        raise InputError(f"gs://{key}: give gs://BUCKET/PATH, without .. or any of * ? [ ] #.")
    from etils import epath

    return epath.Path(f"gs://{key}")


def require_local(path: str | os.PathLike[str], name: str) -> None:
    """Rejects a URL where only local paths are supported.

    Args:
        path: The value of a setting or an argument.
        name: Its name in the error message.

    Raises:
        InputError: `path` is a URL.
    """
    if match := _URL.fullmatch(os.fspath(path)):
        raise InputError(
            f"{name} must be a local path, got the URL {match[1]}://{match[2]}. Use a local copy, "
            "or mount the storage."
        )


@contextlib.contextmanager
def access_storage(path: StoragePath) -> Iterator[None]:
    """Encloses requests to the storage of `path`. For a local path it does nothing.

    Args:
        path: The path that the block accesses.

    Raises:
        RemoteStorageError: A request failed, or gcsfs is not installed.
    """
    if isinstance(path, Path):
        yield
        return
    from etils.epath.backend import fsspec_backend

    try:
        # gcsfs caches listings indefinitely, which would hide the writes of other processes.
        fsspec_backend.fs(path).invalidate_cache()
        yield
    except ImportError as error:
        raise RemoteStorageError(
            f"{path}: gs:// needs gcsfs ({error}). Run: pip install 'etils[epath-gcs]'"
        ) from error
    except InputError, MemoryError, RemoteStorageError:
        raise
    except Exception as error:
        # Authentication, HTTP and connection errors have no common base class.
        cause = " ".join(str(error).split())[:300]
        raise RemoteStorageError(
            f"{path}: the request to Cloud Storage failed ({type(error).__name__}: {cause}). "
            "Check the bucket's name, the credentials and the network, and try again."
        ) from error


def path_exists(path: StoragePath) -> bool:
    """Returns whether `path` is a file or a complete directory."""
    with access_storage(path):
        return path.exists() and not (path.name and _get_marker(path).exists())


def is_directory(path: StoragePath) -> bool:
    """Returns whether `path` is a directory."""
    with access_storage(path):
        return path.is_dir()


def list_directory(directory: StoragePath) -> list[StoragePath]:
    """Returns the sorted entries of `directory`, or none if it is not a directory."""
    with access_storage(directory):
        entries = list(directory.iterdir()) if directory.is_dir() else []
    # An object store may list a directory's own placeholder, and allows an object named "..".
    return sorted((x for x in entries if x != directory and x.name != ".."), key=str)


def read_file(path: StoragePath) -> bytes:
    """Returns the content of the file `path`."""
    with access_storage(path):
        return path.read_bytes()


def remove_path(path: StoragePath) -> None:
    """Deletes a file, a directory, or the remains of an interrupted upload, if there are any."""
    marker = _get_marker(path)
    with access_storage(path):
        if path.is_dir():
            marker.write_bytes(b"")
            if isinstance(path, Path):
                shutil.rmtree(path)
            else:
                path.rmtree()
        for file in (path, marker):
            if file.exists():
                file.unlink()


def remove_if_incomplete(path: StoragePath) -> None:
    """Deletes `path` if its upload or deletion was interrupted."""
    if path_exists(_get_marker(path)):
        remove_path(path)


def list_incomplete(directory: StoragePath) -> list[StoragePath]:
    """Returns the entries of `directory` whose upload or deletion has not finished."""
    names = [x.name for x in list_directory(directory) if x.name.endswith(_INCOMPLETE_SUFFIX)]
    return [directory / name.removesuffix(_INCOMPLETE_SUFFIX) for name in names]


def upload_path(source: Path, destination: StoragePath) -> None:
    """Uploads a file or a directory, which readers see either whole or not at all.

    Args:
        source: A local file or directory.
        destination: Its remote path. A file is replaced; a directory must not exist.

    Raises:
        RemoteStorageError: A request failed.
    """
    with access_storage(destination):
        if source.is_file():
            destination.write_bytes(source.read_bytes())
            return
        _get_marker(destination).write_bytes(b"")
        for file in filter(Path.is_file, source.rglob("*")):
            (destination / file.relative_to(source).as_posix()).write_bytes(file.read_bytes())
        _get_marker(destination).unlink()


def iter_remote_files(path: epath.Path) -> Iterator[tuple[epath.Path, int]]:
    """Yields the file `path`, or each file below the directory `path`, with its size in bytes."""
    with access_storage(path):
        status = path.stat()
    if not status.is_directory:
        yield path, status.length
        return
    for entry in list_directory(path):
        yield from iter_remote_files(entry)


def _get_marker(path: StoragePath) -> StoragePath:
    return path.parent / f"{path.name}{_INCOMPLETE_SUFFIX}"
