"""Rows, cells and numbers of delimited text, as serial logs and spreadsheets save it."""

import csv
import math
import re
import unicodedata
from collections.abc import Sequence

MIN_ARRAY_LENGTH = 130
"""The minimum number of characters in a cell that holds a CSI array."""

_DELIMITERS = ",;\t|"
_BRACKETED_ARRAY = re.compile(r'"?[\[({]([^\[\](){}"]{60,})[\])}]"?')
_COMMA_SEPARATED_ARRAY = re.compile(r"(?<=[;\t|])(?:-?[\d.]+, ?){50,}|^(?:-?[\d.]+, ?){50,}")
_QUOTED_CELL = re.compile(r'"[^"]*"')
_MAX_LINES_PER_ROW = 64
# Spreadsheets can write -5 as (5) or as 5-.
_ACCOUNTING_NEGATIVE = re.compile(r"\(([\d.,]+)\)|(?<!\S)([\d.,]+)-(?!\S)")
_GROUPED_INTEGER = re.compile(r"\s*-?\d{1,3}([,.' ])\d{3}(\1\d{3})*\s*")
# ANSI color codes, the end of a `bytes` literal, and lists of NumPy scalars or of strings. Each
# pattern is listed with a character that it requires, which is much faster to search for.
_LOGGER_SYNTAX = [
    ("\x1b", re.compile(r"\x1b\[[\d;]*[mK]"), ""),
    ("\\", re.compile(r"""(?:\\r)?\\n'(?="?\r?$)""", re.MULTILINE), ""),
    ("(", re.compile(r"np\.(?:int|float)\d+\(([-\d.]+)\)"), r"\1"),
    ("'", re.compile(r"'(-?\d+)'(?=[],])"), r"\1"),
]


def decode_text(data: bytes) -> str:
    """Decodes text without the NUL bytes, color codes and Python syntax that loggers add.

    Args:
        data: UTF-8 text. Removing NUL bytes makes ASCII text in UTF-16 readable too.

    Returns:
        The text, without a leading byte order mark, and with ASCII digits and minus signs.
    """
    text = data.replace(b"\0", b"").decode(errors="replace").lstrip("\ufeff\ufffd")
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")
    for character, pattern, replacement in _LOGGER_SYNTAX:
        if character in text:
            text = pattern.sub(replacement, text)
    return text


def join_quoted_lines(lines: Sequence[str], row_marker: str) -> tuple[list[str], list[str]]:
    """Joins the lines of each row that has line breaks in a quoted cell.

    A truncated row also leaves a quote open, so the search for the closing quote is bounded.

    Args:
        lines: Consecutive lines.
        row_marker: Text that occurs only in the first line of a row.

    Returns:
        The rows, and the trailing lines of a row whose closing quote has not arrived.
    """
    rows: list[str] = []
    open_lines: list[str] = []
    for line in lines:
        is_unbalanced = '"' in line and line.count('"') % 2
        if open_lines:
            is_continuation = row_marker not in line and len(open_lines) < _MAX_LINES_PER_ROW
            if is_continuation and is_unbalanced:
                rows.append(" ".join([*open_lines, line]))
                open_lines = []
                continue
            if is_continuation and '"' not in line:
                open_lines.append(line)
                continue
            rows += open_lines
            open_lines = []
        if is_unbalanced:
            open_lines = [line]
        else:
            rows.append(line)
    return rows, open_lines


def detect_delimiter(row: str) -> str:
    """Finds the delimiter of a row.

    Args:
        row: A header or a data row.

    Returns:
        The most frequent delimiter outside of quotes and brackets. Without one, a space if the
        row has any, and otherwise a comma.
    """
    text = _QUOTED_CELL.sub("", _BRACKETED_ARRAY.sub("", row.replace('""', "")))
    # Another delimiter lets a comma-separated array stand in one cell without quotes.
    without_array = _COMMA_SEPARATED_ARRAY.sub("", text)
    text = without_array if any(x in without_array for x in _DELIMITERS) else text
    delimiter = max(_DELIMITERS, key=text.count)
    return delimiter if delimiter in text or " " not in text.strip() else " "


def split_cells(row: str, delimiter: str) -> list[str]:
    """Splits a row into cells. A bracketed array is one cell, whether or not it is quoted.

    Args:
        row: One row of the table.
        delimiter: The character between cells.

    Returns:
        The cells, without the quotes and the brackets of arrays; empty if the row is malformed.
    """
    # The layout that the capture tools print is split four times faster without the csv module.
    prefix, _, remainder = row.partition("[")
    array, closing_bracket, suffix = remainder.partition("]")
    if closing_bracket and len(suffix) < 2 and len(array) >= MIN_ARRAY_LENGTH:
        prefix = prefix.removesuffix('"')
        if '"' not in prefix and prefix.endswith(delimiter) and suffix in ("", '"'):
            cells = prefix.split(delimiter)
            cells[-1] = array
            return cells
    if '""[' in row:
        # A logger has saved the board's whole line, or each piece of it, as a quoted cell.
        row = row.replace('"', "")
    quoted_row = _BRACKETED_ARRAY.sub(r'"\1"', row)
    try:
        return next(csv.reader([quoted_row], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return []


def normalize_numbers(text: str) -> str:
    """Rewrites the number formats of spreadsheets.

    Args:
        text: Numbers separated by spaces.

    Returns:
        The numbers, with decimal points and leading minus signs.
    """
    if "(" in text or "- " in text or text.endswith("-"):
        text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text)
    return text.replace(",", ".")


def parse_number(cell: str) -> float:
    """Converts a cell to a number.

    Args:
        cell: A number in any format that `normalize_numbers` accepts, or a grouped integer.

    Returns:
        The number, or NaN if the cell is not a finite number.
    """
    # Python accepts underscores in numbers, but in a table they separate the parts of a date.
    if "_" in cell:
        return math.nan
    try:
        number = float(cell)
    except ValueError:
        try:
            number = float(normalize_numbers(cell))
        except ValueError:
            return parse_integer(cell) if _GROUPED_INTEGER.fullmatch(cell) else math.nan
    return number if -1e30 < number < 1e30 else math.nan


def parse_integer(cell: str) -> float:
    """Converts a cell of a column that is known to hold integers.

    Args:
        cell: As in `parse_number`, except that 1,234 and 1.234 have a thousands separator.

    Returns:
        The number, or NaN.
    """
    if not cell.isdigit() and (match := _GROUPED_INTEGER.fullmatch(cell)):
        cell = cell.replace(match[1], "")
    return parse_number(cell)
