"""The comparison of CSI²Q with the paper's two baselines."""

import dataclasses

from csi2q_jax import evaluate
from csi2q_jax.evaluation.metrics import Scores
from csi2q_jax.reporting.figures import plot_lines
from experiments.framework import Context, Findings, ReportFigure, Spread, Table, experiment
from experiments.variants import (
    CSI_RFF_CONFIG,
    DEEPCRF_CONFIG,
    PRESET_LABELS,
    select_preset_context,
)

# DeepCRF was designed for 4 frames, and CSI-RFF for 20.
_WINDOW_LENGTHS = (1, 4, 20)
_BASELINE_LABELS = {CSI_RFF_CONFIG: "CSI-RFF", DEEPCRF_CONFIG: "DeepCRF"}
_OPEN_SET_METRICS = {
    "Open-set accuracy": "open_world_accuracy",
    "AUROC": "auroc",
    "FAR": "far",
    "FRR": "enrolled_refused",
}
_PAPER_ACCURACY = {
    "CSI-RFF": ("74.5%", "62.8%"),
    "DeepCRF": ("79.5%", "45.5%"),
    "Paper preset": ("95.7%", "94.6%"),
}


@experiment
def baselines(context: Context) -> Findings:
    """CSI-RFF, DeepCRF and CSI²Q at 1, 4 and 20 frames (Table III)."""
    context.protocol.require_input("raw CSI")
    open_set = closed_set = _evaluate_methods(context, open_set=True)
    if context.protocol.is_paper_data:
        # The paper enrolls every device in its closed-set test.
        closed_set = _evaluate_methods(context, open_set=False)

    accuracy = {
        method: {n: Spread.from_metrics(metrics, str(n), "accuracy") for n in _WINDOW_LENGTHS}
        for method, metrics in closed_set.items()
    }
    rows = [
        [method, length, accuracy[method][length]]
        + [Spread.from_metrics(metrics, str(length), key) for key in _OPEN_SET_METRICS.values()]
        for method, metrics in open_set.items()
        for length in _WINDOW_LENGTHS
    ]
    caption = (
        "The presets are CSI²Q. The baselines' thresholds are calibrated on 10% of the training "
        "frames. CSI-RFF is deterministic, and has one run. With a random split, a window spans "
        "captures. Except on the paper's data, closed-set accuracy is that of the open-set model "
        "on the enrolled devices."
    )
    columns = ["Method", "Frames", "Closed-set accuracy", *_OPEN_SET_METRICS]
    series = {method: [x.values for x in cells.values()] for method, cells in accuracy.items()}
    figure = plot_lines(_WINDOW_LENGTHS, series, "Frames", "Accuracy", log_x=True, percent=True)
    ranking = sorted(accuracy, key=lambda method: -accuracy[method][1].mean)
    listing = "; ".join(f"{method} {accuracy[method][1]}" for method in ranking)
    return Findings(
        f"closed-set accuracy at one frame: {listing}.",
        [
            Table("baselines", "Test metrics", columns, rows, caption),
            *_build_paper_tables(context),
            ReportFigure("baselines", "Closed-set accuracy", figure),
        ],
    )


def _evaluate_methods(context: Context, open_set: bool) -> dict[str, list[Scores]]:
    """Returns the metrics by window length, for each method and seed."""
    test = context.load_task(open_set=open_set).test
    if context.load_config().data.split == "random":
        # Such a split leaves too few test frames in a capture to fill a window.
        test = dataclasses.replace(test, capture=test.device)
    return {
        method: [
            evaluate(run.model, test, _WINDOW_LENGTHS)["windows"]
            for run in select_preset_context(context, preset).train(
                preset=preset, open_set=open_set
            )
        ]
        for preset, method in (_BASELINE_LABELS | PRESET_LABELS).items()
    }


def _build_paper_tables(context: Context) -> list[Table]:
    """The paper has results on its synthetic data only."""
    if context.protocol.counterpart != "synthetic":
        return []
    rows = [
        [method, *(context.cite_paper({"synthetic": value}) for value in values)]
        for method, values in _PAPER_ACCURACY.items()
    ]
    return [Table("paper", "The paper's accuracy", ["Method", "Closed set", "Open set"], rows)]
