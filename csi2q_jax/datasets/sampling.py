"""Bounded samples of data that is too large for memory, drawn in one pass.

A sample consists of runs of one transmitter's consecutive frames, since calibration scores windows.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures import Capture, iter_capture, read_capture
from csi2q_jax.captures.capture import concatenate_captures, take_frames
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.utils.grouping import encode_labels, factorize_labels, group_indices

if TYPE_CHECKING:
    from jaxtyping import Bool, Float

SAMPLING_REASON = (
    "over the limit of data.max_examples, which bounds memory. Runs of frames from all parts of "
    "every capture are used; set data.max_examples=0 to use every frame"
)
# The longest calibrated window.
_RUN_LENGTH = 100
# For any threshold, the integers whose multiples of this have a smaller fraction are evenly spread.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
# A sample grows by this factor between two reductions, each of which copies it.
_GROWTH_FACTOR = 1.5
_MAX_WHOLE_FILE_BYTES = 2**24


class _PrioritySample[Part]:
    """Keeps the frames with the smallest keys, and all those with the key 0.

    Args:
        max_examples: Limit on the frames times their antennas.
        take: Selects frames of a part by a mask.
    """

    def __init__(self, max_examples: int, take: Callable[[Part, np.ndarray], Part]) -> None:
        self._max_examples, self._take = max_examples, take
        self._entries: list[tuple[Part, Float[np.ndarray, " frames"], int]] = []
        self._key_limit, self._example_count, self._reduced_count = math.inf, 0, max_examples
        self.dropped_count = 0

    def add_part(self, part: Part, keys: Float[np.ndarray, " frames"], antenna_count: int) -> None:
        """Adds frames with their nonnegative `keys`."""
        self._entries.append(self._apply_limit(part, keys, antenna_count))
        if self._example_count > _GROWTH_FACTOR * self._reduced_count:
            self._reduce_sample()

    def collect_parts(self) -> list[Part]:
        """Returns what remains of each part. The sample does not depend on their order."""
        if self._example_count > self._max_examples:
            self._reduce_sample()
        return [part for part, _, _ in self._entries]

    def _reduce_sample(self) -> None:
        keys = np.concatenate([keys.repeat(count) for _, keys, count in self._entries])
        self._key_limit = np.partition(keys, self._max_examples)[self._max_examples]
        self._example_count = 0
        for index, entry in enumerate(self._entries):
            self._entries[index] = self._apply_limit(*entry)
        self._reduced_count = max(self._example_count, self._max_examples)

    def _apply_limit(self, part: Part, keys: np.ndarray, antenna_count: int) -> tuple:
        is_kept: Bool[np.ndarray, " frames"] = (keys < self._key_limit) | (keys == 0)
        if not is_kept.all():
            part, keys = self._take(part, is_kept), keys[is_kept]
        self.dropped_count += len(is_kept) - len(keys)
        self._example_count += antenna_count * len(keys)
        return part, keys, antenna_count


class DirectorySample(_PrioritySample[Frames]):
    """Keeps equally many runs of each device in each capture, or all, and at least one.

    Args:
        max_examples: Limit on the frames times their antennas; 0 is no limit.
    """

    def __init__(self, max_examples: int) -> None:
        super().__init__(max_examples, Frames.__getitem__)

    def add_capture(self, frames: Frames) -> None:
        """Adds the labeled `frames` of one capture."""
        keys = np.zeros(len(frames), np.float32)
        for rows in group_indices(encode_labels(frames.device)) if self._max_examples else ():
            runs = np.arange(len(rows)) // _RUN_LENGTH
            ranks = _spread_runs(np.arange(runs[-1] + 1)).argsort().argsort()
            keys[rows] = ranks[runs]
        # Without a limit, no frame counts.
        self.add_part(frames, keys, frames.samples.shape[1] if self._max_examples else 0)


def read_capture_sample(path: Path, max_examples: int) -> Capture:
    """Reads a capture, and keeps the same fraction of each transmitter's runs if it is too large.

    Args:
        path: The file.
        max_examples: Limit on the frames times their antennas; 0 is no limit.

    Returns:
        The capture, whose `skipped` counts the frames that are not in the sample.

    Raises:
        InputError: As for `read_capture`.
    """
    if not max_examples or not path.is_file() or path.stat().st_size < _MAX_WHOLE_FILE_BYTES:
        return read_capture(path)
    sample = _PrioritySample(max_examples, take_frames)
    frame_counts: Counter[str] = Counter()
    skipped: Counter[str] = Counter()
    for part in iter_capture(path):
        macs, mac_indices = factorize_labels(part.mac)
        indices = np.zeros(len(part), int)
        for mac, rows in zip(macs.tolist(), group_indices(mac_indices), strict=True):
            indices[rows] = frame_counts[mac] + np.arange(len(rows))
            frame_counts[mac] += len(rows)
        skipped.update(part.skipped)
        sample.add_part(part, _spread_runs(indices // _RUN_LENGTH), part.csi.shape[1])
    capture = concatenate_captures(filter(len, sample.collect_parts()))
    skipped[SAMPLING_REASON] = sample.dropped_count
    return dataclasses.replace(capture, skipped=dict(+skipped))


def _spread_runs(run_indices: np.ndarray) -> Float[np.ndarray, " runs"]:
    return run_indices * _GOLDEN_RATIO % 1
