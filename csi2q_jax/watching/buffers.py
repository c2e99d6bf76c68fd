"""What passes between a source's threads: buffered bytes, and batches of decoded frames."""

import sys
import threading
import time
from collections.abc import Generator, Iterator, Mapping
from types import MappingProxyType
from typing import NamedTuple

from csi2q_jax.captures import Capture

POLL_SECONDS = 0.05
# A batch has a fixed cost, so a trickle of small writes is collected over this interval.
_MIN_BLOCK_INTERVAL_SECONDS = 0.05
_SMALL_BLOCK_BYTES = 1 << 16


class Batch(NamedTuple):
    """What a source has given since its previous batch. An idle source gives empty batches.

    Attributes:
        part: The frames, if there are any.
        skipped: The number of unusable frames, by reason.
    """

    part: Capture | None = None
    skipped: Mapping[str, int] = MappingProxyType({})


type Batches = Generator[Batch]


class ByteBuffer:
    """Passes bytes from a thread that must keep reading to one that decodes them in blocks.

    Args:
        capacity: The size in bytes from which the buffer is full.
    """

    def __init__(self, capacity: int) -> None:
        self.is_closed = False
        self._capacity, self._data = capacity, bytearray()
        self._error: OSError | None = None
        self._changed = threading.Condition(threading.Lock())

    def append_bytes(self, data: bytes, wait: bool = True) -> bool:
        """Adds bytes to the buffer.

        Args:
            data: The bytes, which are never split between two blocks.
            wait: Whether to wait while the buffer is full.

        Returns:
            False if `data` was dropped, because the buffer is full or closed.
        """
        with self._changed:
            while wait and len(self._data) >= self._capacity and not self.is_closed:
                self._changed.wait()
            if len(self._data) >= self._capacity or self.is_closed:
                return False
            previous_size = len(self._data)
            self._data += data
            if not previous_size or previous_size < _SMALL_BLOCK_BYTES <= len(self._data):
                self._changed.notify_all()
            return True

    def close(self, error: OSError | None = None) -> None:
        """Ends the stream. `iter_blocks` raises `error` after the bytes that are still buffered."""
        # An unfinished source is closed at exit, when a stopped daemon thread may hold the lock.
        if sys.is_finalizing():
            return
        with self._changed:
            self.is_closed, self._error = True, self._error or error
            self._changed.notify_all()

    def iter_blocks(self) -> Iterator[bytes]:
        """Yields all buffered bytes each time, and an empty block every 50 ms while idle."""
        is_closed = False
        while not is_closed:
            with self._changed:
                self._changed.wait_for(lambda: self._data or self.is_closed, POLL_SECONDS)
                data, self._data, is_closed = self._data, bytearray(), self.is_closed
                self._changed.notify_all()
            next_block_time = time.monotonic() + _MIN_BLOCK_INTERVAL_SECONDS
            yield bytes(data)
            if 0 < len(data) < _SMALL_BLOCK_BYTES and not is_closed:
                with self._changed:
                    self._changed.wait_for(self._is_ready, next_block_time - time.monotonic())
        if self._error:
            raise self._error

    def _is_ready(self) -> bool:
        return self.is_closed or len(self._data) >= _SMALL_BLOCK_BYTES
