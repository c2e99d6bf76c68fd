"""The file in which a user confirms that addresses or captures belong to a device."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from csi2q_jax.errors import InputError
from csi2q_jax.utils.mac_addresses import MAC_PATTERN, normalize_mac

VERIFIED_FILE_NAME = "verified.txt"


class VerifiedEntries(NamedTuple):
    """The addresses and the capture files that a device's `verified.txt` lists."""

    macs: frozenset[str] = frozenset()
    files: frozenset[Path] = frozenset()


def read_verified_entries(device_directory: Path) -> VerifiedEntries | None:
    """Reads a device's `verified.txt`.

    Each line is a MAC address, a path relative to `device_directory`, a `#` comment, or blank.

    Args:
        device_directory: The directory of one device.

    Returns:
        The entries, or None if the file does not exist.

    Raises:
        InputError: The file is not UTF-8, or a line is neither an address nor an existing file.
    """
    path = device_directory / VERIFIED_FILE_NAME
    if not path.is_file():
        return None
    try:
        lines = path.read_text("utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text. Save it as UTF-8.") from None
    macs, files = set(), set()
    for line_number, entry in enumerate(map(str.strip, lines), 1):
        file = device_directory / entry.replace("\\", "/")
        if file.is_file():
            files.add(file)
        elif MAC_PATTERN.fullmatch(entry):
            macs.add(normalize_mac(entry))
        elif entry and not entry.startswith("#"):
            raise InputError(
                f"{path}, line {line_number}: {entry[:80]!r} is neither a MAC address nor a file "
                f"in {device_directory}. Correct or delete the line."
            )
    return VerifiedEntries(frozenset(macs), frozenset(files))


def merge_verified_entries(directories: Iterable[Path]) -> VerifiedEntries:
    """Reads the `verified.txt` of each directory that has one.

    Args:
        directories: Directories with captures of one device.

    Returns:
        The union of their entries.
    """
    parts = [read_verified_entries(path) or VerifiedEntries() for path in set(directories)]
    return VerifiedEntries(
        frozenset(mac for part in parts for mac in part.macs),
        frozenset(file for part in parts for file in part.files),
    )
