"""The summary of a sweep: validation and test metrics for each combination, over its seeds."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from csi2q_jax.config.grid import format_value, format_values
from csi2q_jax.reporting.fold_tables import make_mean_cell
from csi2q_jax.reporting.labels import format_window_length, make_score_cell
from csi2q_jax.reporting.report import write_report
from csi2q_jax.reporting.tables import Number, Table
from csi2q_jax.utils.paths import StoragePath

SWEEP_WINDOWS = (1, 10, 100)
# Keys of "expected" and of the test metrics in metrics.json, by heading.
_VALIDATION_KEYS = {"accuracy": "accuracy", "CCR": "ccr", "FAR": "far"}
_TEST_KEYS = {"accuracy": "accuracy", "CCR": "enrolled_named", "FAR": "far", "AUROC": "auroc"}
_METRIC_HEADINGS = {f"Validation {heading}": key for heading, key in _VALIDATION_KEYS.items()} | {
    f"Test {heading}": key for heading, key in _TEST_KEYS.items()
}


class SweepRun(NamedTuple):
    """One run of a sweep.

    Attributes:
        values: The value of each swept setting except the seed, by name.
        seed: The run's seed.
        workdir: The run's directory, whose model/ `Fingerprinter.load` opens.
        metrics: The content of its metrics.json; empty if the run failed.
        error: Why the run failed; empty if it did not.
    """

    values: dict[str, Any]
    seed: int
    workdir: StoragePath
    metrics: dict[str, Any]
    error: str = ""


def summarize_sweep(runs: Sequence[SweepRun], window: int) -> tuple[Table, list[str]]:
    """Averages the metrics of each combination over its seeds.

    Args:
        runs: The runs, in the order of the rows.
        window: The metrics' window length, which is one of `SWEEP_WINDOWS`.

    Returns:
        The table, and notes on how to read it. The rows are not ranked.
    """
    groups: dict[str, list[SweepRun]] = {}
    for run in runs:
        groups.setdefault(format_values(run.values), []).append(run)
    rows = []
    for group in groups.values():
        metrics = [_select_metrics(run, window) for run in group if not run.error]
        cells = [
            _summarize_values(key, [row[index] for row in metrics])
            for index, key in enumerate(_METRIC_HEADINGS.values())
        ]
        rows.append([*map(format_value, group[0].values.values()), len(metrics), *cells])
    caption = (
        f"Mean ± standard deviation over seeds, in windows of {format_window_length(window)}. CCR "
        "is the correct classification rate, and FAR the false acceptance rate."
    )
    columns = [*runs[0].values, "Seeds", *_METRIC_HEADINGS]
    return Table("sweep", "Combinations", columns, rows, caption), _list_notes(runs, window)


def write_sweep_report(
    output_directory: StoragePath,
    runs: Sequence[SweepRun],
    window: int,
    settings: Mapping[str, object],
) -> StoragePath:
    """Writes report.html, and its tables as tables/sweep.* and tables/runs.*.

    Args:
        output_directory: The sweep's workdir.
        runs: The runs.
        window: The metrics' window length.
        settings: The settings that all runs share.

    Returns:
        The path of report.html.
    """
    summary, notes = summarize_sweep(runs, window)
    rows = [
        [
            *map(format_value, run.values.values()),
            Number(run.seed, str(run.seed)),
            *map(make_score_cell, _METRIC_HEADINGS.values(), _select_metrics(run, window)),
            f"runs/{run.workdir.name}",
        ]
        for run in runs
    ]
    columns = [*runs[0].values, "Seed", *_METRIC_HEADINGS, "Workdir"]
    sections = [summary, Table("runs", "Runs", columns, rows)]
    return write_report(output_directory, "Sweep", notes, sections, settings)


def _has_validation(run: SweepRun) -> bool:
    return not run.error and run.metrics["split"]["validation_frames"] > 0


def _get_test_scores(run: SweepRun, window: int) -> dict[str, Any]:
    return run.metrics if window == 1 else run.metrics.get("windows", {}).get(str(window), {})


def _select_metrics(run: SweepRun, window: int) -> list[float | None]:
    # Without validation frames, a model's expectations come from its training frames.
    expected = run.metrics["expected"][str(window)] if _has_validation(run) else {}
    test_scores = _get_test_scores(run, window)
    return [
        *map(expected.get, _VALIDATION_KEYS.values()),
        *map(test_scores.get, _TEST_KEYS.values()),
    ]


def _summarize_values(key: str, seed_values: Sequence[float | None]) -> Number:
    values = [value for value in seed_values if value is not None]
    mean = statistics.fmean(values) if values else None
    deviation = statistics.stdev(values) if len(values) > 1 else None
    return make_mean_cell({key: {"mean": mean, "standard_deviation": deviation}}, key)


def _list_notes(runs: Sequence[SweepRun], window: int) -> list[str]:
    finished = [run for run in runs if not run.error]
    notes = [
        "Choose settings by the validation columns, which are each model's expected rates from "
        "held-out training data. The test metrics of a row that is chosen for them are optimistic."
    ]
    if not all(map(_has_validation, finished)):
        notes.append(
            "Runs without validation frames have no validation metrics. Set "
            "openmax.validation_fraction above 0 to choose among them."
        )
    if any(x.metrics["frames"] and not _get_test_scores(x, window).get("frames") for x in finished):
        notes.append(f"No test capture fills a window of {window} frames. Choose a shorter window.")
    if any(name.startswith(("data.", "simulator.")) for name in runs[0].values):
        notes.append("A data setting is swept, so the rows may be measured on different frames.")
    if any(run.metrics["simulated"] for run in finished):
        notes.append("The devices are simulated, so the metrics do not apply to real devices.")
    notes += dict.fromkeys(note for run in runs for note in run.metrics.get("notes", ()))
    return notes + [f"Failed: {run.workdir.name}: {run.error}" for run in runs if run.error]
