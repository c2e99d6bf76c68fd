"""Continues a receiver's relative clock across wraparounds and reboots."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Float64, Real

COUNTER_PERIOD = 1 << 32
"""The period of a 32-bit counter, which is 72 minutes if it counts microseconds."""

UNIX_TIME_RANGE = (1e9, 4e9)
"""Seconds from 2001 to 2096 are Unix times. Others count from the receiver's boot."""

# A step back is a wraparound only if it implies a gap between frames that is at most this long,
# or no longer than an earlier gap.
_MAX_WRAPAROUND_GAP_SECONDS = 300.0


def is_unix_time(seconds: float) -> bool:
    """Returns whether `seconds` lies in `UNIX_TIME_RANGE`."""
    return bool(UNIX_TIME_RANGE[0] <= seconds <= UNIX_TIME_RANGE[1])


class RelativeClock:
    """The state of one stream's clock, from one batch of frames to the next.

    Args:
        max_reordering_seconds: A step back of at most this much means that frames were logged out
            of order. A larger one is a wraparound or a reboot.
    """

    def __init__(self, max_reordering_seconds: float = 10.0) -> None:
        self._max_reordering_seconds = max_reordering_seconds
        self._last_seconds = np.nan
        self._max_gap_seconds = _MAX_WRAPAROUND_GAP_SECONDS
        self._offset_seconds = 0.0

    def convert_to_seconds(
        self,
        ticks: Real[np.ndarray, " frames"],
        ticks_per_second: float = 1e6,
        period: float = COUNTER_PERIOD,
    ) -> Float64[np.ndarray, " frames"]:
        """Converts the next timestamps.

        Args:
            ticks: Finite counter values in file order, signed or unsigned.
            ticks_per_second: The counter's frequency.
            period: The value at which the counter wraps around.

        Returns:
            Seconds. After a reboot, the new uptime is added to the time of the last frame.
        """
        seconds = np.where(ticks < 0, ticks + period, ticks) / ticks_per_second
        if not len(seconds):
            return seconds
        previous = np.concatenate([[self._last_seconds], seconds[:-1]])
        is_reset = previous - seconds > self._max_reordering_seconds
        max_gaps = np.maximum.accumulate(np.fmax(seconds - previous, self._max_gap_seconds))
        period_seconds = period / ticks_per_second
        gaps = seconds[is_reset] + period_seconds - previous[is_reset]
        is_wraparound = (gaps >= 0) & (gaps <= max_gaps[is_reset])
        increments = np.where(is_wraparound, period_seconds, previous[is_reset])
        offsets = np.concatenate([[self._offset_seconds], increments]).cumsum()
        self._last_seconds, self._offset_seconds = float(seconds[-1]), float(offsets[-1])
        self._max_gap_seconds = float(max_gaps[-1])
        return np.asarray(seconds + offsets[is_reset.cumsum()])
