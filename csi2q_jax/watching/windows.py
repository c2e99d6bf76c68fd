"""The recent usable frames of one address, as additive rows."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Inexact, Int
from scipy import sparse

from csi2q_jax.openset.sequential import MAX_WINDOW_LENGTH

type Rows = Inexact[np.ndarray, "rows width"]
type FrameInfo = tuple[float, int, float, bool, float]
"""A frame's time, index in its stream, frequency in MHz, support by the model, and arrival time."""

NO_FRAME: FrameInfo = (0, 0, 0, True, 0)


class Span(NamedTuple):
    """A `SlidingWindow` at one moment: `length` rows before position `stop` of its rows."""

    window: SlidingWindow
    stop: int
    length: int


class SlidingWindow:
    """The latest `MAX_WINDOW_LENGTH` frames. It refers to a batch's rows until `collect_rows`."""

    __slots__ = ("batch_indices", "frames", "rows")

    def __init__(self) -> None:
        self.rows: Rows | tuple[()] = ()
        self.batch_indices: list[int] = []
        self.frames = deque[FrameInfo](maxlen=MAX_WINDOW_LENGTH)

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def first_frame(self) -> FrameInfo:
        return self.frames[0]

    def add_frame(self, batch: Rows, batch_index: int, frame: FrameInfo) -> None:
        self.batch_indices.append(batch_index)
        self.frames.append(frame)

    def clear(self) -> None:
        self.frames.clear()

    def take_snapshot(self) -> Span:
        return Span(self, len(self.rows) + len(self.batch_indices), len(self.frames))


class BlockWindow:
    """The sums of the current block of `MAX_WINDOW_LENGTH` frames and of the one before it.

    It takes a fiftieth of a `SlidingWindow`'s memory, which suits addresses that anyone can invent.
    """

    __slots__ = ("_block_start", "_counts", "_sums", "first_frame")
    _block_start: FrameInfo
    _counts: list[int]
    _sums: list[np.ndarray]

    def __init__(self) -> None:
        self.clear()

    def __len__(self) -> int:
        return sum(self._counts)

    def add_frame(self, batch: Rows, batch_index: int, frame: FrameInfo) -> None:
        if not self._counts or self._counts[-1] == MAX_WINDOW_LENGTH:
            self.first_frame = self._block_start if self._counts else frame
            self._block_start = frame
            self._counts = [*self._counts[-1:], 1]
            self._sums = [*self._sums[-1:], batch[batch_index].copy()]
        else:
            self._counts[-1] += 1
            self._sums[-1] += batch[batch_index]

    def clear(self) -> None:
        self._counts, self._sums = [], []
        self._block_start = self.first_frame = NO_FRAME

    def take_snapshot(self) -> Inexact[np.ndarray, " width"]:
        return np.sum(self._sums, 0)


def collect_rows(
    batch: Rows, windows: Sequence[SlidingWindow], spans: Sequence[Span]
) -> tuple[Rows, Int[np.ndarray, "spans 100"]]:
    """Ends a batch: resolves its spans, and copies the rows that the windows still need.

    Args:
        batch: The rows that `SlidingWindow.add_frame` was given.
        windows: Every window that has received a frame of `batch`, or has a span.
        spans: Snapshots that were taken since the previous batch.

    Returns:
        A table of rows, and the indices of each span in it, padded on the left with -1.
    """
    table = np.concatenate([batch, *(x.rows for x in windows if len(x.rows))])
    offsets, orders, order_length, row_count = {}, [np.zeros(0, int)], 0, len(batch)
    for window in windows:
        earlier = np.arange(row_count, row_count := row_count + len(window.rows))
        orders.append(order := np.concatenate([earlier, np.array(window.batch_indices, int)]))
        offsets[window], order_length = order_length, order_length + len(order)
        window.rows, window.batch_indices = table[order[len(order) - len(window) :]], []
    stops = np.array([offsets[x.window] + x.stop for x in spans], int)[:, None]
    lags, lengths = np.arange(MAX_WINDOW_LENGTH, 0, -1), np.array([x.length for x in spans], int)
    indices = np.concatenate(orders)[np.maximum(stops - lags, 0)]
    return table, np.where(lags <= lengths[:, None], indices, -1)


def sum_rows(table: Rows, indices: Int[np.ndarray, "sums terms"]) -> Rows:
    """Returns the sum of the rows of `table` that each row of `indices` lists, ignoring -1."""
    is_term = indices >= 0
    starts = np.cumulative_sum(is_term.sum(1), include_initial=True)
    terms = np.ones(starts[-1], table.dtype), indices[is_term], starts
    return sparse.csr_array(terms, (len(indices), len(table))) @ table
