"""The intermediate results of the transform."""

import jax
import numpy as np
from jaxtyping import Array, Bool, Complex, Int
from matplotlib.figure import Figure

from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.frames import select_strongest_antenna
from csi2q_jax.phy.ofdm import FIELD_LENGTH, SUBCARRIERS
from csi2q_jax.phy.transform import correct_jitter, divide_neighbors, transform, unwrap_phase
from csi2q_jax.reporting.figures import COLORS, style_axes
from csi2q_jax.reporting.report import Number
from csi2q_jax.training.data import load_auxiliary
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.kernels import sanitize_samples
from experiments.framework import Context, Findings, ReportFigure, Table, experiment

_MINIMAL_AUXILIARY_SET = {"auxiliary.devices": 2, "auxiliary.places": 1}


@experiment
def stages(context: Context) -> Findings:
    """One frame after each stage of the transform (Fig. 3, 5)."""
    context.protocol.require_input("raw CSI")
    csi = select_strongest_antenna(context.load_task().enrolled.samples)[:, 0]
    jitter_counts, usable = map_rows(_count_jitters, csi)
    has_jitter = jitter_counts > 0
    fractions = [np.mean(mask) for mask in (usable & ~has_jitter, usable & has_jitter, ~usable)]
    # A usable frame with jitter and a wrapping phase shows the effect of every stage.
    has_wrap = (np.abs(np.diff(np.angle(csi))) > np.pi).any(-1)
    index = int(np.argmax(4 * usable + 2 * has_jitter + has_wrap))
    if "IQ" in context.protocol.inputs:
        packets = context.load_task(context.protocol.inputs["IQ"]).enrolled
        iq, origin = packets.samples[index, 0], "the packet that the CSI was estimated from"
    else:
        packets = load_auxiliary(parse_settings(context.load_config(_MINIMAL_AUXILIARY_SET)))
        iq, origin = packets.samples[0, 0], "from an auxiliary transmitter"
    iq_title = "Simulated IQ" if "simulat" in packets.receiver else "Received IQ"
    return Findings(
        f"jitter correction modifies {fractions[1]:.1%} of the training frames, and drops "
        f"{fractions[2]:.1%}.",
        [
            Table(
                "jitter",
                "Training frames after jitter correction",
                ["Unchanged", "Corrected", "Dropped"],
                [[Number(float(fraction), f"{fraction:.1%}") for fraction in fractions]],
            ),
            ReportFigure(
                "stages",
                "One frame after each stage",
                _plot_stages(csi[index], iq, iq_title),
                f"The IQ is {origin}. The dashed line separates the L-STF and the L-LTF.",
            ),
        ],
    )


@jax.jit
def _count_jitters(
    csi: Complex[Array, "frames 52"],
) -> tuple[Int[Array, " frames"], Bool[Array, " frames"]]:
    """Returns each frame's number of corrected subcarriers, and whether it is usable."""
    normalized, has_signal = sanitize_samples(csi)
    corrected, has_few_jitters = correct_jitter(normalized)
    return (corrected != normalized).sum(-1), has_signal & has_few_jitters


@jax.jit
def _compute_stages(csi: Complex[Array, " 52"]) -> tuple[Array, ...]:
    normalized = sanitize_samples(csi)[0]
    corrected = correct_jitter(normalized)[0]
    phases = unwrap_phase(normalized), unwrap_phase(corrected)
    return normalized, *phases, divide_neighbors(corrected), transform(csi)[0]


def _plot_stages(
    csi: Complex[np.ndarray, " 52"], iq: Complex[np.ndarray, " samples"], iq_title: str
) -> Figure:
    csi, unwrapped, corrected, ratios, preamble = jax.device_get(_compute_stages(csi))
    trend = np.polyval(np.polyfit(SUBCARRIERS, unwrapped, 1), SUBCARRIERS)
    iq = iq / np.sqrt(np.mean(np.abs(iq) ** 2))
    panels = {
        "Unwrapping": ("Phase (rad)", {"Raw": np.angle(csi), "Unwrapped": unwrapped}),
        "Jitter correction": (
            "Detrended phase (rad)",
            {"Unwrapped": unwrapped - trend, "Corrected": corrected - trend},
        ),
        "Division: amplitude": ("Amplitude", {"CSI": np.abs(csi), "Ratios": np.abs(ratios)}),
        "Division: phase": ("Phase (rad)", {"CSI": corrected, "Ratios": np.angle(ratios)}),
        iq_title: ("Normalized amplitude", {"I": iq.real, "Q": iq.imag}),
        "Synthesized preamble": ("Normalized amplitude", {"I": preamble.real, "Q": preamble.imag}),
    }
    figure = Figure(figsize=(10, 8), layout="constrained")
    for axes, (title, (y_label, lines)) in zip(
        figure.subplots(3, 2).flat, panels.items(), strict=True
    ):
        is_time_domain = "I" in lines
        for (label, values), color, marker in zip(lines.items(), COLORS, "o.", strict=False):
            if is_time_domain:
                axes.plot(values, c=color, lw=0.8, label=label)
            else:
                axes.plot(SUBCARRIERS, values, c=color, lw=1, marker=marker, ms=4, label=label)
        if is_time_domain:
            axes.axvline(FIELD_LENGTH, c="black", ls="--", lw=0.8)
        axes.set(xlabel="Sample" if is_time_domain else "Subcarrier", ylabel=y_label)
        axes.set_title(title, loc="left")
        axes.legend(loc="lower right", bbox_to_anchor=(1, 0.98), ncols=2, frameon=False, fontsize=9)
        style_axes(axes)
    return figure
