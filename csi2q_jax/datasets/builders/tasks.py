"""The base class of the downloaded sets, which are also kept as data directories."""

import abc
import functools
import hashlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from csi2q_jax.captures.capture import METADATA_FILL_VALUES
from csi2q_jax.datasets.builders.base import FramesBuilder, split_captures
from csi2q_jax.datasets.builders.sources.downloads import Downloader, TaskFile
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_resolution import resolve_scans
from csi2q_jax.datasets.scanning import scan_directory
from csi2q_jax.errors import InputError

_log = logging.getLogger(__name__)
_SPLITS = ("train", "test")


class TaskBuilder(FramesBuilder):
    """A data set that is written as a data directory first, and read as any other is.

    Attributes:
        DIGEST: `hash_task_directory` of the captures that the published results are measured on.
    """

    # The prepared files depend on the capture readers, so a change to those needs a new version.
    VERSION = tfds.core.Version("2.0.0")
    METADATA_FEATURES = tuple(METADATA_FILL_VALUES)
    STORES_COMPONENT_ORDER = True
    DIGEST: str

    @property
    def task_directory(self) -> Path:
        """The directory with train/ and test/, inside that of the prepared data set."""
        return Path(self.data_dir, "captures")

    @property
    def is_sampled(self) -> bool:
        """Whether this is the sample that the published results are measured on."""
        return self.builder_config is None or self.builder_config.name != "all"

    def verify_content(self) -> None:
        """Logs a warning if the prepared sample is not that of the published results."""
        if self.is_sampled and hash_task_directory(self.task_directory) != self.DIGEST:
            _log.warning(
                "%s: these captures are not identical to those that the published results for %s "
                "are measured on, so expect somewhat different figures.",
                self.task_directory,
                self.name,
            )

    @abc.abstractmethod
    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        """Yields the files of the task's directory."""

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        # TFDS points `data_dir` at a temporary directory until the preparation has succeeded.
        root = self.task_directory
        for path, content in self._iter_task_files(functools.partial(_download_urls, dl_manager)):
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(content)
        scans = resolve_scans([scan_directory(root / split, {}) for split in _SPLITS])
        require_no_errors([problem for scan in scans for problem in scan.problems])
        return {
            split: self._generate_examples(split_captures(scan.frames))
            for split, scan in zip(_SPLITS, scans, strict=True)
            if scan.frames is not None
        }

    def _encode_example(self, frames: Frames) -> dict[str, Any]:
        name = Path(frames.capture[0]).relative_to(self.task_directory).as_posix()
        return super()._encode_example(frames) | {"capture": name}


def hash_task_directory(root: Path) -> str:
    """Hashes the relative paths and the content of a directory's files.

    Args:
        root: The directory.

    Returns:
        The first 16 digits of a SHA-256 digest. An .npz file counts by its arrays, because its
        compression differs between versions of zlib.
    """
    digest = hashlib.sha256()
    for file in list_files(root):
        digest.update(file.relative_to(root).as_posix().encode())
        if file.suffix != ".npz":
            digest.update(file.read_bytes())
            continue
        with np.load(file) as arrays:
            for name in sorted(arrays):
                digest.update(name.encode() + arrays[name].tobytes())
    return digest.hexdigest()[:16]


def _download_urls(manager: tfds.download.DownloadManager, urls: list[str]) -> list[Path]:
    try:
        return [Path(file) for file in manager.download(urls)]
    except (tfds.download.DownloadError, OSError) as error:
        raise InputError(
            f"The data set could not be downloaded ({error}). Check the connection and try again; "
            "finished files are kept."
        ) from None
