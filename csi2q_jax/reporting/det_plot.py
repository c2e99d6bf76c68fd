"""Detection error tradeoff (DET) curves on normal-deviate axes."""

from collections.abc import Mapping

import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy import special

from csi2q_jax.evaluation.curves import DetCurve
from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.figures import get_series_style, style_axes

# Rates of 0 and 1 have infinite deviates, so rates are clipped to these limits.
_RATE_LIMITS = (0.001, 0.995)
_TICKS = (0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95, 0.99)
_MAX_COLUMN_COUNT = 3
_INTERPOLATION_STEP_COUNT = 1000


def plot_det_curves(panels: Mapping[str, Mapping[str, DetCurve]]) -> Figure:
    """Plots the FRR against the FAR, with a marker at each operating point.

    Args:
        panels: Curves by legend entry, for each panel's title. Rates below 0.1% are drawn at 0.1%,
            and rates above 99.5% at 99.5%.

    Returns:
        The figure.
    """
    labels = list(dict.fromkeys(label for curves in panels.values() for label in curves))
    column_count = min(len(panels), _MAX_COLUMN_COUNT)
    row_count, side = -(-len(panels) // column_count), 4.8 if len(panels) == 1 else 3.5
    figure = NamedFigure(side * column_count, side * row_count + 0.4)
    grid, handles = figure.subplots(row_count, column_count, squeeze=False).ravel(), {}
    limits = _to_deviates(_RATE_LIMITS) + np.array([-0.15, 0.15])
    for axes, (title, curves) in zip(grid, panels.items(), strict=False):
        axes.plot(limits, limits, color="0.8", lw=0.8, ls=":")
        for label, curve in curves.items():
            style = get_series_style(labels.index(label), ms=7, mec="white", mew=0.7)
            axes.plot(*map(_to_deviates, _interpolate_curve(curve)), color=style["color"], lw=1.4)
            point = _to_deviates(curve.operating_point or (np.nan, np.nan))
            (handles[label],) = axes.plot(*point, zorder=3, **style)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(_to_deviates(_TICKS), [f"{100 * rate:g}" for rate in _TICKS], size=8)
        axes.set(xlim=limits, ylim=limits, title=title and figure.format_label(title, 40))
        axes.set(xlabel="False acceptance rate (%)", ylabel="False rejection rate (%)")
        style_axes(axes)
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.legend(
        [handles[label] for label in labels],
        [*map(figure.format_label, labels)],
        loc="outside upper center",
        ncols=max(min(len(labels), 2 * column_count + 1), 1),
        frameon=False,
        fontsize=9,
    )
    return figure


def _interpolate_curve(curve: DetCurve) -> tuple[np.ndarray, np.ndarray]:
    """Tied scores give a segment that is straight in rates, and curved in deviates."""
    positions = curve.far - curve.frr
    samples = np.union1d(positions, np.linspace(-1, 1, _INTERPOLATION_STEP_COUNT))
    return np.interp(samples, positions, curve.far), np.interp(samples, positions, curve.frr)


def _to_deviates(rates: ArrayLike) -> Float[np.ndarray, " rates"]:
    return special.ndtri(np.clip(rates, *_RATE_LIMITS))
