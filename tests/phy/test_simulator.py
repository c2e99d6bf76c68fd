import jax
import numpy as np
import pytest
import scipy.signal

from csi2q_jax.datasets.simulated import simulated_hardware
from csi2q_jax.phy import channel
from csi2q_jax.phy.ofdm import LTF, SUBCARRIERS
from csi2q_jax.phy.receiver import estimate_channel
from csi2q_jax.phy.simulator import Conditions, ReceiverFilter, apply_receiver_filter, receive
from csi2q_jax.phy.transmitter import (
    MARGIN,
    Distortion,
    Hardware,
    apply_iq_imbalance,
    apply_rapp_amplifier,
    transmit,
)
from tests.phy.waveforms import PREAMBLE, compute_correlation, make_noise

IDEAL_HARDWARE = Hardware(0.0, 0.0, 0.0, 0.0, 0j, 60.0, 2.0, 0.0, np.zeros(6, complex))
IDEAL_CONDITIONS = Conditions(
    np.eye(18, dtype=complex)[0], 0.0, 0.0, np.zeros(16), np.zeros(320, complex)
)
transmit, receive = jax.jit(transmit), jax.jit(receive)


def transmit_samples(hardware, distortion=None):
    return np.fft.ifft(np.asarray(transmit(hardware, distortion)))[MARGIN:-MARGIN]


def compute_response(hardware, distortion=None):
    return (
        np.fft.fft(transmit_samples(hardware, distortion)[176:240])[SUBCARRIERS]
        * np.sqrt(52)
        / 64
        * 1j ** (SUBCARRIERS % 4)
        * LTF
    )


def test_an_ideal_transmitter_sends_the_standards_preamble():
    np.testing.assert_allclose(transmit_samples(IDEAL_HARDWARE), PREAMBLE, atol=1e-5)


def test_each_impairment_has_its_expected_effect():
    np.testing.assert_allclose(
        transmit_samples(IDEAL_HARDWARE._replace(leakage=0.05j)), PREAMBLE + 0.05j, atol=1e-5
    )
    assert abs(compute_response(IDEAL_HARDWARE._replace(droop_db=2.0))[0]) == pytest.approx(
        10**-0.1, abs=0.01
    )
    ripple = compute_response(IDEAL_HARDWARE._replace(ripple_db=np.eye(6, dtype=complex)[2]))
    np.testing.assert_allclose(
        20 * np.log10(abs(ripple)), np.cos(6 * np.pi * SUBCARRIERS / 64), atol=0.01
    )
    assert (
        abs(transmit_samples(IDEAL_HARDWARE._replace(backoff_db=3.0))).max()
        < 0.92 * abs(PREAMBLE).max()
    )


def test_subcarrier_errors_appear_in_the_response():
    errors = 0.01 * make_noise(np.random.default_rng(0), 52)
    response = compute_response(IDEAL_HARDWARE, Distortion(np.zeros(2, complex), errors))
    np.testing.assert_allclose(response, 1 + errors, atol=1e-4)


def test_a_linear_image_is_a_delay_between_the_i_and_q_branches():
    frequencies, delay = np.fft.fftfreq(384), 0.01
    padded = np.pad(PREAMBLE, MARGIN)
    in_phase, quadrature = (
        np.fft.ifft(np.fft.fft(branch) * np.exp(sign * 1j * np.pi * frequencies * delay))
        for branch, sign in ((padded.real, 1), (padded.imag, -1))
    )
    image = np.array([1j * np.pi * delay * 26 / 64, 0])
    samples = transmit_samples(IDEAL_HARDWARE, Distortion(image, np.zeros(52, complex)))
    assert abs(samples - PREAMBLE).max() > 0.01
    np.testing.assert_allclose(samples, (in_phase + 1j * quadrature)[MARGIN:-MARGIN], atol=5e-4)


@pytest.mark.parametrize("corner_hz", [0, 575e3])
def test_the_receiver_filter_is_a_delay_line_and_an_analog_high_pass(corner_hz):
    offset_hz, ripple = 40e3, 0.02 * make_noise(np.random.default_rng(0), 20)
    preamble = PREAMBLE * np.exp(2j * np.pi * offset_hz / 20e6 * np.arange(320))
    filtered = jax.jit(apply_receiver_filter)(preamble, ReceiverFilter(ripple, corner_hz / 20e6))
    frequencies_hz = SUBCARRIERS * 312.5e3 + offset_hz
    expected = scipy.signal.freqz([1, *ripple], worN=frequencies_hz, fs=20e6)[1]
    expected *= scipy.signal.freqs([1, 0], [1, corner_hz], frequencies_hz)[1]
    ratios = np.asarray(estimate_channel(filtered)) / np.asarray(estimate_channel(preamble))
    np.testing.assert_allclose(ratios, expected, atol=0.01)


def test_imbalance_gives_the_textbook_image():
    spectrum = np.fft.fft(apply_iq_imbalance(np.exp(2j * np.pi * np.arange(8) / 8), 0.5, 0.05))
    gain = 10 ** (0.5 / 20)
    image = (1 + gain**2 - 2 * gain * np.cos(0.05)) / (1 + gain**2 + 2 * gain * np.cos(0.05))
    assert abs(spectrum[-1] / spectrum[1]) ** 2 == pytest.approx(image, rel=1e-3)


def test_drawn_radios_meet_the_standards_flatness_and_error_limits():
    population = simulated_hardware(0, 100)
    data = make_noise(np.random.default_rng(0), 4096)
    errors = []
    for index in range(100):
        radio = jax.tree.map(lambda field, index=index: field[index], population)
        power = abs(compute_response(radio)) ** 2
        decibels = 10 * np.log10(power / power[abs(SUBCARRIERS) <= 16].mean())
        assert np.all((decibels < 2) & (decibels > np.where(abs(SUBCARRIERS) <= 16, -2, -4)))
        mixed = apply_iq_imbalance(data, radio.gain_imbalance_db, radio.phase_imbalance)
        output = np.asarray(apply_rapp_amplifier(mixed, radio.backoff_db, radio.smoothness))
        errors.append(1 - compute_correlation(output, data) ** 2 + radio.phase_noise**2)
    assert 10 * np.log10(max(errors)) < -25


def test_delay_offset_and_multipath_equal_a_convolution():
    taps = np.zeros(18, complex)
    taps[[0, 5, 13]] = 1, 0.5j, -0.3
    conditions = IDEAL_CONDITIONS._replace(taps=taps, delay=2.0, carrier_offset=0.002)
    expected = np.convolve(PREAMBLE, [0, 0, 1, 0.5j, 0, 0, -0.3])[:320]
    expected *= np.exp(2j * np.pi * 0.002 * np.arange(320))
    assert (
        compute_correlation(np.asarray(receive(transmit(IDEAL_HARDWARE), conditions)), expected)
        > 0.998
    )


def test_a_fraction_of_a_sample_becomes_a_phase_slope():
    late = estimate_channel(
        receive(transmit(IDEAL_HARDWARE), IDEAL_CONDITIONS._replace(delay=0.3)), "ls", 0
    )
    assert (
        compute_correlation(np.asarray(late), np.exp(-2j * np.pi * 0.3 * SUBCARRIERS / 64)) > 0.9995
    )


def test_phase_noise_has_the_requested_deviation():
    spectrum = transmit(IDEAL_HARDWARE)
    noiseless = np.asarray(receive(spectrum, IDEAL_CONDITIONS))
    draws = 0.02 * np.random.default_rng(0).normal(size=(300, 16))
    noisy = np.array(
        [receive(spectrum, IDEAL_CONDITIONS._replace(phase_noise=draw)) for draw in draws]
    )
    assert np.angle(noisy / noiseless)[:, abs(noiseless) > 0.5].std() == pytest.approx(
        0.02, rel=0.07
    )


def test_gradients_reach_the_hardware():
    def compute_edge_magnitude(droop_db):
        preamble = receive(transmit(IDEAL_HARDWARE._replace(droop_db=droop_db)), IDEAL_CONDITIONS)
        return abs(estimate_channel(preamble)[0])

    value_and_slope = jax.jit(jax.value_and_grad(compute_edge_magnitude))
    difference = (value_and_slope(1.1)[0] - value_and_slope(0.9)[0]) / 0.2
    assert float(value_and_slope(1.0)[1]) == pytest.approx(float(difference), rel=0.01)


@pytest.mark.parametrize(("model", "nanoseconds"), [("B", 15), ("C", 30), ("D", 50)])
def test_delay_spreads_are_tgns(model, nanoseconds):
    power = channel.SCATTERED[channel.MODELS.index(f"{model}-nlos")] ** 2
    spread = np.sqrt(power @ channel.DELAYS**2 - (power @ channel.DELAYS) ** 2)
    assert spread * 1e9 == pytest.approx(nanoseconds, rel=0.12)


def test_drawn_responses_have_unit_power_and_a_mean_only_in_line_of_sight():
    draw = jax.jit(channel.draw_responses, static_argnums=(1, 2))
    for model, mean in ("D-nlos", 0), ("B-los", 0.548):
        responses = np.asarray(draw(jax.random.key(0), 8000, (model,)))
        assert np.mean(abs(responses) ** 2) == pytest.approx(1, abs=0.04)
        assert abs(responses.mean()) == pytest.approx(mean, abs=0.03)
