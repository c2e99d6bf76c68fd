"""The sequential decision on one MAC address, as a pure function of its evidence."""

import math
from typing import NamedTuple

from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.openset.sequential import MAX_WINDOW_LENGTH, MIN_FRAMES_TO_CONFIRM
from csi2q_jax.watching.fusion import Evidence
from csi2q_jax.watching.tracker import STRIDE
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR

# Hysteresis: an alert holds until this many frames have been tested without a rejection.
_ALERT_HOLD_FRAMES = 96
# An address that has had no verdict for this many usable frames is reported as unverifiable.
_UNVERIFIABLE_FRAMES = 300
# With fewer, noise would hide the difference between two units of one model.
_MIN_EFFECTIVE_FRAMES = 30
# A long stream has many chances of a brief excursion. So the sum of consecutive margins that raises
# an alert grows with the logarithm of its length, up to a limit.
_YOUNG_FRAMES, _EXCESS_SLOPE, _MAX_EXCESS = 50, 0.6, 2.5


class Assessment(NamedTuple):
    """The part of an address's state that its evidence determines.

    Attributes:
        verdict: See `Verdict`.
        reason: See `Verdict`.
        alert_count: See `Verdict.alerts`.
        alert_margin: The logarithm of `Verdict.threshold`.
        excess: The cumulative sum of recent margins, which is never negative.
        frames_since_rejection: Usable frames per source since the latest rejection.
        frames_since_verdict: The same since the latest "genuine" or "impostor" verdict.
        usable_count: The same in total.
    """

    verdict: str = UNKNOWN
    reason: str = "too_few_frames"
    alert_count: int = 0
    alert_margin: float = 0
    excess: float = 0
    frames_since_rejection: float = _ALERT_HOLD_FRAMES
    frames_since_verdict: float = 0
    usable_count: float = 0


def assess_evidence(
    previous: Assessment, device: str, evidence: Evidence, new_frame_count: float
) -> Assessment:
    """Advances the sequential test of one address.

    Args:
        previous: The assessment before this evidence.
        device: The device that the address belongs to, or "unknown".
        evidence: What its recent frames show.
        new_frame_count: Number of usable frames per source since the previous evidence.

    Returns:
        The new assessment.
    """
    window = evidence.window
    has_enough_frames = (
        evidence.window_length >= MIN_FRAMES_TO_CONFIRM
        and window.effective_frame_count >= _MIN_EFFECTIVE_FRAMES
    )
    is_match = has_enough_frames and not evidence.is_weak and window.accepted_device != UNKNOWN
    if device == UNKNOWN:
        is_recognized = is_match and window.is_confirmed
        return Assessment(reason="recognized" if is_recognized else "not_enrolled")
    usable_count = previous.usable_count + new_frame_count
    alert_margin, excess = _update_excess(previous, evidence, new_frame_count)
    since_rejection = previous.frames_since_rejection + new_frame_count
    since_verdict = previous.frames_since_verdict + new_frame_count
    alert_count, verdict = previous.alert_count, UNKNOWN
    if evidence.can_reject and evidence.margin > alert_margin:
        verdict, reason = IMPOSTOR, "mixed_transmitters" if evidence.is_mixture else "mismatch"
        alert_count += previous.verdict != IMPOSTOR
        since_rejection = since_verdict = 0
    elif previous.verdict == IMPOSTOR and (
        evidence.is_weak or since_rejection < _ALERT_HOLD_FRAMES
    ):
        verdict, reason = IMPOSTOR, "recent_alert"
        since_rejection *= not evidence.is_weak
    elif (
        is_match
        and window.accepted_device == device
        and evidence.margin <= 0
        and (window.is_confirmed or previous.verdict == GENUINE)
    ):
        verdict, reason, since_verdict = GENUINE, "match", 0
    elif evidence.is_weak or (
        evidence.window_length == MAX_WINDOW_LENGTH and not has_enough_frames
    ):
        reason = "low_quality"
    elif not has_enough_frames:
        reason = "too_few_frames"
    else:
        reason = "inconclusive" if since_verdict < _UNVERIFIABLE_FRAMES else "unverifiable"
    return Assessment(
        verdict,
        reason,
        alert_count,
        alert_margin,
        excess,
        since_rejection,
        since_verdict,
        usable_count,
    )


def withdraw_verdict(previous: Assessment, reason: str) -> Assessment:
    """Returns the assessment after a window of frames that cannot be tested. An alert stands."""
    if previous.verdict == IMPOSTOR:
        return previous._replace(reason="recent_alert")
    return previous._replace(verdict=UNKNOWN, reason=reason)


def _update_excess(
    previous: Assessment, evidence: Evidence, new_frame_count: float
) -> tuple[float, float]:
    """Returns the margin that raises an alert, and the new sum of Page's CUSUM test."""
    limit = min(
        _EXCESS_SLOPE * math.log(max(previous.usable_count / _YOUNG_FRAMES, 1)), _MAX_EXCESS
    )
    alert_margin = 0 if previous.verdict == IMPOSTOR else max(limit - previous.excess, 0)
    if not evidence.can_reject or math.isnan(evidence.margin):
        return alert_margin, previous.excess
    excess = previous.excess + evidence.margin * new_frame_count / STRIDE
    return alert_margin, min(max(excess, 0), limit)
