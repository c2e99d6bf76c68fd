"""DeepCRF (Kong and Chen, IEEE TIFS 2025): a CNN with contrastive pretraining and simulated fading.

csi2q train --plugin experiments.baselines --config experiments/baselines/deepcrf_config.py \\
    --workdir runs/deepcrf --config.data.path=captures/train
"""

from ml_collections import ConfigDict

from experiments.baselines.common_config import create_baseline_config


def get_config() -> ConfigDict:
    """Returns the config. Its two phases together are as long as the paper preset's 100 epochs."""
    config = create_baseline_config()
    config.model.front_end = "aligned_csi"
    config.model.extractor = "deepcrf"
    config.model.embedding = 52

    config.train.augmentation = "deepcrf_fading"
    config.train.pretraining_loss = "deepcrf_contrastive"
    config.train.pretraining_learning_rate = 1e-2
    config.train.learning_rate = 1e-3
    config.train.weight_decay = 1e-4
    config.train.batch_size = 512
    config.train.epochs = 50

    config.openmax.scorer = "max_softmax"
    return config
