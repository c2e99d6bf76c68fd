"""The settings that both baselines share."""

from ml_collections import ConfigDict

from csi2q_jax import load_config


def create_baseline_config() -> ConfigDict:
    """Returns a config without the additions of CSI²Q, with thresholds from 10% held-out frames."""
    config = load_config("default")
    config.model.residual_width = 0
    config.model.cosine = False
    config.auxiliary.weight = 0.0
    config.train.label_smoothing = 0.0
    config.train.echoes = 0.0
    config.openmax.validation_fraction = 0.1
    config.openmax.drift = 0.0
    config.openmax.refit = False
    return config
