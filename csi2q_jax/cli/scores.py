"""Metrics as tables on the terminal."""

from typing import Any

import rich.table
from rich import box
from rich.console import Console
from rich.text import Text

from csi2q_jax.reporting.expectations import format_expectations
from csi2q_jax.reporting.labels import make_score_cell
from csi2q_jax.reporting.score_tables import build_impostor_table, build_metrics_table
from csi2q_jax.reporting.tables import Number, Table, format_cell
from csi2q_jax.utils.escaping import escape_control_characters

_MAX_LINE_LENGTH = 1000
_DEVICE_COLUMNS = {"frames": "Frames", "accuracy": "Accuracy", "f1": "F1", "refused": "Rejected"}


def print_scores(scores: dict[str, Any], show_intervals: bool = False) -> None:
    """Prints the metrics in `scores` for each window length, with intervals if `show_intervals`."""
    if scores["frames"]:
        print_table(build_metrics_table(scores, show_intervals))
        if show_intervals:
            print("Brackets give 95% bootstrap confidence intervals over captures.")


def print_expectations(about: dict[str, Any]) -> None:
    """Prints the expected error rates and the limits in a model card's `about`."""
    print(*map(escape_control_characters, format_expectations(about)), sep="\n", end="\n\n")


def print_devices(scores: dict[str, Any]) -> None:
    """Prints the metrics in `scores` for each device."""
    rows = [
        [
            device + ("" if metrics["enrolled"] else " (unknown)"),
            *(make_score_cell(key, metrics.get(key)) for key in _DEVICE_COLUMNS),
        ]
        for device, metrics in scores["per_device"].items()
    ]
    print_table(Table("", "", ["Device", *_DEVICE_COLUMNS.values()], rows))


def print_impostors(scores: dict[str, Any]) -> None:
    """Prints the worst impostor of each enrolled device in `scores`."""
    if (table := build_impostor_table(scores)).rows:
        print(table.title)
        print_table(table)


def print_table(table: Table) -> None:
    """Prints the headings and the rows of `table`. Only a narrow terminal wraps a cell."""
    console = Console()
    if not console.is_terminal:
        console.width = _MAX_LINE_LENGTH
    output = _convert_table(table, " [")
    if console.measure(output).maximum >= console.width:
        output = _convert_table(table, "\n[")
    console.print("", output, "", sep="")


def _convert_table(table: Table, interval_start: str) -> rich.table.Table:
    def make_text(cell: object) -> Text:
        text = escape_control_characters(format_cell(cell))
        return Text(text.replace(" [", interval_start) if isinstance(cell, Number) else text)

    output = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, collapse_padding=True)
    for heading, is_numeric in zip(table.columns, table.find_numeric_columns(), strict=True):
        justify: Any = "right" if is_numeric else "left"
        output.add_column(make_text(heading), justify=justify, overflow="fold", no_wrap=is_numeric)
    for row in table.rows:
        output.add_row(*map(make_text, row))
    return output
