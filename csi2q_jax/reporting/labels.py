"""The names and number formats of metrics, which the terminal and the report share."""

from collections.abc import Mapping
from typing import Any

from csi2q_jax.reporting.tables import Number

_TAR_PREFIX = "tar_at_far_"
METRIC_LABELS = {
    "accuracy": "Closed-set accuracy",
    "balanced_accuracy": "Balanced accuracy",
    "macro_f1": "Macro F1",
    "enrolled_named": "Correct classification rate (CCR)",
    "frr": "False rejection rate (FRR)",
    "far": "False acceptance rate (FAR)",
    "eer": "Equal error rate (EER)",
    "auroc": "Open-set AUROC",
    "oscr": "Area under the OSCR curve",
}
"""Labels by key of metrics.json."""
SCORE_LABELS = {
    **{name: METRIC_LABELS[name] for name in ("accuracy", "macro_f1", "auroc")},
    "enrolled_refused": METRIC_LABELS["frr"],
    "strangers_refused": METRIC_LABELS["far"],
    "frames": "Test frames",
}
"""Labels by key of a model card's scores, for the text of `format_displayed_score`."""
COUNT_LABELS = {
    "capture_count": "Test captures",
    "window_count": "Test windows",
    "unknown_window_count": "Windows of unknown devices",
    "unusable_window_count": "Unusable windows",
}
DECIMAL_SCORES = ("auroc", "oscr", "macro_f1", "f1")
"""Metrics that are shown as decimals instead of percentages."""


def list_metric_labels(scores: Mapping[str, Any]) -> dict[str, str]:
    """Returns `METRIC_LABELS`, followed by the true acceptance rates that `scores` has."""
    return METRIC_LABELS | {
        name: f"TAR at {100 * float(name.removeprefix(_TAR_PREFIX)):g}% FAR"
        for name in scores
        if name.startswith(_TAR_PREFIX)
    }


def format_score(name: str, value: float | None) -> str:
    """Formats a metric.

    Args:
        name: The metric's key, which selects a count, a decimal or a percentage.
        value: Its value, or None if it is undefined.

    Returns:
        The text. A percentage is never rounded to 0% or 100%.
    """
    if value is None:
        return "-"
    if "frames" in name or name in COUNT_LABELS:
        return f"{value:,.0f}"
    if name in DECIMAL_SCORES:
        return f"{value:.3f}"
    return f"{min(max(value, 0.001), 0.999) if 0 < value < 1 else value:.1%}"


def format_displayed_score(scores: Mapping[str, Any], name: str) -> str:
    """Returns the text for `SCORE_LABELS[name]`. FAR is the complement of `strangers_refused`."""
    return format_score(name, get_far(scores) if name == "strangers_refused" else scores.get(name))


def get_far(scores: Mapping[str, Any]) -> float | None:
    """Returns the FAR in `scores`. Model cards and the first release store only its complement."""
    rate = scores.get("strangers_refused")
    return scores.get("far", None if rate is None else 1 - rate)


def make_score_cell(name: str, value: float | None) -> Number:
    """Returns a table cell with the text of `format_score(name, value)`."""
    return Number(value, format_score(name, value))


def make_interval_cell(scores: Mapping[str, Any], name: str) -> Number:
    """Returns a table cell with the metric `name` of `scores` and its interval, if it has one."""
    cell = make_score_cell(name, scores.get(name))
    if not (interval := scores.get("intervals", {}).get(name)):
        return cell
    low, high = (format_score(name, limit).removesuffix("%") for limit in interval)
    return cell._replace(text=f"{cell.text} [{low}, {high}]", interval=interval)


def format_window_length(length: int) -> str:
    """Returns `length` with its unit, such as "1 frame"."""
    return f"{length} frame{'s' * (length != 1)}"


def get_score_columns(scores: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Splits metrics into the columns of a table.

    Args:
        scores: The result of `evaluate`.

    Returns:
        The metrics of single frames, of each window length and of one antenna, by heading.
    """
    columns = {"1 frame": scores}
    columns |= {f"{length} frames": pooled for length, pooled in scores["windows"].items()}
    return columns | ({"1 antenna": scores["one_antenna"]} if "one_antenna" in scores else {})


def get_longest_window(scores: Mapping[str, Any]) -> tuple[int, Any]:
    """Returns the longest window length in `scores` that has every device, and its metrics."""
    complete = {
        int(length): pooled
        for length, pooled in scores["windows"].items()
        if len(pooled["per_device"]) == len(scores["per_device"])
    }
    return max(({1: scores} | complete).items(), key=lambda item: item[0])
