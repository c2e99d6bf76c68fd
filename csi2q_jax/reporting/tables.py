"""Tables, and their cells as displayed text and as CSV."""

import csv
import dataclasses
import io
import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax.utils.escaping import escape_csv_cell


class Number(NamedTuple):
    """A cell that is displayed as `text`, such as "93.4 ± 1.2%", and stored as numbers in CSV.

    Attributes:
        value: The estimate. A rate is a fraction.
        text: The displayed text.
        standard_deviation: The sample standard deviation, in the unit of `value`.
        interval: The lower and the upper confidence limit, in the unit of `value`.
    """

    value: float | None
    text: str
    standard_deviation: float | None = None
    interval: Sequence[float] | None = None


@dataclasses.dataclass(frozen=True)
class Table:
    """A section that is also saved as tables/`name`.csv and tables/`name`.tex.

    Attributes:
        name: The files' stem.
        title: The section's heading.
        columns: The column headings.
        rows: The cells. Each is text, a number, a `Number`, or None for a missing value.
        caption: A paragraph above the table.
    """

    name: str
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    def find_numeric_columns(self) -> list[bool]:
        """Returns whether each column holds only numbers and missing values."""
        return [
            all(isinstance(row[index], numbers.Real | Number | None) for row in self.rows)
            for index in range(len(self.columns))
        ]


def format_cell(cell: object) -> str:
    """Returns the text that displays `cell`, without any escaping."""
    if isinstance(cell, Number):
        return cell.text
    if _is_missing(cell):
        return "-"
    if isinstance(cell, bool) or not isinstance(cell, numbers.Real):
        return str(cell)
    value = float(cell)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_csv(table: Table) -> str:
    """Converts a table to CSV.

    Args:
        table: The table.

    Returns:
        Its columns, followed by "HEADING (SD)", "HEADING (CI low)" and "HEADING (CI high)" for
        each column that has such values. Numbers are unrounded decimals without an exponent.
    """
    columns = [[x, *(row[index] for row in table.rows)] for index, x in enumerate(table.columns)]
    spread_columns = []
    for heading, *cells in columns:
        spreads = zip(*map(_get_spread, cells), strict=True)
        for suffix, values in zip(("SD", "CI low", "CI high"), spreads, strict=False):
            if not all(map(_is_missing, values)):
                spread_columns.append([f"{heading} ({suffix})", *values])
    rows, text = zip(*columns, *spread_columns, strict=True), io.StringIO()
    csv.writer(text).writerows(map(_format_csv_cell, row) for row in rows)
    return text.getvalue()


def _get_spread(cell: object) -> tuple[float | None, ...]:
    if not isinstance(cell, Number):
        return None, None, None
    return cell.standard_deviation, *(cell.interval or (None, None))


def _format_csv_cell(cell: object) -> str:
    cell = cell.value if isinstance(cell, Number) else cell
    if _is_missing(cell):
        return ""
    if isinstance(cell, float | np.floating):
        return np.format_float_positional(cell, trim="0")
    return str(cell) if isinstance(cell, numbers.Real) else escape_csv_cell(str(cell))


def _is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, numbers.Real) and math.isnan(cell))
