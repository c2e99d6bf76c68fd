"""Training on few frames, on absent or duplicate antennas, and on two names for one device."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from csi2q_jax import load_config, train_and_evaluate
from csi2q_jax.datasets.simulated import simulated_csi

SETTINGS = {"report": False, "data.test_fraction": 0, "train.epochs": 1, "train.min_steps": 100}


@pytest.fixture(scope="module")
def frames():
    return simulated_csi(0, devices=3, places=4, frames=20, antennas=3, channel="flat", snr_db=40)


@pytest.fixture
def train_model(tmp_path):
    """Returns a function that trains a model, and checks that all of its arrays are finite."""

    def train_on_frames(frames):
        model = train_and_evaluate(load_config("fast", SETTINGS), tmp_path, frames).model
        assert all(np.isfinite(x).all() for x in jax.tree.leaves((model.weights, model.open_set)))
        assert np.isfinite(model.identify(frames.samples).probabilities).all()
        return model

    return train_on_frames


def measure_accuracy(model, frames):
    return np.mean(model.identify(frames.samples, 10).best_match == frames.device[::10])


@pytest.mark.parametrize("frame_counts", [(20, 80, 80), (20, 20, 20), (20, 0, 0)], ids=str)
@pytest.mark.usefixtures("deferred_compilation")
def test_device_with_20_frames_is_learned(frames, train_model, frame_counts):
    frames = frames[np.arange(240) % 80 < np.repeat(frame_counts, 80)]
    assert measure_accuracy(train_model(frames), frames) == 1


@pytest.mark.parametrize("factors", [(0, 1, 0), (1, 1, 1)], ids=["all_zero", "duplicate"])
def test_all_zero_and_duplicate_antennas_are_harmless(frames, train_model, factors):
    samples = frames.samples[:, :1] * np.float32(factors)[:, None]
    frames = dataclasses.replace(frames, samples=samples)
    assert measure_accuracy(train_model(frames), frames) == 1


def test_antenna_order_does_not_change_a_prediction(frames, train_model):
    model = train_model(frames)
    expected = model.identify(frames.samples, 5)
    for order in itertools.permutations(range(3)):
        actual = model.identify(frames.samples[:, order], 5)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)


def test_two_names_for_one_transmitter_are_listed_as_confusable(train_model):
    frames = simulated_csi(0, devices=2, places=8, frames=20, antennas=3, channel="flat", snr_db=40)
    frames = dataclasses.replace(frames, device=np.repeat(["a", "b", "c"], [80, 80, 160]))
    about = train_model(frames).card.about
    assert {"a", "b"} in [set(pair["devices"]) for pair in about["confusable_pairs"]]
    assert "confusable" in about["recommendations"][-1]
