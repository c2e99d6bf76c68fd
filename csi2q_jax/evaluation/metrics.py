"""Closed-set and open-set metrics."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.datasets.frames import Frames, select_strongest_antenna
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.errors import InputError
from csi2q_jax.evaluation.curves import compute_det_curve, compute_frr_at_far
from csi2q_jax.evaluation.rates import Trials, estimate_intervals, estimate_metrics
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import (
    RESERVED_NAMES,
    UNUSABLE,
    Identification,
    concatenate_identifications,
)
from csi2q_jax.inference.pooling import Windows, concatenate_windows, pool_windows
from csi2q_jax.utils.batching import split_into_chunks, take_rows
from csi2q_jax.utils.grouping import encode_labels, factorize_labels

type Scores = dict[str, Any]

DEFAULT_FARS = (0.1, 0.01)
"""The false acceptance rates at which the true acceptance rate is computed."""
_DET_FARS = (
    *(0, 0.001, 0.002, 0.005, 0.01, 0.02, 0.03, 0.05, 0.07, 0.1, 0.15, 0.2),
    *(0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99, 1),
)


class Outcome(NamedTuple):
    """True device names and predictions, of frames or of complete windows."""

    labels: Shaped[np.ndarray, " rows"]
    predictions: Identification


def evaluate(
    model: Fingerprinter,
    frames: Frames,
    windows: Sequence[int] = (10, 100),
    *,
    false_acceptance_rates: Sequence[float] = DEFAULT_FARS,
    any_receiver: bool = False,
    component_order: ComponentOrder = "unknown",
) -> Scores:
    """Computes the metrics of a model on labeled frames.

    A device that is not enrolled counts as unknown, and an unusable frame as an error.

    Args:
        model: The trained model.
        frames: The test frames, as from `load_folder`.
        windows: Window lengths to evaluate besides single frames.
        false_acceptance_rates: The fractions at which to compute the true acceptance rate.
        any_receiver: Accept frames that do not match the training conditions.
        component_order: The order of Nexmon captures that do not show theirs.

    Returns:
        The metrics of single frames, with their confidence intervals in "intervals", the DET curve
        in "det" and each device's metrics in "per_device". "windows" has the same for each window
        length that the captures can fill, and "one_antenna" for the strongest antenna.

    Raises:
        InputError: The frames are incompatible with the model, or a rate is not between 0 and 1.
    """
    frames = check_frames(model.card, frames, any_receiver, component_order)
    return evaluate_checked_frames(model, frames, windows, false_acceptance_rates)


def evaluate_checked_frames(
    model: Fingerprinter, frames: Frames, windows: Sequence[int], fars: Sequence[float]
) -> Scores:
    """Does the work of `evaluate` on `frames` that `check_frames` has returned."""
    if invalid := [rate for rate in fars if not 0 < rate < 1]:
        raise InputError(
            f"A false acceptance rate must be a fraction between 0 and 1, got {invalid[0]:g}."
        )
    streams = encode_streams(frames)

    def summarize(outcome: Outcome) -> Scores:
        captures = streams[outcome.predictions.frame]
        scores = summarize_outcome(outcome, model.devices, captures, fars)
        return scores | {"per_device": summarize_devices(outcome, model.devices)}

    single, *pooled = compute_outcomes(model, frames, (1, *windows))
    scores = summarize(single)
    scores["windows"] = {
        str(length): summarize(outcome)
        for length, outcome in zip(windows, pooled, strict=True)
        if len(outcome.labels)
    }
    if frames.samples.shape[1] > 1 and model.card.antennas == "all":
        strongest = dataclasses.replace(frames, samples=select_strongest_antenna(frames.samples))
        scores["one_antenna"] = summarize(compute_outcomes(model, strongest)[0])
    return scores


def compute_outcomes(
    model: Fingerprinter, frames: Frames, lengths: Sequence[int] = (1,)
) -> list[Outcome]:
    """Predicts every complete window of one device in one capture.

    Args:
        model: The trained model.
        frames: Labeled frames.
        lengths: The window lengths.

    Returns:
        One outcome per length. To save memory, `probabilities` keeps only its last column.
    """
    capture_ids = encode_streams(frames)
    predictions: list[list[Identification]] = [[] for _ in lengths]
    incomplete: list[list[Windows]] = [[] for _ in lengths]
    for chunk in split_into_chunks(len(frames), len(model.devices)):
        statistics = model.compute_statistics(frames.samples[chunk])
        rows = Windows(
            capture_ids[chunk], chunk, frames.time[chunk], np.ones(len(chunk), int), statistics
        )
        for index, length in enumerate(lengths):
            windows = rows
            if length > 1:
                windows = pool_windows(concatenate_windows(*incomplete[index], rows), length)
                incomplete[index] = [take_rows(windows, windows.length < length)]
                windows = take_rows(windows, windows.length == length)
            part = model.predict_windows(
                windows._replace(transmitter=frames.mac[windows.first_frame])
            )
            last_column = part.probabilities[:, -1:].copy()
            predictions[index].append(
                dataclasses.replace(
                    part, probabilities=last_column, unknown_score=last_column[:, 0]
                )
            )
    return [
        Outcome(frames.device[x.frame], x) for x in map(concatenate_identifications, predictions)
    ]


def summarize_outcome(
    outcome: Outcome,
    devices: Sequence[str],
    captures: Int[np.ndarray, " rows"] | None = None,
    fars: Sequence[float] = DEFAULT_FARS,
) -> Scores:
    """Computes the metrics of one window length.

    Args:
        outcome: Labels and predictions.
        devices: The enrolled devices.
        captures: The stream of each row, as from `encode_streams`. It is needed for "intervals".
        fars: The FARs at which to compute the true acceptance rate.

    Returns:
        The metrics. One that is undefined, such as the AUROC without unknown devices, is None.
    """
    labels, predictions = outcome
    names, device_indices = factorize_labels(labels)
    trials = Trials(
        captures=device_indices if captures is None else encode_labels(captures),
        devices=device_indices,
        matches=_find_indices(_get_closed_set_predictions(predictions), names),
        is_enrolled=np.isin(names, devices)[device_indices],
        is_accepted=~np.isin(predictions.device, RESERVED_NAMES),
        is_correct=predictions.device == labels,
        unknown_scores=predictions.unknown_score,
    )
    is_unknown, is_unusable = ~trials.is_enrolled, predictions.device == UNUSABLE
    scores = estimate_metrics(trials, fars)
    scores |= {
        "strangers_refused": None if scores["far"] is None else 1 - scores["far"],
        "enrolled_refused": scores["frr"],
        "frames": int(predictions.frames.sum()),
        "stranger_frames": int(predictions.frames[is_unknown].sum()),
        "frames_dropped": int(predictions.frames[is_unusable].sum()),
        "window_count": len(labels),
        "unknown_window_count": int(is_unknown.sum()),
        "unusable_window_count": int(is_unusable.sum()),
    }
    if captures is not None:
        scores["capture_count"] = len(np.unique(trials.captures))
        scores["intervals"] = estimate_intervals(trials, fars)
    return scores | {"det": None if scores["auroc"] is None else _sample_det_curve(trials)}


def summarize_devices(outcome: Outcome, devices: Sequence[str]) -> dict[str, Scores]:
    """Computes the metrics of each device in the test set.

    Args:
        outcome: Labels and predictions.
        devices: The enrolled devices.

    Returns:
        Metrics by device. Precision and F1 are closed-set metrics, over enrolled devices' rows.
    """
    labels, predictions = outcome
    names, indices = factorize_labels(labels)
    is_enrolled, counts = np.isin(names, devices), np.bincount(indices)
    is_rejected = np.isin(predictions.device, RESERVED_NAMES)
    matches = _find_indices(_get_closed_set_predictions(predictions), names)
    frame_counts, rejected_counts, correct_counts, named_counts = (
        np.bincount(indices, values)
        for values in (
            predictions.frames,
            is_rejected,
            matches == indices,
            predictions.device == labels,
        )
    )
    enrolled_matches = matches[is_enrolled[indices] & (matches >= 0)]
    predicted_counts = np.bincount(enrolled_matches, minlength=len(names))
    impostors = _find_worst_impostors(indices, matches, _find_indices(predictions.device, names))
    scores: dict[str, Scores] = {}
    for index, name in enumerate(names.tolist()):
        count, correct_count = counts[index], correct_counts[index]
        scores[name] = {
            "enrolled": bool(is_enrolled[index]),
            "frames": int(frame_counts[index]),
            "window_count": int(count),
            "refused": float(rejected_counts[index] / count),
        }
        if not is_enrolled[index]:
            continue
        scores[name] |= {
            "accuracy": float(correct_count / count),
            "precision": float(correct_count / (predicted_counts[index] or 1)),
            "f1": float(2 * correct_count / (count + predicted_counts[index])),
            "enrolled_named": float(named_counts[index] / count),
            "worst_impostor": None,
        }
        if index in impostors:
            acceptance_rate, match_rate, impostor = impostors[index]
            scores[name]["worst_impostor"] = {
                "device": str(names[impostor]),
                "enrolled": bool(is_enrolled[impostor]),
                "acceptance_rate": acceptance_rate,
                "match_rate": match_rate,
            }
    return scores


def _find_worst_impostors(
    devices: Int[np.ndarray, " rows"],
    matches: Int[np.ndarray, " rows"],
    accepted_as: Int[np.ndarray, " rows"],
) -> dict[int, tuple[float, float, int]]:
    """Returns the acceptance rate, the match rate and the index of each device's worst impostor.

    The match rate breaks ties, so a device that is never accepted wrongly still has its nearest.
    """
    row_counts = np.bincount(devices).tolist()
    accepted_counts, match_counts = (
        Counter(zip(x[mask].tolist(), devices[mask].tolist(), strict=True))
        for x in (accepted_as, matches)
        for mask in [(x >= 0) & (x != devices)]
    )
    worst: dict[int, tuple[float, float, int]] = {}
    for pair in accepted_counts | match_counts:
        target, impostor = pair
        count = row_counts[impostor]
        candidate = accepted_counts[pair] / count, match_counts[pair] / count, impostor
        worst[target] = max(worst.get(target, candidate), candidate)
    return worst


def _sample_det_curve(trials: Trials) -> dict[str, list[float]]:
    """All curves share their FARs, so that those of several runs can be averaged."""
    curve = compute_det_curve(trials.is_enrolled, trials.unknown_scores)
    return {
        "far": [*map(float, _DET_FARS)],
        "frr": [float(compute_frr_at_far(curve, far)) for far in _DET_FARS],
    }


def _find_indices(
    values: Shaped[np.ndarray, " rows"], sorted_names: Shaped[np.ndarray, " names"]
) -> Int[np.ndarray, " rows"]:
    """Returns -1 for a value that is not in `sorted_names`."""
    indices = np.minimum(np.searchsorted(sorted_names, values), len(sorted_names) - 1)
    return np.where(sorted_names[indices] == values, indices, -1)


def _get_closed_set_predictions(predictions: Identification) -> Shaped[np.ndarray, " rows"]:
    return np.where(predictions.device == UNUSABLE, UNUSABLE, predictions.best_match)
