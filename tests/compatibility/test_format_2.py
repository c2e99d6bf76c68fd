"""A model, a run, a source extractor and a watcher's state of format version 2 still work."""

import json
import shutil

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax.watching.state import restore_state
from tests.files import FORMAT_2_DIRECTORY
from tests.training.resuming import resume_run

pytestmark = pytest.mark.usefixtures("deferred_compilation")


def read_json_fixture(file_name):
    return json.loads((FORMAT_2_DIRECTORY / file_name).read_text())


@pytest.fixture(scope="module")
def model():
    return csi2q_jax.Fingerprinter.load(FORMAT_2_DIRECTORY / "model.zip")


def test_model_reproduces_predictions(model):
    csi = np.load(FORMAT_2_DIRECTORY / "frames.npy")
    for window, expected in read_json_fixture("model.predictions.json").items():
        predictions = model.identify(csi, int(window))
        assert predictions.device.tolist() == expected["device"]
        assert predictions.best_match.tolist() == expected["best_match"]
        np.testing.assert_allclose(predictions.unknown_score, expected["unknown_score"], atol=2e-3)


def test_interrupted_run_resumes_with_its_source_extractor(run_command, tmp_path):
    shutil.unpack_archive(FORMAT_2_DIRECTORY / "run-interrupted.zip", tmp_path)
    assert "model.channels=4" in run_command("inspect", tmp_path / "source")
    settings = json.loads((tmp_path / "config.json").read_text())["settings"]
    run, first_steps = resume_run(csi2q_jax.load_config("default", settings), tmp_path)
    assert first_steps == {"target": 100}
    for phase, expected in read_json_fixture("run-interrupted.curves.json").items():
        np.testing.assert_allclose(run.metrics["curves"][phase]["loss"], expected, rtol=1e-2)


def test_watcher_state_keeps_its_alert(model):
    watcher = csi2q_jax.Watcher(model, {"02:00:00:00:00:01": "radio-000"})
    restore_state(watcher, read_json_fixture("watch-state.json"))
    (verdict,) = watcher.get_verdicts()
    assert (verdict.verdict, verdict.looks_like, verdict.alerts) == ("impostor", "radio-001", 1)
