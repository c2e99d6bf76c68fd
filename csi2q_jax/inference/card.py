"""What a model was trained on, and the check that other frames come from the same receiver."""

import dataclasses
import functools
from typing import Any

import numpy as np

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.captures.formats.arrays import UNSTATED_RECEIVER
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_likelihood import AMBIGUOUS_RECEIVERS, Precision, fit_precision
from csi2q_jax.errors import InputError
from csi2q_jax.inference.conditions import RadioConditions, summarize_conditions
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.utils.grouping import find_run_starts

# One receiver measures the pilot subcarriers in some PHY formats and not in others.
_PILOT_COUNT = 4
OVERRIDE_REMEDY = (
    "Train on captures like this one, or override the check with --any-receiver "
    "(any_receiver=True in Python)."
)


@dataclasses.dataclass(frozen=True)
class ModelCard:
    """The conditions under which a model is valid.

    Attributes:
        receiver: The kind of receiver that recorded the training captures.
        subcarriers: The subcarriers that it measured.
        sample_width: 52 for CSI, or the length of a time-domain preamble.
        antennas: The antennas of a frame that the model uses: "all" or "strongest".
        macs: The device that each known MAC address belongs to.
        about: The data, settings, scores and versions, for display only.
        conditions: The bands, channels, bandwidths, PHY formats and SNRs of the enrolled frames.
        component_order: "real_first" if the network was trained on CSI with its real and imaginary
            parts in their true positions, "imaginary_first" if they were exchanged, or "unknown".
        is_order_corrected: False if training read every capture as real first without examining
            it, as for model format 1.
        packed_precision: The result of `pack_precision` for the training CSI. It is empty unless
            the receiver type can have either component order.
        frame_hashes: The result of `record_frames` for the frames that trained the network. It is
            empty for model format 1.
    """

    receiver: str
    subcarriers: list[int]
    sample_width: int
    antennas: str
    macs: dict[str, str]
    about: dict[str, Any]
    conditions: RadioConditions = dataclasses.field(default_factory=RadioConditions)
    component_order: ComponentOrder = "real_first"
    is_order_corrected: bool = True
    packed_precision: list[list[float]] = dataclasses.field(default_factory=list, repr=False)
    frame_hashes: str = dataclasses.field(default="", repr=False)

    @functools.cached_property
    def precision(self) -> Precision | None:
        """The reference for `detect_swap`, if the card has one."""
        packed = np.array(self.packed_precision)
        return (packed + packed.T + 1j * (packed - packed.T)) / 2 if len(packed) else None


def build_card(frames: Frames, antennas: str, macs: dict[str, str]) -> ModelCard:
    """Describes a model's training frames.

    Args:
        frames: The training frames.
        antennas: The antennas of a frame that the model uses.
        macs: Device names by MAC address.

    Returns:
        The card, with an empty `about`.
    """
    needs_precision = frames.is_csi and has_ambiguous_order(frames.receiver)
    precision = fit_precision(frames.samples) if needs_precision else None
    return ModelCard(
        receiver=frames.receiver,
        subcarriers=SUBCARRIERS[frames.measured].tolist(),
        sample_width=frames.samples.shape[-1],
        antennas=antennas,
        macs=macs,
        about={},
        conditions=summarize_conditions(frames),
        component_order="unknown" if "unknown" in list_component_orders(frames) else "real_first",
        packed_precision=[] if precision is None else pack_precision(precision),
    )


def list_component_orders(frames: Frames) -> set[ComponentOrder]:
    """Returns the component orders of the captures in `frames`."""
    return {frames.get_component_order(x) for x in frames.capture[find_run_starts(frames.capture)]}


def has_ambiguous_order(receiver: str) -> bool:
    """Returns whether a model of `receiver` can be given captures in either component order."""
    return receiver == UNSTATED_RECEIVER or receiver in AMBIGUOUS_RECEIVERS


def pack_precision(precision: Precision) -> list[list[float]]:
    """Returns the sum of the symmetric real and the antisymmetric imaginary part of `precision`."""
    return list((precision.real + precision.imag).astype(float).round(2).tolist())


def require_compatible(card: ModelCard, frames: Capture | Frames, source_name: str) -> None:
    """Checks that frames come from the kind of receiver that a model was trained on.

    Args:
        card: The model's card.
        frames: The frames to identify.
        source_name: Their source, for the error message.

    Raises:
        InputError: The receiver differs, or did not measure the model's subcarriers.
    """
    if UNSTATED_RECEIVER in (frames.receiver, card.receiver):
        return
    missing_count = len(set(card.subcarriers) - set(SUBCARRIERS[frames.measured].tolist()))
    if frames.receiver != card.receiver:
        cause = f"comes from {frames.receiver}, and the model was trained on {card.receiver}"
    elif missing_count > _PILOT_COUNT:
        cause = f"lacks {missing_count} of the subcarriers that the model was trained on"
    else:
        return
    raise InputError(
        f"{source_name}: {cause}. A receiver adds its own distortion, so the predictions would be "
        f"confident and wrong. {OVERRIDE_REMEDY}"
    )
