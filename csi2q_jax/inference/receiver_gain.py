"""A receiver's gain on each subcarrier: estimating it, and correcting a model for it.

A new receiver multiplies every transmitter's CSI by the same gains g. The estimator and the
residual features read conj(h) * Wh, so dividing h by g equals dividing each W[i, j] by
conj(g[i]) g[j]. The correction therefore changes only the front ends' states.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from csi2q_jax.features.channel_model import compute_information, select_states
from csi2q_jax.features.residual import FIT_BATCH_SIZE, NOISE_FLOORS, align_csi
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.transmitters import (
    Measurement,
    Transmitter,
    identify_transmitter,
    measure_transmitter,
)
from csi2q_jax.models.architecture import FINGERPRINT
from csi2q_jax.openset.plda import SUBSPACE_RANK, WIDTH, estimate_deviations, to_real_matrix
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import group_indices

type LogGains = Float[np.ndarray, " 104"]
"""The real and then the imaginary parts of the logarithm of each subcarrier's gain."""

MAX_CAPTURES_PER_DEVICE = 3
"""A device with more captures than this has the weight of this many."""
# The candidates for the standard deviation of the gains. The first means no correction.
_PRIOR_DEVIATIONS = (1e-6, 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3, 8e-3, 1.6e-2, 3.2e-2)
_MAX_ITERATION_COUNT, _STEP_TOLERANCE = 6, 3e-4


class GainFit(NamedTuple):
    """An estimate of a receiver's gains.

    Attributes:
        log_gains: The estimate from all transmitters.
        held_out: For each transmitter, the estimate without any transmitter of its device.
    """

    log_gains: LogGains
    held_out: list[LogGains]


class _Quadratic(NamedTuple):
    """The squared distance to a device after a step s: `constant - 2 linear s + s hessian s`."""

    constant: Float[np.ndarray, "*rows"]
    linear: Float[np.ndarray, "*rows 104"]
    hessian: Float[np.ndarray, "*rows 104 104"]


def correct_gains(model: Fingerprinter, log_gains: LogGains) -> Fingerprinter:
    """Makes a model divide CSI by a receiver's gains.

    Args:
        model: The model, which is not modified.
        log_gains: The receiver's gains.

    Returns:
        The model with new states of its fingerprint and residual front ends.
    """
    gains = np.exp(log_gains[:SUBCARRIER_COUNT] + 1j * log_gains[SUBCARRIER_COUNT:])
    divisors = np.outer(gains.conj(), gains).astype(np.complex64)
    states = dict(model.weights["front_ends"])
    for name, branch in model.architecture.branches.items():
        if branch.front_end.name == "fingerprint":
            # The log-determinants of all states change equally, which selects the same state.
            estimator = states[name]["estimator"]
            estimator = estimator | {"precisions": estimator["precisions"] / divisors}
            states[name] = states[name] | {"estimator": estimator}
        elif branch.front_end.name == "residual":
            whitener = states[name]["whitener"] / np.tile(divisors.T, len(NOISE_FLOORS))
            states[name] = states[name] | {"whitener": whitener}
    return dataclasses.replace(model, weights=model.weights | {"front_ends": states})


def fit_gains(model: Fingerprinter, transmitters: Sequence[Transmitter]) -> GainFit:
    """Finds the gains that bring transmitters closest to their devices, by Gauss-Newton steps.

    A transmitter without a label takes its best match at each step. The prior of the gains is the
    one that best predicts each device from the others, so a difference that the devices do not
    share is not corrected.

    Args:
        model: A model with the fingerprint scorer.
        transmitters: One or more transmitters, whose labels are enrolled names or empty.

    Returns:
        The estimates.
    """
    log_gains = np.zeros(WIDTH)
    for _ in range(_MAX_ITERATION_COUNT):
        devices, objectives = _linearize_devices(correct_gains(model, log_gains), transmitters)
        candidates = [_solve_steps(objectives, log_gains, x) for x in _PRIOR_DEVIATIONS]
        _, step, held_out_steps = min(candidates, key=lambda candidate: candidate[0])
        fit = GainFit(log_gains + step, [*(log_gains + held_out_steps[devices])])
        log_gains = fit.log_gains
        if np.sqrt(np.mean(step**2)) < _STEP_TOLERANCE:
            break
    return fit


def _solve_steps(
    objectives: _Quadratic, log_gains: LogGains, prior_deviation: float
) -> tuple[float, LogGains, Float[np.ndarray, "devices 104"]]:
    """Returns the leave-one-device-out loss, the step, and the step without each device."""
    hessian = objectives.hessian.sum(0) + np.eye(WIDTH) / prior_deviation**2
    linear = objectives.linear.sum(0) - log_gains / prior_deviation**2
    steps = np.linalg.solve(hessian - objectives.hessian, (linear - objectives.linear)[..., None])
    curvatures = (objectives.hessian @ steps)[..., 0]
    steps = steps[..., 0]
    distances = objectives.constant + np.sum(steps * (curvatures - 2 * objectives.linear), -1)
    return float(np.log(distances).sum()), np.linalg.solve(hessian, linear), steps


def _linearize_devices(
    model: Fingerprinter, transmitters: Sequence[Transmitter]
) -> tuple[np.ndarray, _Quadratic]:
    """Returns each transmitter's row, and one row per device that any of them is assigned to."""
    names, parts = [], []
    for transmitter in transmitters:
        measurement = measure_transmitter(model, transmitter)
        names.append(transmitter.label or identify_transmitter(model, measurement).best_match[0])
        parts.append(
            _linearize_transmitter(model, transmitter, measurement, model.devices.index(names[-1]))
        )
    objectives = _Quadratic(*map(np.stack, zip(*parts, strict=True)))
    devices = np.unique(names, return_inverse=True)[1]
    capture_counts = np.array([x.window_weights.sum() for x in transmitters])
    # A transmitter that is unusually far from its device may be another device.
    weights = np.minimum(np.median(objectives.constant) / objectives.constant, 1) * capture_counts
    weights *= np.minimum(MAX_CAPTURES_PER_DEVICE / np.bincount(devices, capture_counts), 1)[
        devices
    ]
    membership = weights * (devices == np.arange(devices.max() + 1)[:, None])
    return devices, _Quadratic(*(np.tensordot(membership, x, 1) for x in objectives))


def _linearize_transmitter(
    model: Fingerprinter, transmitter: Transmitter, measurement: Measurement, class_index: int
) -> _Quadratic:
    """Returns the mean over the transmitter's captures."""
    state, (values, precisions) = model.open_set.scorer, measurement.estimates
    subspace, jacobians = (
        state["subspaces"][class_index],
        _compute_jacobians(model, transmitter, measurement),
    )
    # The inverse covariance, with the device's own variation, by the Woodbury identity.
    scaled = subspace * precisions[:, None].astype(float)
    metrics = precisions[..., None] * np.eye(WIDTH) - scaled.mT @ np.linalg.solve(
        np.eye(SUBSPACE_RANK) + scaled @ subspace.T, scaled
    )
    columns = np.concatenate([(values - state["means"][class_index])[..., None], jacobians], -1)
    products = np.average(columns.mT @ metrics @ columns, 0, transmitter.window_weights)
    return _Quadratic(products[0, 0], products[0, 1:], products[1:, 1:])


def _compute_jacobians(
    model: Fingerprinter, transmitter: Transmitter, measurement: Measurement
) -> Float[np.ndarray, "windows 104 104"]:
    """Returns the derivative of each window's estimate with respect to the receiver's log gains."""
    front_end = model.weights["front_ends"][FINGERPRINT]
    precisions = np.asarray(front_end["estimator"]["precisions"], complex)
    features = measurement.features
    frames, antennas = np.nonzero(features.antenna_weights)
    csi = map_rows(
        jax.jit(align_csi), transmitter.samples[frames, antennas], batch_size=FIT_BATCH_SIZE
    )
    # A frame that the current gains make unusable has almost no weight in the sums.
    states, weights = select_states(csi, precisions), np.asarray(features.frame_weights)[frames]
    jacobians = []
    windows = group_indices(transmitter.window_ids[frames])
    for rows, sums in zip(windows, measurement.statistics.sums["fingerprint"], strict=True):
        rows = rows[weights[rows] >= 1]
        information = compute_information(csi[rows], states[rows], precisions)
        gradients = to_real_matrix(information / front_end["mean_information"][:, None]).T
        deviations, _ = estimate_deviations(
            np.hstack([gradients, np.tile(sums[WIDTH:], (WIDTH, 1))])
        )
        jacobians.append((deviations @ model.open_set.scorer["basis"]).T)
    return np.stack(jacobians)
