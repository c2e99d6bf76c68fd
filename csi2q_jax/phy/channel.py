"""Indoor multipath channels: the TGn models B, C and D (IEEE 802.11-03/940r4)."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, PRNGKeyArray

from csi2q_jax.phy.ofdm import FFT_SIZE, SAMPLE_RATE, SUBCARRIERS
from csi2q_jax.utils.kernels import MATMUL_PRECISION

DELAYS = 1e-9 * np.array([*range(0, 100, 10), 110, 140, 170, 200, 240, 290, 340, 390])
TAP_COUNT = len(DELAYS)

# Each model's clusters, as the first tap's index and the taps' powers in dB.
_CLUSTERS = {
    "B": {
        0: [0, -5.4, -10.8, -16.2, -21.7],
        2: [-3.2, -6.3, -9.4, -12.5, -15.6, -18.7, -21.8],
    },
    "C": {
        0: [0, -2.1, -4.3, -6.5, -8.6, -10.8, -13, -15.2, -17.3, -19.5],
        6: [-5, -7.2, -9.3, -11.5, -13.7, -15.8, -18, -20.2],
    },
    "D": {
        0: [0, -0.9, -1.7, -2.6, -3.5, -4.3, -5.2, -6.1, -6.9, -7.8,
            -9, -11.1, -13.7, -16.3, -19.3, -23.2],
        10: [-6.6, -9.5, -12.1, -14.7, -17.4, -21.9, -25.5],
        14: [-18.8, -23.2, -25.2, -26.7],
    },
}  # fmt: skip
# Rician K-factors: line-of-sight power over the first tap's scattered power.
_K_FACTORS = {"B": 1.0, "C": 1.0, "D": 2.0}

TGN_MODELS = tuple(f"{letter}-{condition}" for letter in _CLUSTERS for condition in ("los", "nlos"))
MODELS = (*TGN_MODELS, "flat")


def _compute_tap_amplitudes(model: str) -> Float[np.ndarray, "2 18"]:
    """Returns the line-of-sight and scattered amplitude of each tap, with unit total power."""
    direct, scattered = power = np.zeros((2, TAP_COUNT))
    if model == "flat":
        direct[0] = 1
    else:
        letter, condition = model.split("-")
        for first_tap, decibels in _CLUSTERS[letter].items():
            scattered[first_tap : first_tap + len(decibels)] += 10 ** (np.array(decibels) / 10)
        direct[0] = _K_FACTORS[letter] * scattered[0] if condition == "los" else 0
    return np.sqrt(power / power.sum())


DIRECT, SCATTERED = np.stack([_compute_tap_amplitudes(model) for model in MODELS], axis=1)

# Most indoor multipath is static. The remaining power follows TGn's bell-shaped Doppler spectrum,
# 1 / (1 + 9 (f / spread)^2) up to five spreads, as sinusoids at its quantiles.
_TIME_VARYING_POWER = 0.1
_DOPPLER_SPREAD = 2.7  # Hz: 1.2 km/h at 2.4 GHz
_SINUSOID_COUNT = 12
_QUANTILES = (np.arange(_SINUSOID_COUNT) + 0.5) / _SINUSOID_COUNT
_DOPPLERS = _DOPPLER_SPREAD / 3 * np.tan(np.arctan(15) * (2 * _QUANTILES - 1))
DOPPLER_TERM_COUNT = 1 + _SINUSOID_COUNT


def compute_doppler_weights(
    seconds: Float[np.ndarray, " frames"],
) -> Complex[np.ndarray, "frames 13"]:
    """Computes the weights of a sum-of-sinusoids fading process.

    Args:
        seconds: Time of each frame.

    Returns:
        Weights that combine `DOPPLER_TERM_COUNT` unit Gaussians into a time-varying one.
    """
    time_varying = np.sqrt(_TIME_VARYING_POWER / _SINUSOID_COUNT) * np.exp(
        2j * np.pi * np.outer(seconds, _DOPPLERS)
    )
    return np.column_stack([np.full(len(seconds), np.sqrt(1 - _TIME_VARYING_POWER)), time_varying])


def compute_frequency_response(
    taps: Complex[Array, "*batch 18"], frequencies: Float[np.ndarray, " bins"]
) -> Complex[Array, "*batch bins"]:
    """Computes the frequency response of a tapped delay line.

    Args:
        taps: Complex gains at `DELAYS`.
        frequencies: Frequencies in cycles per sample.

    Returns:
        The response at each frequency.
    """
    exponentials = np.exp(-2j * np.pi * np.outer(DELAYS * SAMPLE_RATE, frequencies))
    return jnp.matmul(taps, exponentials, precision=MATMUL_PRECISION)


def draw_responses(
    key: PRNGKeyArray, count: int, models: tuple[str, ...] = TGN_MODELS
) -> Complex[Array, "count 52"]:
    """Draws independent channels with unit mean power.

    Args:
        key: PRNG key.
        count: Number of channels.
        models: Elements of `MODELS`, from which each channel's model is drawn uniformly.

    Returns:
        The frequency responses on the 52 subcarriers.
    """
    model_key, tap_key = jax.random.split(key)
    model_indices = jax.random.choice(
        model_key, jnp.array([MODELS.index(m) for m in models]), (count,)
    )
    fading = jax.random.normal(tap_key, (count, TAP_COUNT), jnp.complex64)
    taps = jnp.asarray(DIRECT)[model_indices] + jnp.asarray(SCATTERED)[model_indices] * fading
    return compute_frequency_response(taps, SUBCARRIERS / FFT_SIZE)
