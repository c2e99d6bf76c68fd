"""The fastest preset: the default with a smaller network, one epoch and no refit.

csi2q train --config fast --workdir runs/a --config.data.path=captures/train
"""

from ml_collections import ConfigDict

from csi2q_jax.training.settings import default_config


def get_config() -> ConfigDict:
    """Returns the fast preset."""
    config = default_config()
    config.model.extractor = "none"
    config.model.residual_width = 128
    config.auxiliary.weight = 0.0
    config.train.epochs = 1
    config.train.min_steps = 100
    config.train.learning_rate = 8e-3
    config.openmax.refit = False
    return config
