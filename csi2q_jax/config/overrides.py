"""Overrides of a ConfigDict by dotted name, and its conversion to typed settings."""

import dataclasses
import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import RequiredValueError
from ml_collections.config_flags import config_path

from csi2q_jax.config.schema import FIELDS, Settings
from csi2q_jax.config.suggestions import is_misspelled_setting, suggest_setting
from csi2q_jax.config.tree import (
    KWARGS_SETTINGS,
    REQUIRED,
    SECTIONS,
    Config,
    copy_config,
    create_config,
    get_preset_values,
    iter_entries,
)
from csi2q_jax.config.values import parse_custom_value, parse_setting
from csi2q_jax.errors import InputError
from csi2q_jax.utils.json_values import freeze_json, thaw_json


def parse_settings(
    config: ConfigDict | Settings, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Validates a config and converts it to typed settings.

    Args:
        config: The values, which are not modified. A setting that it lacks has its default.
        overrides: As for `apply_overrides`.

    Returns:
        The settings with `overrides` applied.

    Raises:
        InputError: A setting does not exist, is out of range or contradicts another.
    """
    if isinstance(config, Settings):
        config = to_config_dict(config)
    preset_values = get_preset_values(config)
    require_valid_keys(config)
    if overrides:
        config = copy_config(config)
        apply_overrides(config, overrides)
    sections: dict[str, dict[str, Any]] = {section: {} for section in ("", *SECTIONS)}
    custom_values, changed_names = {}, set()
    for name, value, is_reference in iter_entries(config):
        if value is REQUIRED:
            raise InputError(f"The config requires a value for {name}. Set it.")
        if name not in FIELDS:
            custom_values[name] = _freeze_custom_value(name, value)
            continue
        section, _, key = name.rpartition(".")
        sections[section][key] = parse_setting(name, value)
        # A reference may follow another setting, or have its effect through one.
        if name in preset_values and not is_reference and value != preset_values[name]:
            changed_names.add(name)
    defaults = Settings()
    return Settings(
        **sections.pop(""),
        **{k: dataclasses.replace(getattr(defaults, k), **v) for k, v in sections.items()},
        custom_values=freeze_json(custom_values),
        changed_names=frozenset(changed_names),
    )


def to_config_dict(settings: Settings) -> Config:
    """Converts settings to the mutable form that config files use.

    Args:
        settings: The values.

    Returns:
        A locked ConfigDict, in which only the components' keyword arguments accept new keys.
    """
    return create_config({**settings.to_flat_dict(), **settings.custom_values})


def apply_overrides(config: ConfigDict, overrides: Mapping[str, Any]) -> None:
    """Assigns values in order, so that the FieldReferences to them follow.

    Args:
        config: A result of `copy_config`. It is modified.
        overrides: Values by name, such as "train.epochs", "transform.tone_weights[3]" or
            "model.extractor_kwargs.depth". Text is parsed as the type of the value that it
            replaces. Only a component's keyword arguments accept a new key.

    Raises:
        InputError: A name or an index does not exist, or a value is invalid.
    """
    for name, value in overrides.items():
        keys = _split_name(name)
        parent, depth = config, 0
        while depth + 1 < len(keys) and isinstance(_find_item(parent, keys[depth]), ConfigDict):
            parent, depth = parent[keys[depth]], depth + 1
        key, full_name = keys[depth], ".".join(map(str, keys[: depth + 1]))
        is_keyword = full_name.startswith(tuple(f"{x}." for x in KWARGS_SETTINGS))
        if key not in parent and not (is_keyword and isinstance(key, str)):
            custom_names = [x.name for x in iter_entries(config) if x.name not in FIELDS]
            hint = suggest_setting(name.partition("[")[0], custom_names)
            raise InputError(f"There is no setting {name}. {hint}")
        if full_name in SECTIONS:
            raise InputError(f"{name} is a section. Name one of its settings, as {name}.NAME.")
        if indices := keys[depth + 1 :]:
            current = _find_item(parent, key)
            value = _replace_item(name, {} if key not in parent else current, indices, value)
        elif full_name not in FIELDS:
            value = parse_custom_value(name, value, _get_type(parent, key))
        if full_name in FIELDS:
            value = parse_setting(full_name, value)
        with parent.ignore_type():
            parent[key] = thaw_json(value) if isinstance(value, Mapping) else value


def get_value(config: ConfigDict, name: str) -> Any:
    """Returns the JSON value that `apply_overrides` has assigned to `name` in `config`."""
    return functools.reduce(operator.getitem, _split_name(name), config.to_dict())


def require_valid_keys(config: ConfigDict) -> None:
    """Checks that no key that a user has added to a config is meant to be a setting.

    Args:
        config: Any config.

    Raises:
        InputError: A key resembles a setting, and no FieldReference explains it.
    """
    accepted_names = FIELDS.keys() | get_preset_values(config).keys()
    for name, value, is_reference in iter_entries(config):
        if name in SECTIONS:
            raise InputError(f"{name} must be a section of settings, got {value!r}.")
        if name not in accepted_names and not is_reference and is_misspelled_setting(name):
            raise InputError(
                f"There is no setting {name}. {suggest_setting(name)} For a key of your own, "
                "choose another name, or refer to it with get_ref()."
            )


def _split_name(name: str) -> Sequence[Any]:
    if "[" not in name:
        # The library's parser rejects a part that is a Python keyword, such as lambda.
        return name.split(".")
    try:
        keys = config_path.split(name)
    except ValueError, TypeError, RecursionError:
        keys = ()
    if not keys or not all(isinstance(key, str | int) and "." not in str(key) for key in keys):
        raise InputError(f"{name} is not a valid name. Give one index per bracket, as NAME[3].")
    return keys


def _find_item(parent: ConfigDict, key: Any) -> Any:
    try:
        return parent[key] if key in parent else None
    except RequiredValueError:
        return None


def _get_type(parent: ConfigDict, key: Any) -> type:
    """Returns the declared type of a FieldReference, which may be empty, or that of the value."""
    if _find_item(parent, key) is None and key in parent:
        field = dict(parent.items(preserve_field_references=True))[key]
        return type(None) if field is None else field.get_type()
    return type(_find_item(parent, key))


def _replace_item(name: str, container: Any, keys: Sequence[Any], value: Any) -> Any:
    """Returns a copy of the nested `container` with `value` at the path `keys`."""
    if not keys:
        return parse_custom_value(name, value, type(container))
    key, *remaining = keys
    if isinstance(container, ConfigDict):
        container = container.to_dict()
    if isinstance(container, Mapping) and isinstance(key, str):
        current = container.get(key, {} if remaining else None)
        return {**container, key: _replace_item(name, current, remaining, value)}
    if not isinstance(container, list | tuple) or not isinstance(key, int):
        raise InputError(f"There is no setting {name}: its parent has no item {key!r}.")
    if not -len(container) <= key < len(container):
        raise InputError(f"{name}: the index must be below {len(container)}, got {key}.")
    items = list(container)
    items[key] = _replace_item(name, items[key], remaining, value)
    return type(container)(items)


def _freeze_custom_value(name: str, value: Any) -> Any:
    try:
        return freeze_json(value)
    except TypeError as error:
        raise InputError(
            f"{name} cannot be recorded with the run: {error}. Use numbers, strings, booleans, "
            "lists and dicts."
        ) from None
