"""The fingerprint estimator and its front end, against NumPy and planted deviations."""

import jax
import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.features.fingerprint import FingerprintFrontEnd
from csi2q_jax.openset.plda import estimate_deviations
from csi2q_jax.phy.estimator import EstimatorParams, estimate_fingerprint
from tests.phy.channels import SUBCARRIERS, draw_channels, draw_gaussians

FRONT_END = FingerprintFrontEnd()
apply_front_end = jax.jit(FRONT_END.apply)


def normalize_rows(csi):
    return csi / np.sqrt(np.mean(np.abs(csi) ** 2, -1, keepdims=True))


def compute_log_likelihood(frame, precision, deviation):
    """`frame` is (1 + `deviation`) * c, with c ~ CN(0, S) at its most likely scale."""
    channel = frame / (1 + deviation)
    residual_power = (channel.conj() @ precision @ channel).real / 52
    jacobian = np.sum(np.log(np.abs(1 + deviation) ** 2))
    return np.linalg.slogdet(precision)[1] - 52 * np.log(residual_power) - jacobian


def estimate_with_numpy(frame, precisions):
    state = np.argmax([compute_log_likelihood(frame, x, np.zeros(52)) for x in precisions])
    precision = precisions[state]
    weight = 52 / (frame.conj() @ precision @ frame).real
    fisher_information = weight * precision * np.outer(frame.conj(), frame)
    return fisher_information.sum(1) - 1, np.diag(fisher_information).real, state


def remove_smooth_part(deviation):
    """Multipath explains the delays of up to six samples, so they are not identifiable."""
    paths = np.exp(2j * np.pi * np.outer(SUBCARRIERS, np.arange(-6, 7)) / 64)
    return deviation - paths @ np.linalg.lstsq(paths, deviation)[0]


@pytest.fixture(scope="module")
def two_states():
    """The receiver halves subcarriers +1 and -1 in every other frame."""
    csi = draw_channels(1000, noise=0.05).astype(complex)
    csi[1::2, 25:27] /= 2
    csi = normalize_rows(csi)
    precisions = np.linalg.inv([part.T @ part.conj() / 500 for part in (csi[::2], csi[1::2])])
    params = EstimatorParams(np.complex64(precisions), np.float32(np.linalg.slogdet(precisions)[1]))
    return csi[:20], precisions, params


@pytest.fixture(scope="module")
def state():
    csi, rows = draw_channels(2000), np.arange(2000)
    return FRONT_END.fit(csi, rows % 2, rows % 8)


def test_estimator_matches_numpy_in_each_receiver_state(two_states):
    csi, precisions, params = two_states
    expected = [estimate_with_numpy(frame, precisions) for frame in csi]
    expected_gradients, expected_information, states = map(np.array, zip(*expected, strict=True))
    assert states.tolist() == [0, 1] * 10
    gradients, information = jax.jit(estimate_fingerprint)(np.complex64(csi), params)
    np.testing.assert_allclose(gradients, expected_gradients, atol=0.01)
    np.testing.assert_allclose(information, expected_information, rtol=1e-3)


def test_first_output_is_the_gradient_of_the_log_likelihood(two_states):
    csi, precisions, params = two_states
    gradient = np.asarray(jax.jit(estimate_fingerprint)(np.complex64(csi), params)[0][0])
    for direction in draw_gaussians(np.random.default_rng(0), 5, 52):
        above, below = (
            compute_log_likelihood(csi[0], precisions[0], step * direction)
            for step in (1e-7, -1e-7)
        )
        assert 2 * np.vdot(gradient, direction).real == pytest.approx((above - below) / 2e-7, abs=1)


def test_vmap_matches_one_batch(two_states):
    csi, _, params = two_states
    csi = np.complex64(csi)
    mapped = jax.jit(jax.vmap(estimate_fingerprint, (0, None)))(csi.reshape(4, 5, 52), params)
    for actual, expected in zip(mapped, jax.jit(estimate_fingerprint)(csi, params), strict=True):
        np.testing.assert_allclose(actual.reshape(20, 52), expected, rtol=1e-3, atol=0.01)


@pytest.mark.parametrize(
    "factor",
    [1e-6, 3e4, np.exp(2j), *np.exp(-2j * np.pi * np.outer([0.37, -5.2], SUBCARRIERS) / 64)],
    ids=["low_gain", "high_gain", "common_phase", "fractional_delay", "long_delay"],
)
def test_front_end_is_invariant_to_gain_phase_and_timing(state, factor):
    csi = draw_channels(100, seed=1)
    expected, _ = apply_front_end(state, csi)
    actual, usable = apply_front_end(state, np.complex64(csi * factor))
    assert usable.all()
    assert np.abs(actual - expected)[:, :104].max() < 0.01 * expected[:, :104].std()
    np.testing.assert_allclose(actual[:, 104:], expected[:, 104:], rtol=1e-3)


def test_planted_deviation_is_recovered_from_below_the_noise(state):
    planted = remove_smooth_part(0.005 * draw_gaussians(np.random.default_rng(0), 52))
    features, _ = apply_front_end(state, np.complex64(draw_channels(2000, seed=2) * (1 + planted)))

    def compute_error(frame_count):
        deviations, _ = estimate_deviations(np.asarray(features)[None, :frame_count].sum(1))
        estimate = remove_smooth_part(deviations[0, :52] + 1j * deviations[0, 52:])
        return np.linalg.norm(estimate - planted) / np.linalg.norm(planted)

    assert compute_error(1) > 2 and compute_error(2000) < 0.45


def test_information_is_inversely_proportional_to_the_noise_power(state):
    quiet, noisy = (
        np.mean(apply_front_end(state, draw_channels(100, noise, seed=3))[0][:, 104:])
        for noise in (0.02, 0.04)
    )
    assert quiet == pytest.approx(1, rel=0.1) and quiet / noisy == pytest.approx(4, rel=0.1)


def test_noise_and_rows_without_a_signal_are_masked(state):
    csi = np.complex64(draw_gaussians(np.random.default_rng(0), 100, 52))
    csi[0], csi[1, 5], csi[2, 5] = 0, np.nan, np.inf
    features, usable = apply_front_end(state, csi)
    assert np.isfinite(features).all() and not usable.any()


def test_preambles_are_rejected():
    with pytest.raises(InputError, match="needs CSI"):
        FRONT_END.fit(np.ones((4, 320), np.complex64), np.zeros(4, int), np.zeros(4, int))
