import dataclasses
import json
import shutil

import filelock
import jax
import numpy as np
import pytest

from csi2q_jax import Fingerprinter, InputError, load_config, train_and_evaluate
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.training import loop
from csi2q_jax.training.data import load_task
from csi2q_jax.training.workdir import lock_workdir
from csi2q_jax.utils.interpreter import interpret
from tests.files import read_files
from tests.training.resuming import train_with_interruption


def test_run_learns_and_records_its_conditions(tiny_run):
    metrics = json.loads((tiny_run.workdir / "metrics.json").read_text())
    assert metrics == tiny_run.metrics
    assert metrics["curves"]["target"]["loss"][-1] < metrics["curves"]["target"]["loss"][0]
    assert metrics["accuracy"] > 0.6
    assert [device["enrolled"] for device in metrics["per_device"].values()].count(False) == 1
    assert metrics["split"]["test"] == "whole captures"
    assert metrics["versions"]["jax"] == jax.__version__
    assert any("simulated" in note for note in metrics["trust"])


@pytest.mark.parametrize(
    ("phase", "step", "is_concurrent", "expected_first_steps"),
    [
        ("source", 0, False, {"source": 0, "calibration": 0, "target": 0}),
        ("target", 150, False, {"target": 150}),
        ("target", 100, True, {"calibration": 150, "target": 100}),
    ],
)
def test_interrupted_run_resumes_to_an_identical_model(
    tiny_run, tiny_settings, tmp_path, monkeypatch, phase, step, is_concurrent, expected_first_steps
):
    if is_concurrent:
        if jax.default_backend() != "cpu":
            pytest.skip("Accelerators train phases in sequence")
        # No phase counts as short, and the steps are still interpreted, like those of `tiny_run`.
        monkeypatch.setattr(loop, "_MAX_INTERPRETED_ROWS", 0)
        monkeypatch.setattr(loop, "run_steps", interpret(loop.run_steps))
    config = load_config("default", tiny_settings | {"train.checkpoint_seconds": 0})
    run, first_steps = train_with_interruption(config, tmp_path, phase, step)
    assert first_steps == expected_first_steps
    jax.tree.map(
        np.testing.assert_array_equal,
        (run.model.weights, run.model.open_set),
        (tiny_run.model.weights, tiny_run.model.open_set),
    )
    assert run.metrics["curves"] == tiny_run.metrics["curves"]
    last_steps = {name: curves["step"][-1] for name, curves in run.metrics["curves"].items()}
    assert last_steps == {"source": 27, "calibration": 200, "target": 200}


def test_data_identity_tolerates_rounding_but_not_a_changed_frame(
    tiny_run, tiny_settings, tmp_path
):
    workdir = shutil.copytree(tiny_run.workdir, tmp_path / "moved")
    settings = parse_settings(load_config("default", tiny_settings))
    task = load_task(settings)

    def lock_with_samples(samples, **changes):
        enrolled = dataclasses.replace(task.enrolled, samples=samples, **changes)
        with lock_workdir(workdir, settings, dataclasses.replace(task, enrolled=enrolled)):
            pass

    samples = task.enrolled.samples
    rounded = samples * np.random.default_rng(0).normal(1, 1e-5, samples.shape).astype("f4")
    lock_with_samples(rounded)
    for other, changes in (
        (np.concatenate([samples[:1], samples[:1], samples[2:]]), {}),
        (rounded, {"device": np.roll(task.enrolled.device, 1)}),
    ):
        with pytest.raises(InputError, match="other data"):
            lock_with_samples(other, **changes)


def test_workdir_is_never_overwritten(tiny_run, tiny_settings, tmp_path):
    workdir = shutil.copytree(tiny_run.workdir, tmp_path / "moved")
    before, config = read_files(workdir), load_config("default", tiny_settings)
    assert train_and_evaluate(config, workdir).metrics == tiny_run.metrics
    with pytest.raises(InputError, match="seed=0, not 1"):
        train_and_evaluate(load_config("default", tiny_settings | {"seed": 1}), workdir)
    with pytest.raises(InputError, match="other data"):
        train_and_evaluate(config, workdir, simulated_csi(1, devices=4, places=8, frames=20))
    with filelock.FileLock(workdir / ".lock"), pytest.raises(InputError, match="in progress"):
        train_and_evaluate(config, workdir)
    assert before.items() - read_files(workdir).items() <= {(workdir / ".lock", b"")}
    (workdir / "config.json").unlink()
    with pytest.raises(InputError, match="that is not a run's"):
        train_and_evaluate(config, workdir)


def test_invalid_path_does_not_reserve_the_workdir(tiny_settings, tmp_path):
    for name in ("data.path", "auxiliary.path", "auxiliary.pretrained"):
        with pytest.raises(InputError, match="nowhere"):
            train_and_evaluate(
                load_config("default", {name: "nowhere"}, optional=tiny_settings), tmp_path
            )


@pytest.mark.usefixtures("deferred_compilation")
def test_paper_preset_counts_dropped_frames(tiny_settings, tmp_path):
    config = load_config(
        "paper", tiny_settings | {"model.residual_width": 0, "simulator.snr_db": 20}
    )
    metrics = train_and_evaluate(config, tmp_path).metrics
    assert metrics["frames_dropped"] > 0
    assert metrics["split"]["training_frames_dropped"] > 0
    assert metrics["split"]["validation_frames"] == 0
    assert np.allclose(Fingerprinter.load(tmp_path / "model").open_set.thresholds, 0.15)
