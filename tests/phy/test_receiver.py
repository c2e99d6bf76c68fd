import struct

import numpy as np
import pytest

from csi2q_jax.datasets.preambles import equalize_preambles, estimate_channels
from csi2q_jax.errors import InputError
from csi2q_jax.phy.detection import extract_segments, find_preambles
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.phy.preamble import synthesize_preamble
from csi2q_jax.phy.receiver import (
    IDEAL_PREAMBLE,
    estimate_carrier_offset,
    estimate_channel,
)
from tests.phy.waveforms import PREAMBLE, compute_correlation, make_noise

TAPS = np.array([1, 0.5j, 0, -0.3, 0.1])
RESPONSE = np.fft.fft(TAPS, 64)[SUBCARRIERS]
BACKOFF_SLOPE = np.exp(-2j * np.pi * 4 * SUBCARRIERS / 64)


def receive_preamble(offset_hz=0.0):
    return np.convolve(PREAMBLE, TAPS)[:320] * np.exp(
        2j * np.pi * offset_hz / 20e6 * np.arange(320)
    )


def test_the_ideal_preamble_is_the_synthesized_one_without_its_window():
    inside = np.arange(320) % 160 > 0
    synthesized = np.asarray(synthesize_preamble(np.ones(52, np.complex64))) / np.sqrt(52)
    np.testing.assert_allclose(IDEAL_PREAMBLE[inside], synthesized[inside], atol=1e-5)


def test_the_carrier_offset_is_found_beyond_the_ltf_range():
    offset_hz = np.array([-600e3, -156.25e3, -35e3, 0, 200e3])
    estimated = (
        estimate_carrier_offset(np.stack([receive_preamble(offset) for offset in offset_hz])) * 20e6
    )
    np.testing.assert_allclose(estimated, offset_hz, atol=5)


@pytest.mark.parametrize("estimator", ["ls", "mmse"])
def test_estimates_are_the_channels_spectrum_rotated_by_the_backoff(estimator):
    np.testing.assert_allclose(
        estimate_channel(receive_preamble(), estimator, 0), RESPONSE, atol=1e-3
    )
    rotated = estimate_channels(receive_preamble(80e3)[None], estimator)[0]
    assert compute_correlation(rotated, RESPONSE * BACKOFF_SLOPE) > 0.99999
    assert not estimate_channels(np.zeros((1, 320), np.complex64), estimator).any()


def test_least_squares_has_its_textbook_error_and_mmse_less():
    frames = receive_preamble() + make_noise(np.random.default_rng(0), 600, 320, snr_db=10)

    def compute_error(estimator):
        estimates = estimate_channels(frames, estimator)
        phase = np.exp(1j * np.angle(np.vecdot(estimates, RESPONSE * BACKOFF_SLOPE)))
        return np.mean(np.abs(estimates * phase[:, None] - RESPONSE * BACKOFF_SLOPE) ** 2)

    assert compute_error("ls") == pytest.approx(0.1 * 52 / 64 / 2, rel=0.05)
    assert compute_error("mmse") < 0.4 * compute_error("ls")


def test_equalization_removes_multipath_and_keeps_the_offset():
    expected = PREAMBLE * np.exp(2j * np.pi * 50e3 / 20e6 * np.arange(320))
    np.testing.assert_allclose(
        equalize_preambles(receive_preamble(50e3)[None])[0], expected, atol=1e-3
    )


def test_an_unknown_estimator_is_rejected():
    with pytest.raises(InputError, match="'ls' or 'mmse'"):
        estimate_channels(receive_preamble()[None], "zf")


def iter_picoscenes_arrays(content):
    """Each frame's legacy CSI and baseband signal, both stored as tagged float64 arrays."""
    position = 0
    while position < len(content):
        end = position + 4 + struct.unpack_from("<I", content, position)[0]
        arrays = []
        for name in b"\x09LegacyCSI", b"\x0eBasebandSignal":
            tag = content.index(b"BBv2", content.index(name, position, end))
            shape = struct.unpack_from(f"<{content[tag + 4]}Q", content, tag + 5)
            arrays.append(np.frombuffer(content, "<c16", shape[0], tag + 9 + 8 * len(shape)))
        yield arrays
        position = end


def test_the_estimate_matches_picoscenes_on_a_real_usrp(shared_data):
    content = (shared_data / "formats/picoscenes/usrp-n210.csi").read_bytes()
    delays = np.exp(2j * np.pi * np.outer(np.arange(-16, 16, 0.02), SUBCARRIERS) / 64)
    scores = []
    for expected, signal in iter_picoscenes_arrays(content):
        signal = signal.astype(np.complex64)
        actual = estimate_channels(extract_segments(signal, find_preambles(signal)[:1]), "ls")
        scores.append(compute_correlation(actual * delays, expected).max())
    assert len(scores) == 74
    assert min(scores) > 0.99
