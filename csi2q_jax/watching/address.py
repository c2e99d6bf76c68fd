"""The state of one MAC address over all sources, and its conversion to a `Verdict`."""

import dataclasses
import datetime
import functools
import math
from typing import NamedTuple

from csi2q_jax.captures.channels import convert_mhz_to_channel
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.watching.assessment import Assessment, assess_evidence, withdraw_verdict
from csi2q_jax.watching.fusion import Evidence, fuse_evidence
from csi2q_jax.watching.scales import ClaimScale
from csi2q_jax.watching.tracker import STRIDE, Observation
from csi2q_jax.watching.verdicts import SourceEvidence, Verdict

# A source's evidence is stale once the others have received this many usable frames each, or their
# windows are this far apart. It must not vouch for a transmitter that it has not received.
_MAX_LAG_FRAMES, _MAX_GAP_SECONDS = 200, 60
_MAX_MARGIN = 20


class Contribution(NamedTuple):
    """The latest test of an address at one source.

    Attributes:
        source: The source's name.
        scale: The calibration of its model.
        observation: The window.
        evidence: What it shows; None if it has no usable frame.
        wall_time: The Unix time of its latest frame.
        common_time: That frame's time on a clock that all sources share; NaN if there is none.
    """

    source: str
    scale: ClaimScale
    observation: Observation
    evidence: Evidence | None
    wall_time: float
    common_time: float

    @property
    def start_time(self) -> float:
        """The common time of the window's first frame."""
        return self.common_time - abs(self.observation.time - self.observation.start_time)


@dataclasses.dataclass(slots=True)
class Address:
    """One MAC address.

    Attributes:
        mac: The address.
        device: The device that it belongs to, or "unknown".
        frame_count: Number of its frames that tests have covered.
        assessment: The state of its sequential test.
        reported: The last verdict that was reported, in this run or an earlier one.
        latest: The latest contribution of any source.
    """

    mac: str
    device: str
    frame_count: int = 0
    assessment: Assessment = dataclasses.field(default_factory=Assessment)
    reported: Verdict | None = None
    latest: Contribution | None = None
    _usable_count: int = 0
    # By source, the contribution, its evidence, and `_usable_count` when it was made.
    _current: dict[str, tuple[Contribution, Evidence, int]] = dataclasses.field(
        default_factory=dict
    )
    _fused: Evidence | None = None
    # By source, the time on its own clock of the last report, or of its first test after that.
    _report_times: dict[str, float] = dataclasses.field(default_factory=dict)

    def add_contribution(self, contribution: Contribution) -> None:
        """Advances the address's test by the new `contribution` of one source."""
        source, _, observation, evidence, *_ = self.latest = contribution
        self.frame_count += observation.new_frame_count
        self._usable_count += observation.new_usable_count
        self._current.pop(source, None)
        if self._current:
            self._remove_stale_evidence(contribution)
        if evidence:
            self._current[source] = contribution, evidence, self._usable_count
        if not self._current:
            reason = "low_quality" if observation.is_supported else "unsupported_frames"
            self._fused, self.assessment = None, withdraw_verdict(self.assessment, reason)
            return
        self._fused = fuse_evidence(self.device, [x for _, x, _ in self._current.values()])
        new_frame_count = observation.new_usable_count / len(self._current)
        self.assessment = assess_evidence(
            self.assessment, self.device, self._fused, new_frame_count
        )

    def add_final_contribution(self, contribution: Contribution) -> None:
        """Adds a source's last `contribution`, or only counts its frames if they are stale."""
        source, _, observation, *_ = contribution
        if not self.latest or self.latest.source == source:
            is_stale = False
        elif self.latest.common_time - contribution.common_time > _MAX_GAP_SECONDS:
            is_stale = True
        else:
            # A window that has dropped out does not return for less than a stride of new frames.
            is_retest = observation.new_usable_count < min(observation.window_length, STRIDE)
            is_stale = is_retest and source not in self._current
        if is_stale:
            self.frame_count += observation.new_frame_count
        else:
            self.add_contribution(contribution)

    def report_verdict(self) -> Verdict | None:
        """Returns the current verdict, and records that it is reported."""
        self.reported = self.build_verdict()
        # The latest tests of the other sources can be much older than this report.
        self._report_times = {x.source: x.observation.time for x in filter(None, [self.latest])}
        return self.reported

    def measure_time_since_report(self) -> float:
        """Returns the seconds from the last report to `latest`; infinity after a restart."""
        if self.latest is None or self.reported is None:
            return 0
        if not self._report_times:
            return math.inf
        time = self.latest.observation.time
        return abs(time - self._report_times.setdefault(self.latest.source, time))

    def build_verdict(self) -> Verdict | None:
        """Returns the current verdict; `reported` if the address has had no test in this run."""
        if self.latest is None:
            return self.reported
        fused, assessment = self._fused, self.assessment
        contributions = self._list_contributions()
        sources = tuple(map(_describe_contribution, contributions))
        rejecting = {x.source for x in contributions if x.evidence and x.evidence.can_reject}
        decisive = max(sources, key=lambda x: (x.source in rejecting, x.score or 0))
        rates = [
            x.scale.estimate_false_alert_rate(x.observation.window_length) for x in contributions
        ]
        wall_time = datetime.datetime.fromtimestamp(self.latest.wall_time, datetime.UTC)
        return Verdict(
            time=self.latest.observation.time,
            mac=self.mac,
            device=self.device,
            verdict=assessment.verdict,
            score=_convert_to_score(fused.margin) if fused else None,
            frames=self.frame_count,
            looks_like=fused.suspects.accepted_device if fused else UNKNOWN,
            alerts=assessment.alert_count,
            reason=assessment.reason,
            nearest_device=fused.suspects.nearest_device if fused else UNKNOWN,
            threshold=math.exp(assessment.alert_margin),
            genuine_threshold=_compute_genuine_threshold(fused) if fused else None,
            expected_false_alert_rate=round(min(sum(filter(None, rates)), 1), 5) or None,
            source=decisive.source,
            first_frame=decisive.first_frame,
            last_frame=decisive.last_frame,
            rssi_dbm=decisive.rssi_dbm,
            channel=decisive.channel,
            wall_time=wall_time.isoformat(timespec="milliseconds"),
            sources=sources,
        )

    def _list_contributions(self) -> list[Contribution]:
        return sorted(x for x, _, _ in self._current.values()) or [*filter(None, [self.latest])]

    def _remove_stale_evidence(self, newest: Contribution) -> None:
        min_count = self._usable_count - _MAX_LAG_FRAMES * len(self._current)
        start, end = newest.start_time - _MAX_GAP_SECONDS, newest.common_time + _MAX_GAP_SECONDS
        for source, (other, _, count) in [*self._current.items()]:
            # Without a common clock the times are NaN, so only the count applies.
            if count < min_count or other.common_time < start or other.start_time > end:
                del self._current[source]


def _describe_contribution(contribution: Contribution) -> SourceEvidence:
    observation, evidence = contribution.observation, contribution.evidence
    has_rssi, frequency = (
        evidence and math.isfinite(evidence.window.rssi_dbm),
        observation.frequency_mhz,
    )
    return SourceEvidence(
        source=contribution.source,
        first_frame=observation.first_frame,
        last_frame=observation.last_frame,
        frames=observation.window_length,
        score=_convert_to_score(evidence.margin) if evidence else None,
        rssi_dbm=evidence.window.rssi_dbm if evidence and has_rssi else None,
        channel=_get_channel(frequency) if math.isfinite(frequency) else None,
    )


@functools.lru_cache
def _get_channel(frequency_mhz: float) -> int | None:
    channel = float(convert_mhz_to_channel(frequency_mhz))
    return int(channel) if math.isfinite(channel) else None


def _compute_genuine_threshold(evidence: Evidence) -> float | None:
    window, margin = evidence.window, evidence.margin
    # A score above 1 can belong to the worst frames or to one source of an accepted window.
    margin = margin if margin <= 0 else min(window.margin, window.drift_margin)
    return _convert_to_score(min(margin - window.acceptance_margin, 0))


def _convert_to_score(margin: float) -> float | None:
    return None if math.isnan(margin) else math.exp(min(margin, _MAX_MARGIN))
