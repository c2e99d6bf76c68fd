"""Errors in a plugin or in its use. Each must be reported with its cause."""

import dataclasses
import functools

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax import InputError, load_config, train_and_evaluate
from csi2q_jax.cli import main
from csi2q_jax.registry import LOSSES, Registry, import_plugin

LOSS_PLUGIN = """
import functools, csi2q_jax
def compute_loss(outputs, batch, weight): ...
csi2q_jax.register_loss({name!r}, functools.partial(compute_loss, weight=1))
"""


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["model.extractor=transformer", "model.extractor_kwargs.dept=1"],
            "extractor 'transformer' cannot be called: got an unexpected keyword argument 'dept'",
        ),
        (["train.loss=contrastive", "train.loss_kwargs.tau=1"], "keyword argument 'tau'"),
        (["openmax.scorer=energy", "openmax.scorer_kwargs=3"], "scorer_kwargs must be a dict"),
        (["openmax.scorer=enrgy"], "scorer 'enrgy' is not registered"),
        (["train.augmentation_kwargs.deviation=1"], "no effect without train.augmentation"),
    ],
)
def test_invalid_names_and_keyword_arguments_print_one_line(page, tmp_path, capsys, flags, message):
    command = ["train", f"--plugin={page.plugin}", f"--workdir={tmp_path}"]
    assert main(command + [f"--config.{flag}" for flag in flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "module", ["absent_plugin", "absent_plugin.py", "plugins/absent", "./a", ""]
)
def test_plugin_that_is_not_found_prints_one_line(module, capsys):
    assert main(["train", "--settings", "--plugin", module]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Cannot import the plugin {module}" in line


def test_name_of_a_built_in_component_cannot_be_taken():
    import csi2q_jax.losses

    with pytest.raises(InputError, match="both register the loss 'cross_entropy'"):
        csi2q_jax.register_loss("cross_entropy", lambda outputs, batch: None)
    assert LOSSES.resolve("cross_entropy").factory is csi2q_jax.losses.compute_cross_entropy


def test_two_plugin_files_with_one_stem_cannot_register_one_name(tmp_path):
    first, second = (tmp_path / name / "plugin.py" for name in ("first", "second"))
    for path in (first, second):
        path.parent.mkdir()
        path.write_text(LOSS_PLUGIN.format(name="duplicated"))
    import_plugin(str(first))
    with pytest.raises(InputError, match="both register the loss 'duplicated'") as error:
        import_plugin(str(second))
    assert str(first) in str(error.value) and str(second) in str(error.value)


def test_plugin_may_be_imported_as_a_module_and_as_a_file(tmp_path, monkeypatch):
    (tmp_path / "imported_twice.py").write_text(LOSS_PLUGIN.format(name="imported_twice"))
    monkeypatch.chdir(tmp_path)
    flags = ["--plugin=imported_twice", "--plugin=imported_twice.py"]
    assert main(["train", "--settings", *flags, "--config.train.loss=imported_twice"]) == 0


def test_redefinition_in_one_module_replaces_the_component():
    registry = Registry("loss")
    for value in (1, 2):
        registry.register("redefined", functools.partial(lambda value: value, value))
    assert registry.resolve("redefined")() == 2


@dataclasses.dataclass(frozen=True)
class FaultyFrontEnd(csi2q_jax.FrontEnd):
    fault: str

    def fit(self, samples, labels, capture_ids):
        return {"model": object()} if self.fault == "state" else {}

    def apply(self, state, samples):
        return samples.real, np.full(len(samples), self.fault != "mask")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("state", "state of the front end 'faulty' cannot be saved"),
        ("mask", "front end 'faulty' masks all the frames"),
    ],
)
def test_faulty_front_end_is_reported_before_training(captured_site, tmp_path, fault, message):
    csi2q_jax.register_front_end("faulty", FaultyFrontEnd)
    overrides = {"model.front_end": "faulty", "model.front_end_kwargs.fault": fault}
    overrides |= {"model.extractor": "dense"}
    with pytest.raises(InputError, match=message):
        train_and_evaluate(load_config("fast", captured_site.overrides | overrides), tmp_path)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda outputs, batch: outputs.logits.mean(),
        lambda outputs, batch: (outputs.logits.mean(-1), {}),
        lambda outputs, batch: (outputs.logits.mean(), {"logits": outputs.logits}),
    ],
    ids=["no_metrics", "loss_per_row", "array_metric"],
)
def test_loss_with_a_wrong_result_is_reported(captured_site, tmp_path, loss_fn):
    csi2q_jax.register_loss("faulty", loss_fn)
    config = load_config("fast", captured_site.overrides | {"train.loss": "faulty"})
    with pytest.raises(
        InputError, match="loss 'faulty' must return a scalar and a dict of scalars"
    ):
        train_and_evaluate(config, tmp_path)


class IncompleteScorer(csi2q_jax.Scorer):
    def fit(self, features, labels, capture_ids):
        return {}


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: object(), "must be a hashable subclass of csi2q_jax.Scorer"),
        (IncompleteScorer, "scorer 'faulty' does not implement .*remove_class"),
    ],
)
def test_invalid_scorer_is_reported_before_training(factory, message):
    with pytest.raises(InputError, match=message):
        csi2q_jax.register_scorer("faulty", factory)
        load_config("fast", {"openmax.scorer": "faulty"})
