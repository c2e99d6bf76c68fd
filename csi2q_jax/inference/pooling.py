"""Pooling of the statistics of one transmitter's frames into windows."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float64, Int, Shaped

from csi2q_jax.openset.scorer import SufficientStatistics
from csi2q_jax.utils.batching import take_rows
from csi2q_jax.utils.grouping import find_run_starts


class Windows(NamedTuple):
    """Runs of one transmitter's frames, with their summed statistics.

    Attributes:
        transmitter: A MAC address, or any other key that separates windows.
        first_frame: Index of each window's first frame.
        time: That frame's time in seconds.
        length: Number of frames, usable or not.
        statistics: The scorer's statistics.
    """

    transmitter: Shaped[np.ndarray, " rows"]
    first_frame: Int[np.ndarray, " rows"]
    time: Float64[np.ndarray, " rows"]
    length: Int[np.ndarray, " rows"]
    statistics: SufficientStatistics


def concatenate_windows(*parts: Windows) -> Windows:
    """Returns the rows of one or more `parts`, in order."""
    return jax.tree.map(lambda *fields: np.concatenate(fields), *parts)


def pool_windows(rows: Windows, length: int) -> Windows:
    """Sums each transmitter's rows into windows.

    Args:
        rows: Single frames. A transmitter's first row may be an incomplete window, so that pooling
            can continue from one part of a capture to the next.
        length: Frames per window. A transmitter's last window may be shorter.

    Returns:
        The windows, ordered by first frame.
    """
    if len(rows.length) == 0:
        return rows
    order, starts = _find_window_starts(rows.transmitter, rows.length, length)
    # Copying the statistics is most of the work, and one transmitter's rows are in order already.
    rows = take_rows(rows, order) if (np.diff(order) != 1).any() else rows
    sums = jax.tree.map(lambda x: np.add.reduceat(x, starts), (rows.length, rows.statistics))
    pooled = Windows(rows.transmitter[starts], rows.first_frame[starts], rows.time[starts], *sums)
    return take_rows(pooled, np.argsort(pooled.first_frame))


def pool_by_mac(
    parts: Iterable[Windows],
    length: int,
    measure: Callable[[Windows, Int[np.ndarray, "windows length"]], Windows],
) -> Iterator[Windows]:
    """Applies `pool_windows` to the consecutive parts of one capture.

    Frames without an address are pooled only in a capture that has no addresses. Otherwise they
    are acknowledgments, which any device may have sent, and each is a window of its own.

    Args:
        parts: Single frames, whose `transmitter` is the MAC address, with samples in place of
            `statistics`.
        length: Frames per window.
        measure: Maps a part to rows with statistics, ordered by first frame. It also gets the
            indices of the windows that lie within the part, and may return any of them as one row.

    Yields:
        The complete windows of each part, and finally the incomplete ones.
    """
    incomplete, has_addresses = None, False
    for frames in parts:
        has_addresses |= bool((frames.transmitter != "").any())
        windows = _list_contained_windows(incomplete, frames.transmitter, length)
        if has_addresses:
            addresses = frames.transmitter[windows[:, 0]]
            windows = windows[addresses != ""]
        part = measure(frames, windows)
        is_unpooled = has_addresses & (part.transmitter == "")
        rows = take_rows(part, ~is_unpooled) if is_unpooled.any() else part
        rows = rows if incomplete is None else concatenate_windows(incomplete, rows)
        pooled = pool_windows(rows, length)
        incomplete = take_rows(pooled, pooled.length < length)
        complete = concatenate_windows(
            take_rows(pooled, pooled.length == length), take_rows(part, is_unpooled)
        )
        yield take_rows(complete, np.argsort(complete.first_frame))
    if incomplete is not None:
        yield incomplete


def _find_window_starts(
    transmitters: np.ndarray, row_lengths: Int[np.ndarray, " rows"], length: int
) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " windows"]]:
    """Returns the order that groups the rows by transmitter, and each window's start in it."""
    order = np.argsort(transmitters, kind="stable")
    first_rows = find_run_starts(transmitters[order])
    offsets = np.cumsum(row_lengths[order]) - row_lengths[order]
    offsets -= np.repeat(offsets[first_rows], np.diff(first_rows, append=len(offsets)))
    return order, np.flatnonzero(offsets % length == 0)


def _list_contained_windows(
    incomplete: Windows | None, transmitters: np.ndarray, length: int
) -> Int[np.ndarray, "windows length"]:
    """Returns the frame indices of the complete windows that continue none of `incomplete`."""
    row_lengths, previous_count = np.ones(len(transmitters), int), 0
    if incomplete is not None:
        transmitters = np.concatenate([incomplete.transmitter, transmitters])
        row_lengths = np.concatenate([incomplete.length, row_lengths])
        previous_count = len(incomplete.length)
    order, starts = _find_window_starts(transmitters, row_lengths, length)
    is_complete = np.diff(starts, append=len(order)) == length
    starts = starts[is_complete & (order[starts] >= previous_count)]
    # Without a complete window, `length` may be too large for an array.
    offsets = np.arange(length if len(starts) else 1)
    return order[starts[:, None] + offsets] - previous_count
