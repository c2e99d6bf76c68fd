import numpy as np
import pytest
from scipy import optimize, stats
from sklearn import metrics as reference

from csi2q_jax import Identification, InputError
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.evaluation import metrics
from csi2q_jax.evaluation.bootstrap import draw_capture_weights
from csi2q_jax.evaluation.metrics import Outcome, summarize_devices, summarize_outcome

# label, prediction, best match, unknown score
ROWS = [
    ("a", "a", "a", 0.1),
    ("a", "unknown", "a", 0.8),
    ("a", "b", "b", 0.2),
    ("b", "b", "b", 0.3),
    ("b", "unusable", "b", 0.4),
    ("x", "unknown", "a", 0.9),
    ("x", "a", "a", 0.35),
]


def make_outcome(rows):
    labels, device, best, score = map(np.array, zip(*rows, strict=True))
    ones = np.ones(len(rows), int)
    return Outcome(labels, Identification(ones, ones, labels, device, best, score, ones, score))


def draw_rows(capture_devices, capture_size, decimals=6):
    """Returns rows, whose rates vary by capture, and their captures. x and y are unknown."""
    rng = np.random.default_rng(0)
    captures = np.repeat(np.arange(len(capture_devices)), capture_size)
    labels = np.array([*capture_devices])[captures]
    difficulty = rng.random(len(capture_devices))[captures] + rng.random(len(labels))
    is_unknown = labels >= "x"
    matches = np.where((difficulty < 1) & ~is_unknown, labels, rng.choice([*"abc"], len(labels)))
    scores = np.round(difficulty + 0.5 * is_unknown + 0.5 * rng.random(len(labels)), decimals)
    predictions = np.where(scores < 1.5, matches, "unknown")
    return np.rec.fromarrays([labels, predictions, matches, scores]), captures


def compute_reference_metrics(rows, weights=None):
    labels, predictions, matches, scores = (rows[name] for name in rows.dtype.names)
    weights = np.ones(len(rows)) if weights is None else weights
    is_enrolled = labels < "x"
    closed_set = {"y_true": labels[is_enrolled], "y_pred": matches[is_enrolled]}
    closed_set["sample_weight"] = weights[is_enrolled]
    far, tar, _ = reference.roc_curve(
        is_enrolled, -scores, sample_weight=weights, drop_intermediate=False
    )
    return {
        "accuracy": reference.accuracy_score(**closed_set),
        "balanced_accuracy": reference.balanced_accuracy_score(**closed_set),
        "macro_f1": reference.f1_score(**closed_set, average="macro"),
        "auroc": reference.roc_auc_score(~is_enrolled, scores, sample_weight=weights),
        "eer": optimize.brentq(lambda rate: 1 - np.interp(rate, far, tar) - rate, 0, 1),
        "tar_at_far_0.1": tar[far <= 0.1].max(),
        "far": np.average(predictions != "unknown", weights=weights * ~is_enrolled),
    }


def test_metrics_match_manual_counts():
    scores = summarize_outcome(make_outcome(ROWS), ["a", "b"], fars=[0.5, 0.4])
    assert scores.pop("det")["frr"][0] == 2 / 5
    assert scores == pytest.approx(
        {
            "accuracy": 3 / 5,
            "balanced_accuracy": (2 / 3 + 1 / 2) / 2,
            "tar_at_far_0.5": 1,
            "tar_at_far_0.4": None,
            "macro_f1": (4 / 5 + 1 / 2) / 2,
            "auroc": 8 / 10,
            "eer": 2 / 5,
            "oscr": 5 / 10,
            "far": 1 / 2,
            "frr": 2 / 5,
            "strangers_refused": 1 / 2,
            "enrolled_refused": 2 / 5,
            "enrolled_named": 2 / 5,
            "open_world_accuracy": 3 / 7,
            "frames": 7,
            "stranger_frames": 2,
            "frames_dropped": 1,
            "window_count": 7,
            "unknown_window_count": 2,
            "unusable_window_count": 1,
        }
    )
    devices = summarize_devices(make_outcome(ROWS), ["a", "b"])
    assert devices["x"] == {"enrolled": False, "frames": 2, "window_count": 2, "refused": 0.5}
    assert (devices["a"]["accuracy"], devices["b"]["precision"]) == pytest.approx((2 / 3, 1 / 2))


@pytest.mark.parametrize("decimals", [1, 6])
def test_eer_and_oscr_match_a_sweep_of_the_threshold(decimals):
    rng = np.random.default_rng(0)
    labels, matches = rng.choice([*"abx"], 400), rng.choice([*"ab"], 400)
    is_unknown = labels == "x"
    scores = np.round(rng.random(400) + 0.4 * is_unknown - 0.2 * (labels == matches), decimals)
    is_accepted = scores[None] <= np.r_[-np.inf, np.unique(scores)][:, None]
    far, frr = is_accepted[:, is_unknown].mean(1), 1 - is_accepted[:, ~is_unknown].mean(1)
    ccr = (is_accepted & (labels == matches)[None])[:, ~is_unknown].mean(1)
    eer = optimize.brentq(lambda rate: np.interp(rate, far, frr) - rate, 0, 1)
    rows = list(zip(labels, matches, matches, scores, strict=True))
    result = summarize_outcome(make_outcome(rows), ["a", "b"])
    assert (result["eer"], result["oscr"]) == pytest.approx((eer, np.trapezoid(ccr, far)))


@pytest.mark.parametrize("decimals", [1, 6])
def test_metrics_match_scikit_learn(decimals):
    rows, _ = draw_rows("aaaabbcxxy", 70, decimals)
    scores = summarize_outcome(make_outcome(rows), [*"abc"])
    expected = compute_reference_metrics(rows)
    assert {name: scores[name] for name in expected} == pytest.approx(expected)
    far, frr, _ = reference.det_curve(rows.f0 < "x", -rows.f3)
    assert scores["det"]["frr"] == pytest.approx(
        [frr[far <= x].min() for x in scores["det"]["far"]]
    )

    devices, enrolled = summarize_devices(make_outcome(rows), [*"abc"]), rows[rows.f0 < "x"]
    np.testing.assert_allclose(
        [[devices[name][key] for name in "abc"] for key in ("precision", "accuracy", "f1")],
        reference.precision_recall_fscore_support(enrolled.f0, enrolled.f2, average=None)[:3],
    )


def test_the_worst_impostor_matches_the_confusion_matrix():
    rows, _ = draw_rows("aaaabbcxxy", 70)
    devices, names = summarize_devices(make_outcome(rows), [*"abc"]), [*"abcxy", "unknown"]
    rates = reference.confusion_matrix(rows.f0, rows.f1, labels=names, normalize="true")
    np.fill_diagonal(rates, 0)
    for index, name in enumerate("abc"):
        impostor, row = devices[name]["worst_impostor"], rates[:, index].argmax()
        assert (impostor["device"], impostor["enrolled"]) == (names[row], row < 3)
        assert impostor["acceptance_rate"] == pytest.approx(rates[row, index])


def test_an_impostor_that_is_always_rejected_is_ranked_by_its_best_matches():
    rows = [(label, "unknown", match, 1.0) for label, match in ("aa", "bb", "ba", "xa")]
    devices = summarize_devices(make_outcome(rows), ["a", "b"])
    expected = {"device": "x", "enrolled": False, "acceptance_rate": 0, "match_rate": 1}
    assert (devices["a"]["worst_impostor"], devices["b"]["worst_impostor"]) == (expected, None)


@pytest.mark.parametrize(("capture_size", "tolerance"), [(10, 1e-9), (100, 0.005)])
def test_intervals_match_scikit_learn_on_the_same_replicates(monkeypatch, capture_size, tolerance):
    """Above 200 scores of unknown devices, the replicates' curves are sampled."""
    monkeypatch.setattr("csi2q_jax.evaluation.rates.REPLICATE_COUNT", 20)
    devices = np.array([*"aaaabbbcccxxxyyyy"])
    rows, captures = draw_rows(devices, capture_size)
    intervals = summarize_outcome(make_outcome(rows), [*"abc"], captures)["intervals"]
    replicates = [
        compute_reference_metrics(rows, weights[captures])
        for weights in draw_capture_weights(devices, devices < "x", 20)[1:]
    ]
    for name in replicates[0]:
        expected = np.percentile([x[name] for x in replicates], [2.5, 97.5])
        assert intervals[name] == pytest.approx(expected, abs=tolerance), name


@pytest.mark.parametrize("devices", [["a"] * 60, [f"a{index}" for index in range(60)]])
def test_the_interval_matches_scipys_bootstrap_of_the_captures(devices):
    rows, captures = draw_rows(devices, 40)
    intervals = summarize_outcome(make_outcome(rows), devices, captures)["intervals"]
    accuracies = (rows.f0 == rows.f2).reshape(60, 40).mean(1)
    expected = stats.bootstrap([accuracies], np.mean, method="percentile", rng=0)
    for name in ("accuracy", "balanced_accuracy"):
        assert intervals[name] == pytest.approx(expected.confidence_interval, abs=0.008)


def test_one_capture_has_no_interval():
    rows, captures = draw_rows("aabx", 20)
    scores = summarize_outcome(make_outcome(rows), [*"abc"], captures)
    assert scores["intervals"]["accuracy"] and scores["far"] is not None
    assert scores["intervals"]["far"] is scores["intervals"]["auroc"] is None


def test_undefined_metrics_are_none():
    closed_set = summarize_outcome(make_outcome(ROWS[:5]), ["a", "b"])
    assert {closed_set[name] for name in ("auroc", "eer", "oscr", "far")} == {None}
    assert summarize_outcome(make_outcome(ROWS[5:]), ["a", "b"])["accuracy"] is None


def test_metrics_do_not_depend_on_the_chunk_size(tiny_run, monkeypatch):
    frames = simulated_csi(0, devices=4, places=8, frames=20)
    expected = metrics.evaluate(tiny_run.model, frames, [7])
    monkeypatch.setattr("csi2q_jax.utils.batching._MAX_CHUNK_VALUES", 200)
    assert metrics.evaluate(tiny_run.model, frames, [7]) == expected
    assert expected["windows"]["7"]["frames"] == 4 * 8 * 14
    assert expected["windows"]["7"]["window_count"] == 4 * 8 * 2
    assert expected["windows"]["7"]["capture_count"] == 4 * 8


def test_a_false_acceptance_rate_in_percent_is_rejected(tiny_run):
    frames = simulated_csi(0, devices=4, places=8, frames=20)
    with pytest.raises(InputError, match="between 0 and 1, got 5"):
        metrics.evaluate(tiny_run.model, frames, false_acceptance_rates=[5])
