"""How inference runs on the host's arrays: compiled or interpreted, and in which batches."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jaxtyping import Complex64, Int

from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.interpreter import interpret

# Interpreting this many frames takes under a second, and compiling takes several.
_DEFAULT_ROW_BUDGET = 8192
# Starting an interpreted function costs about as much as this many rows.
_MIN_ROW_COST = 256
# Fewer frames with absent antennas do not repay the compilation for a second shape.
_MIN_SINGLE_ANTENNA_FRAMES = 4096
_row_budget = contextvars.ContextVar("row_budget", default=0)


@contextlib.contextmanager
def defer_compilation(row_budget: int = _DEFAULT_ROW_BUDGET) -> Iterator[None]:
    """Makes models run on NumPy, so that a command on a small input compiles nothing.

    Args:
        row_budget: The limit on the total rows of all calls in this context. The call that exceeds
            it is compiled, and so are all later ones.
    """
    token = _row_budget.set(row_budget)
    try:
        yield
    finally:
        _row_budget.reset(token)


def select_execution[**P, R](function: Callable[P, R], row_count: int) -> Callable[P, R]:
    """Returns a jitted `function`, or its interpreted form if `row_count` is within the budget."""
    remaining = _row_budget.get() - max(row_count, _MIN_ROW_COST)
    _row_budget.set(max(remaining, 0))
    return _interpret_inline(function) if remaining >= 0 else function


def map_frames(
    function: Callable[[np.ndarray], Any],
    samples: Complex64[np.ndarray, "frames antennas width"],
    indices: Int[np.ndarray, " selected"] | None = None,
    batch_size: int = 0,
) -> Any:
    """Like `map_rows`, but where many frames have only a first antenna, it omits their others.

    Args:
        function: Its result does not depend on absent antennas, and has no antenna axis.
        samples: One or more frames. An absent antenna is all zeros.
        indices: The frames to use; all by default.
        batch_size: As for `map_rows`.

    Returns:
        The concatenated results, as NumPy arrays.
    """
    if samples.shape[1] > 1 and len(samples) >= _MIN_SINGLE_ANTENNA_FRAMES:
        rows = np.arange(len(samples)) if indices is None else indices
        is_single = ~samples[:, 1:].any((1, 2))[rows]
        if is_single.sum() >= _MIN_SINGLE_ANTENNA_FRAMES:
            parts = [map_rows(function, samples[:, :1], rows[is_single], batch_size)]
            if not is_single.all():
                parts.append(map_rows(function, samples, rows[~is_single], batch_size))
            results = jax.tree.map(lambda *columns: np.concatenate(columns), *parts)
            return take_rows(results, np.argsort(np.argsort(~is_single, kind="stable")))
    return map_rows(function, samples, indices, batch_size)


@functools.cache
def _interpret_inline(function: Callable) -> Callable:
    def call_inline(*arguments: Any) -> Any:
        # Tracing takes a third less time without nested jits. The interpreter passes arrays instead
        # of tracers if it lacks a rule, and the function must then be compiled as a whole.
        with jax.disable_jit(isinstance(jax.tree.leaves(arguments)[-1], jax.core.Tracer)):
            return function(*arguments)

    return interpret(call_inline)
