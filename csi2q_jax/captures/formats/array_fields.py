"""The optional per-frame variables of an array file: address, time and radio metadata."""

from collections.abc import Mapping

import numpy as np

from csi2q_jax.captures.channels import convert_channel_to_mhz
from csi2q_jax.captures.collector import NO_MAC
from csi2q_jax.captures.formats.array_files import Variable
from csi2q_jax.captures.reader import UnsupportedFormatError
from csi2q_jax.utils.mac_addresses import normalize_mac

# The variable names of each per-frame field, in order of preference.
FIELD_NAMES = {
    "mac": ("mac",),
    "time": ("time",),
    "rssi_dbm": ("rssi_dbm", "rssi"),
    "frequency_mhz": ("frequency_mhz",),
    "channel": ("channel",),
    "bandwidth_mhz": ("bandwidth_mhz",),
    "phy_format": ("phy_format",),
    "receive_chain": ("receive_chain",),
}
_TEXT_FIELDS = ("mac", "phy_format", "receive_chain")
_FILL_VALUES = {"mac": NO_MAC, "time": 0.0, "phy_format": "", "receive_chain": ""}
_PHY_FORMATS = {name.lower(): name for name in ("", "legacy", "HT", "VHT", "HE", "EHT")}
_MAX_TEXT_BYTES = 1024
type Fields = dict[str, np.ndarray]


def read_fields(
    columns: Mapping[str, tuple[str, Variable]], rows: slice, frame_count: int, name: str
) -> Fields:
    """Reads and validates the fields of some frames.

    Args:
        columns: The name and the variable of each field that the file has.
        rows: The frames to read.
        frame_count: The number of frames in the file.
        name: The file name, for error messages.

    Returns:
        Every field of `FIELD_NAMES`, with "not recorded" for those that the file lacks.

    Raises:
        InputError: A MAC address is invalid.
        UnsupportedFormatError: A variable has the wrong type or length.
    """
    fields = {}
    for field in FIELD_NAMES:
        if field not in columns:
            fields[field] = np.full(rows.stop - rows.start, _FILL_VALUES.get(field, np.nan))
            continue
        key, variable = columns[field]
        values = _read_column(key, variable.get_array(), rows, frame_count)
        if field in _TEXT_FIELDS:
            values = _convert_text(key, values, name)
        elif values.dtype.kind not in "iuf" or (field == "time" and not np.isfinite(values).all()):
            kind = "finite numbers of seconds" if field == "time" else "real numbers"
            raise UnsupportedFormatError(f"{key} must hold {kind}. Correct it or remove it.")
        fields[field] = values if len(values) > 1 else values.repeat(rows.stop - rows.start)
    if "channel" in columns and "frequency_mhz" not in columns:
        fields["frequency_mhz"] = convert_channel_to_mhz(fields["channel"])
    return fields


def _read_column(key: str, array: np.ndarray, rows: slice, frame_count: int) -> np.ndarray:
    if (
        key in FIELD_NAMES["rssi_dbm"]
        and array.ndim == 2
        and array.size > frame_count == len(array)
    ):
        # Some tools record one RSSI per antenna.
        return np.fmax.reduce(array[rows], axis=1) if array.dtype.kind in "iuf" else array[rows, 0]
    if array.size not in (1, frame_count):
        raise UnsupportedFormatError(
            f"{key} has {array.size} values for {frame_count} frames. Give one value per frame, "
            "or one for all."
        )
    if array.itemsize > _MAX_TEXT_BYTES:
        raise UnsupportedFormatError(f"{key} holds {array.dtype} values, which are too long.")
    return np.array(array.reshape(-1)[rows if array.size > 1 else slice(1)])


def _convert_text(key: str, values: np.ndarray, name: str) -> np.ndarray:
    if values.dtype == object:
        values = np.array(["".join(map(str, np.ravel(cell)[:64])) for cell in values])
    if (values == values[0]).all():
        distinct, inverse = values[:1], np.zeros(1, int)
    else:
        distinct, inverse = np.unique(values, return_inverse=True)
    texts = [
        (value.decode(errors="replace") if isinstance(value, bytes) else str(value)).strip()
        for value in distinct.tolist()
    ]
    if key == "mac":
        macs = [int(normalize_mac(x, name).replace(":", ""), 16) if x else NO_MAC for x in texts]
        return np.array(macs)[inverse]
    if key == "phy_format":
        if unknown := [text for text in texts if text.lower() not in _PHY_FORMATS]:
            raise UnsupportedFormatError(
                f"phy_format must be legacy, HT, VHT, HE, EHT or empty, got {unknown[0][:40]!r}."
            )
        texts = [_PHY_FORMATS[text.lower()] for text in texts]
    return np.array(texts)[inverse]
