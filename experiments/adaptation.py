"""Adaptation to each test receiver, scored on frames that the adaptation has not seen."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterator

import numpy as np

from csi2q_jax import Fingerprinter, InputError
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.evaluation.metrics import compute_outcomes, summarize_outcome
from csi2q_jax.inference.adaptation import adapt
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.inference.transmitters import UNLABELED
from csi2q_jax.utils.grouping import group_indices
from experiments.framework import Context, Findings, NotApplicableError, Spread, Table, experiment

_RECEIVER_PATTERN = re.compile(r".*(receiver[-_]?[^\W_]+)", re.IGNORECASE)
_MAX_WINDOW_LENGTH = 100
_METRIC_LABELS = {"error": "Error", "enrolled_named": "CCR", "far": "FAR", "auroc": "AUROC"}
_ALL_RECEIVERS = "All"
_CAPTION = (
    "Each model is adapted on one half of every capture of a receiver and scored on the other "
    "half, in both orders. The adaptation captures include the unknown devices. With spoofed "
    "labels, each unknown device replaces the enrolled device that it resembles most. Error is "
    "closed-set, and a refused adaptation is scored with the original model."
)

type _Metrics = dict[str, float]


@experiment
def adaptation(context: Context) -> Findings:
    """Adaptation to each test receiver, with and without labels."""
    context.protocol.require_input("raw CSI")
    task = context.load_task(preset="default", open_set=True)
    receivers = _parse_receivers(task.test)
    if len({*receivers, *_parse_receivers(task.enrolled)} - {""}) < 2 or not any(receivers):
        raise NotApplicableError("its capture names show no second receiver, as in receiver07.npz")
    parts = {x: task.test[receivers == x] for x in sorted(set(receivers) - {""})}
    length = int(
        np.clip(np.median(np.bincount(encode_streams(task.test))) // 2, 2, _MAX_WINDOW_LENGTH)
    )
    results = [
        {name: measure_adaptation(run.model, frames, length) for name, frames in parts.items()}
        for run in context.train(preset="default", open_set=True)
    ]

    def summarize(names: list[str], variant: str) -> dict[str, Spread]:
        means = [_average([x for name in names for x in seed[name][variant]]) for seed in results]
        return {x: Spread.from_values([m[x] for m in means], x != "auroc") for x in means[0]}

    groups = {name: [name] for name in parts} | {_ALL_RECEIVERS: [*parts]}
    cells = {(k, x): summarize(names, x) for k, names in groups.items() for x in _VARIANTS}
    labels = [*_METRIC_LABELS.values(), "Refused"]
    rows = [[*key, *row.values()] for key, row in cells.items()]
    errors = "; ".join(f"{x}: {cells[_ALL_RECEIVERS, x]['error']}" for x in _VARIANTS)
    return Findings(
        f"closed-set error at {length} frames, by adaptation: {errors}.",
        [Table("adaptation", "Adaptation", ["Receiver", "Adaptation", *labels], rows, _CAPTION)],
    )


def measure_adaptation(
    model: Fingerprinter, frames: Frames, length: int
) -> dict[str, list[_Metrics]]:
    """Adapts on each half of one receiver's captures, and scores the other half.

    Args:
        model: The model to adapt.
        frames: The receiver's labeled frames, which may include unknown devices.
        length: The window length.

    Returns:
        By the kind of adaptation, each half's "error", "enrolled_named", "far" and "auroc", and
        whether the adaptation was "refused".
    """
    results, frames = collections.defaultdict(list), check_frames(model.card, frames)
    for adaptation_frames, scored_frames in _split_captures(frames):
        for variant, relabel in _VARIANTS.items():
            adapted, is_refused = model, False
            try:
                adapted = (
                    adapt(model, relabel(model, adaptation_frames)).model if relabel else model
                )
            except InputError:
                is_refused = True
            (outcome,) = compute_outcomes(adapted, scored_frames, [length])
            scores = summarize_outcome(outcome, model.devices)
            scores = {k: np.nan if v is None else v for k, v in scores.items()}
            scores["error"] = 1 - scores["accuracy"]
            results[variant].append(
                {x: scores[x] for x in _METRIC_LABELS} | {"refused": is_refused}
            )
    return dict(results)


def _parse_receivers(frames: Frames) -> np.ndarray:
    """Returns the receiver in each frame's capture name, or the empty string."""
    receivers = np.full(len(frames), "", object)
    for name, rows in frames.group_rows_by_capture().items():
        if match := _RECEIVER_PATTERN.match(name):
            receivers[rows] = match[1]
    return receivers


def _split_captures(frames: Frames) -> Iterator[tuple[Frames, Frames]]:
    is_early = np.zeros(len(frames), bool)
    for rows in group_indices(encode_streams(frames)):
        is_early[rows[: len(rows) // 2]] = True
    yield frames[is_early], frames[~is_early]
    yield frames[~is_early], frames[is_early]


def _average(halves: list[_Metrics]) -> _Metrics:
    return {name: float(np.mean([half[name] for half in halves])) for name in halves[0]}


def _remove_labels(model: Fingerprinter, frames: Frames) -> Frames:
    return dataclasses.replace(frames, device=np.full(len(frames), UNLABELED))


def _spoof_labels(model: Fingerprinter, frames: Frames) -> Frames:
    claims = {}
    for name in set(frames.names) - set(model.devices):
        samples = frames.samples[frames.device == name]
        claims[name] = model.identify(samples, len(samples)).best_match[0]
    frames = frames[~np.isin(frames.device, [*claims.values()])]
    return dataclasses.replace(frames, device=np.array([claims.get(x, x) for x in frames.device]))


_VARIANTS: dict[str, Callable[[Fingerprinter, Frames], Frames] | None] = {
    "None": None,
    "Without labels": _remove_labels,
    "With labels": lambda _, frames: frames,
    "With spoofed labels": _spoof_labels,
}
