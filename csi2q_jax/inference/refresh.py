"""Blending verified windows into a device's template, and measuring how far that moves it."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from csi2q_jax.datasets.frames import Frames, make_frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.inference.adaptation import update_means
from csi2q_jax.inference.enrollment import describe_confusable_devices
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.operating_point import record_change
from csi2q_jax.inference.training_frames import record_frames
from csi2q_jax.inference.transmitters import (
    Transmitter,
    group_transmitters,
    identify_windows,
    measure_transmitter,
)
from csi2q_jax.openset.scorer import WINDOW_LENGTHS, State
from csi2q_jax.utils.grouping import subsample_per_class

# The card recognizes a capture that has been used by this many of its frames.
_RECORDED_FRAME_COUNT = 4
# A warning is given if the distance to another template falls below this fraction of its value at
# enrollment.
_MIN_SEPARATION_FRACTION = 0.75
# The same if the fraction of another transmitter's windows that are accepted rises by this much.
_MAX_ACCEPTANCE_RISE = 0.15


class Refresh(NamedTuple):
    """The result of `refresh_device`.

    Distances between templates are Mahalanobis distances, under the covariance of a window of 100
    frames.

    Attributes:
        model: The new model.
        frames: Number of frames that were used.
        distance: How far the template moved.
        total_distance: How far all refreshes have moved it from the enrolled template.
        nearest_device: The other device with the nearest template, or None if there is no other.
        nearest_distance: The distance to that template, or None.
        notes: Warnings for the user.
    """

    model: Fingerprinter
    frames: int
    distance: float
    total_distance: float
    nearest_device: str | None
    nearest_distance: float | None
    notes: list[str]


def update_template(
    model: Fingerprinter, transmitters: Sequence[Transmitter], frames: Frames, others: Frames
) -> Refresh:
    """Moves one device's template toward windows that the caller has verified.

    Args:
        model: A model with the fingerprint scorer. It is not modified.
        transmitters: The verified windows, all labeled with one enrolled name.
        frames: All frames that were tested. The card records their captures, so that repeating a
            refresh cannot admit the rejected windows step by step.
        others: Any frames of other transmitters, on which to test the new template.

    Returns:
        The new model, with its distances and warnings.
    """
    name, updated = transmitters[0].label, update_means(model, transmitters)
    index, state = model.devices.index(name), updated.open_set.scorer
    means, basis = np.asarray(state["means"], float), np.asarray(state["basis"], float)
    step = means[index] - model.open_set.scorer["means"][index]
    # The card holds offsets per subcarrier, because adaptation rotates the basis.
    offsets = model.card.about.get("refresh_offsets", {})
    total = step + (np.array(offsets[name]) @ basis if name in offsets else 0)
    distance, total_distance = _compute_norms(state, np.stack([step, total])).tolist()

    samples = np.concatenate([transmitter.samples for transmitter in transmitters])
    change = (
        f"refreshed {name} from {len(samples):,} verified frames, which moved its template by "
        f"{distance:.1f} ({total_distance:.1f} since enrollment)"
    )
    offsets = offsets | {name: np.linalg.solve(basis.T, total).round(9).tolist()}
    recorded = frames[subsample_per_class(encode_streams(frames), _RECORDED_FRAME_COUNT)]
    card = dataclasses.replace(
        model.card,
        frame_hashes=record_frames(recorded, model.card.frame_hashes),
        about=record_change(model, change) | {"refresh_offsets": offsets},
    )
    separations = _compute_norms(state, means - means[index])
    enrolled_separations = _compute_norms(state, means - (means[index] - total))
    neighbors = [other for other in np.argsort(separations).tolist() if other != index]
    notes = [
        f"{name} has moved toward {model.devices[other]}: the distance between their templates has "
        f"fallen from {enrolled_separations[other]:.1f} to {separations[other]:.1f}, so they are "
        f"more confusable. Make sure that {model.devices[other]} does not use its address."
        for other in neighbors
        if separations[other] < _MIN_SEPARATION_FRACTION * enrolled_separations[other]
    ]
    notes += _describe_confusable_devices(updated, name, samples, frames.receiver)
    notes += _describe_accepted_transmitters(model, updated, name, others)
    return Refresh(
        model=dataclasses.replace(updated, card=card),
        frames=len(samples),
        distance=distance,
        total_distance=total_distance,
        nearest_device=model.devices[neighbors[0]] if neighbors else None,
        nearest_distance=float(separations[neighbors[0]]) if neighbors else None,
        notes=notes,
    )


def _compute_norms(
    state: State, differences: Float[np.ndarray, "rows 104"]
) -> Float[np.ndarray, " rows"]:
    information = WINDOW_LENGTHS[-1] * state["constants"]["low_information"]
    return np.sqrt(np.sum(differences**2 / (1 + state["noise_variances"] / information), -1))


def _describe_confusable_devices(
    model: Fingerprinter, name: str, samples: np.ndarray, receiver: str
) -> list[str]:
    labels = np.full(len(samples), name)
    frames, features = (
        make_frames(samples, labels, labels, receiver),
        model.extract_features(samples),
    )
    return [*describe_confusable_devices(model, name, frames, features).values()]


def _describe_accepted_transmitters(
    model: Fingerprinter, updated: Fingerprinter, name: str, others: Frames
) -> list[str]:
    notes = []
    for transmitter in group_transmitters(model, others) if len(others) else ():
        statistics = measure_transmitter(model, transmitter).statistics
        before, after = (
            np.mean(identify_windows(x, statistics).device == name) for x in (model, updated)
        )
        if after - before >= _MAX_ACCEPTANCE_RISE:
            notes.append(
                f"{name} has become confusable with the transmitter {transmitter.name}: "
                f"{after:.0%} of its windows are accepted as {name}'s, up from {before:.0%}. If it "
                "is another device, enroll it, or keep the old model."
            )
    return notes
