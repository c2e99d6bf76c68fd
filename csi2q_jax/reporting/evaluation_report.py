"""The report of a model on a test set, whose sections are also part of a run's report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from jaxtyping import Int

from csi2q_jax.datasets.frames import Frames
from csi2q_jax.evaluation.metrics import Outcome, Scores, compute_outcomes
from csi2q_jax.inference.execution import defer_compilation
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import UNUSABLE
from csi2q_jax.reporting import figures, run_figures
from csi2q_jax.reporting.labels import (
    METRIC_LABELS,
    format_score,
    format_window_length,
    make_score_cell,
)
from csi2q_jax.reporting.report import ReportFigure, Table, write_report
from csi2q_jax.reporting.score_tables import build_impostor_table, build_metrics_table
from csi2q_jax.utils.grouping import encode_labels, subsample_per_class
from csi2q_jax.utils.paths import StoragePath

# Above either limit, the figures use a sample. The metrics always use every frame.
MAX_FIGURE_FRAMES = 50_000
_MAX_FRAME_DEVICE_PAIRS = 10_000_000
_EMBEDDING_POINT_COUNT = 500
_MAX_MISCLASSIFICATIONS = 10
_DEVICE_COLUMNS = {
    "frames": "Frames",
    "accuracy": "Accuracy",
    "precision": "Precision",
    "f1": "F1",
    "refused": "Rejected",
}


def write_evaluation_report(
    output_directory: StoragePath,
    model: Fingerprinter,
    test: Frames,
    metrics: Scores,
    notes: Sequence[str],
) -> StoragePath:
    """Writes the report of `csi2q evaluate`.

    Args:
        output_directory: A local or remote directory, which need not exist.
        model: The trained model.
        test: One or more test frames, in the model's component order.
        metrics: The result of `evaluate` for them.
        notes: Paragraphs to add to the summary.

    Returns:
        The path of report.html.
    """
    sections = [build_metrics_table(metrics), *build_test_sections(model, test, metrics)]
    title = f"CSI²Q evaluation: {output_directory.resolve().name}"
    return write_report(output_directory, title, [*describe_metrics(metrics), *notes], sections)


def describe_metrics(metrics: Scores) -> list[str]:
    """Returns a paragraph on the error rates of each window length in `metrics`."""
    subject = "Simulated devices, single frames" if metrics.get("simulated") else "Single frames"
    paragraphs = [f"{subject}: {_describe_rates(metrics)}"]
    for length, pooled in metrics["windows"].items():
        paragraphs.append(f"Windows of {length} frames: {_describe_rates(pooled)}")
    if dropped_count := metrics["frames_dropped"]:
        paragraphs.append(
            f"{dropped_count:,} of the {metrics['frames']:,} test frames were unusable. They count "
            "as rejected, and those of enrolled devices also count as misclassified."
        )
    return paragraphs


def build_test_sections(
    model: Fingerprinter, test: Frames, metrics: Scores
) -> Iterator[Table | ReportFigure]:
    """Builds the details of a model's results.

    Args:
        model: The trained model.
        test: One or more test frames, in the model's component order.
        metrics: The result of `evaluate` for them.

    Yields:
        Tables and figures. Those without data are omitted.
    """
    unknown_devices = [name for name, x in metrics["per_device"].items() if not x["enrolled"]]
    names, note = [*model.devices, *unknown_devices], ""
    windows = list(map(int, metrics["windows"]))
    max_count = min(MAX_FIGURE_FRAMES, _MAX_FRAME_DEVICE_PAIRS // len(model.devices))
    if len(test) > max_count:
        test, windows = test[_sample_rows(encode_labels(test.device), max_count)], []
        note = f" Computed from {len(test):,} of the {metrics['frames']:,} test frames."
    single, *pooled = compute_outcomes(model, test, (1, *windows))

    yield ReportFigure(
        "confusion",
        "Confusion matrix",
        figures.plot_confusion_matrix(*single, model.devices),
        f"Predictions for each device's frames, in percent. An unknown device's correct "
        f"prediction is unknown.{note}",
    )
    if misclassifications := _count_misclassifications(single, model.devices):
        yield Table(
            "misclassifications",
            "Most frequent misclassifications",
            ["True device", "Best match", "Frames", "Fraction of the device's frames"],
            misclassifications,
            f"Closed-set errors on enrolled devices, whether rejected or not.{note}",
        )
    yield from _build_device_sections(metrics["per_device"], names)
    if (impostors := build_impostor_table(metrics)).rows:
        yield impostors
    threshold = float(model.open_set.thresholds[0])
    yield ReportFigure(
        "unknown_scores",
        "Score distributions",
        run_figures.plot_unknown_scores(single, model.devices, threshold),
        "Unknown scores of single frames, on a logit axis. Less overlap is better. The outer bins "
        f"include outliers, and weak frames can be rejected below the threshold.{note}",
    )
    if metrics["auroc"] is not None:
        outcomes = dict(
            zip(map(format_window_length, (1, *windows)), [single, *pooled], strict=True)
        )
        yield ReportFigure(
            "roc",
            "ROC",
            run_figures.plot_roc(outcomes, model.devices),
            f"Rejection rates at every threshold. A dot marks the model's operating point.{note}",
        )
        yield ReportFigure(
            "det",
            "Detection error tradeoff (DET)",
            run_figures.plot_det(outcomes, model.devices),
            "FRR against FAR on normal-deviate axes. The diagonal crosses a curve at its EER. A "
            "marker is the model's operating point, which can lie off its curve because weak "
            f"windows have a stricter threshold. Rates below 0.1% are drawn at 0.1%.{note}",
        )
    if len(usable_frames := single.predictions.frame[single.predictions.device != UNUSABLE]):
        yield _build_embedding_figure(model, test[usable_frames], names, unknown_devices)


def _sample_rows(labels: Int[np.ndarray, " frames"], count: int) -> Int[np.ndarray, " selected"]:
    """Selects `count` rows at random, and a few more so that every class is present."""
    random_rows = np.random.default_rng(0).choice(len(labels), count, replace=False)
    return np.union1d(random_rows, subsample_per_class(labels, 3))


def _count_misclassifications(outcome: Outcome, devices: Sequence[str]) -> list[list[object]]:
    labels, predictions = outcome
    matches = predictions.best_match
    is_error = np.isin(labels, devices) & (predictions.device != UNUSABLE) & (matches != labels)
    pairs = Counter(zip(labels[is_error].tolist(), matches[is_error].tolist(), strict=True))
    return [
        [device, match, count, make_score_cell("fraction", count / np.sum(labels == device))]
        for (device, match), count in pairs.most_common(_MAX_MISCLASSIFICATIONS)
    ]


def _build_device_sections(
    scores: Mapping[str, Scores], names: Sequence[str]
) -> list[Table | ReportFigure]:
    series = {
        label: {name: x[key] for name, x in scores.items() if x["enrolled"] == is_enrolled}
        for label, key, is_enrolled in (
            (METRIC_LABELS["accuracy"], "accuracy", True),
            ("Enrolled, rejected (FRR)", "refused", True),
            ("Unknown, rejected (1 - FAR)", "refused", False),
        )
    }
    figure = figures.plot_per_device_metrics({k: v for k, v in series.items() if v}, names)
    rows = []
    for number, name in enumerate(names, 1):
        device_scores = scores.get(name, {"enrolled": True, "frames": 0})
        cells = [make_score_cell(key, device_scores.get(key)) for key in _DEVICE_COLUMNS]
        rows.append([number, name, "enrolled" if device_scores["enrolled"] else "unknown", *cells])
    return [
        ReportFigure("per_device", "Metrics by device", figure, "Measured on single frames."),
        Table(
            "per_device",
            "Devices",
            ["#", "Device", "Status", *_DEVICE_COLUMNS.values()],
            rows,
            "Accuracy, precision and F1 are closed-set metrics. A figure shows a device's number "
            "where it cannot render the name.",
        ),
    ]


def _build_embedding_figure(
    model: Fingerprinter, test: Frames, names: Sequence[str], unknown_devices: Sequence[str]
) -> ReportFigure:
    enrolled = sorted(set(test.names) - set(unknown_devices))
    selected = figures.select_evenly_spaced(enrolled, figures.MAX_CLUSTERS)
    note = f" It shows {len(selected)} of the enrolled devices." if selected != enrolled else ""
    selected += figures.select_evenly_spaced(unknown_devices, figures.MAX_CLUSTERS // 3)
    rows = np.flatnonzero(np.isin(test.device, selected))
    points_per_device = _EMBEDDING_POINT_COUNT // len(selected)
    test = test[rows[subsample_per_class(encode_labels(test.device[rows]), points_per_device)]]
    with defer_compilation(_EMBEDDING_POINT_COUNT):
        panel = (model.compute_activations(test.samples), test.device)
    return ReportFigure(
        "embedding",
        "Embeddings",
        figures.plot_embeddings({"": panel}, unknown_devices=unknown_devices, names=names),
        f"t-SNE of the embeddings of {len(test):,} test frames.{note} t-SNE preserves neighbors, "
        "but not the sizes of clusters or the distances between them.",
    )


def _describe_rates(scores: Scores) -> str:
    accuracy, frr, far = (format_score(name, scores[name]) for name in ("accuracy", "frr", "far"))
    far_clause = f"the false acceptance rate (FAR) of unknown devices is {far}"
    frr_clause = f"the false rejection rate (FRR) of enrolled devices is {frr}"
    if scores["accuracy"] is None:
        return f"{far_clause}. The test set has no enrolled devices."
    if scores["far"] is None:
        return f"closed-set accuracy is {accuracy}, and {frr_clause}."
    return f"closed-set accuracy is {accuracy}, {far_clause}, and {frr_clause}."
