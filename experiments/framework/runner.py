"""Execution of an experiment on several data sets, with one report for all of them."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.reporting.report import Number, ReportFigure, Table, write_report
from csi2q_jax.training.workdir import select_relevant_settings
from csi2q_jax.utils.storage import write_json
from experiments.framework.context import Context, Options
from experiments.framework.protocols import NotApplicableError
from experiments.framework.registry import Experiment, FigurePanel
from experiments.framework.spread import Estimate, Spread

_log = logging.getLogger(__name__)


class Result(NamedTuple):
    """The path of report.html, one line of findings per data set, and the merged tables."""

    report_path: Path
    summary: list[str]
    tables: list[Table]


def run_experiment(experiment: Experiment, contexts: Sequence[Context]) -> Result:
    """Runs an experiment, and writes its report and results.json, which has each seed's values.

    Args:
        experiment: The experiment.
        contexts: One per data set. Tables of the same name are concatenated over them.

    Returns:
        The findings.
    """
    summary, skipped, figures = [], [], []
    tables: dict[str, Table] = {}
    panels: dict[str, dict[str, FigurePanel]] = {}
    for context, file_stem in zip(contexts, _create_file_stems(contexts), strict=True):
        name = context.protocol.name
        _log.info("%s on %s", experiment.name, name)
        label = f"{name} (random split)" if context.load_config().data.split == "random" else name
        try:
            findings = experiment.function(context)
        except NotApplicableError as reason:
            skipped.append(f"Not run on {name}: {reason}.")
            continue
        summary.append(f"{label}: {findings.summary}")
        for section in findings.sections:
            if isinstance(section, ReportFigure):
                file_name, title = f"{section.name}-{file_stem}", f"{section.title}: {label}"
                figures.append(dataclasses.replace(section, name=file_name, title=title))
            elif isinstance(section, FigurePanel):
                panels.setdefault(section.name, {})[label] = section
            else:
                earlier_rows = tables[section.name].rows if section.name in tables else []
                rows = [*earlier_rows, *([label, *row] for row in section.rows)]
                columns = ["Data", *section.columns]
                tables[section.name] = dataclasses.replace(section, columns=columns, rows=rows)

    summary += skipped
    options = contexts[0].options
    output_directory = options.workdir / experiment.name
    report_path = write_report(
        output_directory,
        experiment.title,
        [*summary, _format_method(options)],
        [*map(_format_spreads, tables.values()), *figures, *map(_merge_panels, panels.values())],
        _merge_settings(contexts),
    )
    records = {name: _serialize_table(table) for name, table in tables.items()}
    write_json(output_directory / "results.json", records)
    return Result(report_path, summary, list(tables.values()))


def _merge_panels(panels: Mapping[str, FigurePanel]) -> ReportFigure:
    name, title, plot, _, caption = next(iter(panels.values()))
    return ReportFigure(name, title, plot({key: x.content for key, x in panels.items()}), caption)


def _create_file_stems(contexts: Sequence[Context]) -> list[str]:
    """Returns a distinct name per data set that is safe in a file name."""
    stems = [re.sub(r"[^a-z0-9]+", "-", x.protocol.name.lower()).strip("-") for x in contexts]
    if all(stems) and len(set(stems)) == len(stems):
        return stems
    return [f"{number}-{stem}".rstrip("-") for number, stem in enumerate(stems, 1)]


def _format_method(options: Options) -> str:
    method = "Scores are of one seed."
    if options.seed_count > 1:
        method = (
            f"Scores are the mean of {options.seed_count} seeds. ± and error bars are the sample "
            "standard deviation."
        )
    method += f" {options.scale.description}"
    if overrides := ", ".join(f"{name}={value}" for name, value in options.overrides.items()):
        method += f" These settings take precedence: {overrides}."
    return method


def _merge_settings(contexts: Sequence[Context]) -> dict[str, object]:
    """Returns the paper preset's settings on each data set, before an experiment's overrides."""
    all_settings = [select_relevant_settings(parse_settings(x.load_config())) for x in contexts]
    merged = {}
    for name, first in all_settings[0].items():
        values = [settings[name] for settings in all_settings]
        merged[name] = first if values.count(first) == len(values) else " / ".join(map(str, values))
    return merged


def _format_spreads(table: Table) -> Table:
    rows = [
        [cell.to_number() if isinstance(cell, Spread) else cell for cell in row]
        for row in table.rows
    ]
    return dataclasses.replace(table, rows=rows)


def _serialize_table(table: Table) -> list[dict[str, object]]:
    def replace_nans(values: Sequence[float]) -> list[float | None]:
        return [None if math.isnan(value) else value for value in values]

    def serialize_cell(cell: object) -> object:
        if isinstance(cell, Estimate):
            return {"seeds": replace_nans(cell.values), "interval": replace_nans(cell.interval)}
        if isinstance(cell, Spread):
            return replace_nans(cell.values)
        return cell.value if isinstance(cell, Number) else cell

    return [dict(zip(table.columns, map(serialize_cell, row), strict=True)) for row in table.rows]
