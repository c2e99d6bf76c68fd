import jax
import numpy as np
import pytest
from flax import traverse_util
from scipy import signal

from csi2q_jax import load_config
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.models.extractors import BUILT_IN_EXTRACTORS, DilatedTCN, StridedConv
from csi2q_jax.training.components import build_architecture
from csi2q_jax.training.initialization import initialize_weights


def draw_variables(module, inputs):
    """Samples with NumPy, as compiling `module.init` is slow."""
    rng, shapes = np.random.default_rng(1), jax.eval_shape(module.init, jax.random.key(0), inputs)
    return jax.tree.map(lambda x: np.float32(rng.normal(size=x.shape) / len(x) ** 0.5), shapes)


def test_strided_convolution_matches_xla():
    inputs = np.random.default_rng(0).normal(size=(2, 16, 3)).astype(np.float32)
    layer = StridedConv(5, 2, (1, 0))
    variables = draw_variables(layer, inputs)
    params, layout = variables["params"]["Dense_0"], ("NWC", "WIO", "NWC")
    kernel = params["kernel"].reshape(4, 3, 5)
    expected = jax.lax.conv_general_dilated(
        inputs, kernel, (2,), [(2, 0)], dimension_numbers=layout, precision="highest"
    )
    actual = jax.jit(layer.apply)(variables, inputs)
    np.testing.assert_allclose(actual, np.asarray(expected) + params["bias"], atol=1e-5)


def test_dilated_tcn_matches_a_numpy_rewrite_and_sees_81_samples():
    rng = np.random.default_rng(0)
    preambles = rng.normal(size=(6, 320, 2)).astype(np.float32)
    module = DilatedTCN(8)
    variables = draw_variables(module, preambles)

    def standardize(values):
        return (values - values.mean(0)) / np.sqrt(values.var(0) + 1e-5)

    expected = standardize(np.float64(preambles))
    for index, dilation in enumerate((1, 3, 9, 27)):
        layer = variables["params"][f"Dense_{index}"]
        kernel = np.zeros((2 * dilation + 1, *layer["kernel"].reshape(3, -1, 8).shape[1:]))
        kernel[::dilation] = layer["kernel"].reshape(3, -1, 8)[::-1]
        products = signal.fftconvolve(expected[..., None], kernel[None], axes=1)
        outputs = np.maximum(products[:, :320].sum(2) + layer["bias"], 0)
        expected = outputs + (expected if index else 0)
    with jax.default_matmul_precision("highest"):
        apply = jax.jit(lambda x: module.apply(variables, x, True, mutable="batch_stats")[0])
        np.testing.assert_allclose(
            apply(preambles), standardize(expected).reshape(6, -1), atol=5e-3
        )
        changed = preambles.copy()
        changed[:, 100] += rng.normal(size=(6, 2))
        is_changed = (apply(changed) != apply(preambles)).reshape(6, 320, 8).any((0, 2))
    np.testing.assert_array_equal(np.flatnonzero(is_changed), np.arange(100, 181))


@pytest.mark.parametrize(("name", "is_causal"), [("tcn", True), ("rnn", True), ("cnn", False)])
def test_only_the_cnn_is_noncausal(name, is_causal):
    preambles = np.random.default_rng(0).normal(size=(1, 320, 2)).astype(np.float32).repeat(2, 0)
    preambles[1, 192:] += 1
    module = BUILT_IN_EXTRACTORS[name](8)
    features = jax.jit(module.apply)(draw_variables(module, preambles), preambles)
    boundary = int(0.6 * features.shape[1])
    assert np.allclose(*features[:, :boundary], atol=1e-6) == is_causal
    assert not np.allclose(*features[:, boundary:])


def test_recurrent_kernels_are_initialized_orthogonal():
    overrides = {"model.extractor": "rnn", "model.channels": 8, "model.residual_width": 0}
    architecture = build_architecture(parse_settings(load_config("default", overrides)), 3, 320)
    params, _ = initialize_weights(architecture, {}, np.ones((2, 320), np.complex64), seed=0)
    kernels = [
        value
        for path, value in traverse_util.flatten_dict(params).items()
        if path[-2] in ("hr", "hz", "hn") and path[-1] == "kernel"
    ]
    assert len(np.unique(kernels, axis=0)) == 4 * 3
    for kernel in kernels:
        np.testing.assert_allclose(kernel.T @ kernel, np.eye(8), atol=1e-5)
