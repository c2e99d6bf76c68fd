"""The report of a cross-validation."""

from collections.abc import Mapping

import numpy as np

from csi2q_jax.evaluation.curves import DetCurve
from csi2q_jax.evaluation.metrics import Scores
from csi2q_jax.reporting import fold_tables
from csi2q_jax.reporting.det_plot import plot_det_curves
from csi2q_jax.reporting.figures import plot_categories
from csi2q_jax.reporting.labels import format_window_length
from csi2q_jax.reporting.report import ReportFigure, Table, write_report
from csi2q_jax.utils.paths import StoragePath


def write_cross_validation_report(
    workdir: StoragePath, metrics: Scores, settings: Mapping[str, object]
) -> StoragePath:
    """Writes one report for all folds.

    Args:
        workdir: The cross-validation's directory.
        metrics: The content of its metrics.json.
        settings: The settings by dotted name.

    Returns:
        The path of report.html.
    """
    sections: list[Table | ReportFigure] = [
        fold_tables.build_summary_table(metrics),
        _build_fold_figure(metrics),
        fold_tables.build_fold_table(metrics),
        fold_tables.build_device_table(metrics),
    ]
    if metrics["summary"]["1"]["det"]:
        sections.append(_build_det_figure(metrics["summary"]))
    sections.append(fold_tables.build_plan_table(metrics["folds"]))
    title = f"CSI²Q cross-validation: {workdir.resolve().name}"
    summary = [*_describe_results(metrics), *metrics["notes"]]
    return write_report(
        workdir, title, summary, sections, settings, is_simulated=metrics["simulated"]
    )


def _describe_results(metrics: Scores) -> list[str]:
    length = fold_tables.select_window_length(metrics)
    scores = metrics["summary"][str(length)]
    rates = ", ".join(
        f"{label} {fold_tables.make_mean_cell(scores, name).text}"
        for name, label in (fold_tables.FOLD_COLUMNS | {"accuracy": "accuracy"}).items()
        if scores[name]["fold_count"]
    )
    subject = "Simulated devices, windows" if metrics["simulated"] else "Windows"
    group_count = len({name for fold in metrics["folds"] for name in fold["groups"]})
    source = f", grouped by {metrics['group_by']}" if metrics["group_by"] else ""
    return [
        f"{subject} of {format_window_length(length)}: {rates}.",
        f"{len(metrics['folds'])} folds hold out {group_count:,} groups of captures{source}. Each "
        "fold's network and threshold come from its training groups alone. The folds share "
        "training data, so their standard deviation is not a confidence interval.",
    ]


def _build_fold_figure(metrics: Scores) -> ReportFigure:
    length, folds = fold_tables.select_window_length(metrics), metrics["folds"]
    series = {
        label: [fold["metrics"][str(length)][name] for fold in folds]
        for name, label in fold_tables.FOLD_COLUMNS.items()
        if metrics["summary"][str(length)][name]["fold_count"]
    }
    is_named = all(len(fold["groups"]) == 1 for fold in folds)
    names = [f"{n}: {x['groups'][0]}" if is_named else str(n) for n, x in enumerate(folds, 1)]
    x_label = "Fold and held-out group" if is_named else "Fold"
    y_label = f"Rate in windows of {format_window_length(length)}"
    figure = plot_categories(names, series, x_label, y_label, percent=True)
    return ReportFigure("folds", "Metrics by fold", figure)


def _build_det_figure(summary: Mapping[str, Scores]) -> ReportFigure:
    curves = {
        format_window_length(int(length)): DetCurve(
            np.array(x["det"]["far"]),
            np.array(x["det"]["frr"]),
            (x["far"]["mean"], x["frr"]["mean"]),
        )
        for length, x in summary.items()
        if x["det"]
    }
    return ReportFigure(
        "det",
        "Detection error tradeoff (DET)",
        plot_det_curves({"": curves}),
        "A curve is the folds' mean FRR at each FAR, on normal-deviate axes. A marker is the mean "
        "of the folds' own operating points. Rates below 0.1% are drawn at 0.1%.",
    )
