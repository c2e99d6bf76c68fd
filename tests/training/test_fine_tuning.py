"""`train.initial_model` and `train.frozen`, from the `site` model and from models of format 1."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest

import csi2q_jax
from csi2q_jax import Fingerprinter, InputError, load_config, load_folder
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.frames import concatenate, make_frames
from csi2q_jax.training.data import load_task
from csi2q_jax.training.fine_tuning import attach_initial_model, describe_fine_tuning
from csi2q_jax.training.initial_model import load_initial_model
from csi2q_jax.training.leakage import UNRECORDED_FRAMES_NOTE
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.target import create_target_job
from tests.training.resuming import resume_run
from tests.training.small_jobs import CSI, LABELS, PREAMBLES, create_jobs, get_step_call

PAGE = Path(__file__).parents[2] / "docs" / "transfer.md"
FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "compatibility" / "format-1"
NEW_DEVICES = 1, 2, 3, 5


def assert_equal_trees(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def prepare_run(path, frames, test=None, preset="fast", **overrides):
    overrides = {name.replace("__", "."): value for name, value in overrides.items()}
    settings = parse_settings(load_config(preset, {"train.initial_model": path} | overrides))
    run = RunInputs(settings, load_task(settings, frames, test), Path("unused"))
    return attach_initial_model(run, load_initial_model(settings))


@pytest.fixture(scope="module")
def directory(site, tmp_path_factory):
    """New captures of three enrolled devices and a new one, and the model as a zip."""
    root = tmp_path_factory.mktemp("fine_tuning")
    for device in NEW_DEVICES:
        for location in range(8, 16):
            site.write_capture(root / f"captures/radio{device}/{location}.pcap", device, [location])
    site.model.save(root / "shared.zip")
    return root


@pytest.fixture(scope="module")
def frames(directory):
    return load_folder(directory / "captures")[0]


@pytest.fixture(scope="module")
def old_frames(site):
    return load_folder(site.directory / "train")[0]


def test_documented_run_resumes_and_keeps_its_frozen_parts(
    site, directory, run_command, monkeypatch
):
    monkeypatch.chdir(directory)
    command = re.search(r"^csi2q (train .*?)\n```", PAGE.read_text(), re.MULTILINE | re.DOTALL)[1]
    arguments = shlex.split(command.replace("\\\n", ""))
    overrides = dict(x.removeprefix("--config.").split("=") for x in arguments if "=" in x)
    short = {"report": "False", "train.min_steps": "100", "train.checkpoint_seconds": "0"}
    config = load_config("fast", overrides | short)

    def interrupt_phase(name, completed_count, total_count):
        if completed_count == total_count:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        csi2q_jax.train_and_evaluate(config, "runs/b", progress=interrupt_phase)
    Path("shared.zip").rename("original.zip")
    csi2q_jax.remove_device(site.model, "radio0").save("shared.zip")
    with pytest.raises(InputError, match=r"train\.initial_model has changed"):
        resume_run(config, "runs/b")
    shutil.copy("original.zip", "shared.zip")
    run_command(*arguments, *(f"--config.{name}={value}" for name, value in short.items()))

    model = Fingerprinter.load("runs/b/model")
    assert model.devices == tuple(f"radio{device}" for device in NEW_DEVICES)
    old, new = site.model.weights, model.weights
    assert_equal_trees(new["front_ends"], old["front_ends"])
    assert_equal_trees(new["params"]["residual"], old["params"]["residual"])
    kernels = [x["params"]["classifier"]["Dense_0"]["kernel"] for x in (old, new)]
    assert not np.array_equal(*kernels)
    metrics = json.loads(Path("runs/b/metrics.json").read_text())
    assert metrics["accuracy"] > 0.9
    assert any("lacks radio0" in note for note in metrics["notes"])
    assert "shared.zip" not in Path("runs/b/model/model.json").read_text()
    assert "frozen parts: estimator, extractor" in run_command("inspect", "runs/b/model")


def test_logits_carry_over_by_name_and_the_estimator_is_refitted(site, frames):
    run = prepare_run(site.model_path, frames, preset="default")
    assert run.architecture == site.model.architecture
    job, _ = create_target_job("target", run, {}, hold_out=False)
    old, new = site.model.weights["params"], job.initial_state.params["params"]
    assert_equal_trees(new["residual"], old["residual"])
    old_directions, new_directions = (x["classifier"]["directions"] for x in (old, new))
    np.testing.assert_array_equal(new_directions[:, :3], old_directions[:, 1:])
    assert not np.isin(new_directions[:, 3], old_directions).any()
    old, new = site.model.weights["front_ends"], job.constants.front_ends
    assert_equal_trees(new["residual"], old["residual"])
    assert not np.array_equal(*(x["fingerprint"]["mean_information"] for x in (old, new)))
    frozen = prepare_run(site.model_path, frames, preset="default", train__frozen="embedding")
    others = (create_target_job("target", x, {}, False)[0] for x in (run, frozen))
    assert [other.vmap_key == job.vmap_key for other in others] == [True, False]


def test_format_1_model_trains_only_the_parts_that_are_not_frozen():
    path, names = FORMAT_1_DIRECTORY / "model-paper.zip", LABELS.astype(str)
    settings = {"data__min_frames": 4, "data__test_fraction": 0, "auxiliary__weight": 0}
    # Jitter correction would drop frames with a flat phase.
    csi = (1 + (CSI - 1) / 100) * np.exp(0.3j * np.arange(52))[None]
    run = prepare_run(
        path,
        make_frames(csi[:, None], names, names, "simulated"),
        preset="paper",
        train__frozen="front_end, embedding",
        model__embedding=7,
        train__weight_decay=1,
        train__learn_transform=True,
        **settings,
    )
    assert run.task.notes[-1] == UNRECORDED_FRAMES_NOTE
    assert run.task.notes[-2].endswith("Ignored: model.embedding.")
    step, *arguments = get_step_call(create_target_job("target", run, {}, hold_out=False)[0])
    params, stored = jax.jit(step)(*arguments)[0].params, Fingerprinter.load(path).weights
    assert_equal_trees(params["front_ends"], stored["front_ends"])
    assert_equal_trees(*(x["params"]["classifier"]["Dense_0"] for x in (params, stored)))
    is_equal = jax.tree.map(np.array_equal, *(x["params"]["primary"] for x in (params, stored)))
    assert not any(jax.tree.leaves(is_equal))


class NormalizedExtractor(nn.Module):
    @nn.compact
    def __call__(self, preamble, train):
        return nn.BatchNorm(use_running_average=not train)(preamble[:, :4, 0])


def test_frozen_extractor_keeps_its_batch_statistics(tmp_path):
    csi2q_jax.register_extractor("normalized", NormalizedExtractor)
    overrides = {"model.extractor": "normalized", "transform.jitter": 0, "auxiliary.weight": 0}
    job, _ = create_jobs(load_config("paper", overrides), tmp_path)
    job = dataclasses.replace(job, config=job.config._replace(frozen=(("params", "primary"),)))
    step, *arguments = get_step_call(job)
    state, _ = jax.jit(step)(*arguments)
    assert_equal_trees(
        state.collections["batch_stats"], job.initial_state.collections["batch_stats"]
    )


def test_seen_captures_are_neither_validated_nor_tested_on(site, frames, old_frames):
    first_captures = old_frames[np.char.endswith(old_frames.capture.astype(str), "/0.pcap")]
    renamed = dataclasses.replace(old_frames, capture=old_frames.capture + ".renamed")
    mixed = concatenate([renamed, frames[frames.device == "radio5"]])
    # The initial run held out some captures for its own test.
    initial_test = load_task(load_config("fast", site.overrides)).test
    unseen_names = {*(initial_test.capture + ".renamed"), *frames.capture}
    run = prepare_run(site.model_path, mixed, data__seed=1)
    task, about = run.task, describe_fine_tuning(run, {"settings": {}, "trust": []})
    assert "has not seen" in about["trust"][0]
    assert {*task.enrolled.capture[task.validation_mask], *task.test.capture} <= unseen_names
    assert task.validation_mask.any()
    assert not (task.validation_mask & task.train_mask).any()
    assert any("Omitted from the test set" in note for note in task.notes)
    with pytest.raises(InputError, match="was trained on these test captures"):
        prepare_run(site.model_path, frames, first_captures)
    trained = old_frames[~np.isin(old_frames.capture, initial_test.capture)]
    with pytest.raises(InputError, match="none is left to calibrate on"):
        prepare_run(site.model_path, trained)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"train__frozen": "extractors"}, "must list parts among estimator, "),
        ({"train__initial_model": "absent"}, "train.initial_model: absent: there is no such model"),
        ({"train__frozen": "front_end"}, "has no trainable front end"),
        ({"auxiliary__weight": 0.3}, "auxiliary learning needs an extractor"),
        ({"train__learn_transform": True}, "does not use the transform"),
        ({"train__frozen": "estimator", "openmax__space": "logits"}, "uses no estimator"),
    ],
)
def test_invalid_settings_are_refused(site, frames, overrides, message):
    with pytest.raises(InputError, match=message):
        prepare_run(site.model_path, frames, preset="default", **overrides)


def test_model_of_exchanged_components_is_refused(site, frames, tmp_path):
    card = dataclasses.replace(site.model.card, component_order="imaginary_first")
    dataclasses.replace(site.model, card=card).save(tmp_path / "model")
    known = dataclasses.replace(frames, component_orders={})
    with pytest.raises(InputError, match="parts are exchanged"):
        prepare_run(tmp_path / "model", known)


def test_model_of_csi_is_refused_for_preambles(site):
    names = LABELS.astype(str)
    preambles = make_frames(PREAMBLES[:, None], names, names, "simulated")
    with pytest.raises(InputError, match="frames of 52 values, and these have 320"):
        prepare_run(site.model_path, preambles, preset="default", data__min_frames=4)
