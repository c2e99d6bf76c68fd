"""The inputs of the baselines: aligned CSI for DeepCRF, and micro-CSI for CSI-RFF."""

import abc

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax import FrontEnd, InputError
from csi2q_jax.features.front_end import State
from csi2q_jax.features.residual import align_csi
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT, compute_subcarrier_exponentials
from csi2q_jax.utils.kernels import compute_phase, compute_power, multiply_complex_matrix

_MAX_GRADIENT_VARIANCE = 2e-3
_TAP_RESPONSES = compute_subcarrier_exponentials(-np.arange(-8, 9))
_TAP_PROJECTION = (_TAP_RESPONSES @ np.linalg.pinv(_TAP_RESPONSES)).T.astype(np.complex64)


def normalize_csi(csi: Complex[Array, "*batch 52"]) -> Complex[Array, "*batch 52"]:
    """Returns `csi` without its gain, timing offset and common phase, which vary per frame."""
    aligned = align_csi(csi)
    return aligned * jnp.exp(-1j * compute_phase(aligned.sum(-1, keepdims=True)))


def compute_micro_csi(csi: Complex[Array, "*batch 52"]) -> Complex[Array, "*batch 52"]:
    """Returns `csi`, without its timing offset, divided by its projection on delay taps -8..8."""
    aligned = align_csi(csi)
    channel = multiply_complex_matrix(aligned, _TAP_PROJECTION)
    return aligned * jnp.conj(channel) / (compute_power(channel) + 1e-12)


def is_smooth(micro_csi: Complex[Array, "*batch 52"]) -> Bool[Array, "*batch"]:
    """Returns whether the gradient of `micro_csi` across subcarriers has a variance below 2e-3."""
    return jnp.asarray(jnp.gradient(micro_csi, axis=-1)).var(-1) < _MAX_GRADIENT_VARIANCE


class _CsiFrontEnd(FrontEnd):
    """Gives one complex value per subcarrier, as `[batch, 52, 2]` real and imaginary components."""

    @abc.abstractmethod
    def transform_csi(self, csi: Complex[Array, "batch 52"]) -> Complex[Array, "batch 52"]:
        """Returns the complex features of `csi`."""

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        if samples.shape[-1] != SUBCARRIER_COUNT:
            raise InputError("The baselines need CSI, and these frames are preambles. Give CSI.")
        return {}

    def apply(
        self, state: State, samples: Complex[Array, "batch 52"]
    ) -> tuple[Float[Array, "batch 52 2"], Bool[Array, " batch"]]:
        features = self.transform_csi(samples)
        return jnp.stack([features.real, features.imag], -1), jnp.ones(len(samples), bool)


class AlignedCsiFrontEnd(_CsiFrontEnd):
    """Applies `normalize_csi`."""

    def transform_csi(self, csi: Complex[Array, "batch 52"]) -> Complex[Array, "batch 52"]:
        return normalize_csi(csi)


class MicroCsiFrontEnd(_CsiFrontEnd):
    """Applies `compute_micro_csi`."""

    def transform_csi(self, csi: Complex[Array, "batch 52"]) -> Complex[Array, "batch 52"]:
        return compute_micro_csi(csi)
