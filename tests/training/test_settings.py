import re
from pathlib import Path

import pytest

from csi2q_jax import InputError, load_config
from csi2q_jax.config.schema import FIELDS
from csi2q_jax.training.settings import PRESETS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train.epocs": 3}, "Did you mean train.epochs"),
        ({"learning_rate": 3}, "Did you mean train.learning_rate"),
        ({"train.epochs": "0"}, "train.epochs must be from 1"),
        ({"train.epochs": "2.5"}, "an integer"),
        ({"train.learning_rate": "nan"}, "train.learning_rate must be"),
        ({"model.extractor": "mlp"}, "one of .*tcn, cnn, rnn"),
        ({"model.cosine": "maybe"}, "true or false"),
        ({"transform.tone_weights": "1,2"}, "52 numbers"),
        ({"data.path": "a", "data.iq_path": "b"}, "Keep one source"),
        ({"data.test_path": "a"}, "Set data.path too"),
    ],
)
def test_invalid_settings_raise_errors_that_name_them(overrides, message):
    with pytest.raises(InputError, match=message):
        load_config("default", overrides)


@pytest.mark.parametrize(
    ("expected", "names"),
    {
        "train.learning_rate": "train.lr lr optimizer.lr train.learningRate train.learning-rate",
        "auxiliary.learning_rate": "auxiliary.lr aux.lr",
        "train.weight_decay": "wd train.wd train.decay",
        "train.batch_size": "bs train.bs batch train.batchsize",
        "train.epochs": "n_epochs train.num_epochs training.epochs epoch",
        "train.min_steps": "steps train.num_steps",
        "train.label_smoothing": "train.smoothing",
        "auxiliary.weight": "lambda train.lambda auxiliary.lambda",
        "openmax.false_acceptance_rate": "far openmax.FAR",
        "openmax.false_refusal_rate": "frr openmax.false_rejection_rate",
        "simulator.snr_db": "snr simulator.snr",
        "data.equalise": "data.equalize",
        "transform.tone_weights": "transform.weights transform.subcarrier_weights[3]",
    }.items(),
)
def test_unknown_name_suggests_the_intended_setting(expected, names):
    for name in names.split():
        with pytest.raises(InputError, match=f"Did you mean {expected}"):
            load_config("default", {name: 1})


@pytest.mark.parametrize("name", ["train.momentum", "model.dropout", "train.warmup", "gpu"])
def test_unrelated_name_gets_no_suggestion(name):
    with pytest.raises(InputError, match=r"See csi2q train --settings"):
        load_config("default", {name: 1})


def test_text_is_parsed_as_the_type_of_the_setting():
    overrides = {
        "train.epochs": "3",
        "model.cosine": "False",
        "train.echoes": "1",
        "data.path": "7",
    }
    config = load_config("paper", overrides)
    assert (config.train.epochs, config.model.cosine, config.train.echoes) == (3, False, 1.0)
    assert config.data.path == "7"


@pytest.mark.parametrize("name", PRESETS)
def test_preset_by_name_equals_its_file(name):
    from_file = load_config(ROOT / "configs" / f"{name}.py")
    assert load_config(name).to_dict() == from_file.to_dict()


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "no such config"), ("x = 1", "no get_config"), ("def get_config(:", "syntax")],
)
def test_invalid_config_files_raise_errors_that_name_them(tmp_path, content, message):
    if content:
        (tmp_path / "custom.py").write_text(content)
    with pytest.raises(InputError, match=f"custom.py.*{message}"):
        load_config(tmp_path / "custom.py")


def test_documented_settings_exist():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    documented = {
        n
        for page in pages
        for n in re.findall(r"(?<!prometheus )--config\.([a-z_.]+)=", page.read_text())
    }
    assert documented
    # A keyword argument of a component follows the name of its setting.
    names = {re.sub(r"(?<=_kwargs)\..*", "", name) for name in documented}
    # The config file of configuration.md defines `width`, and `file` is Prometheus's flag.
    assert names <= FIELDS.keys() | {"width", "file"}
