"""The mutable form of the settings: a ConfigDict that tells a user's values from its preset's."""

import copy
import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from immutabledict import immutabledict
from ml_collections import ConfigDict, FieldReference
from ml_collections.config_dict import RequiredValueError

from csi2q_jax.config.schema import FIELDS
from csi2q_jax.config.values import get_value_type
from csi2q_jax.utils.json_values import thaw_json

KWARGS_SETTINGS = tuple(name for name in FIELDS if name.endswith("_kwargs"))
SECTIONS = frozenset(name.partition(".")[0] for name in FIELDS if "." in name)
REQUIRED = object()
"""The value of a `required_placeholder` that is not filled in."""


class Entry(NamedTuple):
    """A setting or a user's own key, with its current value."""

    name: str
    value: Any
    is_reference: bool


class _OptionalValue(FieldReference):
    """A setting that may be None. ml_collections needs its type to override or to refer to it."""


class Config(ConfigDict):
    """A ConfigDict whose keyword arguments of components accept new keys even while it is locked.

    Attributes:
        preset_values: The values before the user's changes, by dotted name. Copies keep them.
    """

    preset_values: Mapping[str, Any] = immutabledict()

    def update(self, *others: Any, **values: Any) -> None:
        """Copies the current values. ConfigDict rejects a FieldReference in both configs."""
        super().update(*(x.to_dict() if isinstance(x, Config) else x for x in others), **values)

    def lock(self) -> Config:
        super().lock()
        for name in KWARGS_SETTINGS:
            if isinstance(kwargs := self.get(name), ConfigDict):
                kwargs.unlock()
        return self

    def copy_and_resolve_references(self, visit_map: Any = None) -> Config:
        resolved = super().copy_and_resolve_references(visit_map)
        # The copy cannot tell which values follow others, so these count as the preset's.
        references = {x.name: x.value for x in iter_entries(self) if x.is_reference}
        _set_preset_values(resolved, {**self.preset_values, **references})
        return resolved

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _set_preset_values(self, state.get("preset_values", {}))


def create_config(values: Mapping[str, Any]) -> Config:
    """Returns a locked config whose preset has `values`, which are given by dotted name."""
    config = Config()
    _add_missing_values(config, values)
    accept_values(config)
    return config.lock()


def copy_config(config: ConfigDict | Mapping[str, Any]) -> Config:
    """Copies a config deeply, so that the copy's FieldReferences follow the copy.

    Args:
        config: Any config. A setting that it lacks gets its default.

    Returns:
        The unlocked copy.
    """
    sections: dict[int, ConfigDict] = {}

    # ConfigDict.unlock fails on a required placeholder, which an override has yet to fill.
    def rebuild_unlocked(node: Any) -> Any:
        if not isinstance(node, ConfigDict):
            return node
        items = node.items(preserve_field_references=True)
        return sections.setdefault(id(node), ConfigDict({k: rebuild_unlocked(v) for k, v in items}))

    result = Config(rebuild_unlocked(ConfigDict(copy.deepcopy(config))))
    defaults = {name: field.default for name, field in FIELDS.items()}
    _add_missing_values(result, defaults)
    preset_values = get_preset_values(config) or {
        name: thaw_json(value) if name in KWARGS_SETTINGS else value
        for name, value in defaults.items()
    }
    _set_preset_values(result, preset_values)
    return result


def get_preset_values(config: object) -> Mapping[str, Any]:
    """Returns `Config.preset_values`, which are empty for any other type of `config`."""
    return config.preset_values if isinstance(config, Config) else {}


def accept_values(config: Config, excluded_names: Collection[str] = ()) -> None:
    """Makes the current values of `config` those of its preset, except for `excluded_names`."""
    values = {x.name: x.value for x in iter_entries(config) if x.name not in excluded_names}
    _set_preset_values(config, {**config.preset_values, **values})


def iter_entries(config: ConfigDict, prefix: str = "") -> Iterator[Entry]:
    """Yields the leaves of `config`, with `prefix` before each name. Each `*_kwargs` is one."""
    for key, field in config.items(preserve_field_references=True):
        name = f"{prefix}{key}"
        try:
            value = config[key]
            if isinstance(value, ConfigDict) and name in FIELDS:
                value = value.to_dict()
        except RequiredValueError:
            value = REQUIRED
        if isinstance(value, ConfigDict):
            yield from iter_entries(value, f"{name}.")
        else:
            yield Entry(name, value, type(field) is FieldReference)


def _set_preset_values(config: Config, values: Mapping[str, Any]) -> None:
    # ConfigDict turns an assignment to an attribute into a key.
    object.__setattr__(config, "preset_values", values)


def _add_missing_values(config: ConfigDict, values: Mapping[str, Any]) -> None:
    def get_section(parent: ConfigDict, key: str) -> ConfigDict:
        if key not in parent:
            parent[key] = ConfigDict()
        return parent[key]

    for name, value in values.items():
        *sections, key = name.split(".")
        section = functools.reduce(get_section, sections, config)
        if isinstance(section, ConfigDict) and key not in section:
            section[key] = _create_field(name, value)


def _create_field(name: str, value: Any) -> Any:
    if name in FIELDS and FIELDS[name].default is None:
        return _OptionalValue(value, get_value_type(name))
    return thaw_json(value) if isinstance(value, Mapping) else value
