"""Processes many frames in chunks that fit in the cache, on two cores.

NumPy releases the GIL only within an operation, so further threads would mostly wait for it.
"""

import os
from collections.abc import Callable
from contextvars import copy_context
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from concurrent.futures import Executor

# glibc returns freed memory to the system until the process has freed one large block, of at most
# 32 MiB. Without this, the page faults on each chunk's temporaries take 30% of the time to read.
np.empty(31 << 20, np.uint8)


def map_chunks[Result](
    process_chunk: Callable[[slice], Result], row_count: int, max_chunk_size: int
) -> list[Result]:
    """Calls a function on consecutive slices of about equal size, two at a time.

    The caller and one worker thread each take the next slice when they are free, so the caller
    does not wait for a worker that has no core to start on.

    Args:
        process_chunk: A thread-safe function. It runs under the caller's `np.errstate`.
        row_count: The total length of the slices.
        max_chunk_size: The largest length of one slice.

    Returns:
        The results in the order of the slices.
    """
    if row_count <= max_chunk_size:
        return [process_chunk(slice(0, row_count))]
    chunk_count = 2 * -(-row_count // (2 * max_chunk_size))
    bounds = [row_count * index // chunk_count for index in range(chunk_count + 1)]
    pending_indices = iter(range(chunk_count))

    def process_pending() -> dict[int, Result]:
        return {i: process_chunk(slice(bounds[i], bounds[i + 1])) for i in pending_indices}

    future = _get_worker(os.getpid()).submit(copy_context().run, process_pending)
    results = process_pending()
    if not future.cancel():
        results |= future.result()
    # A canceled task stays in the worker's queue, where it must not keep the frames in memory.
    del process_chunk
    return [results[index] for index in range(chunk_count)]


@cache
def _get_worker(process_id: int) -> Executor:
    """A forked process inherits no thread, so each `process_id` has its own."""
    # This import takes longer than reading a small capture.
    from concurrent.futures import ThreadPoolExecutor

    return ThreadPoolExecutor(1, "csi2q-reader")
