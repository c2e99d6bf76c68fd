"""The `Capture` record that every reader returns, and operations on consecutive parts of one."""

# Without this, `inspect.signature(Capture)` would evaluate the jaxtyping names.
from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from csi2q_jax.captures.chunks import map_chunks
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float32, Float64, Shaped

type ComponentOrder = Literal["real_first", "imaginary_first", "unknown"]

METADATA_FILL_VALUES = {
    "rssi_dbm": np.float32("nan"),
    "snr_db": np.float32("nan"),
    "frequency_mhz": np.float32("nan"),
    "bandwidth_mhz": np.float32("nan"),
    "phy_format": np.str_(""),
    "receive_chain": np.str_(""),
}
"""The per-frame radio metadata fields, each with the value that means "not recorded"."""

_ROWS_PER_COPY = 12_000


def make_empty_column() -> np.ndarray:
    """Returns the default of a metadata field, which construction expands to "not recorded"."""
    return np.zeros(0)


class UnknownFormatError(InputError):
    """A file whose content matches no supported format, as opposed to a corrupt capture."""


@dataclass(frozen=True, eq=False)
class Capture:
    """The frames of one receiver, in file order.

    Attributes:
        csi: The first spatial stream on subcarriers -26..-1, 1..26 of one 20 MHz channel. It is
            always finite. An antenna that a frame lacks is all zeros.
        mac: The transmitter address, in lower case with colons; empty where it is unknown.
        time: Seconds on the capture's own clock.
        format: The capture tool or file type.
        receiver: The receiver type, such as "Intel 5300".
        measured: The subcarriers that were measured in every frame. The others were interpolated.
        skipped: The number of unusable frames, by reason.
        rssi_dbm: Received signal strength. In this field and the five below, NaN or the empty
            string means not recorded.
        snr_db: Signal-to-noise ratio per subcarrier, estimated from the strongest antenna's CSI.
        frequency_mhz: Center frequency of the 20 MHz channel that `csi` covers. That is the
            primary channel, unless the frame did not occupy it.
        bandwidth_mhz: Bandwidth of the frame.
        phy_format: "legacy", "HT", "VHT", "HE" or "EHT".
        receive_chain: The receive chains in antenna order, such as "A" or "BAC".
        component_order: The order of real and imaginary parts in the file. "imaginary_first" has
            been corrected in `csi`, and "unknown" has been read as real first.
        has_ambiguous_header: Whether the file's headers leave `component_order` open, so that it
            was inferred from the CSI.
    """

    csi: Complex64[np.ndarray, "frames antennas 52"]
    mac: Shaped[np.ndarray, " frames"]
    time: Float64[np.ndarray, " frames"]
    format: str
    receiver: str
    measured: Bool[np.ndarray, " 52"]
    skipped: Mapping[str, int]
    rssi_dbm: Float32[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    snr_db: Float32[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    frequency_mhz: Float32[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    bandwidth_mhz: Float32[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    phy_format: Shaped[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    receive_chain: Shaped[np.ndarray, " frames"] = field(default_factory=make_empty_column)
    component_order: ComponentOrder = "real_first"
    has_ambiguous_header: bool = False

    def __post_init__(self) -> None:
        for name, fill_value in METADATA_FILL_VALUES.items():
            if len(getattr(self, name)) == 0:
                object.__setattr__(self, name, np.full(len(self), fill_value))

    def __len__(self) -> int:
        return len(self.csi)


def take_frames(capture: Capture, rows: np.ndarray | slice) -> Capture:
    """Returns the frames of `capture` at `rows`, without its counts of skipped frames."""
    names = ("csi", "mac", "time", *METADATA_FILL_VALUES)
    columns: dict[str, Any] = {name: getattr(capture, name)[rows] for name in names}
    return replace(capture, skipped={}, **columns)


def concatenate_captures(parts: Iterable[Capture], expected_part_count: int = 1) -> Capture:
    """Joins consecutive parts of one capture.

    Each part's CSI is copied as it arrives, so that the next part can reuse its memory. Page
    faults on newly allocated memory cost more than decoding does.

    Args:
        parts: At least one part.
        expected_part_count: A hint for how much memory to preallocate.

    Returns:
        All frames, zero-padded to the largest antenna count of any part.
    """
    remaining_parts = iter(parts)
    first = next(remaining_parts)
    csi, frame_count, skipped = first.csi, len(first), Counter(first.skipped)
    measured = first.measured
    columns = {name: [getattr(first, name)] for name in ("mac", "time", *METADATA_FILL_VALUES)}
    for part in remaining_parts:
        end, antenna_count = frame_count + len(part), part.csi.shape[1]
        if end > len(csi) or antenna_count > csi.shape[1]:
            capacity = max(expected_part_count * len(first), 2 * end)
            csi = _pad_csi(csi[:frame_count], capacity, max(antenna_count, csi.shape[1]))
        _copy_csi(part.csi, csi[frame_count:end])
        frame_count, measured = end, measured & part.measured
        for name, values in columns.items():
            values.append(getattr(part, name))
        skipped.update(part.skipped)
    if csi is first.csi:
        return first
    csi.resize((frame_count, *csi.shape[1:]), refcheck=False)
    joined: dict[str, Any] = {name: np.concatenate(values) for name, values in columns.items()}
    return replace(first, csi=csi, measured=measured, skipped=dict(skipped), **joined)


def _pad_csi(
    csi: Complex64[np.ndarray, "n m 52"], frame_count: int, antenna_count: int
) -> Complex64[np.ndarray, "frames antennas 52"]:
    # Unlike `np.pad`, this does not write the padding, so its pages are not yet resident.
    padded = np.zeros((frame_count, antenna_count, SUBCARRIER_COUNT), np.complex64)
    _copy_csi(csi, padded[: len(csi)])
    return padded


def _copy_csi(
    source: Complex64[np.ndarray, "frames m 52"], target: Complex64[np.ndarray, "frames n 52"]
) -> None:
    def copy_chunk(frames: slice) -> None:
        target[frames, : source.shape[1]] = source[frames]

    map_chunks(copy_chunk, len(source), _ROWS_PER_COPY // source.shape[1])


def attach_trailing_skips(
    parts: Iterable[Capture], get_skipped: Callable[[], Mapping[str, int]]
) -> Iterator[Capture]:
    """Adds the frames skipped after the last usable frame to the counts of the last part.

    Args:
        parts: Consecutive parts of one capture.
        get_skipped: Returns the trailing counts; called once `parts` is exhausted.

    Yields:
        The same parts.
    """
    previous = None
    try:
        for part in parts:
            if previous is not None:
                yield previous
            previous = part
    except InputError:
        yield from filter(None, [previous])
        raise
    if previous is not None:
        if trailing := get_skipped():
            previous = replace(
                previous, skipped=dict(Counter(previous.skipped) + Counter(trailing))
            )
        yield previous
