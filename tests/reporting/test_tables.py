import shutil
import string
import subprocess

import numpy as np
import pytest

from csi2q_jax.reporting.latex import escape_latex, format_latex
from csi2q_jax.reporting.tables import Number, Table, format_csv


def test_csv_has_the_spread_in_columns_and_one_number_format():
    rows = [
        ["a", Number(0.5, "50 ± 10%", 0.1), Number(1e-7, "0.1%", interval=(0.0, 2e-5)), 3],
        ["b", Number(1.0, "100%", np.nan), None, np.float32(1e20)],
    ]
    assert format_csv(Table("t", "", ["Name", "X", "Y", "Z"], rows)).splitlines() == [
        "Name,X,Y,Z,X (SD),Y (CI low),Y (CI high)",
        "a,0.5,0.0000001,3,0.1,0.0,0.00002",
        "b,1.0,,100000000000000000000.0,,,",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("50% a_b & $#", r"50\% a\_b \& \$\#"),
        (r"\input{x}", r"\textbackslash{}input\{x\}"),
        ("^^5c~", r"\textasciicircum{}\textasciicircum{}5c\textasciitilde{}"),
        ("[a]--b", "{[}a{]}-{}-b"),
        ("a\nb", r"a\textbackslash{}nb"),
        ("Ku\u0308che", "Küche"),
        ("灯", r"{\ifdefined\Umathchar{}灯\else{}(U+706F)\fi}"),
    ],
)
def test_latex_is_escaped(text, expected):
    assert escape_latex(text) == expected


def test_latex_has_the_displayed_text_and_its_caption_stays_a_comment():
    table = Table("t", "Title", ["A", "B"], [["a", Number(0.5, "50 ± 1%")], ["b", None]], "x\n\\y")
    assert format_latex(table).splitlines() == [
        r"% Title. x\n\y",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"A & B \\",
        r"\midrule",
        r"a & 50 $\pm$ 1\% \\",
        r"b & - \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_pdflatex_compiles_any_name(tmp_path):
    names = [*string.punctuation, *map(chr, range(0x80, 0x180)), "厨房 📷", "\x1b\udcff", "a " * 40]
    table = Table("t", string.punctuation, [string.punctuation], [[name] for name in names])
    (tmp_path / "table.tex").write_text(format_latex(table), "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    command = ["pdflatex", "-halt-on-error", "-no-shell-escape", "-draftmode", "paper.tex"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, stdin=subprocess.DEVNULL)
    assert result.returncode == 0, result.stdout[-500:]
