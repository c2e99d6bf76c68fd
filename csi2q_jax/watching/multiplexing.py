"""Reads several sources at once, so that none of them can hold up or starve another."""

import contextlib
import dataclasses
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax.captures.capture import Capture, take_frames
from csi2q_jax.captures.clock import is_unix_time
from csi2q_jax.watching.buffers import POLL_SECONDS, Batch
from csi2q_jax.watching.sources import Source

_MAX_QUEUED_BATCHES = 2
_JOIN_TIMEOUT_SECONDS = 2


class SourceEnd(NamedTuple):
    """The last event of a source, with the `error` that ended it, if one did."""

    error: Exception | None


type Event = tuple[str, Batch | SourceEnd]
"""A source's name, and what the source has given."""


@dataclasses.dataclass(eq=False)
class _Channel:
    source: Source
    thread: threading.Thread | None = None
    items: deque[Batch | SourceEnd] = dataclasses.field(default_factory=deque)
    is_closed: bool = False


class Multiplexer:
    """Decodes each source in a thread of its own, at most a few batches ahead of the consumer.

    Live sources are read from construction on. Finished files are read from the first
    `poll_events` on, and their events have the same order in every run.

    Args:
        sources: Sources with distinct names.
    """

    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources, self._changed = sources, threading.Condition()
        self._channels = {source.name: _Channel(source) for source in sources}
        self._threads: list[threading.Thread] = []
        for channel in self._channels.values():
            if channel.source.is_live:
                self._start_reader(channel)

    @property
    def has_open_sources(self) -> bool:
        """Whether a source has neither given its `SourceEnd` nor been closed."""
        return bool(self._channels)

    def poll_events(self) -> list[Event]:
        """Waits up to 50 ms for events.

        Returns:
            At most one event of each source. Those of finished files cover the same period.
        """
        for channel in self._channels.values():
            if channel.thread is None:
                self._start_reader(channel)
        with self._changed:
            events = self._changed.wait_for(self._pop_events, POLL_SECONDS)
        for name, item in events:
            if isinstance(item, SourceEnd):
                del self._channels[name]
        return events

    def close_source(self, name: str) -> None:
        """Stops reading the source `name`, and discards its queued batches."""
        with self._changed:
            if channel := self._channels.pop(name, None):
                channel.is_closed = True
                self._changed.notify_all()

    def close(self) -> None:
        """Stops all readers. One that is blocked in a system call is left behind."""
        for name in list(self._channels):
            self.close_source(name)
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _start_reader(self, channel: _Channel) -> None:
        channel.thread = threading.Thread(target=self._read_source, args=[channel], daemon=True)
        self._threads.append(channel.thread)
        channel.thread.start()

    def _read_source(self, channel: _Channel) -> None:
        try:
            with contextlib.closing(channel.source.batches) as batches:
                for batch in batches:
                    if batch.part or batch.skipped:
                        self._push_item(channel, batch)
                    if channel.is_closed:
                        return
        except Exception as error:
            self._push_item(channel, SourceEnd(error))
        else:
            self._push_item(channel, SourceEnd(None))

    def _push_item(self, channel: _Channel, item: Batch | SourceEnd) -> None:
        """While this waits, a live source's bytes accumulate, so a backlog gives larger batches."""
        with self._changed:
            channel.items.append(item)
            self._changed.notify_all()
            self._changed.wait_for(
                lambda: len(channel.items) < _MAX_QUEUED_BATCHES or channel.is_closed
            )

    def _pop_events(self) -> list[Event]:
        channels = self._channels.values()
        events = [
            (x.source.name, self._pop_item(x)) for x in channels if x.source.is_live and x.items
        ]
        files = [channel for channel in channels if not channel.source.is_live]
        if files and all(channel.items for channel in files):
            events += self._pop_file_events(files)
        return events

    def _pop_item(self, channel: _Channel) -> Batch | SourceEnd:
        self._changed.notify_all()
        return channel.items.popleft()

    def _pop_file_events(self, files: Sequence[_Channel]) -> list[Event]:
        batches = []
        for channel in files:
            item = channel.items[0]
            if isinstance(item, SourceEnd) or not item.part:
                return [(channel.source.name, self._pop_item(channel))]
            batches.append((item, item.part))
        events: list[Event] = []
        counts = _count_aligned_frames([part for _, part in batches])
        for channel, (batch, part), count in zip(files, batches, counts, strict=True):
            if count == len(part):
                events.append((channel.source.name, self._pop_item(channel)))
            elif count:
                channel.items[0] = Batch(take_frames(part, slice(count, None)))
                first_batch = batch._replace(part=take_frames(part, slice(count)))
                events.append((channel.source.name, first_batch))
        return events


def _count_aligned_frames(parts: Sequence[Capture]) -> list[int]:
    """Returns how many frames of each part lie in the period that all cover. One is used up."""
    if not all(is_unix_time(part.time[0]) for part in parts):
        return [min(map(len, parts))] * len(parts)
    end_time = min(part.time.max() for part in parts)
    return [int(np.append(part.time > end_time, True).argmax()) for part in parts]
