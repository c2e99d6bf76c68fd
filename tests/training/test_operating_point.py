"""The operating point of a trained model, on unseen simulated devices and captures."""

import json

import jax
import numpy as np
import pytest

from csi2q_jax import Fingerprinter, InputError, calibrate, load_config, train_and_evaluate
from csi2q_jax.cli import main
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.openset.scorer import WINDOW_LENGTHS
from csi2q_jax.openset.trials import score_trials
from csi2q_jax.training import open_set
from tests.files import FORMAT_1_DIRECTORY, read_files

SETTINGS = {"report": False, "data.test_fraction": 0, "train.epochs": 1, "train.min_steps": 200}
CONDITIONS = {"frames": 100, "channel": "B-los", "snr_db": 35}


@pytest.fixture(scope="module")
def enrolled_frames():
    """Training and test frames of eight devices, from twelve captures each."""
    frames = simulated_csi(1, devices=8, places=24, **CONDITIONS)
    is_training = np.arange(len(frames)) // 100 % 24 < 12
    return frames[is_training], frames[~is_training]


@pytest.fixture(scope="module")
def unknown_frames():
    return simulated_csi(2, devices=100, places=1, **CONDITIONS)


@pytest.fixture(scope="module")
def run(enrolled_frames, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("operating_point")
    return train_and_evaluate(load_config("fast", SETTINGS), workdir, enrolled_frames[0])


def measure_acceptance_rate(model, frames, window):
    return np.mean(np.isin(model.identify(frames.samples, window).device, model.devices))


@pytest.mark.parametrize("window", [1, 10, 100])
def test_false_acceptance_rate_follows_its_target(run, unknown_frames, window):
    models = calibrate(run.model, 0.02), run.model, calibrate(run.model, 0.4)
    low, default, high = (measure_acceptance_rate(x, unknown_frames, window) for x in models)
    assert low < default < high
    # Eight devices give few independent impostor trials.
    assert low < 0.1 and default < 0.22 and high < 0.6
    # On one frame, the simulated siblings set a stricter threshold than these devices need.
    assert window == 1 or (default > 0.03 and high > 0.25)


@pytest.mark.parametrize("window", [1, 10, 100])
def test_false_rejection_rate_follows_its_target(run, enrolled_frames, window):
    models = (calibrate(run.model, false_rejection_rate=rate) for rate in (0.05, 0.4))
    low, high = (1 - measure_acceptance_rate(x, enrolled_frames[1], window) for x in models)
    assert low < 0.12 and 0.15 < high < 0.55


def test_stricter_threshold_applies_if_both_rates_are_given(run):
    for acceptance_rate, rejection_rate in (0.01, 0.01), (0.8, 0.8):
        by_acceptance, by_rejection, by_both = (
            calibrate(run.model, *rates).open_set.thresholds
            for rates in (
                (acceptance_rate, None),
                (None, rejection_rate),
                (acceptance_rate, rejection_rate),
            )
        )
        assert np.all((by_acceptance < by_rejection) == (acceptance_rate == 0.01))
        np.testing.assert_array_equal(by_both, np.minimum(by_acceptance, by_rejection))


def test_operating_point_does_not_move_the_alert_thresholds(run):
    strict = calibrate(run.model, 0.001).open_set
    assert np.all(strict.genuine_thresholds <= strict.thresholds)
    np.testing.assert_array_equal(
        strict.impostor_thresholds, run.model.open_set.impostor_thresholds
    )


@pytest.mark.parametrize("window", [1, 10, 100])
def test_expected_rates_are_within_15_points_of_the_measured_ones(
    run, enrolled_frames, unknown_frames, window
):
    test = enrolled_frames[1]
    predictions, labels = run.model.identify(test.samples, window), test.device[::window]
    measured = {
        "accuracy": np.mean(predictions.best_match == labels),
        "far": measure_acceptance_rate(run.model, unknown_frames, window),
        "frr": np.mean(~np.isin(predictions.device, run.model.devices)),
        "ccr": np.mean(predictions.device == labels),
    }
    assert run.metrics["expected"][str(window)] == pytest.approx(measured, abs=0.15)


def test_calibration_uses_the_final_network_weights(enrolled_frames, tmp_path, monkeypatch):
    """With two captures per device, the calibration scorer is fitted to one."""
    weights = []

    def record_weights(scorer, state, *arguments, **kwargs):
        weights.append(float(state["network_weights"]["match"]))
        return score_trials(scorer, state, *arguments, **kwargs)

    monkeypatch.setattr(open_set, "score_trials", record_weights)
    frames = enrolled_frames[0]
    frames = frames[np.arange(len(frames)) // 100 % 12 < 2]
    model = train_and_evaluate(load_config("fast", SETTINGS), tmp_path, frames).model
    assert set(weights) == {model.scorer.match_weights[0]}


def test_run_without_a_test_set_stores_its_limits(run):
    metrics = json.loads((run.workdir / "metrics.json").read_text())
    about = Fingerprinter.load(run.workdir / "model").card.about
    assert metrics["frames"] == 0 and list(metrics["expected"]) == [*map(str, WINDOW_LENGTHS)]
    for name in ("expected", "confusable_pairs", "frames_for_verdict", "recommendations"):
        assert metrics[name] == about[name]


@pytest.mark.parametrize(
    ("setting", "flag"),
    [
        ("openmax.false_acceptance_rate", "--false-acceptance-rate"),
        ("openmax.false_refusal_rate", "--false-rejection-rate"),
    ],
)
def test_calibrate_command_equals_training_with_that_rate_and_any_test_set(
    run, enrolled_frames, tmp_path, setting, flag
):
    config = load_config("fast", SETTINGS | {setting: 0.3})
    trained = train_and_evaluate(config, tmp_path / "run", *enrolled_frames).model
    model_path, output_path = run.workdir / "model", tmp_path / "calibrated.zip"
    stored_files = read_files(model_path)
    assert main(["calibrate", str(model_path), flag, "0.3", "--output", str(output_path)]) == 0
    calibrated = Fingerprinter.load(output_path)
    jax.tree.map(np.testing.assert_array_equal, calibrated.open_set, trained.open_set)
    assert calibrated.card.about["expected"] == trained.card.about["expected"]
    assert calibrated.card.about["expected"] != run.metrics["expected"]
    assert "scores" not in calibrated.card.about and "0.3" in calibrated.card.about["changes"][0]
    assert read_files(model_path) == stored_files
    np.testing.assert_array_equal(
        calibrate(calibrated).open_set.thresholds, run.model.open_set.thresholds
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{model} --false-acceptance-rate 10 --output {new}", "from 0 to 0.9, got 10"),
        ("{model} --false-acceptance-rate nan --output {new}", "false acceptance rate must be"),
        ("{model} --false-rejection-rate -0.1 --output {new}", "false rejection rate must be"),
        ("{model} --output {model}", "exists"),
        ("{model} --output {model}/new", "inside the input model"),
        ("{new}.zip --output {new}", "no such model"),
        ("{format_1} --output {new}", "format 1, which stores no calibration trials. Train"),
    ],
)
def test_calibrate_command_reports_an_error_in_one_line(run, tmp_path, capsys, arguments, message):
    paths = {
        "model": run.workdir / "model",
        "new": tmp_path / "new",
        "format_1": FORMAT_1_DIRECTORY / "model.zip",
    }
    assert main(["calibrate", *(word.format(**paths) for word in arguments.split())]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


def test_rate_settings_are_validated():
    with pytest.raises(InputError, match="false_acceptance_rate must be"):
        load_config("default", {"openmax.false_acceptance_rate": 10})
