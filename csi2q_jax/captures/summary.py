"""Statistics of a capture, accumulated in one pass and in constant memory."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.captures.quality import select_strongest_antenna
from csi2q_jax.captures.reading import iter_capture
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex64, Float, Integer, Shaped

CATEGORICAL_FIELDS = ("frequency_mhz", "bandwidth_mhz", "phy_format", "receive_chain")
LEVEL_FIELDS = ("rssi_dbm", "snr_db")

_MAX_SAMPLE_SIZE = 4096
_BINS_PER_DB = 10
_MAX_LEVEL_DB = 200
_BIN_COUNT = 2 * _MAX_LEVEL_DB * _BINS_PER_DB + 1


class LevelStatistics(NamedTuple):
    """The distribution of a quantity in decibels, to the nearest 0.1 dB."""

    min: float
    median: float
    max: float


@dataclass(frozen=True, eq=False)
class Summary:
    """The content of one capture file.

    Attributes:
        name: The path.
        format: The capture tool or file type.
        receiver: The receiver type.
        component_order: The order of real and imaginary parts in the file.
        antenna_count: The largest number of antennas in a frame.
        measured: The subcarriers that were measured in every frame.
        transmitters: Frame counts by MAC address; the empty string stands for an unknown address.
        skipped: Counts of unusable frames by reason.
        categories: For each of `CATEGORICAL_FIELDS`, frame counts by recorded value.
        levels: For each of `LEVEL_FIELDS`, its statistics, or None if no frame records it.
        first_time: The earliest timestamp in seconds.
        last_time: The latest timestamp in seconds.
        sample_csi: Evenly spaced frames, each on its strongest antenna.
        sample_mac: The transmitters of those frames.
    """

    name: str
    format: str
    receiver: str
    component_order: ComponentOrder
    antenna_count: int
    measured: Bool[np.ndarray, " 52"]
    transmitters: Counter[str]
    skipped: Counter[str]
    categories: dict[str, Counter[Any]]
    levels: dict[str, LevelStatistics | None]
    first_time: float
    last_time: float
    sample_csi: Complex64[np.ndarray, "sample 52"]
    sample_mac: Shaped[np.ndarray, " sample"]


def summarize_capture(path: str | os.PathLike[str]) -> Summary:
    """Reads a capture file of any size.

    Args:
        path: The file.

    Returns:
        Its statistics.

    Raises:
        InputError: The file cannot be read as a capture.
    """
    counts: dict[str, Counter[Any]] = {name: Counter() for name in ("mac", *CATEGORICAL_FIELDS)}
    histograms = {name: np.zeros(_BIN_COUNT, np.int64) for name in LEVEL_FIELDS}
    skipped: Counter[str] = Counter()
    antenna_count, measured = 0, np.ones(SUBCARRIER_COUNT, bool)
    first_time, last_time = np.inf, -np.inf
    sample_csi, sample_mac = np.zeros((0, SUBCARRIER_COUNT), np.complex64), np.zeros(0, "U17")
    frame_count, stride = 0, 1
    for part in iter_capture(path):
        for name, counter in counts.items():
            counter.update(_count_values(getattr(part, name)))
        for name, histogram in histograms.items():
            histogram += _compute_histogram(getattr(part, name))
        skipped.update(part.skipped)
        antenna_count, measured = max(antenna_count, part.csi.shape[1]), measured & part.measured
        first_time, last_time = min(first_time, part.time.min()), max(last_time, part.time.max())

        sampled = slice(-frame_count % stride, None, stride)
        with np.errstate(over="ignore"):
            sample_csi = np.concatenate([sample_csi, select_strongest_antenna(part.csi[sampled])])
        sample_mac = np.concatenate([sample_mac, part.mac[sampled]])
        frame_count += len(part)
        while len(sample_csi) > _MAX_SAMPLE_SIZE:
            sample_csi, sample_mac, stride = sample_csi[::2], sample_mac[::2], 2 * stride
    for name in CATEGORICAL_FIELDS:
        del counts[name][""]
    return Summary(
        name=os.fspath(path),
        format=part.format,
        receiver=part.receiver,
        component_order=part.component_order,
        antenna_count=antenna_count,
        measured=measured,
        transmitters=counts.pop("mac"),
        skipped=skipped,
        categories=counts,
        levels={name: _compute_statistics(histogram) for name, histogram in histograms.items()},
        first_time=float(first_time),
        last_time=float(last_time),
        sample_csi=sample_csi,
        sample_mac=sample_mac,
    )


def _count_values(values: Shaped[np.ndarray, " frames"]) -> dict[Any, int]:
    """Counts the values other than NaN."""
    if values.dtype.kind == "f":
        values = values[np.isfinite(values)]
    # Most columns are constant, which one comparison of bytes shows.
    if len(values) and values.tobytes() == values[:1].tobytes() * len(values):
        return {values[0].item(): len(values)}
    return Counter(values.tolist())


def _compute_histogram(levels_db: Float[np.ndarray, " frames"]) -> Integer[np.ndarray, " bins"]:
    clipped = np.clip(levels_db[np.isfinite(levels_db)], -_MAX_LEVEL_DB, _MAX_LEVEL_DB)
    bins = np.rint((clipped + _MAX_LEVEL_DB) * _BINS_PER_DB).astype(np.int64)
    return np.bincount(bins, minlength=_BIN_COUNT)


def _compute_statistics(histogram: Integer[np.ndarray, " bins"]) -> LevelStatistics | None:
    cumulative = histogram.cumsum()
    if not (total := cumulative[-1]):
        return None
    bins = cumulative.searchsorted([1, (total + 1) // 2, total])
    return LevelStatistics(*((bins - _BIN_COUNT // 2) / _BINS_PER_DB).tolist())
