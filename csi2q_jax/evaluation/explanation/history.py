"""The verdicts on one address over a capture of any length, in bounded memory."""

from collections import Counter

from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.watching.verdicts import IMPOSTOR, Verdict

MAX_TIMELINE_LENGTH = 1000
MAX_CHANGE_COUNT = 12


class VerdictHistory:
    """Accumulates the verdicts of all tests of one address.

    Args:
        first: The address's first verdict.

    Attributes:
        latest: The last verdict.
        counts: Number of verdicts by their `verdict` and `reason`.
        changes: The first `MAX_CHANGE_COUNT` verdicts that differ from their predecessor's.
        change_count: Number of all such verdicts.
        first_alert: The first impostor verdict, if there is one.
        timeline: At most `MAX_TIMELINE_LENGTH` verdicts, each the worst of `stride` in a row.
        stride: A power of 2.
    """

    def __init__(self, first: Verdict) -> None:
        self.latest = first
        self.counts: Counter[tuple[str, str]] = Counter()
        self.changes: list[Verdict] = []
        self.change_count = 0
        self.first_alert: Verdict | None = None
        self.timeline: list[Verdict] = []
        self.stride = 1
        self._peaks: dict[str, Verdict] = {}
        self.add_verdict(first)

    @property
    def decisive(self) -> Verdict:
        """The highest-scoring alert of the most frequent reason, or else the last verdict."""
        if not self._peaks:
            return self.latest
        return self._peaks[max(self._peaks, key=lambda reason: self.counts[IMPOSTOR, reason])]

    def add_verdict(self, verdict: Verdict) -> None:
        """Records the address's next `verdict`."""
        if verdict.verdict != (self.latest.verdict if self.counts else UNKNOWN):
            self.change_count += 1
            if len(self.changes) < MAX_CHANGE_COUNT:
                self.changes.append(verdict)
        if verdict.verdict == IMPOSTOR and verdict.reason != "recent_alert":
            self.first_alert = self.first_alert or verdict
            peak = self._peaks.get(verdict.reason, verdict)
            self._peaks[verdict.reason] = max(peak, verdict, key=_rank_verdict)
        if self.counts.total() % self.stride:
            self.timeline[-1] = max(self.timeline[-1], verdict, key=_rank_verdict)
        else:
            if len(self.timeline) == MAX_TIMELINE_LENGTH:
                pairs = zip(self.timeline[::2], self.timeline[1::2], strict=True)
                self.timeline = [max(pair, key=_rank_verdict) for pair in pairs]
                self.stride *= 2
            self.timeline.append(verdict)
        self.counts[verdict.verdict, verdict.reason] += 1
        self.latest = verdict


def _rank_verdict(verdict: Verdict) -> tuple[bool, float]:
    return verdict.verdict == IMPOSTOR, verdict.score or 0
