"""Error rates before and after a refresh, from genuine frames and from an impostor's."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from csi2q_jax import Fingerprinter, InputError, enrol
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.watching.maintenance import refresh_device
from experiments.tasks.scoring import convert_to_capture

_WINDOW_LENGTH = 100
# The impostor sends the last frame of each period. The control has no impostor's frame.
_ATTACK_PERIODS = {"All": 1, "1 in 4": 4, "1 in 8": 8, "None": 10**9}


def measure_refresh(model: Fingerprinter, test: Frames) -> Iterator[str]:
    """Yields the rates on later captures, after each device is updated from its earlier ones."""
    halves = {x: _split_by_time(test[test.device == x]) for x in model.devices if x in test.names}
    unknown = [test[test.device == x] for x in test.names if x not in model.devices]
    refreshed, enrolled, distances = model, model, []
    for name, (earlier, _) in halves.items():
        with contextlib.suppress(InputError):
            result = refresh_device(refreshed, name, earlier)
            refreshed, distances = result.model, [*distances, result.distance]
        captures = [
            convert_to_capture(earlier[x]) for x in earlier.group_rows_by_capture().values()
        ]
        with contextlib.suppress(InputError):
            enrolled = enrol(enrolled, name, captures).model
    yield f"Refreshed {len(distances)} of {len(halves)} devices, by {np.round(distances, 1)}"
    for label, variant in {"Before": model, "refresh": refreshed, "enroll": enrolled}.items():
        later = {name: _predict_devices(variant, x) for name, (_, x) in halves.items()}
        frr = np.mean([np.mean(~np.isin(x, model.devices)) for x in later.values()])
        ccr = np.mean([np.mean(x == name) for name, x in later.items()])
        far = np.mean(
            [np.isin(_predict_devices(variant, x), model.devices).mean() for x in unknown]
        )
        yield f"{label:8} FRR {frr:.1%}, CCR {ccr:.1%}, FAR {far:.1%}"


def measure_poisoning(model: Fingerprinter, test: Frames) -> Iterator[str]:
    """Yields how often each kind of attack moves a template, and what the impostor gains by it."""
    halves = {name: _split_by_time(test[test.device == name]) for name in test.names}
    pairs = [(a, b) for a, b in itertools.permutations(halves, 2) if a in model.devices]
    for label, period in _ATTACK_PERIODS.items():
        trials = [(a, b) for a, b in pairs if period == 1 or b not in model.devices]
        accepted_before, accepted_after, moved = [], [], []
        for name, impostor in trials:
            (genuine, _), (attack, later) = halves[name], halves[impostor]
            poisoned = model
            with contextlib.suppress(InputError):
                result = refresh_device(model, name, _mix_frames(genuine, attack, period))
                poisoned = result.model
                moved.append(f"{impostor} as {name} {result.distance:.1f}")
            accepted_before.append(np.mean(_predict_devices(model, later) == name))
            accepted_after.append(np.mean(_predict_devices(poisoned, later) == name))
        gains = np.subtract(accepted_after, accepted_before)
        yield (
            f"Impostor's frames: {label}: the template moves in {len(moved)} of "
            f"{len(trials)} trials. Its later windows are accepted as the device: "
            f"{np.mean(accepted_before):.1%} before, {np.mean(accepted_after):.1%} after; the "
            f"largest rise in a trial is {gains.max():.0%}. {', '.join(moved) * (period == 1)}"
        )


def _split_by_time(frames: Frames) -> tuple[Frames, Frames]:
    """Halves one device's captures, or the frames of its only capture."""
    parts = sorted(frames.group_rows_by_capture().values(), key=lambda rows: frames.time[rows[0]])
    parts = parts if len(parts) > 1 else np.array_split(parts[0], 2)
    half = len(parts) // 2
    return frames[np.concatenate(parts[:half])], frames[np.concatenate(parts[half:])]


def _mix_frames(genuine: Frames, impostor: Frames, period: int) -> Frames:
    """Gives the last frame of each `period` to the impostor, under the genuine label."""
    if period == 1:
        return dataclasses.replace(impostor, device=np.full(len(impostor), genuine.device[0]))
    samples = concatenate([genuine, impostor]).samples
    rows = np.arange(len(genuine))
    replaced = rows[period - 1 :: period]
    replaced[:] = len(genuine) + np.arange(len(replaced)) % len(impostor)
    return dataclasses.replace(genuine, samples=samples[rows])


def _predict_devices(model: Fingerprinter, frames: Frames) -> np.ndarray:
    captures = (convert_to_capture(frames[x]) for x in frames.group_rows_by_capture().values())
    return np.concatenate([model.identify(x, _WINDOW_LENGTH).device for x in captures])
