"""The default preset. `csi2q train --settings` lists each setting with its description.

python -m csi2q_jax.train --config configs/default.py --workdir runs/a \\
    --config.data.path=captures/train --config.data.test_path=captures/test
"""

from ml_collections import ConfigDict

from csi2q_jax.training.settings import default_config


def get_config() -> ConfigDict:
    """Returns the default preset."""
    return default_config()
