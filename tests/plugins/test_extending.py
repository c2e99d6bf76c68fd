"""The components of docs/extending.md, through every command."""

import contextlib
import csv
import dataclasses
import io
import json
import os
import subprocess
import sys
import tomllib

import jax
import numpy as np
import pytest
from flax import traverse_util

import csi2q_jax
from csi2q_jax import Fingerprinter, InputError, load_config, train_and_evaluate
from csi2q_jax.cli import main
from csi2q_jax.cli.train import parse_overrides
from csi2q_jax.models.network import Network
from csi2q_jax.registry import SCORERS
from csi2q_jax.training.initialization import initialize_weights
from csi2q_jax.utils.storage import load_arrays
from tests.simulated_site import ENROLLED_COUNT, TRAIN_LOCATIONS, get_mac
from tests.training.resuming import train_with_interruption

# Runs each command in one process, as importing JAX is slow.
COMMANDS_SCRIPT = """
import json, sys
from csi2q_jax.cli import main
print(json.dumps([main(command) for command in json.loads(sys.argv[1])]))
"""


@pytest.fixture
def run_command(page, capsys):
    def run_with_plugin(*arguments):
        capsys.readouterr()
        assert main([*map(str, arguments), "--plugin", str(page.plugin)]) == 0
        return capsys.readouterr().out

    return run_with_plugin


@pytest.fixture
def identify_device(plugin_run, run_command):
    def identify_test_capture(model_path, device):
        capture = plugin_run.test_directory / f"radio{device}/a.pcap"
        output = run_command("identify", model_path, capture, "--window", 10)
        return np.array([row["device"] for row in csv.DictReader(io.StringIO(output))])

    return identify_test_capture


def run_in_subprocess(commands, python_path=()):
    """Returns each command's exit status, the standard output and the lines of standard error."""
    paths = [*map(str, python_path), *filter(None, [os.environ.get("PYTHONPATH")])]
    result = subprocess.run(
        [sys.executable, "-c", COMMANDS_SCRIPT, json.dumps(commands, default=str)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        check=True,
    )
    *output, statuses = result.stdout.splitlines()
    return json.loads(statuses), "\n".join(output), result.stderr.splitlines()


def test_each_component_takes_under_30_lines(page):
    imports, *components = page.plugin_blocks
    assert len(components) == 5 and "register_" not in imports
    for block in components:
        assert block.count("csi2q_jax.register_") == 1 and len(block.splitlines()) < 30


def test_every_phase_trains_and_records_the_metrics_of_the_loss(plugin_run):
    curves = json.loads((plugin_run.workdir / "metrics.json").read_text())["curves"]
    assert curves.keys() == {"source", "calibration", "target"}
    for name in ("contrastive_loss", "auxiliary_loss"):
        assert curves["target"][name][-1] < curves["target"][name][0]
    assert (plugin_run.workdir / "report.html").exists()


def test_keyword_arguments_come_from_the_config_file_and_the_flags(plugin_run, run_command):
    description = run_command("inspect", plugin_run.model_path)
    assert "transformer(depth=1, width=16)" in description and "energy(scale=20)" in description
    params = plugin_run.model.weights["params"]["primary"]
    assert params["positions"].shape[-1] == 16 and "MultiHeadAttention_1" not in params
    assert plugin_run.model.scorer.scale == 20
    assert "transformer" in run_command("inspect", plugin_run.workdir / "source")


def test_identify_and_evaluate_separate_enrolled_and_unknown_devices(
    plugin_run, run_command, identify_device
):
    arguments = plugin_run.model_path, plugin_run.test_directory
    metrics = json.loads(run_command("evaluate", *arguments, "--json"))
    assert metrics["accuracy"] > 0.9 and metrics["auroc"] > 0.8
    for device in range(ENROLLED_COUNT):
        assert np.mean(identify_device(plugin_run.model_path, device) == f"radio{device}") > 0.8


def test_enroll_adds_and_removes_a_device(plugin_run, page, run_command, identify_device, tmp_path):
    removed, enrolled = tmp_path / "removed", tmp_path / "enrolled.zip"
    run_command("enroll", plugin_run.model_path, "--remove", "radio1", "--output", removed)
    assert np.mean(identify_device(removed, 1) == "unknown") > 0.9
    captures = page.directory / "captures/train/radio1"
    run_command("enroll", removed, "--name", "tablet", captures, "--output", enrolled)
    assert Fingerprinter.load(enrolled).devices == ("radio0", "radio2", "radio3", "tablet")
    assert np.mean(identify_device(enrolled, 1) == "tablet") > 0.8
    assert np.mean(identify_device(enrolled, 3) == "radio3") > 0.8


@pytest.mark.parametrize(("device", "expected"), [(0, "genuine"), (1, "impostor")])
def test_watch_verifies_with_the_scorer(
    plugin_run, captured_site, run_command, tmp_path, device, expected
):
    capture = captured_site.write_capture(tmp_path / "door.pcap", device, mac=get_mac(0))
    event = json.loads(run_command("watch", plugin_run.model_path, capture).splitlines()[-1])
    assert (event["verdict"], event["looks_like"]) == (expected, f"radio{device}")


def test_missing_plugin_gives_one_line_that_names_the_component(plugin_run, page, tmp_path):
    model, capture = plugin_run.model_path, plugin_run.test_directory / "radio0/a.pcap"
    commands = [
        ["train", "--config", page.config, "--workdir", tmp_path / "run"],
        ["identify", model, capture],
        ["evaluate", model, plugin_run.test_directory],
        ["enroll", model, "--remove", "radio0", "--output", tmp_path / "new"],
        ["watch", model, capture],
        ["inspect", model],
    ]
    statuses, output, errors = run_in_subprocess(commands)
    assert statuses == [2, 2, 2, 2, 2, 0] and len(errors) == 5
    for line in errors:
        assert "is not registered" in line and "--plugin" in line
    assert "loss 'contrastive'" in errors[0] or "extractor 'transformer'" in errors[0]
    assert all("extractor 'transformer'" in line for line in errors[1:])
    assert "transformer(" in output and not list(tmp_path.iterdir())


def test_entry_point_replaces_the_plugin_flag(plugin_run, page, run_command, tmp_path):
    ((group, entry_points),) = tomllib.loads(page.pyproject)["project"]["entry-points"].items()
    (metadata := tmp_path / "my_plugin-1.0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: my-plugin\nVersion: 1.0\n")
    lines = [f"[{group}]", *(f"{name} = {module}" for name, module in entry_points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))
    command = ["identify", plugin_run.model_path, plugin_run.test_directory / "radio0/a.pcap"]
    # The second command imports the installed module again, as a file.
    commands = [command, ["inspect", plugin_run.model_path, "--plugin", page.plugin]]
    statuses, output, errors = run_in_subprocess(commands, [tmp_path, page.directory])
    assert (statuses, errors) == ([0, 0], [])
    assert output.splitlines()[:241] == run_command(*command).splitlines()


def test_batch_statistics_are_updated_and_saved(plugin_run):
    (checkpoint,) = plugin_run.workdir.glob("checkpoints/target/*")
    trained = load_arrays(checkpoint)["state"]["collections"]["batch_stats"]
    jax.tree.map(np.testing.assert_array_equal, plugin_run.model.weights["batch_stats"], trained)
    source = load_arrays(plugin_run.workdir / "source/weights")["weights"]["batch_stats"]
    for statistics in (trained["primary"]["BatchNorm_0"], source["BatchNorm_0"]):
        assert np.abs(statistics["mean"]).max() > 0.01 and np.abs(statistics["var"] - 1).max() > 0.1


def test_batch_statistics_and_dropout_masks_survive_resuming(plugin_run, page, tmp_path):
    overrides = parse_overrides(plugin_run.flags) | {"train.checkpoint_seconds": 0, "report": False}
    with contextlib.chdir(page.directory):
        config = load_config(page.config, overrides)
        run, first_steps = train_with_interruption(config, tmp_path, "target", 150)
    assert first_steps == {"target": 150}
    jax.tree.map(np.testing.assert_array_equal, run.model.weights, plugin_run.model.weights)


def test_dropout_is_active_in_training_mode_only(plugin_run, captured_site):
    model, samples = plugin_run.model, captured_site.get_csi(0)[:8, 0]

    def compute_logits(seed, train):
        outputs, _ = Network(model.architecture).apply(
            model.weights, samples, train, rngs={"dropout": jax.random.key(seed)}, mutable=True
        )
        return outputs.logits

    compute_logits = jax.jit(compute_logits, static_argnums=1)
    assert np.abs(compute_logits(0, True) - compute_logits(1, True)).max() > 0.01
    np.testing.assert_array_equal(compute_logits(0, False), compute_logits(1, False))
    actual = model.extract_features(samples).logits
    np.testing.assert_allclose(actual, compute_logits(0, False), atol=1e-3)


def test_prediction_does_not_depend_on_the_batch(plugin_run, captured_site):
    model, frames = plugin_run.model, captured_site.get_csi(0)[:5]
    batched = model.identify(np.concatenate([frames, captured_site.get_csi(5)])).probabilities
    for frame, expected in zip(frames, batched[:5], strict=True):
        np.testing.assert_allclose(model.identify(frame).probabilities[0], expected, atol=1e-3)


def test_initializers_of_the_module_are_used(plugin_run, captured_site):
    samples = captured_site.get_csi(0)[:30, 0]
    params, collections = initialize_weights(plugin_run.model.architecture, {}, samples, 0)
    params = traverse_util.flatten_dict(params["params"]["primary"], sep="/")
    for layer in ("LayerNorm_0", "LayerNorm_1", "BatchNorm_0"):
        assert (params[f"{layer}/scale"] == 1).all() and not params[f"{layer}/bias"].any()
    assert params["positions"].std() == pytest.approx(0.02, rel=0.3)
    assert (collections["batch_stats"]["primary"]["BatchNorm_0"]["var"] == 1).all()


@pytest.fixture(scope="module")
def amplitude_overrides(page, captured_site):
    """The page's front end and augmentation, a pretraining loss, and no validation frames."""
    return captured_site.overrides | {
        "model.front_end": "log_amplitude",
        "model.front_end_kwargs.floor": 0.01,
        "model.extractor": "dense",
        "model.channels": 32,
        "model.residual_width": 0,
        "train.augmentation": "gain_jitter",
        "train.echoes": 0,
        "train.pretraining_loss": "contrastive",
        "train.pretraining_loss_kwargs.temperature": 0.2,
        "train.batch_size": 30,
        "train.min_steps": 200,
        "openmax.scorer": "energy",
        "openmax.validation_fraction": 0,
        "data.test_fraction": 0,
    }


@pytest.fixture(scope="module")
def amplitude_run(amplitude_overrides, tmp_path_factory):
    config = load_config("fast", amplitude_overrides)
    return train_and_evaluate(config, tmp_path_factory.mktemp("amplitude"))


def test_front_end_state_is_fitted_saved_and_applied(amplitude_run, captured_site):
    model = Fingerprinter.load(amplitude_run.workdir / "model")
    csi = [captured_site.get_csi(device, TRAIN_LOCATIONS) for device in range(ENROLLED_COUNT)]
    amplitudes = np.abs(np.concatenate(csi))
    levels = np.log(amplitudes / np.linalg.norm(amplitudes, axis=-1, keepdims=True) + 0.01)
    state = model.weights["front_ends"]["primary"]
    np.testing.assert_allclose(state["mean"], levels.mean(0), atol=1e-3)
    for device in range(ENROLLED_COUNT):
        predictions = model.identify(captured_site.get_capture(device))
        assert np.mean(predictions.best_match == f"radio{device}") > 0.9
    assert model.identify(np.zeros(52, complex)).device.tolist() == ["unusable"]


def test_scorer_is_calibrated_on_training_frames_without_validation(amplitude_run, captured_site):
    assert amplitude_run.metrics["split"]["validation_frames"] == 0
    captures = [captured_site.get_capture(x, TRAIN_LOCATIONS) for x in range(ENROLLED_COUNT)]
    predictions = np.concatenate([amplitude_run.model.identify(x).device for x in captures])
    assert np.mean(predictions == "unknown") <= 0.05
    removed = csi2q_jax.remove_device(amplitude_run.model, "radio0")
    assert np.mean(removed.identify(captures[0]).device == "unknown") > 0.9


def test_target_phase_starts_from_the_pretrained_weights(amplitude_run):
    curves = amplitude_run.metrics["curves"]
    assert list(curves) == ["target_pretraining", "target"]
    pretraining, target = curves.values()
    assert "contrastive_loss" in pretraining and "contrastive_loss" not in target
    assert pretraining["accuracy"][0] < 0.99 < target["accuracy"][0]


def test_augmentation_is_applied_with_its_keyword_arguments(amplitude_overrides, tmp_path):
    overrides = {"train.augmentation_kwargs.deviation": 100, "train.pretraining_loss_kwargs": {}}
    overrides = amplitude_overrides | overrides | {"train.pretraining_loss": ""}
    run = train_and_evaluate(load_config("fast", overrides), tmp_path)
    # Such noise leaves the chance accuracy of 0.25.
    assert run.metrics["curves"]["target"]["accuracy"][-1] < 0.4


def test_scorer_state_that_cannot_be_saved_is_rejected(amplitude_overrides, tmp_path):
    class ListScorer(SCORERS.resolve("energy").factory):
        def fit(self, features, labels, capture_ids):
            return {"means": super().fit(features, labels, capture_ids)["means"].tolist()}

    csi2q_jax.register_scorer("list_state", ListScorer)
    config = load_config("fast", amplitude_overrides | {"openmax.scorer": "list_state"})
    with pytest.raises(InputError, match="state of the scorer 'list_state' cannot be saved"):
        train_and_evaluate(config, tmp_path)


def test_weights_of_another_version_of_the_extractor_are_rejected(plugin_run, captured_site):
    params = plugin_run.model.weights["params"]
    primary = params["primary"] | {"positions": np.zeros((1, 10, 16), np.float32)}
    weights = plugin_run.model.weights | {"params": params | {"primary": primary}}
    with pytest.raises(InputError, match="weights do not match its extractor"):
        dataclasses.replace(plugin_run.model, weights=weights).identify(captured_site.get_csi(0))
