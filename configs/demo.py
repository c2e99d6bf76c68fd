"""The run of `make demo`: the default preset on three simulated days, tested on a fourth.

Eight devices are enrolled, two units of each of four models. A third unit of each model is unknown.

csi2q train --config configs/demo.py --workdir runs/demo
"""

from ml_collections import ConfigDict

from csi2q_jax.training.settings import default_config


def get_config() -> ConfigDict:
    """Returns the demo's config."""
    config = default_config()
    config.simulator.devices = 8
    config.simulator.strangers = 4
    config.simulator.models = 4
    config.simulator.days = 4
    config.simulator.places = 5
    config.simulator.frames = 100
    config.simulator.gain_states = True
    return config
