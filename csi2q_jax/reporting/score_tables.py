"""The tables of metrics that the terminal and the report share."""

from typing import Any

from csi2q_jax.evaluation.bootstrap import RESAMPLING_METHOD
from csi2q_jax.reporting.labels import (
    COUNT_LABELS,
    format_window_length,
    get_far,
    get_longest_window,
    get_score_columns,
    list_metric_labels,
    make_interval_cell,
    make_score_cell,
)
from csi2q_jax.reporting.tables import Table

METRIC_DEFINITIONS = (
    "Closed-set accuracy ignores rejection, and balanced accuracy is its mean over devices. CCR "
    "counts the enrolled devices' windows that are accepted and classified correctly, FRR those "
    "that are rejected, and FAR the unknown devices' windows that are accepted. A window pools one "
    "device's frames within one capture. EER is the rate at the threshold where FAR equals FRR, "
    "and the true acceptance rate (TAR) is 1 - FRR at the threshold that gives the stated FAR. The "
    "OSCR curve plots CCR against FAR over all thresholds."
)


def build_metrics_table(scores: dict[str, Any], show_intervals: bool = True) -> Table:
    """Tabulates the metrics of each window length.

    Args:
        scores: The result of `evaluate`, or the content of a metrics.json of any release.
        show_intervals: Whether each cell includes its confidence interval.

    Returns:
        One row per metric that is defined.
    """
    # The first release stored FAR and FRR under other keys.
    columns = {
        heading: x | {"far": get_far(x), "frr": x["enrolled_refused"]}
        for heading, x in get_score_columns(scores).items()
    }
    rows = [
        [
            label,
            *(
                make_interval_cell(x, name)
                if show_intervals
                else make_score_cell(name, x.get(name))
                for x in columns.values()
            ),
        ]
        for name, label in (list_metric_labels(scores) | COUNT_LABELS).items()
        if any(x.get(name) is not None for x in columns.values())
    ]
    caption = METRIC_DEFINITIONS
    if show_intervals:
        caption += (
            " Brackets give the 95% percentile interval of bootstrap replicates that "
            f"{RESAMPLING_METHOD} They do not cover the variation between seeds, days or sites."
        )
    heading = "Metric (simulated)" if scores.get("simulated") else "Metric"
    return Table("scores", "Metrics", [heading, *columns], rows, caption)


def build_impostor_table(scores: dict[str, Any]) -> Table:
    """Tabulates the worst impostor of each enrolled device, with the most often accepted first.

    Args:
        scores: The result of `evaluate`.

    Returns:
        The table, for the longest window length that every device fills. It may have no rows.
    """
    length, pooled = get_longest_window(scores)
    impostors = [
        (name, impostor)
        for name, x in pooled["per_device"].items()
        if (impostor := x.get("worst_impostor"))
    ]
    impostors.sort(key=lambda item: (-item[1]["acceptance_rate"], -item[1]["match_rate"]))
    rows = [
        [
            name,
            x["device"],
            "enrolled" if x["enrolled"] else "unknown",
            *(make_score_cell(key, x[key]) for key in ("acceptance_rate", "match_rate")),
        ]
        for name, x in impostors
    ]
    return Table(
        "impostors",
        f"Worst impostors in windows of {format_window_length(length)}",
        ["Device", "Worst impostor", "Status", "Accepted", "Best match"],
        rows,
        "The fraction of the impostor's windows that are accepted as the device, and the fraction "
        "whose best match is the device. A device that is no other's best match is omitted.",
    )
