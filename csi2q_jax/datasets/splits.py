"""Splitting frames into disjoint sets, without leakage between them."""

import numpy as np
from jaxtyping import Bool, Int

from csi2q_jax.captures.clock import UNIX_TIME_RANGE
from csi2q_jax.datasets.checks.duplicates import find_duplicate_captures, hash_frames
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.utils.grouping import encode_labels, group_indices

# The fraction of a device's only capture that separates its training and held-out frames.
GAP = 0.05
NO_SPLIT = "nothing held out"
_SECONDS_PER_DAY = 86_400


def encode_streams(frames: Frames) -> Int[np.ndarray, " frames"]:
    """Numbers the streams, where a stream is one device's frames in one capture.

    Args:
        frames: Labeled frames.

    Returns:
        Stream index of each frame, ordered by capture and then by device.
    """
    devices = encode_labels(frames.device)
    return encode_labels(encode_labels(frames.capture) * (devices.max(initial=0) + 1) + devices)


def hold_out(
    frames: Frames, fraction: float, seed: int, at_random: bool = False, by_day: bool = False
) -> tuple[Bool[np.ndarray, " frames"], Bool[np.ndarray, " frames"]]:
    """Holds out whole captures of each device.

    Of a device with one capture, the last frames are held out, after a gap that is in neither set.

    Args:
        frames: Labeled frames.
        fraction: Approximate fraction of each device's frames to hold out.
        seed: Seed for the choice of captures.
        at_random: Ignore captures, as the paper does, which gives optimistic scores.
        by_day: Hold out whole days of a device that was captured on several.

    Returns:
        Masks of the retained frames and of the held-out frames.
    """
    is_retained, is_held_out = np.ones(len(frames), bool), np.zeros(len(frames), bool)
    if fraction == 0:
        return is_retained, is_held_out
    rng = np.random.default_rng(seed)
    captures = encode_labels(frames.capture)
    days = encode_days(frames, captures)
    for indices in group_indices(encode_labels(frames.device)):
        target_count = min(max(1, round(fraction * len(indices))), len(indices) - 1)
        if at_random:
            is_held_out[rng.permutation(indices)[:target_count]] = True
        elif by_day and len(selected := _select_captures(days[indices], target_count, rng)):
            is_held_out[indices] = np.isin(days[indices], selected)
        elif len(selected := _select_captures(captures[indices], target_count, rng)):
            is_held_out[indices] = np.isin(captures[indices], selected)
        else:
            start = len(indices) - target_count
            is_held_out[indices[start:]] = True
            is_retained[indices[max(1, start - round(GAP * len(indices))) : start]] = False
    return is_retained & ~is_held_out, is_held_out


def encode_days(frames: Frames, captures: Int[np.ndarray, " frames"]) -> Int[np.ndarray, " frames"]:
    """Returns the UTC day on which each frame's capture starts, or 0 without a calendar time."""
    start_times = frames.time[np.unique(captures, return_index=True)[1]]
    has_date = (UNIX_TIME_RANGE[0] < start_times) & (start_times < UNIX_TIME_RANGE[1])
    return np.where(has_date, start_times // _SECONDS_PER_DAY, 0).astype(int)[captures]


def _select_captures(
    captures: Int[np.ndarray, " frames"], target_count: int, rng: np.random.Generator
) -> Int[np.ndarray, " selected"]:
    """Selects captures with about `target_count` frames in total, but never all captures."""
    capture_indices, sizes = np.unique(captures, return_counts=True)
    order = rng.permutation(len(capture_indices))
    # A capture with most of the device's frames is needed for training.
    order = order[np.argsort(2 * sizes[order] > sizes.sum(), kind="stable")][:-1]
    if len(order) == 0:
        return order
    return capture_indices[order[: np.abs(np.cumsum(sizes[order]) - target_count).argmin() + 1]]


def describe_split(retained: Frames, held_out: Frames, at_random: bool = False) -> str:
    """Describes what separates two sets, for reports.

    Args:
        retained: The frames that were not held out.
        held_out: The held-out frames.
        at_random: The argument that `hold_out` was given.

    Returns:
        A noun phrase, such as "whole captures".
    """
    if len(held_out) == 0:
        return NO_SPLIT
    if at_random:
        return "random frames of the same captures, which gives optimistic scores"
    streams = [set(zip(part.device, part.capture, strict=True)) for part in (retained, held_out)]
    device_count = len({device for device, _ in streams[0] & streams[1]})
    if not device_count:
        return "whole captures"
    if device_count == len(held_out.names):
        return "later frames of the same captures, after a gap"
    return f"whole captures, but later frames of the same capture for {device_count} devices"


def require_distinct_captures(*parts: Frames) -> None:
    """Requires that no capture is a copy of another, in whole or in part.

    Args:
        *parts: Sets of frames. Equal capture names in different sets count as different captures.

    Raises:
        InputError: Two captures have more than a tenth of their frames in common.
    """
    names = np.concatenate([part.capture for part in parts])
    part_indices = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
    capture_indices = encode_labels(encode_labels(names) * len(parts) + part_indices)
    capture_names = names[np.unique(capture_indices, return_index=True)[1]].tolist()
    hashes = np.concatenate([hash_frames(part.samples) for part in parts])
    require_no_errors(find_duplicate_captures(hashes, capture_indices, capture_names))
