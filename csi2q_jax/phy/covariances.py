"""Covariances of CSI across subcarriers, in NumPy."""

from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.phy.ofdm import FFT_SIZE, LTF, SUBCARRIER_COUNT, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Complex, Float

IQ_IMBALANCE_PATTERN = LTF[::-1] / LTF
"""What a transmitter's IQ imbalance adds to a channel estimate, up to a complex factor."""


def build_multipath_correlation(delay_spread: float) -> Float[np.ndarray, "52 52"]:
    """Computes the correlation between subcarriers under a Gaussian power delay profile.

    Args:
        delay_spread: The profile's standard deviation, in samples of 50 ns.

    Returns:
        The correlation matrix.
    """
    spacings = (SUBCARRIERS[:, None] - SUBCARRIERS[None]) / FFT_SIZE
    return np.exp(-0.5 * np.square(2 * np.pi * delay_spread * spacings))


def compute_mahalanobis(
    csi: Complex[np.ndarray, "rows 52"], precision: Complex[np.ndarray, "52 52"]
) -> Float[np.ndarray, " rows"]:
    """Returns the squared Mahalanobis length of each row of `csi` under `precision`."""
    return np.vecdot(csi, csi @ precision.T).real


def estimate_covariance(
    csi: Complex[np.ndarray, "rows 52"], floor: float, iteration_count: int = 6
) -> Complex[np.ndarray, "52 52"]:
    """Computes Tyler's estimate, which weights rows equally so that noisy ones do not dominate.

    Args:
        csi: Nonzero rows without a timing offset.
        floor: Is added to the diagonal in each iteration.
        iteration_count: Number of fixed-point iterations.

    Returns:
        The covariance, at unit mean power before the floor.
    """
    csi = np.ascontiguousarray(csi, complex)
    covariance = identity = np.eye(SUBCARRIER_COUNT, dtype=complex)
    distances = np.vecdot(csi, csi).real
    for index in range(iteration_count):
        if index:
            distances = compute_mahalanobis(csi, np.linalg.inv(covariance))
        # NumPy computes only half of a real matrix's product with its own transpose.
        components = csi.view(float) * distances[:, None] ** -0.5
        gram = components.T @ components
        covariance = gram[::2, ::2] + gram[1::2, 1::2] + 1j * (gram[1::2, ::2] - gram[::2, 1::2])
        covariance = covariance / np.diag(covariance).real.mean() + floor * identity
    return covariance
