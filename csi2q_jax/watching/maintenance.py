"""Refreshing a device's fingerprint from the windows that the watcher verifies as genuine."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.formats.arrays import UNSTATED_RECEIVER
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.inference.adaptation import Captures, collect_frames
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.inference.conditions import RadioConditions
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.refresh import Refresh, update_template
from csi2q_jax.inference.training_frames import find_recorded_captures
from csi2q_jax.inference.transmitters import (
    Transmitter,
    group_transmitters,
    identify_windows,
    measure_transmitter,
)
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_CONFIRM
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.mac_addresses import normalize_mac
from csi2q_jax.watching.verdicts import GENUINE
from csi2q_jax.watching.watcher import Watcher

_ENROLL_REMEDY = "replace the fingerprint with `csi2q enroll`, from captures that you trust."


class _Verification(NamedTuple):
    """The tests of one transmitter's windows.

    Attributes:
        verified: The windows with the verdict "genuine".
        is_accepted: Whether `identify` accepts each window as the device.
        has_alert: Whether any window raises an alert.
    """

    verified: Transmitter
    is_accepted: Bool[np.ndarray, " windows"]
    has_alert: bool


def refresh_device(
    model: Fingerprinter,
    name: str,
    captures: Captures | Sequence[Captures] | Mapping[str, Captures],
    macs: Sequence[str] = (),
    *,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
) -> Refresh:
    """Moves a drifting device's template toward its recent frames, by at most half the distance.

    Unlike `enrol`, it does not trust the captures. It uses only windows to which the model gives
    the verdict "genuine", and none from a capture in which a window raises an alert.

    Args:
        model: A model with the default scorer. It is not modified.
        name: An enrolled device.
        captures: Recent captures: one, a list, or a mapping by file name. Frames under the device's
            addresses are used, and all frames of a capture that has no addresses. Of the frames
            from `load_folder`, those labeled `name` are used. Other transmitters in the captures
            get a warning if the new template accepts them more often.
        macs: Further addresses to use frames from. They are not added to the model.
        any_receiver: Accept captures that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.

    Returns:
        The new model, with how far the template moved, and warnings.

    Raises:
        InputError: The model has another scorer or lacks the device, the captures are incompatible
            or have been used before, or too few windows are verified.
    """
    require_refreshable(model, name)
    macs = [normalize_mac(mac) for mac in ([macs] if isinstance(macs, str) else macs)]
    macs += [mac for mac, device in model.card.macs.items() if device == name]
    frames = collect_frames(captures, dict.fromkeys(["", *macs], name))
    frames = check_frames(model.card, frames, any_receiver, component_order)
    source_name, others = _list_captures(frames), frames[frames.device != name]
    if not len(frames := frames[frames.device == name]):
        raise InputError(
            f"{source_name}: no frame is from an address of {name}. If it has a new address, give "
            "that with --mac."
        )
    is_recorded = find_recorded_captures(model.card.frame_hashes, frames)
    if is_recorded.all():
        raise InputError(f"{source_name}: already used by this model. Give newer frames of {name}.")
    verified, notes = _verify_captures(model, frames[~is_recorded])
    if recorded_count := len(set(frames.capture[is_recorded])):
        notes.append(f"Ignored {recorded_count:,} of the captures, as already used by this model.")
    result = update_template(model, verified, frames[~is_recorded], others)
    return result._replace(notes=notes + result.notes)


def require_refreshable(model: Fingerprinter, name: str) -> None:
    """Raises an `InputError` unless `model` has the default scorer and a device called `name`."""
    if name not in model.devices:
        raise InputError(f"{name} is not enrolled. `csi2q inspect MODEL` lists the devices.")
    if not isinstance(model.scorer, FingerprintScorer):
        raise InputError(
            f"A refresh needs the scorer 'fingerprint', and this model has "
            f"{model.scorer_component.name!r}. Train with the default preset, or {_ENROLL_REMEDY}"
        )


def _verify_captures(model: Fingerprinter, frames: Frames) -> tuple[list[Transmitter], list[str]]:
    """Returns the verified windows of one device's `frames`, and warnings."""
    verified, alerted = [], []
    window_count = unalerted_count = accepted_count = 0
    for file, rows in frames.group_rows_by_capture().items():
        results = [_verify_windows(model, x) for x in group_transmitters(model, frames[rows])]
        window_count += sum(len(x.is_accepted) for x in results)
        if any(x.has_alert for x in results):
            alerted.append(file)
            continue
        unalerted_count += sum(len(x.is_accepted) for x in results)
        accepted_count += sum(int(x.is_accepted.sum()) for x in results)
        verified += [x.verified for x in results if len(x.verified.capture_ids)]
    verified_count = sum(len(x.capture_ids) for x in verified)
    summary = f"{verified_count:,} of {window_count:,} windows are verified as {frames.device[0]}"
    notes = [f"Ignored, as they raise an alert: {format_list(alerted)}."] if alerted else []
    # Given enough windows, a similar unit has a few that pass by chance.
    if verified and 2 * accepted_count >= unalerted_count:
        notes += [f"Only {summary}."] if verified_count < window_count else []
        return verified, notes
    cause = (
        "Some raise an alert, so another transmitter may be using its address."
        if alerted
        else f"A refresh needs a verified window, of {MIN_FRAMES_TO_CONFIRM} or more usable "
        "frames, and `identify` must accept at least half of all windows."
    )
    raise InputError(
        f"{_list_captures(frames)}: {summary}. {cause} If the device has drifted too far to be "
        f"verified, {_ENROLL_REMEDY}"
    )


def _verify_windows(model: Fingerprinter, transmitter: Transmitter) -> _Verification:
    statistics = measure_transmitter(model, transmitter).statistics
    is_accepted = identify_windows(model, statistics).device == transmitter.label
    # Each window has an address of its own, so that no verdict carries over to the next.
    macs = np.array([x.to_bytes(6).hex(":") for x in range(len(transmitter.capture_ids))])
    # The samples have been checked and oriented already.
    card = dataclasses.replace(
        model.card, receiver=UNSTATED_RECEIVER, conditions=RadioConditions(), macs={}
    )
    strict = model.open_set._replace(thresholds=model.open_set.genuine_thresholds)
    model = dataclasses.replace(model, card=card, open_set=strict)
    stream = Capture(
        csi=transmitter.samples,
        mac=macs[transmitter.window_ids],
        time=np.zeros(len(transmitter.samples)),
        format="",
        receiver=UNSTATED_RECEIVER,
        measured=np.ones(SUBCARRIER_COUNT, bool),
        skipped={},
    )
    watcher = Watcher(model, dict.fromkeys(macs.tolist(), transmitter.label))
    final = {verdict.mac: verdict for verdict in (*watcher.update(stream), *watcher.finish())}
    is_genuine = np.array([mac in final and final[mac].verdict == GENUINE for mac in macs])
    # A verdict covers the latest 100 frames, and a window may be longer.
    is_genuine &= identify_windows(model, statistics).device == transmitter.label
    has_alert = any(verdict.alerts for verdict in final.values())
    return _Verification(
        transmitter.select_windows(np.flatnonzero(is_genuine)), is_accepted, has_alert
    )


def _list_captures(frames: Frames) -> str:
    return format_list(dict.fromkeys(frames.capture.tolist()))
