"""Fitting a PLDA model of fingerprint estimates, in NumPy.

A window's estimate is its device's mean, plus a capture offset with covariance B, plus frame noise
with covariance N divided by the window's information. One basis diagonalizes both B and N. A device
also varies along a few directions of its own, as when it switches between transmit modes.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Float, Int

from csi2q_jax.phy.covariances import IQ_IMBALANCE_PATTERN, build_multipath_correlation
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT, SUBCARRIERS, compute_subcarrier_exponentials
from csi2q_jax.utils.grouping import encode_labels, group_indices

WIDTH = 2 * SUBCARRIER_COUNT
SUBSPACE_RANK = 2
# Dividing by a faded subcarrier's own information would amplify its noise.
_INFORMATION_SMOOTHING = 0.35
# In samples of 50 ns. Shorter delays are part of the channel model.
_ECHO_DELAYS = np.r_[-32:-5.5:0.5, 6:32:0.5]


class CapturePrior(NamedTuple):
    """The variation between a device's captures that training captures need not show.

    Each value but the last three is a standard deviation of the relative gain of a subcarrier.

    Attributes:
        white: Independent on every subcarrier.
        multipath: Smooth across subcarriers, with the correlation of `delay_spread`.
        iq_imbalance: Along the IQ imbalance pattern, which changes with calibration at power-on.
        pilots: On the pilot subcarriers, which some receivers filter differently.
        band_edges: On the outermost subcarriers.
        dc_notch: Conjugate-symmetric near DC, as a change of the receiver's high-pass filter is.
            A carrier offset is antisymmetric there, and stays part of the fingerprint.
        delay_spread: In samples of 50 ns.
        scatter_weight: Weight of the measured scatter between a device's captures.
        subspace_weight: Weight of a device's own variation between frames.
    """

    white: float = 0.00055
    multipath: float = 0.11
    iq_imbalance: float = 0.0045
    pilots: float = 0.02
    band_edges: float = 0.005
    dc_notch: float = 0.02
    delay_spread: float = 1.0
    scatter_weight: float = 0.15
    subspace_weight: float = 0.6


def estimate_deviations(sums: Any) -> tuple[Any, Any]:
    """Converts sums of the fingerprint front end's output to estimates.

    Args:
        sums: NumPy or JAX array of shape `[rows, 156]`.

    Returns:
        The real and imaginary parts of the deviation, `[rows, 104]`, and the information, `[rows]`.
    """
    per_subcarrier = sums[:, WIDTH:]
    information = per_subcarrier.mean(-1, keepdims=True) + 1e-12
    divisors = per_subcarrier + _INFORMATION_SMOOTHING * (information - per_subcarrier)
    deviations = sums[:, :WIDTH].reshape(-1, 2, SUBCARRIER_COUNT) / divisors[:, None]
    return deviations.reshape(-1, WIDTH), information[:, 0]


def fit_basis(
    frames: Float[np.ndarray, "frames 156"],
    labels: Int[np.ndarray, " frames"],
    capture_ids: Int[np.ndarray, " frames"],
    prior: CapturePrior,
) -> dict[str, Float[np.ndarray, "..."]]:
    """Estimates B and N.

    Args:
        frames: The front end's output, summed over each frame's antennas.
        labels: Class index of each frame.
        capture_ids: An integer that the frames of one device in one capture share.
        prior: The part of B that is not measured.

    Returns:
        The "basis" in which B is the identity, the diagonal of N there as "noise_variances", and
        the real and imaginary "echo_patterns" of single late paths there.
    """
    # Identification imports this module, and would start 0.3 s later with SciPy.
    from scipy import linalg

    captures = encode_labels(capture_ids)
    means, capture_information = _estimate_captures(frames, captures)
    noise = _estimate_noise(frames, captures)
    noise += ((1e-3 + WIDTH / len(frames)) * np.trace(noise) / WIDTH + 1e-12) * np.eye(WIDTH)

    prior_covariance = _build_prior_covariance(prior)
    variances, basis = linalg.eigh(noise, prior_covariance)
    weights = 1 / (1 + variances / capture_information[:, None])
    offsets, capture_labels = means @ basis, labels[np.unique(captures, return_index=True)[1]]
    for rows in filter(len, group_indices(capture_labels)):
        offsets[rows] -= np.average(offsets[rows], 0, weights[rows])
    offsets = (offsets * np.sqrt(weights)) @ np.linalg.inv(basis)
    scatter = offsets.T @ offsets / max(len(means) - len(np.unique(labels)), 1)
    # A direction that varies in phase with one device may vary in quadrature with another.
    rotation = to_real_matrix(1j * np.eye(SUBCARRIER_COUNT))
    scatter = 0.7 * scatter + 0.3 * rotation @ scatter @ rotation.T

    variances, basis = linalg.eigh(noise, prior_covariance + prior.scatter_weight * scatter)
    echoes = compute_subcarrier_exponentials(-_ECHO_DELAYS).T
    patterns = np.stack([np.hstack([x.real, x.imag]) @ basis for x in (echoes, 1j * echoes)])
    fitted = {"basis": basis, "noise_variances": variances, "echo_patterns": patterns}
    return {name: values.astype(np.float32) for name, values in fitted.items()}


def fit_class(
    model: dict[str, Any],
    frames: Float[np.ndarray, "frames 156"],
    capture_ids: Int[np.ndarray, " frames"],
    prior: CapturePrior,
) -> tuple[Float[np.ndarray, " 104"], Float[np.ndarray, "2 104"]]:
    """Estimates one device, in which a long capture counts hardly more than a short one.

    Args:
        model: The result of `fit_basis`.
        frames: The device's frames, as for `fit_basis`.
        capture_ids: The capture of each frame.
        prior: Supplies the weight of the subspace.

    Returns:
        In the model's basis, the mean, and the principal directions of the variation between frames
        that exceeds noise, each scaled by its standard deviation.
    """
    basis, variances = np.asarray(model["basis"]), np.asarray(model["noise_variances"])
    means, capture_information = _estimate_captures(frames, encode_labels(capture_ids))
    mean = np.average(means @ basis, 0, 1 / (1 + variances / capture_information[:, None]))

    deviations, information = estimate_deviations(frames.astype(float))
    noise_deviations = np.sqrt(variances / information.mean())
    errors = (deviations @ basis - mean) / noise_deviations
    errors *= np.sqrt(information / information.sum())[:, None]
    eigenvalues, eigenvectors = np.linalg.eigh(errors.T @ errors)
    # The largest eigenvalue of noise alone, by the Marchenko-Pastur law.
    noise_bound = max(2 * np.median(eigenvalues), (1 + np.sqrt(WIDTH / len(frames))) ** 2)
    excess = np.maximum(eigenvalues[-SUBSPACE_RANK:] - noise_bound, 0)
    directions = eigenvectors[:, -SUBSPACE_RANK:] * np.sqrt(prior.subspace_weight * excess)
    return mean.astype(np.float32), (directions.T * noise_deviations).astype(np.float32)


def update_noise(
    model: dict[str, Any],
    frames: Float[np.ndarray, "frames 156"],
    capture_ids: Int[np.ndarray, " frames"],
    weight: float,
) -> dict[str, Float[np.ndarray, "..."]]:
    """Moves N towards the noise of other frames, and keeps B.

    Args:
        model: The result of `fit_basis`, with the "means" and "subspaces" of `fit_class`.
        frames: The new frames, as for `fit_basis`.
        capture_ids: An integer that the frames of one device in one capture share.
        weight: The new frames' fraction of N.

    Returns:
        Those entries of `model`, in the basis that diagonalizes the new N.
    """
    basis = np.asarray(model["basis"], float)
    measured = basis.T @ _estimate_noise(frames, encode_labels(capture_ids)) @ basis
    noise = (1 - weight) * np.diag(model["noise_variances"]) + weight * measured
    # B is the identity, which a rotation preserves.
    variances, rotation = np.linalg.eigh(noise)
    rotated = {x: model[x] @ rotation for x in ("basis", "echo_patterns", "means", "subspaces")}
    return {k: v.astype(np.float32) for k, v in (rotated | {"noise_variances": variances}).items()}


def _estimate_noise(
    frames: Float[np.ndarray, "frames 156"], captures: Int[np.ndarray, " frames"]
) -> Float[np.ndarray, "104 104"]:
    means, _ = _estimate_captures(frames, captures)
    deviations, information = estimate_deviations(frames.astype(float))
    errors = (deviations - means[captures]) * np.sqrt(information)[:, None]
    return errors.T @ errors / max(len(frames) - len(means), 1)


def _estimate_captures(
    frames: Float[np.ndarray, "frames 156"], captures: Int[np.ndarray, " frames"]
) -> tuple[Float[np.ndarray, "captures 104"], Float[np.ndarray, " captures"]]:
    sums = [frames[rows].sum(0, dtype=float) for rows in group_indices(captures)]
    return estimate_deviations(np.stack(sums))


def _build_prior_covariance(prior: CapturePrior) -> Float[np.ndarray, "104 104"]:
    distances = np.abs(SUBCARRIERS)
    independent = (
        prior.white**2
        + prior.pilots**2 * np.isin(distances, (7, 21))
        + prior.band_edges**2 * (distances == distances.max())
    )
    circular = (
        np.diag(independent)
        + prior.multipath**2 * build_multipath_correlation(prior.delay_spread)
        + prior.iq_imbalance**2 * np.outer(IQ_IMBALANCE_PATTERN, IQ_IMBALANCE_PATTERN)
    )
    notch = np.diag(prior.dc_notch**2 / distances**4.0)
    symmetric = np.kron(np.eye(2), notch) + np.kron(np.diag([1, -1]), notch[::-1])
    return (to_real_matrix(circular) + symmetric) / 2


def to_real_matrix(matrix: Complex[np.ndarray, "52 52"]) -> Float[np.ndarray, "104 104"]:
    """Returns the matrix that acts on stacked real and imaginary parts as `matrix` does."""
    return np.block([[matrix.real, -matrix.imag], [matrix.imag, matrix.real]])
