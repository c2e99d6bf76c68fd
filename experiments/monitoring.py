"""`watch` on long streams, with several receivers, and on randomized addresses."""

import collections
import math
import re
from collections.abc import Iterable, Sequence

import numpy as np

from csi2q_jax import Fingerprinter
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict
from experiments.framework import Context, Findings, Spread, Table, experiment
from experiments.tasks.replay import Trial, replay_trials

DETECTION_FRAME_COUNTS = (16, 32, 64, 128, 200)
_MAX_TAKEOVER_TRIALS, _FRAMES_BEFORE_TAKEOVER = 60, 1000
_RECEIVER_PATTERN = re.compile(r"receiver\d+")


@experiment
def monitoring(context: Context) -> Findings:
    """False alerts per frame, frames to detection, fusion, and randomized addresses."""
    test = context.load_task(preset="default", open_set=True).test
    models = [run.model for run in context.train(preset="default", open_set=True)]
    counts = [count_false_alerts(model, test) for model in models]
    alert_count, frame_count = np.sum(counts, 0).tolist()
    stream_rows = [[str(seed), *map(str, row)] for seed, row in enumerate(counts)]
    tables = [
        Table(
            "false_alerts",
            "False alerts",
            ["Run", "Alerts", "Frames"],
            stream_rows,
            "Each enrolled device sends all its test captures in a row.",
        ),
        Table(
            "detection",
            "Impostors detected within a number of frames",
            ["Transmitter", *map(str, DETECTION_FRAME_COUNTS)],
            _tabulate_seeds(measure_detection(model, test) for model in models),
            "Each test capture spoofs every other enrolled device. In a takeover, it follows up to "
            f"{_FRAMES_BEFORE_TAKEOVER:,} frames of the genuine device.",
        ),
        Table(
            "randomized",
            "Captures under an address that is not enrolled",
            ["Outcome", "Rate"],
            _tabulate_seeds(measure_recognition(model, test) for model in models),
            "A capture counts if any of its verdicts has the reason `recognized`.",
        ),
    ]
    if rows := _tabulate_seeds(measure_fusion(model, test) for model in models):
        caption = (
            "The receivers of one transmitter on one channel are replayed alone and together. An "
            "unknown device claims the identity that it resembles most."
        )
        tables.append(Table("fusion", "Fusion", ["Error", "One receiver", "Fused"], rows, caption))
    return Findings(f"{frame_count:,} genuine frames raise {alert_count} alerts.", tables)


def count_false_alerts(model: Fingerprinter, test: Frames) -> tuple[int, int]:
    """Returns the number of alerts on the genuine frames of `test`, and the number of frames."""
    streams = {x: np.flatnonzero(test.device == x) for x in model.devices if x in test.names}
    verdicts = replay_trials(model, test, [Trial(name, [rows]) for name, rows in streams.items()])
    return sum(x[-1].alerts for x in verdicts), sum(map(len, streams.values()))


def measure_detection(model: Fingerprinter, test: Frames) -> dict[str, list[float]]:
    """Measures the distribution of the number of frames before an alert.

    Args:
        model: The trained model.
        test: Labeled frames of enrolled and unknown devices.

    Returns:
        By kind of impostor, the fraction that is detected within each of `DETECTION_FRAME_COUNTS`.
    """
    captures = [rows[: DETECTION_FRAME_COUNTS[-1]] for rows in _list_captures(test)]
    pairs = [(x, rows) for x in model.devices for rows in captures if test.device[rows[0]] != x]
    pairs = [pairs[index] for index in np.random.default_rng(0).permutation(len(pairs))]
    rates = {}
    for name, is_enrolled in ("Unknown impostor", False), ("Enrolled impostor", True):
        selected = [x for x in pairs if (test.device[x[1][0]] in model.devices) == is_enrolled]
        for suffix, prefix_length in ("", 0), (", takeover", _FRAMES_BEFORE_TAKEOVER):
            prefixes = {x: np.flatnonzero(test.device == x)[:prefix_length] for x in model.devices}
            trials = [
                Trial(claimed, [np.concatenate([prefixes[claimed], rows])])
                for claimed, rows in selected[: _MAX_TAKEOVER_TRIALS * (1 if prefix_length else 3)]
            ]
            delays = np.array(
                [
                    _find_first_alert(verdicts) - len(prefixes[trial.claimed_device or ""])
                    for trial, verdicts in zip(
                        trials, replay_trials(model, test, trials), strict=True
                    )
                ]
            )
            # An alert before the takeover is a false one, and leaves nothing to measure.
            if len(delays := delays[delays > 0]):
                rates[name + suffix] = [float(np.mean(delays <= x)) for x in DETECTION_FRAME_COUNTS]
    return rates


def measure_recognition(model: Fingerprinter, test: Frames) -> dict[str, list[float]]:
    """Returns how often a capture of `test` is recognized under an address that is not enrolled."""
    captures, outcomes = _list_captures(test), collections.defaultdict(list)
    verdicts = replay_trials(model, test, [Trial(None, [rows]) for rows in captures])
    for rows, events in zip(captures, verdicts, strict=True):
        device = test.device[rows[0]]
        matches = {x.looks_like for x in events if x.reason == "recognized"}
        if device in model.devices:
            outcomes["Enrolled device recognized"].append(device in matches)
            outcomes["Enrolled device taken for another"].append(bool(matches - {device}))
        else:
            outcomes["Unknown device taken for an enrolled one"].append(bool(matches))
    return {name: [float(np.mean(flags))] for name, flags in sorted(outcomes.items())}


def measure_fusion(model: Fingerprinter, test: Frames) -> dict[str, list[float]]:
    """Compares single receivers with their fusion, at the same number of frames per receiver.

    Args:
        model: The trained model.
        test: Labeled frames. Captures whose names differ only in `receiver<number>` are fused.

    Returns:
        By kind of error, its rate with one receiver and with all; empty without such captures.
    """
    groups = collections.defaultdict(list)
    for rows in _list_captures(test):
        groups[test.device[rows[0]], _RECEIVER_PATTERN.sub("", test.capture[rows[0]])].append(rows)
    fused = [
        Trial(_choose_claim(model, test, np.concatenate(streams)), streams)
        for streams in groups.values()
        if len(streams) > 1
    ]
    single = [Trial(x.claimed_device, [rows]) for x in fused for rows in x.streams]
    columns = [_measure_errors(model, test, trials) for trials in (single, fused)]
    return {name: [column[name] for column in columns] for name in columns[0]}


def _measure_errors(
    model: Fingerprinter, test: Frames, trials: Sequence[Trial]
) -> dict[str, float]:
    errors = collections.defaultdict(list)
    for trial, events in zip(trials, replay_trials(model, test, trials), strict=True):
        device, verdicts = test.device[trial.streams[0][0]], [x.verdict for x in events]
        if device == trial.claimed_device:
            errors["Genuine device not verified"].append(verdicts[-1] != GENUINE)
            errors["Genuine device with another best match"].append(
                events[-1].nearest_device != device
            )
            errors["False alert"].append(IMPOSTOR in verdicts)
        else:
            errors["Impostor verified"].append(GENUINE in verdicts)
            errors["Impostor without an alert"].append(IMPOSTOR not in verdicts)
    return {name: float(np.mean(flags)) for name, flags in errors.items()}


def _choose_claim(model: Fingerprinter, test: Frames, rows: np.ndarray) -> str:
    if (device := str(test.device[rows[0]])) in model.devices:
        return device
    matches = model.identify(test.samples[rows]).best_match.tolist()
    return collections.Counter(filter(None, matches)).most_common(1)[0][0]


def _list_captures(test: Frames) -> list[np.ndarray]:
    return group_indices(encode_streams(test))


def _find_first_alert(verdicts: Sequence[Verdict]) -> float:
    return next((x.frames for x in verdicts if x.verdict == IMPOSTOR), math.inf)


def _tabulate_seeds(seed_rates: Iterable[dict[str, list[float]]]) -> list[list[str | Spread]]:
    rows = collections.defaultdict(list)
    for rates in seed_rates:
        for name, values in rates.items():
            rows[name].append(values)
    return [[name, *map(Spread.from_values, zip(*x, strict=True))] for name, x in rows.items()]
