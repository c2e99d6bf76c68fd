"""The comparison of the three feature extractors on each input."""

import math
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from csi2q_jax import Fingerprinter
from csi2q_jax.models.network import forward
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH
from csi2q_jax.reporting.figures import plot_lines
from experiments.framework import Context, Findings, ReportFigure, Table, experiment, spread
from experiments.variants import WITHOUT_ALIQ, select_extractor

# With the paper preset at full size, these give the paper's rates of 1e-4, 3e-4 and 1e-3.
_LEARNING_RATE_FACTORS = (0.1, 0.3, 1)
_PAPER_F1 = {
    ("tcn", "raw CSI"): {"synthetic": "0.79 at 1e-4"},
    ("tcn", "CSI²Q"): {"synthetic": "0.95 at 1e-4"},
}


@experiment
def networks(context: Context) -> Findings:
    """CNN, RNN and TCN on IQ, raw CSI and CSI²Q, at three learning rates (Fig. 9)."""
    available = context.protocol.inputs
    inputs = {x: {**available[x], **WITHOUT_ALIQ} for x in ("IQ", "raw CSI") if x in available}
    inputs["CSI²Q"] = {}
    inputs = {x: inputs[x] for x in context.options.scale.select_variants("networks", inputs)}
    extractors = dict.fromkeys(("cnn", "rnn", context.load_config().model.extractor))
    rates = [x * context.load_config().train.learning_rate for x in _LEARNING_RATE_FACTORS]
    runs = context.compare(
        {
            (extractor, name, rate): overrides
            | select_extractor(context, extractor)
            | {"train.learning_rate": rate}
            for extractor in extractors
            for name, overrides in inputs.items()
            for rate in rates
        }
    )
    f1 = {key: spread(seed_runs, "macro_f1") for key, seed_runs in runs.items()}
    rows = [
        [
            extractor.upper(),
            name,
            *(f1[extractor, name, rate] for rate in rates),
            context.cite_paper(_PAPER_F1.get((extractor, name), {})),
        ]
        for extractor in extractors
        for name in inputs
    ]
    columns = ["Network", "Input", *(f"Learning rate {rate:g}" for rate in rates), "Paper's F1"]
    models = {x.upper(): runs[x, "CSI²Q", rates[0]][0].model for x in extractors}
    sections: list[Table | ReportFigure] = [
        Table("f1", "Macro F1", columns, rows, "CSI²Q is CIM, TDSG and ALIQ together."),
        Table(
            "size",
            "Size of the extractor and the classifier",
            ["Network", "Parameters", "FLOPs per frame"],
            [[name, _count_parameters(x), _count_flops(x)] for name, x in models.items()],
            "A multiply-add of a matrix product counts as two FLOPs. The transform is excluded.",
        ),
    ]
    for extractor in extractors:
        series = {name: [f1[extractor, name, rate].values for rate in rates] for name in inputs}
        figure = plot_lines(rates, series, "Learning rate", "Macro F1", log_x=True)
        sections.append(ReportFigure(extractor, extractor.upper(), figure))
    best_keys = [max((x for x in f1 if x[1] == name), key=lambda x: f1[x].mean) for name in inputs]
    listing = "; ".join(f"{f1[key]} on {key[1]} ({key[0].upper()})" for key in best_keys)
    return Findings(f"the best macro F1 is {listing}.", sections)


def count_matmul_flops(jaxpr: Jaxpr) -> int:
    """Counts the FLOPs of matrix products. XLA's cost analysis would count a loop's body once.

    Args:
        jaxpr: A traced function.

    Returns:
        Twice the number of multiply-adds.
    """
    total = 0
    equation: Any
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted_axes, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted_axes)
            total += 2 * depth * equation.outvars[0].aval.size
        trip_count = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += trip_count * sum(map(count_matmul_flops, jaxprs_in_params(equation.params)))
    return total


def _count_parameters(model: Fingerprinter) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(model.weights["params"]))


def _count_flops(model: Fingerprinter) -> int:
    # A time-domain input bypasses the transform.
    preamble = np.ones((1, PREAMBLE_LENGTH), np.complex64)
    trace = jax.make_jaxpr(lambda frame: forward(model.architecture, model.weights, frame))
    return count_matmul_flops(trace(preamble).jaxpr)
