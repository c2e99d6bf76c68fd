"""Channel interference mitigation by maximum likelihood, as an alternative to division.

A frame is h = (1 + e) * c per subcarrier. The transmitter contributes the small deviation e, and
the channel, the receiver and noise contribute c ~ CN(0, S), where S has a low effective rank. The
gradient of the log-likelihood in e, and the diagonal of its Fisher information, are both sums over
frames and antennas. So a window can average its fingerprint before anything is decided.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Complex, Float

from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.kernels import (
    compute_power,
    multiply_complex_matrix,
    multiply_conjugate,
    select_rows,
    split_complex,
)


class EstimatorParams(NamedTuple):
    """One channel covariance S per receiver state, such as a gain setting with its own filter.

    Attributes:
        precisions: The inverse of each S.
        log_determinants: The logarithm of the determinant of each inverse.
    """

    precisions: Complex[Array, "states 52 52"]
    log_determinants: Float[Array, " states"]


def estimate_fingerprint(
    csi: Complex[Array, "batch 52"], params: EstimatorParams
) -> tuple[Complex[Array, "batch 52"], Float[Array, "batch 52"]]:
    """Computes each frame's evidence about the transmitter's deviation e.

    Each frame uses its most likely receiver state, and is weighted by the inverse of its residual
    power. The function is pure, and differentiable in both arguments.

    Args:
        csi: Frames at unit mean power without a timing offset.
        params: The channel model.

    Returns:
        The gradient of the log-likelihood at e = 0, and the information per subcarrier. The ratio
        of their sums estimates the part of e that multipath cannot explain.
    """
    state_count = len(params.precisions)
    columns = jnp.transpose(params.precisions, (2, 0, 1)).reshape(SUBCARRIER_COUNT, -1)
    whitened = split_complex(multiply_complex_matrix(csi, columns), state_count)
    powers = [jnp.maximum(multiply_conjugate(x, csi).real.mean(-1), 1e-9) for x in whitened]
    likelihoods = params.log_determinants[None] - SUBCARRIER_COUNT * jnp.log(jnp.stack(powers, -1))
    states = likelihoods.argmax(-1)
    weights = 1 / select_rows(states, [x[:, None] for x in powers])
    residuals = multiply_conjugate(select_rows(states, whitened), csi)
    gradients = jax.lax.complex(weights * residuals.real - 1, weights * residuals.imag)
    diagonals = jnp.diagonal(params.precisions.real, axis1=1, axis2=2)
    diagonal = select_rows(states, jnp.split(diagonals, state_count))
    return gradients, weights * diagonal * compute_power(csi)
