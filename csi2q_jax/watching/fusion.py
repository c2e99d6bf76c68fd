"""The evidence of one source about a claim, and the fusion of several sources'. Pure functions."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_REJECT
from csi2q_jax.watching.evidence import ClaimTest

# A window whose effective length is below this fraction of its length is too weak to accuse.
_MIN_STRENGTH = 0.05
# Noise spreads the scores of single frames, which raises those of the worst ones.
_NOISY_WINDOW_SLOPE = 2.0
# Frames that fit the claim show that the device has drifted less than it might have.
_REFERENCE_CREDIT = 1.0
# Times the logarithm of the source count, it lowers the margin of a source that the mean overrules.
_DISSENT_PENALTY = 0.5
# Between the scores of one unknown device at two receivers.
_SCORE_CORRELATION = 0.15


class Evidence(NamedTuple):
    """What recent frames show about one address.

    Attributes:
        margin: The logarithm of `Verdict.score`.
        is_mixture: Whether `margin` is that of the worst frames, and not of the whole window.
        can_reject: Whether the window is long and strong enough for an alert.
        is_weak: Whether it is too weak for a genuine verdict.
        window_length: Its number of frames.
        window: Its test.
        suspects: The test of the frames in question, which is `window` unless `is_mixture`.
    """

    margin: float
    is_mixture: bool
    can_reject: bool
    is_weak: bool
    window_length: int
    window: ClaimTest
    suspects: ClaimTest


def combine_tests(
    device: str,
    window_length: int,
    has_weak_frames: bool,
    window: ClaimTest,
    suspects: ClaimTest | None = None,
    reference: ClaimTest | None = None,
) -> Evidence:
    """Combines the tests of one source.

    Args:
        device: The claimed device, or "unknown".
        window_length: Number of frames in the window.
        has_weak_frames: Whether enough recent frames to hide an impostor were too weak to test.
        window: The test of the window.
        suspects: The test of the frames that fit the claim worst, if there is one.
        reference: The test of those that fit it best, if there is one.

    Returns:
        The source's evidence.
    """
    strength = window.effective_frame_count / window_length
    # Drift is allowed for, unless the window is a match with another device.
    matches_other = window.is_confirmed and window.accepted_device not in (device, UNKNOWN)
    margin = window.margin if matches_other else min(window.margin, window.drift_margin)
    is_strong = strength >= _MIN_STRENGTH
    flags = is_strong and window_length >= MIN_FRAMES_TO_REJECT, has_weak_frames or not is_strong
    # Unless some frames fit the claim, the worst ones are no evidence of a second transmitter.
    if suspects and reference and reference.margin <= 0:
        margins = (min(x.margin, x.drift_margin + _REFERENCE_CREDIT) for x in (suspects, window))
        mixture_margin = max(margins) + _NOISY_WINDOW_SLOPE * math.log(strength)
        if mixture_margin > max(margin, 0):
            is_mixture = margin <= 0
            decisive = suspects if is_mixture else window
            return Evidence(mixture_margin, is_mixture, *flags, window_length, window, decisive)
    return Evidence(margin, False, *flags, window_length, window, window)


def fuse_evidence(device: str, parts: Sequence[Evidence]) -> Evidence:
    """Fuses the evidence of the sources that currently receive an address.

    A claim is accepted on the mean of their scores. It can be rejected by one source alone, since
    an impostor need not be in range of the others.

    Args:
        device: The claimed device, or "unknown".
        parts: The evidence of one or more sources.

    Returns:
        The fused evidence.
    """
    if len(parts) == 1:
        return parts[0]
    if not (informative := [x for x in parts if x.can_reject]):
        return max(parts, key=lambda x: x.window.effective_frame_count)
    strong = [x for x in informative if not x.is_weak]
    window = _fuse_windows(device, [x.window for x in strong or informative])
    worst = max(informative, key=lambda x: x.margin)
    margin = worst.margin
    if window.accepted_device == device:
        mean_margin = sum(x.margin for x in informative) / len(informative)
        margin = max(mean_margin, margin - _DISSENT_PENALTY * math.log(len(informative)))
    return Evidence(
        margin,
        worst.is_mixture,
        can_reject=True,
        is_weak=not strong,
        window_length=max(x.window_length for x in strong or informative),
        window=window,
        suspects=worst.suspects if margin > 0 else window,
    )


def _fuse_windows(device: str, windows: Sequence[ClaimTest]) -> ClaimTest:
    if len(windows) == 1:
        return windows[0]
    columns = dict(zip(ClaimTest._fields, zip(*windows, strict=True), strict=True))
    weights = columns["effective_frame_count"]
    total = sum(weights)

    def compute_mean(field: str) -> float:
        return float(math.sumprod(weights, columns[field]) / total)

    # Of devices with equal votes, the one with the best score wins.
    matches = [
        x
        for _, x in sorted(
            zip(columns["acceptance_margin"], columns["nearest_device"], strict=True)
        )
    ]
    nearest = max(dict.fromkeys(matches), key=matches.count)
    # The mean score of an unknown device lies this much closer to the median than one source's.
    independent_variance = (math.hypot(*weights) / total) ** 2
    scale = math.sqrt(_SCORE_CORRELATION + (1 - _SCORE_CORRELATION) * independent_variance)
    median_margin = compute_mean("median_margin")
    acceptance_margin, confirmation_margin = (
        scale * compute_mean(field) + (1 - scale) * median_margin
        for field in ("acceptance_margin", "confirmation_margin")
    )
    fused = windows[0]._replace(
        margin=compute_mean("margin"),
        drift_margin=compute_mean("drift_margin"),
        nearest_device=nearest,
        effective_frame_count=total,
        acceptance_margin=acceptance_margin,
    )
    # Without a claim, each source has scored its own best match.
    if nearest == device or (device == UNKNOWN and len(set(matches)) == 1):
        accepted = nearest if acceptance_margin <= 0 else UNKNOWN
        return fused._replace(accepted_device=accepted, is_confirmed=confirmation_margin <= 0)
    is_accepted = 2 * sum(x.accepted_device == nearest for x in windows) > len(windows)
    return fused._replace(accepted_device=nearest if is_accepted else UNKNOWN, is_confirmed=False)
