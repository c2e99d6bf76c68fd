"""Settings and labels that several experiments share."""

from pathlib import Path
from typing import Any

import experiments.baselines
from csi2q_jax import load_config
from experiments.framework import Context

WITHOUT_ALIQ = {"auxiliary.weight": 0}
PRESET_LABELS = {"paper": "Paper preset", "default": "Default preset"}
CSI_RFF_CONFIG = str(Path(experiments.baselines.__file__).with_name("csi_rff_config.py"))
DEEPCRF_CONFIG = str(Path(experiments.baselines.__file__).with_name("deepcrf_config.py"))
# Any other setting on the command line would turn a baseline into a different method.
_BASELINE_SETTING_PREFIXES = (
    *("seed", "data.", "simulator.", "openmax.false_", "train.checkpoint_seconds"),
    *("train.epochs", "train.min_steps", "train.batch_size", "train.learning_rate"),
)


def select_extractor(context: Context, name: str) -> dict[str, Any]:
    """Gives the settings that replace the paper preset's extractor.

    Args:
        context: The data set and the options.
        name: A built-in extractor.

    Returns:
        Its name and width. The width of the dilated TCN is too small for a strided network.
    """
    model = context.load_config().model
    if model.extractor == "dilated_tcn" != name:
        model = load_config("paper").model
    return {"model.extractor": name, "model.channels": model.channels}


def select_preset_context(context: Context, preset: str) -> Context:
    """Restricts the command line's options to those that apply to a preset.

    Args:
        context: The data set and the options.
        preset: A preset's name, or the path of a config file.

    Returns:
        `context` itself, unless `preset` is a baseline. CSI-RFF is deterministic, and has one seed.
    """
    if preset not in (CSI_RFF_CONFIG, DEEPCRF_CONFIG):
        return context
    overrides = {
        name: value
        for name, value in context.options.overrides.items()
        if name.startswith(_BASELINE_SETTING_PREFIXES)
    }
    seed_count = 1 if preset == CSI_RFF_CONFIG else context.options.seed_count
    return context.replace_options(overrides=overrides, seed_count=seed_count)
