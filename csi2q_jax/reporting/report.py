"""One self-contained report.html, with its figures as PNG and PDF, and tables as CSV and LaTeX."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.figure import Figure

from csi2q_jax.reporting.latex import format_latex
from csi2q_jax.reporting.page import ReportFigure as ReportFigure
from csi2q_jax.reporting.page import prepare_figure, prepare_table, render_page, render_png
from csi2q_jax.reporting.tables import Number as Number
from csi2q_jax.reporting.tables import Table as Table
from csi2q_jax.reporting.tables import format_csv
from csi2q_jax.utils.paths import StoragePath, parse_path
from csi2q_jax.utils.temporary import write_file

_FILE_NAME = re.compile(r"[A-Za-z0-9][\w.+-]*", re.ASCII)


def write_report(
    output_directory: StoragePath,
    title: str,
    summary: Sequence[str],
    sections: Sequence[Table | ReportFigure],
    settings: Mapping[str, object] | None = None,
    *,
    is_simulated: bool = False,
) -> StoragePath:
    """Writes report.html, which needs no other file, script or network, and figures/ and tables/.

    Args:
        output_directory: A local or remote directory, which need not exist.
        title: The page's heading. Like all other text, it is escaped.
        summary: The opening paragraphs. The first is emphasized.
        sections: Tables and figures, in order.
        settings: Values to list at the end, by name.
        is_simulated: Whether to label each figure as simulated, since it may be shared alone.

    Returns:
        The path of report.html.

    Raises:
        ValueError: A section's name is invalid or repeated, or a row has the wrong length.
        WriteError: A file cannot be written.
    """
    _validate_sections(sections)
    for section in sections:
        if is_simulated and isinstance(section, ReportFigure):
            section.figure.supxlabel("Simulated devices", x=0.99, ha="right", size=8, color="gray")
    directory = parse_path(output_directory)
    parts = [
        _save_table(directory, x) if isinstance(x, Table) else _save_figure(directory, x)
        for x in sections
    ]
    page = render_page(
        "report.html.jinja", title=title, summary=summary, parts=parts, settings=settings or {}
    )
    write_file(directory / "report.html", page.encode())
    return directory / "report.html"


def _validate_sections(sections: Sequence[Table | ReportFigure]) -> None:
    files = set()
    for section in sections:
        if not _FILE_NAME.fullmatch(section.name):
            raise ValueError(f"{section.name!r} names a file. Use letters, digits, - and _.")
        if (file := (type(section), section.name.lower())) in files:
            raise ValueError(f"Two sections are named {section.name!r}. Rename one.")
        files.add(file)
        if isinstance(section, Table) and {*map(len, section.rows)} - {len(section.columns)}:
            raise ValueError(f"Each row of {section.name!r} needs {len(section.columns)} cells.")


def _save_table(directory: StoragePath, table: Table) -> dict[str, Any]:
    """Returns the template's variables for the table."""
    file = f"tables/{table.name}.csv"
    write_file(directory / file, format_csv(table).encode())
    write_file(directory / f"tables/{table.name}.tex", format_latex(table).encode())
    return prepare_table(table) | {"file": file, "other_suffix": ".tex"}


def _save_figure(directory: StoragePath, section: ReportFigure) -> dict[str, Any]:
    """Returns the template's variables for the figure."""
    file = f"figures/{section.name}.png"
    png, pdf = _render_figure(section.figure)
    write_file(directory / file, png)
    write_file(directory / f"figures/{section.name}.pdf", pdf)
    return prepare_figure(section, png) | {"file": file, "other_suffix": ".pdf"}


def _render_figure(figure: Figure) -> tuple[bytes, bytes]:
    """Returns the PNG and the PDF."""
    png, pdf = render_png(figure), io.BytesIO()
    # IEEE and ACM reject the default Type 3 fonts.
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        FigureCanvasPdf(figure).print_pdf(pdf, metadata={"CreationDate": None})
    return png, pdf.getvalue()
