"""Infers which column of an ESP32 table holds which field, from its header or its content."""

import base64
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from csi2q_jax.captures.formats import esp32_time
from csi2q_jax.captures.formats.esp32_headers import (
    DERIVED_ARRAY_NAME,
    FIELDS_BY_NAME,
    MAC_ADDRESS,
    MIN_VALUE_COUNT,
    TIME_NAME,
    Header,
    find_numbered_columns,
)
from csi2q_jax.captures.formats.esp32_layouts import (
    L_LTF_LENGTH,
    VALUE_COUNTS,
    has_exact_l_ltf_nulls,
)
from csi2q_jax.captures.formats.esp32_time import TimeFormat
from csi2q_jax.captures.formats.text_tables import (
    MIN_ARRAY_LENGTH,
    detect_delimiter,
    normalize_numbers,
    parse_number,
    split_cells,
)
from csi2q_jax.captures.reader import UnsupportedFormatError

ROW_MARKER = "CSI_DATA"
MAX_LINE_LENGTH = 1 << 16
# A repeated header may number its value columns 0, 1, 2 and so on.
ARRAY_START = re.compile(r"\s*(?!0 1 2 3 4 5 )[-+\d]")

# The columns from the MAC address up to the array, as each tool prints them.
_RX_CONTROL = (
    "mac rssi rate sig_mode mcs bandwidth smoothing not_sounding aggregation stbc fec_coding sgi "
    "noise_floor ampdu_cnt channel secondary_channel counter antenna sig_len rx_state"
)
_TOOL_COLUMNS = [
    columns.split()
    for columns in (
        f"{_RX_CONTROL} real_time_set real_timestamp length",  # ESP32-CSI-Tool
        f"{_RX_CONTROL} length first_word_invalid",  # esp-csi and early esp-radar
        f"{_RX_CONTROL} agc_gain fft_gain length first_word_invalid",  # esp-radar
        # esp-csi on the C5, C6 and C61
        "mac rssi rate noise_floor fft_gain agc_gain channel counter sig_len rx_format length "
        "first_word_invalid",
    )
]

_RECEIVER_ADDRESS_NAME = re.compile(r"dst|dest|dmac|rx|rec(eiver|v)|addr1")
_SOURCE_ADDRESS_NAME = re.compile(
    r"(mac_?)?(src|source|tx|sender|transmitter)(_?mac)?(_?addr(ess)?)?"
)
_FRACTION = re.compile(r"(:\d\d|\d{10})[.,]\d")
_NUMERIC_ARRAY = re.compile(r"[-+\d.e,;|\s]+")
_BASE64 = re.compile(r"(?:[A-Za-z0-9+/]{4}){32,}(?:[A-Za-z0-9+/]{2}[A-Za-z0-9+/=]=)?")


class Schema(NamedTuple):
    """The structure of the data rows of a table.

    Attributes:
        delimiter: The character between cells.
        starts_at_marker: Whether cells are counted from `ROW_MARKER`, because a logger may put
            any text before it.
        columns: The index of each field's cell, including "data" and, if recorded, "time".
        value_columns: If each CSI value has a cell of its own, those cells in buffer order. They
            count as one cell in `columns`.
        is_base64: Whether the array is a Base64 string, as in esp-radar's serial output.
        time_format: How to read the "time" cell.
    """

    delimiter: str
    starts_at_marker: bool
    columns: Mapping[str, int]
    value_columns: slice | tuple[int, ...] | None = None
    is_base64: bool = False
    time_format: TimeFormat | None = None

    def split_row(self, row: str) -> list[str]:
        """Splits a data row.

        Args:
            row: One row of the table.

        Returns:
            The cells that `columns` indexes, with the array as text. The caller checks the count.
        """
        if self.starts_at_marker:
            row = row[max(row.find(ROW_MARKER), 0) :]
        cells = split_cells(row, self.delimiter)
        if self.value_columns is not None:
            return _merge_value_cells(cells, self.value_columns)
        if self.is_base64 and len(cells) > (index := self.columns["data"]):
            buffer = base64.b64decode(cells[index]) if _BASE64.fullmatch(cells[index]) else b""
            cells[index] = " ".join(map(str, np.frombuffer(buffer, np.int8).tolist()))
        return cells

    def compile_row_pattern(self, indices: Collection[int]) -> re.Pattern[str] | None:
        """Builds a pattern that splits intact rows of the capture tools faster than `split_row`.

        Args:
            indices: The cells to capture, including the array.

        Returns:
            A pattern for `fullmatch`, with one group per cell in ascending order. It matches only
            rows that end with a bracketed array and have no second `ROW_MARKER`.
            None if the schema has no such rows.
        """
        data_index = self.columns["data"]
        is_plain = self.value_columns is None and not self.is_base64
        if not is_plain or data_index < max(self.columns.values()) or 0 in indices:
            return None
        delimiter = re.escape(self.delimiter)
        cell = rf'[^{delimiter}"\[]*+'
        cells = [f"({cell})" if index in indices else cell for index in range(1, data_index)]
        # Only the marker has an underscore.
        marker = rf"{ROW_MARKER}(?=[^_]{{,{MAX_LINE_LENGTH - len(ROW_MARKER)}}}+\Z)"
        array = rf'"?\[(?={ARRAY_START.pattern})([^]]{{{MIN_ARRAY_LENGTH},}}+)]"?'
        return re.compile(delimiter.join([marker, *cells, array]))


def infer_schema(header: Header | None, rows: Sequence[str]) -> tuple[Schema, bool] | None:
    """Infers the schema of a table from its first data rows.

    The header is used if it fits a row. Otherwise, columns are identified by their position in a
    known tool's output, and as a last resort by their content.

    Args:
        header: The last header before `rows`, if any.
        rows: Data rows, some of which may be truncated or garbled.

    Returns:
        The schema, and whether it is definite: more rows would not change it. None if no row
        holds a CSI array.

    Raises:
        UnsupportedFormatError: The transmitter column is ambiguous.
    """
    for row in rows:
        if header and (match := _match_header(header, row)):
            return _add_time_column(*match, rows)
    for row in rows:
        if schema := match_tool_columns(row):
            return schema, True
    schemas = [schema for schema in map(_match_content, rows) if schema]
    return (max(schemas, key=schemas.count), False) if schemas else None


def match_tool_columns(row: str) -> Schema | None:
    """Identifies the columns of a row by their position in a known tool's output.

    Args:
        row: A data row.

    Returns:
        The schema, or None if no tool prints these columns.
    """
    has_marker = ROW_MARKER in row
    row = row[max(row.find(ROW_MARKER), 0) :]
    delimiter = detect_delimiter(row)
    cells = split_cells(row, delimiter)
    mac_index = next((i for i, cell in enumerate(cells) if MAC_ADDRESS.fullmatch(cell)), None)
    for fields in _TOOL_COLUMNS if mac_index is not None else ():
        columns = {field: index for index, field in enumerate([*fields, "data"], mac_index or 0)}
        if len(cells) <= columns["data"]:
            continue
        length, array = parse_number(cells[columns["length"]]), cells[columns["data"]]
        columns["time"] = columns.pop("counter")
        schema = Schema(delimiter, has_marker, columns, time_format=esp32_time.COUNTER_FORMAT)
        if length >= MIN_VALUE_COUNT and _is_array(array):
            return schema._replace(is_base64=bool(_BASE64.fullmatch(array)))
        value_count = len(_take_leading_integers(cells[columns["data"] :]))
        if length in VALUE_COUNTS and value_count in (length, L_LTF_LENGTH):
            suffix_count = len(cells) - columns["data"] - value_count
            return schema._replace(value_columns=slice(columns["data"], -suffix_count or None))
    return None


def _is_array(cell: str) -> bool:
    is_long = len(cell) >= MIN_ARRAY_LENGTH
    return is_long and bool(_NUMERIC_ARRAY.fullmatch(cell) or _BASE64.fullmatch(cell))


def _is_integer(cell: str) -> bool:
    number = parse_number(cell)
    return abs(number) < 1 << 15 and number.is_integer()


def _take_leading_integers(cells: Sequence[str]) -> Sequence[str]:
    return cells[: next((i for i, cell in enumerate(cells) if not _is_integer(cell)), len(cells))]


def _merge_value_cells(cells: list[str], value_columns: slice | tuple[int, ...]) -> list[str]:
    """Replaces the value cells by one array cell, at the lowest of their indices."""
    if isinstance(value_columns, slice):
        start, stop, _ = value_columns.indices(len(cells))
        values, remainder = cells[start:stop], cells[stop:]
    else:
        start, stop = min(value_columns), max(value_columns) + 1
        # Rows with shorter arrays may omit their trailing empty cells.
        values = [cells[index] for index in value_columns if index < len(cells)]
        is_contiguous = stop - start == len(value_columns)
        others = () if is_contiguous else sorted(set(range(start, stop)) - set(value_columns))
        remainder = [cells[index] for index in others if index < len(cells)] + cells[stop:]
    return [*cells[:start], normalize_numbers(" ".join(values)).strip("[]() "), *remainder]


def _match_header(header: Header, row: str) -> tuple[Schema, Sequence[str]] | None:
    """Returns the schema without its time column, and the column names that it indexes."""
    names = list(header.names)
    # A logger's prefix is dropped from the rows only if the header has no column for it.
    starts_at_marker = ROW_MARKER in row and names[0].endswith("type")
    schema = Schema(header.delimiter, starts_at_marker, {})
    cells = schema.split_row(row)
    array_indices = [index for index, cell in enumerate(cells) if _is_array(cell)]
    value_columns: slice | tuple[int, ...] | None = None
    if array_indices:
        # Without the name of an array, appended cells cannot be told from a misaligned header.
        named = [i for i in array_indices if i < len(names) and re.search("csi|data", names[i])]
        candidates = named or (array_indices if len(cells) == len(names) else [])
        candidates = [i for i in candidates if not DERIVED_ARRAY_NAME.search(names[i])]
        if not candidates or len(cells) < len(names) - names.count(""):
            return None
        data_index = candidates[0]
    elif value_columns := find_numbered_columns(names):
        if len(cells) > len(names) and any(cells[len(names) :]):
            return None
        data_index, names = min(value_columns), _merge_value_cells(names, value_columns)
    elif len(cells) - len(names) >= MIN_VALUE_COUNT:
        array_name = re.compile(r"(raw_)?(csi|data)(_(data|raw|values|array))*")
        data_index = max((i for i, n in enumerate(names) if array_name.fullmatch(n)), default=-1)
        if data_index < 0:
            return None
        value_columns = slice(data_index, data_index + 1 - len(names) or None)
    else:
        return None
    if value_columns is not None:
        cells, names[data_index] = _merge_value_cells(cells, value_columns), "data"
    if not _is_array(cells[data_index] if data_index < len(cells) else ""):
        return None

    columns = {"data": data_index}
    for alias, field in FIELDS_BY_NAME.items():
        index = next((i for i, name in enumerate(names) if name.replace("_", "") == alias), None)
        if index is not None:
            columns.setdefault(field, index)
    # Renamed columns are still identified by position if no recognized column has moved.
    tool_schema = match_tool_columns(row) if starts_at_marker else None
    if tool_schema:
        positions = {"counter" if f == "time" else f: i for f, i in tool_schema.columns.items()}
        if all(positions.get(field, index) == index for field, index in columns.items()):
            columns = positions | columns
    # Beside a column that names the source, one named mac can be the receiving board's.
    for index, (name, cell) in enumerate(zip(names, cells, strict=False)):
        if _SOURCE_ADDRESS_NAME.fullmatch(name) and MAC_ADDRESS.fullmatch(cell):
            columns["mac"] = index
    if "mac" not in columns:
        columns |= _find_mac_column(cells, names)
    is_base64 = bool(_BASE64.fullmatch(cells[data_index]))
    return Schema(header.delimiter, starts_at_marker, columns, value_columns, is_base64), names


def _find_mac_column(cells: Sequence[str], names: Sequence[str] = ()) -> dict[str, int]:
    indices = [
        index
        for index, cell in enumerate(cells)
        if MAC_ADDRESS.fullmatch(cell)
        and not (index < len(names) and _RECEIVER_ADDRESS_NAME.search(names[index]))
    ]
    if len(indices) > 1:
        raise UnsupportedFormatError(
            f"columns {indices[0] + 1} and {indices[1] + 1} of this ESP32 table both hold MAC "
            "addresses. Name the transmitter's column mac in a header row."
        )
    return {"mac": indices[0]} if indices else {}


def _add_time_column(
    schema: Schema, names: Sequence[str], rows: Sequence[str]
) -> tuple[Schema, bool]:
    """Selects calendar time if a column has it, then the board's counter, then any other time."""
    table = [schema.split_row(row) for row in rows]
    samples = {
        index: [cells[index] for cells in table if index < len(cells)]
        for index, name in enumerate(names)
        if TIME_NAME.search(name)
        and name not in ("real_time_set", "real_timestamp")
        and index not in schema.columns.values()
    }
    formats = {i: esp32_time.infer_time_format(names[i], cells) for i, cells in samples.items()}
    relative = [(i, format) for i, format in formats.items() if format and format.period]
    if "counter" in schema.columns:
        relative.insert(0, (schema.columns["counter"], esp32_time.COUNTER_FORMAT))
    has_usable_column = bool(relative) or any(formats.values())
    for index in [index for index, format in formats.items() if format is None]:
        formats[index] = esp32_time.infer_locale_date_format(
            names[index], samples[index], has_usable_column
        )
    calendar = [
        (index, format)
        for index, format in formats.items()
        # A date without a time of day, or whole seconds, would be coarser than a relative clock.
        if format
        and not format.period
        and (not relative or format.units_per_second > 1 or _FRACTION.search(samples[index][0]))
    ]
    index, time_format = next(iter([*calendar, *relative]), (0, None))
    if time_format is None:
        # The first cells of a time column may be garbled.
        return schema, not samples
    # The unit of a column of integers is inferred from the steps between rows.
    is_definite = time_format is esp32_time.COUNTER_FORMAT or not time_format.period
    columns = {**schema.columns, "time": index}
    return schema._replace(columns=columns, time_format=time_format), is_definite


def _match_content(row: str) -> Schema | None:
    """Finds the array, a MAC address and an ISO 8601 date in a row with unknown columns."""
    delimiter = detect_delimiter(row)
    cells = split_cells(row, delimiter)
    data_index = next((index for index, cell in enumerate(cells) if _is_array(cell)), None)
    value_columns = None
    if data_index is None:
        if (value_columns := _find_value_run(cells)) is None:
            return None
        data_index, cells = value_columns.start, _merge_value_cells(cells, value_columns)
    columns = {"data": data_index} | _find_mac_column(cells)
    schema = Schema(delimiter, False, columns, value_columns)
    for index, cell in enumerate(cells):
        time_format = esp32_time.infer_time_format("", [cell])
        if time_format and not time_format.period:
            return schema._replace(columns=columns | {"time": index}, time_format=time_format)
    return schema


def _find_value_run(cells: Sequence[str]) -> slice | None:
    """Locates the CSI values in a run of integer cells, which may include other fields."""
    for is_integer, group in groupby(range(len(cells)), lambda index: _is_integer(cells[index])):
        indices = list(group)
        count = max((count for count in VALUE_COUNTS if count <= len(indices)), default=0)
        if not is_integer or not count:
            continue
        starts = indices[: len(indices) - count + 1]
        if len(starts) > 1 and count >= L_LTF_LENGTH:
            values = np.array([parse_number(cells[index]) for index in indices])
            windows = np.lib.stride_tricks.sliding_window_view(values, count)
            starts = [starts[i] for i in np.flatnonzero(has_exact_l_ltf_nulls(windows))]
        if len(starts) == 1:
            return slice(starts[0], starts[0] + count - len(cells) or None)
    return None
