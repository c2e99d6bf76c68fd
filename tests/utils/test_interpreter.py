"""The interpreter against XLA, which is the independent reference."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from csi2q_jax.inference.scoring import decide_frames
from csi2q_jax.openset.scorer import build_scorer
from csi2q_jax.utils import interpreter
from csi2q_jax.utils.interpreter import interpret
from csi2q_jax.utils.primitives import ELEMENTWISE_RULES, RULES

RNG = np.random.default_rng(0)
VALUES = RNG.uniform(-0.9, 0.9, (3, 4, 5)).astype(np.float32)
INDICES = np.array([[2, -1, 0, 7], [1, 1, -9, 3], [4, 0, 2, 5]], np.int32)


def apply_elementwise(x, n):
    unary = "abs sign floor ceil square sqrt exp exp2 expm1 log log1p sin cos tanh asinh atan neg"
    z, y = lax.complex(x, x[::-1]), x[:, ::-1]
    return (
        [getattr(lax, name)(x) for name in f"{unary} rsqrt logistic erf erf_inv".split()],
        [getattr(lax, name)(x, y) for name in ("atan2", "nextafter", "rem", "max", "min")],
        [getattr(lax, name)(n, n[::-1]) for name in ("eq", "ne", "lt", "le", "gt", "ge")],
        (x**3, x**-2, abs(x) ** y, lax.pow(x, n[0, 0]), lax.clamp(-0.1, x, 0.2), x / y),
        (lax.div(n, 2), n % 3, n // 2, ~n & 5 | n ^ 3, lax.shift_right_logical(n, 3)),
        (z.conj() * z[::-1], abs(z), (z * z).real, (z * z).imag, z.real - z.imag),
        (jnp.isfinite(1 / (x > 0)), (5 * x).astype(int), x.astype(bool), x.view(jnp.int32)),
        (jnp.where(x > 0, x, 2), lax.select_n(n % 3, n, -n, 2 * n)),
        jax.grad(lambda x: jnp.sum(x * jax.nn.relu(x) + x))(x),
    )


def apply_structural(x, n):
    return (
        lax.reshape(x, (20, 3), (2, 0, 1)),
        (x[1:, ::2, 0], x.T, jnp.split(x, [1, 4], 2), jnp.concatenate([x, 2 * x], 1)),
        (jnp.stack([x, -x], 2), jnp.unstack(x, axis=1), jnp.tile(x, (1, 2, 3))),
        lax.pad(x, 7.0, ((1, -1, 0), (-2, 3, 1), (0, 1, 2))),
        lax.dynamic_slice(x, (n[0, 0], n[0, 1], n[0, 3]), (2, 2, 3)),
        x[n],
        x[:, n],
        x[n[0], :, n[1]],
        jnp.take_along_axis(x, n[..., None], 2),
        jax.vmap(lambda row, start: lax.dynamic_slice(row, (start, 1), (2, 3)))(x, n[:, 0]),
        lax.broadcasted_iota(jnp.int32, (3, 4), 1) + n,
        (jnp.einsum("abc,dbc->bda", x, x[:2]), jnp.einsum("abc,abd->cd", x, x), x[0] @ x[1, 0]),
        (x.sum((0, 2)), x.max(1), x.min(), n.sum(0), (n > 0).all(1), (n > 3).any(0)),
        (x.argmax(1), n.argmin(0), jnp.argsort(-n, axis=1), jnp.sort(x, 0)),
    )


def apply_control_flow(x, n):
    return (
        lax.cond(n[0, 0] > 0, lambda: x + 1, lambda: x - 1),
        lax.switch(n[0, 0], [jnp.sin, jnp.cos, jnp.exp], x),
        lax.fori_loop(0, n[0, 3], lambda i, total: total * x + i, x),
        lax.platform_dependent(x, tpu=lambda x: 2 * x, default=lambda x: x + 1),
    )


def draw_random(x, n):
    key = jax.random.fold_in(jax.random.key(n[0, 3]), n[0, 0])
    return jax.random.bits(key, (2, 3)), jax.random.truncated_normal(key, -2, 2, x.shape)


FUNCTIONS = [apply_elementwise, apply_structural, apply_control_flow, draw_random]


@pytest.fixture
def used_primitives(monkeypatch):
    """The names of the interpreted primitives. Any fallback to XLA fails the test."""
    names, select_rule = set(), interpreter._select_rule

    def record_primitive(equation):
        names.add(equation.primitive.name)
        return select_rule(equation)

    interpreter._trace_function.cache_clear()
    monkeypatch.setattr(interpreter, "_select_rule", record_primitive)
    monkeypatch.setattr(interpreter._UnsupportedError, "__init__", lambda *x: pytest.fail(str(x)))
    return names


def test_every_rule_matches_xla(used_primitives):
    def apply_all(x, n):
        return [function(x, n) for function in FUNCTIONS]

    expected = jax.jit(apply_all)(*jax.device_put((VALUES, INDICES), jax.devices("cpu")[0]))
    assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-6, strict=True)
    jax.tree.map(assert_close, interpret(apply_all)(VALUES, INDICES), jax.device_get(expected))
    assert used_primitives >= {*ELEMENTWISE_RULES, *RULES}


def test_a_model_decides_as_under_xla(site, used_primitives):
    model, csi = site.model, RNG.normal(1, 0.02, (256, 1, 52)).astype(np.complex64)
    csi[0], csi[1] = 0, np.nan
    scorer = build_scorer(model.scorer_component)
    arguments = model.architecture, scorer, model.weights, model.open_set, csi
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=2e-3, strict=True),
        interpret(decide_frames)(*arguments),
        jax.device_get(decide_frames(*arguments)),
    )


def test_static_arguments_select_the_trace():
    multiply = interpret(lambda x, factor: x * factor)
    results = [multiply(INDICES, factor) for factor in (2, 2.0, 3)]
    assert [x.dtype.name for x in results] == ["int32", "float32", "int32"]
    assert [x[0, 0] for x in results] == [4, 4, 6]


@pytest.mark.parametrize("function", [jnp.cumsum, lambda x: x.astype(jnp.bfloat16) * 3])
def test_a_function_without_rules_runs_under_xla(function):
    result = interpret(function)(VALUES)
    assert isinstance(result, jax.Array)
    np.testing.assert_array_equal(result, function(jnp.asarray(VALUES)))
