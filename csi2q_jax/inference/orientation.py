"""Brings Nexmon frames into the component order of a model's training frames."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex64

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.component_order import swap_components
from csi2q_jax.captures.formats.arrays import UNSTATED_RECEIVER
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_likelihood import (
    AMBIGUOUS_RECEIVERS,
    MAX_EVIDENCE_FRAME_COUNT,
    detect_swap,
)
from csi2q_jax.datasets.order_resolution import ORDER_REMEDY, resolve_captures
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import ModelCard
from csi2q_jax.utils.escaping import escape_control_characters

_log = logging.getLogger(__name__)


class Source(NamedTuple):
    """The origin of frames.

    Attributes:
        name: The file or stream, for messages.
        receiver: The receiver type.
        component_order: As in `Capture`.
    """

    name: str
    receiver: str
    component_order: ComponentOrder


def can_differ_in_order(card: ModelCard, receiver: str) -> bool:
    """Returns whether frames from `receiver` can differ in order from the model's."""
    receivers = {card.receiver, receiver} - {UNSTATED_RECEIVER}
    return len(receivers) == 1 and receivers <= AMBIGUOUS_RECEIVERS


def infer_swap(
    card: ModelCard,
    source: Source,
    csi: Complex64[np.ndarray, "frames antennas 52"],
    stated_order: ComponentOrder = "unknown",
    is_final: bool = True,
) -> bool | None:
    """Determines whether a model needs a source's real and imaginary parts exchanged.

    Args:
        card: The model's card.
        source: The origin of the frames.
        csi: Its first frames.
        stated_order: The order that the user states for captures that do not show theirs.
        is_final: Whether no more frames follow.

    Returns:
        Whether to exchange them, or None if neither the recorded orders nor the CSI show it.
    """
    if not can_differ_in_order(card, source.receiver):
        return source.component_order == "unknown" and stated_order == "imaginary_first"
    # An array can hold a capture that another program has read in the wrong order.
    if card.component_order != "unknown" and source.receiver != UNSTATED_RECEIVER:
        is_model_reversed = card.component_order == "imaginary_first"
        if source.component_order != "unknown":
            return is_model_reversed
        if stated_order != "unknown":
            return is_model_reversed != (stated_order == "imaginary_first")
    return None if card.precision is None else detect_swap(card.precision, csi, is_final)


def assume_swap(card: ModelCard, source: Source, stated_order: ComponentOrder) -> bool:
    """Decides for a source on which `infer_swap` gives None.

    Args:
        card: The model's card.
        source: The origin of the frames.
        stated_order: As for `infer_swap`. It also applies to the model's training captures.

    Returns:
        Whether to exchange real and imaginary parts. If the source could be one of the training
        captures, it is read as those were, and a warning is logged.

    Raises:
        InputError: The source is not like the training captures, and `stated_order` is "unknown".
    """
    if source.receiver == UNSTATED_RECEIVER:
        return False
    is_unknown = source.component_order == "unknown"
    if stated_order != "unknown":
        return not is_unknown and stated_order == "imaginary_first"
    subject = "this capture" if is_unknown else "the model's training captures"
    cause = (
        f"{source.name}: the Nexmon firmware of {subject} may store the real or the imaginary part "
        "first, and the CSI does not show whether the capture and the model have the same order."
    )
    if card.is_order_corrected and not (is_unknown and card.component_order == "unknown"):
        raise InputError(f"{cause} In the wrong order, predictions would be wrong. {ORDER_REMEDY}")
    message = f"{cause} Both are taken to come from the same firmware. {ORDER_REMEDY}"
    _log.warning("%s", escape_control_characters(message))
    return source.component_order == "imaginary_first"


def orient_array(
    card: ModelCard, csi: Complex64[np.ndarray, "frames antennas width"]
) -> Complex64[np.ndarray, "frames antennas width"]:
    """Returns `csi`, with real and imaginary parts exchanged if the model's covariance shows it."""
    source = Source("", UNSTATED_RECEIVER, "real_first")
    return swap_components(csi) if infer_swap(card, source, csi) else csi


def orient_captures(
    card: ModelCard, captures: Mapping[str, Capture], stated_order: ComponentOrder = "unknown"
) -> dict[str, Capture]:
    """Gives a set of captures the model's component order.

    Args:
        card: The model's card.
        captures: Captures by file name.
        stated_order: As for `infer_swap`.

    Returns:
        The captures, with `csi` in the model's order.

    Raises:
        InputError: As for `assume_swap`.
    """
    resolved = list(captures.values())
    # The model may still decide a capture that the other captures cannot.
    with suppress(InputError):
        resolved = resolve_captures(resolved, list(captures), stated_order)
    named = dict(zip(captures, resolved, strict=True))
    samples = {Source(name, x.receiver, x.component_order): x.csi for name, x in named.items()}
    for name in _list_swapped_sources(card, samples, stated_order):
        named[name] = dataclasses.replace(named[name], csi=swap_components(named[name].csi))
    return named


def orient_frames(
    card: ModelCard, frames: Frames, stated_order: ComponentOrder = "unknown"
) -> Frames:
    """Gives labeled frames the model's component order, capture by capture.

    Args:
        card: The model's card.
        frames: The frames, which are not modified.
        stated_order: As for `infer_swap`.

    Returns:
        The frames with `samples` in the model's order.

    Raises:
        InputError: As for `assume_swap`.
    """
    if not frames.is_csi or not can_differ_in_order(card, frames.receiver):
        return frames
    capture_rows = frames.group_rows_by_capture()
    first_frames = {
        Source(name, frames.receiver, frames.get_component_order(name)): frames.samples[
            rows[:MAX_EVIDENCE_FRAME_COUNT]
        ]
        for name, rows in capture_rows.items()
    }
    if not (names := _list_swapped_sources(card, first_frames, stated_order)):
        return frames
    samples = frames.samples.copy()
    for name in names:
        samples[capture_rows[name]] = swap_components(samples[capture_rows[name]])
    return dataclasses.replace(frames, samples=samples)


def _list_swapped_sources(
    card: ModelCard, samples: Mapping[Source, np.ndarray], stated_order: ComponentOrder
) -> Sequence[str]:
    """An undecided source follows the others with the same recorded order, if those agree."""
    swaps = {source: infer_swap(card, source, csi, stated_order) for source, csi in samples.items()}
    defaults: dict[ComponentOrder, bool] = {}
    for source, swap in swaps.items():
        if swap is None and (order := source.component_order) not in defaults:
            peers = {
                x for peer, x in swaps.items() if peer.component_order == order and x is not None
            }
            defaults[order] = (
                peers.pop() if len(peers) == 1 else assume_swap(card, source, stated_order)
            )
    return [
        source.name
        for source, swap in swaps.items()
        if (defaults[source.component_order] if swap is None else swap)
    ]
