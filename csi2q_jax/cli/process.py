"""Process-wide settings, which a command may choose and a library call may not.

JAX reads them at import, so they are set before it. Values that the user has set are kept.
"""

import atexit
import gc
import logging
import os
import sys
import warnings
from pathlib import Path

from csi2q_jax.utils.system_errors import find_os_error

_CACHE_BYTES = 200 * 10**6
_DETERMINISM_FLAG = "--xla_gpu_deterministic_ops"


def prepare_process() -> None:
    """Configures the compilation cache, GPUs and the garbage collector."""
    _enable_compilation_cache()
    configure_gpu_environment()
    _silence_secondary_errors()
    # Imports and tracing create millions of objects, and few reference cycles.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def disable_blas_threads() -> None:
    """Before NumPy is imported, disables its BLAS threads, which slow down small matrices."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def configure_gpu_environment() -> None:
    """Allocates memory on demand, and selects deterministic kernels, which skips autotuning."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    flags = os.environ.get("XLA_FLAGS", "").strip()
    is_file_name = flags and not flags.startswith("-")
    if _DETERMINISM_FLAG not in flags and not is_file_name:
        os.environ["XLA_FLAGS"] = f"{flags} {_DETERMINISM_FLAG}=true".strip()


def _silence_secondary_errors() -> None:
    """A full disk is reported once, by the write that the command needs."""
    warnings.filterwarnings("ignore", "Error (reading|writing) persistent compilation cache")
    logging.getLogger("asyncio").addFilter(_is_primary_error)

    def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
        # After one write fails, TensorStore completes the others on Orbax's closed event loop.
        if str(unraisable.exc_value) != "Event loop is closed":
            sys.__unraisablehook__(unraisable)

    if sys.unraisablehook is sys.__unraisablehook__:
        sys.unraisablehook = report_unraisable


def _is_primary_error(record: logging.LogRecord) -> bool:
    """Orbax raises the first failed write. asyncio logs the others when they are collected."""
    error = record.exc_info and record.exc_info[1]
    return not (error and "never retrieved" in record.getMessage() and find_os_error(error))


def _enable_compilation_cache() -> None:
    """Compilation is half of a short command's time."""
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "csi2q")
        directory.mkdir(0o700, parents=True, exist_ok=True)
    except OSError, RuntimeError:
        return
    if os.access(directory, os.W_OK) and "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory)
        os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] = str(_CACHE_BYTES)
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
