"""The figures of a run: learning curves, and the separation of enrolled and unknown devices."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter
from scipy.special import expit, logit

from csi2q_jax.evaluation.curves import DetCurve, compute_det_curve
from csi2q_jax.evaluation.metrics import Outcome
from csi2q_jax.inference.identification import RESERVED_NAMES, UNUSABLE
from csi2q_jax.reporting.det_plot import plot_det_curves
from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.figures import COLORS, style_axes
from csi2q_jax.reporting.labels import METRIC_LABELS

# About the smallest difference from 1 that a float32 score can have.
_SCORE_EPSILON = 1e-7
_SCORE_TICKS = (0.000001, 0.0001, 0.01, 0.1, 0.5, 0.9, 0.99, 0.9999, 0.999999)
_BIN_COUNT = 50
# Outliers, such as unusable frames, are counted in the first and the last bin.
_HISTOGRAM_QUANTILES = (0.01, 0.99)
_CURVE_TITLES = {"loss": "Loss", "accuracy": "Accuracy", "auxiliary_loss": "Auxiliary loss"}
_VALIDATION_CURVE = "validation_accuracy"
_MAX_COLUMNS, _MAX_MARKED_POINTS = 3, 12


def plot_learning_curves(phases: Mapping[str, Mapping[str, Sequence[float | None]]]) -> Figure:
    """Plots each training metric against the step, with a panel per metric and a color per phase.

    Args:
        phases: Each phase's curves by name, including "step". None and NaN are skipped.

    Returns:
        The figure. It omits a metric that no phase has, and an auxiliary loss of zero.
    """
    curves = _select_curves(phases)
    names = dict.fromkeys([*_CURVE_TITLES, *(name for _, name in curves)])
    plotted = {"accuracy" if name == _VALIDATION_CURVE else name for _, name in curves}
    metrics = [name for name in names if name in plotted] or ["loss"]
    column_count = 2 if len(metrics) == 4 else min(len(metrics), _MAX_COLUMNS)
    row_count = -(-len(metrics) // column_count)
    figure = NamedFigure(max(6.6, 2.9 * column_count), 0.6 + 2.7 * row_count)
    panels = {
        name: figure.add_subplot(row_count, column_count, index)
        for index, name in enumerate(metrics, 1)
    }
    colors = dict(zip(phases, itertools.cycle(COLORS), strict=False))
    for (phase, name), (steps, values) in curves.items():
        is_validation = name == _VALIDATION_CURVE
        panels["accuracy" if is_validation else name].plot(
            steps,
            values,
            ls="--" if is_validation else "-",
            marker="o" if len(values) <= _MAX_MARKED_POINTS else "",
            ms=3,
            c=colors[phase],
        )
    for name, axes in panels.items():
        title = _CURVE_TITLES.get(name) or figure.format_label(name)
        axes.set(xlabel="Step", ylabel=title, xlim=(0, None))
        if name == "accuracy":
            axes.set_ylim(0, 1.02)
            axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        elif axes.dataLim.ymin >= 0:
            axes.set_ylim(0, None)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, steps=[1, 2, 5, 10]))
        style_axes(axes)
    handles = [Line2D([], [], c=c, label=figure.format_label(x)) for x, c in colors.items()]
    if any(name == _VALIDATION_CURVE for _, name in curves):
        handles.append(Line2D([], [], c="black", ls="--", label="validation frames"))
    legend_columns = 4 if len(handles) == 4 else 3
    figure.legend(
        handles=handles, loc="outside upper center", ncols=legend_columns, frameon=False, fontsize=9
    )
    return figure


def plot_unknown_scores(outcome: Outcome, devices: Sequence[str], threshold: float) -> Figure:
    """Plots histograms of the unknown scores of enrolled and unknown devices, in log odds.

    Args:
        outcome: Labels and predictions.
        devices: The enrolled devices.
        threshold: The score above which a frame is rejected.

    Returns:
        The figure.
    """
    figure = NamedFigure(6.6, 3.5)
    axes = figure.subplots()
    # The threshold is a bin edge, so that no bin holds both accepted and rejected frames.
    origin = float(_compute_log_odds(threshold))
    scores = _compute_log_odds(outcome.predictions.unknown_score)
    usable_scores = np.append(scores[outcome.predictions.device != UNUSABLE], origin)
    low, high = np.quantile(usable_scores, _HISTOGRAM_QUANTILES) - origin
    low, high = min(low, -0.1), max(high, 0.1)
    bin_width = (high - low) / _BIN_COUNT
    bins = np.arange(np.floor(low / bin_width) - 1, np.ceil(high / bin_width) + 2)
    edges = origin + bin_width * bins
    bin_indices = np.clip(np.searchsorted(edges, scores) - 1, 0, len(edges) - 2)
    is_enrolled = np.isin(outcome.labels, devices)
    for mask, label, color in (
        (is_enrolled, "Enrolled devices", COLORS[0]),
        (~is_enrolled, "Unknown devices", COLORS[1]),
    ):
        if mask.any():
            fractions = np.bincount(bin_indices[mask], minlength=len(bins) - 1) / mask.sum()
            axes.stairs(fractions, edges, fill=True, alpha=0.55, color=color, label=label)
    axes.axvline(origin, color="black", ls="--", lw=1, label=f"Threshold, {threshold:.6g}")
    ticks = np.array(_SCORE_TICKS)
    if np.sum((edges[0] < logit(ticks)) & (logit(ticks) < edges[-1])) < 3:
        ticks = np.array(MaxNLocator(6).tick_values(*expit(edges[[0, -1]])))
        ticks = ticks[(ticks > 0) & (ticks < 1)]
    axes.set_xticks(logit(ticks), [np.format_float_positional(x, 7) for x in ticks], size=9)
    axes.set(xlim=(edges[0], edges[-1]), ylabel="Fraction of the group's frames")
    axes.set_xlabel("Unknown score; frames above the threshold are rejected")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    style_axes(axes)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def plot_roc(outcomes: Mapping[str, Outcome], devices: Sequence[str]) -> Figure:
    """Plots ROC curves for the detection of unknown devices, with the model's operating points.

    Args:
        outcomes: Labels and predictions by legend entry. One without both enrolled and unknown
            devices is omitted.
        devices: The enrolled devices.

    Returns:
        The figure.
    """
    figure = NamedFigure(4.8, 4.4)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], ls=":", lw=1, color="gray", label="Chance")
    curves = _compute_det_curves(outcomes, devices)
    for color, (title, (far, frr, point)) in zip(itertools.cycle(COLORS), curves.items()):
        axes.plot(frr[::-1], 1 - far[::-1], color=color, label=title)
        if point:
            axes.plot(point[1], 1 - point[0], "o", c=color)
    axes.set(xlabel=METRIC_LABELS["frr"], ylabel="Unknown devices rejected (1 - FAR)")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(PercentFormatter(1, 0))
    style_axes(axes)
    axes.legend(loc="lower right", fontsize=9)
    return figure


def plot_det(outcomes: Mapping[str, Outcome], devices: Sequence[str]) -> Figure:
    """Plots DET curves with the model's operating points. The arguments are those of `plot_roc`."""
    return plot_det_curves({"": _compute_det_curves(outcomes, devices)})


def _compute_det_curves(
    outcomes: Mapping[str, Outcome], devices: Sequence[str]
) -> dict[str, DetCurve]:
    curves = {}
    for title, (labels, predictions) in outcomes.items():
        is_enrolled = np.isin(labels, devices)
        is_rejected = np.isin(predictions.device, RESERVED_NAMES)
        if is_enrolled.any() and not is_enrolled.all():
            point = 1 - is_rejected[~is_enrolled].mean(), is_rejected[is_enrolled].mean()
            curve = compute_det_curve(is_enrolled, predictions.unknown_score)
            curves[title] = curve._replace(operating_point=point)
    return curves


def _select_curves(
    phases: Mapping[str, Mapping[str, Sequence[float | None]]],
) -> dict[tuple[str, str], tuple[np.ndarray, np.ndarray]]:
    """Returns the steps and the finite values of each curve, by phase and name."""
    selected = {}
    for phase, curves in phases.items():
        for name, curve in curves.items():
            values = np.array(curve, float)
            is_finite = np.isfinite(values)
            is_unused = name == "auxiliary_loss" and not values[is_finite].any()
            if name != "step" and is_finite.any() and not is_unused:
                selected[phase, name] = np.array(curves["step"])[is_finite], values[is_finite]
    return selected


def _compute_log_odds(scores: np.ndarray | float) -> np.ndarray:
    return np.asarray(logit(np.clip(np.asarray(scores, float), _SCORE_EPSILON, 1 - _SCORE_EPSILON)))
