"""Runs of format version 1 resume from their checkpoints, or are returned if they are finished."""

import collections
import json
import shutil

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.training.workdir import select_run_settings
from tests.files import FORMAT_1_DIRECTORY

pytestmark = pytest.mark.usefixtures("deferred_compilation")
INTERRUPTED_STEP = 100
RELEASED_DEFAULTS = {
    "model.extractor": "tcn",
    "auxiliary.weight": 0.3,
    "openmax.space": "signature",
    "openmax.false_refusal_rate": 0.05,
}


def resume_run(workdir, settings):
    """Returns the run, and for each phase the `(step, step_count)` pairs passed to `progress`."""
    progress_calls = collections.defaultdict(list)
    run = csi2q_jax.train_and_evaluate(
        csi2q_jax.load_config("default", settings),
        workdir,
        progress=lambda phase, *steps: progress_calls[phase].append(steps),
    )
    return run, progress_calls


def unpack_run(run_name, workdir):
    """Unpacks a stored run into `workdir` and returns its settings."""
    shutil.unpack_archive(FORMAT_1_DIRECTORY / f"{run_name}.zip", workdir)
    return json.loads((workdir / "config.json").read_text())["settings"]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize("phase", ["source", "calibration", "target"])
def test_interrupted_run_resumes_from_its_checkpoint(phase, tmp_path):
    run_name = f"run-interrupted-{phase}"
    run, progress_calls = resume_run(tmp_path, unpack_run(run_name, tmp_path))
    # The curves of the uninterrupted run, for `phase` and the phases before it. Later phases
    # depend on the random initialization, which may change between releases.
    completed_curves = json.loads((FORMAT_1_DIRECTORY / f"{run_name}.curves.json").read_text())
    expected_curves, curves = completed_curves.pop(phase), run.metrics["curves"][phase]

    for completed_phase, expected in completed_curves.items():
        assert all(step == step_count for step, step_count in progress_calls[completed_phase])
        assert run.metrics["curves"][completed_phase]["loss"] == expected["loss"]

    steps = [step for step, _ in progress_calls[phase]]
    assert (min(steps), max(steps)) == (INTERRUPTED_STEP, expected_curves["step"][-1])
    assert curves["step"] == expected_curves["step"]
    stored_count = expected_curves["step"].index(INTERRUPTED_STEP) + 1
    for name in ("loss", "accuracy"):
        assert curves[name][:stored_count] == expected_curves[name][:stored_count]
    # This point depends on the weights, the optimizer state, the schedule and the batch order.
    assert curves["loss"][stored_count] == pytest.approx(
        expected_curves["loss"][stored_count], rel=1e-3
    )

    csi = np.load(FORMAT_1_DIRECTORY / "frames.npy")
    np.testing.assert_allclose(
        csi2q_jax.Fingerprinter.load(tmp_path / "model").identify(csi).unknown_score,
        run.model.identify(csi).unknown_score,
        atol=1e-6,
    )


def test_finished_run_is_returned_unchanged(tmp_path):
    settings = unpack_run("run-finished", tmp_path)
    stored_files = read_files(tmp_path)
    run, progress_calls = resume_run(tmp_path, settings)
    assert not progress_calls
    assert read_files(tmp_path) == stored_files
    assert run.metrics.items() >= json.loads((tmp_path / "metrics.json").read_text()).items()
    expected = json.loads((FORMAT_1_DIRECTORY / "model-paper.predictions.json").read_text())["1"]
    predictions = run.model.identify(np.load(FORMAT_1_DIRECTORY / "frames.npy"))
    assert predictions.best_match.tolist() == expected["best_match"]


@pytest.mark.parametrize("run_name", ["run-interrupted-target", "run-finished"])
def test_run_that_relied_on_the_released_defaults_continues_with_them(run_name, tmp_path):
    settings = unpack_run(run_name, tmp_path)
    explicit_settings = {
        k: v for k, v in settings.items() if (k, v) not in RELEASED_DEFAULTS.items()
    }
    assert len(explicit_settings) < len(settings)
    run, progress_calls = resume_run(tmp_path, explicit_settings)
    assert run.model.architecture.branches["primary"].extractor.name == "tcn"
    if run_name != "run-finished":
        assert run.model.scorer_component.name == "prototype"
        assert min(progress_calls["target"])[0] == INTERRUPTED_STEP
        assert "auxiliary_loss" in run.metrics["curves"]["target"]


def test_run_without_validation_frames_resumes_to_its_fixed_threshold(tmp_path):
    """Its record holds a false rejection rate, which the release did not apply to such a run."""
    settings = unpack_run("run-finished", tmp_path)
    expected = csi2q_jax.Fingerprinter.load(tmp_path / "model").open_set.thresholds
    shutil.rmtree(tmp_path / "model")
    (tmp_path / "metrics.json").unlink()
    run, _ = resume_run(tmp_path, settings)
    np.testing.assert_array_equal(run.model.open_set.thresholds, expected)


def test_stored_run_rejects_other_settings(tmp_path):
    settings = unpack_run("run-interrupted-source", tmp_path)
    with pytest.raises(csi2q_jax.InputError, match=r"train\.echoes"):
        resume_run(tmp_path, settings | {"train.echoes": 0.2})


def test_run_of_the_released_fast_preset_keeps_its_length(tmp_path):
    unpack_run("run-interrupted-target", tmp_path)
    record = json.loads((tmp_path / "config.json").read_text())
    record["settings"] |= {"train.epochs": 4, "train.min_steps": 400}
    (tmp_path / "config.json").write_text(json.dumps(record))
    for overrides, expected in (({}, (4, 400)), ({"train.epochs": 2}, (2, 400))):
        settings = parse_settings(csi2q_jax.load_config("fast", overrides))
        train = select_run_settings(tmp_path, settings).train
        assert (train.epochs, train.min_steps) == expected
