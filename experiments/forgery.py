"""A presentation attack: unknown devices imitate enrolled ones with a simulated transmit filter."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, Float
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from csi2q_jax import Fingerprinter
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams, hold_out
from csi2q_jax.openset.scorer import WINDOW_LENGTHS
from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.figures import get_series_style, style_axes
from csi2q_jax.utils.grouping import group_indices
from experiments.forgery_filters import (
    Filters,
    build_interpolation_matrix,
    estimate_filters_by_fingerprint,
    estimate_filters_by_gradient,
    estimate_filters_by_mean_csi,
)
from experiments.framework import (
    Context,
    FigurePanel,
    Findings,
    NotApplicableError,
    Spread,
    Table,
    experiment,
)

type Windows = Mapping[str, Complex[np.ndarray, "windows frames antennas 52"]]

ERRORS_DB = (-60, -50, -45, -40, -35, -30, -25, -20)
"""The RMS errors of the filter's gains, relative to a gain of 1."""

# The filter multiplies finished estimates, which is wrong if the estimator smooths, as MMSE does.
_LEAST_SQUARES = {"data.estimator": "ls"}
_MAX_WINDOWS = 10
_MAX_COLUMN_COUNT = 3
_CAPTION = (
    "The filter is simulated. Each unknown device claims each enrolled device in turn, and the "
    "rates are means over those pairs. A window counts if it is accepted as the claimed device. "
    "The filters are fitted to one half of the test set, and applied to the other half."
)


class _Panel(NamedTuple):
    window: int
    genuine_rate: float
    unfiltered_rate: float
    rates: dict[str, Float[np.ndarray, " errors"]]


@experiment
def forgery(context: Context) -> Findings:
    """Forging a fingerprint with a simulated transmit filter, with and without the model."""
    context.protocol.require_input("raw CSI")
    models = [run.model for run in context.train(_LEAST_SQUARES, "default", open_set=True)]
    test = context.load_task(_LEAST_SQUARES, "default", open_set=True).test
    recorded, scored = (test[mask] for mask in hold_out(test, 0.5, seed=0))
    devices = sorted(set(recorded.names) & set(scored.names))
    victims = [name for name in devices if name in models[0].devices]
    attackers = [name for name in devices if name not in victims]
    if not (pairs := list(itertools.product(attackers, victims))):
        raise NotApplicableError("it has too few test frames of enrolled and of unknown devices")
    window, windows = cut_windows(scored[np.isin(scored.device, devices)])
    matrix = build_interpolation_matrix(test.measured)
    filters = {
        "No model: mean CSI": [estimate_filters_by_mean_csi(recorded, pairs)] * len(models),
        "No model: fingerprint": [estimate_filters_by_fingerprint(recorded, pairs)] * len(models),
        "With the model: gradient": estimate_filters_by_gradient(models, recorded, pairs, window),
    }
    rates = {
        label: np.array(
            [measure_attack(*x, windows, matrix) for x in zip(models, seeds, strict=True)]
        )
        for label, seeds in filters.items()
    }

    def measure_unfiltered(claims: list[tuple[str, str]]) -> Spread:
        return Spread.from_values(
            np.mean([_accept_windows(x, windows[device], claim).mean() for device, claim in claims])
            for x in models
        )

    genuine, unfiltered = measure_unfiltered([(x, x) for x in victims]), measure_unfiltered(pairs)
    rows = [
        [
            label,
            _compute_median_deviation_db(filters[label]),
            *map(Spread.from_values, rates[label].T),
        ]
        for label in filters
    ]
    panel = _Panel(window, genuine.mean, unfiltered.mean, {k: x.mean(0) for k, x in rates.items()})
    *without_model, with_model = (Spread.from_values(x[:, 0]) for x in rates.values())
    return Findings(
        f"a precise simulated filter changes false acceptance from {unfiltered} to "
        f"{max(without_model, key=lambda x: x.mean)} without the model, and {with_model} with it. "
        f"Genuine devices are accepted in {genuine} of their windows.",
        [
            Table(
                "references",
                "Acceptance without a filter",
                ["Frames", "Pairs", "Genuine", "Unknown as the victim"],
                [[window, len(pairs), genuine, unfiltered]],
            ),
            Table(
                "forgery",
                "False acceptance by the filter's error",
                ["Attacker", "Filter (dB)", *(f"At {x} dB" for x in ERRORS_DB)],
                rows,
                f"{_CAPTION} Filter is the median RMS deviation of the gains from their mean.",
            ),
            FigurePanel("forgery", "False acceptance of forgeries", _plot_panels, panel, _CAPTION),
        ],
    )


def cut_windows(frames: Frames) -> tuple[int, Windows]:
    """Cuts captures into windows of the longest calibrated length that every device can fill.

    Args:
        frames: Labeled frames.

    Returns:
        The length, and up to ten evenly spaced windows of each device.
    """
    streams: dict[str, list[np.ndarray]] = {}
    for rows in group_indices(encode_streams(frames)):
        streams.setdefault(str(frames.device[rows[0]]), []).append(rows)
    max_length = min(max(map(len, x)) for x in streams.values())
    length = max(x for x in WINDOW_LENGTHS if x <= max_length)

    def cut_streams(device_streams: list[np.ndarray]) -> np.ndarray:
        rows = np.concatenate([x[: len(x) - len(x) % length] for x in device_streams])
        count = len(rows) // length
        selected = np.linspace(0, count - 1, min(count, _MAX_WINDOWS)).astype(int)
        return frames.samples[rows.reshape(count, length)[selected]]

    return length, {device: cut_streams(x) for device, x in streams.items()}


def measure_attack(
    model: Fingerprinter, filters: Filters, windows: Windows, matrix: Float[np.ndarray, "_ 52"]
) -> Float[np.ndarray, " errors"]:
    """Applies each filter to its attacker's windows, with a new Gaussian error in each window.

    Args:
        model: The model under attack.
        filters: The intended gains.
        windows: The frames to score, by device.
        matrix: The result of `build_interpolation_matrix`.

    Returns:
        The fraction of windows that are accepted as the victim, at each of `ERRORS_DB`.
    """
    rng, rates = np.random.default_rng(0), []
    deviations = 10 ** (np.array(ERRORS_DB)[:, None, None] / 20) / np.sqrt(2)
    for (attacker, victim), gains in filters.items():
        errors = rng.normal(size=(len(windows[attacker]), 2 * len(gains))).view(complex)
        responses = np.complex64((gains * (1 + deviations * errors)) @ matrix)
        forged = windows[attacker] * responses[:, :, None, None]
        rates.append(_accept_windows(model, forged, victim).mean(1))
    return np.mean(rates, 0)


def _accept_windows(
    model: Fingerprinter, windows: Complex[np.ndarray, "*batch frames antennas 52"], claim: str
) -> np.ndarray:
    predictions = model.identify(windows.reshape(-1, *windows.shape[-2:]), windows.shape[-3])
    return (predictions.device == claim).reshape(windows.shape[:-3])


def _compute_median_deviation_db(seeds: list[Filters]) -> int:
    deviations = [gains.std() / abs(gains.mean()) for x in seeds for gains in x.values()]
    return round(20 * np.log10(np.median(deviations)))


def _plot_panels(panels: Mapping[str, _Panel]) -> Figure:
    column_count = min(len(panels), _MAX_COLUMN_COUNT)
    row_count = -(-len(panels) // column_count)
    figure = NamedFigure(max(3.5 * column_count, 5.5), 2.8 * row_count + 0.8)
    grid = figure.subplots(row_count, column_count, squeeze=False).ravel()
    for axes, (name, panel) in zip(grid, panels.items(), strict=False):
        for index, (label, rates) in enumerate(panel.rates.items()):
            axes.plot(ERRORS_DB, rates, **get_series_style(index, label=label, ms=4))
        axes.axhline(panel.genuine_rate, color="0.3", lw=1, ls="--", label="Genuine device")
        axes.axhline(panel.unfiltered_rate, color="0.3", lw=1.4, ls=":", label="No filter")
        axes.set(xlabel="RMS error of the simulated filter (dB)", ylabel="Accepted as the victim")
        axes.set(
            ylim=(-0.04, 1.04), title=f"{figure.format_label(name, 28)}, {panel.window} frames"
        )
        axes.yaxis.set_major_formatter(PercentFormatter(1, 0))
        style_axes(axes)
    for axes in grid[len(panels) :]:
        axes.remove()
    handles, labels = grid[0].get_legend_handles_labels()
    figure.legend(
        handles,
        labels,
        loc="outside upper center",
        ncols=2 * column_count - (column_count > 1),
        frameon=False,
    )
    return figure
