"""The conventions of ml_collections, with its own flag parser as the reference."""

import copy
import json

import pytest
from absl import flags as absl_flags
from ml_collections import config_flags

from csi2q_jax import InputError, load_config, register_loss
from csi2q_jax.cli.train import parse_overrides
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.training.data import load_task
from csi2q_jax.training.workdir import lock_workdir, require_same_settings

HEADER = """
from ml_collections import ConfigDict, config_dict
from csi2q_jax import load_config

def get_config(argument="1"):
    config = load_config("paper")
"""
CUSTOM_KEYS = """
    with config.unlocked():
        config.lr = 1e-3 * int(argument)
        config.model.depth = 2
        config.head = ConfigDict({"sizes": [8, 4], "name": "a", "is_wide": True, "scale": 1.0})
    config.train.loss = "any_keywords"
    config.train.loss_kwargs.depth = config.model.get_ref("depth") + 1
    config.train.loss_kwargs.head = config.head
    config.train.loss_kwargs.layers = [{"width": 1}, {"width": 2}]
    config.train.learning_rate = config.get_ref("lr")
    config.auxiliary.learning_rate = config.get_ref("lr") * 2
    config.auxiliary.epochs = config.train.get_oneway_ref("epochs")
"""


@pytest.fixture
def write_config(tmp_path):
    register_loss("any_keywords", lambda outputs, batch, **kwargs: None)

    def write(body):
        (tmp_path / "custom.py").write_text(f"{HEADER}{body}\n    return config\n")
        return tmp_path / "custom.py"

    return write


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--config.lr=0.01 --config.train.epochs 7",
        "--config.train.learning_rate=0.02 --config.auxiliary.epochs=3",
        "--config.auxiliary.learning_rate=0.5 --config.lr=0.01",
        "--config.model.cosine --noconfig.report --noconfig.head.is_wide",
        "--noconfig.report --config.report --config.openmax.refit=False",
        "--config.model.depth=5 --config.head.name=7 --config.head.scale=2",
        "--config.head.sizes[1]=6 --config.head.sizes[-2]=3",
        "--config.train.loss_kwargs.layers[1]['width']=9",
        "--config.openmax.prototypes=4 --config.simulator.snr_db -5",
    ],
)
def test_flags_give_the_same_config_as_ml_collections(write_config, flags):
    name, flags = f"{write_config(CUSTOM_KEYS)}:3", flags.split()
    argv, flag_values = ["program", f"--config={name}", *flags], absl_flags.FlagValues()
    config_flags.DEFINE_config_file("config", flag_values=flag_values, sys_argv=argv)
    flag_values(argv)
    assert load_config(name, parse_overrides(flags)).to_dict() == flag_values.config.to_dict()


def test_references_follow_assignments_after_loading(write_config):
    config = load_config(write_config(CUSTOM_KEYS), {"lr": "0.01"})
    other = copy.deepcopy(config)
    config.lr, config.model.depth = 0.1, 7
    settings = parse_settings(config, {"train.epochs": 9})
    assert (settings.auxiliary.learning_rate, settings.auxiliary.epochs) == (0.2, 9)
    assert settings.train.loss_kwargs["depth"] == 8
    assert (other.auxiliary.learning_rate, config.train.epochs) == (0.02, 100)
    assert parse_settings(config.copy_and_resolve_references()) == parse_settings(config)


def test_index_replaces_one_item_of_a_tuple():
    flags = ["--config.transform.tone_weights[3]=0", "--config.transform.tone_weights[-1]=0.5"]
    weights = load_config("paper", parse_overrides(flags)).transform.tone_weights
    assert weights == (1, 1, 1, 0, *[1] * 47, 0.5)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config.transform.tone_weights[52]=0", "index must be below 52"),
        ("--config.transform.tone_weights[1:3]=0", "one index per bracket"),
        ("--config.transform.tone_weights[3]=x", "must be a number"),
        ("--config.train.epochs[0]=1", "no item 0"),
        ("--config.train=1", "is a section"),
        ("--config.data.path", "data.path=VALUE"),
        ("--noconfig.train.epochs", "train.epochs=VALUE"),
        ("--noconfig.report=true", "takes no value"),
        ("--config.model.depth=2.5", "must be an integer"),
        ("--config.model.dept=2", "Did you mean model.depth"),
    ],
)
def test_invalid_flag_is_explained(write_config, flag, message):
    with pytest.raises(InputError, match=message):
        load_config(write_config(CUSTOM_KEYS), parse_overrides([flag]))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("config.train.epocs = 3", "line 7: .*Did you mean train.epochs"),
        ("config.depth = 3", r"config.unlocked\(\)"),
        ("config.unlock().train.epocs = 3", "Did you mean train.epochs"),
        ("config.unlock().train.lr = 0.1", "Did you mean train.learning_rate"),
        ("config.unlock().batch_size = 3", "Did you mean train.batch_size"),
        ("config.unlock().training = {'epochs': 3}", "Did you mean train.epochs"),
        ("config.unlock().activation = print", "activation cannot be recorded"),
        ("config.data.path = config_dict.required_placeholder(str)", "value for data.path"),
        ("config = None", "must return a ConfigDict"),
    ],
)
def test_mistake_in_a_config_file_is_explained(write_config, statement, message):
    with pytest.raises(InputError, match=message):
        load_config(write_config(f"    {statement}"))


def test_plain_config_is_completed_by_defaults_and_overrides(write_config):
    path = write_config(
        "    config = ConfigDict({'data': {'path': config_dict.required_placeholder(str)}})"
    )
    config = load_config(path, {"data.path": "7"})
    assert config.to_dict() == load_config("default", {"data.path": "7"}).to_dict()


def test_custom_keys_are_recorded_with_the_run(write_config, tiny_settings, tmp_path):
    path, workdir = write_config("    config.unlock().note = 'first'"), tmp_path / "run"
    settings = parse_settings(load_config(path, tiny_settings))
    with lock_workdir(workdir, settings, load_task(settings)):
        (workdir / "checkpoints").mkdir()
    record = json.loads((workdir / "config.json").read_text())
    assert record["settings"]["custom_kwargs"] == {"note": "first"}
    require_same_settings(workdir, settings)
    with pytest.raises(InputError, match=r"first.*second"):
        require_same_settings(workdir, parse_settings(settings, {"note": "second"}))


def test_documented_config_file(read_example, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_config.py").write_text(read_example("Config files", "python"))
    lines = run_command(*read_example("Config files", "sh")).splitlines()
    assert {"model.channels = 48", "auxiliary.learning_rate = 0.004", "width = 48"} <= {*lines}
    assert load_config("my_config.py:large").model.channels == 64
