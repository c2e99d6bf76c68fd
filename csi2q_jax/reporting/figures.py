"""The figures that runs and experiments share. Any text is safe as a name or a label."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, Inexact, Int, Shaped
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from csi2q_jax.inference.identification import RESERVED_NAMES, Identification
from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.tsne import compute_tsne
from csi2q_jax.utils.grouping import encode_labels

# The first six are from the colorblind-safe palette of Okabe and Ito.
COLORS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"),
    *("#5d3a9b", "#8c564b", "#a6b800", "#808080"),
)
MAX_AXIS_LABELS = 100
MAX_CLUSTERS = 30
_MARKERS = "os^Dv"
_MAX_ANNOTATED_CLASSES = 16
_MAX_TICKS = 12
_MAX_CATEGORY_TICKS = 30
_MAX_LINE_LENGTH = 70
_ERROR_BAR_NOTE = "Error bars: ±1 standard deviation over seeds"

type Panel = tuple[Inexact[np.ndarray, "points *features"], Shaped[np.ndarray, " points"]]
"""The features and the label of each point."""


def plot_confusion_matrix(
    labels: Shaped[np.ndarray, " rows"],
    predictions: Identification | Shaped[np.ndarray, " rows"],
    devices: Sequence[str] | None = None,
) -> Figure:
    """Plots the confusion matrix, normalized by row.

    Args:
        labels: The true device of each row.
        predictions: The predicted device of each row, or an `Identification`.
        devices: The enrolled devices; all by default. Unknown devices are drawn below a line.

    Returns:
        The figure. With more than `MAX_AXIS_LABELS` classes, its axes show device numbers.
    """
    names = predictions.device if isinstance(predictions, Identification) else predictions
    labels, names = np.asarray(labels, str), np.asarray(names, str)
    true_names, predicted_names = {*np.unique(labels).tolist()}, {*np.unique(names).tolist()}
    if devices is None:
        devices = sorted((true_names | predicted_names) - {*RESERVED_NAMES})
    rows = [*devices, *sorted(true_names - {*devices})]
    columns = [*devices, *sorted(predicted_names - {*devices})]
    row_indices, column_indices = _find_indices(labels, rows), _find_indices(names, columns)
    cells, counts = np.unique(row_indices * len(columns) + column_indices, return_counts=True)
    y, x = np.divmod(cells, len(columns))
    fractions = counts / np.bincount(row_indices)[y]

    class_count = max(len(rows), len(columns))
    is_named = class_count <= MAX_AXIS_LABELS
    side = max(min(0.42 * class_count, 5.5), 0.115 * class_count, 2.8) if is_named else 7.0
    figure = NamedFigure(side + 2.2, side + 1.2, rows)
    axes = figure.subplots()
    # A square-root scale keeps rare misclassifications visible.
    scale: dict[str, Any] = {"norm": PowerNorm(0.5, 0, 1), "cmap": "Blues"}
    if is_named:
        matrix = np.full((len(rows), len(columns)), np.nan)
        matrix[y, x] = fractions
        edges = np.arange(class_count + 1) + 0.5
        axes.pcolormesh(edges[: len(columns) + 1], edges[: len(rows) + 1], matrix, **scale)
        font_size = 9 if class_count <= _MAX_ANNOTATED_CLASSES else 7
        x_labels, y_labels = ([*map(figure.format_label, names)] for names in (columns, rows))
        axes.set_xticks(range(1, len(columns) + 1), x_labels, size=font_size, rotation=90)
        axes.set_yticks(range(1, len(rows) + 1), y_labels, size=font_size)
        axes.set(xlabel="Predicted device", ylabel="True device", ylim=(len(rows) + 0.5, 0.5))
        margin = 0.008 * font_size * max(map(len, x_labels + y_labels))
        figure.set_size_inches(side + 1.5 + margin, side + 0.5 + margin)
    else:
        # Markers stay visible where a cell would be narrower than a pixel.
        order, area = np.argsort(fractions), max(0.9 * side * 72 / class_count, 1.5) ** 2
        axes.scatter(x[order] + 1, y[order] + 1, area, fractions[order], marker="s", lw=0, **scale)
        padding = 0.01 * class_count
        axes.set(xlim=(-padding, 1.01 * len(columns)), ylim=(1.01 * len(rows), -padding))
        extra = " and ".join(map(figure.format_label, columns[len(devices) :]))
        axes.set_xlabel(f"Predicted device (number{extra and f', then {extra}'})")
        axes.set_ylabel("True device (number)")
    if class_count <= _MAX_ANNOTATED_CLASSES:
        for column, row, fraction in zip(x + 1, y + 1, fractions, strict=True):
            _annotate_cell(axes, column, row, fraction)
    if len(rows) > len(devices):
        axes.axhline(len(devices) + 0.5, color=COLORS[1], lw=1)
        axes.set_ylabel(f"{axes.get_ylabel()}; unknown below the line")
    colorbar = figure.colorbar(
        ScalarMappable(**scale),
        ax=axes,
        ticks=[0, 0.05, 0.25, 0.5, 1],
        aspect=9 * side,
        pad=0.1 / side,
    )
    colorbar.ax.yaxis.set_major_formatter(PercentFormatter(1, 0))
    colorbar.set_label("Fraction of the row")
    return figure


def plot_per_device_metrics(
    series: Mapping[str, Mapping[str, float | None]], names: Sequence[str] = ()
) -> Figure:
    """Plots rates by device.

    Args:
        series: Rates from 0 to 1, such as `{"Accuracy": {"door": 0.98, "lamp": 0.91}}`.
        names: The order of the devices. Those that it lacks come last.

    Returns:
        A dot plot, or with more than `MAX_AXIS_LABELS` devices, cumulative distributions.
    """
    devices = list(dict.fromkeys(itertools.chain(names, *series.values())))
    is_named = len(devices) <= MAX_AXIS_LABELS
    figure = NamedFigure(6.6, 1.5 + 0.16 * len(devices) if is_named else 3.8, devices)
    axes = figure.subplots()
    for index, (title, rate_by_device) in enumerate(series.items()):
        rates = np.array([rate_by_device.get(device) for device in devices], float)
        label = figure.format_label(title, _MAX_LINE_LENGTH)
        style = get_series_style(index, label=label, ls="", clip_on=False)
        if is_named:
            # The offset keeps equal rates of different series from overlapping.
            offset = 0.4 * ((index + 0.5) / len(series) - 0.5)
            axes.plot(rates, np.arange(len(devices)) + offset, ms=5, **style)
        else:
            rates = np.sort(rates[~np.isnan(rates)])
            axes.plot(rates, (np.arange(len(rates)) + 0.5) / len(rates), ms=2, **style)
    if is_named:
        axes.set_yticks(range(len(devices)), [*map(figure.format_label, devices)], size=8)
        axes.set_ylim(len(devices) - 0.4, -0.6)
    else:
        axes.set(ylabel="Cumulative fraction of devices", ylim=(0, 1))
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
    axes.set(xlim=(-0.02, 1.02), xlabel="Fraction of the device's frames")
    axes.xaxis.set_major_formatter(PercentFormatter(1, 0))
    style_axes(axes)
    figure.legend(loc="outside upper center", ncols=3, frameon=False, fontsize=9)
    return figure


def plot_embeddings(
    panels: Mapping[str, Panel],
    *,
    unknown_devices: Collection[str] = (),
    names: Sequence[str] = (),
    max_points: int = 600,
) -> Figure:
    """Plots t-SNE projections. Equal features give equal coordinates.

    Args:
        panels: Real or complex features and their labels, by title. Points that are not finite are
            omitted, and at most `MAX_CLUSTERS` labels are shown.
        unknown_devices: Labels to draw as black crosses.
        names: The order in which labels that cannot be rendered are numbered.
        max_points: Maximum number of points per panel.

    Returns:
        The figure.
    """
    classes = [np.unique(labels).tolist() for _, labels in panels.values()]
    shares_legend = all(panel_classes == classes[0] for panel_classes in classes)
    column_count = min(len(panels), 3 if shares_legend and len(panels) != 4 else 2)
    row_count, side = -(-len(panels) // column_count), 4.6 if len(panels) == 1 else 3.4
    figure = NamedFigure(side * column_count, side * row_count, names)
    grid, legend_width = figure.subplots(row_count, column_count, squeeze=False).ravel(), 0.0
    for index, (title, (features, labels)) in enumerate(panels.items()):
        axes, labels = grid[index], np.asarray(labels)
        features = np.asarray(features).reshape(len(labels), -1)
        enrolled = [name for name in classes[index] if name not in unknown_devices]
        shown = select_evenly_spaced(enrolled, MAX_CLUSTERS)
        is_unknown = np.isin(labels, list(unknown_devices))
        rows = np.flatnonzero((np.isin(labels, shown) | is_unknown) & np.isfinite(features).all(1))
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:max_points])
        points = compute_tsne(features[rows])
        for class_index, name in enumerate(shown):
            style = get_series_style(
                class_index, marker=_MARKERS[class_index // len(COLORS)], mew=0
            )
            cluster = points[labels[rows] == name]
            axes.plot(
                *cluster.T, ls="", ms=4.5, alpha=0.8, label=figure.format_label(name), **style
            )
        if is_unknown.any():
            axes.plot(*points[is_unknown[rows]].T, "kx", ms=4, mew=0.7, label="(unknown devices)")
        axes.set(xticks=[], yticks=[], title=title and figure.format_label(title, 40))
        if not shares_legend or index == column_count - 1:
            legend_title = f"{len(shown)} of {len(enrolled)}" if shown != enrolled else None
            legend_width = max(legend_width, _add_side_legend(axes, legend_title, side))
    for axes in grid[len(panels) :]:
        axes.remove()
    figure.set_figwidth(side * column_count + legend_width * (1 if shares_legend else column_count))
    return figure


def plot_lines(
    x: Sequence[float] | Sequence[str],
    series: Mapping[str, ArrayLike],
    x_label: str,
    y_label: str,
    *,
    log_x: bool = False,
    percent: bool = False,
) -> Figure:
    """Plots one line per series.

    Args:
        x: Numbers. Text is plotted by `plot_categories`, without lines.
        series: Values by legend entry, with shape [x], or [x, seeds] for the mean with error bars
            of one sample standard deviation. None or NaN leaves a gap.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        log_x: Whether the x axis is logarithmic.
        percent: Whether to show fractions as percentages.

    Returns:
        The figure.
    """
    if any(isinstance(value, str) for value in x):
        return plot_categories([*map(str, x)], series, x_label, y_label, percent=percent)
    positions = np.asarray(x, float)
    figure = _plot_series(
        [positions] * len(series), series, (x_label, y_label), percent, ms=5 * (len(x) <= 30)
    )
    axes = figure.axes[0]
    if log_x:
        axes.set_xscale("log")
        if len(x) <= _MAX_TICKS:
            _set_x_ticks(figure, positions, [f"{value:g}" for value in x])
    elif np.all(positions % 1 == 0):
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure


def plot_categories(
    categories: Sequence[str],
    series: Mapping[str, ArrayLike],
    x_label: str,
    y_label: str,
    *,
    percent: bool = False,
) -> Figure:
    """Plots one marker per category and series, side by side and not joined by lines.

    Args:
        categories: The names on the x axis.
        series: Values by legend entry, as for `plot_lines`.
        x_label: The label of the x axis.
        y_label: The label of the y axis.
        percent: Whether to show fractions as percentages.

    Returns:
        The figure. It labels at most 30 categories, evenly spaced.
    """
    centers = np.arange(len(categories))
    offsets = min(0.12, 0.6 / len(series)) * (np.arange(len(series)) - (len(series) - 1) / 2)
    positions = [centers + offset for offset in offsets]
    figure = _plot_series(positions, series, (x_label, y_label), percent, ms=6, ls="")
    ticks = range(0, len(categories), -(-len(categories) // _MAX_CATEGORY_TICKS))
    _set_x_ticks(figure, ticks, [figure.format_label(categories[index]) for index in ticks])
    figure.axes[0].set_xlim(-0.5, len(categories) - 0.5)
    figure.axes[0].grid(False, axis="x")
    return figure


def style_axes(axes: Axes) -> None:
    """Gives `axes` the grid and spines that all line and dot plots share."""
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def get_series_style(index: int, **overrides: Any) -> dict[str, Any]:
    """Returns the color and the marker of series `index`, updated with `overrides`."""
    # The markers shift each time the colors repeat.
    marker = _MARKERS[(index + index // len(COLORS)) % len(_MARKERS)]
    return {"color": COLORS[index % len(COLORS)], "marker": marker} | overrides


def select_evenly_spaced[T](items: Sequence[T], max_count: int) -> list[T]:
    """Returns at most `max_count` of `items`, evenly spaced from the first to the last."""
    indices = np.linspace(0, len(items) - 1, min(max_count, len(items))).astype(int)
    return [items[index] for index in indices]


def _plot_series(
    positions: Sequence[Float[np.ndarray, " x"]],
    series: Mapping[str, ArrayLike],
    axis_labels: tuple[str, str],
    percent: bool,
    **style: Any,
) -> NamedFigure:
    """The figure itself defines its error bars, because it is also used without its caption."""
    legend_columns = min(len(series), 76 // (min(max(map(len, series)), 40) + 8))
    figure = NamedFigure(6.6, 3.6 + 0.2 * -(-len(series) // legend_columns))
    axes = figure.subplots()
    for index, (x, (title, values)) in enumerate(zip(positions, series.items(), strict=True)):
        seeds = np.ma.masked_invalid(np.column_stack([np.array(values, float)]))
        mean, errors = np.ma.filled(seeds.mean(1), np.nan), None
        if seeds.shape[1] > 1:
            errors = np.ma.filled(seeds.std(1, ddof=1), np.nan)
            axes.set_title(_ERROR_BAR_NOTE, loc="right", size=8, color="0.35")
        series_style = get_series_style(index, label=figure.format_label(title, 40), **style)
        axes.errorbar(x, mean, errors, capsize=3, elinewidth=1, **series_style)
    if percent:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    x_label, y_label = (figure.format_label(label, _MAX_LINE_LENGTH) for label in axis_labels)
    axes.set(xlabel=x_label, ylabel=y_label)
    style_axes(axes)
    figure.legend(loc="outside upper center", ncols=legend_columns, frameon=False, fontsize=9)
    return figure


def _set_x_ticks(figure: Figure, positions: ArrayLike, labels: Sequence[str]) -> None:
    max_length = max(map(len, labels))
    is_rotated = len(labels) * max_length > _MAX_LINE_LENGTH
    figure.axes[0].set_xticks(positions, labels, rotation=90 * is_rotated)
    figure.axes[0].minorticks_off()
    figure.set_figheight(figure.get_figheight() + 0.08 * max_length * is_rotated)


def _find_indices(
    names: Shaped[np.ndarray, " rows"], order: Sequence[str]
) -> Int[np.ndarray, " rows"]:
    index_by_name = {name: index for index, name in enumerate(order)}
    return np.array([index_by_name[x] for x in np.unique(names)], int)[encode_labels(names)]


def _annotate_cell(axes: Axes, x: int, y: int, fraction: float) -> None:
    text = (
        "<1" if fraction <= 0.005 else ">99" if 0.995 <= fraction < 1 else f"{100 * fraction:.0f}"
    )
    color = "white" if fraction > 0.4 else "black"
    axes.text(x, y, text, size=8, c=color, ha="center", va="center", in_layout=False)


def _add_side_legend(axes: Axes, title: str | None, height: float) -> float:
    """Returns the legend's approximate width. Both dimensions are in inches."""
    entries = axes.get_legend_handles_labels()[1]
    column_count = -(-len(entries) // int(4.8 * height))
    axes.legend(
        title=title,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        ncols=column_count,
        fontsize=8,
        frameon=False,
        handletextpad=0.1,
        columnspacing=0.6,
    )
    return column_count * (0.5 + 0.065 * max(map(len, entries)))
