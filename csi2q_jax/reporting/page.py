"""Renders HTML pages that embed their figures and escape all text."""

import base64
import dataclasses
import io
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.tables import Table, format_cell
from csi2q_jax.utils.escaping import escape_control_characters

_DPI = 150
_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: escape_control_characters(str(value)),
)


@dataclasses.dataclass(frozen=True)
class ReportFigure:
    """A section that is also saved as figures/`name`.png and figures/`name`.pdf.

    Attributes:
        name: The files' stem.
        title: The section's heading.
        figure: The figure.
        caption: A paragraph above the figure.
    """

    name: str
    title: str
    figure: Figure
    caption: str = ""


def render_page(template_name: str, **variables: Any) -> str:
    """Returns the HTML of a template in this package, in which all `variables` are escaped."""
    return _TEMPLATES.get_template(template_name).render(**variables)


def prepare_table(table: Table) -> dict[str, Any]:
    """Returns the variable `part` with which section.html.jinja displays `table`."""
    return {
        "section": table,
        "rows": [[*map(format_cell, row)] for row in table.rows],
        "is_numeric": table.find_numeric_columns(),
    }


def prepare_figure(section: ReportFigure, png: bytes) -> dict[str, Any]:
    """Returns the variable `part` with which section.html.jinja displays `section` as `png`."""
    figure = section.figure
    return {
        "section": section,
        "png": base64.b64encode(png).decode(),
        "inches": figure.get_figwidth(),
        "name_key": figure.key if isinstance(figure, NamedFigure) else {},
    }


def render_png(figure: Figure) -> bytes:
    """Draws `figure` and fixes its layout, which `savefig` would compute twice for each format."""
    png = io.BytesIO()
    figure.set_dpi(_DPI)
    FigureCanvasAgg(figure).print_png(png)
    figure.set_layout_engine("none")
    return png.getvalue()
