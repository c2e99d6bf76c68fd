"""The report of a training run: a summary, followed by tables and figures."""

from collections.abc import Iterator, Mapping

from csi2q_jax.datasets.frames import Frames
from csi2q_jax.evaluation.metrics import Scores
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.reporting import evaluation_report, expectations, run_figures
from csi2q_jax.reporting.labels import format_score, make_score_cell
from csi2q_jax.reporting.report import ReportFigure, Table, write_report
from csi2q_jax.reporting.score_tables import build_metrics_table
from csi2q_jax.utils.paths import StoragePath

_PHASE_DESCRIPTIONS = {
    "source": "The source phase pretrains on IQ samples.",
    "calibration": "The calibration phase holds out the frames of the genuine trials.",
    "target": "The target phase trains the saved model.",
    "pretraining": "A pretraining phase uses train.pretraining_loss.",
}


def write_run_report(
    workdir: StoragePath,
    model: Fingerprinter,
    test: Frames,
    metrics: Scores,
    settings: Mapping[str, object],
) -> StoragePath:
    """Writes the report of a run. Sections without data are omitted.

    Args:
        workdir: The run's directory.
        model: The trained model.
        test: The test frames.
        metrics: The content of metrics.json.
        settings: The run's settings by dotted name.

    Returns:
        The path of report.html.
    """
    sections: list[Table | ReportFigure] = [*_build_limit_tables(metrics)]
    # With one class, the loss is constant.
    if len(model.devices) > 1:
        sections.append(_build_learning_curves(metrics))
    if len(test):
        test_sections = evaluation_report.build_test_sections(model, test, metrics)
        sections = [build_metrics_table(metrics), *sections, *test_sections]
    sections.append(_build_run_table(model, metrics))
    noun = "simulated " * metrics["simulated"] + "device" + "s" * (len(model.devices) > 1)
    title = f"CSI²Q on {len(model.devices):,} {noun}: {workdir.resolve().name}"
    summary = [*_summarize_metrics(metrics), " ".join(metrics["trust"]), *metrics["notes"]]
    return write_report(
        workdir, title, summary, sections, settings, is_simulated=metrics["simulated"]
    )


def _summarize_metrics(metrics: Scores) -> list[str]:
    if metrics["frames"]:
        return evaluation_report.describe_metrics(metrics)
    length, rates = [*metrics["expected"].items()][-1]
    return [
        f"Expected for windows of {length} frames: a false acceptance rate (FAR) of "
        f"{format_score('far', rates['far'])}, and a false rejection rate (FRR) of "
        f"{format_score('frr', rates['frr'])}."
    ]


def _build_limit_tables(metrics: Scores) -> Iterator[Table]:
    measured = {"1": metrics, **metrics["windows"]}
    columns = ["Frames"]
    rows: list[list[object]] = [[int(length)] for length in metrics["expected"]]
    for name, label in expectations.EXPECTED_LABELS.items():
        sources = {f"{label}, expected": (metrics["expected"], name)}
        if metrics[key := "enrolled_named" if name == "ccr" else name] is not None:
            sources[f"{label}, measured"] = measured, key
        for heading, (by_length, key) in sources.items():
            columns.append(heading)
            for row in rows:
                row.append(make_score_cell(name, by_length.get(str(row[0]), {}).get(key)))
    sentences = (
        *expectations.describe_estimation(metrics),
        expectations.describe_required_frames(metrics),
    )
    yield Table("expected", expectations.EXPECTED_TITLE, columns, rows, " ".join(sentences))
    if pairs := metrics["confusable_pairs"]:
        yield Table(
            "confusable",
            "Confusable devices",
            ["Device", "Can be accepted as", "Fraction of its windows"],
            [[*pair["devices"], make_score_cell("rate", pair["rate"])] for pair in pairs],
            "In the longest calibration windows, the first device was misclassified as the second, "
            "or scored like it when it was left out. It could spoof that device undetected.",
        )
    if recommendations := metrics["recommendations"]:
        advice = [[text] for text in recommendations]
        yield Table("recommendations", "What to capture next", ["Recommendation"], advice)


def _build_learning_curves(metrics: Scores) -> ReportFigure:
    terms = {term for phase in metrics["curves"] for term in phase.split("_")}
    sentences = [text for term, text in _PHASE_DESCRIPTIONS.items() if term in terms]
    caption = " ".join([*sentences, "Solid lines are measured on training frames."])
    figure = run_figures.plot_learning_curves(metrics["curves"])
    return ReportFigure("curves", "Learning curves", figure, caption)


def _build_run_table(model: Fingerprinter, metrics: Scores) -> Table:
    split = metrics["split"]
    rows = [
        ["Receiver", model.card.receiver],
        ["Training frames", split["training_frames"]],
        ["Training frames used for validation", split["validation_frames"]],
        ["Unusable training frames", split["training_frames_dropped"]],
        ["Training time since the last restart (s)", metrics["training_seconds"]],
        ["Hardware", metrics["hardware"]],
        ["Versions", ", ".join(map(" ".join, metrics["versions"].items()))],
    ]
    return Table("run", "Run details", ["Property", "Value"], rows)
