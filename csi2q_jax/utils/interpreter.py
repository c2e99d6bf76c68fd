"""Evaluation of JAX functions with NumPy, for those that run too briefly to repay compilation.

XLA takes about 20 ms per fused kernel on a CPU, or seconds per function. Here a function is only
traced, and each of its primitives becomes one NumPy call. The results equal XLA's up to rounding.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from csi2q_jax.utils.primitives import ELEMENTWISE_RULES, RULES, Rule

_CALL_PARAMETERS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}
_IDENTITIES = ("copy", "stop_gradient", "optimization_barrier", "sharding_constraint", "reshard")
_DTYPES = {*map(np.dtype, ("bool", "int32", "uint32", "float32", "complex64"))}
# Threads that need the same trace wait for it, instead of repeating it.
_TRACE_LOCK = threading.RLock()


class _UnsupportedError(Exception):
    """A primitive or a type has no rule."""


class _Operation(NamedTuple):
    """A call that reads and writes numbered registers."""

    rule: Rule
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    has_multiple_results: bool


def interpret[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wraps a pure JAX function so that it runs on the host, without compilation.

    Args:
        function: Its arguments are trees. Leaves that are not arrays are static, and hashable.

    Returns:
        A function that returns NumPy arrays, which may be views of its arguments. It calls
        `function` itself if that has a primitive or a type without a rule, as a plugin's may.
    """

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays, specs = [], []
        for leaf in leaves:
            if isinstance(leaf, np.ndarray | np.generic | jax.Array):
                arrays.append(np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype)))
                leaf = _ArraySpec(leaf.shape, arrays[-1].dtype)
            specs.append(leaf)
        with _TRACE_LOCK:
            program, result_structure = _trace_function(function, structure, *specs)
        if program is None:
            leaves = [jax.device_put(x) if isinstance(x, np.ndarray) else x for x in leaves]
            return _call_with_leaves(function, structure, leaves)
        # As in XLA, invalid operations give NaN silently.
        with np.errstate(all="ignore"):
            return jax.tree.unflatten(result_structure, map(np.asarray, program(*arrays)))

    return call


class _ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def _call_with_leaves(function: Callable, structure: Any, leaves: list[Any]) -> Any:
    args, kwargs = jax.tree.unflatten(structure, leaves)
    return function(*args, **kwargs)


@functools.lru_cache(maxsize=256, typed=True)
def _trace_function(
    function: Callable, structure: Any, *specs: Hashable
) -> tuple[_Program | None, Any]:
    def call_with_arrays(*arrays: jax.Array) -> Any:
        remaining = iter(arrays)
        leaves = [next(remaining) if isinstance(x, _ArraySpec) else x for x in specs]
        return _call_with_leaves(function, structure, leaves)

    shapes = [jax.ShapeDtypeStruct(*x) for x in specs if isinstance(x, _ArraySpec)]
    jaxpr, results = jax.make_jaxpr(call_with_arrays, return_shape=True)(*shapes)
    try:
        return _Program(jaxpr), jax.tree.structure(results)
    except _UnsupportedError:
        return None, None


class _Program:
    """A jaxpr as a flat list of NumPy calls, without duplicate, unused or constant ones."""

    def __init__(self, jaxpr: Any) -> None:
        self._input_count = len(jaxpr.in_avals)
        self._registers: list[Any] = [None] * self._input_count
        self._operations: list[_Operation] = []
        self._known_outputs: dict[Hashable, tuple[int, ...]] = {}
        with np.errstate(all="ignore"):
            self._outputs = self._add_jaxpr(jaxpr, range(self._input_count))
        # Going backwards, the first use of a register is its last, after which it is freed.
        live, self._schedule = set(self._outputs), []
        for operation in reversed(self._operations):
            if not live.isdisjoint(operation.outputs):
                self._schedule.append((*operation, set(operation.inputs) - live))
                live.update(operation.inputs)
        self._schedule.reverse()

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        registers = [*arrays, *self._registers[self._input_count :]]
        for rule, inputs, outputs, has_multiple_results, expired in self._schedule:
            result = rule(*[registers[x] for x in inputs])
            if has_multiple_results:
                registers[outputs[0] : outputs[-1] + 1] = result
            else:
                registers[outputs[0]] = result
            for register in expired:
                registers[register] = None
        return [registers[x] for x in self._outputs]

    def _add_jaxpr(self, closed: Any, inputs: Sequence[int]) -> list[int]:
        """Appends the operations of a closed jaxpr, and returns its output registers."""
        jaxpr = closed.jaxpr
        constants = map(self._add_constant, closed.consts, [x.aval for x in jaxpr.constvars])
        registers = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *inputs], strict=True))

        def get_register(atom: Any) -> int:
            is_literal = hasattr(atom, "val")
            return self._add_constant(atom.val, atom.aval) if is_literal else registers[atom]

        for equation in jaxpr.eqns:
            outputs = self._add_equation(equation, (*map(get_register, equation.invars),))
            registers.update(zip(equation.outvars, outputs, strict=True))
        return [*map(get_register, jaxpr.outvars)]

    def _add_constant(self, value: Any, aval: Any) -> int:
        if not isinstance(aval.dtype, np.dtype):
            raise _UnsupportedError
        array = np.asarray(value, aval.dtype)
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._known_outputs:
            self._known_outputs[key] = (len(self._registers),)
            self._registers.append(array)
        return self._known_outputs[key][0]

    def _add_equation(self, equation: Any, inputs: tuple[int, ...]) -> Sequence[int]:
        name, parameters = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return inputs
        if name in _CALL_PARAMETERS:
            return self._add_jaxpr(parameters[_CALL_PARAMETERS[name]], inputs)
        if name == "cond" and (index := self._registers[inputs[0]]) is not None:
            return self._add_jaxpr(parameters["branches"][int(index)], inputs[1:])
        key = (name, inputs, *parameters.values())
        if key not in self._known_outputs:
            start = len(self._registers)
            outputs = self._known_outputs[key] = (*range(start, start + len(equation.outvars)),)
            rule, is_multiple = _select_rule(equation), equation.primitive.multiple_results
            values = [self._registers[x] for x in inputs]
            if all(x is not None for x in values):
                self._registers += rule(*values) if is_multiple else [rule(*values)]
                return outputs
            self._registers += [None] * len(outputs)
            self._operations.append(_Operation(rule, inputs, outputs, is_multiple))
            if name == "complex" and len({x.aval.shape for x in equation.invars}) == 1:
                self._known_outputs["real", outputs] = inputs[:1]
                self._known_outputs["imag", outputs] = inputs[1:]
        return self._known_outputs[key]


def _select_rule(equation: Any) -> Rule:
    name, parameters = equation.primitive.name, equation.params
    if not all(_is_supported(name, x.aval) for x in (*equation.invars, *equation.outvars)):
        raise _UnsupportedError(name)
    if name == "cond":
        branches = [*map(_Program, parameters["branches"])]
        return lambda index, *operands: branches[int(index)](*operands)
    if name == "while":
        condition, body = _Program(parameters["cond_jaxpr"]), _Program(parameters["body_jaxpr"])
        counts = parameters["cond_nconsts"], parameters["body_nconsts"]
        return functools.partial(_run_loop, condition, body, *counts)
    if name in ELEMENTWISE_RULES:
        return ELEMENTWISE_RULES[name]
    if name in RULES and parameters.get("num_streams", 1) == 1:
        return functools.partial(RULES[name], **parameters)
    raise _UnsupportedError(name)


def _is_supported(primitive_name: str, aval: Any) -> bool:
    """Of random keys, only single ones of the default generator are, and only for drawing."""
    if isinstance(aval.dtype, np.dtype):
        return aval.dtype in _DTYPES
    is_drawing = primitive_name.startswith("random_")
    return is_drawing and str(aval.dtype) == "key<fry>" and not aval.shape


def _run_loop(
    condition: Rule, body: Rule, condition_count: int, body_count: int, *operands: np.ndarray
) -> Sequence[np.ndarray]:
    """The operands are the condition's constants, the body's constants, and the initial state."""
    stop = condition_count + body_count
    state: Sequence[np.ndarray] = operands[stop:]
    while condition(*operands[:condition_count], *state)[0]:
        state = body(*operands[condition_count:stop], *state)
    return state
