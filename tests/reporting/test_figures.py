import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import stats
from scipy.special import logit

from csi2q_jax.evaluation.metrics import Outcome
from csi2q_jax.inference.identification import Identification
from csi2q_jax.reporting import figures, run_figures
from csi2q_jax.reporting.figure_text import NamedFigure

# A missing glyph and a layout that does not fit are both warnings.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

UNUSUAL_NAMES = ["厨房", "書斎", "باب", "📷", "$\\nope$", "a\\$", "_x", "#1", "a\nb", "", "W" * 255]


def render_axes(figure):
    FigureCanvasAgg(figure).draw()
    return figure.axes[0]


def get_texts(labels):
    return [label.get_text() for label in labels]


def make_outcome(labels, device, score):
    fields = dict.fromkeys(["frame", "time", "mac", "best_match", "frames", "probabilities"])
    predictions = Identification(device=np.array(device), unknown_score=np.float32(score), **fields)
    return Outcome(np.array(labels), predictions)


def make_clusters(count, size=15):
    random, labels = np.random.default_rng(0), np.repeat(np.arange(count), size)
    return 9 * random.normal(size=(count, 8))[labels] + random.normal(size=(len(labels), 8)), labels


def test_only_names_that_cannot_be_drawn_are_numbered():
    figure = NamedFigure(1, 1, ["Küche", "Дверь", "厨房", "cam 📷"])
    labels = [figure.format_label(name) for name in ("cam 📷", "Küche", "Дверь", "厨房", "新")]
    assert labels == ["#4 cam", "Küche", "Дверь", "#3", "#5"]
    assert figure.key == {3: "厨房", 4: "cam 📷", 5: "新"}


@pytest.mark.parametrize(
    "draw",
    [
        lambda names: figures.plot_confusion_matrix(names, names),
        lambda names: figures.plot_per_device_metrics({names[0]: dict.fromkeys(names, 0.5)}),
        lambda names: figures.plot_embeddings({names[0]: (np.eye(len(names)), names)}),
        lambda names: figures.plot_lines(
            names.tolist(), dict.fromkeys(names, range(len(names))), names[0], names[4]
        ),
    ],
)
def test_unusual_names_are_drawn_apart_and_inside_the_figure(draw):
    figure = draw(np.array(UNUSUAL_NAMES))
    render_axes(figure)
    assert len({figure.format_label(name) for name in UNUSUAL_NAMES}) == len(UNUSUAL_NAMES)
    assert set(figure.key.values()) == set(UNUSUAL_NAMES) - {"$\\nope$", "a\\$"}
    box = figure.get_tightbbox()
    assert (box.min >= -0.01).all()
    assert (box.max <= figure.get_size_inches() + 0.01).all()


def test_confusion_matrix_is_normalized_by_row_with_unknown_devices_last():
    outcome = make_outcome([*"bbbbcc", "a"], [*"bbc", "unknown", "c", "unusable", "unknown"], [])
    axes = render_axes(figures.plot_confusion_matrix(*outcome, devices=["b", "c", "d"]))
    assert get_texts(axes.get_yticklabels()) == [*"bcda"]
    assert get_texts(axes.get_xticklabels()) == [*"bcd", "unknown", "unusable"]
    expected = [[0.5, 0.25, 0, 0.25, 0], [0, 0.5, 0, 0, 0.5], [0] * 5, [0, 0, 0, 1, 0]]
    np.testing.assert_allclose(axes.collections[0].get_array().filled(0), expected)


def test_one_misclassification_among_a_thousand_devices_has_a_marker():
    labels = np.array([f"d{index:04}" for index in range(1000)])
    predictions = np.where(labels == "d0007", "d0900", labels)
    markers = (
        render_axes(figures.plot_confusion_matrix(labels, predictions)).collections[0].get_offsets()
    )
    assert len(markers) == 1000
    assert markers[markers[:, 0] != markers[:, 1]].tolist() == [[901, 8]]


def test_device_metrics_are_aligned_with_their_names():
    figure = figures.plot_per_device_metrics(
        {"x": {"a": 0.2, "b": 0.9}, "y": {"c": 0.4}}, ["b", "a"]
    )
    axes = figure.axes[0]
    assert get_texts(axes.get_yticklabels()) == [*"bac"]
    np.testing.assert_array_equal(axes.lines[0].get_xdata(), [0.9, 0.2, np.nan])
    np.testing.assert_array_equal(axes.lines[1].get_xdata(), [np.nan, np.nan, 0.4])


def test_many_devices_scores_are_sorted():
    scores = {f"d{index}": 1 - index / 1000 for index in range(1000)}
    (line,) = render_axes(figures.plot_per_device_metrics({"x": scores})).lines
    assert line.get_xdata().tolist() == sorted(scores.values())


def test_embedding_keeps_clusters_apart_and_is_the_same_under_other_labels():
    features, labels = make_clusters(3)
    # Only the imaginary part separates them.
    panels = {"device": (1j * features, labels), "location": (1j * features, labels * 0)}
    by_device, by_location = figures.plot_embeddings(panels).axes
    points = np.concatenate([line.get_xydata() for line in by_device.lines])
    distances = np.linalg.norm(points[:, None] - points[None], axis=-1) + 1e9 * np.eye(len(points))
    assert (labels[distances.argmin(1)] == labels).all()
    np.testing.assert_array_equal(by_location.lines[0].get_xydata(), points)


def test_embedding_limits_points_and_labels_and_reports_the_limit():
    features, labels = make_clusters(101)
    figure = figures.plot_embeddings(
        {"": (features, labels.astype(str))}, unknown_devices=["7"], max_points=60
    )
    axes = render_axes(figure)
    assert sum(len(line.get_xdata()) for line in axes.lines) == 60
    assert axes.get_legend().get_title().get_text() == "30 of 100"
    assert get_texts(axes.get_legend().get_texts())[30:] == ["(unknown devices)"]


@pytest.mark.parametrize(
    ("features", "count"), [([[1]], 1), ([[1], [2]], 2), ([[0], [0]], 2), ([[np.nan], [1]], 1)]
)
def test_embedding_of_degenerate_features(features, count):
    panel = (np.array(features, float), np.zeros(len(features), int))
    points = figures.plot_embeddings({"": panel}).axes[0].lines[0].get_xydata()
    assert points.shape == (count, 2)
    assert np.isfinite(points).all()


def test_lines_show_the_mean_and_the_standard_deviation_of_seeds():
    series = {"seeds": [[1, 2, 6], [4, None, 8], [None] * 3], "single": [1, None, 3]}
    axes = render_axes(figures.plot_lines([1, 10, 100], series, "x", "y", log_x=True))
    (line, _, (bars,)), (single, _, no_bars) = axes.containers
    np.testing.assert_array_equal(np.float64(line.get_ydata()), [3, 6, np.nan])
    for bar, seeds in zip(bars.get_segments(), ([1, 2, 6], [4, 8]), strict=False):
        np.testing.assert_allclose(bar[:, 1], np.mean(seeds) + stats.tstd(seeds) * np.r_[-1, 1])
    assert "standard deviation" in axes.get_title("right")
    np.testing.assert_array_equal(np.float64(single.get_ydata()), [1, np.nan, 3])
    assert not no_bars and line.get_linestyle() == "-"


def test_categories_are_side_by_side_and_not_joined():
    axes = figures.plot_lines(["TCN", "CNN"], {"a": [1, 2], "b": [1, 2]}, "x", "y").axes[0]
    first, second = (container[0] for container in axes.containers)
    assert first.get_linestyle() == second.get_linestyle() == "None"
    assert (first.get_xdata() < axes.get_xticks()).all()
    assert (second.get_xdata() > axes.get_xticks()).all()
    assert get_texts(axes.get_xticklabels()) == ["TCN", "CNN"] and not axes.get_title("right")


def test_curves_omit_metrics_that_a_phase_lacks():
    source = {"step": [1, 2], "loss": [3, 2], "accuracy": [0, 0], "auxiliary_loss": [0, 0]}
    source["validation_accuracy"] = [None, None]
    target = source | {"auxiliary_loss": [5, 4], "validation_accuracy": [None, 0.5]}
    assert len(run_figures.plot_learning_curves({"source": source}).axes) == 2
    panels = run_figures.plot_learning_curves({"source": source, "target": target}).axes
    curves = [[line.get_ydata().tolist() for line in axes.lines] for axes in panels]
    assert curves == [[[3, 2], [3, 2]], [[0, 0], [0, 0], [0.5]], [[5, 4]]]


def test_curves_show_every_phase_and_plugin_metric():
    curves = {"step": [1, 2], "loss": [-1, -2], "accuracy": [0, 1], "validation_accuracy": [0, 1]}
    extra = {name: [index, 9] for index, name in enumerate(["margin", "$\\nope$", "温度"])}
    phases = {
        "source": curves,
        "calibration_pretraining": {"step": [1, 2], "loss": [3, 2]} | extra,
        "calibration": curves,
        "target_pretraining": {},
        "target": curves,
    }
    figure = run_figures.plot_learning_curves(phases)
    assert render_axes(figure).get_ylim()[0] < -2
    assert [len(axes.lines) for axes in figure.axes] == [4, 6, 1, 1, 1]
    assert [axes.lines[0].get_ydata()[0] for axes in figure.axes[2:]] == [0, 1, 2]
    assert get_texts(figure.legends[0].get_texts()) == [*phases, "validation frames"]
    box = figure.get_tightbbox()
    assert (box.min >= -0.01).all()
    assert (box.max <= figure.get_size_inches() + 0.01).all()


@pytest.mark.parametrize("threshold", [0.0, 0.15, 0.5, 1.0])
def test_bars_right_of_the_threshold_are_the_rejected_frames(threshold):
    scores, threshold = np.float32([0, 0.15, 0.16, 1, 0.5, 0.99, 1, 1]), np.float32(threshold)
    outcome = make_outcome([*"aaaazzzz"], ["a"] * 8, scores)
    axes = run_figures.plot_unknown_scores(outcome, ["a"], float(threshold)).axes[0]
    line = axes.lines[0].get_xdata()[0]
    assert line == pytest.approx(np.clip(logit(threshold), -16.1, 16.1), abs=0.1)
    for bars, group in zip(axes.patches, scores.reshape(2, 4), strict=True):
        fractions, edges, _ = bars.get_data()
        assert fractions.sum() == 1
        assert fractions[edges[:-1] >= line].sum() == np.mean(group > threshold)


def test_a_narrow_score_range_is_resolved_despite_unusable_frames():
    scores = np.r_[np.linspace(0.4, 0.55, 100), np.ones(10)]
    outcome = make_outcome(["a"] * 110, ["a"] * 100 + ["unusable"] * 10, scores)
    (bars,) = run_figures.plot_unknown_scores(outcome, ["a"], 0.46).axes[0].patches
    fractions = bars.get_data().values
    assert np.count_nonzero(fractions) > 40 and fractions[-1] >= 10 / 110


def test_det_of_gaussian_scores_is_a_line_in_normal_deviates():
    deviates = stats.norm.ppf(np.arange(0.5, 2000) / 2000)
    scores = np.r_[deviates, deviates + 2]
    outcome = make_outcome(np.repeat([*"az"], 2000), np.where(scores < 0.5, "a", "unknown"), scores)
    _, curve, marker = run_figures.plot_det({"1": outcome}, ["a"]).axes[0].lines
    points = curve.get_xydata()
    np.testing.assert_allclose(points[np.abs(points).max(1) < 2].sum(1), -2, atol=0.02)
    np.testing.assert_allclose(marker.get_xydata(), [[-1.5, -0.5]], atol=0.01)


def test_roc_has_the_expected_area_and_operating_point():
    both = make_outcome([*"aazz"], ["a", "a", "a", "unknown"], [0.1, 0.6, 0.5, 0.9])
    closed_set = make_outcome([*"aa"], [*"aa"], [0.1, 0.2])
    _, curve, dot = run_figures.plot_roc({"1": both, "10": closed_set}, ["a"]).axes[0].lines
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == 0.75
    assert dot.get_xydata().tolist() == [[0, 0.5]]
