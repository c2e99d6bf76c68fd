import numpy as np
import pytest
from scipy.signal import resample_poly

from csi2q_jax.phy.detection import find_preambles, resample
from tests.phy.waveforms import PREAMBLE, make_noise, make_recording, make_symbol

STARTS = np.arange(40) * 701


@pytest.mark.parametrize("offset_hz", [0, -230e3, 500e3])
@pytest.mark.parametrize("snr_db", [7, 40])
def test_timing_is_exact_with_multipath_noise_and_offset(offset_hz, snr_db):
    signal = make_recording(
        STARTS, 29000, snr_db=snr_db, offset_hz=offset_hz, taps=(1, 0, 0.4j, -0.3)
    )
    np.testing.assert_array_equal(find_preambles(signal), STARTS)


@pytest.mark.parametrize("gain", [1e-25, 1e25])
def test_gain_and_a_strong_dc_offset_change_nothing(gain):
    signal = (make_recording(STARTS, 29000) + 0.1) * np.float32(gain)
    np.testing.assert_array_equal(find_preambles(signal), STARTS)


def test_other_signals_are_not_preambles():
    rng = np.random.default_rng(0)
    white_noise = make_noise(rng, 200_000)
    sinusoid = np.exp(0.3j * np.arange(len(white_noise)))
    other_ofdm = np.concatenate([PREAMBLE[:160], np.tile(make_symbol(rng.choice([1, -1], 52)), 3)])
    signals = [
        white_noise,
        sinusoid + 0.1 * white_noise,
        np.tile(PREAMBLE[:160], 20),
        np.tile(PREAMBLE[160:], 20),
    ]
    for signal in [
        *signals,
        other_ofdm,
        np.zeros(1000),
        np.ones(1000),
        white_noise[:5],
        white_noise[:0],
    ]:
        assert len(find_preambles(signal.astype(np.complex64))) == 0


def test_a_truncated_preamble_never_gives_a_wrong_start():
    signal = make_recording([400], 1200)
    for boundary in range(400, 760, 3):
        assert set(find_preambles(signal[:boundary])) <= {400}
        assert set(find_preambles(signal[boundary:]) + boundary) <= {400}


@pytest.mark.parametrize(("rate", "up", "down"), [(25e6, 4, 5), (30.72e6, 125, 192), (2e8, 1, 10)])
def test_resampling_equals_scipys(rate, up, down):
    signal = make_noise(np.random.default_rng(0), 3, 1001).astype(np.complex64)
    expected = resample_poly(signal, up, down, axis=-1)
    np.testing.assert_allclose(resample(signal, rate), expected, atol=1e-5)
