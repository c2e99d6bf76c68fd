"""Plots amplitude and phase by subcarrier, for the most frequent transmitters of each capture."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Complex, Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from csi2q_jax.captures.quality import compute_adjacent_correlation
from csi2q_jax.captures.summary import Summary
from csi2q_jax.phy.ofdm import SUBCARRIERS

_MAX_TRANSMITTER_COUNT = 6
_MIN_AMPLITUDE_DB = -60


def plot_captures(summaries: Sequence[Summary]) -> Figure:
    """Draws one row of two panels per capture.

    Args:
        summaries: The captures.

    Returns:
        A figure whose lines are medians, and whose bands span the 10th to 90th percentile.
    """
    figure = Figure(figsize=(12, 3.4 * len(summaries)), layout="constrained")
    rows = figure.subfigures(len(summaries), squeeze=False)[:, 0]
    for row, summary in zip(rows, summaries, strict=True):
        row.suptitle(f"{ascii(summary.name[-80:])[1:-1]} ({summary.receiver})", parse_math=False)
        amplitude_axes, phase_axes = row.subplots(1, 2)
        for mac, _ in Counter(summary.sample_mac.tolist()).most_common(_MAX_TRANSMITTER_COUNT):
            csi = summary.sample_csi[summary.sample_mac == mac].astype(complex)
            label = f"{mac or 'no address'} ({summary.transmitters[mac]:,})"
            _plot_percentiles(amplitude_axes, compute_amplitude_db(csi), summary.measured, label)
            _plot_percentiles(phase_axes, compute_detrended_phase(csi), summary.measured, label)
        x_label = "Subcarrier" if summary.measured.all() else "Subcarrier (dots are measured)"
        amplitude_axes.set(xlabel=x_label, ylabel="Amplitude (dB relative to the frame's mean)")
        phase_axes.set(xlabel=x_label, ylabel="Detrended phase (rad)")
        phase_axes.legend(
            title="Transmitter (frames)", loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
    return figure


def compute_amplitude_db(csi: Complex[np.ndarray, "frames 52"]) -> Float[np.ndarray, "frames 52"]:
    """Normalizes each frame's amplitude.

    Args:
        csi: Nonzero frames.

    Returns:
        Decibels relative to the frame's mean power, clipped below at -60 dB.
    """
    power = np.abs(csi) ** 2
    relative_power = power / power.mean(axis=1, keepdims=True)
    return 10 * np.log10(np.maximum(relative_power, 10 ** (_MIN_AMPLITUDE_DB / 10)))


def compute_detrended_phase(
    csi: Complex[np.ndarray, "frames 52"],
) -> Float[np.ndarray, "frames 52"]:
    """Removes the phase offset and slope, which change with every frame's timing.

    Args:
        csi: Nonzero frames.

    Returns:
        The unwrapped phase in radians, minus its least-squares line.
    """
    # Removing the mean step first prevents a steep slope from causing a 2 pi error across DC.
    step = np.angle(compute_adjacent_correlation(csi))[:, None]
    phase = np.unwrap(np.angle(csi * np.exp(-1j * step * SUBCARRIERS)))
    slope = phase @ SUBCARRIERS / (SUBCARRIERS @ SUBCARRIERS)
    return phase - phase.mean(axis=1, keepdims=True) - slope[:, None] * SUBCARRIERS


def _plot_percentiles(
    axes: Axes,
    values: Float[np.ndarray, "frames 52"],
    measured: Bool[np.ndarray, " 52"],
    label: str,
) -> None:
    low, median, high = np.percentile(values, [10, 50, 90], axis=0)
    (line,) = axes.plot(
        SUBCARRIERS, median, ".-", markevery=measured.tolist(), lw=1, ms=4, label=label
    )
    axes.fill_between(SUBCARRIERS, low, high, color=line.get_color(), alpha=0.15, lw=0)
    axes.grid(alpha=0.3)
