"""Atomic writes of JSON files and Orbax checkpoints."""

import contextlib
import json
import logging
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from csi2q_jax.errors import InputError
from csi2q_jax.utils import paths
from csi2q_jax.utils.escaping import CONTROL_CHARACTERS
from csi2q_jax.utils.library_logging import silence_library_logging
from csi2q_jax.utils.paths import StoragePath
from csi2q_jax.utils.system_errors import find_os_error, is_out_of_memory, translate_write_errors
from csi2q_jax.utils.temporary import write_atomically, write_file

type Tree = dict[str, Any]

_PENDING_WRITE_SECONDS = 0.25


def write_json(path: StoragePath, content: Any) -> None:
    """Writes a JSON file, which has either its old or its new content if the process is killed.

    Args:
        path: The file to write.
        content: A JSON value.

    Raises:
        WriteError: The file cannot be written.
    """
    text = json.dumps(content, indent=2, ensure_ascii=False)
    # JSON's own escapes keep the values, and cover what a terminal would interpret.
    text = CONTROL_CHARACTERS.sub(lambda x: x[0] if x[0] == "\n" else json.dumps(x[0])[1:-1], text)
    write_file(path, f"{text}\n".encode())


@contextlib.contextmanager
def _translate_orbax_errors() -> Iterator[None]:
    """Raises the `MemoryError` or `OSError` behind an error of Orbax or TensorStore."""
    try:
        # Orbax's threads log every error that they also raise.
        with silence_library_logging(logging.CRITICAL):
            yield
    except MemoryError, OSError:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryError from error
        if os_error := find_os_error(error):
            raise OSError(os_error.errno, os_error.strerror, os_error.filename) from error
        # Orbax wraps the error of a corrupt array in a bare Exception.
        if type(error) is Exception:
            raise ValueError(*error.args) from error
        raise


def save_step(directory: StoragePath, step: int, tree: Tree) -> None:
    """Writes the checkpoint `directory/step`, and then deletes older and incomplete ones.

    Args:
        directory: The directory of a sequence of checkpoints.
        step: The checkpoint's number.
        tree: Nested dicts of arrays.

    Raises:
        WriteError: The checkpoint cannot be written. The previous one is kept.
    """
    path = directory / str(step)
    for incomplete_path in paths.list_incomplete(directory):
        paths.remove_path(incomplete_path)
    if isinstance(directory, Path):
        with translate_write_errors(path):
            _save_local_step(directory, step, tree)
        return
    with write_atomically(path) as temporary_path:
        _save_local_step(temporary_path.parent, step, tree)
    for older_path in list_steps(directory)[:-1]:
        paths.remove_path(older_path)


def list_steps(directory: StoragePath) -> list[StoragePath]:
    """Returns the complete checkpoints that `save_step` wrote to `directory`, oldest first."""
    steps = [x for x in paths.list_directory(directory) if x.name.isdecimal()]
    return sorted(filter(paths.path_exists, steps), key=lambda path: int(path.name))


# Importing Orbax logs too, so the import is inside the context.
@_translate_orbax_errors()
def load_arrays(path: Path) -> Tree:
    """Reads a checkpoint of any layout with Orbax, such as one that `save_step` wrote.

    Args:
        path: The checkpoint's directory.

    Returns:
        Nested dicts of NumPy arrays.

    Raises:
        MemoryError: The arrays do not fit in memory.
        OSError: A file is missing or unreadable.
        ValueError: A file is corrupt.
    """
    from orbax.checkpoint import v1 as ocp

    options = ocp.options.MultiprocessingOptions(**vars(_get_single_host_options()))
    with ocp.Context(multiprocessing_options=options):
        return ocp.load(path.absolute())


@_translate_orbax_errors()
def _save_local_step(directory: Path, step: int, tree: Tree) -> None:
    import orbax.checkpoint as ocp

    directory.mkdir(parents=True, exist_ok=True)
    options = ocp.CheckpointManagerOptions(
        max_to_keep=1,
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,
        multiprocessing_options=_get_single_host_options(),
    )
    state = ocp.args.PyTreeSave(jax.tree.map(np.asarray, tree))
    with (
        _remove_partial_checkpoint(directory / str(step)),
        ocp.CheckpointManager(directory.absolute(), options=options) as manager,
    ):
        manager.save(step, args=ocp.args.Composite(state=state))


@contextlib.contextmanager
def _remove_partial_checkpoint(path: Path) -> Iterator[None]:
    """Deletes Orbax's temporary directory for `path` if the block fails or is interrupted."""
    try:
        yield
    except BaseException:
        # TensorStore's pending writes cannot be awaited, and they recreate the directory.
        for _ in range(20):
            if not (partial_paths := [*path.parent.glob(f"{path.name}.orbax-checkpoint-tmp*")]):
                break
            for partial_path in partial_paths:
                shutil.rmtree(partial_path, ignore_errors=True)
            time.sleep(_PENDING_WRITE_SECONDS)
        raise


def _get_single_host_options() -> Any:
    """Orbax would otherwise wait for every other host to join the operation."""
    import orbax.checkpoint as ocp

    host = jax.process_index()
    return ocp.options.MultiprocessingOptions(
        primary_host=host, active_processes={host}, barrier_sync_key_prefix=f"host{host}"
    )


def require_storable(tree: Any, description: str) -> None:
    """Checks that a component's state will load from a checkpoint as it was saved.

    Args:
        tree: The state.
        description: Its name in the error message.

    Raises:
        InputError: `tree` is not nested dicts of nonempty numeric arrays.
    """

    def is_storable(node: Any) -> bool:
        if isinstance(node, dict):
            return all(isinstance(key, str) and is_storable(x) for key, x in node.items())
        is_array = isinstance(node, np.ndarray | np.generic | jax.Array | int | float)
        return is_array and np.size(node) > 0 and np.asarray(node).dtype.kind not in "OSU"

    if not isinstance(tree, dict) or not is_storable(tree):
        raise InputError(
            f"{description} cannot be saved. Return a dict with string keys, whose values are "
            "nonempty numeric arrays or such dicts."
        )
