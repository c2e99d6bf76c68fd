"""Training on several devices, on several hosts and under vmap, against one device.

Rounding errors grow with every step, so each phase runs at most 13 steps.
"""

import dataclasses
import json
import os
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import optax
import pytest

import csi2q_jax
from csi2q_jax import Fingerprinter, load_config, train_and_evaluate, train_together
from csi2q_jax.utils.storage import load_arrays
from tests.training.resuming import resume_run

PHASES = ("source", "calibration", "target")
RELATIVE_TOLERANCE = 1e-3
# Saves a checkpoint every four steps, and blocks after that of step 8 of the target phase.
BLOCKING_SCRIPT = """
import json, sys, threading, csi2q_jax, jax
from csi2q_jax.training import loop

def block_target_phase(name, step, _):
    if (name, step) == ("target", 8):
        threading.Event().wait()

assert jax.device_count() == 4
loop.STEPS_PER_DISPATCH = 4
config = csi2q_jax.load_config("default", json.loads(sys.argv[1]))
csi2q_jax.train_and_evaluate(config, sys.argv[2], progress=block_target_phase)
"""


@pytest.fixture(scope="module")
def short_settings(tiny_settings):
    return tiny_settings | {"train.min_steps": 0, "auxiliary.epochs": 1}


@pytest.fixture(scope="module")
def reference_run(short_settings, tmp_path_factory):
    config = load_config("default", short_settings)
    return train_and_evaluate(config, tmp_path_factory.mktemp("reference"))


def start_python(*arguments, device_count=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def load_final_state(workdir, phase):
    """Unlike the parameters, Adam's moments in this state depend on the scale of the gradients."""
    (checkpoint,) = (workdir / "checkpoints" / phase).iterdir()
    return load_arrays(checkpoint)["state"]


def assert_leaves_close(actual, expected):
    """Compares each leaf relative to its own norm, so that a large leaf cannot hide a small one."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    pairs = zip(jax.tree.leaves(actual), jax.tree.leaves_with_path(expected), strict=True)
    for leaf, (path, expected_leaf) in pairs:
        error, norm = np.linalg.norm(leaf - expected_leaf), np.linalg.norm(expected_leaf)
        assert error <= RELATIVE_TOLERANCE * norm, f"{jax.tree_util.keystr(path)} differs"


def assert_models_close(actual, expected):
    assert_leaves_close(actual.weights, expected.weights)
    # The means and the prototypes are excluded, since the axes of their bases have arbitrary signs.
    for name in ("noise_variances", "constants"):
        assert_leaves_close(actual.open_set.scorer[name], expected.open_set.scorer[name])
    assert_leaves_close(actual.open_set.thresholds, expected.open_set.thresholds)


def assert_runs_close(workdir, expected_workdir, phases=PHASES):
    workdirs = workdir, expected_workdir
    for phase in phases:
        assert_leaves_close(*(load_final_state(path, phase) for path in workdirs))
    assert_models_close(*(Fingerprinter.load(path / "model") for path in workdirs))


def test_run_killed_on_four_devices_resumes_on_one(reference_run, short_settings, tmp_path):
    """The batch of 30 does not divide by four. The kill follows the start of a checkpoint."""
    settings = json.dumps(short_settings | {"train.checkpoint_seconds": 0})
    with start_python("-c", BLOCKING_SCRIPT, settings, tmp_path, device_count=4) as process:
        try:
            deadline = time.monotonic() + 300
            while not list(tmp_path.glob("checkpoints/target/8*")):
                assert process.poll() is None and time.monotonic() < deadline
                time.sleep(0.002)
        finally:
            process.kill()
    _, first_steps = resume_run(load_config("default", short_settings), tmp_path)
    assert first_steps in ({"target": 4}, {"target": 8})
    assert_runs_close(tmp_path, reference_run.workdir)


def test_two_hosts_match_one_host(reference_run, short_settings, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = ["-m", "csi2q_jax.train", f"--workdir={tmp_path}"]
    command += [f"--config.{name}={value}" for name, value in short_settings.items()]
    hosts = [start_python(*command, f"--distributed=127.0.0.1:{port},{rank},2") for rank in (0, 1)]
    try:
        primary_output, secondary_output = (host.communicate(timeout=300)[0] for host in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert "Closed-set accuracy" in primary_output
    assert "Closed-set accuracy" not in secondary_output
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["hardware"] == "2 x cpu"
    for phase in PHASES:
        expected = reference_run.metrics["curves"][phase]["loss"]
        assert metrics["curves"][phase]["loss"] == pytest.approx(expected, abs=2e-4)
    assert_runs_close(tmp_path, reference_run.workdir)


def test_runs_under_vmap_match_separate_runs(reference_run, short_settings, tmp_path):
    settings = short_settings | {"auxiliary.pretrained": reference_run.workdir / "source"}
    variant = {"seed": 1, "train.learning_rate": 1e-2, "train.weight_decay": 0.5}
    configs = [load_config("default", overrides, optional=settings) for overrides in ({}, variant)]
    started_phases = []
    # These runs take an accelerator's code path, which compiles what a CPU would interpret.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        patch.setattr("csi2q_jax.utils.batching._ACCELERATOR_BATCH_SIZE", 256)
        first, second = train_together(
            configs,
            [tmp_path / "first", tmp_path / "second"],
            progress=lambda name, step, _: step or started_phases.append(name),
        )
    assert started_phases == ["calibration", "target"]
    separate = train_and_evaluate(configs[1], tmp_path / "separate")
    assert_runs_close(first.workdir, reference_run.workdir, started_phases)
    assert_runs_close(second.workdir, separate.workdir, started_phases)
    with pytest.raises(AssertionError, match="differs"):
        assert_models_close(second.model, first.model)


def compute_first_shard_loss(outputs, batch):
    """Has the gradient that the first of four devices computes before the all-reduce."""
    losses = optax.softmax_cross_entropy(outputs.logits, batch.targets)
    return losses[: -(-len(losses) // 4)].sum() / len(losses), {}


def test_comparison_detects_gradients_that_are_not_summed_across_devices(
    reference_run, short_settings, tmp_path
):
    csi2q_jax.register_loss("first_shard", compute_first_shard_loss)
    overrides = {"auxiliary.pretrained": reference_run.workdir / "source"}
    config = load_config(
        "default", overrides | {"train.loss": "first_shard"}, optional=short_settings
    )
    model = train_and_evaluate(config, tmp_path).model
    with pytest.raises(AssertionError, match=r"\['params'\].* differs"):
        assert_models_close(model, reference_run.model)


def test_comparison_detects_an_all_zero_network_and_any_single_zero_leaf(reference_run):
    model = reference_run.model
    leaves, structure = jax.tree.flatten(model.weights["params"])
    for zeroed in (range(len(leaves)), *([index] for index in range(len(leaves)))):
        params = structure.unflatten(x * (index not in zeroed) for index, x in enumerate(leaves))
        with pytest.raises(AssertionError, match=r"\['params'\].* differs"):
            weights = model.weights | {"params": params}
            assert_models_close(dataclasses.replace(model, weights=weights), model)
