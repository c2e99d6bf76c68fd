"""Conversion between JSON values and their hashable equivalents."""

from collections.abc import Mapping
from typing import Any

from immutabledict import immutabledict


def freeze_json(value: Any) -> Any:
    """Makes a JSON value hashable.

    Args:
        value: Nested mappings and sequences of strings, numbers, booleans and None.

    Returns:
        The same value, with immutable mappings and tuples.

    Raises:
        TypeError: `value` holds something that JSON cannot store.
    """
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return immutabledict({key: freeze_json(item) for key, item in value.items()})
    if isinstance(value, list | tuple):
        return tuple(map(freeze_json, value))
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{type(value).__name__} is not a JSON type")


def thaw_json(value: Any) -> Any:
    """Inverts `freeze_json`.

    Args:
        value: A result of `freeze_json`.

    Returns:
        The same value, with dicts and lists.
    """
    if isinstance(value, Mapping):
        return {key: thaw_json(item) for key, item in value.items()}
    return list(map(thaw_json, value)) if isinstance(value, tuple) else value
