"""Recognizes the header row of an ESP32 table, and the fields that its column names denote."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from csi2q_jax.captures.formats.text_tables import (
    MIN_ARRAY_LENGTH,
    detect_delimiter,
    parse_number,
    split_cells,
)

MIN_VALUE_COUNT = 52
# Each field's column names, in order of preference, after `_normalize_name`.
_FIELD_NAMES = {
    "mac": "mac src_mac source_mac tx_mac sender_mac mac_address mac_addr transmitter addr2",
    "node": "sender_node sender_id tx_node tx_id",
    "rssi": "rssi rssi_dbm rssi_db rss signal_strength signal_dbm",
    "sig_mode": "sig_mode signal_mode",
    "rx_format": "rx_format cur_bb_format",
    "bandwidth": "bandwidth cwb bw bandwidth_mhz channel_bandwidth",
    "channel": "channel channel_primary primary_channel channel_index wifi_channel chan ch",
    "secondary_channel": "secondary_channel channel_secondary second_channel sec_channel second",
    "counter": "local_timestamp local_time_stamp",
    "antenna": "ant antenna",
    "length": "len csi_len csi_length data_len",
    "first_word_invalid": "first_word_invalid first_word",
    "role": "role",
}
# Fields are matched by name without underscores too, as in "localtimestamp".
FIELDS_BY_NAME = {
    name.replace("_", ""): field for field, names in _FIELD_NAMES.items() for name in names.split()
}
MAC_ADDRESS = re.compile(
    r" ?(?:[0-9a-f]{1,2}(?::[0-9a-f]{1,2}){5}|[0-9a-f]{2}(?:-[0-9a-f]{2}){5}) *", re.IGNORECASE
)
DERIVED_ARRAY_NAME = re.compile(r"(^|_|csi)(amp|mag|phase|angle|abs)")
TIME_NAME = re.compile(r"time|date|millis|micros|epoch|(^|_)(t|ts)(_|$)")
_NUMBERED_NAME = re.compile(r"(\D*?)_?(\d+)(?:_0)?_?(\D*)")


class Header(NamedTuple):
    """The normalized column names of a header row, and its delimiter."""

    names: tuple[str, ...]
    delimiter: str

    def has_esp32_names(self) -> bool:
        """Returns whether the names alone identify the table as ESP32 CSI."""
        numbered = [self.names[index] for index in find_numbered_columns(self.names)]
        distinctive = {"local_timestamp", "sig_mode", "noise_floor"}.intersection(self.names)
        return len(distinctive) > 1 or any(name.startswith(("csi", "sub")) for name in numbered)

    def fits_row(self, row: str) -> bool:
        """Tests whether a row belongs to this header's table.

        Args:
            row: A row that is not a header.

        Returns:
            Whether it has several cells, one per name, and is not blank.
        """
        cells = split_cells(row, self.delimiter)
        return len(cells) == len(self.names) > 1 and any(cells)

    def supersedes_header(self, previous: Header | None) -> bool:
        """Tells a new header from a log message that resembles one.

        Args:
            previous: The header that is in effect, if any.

        Returns:
            Whether this header names two known fields, or at least as many as `previous` does.
        """
        return previous is None or _count_fields(self) >= min(_count_fields(previous), 2)


def parse_header(row: str) -> Header | None:
    """Recognizes a header row.

    Args:
        row: Any row, such as a title, a log message or a data row.

    Returns:
        The header, or None if the row is not a list of column names.
    """
    delimiter = detect_delimiter(row)
    cells = split_cells(row, delimiter)
    if not cells or max(map(len, cells)) >= MIN_ARRAY_LENGTH or MAC_ADDRESS.search(row):
        return None
    names = tuple(map(_normalize_name, cells))
    if find_numbered_columns(names):
        return Header(names, delimiter)
    has_values = any(not math.isnan(parse_number(cell)) for cell in cells)
    is_log_message = delimiter == " " and len(cells) > 1 and "rssi" not in names
    is_known = any(_get_field(name) or re.search("csi|data", name) for name in names)
    return Header(names, delimiter) if is_known and not (has_values or is_log_message) else None


def _normalize_name(cell: str) -> str:
    """Converts "Source MAC", "sourceMac" and "# source-mac" to "source_mac"."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cell))
    return "_".join(words).lower()


def _get_field(name: str) -> str | None:
    return FIELDS_BY_NAME.get(name.replace("_", ""))


def _count_fields(header: Header) -> int:
    known_names = [name for name in header.names if _get_field(name) or TIME_NAME.search(name)]
    return len(known_names) + len(find_numbered_columns(header.names))


def find_numbered_columns(names: Sequence[str]) -> tuple[int, ...]:
    """Finds columns that hold one CSI value each, such as sub_0, sub_1 and so on.

    Args:
        names: Normalized column names.

    Returns:
        Their indices in the order of the CSI buffer; empty if there are none.
    """
    groups: dict[str, list[tuple[int, int]]] = {}
    for index, name in enumerate(names):
        if (match := _NUMBERED_NAME.fullmatch(name)) and not DERIVED_ARRAY_NAME.search(name):
            groups.setdefault(f"{match[1]}_{match[3]}", []).append((int(match[2]), index))
    indices = {
        stem: [index for _, index in sorted(members)]
        for stem, members in groups.items()
        if len({number for number, _ in members}) == len(members) >= MIN_VALUE_COUNT
    }
    if len(indices) == 1:
        (only,) = indices.values()
        return tuple(only)
    if len(indices) == 2 and len({len(members) for members in indices.values()}) == 1:
        # The buffer holds the imaginary part first. Names such as I and Q follow the buffer.
        stems = sorted(indices, key=lambda stem: not re.search(r"(^|_)im", stem))
        pairs = zip(*(indices[stem] for stem in stems), strict=True)
        return tuple(index for pair in pairs for index in pair)
    return ()
