"""Reference waveforms, built with NumPy and SciPy only."""

import numpy as np
from scipy.signal import resample_poly

from csi2q_jax.phy.ofdm import LTF, STF, SUBCARRIERS


def make_symbol(values):
    bins = np.zeros(64, complex)
    bins[SUBCARRIERS] = values
    return np.fft.ifft(bins) * 64 / np.sqrt(52)


PREAMBLE = np.concatenate([np.tile(make_symbol(STF), 3)[:160], np.tile(make_symbol(LTF), 3)[32:]])


def make_noise(rng, *shape, snr_db=0):
    return 10 ** (-snr_db / 20) * (rng.normal(size=shape) + 1j * rng.normal(size=shape)) / 2**0.5


def make_packet(rng, symbols=4):
    data = [np.tile(make_symbol(rng.choice([1, -1, 1j, -1j], 52)), 2)[48:] for _ in range(symbols)]
    return np.concatenate([PREAMBLE, *data])


def make_recording(starts, length, *, seed=0, snr_db=30, offset_hz=0.0, taps=(1,), up=1, down=1):
    rng = np.random.default_rng(seed)
    signal = np.zeros(length + 1000, complex)
    for start in starts:
        signal[start : start + 640] += make_packet(rng)
    signal = np.convolve(signal, taps)[:length] + make_noise(rng, length, snr_db=snr_db)
    signal *= np.exp(2j * np.pi * offset_hz / 20e6 * np.arange(length))
    return (0.1 * resample_poly(signal, up, down)).astype(np.complex64)


def compute_correlation(first, second):
    """Returns the magnitude of the normalized correlation along the last axis."""
    scale = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return np.abs(np.vecdot(first, second)) / scale
