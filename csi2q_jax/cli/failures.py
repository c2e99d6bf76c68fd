"""How a command ends when it is terminated, or when the system cannot serve it."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator

from csi2q_jax.utils.system_errors import STORAGE_ERRNOS, WriteError, format_error


class _Terminated(BaseException):
    """Unwinds the stack after SIGTERM."""


@contextlib.contextmanager
def exit_cleanly_on_sigterm() -> Iterator[None]:
    """Runs the block's cleanup, such as deleting temporary files, before SIGTERM ends the process.

    A second SIGTERM ends it at once. A handler that the caller has installed is kept.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    is_terminated = False

    def raise_terminated(*_: object) -> None:
        nonlocal is_terminated
        is_terminated = True
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        raise _Terminated

    signal.signal(signal.SIGTERM, raise_terminated)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        # A library may have replaced the exception while the stack unwound.
        if is_terminated:
            signal.raise_signal(signal.SIGTERM)
            # The first process of a container ignores signals that it has no handler for.
            raise SystemExit(128 + signal.SIGTERM)


def format_failure(error: Exception) -> str | None:
    """Formats the error that ended a command.

    Args:
        error: The exception.

    Returns:
        A one-line message, or None if `error` is a bug, which needs its traceback.
    """
    # Files are written through `write_atomically`, whose errors have a filename.
    if isinstance(error, OSError) and error.errno in STORAGE_ERRNOS:
        is_stdout = error.filename is None and sys.stdout.seekable()
        if is_stdout:
            discard_stdout()
        name = "standard output" if is_stdout else error.filename or "an output file"
        error = WriteError(error.errno, error.strerror, name)
    return format_error(error)


def discard_stdout() -> None:
    """Python flushes standard output again on exit, and would repeat the error."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
