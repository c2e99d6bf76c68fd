"""SigMF recordings: metadata files with their datasets, and archives of several recordings."""

import json
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import numpy as np

from csi2q_jax.captures.formats.loading import check_decompressed_size, convert_library_errors
from csi2q_jax.utils.temporary import create_temporary_directory

METADATA_SUFFIX, DATASET_SUFFIX = ".sigmf-meta", ".sigmf-data"
ARCHIVE_SUFFIXES = (".sigmf", ".sigmf.gz", ".sigmf.xz", ".sigmf.zip")
_MAX_METADATA_BYTES = 1 << 28

# The offset and the size in bytes of each archive member within an uncompressed file.
type _MemberIndex = dict[PurePosixPath, tuple[int, int]]


class Recording(NamedTuple):
    """Random access to the IQ samples of a file.

    Attributes:
        sample_count: The number of samples.
        read_samples: Returns the samples for a start index and a count.
        sample_rate: The rate in Hz that the file states, if any.
    """

    sample_count: int
    read_samples: Callable[[int, int], np.ndarray]
    sample_rate: float | None = None


def find_dataset(metadata_path: Path) -> Path:
    """Locates the samples that a metadata file describes.

    Args:
        metadata_path: A .sigmf-meta file.

    Returns:
        The file that `core:dataset` names, or else the .sigmf-data file with the same stem.

    Raises:
        InputError: The metadata is not valid JSON with a `global` object.
    """
    with _convert_errors(metadata_path):
        return _get_dataset_path(metadata_path, json.loads(metadata_path.read_bytes()))


def open_recording(metadata_path: Path) -> Recording:
    """Opens a recording that is stored as a metadata file and a dataset.

    Args:
        metadata_path: A .sigmf-meta file.

    Returns:
        The first channel of the recording.

    Raises:
        InputError: The metadata is invalid, or the dataset is missing or real-valued.
    """
    with _convert_errors(metadata_path):
        metadata = json.loads(metadata_path.read_bytes())
        dataset = _get_dataset_path(metadata_path, metadata)
        if not dataset.is_file():
            raise ValueError(f"its dataset {dataset.name} is missing")
        return _open_dataset(str(metadata_path), metadata, dataset, 0, dataset.stat().st_size)


def iter_archive(path: Path) -> Iterator[tuple[str, Recording]]:
    """Opens every recording of an archive. The sigmf library reads only one of them.

    Args:
        path: A file with one of `ARCHIVE_SUFFIXES`.

    Yields:
        Each recording's name within the archive, and its first channel. A recording can be read
        until the iteration ends.

    Raises:
        InputError: The archive is corrupt, holds no recording, or exceeds the decompression limit.
    """
    with (
        create_temporary_directory() as directory,
        (directory / "members").open("wb") as temporary_file,
    ):
        with _convert_errors(path):
            if path.suffix.lower() == ".sigmf":
                container, members = path, _index_tar(path)
            else:
                container, members = (
                    Path(temporary_file.name),
                    _decompress_members(path, temporary_file),
                )
            # macOS adds a "._" resource file for each member.
            names = [n for n in members if n.suffix == METADATA_SUFFIX and n.name[:2] != "._"]
            if not names:
                raise ValueError(f"it holds no {METADATA_SUFFIX} file")
        for name in sorted(names):
            source = f"{path}/{name}"
            with _convert_errors(source), container.open("rb") as file:
                offset, size = members[name]
                file.seek(offset)
                metadata = json.loads(file.read(min(size, _MAX_METADATA_BYTES)))
                dataset = _get_dataset_path(name, metadata)
                if dataset not in members:
                    raise ValueError(f"its dataset {dataset.name} is missing")
                recording = _open_dataset(source, metadata, container, *members[dataset])
            yield str(name.with_suffix("")), recording


def _convert_errors(source: Path | str) -> AbstractContextManager[None]:
    remedy = "Check that its metadata is valid and that its dataset is complete."
    return convert_library_errors(source, "this SigMF recording cannot be read", remedy)


def _get_dataset_path[PathType: (Path, PurePosixPath)](path: PathType, metadata: Any) -> PathType:
    name = metadata["global"].get("core:dataset")
    return path.parent / name if name else path.with_suffix(DATASET_SUFFIX)


def _index_tar(path: Path) -> _MemberIndex:
    with tarfile.open(path, "r:") as archive:
        files = filter(tarfile.TarInfo.isfile, archive)
        return {PurePosixPath(member.name): (member.offset_data, member.size) for member in files}


def _iter_members(path: Path) -> Iterator[tuple[str, int, Any]]:
    """Yields the name, the decompressed size and the file object of each member."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            for info in zip_archive.infolist():
                yield info.filename, info.file_size, zip_archive.open(info)
    else:
        with tarfile.open(path) as archive:
            for member in filter(tarfile.TarInfo.isfile, archive):
                yield member.name, member.size, archive.extractfile(member)


def _decompress_members(path: Path, output_file: IO[bytes]) -> _MemberIndex:
    members = {}
    for name, size, member_file in _iter_members(path):
        offset = output_file.tell()
        check_decompressed_size(path, offset + size, "Extract the archive, and use its files.")
        with member_file:
            shutil.copyfileobj(member_file, output_file)
        members[PurePosixPath(name)] = offset, size
    output_file.flush()
    return members


def _open_dataset(source: str, metadata: Any, path: Path, offset: int, size: int) -> Recording:
    import sigmf

    file = sigmf.SigMFFile(metadata=metadata)
    header_size = sum(capture.get("core:header_bytes", 0) for capture in file.get_captures()[:1])
    size -= header_size + file.get_global_field("core:trailing_bytes", 0)
    # A truncated recording can end inside a sample.
    size -= size % (file.get_sample_size() * file.num_channels)
    if size <= 0:
        raise ValueError("its dataset holds no samples")
    file.set_data_file(path, skip_checksum=True, offset=offset + header_size, size_bytes=size)
    if not file.is_complex_data:
        raise ValueError("its samples are real, not IQ")

    def read_samples(start: int, count: int) -> np.ndarray:
        with _convert_errors(source):
            return file.read_samples(start, count).reshape(count, -1)[:, 0]

    rate = file.get_global_field("core:sample_rate")
    return Recording(int(file.sample_count), read_samples, None if rate is None else float(rate))
