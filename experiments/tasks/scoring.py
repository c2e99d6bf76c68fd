"""A model's predictions and verdicts on test captures, in a form that is small enough to store."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from csi2q_jax import Capture, Fingerprinter, Watcher
from csi2q_jax.captures.capture import METADATA_FILL_VALUES, concatenate_captures
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR

WINDOW_LENGTHS = (1, 10, 100)
# In seconds. The captures of one stream must not overlap in time.
_CAPTURE_INTERVAL = 1e5

type LabeledCapture = tuple[str, Capture]


class TaskScores(NamedTuple):
    """The results of one run on the test captures.

    Attributes:
        devices: The device of each capture.
        is_enrolled: Whether that device is enrolled.
        has_alert: Whether `watch` gave the capture an impostor verdict.
        has_genuine_verdict: Whether it gave the capture a genuine verdict.
        ends_genuine: Whether its last verdict on the capture was genuine.
        lengths: Number of frames in each complete window.
        capture_indices: The capture of each window.
        is_match: Whether the window's best match is its device.
        is_accepted: Whether the window got an enrolled label.
        is_correct: Whether that label is its device.
        unknown_scores: Higher for an unknown device.
        expected_rates: The model's own expected FAR and FRR, for each of `WINDOW_LENGTHS`.
    """

    devices: Shaped[np.ndarray, " captures"]
    is_enrolled: Bool[np.ndarray, " captures"]
    has_alert: Bool[np.ndarray, " captures"]
    has_genuine_verdict: Bool[np.ndarray, " captures"]
    ends_genuine: Bool[np.ndarray, " captures"]
    lengths: Int[np.ndarray, " windows"]
    capture_indices: Int[np.ndarray, " windows"]
    is_match: Bool[np.ndarray, " windows"]
    is_accepted: Bool[np.ndarray, " windows"]
    is_correct: Bool[np.ndarray, " windows"]
    unknown_scores: Float[np.ndarray, " windows"]
    expected_rates: Float[np.ndarray, "window_lengths 2"]


def score_captures(model: Fingerprinter, captures: Sequence[LabeledCapture]) -> TaskScores:
    """Identifies each complete window, and passes each capture through a `Watcher` once.

    An enrolled device claims its own identity. An unknown device claims the most frequent best
    match of its frames, which is the worst case.

    Args:
        model: The trained model.
        captures: Each test capture with its device.

    Returns:
        The scores.
    """
    parts, claims = [], []
    for index, (device, capture) in enumerate(captures):
        for length in WINDOW_LENGTHS:
            windows = model.identify(capture, length)
            windows = windows.take(windows.frames == length)
            parts.append(
                (
                    windows.frames.astype(np.int16),
                    np.full(len(windows), index, np.int32),
                    windows.best_match == device,
                    np.isin(windows.device, model.devices),
                    windows.device == device,
                    windows.unknown_score.astype(np.float32),
                )
            )
            if length == 1:
                matches = collections.Counter(filter(None, windows.best_match.tolist()))
                likeliest = max(matches, key=matches.__getitem__, default=model.devices[0])
                claims.append(device if device in model.devices else likeliest)
    devices = np.array([device for device, _ in captures])
    verdicts = collect_verdicts(model, [capture for _, capture in captures], claims)
    expected = [model.card.about["expected"][str(length)] for length in WINDOW_LENGTHS]
    lengths, indices, is_match, is_accepted, is_correct, unknown_scores = map(
        np.concatenate, zip(*parts, strict=True)
    )
    return TaskScores(
        devices=devices,
        is_enrolled=np.isin(devices, model.devices),
        has_alert=np.array([IMPOSTOR in x for x in verdicts]),
        has_genuine_verdict=np.array([GENUINE in x for x in verdicts]),
        ends_genuine=np.array([x[-1:] == [GENUINE] for x in verdicts]),
        lengths=lengths,
        capture_indices=indices,
        is_match=is_match,
        is_accepted=is_accepted,
        is_correct=is_correct,
        unknown_scores=unknown_scores,
        expected_rates=np.array([[rates["far"], rates["frr"]] for rates in expected]),
    )


def collect_verdicts(
    model: Fingerprinter, captures: Sequence[Capture], claims: Sequence[str]
) -> list[list[str]]:
    """Replays captures in one stream, each from a MAC address of its own.

    Args:
        model: The trained model.
        captures: The captures. Of their radio metadata, only the RSSI is replayed.
        claims: The enrolled device that each capture's address belongs to.

    Returns:
        The verdicts on each capture, in order.
    """
    macs = [f"02:aa:00:{index.to_bytes(3).hex(':')}" for index in range(len(captures))]
    stream = concatenate_captures(
        Capture(
            x.csi,
            np.full(len(x), mac),
            x.time - x.time[0] + index * _CAPTURE_INTERVAL,
            x.format,
            x.receiver,
            x.measured,
            {},
            rssi_dbm=x.rssi_dbm,
        )
        for index, (mac, x) in enumerate(zip(macs, captures, strict=True))
    )
    watcher = Watcher(model, dict(zip(macs, claims, strict=True)))
    verdicts: dict[str, list[str]] = {mac: [] for mac in macs}
    for event in (*watcher.update(stream), *watcher.finish()):
        verdicts[event.mac].append(event.verdict)
    return list(verdicts.values())


def convert_to_capture(frames: Frames) -> Capture:
    """Returns `frames` as a capture, without their labels."""
    metadata = {name: getattr(frames, name) for name in METADATA_FILL_VALUES}
    return Capture(
        frames.samples,
        frames.mac,
        frames.time,
        "",
        frames.receiver,
        frames.measured,
        {},
        **metadata,
    )
