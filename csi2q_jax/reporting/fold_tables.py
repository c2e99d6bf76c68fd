"""The tables of a cross-validation, which the terminal and the report share."""

from collections.abc import Mapping, Sequence
from typing import Any

from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.reporting.labels import (
    format_score,
    format_window_length,
    list_metric_labels,
    make_interval_cell,
    make_score_cell,
)
from csi2q_jax.reporting.score_tables import METRIC_DEFINITIONS
from csi2q_jax.reporting.tables import Number, Table

FOLD_COLUMNS = {"accuracy": "Accuracy", "far": "FAR", "frr": "FRR", "eer": "EER"}

type _Metrics = Mapping[str, Any]


def select_window_length(metrics: _Metrics) -> int:
    """Returns the longest window length in `metrics` that every fold and every device fills."""
    summary = metrics["summary"]
    return max(
        int(length)
        for length, scores in summary.items()
        if len(scores["per_device"]) == len(summary["1"]["per_device"])
        and all(length in fold["metrics"] for fold in metrics["folds"])
    )


def make_mean_cell(scores: _Metrics, name: str) -> Number:
    """Returns the metric `name` of aggregated `scores` as its mean ± standard deviation."""
    mean, deviation = scores[name]["mean"], scores[name]["standard_deviation"]
    text = format_score(name, mean)
    if deviation is not None:
        text = f"{text.removesuffix('%')} ± {format_score(name, deviation)}"
    return Number(mean, text, deviation)


def build_summary_table(metrics: _Metrics) -> Table:
    """Tabulates the means in the `metrics` of a cross-validation, by window length."""
    summary = metrics["summary"]
    rows = [
        [label, *(make_mean_cell(scores, name) for scores in summary.values())]
        for name, label in list_metric_labels(summary["1"]).items()
        if summary["1"][name]["fold_count"]
    ]
    rows.append(["Folds", *(scores["accuracy"]["fold_count"] for scores in summary.values())])
    heading = "Metric (simulated)" if metrics["simulated"] else "Metric"
    return Table(
        "scores",
        "Metrics",
        [heading, *(format_window_length(int(length)) for length in summary)],
        rows,
        "The mean ± the sample standard deviation over the folds in which a metric is defined. "
        f"{METRIC_DEFINITIONS}",
    )


def build_fold_table(metrics: _Metrics, show_intervals: bool = True) -> Table:
    """Tabulates each fold in the `metrics` of a cross-validation, with intervals on request."""
    length, rows = select_window_length(metrics), []
    for number, fold in enumerate(metrics["folds"], 1):
        scores = fold["metrics"][str(length)]
        cells = [
            make_interval_cell(scores, x) if show_intervals else make_score_cell(x, scores[x])
            for x in FOLD_COLUMNS
        ]
        rows.append([number, format_list(fold["groups"]), scores["window_count"], *cells])
    return Table(
        "folds",
        f"Folds, in windows of {format_window_length(length)}",
        ["Fold", "Held out", "Windows", *FOLD_COLUMNS.values()],
        rows,
        "Brackets give the 95% bootstrap interval over the fold's test captures.",
    )


def build_plan_table(folds: Sequence[_Metrics]) -> Table:
    """Tabulates the groups and the devices of `folds`."""
    rows = [
        [number, ", ".join(x["groups"]), len(x["enrolled"]), ", ".join(x["unknown"]) or "-"]
        for number, x in enumerate(folds, 1)
    ]
    return Table(
        "plan",
        "Groups and devices",
        ["Fold", "Held out", "Enrolled devices", "Unknown devices"],
        rows,
        "A fold trains on the enrolled devices in all other groups, and tests on every device in "
        "the held-out groups.",
    )


def build_device_table(metrics: _Metrics) -> Table:
    """Tabulates each device in the `metrics` of a cross-validation."""
    length, rows = select_window_length(metrics), []
    for name, scores in metrics["summary"][str(length)]["per_device"].items():
        impostor = scores["worst_impostor"] or {}
        rows.append(
            [
                name,
                scores["enrolled_fold_count"],
                *(make_score_cell(key, scores[key]) for key in ("accuracy", "frr")),
                impostor.get("device"),
                make_score_cell("rate", impostor.get("acceptance_rate")),
                scores["unknown_fold_count"],
                make_score_cell("far", scores["far"]),
            ]
        )
    enrolled_columns = ["Folds enrolled", "Accuracy", "FRR", "Worst impostor", "Accepted"]
    return Table(
        "per_device",
        f"Devices, in windows of {format_window_length(length)}",
        ["Device", *enrolled_columns, "Folds unknown", "FAR"],
        rows,
        "Accuracy and FRR pool the folds in which a device is enrolled and tested, and FAR those "
        "in which it is unknown. The worst impostor has the largest fraction of its windows "
        "accepted as the device in any one fold.",
    )
