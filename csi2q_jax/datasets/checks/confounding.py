"""Recording conditions from which the label can be predicted without a fingerprint."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.utils.grouping import encode_labels, factorize_labels, find_run_starts

if TYPE_CHECKING:
    from jaxtyping import Int

# No format records which unit received a frame, but file and directory names often do.
_RECEIVER_UNIT = re.compile(r"(?<![a-z])(?:receiver|rx)[-_ ]?(\d+|[a-z](?![a-z]))", re.IGNORECASE)
# The gain in balanced accuracy over chance, as a fraction of the largest possible gain.
_MAX_NORMALIZED_ACCURACY = 0.5
_MAX_OVERLAP = 0.1


def find_confounders(frames: Frames, antenna_counts: Sequence[int]) -> list[Problem]:
    """Finds conditions that identify the devices, or one of them, by themselves.

    Args:
        frames: Training frames, in the order of their captures. Their samples are not read.
        antenna_counts: The number of antennas in each capture.

    Returns:
        A warning for each of channel, bandwidth, PHY format and receiver that predicts the label.
    """
    starts = find_run_starts(frames.capture)
    receiver_units = [
        f"{antenna_count} {_RECEIVER_UNIT.findall(name.lower())}"
        for name, antenna_count in zip(frames.capture[starts], antenna_counts, strict=True)
    ]
    units = encode_labels(np.array(receiver_units)).repeat(np.diff(starts, append=len(frames)))
    chains = encode_labels(frames.receive_chain)
    conditions = {
        "channel": (frames.frequency_mhz, ~np.isnan(frames.frequency_mhz)),
        "bandwidth": (frames.bandwidth_mhz, ~np.isnan(frames.bandwidth_mhz)),
        "PHY format": (frames.phy_format, frames.phy_format != ""),
        "receiver": (units * (chains.max() + 1) + chains, np.ones(len(frames), bool)),
    }
    recorded = {name: values[mask] for name, (values, mask) in conditions.items()}
    varying = [name for name, values in recorded.items() if (values != values[:1]).any()]
    if not varying:
        return []
    devices, labels = factorize_labels(frames.device)
    return [
        problem
        for name in varying
        if (problem := _check_condition(name, recorded[name], labels[conditions[name][1]], devices))
    ]


def _check_condition(
    condition: str,
    values: np.ndarray,
    labels: Int[np.ndarray, " frames"],
    devices: np.ndarray,
) -> Problem | None:
    value_indices = encode_labels(values)
    counts = np.zeros((len(devices), value_indices.max() + 1))
    np.add.at(counts, (labels, value_indices), 1)
    present = np.flatnonzero(counts.any(axis=1))
    if len(present) < 2:
        return None
    likelihoods = counts[present] / counts[present].sum(axis=1, keepdims=True)
    runner_up, best = np.sort(likelihoods, axis=0)[-2:]
    accuracy, chance = best.sum() / len(present), 1 / len(present)
    # For each device, the part of its distribution that another device also has.
    overlaps = np.minimum(likelihoods, runner_up).sum(axis=1)
    isolated = [devices[index] for index in present[overlaps < _MAX_OVERLAP]]
    if not isolated and accuracy - chance <= _MAX_NORMALIZED_ACCURACY * (1 - chance):
        return None
    message = (
        f"The {condition} alone predicts the device with {accuracy:.0%} balanced accuracy (chance "
        f"is {chance:.0%}){f' and singles out {format_list(isolated)}' if isolated else ''}, so a "
        f"model may learn the {condition} instead of the fingerprint. Capture every device with "
        f"the same {condition}, or each with several."
    )
    return Problem("warning", f"confounded-{condition.lower().replace(' ', '-')}", message)
