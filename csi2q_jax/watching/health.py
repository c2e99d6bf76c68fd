"""The condition of each source and output. A change is logged once, not at every attempt."""

import dataclasses
import logging
from collections import Counter
from collections.abc import Mapping

_log = logging.getLogger(__name__)
_MAX_REMINDER_SECONDS = 3600
# Some reasons quote a value from the input, such as an unknown chip code.
_MAX_REASON_COUNT = 32


@dataclasses.dataclass
class SourceHealth:
    """What one source has given. Times are readings of `time.monotonic`.

    Attributes:
        name: The source's name.
        is_live: False for a finished file, which is never reported as silent.
        last_frame_time: When its latest frame arrived, or when watching began.
        is_up: Whether it is still being read.
        frame_count: The number of frames that were decoded.
        skipped: The number of frames and datagrams that were not, by reason.
        reported_silence: The seconds of silence at the latest warning; 0 after a frame.
    """

    name: str
    is_live: bool
    last_frame_time: float
    is_up: bool = True
    frame_count: int = 0
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    reported_silence: float = 0

    def record_frames(self, frame_count: int, now: float) -> None:
        """Counts frames that arrived at `now`, and logs the end of a reported silence."""
        if self.reported_silence:
            seconds = round(now - self.last_frame_time)
            _log.warning("%s has resumed after %s s without a frame.", self.name, f"{seconds:,}")
        self.frame_count += frame_count
        self.last_frame_time, self.reported_silence = now, 0

    def record_skipped(self, skipped: Mapping[str, int]) -> None:
        """Adds counts by reason to `self.skipped`, which keeps a bounded number of reasons."""
        for reason, count in skipped.items():
            is_within_limit = reason in self.skipped or len(self.skipped) < _MAX_REASON_COUNT
            self.skipped[reason if is_within_limit else "other reasons"] += count

    def report_silence(self, now: float, timeout: float) -> None:
        """Warns after `timeout` seconds of silence, then whenever it has doubled, up to hourly."""
        silence, reported = now - self.last_frame_time, self.reported_silence
        is_due = silence >= max(timeout, reported + min(reported, _MAX_REMINDER_SECONDS))
        if is_due and self.is_live and self.is_up:
            self.reported_silence = silence
            _log.warning(
                "%s is silent: no frame for %s s. Check the sensor and its channel.",
                self.name,
                f"{round(silence):,}",
            )


@dataclasses.dataclass
class OutputHealth:
    """Whether an output other than standard output works.

    Attributes:
        name: The output's name in messages and metrics.
        is_up: Whether its latest operation succeeded.
    """

    name: str
    is_up: bool = True

    def record_failure(self, message: str) -> None:
        """Logs `message` as an error, unless the output was failing already."""
        was_up, self.is_up = self.is_up, False
        if was_up:
            _log.error("%s", message)

    def record_success(self) -> None:
        """Logs the recovery, if the output was failing."""
        was_up, self.is_up = self.is_up, True
        if not was_up:
            _log.warning("The %s output works again.", self.name)
