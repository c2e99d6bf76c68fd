import base64
import csv
import dataclasses
import functools
import json
import shutil
import struct

import numpy as np
import pytest
from matplotlib.image import imread
from tensorboardX.proto.event_pb2 import Event

import csi2q_jax
from csi2q_jax.cli.scores import print_devices, print_expectations
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.splits import NO_SPLIT
from csi2q_jax.evaluation.metrics import evaluate
from csi2q_jax.inference.enrollment import remove_device
from csi2q_jax.inference.operating_point import calibrate
from csi2q_jax.reporting import evaluation_report, figures, report, run_report
from csi2q_jax.reporting.caveats import list_caveats
from csi2q_jax.reporting.figures import plot_per_device_metrics
from csi2q_jax.reporting.report import Number, ReportFigure, Table, write_report
from csi2q_jax.training.data import SEPARATE_TEST_SET, load_task
from csi2q_jax.training.tensorboard import write_scalars
from csi2q_jax.utils.storage import write_json
from tests.html_pages import MARKUP, Page

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

FIGURES = {"curves", "confusion", "per_device", "unknown_scores", "roc", "det", "embedding"}


def read_table(directory, name):
    with (directory / "tables" / f"{name}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def list_figures(directory):
    return {file.stem for file in (directory / "figures").iterdir()}


def read_scalars(directory):
    """A TFRecord is a length, its checksum, an event and its checksum."""
    scalars = {}
    for file in directory.iterdir():
        data = file.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            for value in event.summary.value:
                scalars.setdefault(value.tag, []).append((event.step, value.simple_value))
    return scalars


@pytest.fixture(scope="module")
def test_frames(tiny_settings):
    return load_task(csi2q_jax.load_config("default", tiny_settings), None, None).test


@pytest.fixture
def skip_rendering(monkeypatch):
    """test_figures.py covers the rendering and the t-SNE, which dominate a report's time."""
    monkeypatch.setattr(report, "_render_figure", lambda figure: (b"", b""))
    monkeypatch.setattr(figures, "compute_tsne", lambda features: features[:, :2])


@pytest.fixture
def render_report(tiny_run, tmp_path, skip_rendering):
    def write(test, model=tiny_run.model, **changes):
        metrics = tiny_run.metrics | evaluate(model, test) | changes
        return Page(run_report.write_run_report(tmp_path, model, test, metrics, {}))

    return write


def test_text_stays_text_and_the_page_needs_no_other_file(tmp_path):
    figure = plot_per_device_metrics({"Accuracy": {MARKUP: 1.0}})
    sections = [
        Table("t", MARKUP, [MARKUP], [[MARKUP]], MARKUP),
        ReportFigure("p", MARKUP, figure, MARKUP),
    ]
    page = Page(write_report(tmp_path, MARKUP, [MARKUP], sections, {MARKUP: MARKUP}))
    assert not page.tags & {"script", "link", "iframe", "object"}
    # Heading, summary, two links, four in the table, three in the figure, and the setting.
    assert page.texts.count(MARKUP) == 13
    png = base64.b64encode((tmp_path / "figures/p.png").read_bytes()).decode()
    assert [link for link in page.links if link[0] != "#"] == [f"data:image/png;base64,{png}"]
    assert imread(tmp_path / "figures/p.png").std() > 0
    pdf = (tmp_path / "figures/p.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/CIDFontType2" in pdf
    assert b"/Type3" not in pdf and b"/Subtype /Image" not in pdf


def test_tables_keep_full_precision_and_escape_formulas(tmp_path):
    rows = [
        ["=1+1", -0.123456789, Number(0.5, "50%")],
        ['厨房, "x"\n', np.int64(12345), None],
        ["a\u202e\udcff", np.float32(0.25), float("nan")],
    ]
    page = Page(write_report(tmp_path, "", [], [Table("t", "T", ["@a", "b", "c"], rows)]))
    assert read_table(tmp_path, "t") == [
        ["'@a", "b", "c"],
        ["'=1+1", "-0.123456789", "0.5"],
        ['厨房, "x"\\n', "12345", ""],
        ["a\\u202e\\udcff", "0.25", ""],
    ]
    assert {"=1+1", "-0.1235", "50%", "12,345", "-", "a\\u202e\\udcff"} <= set(page.texts)


@pytest.mark.parametrize(
    ("names", "row", "cause"),
    [(["../t"], [1], "names a file"), (["t", "T"], [1], "Two sections"), (["t"], [1, 2], "cells")],
)
def test_invalid_sections_are_rejected_before_anything_is_written(tmp_path, names, row, cause):
    with pytest.raises(ValueError, match=cause):
        write_report(tmp_path, "", [], [Table(name, "", ["a"], [row]) for name in names])
    assert not list(tmp_path.iterdir())


def test_a_run_writes_its_report_and_its_scalars(tiny_run, tiny_settings, tmp_path):
    # The run resumes after its training.
    ignore = shutil.ignore_patterns("metrics.json")
    shutil.copytree(tiny_run.workdir, tmp_path, ignore=ignore, dirs_exist_ok=True)
    config = csi2q_jax.load_config("default", tiny_settings | {"report": True})
    _, metrics, _ = csi2q_jax.train_and_evaluate(config, tmp_path)
    page = Page(tmp_path / "report.html")
    assert page.texts[1].startswith("Simulated")
    assert f"accuracy is {metrics['accuracy']:.1%}" in page.texts[1]
    far = metrics["far"]
    assert f"(FAR) of unknown devices is {far:.1%}" in page.texts[1]
    rows = {label: cells for label, *cells in read_table(tmp_path, "scores")}
    assert float(rows["False acceptance rate (FAR)"][0]) == far
    assert float(rows["False rejection rate (FRR)"][0]) == metrics["enrolled_refused"]
    header, *_ = read_table(tmp_path, "scores")
    accuracy = dict(zip(header[1:], rows["Closed-set accuracy"], strict=True))
    interval = [float(accuracy[f"10 frames (CI {limit})"]) for limit in ("low", "high")]
    assert interval == metrics["windows"]["10"]["intervals"]["accuracy"]
    assert rows["Test windows"][:2] == [str(metrics["frames"] // length) for length in (1, 10)]
    assert {file.stem for file in tmp_path.glob("figures/*.pdf")} == FIGURES
    assert all(note in " ".join(page.texts[:5]) for note in metrics["trust"])
    assert page.texts[page.texts.index("train.batch_size") + 1] == str(config.train.batch_size)
    assert list_figures(tmp_path) == FIGURES
    assert float(read_table(tmp_path, "scores")[1][1]) == metrics["accuracy"]
    rejected = {row[1]: float(row[-1]) for row in read_table(tmp_path, "per_device")[1:]}
    assert rejected == {name: group["refused"] for name, group in metrics["per_device"].items()}

    assert {"source", "target"} <= metrics["curves"].keys()
    for phase, curves in metrics["curves"].items():
        scalars = read_scalars(tmp_path / "tensorboard" / phase)
        assert scalars["loss"]
        for name in curves.keys() - {"step"}:
            points = [p for p in zip(curves["step"], curves[name], strict=True) if p[1] is not None]
            np.testing.assert_allclose(scalars.get(name, []), points, rtol=1e-6)


def test_scalars_written_again_replace_the_earlier_ones(tmp_path):
    write_scalars(tmp_path, "target", {"step": np.array([5.0]), "loss": np.array([9.0])})
    curves = {"step": [5, 10, 15], "loss": [2.0, 1.5, 1.0], "held_out": [None, np.nan, 0.5]}
    write_scalars(tmp_path, "target", curves)
    scalars = read_scalars(tmp_path / "tensorboard" / "target")
    assert scalars == {"loss": [(5, 2.0), (10, 1.5), (15, 1.0)], "held_out": [(15, 0.5)]}


def test_without_test_frames_there_are_curves_and_no_score(render_report, test_frames, tmp_path):
    page = render_report(test_frames[:0], trust=["Nothing was held out."])
    assert page.texts[1].startswith("Expected for windows of 100 frames")
    assert page.texts[2] == "Nothing was held out."
    assert not any("measured" in heading for heading in read_table(tmp_path, "expected")[0])
    assert list_figures(tmp_path) == {"curves"}


def test_expected_rates_are_beside_the_measured_ones(
    render_report, tiny_run, test_frames, tmp_path
):
    pairs = [{"devices": [MARKUP, "b"], "rate": 0.4}]
    page = render_report(test_frames, confusable_pairs=pairs, recommendations=["Another day."])
    headings, *rows = read_table(tmp_path, "expected")
    cells = {row[0]: dict(zip(headings, row, strict=True)) for row in rows}
    expected, measured = tiny_run.metrics["expected"]["10"], tiny_run.metrics["windows"]["10"]
    assert float(cells["10"]["FRR, expected"]) == expected["frr"]
    assert float(cells["10"]["FRR, measured"]) == measured["frr"]
    assert float(cells["10"]["CCR, measured"]) == measured["enrolled_named"]
    assert cells["5"]["FAR, measured"] == ""
    assert read_table(tmp_path, "confusable")[1] == [MARKUP, "b", "0.4"]
    assert "Another day." in page.texts and "script" not in page.tags


def test_printed_expectations_state_their_basis(tiny_run, capsys):
    def get_output(about):
        print_expectations(about)
        return capsys.readouterr().out

    model, about = tiny_run.model, tiny_run.model.card.about
    output = get_output(about | {"confusable_pairs": [{"devices": ["a\x1b", "b"], "rate": 0.4}]})
    (row,) = (line.split() for line in output.splitlines() if line.split()[:1] == ["10"])
    rates = [about["expected"]["10"][name] for name in ("accuracy", "far", "frr", "ccr")]
    assert [float(cell[:-1]) / 100 for cell in row[1:]] == pytest.approx(rates, abs=0.001)
    assert r"a\x1b can be accepted as b (40%" in output and "whole captures" in output
    assert "devices at training" not in get_output(calibrate(model, 0.2).card.about)
    assert "devices at training" in get_output(remove_device(model, model.devices[0]).card.about)
    assert "too optimistic" in get_output(about | {"validation": NO_SPLIT})
    assert "No window of up to 100 frames" in get_output(about | {"frames_for_decision": None})
    assert "none is stored" in get_output({})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, "for a false acceptance rate (FAR) of 10% on each enrolled device left out in turn."),
        ({"openmax.false_refusal_rate": 0.05}, "for a false rejection rate (FRR) of 5% on whole"),
        ({"openmax.false_refusal_rate": 0, "openmax.false_acceptance_rate": 0.01}, "stricter"),
        ({"openmax.space": "logits", "openmax.validation_fraction": 0}, "is fixed at 0.15"),
    ],
)
def test_caveats_describe_the_operating_point(tiny_settings, overrides, expected):
    settings = parse_settings(csi2q_jax.load_config("default", tiny_settings | overrides))
    assert expected in " ".join(list_caveats(load_task(settings), settings))


def test_a_one_device_report_has_no_learning_curves(render_report, tiny_run, test_frames, tmp_path):
    model = functools.reduce(remove_device, tiny_run.model.devices[1:], tiny_run.model)
    assert "on 1 simulated device:" in render_report(test_frames, model).texts[0]
    assert list_figures(tmp_path) == FIGURES - {"curves"}


def test_only_unknown_devices(render_report, tiny_run, test_frames, tmp_path):
    page = render_report(test_frames[~np.isin(test_frames.device, tiny_run.model.devices)])
    assert "The test set has no enrolled devices" in page.texts[1]
    assert list_figures(tmp_path) == FIGURES - {"roc", "det"}


def test_no_unknown_devices_and_no_usable_frame(render_report, tiny_run, test_frames, tmp_path):
    test = test_frames[np.isin(test_frames.device, tiny_run.model.devices)]
    page = render_report(dataclasses.replace(test, samples=test.samples * np.nan), simulated=False)
    assert page.texts[1].startswith("Single frames: closed-set accuracy is 0.0%")
    assert "FAR" not in page.texts[1]
    assert f"{len(test)} of the {len(test)} test frames were unusable" in " ".join(page.texts)
    assert list_figures(tmp_path) == FIGURES - {"roc", "det", "embedding"}


def test_unusual_names_and_their_misclassifications(render_report, tiny_run, test_frames, tmp_path):
    names = np.array([MARKUP, "厨房 📷 $x^$", "=باب" * 60, "_unknown"])
    model = dataclasses.replace(tiny_run.model, devices=tuple(names[:3].tolist()))
    # The first two devices' labels are swapped, so that there are misclassifications.
    labels = names[[1, 0, 2, 3]][np.unique(test_frames.device, return_inverse=True)[1]]
    page = render_report(dataclasses.replace(test_frames, device=labels), model)
    assert "script" not in page.tags
    for number, name in enumerate(names, 1):
        assert page.texts[page.texts.index(f"#{number}") + 1] == name
    device, match, count, fraction = read_table(tmp_path, "misclassifications")[1]
    matches = model.identify(test_frames.samples[labels == device]).best_match == match
    assert device != match
    assert (int(count), float(fraction)) == (matches.sum(), matches.mean())


@pytest.mark.usefixtures("skip_rendering")
def test_control_characters_reach_no_output(tiny_run, test_frames, tmp_path, capsys):
    names = np.array(["\x1b]0;a\x07", "\x9b31m\u202eb", "[/x]c\rd\x7f", "\udcff\x1b[2J"])
    model = dataclasses.replace(tiny_run.model, devices=tuple(names[:3].tolist()))
    labels = names[[1, 0, 2, 3]][np.unique(test_frames.device, return_inverse=True)[1]]
    test = dataclasses.replace(test_frames, device=labels)
    metrics = tiny_run.metrics | evaluate(model, test) | {"notes": names.tolist()}
    run_report.write_run_report(tmp_path, model, test, metrics, {names[0]: names[1]})
    write_report(tmp_path / "headings", "", [], [Table("t", "", names.tolist(), [])])
    write_json(tmp_path / "metrics.json", metrics)
    print_devices(metrics)

    files = [file for file in tmp_path.rglob("*.*") if file.suffix not in (".png", ".pdf")]
    assert {file.suffix for file in files} == {".csv", ".html", ".json", ".tex"}
    for text in (capsys.readouterr().out, *(file.read_bytes().decode() for file in files)):
        assert text.replace("\r\n", "").replace("\n", "").isprintable()
    assert read_table(tmp_path / "headings", "t")[0][0] == r"\x1b]0;a\x07"
    assert json.loads((tmp_path / "metrics.json").read_bytes())["notes"] == names.tolist()


def test_caveats_name_the_source_of_the_test_set(tiny_settings):
    config = csi2q_jax.load_config("default", tiny_settings)
    task = dataclasses.replace(load_task(config), test_split=SEPARATE_TEST_SET, is_simulated=False)
    captures = np.array([f"{index % 20}.pcap" for index in range(len(task.test))])
    task = dataclasses.replace(task, test=dataclasses.replace(task.test, capture=captures))
    settings = parse_settings(config, {"data.path": "a", "data.test_path": "b"})
    expected = "Test set: 20 captures from data.test_path, disjoint from training."
    assert list_caveats(task, settings)[0] == expected


def test_a_large_test_is_sampled_for_the_figures_only(render_report, test_frames, monkeypatch):
    monkeypatch.setattr(evaluation_report, "MAX_FIGURE_FRAMES", 20)
    rare = np.where(np.arange(len(test_frames)) == 7, "厨房", test_frames.device)
    page = render_report(dataclasses.replace(test_frames, device=rare))
    assert page.texts[page.texts.index("Test windows") + 1] == str(len(test_frames))
    assert f"of the {len(test_frames)} test frames" in " ".join(page.texts)
    # In the tables of devices and of impostors, and in the keys of two figures.
    assert page.texts.count("厨房") == 4
