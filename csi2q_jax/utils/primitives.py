"""NumPy implementations of JAX's primitives, for `utils.interpreter`.

A rule takes a primitive's operands, and its parameters as keyword arguments. A random key is
represented by its two 32-bit words, along an extra last axis.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

type Rule = Callable[..., Any]

_THREEFRY_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_THREEFRY_PARITY = np.uint32(0x1BD11BDA)


def _divide(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return x / y if x.dtype.kind in "fc" else (x - np.fmod(x, y)) // y


def _select(index: np.ndarray, *cases: np.ndarray) -> np.ndarray:
    if index.dtype != bool:
        return np.choose(index, cases)
    return np.where(index, cases[-1], cases[0])


def _combine_components(real: np.ndarray, imaginary: np.ndarray) -> np.ndarray:
    result = np.empty(np.broadcast_shapes(real.shape, imaginary.shape), np.result_type(real, 1j))
    result.real, result.imag = real, imaginary
    return result


def _convert(x: np.ndarray, *, new_dtype: np.dtype, **_: Any) -> np.ndarray:
    return np.asarray(x if new_dtype.kind in "cb" else x.real, new_dtype)


def _shift_right(x: np.ndarray, count: np.ndarray) -> np.ndarray:
    unsigned = f"u{x.dtype.itemsize}"
    return (x.view(unsigned) >> count.view(unsigned)).view(x.dtype)


def _call_special_function(name: str, x: np.ndarray, **_: Any) -> np.ndarray:
    from scipy import special

    return getattr(special, name)(x)


def _broadcast(x: np.ndarray, *, shape: tuple, broadcast_dimensions: tuple, **_: Any) -> np.ndarray:
    sizes = [1] * len(shape)
    for axis, size in zip(broadcast_dimensions, x.shape, strict=True):
        sizes[axis] = size
    x = x.reshape(sizes)
    return x if x.shape == shape else np.broadcast_to(x, shape)


def _reshape(x: np.ndarray, *, new_sizes: tuple, dimensions: tuple | None, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, *, start_indices: tuple, limit_indices: tuple, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or (1,) * x.ndim))]


def _slice_dynamically(x: np.ndarray, *starts: np.ndarray, slice_sizes: tuple) -> np.ndarray:
    bounds = zip(starts, slice_sizes, x.shape, strict=True)
    clipped = [min(max(int(start), 0), length - size) for start, size, length in bounds]
    return x[tuple(map(slice, clipped, np.add(clipped, slice_sizes)))]


def _split(x: np.ndarray, *, sizes: Sequence[int], axis: int) -> list[np.ndarray]:
    return np.split(x, np.cumsum(sizes[:-1]), axis)


def _pad(x: np.ndarray, value: np.ndarray, *, padding_config: tuple) -> np.ndarray:
    """Pads an axis by (before, after, between), where a negative amount crops."""
    shape, targets, crops = [], [], []
    for size, (before, after, between) in zip(x.shape, padding_config, strict=True):
        start = max(before, 0)
        stop = start + size + max(size - 1, 0) * between
        shape.append(stop + max(after, 0))
        targets.append(slice(start, stop, between + 1))
        crops.append(slice(start - before, stop + after))
    result = np.full(shape, value)
    result[tuple(targets)] = x
    return result[tuple(crops)]


def _gather(
    x: np.ndarray,
    indices: np.ndarray,
    *,
    dimension_numbers: Any,
    slice_sizes: tuple,
    mode: Any,
    fill_value: Any,
    **_: Any,
) -> np.ndarray:
    offset_axes, collapsed_axes, indexed_axes, batch_axes, index_batch_axes = dimension_numbers
    batch_shape = indices.shape[:-1]
    limits = np.subtract(x.shape, slice_sizes)[list(indexed_axes)]
    clipped = np.clip(indices, 0, limits)
    grids = np.indices(batch_shape, sparse=True)
    starts = dict(zip(indexed_axes, np.unstack(clipped, axis=-1), strict=True))
    starts |= {a: grids[b] for a, b in zip(batch_axes, index_batch_axes, strict=True)}
    slices = sliding_window_view(x, slice_sizes)[tuple(starts.get(a, 0) for a in range(x.ndim))]
    sizes = [n for a, n in enumerate(slice_sizes) if a not in (*collapsed_axes, *batch_axes)]
    slices = slices.reshape((*batch_shape, *sizes))
    if mode.name == "FILL_OR_DROP" and not (is_valid := (clipped == indices).all(-1)).all():
        is_valid = is_valid.reshape(*batch_shape, *[1] * len(sizes))
        slices = np.where(is_valid, slices, np.asarray(fill_value, x.dtype))
    return np.moveaxis(slices, range(len(batch_shape), slices.ndim), offset_axes)


def _multiply_tensors(x: np.ndarray, y: np.ndarray, *, dimension_numbers: Any, **_: Any) -> Any:
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    x_free = [axis for axis in range(x.ndim) if axis not in (*x_summed, *x_batch)]
    y_free = [axis for axis in range(y.ndim) if axis not in (*y_summed, *y_batch)]

    def merge_axes(array: np.ndarray, *groups: Sequence[int]) -> np.ndarray:
        sizes = [math.prod(array.shape[axis] for axis in group) for group in groups]
        return array.transpose([axis for group in groups for axis in group]).reshape(sizes)

    product = merge_axes(x, x_batch, x_free, x_summed) @ merge_axes(y, y_batch, y_summed, y_free)
    return product.reshape([x.shape[a] for a in (*x_batch, *x_free)] + [y.shape[a] for a in y_free])


def _sum(x: np.ndarray, *, axes: tuple, **_: Any) -> np.ndarray:
    # For short rows, einsum is several times as fast as sum.
    return np.einsum(x, range(x.ndim), [axis for axis in range(x.ndim) if axis not in axes])


def _sort(*operands: np.ndarray, dimension: int, num_keys: int, **_: Any) -> list[np.ndarray]:
    order = np.lexsort(operands[:num_keys][::-1], dimension)
    return [np.take_along_axis(x, order, dimension) for x in operands]


def _create_iota(*, dtype: np.dtype, shape: tuple, dimension: int, **_: Any) -> np.ndarray:
    return np.broadcast_to(np.indices(shape, dtype, sparse=True)[dimension], shape)


def _apply_threefry(key: np.ndarray, counters: np.ndarray) -> np.ndarray:
    """Returns the two words of the Threefry-2x32 cipher of each 32-bit counter."""
    words = key[..., 0], key[..., 1], key[..., 0] ^ key[..., 1] ^ _THREEFRY_PARITY
    x, y = words[0], counters + words[1]
    for index in range(1, 6):
        for rotation in _THREEFRY_ROTATIONS[1 - index % 2]:
            x = x + y
            y = x ^ ((y << rotation) | (y >> (32 - rotation)))
        x, y = x + words[index % 3], y + words[(index + 1) % 3] + index
    return np.stack([x, y], -1)


def _draw_bits(key: np.ndarray, *, shape: tuple, **_: Any) -> list[np.ndarray]:
    words = _apply_threefry(key, np.arange(math.prod(shape), dtype=np.uint32))
    return [(words[:, 0] ^ words[:, 1]).reshape(shape)]


def _create_reduction(ufunc: np.ufunc) -> Rule:
    return lambda x, *, axes, **_: ufunc.reduce(x, axes, x.dtype)


def _create_search(function: Rule) -> Rule:
    return lambda x, *, axes, index_dtype: function(x, *axes).astype(index_dtype)


_SAME_NAMES = "add abs sign floor ceil square sqrt exp exp2 expm1 log log1p sin cos tanh asinh"
_SAME_NAMES += " atan atan2 nextafter conj"

ELEMENTWISE_RULES: dict[str, Rule] = {name: getattr(np, name) for name in _SAME_NAMES.split()} | {
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(x, low), high),
    "pow": lambda x, y: x ** y.astype(x.dtype),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": functools.partial(_call_special_function, "erf"),
    "erf_inv": functools.partial(_call_special_function, "erfinv"),
    "is_finite": np.isfinite,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "not": np.invert,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_right_logical": _shift_right,
    "select_n": _select,
    "real": lambda x: x.real.copy(),
    "imag": lambda x: x.imag.copy(),
    "complex": _combine_components,
}
"""The rules whose primitives have no parameter that affects the result."""

RULES: dict[str, Rule] = {
    "integer_pow": lambda x, *, y: x**y,
    "convert_element_type": _convert,
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": lambda x, *, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "slice": _slice,
    "dynamic_slice": _slice_dynamically,
    "split": _split,
    "concatenate": lambda *operands, dimension: np.concatenate(operands, dimension),
    "stack": lambda *operands, axis: np.stack(operands, axis),
    "unstack": lambda x, *, axis: np.unstack(x, axis=axis),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "pad": _pad,
    "gather": _gather,
    "iota": _create_iota,
    "dot_general": _multiply_tensors,
    "reduce_sum": _sum,
    "reduce_max": _create_reduction(np.maximum),
    "reduce_min": _create_reduction(np.minimum),
    "reduce_and": _create_reduction(np.bitwise_and),
    "reduce_or": _create_reduction(np.bitwise_or),
    "argmax": _create_search(np.argmax),
    "argmin": _create_search(np.argmin),
    "sort": _sort,
    "platform_index": lambda *, platforms: np.int32(len(platforms) - 1),
    "random_seed": lambda seed, **_: np.array([0, seed]).astype(np.uint32),
    "random_fold_in": lambda key, data: _apply_threefry(key, data.astype(np.uint32)),
    "random_bits": _draw_bits,
}
"""The other rules, by primitive name."""
