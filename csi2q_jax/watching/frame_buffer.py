"""The recent frames of the enrolled addresses at one source, in bounded memory."""

from collections.abc import Iterable

import numpy as np

from csi2q_jax.captures.capture import Capture, concatenate_captures, take_frames
from csi2q_jax.utils.grouping import group_indices

# A window has 100 usable frames and any unusable ones between them, and the watcher can lag by the
# 256 frames from which it infers the component order.
MAX_FRAMES_PER_ADDRESS = 512
# Small parts are only listed until they add up to this many frames, which amortizes NumPy's calls.
_MIN_COMPACTION_FRAMES = 2048


class FrameBuffer:
    """Keeps the latest part whole, and each enrolled address's latest frames before it.

    Args:
        macs: The enrolled addresses.
    """

    def __init__(self, macs: Iterable[str]) -> None:
        self._macs = np.array(sorted(macs), "U17")
        # Together, the parts hold the frames at `_indices`, and then `_pending_count` newer ones.
        self._parts: list[Capture] = []
        self._indices = np.zeros(0, int)
        self._pending_count = self._frame_count = 0

    def add_frames(self, part: Capture) -> None:
        """Appends `part`, the source's next frames."""
        if not len(part):
            return
        if self._parts and _get_origin(self._parts[-1]) != _get_origin(part):
            # A followed file was replaced by one that cannot share a capture with it.
            self._parts, self._indices, self._pending_count = [], self._indices[:0], 0
        if self._pending_count >= max(_MIN_COMPACTION_FRAMES, len(self._indices)):
            self._discard_old_frames()
        self._parts.append(part)
        self._pending_count += len(part)
        self._frame_count += len(part)

    def select_frames(self, mac: str, first_frame: int, last_frame: int) -> Capture | None:
        """Looks up a window.

        Args:
            mac: An enrolled address.
            first_frame: The index of the window's first frame among all frames of the source.
            last_frame: The index of its last frame.

        Returns:
            The frames of `mac` in that range that are still buffered, or None if there are none.
        """
        if not self._parts:
            return None
        capture, indices = self._join_parts()
        start, stop = np.searchsorted(indices, [first_frame, last_frame + 1])
        rows = start + np.flatnonzero(capture.mac[start:stop] == mac)
        return take_frames(capture, rows) if len(rows) else None

    def _join_parts(self) -> tuple[Capture, np.ndarray]:
        self._parts = [concatenate_captures(self._parts)]
        pending = np.arange(self._frame_count - self._pending_count, self._frame_count)
        return self._parts[0], np.concatenate([self._indices, pending])

    def _discard_old_frames(self) -> None:
        capture, indices = self._join_parts()
        positions = np.searchsorted(self._macs, capture.mac)
        enrolled = np.flatnonzero(np.append(self._macs, "-")[positions] == capture.mac)
        groups = group_indices(positions[enrolled])
        rows = enrolled[np.sort(np.concatenate([x[-MAX_FRAMES_PER_ADDRESS:] for x in groups]))]
        self._parts = [take_frames(capture, rows)] if len(rows) else []
        self._indices, self._pending_count = indices[rows], 0


def _get_origin(capture: Capture) -> tuple[str, str]:
    return capture.receiver, capture.component_order
