import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from csi2q_jax import TransformParams, synthesize_preamble, transform
from csi2q_jax.phy.transform import correct_jitter, divide_neighbors, unwrap_phase
from csi2q_jax.utils.kernels import compute_phase, compute_phasor
from tests.phy.channels import SUBCARRIERS, draw_channels

DEFAULT_PARAMS = TransformParams(jitter=0.0, derotation=1.0, clipping=0.5)
# IEEE 802.11-2020, equations 17-6 and 17-8, on subcarriers -26 to 26.
L_STF = np.sqrt(13 / 6) * (1 + 1j) * np.fromstring(
    "0 0 1 0 0 0 -1 0 0 0 1 0 0 0 -1 0 0 0 -1 0 0 0 1 0 0 0 0 0 0 0 -1 0 0 0 -1 0 0 0 1 0 0 0 1 "
    "0 0 0 1 0 0 0 1 0 0", sep=" ")  # fmt: skip
L_LTF = np.fromstring(
    "1 1 -1 -1 1 1 -1 1 -1 1 1 1 1 1 1 -1 -1 1 1 -1 1 -1 1 1 1 1 0 1 -1 -1 1 1 -1 1 -1 1 -1 -1 -1 "
    "-1 -1 1 1 -1 -1 1 -1 1 -1 1 1 1 1", sep=" ")  # fmt: skip


def transform_with_numpy(csi):
    phase = np.unwrap(np.angle(csi.astype(complex)))
    steps, corrected, jitter_count = np.diff(phase), phase.copy(), 0
    for k in range(1, 50):
        if steps[k] * steps[k - 1] < 0 and steps[k] * steps[k + 1] < 0:
            corrected[k + 1] = (phase[k] + phase[k + 2]) / 2
            jitter_count += 1
    h = np.abs(csi) * np.exp(1j * corrected)
    ratios = np.array([h[0] / h[1]] + [h[k] / h[k - 1] for k in range(1, 52)])

    def synthesize_symbol(values):
        bins = np.zeros(64, complex)
        bins[SUBCARRIERS] = ratios * values[SUBCARRIERS + 26]
        return np.fft.ifft(bins)

    stf, ltf = synthesize_symbol(L_STF), synthesize_symbol(L_LTF)
    preamble = np.concatenate([np.tile(stf, 3)[:160], ltf[32:], ltf, ltf])
    preamble[0] /= 2
    preamble[160] = (stf[160 % 64] + ltf[32]) / 2
    return preamble / np.sqrt(np.mean(np.abs(preamble) ** 2)), jitter_count <= 5


def test_flat_channel_gives_the_standard_preamble(shared_data):
    table = np.loadtxt(shared_data / "iq" / "ieee-example-preamble.txt")[:320]
    preamble = synthesize_preamble(np.ones(52, np.complex64)) / 64
    np.testing.assert_allclose(preamble, table[:, 1] + 1j * table[:, 2], atol=1e-3)


def test_flat_channel_gives_the_samples_in_the_annex_of_the_standard():
    preamble = np.asarray(synthesize_preamble(np.ones(52, np.complex64))) / 64
    expected = [0.023 + 0.023j, -0.132 + 0.002j, -0.013 - 0.079j, -0.055 + 0.023j, 0.156]
    np.testing.assert_allclose(preamble[[0, 1, 2, 160, 192]], expected, atol=1e-3)


def test_transform_matches_a_numpy_implementation():
    csi = draw_channels(200, noise=0.05)
    preambles, flags = zip(*map(transform_with_numpy, csi), strict=True)
    preamble, usable = transform(csi)
    assert 20 < sum(flags) < 180
    np.testing.assert_array_equal(usable, flags)
    np.testing.assert_allclose(preamble, preambles, atol=1e-4)


@pytest.mark.parametrize("gain", [1e-15, -3j, 0.2 + 5j, 1e25])
def test_transform_is_invariant_to_complex_gain(gain):
    csi = draw_channels(200)
    np.testing.assert_allclose(transform(csi * np.complex64(gain))[0], transform(csi)[0], atol=1e-4)


def test_rounding_causes_no_jitter_between_subcarriers_of_equal_phase():
    csi = np.round(8 * draw_channels(300))
    preamble, usable = transform(csi)
    for gain in (3, 0.7 - 0.1j):
        scaled = transform(csi * np.complex64(gain))
        is_nonzero = (np.abs(csi) > 0).all(1)
        np.testing.assert_allclose(scaled[0][is_nonzero], preamble[is_nonzero], atol=1e-4)
        np.testing.assert_array_equal(scaled[1][is_nonzero], usable[is_nonzero])


def test_derotation_is_invariant_to_timing_offset():
    csi = draw_channels(200)
    delayed = csi * np.exp(-2j * np.pi * 2.7 * SUBCARRIERS / 64).astype(np.complex64)
    np.testing.assert_allclose(
        transform(delayed, DEFAULT_PARAMS)[0], transform(csi, DEFAULT_PARAMS)[0], atol=1e-4
    )
    assert np.abs(transform(delayed)[0] - transform(csi)[0]).max() > 0.1


@pytest.mark.parametrize("params", [None, DEFAULT_PARAMS])
def test_zero_subcarriers_keep_values_and_gradients_finite(params):
    csi = draw_channels(5)
    csi[0, 10], csi[1, :2], csi[2, 20:30], csi[3, 5], csi[4] = 0, 0, 0, 1e-25, 0

    def loss_fn(csi):
        preamble = transform(csi, params)[0]
        return jnp.sum(preamble.real * np.linspace(0, 1, 320)[None])

    value, gradient = jax.jit(jax.value_and_grad(loss_fn))(csi)
    assert np.isfinite(value)
    assert np.isfinite(gradient).all()
    assert np.abs(gradient[:4]).max(1).min() > 0


def test_frames_without_a_signal_are_unusable_and_do_not_affect_others():
    csi = draw_channels(200, noise=0)
    corrupt = csi.copy()
    corrupt[0], corrupt[1, 3], corrupt[2, 7] = 0, np.nan, np.inf
    preamble, usable = transform(corrupt)
    assert not usable[:3].any()
    np.testing.assert_array_equal(preamble[:3], 0)
    np.testing.assert_array_equal(preamble[3:], transform(csi)[0][3:])


@pytest.mark.parametrize(("jitter_count", "usable"), [(0, True), (5, True), (6, False)])
def test_at_most_five_jitters_are_usable(jitter_count, usable):
    phase, amplitude = -0.2 * np.arange(52), np.linspace(1, 2, 52)
    perturbed = phase.copy()
    perturbed[5 + 6 * np.arange(jitter_count)] += 0.5
    corrected, flag = jax.jit(correct_jitter)(amplitude * np.exp(1j * perturbed))
    assert flag == usable
    np.testing.assert_allclose(corrected, amplitude * np.exp(1j * phase), atol=1e-5)


def test_phase_and_its_gradient_match_arctan2():
    values = np.append(
        np.exp(1j * np.linspace(-3.14, 3.14, 999)), [1, 1j, -1, -1j, 1 + 1j, -1 - 1j]
    )
    values = values.astype(np.complex64)
    np.testing.assert_allclose(jax.jit(compute_phase)(values), np.angle(values), atol=5e-7)
    actual, expected = (jax.jit(jax.vmap(jax.grad(f)))(values) for f in (compute_phase, jnp.angle))
    np.testing.assert_allclose(actual, expected, atol=2e-6)


def test_individual_stages_match_numpy():
    csi = draw_channels(4)
    np.testing.assert_allclose(jax.jit(unwrap_phase)(csi), np.unwrap(np.angle(csi)), atol=1e-4)
    ratios = jax.jit(divide_neighbors)(csi)
    np.testing.assert_allclose(ratios[:, 1:], csi[:, 1:] / csi[:, :-1], rtol=1e-4)
    np.testing.assert_allclose(ratios[:, 0], csi[:, 0] / csi[:, 1], rtol=1e-4)
    undivided = transform(csi, TransformParams(jitter=0.0, division=0.0))[0]
    expected = np.asarray(synthesize_preamble(csi))
    expected = expected / np.sqrt(np.mean(np.abs(expected) ** 2, 1, keepdims=True))
    np.testing.assert_allclose(undivided, expected, atol=1e-5)


def test_transform_accepts_any_leading_axes():
    csi = draw_channels(6)
    preamble, usable = transform(csi.reshape(2, 3, 52))
    assert (preamble.shape, usable.shape) == ((2, 3, 320), (2, 3))
    np.testing.assert_allclose(jax.vmap(transform)(csi)[0], preamble.reshape(6, 320), atol=1e-5)
    any_length = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 52"), np.complex64)
    exported = jax.export.export(jax.jit(transform))(any_length)
    np.testing.assert_allclose(exported.call(csi)[0], preamble.reshape(6, 320), atol=1e-5)
    with pytest.raises(ValueError, match="52 subcarriers"):
        transform(np.ones((3, 64)))


def test_long_array_matches_its_slices_under_jit_vmap_and_grad():
    csi = np.resize(draw_channels(100), (44, 100, 52))
    preamble, usable = transform(csi, DEFAULT_PARAMS)
    assert isinstance(preamble, jax.Array)
    assert usable.shape == (44, 100)
    np.testing.assert_allclose(
        preamble[::43], [transform(csi[0], DEFAULT_PARAMS)[0]] * 2, atol=1e-5
    )
    # Here the parameters are constants, which skips the stages that are off.
    for transformation in (jax.jit, jax.vmap):
        actual = transformation(lambda csi: transform(csi, DEFAULT_PARAMS))(csi)
        np.testing.assert_allclose(actual[0], preamble, atol=1e-5)
        np.testing.assert_array_equal(actual[1], usable)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def compute_gradients(window, csi):
        return transform(csi, DEFAULT_PARAMS._replace(window=window))[0][-1, 0, 0].real

    (value, (window_gradient, csi_gradient)) = compute_gradients(1.0, csi)
    _, (expected_window_gradient, expected_csi_gradient) = compute_gradients(1.0, csi[:1])
    assert float(value) == pytest.approx(float(preamble[-1, 0, 0].real), abs=1e-5)
    assert float(window_gradient) == pytest.approx(float(expected_window_gradient), rel=1e-3)
    np.testing.assert_allclose(csi_gradient[-1:], expected_csi_gradient, atol=1e-5)
    assert csi_gradient[-1].any() and not csi_gradient[:-1].any()


def test_phasor_matches_the_exponential():
    angles = np.linspace(-8, 8, 1001, dtype=np.float32)
    np.testing.assert_allclose(jax.jit(compute_phasor)(angles), np.exp(1j * angles), atol=2e-6)
    assert jax.jit(compute_phasor)(np.float32(0)) == 1
