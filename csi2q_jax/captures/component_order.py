"""Infers from the delay profile whether a file stores the real or the imaginary part first.

Nexmon firmware with the original header exists in both orders. Reading the wrong order gives
j conj(H), whose impulse response runs backwards in time. A physical response is causal: it rises
sharply and decays slowly, both from multipath and from the receiver's DC filter, whose tail is
present in every 20 MHz Broadcom capture.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures.capture import Capture, ComponentOrder, concatenate_captures
from csi2q_jax.captures.quality import (
    compute_adjacent_correlation,
    compute_energy,
    make_delay_phasors,
    project_rows,
    select_strongest_antenna,
)
from csi2q_jax.captures.subcarriers import make_complex
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Complex64, Integer

type OrderEvidence = Integer[np.ndarray, " 3"]
"""Counts of the frames that indicate real first, imaginary first, and neither."""

# Delay ranges, in samples from the mean delay, that are compared with their mirror images. Both
# must agree, so that one early path (such as a cyclic shift) is not mistaken for a reversed tail.
_TAIL_DELAYS = (np.arange(7, 12), np.arange(12, 17))
# On the side without a tail, these delays measure the noise floor.
_NOISE_DELAYS = np.arange(17, 27)
_RANGE_STARTS = np.cumsum([0, *map(len, _TAIL_DELAYS)])
_REFERENCE_DELAYS = np.arange(20, 33)
_MIN_TAIL_RATIO = 5.0
# A weaker tail in each range, relative to the whole profile, can be the window's sidelobes.
_MIN_TAIL_FRACTIONS = 10 ** (np.array([[-28], [-39]]) / 10)
_WINDOW = np.cos(np.pi * SUBCARRIERS / (2 * SUBCARRIERS[-1] + 2)) ** 2
_MIN_VOTE_COUNT = 3
_MIN_VOTE_FRACTION = 0.25
_MIN_VOTE_RATIO = 10
_MAX_BUFFERED_FRAME_COUNT = 16
_MAX_EVIDENCE_FRAME_COUNT = 256


def swap_components(csi: Complex64[np.ndarray, "*shape"]) -> Complex64[np.ndarray, "*shape"]:
    """Exchanges real and imaginary parts.

    Args:
        csi: Complex values H.

    Returns:
        j conj(H). Applying the function twice restores H exactly.
    """
    return make_complex(csi.imag, csi.real)


def compute_order_evidence(csi: Complex64[np.ndarray, "frames antennas 52"]) -> OrderEvidence:
    """Counts the frames whose delay profile is clearly causal or clearly reversed.

    Args:
        csi: Frames that were read with the real part first.

    Returns:
        Counts that are additive over frames and captures.
    """
    return np.asarray(_cast_votes(csi).sum(axis=0))


def decide_component_order(evidence: OrderEvidence) -> ComponentOrder:
    """Converts summed evidence to a decision.

    Args:
        evidence: A sum of results of `compute_order_evidence`.

    Returns:
        The order that at least 3 frames and a quarter of all frames indicate, with a majority of
        10 to 1; otherwise "unknown".
    """
    real_votes, imaginary_votes, _ = evidence.tolist()
    required_votes = max(
        _MIN_VOTE_COUNT,
        _MIN_VOTE_FRACTION * evidence.sum(),
        _MIN_VOTE_RATIO * min(real_votes, imaginary_votes),
    )
    if max(real_votes, imaginary_votes) < required_votes:
        return "unknown"
    return "real_first" if real_votes > imaginary_votes else "imaginary_first"


def apply_component_order(capture: Capture, order: ComponentOrder) -> Capture:
    """Reinterprets a capture as having been stored in a given order.

    Args:
        capture: A capture in any state, including one that has been corrected.
        order: The order in the file. "unknown" gives the CSI as read with the real part first.

    Returns:
        The capture with `component_order` set, and its CSI swapped if that requires it.
    """
    needs_swap = (order == "imaginary_first") != (capture.component_order == "imaginary_first")
    csi = swap_components(capture.csi) if needs_swap else capture.csi
    return replace(capture, csi=csi, component_order=order)


def resolve_component_order(
    captures: Sequence[Capture], names: Sequence[str] | None = None
) -> list[Capture]:
    """Determines the order of the undetermined captures in a set that one model will use.

    Each one is first tested over its whole length. The rest are assumed to come from the same
    firmware as the set's other captures with an ambiguous header, provided that those agree and
    that nothing in the capture contradicts them.

    Args:
        captures: Whole captures.
        names: Their file names, for the error message.

    Returns:
        The captures in the same order. For each receiver type, either none or all are "unknown".

    Raises:
        InputError: Some captures of a receiver type are determined and others cannot be.
    """
    resolved = list(captures)
    names = names or [f"capture {index + 1}" for index in range(len(captures))]
    for receiver in {capture.receiver for capture in captures}:
        members = [index for index, capture in enumerate(captures) if capture.receiver == receiver]
        evidence = {
            index: _sample_evidence(captures[index])
            for index in members
            if captures[index].component_order == "unknown"
        }
        for index, counts in list(evidence.items()):
            if (order := decide_component_order(counts)) != "unknown":
                resolved[index] = apply_component_order(captures[index], order)
                del evidence[index]
        if not evidence:
            continue
        determined = [index for index in members if index not in evidence]
        peer_orders = {
            resolved[index].component_order
            for index in determined
            if captures[index].has_ambiguous_header
            or captures[index].component_order != "real_first"
        }
        order = decide_component_order(np.sum(list(evidence.values()), axis=0))
        if order == "unknown" and len(peer_orders) == 1:
            (order,) = peer_orders
        unresolved = [index for index in evidence if not _is_consistent(evidence[index], order)]
        if not unresolved:
            for index in evidence:
                resolved[index] = apply_component_order(captures[index], order)
        elif determined:
            raise InputError(
                f"{names[unresolved[0]]}: this Nexmon firmware may store the imaginary part first, "
                "and neither the header nor the CSI shows whether it does, so the capture may be "
                f"the complex conjugate of others such as {names[determined[0]]}. Record all "
                "captures with one firmware version, or state the component order."
            )
    return resolved


class ComponentOrderDetector:
    """Decides the order of a stream once, and applies it to every part.

    The decision is made at the first frame at which the evidence suffices, or is "unknown" after
    16 frames. Frames are buffered until then, so it does not depend on the sizes of the parts.
    """

    def __init__(self) -> None:
        self._order: ComponentOrder | None = None
        self._buffered: Capture | None = None

    def correct_part(self, part: Capture | None, is_final: bool) -> Capture | None:
        """Corrects the next part of the stream.

        Args:
            part: The next frames, if there are any.
            is_final: Whether the stream ends after them.

        Returns:
            The frames whose order is now decided, if there are any.
        """
        if self._buffered is not None:
            part = concatenate_captures(filter(None, [self._buffered, part]))
            self._buffered = None
        if part is None or not part.has_ambiguous_header:
            return part
        if self._order is None:
            running_evidence = _cast_votes(part.csi[:_MAX_BUFFERED_FRAME_COUNT]).cumsum(axis=0)
            for evidence in running_evidence:
                if (order := decide_component_order(evidence)) != "unknown":
                    break
            if order == "unknown" and len(part) < _MAX_BUFFERED_FRAME_COUNT and not is_final:
                self._buffered = part
                return None
            self._order = order
        return apply_component_order(part, self._order)


def _sample_evidence(capture: Capture) -> OrderEvidence:
    return compute_order_evidence(capture.csi[:: len(capture) // _MAX_EVIDENCE_FRAME_COUNT + 1])


def _is_consistent(evidence: OrderEvidence, order: ComponentOrder) -> bool:
    """Whether `order` is determined, and has no fewer votes than the other order."""
    real_votes, imaginary_votes, _ = evidence.tolist()
    if order == "real_first":
        return bool(real_votes >= imaginary_votes)
    return order == "imaginary_first" and imaginary_votes >= real_votes


def _cast_votes(
    csi: Complex64[np.ndarray, "frames antennas 52"],
) -> Integer[np.ndarray, "frames 3"]:
    """Each frame's evidence, as a one-hot row."""
    strongest = select_strongest_antenna(np.ascontiguousarray(csi, np.complex128))
    slope = np.angle(compute_adjacent_correlation(strongest))
    centered = strongest * _WINDOW * make_delay_phasors(slope * FFT_SIZE / (2 * np.pi))
    # Conjugation reverses the delay axis, so the same filters measure the mirror image.
    responses = project_rows(np.concatenate([centered, centered.conj()]), _build_tail_filters())
    energies = np.add.reduceat(np.abs(responses) ** 2, _RANGE_STARTS, axis=1)
    late, early = energies[: len(csi)].T, energies[len(csi) :].T
    min_tail = _MIN_TAIL_FRACTIONS * FFT_SIZE * compute_energy(centered)

    def has_tail(side: np.ndarray, mirror: np.ndarray) -> np.ndarray:
        noise_floor = mirror[-1] * len(_TAIL_DELAYS[0]) / len(_NOISE_DELAYS)
        background = np.maximum(mirror[:-1], noise_floor)
        return (side[:-1] > np.maximum(_MIN_TAIL_RATIO * background, min_tail)).all(axis=0)

    is_causal, is_reversed = has_tail(late, early), has_tail(early, late)
    return np.stack([is_causal, is_reversed, ~is_causal & ~is_reversed], axis=1).astype(np.int64)


@cache
def _build_tail_filters() -> np.ndarray:
    """The matrix that maps windowed CSI to its impulse response at each range of delays."""
    # The missing DC subcarrier adds one constant to all delays. It is measured at the most
    # distant delays on both sides, and subtracted.
    distant_delays = np.concatenate([-_REFERENCE_DELAYS, _REFERENCE_DELAYS])
    constant = make_delay_phasors(distant_delays).mean(axis=0)
    delays = np.concatenate([*_TAIL_DELAYS, _NOISE_DELAYS])
    return np.ascontiguousarray((make_delay_phasors(-delays) - constant).T)
