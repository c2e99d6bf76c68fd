"""Applying the receiver of `phy` to any number of preambles, with one compilation."""

import numpy as np
from jaxtyping import Complex

from csi2q_jax.phy.receiver import WINDOW_BACKOFF, equalize_preamble, estimate_channel
from csi2q_jax.utils.batching import map_batches

_BATCH_SIZE = 256


def estimate_channels(
    preambles: Complex[np.ndarray, "frames 320"], estimator: str, backoff: int = WINDOW_BACKOFF
) -> Complex[np.ndarray, "frames 52"]:
    """Applies `estimate_channel` in batches.

    Args:
        preambles: At least one preamble.
        estimator: "ls" or "mmse".
        backoff: Number of samples by which the FFT window starts early.

    Returns:
        The CSI of each preamble.
    """
    return map_batches(
        estimate_channel,
        lambda indices: (preambles[indices], estimator, backoff),
        len(preambles),
        _BATCH_SIZE,
    )


def equalize_preambles(
    preambles: Complex[np.ndarray, "frames 320"],
) -> Complex[np.ndarray, "frames 320"]:
    """Applies `equalize_preamble` in batches.

    Args:
        preambles: At least one preamble.

    Returns:
        The equalized preambles.
    """
    return map_batches(
        equalize_preamble, lambda indices: [preambles[indices]], len(preambles), _BATCH_SIZE
    )
