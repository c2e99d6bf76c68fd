"""Replays labeled frames through a `Watcher`, each trial under a MAC address of its own."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax import Fingerprinter, Watcher
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.watching.verdicts import Verdict
from experiments.tasks.scoring import convert_to_capture

_START_TIME = 1.7e9


class Trial(NamedTuple):
    """The frames under one address.

    Attributes:
        claimed_device: The device that the address belongs to; None if it is not enrolled.
        streams: For each source, the rows that it receives.
    """

    claimed_device: str | None
    streams: Sequence[np.ndarray]


def replay_trials(
    model: Fingerprinter, frames: Frames, trials: Sequence[Trial]
) -> list[list[Verdict]]:
    """Replays trials. Times are replaced, since a trial may splice captures of different clocks.

    Args:
        model: The trained model.
        frames: The frames that the trials' rows refer to.
        trials: The trials, whose streams all start at the same time.

    Returns:
        The verdicts of each trial, in order.
    """
    if not trials:
        return []
    macs = [f"02:aa:00:{index.to_bytes(3).hex(':')}" for index in range(len(trials))]
    claims = {
        mac: x.claimed_device for mac, x in zip(macs, trials, strict=True) if x.claimed_device
    }
    watcher = Watcher(model, claims, every=np.inf)
    for source in range(max(len(x.streams) for x in trials)):
        streams = {
            mac: x.streams[source]
            for mac, x in zip(macs, trials, strict=True)
            if source < len(x.streams)
        }
        times = np.concatenate([_START_TIME + np.arange(len(x)) / 100 for x in streams.values()])
        order = np.argsort(times, kind="stable")
        capture = dataclasses.replace(
            convert_to_capture(frames[np.concatenate([*streams.values()])[order]]),
            mac=np.repeat([*streams], [*map(len, streams.values())])[order],
            time=times[order],
        )
        watcher.add_frames(capture, f"source {source}")
    verdicts: dict[str, list[Verdict]] = {mac: [] for mac in macs}
    for event in watcher.collect_verdicts() + watcher.finish():
        verdicts[event.mac].append(event)
    return list(verdicts.values())
