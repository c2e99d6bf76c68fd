import functools
import math
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

import csi2q_jax
from csi2q_jax import Batch, Capture, Fingerprinter, FrameFeatures, InputError, Outputs
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.features.residual import align_csi
from csi2q_jax.phy.ofdm import SUBCARRIERS
from experiments import baselines
from experiments.baselines.robust_mean import accumulate_power_sums, compute_robust_mean

CONFIG_DIRECTORY = Path(baselines.__file__).parent


def draw_gaussian(rng, *shape):
    return rng.standard_normal(shape) + 1j * rng.standard_normal(shape)


def simulate_frames(seed, frame_counts, ripple=0.01):
    """Each device has its own gain per subcarrier, and each frame its own weak second path."""
    rng, total = np.random.default_rng(seed), sum(frame_counts)
    gains = 1 + ripple * draw_gaussian(np.random.default_rng(0), 4, 52)[: len(frame_counts)]
    multipath = 0.1 * draw_gaussian(rng, total, 1) * np.exp(-2j * np.pi * SUBCARRIERS / 64)
    csi = np.repeat(gains, frame_counts, 0) * (1 + multipath) + 0.003 * draw_gaussian(
        rng, total, 52
    )
    names = np.repeat([f"d{index}" for index in range(len(frame_counts))], frame_counts)
    return make_frames(csi[:, None], names, np.char.add(names, f"-{seed}"), "simulated")


def train_baseline(method, workdir, frames, test, overrides=None):
    overrides = {"report": False} | (overrides or {})
    config = csi2q_jax.load_config(CONFIG_DIRECTORY / f"{method}_config.py", overrides)
    return csi2q_jax.train_and_evaluate(config, workdir, frames, test)


def compute_two_pass_mean(values):
    deviations = values - values.mean(0)
    second, fourth = (np.mean(np.abs(deviations) ** order, 0) for order in (2, 4))
    return values.mean(0) - np.mean(np.abs(deviations) ** 2 * deviations, 0) * second / fourth


def compute_trimmed_mean(values):
    """The published outlier removal."""
    return np.mean(values, 0, where=np.abs(values - values.mean(0)) <= values.std(0))


@jax.jit
def compute_additive_mean(values):
    sums = accumulate_power_sums(values[:, None], np.ones((len(values), 1), bool))
    return compute_robust_mean(jax.tree.map(lambda x: x.sum(0, keepdims=True), sums))[0]


def compute_naive_fingerprints(frames):
    taps = np.exp(-2j * np.pi * np.outer(SUBCARRIERS, np.arange(-8, 9)) / 64)
    for block in np.array(jax.jit(align_csi)(frames.samples), complex).reshape(-1, 20, 52):
        micro_csi = np.array([h / (taps @ np.linalg.lstsq(taps, h)[0]) for h in block])
        mean = compute_two_pass_mean(micro_csi[np.gradient(micro_csi, axis=1).var(1) < 2e-3])
        yield (mean - mean.mean()) / mean.std()


@pytest.fixture(scope="module")
def csi_rff(tmp_path_factory):
    """The saved model and its training frames, one of which is not smooth."""
    frames = simulate_frames(1, [40, 100])
    frames.samples[3] += 0.3 * draw_gaussian(np.random.default_rng(3), 1, 52)
    run = train_baseline("csi_rff", tmp_path_factory.mktemp("run"), frames, simulate_frames(2, [4]))
    return Fingerprinter.load(run.workdir / "model"), frames


def test_the_robust_mean_from_power_sums_equals_its_two_pass_definition():
    values = 0.05 + 0.03 * draw_gaussian(np.random.default_rng(0), 20, 52) ** 2
    np.testing.assert_allclose(
        compute_additive_mean(values), compute_two_pass_mean(values), atol=1e-5
    )


def test_the_robust_mean_removes_an_outlier_as_the_published_rule_does():
    values = 0.01 * draw_gaussian(np.random.default_rng(0), 20, 52)
    values[7] += 2 - 1j
    expected = compute_trimmed_mean(values)
    error = np.abs(compute_additive_mean(values) - expected)
    assert np.all(error < 0.1 * np.abs(values.mean(0) - expected))


def test_the_robust_mean_of_identical_values_is_stable_in_float32():
    values = np.tile(draw_gaussian(np.random.default_rng(0), 1, 52), (20, 1))
    np.testing.assert_allclose(compute_additive_mean(values), values[0], rtol=2e-3)


def test_csi_rff_scores_equal_those_of_a_naive_implementation(csi_rff):
    (model, frames), test = csi_rff, simulate_frames(2, [20, 20])
    enrolled = np.split(np.array([*compute_naive_fingerprints(frames)]), [2])
    expected = [
        [np.sort(np.abs(x - probe).sum(-1))[: math.ceil(len(x) ** 0.5)].mean() for x in enrolled]
        for probe in compute_naive_fingerprints(test)
    ]
    statistics = jax.tree.map(
        lambda x: np.add.reduceat(x, [0, 20]), model.compute_statistics(test.samples)
    )
    scores = jax.jit(model.scorer.compute_scores)(model.open_set.scorer, statistics)
    np.testing.assert_allclose(-scores.class_scores, expected, rtol=0.01)
    assert model.identify(test.samples, window=20).best_match.tolist() == ["d0", "d1"]


def test_csi_rff_scores_windows_without_a_smooth_frame_or_a_signal(csi_rff):
    csi = np.zeros((40, 1, 52), np.complex64)
    csi[:20] = draw_gaussian(np.random.default_rng(0), 20, 1, 52)
    predictions = csi_rff[0].identify(csi, window=20)
    assert predictions.device.tolist() == ["unknown", "unusable"]
    assert np.isfinite(predictions.probabilities).all()


def test_csi_rff_enrolls_and_removes_a_device(csi_rff):
    frames = simulate_frames(4, [0, 0, 160])
    capture = Capture(frames.samples, frames.mac, frames.time, "", "simulated", frames.measured, {})
    # Two devices give one impostor distance, and d2 is closer to d0 than that.
    strict_model = csi2q_jax.calibrate(csi_rff[0], false_rejection_rate=0.01)
    model = csi2q_jax.enrol(strict_model, "d2", [capture]).model
    test = simulate_frames(5, [20, 20, 20]).samples
    assert model.identify(test, window=20).best_match.tolist() == ["d0", "d1", "d2"]
    predictions = csi2q_jax.remove_device(model, "d0").identify(test, window=20)
    assert predictions.device.tolist() == ["unknown", "d1", "d2"]


def test_the_baselines_reject_preambles():
    with pytest.raises(InputError, match="need CSI"):
        baselines.MicroCsiFrontEnd().fit(np.ones((2, 320), np.complex64), None, None)


def test_deepcrf_has_the_published_number_of_parameters():
    initialize = functools.partial(baselines.DeepCRF().init, train=False)
    shapes = jax.eval_shape(initialize, jax.random.key(0), np.ones((1, 52, 2)))
    # The published count includes a linear classifier for 19 devices.
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) + (52 + 1) * 19 == 124_963


def test_the_contrastive_loss_equals_its_equation():
    vectors, labels = np.random.default_rng(0).standard_normal((6, 5)), np.array([0, 0, 0, 1, 1, 2])
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    total = 0
    for anchor in range(5):
        logits = {other: unit[anchor] @ unit[other] / 0.07 for other in range(6) if other != anchor}
        positives = [value for other, value in logits.items() if labels[other] == labels[anchor]]
        total += logsumexp(list(logits.values())) - np.mean(positives)
    loss, _ = jax.jit(baselines.compute_supervised_contrastive_loss)(
        Outputs({}, None, None, vectors, None), Batch(None, labels, None)
    )
    assert loss == pytest.approx(total / 6, rel=1e-4)


def test_the_max_softmax_scorer_gives_the_log_odds_and_keeps_a_removed_logit():
    logits, scorer = np.float32([[3, 1, 0], [0, 40, 2]]), baselines.MaxSoftmaxScorer()
    state = scorer.fit(FrameFeatures(logits, None, {}, None, None), None, None)
    statistics = csi2q_jax.SufficientStatistics(2 * logits, np.float32([2, 2]))
    compute_scores = jax.jit(scorer.compute_scores)
    probability = softmax(logits[0]).max()
    expected = [np.log((1 - probability) / probability), logsumexp([0, 2]) - 40]
    np.testing.assert_allclose(compute_scores(state, statistics).unknown_score, expected, rtol=1e-5)
    reduced = compute_scores(scorer.remove_class(state, 1), statistics)
    assert reduced.class_scores.tolist() == [[3, 0], [0, 2]]
    assert reduced.unknown_score[1] == pytest.approx(38)


def test_the_augmentation_fades_an_average_of_the_same_class_in_half_of_the_batch():
    # Each class has its own null subcarrier, which no channel can fill.
    labels = np.repeat([1, 0, 2], 50)
    samples = (1 - np.eye(52, dtype=np.complex64))[labels]
    augmentation = baselines.FadingAugmentation(min_snr_db=100, max_snr_db=100)
    state = augmentation.fit(samples, labels, np.arange(150) // 50)
    assert state["class_counts"].tolist() == [2, 2, 2]
    batch = np.array(jax.jit(augmentation.apply)(state, jax.random.key(0), samples, labels))
    np.testing.assert_array_equal(batch[75:], samples[75:])
    np.testing.assert_array_equal(np.abs(batch).argmin(-1), labels)
    np.testing.assert_allclose(np.mean(np.abs(batch[:75]) ** 2, -1), 1, rtol=1e-3)
    assert len(np.unique(batch[:75, -1].round(3))) == 75


@pytest.mark.usefixtures("deferred_compilation")
def test_deepcrf_learns_in_two_phases(tmp_path):
    frames, test = simulate_frames(1, [50, 50, 50], 0.1), simulate_frames(2, [20, 20, 20], 0.1)
    overrides = {"model.extractor_kwargs.channels": 4, "train.learning_rate": 0.01}
    overrides |= {"train.batch_size": 32, "train.epochs": 1, "train.min_steps": 100}
    metrics = train_baseline("deepcrf", tmp_path, frames, test, overrides).metrics
    contrastive_loss = metrics["curves"]["target_pretraining"]["loss"]
    assert contrastive_loss[-1] < contrastive_loss[0]
    assert metrics["windows"]["10"]["accuracy"] == 1
