"""The detection of MAC spoofing, and enrollment without training."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax import Fingerprinter, InputError, enrol
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.evaluation.metrics import Outcome, compute_outcomes
from csi2q_jax.inference.identification import RESERVED_NAMES
from csi2q_jax.reporting.labels import format_window_length
from csi2q_jax.utils.grouping import group_indices
from experiments.framework import Context, Findings, NotApplicableError, Spread, Table, experiment
from experiments.tasks.replay import Trial, replay_trials
from experiments.tasks.scoring import WINDOW_LENGTHS, convert_to_capture

_MAX_DETECTION_FRAMES = 50
_MAX_IMPOSTOR_TRIALS, _MAX_ENROLLMENT_TRIALS = 200, 10


class AlertRate(NamedTuple):
    """The fraction of trials that raised an alert, and the number of trials."""

    fraction: float
    trial_count: int


@experiment
def impostors(context: Context) -> Findings:
    """The alert rate of `watch` on impostor and genuine trials."""
    test = context.load_task(preset="default", open_set=True).test
    runs = context.train(preset="default", open_set=True)
    seed_rates = [measure_alert_rates(run.model, test) for run in runs]
    rows = [
        [name, rate.trial_count, Spread.from_values(rates[name].fraction for rates in seed_rates)]
        for name, rate in seed_rates[0].items()
    ]
    caption = (
        "In an impostor trial a test capture spoofs an enrolled device's MAC address, and must be "
        f"detected within {_MAX_DETECTION_FRAMES} frames from that address. An interleaved "
        "impostor sends every fourth of them, and the genuine device the others. Genuine trials "
        "run to the end of their captures."
    )
    listing = "; ".join(f"{name.lower()}: {fraction}" for name, _, fraction in rows)
    return Findings(
        f"the alert rates are {listing}.",
        [Table("alerts", "Alerts", ["Transmitter", "Trials", "Alert rate"], rows, caption)],
    )


@experiment
def enrolment(context: Context) -> Findings:
    """Enrollment of an unknown device from two captures, without training."""
    test = context.load_task(preset="default", open_set=True).test
    runs = context.train(preset="default", open_set=True)
    seed_rates = [measure_enrollment_rates(run.model, test) for run in runs]
    cells = {
        name: [*map(Spread.from_values, zip(*(rates[name] for rates in seed_rates), strict=True))]
        for name in seed_rates[0]
    }
    caption = (
        f"Up to {_MAX_ENROLLMENT_TRIALS} trials each enroll an unknown device from two of its test "
        "captures, and test on its others. The frames of a device with fewer than three captures "
        "are split into five parts. FAR is measured on the remaining unknown devices, so it needs "
        "two or more. Each device has the same weight."
    )
    rows = [[name, *values] for name, values in cells.items()]
    columns = ["Metric", *map(format_window_length, WINDOW_LENGTHS)]
    at_ten = {name: values[WINDOW_LENGTHS.index(10)] for name, values in cells.items()}
    return Findings(
        f"at 10 frames, the new enrollee has a CCR of {at_ten['CCR, new enrollee']}. That of the "
        f"other devices goes from {at_ten['CCR, others, before']} to "
        f"{at_ten['CCR, others, after']}.",
        [Table("rates", "Rates before and after enrollment", columns, rows, caption)],
    )


def measure_alert_rates(model: Fingerprinter, test: Frames) -> dict[str, AlertRate]:
    """Replays test captures under the MAC addresses of enrolled devices.

    Args:
        model: The trained model.
        test: Labeled frames of enrolled and unknown devices.

    Returns:
        The alert rate of each kind of trial that `test` allows.
    """
    captures = group_indices(encode_streams(test))
    device_captures = {
        name: [rows for rows in captures if test.device[rows[0]] == name] for name in test.names
    }
    tested_devices = [name for name in model.devices if name in device_captures]

    def extend_capture(capture: np.ndarray) -> np.ndarray:
        """A short capture continues with its device's other captures."""
        others = [rows for rows in device_captures[test.device[capture[0]]] if rows is not capture]
        return np.concatenate([capture, *others])[:_MAX_DETECTION_FRAMES]

    def iter_trials(is_enrolled: bool, is_interleaved: bool) -> Iterator[tuple[str, np.ndarray]]:
        claimed_devices = tested_devices if is_interleaved else model.devices
        for claimed, capture in itertools.product(claimed_devices, captures):
            transmitter = test.device[capture[0]]
            if transmitter == claimed or (transmitter in model.devices) != is_enrolled:
                continue
            if is_interleaved:
                for genuine in device_captures[claimed]:
                    yield (
                        claimed,
                        _interleave_rows(extend_capture(genuine), extend_capture(capture)),
                    )
            else:
                yield claimed, extend_capture(capture)

    trials = {
        impostor + suffix: _sample_trials(
            list(iter_trials(is_enrolled, is_interleaved)), _MAX_IMPOSTOR_TRIALS
        )
        for impostor, is_enrolled in (("Unknown impostor", False), ("Enrolled impostor", True))
        for suffix, is_interleaved in (("", False), (", interleaved", True))
    }
    trials["Genuine"] = [(name, rows) for name in tested_devices for rows in device_captures[name]]
    trials["Genuine, across captures"] = [
        (name, np.concatenate(device_captures[name])) for name in tested_devices
    ]
    return {name: _measure_alert_rate(model, test, x) for name, x in trials.items() if x}


def measure_enrollment_rates(model: Fingerprinter, test: Frames) -> dict[str, Sequence[float]]:
    """Enrolls unknown devices, one per trial.

    Args:
        model: The trained model.
        test: Labeled frames of enrolled and unknown devices.

    Returns:
        By row label, the CCR or the FAR at each of `WINDOW_LENGTHS`; NaN without windows.

    Raises:
        NotApplicableError: `enrol` rejects a device's captures.
    """
    trials = []
    for name in sorted(set(test.names) - set(model.devices)):
        frames = test[test.device == name]
        parts = group_indices(encode_streams(frames))
        parts = parts if len(parts) > 2 else np.array_split(np.arange(len(frames)), 5)
        trials += [(name, frames, pair) for pair in itertools.combinations(parts, 2)]
    rates: dict[str, list[list[float]]] = collections.defaultdict(list)
    outcomes_before = compute_outcomes(model, test, WINDOW_LENGTHS)
    for name, frames, pair in _sample_trials(trials, _MAX_ENROLLMENT_TRIALS):
        try:
            extended = enrol(model, name, [convert_to_capture(frames[rows]) for rows in pair]).model
        except InputError as error:
            raise NotApplicableError(f"enrollment fails: {str(error).rstrip('.')}") from None
        held_out = frames[np.delete(np.arange(len(frames)), np.concatenate(pair))]
        outcomes = compute_outcomes(
            extended, concatenate([test[test.device != name], held_out]), WINDOW_LENGTHS
        )
        unknown = sorted(set(test.names) - set(extended.devices))
        for label, (results, devices) in {
            "CCR, new enrollee": (outcomes, [name]),
            "CCR, others, before": (outcomes_before, model.devices),
            "CCR, others, after": (outcomes, model.devices),
            "FAR, before": (outcomes_before, unknown),
            "FAR, after": (outcomes, unknown),
        }.items():
            rates[label].append([_measure_acceptance(x, devices, "CCR" in label) for x in results])
    worst_trials = {
        "CCR, new enrollee, worst trial": np.min(rates["CCR, new enrollee"], 0),
        "CCR, others, worst trial": np.min(rates["CCR, others, after"], 0),
    }
    means = {label: np.mean(values, 0) for label, values in rates.items()}
    return {label: values.tolist() for label, values in (means | worst_trials).items()}


def _interleave_rows(genuine: np.ndarray, impostor: np.ndarray) -> np.ndarray:
    """Every fourth row is the impostor's."""
    count = min(len(genuine) // 3, len(impostor))
    groups = np.column_stack([genuine[: 3 * count].reshape(count, 3), impostor[:count]])
    return groups.ravel()[:_MAX_DETECTION_FRAMES]


def _measure_alert_rate(
    model: Fingerprinter, test: Frames, trials: Sequence[tuple[str, np.ndarray]]
) -> AlertRate:
    verdicts = replay_trials(model, test, [Trial(claimed, [rows]) for claimed, rows in trials])
    return AlertRate(sum(x[-1].alerts > 0 for x in verdicts) / len(trials), len(trials))


def _measure_acceptance(outcome: Outcome, devices: Sequence[str], require_correct: bool) -> float:
    """Returns the mean over `devices` of the fraction of windows that get an enrolled label."""
    labels, predicted = outcome.labels, outcome.predictions.device
    flags = predicted == labels if require_correct else ~np.isin(predicted, RESERVED_NAMES)
    rates = [flags[labels == device].mean() for device in devices if device in labels]
    return float(np.mean(rates)) if rates else np.nan


def _sample_trials[Item](trials: list[Item], max_count: int) -> list[Item]:
    return [trials[i] for i in np.random.default_rng(0).permutation(len(trials))[:max_count]]
