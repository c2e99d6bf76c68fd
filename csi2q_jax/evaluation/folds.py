"""The folds of a cross-validation: which groups each holds out, and which devices it enrolls."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.evaluation.groups import Groups
from csi2q_jax.training.data_compatibility import select_supported_captures
from csi2q_jax.utils.grouping import factorize_labels

DEFAULT_MAX_FOLD_COUNT = 10
DEFAULT_UNKNOWN_SET_COUNT = 3


class Fold(NamedTuple):
    """One training run of a cross-validation.

    Attributes:
        groups: The groups that are held out as the test set.
        enrolled: The devices that are trained on, in the other groups.
        unknown: The devices of the test set that are not enrolled.
    """

    groups: list[str]
    enrolled: list[str]
    unknown: list[str]


def partition_groups(groups: Groups, fold_count: int | None) -> list[list[str]]:
    """Partitions the groups into test sets, round-robin in the natural order of their names.

    Consecutive names often belong to one device, which a test set must not take from training.

    Args:
        groups: The group of each frame. There are at least two.
        fold_count: Number of test sets. By default, each group is one, up to 10.

    Returns:
        The groups of each test set.

    Raises:
        InputError: `fold_count` is below 2, or above the number of groups.
    """
    names = sorted(filter(None, factorize_labels(groups)[0].tolist()), key=_get_natural_key)
    if fold_count is None:
        fold_count = min(len(names), DEFAULT_MAX_FOLD_COUNT)
    if not 2 <= fold_count <= len(names):
        raise InputError(
            f"--folds must be from 2 to the number of groups, {len(names)}, got {fold_count}."
        )
    return [names[index::fold_count] for index in range(fold_count)]


def partition_devices(
    devices: Sequence[str], always_unknown: Sequence[str], set_count: int | None
) -> list[list[str]]:
    """Partitions the devices into the sets that are unknown in turn.

    Args:
        devices: All devices.
        always_unknown: Devices that are part of every set.
        set_count: Number of sets, of which each takes every `set_count`-th device; 0 rotates none.
            The default is 3, or 0 with `always_unknown` or with fewer than three devices.

    Returns:
        The devices of each set. There is at least one set.

    Raises:
        InputError: `set_count` is 1, or above the number of devices.
    """
    rotated = sorted(set(devices) - set(always_unknown), key=_get_natural_key)
    if set_count is None:
        is_rotated = not always_unknown and len(rotated) >= DEFAULT_UNKNOWN_SET_COUNT
        set_count = DEFAULT_UNKNOWN_SET_COUNT * is_rotated
    if set_count == 0:
        return [[*always_unknown]]
    if not 2 <= set_count <= len(rotated):
        raise InputError(
            f"--unknown-sets must be 0, or from 2 to the number of devices to rotate, "
            f"{len(rotated)}, got {set_count}."
        )
    return [[*always_unknown, *rotated[index::set_count]] for index in range(set_count)]


def plan_folds(
    frames: Frames,
    groups: Groups,
    test_sets: Sequence[Sequence[str]],
    unknown_sets: Sequence[Sequence[str]],
    min_frame_count: int,
    all_combinations: bool,
) -> tuple[list[Fold], list[str]]:
    """Pairs the test sets with the sets of unknown devices.

    Args:
        frames: Labeled frames.
        groups: The group of each frame. A frame without one is only trained on.
        test_sets: The result of `partition_groups`.
        unknown_sets: The result of `partition_devices`.
        min_frame_count: A device with fewer training frames is unknown.
        all_combinations: Use every pair. By default, each test set is used once, and again only
            while an unused set of unknown devices remains.

    Returns:
        The folds, and notes on what they do not cover.

    Raises:
        InputError: No test set has a device that the other groups can enroll.
    """
    labels, notes = dataclasses.replace(frames, samples=frames.samples[:, :0]), list[str]()
    candidates = [
        folds
        for test_groups in test_sets
        if (folds := _list_folds(labels, groups, test_groups, unknown_sets, min_frame_count))
    ]
    if not candidates:
        raise InputError(
            f"No group has a device with {min_frame_count} frames or more in the other groups, in "
            f"the same band, so nothing can be tested. For example, {frames.capture[0]} is in the "
            f"group '{groups[0]}'. Choose groups that several devices share."
        )
    folds = [fold for folds in candidates for fold in folds]
    if not all_combinations:
        folds = _select_folds(candidates, max(len(candidates), len(unknown_sets)))

    tested_groups = {name for fold in folds for name in fold.groups}
    if names := [name for part in test_sets for name in part if name not in tested_groups]:
        notes.append(
            "These groups are not tested, because the other groups enroll none of their devices in "
            f"the same band and bandwidth: {format_list(names)}."
        )
    if names := sorted(set(frames.names) - {name for fold in folds for name in fold.enrolled}):
        notes.append(f"These devices are enrolled in no fold: {format_list(names)}.")
    if not (unknown := {name for fold in folds for name in fold.unknown}):
        notes.append("No fold has unknown devices, so the false acceptance rate is not measured.")
    elif len(unknown_sets) > 1 and (names := sorted(set(frames.names) - unknown)):
        notes.append(f"These devices are unknown in no fold: {format_list(names)}.")
    return folds, notes


def split_frames(
    frames: Frames, groups: Groups, test_groups: Sequence[str], enrolled: Sequence[str]
) -> tuple[Frames, Frames, list[str]]:
    """Selects the frames of a fold.

    Args:
        frames: Labeled frames.
        groups: The group of each frame.
        test_groups: The groups to hold out.
        enrolled: The devices to train on. At least one has frames in another group.

    Returns:
        The training frames, the test frames, and a note if test captures are omitted because no
        training capture has their band and bandwidth.
    """
    is_test, notes = _find_members(groups, test_groups), list[str]()
    training = frames[~is_test & _find_members(frames.device, enrolled)]
    return training, select_supported_captures(training, frames[is_test], False, notes), notes


def _list_folds(
    frames: Frames,
    groups: Groups,
    test_groups: Sequence[str],
    unknown_sets: Sequence[Sequence[str]],
    min_frame_count: int,
) -> list[Fold]:
    """Returns the distinct folds of one test set in which an enrolled device is tested."""
    counts = Counter(frames.device[~_find_members(groups, test_groups)].tolist())
    enrollable, folds = {name for name, count in counts.items() if count >= min_frame_count}, []
    for unknown in unknown_sets:
        if enrolled := sorted(enrollable - set(unknown)):
            tested = set(split_frames(frames, groups, test_groups, enrolled)[1].names)
            fold = Fold([*test_groups], enrolled, sorted(tested - set(enrolled)))
            if tested & set(enrolled) and fold not in folds:
                folds.append(fold)
    return folds


def _select_folds(candidates: Sequence[Sequence[Fold]], fold_count: int) -> list[Fold]:
    """Cycles through the test sets, preferring the devices that have been unknown least often."""
    folds: list[Fold] = []
    unknown_counts: Counter[str] = Counter()

    def compute_cost(fold: Fold) -> float:
        counts = [unknown_counts[name] for name in fold.unknown]
        return float(np.mean(counts)) if counts else np.inf

    for index in range(fold_count):
        if unused := [x for x in candidates[index % len(candidates)] if x not in folds]:
            folds.append(min(unused, key=compute_cost))
            unknown_counts.update(folds[-1].unknown)
    return folds


def _find_members(labels: np.ndarray, names: Sequence[str]) -> np.ndarray:
    """`np.isin` is quadratic on arrays of Python strings."""
    classes, indices = factorize_labels(labels)
    members = set(names)
    return np.array([name in members for name in classes.tolist()], bool)[indices]


def _get_natural_key(name: str) -> tuple[list[str | int], str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name
