"""The files of saved frames: their names, private atomic writes, and the quota on alerts.

Each name ends in a digest of the content. A file is deleted only if the two agree, so no file that
another program wrote or changed is ever deleted.
"""

import contextlib
import errno
import hashlib
import os
import re
from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from csi2q_jax.utils.system_errors import translate_write_errors
from csi2q_jax.utils.temporary import write_atomically

_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_FILE_NAME = re.compile(r"(\d{8}T\d{6}Z)_([0-9a-f]{12})_[\w-]*_([0-9a-f]{12})\.npz", re.ASCII)
_MAX_LABEL_LENGTH = 32


class FrameFile(NamedTuple):
    """A file of saved frames.

    Attributes:
        write_time_ns: Its modification time, by which files sort.
        path: Its path.
        time: The wall-clock time of its verdict, in seconds since the epoch.
        mac: The address, without colons.
        size: Its size in bytes.
    """

    write_time_ns: int
    path: Path
    time: float
    mac: str
    size: int


def format_file_name(time: float, mac: str, device: str, source: str, content: bytes) -> str:
    """Returns the file name for `content`, the frames of `device` under `mac` at `source`."""
    fields = (
        datetime.fromtimestamp(time, UTC).strftime(_TIME_FORMAT),
        mac.replace(":", ""),
        *map(_format_label, (device, source)),
        _compute_digest(content),
    )
    return f"{'_'.join(fields)}.npz"


def format_directory_name(name: str) -> str:
    """Returns a safe directory name that is unique to `name`, a device or a source."""
    return f"{_format_label(name)}_{_compute_digest(name.encode(errors='backslashreplace'))}"


def list_frame_files(directory: Path) -> list[FrameFile]:
    """Returns the files in `directory` that have a name of `format_file_name`, oldest first."""
    files = []
    for path in directory.glob("*.npz"):
        # The operator may move a file away at any time, and a name may hold an invalid date.
        with contextlib.suppress(FileNotFoundError, ValueError):
            if (match := _FILE_NAME.fullmatch(path.name)) and path.is_file(follow_symlinks=False):
                time, status = datetime.fromisoformat(match[1]).timestamp(), path.stat()
                files.append(FrameFile(status.st_mtime_ns, path, time, match[2], status.st_size))
    return sorted(files)


def delete_frame_file(path: Path) -> None:
    """Deletes `path`, unless its content is not what was saved under that name."""
    with contextlib.suppress(FileNotFoundError):
        if path.stem.endswith(_compute_digest(path.read_bytes())):
            path.unlink()


def create_private_directory(directory: Path) -> None:
    """Creates `directory` and its missing parents, accessible to their owner only."""
    with translate_write_errors(directory):
        for path in reversed([directory, *directory.parents]):
            if not path.is_dir():
                path.mkdir(mode=0o700, exist_ok=True)


def write_private_file(path: Path, content: bytes) -> None:
    """Writes `content` to `path` atomically and durably, readable by its owner only."""
    create_private_directory(path.parent)
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        temporary_path.chmod(0o600)
        file.write(content)
        file.flush()
        os.fsync(file.fileno())


def enforce_quota(directory: Path, quota_bytes: int, mac: str, added_bytes: int) -> None:
    """Deletes saved alerts until a new file fits.

    The address with the most bytes loses a file, so a flood of alerts displaces only its own. An
    address's first file shows how an attack began, so it is the last to go.

    Args:
        directory: The directory of the alerts.
        quota_bytes: The limit on their total size.
        mac: The address of the new file.
        added_bytes: The size of the new file.

    Raises:
        OSError: The file alone exceeds `quota_bytes`, or another cannot be deleted.
    """
    if added_bytes > quota_bytes:
        cause = f"An alert's {added_bytes:,} bytes exceed the quota of {quota_bytes:,}"
        raise OSError(errno.EDQUOT, cause, str(directory))
    files, sizes = defaultdict(list), defaultdict(int, {mac.replace(":", ""): added_bytes})
    for file in list_frame_files(directory):
        files[file.mac].append(file)
        sizes[file.mac] += file.size
    while sum(sizes.values()) > quota_bytes:
        largest = max((x for x in files if files[x]), key=sizes.__getitem__)
        file = files[largest].pop(min(1, len(files[largest]) - 1))
        delete_frame_file(file.path)
        sizes[largest] -= file.size


def _format_label(name: str) -> str:
    """Keeps the last words of `name`, which tell paths apart."""
    label = "-".join(re.findall("[A-Za-z0-9]+", name))
    if len(label) > _MAX_LABEL_LENGTH:
        return label[-_MAX_LABEL_LENGTH:].split("-", 1)[-1]
    return label


def _compute_digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=6).hexdigest()
