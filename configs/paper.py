"""The method as the paper describes it, without this project's additions.

csi2q train --config paper --workdir runs/a --config.data.path=captures/train
"""

from ml_collections import ConfigDict

from csi2q_jax.training.settings import default_config


def get_config() -> ConfigDict:
    """Returns the paper preset."""
    config = default_config()
    config.transform.jitter = 1.0
    config.transform.derotation = 0.0
    config.transform.clipping = 0.0

    config.model.extractor = "tcn"
    config.model.channels = 64
    config.model.residual_width = 0
    config.model.embedding = 128
    config.model.cosine = False

    config.train.epochs = 100
    config.train.min_steps = 0
    config.train.batch_size = 128
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 0.0
    config.train.label_smoothing = 0.0
    config.train.echoes = 0.0

    config.auxiliary.weight = 0.3
    config.auxiliary.epochs = 100
    config.auxiliary.learning_rate = 1e-3

    config.openmax.space = "logits"
    config.openmax.distance_weight = 0.0
    config.openmax.validation_fraction = 0.0
    return config
