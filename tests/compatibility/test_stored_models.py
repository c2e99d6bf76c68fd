"""Models and source extractors of format version 1 load and reproduce their predictions."""

import csv
import gzip
import io
import json
import shutil

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax.evaluation.sensitivity import transform_params
from tests.files import FORMAT_1_DIRECTORY

REAL_MODEL_NAMES = ["campus-default", "home-paper", "moved-default", "moved-enrolled"]


def read_json_fixture(file_name):
    return json.loads((FORMAT_1_DIRECTORY / file_name).read_text())


def read_expected_rows(shared_data, model_name):
    """Reads the stored `identify --window 10` output, whose paths are relative to `shared_data`."""
    with gzip.open(shared_data / "format-1" / f"{model_name}.expected.csv.gz", "rt") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("model_name", ["model", "model-rnn", "model-paper"])
def test_simulated_model_reproduces_predictions(model_name):
    model = csi2q_jax.Fingerprinter.load(FORMAT_1_DIRECTORY / f"{model_name}.zip")
    csi = np.load(FORMAT_1_DIRECTORY / "frames.npy")
    for window, expected in read_json_fixture(f"{model_name}.predictions.json").items():
        predictions = model.identify(csi, int(window))
        assert predictions.device.tolist() == expected["device"]
        assert predictions.best_match.tolist() == expected["best_match"]
        np.testing.assert_allclose(predictions.unknown_score, expected["unknown_score"], atol=2e-3)


def test_learned_transform_parameters_are_restored():
    params = transform_params(csi2q_jax.Fingerprinter.load(FORMAT_1_DIRECTORY / "model-paper.zip"))
    for name, expected in read_json_fixture("model-paper.transform.json").items():
        np.testing.assert_allclose(getattr(params, name), expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("model_name", REAL_MODEL_NAMES)
def test_real_model_reproduces_predictions(run_command, shared_data, model_name, monkeypatch):
    monkeypatch.chdir(shared_data)
    expected_rows = read_expected_rows(shared_data, model_name)
    capture_paths = dict.fromkeys(row["file"] for row in expected_rows)
    output = run_command("identify", f"format-1/{model_name}.zip", *capture_paths, "--window", 10)
    rows = csv.DictReader(io.StringIO(output))
    assert [{column: row[column] for column in expected_rows[0]} for row in rows] == expected_rows


@pytest.mark.parametrize("model_name", REAL_MODEL_NAMES)
def test_real_model_works_in_other_commands(run_command, shared_data, model_name, tmp_path):
    model_path = shared_data / "format-1" / f"{model_name}.zip"
    expected_rows = read_expected_rows(shared_data, model_name)
    device = expected_rows[0]["best_match"]
    task = model_name.partition("-")[0]
    capture_paths = sorted((shared_data / task / "test" / device).iterdir())[:2]
    assert device in run_command("inspect", model_path)

    (tmp_path / "test" / device).mkdir(parents=True)
    for path in capture_paths:
        shutil.copyfile(path, tmp_path / "test" / device / path.name)
    scores = json.loads(run_command("evaluate", model_path, tmp_path / "test", "--json"))
    rows = [row for row in expected_rows if shared_data / row["file"] in capture_paths]
    expected_accuracy = np.mean([row["best_match"] == device for row in rows])
    assert scores["windows"]["10"]["accuracy"] == pytest.approx(expected_accuracy)

    last_event = json.loads(run_command("watch", model_path, capture_paths[0]).splitlines()[-1])
    assert last_event["device"] == device

    removed_path, enrolled_path = tmp_path / "removed.zip", tmp_path / "enrolled.zip"
    run_command("enroll", model_path, "--remove", device, "--output", removed_path)
    assert last_event["mac"] not in run_command("inspect", removed_path)
    run_command("enroll", removed_path, "--name", "new", *capture_paths, "--output", enrolled_path)
    output = run_command("identify", enrolled_path, *capture_paths, "--window", 10)
    is_correct = [row["best_match"] == "new" for row in csv.DictReader(io.StringIO(output))]
    assert np.mean(is_correct) > 0.5


@pytest.mark.parametrize("window", [1, 10])
def test_real_model_rejects_white_noise(shared_data, window):
    model = csi2q_jax.Fingerprinter.load(shared_data / "format-1" / "campus-default.zip")
    noise = np.random.default_rng(0).normal(size=(200, 52, 2)).view(complex)[..., 0]
    assert set(model.identify(noise, window).device) == {"unknown"}


def test_real_source_extractor_is_usable(run_command, shared_data, tiny_settings, tmp_path):
    source_path = shared_data / "format-1" / "source.zip"
    assert "model.extractor=tcn, model.channels=8" in run_command("inspect", source_path)

    settings = {"auxiliary.pretrained": source_path, "model.channels": 8, "openmax.refit": False}
    phases = set()
    run = csi2q_jax.train_and_evaluate(
        csi2q_jax.load_config("default", settings, optional=tiny_settings),
        tmp_path / "run",
        progress=lambda phase, *_: phases.add(phase),
    )
    assert phases == {"target"}
    losses = run.metrics["curves"]["target"]["loss"]
    assert losses[-1] < losses[0]
