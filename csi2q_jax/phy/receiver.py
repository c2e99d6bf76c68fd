"""Carrier frequency offset estimation, channel estimation and equalization of a preamble."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float

from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import (
    FFT_SIZE,
    FIELD_LENGTH,
    LTF,
    LTF_GUARD,
    PREAMBLE_LENGTH,
    STF,
    SUBCARRIER_COUNT,
    SUBCARRIERS,
    compute_subcarrier_exponentials,
)
from csi2q_jax.utils.kernels import MATMUL_PRECISION, compute_phasor

ESTIMATORS = ("ls", "mmse")
STF_PERIOD = 16
GUARD = 16
# A late FFT window causes inter-symbol interference and an early one does not, so receivers start
# early: here by a quarter of the guard interval. This leaves a phase slope in the CSI.
WINDOW_BACKOFF = GUARD // 4
_MAX_DELAY = GUARD - WINDOW_BACKOFF
LTF_START = FIELD_LENGTH + LTF_GUARD

_FIELD = np.arange(FIELD_LENGTH)


def synthesize_preamble(
    gains: Complex[np.ndarray, "*batch 52"],
) -> Complex[np.ndarray, "*batch 320"]:
    """Returns the L-STF and the L-LTF, with each subcarrier multiplied by its entry of `gains`."""
    fields = [
        gains * STF @ compute_subcarrier_exponentials(_FIELD),
        gains * LTF @ compute_subcarrier_exponentials(_FIELD - LTF_GUARD),
    ]
    return np.concatenate(fields, axis=-1) / np.sqrt(SUBCARRIER_COUNT)


IDEAL_PREAMBLE = synthesize_preamble(np.ones(SUBCARRIER_COUNT))
_LEAST_SQUARES_MATRIX = (
    compute_subcarrier_exponentials(np.arange(FFT_SIZE)).conj().T
    * LTF
    * np.sqrt(SUBCARRIER_COUNT)
    / FFT_SIZE
)
_matmul = functools.partial(jnp.matmul, precision=MATMUL_PRECISION)
_inner = functools.partial(jnp.vecdot, precision=MATMUL_PRECISION)


def _compute_rotation(
    frequency: Float[Array, "*batch"], length: int
) -> Complex[Array, "*batch length"]:
    radians_per_cycle = np.float32(2 * np.pi * np.arange(length))
    return compute_phasor(
        jnp.tensordot(frequency, radians_per_cycle, axes=0, precision=MATMUL_PRECISION)
    )


def _measure_phase_advance(
    field: Complex[Array, "*batch samples"], period: int
) -> Float[Array, "*batch"]:
    """Returns the phase advance over one `period` of a periodic signal, in cycles."""
    return jnp.angle(_inner(field[..., :-period], field[..., period:])) / (2 * np.pi)


def estimate_carrier_offset(preamble: Complex[Array, "*batch 320"]) -> Float[Array, "*batch"]:
    """Estimates the carrier frequency offset.

    The L-LTF gives a fine but ambiguous estimate, and the L-STF resolves the ambiguity. The first
    three short symbols are excluded, because the automatic gain control is still settling.

    Args:
        preamble: L-STF and L-LTF at 20 Msps.

    Returns:
        The offset in cycles per sample, within +-1/32 (625 kHz).
    """
    coarse = _measure_phase_advance(
        preamble[..., 3 * STF_PERIOD : FIELD_LENGTH - WINDOW_BACKOFF], STF_PERIOD
    )
    fine = _measure_phase_advance(preamble[..., LTF_START - GUARD : -WINDOW_BACKOFF], FFT_SIZE)
    return (fine + jnp.round(coarse * FFT_SIZE / STF_PERIOD - fine)) / FFT_SIZE


def _estimate_least_squares(
    preamble: Complex[Array, "*batch 320"], offset: Float[Array, "*batch"], backoff: int
) -> tuple[Complex[Array, "*batch 52"], Float[Array, "*batch 1"]]:
    """Returns the channel, and its noise power from the difference of the two L-LTF symbols."""
    start = LTF_START - backoff
    window = preamble[..., start : start + 2 * FFT_SIZE] * _compute_rotation(-offset, 2 * FFT_SIZE)
    first, second = jnp.split(window, 2, axis=-1)
    noise = _inner(first - second, first - second).real[..., None] / (4 * FFT_SIZE)
    return _matmul((first + second) / 2, _LEAST_SQUARES_MATRIX), noise * SUBCARRIER_COUNT / FFT_SIZE


def _apply_wiener_filter(
    channel: Complex[Array, "*batch 52"], noise: Float[Array, "*batch 1"], backoff: int
) -> Complex[Array, "*batch 52"]:
    """Returns R (R + noise I)^-1 h, for a uniform delay profile over one guard interval."""
    spacing = np.subtract.outer(SUBCARRIERS, SUBCARRIERS) / FFT_SIZE
    mean_delay = backoff - WINDOW_BACKOFF + GUARD / 2
    eigenvalues, eigenvectors = np.linalg.eigh(
        np.sinc(GUARD * spacing) * np.exp(-2j * np.pi * mean_delay * spacing)
    )
    power = _inner(channel, channel).real / SUBCARRIER_COUNT
    prior = jnp.tensordot(power, np.maximum(eigenvalues, 0), axes=0, precision=MATMUL_PRECISION)
    gain = prior / (prior + noise + jnp.finfo(jnp.float32).tiny)
    return _matmul(gain * _matmul(channel, eigenvectors.conj()), eigenvectors.T)


@functools.partial(jax.jit, static_argnames=("estimator", "backoff"))
def estimate_channel(
    preamble: Complex[Array, "*batch 320"], estimator: str = "ls", backoff: int = WINDOW_BACKOFF
) -> Complex[Array, "*batch 52"]:
    """Estimates CSI from the L-LTF, after removing the carrier frequency offset.

    Args:
        preamble: L-STF and L-LTF at 20 Msps.
        estimator: "ls" for least squares, or "mmse" to apply a Wiener filter across subcarriers.
        backoff: Number of samples by which the FFT window starts early. It rotates subcarrier k by
            -2 pi k backoff / 64. With 0, `IDEAL_PREAMBLE` gives all ones.

    Returns:
        The CSI that a receiver would report.

    Raises:
        InputError: `estimator` is unknown, or `backoff` is outside the guard interval.
    """
    if estimator not in ESTIMATORS:
        raise InputError(f"estimator must be 'ls' or 'mmse', got {estimator!r}.")
    if not 0 <= backoff <= GUARD:
        raise InputError(f"backoff must be 0 to {GUARD} samples, got {backoff}.")
    channel, noise = _estimate_least_squares(preamble, estimate_carrier_offset(preamble), backoff)
    return _apply_wiener_filter(channel, noise, backoff) if estimator == "mmse" else channel


@jax.jit
def equalize_preamble(preamble: Complex[Array, "*batch 320"]) -> Complex[Array, "*batch 320"]:
    """Removes the channel with an MMSE equalizer, and keeps the carrier frequency offset.

    Each segment is equalized through the nearest 64-sample window that has no multipath from before
    its field. Only the 52 subcarriers are kept, because the channel is unknown elsewhere.

    Args:
        preamble: L-STF and L-LTF at 20 Msps.

    Returns:
        The equalized preamble.
    """
    offset = estimate_carrier_offset(preamble)
    rotation = _compute_rotation(offset, PREAMBLE_LENGTH)
    derotated = preamble * rotation.conj()
    channel, noise = _estimate_least_squares(derotated, jnp.zeros_like(offset), WINDOW_BACKOFF)
    weights = channel.conj() / (jnp.abs(channel) ** 2 + noise + jnp.finfo(jnp.float32).tiny)
    exponentials = compute_subcarrier_exponentials(np.arange(FFT_SIZE))
    segments = []
    for start, stop in ((0, 32), (32, 96), (96, 160), (160, 192), (192, 256), (256, 320)):
        window = max(start - WINDOW_BACKOFF, start // FIELD_LENGTH * FIELD_LENGTH + _MAX_DELAY)
        spectrum = _matmul(
            derotated[..., window : window + FFT_SIZE], exponentials.conj().T / FFT_SIZE
        )
        times = np.arange(start, stop) - window - WINDOW_BACKOFF
        segments.append(_matmul(spectrum * weights, compute_subcarrier_exponentials(times)))
    return jnp.concatenate(segments, axis=-1) * rotation
