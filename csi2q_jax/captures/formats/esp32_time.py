"""Timestamps of ESP32 tables: the board's microsecond counter, or a host's clock."""

import itertools
import math
import re
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from csi2q_jax.captures.clock import COUNTER_PERIOD
from csi2q_jax.captures.formats.text_tables import parse_integer, parse_number
from csi2q_jax.captures.reader import UnsupportedFormatError

_UNITS_PER_SECOND = {"ns": 1e9, "us": 1e6, "ms": 1e3, "s": 1.0}
_UNIT_ALIASES = {"micros": "us", "usec": "us", "millis": "ms", "sec": "s", "seconds": "s"}
# The lower limit excludes more of the values that a counter takes than `UNIX_TIME_RANGE` does.
_UNIX_TIME_RANGE = (1.3e9, 4.1e9)
_ELAPSED_TIME = re.compile(r"\d+(:\d+){1,2}([.,]\d+)?")
# Dates in the style of file names, such as 2024-01-31_12-00-00-250 and 20240131_120000.
_FILE_NAME_DATE = re.compile(
    r"(\d{4})[-_]?(\d\d)[-_]?(\d\d)[-_T ](\d\d)[-_.:]?(\d\d)[-_.:]?(\d\d)(?:[-_.:](\d+))?"
)
_YEAR_LAST_DATE = re.compile(r"(?<![\d:])(\d\d?)([-./ ]) ?(\d\d?)\2 ?(\d{4}|\d\d)(?![\d:])")


class TimeFormat(NamedTuple):
    """How to read a time column.

    Attributes:
        parse_cell: Converts a cell to a number, or to NaN if it is invalid.
        units_per_second: The scale of that number.
        period: The number at which a relative clock wraps around; 0 for calendar time.
    """

    parse_cell: Callable[[str], float]
    units_per_second: float = 1.0
    period: float = 0


COUNTER_FORMAT = TimeFormat(parse_integer, 1e6, COUNTER_PERIOD)
"""ESP-IDF's `rx_ctrl.timestamp`: microseconds since boot, in 32 bits."""


def infer_time_format(name: str, cells: Sequence[str]) -> TimeFormat | None:
    """Recognizes numbers, ISO 8601 dates and times of day.

    Args:
        name: The normalized column name, whose last word may state the unit.
        cells: The column's first cells.

    Returns:
        The format, or None if the cells have none of these forms.
    """
    numbers = [number for number in map(parse_number, cells) if not math.isnan(number)]
    if numbers:
        return _infer_numeric_format(name, numbers)
    if any(not math.isnan(_parse_iso_date(cell)) for cell in cells):
        return TimeFormat(_parse_iso_date)
    if any(_ELAPSED_TIME.fullmatch(cell.strip()) for cell in cells):
        return TimeFormat(_parse_time_of_day, period=86400 if cells[0].count(":") == 2 else 3600)
    return None


def infer_locale_date_format(
    name: str, cells: Sequence[str], has_alternative: bool
) -> TimeFormat | None:
    """Recognizes dates as spreadsheets write them, such as 13/01/2024 10:00.

    Args:
        name: The column name, for the error message.
        cells: The column's first cells.
        has_alternative: Whether another column gives the time.

    Returns:
        The format; None if the cells are not dates, or if they leave the order of day and month
        open and `has_alternative` holds. Otherwise, while that order is open, `parse_cell` raises
        `UnsupportedFormatError` for a date that depends on it.
    """
    dates = [cell for cell in cells if not math.isnan(_parse_locale_date(cell, day_first=False))]
    if not dates:
        return None
    orders = {_infer_day_first(date) for date in dates} - {None}
    if len(orders) == 1:
        return TimeFormat(partial(_parse_locale_date, day_first=True in orders))
    return None if has_alternative else TimeFormat(partial(_parse_unambiguous_date, name))


def _infer_day_first(cell: str) -> bool | None:
    """Returns dateutil's `dayfirst` for a date, or None if the date does not determine it."""
    if not (match := _YEAR_LAST_DATE.search(cell)):
        return False
    first, second = int(match[1]), int(match[3])
    could_start_with_year = len(match[1]) == len(match[4]) and second <= 12
    return None if could_start_with_year or max(first, second) <= 12 else first > 12


def _parse_unambiguous_date(name: str, cell: str) -> float:
    day_first = _infer_day_first(cell)
    seconds = _parse_locale_date(cell, bool(day_first))
    match = _YEAR_LAST_DATE.search(cell)
    is_symmetric = match and int(match[1]) == int(match[3]) and len(match[1]) != len(match[4])
    if day_first is None and not is_symmetric and not math.isnan(seconds):
        raise UnsupportedFormatError(
            f"the date {cell[:40]!r} in column {name!r} can be day-first or month-first, or has a "
            "two-digit year. Save dates as 2024-01-31 12:00:00, or remove the column."
        )
    return seconds


def _infer_numeric_format(name: str, numbers: Sequence[float]) -> TimeFormat:
    suffix = name.rpartition("_")[2]
    unit = _UNITS_PER_SECOND.get(_UNIT_ALIASES.get(suffix, suffix))
    if unit is None:
        unit = _infer_units_per_second(numbers)
    is_calendar_time = _UNIX_TIME_RANGE[0] < numbers[0] / unit < _UNIX_TIME_RANGE[1]
    return TimeFormat(parse_number, unit, 0 if is_calendar_time else COUNTER_PERIOD)


def _infer_units_per_second(numbers: Sequence[float]) -> float:
    for unit in 1e9, 1e6, 1e3:
        if _UNIX_TIME_RANGE[0] < numbers[0] / unit < _UNIX_TIME_RANGE[1]:
            return unit
    if any(number % 1 for number in numbers):
        return 1.0
    # Frames are typically from a millisecond to a second apart.
    steps = [abs(later - earlier) for earlier, later in itertools.pairwise(numbers)]
    step = np.median(steps) if steps else math.inf
    return 1.0 if step <= 1 else 1e3 if step < 1500 else 1e6


def _convert_to_unix_time(date: datetime) -> float:
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()


def _parse_iso_date(cell: str) -> float:
    if match := _FILE_NAME_DATE.fullmatch(cell.strip()):
        cell = "{}-{}-{}T{}:{}:{}.{}".format(*match.groups("0"))
    try:
        return _convert_to_unix_time(datetime.fromisoformat(cell.strip()))
    except ValueError, OverflowError:
        return math.nan


def _parse_locale_date(cell: str, day_first: bool) -> float:
    from dateutil import parser

    try:
        date = parser.parse(cell, default=datetime(1970, 1, 1), dayfirst=day_first, ignoretz=True)
    except ValueError, ArithmeticError:
        return math.nan
    return _convert_to_unix_time(date)


def _parse_time_of_day(cell: str) -> float:
    if not _ELAPSED_TIME.fullmatch(cell.strip()):
        return math.nan
    return sum(parse_number(part) * 60**index for index, part in enumerate(cell.split(":")[::-1]))
