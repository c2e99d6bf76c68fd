"""Frames that a reader has already decoded, stored in a .npz file without loss.

The file is an ordinary array file with one more variable, a JSON header. That restores what arrays
do not record, and exempts the frames from the inference and the filters that arrays need.
"""

import io
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import numpy as np

from csi2q_jax.captures.capture import METADATA_FILL_VALUES, Capture, ComponentOrder
from csi2q_jax.captures.formats.array_axes import MAX_ANTENNAS
from csi2q_jax.captures.formats.array_files import Variable, is_array_file, open_variables
from csi2q_jax.captures.reader import UnsupportedFormatError
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.mac_addresses import normalize_mac

HEADER_NAME = "csi2q_header"
_COLUMN_DTYPES = {"mac": np.dtype("U17"), "time": np.dtype(np.float64)} | {
    name: np.dtype("U16" if isinstance(value, str) else np.float32)
    for name, value in METADATA_FILL_VALUES.items()
}
VARIABLE_NAMES = ("csi", HEADER_NAME, *_COLUMN_DTYPES)
_MAX_HEADER_BYTES = 1 << 20
_MAX_RECEIVER_LENGTH = 100
_DETECTION_BYTES = 128


def serialize_capture(capture: Capture, annotations: Mapping[str, Any] | None = None) -> bytes:
    """Encodes a capture as a file that `read_capture` restores exactly.

    Args:
        capture: One or more frames.
        annotations: JSON values to add to the header. Readers ignore them.

    Returns:
        The content of a .npz file.
    """
    header = {
        **(annotations or {}),
        "receiver": capture.receiver,
        "measured": capture.measured.tolist(),
        "component_order": capture.component_order,
        "has_ambiguous_header": bool(capture.has_ambiguous_header),
    }
    variables: dict[str, Any] = {name: getattr(capture, name) for name in ("csi", *_COLUMN_DTYPES)}
    variables[HEADER_NAME] = np.bytes_(json.dumps(header))
    content = io.BytesIO()
    np.savez_compressed(content, **variables)
    return content.getvalue()


def restore_capture(variables: Mapping[str, Variable], name: str) -> Capture:
    """Validates and decodes a file of `serialize_capture`.

    Args:
        variables: The file's variables, which include `HEADER_NAME`.
        name: The file name, for error messages.

    Returns:
        The capture.

    Raises:
        InputError: A MAC address is invalid.
        UnsupportedFormatError: A variable is missing or invalid.
    """
    for key in VARIABLE_NAMES:
        _require_valid(key, key in variables)
    header = _parse_header(variables[HEADER_NAME].get_array())
    csi = variables["csi"].get_array()
    _require_valid(
        "csi",
        csi.dtype == np.complex64
        and csi.shape[2:] == (SUBCARRIER_COUNT,)
        and csi.size > 0
        and csi.shape[1] <= MAX_ANTENNAS
        and np.isfinite(csi).all(),
    )
    columns: dict[str, Any] = {}
    for key, dtype in _COLUMN_DTYPES.items():
        values = variables[key].get_array()
        is_number = values.dtype.kind in "iuf" and dtype.kind == "f"
        is_text = values.dtype.kind == dtype.kind and values.itemsize <= dtype.itemsize
        _require_valid(key, values.shape == csi.shape[:1] and (is_number or is_text))
        columns[key] = np.array(values, dtype if is_number else None)
    _require_valid("time", np.isfinite(columns["time"]).all())
    macs, indices = np.unique(columns["mac"], return_inverse=True)
    columns["mac"] = np.array([x and normalize_mac(x, name) for x in macs.tolist()], "U17")[indices]
    return Capture(np.array(csi, order="C"), format="saved frames", skipped={}, **header, **columns)


def read_header(path: str | os.PathLike[str]) -> Any:
    """Reads the JSON header of a file of `serialize_capture`, which includes its annotations.

    Args:
        path: A file that `read_capture` accepts.

    Returns:
        Unvalidated JSON values, or None for a file without a header.
    """
    with Path(path).open("rb") as file:
        head = file.read(_DETECTION_BYTES)
    if not is_array_file(head):
        return None
    with open_variables(Path(path), head, {HEADER_NAME}.intersection) as variables:
        header = variables.get(HEADER_NAME)
        return _decode_json(header.get_array()) if header else None


def _decode_json(array: np.ndarray) -> Any:
    is_text = array.dtype.kind == "S" and array.size == 1 and array.nbytes <= _MAX_HEADER_BYTES
    try:
        return json.loads(array.item()) if is_text else None
    except ValueError, RecursionError:
        return None


def _parse_header(array: np.ndarray) -> dict[str, Any]:
    match _decode_json(array):
        case {
            "receiver": str(receiver),
            "measured": list(measured),
            "component_order": str(order),
            "has_ambiguous_header": bool(is_ambiguous),
        } if (
            0 < len(receiver) <= _MAX_RECEIVER_LENGTH
            and receiver.isprintable()
            and [type(x) for x in measured] == [bool] * SUBCARRIER_COUNT
            and order in get_args(ComponentOrder.__value__)
        ):
            return {
                "receiver": receiver,
                "measured": np.array(measured),
                "component_order": order,
                "has_ambiguous_header": is_ambiguous,
            }
    raise _make_invalid_error(HEADER_NAME)


def _require_valid(key: str, is_valid: bool | np.bool_) -> None:
    if not is_valid:
        raise _make_invalid_error(key)


def _make_invalid_error(key: str) -> UnsupportedFormatError:
    return UnsupportedFormatError(
        f"its variable {key} is missing or is not as `csi2q watch` saves it. Copy the file again, "
        f"or save it without {HEADER_NAME} to read it as a plain array."
    )
