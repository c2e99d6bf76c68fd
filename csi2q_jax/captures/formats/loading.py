"""The decompression limit and the error handling shared by the readers of container files."""

import errno
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from csi2q_jax.errors import InputError
from csi2q_jax.utils.system_errors import raise_if_unpacking_failed

MAX_DECOMPRESSED_BYTES = 4 << 30
"""Enough for ten million single-antenna frames in complex64."""

# Content that must be loaded whole may exceed this size only at a plausible compression ratio.
_ALWAYS_LOADED_BYTES = 256 << 20
_MAX_COMPRESSION_RATIO = 200


def check_decompressed_size(
    path: Path, byte_count: int, remedy: str, *, is_loaded_whole: bool = False
) -> None:
    """Rejects a file that expands beyond `MAX_DECOMPRESSED_BYTES`.

    Args:
        path: The file. An uncompressed one passes at any size.
        byte_count: The size of its content, as its headers declare it.
        remedy: The last sentence of the error message.
        is_loaded_whole: Whether the content is held in memory, which also limits the
            compression ratio.

    Raises:
        InputError: `byte_count` exceeds the limit.
    """
    file_size = path.stat().st_size
    limit = max(MAX_DECOMPRESSED_BYTES, 2 * file_size)
    if is_loaded_whole:
        limit = min(limit, max(_ALWAYS_LOADED_BYTES, _MAX_COMPRESSION_RATIO * file_size))
    if byte_count > limit:
        raise InputError(
            f"{path}: its declared decompressed size, at least {byte_count / 2**20:,.0f} MiB, "
            f"exceeds the limit of {limit / 2**20:,.0f} MiB. {remedy}"
        )


@contextmanager
def convert_library_errors(path: Path | str, problem: str, remedy: str) -> Iterator[None]:
    """Converts the exceptions that a library raises on a corrupt file, and mutes its warnings.

    NumPy, zlib, h5py, sigmf and pickle raise many unrelated exception types on corrupt input.

    Args:
        path: The file that is being read.
        problem: The clause of the error message that precedes the library's own message.
        remedy: The last sentence of the error message.

    Raises:
        InputError: The block raised any exception other than a lack of memory.
        MemoryError: The block ran out of memory, which is no evidence of corruption.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except InputError, MemoryError:
        raise
    except Exception as error:
        raise_if_unpacking_failed(error, path)
        code = error.errno if isinstance(error, OSError) else None
        if code == errno.ENOMEM:
            raise MemoryError(f"{path}: {error}") from None
        if code == errno.ENOSPC:
            problem = "the temporary directory has no space to decompress it"
            remedy = "Set TMPDIR to a directory on a larger disk."
        raise InputError(f"{path}: {problem} ({str(error)[:200]}). {remedy}") from None
