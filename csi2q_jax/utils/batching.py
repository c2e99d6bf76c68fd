"""Application of a compiled function to any number of rows, with one compilation."""

import math
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

# All callers that score frames use these sizes, so that they share one compilation.
_CPU_BATCH_SIZE, _ACCELERATOR_BATCH_SIZE = 256, 4096
_MAX_CHUNK_VALUES = 4_000_000
_MAX_THREADS = 8
_ALIGNMENT_BYTES = 64


def map_rows(
    function: Callable[[Any], Any],
    rows: Any,
    indices: Int[np.ndarray, " selected"] | None = None,
    batch_size: int = 0,
) -> Any:
    """Applies a function to batches of rows, in bounded memory and with one compilation.

    Args:
        function: Maps a batch of rows to an array, or a tree of arrays, with one row each.
        rows: A NumPy array, or a tree of them, with the same nonzero length.
        indices: The rows to use; all by default.
        batch_size: Rows per call; 0 selects a size for the hardware.

    Returns:
        The concatenated results, as NumPy arrays.
    """
    selected = np.arange(len(jax.tree.leaves(rows)[0])) if indices is None else indices
    return map_batches(
        function, lambda batch: (take_rows(rows, selected[batch]),), len(selected), batch_size
    )


def map_batches(
    function: Callable[..., Any],
    get_arguments: Callable[[Int[np.ndarray, " batch"]], Any],
    row_count: int,
    batch_size: int = 0,
) -> Any:
    """Like `map_rows`, for inputs that are computed per batch.

    Args:
        function: Is called with the unpacked result of `get_arguments`, on several threads.
        get_arguments: Maps row indices to a tuple of arguments. It is called in order, and the
            last batch repeats its last index.
        row_count: Number of rows, at least 1.
        batch_size: Rows per call; 0 selects a size for the hardware.

    Returns:
        The concatenated results, as NumPy arrays.
    """
    is_cpu = jax.default_backend() == "cpu"
    batch_size = batch_size or (_CPU_BATCH_SIZE if is_cpu else _ACCELERATOR_BATCH_SIZE)

    def get_batch(start: int) -> Any:
        return get_arguments(np.minimum(np.arange(start, start + batch_size), row_count - 1))

    def store_batch(start: int, outputs: Any) -> None:
        for result, leaf in zip(results, jax.tree.leaves(outputs), strict=True):
            result[start : start + batch_size] = np.asarray(leaf)[: row_count - start]

    def run_batch(start: int, arguments: Any) -> None:
        store_batch(start, function(*arguments))

    leaves, structure = jax.tree.flatten(function(*get_batch(0)))
    results = [_allocate_aligned((row_count, *leaf.shape[1:]), leaf.dtype) for leaf in leaves]
    store_batch(0, leaves)
    if row_count <= batch_size:
        return jax.tree.unflatten(structure, results)
    # One batch is too small to occupy all cores.
    thread_count = min((os.cpu_count() or 1) + 1, _MAX_THREADS)
    pending: deque[Future[None]] = deque()
    with ThreadPoolExecutor(thread_count) as executor:
        for start in range(batch_size, row_count, batch_size):
            pending.append(executor.submit(run_batch, start, get_batch(start)))
            if len(pending) > 2 * thread_count:
                pending.popleft().result()
        for future in pending:
            future.result()
    return jax.tree.unflatten(structure, results)


def take_rows[Tree](tree: Tree, rows: np.ndarray | slice) -> Tree:
    """Indexes the first axis of every array in a tree.

    Args:
        tree: Arrays of the same length.
        rows: Indices, a mask or a slice.

    Returns:
        A tree of the same structure.
    """
    return jax.tree.map(lambda leaf: leaf[rows], tree)


def split_into_chunks(row_count: int, row_width: int) -> list[Int[np.ndarray, " _"]]:
    """Splits a range of rows into consecutive chunks that are small enough to hold in memory.

    Args:
        row_count: Number of rows.
        row_width: Number of values per row.

    Returns:
        The row indices of each chunk.
    """
    return np.array_split(np.arange(row_count), 1 + row_count * row_width // _MAX_CHUNK_VALUES)


def _allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """JAX uses an array without copying it if its address is aligned."""
    byte_count = math.prod(shape) * dtype.itemsize
    memory = np.empty(byte_count + _ALIGNMENT_BYTES, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT_BYTES :][:byte_count].view(dtype).reshape(shape)
