"""Parsing of one value, which may be text, as the type of its setting."""

import ast
import math
from collections.abc import Callable, Mapping
from typing import Any, get_args

from immutabledict import immutabledict
from ml_collections import ConfigDict

from csi2q_jax.config.schema import FIELDS
from csi2q_jax.errors import InputError
from csi2q_jax.utils.json_values import freeze_json

_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_JSON_LITERALS = {"true": True, "false": False, "null": None}


class BareFlag(str):
    """The "true" of `--config.NAME` or the "false" of `--noconfig.NAME`, for a bool only."""

    __slots__ = ()


def get_value_type(name: str) -> type:
    """Returns the type of the setting `name`, apart from None."""
    field = FIELDS[name]
    return get_args(field.type)[0] if field.default is None else type(field.default)


def parse_setting(name: str, value: Any) -> Any:
    """Parses and validates the value of a built-in setting.

    Args:
        name: A key of `FIELDS`.
        value: A value, or its text.

    Returns:
        An immutable value of the setting's type.

    Raises:
        InputError: `value` has another type, or is out of range.
    """
    field = FIELDS[name]
    if field.default is None and str(value).lower() in ("none", "null"):
        return None
    parsed = _parse_as(name, value, *_SETTING_PARSERS[get_value_type(name)])
    constraint = field.metadata["constraint"]
    if not constraint.is_satisfied(parsed):
        raise InputError(f"{name} must be {constraint.description}, got {value!r}.")
    return parsed


def parse_custom_value(name: str, value: Any, value_type: type) -> Any:
    """Parses a value that the schema does not describe, such as a component's keyword argument.

    Args:
        name: The value's name in error messages.
        value: Text to parse, or any other value, which is returned as it is.
        value_type: The type of the value that it replaces. Without one, text is a literal.

    Returns:
        The value.

    Raises:
        InputError: The text is not of `value_type`.
    """
    if not isinstance(value, str):
        return value
    if value_type not in _CUSTOM_PARSERS:
        return _parse_literal(value)
    return _parse_as(name, value, *_CUSTOM_PARSERS[value_type])


def _parse_as(name: str, value: Any, description: str, parse: Callable[[Any], Any]) -> Any:
    if isinstance(value, BareFlag) and parse is not _parse_boolean:
        raise InputError(f"{name} must be {description}. Give it as --config.{name}=VALUE.")
    try:
        return parse(value)
    except ValueError, TypeError, KeyError, OverflowError:
        raise InputError(f"{name} must be {description}, got {value!r}.") from None


def _parse_boolean(value: Any) -> bool:
    return _BOOLEANS[str(value).lower()]


def _parse_literal(value: Any) -> Any:
    """Parses text as a Python or JSON literal. Any other text is a string."""
    if not isinstance(value, str):
        return value
    try:
        return ast.literal_eval(value)
    except ValueError, SyntaxError, TypeError, MemoryError, RecursionError:
        return _JSON_LITERALS.get(value, value)


def _parse_kwargs(value: Any) -> Mapping[str, Any]:
    kwargs = value.to_dict() if isinstance(value, ConfigDict) else _parse_literal(value)
    if not isinstance(kwargs, Mapping):
        raise TypeError(kwargs)
    return freeze_json(kwargs)


def _parse_numbers(value: Any) -> tuple[float, ...]:
    items = value.strip("()[] ").split(",") if isinstance(value, str) else value
    numbers = tuple(map(float, items))
    if not all(map(math.isfinite, numbers)):
        raise ValueError(numbers)
    return numbers


def _parse_sequence(value: str) -> tuple[Any, ...]:
    items = _parse_literal(value)
    return tuple(items) if isinstance(items, list | tuple) else (items,)


type _Parsers = dict[type, tuple[str, Callable[[Any], Any]]]
_SETTING_PARSERS: _Parsers = {
    bool: ("true or false", _parse_boolean),
    int: ("an integer", lambda value: int(str(value))),
    float: ("a number", float),
    str: ("a string", lambda value: "" if value is None else str(value)),
    tuple: ("a list of numbers", _parse_numbers),
    immutabledict: ("a dict of numbers, strings, booleans, lists and dicts", _parse_kwargs),
}
_CUSTOM_PARSERS: _Parsers = _SETTING_PARSERS | {
    tuple: ("a list", _parse_sequence),
    list: ("a list", _parse_sequence),
    ConfigDict: _SETTING_PARSERS[immutabledict],
}
