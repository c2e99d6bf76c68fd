"""The contribution of each stage of the method."""

import itertools

from csi2q_jax.reporting.figures import plot_lines
from experiments.framework import (
    Context,
    Findings,
    ReportFigure,
    Spread,
    Table,
    experiment,
    format_difference,
    spread,
)
from experiments.variants import WITHOUT_ALIQ

_PAPER_ACCURACY = {
    "raw CSI": {"synthetic": "79%", "in-lab": "65.8%", "in-the-wild": "73.6%"},
    "CIM": {"in-the-wild": "81.5%"},
    "CIM + TDSG": {"in-lab": "77.5%", "in-the-wild": "88.4%"},
    "CIM + TDSG + ALIQ": {"synthetic": "95.7%", "in-lab": "85.9%", "in-the-wild": "90.4%"},
}


@experiment
def components(context: Context) -> Findings:
    """Ablation of CIM, TDSG and ALIQ (Fig. 13)."""
    inputs = context.protocol.inputs
    # The authors' data sets hold synthesized preambles, with or without CIM.
    names = ("raw CSI", "CIM", "CIM + TDSG") if "raw CSI" in inputs else ("TDSG", "CIM + TDSG")
    variants = {name: {**inputs[name], **WITHOUT_ALIQ} for name in names}
    runs = context.compare(variants | {"CIM + TDSG + ALIQ": {}})
    accuracy = {name: spread(runs[name], "accuracy") for name in runs}
    rows = [
        [
            name,
            accuracy[name],
            spread(seed_runs, "macro_f1"),
            Spread.from_values(
                x.metrics["frames_dropped"] / x.metrics["frames"] for x in seed_runs
            ),
            context.cite_paper(_PAPER_ACCURACY.get(name, {})),
        ]
        for name, seed_runs in runs.items()
    ]
    differences = [
        f"{before} to {after}: {format_difference(accuracy[after], accuracy[before])}."
        for before, after in itertools.pairwise(accuracy)
    ]
    series = {"Accuracy": [cell.values for cell in accuracy.values()]}
    figure = plot_lines(list(accuracy), series, "Components", "Accuracy", percent=True)
    columns = ["Components", "Accuracy", "Macro F1", "Frames dropped", "Paper's accuracy"]
    caption = (
        "CIM is jitter correction and cyclic shift division, TDSG is preamble synthesis, and ALIQ "
        "is auxiliary learning from IQ. A frame that jitter correction drops counts as an error."
    )
    return Findings(
        " ".join(differences),
        [
            Table("components", "Closed-set metrics", columns, rows, caption),
            ReportFigure("components", "Accuracy as components are added", figure),
        ],
    )
