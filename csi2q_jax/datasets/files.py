"""Listing the files of a data directory."""

import os
from pathlib import Path

from csi2q_jax.errors import InputError

_HIDDEN_PREFIXES = (".", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")


def resolve_data_path(path: str | os.PathLike[str]) -> Path:
    """Expands `~` in a path that must exist.

    Args:
        path: A data directory or file.

    Returns:
        The expanded path.

    Raises:
        InputError: The path does not exist.
    """
    root = Path(path).expanduser()
    if not root.exists():
        raise InputError(f"{root}: there is no such directory. Check the path.")
    return root


def list_files(root: Path, suffixes: tuple[str, ...] | None = None) -> list[Path]:
    """Lists files recursively, following symbolic links and omitting hidden files.

    Args:
        root: A directory.
        suffixes: If given, only files with one of these lowercase suffixes are listed.

    Returns:
        Sorted paths. A directory without read permission is listed as a file, so that the
        attempt to read it reports the error.
    """
    files, visited = [], set()

    def record_unreadable(error: OSError) -> None:
        if isinstance(error, PermissionError):
            files.append(Path(error.filename))

    for directory, subdirectories, names in os.walk(
        root, onerror=record_unreadable, followlinks=True
    ):
        # A symbolic link can lead back to a directory that has been visited.
        if (resolved := Path(directory).resolve()) in visited:
            subdirectories.clear()
            continue
        visited.add(resolved)
        subdirectories[:] = sorted(n for n in subdirectories if not n.startswith(_HIDDEN_PREFIXES))
        files += [Path(directory, name) for name in names if not name.startswith(".")]
    return sorted(
        file for file in files if suffixes is None or file.name.lower().endswith(suffixes)
    )
