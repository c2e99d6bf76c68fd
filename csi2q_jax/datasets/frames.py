"""Labeled frames in memory, with the capture and the radio metadata of each."""

# Without this, `inspect.signature(Frames)` would evaluate the jaxtyping names.
from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from csi2q_jax.captures.capture import (
    METADATA_FILL_VALUES,
    Capture,
    ComponentOrder,
    make_empty_column,
)
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.grouping import factorize_labels, find_run_starts, group_indices

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float32, Float64, Shaped

_LABEL_FIELDS = ("device", "capture", "mac", "time")


@dataclasses.dataclass(frozen=True)
class Frames:
    """A labeled data set in memory.

    The metadata fields (`rssi_dbm` and those after it) are optional and mean what they mean in
    `Capture`. A metadata column that has one value throughout is a read-only broadcast view, which
    takes no memory.

    Attributes:
        samples: CSI if the last axis has length 52. Otherwise time-domain preambles: raw IQ, or
            CSI that is already transformed. An antenna that a frame lacks is all zeros.
        device: Device name, which is the class label.
        capture: Name of the recording. Splits keep captures disjoint. Within a capture, frames
            are in order of reception.
        mac: Transmitter address, or the empty string if it is not recorded.
        time: Seconds on the capture's own clock.
        receiver: Receiver type, common to all frames.
        measured: Mask of the subcarriers that every frame measured. The others are interpolated.
        component_orders: `Capture.component_order` by capture name. A capture without an entry is
            "real_first", and an entry can outlast the frames of its capture.
    """

    samples: Complex64[np.ndarray, "frames antennas width"]
    device: Shaped[np.ndarray, " frames"]
    capture: Shaped[np.ndarray, " frames"]
    mac: Shaped[np.ndarray, " frames"]
    time: Float64[np.ndarray, " frames"]
    receiver: str
    measured: Bool[np.ndarray, " 52"]
    rssi_dbm: Float32[np.ndarray, " frames"] = dataclasses.field(default_factory=make_empty_column)
    snr_db: Float32[np.ndarray, " frames"] = dataclasses.field(default_factory=make_empty_column)
    frequency_mhz: Float32[np.ndarray, " frames"] = dataclasses.field(
        default_factory=make_empty_column
    )
    bandwidth_mhz: Float32[np.ndarray, " frames"] = dataclasses.field(
        default_factory=make_empty_column
    )
    phy_format: Shaped[np.ndarray, " frames"] = dataclasses.field(default_factory=make_empty_column)
    receive_chain: Shaped[np.ndarray, " frames"] = dataclasses.field(
        default_factory=make_empty_column
    )
    component_orders: Mapping[str, ComponentOrder] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, fill_value in METADATA_FILL_VALUES.items():
            column = getattr(self, name)
            if len(column) == 0 or _is_constant(column):
                value = column[0] if len(column) else fill_value
                object.__setattr__(self, name, np.broadcast_to(value, len(self)))

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, rows: np.ndarray | slice) -> Frames:
        columns = {name: getattr(self, name)[rows] for name in ("samples", *_LABEL_FIELDS)}
        for name in METADATA_FILL_VALUES:
            column = getattr(self, name)
            # Construction broadcasts a constant column to the new length.
            columns[name] = column if column.strides == (0,) else column[rows]
        return dataclasses.replace(self, **columns)

    @property
    def is_csi(self) -> bool:
        """Whether `samples` holds CSI, as opposed to time-domain preambles."""
        return self.samples.shape[-1] == SUBCARRIER_COUNT

    @property
    def names(self) -> tuple[str, ...]:
        """The distinct device names, sorted."""
        return tuple(np.unique(self.device[find_run_starts(self.device)]).tolist())

    def get_component_order(self, capture_name: str) -> ComponentOrder:
        """Returns `Capture.component_order` of the capture called `capture_name`."""
        return self.component_orders.get(capture_name, "real_first")

    def group_rows_by_capture(self) -> dict[str, np.ndarray]:
        """Returns the ascending row indices of each capture, by capture name."""
        if not len(self):
            return {}
        names, capture_indices = factorize_labels(self.capture)
        return dict(zip(names.tolist(), group_indices(capture_indices), strict=True))


def _is_constant(column: Shaped[np.ndarray, " frames"]) -> bool:
    if column.strides == (0,):
        return True
    is_nan = column[0] != column[0]
    return bool((column != column if is_nan else column == column[0]).all())


def make_frames(
    samples: Complex64[np.ndarray, "frames antennas width"],
    device: Shaped[np.ndarray, " frames"],
    capture: Shaped[np.ndarray, " frames"],
    receiver: str,
) -> Frames:
    """Builds frames for a source without MAC addresses, timestamps or missing subcarriers.

    Args:
        samples: CSI or preambles.
        device: Device name of each frame.
        capture: Capture name of each frame.
        receiver: Receiver type.

    Returns:
        Frames with empty MAC addresses, zero timestamps and no metadata.
    """
    frame_count = len(samples)
    return Frames(
        samples=np.asarray(samples, np.complex64),
        device=np.asarray(device, str),
        capture=np.asarray(capture, str),
        mac=np.full(frame_count, ""),
        time=np.zeros(frame_count),
        receiver=receiver,
        measured=np.ones(SUBCARRIER_COUNT, bool),
    )


def label_capture(
    capture: Capture, device: Shaped[np.ndarray, " frames"], capture_name: str
) -> Frames:
    """Attaches labels to all frames of a capture.

    Args:
        capture: The capture, whose arrays are shared with the result.
        device: Device name of each frame.
        capture_name: Name of the capture, usually its path.

    Returns:
        The labeled frames, with the capture's metadata.
    """
    return Frames(
        samples=capture.csi,
        device=device,
        # An object array shares one string; a fixed-width array would copy it into every frame.
        capture=np.full(len(capture), capture_name, object),
        mac=capture.mac,
        time=capture.time,
        receiver=capture.receiver,
        measured=capture.measured,
        component_orders={capture_name: capture.component_order},
        **{name: getattr(capture, name) for name in METADATA_FILL_VALUES},
    )


def select_strongest_antenna(
    samples: Complex64[np.ndarray, "frames antennas width"],
) -> Complex64[np.ndarray, "frames 1 width"]:
    """Selects each frame's antenna with the largest finite sum of magnitudes.

    Args:
        samples: CSI or preambles, as a NumPy or JAX array.

    Returns:
        The samples of one antenna per frame.
    """
    xp: Any = samples.__array_namespace__()
    antenna_index = xp.nan_to_num(abs(samples).sum(-1), posinf=0).argmax(1)
    return samples[np.arange(len(samples)), antenna_index][:, None]


def concatenate(parts: Sequence[Frames]) -> Frames:
    """Concatenates frames of one receiver type.

    Args:
        parts: At least one set of frames. All have the same sample width.

    Returns:
        All frames in order, zero-padded to the largest antenna count.
    """
    antenna_count = max(part.samples.shape[1] for part in parts)
    shape = (sum(map(len, parts)), antenna_count, parts[0].samples.shape[2])
    samples = np.zeros(shape, np.complex64)
    start = 0
    for part in parts:
        samples[start : start + len(part), : part.samples.shape[1]] = part.samples
        start += len(part)
    columns = {
        name: np.concatenate([getattr(part, name) for part in parts])
        for name in (*_LABEL_FIELDS, *METADATA_FILL_VALUES)
    }
    measured = np.asarray(np.all([part.measured for part in parts], axis=0))
    return Frames(
        samples=samples,
        receiver=parts[0].receiver,
        measured=measured,
        component_orders={k: v for part in parts for k, v in part.component_orders.items()},
        **columns,
    )
