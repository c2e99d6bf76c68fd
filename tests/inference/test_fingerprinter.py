import dataclasses
import pickle

import jax
import numpy as np
import pytest

from csi2q_jax import Capture, Fingerprinter, InputError, enrol
from csi2q_jax.captures.component_order import swap_components
from csi2q_jax.datasets.simulated import simulated_csi
from tests.files import FORMAT_1_DIRECTORY


@pytest.fixture(scope="module")
def csi():
    return simulated_csi(0, devices=4, places=8, frames=20).samples


def make_capture(csi, macs, receiver="simulated"):
    time = np.arange(len(csi)) / 10
    return Capture(csi, np.array(macs), time, "test", receiver, np.ones(52, bool), {})


def test_prediction_does_not_depend_on_the_batch(tiny_run, csi):
    batched = tiny_run.model.identify(csi)
    order = np.random.default_rng(0).permutation(len(csi))[:300]
    shuffled = tiny_run.model.identify(csi[order])
    np.testing.assert_array_equal(shuffled.device, batched.device[order])
    np.testing.assert_allclose(shuffled.unknown_score, batched.unknown_score[order], atol=1e-5)
    for row in order[:5]:
        single = tiny_run.model.identify(csi[row, 0])
        np.testing.assert_allclose(single.probabilities[0], batched.probabilities[row], atol=1e-4)
    np.testing.assert_allclose(batched.probabilities.sum(1), 1, atol=1e-5)


def test_capture_length_causes_no_recompilation(tiny_run, csi, caplog):
    tiny_run.model.identify(csi[:20])
    tiny_run.model.identify(csi[:20], window=2)
    with jax.log_compiles():
        for length in (0, 3, 257, 640):
            assert len(tiny_run.model.identify(csi[:length])) == length
            assert len(tiny_run.model.identify(csi[:length], window=7)) == -(-length // 7)
    assert "Compiling" not in caplog.text


def test_model_can_be_pickled_after_identifying_one_frame(tiny_run, csi):
    prediction = tiny_run.model.identify(make_capture(csi[:1], ["02:00:00:00:00:01"]))
    assert prediction.mac.tolist() == ["02:00:00:00:00:01"]
    unpickled = pickle.loads(pickle.dumps(tiny_run.model))
    np.testing.assert_allclose(
        unpickled.identify(csi).probabilities[:1], prediction.probabilities, atol=1e-4
    )


def test_saved_model_gives_identical_predictions(tiny_run, csi):
    loaded = Fingerprinter.load(tiny_run.workdir / "model")
    assert loaded.card == tiny_run.model.card
    expected = tiny_run.model.identify(csi).probabilities
    np.testing.assert_array_equal(loaded.identify(csi).probabilities, expected)


def test_frames_without_a_signal_are_unusable_and_do_not_affect_a_window(tiny_run, csi):
    corrupt = csi[:6].copy()
    corrupt[3], corrupt[4, 0, 9], corrupt[5, 0, 0] = 0, np.nan, np.inf
    predictions = tiny_run.model.identify(corrupt)
    assert predictions.device[3:].tolist() == ["unusable"] * 3
    assert predictions.unknown_score[3:].tolist() == [1] * 3
    pooled, clean = (tiny_run.model.identify(part, window=6) for part in (corrupt, csi[:3]))
    np.testing.assert_allclose(pooled.probabilities, clean.probabilities, atol=1e-5)


def test_all_zero_antenna_does_not_change_the_score(tiny_run, csi):
    padded = np.concatenate([0 * csi[:9], csi[:9]], axis=1)
    actual, expected = (tiny_run.model.identify(part).unknown_score for part in (padded, csi[:9]))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_windows_group_frames_by_mac_across_capture_parts(tiny_run, csi):
    model, macs = tiny_run.model, np.random.default_rng(0).choice(["a", "b", ""], 100)
    unsplit = model.identify(make_capture(csi[:100], macs), window=8)
    assert unsplit.frames.sum() == 100
    assert (unsplit.frames[unsplit.mac == ""] == 1).all()
    for mac in "ab":
        single = model.identify(csi[:100][macs == mac], window=8)
        np.testing.assert_allclose(
            unsplit.unknown_score[unsplit.mac == mac], single.unknown_score, atol=1e-5
        )
        np.testing.assert_array_equal(
            unsplit.frame[unsplit.mac == mac], np.flatnonzero(macs == mac)[::8]
        )
    parts = [
        make_capture(csi[:100][start : start + 13], macs[start : start + 13])
        for start in range(0, 100, 13)
    ]
    streamed = list(model.identify_parts(parts, "parts", 8))
    order = np.concatenate([part.frame for part in streamed]).argsort()
    scores = np.concatenate([part.unknown_score for part in streamed])[order]
    np.testing.assert_allclose(scores, unsplit.unknown_score, atol=1e-5)


def test_another_receiver_is_rejected_without_any_receiver(tiny_run, csi):
    other = make_capture(csi[:4], [""] * 4, "Intel 5300")
    with pytest.raises(InputError, match="Intel 5300, and the model was trained on simulated"):
        tiny_run.model.identify(other)
    assert len(tiny_run.model.identify(other, any_receiver=True)) == 4
    sparse = dataclasses.replace(other, receiver="simulated", measured=np.arange(52) % 2 == 0)
    with pytest.raises(InputError, match="lacks 26 of the subcarriers"):
        tiny_run.model.identify(sparse)


@pytest.mark.parametrize(
    "array", [np.ones((3, 64), complex), np.ones((3, 52)), np.ones((2, 40, 52), complex), 1j]
)
def test_invalid_arrays_raise_an_error_with_the_expected_shape(tiny_run, array):
    with pytest.raises(InputError, match="frames, antennas, 52"):
        tiny_run.model.identify(array)
    with pytest.raises(InputError, match="frames, antennas, 52"):
        tiny_run.model.compute_logits(array)


def test_differentiable_scores_match_identify_with_a_short_last_window(tiny_run, csi):
    model, frames = tiny_run.model, csi[:256].copy()
    frames[5] = frames[100:200] = 0
    expected = model.identify(frames, 100).unknown_score
    np.testing.assert_allclose(model.compute_unknown_scores(frames, 100), expected, atol=1e-5)


def test_differentiable_scores_of_a_format_1_model_match_identify():
    model = Fingerprinter.load(FORMAT_1_DIRECTORY / "model.zip")
    frames = np.resize(np.load(FORMAT_1_DIRECTORY / "frames.npy"), (256, 2, 52))
    expected = model.identify(frames, 100).unknown_score
    np.testing.assert_allclose(model.compute_unknown_scores(frames, 100), expected, atol=1e-5)


def test_claim_score_is_lowest_for_a_device_that_was_enrolled_later(site):
    model = enrol(site.model, "new", [site.get_capture(4, range(8))]).model
    frames = np.resize(site.get_csi(4), (256, 1, 52))
    scores = np.array([model.compute_claim_scores(frames, x, 256)[0] for x in model.devices])
    assert model.devices[scores.argmin()] == "new"
    # The fingerprint scorer normalizes with the arctangent.
    expected = np.tan(np.pi * (model.identify(frames, 256).unknown_score - 0.5))
    np.testing.assert_allclose(scores.min(), expected, atol=1e-3)
    assert np.isnan(model.compute_claim_scores(frames, len(model.devices), 256))
    with pytest.raises(InputError, match="got 'other'"):
        model.compute_claim_scores(frames, "other")
    with pytest.raises(InputError, match="each of the 1 windows"):
        model.compute_claim_scores(frames, np.zeros(256, int), 256)
    with pytest.raises(InputError, match="lacks the collection 'front_ends'"):
        model.compute_logits(frames, weights=model.weights["params"])
    with pytest.raises(InputError, match="scalar or 52 numbers"):
        model.compute_logits(frames, params={"tone_weights": np.ones(64)})
    with pytest.raises(InputError, match="got a Capture"):
        model.compute_logits(site.get_capture(0, [0]))


def test_differentiable_methods_select_the_antenna_and_the_component_order(tiny_run, csi):
    card = dataclasses.replace(
        tiny_run.model.card, antennas="strongest", component_order="imaginary_first"
    )
    model = dataclasses.replace(tiny_run.model, card=card)
    frames = np.concatenate([csi[:256], csi[256:512]], axis=1)
    expected = model.extract_features(swap_components(frames))
    np.testing.assert_allclose(model.compute_logits(frames), expected.logits, atol=1e-5)
    np.testing.assert_allclose(
        model.compute_embeddings(frames), expected.embedding[:, 0], atol=1e-5
    )


def test_tracing_leaves_no_tracer_in_the_model(tiny_run, csi):
    model = dataclasses.replace(tiny_run.model)
    jax.eval_shape(model.compute_unknown_scores, csi[:256])
    expected = tiny_run.model.identify(csi).probabilities
    np.testing.assert_array_equal(model.identify(csi).probabilities, expected)
