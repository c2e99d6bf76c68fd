"""The figures of an explanation: fingerprints, scores over time, and the frames of a mixture."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from csi2q_jax.evaluation.explanation.analysis import AddressDetails
from csi2q_jax.evaluation.explanation.fingerprints import FingerprintComparison
from csi2q_jax.evaluation.explanation.windows import Population
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.reporting.figure_text import NamedFigure
from csi2q_jax.reporting.figures import COLORS, style_axes
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict

# Narrow enough to be legible on a phone.
_WIDTH_INCHES = 6.0
_ENROLLED_COLOR, _ALERT_COLOR, _GENUINE_COLOR = COLORS[:3]
_VERDICT_STYLES = {
    GENUINE: (_GENUINE_COLOR, "o"),
    UNKNOWN: ("0.45", "s"),
    IMPOSTOR: (_ALERT_COLOR, "^"),
}
_TIME_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


def plot_fingerprint(comparison: FingerprintComparison, device: str, frame_count: int) -> Figure:
    """Plots amplitude and phase by subcarrier, and marks the values outside the tolerance.

    Args:
        comparison: The fingerprints.
        device: The enrolled device's name.
        frame_count: Number of frames in the measured fingerprint.

    Returns:
        The figure.
    """
    figure = NamedFigure(_WIDTH_INCHES, 5.8)
    *grid, ratio_axes = figure.subplots(3, sharex=True, height_ratios=[2, 2, 1.1])
    # A gap in the lines shows that DC is not measured.
    center = len(SUBCARRIERS) // 2
    x = np.insert(SUBCARRIERS, center, 0)
    curves = (np.insert(curve, center, np.nan, axis=1) for curve in comparison)
    for axes, measured, enrolled, tolerance in zip(grid, *curves, strict=True):
        is_outside = np.abs(measured - enrolled) > tolerance
        band = axes.fill_between(
            x, enrolled - tolerance, enrolled + tolerance, color=_ENROLLED_COLOR, alpha=0.2, lw=0
        )
        (enrolled_line,) = axes.plot(x, enrolled, color=_ENROLLED_COLOR, lw=1)
        (measured_line,) = axes.plot(x, measured, ".-", color="0.1", lw=0.9, ms=3.5)
        (marks,) = axes.plot(x[is_outside], measured[is_outside], "o", c=_ALERT_COLOR, mec="white")
        marks.set(markersize=8, markeredgewidth=0.5)
        style_axes(axes)
    grid[0].set_ylabel("Amplitude (dB)")
    grid[1].set_ylabel("Phase (degrees)")
    ratios = comparison.ratios
    ratio_axes.axhspan(0, 1, color=_ENROLLED_COLOR, alpha=0.2, lw=0)
    ratio_axes.vlines(SUBCARRIERS, 0, ratios, np.where(ratios > 1, _ALERT_COLOR, "0.25"), lw=4)
    ratio_axes.set(xlabel="Subcarrier", ylabel="Difference /\ntolerance", xlim=(-27, 27))
    ratio_axes.set_ylim(0, max(1.5, 1.05 * ratios.max()))
    style_axes(ratio_axes)
    figure.align_ylabels()
    entries = {
        f"Enrolled: {figure.format_label(device, 20)}": enrolled_line,
        "Tolerance": band,
        f"Measured in {frame_count} frames": measured_line,
        "Outside the tolerance": marks,
    }
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=2, frameon=False)
    return figure


def plot_timeline(details: AddressDetails) -> Figure | None:
    """Plots an address's scores against the thresholds, above its RSSI and SNR.

    Args:
        details: The evidence on the address.

    Returns:
        A figure with a panel for each of the three that has values, or None. Its x axis counts
        frames if they come in a few bursts, or if the capture's clock does not advance.
    """
    timeline, sample = details.history.timeline, details.sample.frames
    signals = {"RSSI (dBm)": sample.rssi_dbm, "SNR (dB)": sample.snr_db}
    signals = {label: values for label, values in signals.items() if np.isfinite(values).any()}
    has_scores = any(x.score is not None for x in timeline)
    if not (heights := [2.6] * has_scores + [1.0] * len(signals)):
        return None
    figure = NamedFigure(_WIDTH_INCHES, 1 + sum(heights))
    grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    verdict_x, sample_x, x_label = _compute_positions(details)
    if has_scores:
        _plot_scores(grid[0], verdict_x, timeline)
    unusable_label = "Unusable frame"
    for axes, (label, values) in zip(grid[int(has_scores) :], signals.items(), strict=True):
        axes.plot(sample_x[details.is_usable], values[details.is_usable], ".", c="0.25", ms=2)
        if not details.is_usable.all():
            unusable = sample_x[~details.is_usable], values[~details.is_usable]
            axes.plot(*unusable, "x", c=COLORS[3], ms=3, mew=0.7, label=unusable_label)
            unusable_label = ""
        axes.set_ylabel(label)
        axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    for axes in grid:
        style_axes(axes)
    grid[-1].set_xlabel(x_label)
    grid[-1].xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    grid[-1].xaxis.set_major_formatter(StrMethodFormatter("{x:,.10g}"))
    figure.align_ylabels()
    if has_scores or not details.is_usable.all():
        figure.legend(loc="outside upper center", ncols=3, frameon=False, columnspacing=1)
    return figure


def plot_populations(parts: Sequence[Population]) -> Figure:
    """Plots the mismatch of each frame of a mixture, in the order of arrival.

    Args:
        parts: The frames that fit the claim, and those that do not.

    Returns:
        The figure.
    """
    figure = NamedFigure(_WIDTH_INCHES, 3.2)
    axes = figure.subplots()
    labels = ("Fit the claim better", "Fit it worse")
    for part, label, verdict in zip(parts, labels, (GENUINE, IMPOSTOR), strict=True):
        color, marker = _VERDICT_STYLES[verdict]
        axes.plot(part.frame_indices, part.frame_mismatches, marker, c=color, ms=4.5, label=label)
    _use_log_scale(axes, "Mismatch / median")
    axes.set_xlabel("Frame index in the capture")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    style_axes(axes)
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    return figure


def _plot_scores(axes: Axes, x: np.ndarray, timeline: Sequence[Verdict]) -> None:
    scores = np.array([verdict.score for verdict in timeline], float)
    axes.plot(x, scores, color="0.75", lw=0.7)
    size = 4.5 if len(timeline) < 100 else 2.5
    for name, (color, marker) in _VERDICT_STYLES.items():
        rows = np.array([verdict.verdict == name for verdict in timeline]) & np.isfinite(scores)
        if rows.any():
            axes.plot(x[rows], scores[rows], marker, c=color, ms=size, label=name.capitalize())
    thresholds = [("Acceptance threshold", [v.genuine_threshold for v in timeline], _GENUINE_COLOR)]
    if timeline[0].device != UNKNOWN:
        thresholds.append(("Alert threshold", [v.threshold for v in timeline], _ALERT_COLOR))
    for label, limits, color in thresholds:
        line_style = "--" if len(timeline) > 1 else "_"
        axes.plot(x, np.array(limits, float), line_style, c=color, lw=1, ms=20, label=label)
    _use_log_scale(axes, "Score")


def _compute_positions(details: AddressDetails) -> tuple[np.ndarray, np.ndarray, str]:
    """Returns the x coordinates of the verdicts and of the sampled frames, and their label."""
    timeline, times = details.history.timeline, details.sample.frames.time
    duration = times[-1] - times[0]
    gaps = np.diff(times)
    unit, seconds = next((x for x in _TIME_UNITS if duration > 3 * x[1]), ("seconds", 1))
    is_monotonic = duration > 0 and np.all(gaps >= -duration / 100)
    # A few bursts would each collapse into one column.
    if not is_monotonic or gaps[gaps > duration / 10].sum() > duration / 2:
        frame_counts = np.array([x.frames for x in timeline])
        ordinals = np.linspace(1, details.history.latest.frames, len(times))
        period = f", received over {duration / seconds:.3g} {unit}" if is_monotonic else ""
        return frame_counts, ordinals, f"Frames of this address{period}"
    verdict_times = np.array([x.time for x in timeline])
    label = f"Time since the address's first frame ({unit})"
    return (verdict_times - times[0]) / seconds, (times - times[0]) / seconds, label


def _use_log_scale(axes: Axes, label: str) -> None:
    # A model that accepts nothing has a threshold of 0.
    low, high = np.clip(axes.dataLim.ymin, 1e-3, 1) / 1.5, max(axes.dataLim.ymax, 1) * 1.5
    axes.set(yscale="log", ylim=(low, high), ylabel=label)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
