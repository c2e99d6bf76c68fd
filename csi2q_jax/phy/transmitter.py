"""An 802.11 transmitter with hardware impairments. docs/simulator.md justifies each range."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Complex, Float

from csi2q_jax.phy.ofdm import FFT_SIZE, PREAMBLE_LENGTH, SAMPLE_RATE, SUBCARRIER_COUNT
from csi2q_jax.phy.receiver import IDEAL_PREAMBLE, synthesize_preamble
from csi2q_jax.utils.kernels import MATMUL_PRECISION, compute_phasor

CARRIER = 2.462e9
# Zero padding on each side of the preamble, so that circular convolution equals linear convolution.
MARGIN = 32
BURST_LENGTH = PREAMBLE_LENGTH + 2 * MARGIN
FREQUENCIES = np.fft.fftfreq(BURST_LENGTH)

_RIPPLE_COUNT = 6
HARDWARE_DRAW_COUNT = 9 + 2 * _RIPPLE_COUNT
NEPERS_PER_DB = np.log(10) / 20
# Oversampling by two keeps the amplifier's third-order products from aliasing into the band.
_OVERSAMPLED_FREQUENCIES = 2 * np.fft.fftfreq(2 * BURST_LENGTH)
_IN_BAND = np.r_[: BURST_LENGTH // 2, -BURST_LENGTH // 2 : 0] % (2 * BURST_LENGTH)
_RIPPLE_BASIS = np.exp(
    -2j * np.pi * np.outer(np.arange(1, _RIPPLE_COUNT + 1), _OVERSAMPLED_FREQUENCIES)
)
# The outermost subcarriers are at -1 and 1.
_BAND_POSITIONS = _OVERSAMPLED_FREQUENCIES * FFT_SIZE / 26
_DROOP_SHAPE = _BAND_POSITIONS**8
_IMAGE_BASIS = np.stack([_BAND_POSITIONS, _BAND_POSITIONS**2])


def _compute_oversampled_spectrum(
    preamble: Complex[np.ndarray, " 320"],
) -> Complex[np.ndarray, " 768"]:
    spectrum = np.zeros(2 * BURST_LENGTH, complex)
    spectrum[_IN_BAND] = 2 * np.fft.fft(np.pad(preamble, MARGIN))
    return spectrum


_IDEAL_SPECTRUM = _compute_oversampled_spectrum(IDEAL_PREAMBLE)
_IMAGE_SPECTRUM = _compute_oversampled_spectrum(IDEAL_PREAMBLE.conj())
_SUBCARRIER_SPECTRA = np.stack(
    [*map(_compute_oversampled_spectrum, synthesize_preamble(np.eye(SUBCARRIER_COUNT)))]
)


class Hardware(NamedTuple):
    """The hardware impairments of one transmitter."""

    carrier_offset: ArrayLike  # cycles per sample
    phase_noise: ArrayLike  # radians, root mean square
    gain_imbalance_db: ArrayLike
    phase_imbalance: ArrayLike  # radians
    leakage: ArrayLike  # complex, relative to a signal of unit power
    backoff_db: ArrayLike  # from the amplifier's saturation to the signal's mean power
    smoothness: ArrayLike  # Rapp's p
    droop_db: ArrayLike  # the filter's loss on the outermost subcarriers
    ripple_db: ArrayLike  # complex, one term for each of 1 to 6 periods across the band


class Distortion(NamedTuple):
    """The fine structure of a real transmitter's fingerprint, which `Hardware` lacks.

    Attributes:
        image: The complex amplitudes, on the outermost subcarrier, of an image that grows with the
            frequency and of one that grows with its square. A mismatch of the I and Q branches'
            delays and filters causes them.
        subcarrier_errors: The complex relative error of each subcarrier.
    """

    image: Complex[ArrayLike, "*devices 2"]
    subcarrier_errors: Complex[ArrayLike, "*devices 52"]


def make_hardware(draws: Float[np.ndarray, "*devices 21"]) -> Hardware:
    """Maps uniform draws to the impairment ranges of standard-compliant radios.

    Args:
        draws: `HARDWARE_DRAW_COUNT` numbers in [0, 1) per device.

    Returns:
        The impairments, with the leading axes of `draws`.
    """

    def scale_column(column: int, low: float, high: float) -> np.ndarray:
        return low + (high - low) * draws[..., column]

    ripple_magnitude, ripple_phase = np.split(draws[..., 9:], 2, axis=-1)
    return Hardware(
        carrier_offset=scale_column(0, -20e-6, 20e-6) * CARRIER / SAMPLE_RATE,
        phase_noise=np.radians(scale_column(1, 0.5, 1.5)),
        gain_imbalance_db=scale_column(2, -0.5, 0.5),
        phase_imbalance=np.radians(scale_column(3, -3, 3)),
        leakage=10 ** (scale_column(4, -40, -25) / 20)
        * np.exp(1j * scale_column(5, -np.pi, np.pi)),
        backoff_db=scale_column(6, 8, 12),
        smoothness=scale_column(7, 2, 3),
        droop_db=scale_column(8, 0, 2),
        ripple_db=0.15 * ripple_magnitude * np.exp(2j * np.pi * ripple_phase),
    )


def apply_iq_imbalance(
    signal: Complex[Array, "*shape"], gain_db: ArrayLike, phase: ArrayLike
) -> Complex[Array, "*shape"]:
    """Applies the IQ imbalance of a quadrature mixer.

    Args:
        signal: Baseband samples.
        gain_db: Gain of the Q branch relative to the I branch.
        phase: Deviation from quadrature, in radians.

    Returns:
        The distorted samples.
    """
    skew = compute_phasor(jnp.asarray(phase))
    quadrature = jnp.exp(NEPERS_PER_DB * gain_db) * signal.imag
    return jax.lax.complex(signal.real - skew.imag * quadrature, skew.real * quadrature)


def apply_rapp_amplifier(
    signal: Complex[Array, "*shape"], backoff_db: ArrayLike, smoothness: ArrayLike
) -> Complex[Array, "*shape"]:
    """Applies the Rapp power amplifier model, x / (1 + |x / saturation|^2p)^(1 / 2p).

    Args:
        signal: Baseband samples with unit mean power.
        backoff_db: Saturation power relative to the mean power.
        smoothness: The exponent p.

    Returns:
        The distorted samples.
    """
    relative_power = (signal.real**2 + signal.imag**2) * jnp.exp(-2 * NEPERS_PER_DB * backoff_db)
    return signal * (1 + relative_power**smoothness) ** (-0.5 / smoothness)


def transmit(hardware: Hardware, distortion: Distortion | None = None) -> Complex[Array, " 384"]:
    """Simulates one device's transmission of the preamble.

    The carrier frequency offset and the phase noise vary per frame, so `receive` applies them.

    Args:
        hardware: The impairments of one device.
        distortion: Its further impairments, if any.

    Returns:
        The spectrum of the zero-padded preamble at `FREQUENCIES`.
    """
    ripple_db = jnp.matmul(hardware.ripple_db, _RIPPLE_BASIS, precision=MATMUL_PRECISION)
    gain = jnp.exp(NEPERS_PER_DB * (ripple_db.real - hardware.droop_db * _DROOP_SHAPE))
    response = gain * compute_phasor(NEPERS_PER_DB * ripple_db.imag)
    spectrum = _IDEAL_SPECTRUM if distortion is None else _compute_distorted_spectrum(distortion)
    signal = jnp.fft.ifft(response * spectrum)
    signal = apply_iq_imbalance(signal, hardware.gain_imbalance_db, hardware.phase_imbalance)
    signal = apply_rapp_amplifier(
        signal + hardware.leakage, hardware.backoff_db, hardware.smoothness
    )
    return jnp.fft.fft(signal)[_IN_BAND] / 2


def _compute_distorted_spectrum(distortion: Distortion) -> Complex[Array, " 768"]:
    image_gain = jnp.matmul(distortion.image, _IMAGE_BASIS, precision=MATMUL_PRECISION)
    error = jnp.matmul(
        distortion.subcarrier_errors, _SUBCARRIER_SPECTRA, precision=MATMUL_PRECISION
    )
    return error + image_gain * _IMAGE_SPECTRUM + _IDEAL_SPECTRUM
