"""Train one model per combination of settings and seeds, and compare them in one table."""

import argparse
import dataclasses
import itertools
import re
import shutil
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from csi2q_jax.cli.options import add_config_argument, parse_positive_integer
from csi2q_jax.cli.train import parse_overrides
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from csi2q_jax.reporting.tables import Table

_TOKEN = re.compile(r"""(?:^|(?<=[\s,:(\[{]))(?:"[^"]*"|'[^']*')|.""", re.DOTALL)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Set what all runs share with --config.NAME=VALUE. Run the same command again to resume, "
        "or with more values or seeds to extend the sweep."
    )
    add_config_argument(parser)
    parser.add_argument("--workdir", required=True, help="output directory, local or gs://")
    parser.add_argument(
        "--sweep",
        action="append",
        default=[],
        metavar="NAME=VALUE,VALUE",
        help="a setting and its values, such as train.learning_rate=1e-3,4e-3; may be repeated",
    )
    parser.add_argument(
        "--seeds",
        type=parse_positive_integer,
        default=1,
        metavar="COUNT",
        help="number of seeds per combination, from the config's seed (default: 1)",
    )
    parser.add_argument(
        "--window",
        type=int,
        choices=(1, 10, 100),
        default=10,
        help="frames per decision in the table (default: 10)",
    )
    parser.add_argument(
        "--group-size",
        type=parse_positive_integer,
        metavar="COUNT",
        help="maximum number of runs under one vmap, which bounds the memory (default: 8)",
    )


def run(arguments: argparse.Namespace) -> None:
    from csi2q_jax.training.settings import build_config

    grid, changes = parse_grid(arguments.sweep), parse_overrides(arguments.overrides)
    if not grid and arguments.seeds == 1:
        raise InputError("Give --sweep NAME=VALUE,VALUE, or --seeds above 1.")
    if names := sorted(grid.keys() & changes.keys()):
        raise InputError(f"{names[0]} has both --sweep and --config.{names[0]}. Remove one.")
    # The shared settings may be valid only together with swept ones.
    config = build_config(arguments.config, changes, optional={"report": False})

    from csi2q_jax.cli.progress import show_progress
    from csi2q_jax.sweep import DEFAULT_GROUP_SIZE, run_sweep

    with show_progress() as progress:
        sweep = run_sweep(
            config,
            arguments.workdir,
            grid,
            arguments.seeds,
            window=arguments.window,
            group_size=arguments.group_size or DEFAULT_GROUP_SIZE,
            progress=progress,
        )
    _print_summary(sweep.summary)
    lines = [sweep.summary.caption, *sweep.notes, "", f"Report  {sweep.report_path}"]
    print(*map(escape_control_characters, lines), sep="\n")
    if failure_count := sum(bool(x.error) for x in sweep.runs):
        raise InputError(
            f"{failure_count} of {len(sweep.runs)} runs failed. The report lists them."
        )


def parse_grid(arguments: Sequence[str]) -> dict[str, list[str]]:
    """Parses the arguments of `--sweep`.

    Args:
        arguments: Each is "NAME=VALUE,VALUE". A comma in brackets or quotes is part of its value.

    Returns:
        The values as text, by name.

    Raises:
        InputError: An argument has no values, or repeats a name.
    """
    grid = {}
    for argument in arguments:
        name, _, text = argument.partition("=")
        name = name.strip().removeprefix("config.")
        if not name or not text.strip():
            raise InputError(f"--sweep must be NAME=VALUE,VALUE, got {argument!r}.")
        if name in grid:
            raise InputError(f"--sweep has {name} twice. List its values in one argument.")
        grid[name] = _split_values(text)
    return grid


def _split_values(text: str) -> list[str]:
    values, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if token == "," and not depth:
            values.append("")
        else:
            is_quoted = len(token) > 1 and not depth
            values[-1] += token[1:-1] if is_quoted else token
    return [value.strip() for value in values]


def _print_summary(summary: Table) -> None:
    """Prints the validation and the test columns as two tables, if one is too wide."""
    from csi2q_jax.cli.scores import print_table
    from csi2q_jax.reporting.tables import format_cell

    widths = [
        max(len(format_cell(x)) for x in column)
        for column in zip(summary.columns, *summary.rows, strict=True)
    ]
    if (
        not sys.stdout.isatty()
        or sum(widths) + 3 * len(widths) <= shutil.get_terminal_size().columns
    ):
        print_table(summary)
        return
    for shown, omitted in itertools.permutations(("Validation ", "Test ")):
        indices = [i for i, name in enumerate(summary.columns) if not name.startswith(omitted)]
        columns = [summary.columns[index].removeprefix(shown) for index in indices]
        rows = [[row[index] for index in indices] for row in summary.rows]
        print(shown.strip())
        print_table(dataclasses.replace(summary, columns=columns, rows=rows))
