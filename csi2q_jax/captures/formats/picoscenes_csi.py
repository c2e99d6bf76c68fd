"""PicoScenes' CSI segment: a versioned header, then each receiver's own matrix."""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures import subcarriers
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.fields import Offsets, group_by_layout, read_field, read_rows
from csi2q_jax.captures.formats import atheros, ax2xx, intel5300

if TYPE_CHECKING:
    from jaxtyping import Float, Integer, Shaped

MAX_CSI_VERSION = 7
AX2XX_DEVICE_CODES = (0x2000, 0x2100)

# Offsets and the header size, by version. The bandwidth follows the PHY format, the stream and
# chain counts follow the subcarrier count, and the matrix size ends the header.
_FORMAT_OFFSETS, _COUNT_OFFSETS, _SELECTION_OFFSETS, _HEADER_SIZES = np.array(
    [
        (2, 25, 30, 35),
        (2, 25, 30, 35),
        (2, 25, 30, 37),
        (2, 25, 32, 39),
        (3, 26, 33, 40),
        (3, 35, 42, 49),
        (3, 35, 42, 49),
        (3, 35, 42, 49),
    ]
).T
_QCA9300_CODE, _INTEL5300_CODE = 0x9300, 0x5300
_RECEIVERS = {
    _QCA9300_CODE: atheros.RECEIVER,
    _INTEL5300_CODE: intel5300.RECEIVER,
    0x2000: "Intel AX200",
    # An AX211 reports the same code.
    0x2100: "Intel AX210",
    0x1234: "USRP",
    0x24D2: "SoapySDR",
}
# By PicoScenes' format code. The last entry serves all unknown codes.
_PHY_FORMATS = np.array(["legacy", "HT", "VHT", "HE", "HE", "EHT", ""])
_FIRST_HE_FORMAT_CODE = 3
_BANDWIDTHS = (20, 40, 80, 160, 320)
_MAX_SDR_CHAIN_COUNT = 16


class Segment(NamedTuple):
    """One type of segment in each frame. Its size is 0 where a frame has none."""

    start: Offsets
    size: Offsets
    version: Offsets


class SegmentGroup(NamedTuple):
    """Decoded segments of one layout. `chains` is None unless the CSI segment records them."""

    receiver: str
    indices: Offsets
    estimates: subcarriers.SubcarrierEstimates
    chains: Shaped[np.ndarray, " records"] | None = None


class _Layout(NamedTuple):
    device_code: int
    version: int
    format_code: int
    bandwidth: int
    matrix_size: int
    subcarrier_count: int
    stream_count: int
    chain_count: int
    subband: int


class _SdrMatrix(NamedTuple):
    """The offset and type of a software radio's values, and their strides in elements."""

    values_offset: int
    dtype: str
    subcarrier_stride: int
    chain_stride: int


def read_phy_formats(
    data: bytes, segments: Segment
) -> tuple[Shaped[np.ndarray, " records"], Float[np.ndarray, " records"]]:
    """Reads each frame's PHY format and bandwidth.

    Args:
        data: The buffer.
        segments: The CSI segments.

    Returns:
        The formats, or empty strings, and the bandwidths in MHz, or NaN. A legacy frame can report
        the receiver's bandwidth, but always occupies 20 MHz.
    """
    format_code, bandwidth = _read_format_fields(data, segments)
    bandwidth_mhz = np.where(np.isin(bandwidth, _BANDWIDTHS), bandwidth, np.nan)
    phy_format = _PHY_FORMATS.take(format_code, mode="clip")
    return phy_format, np.where(format_code == 0, 20, bandwidth_mhz)


def decode_segments(
    data: bytes, segments: Segment, subband: Offsets, collector: Collector
) -> Iterator[SegmentGroup]:
    """Decodes CSI segments.

    Args:
        data: The buffer.
        segments: The segments, each of a supported version.
        subband: Each frame's primary sub-band.
        collector: Receives the counts of segments that cannot be decoded.

    Yields:
        Groups of segments with one layout.
    """
    start, size, version = segments
    counts_start, matrix_starts = start + _COUNT_OFFSETS[version], start + _HEADER_SIZES[version]
    matrix_size = read_field(data, matrix_starts - 4, "<u4")
    selection = read_field(data, start + _SELECTION_OFFSETS[version], "u1")
    for fields, members in group_by_layout(
        read_field(data, start, "<u2"),
        version,
        *_read_format_fields(data, segments),
        np.where(matrix_starts + matrix_size <= start + size, matrix_size, 0),
        read_field(data, counts_start, "<u2"),
        read_field(data, counts_start + 2, "u1"),
        read_field(data, counts_start + 3, "u1"),
        subband,
    ):
        layout = _Layout(*fields)
        if layout.device_code not in _RECEIVERS:
            reason = f"unknown receiver code {layout.device_code:#06x}"
            collector.count_skipped(reason, len(members))
            continue
        decoded_count = 0
        for group in _decode_matrices(
            data, matrix_starts[members], (start + size)[members], selection[members], layout
        ):
            decoded_count += len(group.indices)
            yield group._replace(indices=members[group.indices])
        collector.count_skipped("CSI in an unknown layout", len(members) - decoded_count)


def _read_format_fields(data: bytes, segments: Segment) -> tuple[Offsets, Offsets]:
    offset = segments.start + _FORMAT_OFFSETS[segments.version]
    return read_field(data, offset, "u1"), read_field(data, offset + 1, "<u2")


def _decode_matrices(
    data: bytes, starts: Offsets, ends: Offsets, selection: Offsets, layout: _Layout
) -> Iterator[SegmentGroup]:
    device_code, _, format_code, bandwidth, size, count, stream_count, chain_count, subband = layout
    receiver, indices = _RECEIVERS[device_code], np.arange(len(starts))
    if not size or not chain_count or not count:
        return
    # On the two older cards, extension spatial streams show only in the matrix size.
    if device_code == _QCA9300_CODE:
        stream_count = size * 8 // (20 * count * chain_count)
        if atheros.is_valid_matrix(size, count, chain_count, stream_count):
            csi = atheros.decode_matrices(data, starts, count, chain_count, stream_count, subband)
            yield SegmentGroup(receiver, indices, csi)
    elif device_code == _INTEL5300_CODE:
        stream_count = size // (60 * chain_count)
        if intel5300.is_valid_matrix(size, chain_count, stream_count):
            bandwidth = 40 if bandwidth == 40 else 20
            stream_counts = np.full(len(starts), stream_count)
            csi = intel5300.decode_matrices(
                data, starts, selection, chain_count, stream_counts, bandwidth, subband
            )
            chains = intel5300.name_permuted_chains(selection, chain_count)
            yield SegmentGroup(receiver, indices, csi, chains)
    elif device_code in AX2XX_DEVICE_CODES:
        matrix_layout = ax2xx.find_layout(str(_PHY_FORMATS.take(format_code, mode="clip")), count)
        if matrix_layout and ax2xx.is_valid_matrix(size, count, chain_count, stream_count):
            csi = ax2xx.decode_matrices(
                data, starts, matrix_layout, chain_count, stream_count, subband
            )
            yield SegmentGroup(receiver, indices, csi)
    elif chain_count <= _MAX_SDR_CHAIN_COUNT:
        yield from _decode_sdr_matrices(data, starts, ends, layout)


def _decode_sdr_matrices(
    data: bytes, starts: Offsets, ends: Offsets, layout: _Layout
) -> Iterator[SegmentGroup]:
    """Subcarrier indices and a self-describing matrix. Version 7 puts the matrix first."""
    list_size, matrix_size = 2 * layout.subcarrier_count, layout.matrix_size
    if layout.version >= 7:
        matrix_starts, list_starts = starts, starts + matrix_size
    else:
        matrix_starts, list_starts = starts + list_size, starts
        matrix_size -= list_size
    if matrix_size < 8 * layout.subcarrier_count or (list_starts + list_size > ends).any():
        return
    # Frames can differ in their subcarriers or in the matrix header, though they seldom do.
    descriptions = np.concatenate(
        [read_rows(data, list_starts, "u1", list_size), read_rows(data, matrix_starts, "u1", 5)],
        axis=1,
    )
    groups: defaultdict[bytes, list[int]] = defaultdict(list)
    for index, description in enumerate(descriptions):
        groups[description.tobytes()].append(index)
    for key, members in groups.items():
        subcarrier_map = _build_sdr_map(np.frombuffer(key, "<i2", layout.subcarrier_count), layout)
        first = int(matrix_starts[members[0]])
        matrix = _parse_sdr_matrix_header(data[first : first + matrix_size], layout)
        if subcarrier_map is None or matrix is None:
            continue
        value_count = (matrix_size - matrix.values_offset) // np.dtype(matrix.dtype).itemsize
        values_starts = matrix_starts[members] + matrix.values_offset
        values = read_rows(data, values_starts, matrix.dtype, value_count)
        chain_offsets = matrix.chain_stride * np.arange(layout.chain_count)[:, None]
        columns = subcarrier_map.columns * matrix.subcarrier_stride + chain_offsets
        with np.errstate(all="ignore"):
            csi = subcarrier_map.apply(values.take(columns, axis=1).astype(np.complex64))
        yield SegmentGroup(_RECEIVERS[layout.device_code], np.array(members), csi)


def _build_sdr_map(
    stored_indices: Integer[np.ndarray, " values"], layout: _Layout
) -> subcarriers.SubcarrierMap | None:
    he = _FIRST_HE_FORMAT_CODE <= layout.format_code < 0x80
    indices = stored_indices / (subcarriers.HE_OVERSAMPLING if he else 1)
    # A narrow frame in a wide capture is indexed from the capture's center, not from its own.
    indices -= round((indices.min() + indices.max()) / 2)
    bandwidth = 20 * max(1, math.ceil(np.ptp(indices) / 64))
    center = subcarriers.get_subband_center(bandwidth, layout.subband)
    return subcarriers.build_subcarrier_map(indices - center)


def _parse_sdr_matrix_header(matrix: bytes, layout: _Layout) -> _SdrMatrix | None:
    dimension_format = {b"BBv1": "I", b"BBv2": "Q"}.get(matrix[:4])
    if dimension_format is None:
        return None
    shape_format = f"<{matrix[4]}{dimension_format}"
    offset = 5 + struct.calcsize(shape_format) + 4
    type_code, storage_order = matrix[offset - 4 : offset - 1], matrix[offset - 1 : offset]
    dtype = {b"CD@": "<c16", b"CF ": "<c8"}.get(type_code)
    if dtype is None or storage_order not in (b"C", b"R"):
        return None
    # The axes are subcarriers, streams, chains and repetitions; trailing ones may be omitted.
    shape = [*struct.unpack_from(shape_format, matrix, 5), 1, 1, 1]
    value_count = math.prod(shape)
    if (shape[0], shape[2]) != (layout.subcarrier_count, layout.chain_count):
        return None
    if not value_count or value_count * np.dtype(dtype).itemsize != len(matrix) - offset:
        return None
    if storage_order == b"C":
        return _SdrMatrix(offset, dtype, 1, shape[0] * shape[1])
    return _SdrMatrix(offset, dtype, math.prod(shape[1:]), math.prod(shape[3:]))
