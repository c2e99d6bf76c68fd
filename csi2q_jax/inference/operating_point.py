"""A trained model's operating point: changing it, and the performance that it should give."""

import dataclasses
from typing import Any

from csi2q_jax.errors import InputError
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.openset.calibration import (
    OperatingPoint,
    calibrate_thresholds,
    estimate_error_rates,
)
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_CONFIRM

# The correct classification rate at which a window is taken to be long enough.
_SUFFICIENT_RATE = 0.8


def calibrate(
    model: Fingerprinter,
    false_acceptance_rate: float | None = None,
    false_rejection_rate: float | None = None,
) -> Fingerprinter:
    """Moves a model's operating point, using the calibration trials that it stores.

    Args:
        model: The trained model. It is not modified.
        false_acceptance_rate: Target fraction of unknown devices' windows to accept.
        false_rejection_rate: Target fraction of enrolled devices' windows to reject. If both rates
            are given, the stricter threshold applies. If neither is, the first is 0.1.

    Returns:
        A new model with new thresholds and expected error rates, and without test metrics.

    Raises:
        InputError: A rate is out of range, or the model has format 1 and so stores no trials.
    """
    rates = {"false acceptance": false_acceptance_rate, "false rejection": false_rejection_rate}
    for name, rate in rates.items():
        if rate is not None and not 0 <= rate <= 0.9:
            raise InputError(f"The {name} rate must be a fraction from 0 to 0.9, got {rate}.")
    if not (distributions := model.open_set.distributions):
        raise InputError(
            "This model has format 1, which stores no calibration trials. Train it again, with "
            "openmax.false_acceptance_rate or openmax.false_refusal_rate."
        )
    drift = model.card.about.get("settings", {}).get("openmax.drift", 0)
    point = OperatingPoint(false_acceptance_rate, false_rejection_rate, drift)
    open_set = calibrate_thresholds(model.scorer, model.open_set.scorer, distributions, point)
    model = dataclasses.replace(model, open_set=open_set)
    targets = [f"a {name} rate of {rate:g}" for name, rate in rates.items() if rate is not None]
    about = record_change(model, f"calibrated for {' and '.join(targets) or 'the default rate'}")
    about |= summarize_expectations(model)
    return dataclasses.replace(model, card=dataclasses.replace(model.card, about=about))


def summarize_expectations(model: Fingerprinter) -> dict[str, Any]:
    """Predicts a model's performance from its calibration trials.

    Args:
        model: The trained model.

    Returns:
        In "expected", the "accuracy", "far", "frr" and "ccr" for each window length. In
        "frames_for_decision", the shortest window with a CCR of 80%, or None if none has. In
        "frames_for_verdict", the same for a genuine verdict of `watch`.
    """
    expected = estimate_error_rates(model.scorer, model.open_set)
    lengths = [int(length) for length, x in expected.items() if x["ccr"] >= _SUFFICIENT_RATE]
    shortest = min(lengths, default=None)
    return {
        "expected": expected,
        "frames_for_decision": shortest,
        "frames_for_verdict": shortest and max(shortest, MIN_FRAMES_TO_CONFIRM),
    }


def record_change(model: Fingerprinter, change: str) -> dict[str, Any]:
    """Returns the card's `about` with `change` listed, and without the outdated test metrics."""
    about = {key: value for key, value in model.card.about.items() if key != "scores"}
    return about | {"changes": [*about.get("changes", []), change]}
