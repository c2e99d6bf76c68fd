"""Runs a `Watcher` on a capture, and gathers the evidence behind its most important verdicts."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.formats.saved import read_header
from csi2q_jax.errors import InputError
from csi2q_jax.evaluation.explanation.history import VerdictHistory
from csi2q_jax.evaluation.explanation.scanning import (
    CaptureSource,
    SelectedFrames,
    collect_compatibility_warnings,
    select_frames,
)
from csi2q_jax.evaluation.explanation.windows import (
    WindowAnalysis,
    analyze_window,
)
from csi2q_jax.inference.compatibility import CompatibilityFilter
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_REJECT
from csi2q_jax.utils.mac_addresses import normalize_mac
from csi2q_jax.watching.evidence import mask_usable_frames
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict
from csi2q_jax.watching.watcher import Watcher

DETAILED_ADDRESS_COUNT, MAX_SELECTED_ADDRESSES = 3, 20
MAX_UNENROLLED_LISTED = 30
# An attacker can cause these reasons, so they rank just below an alert.
LASTING_REASONS = ("unverifiable", "low_quality", "unsupported_frames")


class AddressDetails(NamedTuple):
    """The evidence on one address.

    Attributes:
        history: Its verdicts.
        window: The analysis of the frames behind `history.decisive`, if any is usable.
        sample: Its frames, or evenly spaced ones if there are many.
        is_usable: Whether the model can test each frame of `sample`.
    """

    history: VerdictHistory
    window: WindowAnalysis | None
    sample: SelectedFrames
    is_usable: Bool[np.ndarray, " frames"]


@dataclasses.dataclass(frozen=True, eq=False)
class Explanation:
    """What a `Watcher` concludes from a capture, and why.

    Attributes:
        model: The model.
        source: The capture's name, and its frame counts.
        histories: The verdicts on every enrolled address and the most frequent others, by address
            and with the most important first.
        details: The evidence on the selected addresses, in the same order.
        notes: Warnings that concern the whole capture.
    """

    model: Fingerprinter
    source: CaptureSource
    histories: dict[str, VerdictHistory]
    details: dict[str, AddressDetails]
    notes: list[str]


def explain_capture(
    model: Fingerprinter,
    capture: Capture | str | os.PathLike[str],
    macs: Mapping[str, str] | None = None,
    *,
    addresses: Sequence[str] = (),
    device: str | None = None,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
) -> Explanation:
    """Verifies the addresses of a capture as `csi2q watch` does, and gathers the evidence.

    Args:
        model: The trained model.
        capture: A capture file, which is read in bounded memory, or its frames. If no frame has an
            address, all are taken to come from one transmitter.
        macs: Device names of additional addresses, as for `Watcher`. Without an entry here, the
            address of a file that `watch` has saved claims the device of that file's verdict.
        addresses: The addresses to explain in detail; by default the three most important.
        device: The claimed identity of `addresses`, or else of the most frequent transmitter.
        any_receiver: Accept frames that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.

    Returns:
        The verdicts and their evidence, for `write_explanation`.

    Raises:
        InputError: The capture is unreadable or incompatible, lacks one of `addresses`, or
            `device` is not enrolled.
    """
    selected = list(dict.fromkeys(map(normalize_mac, addresses)))
    if len(selected) > MAX_SELECTED_ADDRESSES:
        raise InputError(f"Select at most {MAX_SELECTED_ADDRESSES} addresses, got {len(selected)}.")
    if device is not None and device not in model.devices:
        raise InputError(
            f"The device {device!r} is not enrolled. Choose from {_format_list(model.devices)}."
        )
    macs = {normalize_mac(mac): x for mac, x in (macs or {}).items()}
    claims = {normalize_mac(mac): x for mac, x in model.card.macs.items()}
    source = CaptureSource(capture, [*claims, *macs, *selected])
    claims |= _read_saved_claim(source, model) | macs
    frequent = [mac for mac, _ in source.counts.most_common()]
    for mac in selected:
        if mac not in source.counts:
            listing = _format_list(frequent) if source.has_addresses else "none"
            raise InputError(f"{source.name}: has no frame from {mac}. Its addresses: {listing}.")
    if device is not None:
        selected = selected or frequent[:1]
        claims |= dict.fromkeys(selected, device)

    unenrolled = [mac for mac in frequent if mac not in claims][:MAX_UNENROLLED_LISTED]
    watcher = Watcher(
        model,
        claims,
        every=0,
        any_receiver=any_receiver,
        component_order=component_order,
        name=source.name,
    )
    histories = _record_histories(watcher, source, {*claims, *selected, *unenrolled})
    notes = [f"Reading ended early: {source.read_error}"] if source.read_error else []
    notes += [f"No frame from {mac} was tested." for mac in selected if mac not in histories]

    verdicts = [histories[mac].decisive for mac in _choose_addresses(histories, selected)]
    checker = CompatibilityFilter(model.card, source.name, any_receiver, component_order)
    # The watcher has logged the same warnings.
    with collect_compatibility_warnings() as warnings:
        parts = (part.capture for part in checker.iter_parts(source))
        frames = select_frames(parts, verdicts, source.counts)
    details = {mac: _build_details(model, histories[mac], *x) for mac, x in frames.items()}
    return Explanation(model, source, histories, details, notes + warnings)


def _read_saved_claim(source: CaptureSource, model: Fingerprinter) -> dict[str, str]:
    """The watch that saved an alert may have had `--mac-names`."""
    match None if source.is_in_memory else read_header(source.name):
        case {"verdict": {"mac": str(mac), "device": str(device)}}:
            return {mac: device} if mac in source.counts and device in model.devices else {}
    return {}


def _record_histories(
    watcher: Watcher, parts: Iterable[Capture], macs: Collection[str]
) -> dict[str, VerdictHistory]:
    histories: dict[str, VerdictHistory] = {}

    def record_verdicts(verdicts: Iterable[Verdict]) -> None:
        for verdict in verdicts:
            if history := histories.get(verdict.mac):
                history.add_verdict(verdict)
            elif verdict.mac in macs:
                histories[verdict.mac] = VerdictHistory(verdict)

    for part in parts:
        record_verdicts(watcher.update(part))
    record_verdicts(watcher.finish())
    return dict(sorted(histories.items(), key=lambda item: _rank_history(item[1]), reverse=True))


def _rank_history(history: VerdictHistory) -> tuple[bool, bool, bool, int]:
    verdict = history.decisive
    is_claimed = verdict.device != UNKNOWN
    is_suspicious = is_claimed and verdict.verdict != GENUINE and verdict.reason in LASTING_REASONS
    return verdict.verdict == IMPOSTOR, is_suspicious, is_claimed, history.latest.frames


def _choose_addresses(histories: Mapping[str, VerdictHistory], selected: list[str]) -> list[str]:
    if selected:
        return [mac for mac in histories if mac in selected]
    testable = [mac for mac, x in histories.items() if x.latest.frames >= MIN_FRAMES_TO_REJECT]
    return testable[:DETAILED_ADDRESS_COUNT] or list(histories)[:1]


def _build_details(
    model: Fingerprinter, history: VerdictHistory, window: SelectedFrames, sample: SelectedFrames
) -> AddressDetails:
    is_usable = mask_usable_frames(model.compute_statistics(sample.frames.csi))
    has_window = history.decisive.score is not None
    analysis = analyze_window(model, history.decisive, *window) if has_window else None
    return AddressDetails(history, analysis, sample, is_usable)


def _format_list(names: Sequence[str], max_count: int = 10) -> str:
    return ", ".join(names[:max_count]) + ", ..." * (len(names) > max_count)
