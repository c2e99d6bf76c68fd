"""Preambles from files of segmented packets: WiSig's and the CSI²Q authors'."""

import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex64

from csi2q_jax.captures.formats.iq import check_sample_rate, validate_samples
from csi2q_jax.captures.formats.matlab import load_mat
from csi2q_jax.captures.formats.pickles import load_pickle
from csi2q_jax.errors import InputError
from csi2q_jax.phy.detection import extract_segments, find_preambles, resample
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SAMPLE_RATE
from csi2q_jax.phy.receiver import STF_PERIOD, WINDOW_BACKOFF

PICKLE_SUFFIXES = (".pkl", ".pickle")
_WISIG_SAMPLE_RATE = 25e6
_WISIG_SAMPLE_COUNT = 256

# In samples at 20 Msps: the start of a packet that is searched, and the zeros between packets.
_SEARCH_LENGTH, _GAP_LENGTH = 1024, 256
_CELL_ARRAY_NAMES = ("packet_log", "csi_all")
_PACKETS_PER_BATCH = 256


class PreambleGroup(NamedTuple):
    """The preambles of one device in one capture of a pickle.

    Attributes:
        device: The transmitter's label.
        capture: The receiver and the date, or an index if the file names neither.
        samples: The preambles at 20 Msps.
        is_equalized: Whether the channel has been removed from them.
    """

    device: str
    capture: str
    samples: Complex64[np.ndarray, "frames 320"]
    is_equalized: bool


def parse_wisig_transmitter(path: Path) -> str | None:
    """Extracts the transmitter from the name of a WiSig packet file.

    Args:
        path: A file such as packets_1-10.mat.

    Returns:
        The node name, or None for any other file name.
    """
    match = re.fullmatch(r"packets_(\d+-\d+)", path.stem)
    return match[1] if match else None


def read_cells(path: Path) -> list[np.ndarray]:
    """Reads the packets of a .mat file.

    Args:
        path: A file with a cell array named `packet_log` or `csi_all`.

    Returns:
        The complex samples of each nonempty cell.

    Raises:
        InputError: The file is corrupt, or has no such cell array of complex vectors.
    """
    variables = load_mat(path, lambda names: [x for x in _CELL_ARRAY_NAMES if x in names][:1])
    cells = next(iter(variables.values()), None)
    if cells is None or (cells.size and cells.dtype != object):
        raise InputError(
            f"{path}: it has no cell array named packet_log or csi_all. "
            "Save the packets as one, or move the file out of the directory."
        )
    packets = [np.asarray(cell) for cell in cells.ravel(order="F")]
    for packet in packets:
        if packet.size and (packet.dtype.kind != "c" or packet.size not in packet.shape):
            raise InputError(
                f"{path}: a packet is {packet.dtype} of shape {packet.shape}. "
                "Save each as one row or column of complex samples."
            )
    return [packet.ravel() for packet in packets if packet.size]


def read_packets(
    path: Path, sample_rate: float | None = None, limit: int | None = None
) -> Complex64[np.ndarray, "frames 320"]:
    """Extracts the first complete preamble of each packet in a .mat file.

    Args:
        path: A file that `read_cells` accepts.
        sample_rate: The rate in Hz; by default WiSig's. Packets of exactly 320 samples are taken
            as preambles at 20 Msps, unless a higher rate is given.
        limit: The maximum number of preambles.

    Returns:
        The preambles at 20 Msps. Packets without one are omitted.

    Raises:
        InputError: The file is invalid, or the sample rate is out of range.
    """
    packets = read_cells(path)
    if {len(p) for p in packets} <= {PREAMBLE_LENGTH} and sample_rate in (None, SAMPLE_RATE):
        return validate_samples(path, np.reshape(packets[:limit], (-1, PREAMBLE_LENGTH)))
    rate = check_sample_rate(path, _WISIG_SAMPLE_RATE if sample_rate is None else sample_rate)
    step = min(limit or _PACKETS_PER_BATCH, _PACKETS_PER_BATCH)
    preambles = (
        preamble
        for first in range(0, len(packets), step)
        for preamble in _extract_first_preambles(path, packets[first : first + step], rate)
    )
    return np.array(list(itertools.islice(preambles, limit)), np.complex64).reshape(
        -1, PREAMBLE_LENGTH
    )


def _extract_first_preambles(
    path: Path, packets: list[np.ndarray], rate: float
) -> Complex64[np.ndarray, "frames 320"]:
    search_length = math.ceil(_SEARCH_LENGTH * rate / SAMPLE_RATE)
    segments = np.zeros((len(packets), search_length), np.complex64)
    for row, packet in zip(segments, packets, strict=True):
        row[: len(packet)] = validate_samples(path, packet[:search_length])
    rows = np.pad(resample(segments, rate)[:, :_SEARCH_LENGTH], ((0, 0), (_GAP_LENGTH, 0)))
    starts = find_preambles(rows.ravel())
    packet_indices, offsets = np.divmod(starts, _GAP_LENGTH + _SEARCH_LENGTH)
    lengths = np.minimum([len(packet) * SAMPLE_RATE / rate for packet in packets], _SEARCH_LENGTH)
    # Energy-based segmentation can clip the first L-STF period or the last samples of the L-LTF.
    is_complete = offsets >= _GAP_LENGTH - STF_PERIOD
    is_complete &= (
        offsets - _GAP_LENGTH + PREAMBLE_LENGTH <= lengths[packet_indices] + WINDOW_BACKOFF
    )
    _, first = np.unique(packet_indices[is_complete], return_index=True)
    return extract_segments(rows.ravel(), starts[is_complete][first])


def read_pickle(path: Path, prefer_equalized: bool = False) -> list[PreambleGroup]:
    """Reads a compact or single-receiver WiSig pickle, or a pickle of the CSI²Q authors.

    WiSig keeps 256 samples at 25 Msps: the L-STF, and no complete L-LTF symbol. They become the
    first 205 of the 320 samples, and the rest are zero.

    Args:
        path: The file.
        prefer_equalized: Whether to take WiSig's equalized packets if it has both versions.

    Returns:
        The preambles of each device and capture.

    Raises:
        InputError: The file is corrupt, holds other objects than arrays, or has another layout.
    """
    content = load_pickle(path)
    groups = []
    # A pickle can reference one array many times, at a cost of a few bytes per reference.
    remaining_bytes = 2 * path.stat().st_size
    try:
        for device, capture, cell, is_equalized in _iter_cells(content, prefer_equalized):
            remaining_bytes -= cell.nbytes if isinstance(cell, np.ndarray) and cell.size else 1
            if remaining_bytes < 0:
                raise ValueError("it lists more packets than it holds")
            if len(cell):
                groups.append(
                    PreambleGroup(
                        _format_label(device),
                        capture,
                        _convert_to_preambles(path, cell),
                        is_equalized,
                    )
                )
    except InputError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path}: this pickle is not laid out as WiSig's or CSI²Q's ({error}). Save a dict "
            "with 'data' and one of 'tx_list', 'node_list' or 'labels', or remove the file."
        ) from None
    return groups


def _format_label(value: object) -> str:
    if not isinstance(value, str | int | float | np.generic):
        raise TypeError("a label is neither text nor a number")
    return str(value).removesuffix(".0") if isinstance(value, float | np.floating) else str(value)


def _iter_cells(content: Any, prefer_equalized: bool) -> Iterator[tuple[object, str, Any, bool]]:
    """Yields the device, the capture, the array of packets, and whether they are equalized."""
    data = content["data"]
    if "tx_list" in content:
        versions = list(content["equalized_list"])
        version = versions.index(prefer_equalized) if prefer_equalized in versions else 0
        if versions[version] and not prefer_equalized:
            raise ValueError("it holds equalized packets only, so enable equalization")
        for device, by_receiver in zip(content["tx_list"], data, strict=True):
            for receiver, by_day in zip(content["rx_list"], by_receiver, strict=True):
                for day, cell in zip(content["capture_date_list"], by_day, strict=True):
                    capture = f"{_format_label(receiver)}/{_format_label(day)}"
                    yield device, capture, cell[version], bool(versions[version])
    elif "node_list" in content:
        for index, (device, cell) in enumerate(zip(content["node_list"], data, strict=True)):
            yield device, str(index), cell, False
    else:
        labels = content["labels"]
        labels = np.array([_format_label(label) for label in getattr(labels, "flat", labels)])
        if len(labels) != len(data):
            raise ValueError(f"it has {len(labels)} labels for {len(data)} packets")
        for device in np.unique(labels):
            yield device, "0", data[labels == device], False


def _convert_to_preambles(path: Path, cell: np.ndarray) -> Complex64[np.ndarray, "frames 320"]:
    if (
        cell.shape[1:] not in ((_WISIG_SAMPLE_COUNT, 2), (PREAMBLE_LENGTH, 2))
        or cell.dtype.kind not in "if"
    ):
        raise ValueError(f"packets are {cell.dtype} {cell.shape}, not real (n, 256 or 320, 2)")
    samples = validate_samples(path, np.ascontiguousarray(cell, float).view(complex)[..., 0])
    if samples.shape[1] == _WISIG_SAMPLE_COUNT:
        samples = resample(samples, _WISIG_SAMPLE_RATE)
    return np.pad(samples, ((0, 0), (0, PREAMBLE_LENGTH - samples.shape[1])))
