import collections
import json
import shutil

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from csi2q_jax import load_config, read_capture
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.pipeline import Run
from csi2q_jax.training.components import resolve_components
from experiments.__main__ import main
from experiments.framework import context
from experiments.recognition import SCORED_METHODS
from experiments.tasks import statistics
from experiments.tasks.scoring import TaskScores, score_captures
from tests.simulated_site import remove_drift_allowance


def make_scores(devices, window_counts, seed=0):
    """Random single-frame results, whose rates vary by capture. Names in capitals are enrolled."""
    rng, devices = np.random.default_rng(seed), np.array(list(devices))
    indices = np.repeat(np.arange(len(devices)), window_counts)
    is_match, is_accepted = (
        rng.random((2, len(indices))) < rng.random((2, len(devices)))[:, indices]
    )
    verdicts = rng.random((3, len(devices))) < 0.5
    flags = is_match, is_accepted, is_match & is_accepted
    values = np.round(rng.random(len(indices)) - is_accepted, 1)
    lengths, is_enrolled = np.ones(len(indices), int), np.strings.isupper(devices)
    return TaskScores(devices, is_enrolled, *verdicts, lengths, indices, *flags, values, None)


def average_over_devices(labels, flags, devices):
    return np.mean([flags[labels == device].mean() for device in devices])


def test_metrics_weight_devices_equally():
    scores = make_scores("AABCCCxxy", [5, 40, 9, 3, 0, 70, 11, 30, 4])
    labels = scores.devices[scores.capture_indices]
    counts = collections.Counter(labels)
    weights = [1 / counts[label] for label in labels]
    expected = {
        "accuracy": average_over_devices(labels, scores.is_match, "ABC"),
        "auroc": roc_auc_score(labels > "Z", scores.unknown_scores, sample_weight=weights),
        "far": average_over_devices(labels, scores.is_accepted, "xy"),
        "frr": average_over_devices(labels, ~scores.is_accepted, "ABC"),
        "ccr": average_over_devices(labels, scores.is_correct, "ABC"),
    }
    estimates = statistics.estimate_window_metrics([scores], 1)
    assert {name: x.mean for name, x in estimates.items()} == pytest.approx(expected)
    curve = statistics.pool_det_curve([scores], 1)
    assert curve.operating_point == pytest.approx((expected["far"], expected["frr"]))
    assert np.trapezoid(1 - curve.frr, curve.far) == pytest.approx(expected["auroc"])
    assert statistics.estimate_watch_rates([scores])["detected"].mean == pytest.approx(
        average_over_devices(scores.devices, scores.has_alert, "xy")
    )


def test_metrics_without_complete_windows_are_undefined():
    scores = make_scores("ABx", 5)
    assert {str(x) for x in statistics.estimate_window_metrics([scores], 10).values()} == {"-"}
    assert statistics.pool_det_curve([scores], 10) is None


@pytest.mark.parametrize("captures_per_device", [1, 2, 8])
def test_the_interval_matches_the_standard_error_over_captures(captures_per_device):
    scores = make_scores(np.repeat([f"D{i}" for i in range(40)], captures_per_device), 50)
    rates = scores.is_match.reshape(40, captures_per_device, 50).mean(-1)
    variance = rates.var(ddof=1) if captures_per_device == 1 else rates.var(1, ddof=1).mean()
    low, high = statistics.estimate_window_metrics([scores], 1)["accuracy"].interval
    assert high - low == pytest.approx(2 * 1.96 * np.sqrt(variance / rates.size), rel=0.08)
    assert low < rates.mean() < high


def test_an_unknown_device_is_detected_and_an_enrolled_one_verified(site):
    captures = [(f"radio{device}", site.get_capture(device)) for device in (0, 5)]
    scores = score_captures(remove_drift_allowance(site.model), captures)
    assert scores.is_enrolled.tolist() == scores.ends_genuine.tolist() == [True, False]
    assert scores.has_alert.tolist() == [False, True]
    assert collections.Counter(scores.lengths.tolist()) == {1: 480, 10: 48, 100: 4}


def test_each_ablation_changes_the_settings_and_resolves():
    configs = [load_config(x.preset, x.overrides) for x in SCORED_METHODS["ablation"].values()]
    settings = [*map(parse_settings, configs)]
    assert len(set(settings)) == len(settings)
    assert len({resolve_components(x).scorer for x in settings}) == 8


def test_separate_runs_are_assembled_from_score_files(site, tmp_path, monkeypatch, capsys):
    data, configs = tmp_path / "site", []
    shutil.copytree(site.directory / "train", data / "train")
    paths = [site.write_capture(data / f"test/radio{x}/0.pcap", x) for x in (0, 1, 4)]

    def train_together(group, *_):
        configs.extend(group)
        return [Run(site.model, {}, tmp_path)] * len(group)

    def run_command(workdir, *flags):
        options = ["--data", str(data), "--workdir", str(tmp_path / workdir), "--method", "fast"]
        return main(["recognition", *options, "--quick", *flags])

    monkeypatch.setattr(context, "train_together", train_together)
    for index in (1, 0, 1):
        assert run_command("remote", f"--seed-index={index}") == 0
    assert [(x.seed, x.data.test_path, x.data.test_fraction) for x in configs] == [
        (1, "", 0),
        (0, "", 0),
    ]
    frame_accuracy = np.mean(
        [site.model.identify(read_capture(x)).best_match == x.parent.name for x in paths[:2]]
    )
    shutil.copytree(tmp_path / "remote/scores", tmp_path / "local/scores")
    shutil.rmtree(data / "train/radio0")
    assert run_command("local", "--report-only") == 0
    assert len(configs) == 2 and (tmp_path / "local/recognition/figures/det-10.png").exists()
    results = json.loads((tmp_path / "local/recognition/results.json").read_bytes())
    assert results["identification"][0]["Accuracy"]["seeds"] == pytest.approx([frame_accuracy] * 2)

    for flag, cause in (
        ("--seeds=3", "seed-2.npz: there is no such score file"),
        ("--scale=paper", "another --scale"),
        ("--method=slow", "got 'slow'"),
    ):
        assert run_command("local", "--report-only", flag, "--seeds=3") == 2
        assert cause in capsys.readouterr().err
