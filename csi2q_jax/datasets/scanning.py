"""Reading every capture of a data directory, collecting problems instead of raising them."""

import dataclasses
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np

from csi2q_jax.captures import Capture, iter_capture, read_capture
from csi2q_jax.captures.reading import is_unrelated_file
from csi2q_jax.datasets.capture_records import (
    CaptureRecord,
    record_device_capture,
    record_mac_labeled_capture,
)
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.datasets.sampling import SAMPLING_REASON, DirectorySample, read_capture_sample
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME, VerifiedEntries, read_verified_entries
from csi2q_jax.errors import InputError


@dataclasses.dataclass(frozen=True)
class DirectoryScan:
    """The content of a data directory.

    Attributes:
        root: The data directory, or a single capture file.
        frames: The labeled frames, or None if no capture could be read.
        records: One record per capture, in the order of `frames`.
        verified_devices: The devices that have a `verified.txt`.
        problems: The problems that reading revealed.
    """

    root: Path
    frames: Frames | None
    records: list[CaptureRecord]
    verified_devices: frozenset[str]
    problems: list[Problem]


def iter_captures(root: Path, notes: list[str]) -> Iterator[tuple[Path, Capture]]:
    """Reads a capture file, or each capture in a directory.

    Args:
        root: A file or a directory.
        notes: Receives a message for each file in the directory that is not a capture.

    Yields:
        Each path with its capture.

    Raises:
        InputError: A capture cannot be read.
    """
    return _iter_files(root, _list_candidate_files(root), read_capture, notes)


def iter_capture_streams(
    root: Path, notes: list[str], is_excluded: Callable[[Path], bool]
) -> Iterator[tuple[Path, Iterator[Capture]]]:
    """Does what `iter_captures` does, but reads each capture in parts.

    Args:
        root: A file or a directory.
        notes: Receives a message for each file in the directory that is not a capture.
        is_excluded: Whether to ignore a file without reading it.

    Yields:
        Each path with the parts of its capture, as from `iter_capture`.

    Raises:
        InputError: A capture cannot be read.
    """

    def open_stream(file: Path) -> Iterator[Capture]:
        parts = iter_capture(file)
        return chain([next(parts)], parts)

    files = [file for file in _list_candidate_files(root) if not is_excluded(file)]
    return _iter_files(root, files, open_stream, notes)


def _iter_files[T](
    root: Path, files: list[Path], read: Callable[[Path], T], notes: list[str]
) -> Iterator[tuple[Path, T]]:
    for file in files:
        if (content := _read_if_capture(file, root, read)) is None:
            notes.append(_describe_skipped_file(file))
        else:
            yield file, content


def _list_candidate_files(root: Path) -> list[Path]:
    files = list_files(root) if root.is_dir() else [root]
    return [file for file in files if file.name != VERIFIED_FILE_NAME]


def _read_if_capture[T](file: Path, root: Path, read: Callable[[Path], T]) -> T | None:
    try:
        return read(file)
    except InputError as error:
        if file == root or not is_unrelated_file(file, error):
            raise
        return None


def _describe_skipped_file(file: Path) -> str:
    return f"Skipped {file}, which is not a capture."


def scan_directory(
    root: Path, mac_names: Mapping[str, str], *, keep_samples: bool = True, max_examples: int = 0
) -> DirectoryScan:
    """Reads and labels the captures under `root`.

    Args:
        root: A directory of device directories, a directory of captures, or one capture.
        mac_names: Device names by address.
        keep_samples: If false, the frames have no antennas, which saves most of the memory.
        max_examples: Limit on the frames times their antennas, above which they are sampled; 0 is
            no limit.

    Returns:
        Whatever could be read, and a problem for each file that could not.
    """
    problems: list[Problem] = []
    directories = [path for path in sorted(root.glob("[!.]*")) if path.is_dir()]
    verified = _read_verified_files(directories, problems)
    device_macs = defaultdict(set, {name: set(entries.macs) for name, entries in verified.items()})
    for mac, name in mac_names.items():
        device_macs[name].add(mac)
    verified_files = {file for entries in verified.values() for file in entries.files}

    sample, records = DirectorySample(max_examples), []
    read_sample = functools.partial(read_capture_sample, max_examples=max_examples)
    skipped: Counter[str] = Counter()
    for file in _list_candidate_files(root):
        levels = (*file.parts[len(root.parts) : -1], file.stem)
        try:
            if (capture := _read_if_capture(file, root, read_sample)) is None:
                message = _describe_skipped_file(file)
                problems.append(Problem("warning", "skipped-file", message, (str(file),)))
                continue
            if len(levels) == 1:
                part, record = record_mac_labeled_capture(capture, file, mac_names)
            else:
                part, record = record_device_capture(
                    capture,
                    levels[0],
                    file,
                    device_macs[levels[0]],
                    levels=levels,
                    is_verified=file in verified_files,
                )
        except InputError as error:
            problems.append(Problem("error", "unusable-capture", str(error), (str(file),)))
            continue
        skipped.update(capture.skipped)
        skipped["from another or no transmitter"] += len(capture) - len(part)
        if not keep_samples:
            part = dataclasses.replace(part, samples=np.empty_like(part.samples[:, :0]))
        sample.add_capture(part)
        records.append(record)
    parts = sample.collect_parts()
    skipped[SAMPLING_REASON] += sample.dropped_count
    problems += _find_structure_problems(root, directories, records, problems)
    problems += [
        Problem("warning", "skipped-frames", f"Skipped {count} frames in {root}: {reason}.")
        for reason, count in skipped.items()
        if count
    ]
    frames = concatenate(parts) if parts else None
    return DirectoryScan(root, frames, records, frozenset(verified), problems)


def _read_verified_files(
    directories: list[Path], problems: list[Problem]
) -> dict[str, VerifiedEntries]:
    verified = {}
    for directory in directories:
        try:
            if (entries := read_verified_entries(directory)) is not None:
                verified[directory.name] = entries
        except (InputError, OSError) as error:
            files = (str(directory / VERIFIED_FILE_NAME),)
            problems.append(Problem("error", "invalid-verified-file", str(error), files))
    return verified


def _find_structure_problems(
    root: Path, directories: list[Path], records: list[CaptureRecord], earlier: list[Problem]
) -> Iterator[Problem]:
    failed_files = [Path(problem.files[0]) for problem in earlier if problem.severity == "error"]
    if not records and not failed_files:
        message = f"{root}: holds no captures. Arrange it as <device>/<capture files>."
        yield Problem("error", "no-captures", message, (str(root),))
    devices = {record.device for record in records if record.device}
    if not devices:
        return
    if files := tuple(str(record.file) for record in records if not record.device):
        message = (
            f"{format_list(files)}: outside the device directories, so the device is unknown. "
            "Move each capture into its device's directory, or out of the data directory."
        )
        yield Problem("error", "unlabeled-capture", message, files)
    for directory in directories:
        if directory.name in devices:
            if not _is_utf8(directory.name):
                message = f"{directory}: this device's name is not UTF-8. Rename the directory."
                yield Problem("error", "invalid-name", message, (str(directory),))
        elif not directory.name.startswith("_") and not any(
            file.is_relative_to(directory) for file in failed_files
        ):
            message = f"Skipped {directory}, which holds no captures."
            yield Problem("warning", "empty-directory", message, (str(directory),))


def _is_utf8(name: str) -> bool:
    return name.encode(errors="replace").decode() == name
