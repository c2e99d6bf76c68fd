"""Long windows without the network, wherever the fingerprint estimator decides them alone."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Complex, Int

from csi2q_jax.inference.execution import map_frames, select_execution
from csi2q_jax.inference.pooling import Windows, concatenate_windows
from csi2q_jax.inference.scoring import compute_sample_statistics
from csi2q_jax.models.architecture import Architecture
from csi2q_jax.models.network import Variables
from csi2q_jax.openset.decision import OpenSetState
from csi2q_jax.openset.fingerprint_scorer import (
    NETWORK_TERMS,
    FingerprintScorer,
    can_omit_network,
    mask_network_windows,
)
from csi2q_jax.openset.scorer import Scorer, SufficientStatistics
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.interpreter import interpret

# Fewer frames do not repay the compilation of a second function.
_MIN_FRAME_COUNT = 2000
_BATCH_SIZE = 1024


def measure_frames(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    open_set: OpenSetState,
    compute_statistics: Callable[[Any], SufficientStatistics],
    frames: Windows,
    windows: Int[np.ndarray, "windows length"],
) -> Windows:
    """Computes statistics for `pool_by_mac`. Their scores are the same as with the network.

    Args:
        architecture: The network's components and sizes.
        scorer: The open-set scorer.
        weights: The network's Flax variables.
        open_set: The scorer's state and the thresholds.
        compute_statistics: The model's method of that name.
        frames: Single frames, with samples in place of `statistics`.
        windows: The frame indices of complete windows.

    Returns:
        One row for each window whose scores do not depend on the network, and one for each of the
        other frames, ordered by first frame.
    """
    samples: Any = frames.statistics
    state, length = open_set.scorer, windows.shape[1]
    if windows.size < _MIN_FRAME_COUNT or not is_network_optional(scorer, open_set, length):
        return frames._replace(statistics=compute_statistics(samples))
    function = select_execution(compute_estimator_statistics, windows.size)
    estimate = functools.partial(function, architecture, scorer, weights, open_set)
    terms = map_frames(estimate, samples, windows.ravel(), _BATCH_SIZE)
    totals = jax.tree.map(lambda x: x.reshape(*windows.shape, *x.shape[1:]).sum(1), terms)
    is_final = ~map_rows(functools.partial(interpret(mask_network_windows), state), totals)

    others = take_rows(frames, np.delete(np.arange(len(samples)), windows[is_final].ravel()))
    others = others._replace(statistics=compute_statistics(others.statistics))
    zeros = {
        name: np.zeros((len(windows), *others.statistics.sums[name].shape[1:]), np.float32)
        for name in NETWORK_TERMS
    }
    pooled = take_rows(frames, windows[:, 0])._replace(
        length=np.full(len(windows), length), statistics=totals._replace(sums=totals.sums | zeros)
    )
    rows = concatenate_windows(take_rows(pooled, is_final), others)
    return take_rows(rows, np.argsort(rows.first_frame))


def is_network_optional(scorer: Scorer, open_set: OpenSetState, window_length: int) -> bool:
    """Returns whether the network only decides close matches in windows of `window_length`."""
    # A subclass may read the network's terms in any window.
    return type(scorer) is FingerprintScorer and bool(
        interpret(can_omit_network)(open_set.scorer, np.float32(window_length))
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_estimator_statistics(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    open_set: OpenSetState,
    samples: Complex[Array, "frames antennas width"],
) -> SufficientStatistics:
    """Returns the statistics of `samples` without `NETWORK_TERMS`, so the network is not run."""
    statistics = compute_sample_statistics(architecture, scorer, weights, open_set, samples)
    sums = {name: x for name, x in statistics.sums.items() if name not in NETWORK_TERMS}
    return statistics._replace(sums=sums)
