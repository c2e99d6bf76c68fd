"""Released settings, their types and choices, presets and config files. Additions are allowed."""

import re
from operator import attrgetter
from pathlib import Path

import pytest

from csi2q_jax import load_config

RELEASED_CONFIG_PATH = Path(__file__).parent / "format-1" / "fast_config.py"

SETTING_TYPES = {
    "seed": int,
    "report": bool,
    "data.path": str,
    "data.test_path": str,
    "data.iq_path": str,
    "data.dataset": str,
    "data.dataset_dir": str,
    "data.manual_dir": str,
    "data.mac_names": str,
    "data.min_frames": int,
    "data.max_frames": int,
    "data.strangers": str,
    "data.antennas": str,
    "data.split": str,
    "data.test_fraction": float,
    "data.seed": int,
    "data.estimator": str,
    "data.sample_rate": float,
    "data.equalise": bool,
    "simulator.devices": int,
    "simulator.strangers": int,
    "simulator.places": int,
    "simulator.frames": int,
    "simulator.antennas": int,
    "simulator.channel": str,
    "simulator.snr_db": float,
    "transform.unwrapping": float,
    "transform.jitter": float,
    "transform.jitter_softness": float,
    "transform.division": float,
    "transform.derotation": float,
    "transform.clipping": float,
    "transform.tone_weights": tuple,
    "transform.synthesis": float,
    "transform.stf_weight": float,
    "transform.ltf_weight": float,
    "transform.window": float,
    "model.extractor": str,
    "model.channels": int,
    "model.residual_width": int,
    "model.embedding": int,
    "model.cosine": bool,
    "model.dtype": str,
    "train.epochs": int,
    "train.min_steps": int,
    "train.batch_size": int,
    "train.learning_rate": float,
    "train.weight_decay": float,
    "train.label_smoothing": float,
    "train.echoes": float,
    "train.learn_transform": bool,
    "train.checkpoint_seconds": float,
    "auxiliary.weight": float,
    "auxiliary.path": str,
    "auxiliary.dataset": str,
    "auxiliary.pretrained": str,
    "auxiliary.cache_dir": str,
    "auxiliary.devices": int,
    "auxiliary.places": int,
    "auxiliary.frames": int,
    "auxiliary.epochs": int,
    "auxiliary.learning_rate": float,
    "openmax.space": str,
    "openmax.prototypes": int,
    "openmax.distance_weight": float,
    "openmax.contrast": float,
    "openmax.validation_fraction": float,
    "openmax.false_refusal_rate": float,
    "openmax.drift": float,
    "openmax.refit": bool,
    "openmax.tail": int,
    "openmax.threshold": float,
}
DATASET_NAMES = """
    simulated_csi simulated_csi/ls simulated_csi/mmse wisig_csi wisig_csi/paper wisig_csi/all
    csi2q_lab csi2q_lab/cim csi2q_lab/no_cim csi2q_wild csi2q_wild/cim csi2q_wild/no_cim
    csi2q_wisig csi2q_wisig/cim csi2q_wisig/no_cim lab30 moved campus
"""
IQ_DATASET_NAMES = "simulated_iq wisig_iq wisig_iq/paper wisig_iq/paper_equalised wisig_iq/all"
SETTING_CHOICES = {
    "data.dataset": DATASET_NAMES + IQ_DATASET_NAMES,
    "data.antennas": "all strongest",
    "data.split": "captures random",
    "data.estimator": "ls mmse none",
    "simulator.channel": "mixed B-los B-nlos C-los C-nlos D-los D-nlos flat",
    "model.extractor": "tcn cnn rnn none",
    "model.dtype": "float32 bfloat16",
    "auxiliary.dataset": IQ_DATASET_NAMES,
    "openmax.space": "signature logits",
}


@pytest.mark.parametrize("preset", ["default", "paper", "fast"])
def test_preset_has_released_settings_and_types(preset):
    config = load_config(preset)
    # The defaults of these three depend on other settings, and are None.
    config.auxiliary.weight, config.openmax.false_refusal_rate = 0.3, 0.05
    config.openmax.prototypes = 3
    assert {name: type(attrgetter(name)(config)) for name in SETTING_TYPES} == SETTING_TYPES


def test_train_accepts_and_lists_released_settings(run_command):
    config = load_config("paper")
    flags = [f"--config.{name}={attrgetter(name)(config)}" for name in SETTING_TYPES]
    output = run_command("train", "--settings", *flags)
    assert set(re.findall(r"^[\w.]+", output, re.MULTILINE)) >= SETTING_TYPES.keys()
    assert output != run_command("train", "--settings")


@pytest.mark.parametrize("name", SETTING_CHOICES)
def test_setting_accepts_released_choices(name):
    for choice in SETTING_CHOICES[name].split():
        config = load_config("default", {"auxiliary.weight": 0, name: choice})
        assert attrgetter(name)(config) == choice


def test_released_config_file_loads(run_command):
    config = load_config(RELEASED_CONFIG_PATH, {"train.epochs": 7})
    assert (config.model.extractor, config.model.residual_width) == ("none", 128)
    assert (config.train.epochs, config.train.learning_rate) == (7, 8e-3)
    assert config.openmax.refit is False
    assert "0.008" in run_command("train", "--config", RELEASED_CONFIG_PATH, "--settings")
