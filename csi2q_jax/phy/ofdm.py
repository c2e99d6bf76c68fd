"""Constants of the 20 MHz legacy OFDM preamble (IEEE 802.11-2020, 17.3.3). Imports no JAX."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from jaxtyping import Complex

SAMPLE_RATE = 20e6
FFT_SIZE = 64
FIELD_LENGTH = 160
PREAMBLE_LENGTH = 2 * FIELD_LENGTH
LTF_GUARD = 32

SUBCARRIERS = np.concatenate([np.arange(-26, 0), np.arange(1, 27)])
SUBCARRIER_COUNT = len(SUBCARRIERS)

_STF_SIGNS = np.array([1, -1, 1, -1, -1, 1, -1, -1, 1, 1, 1, 1])
STF = np.zeros(SUBCARRIER_COUNT, complex)
STF[SUBCARRIERS % 4 == 0] = np.sqrt(13 / 6) * (1 + 1j) * _STF_SIGNS

_LTF_SIGNS = "++--++-+-++++++--++-+-++++" + "+--++-+-+-----++--+-+-++++"
LTF = np.array([1.0 if sign == "+" else -1.0 for sign in _LTF_SIGNS])


def compute_subcarrier_exponentials(samples: np.ndarray) -> Complex[np.ndarray, "52 samples"]:
    """Evaluates the unit complex exponential of each subcarrier.

    Args:
        samples: Times, in samples.

    Returns:
        exp(2j pi k n / 64) for each subcarrier k and time n.
    """
    return np.exp(2j * np.pi * np.outer(SUBCARRIERS, samples) / FFT_SIZE)
