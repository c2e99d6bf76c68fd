"""The stored fixtures, and snapshots of directories for tests that a command modifies nothing."""

from pathlib import Path

FORMAT_1_DIRECTORY = Path(__file__).parent / "compatibility" / "format-1"
FORMAT_2_DIRECTORY = FORMAT_1_DIRECTORY.with_name("format-2")


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
