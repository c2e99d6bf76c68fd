"""Detection of whether a resumed run has the data that it started with.

Simulated, estimated and interpolated samples round differently on another CPU or library version,
so a checksum alone would prevent resuming there.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Complex64

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.captures.component_order import swap_components
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.training.data import Task
from csi2q_jax.utils.grouping import encode_labels

_BLOCK_COUNT = 64
# Replacing one frame changes its block's projection by more, up to about ten million frames.
_ROUNDING_TOLERANCE = 3e-4


def hash_task(task: Task, include_samples: bool = True) -> str:
    """Hashes a task's data.

    Args:
        task: The run's data.
        include_samples: Whether to hash the samples as well as the labels.

    Returns:
        A SHA-256 digest.
    """
    content = hashlib.sha256(json.dumps(task.mac_names, sort_keys=True).encode())
    for frames in (task.enrolled, task.test):
        content.update(json.dumps(frames.names).encode())
        labels = [encode_labels(frames.device), encode_labels(frames.capture)]
        for values in [frames.samples, *labels] if include_samples else labels:
            content.update(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
    return content.hexdigest()


def compute_data_identity(task: Task) -> dict[str, Any]:
    """Returns the entries of config.json that identify the data of `task`."""
    labels_hash = hash_task(task, include_samples=False)
    return {"data": hash_task(task), "labels": labels_hash, "sums": _project_blocks(task)}


def is_same_data(identity: Mapping[str, Any], task: Task) -> bool:
    """Returns whether `identity` is that of `task`, up to rounding of the samples."""
    if identity["data"] == hash_task(task):
        return True
    if identity["labels"] != hash_task(task, include_samples=False):
        return False
    differences = np.subtract(identity["sums"], _project_blocks(task))
    return bool(np.abs(differences).max() < _ROUNDING_TOLERANCE)


def restore_stored_task(identity: Mapping[str, Any], task: Task) -> Task:
    """Undoes the correction of the component order for a run that was started without it.

    Args:
        identity: The content of the run's config.json.
        task: The data, as it is read now.

    Returns:
        The task with every capture read as real first, if the run has format 1 and was started on
        those samples. Otherwise `task`.
    """
    orders = [*task.enrolled.component_orders.values(), *task.test.component_orders.values()]
    if identity["run_format_version"] > 1 or "imaginary_first" not in orders:
        return task
    uncorrected = dataclasses.replace(
        task, enrolled=_undo_correction(task.enrolled), test=_undo_correction(task.test)
    )
    return uncorrected if is_same_data(identity, uncorrected) else task


def describe_other_data(identity: Mapping[str, Any]) -> str:
    """Returns the possible causes for which `is_same_data` is false for `identity`."""
    if identity["run_format_version"] > 1:
        return "a run on other data"
    return (
        "a run on other data, or on captures that the earlier release read differently (it kept "
        "invalid frames and pilots). A model/ in it still works"
    )


def _undo_correction(frames: Frames) -> Frames:
    samples, capture_rows = frames.samples.copy(), frames.group_rows_by_capture()
    for name, rows in capture_rows.items():
        if frames.get_component_order(name) == "imaginary_first":
            samples[rows] = swap_components(samples[rows])
    orders: dict[str, ComponentOrder] = dict.fromkeys(capture_rows, "unknown")
    return dataclasses.replace(frames, samples=samples, component_orders=orders)


def _project_blocks(task: Task) -> list[float]:
    parts = task.enrolled.samples, task.test.samples
    return [_project_block(block) for part in parts for block in np.array_split(part, _BLOCK_COUNT)]


def _project_block(block: Complex64[np.ndarray, "frames antennas width"]) -> float:
    """Projects normalized frames on fixed random signs. The result is of order 1 for any data."""
    values = np.nan_to_num(block.real + block.imag, posinf=0, neginf=0).astype(float)
    values = (values / np.abs(values).max((1, 2), keepdims=True, initial=1e-300)).ravel()
    signs = np.random.RandomState(0).randint(2, size=len(values), dtype=bool)
    return round(float(np.where(signs, values, -values).sum() / (np.linalg.norm(values) or 1)), 6)
