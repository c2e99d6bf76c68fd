"""Fitting the estimator's channel model to training frames."""

import numpy as np
from jaxtyping import Complex, Int

from csi2q_jax.phy.covariances import (
    IQ_IMBALANCE_PATTERN,
    build_multipath_correlation,
    compute_mahalanobis,
    estimate_covariance,
)
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.grouping import group_indices

_IDENTITY = np.eye(SUBCARRIER_COUNT)
_NOISE_FLOOR = 1e-4
_ROUND_COUNT = 3
_MIN_STATE_ROWS = 150
# The eigenvalues below this many of the largest are taken to be noise.
_CHANNEL_RANK = 16
# New locations add weak paths that the training frames lack.
_EXTRA_MULTIPATH = (1 + 0.15**2 * build_multipath_correlation(2)) / (1 + 0.15**2)
# The prior of a device's deviation, and the variation of one capture around it.
_DEVICE_VARIANCE = 0.02**2
_CAPTURE_COVARIANCE = (
    0.0015**2 * _IDENTITY
    + 0.1**2 * build_multipath_correlation(1.5)
    + 0.004**2 * np.outer(IQ_IMBALANCE_PATTERN, IQ_IMBALANCE_PATTERN)
)


def fit_channel_model(
    csi: Complex[np.ndarray, "rows 52"],
    labels: Int[np.ndarray, " rows"],
    capture_ids: Int[np.ndarray, " rows"],
    state_count: int,
) -> Complex[np.ndarray, "states 52 52"]:
    """Alternates between the channel covariances and the devices' deviations.

    Dividing each device's deviation out keeps the covariances from absorbing the fingerprints.

    Args:
        csi: Nonzero rows at unit mean power without a timing offset.
        labels: Class index of each row.
        capture_ids: An integer that the rows of one device in one capture share.
        state_count: Number of receiver states.

    Returns:
        The inverse covariance of each state.
    """
    states = _cluster_states(csi, state_count)
    precisions = _fit_precisions(csi, states, state_count)
    for _ in range(_ROUND_COUNT - 1):
        channels = csi.astype(complex)
        for rows in filter(len, group_indices(labels)):
            capture_count = len(np.unique(capture_ids[rows]))
            channels[rows] /= 1 + _fit_deviation(csi[rows], states[rows], precisions, capture_count)
        precisions = _fit_precisions(channels, states, state_count)
    return precisions


def select_states(
    csi: Complex[np.ndarray, "rows 52"], precisions: Complex[np.ndarray, "states 52 52"]
) -> Int[np.ndarray, " rows"]:
    """Returns the most likely receiver state of each row of `csi`, under `precisions`."""
    likelihoods = [
        np.linalg.slogdet(precision)[1]
        - SUBCARRIER_COUNT * np.log(compute_mahalanobis(csi, precision))
        for precision in precisions
    ]
    return np.argmax(likelihoods, axis=0)


def compute_information(
    csi: Complex[np.ndarray, "rows 52"],
    states: Int[np.ndarray, " rows"],
    precisions: Complex[np.ndarray, "states 52 52"],
) -> Complex[np.ndarray, "52 52"]:
    """Computes the full Fisher information of a deviation that all rows share.

    Args:
        csi: Nonzero rows at unit mean power without a timing offset.
        states: The receiver state of each row.
        precisions: The inverse covariance of each state.

    Returns:
        The matrix that maps a small deviation to the sum of the estimator's gradients.
    """
    information = np.zeros_like(precisions[0])
    for precision, rows in zip(precisions, group_indices(states, len(precisions)), strict=True):
        weights = SUBCARRIER_COUNT / compute_mahalanobis(csi[rows], precision)
        information += precision * ((csi[rows].conj() * weights[:, None]).T @ csi[rows])
    return information


def _cluster_states(csi: Complex[np.ndarray, "rows 52"], count: int) -> Int[np.ndarray, " rows"]:
    """Splits the largest cluster by the curvature of the log amplitude, which filters determine."""
    states = np.zeros(len(csi), int)
    for new_state in range(1, count):
        rows = np.flatnonzero(states == np.bincount(states).argmax())
        curvatures = np.diff(np.log(np.abs(csi[rows]) + 0.1), 2)
        lengths = np.linalg.norm(curvatures, axis=1, keepdims=True)
        curvatures /= lengths.clip(np.median(lengths) + 1e-9)
        curvatures -= curvatures.mean(0)
        axis = np.linalg.eigh(curvatures.T @ curvatures)[1][:, -1]
        # An eigenvector's sign is arbitrary, and must not decide the states' order.
        axis *= np.sign(axis[np.abs(axis).argmax()])
        states[rows[curvatures @ axis > 0]] = new_state
        for _ in range(3):
            precisions = _fit_precisions(csi, states, new_state + 1, iteration_count=3)
            states = select_states(csi, precisions)
    return states


def _fit_precisions(
    csi: Complex[np.ndarray, "rows 52"],
    states: Int[np.ndarray, " rows"],
    state_count: int,
    iteration_count: int = 5,
) -> Complex[np.ndarray, "states 52 52"]:
    precisions = []
    for rows in group_indices(states, state_count):
        state_csi = csi[rows] if len(rows) > _MIN_STATE_ROWS else csi
        covariance = estimate_covariance(state_csi, _NOISE_FLOOR, iteration_count)
        # A small sample underestimates the noise in some directions.
        noise_power = np.linalg.eigvalsh(covariance)[:-_CHANNEL_RANK].mean()
        covariance += 2 * SUBCARRIER_COUNT / len(state_csi) * noise_power * _IDENTITY
        precisions.append(np.linalg.inv(covariance * _EXTRA_MULTIPATH))
    return np.stack(precisions)


def _fit_deviation(
    csi: Complex[np.ndarray, "rows 52"],
    states: Int[np.ndarray, " rows"],
    precisions: Complex[np.ndarray, "states 52 52"],
    capture_count: int,
) -> Complex[np.ndarray, " 52"]:
    """Returns the posterior mean of one device's deviation, with the full Fisher information."""
    information = compute_information(csi, states, precisions)
    uncertainty = np.linalg.inv(information + 0.01 * _IDENTITY)
    estimate = uncertainty @ (information.sum(1) - len(csi))
    total = uncertainty + _CAPTURE_COVARIANCE / capture_count + _DEVICE_VARIANCE * _IDENTITY
    return _DEVICE_VARIANCE * np.linalg.solve(total, estimate)
