"""Whether the network's embeddings cluster by device or by location."""

from pathlib import PurePath

import numpy as np
from jaxtyping import Float, Shaped
from sklearn.metrics import silhouette_score

from csi2q_jax import Fingerprinter
from csi2q_jax.datasets.frames import Frames, select_strongest_antenna
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.reporting.capture_plot import compute_amplitude_db
from csi2q_jax.reporting.figures import plot_embeddings, plot_lines, select_evenly_spaced
from csi2q_jax.reporting.report import Number
from csi2q_jax.utils.grouping import encode_labels, group_indices, subsample_per_class
from experiments.framework import Context, Findings, ReportFigure, Table, experiment
from experiments.variants import WITHOUT_ALIQ

_INPUT_NAMES = ("IQ", "raw CSI", "TDSG", "CIM + TDSG")
_MAX_DEVICES, _MAX_FRAMES_PER_DEVICE = 10, 60
_LOCATION_FIGURE_DEVICES, _MAX_LOCATIONS = 3, 3


@experiment
def embeddings(context: Context) -> Findings:
    """t-SNE of the embeddings by device and by location (Fig. 1, 10, 15)."""
    context, inputs = context.replace_options(seed_count=1), context.protocol.inputs
    panels, silhouettes = {}, {}
    for name in (name for name in _INPUT_NAMES if name in inputs):
        overrides = {**inputs[name], **WITHOUT_ALIQ}
        model, test = context.train(overrides)[0].model, context.load_task(overrides).test
        devices = select_evenly_spaced(sorted(set(test.names) & set(model.devices)), _MAX_DEVICES)
        test = test[np.isin(test.device, devices)]
        frames = test[subsample_per_class(encode_labels(test.device), _MAX_FRAMES_PER_DEVICE)]
        vectors = model.extract_features(frames.samples).mean_embedding
        panels[name] = vectors, frames.device
        silhouettes[name] = (
            _format_silhouette(_compute_silhouette(vectors, encode_labels(frames.device))),
            _format_silhouette(_compute_location_silhouette(vectors, frames)),
        )
    sections: list[Table | ReportFigure] = [
        ReportFigure(
            "devices",
            "Embeddings by device",
            plot_embeddings(panels),
            "t-SNE of the classifier's hidden layer on test frames, for the first seed and without "
            "ALIQ.",
        ),
        Table(
            "silhouettes",
            "Silhouette coefficients of the embeddings",
            ["Input", "By device", "By location, within a device"],
            [[name, *cells] for name, cells in silhouettes.items()],
            "1 means compact, separate clusters, and 0 overlapping ones. Each capture counts as a "
            "location. Embeddings of the hardware alone score 0 or less by location.",
        ),
    ]
    by_device, by_location = silhouettes["CIM + TDSG"]
    summary = f"with CIM + TDSG, the silhouette is {by_device.text} by device"
    if by_location.value is None:
        return Findings(f"{summary}. No device is tested in two locations.", sections)
    return Findings(
        f"{summary} and {by_location.text} by location.", [*sections, *_plot_locations(model, test)]
    )


def _plot_locations(model: Fingerprinter, test: Frames) -> list[ReportFigure]:
    locations = encode_labels(test.capture)
    candidates = [x for x in group_indices(encode_labels(test.device)) if np.ptp(locations[x])]
    device_rows = []
    for rows in select_evenly_spaced(candidates, _LOCATION_FIGURE_DEVICES):
        selected = select_evenly_spaced(np.unique(locations[rows]).tolist(), _MAX_LOCATIONS)
        device_rows.append(rows[np.isin(locations[rows], selected)])
    frames, first_device = test[np.concatenate(device_rows)], test[device_rows[0]]
    vectors = model.extract_features(frames.samples).mean_embedding
    panels = {
        "By device": (vectors, frames.device),
        "By location": (vectors, _format_locations(frames)),
    }
    caption = "Both panels show the same t-SNE projection of the CIM + TDSG embeddings."
    figures = [
        ReportFigure("locations", "Embeddings by location", plot_embeddings(panels), caption)
    ]
    if first_device.is_csi:
        amplitude_db = compute_amplitude_db(select_strongest_antenna(first_device.samples)[:, 0])
        names = _format_locations(first_device)
        series = {x: np.median(amplitude_db[names == x], 0) for x in np.unique(names).tolist()}
        figure = plot_lines(SUBCARRIERS.tolist(), series, "Subcarrier", "Median amplitude (dB)")
        figures.append(ReportFigure("channels", "One device's CSI in each location", figure))
    return figures


def _format_locations(frames: Frames) -> Shaped[np.ndarray, " frames"]:
    pairs = zip(frames.device.tolist(), frames.capture.tolist(), strict=True)
    return np.array([f"{device}, {PurePath(capture).stem}" for device, capture in pairs])


def _compute_silhouette(
    vectors: Float[np.ndarray, "frames width"], labels: np.ndarray
) -> float | None:
    return float(silhouette_score(vectors, labels)) if 1 < len(set(labels)) < len(labels) else None


def _compute_location_silhouette(
    vectors: Float[np.ndarray, "frames width"], frames: Frames
) -> float | None:
    """Returns the mean over the devices that have two or more locations."""
    locations = encode_streams(frames)
    scores = [
        score
        for rows in group_indices(encode_labels(frames.device))
        if (score := _compute_silhouette(vectors[rows], locations[rows])) is not None
    ]
    return float(np.mean(scores)) if scores else None


def _format_silhouette(score: float | None) -> Number:
    return Number(score, "-" if score is None else f"{score:.2f}")
