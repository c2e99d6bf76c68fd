"""Tuned kernels: complex arithmetic with finite values and gradients at zero, at full precision.

The kernels work on real and imaginary components, which XLA then keeps separate from one function
to the next.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex, Float, Int

# Accelerators otherwise round a product's inputs to 8 or 10 bits, coarser than a fingerprint.
MATMUL_PRECISION = "highest"


def _fit_even_polynomial(function: Callable[[np.ndarray], np.ndarray], terms: int) -> Callable:
    """Approximates an even function on [-1, 1] to float32 precision.

    XLA's transcendental functions are 6 to 14 times slower on CPUs.
    """
    squares = (np.polynomial.chebyshev.chebpts1(terms) + 1) / 2
    coefficients = np.polyfit(squares, function(squares**0.5), terms - 1).tolist()
    return lambda x: functools.reduce(lambda total, term: total * x**2 + term, coefficients)


_arctan_over_x = _fit_even_polynomial(lambda x: np.arctan(x) / x, 10)
_sin_over_x = _fit_even_polynomial(lambda x: np.sin(np.pi * x) / x, 7)
_versine_over_square = _fit_even_polynomial(lambda x: (1 - np.cos(np.pi * x)) / x**2, 7)


def compute_power(values: Complex[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the squared magnitude of `values`."""
    return jnp.square(values.real) + jnp.square(values.imag)


def compute_phase(values: Complex[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the angle of `values` in radians, and 0 where a value is zero."""
    is_zero = compute_power(values) < 1e-30
    real, imaginary = jnp.where(is_zero, 1, values.real), jnp.where(is_zero, 0, values.imag)
    is_steep = jnp.abs(imaginary) > jnp.abs(real)
    slope = jnp.where(is_steep, -real, imaginary) / jnp.where(is_steep, imaginary, real)
    right_angles = jnp.where(is_steep, 1, jnp.where(real < 0, 2, 0))
    arctan = slope * _arctan_over_x(slope)
    return arctan + jnp.where(imaginary < 0, -right_angles, right_angles) * jnp.pi / 2


def compute_phasor(angle: Float[Array, "*shape"]) -> Complex[Array, "*shape"]:
    """Returns exp(j `angle`), for angles in radians."""
    x = angle / jnp.pi - 2 * jnp.floor(angle / (2 * jnp.pi) + 0.5)
    return jax.lax.complex(1 - x**2 * _versine_over_square(x), x * _sin_over_x(x))


def map_components(function: Callable[[Array], Array], values: Complex[Array, "..."]) -> Array:
    """Applies a real, linear function, such as a slice or a sum, to complex values.

    Args:
        function: Is called once on the real and once on the imaginary components.
        values: The complex input.

    Returns:
        The complex result.
    """
    return jax.lax.complex(function(values.real), function(values.imag))


def scale_complex(values: Complex[Array, "*shape"], factor: ArrayLike) -> Complex[Array, "*shape"]:
    """Returns `values` times a real `factor`, without promoting the factor to complex."""
    return map_components(lambda component: component * factor, values)


def multiply_conjugate(
    first: Complex[Array, "*shape"], second: Complex[Array, "*shape"]
) -> Complex[Array, "*shape"]:
    """Returns `first` times the conjugate of `second`."""
    return jax.lax.complex(
        first.real * second.real + first.imag * second.imag,
        first.imag * second.real - first.real * second.imag,
    )


def compute_rms(samples: Complex[Array, "*batch width"]) -> Float[Array, "*batch 1"]:
    """Returns the root mean square of each row of `samples`, or 0 if the row is not finite."""
    # Squaring before scaling would overflow at the magnitudes that some receivers report.
    magnitude = (jnp.abs(samples.real) + jnp.abs(samples.imag)).mean(-1, keepdims=True)
    has_signal = jnp.isfinite(magnitude) & (magnitude > 0)
    magnitude = jax.lax.stop_gradient(jnp.where(has_signal, magnitude, 1))
    scaled = map_components(lambda x: jnp.where(has_signal, x, 1) / magnitude, samples)
    return has_signal * magnitude * jnp.sqrt(compute_power(scaled).mean(-1, keepdims=True))


def sanitize_samples(
    samples: Complex[Array, "*batch width"],
) -> tuple[Complex[Array, "*batch width"], Bool[Array, "*batch"]]:
    """Scales rows to unit mean power, and replaces rows that are not finite with zeros.

    Args:
        samples: Rows of any magnitude.

    Returns:
        The scaled rows, and whether each is finite and nonzero.
    """
    rms = compute_rms(samples)
    has_signal, divisor = rms > 0, jnp.where(rms > 0, rms, 1)
    rows = map_components(lambda x: jnp.where(has_signal, x, 0) / divisor, samples)
    return rows, has_signal[..., 0]


def normalize_power(values: Complex[Array, "*batch width"]) -> Complex[Array, "*batch width"]:
    """Returns finite rows of moderate magnitude at unit mean power."""
    return scale_complex(values, compute_safe_rsqrt(compute_power(values).mean(-1, keepdims=True)))


def normalize_length(vectors: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """Returns real `vectors` at unit Euclidean length. A zero vector stays zero."""
    return vectors * jax.lax.rsqrt(jnp.square(vectors).sum(-1, keepdims=True) + 1e-12)


def compute_safe_sqrt(values: Float[ArrayLike, "*shape"]) -> Float[Array, "*shape"]:
    """Returns the square root, and 0 with a zero gradient where `values` is not positive."""
    is_zero = jnp.less_equal(values, 0)
    return jnp.where(is_zero, 0, jnp.sqrt(jnp.where(is_zero, 1, values)))


def compute_safe_rsqrt(mean_power: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns 1 / sqrt(`mean_power`), and 1 where `mean_power` is zero."""
    return jax.lax.rsqrt(jnp.where(mean_power > 1e-20, mean_power, 1))


def split_complex(values: Complex[Array, "*batch width"], count: int) -> list[Array]:
    """Returns `count` equal parts of the last axis of `values`."""
    real, imaginary = jnp.split(values.real, count, -1), jnp.split(values.imag, count, -1)
    return list(map(jax.lax.complex, real, imaginary))


def interleave_components(values: Complex[Array, "*batch width"]) -> Float[Array, "*batch 2*width"]:
    """Returns the real and imaginary components of `values`, alternating along the last axis."""
    return jnp.stack([values.real, values.imag], -1).reshape(
        *values.shape[:-1], 2 * values.shape[-1]
    )


def multiply_complex_matrix(
    rows: Complex[Array, "*batch inner"], matrix: Complex[ArrayLike, "inner width"]
) -> Complex[Array, "*batch width"]:
    """Returns `rows @ matrix`, computed as one real product, which is faster."""
    product = multiply_as_real(rows, matrix, lambda m: jnp.concatenate([m.real, m.imag], -1))
    return jax.lax.complex(*jnp.split(product, 2, axis=-1))


def multiply_as_real(
    rows: Complex[Array, "*batch inner"],
    matrix: Complex[ArrayLike, "inner width"],
    to_real: Callable[[Array], Array],
) -> Float[Array, "*batch 2*width"]:
    """Computes `to_real(rows @ matrix)` by rearranging the matrix instead of the many rows.

    Args:
        rows: The left operand.
        matrix: The right operand.
        to_real: Arranges the components of a complex array along its last axis.

    Returns:
        The components of the product, arranged by `to_real`.
    """
    matrix = jnp.asarray(matrix)
    times_j = jax.lax.complex(-matrix.imag, matrix.real)
    # XLA splits a product with a constant into two slower ones.
    real_form = jax.lax.optimization_barrier(jnp.concatenate([to_real(matrix), to_real(times_j)]))
    return jnp.matmul(
        jnp.concatenate([rows.real, rows.imag], -1), real_form, precision=MATMUL_PRECISION
    )


def broadcast_last_axis(vector: ArrayLike, like: Array) -> Array:
    """Returns a scalar or vector, reshaped to broadcast along the last axis of `like`."""
    return jnp.reshape(jnp.asarray(vector), (1,) * (like.ndim - 1) + (-1,))


def mask_maximum(values: Float[Array, "rows columns"]) -> Bool[Array, "rows columns"]:
    """Returns a mask of the first largest column in each row of `values`."""
    # `values == values.max()` can be false everywhere, as XLA may round the two uses differently.
    return jnp.arange(values.shape[-1])[None] == values.argmax(-1)[:, None]


def select_rows(indices: Int[Array, " rows"], choices: Sequence[Array]) -> Array:
    """Returns row i of `choices[indices[i]]`. XLA fuses this, unlike a gather or a masked sum."""
    if jnp.iscomplexobj(choices[0]):
        real, imaginary = [x.real for x in choices], [x.imag for x in choices]
        return jax.lax.complex(select_rows(indices, real), select_rows(indices, imaginary))
    selected = choices[0]
    for index, choice in enumerate(choices[1:], 1):
        selected = jnp.where(indices[:, None] == index, choice, selected)
    return selected


def find_peak(energies: Float[Array, "rows columns"], peaks: Float[Array, "rows 1"]) -> Array:
    """Returns each row's first column within 0.1% of its maximum, faster than `argmax` on CPUs."""
    columns = jnp.arange(energies.shape[-1], dtype=jnp.float32)[None]
    return jnp.where(energies >= 0.999 * peaks, columns, columns[0, -1]).min(-1).astype(int)


def materialize(values: Array) -> Array:
    """Returns `values` unchanged, and keeps XLA on CPUs from recomputing them for each consumer."""

    def apply_opaque_identity(components: Any) -> Any:
        make_zeros = functools.partial(jax.tree.map, jnp.zeros_like)
        return jax.lax.cond(jax.lax.optimization_barrier(True), lambda x: x, make_zeros, components)

    barrier = functools.partial(
        jax.lax.platform_dependent, cpu=apply_opaque_identity, default=lambda x: x
    )
    if jnp.iscomplexobj(values):
        return jax.lax.complex(*barrier((values.real, values.imag)))
    return barrier(values)
