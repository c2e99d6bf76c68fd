"""One trial runs end to end. The other source phases are tested without a target network."""

import json

import jax
import numpy as np
import pytest

from csi2q_jax import Fingerprinter
from csi2q_jax.config.schema import AuxiliarySettings
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.phy.receiver import IDEAL_PREAMBLE
from experiments.framework.context import Context, Options
from experiments.framework.protocols import resolve_protocol
from experiments.framework.scales import SCALES
from experiments.source_phase import source_phase
from experiments.sources import trials
from experiments.sources.__main__ import main
from experiments.sources.equalized_iq import simulate_equalized_iq
from experiments.sources.pretrained_layers import PretrainedFrontEnd
from experiments.sources.virtual_devices import draw_virtual_captures


@pytest.mark.parametrize("is_ideal", [False, True])
def test_equalized_iq_has_no_channel_or_carrier_offset(is_ideal):
    settings = AuxiliarySettings(devices=4, places=4, frames=4)
    preambles = simulate_equalized_iq(settings, is_ideal).samples[:, 0]
    lengths = np.linalg.norm(preambles, axis=1) * np.linalg.norm(IDEAL_PREAMBLE)
    assert np.median((preambles @ IDEAL_PREAMBLE.conj()).real / lengths) > 0.85


def test_virtual_captures_use_disjoint_rows_of_one_real_device():
    labels, capture_ids = np.repeat([0, 0, 1, 1], 20), np.repeat([0, 1, 2, 2], 20)
    rows, gains = draw_virtual_captures(labels, capture_ids, 50, 8, seed=0)
    assert rows.shape == (50, 2, 8) and len(np.unique(gains[..., 0])) == 100
    assert {tuple(np.unique(labels[x])) for x in rows} == {(0,), (1,)}
    assert not any(set(first) & set(second) for first, second in rows)


def test_pretrained_layers_separate_unseen_virtual_devices():
    samples = simulated_csi(0, devices=1, places=4, frames=64, snr_db=40).samples[:, 0]
    labels, capture_ids = np.zeros(256, int), np.arange(256) // 64
    rows, gains = draw_virtual_captures(labels, capture_ids, 200, 1, seed=1)

    def compute_accuracy(step_count):
        front_end = PretrainedFrontEnd(device_count=500, step_count=step_count, width=64)
        state = front_end.fit(samples, labels, capture_ids)
        csi = (samples[rows[..., 0]] * gains).reshape(-1, 52)
        features = np.reshape(jax.jit(front_end.apply)(state, csi)[0], (200, 2, -1))
        distances = np.linalg.norm(features[:, None, 0] - features[None, :, 1], axis=-1)
        return np.mean(distances.argmin(1) == np.arange(200))

    assert compute_accuracy(300) > compute_accuracy(0) + 0.05


@pytest.mark.usefixtures("deferred_compilation")
def test_a_trial_stores_the_scores_that_identify_gives(data_directory, tmp_path):
    assert main(["metric", "--quick", f"--data={data_directory}", f"--workdir={tmp_path}"]) == 0
    (path,) = (tmp_path / "source_phase" / "trials").iterdir()
    scores = json.loads(path.read_bytes())["scores"]
    model = Fingerprinter.load(next((tmp_path / "runs").iterdir()) / "model")
    expected = [
        np.mean(model.identify(np.load(capture)).best_match == device)
        for device in model.devices
        for capture in (data_directory / "test" / device).iterdir()
    ]
    assert scores["fingerprint"]["1"]["accuracy"] == pytest.approx(np.mean(expected))
    assert scores["fingerprint"]["100"] == {"accuracy": None, "auroc": None}
    assert min(scores[space]["10"]["accuracy"] for space in ("fingerprint", "signature")) > 0.7


def test_the_table_reuses_stored_trials(data_directory, tmp_path, monkeypatch):
    seeds = []

    def score_by_seed(_, overrides):
        seeds.append(overrides["seed"])
        scores = {"accuracy": overrides["seed"] / 10, "auroc": None}
        return dict.fromkeys(
            ("fingerprint", "signature"), dict.fromkeys(("1", "10", "100"), scores)
        )

    monkeypatch.setattr(trials, "_train_and_score", score_by_seed)
    monkeypatch.setattr(trials, "train_equalized_source", lambda *_: tmp_path)
    flags = ["--quick", f"--data={data_directory}", f"--workdir={tmp_path}", "--config.seed=1"]
    assert main(["none", *flags]) == 0
    options = Options(tmp_path, SCALES["quick"], 2, False, {})
    tables = source_phase(Context(resolve_protocol(str(data_directory)), options)).sections
    assert len(seeds) == 2 * len(trials.ATTEMPTS)
    assert [row[1].values for row in tables[0].rows] == [(0, 0.1)] * len(trials.ATTEMPTS)
