"""The effect of auxiliary learning from IQ (ALIQ), against its data and its loss weight."""

from collections.abc import Mapping

from csi2q_jax.pipeline import Run
from csi2q_jax.reporting.figures import plot_lines
from experiments.framework import (
    Context,
    Findings,
    ReportFigure,
    Table,
    experiment,
    spread,
)
from experiments.framework.spread import compute_difference
from experiments.variants import WITHOUT_ALIQ

# The last is the size of the paper's auxiliary set. The counts scale with `auxiliary.devices`.
_DEVICE_COUNTS = (10, 25, 50, 85)
_LOSS_WEIGHTS = (0, 0.03, 0.3, 3, 30)


@experiment
def auxiliary_devices(context: Context) -> Findings:
    """Accuracy against the number of auxiliary IQ transmitters (Fig. 12)."""
    max_count = context.load_config().auxiliary.devices
    counts = [max(2, round(max_count * count / _DEVICE_COUNTS[-1])) for count in _DEVICE_COUNTS]
    variants = {0: WITHOUT_ALIQ} | {count: {"auxiliary.devices": count} for count in counts}
    paper_accuracy = {
        0: context.cite_paper({"in-lab": "77.5%"}),
        max_count: context.cite_paper({"in-lab": "85.9%"}),
    }
    return _summarize_sweep(context.compare(variants), "Auxiliary transmitters", paper_accuracy)


@experiment
def auxiliary_weight(context: Context) -> Findings:
    """Accuracy against the weight of the auxiliary loss, lambda."""
    variants = {weight: {"auxiliary.weight": weight} for weight in _LOSS_WEIGHTS}
    return _summarize_sweep(context.compare(variants), "Lambda", {})


def _summarize_sweep(
    runs: Mapping[float, list[Run]], axis_label: str, paper_accuracy: Mapping[float, str | None]
) -> Findings:
    """The key 0 of `runs` is the control, without ALIQ."""
    accuracy = {value: spread(runs[value], "accuracy") for value in runs}
    gains = {value: compute_difference(accuracy[value], accuracy[0]) for value in runs if value}
    columns = [axis_label, "Accuracy", "Gain from ALIQ"]
    columns += ["Paper's accuracy"] if paper_accuracy else []
    rows = [
        [f"{value:g}", accuracy[value], gains.get(value), paper_accuracy.get(value)][: len(columns)]
        for value in runs
    ]
    series = {"CIM + TDSG + ALIQ": [cell.values for cell in accuracy.values()]}
    figure = plot_lines(
        [f"{value:g}" for value in runs], series, axis_label, "Accuracy", percent=True
    )
    best_value = max(gains, key=lambda value: accuracy[value].mean)
    return Findings(
        f"accuracy is {accuracy[0]} without ALIQ. With it, the best value is {best_value:g}: "
        f"{gains[best_value].text}.",
        [
            Table("accuracy", "Closed-set accuracy", columns, rows, "0 is without ALIQ."),
            ReportFigure("accuracy", "Closed-set accuracy", figure),
        ],
    )
