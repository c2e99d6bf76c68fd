"""Concurrent calls of independent functions whose time is spent in NumPy or XLA."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

# More threads would mostly wait for the interpreter lock, and each needs its own memory.
_THREAD_COUNT = 2


def map_concurrently[T](function: Callable[..., T], *iterables: Iterable) -> list[T]:
    """Like `map`, on two threads. The error of the first call that fails is raised."""
    with ThreadPoolExecutor(_THREAD_COUNT) as executor:
        return [*executor.map(function, *iterables)]
