"""Tables and serial logs of ESP32 CSI: ESP32-CSI-Tool, esp-csi, esp-radar and edited exports."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures.clock import RelativeClock
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.fields import group_by_layout
from csi2q_jax.captures.formats import esp32_columns, text_tables
from csi2q_jax.captures.formats.esp32_columns import (
    ARRAY_START,
    MAX_LINE_LENGTH,
    ROW_MARKER,
    Schema,
)
from csi2q_jax.captures.formats.esp32_fields import PARSED_FIELDS, build_metadata, parse_fields
from csi2q_jax.captures.formats.esp32_headers import (
    MAC_ADDRESS,
    MIN_VALUE_COUNT,
    Header,
    parse_header,
)
from csi2q_jax.captures.formats.esp32_layouts import (
    L_LTF_LENGTH,
    L_LTF_VALUE_COUNTS,
    VALUE_COUNTS,
    BufferFields,
    decode_buffers,
    has_exact_l_ltf_nulls,
)
from csi2q_jax.captures.formats.integer_arrays import parse_integer_arrays
from csi2q_jax.captures.formats.text_tables import MIN_ARRAY_LENGTH
from csi2q_jax.captures.reader import Reader, UnsupportedFormatError

if TYPE_CHECKING:
    from jaxtyping import Float64, Int16, Integer

_RECEIVER = "ESP32"
_GARBLED = "garbled row"
_NO_ARRAY = "row without a complete CSI array"
_NO_MAC = "row without a valid MAC address"
_NO_TIME = "row without a valid timestamp"
# Rows without `ROW_MARKER` must begin within this many lines for the format to be recognized.
_MAX_PREAMBLE_LINES = 300
# The number of data rows from which a schema is inferred if the first row leaves it open.
_SAMPLE_ROW_COUNT = 8

_MARKED_ROW = re.compile(ROW_MARKER + r".{1,120}?[0-9A-Fa-f]{2}(:[0-9A-Fa-f]{2}){5}\W{1,4}\d")
_NUMBER = re.compile(r"\d+")


class Esp32Reader(Reader):
    """Reads one frame per row, and ignores the log messages and titles between rows."""

    format = "ESP32 CSV"
    remedy = (
        "Each row needs the CSI buffer as the board reports it: integers, in pairs of imaginary "
        "and real part, with the null subcarriers."
    )

    def __init__(self) -> None:
        self._header: Header | None = None
        self._schema: Schema | None = None
        self._clock = RelativeClock(max_reordering_seconds=1.0)
        self._open_lines: list[str] = []
        self._sample_rows: list[str] = []
        # The cells of each row at `_cell_indices`, which are those of the parsed fields.
        self._table: list[Sequence[str]] = []
        self._cell_indices: list[int] = []
        self._row_pattern: re.Pattern[str] | None = None
        self._min_cell_count = 0
        self._row_count = 0
        self._has_negative_values = False

    @staticmethod
    def matches_header(head: bytes) -> bool:
        text = text_tables.decode_text(head[: 1 << 20])
        if ROW_MARKER in text and _MARKED_ROW.search(text):
            return True
        # Replacement characters are frequent in binary files.
        if text.count("\ufffd") > len(text) // 8:
            return False
        rows, _ = text_tables.join_quoted_lines(text.splitlines()[:_MAX_PREAMBLE_LINES], ROW_MARKER)
        header: Header | None = None
        sample_rows: list[str] = []
        for row in rows:
            if len(sample_rows) < _SAMPLE_ROW_COUNT and len(row) < MAX_LINE_LENGTH:
                if new_header := parse_header(row):
                    header = new_header if new_header.supersedes_header(header) else header
                elif _is_data_row(row):
                    sample_rows.append(row)
        return _has_esp32_rows(header, sample_rows)

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        end = max(data.rfind(b"\n"), data.rfind(b"\r"), len(data) - MAX_LINE_LENGTH - 1) + 1
        if is_final and data.count(b"[", end) <= data.count(b"]", end):
            end = len(data)
        lines = [*self._open_lines, *text_tables.decode_text(data[:end]).splitlines()]
        rows, self._open_lines = text_tables.join_quoted_lines(lines, ROW_MARKER)
        if is_final:
            rows, self._open_lines = rows + self._open_lines, []
        for row in rows:
            if self._row_pattern and (match := self._row_pattern.fullmatch(row)):
                self._table.append(match.groups())
            elif not self._append_row(row):
                self._handle_other_row(row, collector)
        if is_final:
            self._infer_schema(collector, is_forced=True)
        self._flush_table(collector)
        return end

    def has_pending_frames(self) -> bool:
        return bool(self._open_lines or self._sample_rows)

    def _append_row(self, row: str) -> bool:
        """Adds `row` to the table if it fits the current schema, and returns whether it did."""
        if self._schema is None or not MIN_ARRAY_LENGTH <= len(row) <= MAX_LINE_LENGTH:
            return False
        if row.find(ROW_MARKER, MIN_ARRAY_LENGTH) > 0 and row.count(ROW_MARKER) > 1:
            return False
        cells = self._schema.split_row(row)
        if len(cells) < self._min_cell_count:
            return False
        array = cells[self._schema.columns["data"]]
        if len(array) < MIN_ARRAY_LENGTH or not ARRAY_START.match(array):
            return False
        self._table.append([cells[index] for index in self._cell_indices])
        return True

    def _handle_other_row(self, row: str, collector: Collector) -> None:
        if len(row) > MAX_LINE_LENGTH:
            collector.count_skipped(_GARBLED, int(ROW_MARKER in row))
        elif row.count(ROW_MARKER) > 1 and _MARKED_ROW.search(row):
            # A serial line can lose the line break between two rows.
            for piece in row.split(ROW_MARKER)[1:]:
                if not self._append_row(ROW_MARKER + piece):
                    self._handle_other_row(ROW_MARKER + piece, collector)
        elif header := parse_header(row):
            self._set_header(header, collector)
        elif not _is_data_row(row):
            if self._header and not self._schema and self._header.fits_row(row):
                collector.count_skipped(_NO_ARRAY)
        elif self._schema is None:
            self._sample_rows.append(row)
            self._infer_schema(collector, is_forced=len(self._sample_rows) >= _SAMPLE_ROW_COUNT)
        elif schema := esp32_columns.match_tool_columns(row):
            self._set_schema(schema, [row], collector)
        else:
            collector.count_skipped(_GARBLED)

    def _set_header(self, header: Header, collector: Collector) -> None:
        if header != self._header and header.supersedes_header(self._header):
            self._infer_schema(collector, is_forced=True)
            self._flush_table(collector)
            self._header, self._schema, self._row_pattern = header, None, None

    def _infer_schema(self, collector: Collector, is_forced: bool) -> None:
        """Consumes the sample rows if they determine a schema, or in any case if `is_forced`."""
        rows = self._sample_rows
        schema, is_definite = esp32_columns.infer_schema(self._header, rows) or (None, False)
        if schema and (is_definite or is_forced):
            self._sample_rows = []
            self._set_schema(schema, rows, collector)
        elif is_forced:
            self._sample_rows = []
            collector.count_skipped(_NO_ARRAY, len(rows))

    def _set_schema(self, schema: Schema, rows: Sequence[str], collector: Collector) -> None:
        self._flush_table(collector)
        self._schema, self._min_cell_count = schema, max(schema.columns.values()) + 1
        self._cell_indices = sorted(
            {schema.columns[x] for x in PARSED_FIELDS & schema.columns.keys()}
        )
        self._row_pattern = schema.compile_row_pattern(self._cell_indices)
        collector.count_skipped(_GARBLED, sum(not self._append_row(row) for row in rows))

    def _flush_table(self, collector: Collector) -> None:
        table, self._table = self._table, []
        if not table or self._schema is None:
            return
        schema, first_index = self._schema, self._row_count
        self._row_count += len(table)
        cells = dict(zip(self._cell_indices, zip(*table, strict=True), strict=True))
        columns = {name: cells[i] for name, i in schema.columns.items() if name in PARSED_FIELDS}
        fields = parse_fields(columns, schema)
        arrays = columns["data"]
        values, starts, counts = parse_integer_arrays(arrays)
        values = self._restore_signs(values, starts)

        counts = _remove_zero_padding(values, starts, counts, fields["length"])
        is_complete = _has_stated_length(counts, fields["length"])
        for row in np.flatnonzero(~is_complete).tolist():
            collector.count_skipped(_diagnose_array(arrays[row], counts[row]))
        for name, reason in ("mac", _NO_MAC), ("time", _NO_TIME):
            is_complete &= collector.count_rejected(
                np.isfinite(fields[name]) | ~is_complete, reason
            )
        valid_rows = np.flatnonzero(is_complete)
        if schema.time_format:
            _, unit, period = schema.time_format
            ticks = fields["time"][valid_rows]
            fields["time"][valid_rows] = (
                self._clock.convert_to_seconds(ticks, unit, period) if period else ticks / unit
            )
        for (count,), members in group_by_layout(counts[valid_rows]):
            rows = valid_rows[members]
            buffers = np.lib.stride_tricks.sliding_window_view(values, count)[starts[rows]]
            buffer_fields = BufferFields(*(fields[name][rows] for name in BufferFields._fields))
            for indices, result in decode_buffers(buffers, buffer_fields):
                if isinstance(result, str):
                    collector.count_skipped(result, len(indices))
                    continue
                selected = {name: column[rows[indices]] for name, column in fields.items()}
                collector.add_frames(
                    _RECEIVER,
                    first_index + rows[indices],
                    result[0],
                    selected["mac"].astype(np.int64),
                    selected["time"],
                    **build_metadata(selected, result[1]),
                )

    def _restore_signs(
        self, values: Int16[np.ndarray, " values"], starts: Integer[np.ndarray, " rows"]
    ) -> Int16[np.ndarray, " values"]:
        """Reinterprets bytes as int8 until the first negative value: some firmware prints uint8."""
        if self._has_negative_values or not len(values):
            return values
        is_byte = (values >= 0) & (values < 256)
        self._has_negative_values = not is_byte.all()
        first_signed_row = np.searchsorted(starts, is_byte.argmin(), "right") - 1
        stop = starts[first_signed_row] if self._has_negative_values else len(values)
        return np.concatenate([values[:stop].astype(np.int8), values[stop:]])


def _is_data_row(row: str) -> bool:
    return bool(_MARKED_ROW.search(row)) or (
        len(row) >= MIN_ARRAY_LENGTH and len(_NUMBER.findall(row)) >= MIN_VALUE_COUNT
    )


def _has_esp32_rows(header: Header | None, rows: Sequence[str]) -> bool:
    """Tests whether the column names or the null subcarriers identify a table as ESP32 CSI."""
    if header and header.has_esp32_names():
        return True
    try:
        schema, _ = esp32_columns.infer_schema(header, rows) or (None, False)
    except UnsupportedFormatError:
        # If the arrays are CSI, parsing reports the ambiguous address column.
        rows = [MAC_ADDRESS.sub("mac", row) for row in rows]
        schema, _ = esp32_columns.infer_schema(None, rows) or (None, False)
    if schema is None:
        return False
    index = schema.columns["data"]
    texts = [cells[index] for cells in map(schema.split_row, rows) if len(cells) > index]
    values, starts, counts = parse_integer_arrays(texts)
    is_named = "rssi" in schema.columns or ROW_MARKER in rows[0]
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        buffer = values[None, start : start + count]
        if count in L_LTF_VALUE_COUNTS and has_exact_l_ltf_nulls(buffer).all():
            return True
        if count >= MIN_VALUE_COUNT and buffer.min() < 0:
            unrecorded = BufferFields(*np.full((3, 1), np.nan))
            _, result = next(decode_buffers(buffer, unrecorded))
            if is_named or (count > L_LTF_LENGTH and not isinstance(result, str)):
                return True
    return False


def _remove_zero_padding(
    values: Int16[np.ndarray, " values"],
    starts: Integer[np.ndarray, " rows"],
    counts: Integer[np.ndarray, " rows"],
    lengths: Float64[np.ndarray, " rows"],
) -> Integer[np.ndarray, " rows"]:
    """Returns the counts without the zeros that fill a fixed-width table past the stated length."""
    counts = counts.copy()
    for row in np.flatnonzero(counts > lengths).tolist():
        start, length = starts[row], lengths[row]
        if length in VALUE_COUNTS and not values[start + int(length) : start + counts[row]].any():
            counts[row] = length
    return counts


def _diagnose_array(text: str, value_count: int) -> str:
    if value_count in L_LTF_VALUE_COUNTS:
        return "the number of values differs from the len column"
    has_fractions = len(re.findall(r"\.\d*[1-9]", text)) > MIN_VALUE_COUNT // 2
    return "non-integer values, such as amplitudes" if has_fractions else _GARBLED


def _has_stated_length(
    counts: Integer[np.ndarray, " rows"], lengths: Float64[np.ndarray, " rows"]
) -> np.ndarray:
    # ESP32-CSI-Tool can print only the L-LTF beside the length of the whole buffer.
    is_l_ltf_only = (counts == L_LTF_LENGTH) & np.isin(lengths, L_LTF_VALUE_COUNTS)
    is_consistent = (counts == lengths) | (counts == 2 * lengths) | np.isnan(lengths)
    return np.asarray((counts > 0) & (is_consistent | is_l_ltf_only))
