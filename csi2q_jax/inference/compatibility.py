"""The checks and corrections between a reader and a model, for streams and for labeled frames."""

import dataclasses
import logging
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from csi2q_jax.captures.capture import Capture, ComponentOrder, concatenate_captures
from csi2q_jax.captures.component_order import swap_components
from csi2q_jax.captures.formats.arrays import UNSTATED_RECEIVER
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_likelihood import MAX_EVIDENCE_FRAME_COUNT, detect_swap
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import OVERRIDE_REMEDY, ModelCard, require_compatible
from csi2q_jax.inference.conditions import (
    RadioConditions,
    describe_mismatch,
    find_supported_frames,
    format_channels,
)
from csi2q_jax.inference.orientation import (
    Source,
    assume_swap,
    can_differ_in_order,
    infer_swap,
    orient_frames,
)
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.grouping import factorize_labels, group_indices

_log = logging.getLogger(__name__)
# A stream is refused once it has given this many frames, over this long, with no supported one.
# A burst of wide frames can fill the count between two beacons.
_MIN_REFUSAL_FRAME_COUNT, _MIN_REFUSAL_SECONDS = 1000, 10
_MAX_REFUSAL_FRAME_COUNT = 100_000


class CheckedPart(NamedTuple):
    """Frames that a model can be applied to.

    Attributes:
        capture: The frames in the model's component order. An unsupported frame is all zeros,
            which every model treats as unusable.
        is_supported: Whether each frame has a band and a bandwidth of the training frames.
    """

    capture: Capture
    is_supported: Bool[np.ndarray, " frames"]


class CompatibilityFilter:
    """Checks the consecutive parts of one stream against a model's card.

    The first frames are buffered until one is supported and the component order is decided, so
    that no result depends on the sizes of the parts.

    Args:
        card: The model's card.
        name: The stream's name, for messages.
        any_receiver: Accept any receiver type, band and bandwidth.
        component_order: The order of Nexmon captures that do not show theirs.
    """

    def __init__(
        self,
        card: ModelCard,
        name: str,
        any_receiver: bool = False,
        component_order: ComponentOrder = "unknown",
    ) -> None:
        self._card, self._name = card, name
        self._any_receiver, self._stated_order = any_receiver, component_order
        self._conditions = RadioConditions() if any_receiver else card.conditions
        self._has_supported_frame = False
        self._unsupported_parts: list[Capture] = []
        self._unsupported_count = 0
        self._undecided: Capture | None = None
        # The source changes if a followed file is replaced by one from other firmware.
        self._swaps: dict[Source, bool] = {}
        self._swaps_by_mac: dict[str, bool] = {}
        self._supported_metadata = b""
        self._warned_kinds: set[str] = set()

    def update(self, part: Capture) -> list[CheckedPart]:
        """Checks the next frames.

        Args:
            part: The frames received since the last call.

        Returns:
            The frames that are ready, in their order of arrival.

        Raises:
            InputError: The receiver type differs, the stream has no supported frame in its first
                1,000 frames and 10 seconds, or its component order cannot be determined.
        """
        if not self._any_receiver:
            require_compatible(self._card, part, self._name)
        released = self._await_supported_frame(part)
        return [self._mask_part(oriented) for x in released for oriented in self._orient_part(x)]

    def finish(self) -> list[CheckedPart]:
        """Ends the stream.

        Returns:
            The frames that were still buffered.

        Raises:
            InputError: No frame was supported, or the component order cannot be determined.
        """
        if self._unsupported_parts:
            raise self._refuse_stream()
        return [*map(self._mask_part, self._release_undecided(is_final=True))]

    def iter_parts(self, parts: Iterable[Capture]) -> Iterator[CheckedPart]:
        """Yields the results of `update` for each of `parts`, and then those of `finish`."""
        for part in parts:
            yield from self.update(part)
        yield from self.finish()

    def _await_supported_frame(self, part: Capture) -> list[Capture]:
        if self._has_supported_frame or not len(part):
            return [part]
        self._unsupported_parts.append(part)
        is_supported = find_supported_frames(self._conditions, part)
        leading_count = int(is_supported.argmax()) if is_supported.any() else len(part)
        counts = self._unsupported_count + np.arange(1, leading_count + 1)
        seconds = np.abs(part.time[:leading_count] - self._unsupported_parts[0].time[0])
        is_overdue = (counts >= _MIN_REFUSAL_FRAME_COUNT) & (seconds >= _MIN_REFUSAL_SECONDS)
        if (is_overdue | (counts >= _MAX_REFUSAL_FRAME_COUNT)).any():
            raise self._refuse_stream()
        self._unsupported_count += leading_count
        if leading_count == len(part):
            return []
        parts, self._unsupported_parts, self._has_supported_frame = (
            self._unsupported_parts,
            [],
            True,
        )
        return parts

    def _refuse_stream(self) -> InputError:
        first_part, self._unsupported_parts = self._unsupported_parts[0], []
        return _make_mismatch_error(self._conditions, first_part, 0, self._name, OVERRIDE_REMEDY)

    def _orient_part(self, part: Capture) -> list[Capture]:
        if not len(part):
            return [part]
        released = []
        if self._undecided and self._get_source(self._undecided) != self._get_source(part):
            released = self._release_undecided(is_final=True)
        self._undecided = concatenate_captures(filter(None, [self._undecided, part]))
        return released + self._release_undecided(is_final=False)

    def _release_undecided(self, is_final: bool) -> list[Capture]:
        part, self._undecided = self._undecided, None
        if part is None:
            return []
        if (source := self._get_source(part)) not in self._swaps:
            swap = infer_swap(self._card, source, part.csi, self._stated_order, is_final)
            if swap is None:
                has_all_evidence = len(part) >= MAX_EVIDENCE_FRAME_COUNT or is_final
                if self._card.precision is not None and not has_all_evidence:
                    self._undecided = part
                    return []
                swap = assume_swap(self._card, source, self._stated_order)
            self._swaps[source] = swap
        needs_swap = np.full(len(part), self._swaps[source])
        if part.receiver == UNSTATED_RECEIVER and can_differ_in_order(self._card, part.receiver):
            self._override_by_transmitter(part, needs_swap)
        if needs_swap.any():
            csi = np.where(needs_swap[:, None, None], swap_components(part.csi), part.csi)
            part = dataclasses.replace(part, csi=csi)
        return [part]

    def _override_by_transmitter(self, part: Capture, needs_swap: np.ndarray) -> None:
        """An array can join several captures, of which the reader corrected only some."""
        if (precision := self._card.precision) is None:
            return
        macs, mac_indices = factorize_labels(part.mac)
        for mac, rows in zip(macs.tolist(), group_indices(mac_indices), strict=True):
            if (swap := self._swaps_by_mac.get(mac)) is None:
                swap = detect_swap(precision, part.csi[rows[:MAX_EVIDENCE_FRAME_COUNT]], False)
            if swap is not None:
                needs_swap[rows] = self._swaps_by_mac[mac] = swap

    def _get_source(self, part: Capture) -> Source:
        return Source(self._name, part.receiver, part.component_order)

    def _mask_part(self, part: Capture) -> CheckedPart:
        # A live stream has many small parts with the same metadata, which are checked only once.
        metadata = np.stack([part.frequency_mhz, part.bandwidth_mhz], axis=1).tobytes()
        if metadata == self._supported_metadata * len(part):
            return CheckedPart(part, np.ones(len(part), bool))
        is_supported = find_supported_frames(self._conditions, part)
        for kind, (_, message) in _list_warnings(self._conditions, part, is_supported).items():
            if kind not in self._warned_kinds:
                self._warned_kinds.add(kind)
                _log_warning(self._name, message)
        if is_supported.all():
            self._supported_metadata = metadata[: len(metadata) // len(part)]
            return CheckedPart(part, is_supported)
        masked = dataclasses.replace(part, csi=part.csi * is_supported[:, None, None])
        return CheckedPart(masked, is_supported)


def check_frames(
    card: ModelCard,
    frames: Frames,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
) -> Frames:
    """Does for labeled frames what `CompatibilityFilter` does for a stream.

    Args:
        card: The model's card.
        frames: The frames, which are not modified.
        any_receiver: Accept any receiver type, band and bandwidth.
        component_order: The order of Nexmon captures that do not show theirs.

    Returns:
        The frames in the model's component order. An unsupported frame is all zeros.

    Raises:
        InputError: The receiver type differs, a capture has no supported frame, or its component
            order cannot be determined.
    """
    if not len(frames):
        return frames
    if not any_receiver:
        require_compatible(card, frames, str(frames.capture[0]))
        frames = mask_unsupported_frames(card.conditions, frames)
    return orient_frames(card, frames, component_order)


def mask_unsupported_frames(conditions: RadioConditions, frames: Frames) -> Frames:
    """Makes the frames of another band or bandwidth unusable, and logs the differences.

    Args:
        conditions: The model's conditions.
        frames: The frames, which are not modified.

    Returns:
        The frames, with zeros as the samples of the unsupported ones.

    Raises:
        InputError: A capture has no supported frame.
    """
    require_supported_captures(conditions, frames, OVERRIDE_REMEDY)
    is_supported = find_supported_frames(conditions, frames)
    for index, message in _list_warnings(conditions, frames, is_supported).values():
        _log_warning(frames.capture[index], message)
    if is_supported.all():
        return frames
    return dataclasses.replace(frames, samples=frames.samples * is_supported[:, None, None])


def find_unsupported_captures(conditions: RadioConditions, frames: Frames) -> dict[str, np.ndarray]:
    """Returns the rows of each capture in `frames` of which `conditions` support no frame."""
    if (is_supported := find_supported_frames(conditions, frames)).all():
        return {}
    capture_rows = frames.group_rows_by_capture()
    return {name: rows for name, rows in capture_rows.items() if not is_supported[rows].any()}


def require_supported_captures(conditions: RadioConditions, frames: Frames, remedy: str) -> None:
    """Checks that each capture has a frame of the model's band and bandwidth.

    Args:
        conditions: The model's conditions.
        frames: Labeled frames.
        remedy: The last sentence of the error message.

    Raises:
        InputError: A capture has no such frame.
    """
    for name, rows in find_unsupported_captures(conditions, frames).items():
        raise _make_mismatch_error(conditions, frames, rows[0], name, remedy)


def _make_mismatch_error(
    conditions: RadioConditions, frames: Capture | Frames, index: int, name: str, remedy: str
) -> InputError:
    return InputError(
        f"{name}: its frames {describe_mismatch(conditions, frames, index)}. The hardware's "
        "response depends on the band and the bandwidth, so the predictions would be unreliable. "
        f"{remedy}"
    )


def _list_warnings(
    conditions: RadioConditions, frames: Capture | Frames, is_supported: np.ndarray
) -> dict[str, tuple[int, str]]:
    """Returns the first affected frame and a message, by the kind of difference."""
    warnings = {}
    if not is_supported.all():
        index = int(is_supported.argmin())
        mismatch = describe_mismatch(conditions, frames, index)
        warnings["unsupported"] = index, f"some frames {mismatch}, so those frames are unusable."
    if frequencies := conditions.get("frequencies_mhz"):
        is_new = is_supported & ~np.isin(frames.frequency_mhz, frequencies)
        if (is_new := is_new & np.isfinite(frames.frequency_mhz)).any():
            index = int(is_new.argmax())
            channel = format_channels([frames.frequency_mhz[index]])
            message = (
                f"channel {channel} is not among the model's ({format_channels(frequencies)}), "
                "which can lower the accuracy."
            )
            warnings["channel"] = index, message
    return warnings


def _log_warning(name: str, message: str) -> None:
    _log.warning("%s: %s", escape_control_characters(name), message)
