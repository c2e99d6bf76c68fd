"""Propagation and reception of one frame.

Every random quantity is an argument, so the simulation is pure and differentiable.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Complex

from csi2q_jax.phy.channel import compute_frequency_response
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SAMPLE_RATE
from csi2q_jax.phy.transmitter import FREQUENCIES, MARGIN, apply_iq_imbalance
from csi2q_jax.utils.kernels import MATMUL_PRECISION, compute_phasor

PHASE_NOISE_TERM_COUNT = 16
_PHASE_NOISE_CORNER = 250e3
# These delays, in samples, and that of the channel together stay within the L-LTF's guard interval.
RIPPLE_DELAYS = np.arange(1, 21)

# All receivers share these impairments. `ReceiverFilter` has those that vary.
_RECEIVER_GAIN_IMBALANCE_DB = 0.1
_RECEIVER_PHASE_IMBALANCE = np.radians(0.5)
_RECEIVER_DC = 0.01
_RECEIVER_FILTER = 1 / np.sqrt(1 + (FREQUENCIES * SAMPLE_RATE / 9.3e6) ** 24)


def _compute_phase_noise_basis() -> np.ndarray:
    """Returns cosines that, with unit Gaussian weights, sum to unit one-pole phase noise."""
    orders = np.arange(PHASE_NOISE_TERM_COUNT)
    frequencies_hz = orders * SAMPLE_RATE / (2 * PREAMBLE_LENGTH)
    powers = np.where(orders, 1, 0.5) / (1 + (frequencies_hz / _PHASE_NOISE_CORNER) ** 2)
    times = (np.arange(PREAMBLE_LENGTH) + 0.5) / PREAMBLE_LENGTH
    basis = np.sqrt(np.where(orders, 2, 1) * powers)[:, None] * np.cos(
        np.pi * np.outer(orders, times)
    )
    return basis / np.sqrt(powers.sum())


class Conditions(NamedTuple):
    """The channel, offsets and noise of one frame at one antenna."""

    taps: ArrayLike  # complex, at the channel's `DELAYS`
    delay: ArrayLike  # timing error in samples; positive if the preamble is late
    carrier_offset: ArrayLike  # cycles per sample
    phase_noise: ArrayLike  # `PHASE_NOISE_TERM_COUNT` Gaussians, scaled to the RMS in radians
    noise: ArrayLike  # complex, one value per sample


class ReceiverFilter(NamedTuple):
    """The baseband response of one receiver in one gain state."""

    ripple: ArrayLike  # complex taps at `RIPPLE_DELAYS`, relative to the main tap
    high_pass_corner: ArrayLike  # cycles per sample; 0 disables the filter that blocks DC


def receive(spectrum: Complex[Array, " 384"], conditions: Conditions) -> Complex[Array, " 320"]:
    """Simulates the channel and the receiver's front end.

    Args:
        spectrum: The result of `transmit`.
        conditions: The random quantities of this frame.

    Returns:
        The received preamble, at about unit power after automatic gain control.
    """
    delay = compute_phasor(jnp.asarray(conditions.delay) * (-2 * np.pi * FREQUENCIES))
    response = compute_frequency_response(jnp.asarray(conditions.taps), FREQUENCIES) * delay
    signal = jnp.fft.ifft(spectrum * response * _RECEIVER_FILTER)[MARGIN:-MARGIN]

    phase = jnp.matmul(
        conditions.phase_noise, _compute_phase_noise_basis(), precision=MATMUL_PRECISION
    )
    phase += conditions.carrier_offset * (2 * np.pi * np.arange(PREAMBLE_LENGTH))
    signal = signal * compute_phasor(phase) + conditions.noise

    signal *= (jnp.vdot(signal, signal, precision=MATMUL_PRECISION).real / PREAMBLE_LENGTH) ** -0.5
    return (
        apply_iq_imbalance(signal, _RECEIVER_GAIN_IMBALANCE_DB, _RECEIVER_PHASE_IMBALANCE)
        + _RECEIVER_DC
    )


def apply_receiver_filter(
    preamble: Complex[Array, " 320"], receiver: ReceiverFilter
) -> Complex[Array, " 320"]:
    """Applies a receiver's passband ripple and its first-order high-pass filter.

    The preamble still has its carrier frequency offset, so the high-pass filter attenuates the
    subcarriers -1 and 1 unequally, as on real receivers. The convolution is circular, which affects
    only the first short symbols, and channel estimation skips those.

    Args:
        preamble: The result of `receive`.
        receiver: The filter.

    Returns:
        The filtered preamble.
    """
    frequencies = np.fft.fftfreq(PREAMBLE_LENGTH)
    exponentials = np.exp(-2j * np.pi * np.outer(RIPPLE_DELAYS, frequencies))
    ripple = 1 + jnp.matmul(receiver.ripple, exponentials, precision=MATMUL_PRECISION)
    corner = jnp.asarray(receiver.high_pass_corner)
    high_pass = 1 - corner / (jnp.maximum(corner, 1e-9) + 1j * frequencies)
    return jnp.fft.ifft(jnp.fft.fft(preamble) * ripple * high_pass)
