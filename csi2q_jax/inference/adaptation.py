"""Adapting a trained model to another receiver, without training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.directory import require_one_receiver
from csi2q_jax.datasets.frames import Frames, concatenate, label_capture
from csi2q_jax.errors import InputError
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.inference.conditions import extend_conditions
from csi2q_jax.inference.enrollment import MIN_FRAMES, update_scorer_state
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.operating_point import record_change
from csi2q_jax.inference.receiver_gain import MAX_CAPTURES_PER_DEVICE, correct_gains, fit_gains
from csi2q_jax.inference.training_frames import record_frames
from csi2q_jax.inference.transmitters import (
    UNLABELED,
    Transmitter,
    group_transmitters,
    identify_transmitter,
    identify_windows,
    measure_transmitter,
)
from csi2q_jax.models.architecture import FINGERPRINT
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer
from csi2q_jax.openset.plda import update_noise
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, compute_claim_scores
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import encode_labels

type Captures = Capture | Frames
"""A capture without labels, or frames whose `device` is their label."""

# Two labeled devices can verify each other. Without labels, any gains match one of them.
_MIN_LABELED_COUNT, _MIN_DEVICE_COUNT = 2, 3
# The training data keeps the weight of this many frames in the noise covariance, and of this many
# captures in a device's mean.
_PRIOR_FRAME_COUNT, _PRIOR_CAPTURE_COUNT = 1000, 3
_MAX_NOISE_WEIGHT = 0.7


class Adaptation(NamedTuple):
    """The result of `adapt`.

    Attributes:
        model: The new model.
        frames: Number of frames that were used.
        devices: The enrolled devices that were verified in the captures.
        updated_devices: Those of them whose fingerprint was updated, which needs a label.
        notes: Warnings for the user.
    """

    model: Fingerprinter
    frames: int
    devices: list[str]
    updated_devices: list[str]
    notes: list[str]


class _Match(NamedTuple):
    """A verified transmitter.

    Attributes:
        transmitter: Its windows that would raise no alert.
        device: The enrolled device.
        can_update: Whether it has a label, and most of its windows are accepted one by one. Pooling
            lets a similar unit pass more easily, which an update would then make worse.
    """

    transmitter: Transmitter
    device: str
    can_update: bool


def adapt(
    model: Fingerprinter,
    captures: Captures | Sequence[Captures] | Mapping[str, Captures],
    *,
    trust_macs: bool = False,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
) -> Adaptation:
    """Adapts a model to the receiver that recorded some captures.

    It corrects the receiver's gain on each subcarrier and its noise. With labels, it also updates
    those devices' fingerprints. Only transmitters that the model verifies as enrolled devices are
    used. The devices, their addresses and the thresholds do not change.

    Args:
        model: A model with the default scorer. It is not modified.
        captures: One receiver's captures of three or more enrolled devices, or of two with labels:
            one, a list, or a mapping by file name. A `Capture` has no labels, and the frames from
            `load_folder` have.
        trust_macs: Label the frames of a `Capture` that come from an enrolled MAC address.
        any_receiver: Accept captures that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.

    Returns:
        The new model, with warnings about it.

    Raises:
        InputError: The model has another scorer, the captures are incompatible, or too few
            enrolled devices are verified in them.
    """
    _require_fingerprint_scorer(model)
    frames = collect_frames(captures, model.card.macs if trust_macs else {})
    frames = check_frames(model.card, frames, any_receiver, component_order)
    source_name = format_list(dict.fromkeys(frames.capture.tolist()))
    # The matrices are small, and BLAS threads slow them down.
    with threadpool_limits(1, "blas"):
        transmitters = group_transmitters(model, frames)
        candidates = [x for x in transmitters if x.label in (UNLABELED, *model.devices)]
        _require_enough_transmitters(model, candidates, source_name)
        matches = _match_transmitters(model, candidates)
        _require_enough_devices(matches, len(candidates), source_name)
        adapted = correct_gains(model, fit_gains(model, _label_matches(matches)).log_gains)
        adapted = _adapt_noise(adapted, [match.transmitter for match in matches])
        labeled = [match.transmitter for match in matches if match.can_update]
        matched = {(x.transmitter.name, x.transmitter.label) for x in matches}
        ignored = [x for x in transmitters if (x.name, x.label) not in matched]
        labeled = _exclude_confusable_devices(adapted, labeled, ignored)
        adapted = update_means(adapted, labeled)

    devices, updated = sorted({x.device for x in matches}), sorted({x.label for x in labeled})
    frame_count = sum(len(match.transmitter.samples) for match in matches)
    change = f"adapted to a receiver from {frame_count:,} frames of {len(devices)} devices"
    change += f", and updated the fingerprints of {len(updated)}" if updated else ""
    card = dataclasses.replace(
        model.card,
        conditions=extend_conditions(model.card.conditions, frames),
        frame_hashes=record_frames(frames, model.card.frame_hashes),
        about=record_change(model, change),
    )
    notes = _describe_ignored_transmitters(model, ignored)
    return Adaptation(dataclasses.replace(adapted, card=card), frame_count, devices, updated, notes)


def _require_fingerprint_scorer(model: Fingerprinter) -> None:
    if not isinstance(model.scorer, FingerprintScorer):
        raise InputError(
            f"Adaptation needs the scorer 'fingerprint', and this model has "
            f"{model.scorer_component.name!r}. Train with the default or the fast preset on CSI, "
            "or fine-tune this model on the new receiver's captures with train.initial_model."
        )


def collect_frames(
    captures: Captures | Sequence[Captures] | Mapping[str, Captures], mac_names: Mapping[str, str]
) -> Frames:
    """Joins one receiver's `captures`, and labels the frames of a `Capture` by `mac_names`."""
    if isinstance(captures, Capture | Frames):
        captures = [captures]
    if not isinstance(captures, Mapping):
        captures = {f"Capture {number}": capture for number, capture in enumerate(captures, 1)}
    parts = []
    for name, part in captures.items():
        if isinstance(part, Capture):
            labels = [mac_names.get(mac, UNLABELED) for mac in part.mac.tolist()]
            part = label_capture(part, np.array(labels, str), name)
            # Beside frames with an address, those without one are acknowledgments of any device.
            part = part[part.mac != ""] if any(part.mac) else part
        parts.append(part)
    if not (parts := [part for part in parts if len(part)]):
        raise InputError("There are no frames. Give one or more captures.")
    require_one_receiver(parts)
    return concatenate(parts)


def _is_identifiable(device_count: int, labeled_count: int) -> bool:
    return device_count >= _MIN_DEVICE_COUNT or labeled_count >= _MIN_LABELED_COUNT


def _make_too_few_error(source_name: str, cause: str, remedy: str) -> InputError:
    return InputError(
        f"{source_name}: {cause}. Separating the receiver from the transmitters needs "
        f"{_MIN_DEVICE_COUNT} enrolled devices, or {_MIN_LABELED_COUNT} with labels. {remedy}"
    )


def _require_enough_transmitters(
    model: Fingerprinter, transmitters: Sequence[Transmitter], source_name: str
) -> None:
    labeled_count = len({x.label for x in transmitters} - {UNLABELED})
    if not _is_identifiable(len(model.devices), labeled_count):
        cause = f"the model has only {format_list(model.devices)}"
        remedy = "Give labels, or train or enroll on the new receiver's captures."
        raise _make_too_few_error(source_name, cause, remedy)
    if not _is_identifiable(len(transmitters), labeled_count):
        cause = (
            f"the number of possibly enrolled transmitters with {MIN_FRAMES} usable frames is "
            f"{len(transmitters)}"
        )
        raise _make_too_few_error(source_name, cause, "Capture more of the enrolled devices.")


def _require_enough_devices(
    matches: Sequence[_Match], transmitter_count: int, source_name: str
) -> None:
    devices = sorted({match.device for match in matches})
    if not _is_identifiable(
        len(devices), len({x.transmitter.label for x in matches} - {UNLABELED})
    ):
        cause = (
            f"among {transmitter_count} transmitters, the model verifies "
            f"{f'only {format_list(devices)}' if devices else 'no enrolled device'}"
        )
        remedy = (
            "Capture more of the enrolled devices, for longer and closer to the receiver. If the "
            "receiver differs too much, train on its captures."
        )
        raise _make_too_few_error(source_name, cause, remedy)


def _match_transmitters(model: Fingerprinter, transmitters: Sequence[Transmitter]) -> list[_Match]:
    """Verifies each transmitter under gains that no transmitter of its device has influenced."""
    fit = fit_gains(model, transmitters)
    matches = [
        _verify_transmitter(correct_gains(model, log_gains), transmitter)
        for transmitter, log_gains in zip(transmitters, fit.held_out, strict=True)
    ]
    names = {transmitter.name for transmitter in transmitters}
    return [x for x in matches if x and not _contradicts_addresses(model.card.macs, x, names)]


def _contradicts_addresses(macs: Mapping[str, str], match: _Match, names: set[str]) -> bool:
    """Whether an unlabeled match has another device's address, or its device has another one here.

    An address is never evidence for a match, since it can be spoofed. It only excludes one.
    """
    if match.transmitter.label:
        return False
    if match.transmitter.name in macs:
        return macs[match.transmitter.name] != match.device
    return any(macs.get(name) == match.device for name in names)


def _verify_transmitter(model: Fingerprinter, transmitter: Transmitter) -> _Match | None:
    """Applies the threshold of a genuine verdict, and drops the windows that would raise alerts."""
    open_set, measurement = model.open_set, measure_transmitter(model, transmitter)
    strict = open_set._replace(thresholds=open_set.genuine_thresholds)
    prediction = identify_transmitter(dataclasses.replace(model, open_set=strict), measurement)
    device = str(prediction.device[0])
    if device not in model.devices or transmitter.label not in (UNLABELED, device):
        return None
    score_claims = functools.partial(compute_claim_scores, model.scorer, open_set.scorer)
    claims = np.full(len(transmitter.capture_ids), model.devices.index(device), np.int32)
    scores = map_rows(lambda batch: score_claims(*batch), (measurement.statistics, claims))
    limits = np.interp(
        measurement.statistics.frame_count, WINDOW_LENGTHS, open_set.impostor_thresholds
    )
    windows = np.flatnonzero(scores <= limits)
    is_accepted = identify_windows(model, measurement.statistics).device == device
    can_update = bool(transmitter.label and np.mean(is_accepted) > 0.5)
    return _Match(transmitter.select_windows(windows), device, can_update) if len(windows) else None


def _label_matches(matches: Sequence[_Match]) -> list[Transmitter]:
    return [transmitter._replace(label=device) for transmitter, device, _ in matches]


def _adapt_noise(model: Fingerprinter, transmitters: Sequence[Transmitter]) -> Fingerprinter:
    frames = np.concatenate(
        [np.sum(model.extract_features(x.samples).inputs[FINGERPRINT], 1) for x in transmitters]
    )
    window_ids = np.concatenate(
        [x.window_ids * len(transmitters) + index for index, x in enumerate(transmitters)]
    )
    weight = min(len(frames) / (len(frames) + _PRIOR_FRAME_COUNT), _MAX_NOISE_WEIGHT)
    entries = update_noise(model.open_set.scorer, frames, encode_labels(window_ids), weight)
    return update_scorer_state(model, entries)


def update_means(model: Fingerprinter, transmitters: Sequence[Transmitter]) -> Fingerprinter:
    """Moves each labeled device's mean towards its captures, by at most half the distance."""
    means = np.array(model.open_set.scorer["means"])
    for label in {transmitter.label for transmitter in transmitters}:
        group = [transmitter for transmitter in transmitters if transmitter.label == label]
        estimates = [measure_transmitter(model, transmitter).estimates for transmitter in group]
        values, precisions = map(np.concatenate, zip(*estimates, strict=True))
        weights = np.concatenate([transmitter.window_weights for transmitter in group])
        weights = weights[:, None] * precisions * min(MAX_CAPTURES_PER_DEVICE / weights.sum(), 1)
        index = model.devices.index(label)
        step = np.sum(weights * (values - means[index]), 0)
        means[index] += step / (weights.sum(0) + _PRIOR_CAPTURE_COUNT)
    return update_scorer_state(model, {"means": means})


def _exclude_confusable_devices(
    model: Fingerprinter, labeled: Sequence[Transmitter], ignored: Sequence[Transmitter]
) -> list[Transmitter]:
    """Omits each device whose updated mean would newly accept an `ignored` transmitter."""
    updated, confusable = update_means(model, labeled), set()
    for transmitter in ignored if labeled else ():
        measurement = measure_transmitter(model, transmitter)
        before, after = (identify_transmitter(x, measurement).device[0] for x in (model, updated))
        confusable |= {after} - {before}
    return [transmitter for transmitter in labeled if transmitter.label not in confusable]


def _describe_ignored_transmitters(
    model: Fingerprinter, ignored: Sequence[Transmitter]
) -> list[str]:
    groups = {
        "labeled as an enrolled device, but not verified as it": [
            f"{x.label} ({x.name})" for x in ignored if x.label in model.devices
        ],
        "not verified as any enrolled device": [x.name for x in ignored if not x.label],
        "labeled with a name that is not enrolled": sorted(
            {x.label for x in ignored} - {UNLABELED, *model.devices}
        ),
    }
    return [f"Ignored, as {cause}: {format_list(x)}." for cause, x in groups.items() if x]
