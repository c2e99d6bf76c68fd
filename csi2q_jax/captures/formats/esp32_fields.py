"""Converts the cells of an ESP32 table to addresses, timestamps and radio metadata."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from csi2q_jax.captures.channels import convert_channel_to_mhz
from csi2q_jax.captures.collector import NO_MAC
from csi2q_jax.captures.formats.esp32_columns import Schema
from csi2q_jax.captures.formats.esp32_layouts import Layout
from csi2q_jax.captures.formats.text_tables import parse_integer, parse_number
from csi2q_jax.utils.mac_addresses import MAC_PATTERN, normalize_mac

if TYPE_CHECKING:
    from jaxtyping import Float64, Shaped

# Tables that number their transmitters get locally administered addresses.
_NODE_ADDRESS_PREFIX = 0x02 << 40
# Indexed by `sig_mode` (ESP32, S2, S3 and C3) and by `cur_bb_format` (C5, C6 and C61).
_PHY_FORMATS = {
    "sig_mode": {0: "legacy", 1: "HT", 3: "VHT"},
    "rx_format": {1: "legacy", 2: "HT", 3: "VHT", 4: "HE", 5: "HE", 6: "HE", 7: "HE"},
}
_NUMERIC_FIELDS = (
    "rssi",
    "bandwidth",
    "channel",
    "secondary_channel",
    "antenna",
    "length",
    *_PHY_FORMATS,
)
PARSED_FIELDS = frozenset({*_NUMERIC_FIELDS, "first_word_invalid", "mac", "node", "time", "data"})
_BANDWIDTHS_MHZ = {0: 20.0, 1: 40.0, 20: 20.0, 40: 40.0}
_RECEIVE_CHAINS = {0: "A", 1: "B"}
type _Fields = dict[str, Float64[np.ndarray, " rows"]]


@lru_cache(maxsize=4096)
def _parse_mac(cell: str) -> float:
    """Returns the address as a number, which float64 holds exactly, or NaN if it is invalid."""
    if ":" in cell:
        # Arduino's print functions omit leading zeros.
        cell = ":".join(octet.zfill(2) if octet else "" for octet in cell.strip().split(":"))
    if not MAC_PATTERN.fullmatch(cell.strip()):
        return math.nan if cell.strip() else NO_MAC
    return int(normalize_mac(cell).replace(":", ""), 16)


def _parse_node(cell: str) -> float:
    number = parse_number(cell)
    return _NODE_ADDRESS_PREFIX + number if 0 <= number < 1 << 16 else _parse_mac(cell)


def _parse_flag(cell: str) -> float:
    return {"true": 1.0, "false": 0.0}.get(cell.strip().lower(), parse_number(cell))


def _parse_column(
    cells: Sequence[str], parse_cell: Callable[[str], float]
) -> Float64[np.ndarray, " rows"]:
    # Most columns are constant, and the others have few distinct values, except for the counter.
    if cells.count(cells[0]) == len(cells):
        return np.full(len(cells), parse_cell(cells[0]), float)
    if parse_cell is parse_integer and "".join(cells).isdecimal() and all(cells):
        return np.array(cells, float)
    numbers = {cell: parse_cell(cell) for cell in set(cells)}
    return np.fromiter(map(numbers.__getitem__, cells), float, len(cells))


def parse_fields(columns: Mapping[str, Sequence[str]], schema: Schema) -> _Fields:
    """Converts the cells of each field to numbers.

    Args:
        columns: The cells of those `PARSED_FIELDS` that the table has.
        schema: The column of each field.

    Returns:
        Every field. An invalid cell is NaN, as is a missing field other than the address and time.
    """

    def parse_field(
        name: str, parse_cell: Callable[[str], float] = parse_number, default: float = math.nan
    ) -> Float64[np.ndarray, " rows"]:
        if name in columns:
            return _parse_column(columns[name], parse_cell)
        return np.full(len(columns["data"]), default, float)

    fields = {name: parse_field(name) for name in _NUMERIC_FIELDS}
    # ESP32-CSI-Tool does not print the flag, which the original ESP32 always sets.
    is_csi_tool = "real_time_set" in schema.columns or "role" in schema.columns
    fields["first_word_invalid"] = parse_field(
        "first_word_invalid", _parse_flag, 1 if is_csi_tool else math.nan
    )
    has_mac = "mac" in schema.columns
    fields["mac"] = (
        parse_field("mac", _parse_mac) if has_mac else parse_field("node", _parse_node, NO_MAC)
    )
    parse_time = schema.time_format.parse_cell if schema.time_format else parse_number
    fields["time"] = parse_field("time", parse_time, 0)
    return fields


def _map_codes[Value](
    codes: Float64[np.ndarray, " rows"], table: dict[int, Value], default: Value | np.ndarray
) -> Shaped[np.ndarray, " rows"]:
    """Looks up each code in a table with ascending keys."""
    keys, values = np.array(list(table)), np.array(list(table.values()))
    indices = keys[:-1].searchsorted(codes)
    return np.where(keys.take(indices) == codes, values.take(indices), np.asarray(default))


def build_metadata(fields: _Fields, layout: Layout) -> dict[str, Any]:
    """Derives the radio metadata of frames that share a layout.

    Args:
        fields: Their rows of the result of `parse_fields`.
        layout: Their layout, which can imply the bandwidth and the PHY format.

    Returns:
        Keyword arguments for `Collector.add_frames`.
    """
    phy_format = np.array(layout.phy_format)
    for name, formats in _PHY_FORMATS.items():
        phy_format = _map_codes(fields[name], formats, phy_format)
    # The L-LTF spans 20 MHz at any bandwidth, but a row that records `cur_bb_format` has only the
    # training field of the frame's own format.
    is_implied = (layout.edges != (1, 26)) | (phy_format == "legacy") | (fields["rx_format"] > 0)
    implied_bandwidth = np.where(is_implied, layout.bandwidth_mhz, np.nan)
    return {
        "rssi_dbm": fields["rssi"],
        "frequency_mhz": convert_channel_to_mhz(fields["channel"]),
        "bandwidth_mhz": _map_codes(fields["bandwidth"], _BANDWIDTHS_MHZ, implied_bandwidth),
        "phy_format": phy_format,
        "receive_chain": _map_codes(fields["antenna"], _RECEIVE_CHAINS, ""),
    }
