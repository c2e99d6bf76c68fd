import copy
import fnmatch
import shlex

import numpy as np
import pytest

from csi2q_jax import InputError, load_config, train_and_evaluate
from csi2q_jax.cli import main
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.config.schema import FIELDS
from csi2q_jax.phy.ofdm import STF
from csi2q_jax.training.effects import RULES, require_effective_changes, warn_of_overruled_epochs
from csi2q_jax.training.settings import PRESETS
from tests.files import FORMAT_1_DIRECTORY


def check_config(config):
    require_effective_changes([parse_settings(config)])


def split_changes(text):
    return dict(item.split("=") for item in text.split())


@pytest.mark.parametrize(
    ("preset", "changes", "remedy"),
    [
        ("default", "openmax.contrast=0", "openmax.space=signature"),
        ("default", "openmax.distance_weight=1", "openmax.space=logits"),
        ("default", "openmax.tail=5", "openmax.space=logits openmax.validation_fraction=0"),
        ("default", "openmax.threshold=0.5", "openmax.space=logits openmax.validation_fraction=0"),
        ("default", "openmax.drift=0.5", "openmax.false_refusal_rate=0.05"),
        ("default", "auxiliary.epochs=2", "auxiliary.weight=0.3"),
        ("default", "auxiliary.frames=2 auxiliary.path=iq", "auxiliary.weight=0.3 auxiliary.path="),
        ("default", "simulator.devices=4 data.path=a", "data.path="),
        ("default", "data.estimator=mmse data.path=a", "data.path= data.iq_path=a"),
        ("default", "data.equalise=true", "auxiliary.path=iq"),
        ("default", "data.test_fraction=0.5 data.path=a data.test_path=b", "data.test_path="),
        ("default", "data.test_fraction=0.5 simulator.days=2", "simulator.days=1"),
        ("default", "train.pretraining_learning_rate=0.1", "train.pretraining_loss=cross_entropy"),
        ("default", "transform.unwrapping=0", "transform.jitter=1"),
        ("fast", "transform.jitter=1", "model.extractor=tcn"),
        ("fast", "model.channels=16", "model.extractor=tcn"),
        ("fast", "auxiliary.path=iq", "model.extractor=tcn auxiliary.weight=0.3"),
        ("paper", "openmax.prototypes=2", "openmax.space=signature"),
        ("paper", "openmax.refit=false", "openmax.validation_fraction=0.2"),
        ("paper", "transform.window=0 transform.synthesis=0", "transform.synthesis=0.5"),
        ("paper", "transform.stf_weight=2 transform.ltf_weight=0", "transform.ltf_weight=0.5"),
        ("paper", "transform.division=0 data.estimator=none", "data.estimator=mmse"),
    ],
)
def test_ineffective_change_is_rejected_until_it_is_made_effective(preset, changes, remedy):
    with pytest.raises(InputError, match=f"^{changes.partition('=')[0]} has no effect"):
        check_config(load_config(preset, split_changes(changes)))
    check_config(load_config(preset, split_changes(f"{changes} {remedy}")))
    check_config(load_config(preset, optional=split_changes(changes)))


def test_weight_of_a_subcarrier_matters_without_the_ltf_only_if_it_is_in_the_stf():
    config = load_config("paper", {"transform.ltf_weight": 0})
    for index, symbol in enumerate(STF):
        config.transform.tone_weights = tuple(np.arange(52) != index)
        if symbol:
            check_config(config)
        else:
            with pytest.raises(InputError, match="L-STF"):
                check_config(config)


def test_every_pattern_names_a_setting():
    patterns = [pattern for rule in RULES for pattern in rule.patterns.split()]
    assert [pattern for pattern in patterns if not fnmatch.filter(FIELDS, pattern)] == []


@pytest.mark.parametrize("preset", [*PRESETS, FORMAT_1_DIRECTORY / "fast_config.py"])
def test_values_of_a_preset_are_accepted(preset):
    changes = "auxiliary.weight=0 data.path=a data.test_path=b data.test_fraction=0 openmax.drift=0"
    check_config(load_config(preset, split_changes(changes)))


def test_file_is_checked_as_it_stands(tmp_path):
    path = tmp_path / "custom.py"
    path.write_text(
        "import csi2q_jax\n"
        "def get_config(preset):\n"
        "    config = csi2q_jax.load_config(preset)\n"
        "    config.auxiliary.epochs = 7\n"
        "    return config\n"
    )
    check_config(load_config(f"{path}:paper", {"auxiliary.weight": 0}))
    check_config(load_config(f"{path}:default", {"auxiliary.weight": 0.1}))
    with pytest.raises(InputError, match=r"auxiliary\.epochs has no effect"):
        check_config(load_config(f"{path}:default"))


def test_assignment_is_checked_before_anything_is_written(tmp_path):
    config = load_config("default")
    config.openmax.contrast = 0.1
    for variant in (config, copy.deepcopy(config), config.copy_and_resolve_references()):
        with pytest.raises(InputError, match=r"openmax\.contrast has no effect"):
            train_and_evaluate(variant, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rejected_settings_leave_the_model_identical(tiny_run, tiny_settings, tmp_path):
    changes = split_changes(
        "openmax.contrast=0 openmax.distance_weight=1 openmax.tail=5 openmax.threshold=0.5 "
        "openmax.drift=1 data.equalise=true train.pretraining_learning_rate=1 "
        "auxiliary.epochs=1 auxiliary.learning_rate=1"
    )
    settings = tiny_settings | {"auxiliary.pretrained": tiny_run.workdir / "source"}
    for name, value in changes.items():
        with pytest.raises(InputError, match=name):
            check_config(load_config("default", {name: value}, optional=settings))
    run = train_and_evaluate(load_config("default", optional=settings | changes), tmp_path)
    np.testing.assert_array_equal(run.model.open_set.thresholds, tiny_run.model.open_set.thresholds)
    assert run.metrics["auroc"] == tiny_run.metrics["auroc"]


@pytest.mark.parametrize(
    ("changes", "is_overruled"),
    [("train.epochs=20", True), ("train.epochs=300", False), ("train.min_steps=500", False)],
)
def test_epochs_below_the_minimum_number_of_steps_give_a_warning(caplog, changes, is_overruled):
    warn_of_overruled_epochs(parse_settings(load_config("default", split_changes(changes))), 1000)
    assert ("has no effect on this data" in caplog.text) == is_overruled


def test_documented_error(read_example, run_command, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command, message = read_example("Settings without an effect", "console").splitlines()
    arguments = shlex.split(command)[2:]
    assert main(arguments) == 2
    assert capsys.readouterr().err.strip() == message
    assert "No effect here, because model.extractor" in run_command(*arguments, "--settings")
