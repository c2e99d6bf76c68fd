"""Resampling, and detection of legacy preambles in a stream of samples.

The number of preambles depends on the data, which rules out `jax.jit`, so this module uses NumPy.
"""

import functools
import math
from fractions import Fraction

import numpy as np
from jaxtyping import Complex, Complex64, Float, Int
from numpy.lib.stride_tricks import sliding_window_view

from csi2q_jax.phy.ofdm import FFT_SIZE, FIELD_LENGTH, PREAMBLE_LENGTH, SAMPLE_RATE
from csi2q_jax.phy.receiver import GUARD, IDEAL_PREAMBLE, LTF_START, STF_PERIOD, WINDOW_BACKOFF

# The normalized autocorrelation of a periodic signal is SNR / (SNR + 1), so this requires 2 dB.
_MIN_AUTOCORRELATION = 0.6
# The fraction of the L-LTF's amplitude that the strongest path must carry.
_MIN_CROSS_CORRELATION = 0.35
_WINDOW_PERIOD_COUNT = 6
# The preamble starts within this many samples before and after the autocorrelation peak.
_SEARCH_BEFORE, _SEARCH_AFTER = 96, 48
_LAG_COUNT = _SEARCH_BEFORE + _SEARCH_AFTER
_TINY = np.finfo(np.float32).tiny
_LTF_TEMPLATE = IDEAL_PREAMBLE[LTF_START:].conj() / np.sqrt(2 * FFT_SIZE)
_MATCHED_FILTERS = np.stack(
    [np.pad(_LTF_TEMPLATE, (lag, _LAG_COUNT - lag)) for lag in range(_LAG_COUNT)],
    axis=1,
    dtype=np.complex64,
)


def compute_resampling_ratio(sample_rate: float) -> Fraction:
    """Approximates the ratio of 20 Msps to a sample rate.

    Args:
        sample_rate: Input rate in samples per second.

    Returns:
        Output samples per input sample.
    """
    return Fraction(SAMPLE_RATE / sample_rate).limit_denominator(2000)


def resample(
    signal: Complex64[np.ndarray, "*batch before"], sample_rate: float
) -> Complex64[np.ndarray, "*batch after"]:
    """Resamples the last axis to 20 Msps, without group delay.

    Args:
        signal: Baseband samples.
        sample_rate: Their rate in samples per second.

    Returns:
        The same values as `scipy.signal.resample_poly`, up to rounding.
    """
    ratio = compute_resampling_ratio(sample_rate)
    if ratio == 1:
        return signal
    step, overlap, matrix = _make_resampling_matrix(ratio)
    length = signal.shape[-1]
    padded = np.pad(signal, [(0, 0)] * (signal.ndim - 1) + [(overlap, overlap + -length % step)])
    windows = sliding_window_view(padded, len(matrix), axis=-1)[..., ::step, :]
    result = np.ascontiguousarray(windows).reshape(-1, len(matrix)) @ matrix
    return result.reshape(*signal.shape[:-1], -1)[..., : math.ceil(length * ratio)]


@functools.cache
def _make_resampling_matrix(
    ratio: Fraction,
) -> tuple[int, int, Complex64[np.ndarray, "before after"]]:
    """Expresses SciPy's polyphase filter as a matrix product, which is several times faster.

    The matrix maps `step` input samples, with `overlap` more on each side, to their output samples.
    """
    from scipy.signal import resample_poly

    up, down = ratio.as_integer_ratio()
    step, overlap = down * math.ceil(32 / down), math.ceil(10 / ratio)
    padding = down * math.ceil(overlap / down)
    impulses = np.eye(step + 2 * overlap, step + 2 * padding, padding - overlap, np.float32)
    responses = resample_poly(impulses, up, down, axis=-1)
    return (
        step,
        overlap,
        responses[:, int(padding * ratio) : int((padding + step) * ratio)].astype("c8"),
    )


def extract_segments(
    signal: Complex[np.ndarray, " samples"],
    starts: Int[np.ndarray, " frames"],
    length: int = PREAMBLE_LENGTH,
) -> Complex[np.ndarray, "frames length"]:
    """Extracts segments of a signal.

    Args:
        signal: Baseband samples.
        starts: Index of the first sample of each segment.
        length: Number of samples per segment.

    Returns:
        The segments, zero-padded where they extend beyond `signal`.
    """
    indices = np.add.outer(starts, np.arange(length))
    return signal.take(indices, mode="clip") * ((indices >= 0) & (indices < len(signal)))


def find_preambles(signal: Complex64[np.ndarray, " samples"]) -> Int[np.ndarray, " frames"]:
    """Detects legacy preambles.

    The autocorrelation of the L-STF gives a coarse position and the carrier frequency offset. A
    matched filter for the L-LTF then gives the timing, at which both fields must be periodic.

    Args:
        signal: Baseband samples at 20 Msps.

    Returns:
        The ascending start index of each preamble's strongest path. An index is slightly negative
        if `signal` begins within the first short symbols.
    """
    if len(signal) < PREAMBLE_LENGTH // 2:
        return np.zeros(0, int)
    # Squares of very large or small samples would overflow or underflow float32.
    signal = signal * (1 / max(np.abs(signal).max(), _TINY))
    peaks, offset = _detect_stf(signal)
    earliest = peaks - _SEARCH_BEFORE
    windows = extract_segments(signal, earliest + LTF_START, len(_MATCHED_FILTERS))
    angles = np.float32(-2 * np.pi * np.outer(offset, np.arange(windows.shape[1])))
    correlations = np.abs((windows * (np.cos(angles) + 1j * np.sin(angles))) @ _MATCHED_FILTERS)
    starts = earliest + correlations.argmax(axis=1)

    preambles = extract_segments(signal, starts)
    preambles -= preambles.mean(axis=1, keepdims=True)
    stf = preambles[:, 2 * STF_PERIOD : FIELD_LENGTH - WINDOW_BACKOFF]
    ltf = preambles[:, LTF_START - GUARD : -WINDOW_BACKOFF]
    is_preamble = (
        (_compute_autocorrelation(stf, STF_PERIOD) > _MIN_AUTOCORRELATION)
        & (_compute_autocorrelation(ltf, FFT_SIZE) > _MIN_AUTOCORRELATION)
        & (_compute_autocorrelation(ltf, STF_PERIOD) < _MIN_AUTOCORRELATION)
        & (
            correlations.max(axis=1)
            > _MIN_CROSS_CORRELATION * np.linalg.norm(preambles[:, LTF_START:], axis=1)
        )
    )
    starts = np.unique(starts[is_preamble])
    return starts[np.diff(starts, prepend=-2 * PREAMBLE_LENGTH) >= PREAMBLE_LENGTH]


def _compute_autocorrelation(
    fields: Complex[np.ndarray, "frames samples"], period: int
) -> Float[np.ndarray, " frames"]:
    early, late = fields[:, :-period], fields[:, period:]
    scale = np.linalg.norm(early, axis=1) * np.linalg.norm(late, axis=1)
    return np.abs(np.vecdot(early, late)) / (scale + _TINY)


def _detect_stf(
    signal: Complex64[np.ndarray, " samples"],
) -> tuple[Int[np.ndarray, " frames"], Float[np.ndarray, " frames"]]:
    """Returns the autocorrelation peaks at lag 16, and their offsets in cycles per sample."""
    periods = signal[: len(signal) // STF_PERIOD * STF_PERIOD].reshape(-1, STF_PERIOD)
    # A receiver's DC offset is periodic too, and the L-STF has no DC component.
    periods = periods - (periods @ np.full(STF_PERIOD, 1 / STF_PERIOD, np.complex64))[:, None]
    window = np.ones(_WINDOW_PERIOD_COUNT)
    correlation = np.convolve(np.vecdot(periods[:-1], periods[1:]), window, "valid")
    power = np.convolve(np.vecdot(periods, periods).real, window, "valid")
    score = np.abs(correlation) / (np.maximum(power[:-1], power[1:]) + _TINY)
    candidates = np.flatnonzero(score > _MIN_AUTOCORRELATION)
    neighborhoods = sliding_window_view(
        np.pad(score, _WINDOW_PERIOD_COUNT), 2 * _WINDOW_PERIOD_COUNT + 1
    )[candidates]
    peaks = candidates[neighborhoods.argmax(axis=1) == _WINDOW_PERIOD_COUNT]
    return peaks * STF_PERIOD, np.angle(correlation[peaks]) / (2 * np.pi * STF_PERIOD)
