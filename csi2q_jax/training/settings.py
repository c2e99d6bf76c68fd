"""Configs as users write them: the default, the presets and config files."""

import importlib
import os
import re
import runpy
import traceback
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from csi2q_jax.config.overrides import (
    apply_overrides,
    parse_settings,
    require_valid_keys,
    to_config_dict,
)
from csi2q_jax.config.schema import FIELDS, Settings
from csi2q_jax.config.suggestions import suggest_setting
from csi2q_jax.config.tree import KWARGS_SETTINGS, Config, accept_values, copy_config
from csi2q_jax.datasets.catalog import DATASETS
from csi2q_jax.errors import InputError
from csi2q_jax.training.effects import find_ineffective_settings
from csi2q_jax.utils.json_values import thaw_json

PRESETS = ("default", "paper", "fast")
_DATASET_SETTINGS = ("data.dataset", "auxiliary.dataset")
_DATASET_CHOICES = "one of " + ", ".join(DATASETS)
_COMPONENT_SETTINGS = [name.removesuffix("_kwargs") for name in KWARGS_SETTINGS]


def default_config() -> ConfigDict:
    """Builds the default preset.

    Returns:
        The config, locked so that a misspelled setting raises an error.
    """
    return to_config_dict(Settings())


def load_config(
    preset: str | os.PathLike[str] = "default",
    changes: Mapping[str, Any] | None = None,
    *,
    optional: Mapping[str, Any] | None = None,
) -> ConfigDict:
    """Loads a preset or a config file, and applies overrides.

    A new run rejects a value that cannot have any effect, if it comes from `changes`, from the
    file or from a later assignment. The values of a preset and of `optional` are exempt.

    Args:
        preset: "default", "paper", "fast", or the path of a Python file that defines
            `get_config()`. That file is run as code. "config.py:text" calls `get_config("text")`.
        changes: Values by dotted name, such as `{"data.path": "captures", "train.epochs": 20}` or
            `{"transform.tone_weights[3]": 0}`. Text is parsed as the setting's type.
        optional: Values like `changes`, which are applied before them and need not have an effect,
            such as sizes that a script passes to every preset.

    Returns:
        The validated config. It keeps the file's FieldReferences and its own keys.

    Raises:
        InputError: The file cannot be used, or a setting is invalid.
    """
    config = build_config(preset, changes or {}, optional or {})
    validate_names(parse_settings(config))
    return config.lock()


def build_config(
    preset: str | os.PathLike[str], changes: Mapping[str, Any], optional: Mapping[str, Any]
) -> ConfigDict:
    """Is `load_config` without the final validation, for a config that later overrides complete."""
    if preset == "default":
        config = copy_config(default_config())
    elif preset in PRESETS:
        config = copy_config(importlib.import_module(f"csi2q_jax.presets.{preset}").get_config())
    else:
        config = _read_config_file(os.fspath(preset))
    require_valid_keys(config)
    # An override may switch off what a file configures, as it may for a preset.
    ineffective_names = _find_ineffective_names(config)
    apply_overrides(config, optional)
    accept_values(config, ineffective_names)
    apply_overrides(config, changes)
    return config


def validate_names(settings: Settings) -> None:
    """Checks that the data sets and components that `settings` names exist.

    Args:
        settings: The settings of a run.

    Raises:
        InputError: A name is unknown, or a component does not accept its keyword arguments.
    """
    values = settings.to_flat_dict()
    for name in _DATASET_SETTINGS:
        if values[name] not in ("", *DATASETS):
            raise InputError(f"{name} must be {_DATASET_CHOICES}, got {values[name]!r}.")
    # Resolving a component imports JAX, which listing the settings of a preset does not need.
    if any(
        values[name] not in (FIELDS[name].default, "none", "tcn") or values[f"{name}_kwargs"]
        for name in _COMPONENT_SETTINGS
    ):
        from csi2q_jax.training.components import resolve_components

        resolve_components(settings)


def format_settings(config: ConfigDict) -> Iterator[str]:
    """Lists every setting, and then the config's own keys.

    Args:
        config: The values to show.

    Yields:
        A line with a setting's name and value, one with its description and range, and one with
        the cause if it has no effect in this config.
    """
    settings = parse_settings(config)
    ineffective = find_ineffective_settings(settings)
    for name, value in settings.to_flat_dict().items():
        metadata = FIELDS[name].metadata
        valid = (
            _DATASET_CHOICES if name in _DATASET_SETTINGS else metadata["constraint"].description
        )
        yield f"{name} = {thaw_json(value) if isinstance(value, Mapping) else value!r}"
        yield f"    {metadata['description']}" + (f" ({valid})" if valid else "")
        if name in ineffective:
            yield f"    No effect here, because {ineffective[name].cause}"
    for name, value in settings.custom_values.items():
        yield f"{name} = {thaw_json(value)!r}"
        yield "    Defined by the config file"


def _find_ineffective_names(config: ConfigDict) -> Collection[str]:
    try:
        settings = parse_settings(config)
    except InputError:
        # The config may be incomplete until its overrides are applied, and is validated then.
        return ()
    return settings.changed_names & find_ineffective_settings(settings).keys()


def _read_config_file(text: str) -> Config:
    name, *arguments = re.split(r"(?<=\.py):", text, maxsplit=1)
    path = Path(name).expanduser()
    if not path.is_file():
        raise InputError(
            f"{path}: there is no such config. Give FILE.py, FILE.py:ARGUMENT, or one of "
            f"{', '.join(PRESETS)}."
        )
    try:
        config = runpy.run_path(str(path))["get_config"](*arguments)
        if not isinstance(config, ConfigDict | Mapping):
            raise TypeError(f"get_config() must return a ConfigDict, got {type(config).__name__}")
        return copy_config(config)
    except Exception as error:
        raise InputError(
            f"{path}: cannot be used as a config: {_describe_failure(error, path)}"
        ) from error


def _describe_failure(error: Exception, path: Path) -> str:
    if error.args == ("get_config",):
        return "it defines no get_config()"
    cause = str(error)
    if match := re.search(r'Key "(\w+)" does not exist and cannot be added', cause):
        cause = (
            f"there is no setting {match[1]}. {suggest_setting(match[1])} Add a key of your own "
            "inside `with config.unlocked():`."
        )
    elif cause.startswith("get_config() missing"):
        cause += f". Give it as {path}:ARGUMENT."
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == str(path)]
    return f"line {frames[-1].lineno}: {cause}" if frames else cause
