"""The paper and default presets under other splits, noise, window lengths and amounts of data."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.evaluation.metrics import compute_outcomes, summarize_outcome
from csi2q_jax.pipeline import Run
from csi2q_jax.reporting.figures import plot_lines
from csi2q_jax.utils.grouping import encode_labels
from experiments.framework import (
    Context,
    Findings,
    NotApplicableError,
    ReportFigure,
    Spread,
    Table,
    experiment,
    format_difference,
    spread,
)
from experiments.variants import PRESET_LABELS

_SNRS_DB = (40, 30, 20, 10)
_WINDOW_LENGTHS = (1, 2, 5, 10, 20, 50, 100)
_FRAME_COUNTS = (30, 100, 1000)


@experiment
def splits(context: Context) -> Findings:
    """The paper's random split against held-out captures."""
    capture_split = {"data.split": "captures"}
    task = context.load_task(capture_split)
    random_split: dict[str, object] = {"data.split": "random"}
    if context.load_config().data.split != "random":
        test_count = np.isin(task.test.device, task.enrolled.names).sum()
        random_split["data.test_fraction"] = min(
            test_count / (test_count + len(task.enrolled)), 0.9
        )
    rows, differences = [], []
    for preset, label in PRESET_LABELS.items():
        runs = context.compare({"captures": capture_split, "random": random_split}, preset)
        held_out, random = (spread(seed_runs, "accuracy") for seed_runs in runs.values())
        rows.append([label, random, held_out, task.test_split])
        differences.append(f"{format_difference(random, held_out)} for the {preset} preset")
    columns = ["Preset", "Random split", "Held out", "Held-out test set"]
    caption = "The random split pools all captures, and tests on the same fraction of the frames."
    return Findings(
        f"a random split changes accuracy by {' and '.join(differences)}.",
        [Table("splits", "Closed-set accuracy", columns, rows, caption)],
    )


@experiment
def noise(context: Context) -> Findings:
    """Accuracy with noise added to the test frames."""
    test = context.load_task().test
    test_sets = {"None": test} | {f"{snr} dB": add_noise(test, snr) for snr in _SNRS_DB}
    accuracy = {}
    for preset, label in PRESET_LABELS.items():
        runs = context.train(preset=preset)
        accuracy[label] = [_measure_accuracy(runs, frames, [1])[0] for frames in test_sets.values()]
    caption = (
        "White noise at this SNR is added to each frame's own noise. The models are trained "
        "without it. A frame that jitter correction drops counts as an error."
    )
    return _summarize_curves("Added noise", list(test_sets), accuracy, caption)


@experiment
def windows(context: Context) -> Findings:
    """Accuracy against the window length."""
    task = context.load_task()
    test = task.test[np.isin(task.test.device, task.enrolled.names)]
    median_capture_length = np.median(np.bincount(encode_streams(test)))
    lengths = [length for length in _WINDOW_LENGTHS if length <= median_capture_length]
    if len(lengths) < 2:
        raise NotApplicableError("its test captures are too short to pool")
    accuracy = {
        label: _measure_accuracy(context.train(preset=preset), test, lengths)
        for preset, label in PRESET_LABELS.items()
    }
    caption = "A window holds one device's consecutive test frames within one capture."
    return _summarize_curves("Window length", lengths, accuracy, caption)


@experiment
def training_frames(context: Context) -> Findings:
    """Accuracy against the number of training frames."""
    max_count = np.bincount(encode_labels(context.load_task().enrolled.device)).max()
    variants = {str(n): {"data.max_frames": n} for n in _FRAME_COUNTS if n < max_count}
    if not variants:
        raise NotApplicableError("it has too few frames to subsample")
    variants["All"] = {}
    accuracy = {
        label: [spread(runs, "accuracy") for runs in context.compare(variants, preset).values()]
        for preset, label in PRESET_LABELS.items()
    }
    caption = "The frames are evenly spaced over each device's captures."
    return _summarize_curves("Frames per device", list(variants), accuracy, caption)


def add_noise(frames: Frames, snr_db: float) -> Frames:
    """Adds complex white Gaussian noise with a fixed seed.

    Args:
        frames: The frames. An absent antenna stays zero.
        snr_db: A frame's mean power over its antennas, relative to the noise power of each.

    Returns:
        The noisy frames.
    """
    samples = frames.samples
    is_present = samples.any(-1, keepdims=True)
    power = np.square(np.abs(samples), dtype=float).mean(-1, keepdims=True).sum(1, keepdims=True)
    power /= np.maximum(is_present.sum(1, keepdims=True), 1)
    draws = np.random.default_rng(0).standard_normal((*samples.shape, 2)).view(complex)[..., 0]
    noisy = samples + is_present * draws * np.sqrt(power * 10 ** (-snr_db / 10) / 2)
    return dataclasses.replace(frames, samples=noisy.astype(np.complex64))


def _measure_accuracy(runs: Sequence[Run], test: Frames, lengths: Sequence[int]) -> list[Spread]:
    """Returns the accuracy at each window length."""
    rows = [
        [
            summarize_outcome(outcome, run.model.devices)["accuracy"]
            for outcome in compute_outcomes(run.model, test, lengths)
        ]
        for run in runs
    ]
    return [Spread.from_values(column) for column in zip(*rows, strict=True)]


def _summarize_curves(
    axis_label: str,
    x: Sequence[int] | Sequence[str],
    accuracy: Mapping[str, Sequence[Spread]],
    caption: str,
) -> Findings:
    ticks = [*map(str, x)]
    rows = list(zip(ticks, *accuracy.values(), strict=True))
    series = {label: [cell.values for cell in curve] for label, curve in accuracy.items()}
    figure = plot_lines(x, series, axis_label, "Accuracy", log_x=True, percent=True)
    ranges = [f"from {y[0]} to {y[-1]} for the {label.lower()}" for label, y in accuracy.items()]
    return Findings(
        f"with {axis_label.lower()} from {ticks[0].lower()} to {ticks[-1].replace('All', 'all')}, "
        f"accuracy goes {', and '.join(ranges)}.",
        [
            ReportFigure("accuracy", "Closed-set accuracy", figure, caption),
            Table("accuracy", "Closed-set accuracy", [axis_label, *accuracy], rows, caption),
        ],
    )
