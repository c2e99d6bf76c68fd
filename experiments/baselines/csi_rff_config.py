"""CSI-RFF (Kong and Chen, IEEE TIFS 2024): nearest neighbors of averaged micro-CSI.

csi2q train --plugin experiments.baselines --config experiments/baselines/csi_rff_config.py \\
    --workdir runs/csi_rff --config.data.path=captures/train
"""

from ml_collections import ConfigDict

from experiments.baselines.common_config import create_baseline_config


def get_config() -> ConfigDict:
    """Returns the config. The scorer ignores the network, so that has the minimum size."""
    config = create_baseline_config()
    config.model.front_end = "micro_csi"
    config.model.extractor = "dense"
    config.model.channels = 1
    config.model.embedding = 2
    config.train.epochs = 1
    config.train.min_steps = 0
    config.openmax.scorer = "csi_rff"
    return config
