"""Keeps the captures that an initial model was trained on out of the validation and test sets."""

import dataclasses

import numpy as np

from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets import splits
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import ModelCard
from csi2q_jax.inference.training_frames import find_recorded_captures
from csi2q_jax.training.data import SEPARATE_TEST_SET, Task

UNRECORDED_FRAMES_NOTE = (
    "The initial model does not record its training frames. If it was trained on this run's "
    "validation or test captures, the thresholds and the metrics are optimistic."
)
UNSEEN_VALIDATION_NOTE = (
    "The validation frames come only from captures that the initial model has not seen."
)


def exclude_seen_captures(task: Task, settings: Settings, card: ModelCard) -> Task:
    """Holds out only captures that the initial model has not seen.

    Args:
        task: The run's data.
        settings: The run's settings.
        card: The initial model's card.

    Returns:
        The task with other splits where they are needed, and with a note for each change.

    Raises:
        InputError: The model has seen a capture of a separate test set, or every capture that
            could be held out for validation.
    """
    if not card.frame_hashes:
        return dataclasses.replace(task, notes=[*task.notes, UNRECORDED_FRAMES_NOTE])
    return _split_unseen_captures(_drop_seen_test_captures(task, settings, card), settings, card)


def _drop_seen_test_captures(task: Task, settings: Settings, card: ModelCard) -> Task:
    if not len(task.test):
        return task
    if not (is_seen := find_recorded_captures(card.frame_hashes, task.test)).any():
        return task
    names = format_list(dict.fromkeys(task.test.capture[is_seen].tolist()))
    if task.test_split == SEPARATE_TEST_SET:
        raise InputError(
            f"{names}: {settings.train.initial_model} was trained on these test captures, so the "
            "metrics would be optimistic. Remove them from the test data."
        )
    note = f"Omitted from the test set, because the initial model was trained on them: {names}."
    return dataclasses.replace(task, test=task.test[~is_seen], notes=[*task.notes, note])


def _split_unseen_captures(task: Task, settings: Settings, card: ModelCard) -> Task:
    frames, is_random = task.enrolled, settings.data.split == "random"
    is_seen = find_recorded_captures(card.frame_hashes, frames)
    if not (is_seen & task.validation_mask).any():
        return task
    train_mask, validation_mask = np.ones(len(frames), bool), np.zeros(len(frames), bool)
    labels = dataclasses.replace(frames, samples=frames.samples[:, :0])
    if not is_seen.all():
        train_mask[~is_seen], validation_mask[~is_seen] = splits.hold_out(
            labels[~is_seen],
            settings.openmax.validation_fraction,
            settings.data.seed,
            is_random,
            settings.openmax.hold_out_days,
        )
    if not validation_mask.any():
        raise InputError(
            f"{settings.train.initial_model}: was trained on all these captures, so none is left "
            "to calibrate on. Add new captures, or set openmax.validation_fraction=0 to accept "
            "optimistic error rates."
        )
    note = UNSEEN_VALIDATION_NOTE
    if absent := sorted(set(frames.names) - set(labels[validation_mask].names)):
        note += (
            f" The expected error rates do not cover {format_list(absent)}, with no new capture."
        )
    return dataclasses.replace(
        task,
        train_mask=train_mask,
        validation_mask=validation_mask,
        validation_split=splits.describe_split(
            labels[train_mask], labels[validation_mask], is_random
        ),
        notes=[*task.notes, note],
    )
