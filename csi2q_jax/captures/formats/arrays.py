"""CSI that users have exported as an array, in a .npy, .npz or .mat file."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from csi2q_jax.captures.capture import Capture, attach_trailing_skips
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.formats import array_layouts, esp32_layouts, saved
from csi2q_jax.captures.formats.array_axes import MAX_ANTENNAS as MAX_ANTENNAS
from csi2q_jax.captures.formats.array_axes import SHAPE_REMEDY, infer_array_format, sample_frames
from csi2q_jax.captures.formats.array_fields import FIELD_NAMES, Fields, read_fields
from csi2q_jax.captures.formats.array_files import Variable, open_variables
from csi2q_jax.captures.formats.array_files import is_array_file as is_array_file
from csi2q_jax.captures.formats.matlab import is_mat
from csi2q_jax.captures.quality import select_strongest_antenna
from csi2q_jax.captures.reader import UnsupportedFormatError
from csi2q_jax.captures.subcarriers import SubcarrierEstimates
from csi2q_jax.errors import InputError

if TYPE_CHECKING:
    from jaxtyping import Complex64, Integer

UNSTATED_RECEIVER = "array"
"""The receiver type of arrays, which do not record one."""

_CSI_NAMES = ("csi", "csi_log")
_METADATA_NAMES = {"subcarriers", *itertools.chain(*FIELD_NAMES.values())}
_LAYOUT_FIELDS = ("bandwidth_mhz", "phy_format")
_VALUES_PER_PART = 1 << 19
_MAX_SUBCARRIER_COUNT = 4096
_ESP32_PAIR_COUNTS = {count // 2 for count in esp32_layouts.L_LTF_VALUE_COUNTS}

# Splits frames, given their fields, into groups of row indices with their CSI or a skip reason.
type _Decoder = Callable[
    [np.ndarray, Fields], Iterator[tuple[Integer[np.ndarray, " n"], SubcarrierEstimates | str]]
]


def iter_array(path: Path, name: str, head: bytes) -> Iterator[Capture]:
    """Reads an array file in parts of a few megabytes.

    Args:
        path: The file.
        name: Its name in error messages.
        head: Its first bytes, for which `is_array_file` holds.

    Yields:
        Consecutive nonempty parts.

    Raises:
        InputError: The file is corrupt or too large, or its layout is unknown or ambiguous.
    """
    collector = Collector()
    format = "MATLAB array" if is_mat(head) else "NumPy array"
    is_empty = True
    try:
        with open_variables(path, head, _select_names) as variables:
            if saved.HEADER_NAME in variables:
                yield saved.restore_capture(variables, name)
                return
            parts = filter(None, _iter_parts(variables, collector, format, name))
            for part in attach_trailing_skips(parts, lambda: collector.skipped):
                is_empty = False
                yield part
    except UnsupportedFormatError as error:
        raise InputError(f"{name}: {error}") from None
    if is_empty:
        raise collector.make_no_frames_error(name, format, "Check the code that saved it.")


def _select_names(names: list[str]) -> list[str]:
    if saved.HEADER_NAME in names:
        return [name for name in names if name in saved.VARIABLE_NAMES]
    if not any(name.lower() in _CSI_NAMES for name in names):
        return names
    return [name for name in names if name.lower() in {*_CSI_NAMES, *_METADATA_NAMES}]


def _select_csi(variables: Mapping[str, Variable]) -> Variable:
    named = [variables[name] for name in _CSI_NAMES if name in variables][:1]
    others = [value for name, value in variables.items() if name not in _METADATA_NAMES]
    complex_arrays = [value for value in others if value.dtype.kind == "c"]
    cell_arrays = [value for value in others if value.dtype.kind == "O"]
    # Simulations often call the channel matrix "channel".
    channel = [value for name, value in variables.items() if name == "channel"]
    channel = [value for value in channel if value.dtype.kind == "c"]
    for candidates in named, complex_arrays + channel, cell_arrays, others:
        if len(candidates) == 1:
            return candidates[0]
        if candidates:
            break
    raise UnsupportedFormatError(
        f"cannot tell which of its numeric arrays ({', '.join(list(variables)[:8]) or 'none'}) is "
        f"the CSI. {SHAPE_REMEDY}, under the name csi."
    )


def _stack_cells(cells: np.ndarray) -> np.ndarray:
    """Stacks one frame per cell, without the empty cells that preallocation leaves."""
    frames = [cell for cell in cells.ravel(order="F").tolist() if cell.size]
    if len(shapes := {frame.shape for frame in frames}) > 1:
        frames = [frame.squeeze() for frame in frames]
        shapes = {frame.shape for frame in frames}
    is_numeric = all(dtype.kind in "iufc" for dtype in {frame.dtype for frame in frames})
    if not is_numeric or len(shapes) != 1:
        raise UnsupportedFormatError(f"its cells are not numbers of one shape. {SHAPE_REMEDY}.")
    return np.array(frames).reshape(len(frames), *frames[0].squeeze().shape)


def _iter_parts(
    variables: Mapping[str, Variable], collector: Collector, format: str, name: str
) -> Iterator[Capture | None]:
    csi_variable = _select_csi(variables)
    columns = {
        field: (key, variables[key])
        for field, keys in FIELD_NAMES.items()
        for key in reversed(keys)
        if key in variables and variables[key] is not csi_variable
    }
    get_array = csi_variable.get_array
    lengths = [value.get_array().size for _, value in columns.values()]
    stated_frame_count = next((length for length in lengths if length > 1), None)
    if csi_variable.dtype == object:
        get_array = _stack_cells(get_array()).view
    indices = variables["subcarriers"].get_array().ravel() if "subcarriers" in variables else None
    if indices is not None and len(indices) > _MAX_SUBCARRIER_COUNT:
        raise UnsupportedFormatError(f"subcarriers has more than {_MAX_SUBCARRIER_COUNT} values.")
    counts = {*array_layouts.list_standard_layouts(), *_ESP32_PAIR_COUNTS}
    array_format = infer_array_format(
        get_array,
        counts if indices is None else [len(indices)],
        stated_frame_count,
        has_leading_frames=csi_variable.dtype == object,
    )

    def get_frames() -> np.ndarray:
        return array_format.transpose_array(get_array())

    frame_count, antenna_count, column_count = get_frames().shape[:3]
    sample = array_format.convert_to_complex(sample_frames(get_frames))
    layout_columns = {field: columns[field] for field in _LAYOUT_FIELDS if field in columns}
    decode_frames = _select_decoder(
        sample, indices, read_fields(layout_columns, slice(0, 1), frame_count, name)
    )
    step = max(_VALUES_PER_PART // (antenna_count * column_count), 1)
    for start in range(0, frame_count, step):
        rows = slice(start, min(start + step, frame_count))
        csi = array_format.convert_to_complex(get_frames()[rows])
        if not np.isfinite(csi.view(np.float32)).all():
            raise UnsupportedFormatError(
                f"frame {start + np.isfinite(csi).all(axis=(1, 2)).argmin()} holds NaN or infinite "
                "values. Remove such frames, and fill a missing antenna with zeros."
            )
        fields = read_fields(columns, rows, frame_count, name)
        for indices_in_part, result in decode_frames(csi, fields):
            if isinstance(result, str):
                collector.count_skipped(result, len(indices_in_part))
            else:
                selected: dict[str, Any] = {
                    field: values[indices_in_part] for field, values in fields.items()
                }
                del selected["channel"]
                collector.add_frames(UNSTATED_RECEIVER, indices_in_part, result, **selected)
        yield collector.build_capture(format)


def _select_decoder(
    sample: Complex64[np.ndarray, "frames antennas columns"],
    indices: np.ndarray | None,
    first_fields: Fields,
) -> _Decoder:
    column_count = sample.shape[2]
    bandwidth_mhz = float(first_fields["bandwidth_mhz"][0])
    if indices is not None:
        is_he = first_fields["phy_format"][0] in ("HE", "EHT")
        layout = array_layouts.build_stated_layout(indices, bandwidth_mhz, is_he)
    elif _has_esp32_layout(sample):
        return _decode_esp32_frames
    elif column_count in array_layouts.list_standard_layouts():
        strongest = select_strongest_antenna(sample.astype(complex))
        layout = array_layouts.infer_layout(strongest, bandwidth_mhz)
    else:
        raise UnsupportedFormatError(
            f"its {column_count} subcarriers lack the nulls of an ESP32's buffer. Add a variable "
            "named subcarriers with the index of each, in a .npz or .mat file."
        )
    return lambda csi, fields: array_layouts.extract_primary_channel(
        csi, layout, fields["frequency_mhz"]
    )


def _interleave_parts(csi: Complex64[np.ndarray, "frames 1 columns"]) -> np.ndarray:
    return np.stack([csi.imag, csi.real], axis=-1).reshape(len(csi), -1)


def _has_esp32_layout(sample: Complex64[np.ndarray, "frames antennas columns"]) -> bool:
    if not len(sample) or sample.shape[1] != 1 or sample.shape[2] not in _ESP32_PAIR_COUNTS:
        return False
    return bool(esp32_layouts.has_exact_l_ltf_nulls(_interleave_parts(sample)).mean() > 0.5)


def _decode_esp32_frames(
    csi: Complex64[np.ndarray, "frames 1 columns"], fields: Fields
) -> Iterator[tuple[Integer[np.ndarray, " n"], SubcarrierEstimates | str]]:
    unrecorded = np.full(len(csi), np.nan)
    buffer_fields = esp32_layouts.BufferFields(unrecorded, fields["channel"], unrecorded)
    with np.errstate(over="ignore", invalid="ignore"):
        groups = list(esp32_layouts.decode_buffers(_interleave_parts(csi), buffer_fields))
    for rows, result in groups:
        yield rows, result if isinstance(result, str) else result[0]
