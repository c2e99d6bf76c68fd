"""Checks before training that the model will accept its test frames."""

import dataclasses

import numpy as np

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.inference.card import build_card, list_component_orders
from csi2q_jax.inference.compatibility import find_unsupported_captures, require_supported_captures
from csi2q_jax.inference.conditions import summarize_conditions
from csi2q_jax.inference.orientation import orient_frames


def select_supported_captures(
    training: Frames, test: Frames, is_separate: bool, notes: list[str]
) -> Frames:
    """Checks the bands and bandwidths of the test captures.

    Args:
        training: The frames to train on.
        test: The test frames.
        is_separate: Whether the user chose the test frames, as opposed to a random split.
        notes: Receives a warning if captures are omitted.

    Returns:
        The test frames, without the held-out captures of another band or bandwidth.

    Raises:
        InputError: The user's test set has such a capture.
    """
    conditions = summarize_conditions(training)
    if is_separate:
        remedy = "Add captures like this one to the training data, or remove it from the test data."
        require_supported_captures(conditions, test, remedy)
    elif capture_rows := find_unsupported_captures(conditions, test):
        notes.append(
            f"Omitted from the test set, because no training capture has their band and bandwidth: "
            f"{format_list(list(capture_rows))}."
        )
        return test[np.delete(np.arange(len(test)), np.concatenate([*capture_rows.values()]))]
    return test


def align_component_order(training: Frames, test: Frames, stated_order: ComponentOrder) -> Frames:
    """Gives the test frames the component order of training frames that were loaded separately.

    Args:
        training: The frames to train on.
        test: The test frames.
        stated_order: The order that the user states for captures that do not show theirs.

    Returns:
        The test frames.

    Raises:
        InputError: The training frames mix known and unknown orders, or the order of a test
            capture relative to them cannot be determined.
    """
    orders = list_component_orders(training)
    if "unknown" in orders and len(orders) > 1:
        raise InputError(
            "The training frames mix Nexmon captures of known and unknown component order. Load "
            "them in one call of load_folder, or give load_folder their component_order."
        )
    orders |= list_component_orders(test)
    if "unknown" not in orders or len(orders) == 1:
        return test
    card = build_card(training, "all", {})
    oriented = orient_frames(card, test, stated_order)
    component_orders = dict.fromkeys(test.group_rows_by_capture(), card.component_order)
    return dataclasses.replace(oriented, component_orders=component_orders)
