"""The plain statement of what follows from the verdicts on a capture."""

import datetime
import math
from collections.abc import Iterator

import numpy as np

from csi2q_jax.captures.clock import UNIX_TIME_RANGE
from csi2q_jax.evaluation.explanation.analysis import LASTING_REASONS, AddressDetails, Explanation
from csi2q_jax.evaluation.explanation.windows import WindowAnalysis
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.openset.sequential import MAX_WINDOW_LENGTH, MIN_FRAMES_TO_CONFIRM
from csi2q_jax.reporting.labels import format_score
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict

_CONCLUSIONS = {
    "match": "Genuine: {frames} match {device}.",
    "mismatch": "Impostor: {frames} do not match {device}.",
    "mixed_transmitters": "Impostor: some of {frames} do not match {device}.",
    "too_few_frames": "No verdict: {frames} are too few to verify {device}.",
    "inconclusive": "No verdict: {frames} neither confirm nor rule out {device}.",
    "unverifiable": "Unverifiable: {frames} neither confirm nor rule out {device}.",
    "low_quality": "No verdict: {frames} are too noisy or too weak to verify {device}.",
    "unsupported_frames": "No verdict: {frames} have a band or bandwidth that the model lacks.",
}
_DRIFT_OR_SIMILAR = (
    "Either {device} has drifted, or a similar radio sent some or all of the frames."
)
_ADVICE = {
    "match": "This test can miss a similar unit of the same model, a radio that forges the "
    "waveform, and a minority of foreign frames.",
    "mismatch": "Check whether {device} was on and transmitting at this time, and whether it, its "
    "firmware or the receiver was replaced. If the frames are its own, enroll it again from them.",
    "mixed_transmitters": "Switch {device} off and capture again: frames that still arrive under "
    "its address come from another radio. A device that alternates between antennas or transmit "
    "modes can cause this alert too.",
    "too_few_frames": f"A confirmation needs at least {MIN_FRAMES_TO_CONFIRM} usable frames, and "
    "more if they are weak. Capture for longer, or ping the device to make it transmit.",
    "inconclusive": f"{_DRIFT_OR_SIMILAR} Capture for longer, or from another location.",
    "unverifiable": f"{_DRIFT_OR_SIMILAR} More frames like these will not decide it. Check the "
    "device by other means, and if the frames are its own, enroll it again from them.",
    "low_quality": "This says nothing about who sent them. Move the receiver closer, or look for "
    "interference. An attacker can send such frames on purpose, so investigate if this persists.",
    "unsupported_frames": "This says nothing about who sent them. Train a model on such frames. An "
    "attacker can send them on purpose, so investigate if the device should not use them.",
}


def format_conclusion(explanation: Explanation, mac: str) -> str:
    """Returns one sentence on the address `mac`, which must be in `explanation.details`."""
    history, window, *_ = explanation.details[mac]
    verdict = history.decisive
    frames = f"the frames from {mac}" if explanation.source.has_addresses else "the frames"
    if verdict.device != UNKNOWN:
        template = _CONCLUSIONS[_get_cause(verdict, window)]
        return template.format(frames=frames, device=verdict.device)
    prefix = "Not enrolled" if explanation.source.has_addresses else "No claimed identity"
    if window is None or verdict.reason in LASTING_REASONS:
        return f"{prefix}: {frames} cannot be tested."
    if verdict.reason == "recognized":
        return f"{prefix}: {frames} look like {verdict.looks_like}."
    if verdict.looks_like != UNKNOWN:
        return f"{prefix}: {frames} resemble {verdict.looks_like}, but the evidence is too weak."
    return f"{prefix}: {frames} match no enrolled device. The nearest is {verdict.nearest_device}."


def describe_address(explanation: Explanation, mac: str) -> list[str]:
    """Writes the statement on one address.

    Args:
        explanation: The capture's explanation.
        mac: An address in `explanation.details`.

    Returns:
        Paragraphs: the conclusion, the evidence, its reliability, and what to do.
    """
    details = explanation.details[mac]
    verdict = details.history.decisive
    if verdict.device == UNKNOWN:
        advice = _advise_on_unclaimed(explanation)
    else:
        advice = _ADVICE[_get_cause(verdict, details.window)].format(device=verdict.device)
    paragraphs = (
        format_conclusion(explanation, mac),
        " ".join([*_describe_course(details), *_describe_evidence(details)]),
        " ".join([*_describe_reliability(explanation, details), advice]),
    )
    return [paragraph for paragraph in paragraphs if paragraph]


def summarize_addresses(explanation: Explanation) -> str:
    """Returns one sentence that counts the addresses of `explanation` by their outcome."""
    verdicts = [x.decisive for x in explanation.histories.values()]
    claimed = [x.verdict for x in verdicts if x.device != UNKNOWN]
    if not claimed:
        return "No address in this capture is enrolled."
    outcomes = {IMPOSTOR: "with an alert", GENUINE: "genuine", UNKNOWN: "without a verdict"}
    counts = [f"{claimed.count(x):,} {text}" for x, text in outcomes.items() if x in claimed]
    return f"Enrolled addresses in this capture: {', '.join(counts)}."


def format_time(seconds: float) -> str:
    """Returns a time on a capture's clock, as a date if it is a Unix time."""
    if not UNIX_TIME_RANGE[0] < seconds < UNIX_TIME_RANGE[1]:
        return f"{seconds:,.2f} s"
    return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%d %H:%M:%S} UTC"


def format_count(count: int, noun: str) -> str:
    """Returns `count` with the singular or the regular plural of `noun`."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _get_cause(verdict: Verdict, window: WindowAnalysis | None) -> str:
    return "mixed_transmitters" if window and window.parts else verdict.reason


def _describe_course(details: AddressDetails) -> Iterator[str]:
    history = details.history
    latest, total = history.latest, history.counts.total()
    if latest.device == UNKNOWN:
        return
    counts = {
        verdict: sum(count for (x, _), count in history.counts.items() if x == verdict)
        for verdict in (IMPOSTOR, GENUINE)
    }
    if alert := history.first_alert:
        yield (
            f"The first alert came at {format_time(alert.time)}, after "
            f"{format_count(alert.frames, 'frame')} of {latest.frames:,}."
        )
        if history.changes[0].verdict == GENUINE:
            yield "The address had been genuine before."
        if latest.verdict != IMPOSTOR:
            yield (
                f"The alert stood in {counts[IMPOSTOR]:,} of {total:,} tests and then ended: the "
                f"last verdict is {latest.verdict}."
            )
    elif counts[GENUINE]:
        yield f"{counts[GENUINE]:,} of {total:,} tests were genuine, and none raised an alert."
        if 2 * counts[GENUINE] < total - history.counts[UNKNOWN, "too_few_frames"]:
            yield "Most gave no verdict, as happens with drift, noise or a similar second radio."
    else:
        yield f"{format_count(latest.frames, 'frame')} gave no confirmation and no alert."


def _describe_evidence(details: AddressDetails) -> Iterator[str]:
    verdict, window = details.history.decisive, details.window
    if not details.is_usable.all():
        fraction = format_score("rate", 1 - float(details.is_usable.mean()))
        yield f"{fraction} of the frames are unusable."
    if window is None or verdict.score is None:
        return
    subject = "highest" if verdict.verdict == IMPOSTOR else "last"
    accepted = verdict.genuine_threshold
    acceptance = (
        "" if accepted is None or window.parts else f"up to {accepted:.2f} is accepted, and "
    )
    yield (f"The {subject} score is {verdict.score:,.2f}, where {acceptance}above 1 is a mismatch.")
    if verdict.device == UNKNOWN:
        return
    if window.parts:
        fitting, suspect = window.parts
        count, suspect_count = (len(x.frame_indices) for x in (window.pooled, suspect))
        yield f"In that test of {count} frames, about {suspect_count} fit badly."
        if fitting.accepted_device == verdict.device:
            yield f"The others match {verdict.device}, so two radios probably share the address."
    match = window.suspect.accepted_device
    frames = "The frames that fit badly" if window.parts else "The frames"
    if match not in (UNKNOWN, verdict.device):
        yield f"{frames} look like the enrolled device {match}."
    elif verdict.verdict == IMPOSTOR and match == UNKNOWN:
        nearest = next(iter(window.suspect.mismatches))
        yield f"{frames} match no enrolled device." + (
            f" The nearest is still {nearest}, as it would be for another unit of the same model, "
            "or after a large drift."
            if nearest == verdict.device
            else f" The nearest is {nearest}."
        )


def _describe_reliability(explanation: Explanation, details: AddressDetails) -> Iterator[str]:
    verdict, about = details.history.decisive, explanation.model.card.about
    if verdict.verdict == IMPOSTOR:
        yield "An alert is a reason to investigate, and not proof."
        if rate := verdict.expected_false_alert_rate:
            yield (
                "By the model's calibration, a genuine device scores above 1 in up to "
                f"{math.ceil(1e4 * rate) / 100:g}% of its tests, and more often if it drifts."
            )
    is_accepted = verdict.verdict == GENUINE or verdict.device == UNKNOWN != verdict.looks_like
    far = about.get("expected", {}).get(str(MAX_WINDOW_LENGTH), {}).get("far")
    if is_accepted and far is not None:
        yield (
            f"The model expects to accept {format_score('far', far)} of an unknown device's "
            "windows as some enrolled device."
        )
    low, high = explanation.model.card.conditions.get("snr_range_db", (-np.inf, np.inf))
    snr_db = details.sample.frames.snr_db[np.isfinite(details.sample.frames.snr_db)]
    if len(snr_db) and (median := np.median(snr_db)) < low:
        yield (
            f"The median SNR of {median:.0f} dB is below the {low:.0f} to {high:.0f} dB of the "
            "training frames, which makes the scores less reliable."
        )


def _advise_on_unclaimed(explanation: Explanation) -> str:
    if not explanation.source.has_addresses:
        return "To verify the frames against one device, state it with --device NAME."
    return (
        "An address that is not enrolled claims no identity, so it raises no alert. If it belongs "
        "to an enrolled device, such as a phone that randomizes its address, verify it with "
        "--device NAME."
    )
