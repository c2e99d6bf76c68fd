"""Two experiments run end to end. Compiling every network takes minutes, so the others receive an
already trained model, and are checked on the configs that they request and on their results."""

import json

import jax
import numpy as np
import pytest

from csi2q_jax import Fingerprinter, load_folder
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.models.extractors import RNN
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.pipeline import Run
from experiments.__main__ import main
from experiments.conditions import add_noise
from experiments.framework import context
from experiments.networks import count_matmul_flops

QUICK_FLAGS = ["--quick", "--seeds=1", "--no-together", "--config.auxiliary.epochs=1"]


def run_command(name, data_directory, workdir, *flags):
    paths = ["--data", str(data_directory), "--workdir", str(workdir)]
    assert main([name, *paths, *QUICK_FLAGS, *flags]) == 0
    assert (workdir / name / "report.html").exists()
    return json.loads((workdir / name / "results.json").read_bytes())


@pytest.fixture(scope="module")
def threshold_experiment(data_directory, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("experiments")
    return workdir, run_command("threshold", data_directory, workdir)


@pytest.fixture(scope="module")
def real_run(threshold_experiment):
    (workdir,) = (threshold_experiment[0] / "runs").iterdir()
    return Run(
        Fingerprinter.load(workdir / "model"),
        json.loads((workdir / "metrics.json").read_text()),
        workdir,
    )


@pytest.fixture
def run_with_stub(real_run, data_directory, tmp_path, monkeypatch):
    """Runs an experiment on `real_run`, and returns its results and the requested configs."""
    requested_configs = []

    def train_together(configs, *_):
        requested_configs.extend(configs)
        return [real_run] * len(configs)

    monkeypatch.setattr(context, "train_together", train_together)
    return lambda name, *flags: (
        run_command(name, data_directory, tmp_path, *flags),
        requested_configs,
    )


def test_the_delta_sweep_passes_through_the_runs_scores(threshold_experiment, real_run):
    rows = {row["Delta"]: row for row in threshold_experiment[1]["threshold"]}
    assert rows["0.15"]["Accuracy"] == [real_run.metrics["open_world_accuracy"]]
    assert rows["0.15"]["FAR"] == [real_run.metrics["far"]]
    frr = [row["FRR"][0] for row in rows.values()]
    assert frr == sorted(frr, reverse=True) and frr[0] > frr[-1]


def test_a_second_experiment_reuses_the_run_and_its_source(
    threshold_experiment, real_run, data_directory
):
    workdir = threshold_experiment[0]
    modification_time = (real_run.workdir / "metrics.json").stat().st_mtime_ns
    rows = run_command("auxiliary_weight", data_directory, workdir)["accuracy"]
    assert [row["Lambda"] for row in rows] == ["0", "0.03", "0.3", "3", "30"]
    assert rows[2]["Accuracy"] == [real_run.metrics["accuracy"]] != rows[4]["Accuracy"]
    assert (real_run.workdir / "metrics.json").stat().st_mtime_ns == modification_time
    assert len(list(workdir.glob("runs/*"))) == 5
    assert len(list(workdir.glob("runs/*/checkpoints/source"))) == 1


def test_components_are_added_one_at_a_time(run_with_stub):
    results, configs = run_with_stub("components")
    parts = [(c.transform.division, c.transform.synthesis, c.auxiliary.weight) for c in configs]
    assert parts == [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 1, 0.3)]
    assert results["components"][3]["Paper's accuracy"] == "85.9% (other data: in-lab)"


def test_without_openmax_only_dropped_frames_are_rejected(run_with_stub, real_run):
    _, without_openmax, with_openmax = run_with_stub("open_world")[0]["open_set"]
    metrics, rejection_rate = real_run.metrics, 1 - without_openmax["FAR"][0]
    expected = metrics["accuracy"] * 3 / 4 + rejection_rate / 4
    assert without_openmax["Accuracy"] == [pytest.approx(expected)]
    assert round(rejection_rate * 80) <= metrics["frames_dropped"]
    assert with_openmax["Accuracy"] == [metrics["open_world_accuracy"]]


def test_devices_accuracies_add_up_and_names_stay_text(run_with_stub, real_run, tmp_path):
    rows = run_with_stub("per_device")[0]["per_device"]
    mean = np.mean([row["TCN + ALIQ + OpenMax"] for row in rows])
    assert mean == pytest.approx(real_run.metrics["open_world_accuracy"])
    assert rows[-1]["Device"] == "visitor (unknown)"
    assert "<b>lamp" not in (tmp_path / "per_device" / "report.html").read_text("utf-8")
    assert ",'=door," in (tmp_path / "per_device/tables/per_device.csv").read_text("utf-8")


def test_networks_cover_the_grid_and_count_their_size(run_with_stub):
    results, configs = run_with_stub("networks", "--scale=reduced")
    grid = {(c.model.extractor, c.transform.division, c.train.learning_rate) for c in configs}
    assert len(grid) == 3 * 2 * 3
    # Each layer's inputs, outputs and positions, at 8 channels.
    layers = [(64, 8, 20), (32, 8, 10), (32, 8, 5), (16, 8, 5), (40, 128, 1), (128, 3, 1)]
    assert results["size"][2]["Parameters"] == sum((i + 1) * o for i, o, _ in layers)
    assert results["size"][2]["FLOPs per frame"] == sum(2 * i * o * n for i, o, n in layers)


def test_the_papers_scale_narrows_only_the_dilated_tcn(run_with_stub):
    configs = run_with_stub("networks", "--scale=paper")[1]
    widths = {(config.model.extractor, config.model.channels) for config in configs}
    assert widths == {("cnn", 64), ("rnn", 64), ("dilated_tcn", 8)}


def test_synthesis_is_compared_on_each_network_and_with_shuffled_subcarriers(run_with_stub):
    results, configs = run_with_stub("synthesis")
    assert [config.transform.synthesis for config in configs] == [0, 1, 0, 1, 0, 1, 0]
    assert [config.model.extractor for config in configs] == 2 * ["tcn"] + 5 * ["standardized"]
    assert configs[-1].model.extractor_kwargs.shuffle
    is_measured = [row["CIM, subcarriers shuffled"] is not None for row in results["synthesis"]]
    assert is_measured == [False, True, False]


def test_the_headline_table_has_each_presets_own_metrics(run_with_stub, real_run):
    results, configs = run_with_stub("headline")
    presets = [(config.openmax.space, config.openmax.refit) for config in configs[::2]]
    assert presets == [("fingerprint", True), ("fingerprint", False), ("logits", True)]
    column = {row["Metric"]: row["paper"] for row in results["presets"]}
    assert column["Accuracy, 1 frame"] == [real_run.metrics["accuracy"]]
    assert column["AUROC, 10 frames"] == [real_run.metrics["windows"]["10"]["auroc"]]


def test_auxiliary_learning_is_compared_on_equal_frames_and_networks(run_with_stub):
    results, configs = run_with_stub("auxiliary_frames", "--scale=reduced")
    assert [config.auxiliary.weight for config in configs] == 4 * [0, 0.3, 10]
    assert [config.data.max_frames for config in configs] == 2 * (3 * [30] + 3 * [300])
    assert [row["Frames"] for row in results["auxiliary"]] == [30, 300, 30, 300]


def test_flops_count_every_step_of_a_loop():
    preamble = np.ones((1, 320, 2), np.float32)
    shapes = jax.eval_shape(RNN(4).init, jax.random.key(0), preamble)
    matrices = sum(leaf.size for leaf in jax.tree.leaves(shapes) if leaf.ndim == 2)
    assert (
        count_matmul_flops(jax.make_jaxpr(RNN(4).apply)(shapes, preamble).jaxpr)
        == 2 * 10 * matrices
    )


def test_sensitivity_retrains_without_each_stage_and_each_quartile(run_with_stub):
    results, configs = run_with_stub("sensitivity")
    sizes = [row["Sensitivity"] for row in results["stages"][1:]]
    assert sizes == sorted(sizes, reverse=True) and sizes[-1] != sizes[0]
    assert sum(config.transform.window == 0 for config in configs) == 1
    for row, config in zip(results["subcarriers"], configs[-4:], strict=True):
        removed = SUBCARRIERS[np.array(config.transform.tone_weights) == 0]
        assert len(removed) == 13 and row["Subcarriers"] == " ".join(map(str, removed))


def test_the_learned_transform_is_compared_with_the_fixed(run_with_stub):
    results, configs = run_with_stub("learned_transform")
    assert [config.train.learn_transform for config in configs] == [False, True]
    assert results["values"][0] | {"Data": ""} == {
        "Data": "",
        "Parameter": "unwrapping",
        "Initial": 1,
        "Learned": [1],
    }


@pytest.mark.parametrize(
    ("name", "setting", "values"),
    [
        ("auxiliary_devices", "auxiliary.devices", {2, 4, 7, 12}),
        ("training_frames", "data.max_frames", {30, 100, 0}),
        ("splits", "data.test_fraction", {0.2, 0.4}),
        ("embeddings", "transform.synthesis", {0, 1}),
    ],
)
def test_a_sweep_varies_its_setting(run_with_stub, name, setting, values):
    assert {config[setting] for config in run_with_stub(name)[1]} == values


def test_the_noise_curve_starts_at_the_runs_accuracy(run_with_stub, real_run):
    accuracy = [row["Paper preset"] for row in run_with_stub("noise")[0]["accuracy"]]
    assert accuracy[0] == [real_run.metrics["accuracy"]] != accuracy[-1]


def test_the_window_curve_passes_through_the_runs_accuracies(run_with_stub, real_run):
    rows = run_with_stub("windows")[0]["accuracy"]
    accuracy = {row["Window length"]: row["Paper preset"] for row in rows}
    assert accuracy["1"] == [real_run.metrics["accuracy"]]
    assert accuracy["10"] == [real_run.metrics["windows"]["10"]["accuracy"]]


def test_added_noise_has_the_stated_power_and_skips_absent_antennas():
    samples = np.full((500, 2, 52), 3, np.complex64) * np.array([1, 0])[None, :, None]
    noisy = add_noise(make_frames(samples, ["a"] * 500, ["c"] * 500, ""), 20).samples
    assert np.mean(np.abs(noisy[:, 0] - 3) ** 2) == pytest.approx(0.09, rel=0.03)
    assert not noisy[:, 1].any()


def test_stages_count_the_frames_that_training_drops(run_with_stub, real_run, data_directory):
    (row,) = run_with_stub("stages")[0]["jitter"]
    csi = load_folder(data_directory / "train")[0].samples[:, 0].astype(complex)
    steps = np.sign(np.diff(np.unwrap(np.angle(csi))))
    jitters = ((steps[:, 1:-1] != steps[:, :-2]) & (steps[:, 1:-1] != steps[:, 2:])).sum(-1)
    assert row["Unchanged"] == pytest.approx(np.mean(jitters == 0), abs=0.003)
    assert row["Dropped"] * len(csi) == real_run.metrics["split"]["training_frames_dropped"]


def test_all_four_methods_are_trained_and_evaluated_alike(run_with_stub, real_run):
    overrides = "--config.model.extractor=cnn", "--config.train.batch_size=48"
    results, configs = run_with_stub("baselines", *overrides)
    assert [config.model.extractor for config in configs] == ["dense", "deepcrf", "cnn", "cnn"]
    assert [config.openmax.scorer for config in configs] == ["csi_rff", "max_softmax", "", ""]
    assert {config.train.batch_size for config in configs} == {48}
    rows = [row for row in results["baselines"] if row["Frames"] == 1]
    methods = ["CSI-RFF", "DeepCRF", "Paper preset", "Default preset"]
    assert [row["Method"] for row in rows] == methods
    for row in rows:
        assert row["Closed-set accuracy"] == [real_run.metrics["accuracy"]]
        assert row["FRR"] == [real_run.metrics["enrolled_refused"]]
