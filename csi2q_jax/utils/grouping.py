"""Encoding of labels, and selection of rows by label."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Int, Shaped


def encode_labels(labels: Shaped[np.ndarray, " rows"]) -> Int[np.ndarray, " rows"]:
    """Encodes labels as integers. It is fastest where equal labels come in runs.

    Args:
        labels: Sortable values.

    Returns:
        Each label's rank among the distinct ones.
    """
    return factorize_labels(labels)[1]


def factorize_labels(
    labels: Shaped[np.ndarray, " rows"],
) -> tuple[Shaped[np.ndarray, " classes"], Int[np.ndarray, " rows"]]:
    """Computes `np.unique` with its inverse, sorting only one label per run of equal labels.

    Args:
        labels: Sortable values, such as device names.

    Returns:
        The sorted distinct labels, and the index of each label among them.
    """
    starts = find_run_starts(labels)
    classes, ranks = np.unique(labels[starts], return_inverse=True)
    return classes, np.repeat(ranks, np.diff(starts, append=len(labels)))


def find_run_starts(labels: Shaped[np.ndarray, " rows"]) -> Int[np.ndarray, " runs"]:
    """Returns the index of the first row of each run of equal `labels`."""
    return np.flatnonzero(np.concatenate([[len(labels) > 0], labels[1:] != labels[:-1]]))


def group_indices(
    labels: Int[np.ndarray, " rows"], min_group_count: int = 0
) -> list[Int[np.ndarray, " _"]]:
    """Groups row indices by label.

    Args:
        labels: Class index of each row.
        min_group_count: Minimum number of groups to return.

    Returns:
        The ascending indices of label 0, those of label 1, and so on. A group may be empty.
    """
    sizes = np.bincount(labels, minlength=min_group_count)
    return np.split(np.argsort(labels, kind="stable"), np.cumsum(sizes)[:-1])


def subsample_per_class(
    labels: Int[np.ndarray, " rows"], max_count: int
) -> Int[np.ndarray, " selected"]:
    """Selects evenly spaced rows from each class.

    Args:
        labels: Class index of each row.
        max_count: Maximum number of rows per class.

    Returns:
        Sorted indices into `labels`.
    """
    selected = [
        rows[np.linspace(0, len(rows) - 1, min(max_count, len(rows))).astype(int)]
        for rows in group_indices(labels)
    ]
    return np.sort(np.concatenate(selected))
