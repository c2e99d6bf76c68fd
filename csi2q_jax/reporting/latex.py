"""Tables as LaTeX, for `\\input` in a document that loads the booktabs package."""

import re
import textwrap
import unicodedata
from collections.abc import Iterable

from csi2q_jax.reporting.tables import Table, format_cell
from csi2q_jax.utils.escaping import escape_control_characters

_REPLACEMENTS = {
    **{character: f"\\{character}" for character in "#$%&_{}"},
    # A row that starts with [ or * would be an argument of the preceding \\.
    **{character: f"{{{character}}}" for character in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "²": r"\textsuperscript{2}",
}
# pdfLaTeX typesets these in every font encoding, and stops at most other non-ASCII characters.
_PORTABLE_LETTERS = "ÀÁÂÃÄÅÆÇÈÉÊËÌÍÎÏÑÒÓÔÕÖØÙÚÛÜÝßàáâãäåæçèéêëìíîïñòóôõöøùúûüýÿČčĞğŁłŒœŘřŞşŠšŽž"
_SPECIAL_TEXT = re.compile(
    f"[{re.escape(''.join(_REPLACEMENTS))}]|[^ -~±²{_PORTABLE_LETTERS}]+|-(?=-)|,(?=,)"
)
# A column with longer text is wrapped.
_MAX_CELL_LENGTH = 50


def format_latex(table: Table) -> str:
    """Converts a table to LaTeX.

    Args:
        table: The table.

    Returns:
        A `tabular` environment with the displayed text, after the title and caption as comments.
    """
    rows = [[*map(format_cell, row)] for row in table.rows]
    alignments = []
    for index, is_numeric in enumerate(table.find_numeric_columns()):
        is_long = any(len(row[index]) > _MAX_CELL_LENGTH for row in rows)
        alignments.append("r" if is_numeric else r"p{0.5\linewidth}" if is_long else "l")
    description = escape_control_characters(f"{table.title}. {table.caption}")
    lines = [
        *(f"% {line}" for line in textwrap.wrap(description, 98)),
        rf"\begin{{tabular}}{{{''.join(alignments)}}}",
        r"\toprule",
        _format_row(table.columns),
        r"\midrule",
        *map(_format_row, rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Escapes text for LaTeX.

    Args:
        text: Untrusted text, such as a device name.

    Returns:
        Source that typesets `text` literally. A character that needs a Unicode font is passed to
        XeLaTeX and LuaLaTeX, and pdfLaTeX shows its code point.
    """
    text = unicodedata.normalize("NFC", escape_control_characters(text))
    return _SPECIAL_TEXT.sub(lambda match: _replace_special_text(match[0]), text)


def _replace_special_text(text: str) -> str:
    if text in _REPLACEMENTS:
        return _REPLACEMENTS[text]
    if text.isascii():
        # The empty group prevents a ligature.
        return text + "{}"
    code_points = "".join(f"(U+{ord(character):04X})" for character in text)
    return rf"{{\ifdefined\Umathchar{{}}{text}\else{{}}{code_points}\fi}}"


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(map(escape_latex, cells)) + r" \\"
