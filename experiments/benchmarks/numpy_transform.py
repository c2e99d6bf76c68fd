"""The paper's transform in vectorized NumPy: a baseline, and the reference network's front end."""

import numpy as np
from jaxtyping import Bool, Complex64

from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SUBCARRIER_COUNT
from csi2q_jax.phy.preamble import synthesize_preamble
from csi2q_jax.phy.transform import MAX_JITTERS, MIN_PHASE_STEP

# Synthesis is linear, so its matrix is its response to the identity.
_SYNTHESIS_MATRIX = np.asarray(synthesize_preamble(np.eye(SUBCARRIER_COUNT, dtype=np.complex64)))


def transform_with_numpy(
    csi: Complex64[np.ndarray, "frames 52"],
) -> tuple[Complex64[np.ndarray, "frames 320"], Bool[np.ndarray, " frames"]]:
    """Returns the preambles and the `usable` flags of `csi2q_jax.transform(csi)`."""
    steps = np.angle(csi[:, 1:] * csi[:, :-1].conj())
    steps[np.abs(steps) <= MIN_PHASE_STEP] = 0
    previous_step, step, next_step = steps[:, :-2], steps[:, 1:-1], steps[:, 2:]
    is_jitter = (step * previous_step < 0) & (step * next_step < 0)
    corrected = csi.copy()
    corrected[:, 2:-1][is_jitter] *= np.exp(0.5j * (next_step[is_jitter] - step[is_jitter]))
    divisors = np.concatenate([corrected[:, 1:2], corrected[:, :-1]], axis=1)
    ratios = np.divide(corrected, divisors, out=np.zeros_like(corrected), where=divisors != 0)
    preamble = ratios @ _SYNTHESIS_MATRIX
    components = preamble.view(np.float32)
    mean_power = np.einsum("fs,fs->f", components, components)[:, None] / PREAMBLE_LENGTH
    components *= (mean_power + 1e-30) ** -0.5
    return preamble, is_jitter.sum(1) <= MAX_JITTERS
