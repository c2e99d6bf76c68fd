"""Access to downloaded files and archives."""

import contextlib
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import quote

from csi2q_jax.errors import InputError

GITHUB = "https://github.com"

type Downloader = Callable[[list[str]], list[Path]]
"""Returns the local file of each URL."""
type TaskFile = tuple[str, bytes]
"""A path relative to the task's directory, and the file's content."""


def download_files(
    download: Downloader, repository: str, commit: str, paths: Iterable[str]
) -> dict[str, Path]:
    """Downloads single files of a GitHub repository.

    Args:
        download: The downloader.
        repository: Owner and name.
        commit: Commit hash.
        paths: Paths in the repository.

    Returns:
        The local file of each path.
    """
    paths = list(dict.fromkeys(paths))
    urls = [f"{GITHUB}/{repository}/raw/{commit}/{quote(path)}" for path in paths]
    return dict(zip(paths, download(urls), strict=True))


@contextlib.contextmanager
def open_archive(download: Downloader, repository: str, commit: str) -> Iterator[zipfile.Path]:
    """Downloads a whole GitHub repository, for files whose names are not known in advance.

    Args:
        download: The downloader.
        repository: Owner and name.
        commit: Commit hash.

    Yields:
        The repository's root directory in the archive.

    Raises:
        InputError: The archive is corrupt, or lacks a file that the block reads.
    """
    (file,) = download([f"{GITHUB}/{repository}/archive/{commit}.zip"])
    try:
        with zipfile.ZipFile(file) as archive:
            yield next(zipfile.Path(archive).iterdir(), zipfile.Path(archive))
    except (zipfile.BadZipFile, zlib.error, FileNotFoundError) as error:
        raise InputError(
            f"{file}: this download is not a complete zip archive of {repository} ({error}). "
            "Delete it and try again."
        ) from None
