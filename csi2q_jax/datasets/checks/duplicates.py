"""Captures that are copies of each other, in whole or in part."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.datasets.checks.problems import Problem

if TYPE_CHECKING:
    from jaxtyping import Complex64, Int, UInt64

_MAX_IDENTICAL_FRACTION = 0.1


def hash_frames(
    samples: Complex64[np.ndarray, "frames antennas width"],
) -> UInt64[np.ndarray, " frames"]:
    """Hashes each frame with a linear hash, so that zero-padded antennas do not change it.

    Args:
        samples: CSI or preambles.

    Returns:
        One hash per frame.
    """
    word_count = 2 * samples.shape[1] * samples.shape[2]
    words = np.ascontiguousarray(samples).view(np.uint32).reshape(len(samples), word_count)
    return np.einsum("fw,w->f", words, _draw_multipliers(word_count))


@functools.cache
def _draw_multipliers(count: int) -> UInt64[np.ndarray, " count"]:
    return np.random.default_rng(0).integers(2**63, size=count, dtype=np.uint64) | np.uint64(1)


def find_duplicate_captures(
    hashes: UInt64[np.ndarray, " frames"],
    capture_indices: Int[np.ndarray, " frames"],
    capture_names: Sequence[str],
) -> list[Problem]:
    """Finds pairs of captures that have more than a tenth of the smaller one's frames in common.

    Args:
        hashes: The result of `hash_frames` for the frames of all captures.
        capture_indices: Index into `capture_names` of each frame.
        capture_names: Name of each capture.

    Returns:
        One error per pair.
    """
    sorted_hashes = np.sort(hashes)
    if (sorted_hashes[:-1] != sorted_hashes[1:]).all():
        return []
    order = np.lexsort((capture_indices, hashes))
    sorted_captures = capture_indices[order]
    has_new_hash = sorted_hashes[:-1] != sorted_hashes[1:]
    is_copy = ~has_new_hash & (sorted_captures[:-1] != sorted_captures[1:])
    distinct_counts = np.bincount(sorted_captures[np.concatenate([[True], has_new_hash | is_copy])])
    copies = np.stack([sorted_captures[:-1][is_copy], sorted_captures[1:][is_copy]], axis=1)
    problems = []
    for pair, count in zip(*np.unique(copies, axis=0, return_counts=True), strict=True):
        if count > _MAX_IDENTICAL_FRACTION * distinct_counts[pair].min():
            first, second = (capture_names[index] for index in pair)
            message = (
                f"{first} and {second} hold identical frames ({count}), so a model would be "
                "tested on its training data. Remove one of them."
            )
            problems.append(Problem("error", "duplicate-capture", message, (first, second)))
    return problems
