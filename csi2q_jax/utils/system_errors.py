"""Failed writes and exhausted memory, which libraries report under many exception types."""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator

from csi2q_jax.errors import InputError

STORAGE_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
"""Error numbers that only a write can cause."""

_REMEDIES: dict[int | None, str] = {
    errno.ENOSPC: "Free some disk space",
    errno.EDQUOT: "Free some space, or raise the disk quota",
    errno.EFBIG: "Raise the file size limit (ulimit -f), or use another file system",
    errno.EROFS: "Choose a writable location",
    errno.EACCES: "Grant write permission, or choose another location",
    errno.EPERM: "Grant write permission, or choose another location",
}
_TENSORSTORE_ERRNO = re.compile(r"os_error_code='(\d+)'")
_ALLOCATION_FAILURE = re.compile(r"RESOURCE_EXHAUSTED|std::bad_alloc|Cannot allocate memory")


class WriteError(OSError):
    """A failed write. It is constructed like an `OSError`, from `errno`, `strerror`, `filename`."""

    def __str__(self) -> str:
        remedy = _REMEDIES.get(self.errno, "Correct that")
        return f"{self.filename}: cannot be written: {self.strerror}. {remedy}, and try again."


@contextlib.contextmanager
def translate_write_errors(path: object) -> Iterator[None]:
    """Raises an `OSError` of the block as a `WriteError` that names `path`.

    Args:
        path: The file or directory that the block writes, as the user knows it.

    Raises:
        WriteError: The block raised an `OSError`.
    """
    try:
        yield
    except OSError as error:
        if isinstance(error, WriteError | BrokenPipeError) or is_out_of_memory(error):
            raise
        raise WriteError(error.errno, error.strerror or str(error), str(path)) from error


def raise_if_unpacking_failed(error: BaseException, source: object) -> None:
    """Keeps a full temporary directory from being reported as a corrupt input.

    Args:
        error: An exception from reading `source`.
        source: A file that is unpacked into the temporary directory.

    Raises:
        WriteError: `error` is a failed write.
    """
    if isinstance(error, WriteError):
        raise error
    if isinstance(error, OSError) and error.errno in STORAGE_ERRNOS:
        name = f"{tempfile.gettempdir()} (TMPDIR, where {source} is unpacked)"
        raise WriteError(error.errno, error.strerror, name) from error


def find_os_error(error: BaseException) -> OSError | None:
    """Recovers the system error behind a library's exception.

    Args:
        error: An exception. TensorStore's are `ValueError`s that quote the error number.

    Returns:
        The first system error in the chain of causes, or None.
    """
    for cause in _iter_causes(error):
        if isinstance(cause, OSError):
            return cause
        if match := _TENSORSTORE_ERRNO.search(str(cause)):
            return OSError(int(match[1]), os.strerror(int(match[1])))
    return None


def is_out_of_memory(error: BaseException) -> bool:
    """Recognizes a failed allocation in Python, XLA, TensorStore or a system call.

    Args:
        error: An exception.

    Returns:
        Whether `error` or one of its causes is a failed allocation.
    """
    if isinstance(error, InputError):
        return False
    # TensorStore's status for a full disk is RESOURCE_EXHAUSTED too.
    if os_error := find_os_error(error):
        return os_error.errno == errno.ENOMEM
    return any(
        isinstance(cause, MemoryError) or _ALLOCATION_FAILURE.search(str(cause))
        for cause in _iter_causes(error)
    )


def format_error(error: BaseException) -> str | None:
    """Formats an error that the user can correct.

    Args:
        error: An exception.

    Returns:
        A one-line message, or None if `error` is a bug, which needs its traceback.
    """
    if is_out_of_memory(error):
        detail = str(error).strip().partition("\n")[0][:200].rstrip(".")
        return (
            f"Out of memory{f' ({detail})' if detail else ''}. Free some memory, or use less data "
            "or, in training, a smaller train.batch_size."
        )
    return str(error) if isinstance(error, InputError | OSError) else None


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
