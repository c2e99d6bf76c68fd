"""Synthesis of the 320 samples of a legacy preamble from 52 subcarriers (Eq. 9-18)."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Complex, Inexact

from csi2q_jax.phy import ofdm
from csi2q_jax.utils.kernels import multiply_complex_matrix

_SAMPLES = np.arange(ofdm.PREAMBLE_LENGTH)
_LTF_SAMPLES = _SAMPLES - ofdm.FIELD_LENGTH - ofdm.LTF_GUARD
_STF_BASIS = np.complex64(ofdm.STF[:, None] * ofdm.compute_subcarrier_exponentials(_SAMPLES))
_LTF_BASIS = np.complex64(ofdm.LTF[:, None] * ofdm.compute_subcarrier_exponentials(_LTF_SAMPLES))
_IS_STF = (_SAMPLES[None] < ofdm.FIELD_LENGTH).astype(np.float32)
_IS_START = (_SAMPLES[None] == 0).astype(np.float32)
_IS_BOUNDARY = (_SAMPLES[None] == ofdm.FIELD_LENGTH).astype(np.float32)
# Both fields are periodic, except for the two windowed samples. So only 82 samples are distinct:
# the first, a short symbol, the field boundary and a long symbol.
DISTINCT_SAMPLES = np.r_[0, 16:32, 160, 192:256]
_SEGMENTS = ((0, 1), (2, 17), *[(1, 17)] * 9, (17, 18), (51, 82), (18, 82), (18, 82))
REPEAT_COUNTS = np.bincount(np.concatenate([np.arange(*segment) for segment in _SEGMENTS]))


def repeat_symbols(distinct: Inexact[Array, "*batch 82*n"]) -> Inexact[Array, "*batch 320*n"]:
    """Expands the distinct samples of a preamble.

    Args:
        distinct: The `DISTINCT_SAMPLES`, with `n` consecutive values each.

    Returns:
        The whole preamble in the same layout.
    """
    n = distinct.shape[-1] // len(DISTINCT_SAMPLES)
    return jnp.concatenate([distinct[..., n * start : n * stop] for start, stop in _SEGMENTS], -1)


def build_synthesis_matrix(
    stf_weight: ArrayLike = 1.0, ltf_weight: ArrayLike = 1.0, window: ArrayLike = 1.0
) -> Complex[Array, "52 320"]:
    """Builds the linear map from subcarriers to preamble samples.

    At 20 Msps the standard's 100 ns window affects two samples: it halves the first, and averages
    the two fields at their boundary.

    Args:
        stf_weight: Weight of the L-STF.
        ltf_weight: Weight of the L-LTF.
        window: Strength of the window; 0 is rectangular.

    Returns:
        A matrix whose row k is the preamble of subcarrier k alone.
    """
    stf_window = _IS_STF + window * (_IS_BOUNDARY - _IS_START) / 2
    ltf_window = 1 - _IS_STF - window * _IS_BOUNDARY / 2
    return jnp.asarray(stf_weight * stf_window * _STF_BASIS + ltf_weight * ltf_window * _LTF_BASIS)


@jax.jit
def synthesize_preamble(csi: Complex[ArrayLike, "*batch 52"]) -> Complex[Array, "*batch 320"]:
    """Synthesizes the preamble that a channel with the given frequency response would deliver.

    Args:
        csi: The response on subcarriers -26..-1, 1..26.

    Returns:
        The L-STF and L-LTF. All-ones CSI gives 64 times the example in the standard's annex.
    """
    matrix = build_synthesis_matrix()[:, DISTINCT_SAMPLES]
    return repeat_symbols(multiply_complex_matrix(jnp.asarray(csi), matrix))
