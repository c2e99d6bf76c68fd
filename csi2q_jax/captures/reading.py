"""Reads a capture file, whole or in parts."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

from csi2q_jax.captures.capture import (
    Capture,
    UnknownFormatError,
    attach_trailing_skips,
    concatenate_captures,
)
from csi2q_jax.captures.compression import BLOCK_SIZE, GZIP_MAGIC, GzipDecompressor
from csi2q_jax.captures.formats.arrays import is_array_file, iter_array
from csi2q_jax.captures.stream import StreamDecoder
from csi2q_jax.errors import InputError
from csi2q_jax.utils.system_errors import raise_if_unpacking_failed

# A file can consist mostly of zeros or skipped frames, so its size bounds preallocation loosely.
_MAX_EXPECTED_PART_COUNT = 128
_CAPTURE_SUFFIXES = (".pcap", ".pcapng", ".cap", ".dat", ".csi", ".npy", ".npz", ".mat")


def read_capture(path: str | os.PathLike[str]) -> Capture:
    """Reads all frames of a capture file, which may be compressed with gzip.

    Args:
        path: The file. Its format, chip and bandwidth are detected from its content.

    Returns:
        The usable frames, and counts of the skipped ones.

    Raises:
        InputError: The file is missing, empty or corrupt, contains no usable frame, or does not
            fit in memory. Its subclass `UnknownFormatError` means that the format is unknown.
    """
    with _translate_system_errors(os.fspath(path)):
        part_count = Path(path).stat().st_size // BLOCK_SIZE + 2
        return concatenate_captures(iter_capture(path), min(part_count, _MAX_EXPECTED_PART_COUNT))


def iter_capture(path: str | os.PathLike[str]) -> Iterator[Capture]:
    """Reads a capture file in consecutive parts of a few megabytes.

    Args:
        path: The file, as for `read_capture`.

    Yields:
        Non-empty parts. Each has only as many antennas as its own frames need.

    Raises:
        InputError: As for `read_capture`.
    """
    name = os.fspath(path)
    with _translate_system_errors(name), Path(path).open("rb") as file:
        head = file.read(BLOCK_SIZE)
        blocks = chain([head], iter(partial(file.read, BLOCK_SIZE), b""))
        if is_array_file(head):
            yield from iter_array(Path(path), name, head)
        elif head.startswith(GZIP_MAGIC) and is_array_file(
            decompressed_head := next(GzipDecompressor(name).iter_blocks(head), b"")
        ):
            yield from _iter_compressed_array(blocks, name, decompressed_head)
        else:
            decoder = StreamDecoder(name)
            yield from attach_trailing_skips(_iter_stream(decoder, blocks), lambda: decoder.skipped)


def is_unrelated_file(path: Path, error: InputError) -> bool:
    """Decides whether a file found in a directory may be ignored after reading it has failed.

    Args:
        path: The file.
        error: The error that reading it raised.

    Returns:
        Whether it is empty or of an unknown format, and its suffix is not that of a capture.
    """
    if path.name.lower().removesuffix(".gz").endswith(_CAPTURE_SUFFIXES):
        return False
    return isinstance(error, UnknownFormatError) or (path.is_file() and not path.stat().st_size)


def _iter_stream(decoder: StreamDecoder, blocks: Iterable[bytes]) -> Iterator[Capture]:
    for block in blocks:
        yield from decoder.iter_parts(block)
    if (last_part := decoder.finish()) is not None:
        yield last_part


def _iter_compressed_array(blocks: Iterable[bytes], name: str, head: bytes) -> Iterator[Capture]:
    """Array formats need random access, so they are decompressed to a temporary file."""
    from csi2q_jax.utils.temporary import create_temporary_directory

    decompressor = GzipDecompressor(name)
    with create_temporary_directory() as directory:
        with (directory / "array").open("wb") as file:
            for block in blocks:
                file.writelines(decompressor.iter_blocks(block))
        yield from iter_array(Path(file.name), name, head)


@contextmanager
def _translate_system_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a capture file.") from None
    except OSError as error:
        raise_if_unpacking_failed(error, name)
        raise InputError(f"{name}: it could not be read: {error.strerror or error}.") from None
    except MemoryError:
        raise InputError(
            f"{name}: there is not enough memory to read it. Free some memory, or split the file."
        ) from None
