"""One self-contained page that explains the verdicts on a capture."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from csi2q_jax import __version__
from csi2q_jax.evaluation.explanation.analysis import AddressDetails, Explanation
from csi2q_jax.evaluation.explanation.fingerprints import FingerprintComparison
from csi2q_jax.evaluation.explanation.history import VerdictHistory
from csi2q_jax.evaluation.explanation.windows import Population, WindowAnalysis
from csi2q_jax.inference.conditions import format_channels, format_conditions
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.reporting import explanation_figures, explanation_text
from csi2q_jax.reporting.explanation_text import format_count, format_time
from csi2q_jax.reporting.labels import format_score
from csi2q_jax.reporting.page import (
    ReportFigure,
    prepare_figure,
    prepare_table,
    render_page,
    render_png,
)
from csi2q_jax.reporting.tables import Number, Table
from csi2q_jax.utils.paths import parse_path
from csi2q_jax.utils.temporary import write_file
from csi2q_jax.watching.verdicts import IMPOSTOR, Verdict

_MAX_ADDRESS_ROWS, _MAX_SUBCARRIER_ROWS, _MAX_DEVICE_ROWS = 500, 6, 5

type _Section = Table | ReportFigure


def write_explanation(explanation: Explanation, path: str | os.PathLike[str]) -> None:
    """Writes an HTML page that needs no other file, script or network.

    Args:
        explanation: The result of `explain_capture`.
        path: The file, which is replaced if it exists.

    Raises:
        WriteError: The file cannot be written.
    """
    source = explanation.source
    groups = [_build_address_group(explanation, mac) for mac in explanation.details]
    overview = [_build_address_table(explanation)] if len(source.counts) > 1 else []
    caveats = list(explanation.notes)
    if not source.has_addresses:
        caveats.append("No frame has an address, so all are taken to come from one transmitter.")
    if len(groups) == 1:
        groups[0]["heading"] = ""
        groups[0]["statement"] += caveats
    else:
        conclusions = [group["statement"][0] for group in groups]
        statement = [explanation_text.summarize_addresses(explanation), *conclusions, *caveats]
        verdict = groups[0]["verdict"] if groups else UNKNOWN
        groups.insert(0, _build_group("summary", "", overview, statement, verdict))
        overview = []
    sections = [*overview, _build_capture_table(explanation)]
    groups.append(_build_group("capture", "", sections))
    title = f"Who sent {'this capture' if source.is_in_memory else Path(source.name).name}?"
    page = render_page("explanation.html.jinja", title=title, groups=groups)
    write_file(parse_path(path), page.encode())


def _build_group(
    anchor: str,
    heading: str,
    sections: Sequence[_Section],
    statement: Sequence[str] = (),
    verdict: str = UNKNOWN,
) -> dict[str, Any]:
    parts = [
        prepare_table(x) if isinstance(x, Table) else prepare_figure(x, render_png(x.figure))
        for x in sections
    ]
    return {
        "id": anchor,
        "heading": heading,
        "statement": list(statement),
        "verdict": verdict,
        "parts": parts,
    }


def _build_address_group(explanation: Explanation, mac: str) -> dict[str, Any]:
    details = explanation.details[mac]
    verdict, window = details.history.decisive, details.window
    sections = [*_build_mixture_sections(window)] if window and window.parts else []
    sections += _build_fingerprint_sections(explanation, verdict, window)
    sections += _build_timeline_sections(details)
    sections.append(_build_signal_table(explanation, details))
    if window:
        sections.append(_build_nearest_table(verdict, window))
    heading = f"{mac} ({'not enrolled' if verdict.device == UNKNOWN else verdict.device})"
    statement = explanation_text.describe_address(explanation, mac)
    return _build_group(mac.replace(":", "-"), heading, sections, statement, verdict.verdict)


def _build_fingerprint_sections(
    explanation: Explanation, verdict: Verdict, window: WindowAnalysis | None
) -> Iterator[_Section]:
    if window is None:
        yield _build_note("Fingerprint", "The tested frames are unusable, so they give none.")
        return
    if window.suspect.fingerprint is None:
        yield _build_note(
            "Fingerprint",
            f"This model's scorer, {explanation.model.scorer_component.name}, does not estimate a "
            "fingerprint per subcarrier. A newly trained default model does.",
        )
        return
    device = window.reference_device
    indices = window.pooled.frame_indices
    role = "the nearest device" if verdict.device == UNKNOWN else "the claimed device"
    test = "highest-scoring alert" if verdict.verdict == IMPOSTOR else "last test"
    caption = (
        f"The gain and phase that the transmitter adds to each subcarrier, against those of "
        f"{role}, in the {test} (frames {indices[0]:,} to {indices[-1]:,} of the capture). What "
        "multipath could also cause is filtered out of both curves. The band is what noise and "
        "accepted drift can explain, so a genuine device rarely leaves it, even in another room."
    )
    if window.parts:
        fitting, suspect = window.parts
        yield _plot_population(suspect, device, "Fingerprint of the frames that fit badly", caption)
        yield _plot_population(fitting, device, "Fingerprint of the other frames", "")
    else:
        yield _plot_population(window.pooled, device, "Fingerprint", caption)
    yield _build_subcarrier_table(window.suspect.fingerprint, verdict)


def _plot_population(population: Population, device: str, title: str, caption: str) -> ReportFigure:
    assert population.fingerprint is not None
    frame_count = len(population.frame_indices)
    figure = explanation_figures.plot_fingerprint(population.fingerprint, device, frame_count)
    return ReportFigure("fingerprint", title, figure, caption)


def _build_subcarrier_table(comparison: FingerprintComparison, verdict: Verdict) -> Table:
    title, differences = "Subcarriers that differ", comparison.measured - comparison.enrolled
    ratios = comparison.ratios
    differing = SUBCARRIERS[ratios > 1]
    if not len(differing):
        caption = "No subcarrier is outside the tolerance."
        if verdict.verdict == IMPOSTOR:
            caption += " The score also adds up small differences over all subcarriers."
        return _build_note(title, caption)
    rows = [
        [
            Number(SUBCARRIERS[index], f"{SUBCARRIERS[index]:+d}"),
            *(Number(x, f"{x:+.{n}f}") for x, n in zip(differences[:, index], (3, 2), strict=True)),
            Number(ratios[index], f"{ratios[index]:.1f}"),
        ]
        for index in np.argsort(-ratios)[: min(len(differing), _MAX_SUBCARRIER_ROWS)]
    ]
    caption = (
        f"Outside the tolerance: {len(differing)} of {len(SUBCARRIERS)} "
        f"({', '.join(f'{x:+d}' for x in differing)}). The table has the largest differences."
    )
    columns = ["Subcarrier", "Amplitude (dB)", "Phase (degrees)", "Multiple of the tolerance"]
    return Table("subcarriers", title, columns, rows, caption)


def _build_mixture_sections(window: WindowAnalysis) -> Iterator[_Section]:
    yield ReportFigure(
        "populations",
        "The two populations",
        explanation_figures.plot_populations(window.parts),
        "Each frame of the highest-scoring alert is compared with the claimed device. Two radios "
        "give two layers. If the groups touch, single frames are too noisy to tell the radios "
        "apart, and each group holds frames of both.",
    )
    rows = [
        [label, len(part.frame_indices), _format_spread(part.rssi_dbm), part.accepted_device]
        for label, part in zip(("Fit better", "Fit worse"), window.parts, strict=True)
    ]
    columns = ["Group", "Frames", "RSSI (dBm)", "Accepted as"]
    caption = "Different signal strengths suggest different locations."
    yield Table("groups", "The populations compared", columns, rows, caption)


def _build_timeline_sections(details: AddressDetails) -> Iterator[_Section]:
    history = details.history
    caption = (
        "Each point is a test of the address's recent frames by csi2q watch, in the style of the "
        "verdict that followed. Between the thresholds there is no verdict. The alert threshold "
        "rises as a stream gets longer, and falls to 1 while high scores persist."
    )
    if history.stride > 1:
        caption += f" A point shows the worst of {history.stride:,} consecutive tests."
    if all(verdict.score is None for verdict in history.timeline):
        caption = "No test had a usable frame, so there is no score."
    title, figure = "Score and signal over time", explanation_figures.plot_timeline(details)
    yield (
        ReportFigure("timeline", title, figure, caption) if figure else _build_note(title, caption)
    )
    if history.change_count > 1:
        yield _build_change_table(history)


def _build_change_table(history: VerdictHistory) -> Table:
    rows = [
        [format_time(x.time), x.frames, f"{x.verdict} ({x.reason})", _make_score_cell(x)]
        for x in history.changes
    ]
    is_cut = history.change_count > len(rows)
    caption = f"The first {len(rows)} of {history.change_count:,}." if is_cut else ""
    columns = ["Time", "Frames", "Verdict", "Score"]
    return Table("changes", "Changes of the verdict", columns, rows, caption)


def _build_signal_table(explanation: Explanation, details: AddressDetails) -> Table:
    frames, count = details.sample.frames, explanation.source.counts[details.history.latest.mac]
    trained = format_conditions(explanation.model.card.conditions)
    frequencies = np.unique(frames.frequency_mhz[np.isfinite(frames.frequency_mhz)])
    phy_formats = ", ".join(filter(None, np.unique(frames.phy_format)))
    rows: list[list[str | None]] = [
        ["Frames", f"{count:,}", None],
        ["Unusable", format_score("rate", 1 - float(details.is_usable.mean())), None],
        ["RSSI (dBm)", _format_spread(frames.rssi_dbm), None],
        ["SNR (dB)", _format_spread(frames.snr_db), trained["SNR"].removesuffix(" dB")],
        ["Channels", format_channels(frequencies[:10]) or "not recorded", trained["Channels"]],
        ["PHY", phy_formats or "not recorded", trained["PHY"]],
        ["Antennas", str(int(frames.csi.any(-1).sum(-1).max())), None],
    ]
    caption = (
        "Medians, with the 5th to 95th percentile. An unusable frame is noise, too weak, or of "
        "another band or bandwidth."
    )
    if len(frames) < count:
        caption += f" The values are from {len(frames):,} evenly spaced frames."
    return Table(
        "signal", "Signal quality", ["Property", "This address", "Training"], rows, caption
    )


def _build_nearest_table(verdict: Verdict, window: WindowAnalysis) -> Table:
    population = window.suspect
    rows = []
    for rank, (device, ratio) in enumerate(population.mismatches.items(), 1):
        if rank <= _MAX_DEVICE_ROWS or device == verdict.device:
            roles = {"claimed": verdict.device, "accepted": population.accepted_device}
            remark = ", ".join(role for role, name in roles.items() if name == device)
            rows.append([rank, device, Number(ratio, f"{ratio:,.1f}"), remark])
    frames = "frames that fit badly" if window.parts else "tested frames"
    caption = (
        f"The mismatch of the {frames} with each device, as a multiple of the smallest. Some "
        "device is always nearest; only one that is marked as accepted is a match."
    )
    columns = ["Rank", "Device", "Relative mismatch", "Status"]
    return Table("nearest", "Nearest devices", columns, rows, caption)


def _build_address_table(explanation: Explanation) -> Table:
    rows, other_count = [], explanation.source.addressed_count
    for mac, history in [*explanation.histories.items()][:_MAX_ADDRESS_ROWS]:
        x = history.decisive
        claimed, match = (None if name == UNKNOWN else name for name in (x.device, x.looks_like))
        frame_count = explanation.source.counts[mac]
        other_count -= frame_count
        verdict = f"{x.verdict} ({x.reason.replace('_', ' ')})"
        rows.append([mac, claimed, verdict, _make_score_cell(x), frame_count, match])
    caption = "Each address's highest-scoring alert, or else its last verdict. Use --mac for the "
    caption += "evidence on any of them."
    if other_count:
        caption += f" Other addresses sent {format_count(other_count, 'frame')}."
    columns = ["Address", "Claims to be", "Verdict", "Score", "Frames", "Looks like"]
    return Table("addresses", "Addresses", columns, rows, caption)


def _build_capture_table(explanation: Explanation) -> Table:
    source, model = explanation.source, explanation.model
    skipped = [[f"Skipped: {x}", f"{n:,}"] for x, n in (+source.skipped).most_common()]
    rows = [
        ["Capture", source.name],
        ["Receiver", source.receiver],
        ["Frames read", f"{source.frame_count:,}"],
        *(skipped or [["Skipped frames", "0"]]),
        ["Model's receiver", model.card.receiver],
        ["Enrolled devices", f"{len(model.devices):,}"],
        ["Scorer", model.scorer_component.name],
        ["Written by", f"csi2q {__version__}"],
    ]
    return Table("capture", "Capture and model", ["Property", "Value"], rows)


def _build_note(title: str, text: str) -> Table:
    """A table without rows is displayed as its caption."""
    return Table("note", title, [], [], text)


def _make_score_cell(verdict: Verdict) -> Number | None:
    return None if verdict.score is None else Number(verdict.score, f"{verdict.score:,.2f}")


def _format_spread(values: np.ndarray) -> str:
    if not len(finite := values[np.isfinite(values)]):
        return "not recorded"
    low, median, high = np.percentile(finite, [5, 50, 95])
    return f"{median:.0f} ({low:.0f} to {high:.0f})"
