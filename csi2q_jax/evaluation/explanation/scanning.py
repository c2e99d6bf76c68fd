"""Passes over a capture that count its addresses and select some frames, in bounded memory."""

import contextlib
import dataclasses
import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from csi2q_jax.captures.capture import Capture, concatenate_captures, take_frames
from csi2q_jax.captures.reading import iter_capture
from csi2q_jax.errors import InputError
from csi2q_jax.inference import compatibility, orientation
from csi2q_jax.watching.verdicts import Verdict

PLACEHOLDER_MAC = "00:00:00:00:00:00"
"""The address under which the frames of a capture without any addresses are tested."""
MAX_SAMPLE_FRAMES = 2000
_MAX_COUNTED_ADDRESSES = 10_000


class CaptureSource:
    """A capture that can be read several times, and gives the same frames even if its file grows.

    Args:
        capture: A file, or its frames.
        pinned_macs: Addresses that are counted exactly, however many others there are.

    Attributes:
        name: The capture's name, for messages.
        is_in_memory: Whether it was given as frames.
        receiver: The receiver type.
        frame_count: Number of frames that were read.
        addressed_count: Number of those that have an address or get one.
        counts: Number of frames by address. In a flood of addresses, the rarest are omitted.
        has_addresses: Whether any frame has an address. If none has, all get `PLACEHOLDER_MAC`.
        skipped: Number of frames that the reader skipped, by reason.
        read_error: The message of the error that ended the file early, if there was one.

    Raises:
        InputError: The file is not a regular file, or has no readable frame.
    """

    def __init__(self, capture: Capture | str | os.PathLike[str], pinned_macs: Collection[str]):
        self._capture, self.is_in_memory = capture, isinstance(capture, Capture)
        self.name = "The capture" if isinstance(capture, Capture) else os.fspath(capture)
        if not self.is_in_memory:
            _require_regular_file(self.name)
        self.receiver, self.frame_count, self.read_error = "", 0, ""
        self.counts: Counter[str] = Counter()
        self.skipped: Counter[str] = Counter()
        try:
            for part in self._read_parts():
                self._count_frames(part, {"", *pinned_macs})
        except InputError as error:
            if not self.frame_count:
                raise
            self.read_error = str(error)
        if not self.frame_count:
            raise InputError(f"{self.name}: has no frames. Give a capture with at least one.")
        unaddressed_count = self.counts.pop("", 0)
        self.has_addresses = bool(self.counts)
        if self.has_addresses:
            self.skipped["no transmitter address"] += unaddressed_count
        else:
            self.counts[PLACEHOLDER_MAC] = unaddressed_count
        self.addressed_count = self.frame_count - self.has_addresses * unaddressed_count

    def __iter__(self) -> Iterator[Capture]:
        remaining_count = self.frame_count
        for part in self._read_parts():
            part = take_frames(part, slice(remaining_count))
            if not self.has_addresses:
                part = dataclasses.replace(part, mac=np.full(len(part), PLACEHOLDER_MAC))
            yield part
            if not (remaining_count := remaining_count - len(part)):
                return
        raise InputError(f"{self.name}: was truncated while it was read. Explain a copy of it.")

    def _read_parts(self) -> Iterable[Capture]:
        return [self._capture] if isinstance(self._capture, Capture) else iter_capture(self.name)

    def _count_frames(self, part: Capture, pinned_macs: set[str]) -> None:
        self.receiver = part.receiver
        self.frame_count += len(part)
        self.skipped.update(part.skipped)
        self.counts.update(part.mac.tolist())
        if len(self.counts) > 2 * _MAX_COUNTED_ADDRESSES:
            retained = pinned_macs.union(dict(self.counts.most_common(_MAX_COUNTED_ADDRESSES)))
            self.counts = Counter({mac: n for mac, n in self.counts.items() if mac in retained})


class SelectedFrames(NamedTuple):
    """Some frames of one address.

    Attributes:
        frames: The frames.
        indices: Their indices in the capture.
    """

    frames: Capture
    indices: Int[np.ndarray, " frames"]


def select_frames(
    parts: Iterable[Capture], verdicts: Iterable[Verdict], counts: Mapping[str, int]
) -> dict[str, tuple[SelectedFrames, SelectedFrames]]:
    """Collects the frames that explain verdicts.

    Args:
        parts: The consecutive parts of the capture.
        verdicts: One for each address of interest.
        counts: Number of frames by address.

    Returns:
        By address, the frames in its verdict's range, and at most `MAX_SAMPLE_FRAMES` evenly
        spaced ones from the whole capture.
    """
    ranges = {x.mac: (x.first_frame, x.last_frame) for x in verdicts}
    pieces: dict[str, tuple[list[SelectedFrames], ...]] = {mac: ([], []) for mac in ranges}
    offset, seen_counts = 0, Counter[str]()
    for part in parts:
        for mac, (first, last) in ranges.items():
            rows = np.flatnonzero(part.mac == mac)
            stride = -(-counts[mac] // MAX_SAMPLE_FRAMES)
            sample_rows = rows[-seen_counts[mac] % stride :: stride]
            seen_counts[mac] += len(rows)
            bounds = np.searchsorted(offset + rows, [first, last + 1])
            for selected, group in zip(
                (rows[slice(*bounds)], sample_rows), pieces[mac], strict=True
            ):
                if len(selected) or not group:
                    group.append(SelectedFrames(take_frames(part, selected), offset + selected))
        offset += len(part)
    return {mac: (_join_pieces(x[0]), _join_pieces(x[1])) for mac, x in pieces.items()}


@contextlib.contextmanager
def collect_compatibility_warnings() -> Iterator[list[str]]:
    """Yields the warnings of `CompatibilityFilter`, which are not logged during the block."""
    messages: list[str] = []

    def collect_warning(record: logging.LogRecord) -> bool:
        messages.append(record.getMessage())
        return False

    with contextlib.ExitStack() as stack:
        for module in (compatibility, orientation):
            logger = logging.getLogger(module.__name__)
            logger.addFilter(collect_warning)
            stack.callback(logger.removeFilter, collect_warning)
        yield messages


def _require_regular_file(name: str) -> None:
    path = Path(name)
    if name == "-" or (path.exists() and not path.is_file() and not path.is_dir()):
        raise InputError(
            f"{name}: is a stream, and an explanation reads its capture several times. Save the "
            "frames to a file first."
        )


def _join_pieces(pieces: list[SelectedFrames]) -> SelectedFrames:
    frames, indices = zip(*pieces, strict=True)
    return SelectedFrames(concatenate_captures(frames), np.concatenate(indices))
