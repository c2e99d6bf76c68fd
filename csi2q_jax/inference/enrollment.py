"""Adding a device to a trained model, refreshing one or removing one, without training."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.datasets import splits
from csi2q_jax.datasets.capture_records import CaptureRecord, record_device_capture
from csi2q_jax.datasets.checks.addresses import find_ambiguous_transmitters
from csi2q_jax.datasets.checks.mislabeling import find_mislabeled_captures
from csi2q_jax.datasets.checks.names import find_name_conflicts, normalize_device_name
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.datasets.validation import find_receiver_and_duplicate_problems
from csi2q_jax.datasets.verified import VerifiedEntries
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import require_compatible
from csi2q_jax.inference.compatibility import mask_unsupported_frames
from csi2q_jax.inference.conditions import extend_conditions
from csi2q_jax.inference.enrollment_checks import (
    find_foreign_macs,
    find_refresh_mismatch,
    select_refresh_candidates,
)
from csi2q_jax.inference.execution import defer_compilation, select_execution
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import RESERVED_NAMES
from csi2q_jax.inference.operating_point import record_change
from csi2q_jax.inference.orientation import orient_captures
from csi2q_jax.inference.pooling import Windows, concatenate_windows, pool_windows
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, FrameFeatures, State, compute_frame_statistics
from csi2q_jax.openset.weibull_scorer import NO_LOGIT
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.grouping import encode_labels, subsample_per_class
from csi2q_jax.utils.mac_addresses import normalize_mac

MIN_FRAMES = 20
# More frames add time and no accuracy.
_MAX_FRAMES = 4000
_FOLD_COUNT = 4
_WINDOW_LENGTH = 10
# A device is confusable with the new one if it matches this fraction of the new one's windows.
_CONFUSABLE_FRACTION = 0.2


class Enrollment(NamedTuple):
    """The result of `enrol`.

    Attributes:
        model: The new model.
        frames: Number of frames that were used.
        confused_with: Enrolled devices that are confusable with the new one.
        notes: Warnings for the user.
    """

    model: Fingerprinter
    frames: int
    confused_with: list[str]
    notes: list[str]


# Each class count would need its own compilation, which takes longer than these few passes.
@defer_compilation(10 * _MAX_FRAMES)
def enrol(
    model: Fingerprinter,
    name: str,
    captures: Mapping[str, Capture] | Sequence[Capture],
    macs: Sequence[str] = (),
    *,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
    verified: VerifiedEntries | None = None,
) -> Enrollment:
    """Enrolls a device without training, or replaces the fingerprint of an enrolled one.

    Args:
        model: The model to extend. It is not modified.
        name: The device's name.
        captures: Captures from two or more locations, as a list or by file name.
        macs: The device's addresses. By default, the device is the transmitter that sent most of
            each capture.
        any_receiver: Accept captures that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.
        verified: Addresses and files that the user confirms to be the device's. Unlike `macs`,
            these addresses are not taken from other devices.

    Returns:
        The new model, with warnings about it.

    Raises:
        InputError: The name is invalid or a variant of an enrolled one, or the captures are
            incompatible, ambiguous, too short or another device's.
    """
    if not name.strip() or name in RESERVED_NAMES:
        raise InputError(f"'{name}' cannot be a device's name. Choose another.")
    if name not in model.devices:
        key = normalize_device_name(name)
        variants = [device for device in model.devices if normalize_device_name(device) == key]
        sources = {name: "to enroll"} | dict.fromkeys(variants, "in the model")
        require_no_errors(find_name_conflicts(sources))
    if not isinstance(captures, Mapping):
        captures = {f"Capture {number}": capture for number, capture in enumerate(captures, 1)}
    if not any_receiver:
        for file, capture in captures.items():
            require_compatible(model.card, capture, file)
    captures = orient_captures(model.card, captures, component_order)
    macs = [normalize_mac(mac) for mac in ([macs] if isinstance(macs, str) else macs)]
    verified = verified or VerifiedEntries()
    frames, records, notes = _select_frames(model, name, captures, macs, verified)
    if not any_receiver:
        frames = mask_unsupported_frames(model.card.conditions, frames)
    mac_devices, mac_notes = _assign_macs(model.card.macs, name, frames, macs)
    notes += mac_notes
    frames = frames[subsample_per_class(np.zeros(len(frames), int), _MAX_FRAMES)]
    features = model.extract_features(frames.samples)
    usable = np.asarray(features.frame_weights) >= 1
    frames, features = frames[usable], take_rows(features, usable)
    if len(frames) < MIN_FRAMES:
        raise InputError(
            f"{', '.join(captures)}: {len(frames)} usable frames of {name}, and enrollment needs "
            f"{MIN_FRAMES}. Capture more, in two or more locations."
        )
    if name in model.devices:
        _require_same_device(model, records, frames, features)

    capture_count = len(set(frames.capture))
    if capture_count == 1:
        notes.append(f"One capture cannot show how {name} varies with location. Add another.")
    enrolled = _add_device(model, name, features)
    held_out = _cross_validate(model, name, frames, features)
    threshold = float(model.open_set.thresholds[WINDOW_LENGTHS.index(_WINDOW_LENGTH)])
    enrolled = update_scorer_state(
        enrolled,
        model.scorer.calibrate_added_class(
            enrolled.open_set.scorer, held_out.statistics, threshold
        ),
    )
    confusable = describe_confusable_devices(model, name, frames, features)
    notes += confusable.values()
    change = f"{'refreshed' if name in model.devices else 'enrolled'} {name}"
    change += f" from {len(frames):,} frames in {capture_count} capture{'s' * (capture_count > 1)}"
    card = dataclasses.replace(
        model.card, conditions=extend_conditions(model.card.conditions, frames)
    )
    enrolled = _record_change(dataclasses.replace(enrolled, card=card), name, mac_devices, change)
    return Enrollment(enrolled, len(frames), list(confusable), notes)


def remove_device(model: Fingerprinter, name: str) -> Fingerprinter:
    """Removes an enrolled device and its MAC addresses.

    Args:
        model: The model to reduce. It is not modified.
        name: The device's name.

    Returns:
        A new model to which the device is unknown.

    Raises:
        InputError: The device is not enrolled, or is the only one.
    """
    if name not in model.devices:
        raise InputError(f"{name} is not enrolled. `csi2q inspect MODEL` lists the devices.")
    if len(model.devices) == 1:
        raise InputError(f"{name} is the model's only device. Enroll another first.")
    mac_devices = {mac: device for mac, device in model.card.macs.items() if device != name}
    return _record_change(_remove_class(model, name), name, mac_devices, f"removed {name}")


def _select_frames(
    model: Fingerprinter,
    name: str,
    captures: Mapping[str, Capture],
    macs: Sequence[str],
    verified: VerifiedEntries,
) -> tuple[Frames, list[CaptureRecord], list[str]]:
    """Returns the device's frames, the record of each capture, and the warnings of the checks."""
    enrolled_macs = [mac for mac, device in model.card.macs.items() if device == name]
    device_macs = macs or {*enrolled_macs, *verified.macs}
    parts, records = [], []
    for file, capture in captures.items():
        observed_macs = set(capture.mac.tolist()) - {""}
        if macs and observed_macs and observed_macs.isdisjoint(macs):
            raise InputError(
                f"{file}: holds no frame from {', '.join(macs)}. `csi2q inspect` lists its MACs."
            )
        if len(capture):
            part, record = record_device_capture(
                capture, name, Path(file), device_macs, is_verified=Path(file) in verified.files
            )
            parts.append(part)
            records.append(record)
    if not parts:
        raise InputError(f"Give one or more captures of {name}.")
    problems = find_receiver_and_duplicate_problems(records)
    problems += find_ambiguous_transmitters(records) or find_foreign_macs(records, model.card.macs)
    if not problems and name not in model.devices:
        problems = find_mislabeled_captures(records, {})
    notes = require_no_errors(problems)
    return concatenate(parts), records, notes


def _require_same_device(
    model: Fingerprinter, records: Sequence[CaptureRecord], frames: Frames, features: FrameFeatures
) -> None:
    """Raises InputError if a refresh would give a device another transmitter's fingerprint."""
    problems = []
    for group in select_refresh_candidates(records, model.card.macs):
        mask = np.isin(frames.capture, [str(record.file) for record in group])
        if mask.any():
            windows = _pool_frames(model, frames[mask], take_rows(features, mask))
            predictions = model.predict_windows(windows)
            problems += find_refresh_mismatch(group, predictions, model.card.macs)
    require_no_errors(problems)


def _assign_macs(
    previous: dict[str, str], name: str, frames: Frames, explicit_macs: Sequence[str]
) -> tuple[dict[str, str], list[str]]:
    """Reassigns an address only if the user names it, as the new device may be spoofing it."""
    observed = dict.fromkeys(sorted(set(frames.mac.tolist()) - {""}), name)
    mac_devices = observed | previous | dict.fromkeys(explicit_macs, name)
    notes = [
        f"{mac} stays {mac_devices[mac]}'s address. To reassign it to {name}, give it with --mac."
        for mac in observed
        if mac_devices[mac] != name
    ]
    notes += [
        f"{mac} was {previous[mac]}'s address."
        for mac in explicit_macs
        if previous.get(mac, name) != name
    ]
    if name not in mac_devices.values():
        notes.append(f"{name} has no MAC address, so `csi2q watch` cannot verify it.")
    return dict(sorted(mac_devices.items())), notes


def update_scorer_state(model: Fingerprinter, entries: State) -> Fingerprinter:
    """Returns `model` with `entries` replacing those of its scorer's state."""
    open_set = model.open_set._replace(scorer=model.open_set.scorer | entries)
    return dataclasses.replace(model, open_set=open_set)


def _remove_class(model: Fingerprinter, name: str) -> Fingerprinter:
    """Removes the first class called `name`, if there is one."""
    if name not in model.devices:
        return model
    index = model.devices.index(name)
    return dataclasses.replace(
        update_scorer_state(model, model.scorer.remove_class(model.open_set.scorer, index)),
        devices=model.devices[:index] + model.devices[index + 1 :],
        logit_indices=model.logit_indices[:index] + model.logit_indices[index + 1 :],
    )


def _add_device(model: Fingerprinter, name: str, features: FrameFeatures) -> Fingerprinter:
    """Appends `name`. A refreshed device loses its logit, since its hardware may be new."""
    extended = dataclasses.replace(
        update_scorer_state(model, model.scorer.add_class(model.open_set.scorer, features)),
        devices=(*model.devices, name),
        logit_indices=(*model.logit_indices, NO_LOGIT),
    )
    return _remove_class(extended, name) if name in model.devices else extended


def _cross_validate(
    model: Fingerprinter, name: str, frames: Frames, features: FrameFeatures
) -> Windows:
    """Returns each capture's windows, scored as if the device were enrolled from the others."""
    folds = encode_labels(frames.capture) % _FOLD_COUNT
    if not folds.any():
        folds = np.arange(len(frames)) * 2 // len(frames)
    parts = []
    for fold in np.unique(folds):
        is_held_out = folds == fold
        fold_model = _add_device(model, name, take_rows(features, ~is_held_out))
        parts.append(
            _pool_frames(fold_model, frames[is_held_out], take_rows(features, is_held_out))
        )
    return concatenate_windows(*parts)


def describe_confusable_devices(
    model: Fingerprinter, name: str, frames: Frames, features: FrameFeatures
) -> dict[str, str]:
    """Returns a warning for each other device that would accept many of `name`'s `frames`."""
    if not (model := _remove_class(model, name)).devices:
        return {}
    predictions = model.predict_windows(_pool_frames(model, frames, features, WINDOW_LENGTHS[-1]))
    fractions = {
        other: float(np.average(predictions.device == other, weights=predictions.frames))
        for other in model.devices
    }
    return {
        other: f"{name} is confusable with {other}: {fraction:.0%} of its frames are accepted as "
        f"{other}'s. Each may be identified as the other, and may spoof its MAC address undetected."
        for other, fraction in fractions.items()
        if fraction >= _CONFUSABLE_FRACTION
    }


def _pool_frames(
    model: Fingerprinter, frames: Frames, features: FrameFeatures, length: int = _WINDOW_LENGTH
) -> Windows:
    function = select_execution(compute_frame_statistics, len(frames))
    accumulate = functools.partial(function, model.scorer, model.open_set.scorer)
    rows = Windows(
        transmitter=splits.encode_streams(frames),
        first_frame=np.arange(len(frames)),
        time=frames.time,
        length=np.ones(len(frames), int),
        statistics=map_rows(accumulate, features),
    )
    return pool_windows(rows, length)


def _record_change(
    model: Fingerprinter, name: str, mac_devices: dict[str, str], change: str
) -> Fingerprinter:
    about = record_change(model, change)
    if offsets := about.get("refresh_offsets"):
        about["refresh_offsets"] = {device: x for device, x in offsets.items() if device != name}
    if pairs := about.get("confusable_pairs"):
        about["confusable_pairs"] = [x for x in pairs if set(x["devices"]) <= set(model.devices)]
    card = dataclasses.replace(model.card, macs=mac_devices, about=about)
    return dataclasses.replace(model, card=card)
