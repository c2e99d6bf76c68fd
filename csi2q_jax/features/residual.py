"""Whitened residual features: the part of a frame that multipath does not explain.

Multipath and the receive filter confine CSI to a few smooth directions, the dominant eigenvectors
of its covariance S. A transmitter multiplies each subcarrier by its own gain, which moves the CSI
out of that subspace. For h ~ CN(0, S), the gradient of the log-likelihood with respect to those
gains is conj(h) * S⁻¹h: a residual that weights each subcarrier by its power. S is estimated from
the training frames.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex, Complex64, Float

from csi2q_jax.errors import InputError
from csi2q_jax.features.front_end import FrontEnd, State
from csi2q_jax.features.residual_params import expand_component_weights, get_residual_params
from csi2q_jax.phy.covariances import estimate_covariance
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.phy.transform import TransformParams, correct_phase
from csi2q_jax.registry import register_front_end
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.interpreter import interpret
from csi2q_jax.utils.kernels import (
    compute_power,
    multiply_complex_matrix,
    multiply_conjugate,
    normalize_power,
    scale_complex,
    split_complex,
)

# Noise floors added to S. The lowest keeps the finest detail, and higher ones keep broad shapes.
NOISE_FLOORS = (1e-4, 1e-2, 1.0)
# With the default batch size of training, fitting shares its trace of the alignment.
FIT_BATCH_SIZE = 256


class ResidualFrontEnd(FrontEnd):
    """Gives the standardized residual at three noise floors, as `[batch, 312]`."""

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        if samples.shape[-1] != SUBCARRIER_COUNT:
            raise InputError("The residual front end needs CSI, and these frames are preambles.")
        aligned = map_rows(interpret(align_csi), samples, batch_size=FIT_BATCH_SIZE)
        whitener = fit_whitener(aligned)
        residuals = map_rows(
            lambda rows: interpret(compute_residual)(rows, whitener),
            aligned,
            batch_size=FIT_BATCH_SIZE,
        )
        scale = 1 / (residuals.std(0) + 1e-3)
        return {"whitener": whitener, "mean": residuals.mean(0), "scale": scale}

    def apply(
        self, state: State, samples: Complex[Array, "batch 52"]
    ) -> tuple[Float[Array, "batch 312"], Bool[Array, " batch"]]:
        params = get_residual_params(state)
        aligned, usable = _align_and_mask(samples, params.derotation)
        residuals = compute_residual(aligned, state["whitener"], params.clipping)
        # After standardization, a weight of 0 replaces a feature with its mean in training.
        features = (residuals - state["mean"][None]) * state["scale"][None]
        floor_weights = params.fine_weight, params.medium_weight, params.coarse_weight
        weights = jnp.concatenate(
            [floor * x for floor in floor_weights for x in expand_component_weights(params)]
        )
        return features * weights[None], usable


def align_csi(
    csi: Complex[Array, "*batch 52"], derotation: ArrayLike = 1.0
) -> Complex[Array, "*batch 52"]:
    """Removes the gain and the timing offset of each frame.

    Args:
        csi: CSI of any magnitude.
        derotation: Fraction of the timing offset to remove.

    Returns:
        CSI at unit mean power without a phase slope, or zeros for a row that is not finite.
    """
    return _align_and_mask(csi, derotation)[0]


# The front ends of one network share this trace.
@jax.jit
def _align_and_mask(csi: Array, derotation: ArrayLike) -> tuple[Array, Bool[Array, "*batch"]]:
    return correct_phase(csi, TransformParams(jitter=0.0, derotation=derotation))


def fit_whitener(csi: Complex[np.ndarray, "rows 52"]) -> Complex64[np.ndarray, "52 floors*52"]:
    """Estimates the inverse covariance of CSI.

    Args:
        csi: The output of `align_csi`.

    Returns:
        The transposed inverse at each of `NOISE_FLOORS`, concatenated along the columns.
    """
    covariance, identity = estimate_covariance(csi, NOISE_FLOORS[0] / 10), np.eye(SUBCARRIER_COUNT)
    inverses = [np.linalg.inv(covariance + floor * identity).T for floor in NOISE_FLOORS]
    return np.concatenate(inverses, axis=1).astype(np.complex64)


def compute_residual(
    csi: Complex[Array, "batch 52"],
    whitener: Complex[ArrayLike, "52 floors*52"],
    clipping: ArrayLike = 1.0,
) -> Float[Array, "batch 312"]:
    """Computes conj(h) * S⁻¹h, which is invariant to the common phase of a frame.

    Args:
        csi: The output of `align_csi`.
        whitener: The output of `fit_whitener`.
        clipping: Strength of the soft clipping at the lowest noise floor.

    Returns:
        The real and imaginary components at each noise floor, each floor at unit power.
    """
    whitened = split_complex(multiply_complex_matrix(csi, whitener), len(NOISE_FLOORS))
    finest, *coarser = (normalize_power(multiply_conjugate(x, csi)) for x in whitened)
    # Soft clipping keeps a spur on one subcarrier from dominating the others.
    finest = scale_complex(finest, jax.lax.rsqrt(clipping * compute_power(finest) + 0.5))
    return jnp.concatenate(
        [x for floor in (finest, *coarser) for x in (floor.real, floor.imag)], -1
    )


register_front_end("residual", ResidualFrontEnd)
