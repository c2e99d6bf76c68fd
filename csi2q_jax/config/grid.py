"""The runs of a sweep: every combination of some settings' values, with every seed."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from csi2q_jax.config.overrides import apply_overrides, get_value, parse_settings
from csi2q_jax.config.schema import Settings
from csi2q_jax.config.tree import copy_config
from csi2q_jax.errors import InputError

MAX_RUN_COUNT = 1000


class Trial(NamedTuple):
    """One run of a sweep.

    Attributes:
        values: The parsed value of each swept setting except the seed, by name.
        config: The sweep's config with `values` and the run's seed.
        settings: The validated form of `config`.
    """

    values: dict[str, Any]
    config: ConfigDict
    settings: Settings


def expand_grid(
    config: ConfigDict, grid: Mapping[str, Sequence[Any]], seed_count: int = 1
) -> list[Trial]:
    """Builds and validates the config of each run.

    Args:
        config: The settings that the runs share. It is not modified.
        grid: The values to try, by the name of a setting as in `apply_overrides`.
        seed_count: Number of consecutive seeds from `config.seed`, unless `grid` has "seed".

    Returns:
        The runs. The seed varies fastest, and the first setting of `grid` slowest.

    Raises:
        InputError: A value is invalid or repeated, or there are more than 1,000 runs.
    """
    if not 1 <= seed_count <= MAX_RUN_COUNT:
        raise InputError(f"The seed count must be from 1 to {MAX_RUN_COUNT:,}, got {seed_count}.")
    if "seed" in grid and seed_count > 1:
        raise InputError("The seed is swept, and a seed count is given too. Remove one.")
    for name, values in grid.items():
        if isinstance(values, str) or not hasattr(values, "__len__") or not len(values):
            raise InputError(f"The values of {name} must be a nonempty list, got {values!r}.")
    axes, first_seed = dict(grid), config.get("seed", 0)
    seeds = axes.pop("seed", range(first_seed, first_seed + seed_count))
    if (run_count := math.prod(map(len, [*axes.values(), seeds]))) > MAX_RUN_COUNT:
        raise InputError(
            f"The sweep has {run_count:,} runs, and the limit is {MAX_RUN_COUNT:,}. Split it."
        )
    trials: dict[tuple[Settings, str], Trial] = {}
    for *values, seed in itertools.product(*axes.values(), seeds):
        trial = _create_trial(config, dict(zip(axes, values, strict=True)), seed)
        if trials.setdefault((trial.settings, format_values(trial.values)), trial) is not trial:
            name = format_values(trial.values | {"seed": trial.settings.seed})
            raise InputError(f"The sweep has {name} twice. List each value once.")
    return [*trials.values()]


def format_value(value: Any) -> str:
    """Returns a swept `value` as text that the command line accepts."""
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)


def format_values(values: Mapping[str, Any]) -> str:
    """Returns the swept `values` as "NAME=VALUE,NAME=VALUE"."""
    return ",".join(f"{name}={format_value(value)}" for name, value in values.items())


def _create_trial(base: ConfigDict, values: dict[str, Any], seed: Any) -> Trial:
    config = copy_config(base)
    apply_overrides(config, values | {"seed": seed})
    settings = parse_settings(config)
    return Trial({name: get_value(config, name) for name in values}, config, settings)
