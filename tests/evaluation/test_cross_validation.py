"""Runs the examples of docs/evaluation.md, and the command on the result."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax import cross_validation
from csi2q_jax.cli import main
from tests.files import read_files

PAGE = (Path(__file__).parents[2] / "docs/evaluation.md").read_text("utf-8")
EVALUATION_EXAMPLE, CROSS_VALIDATION_EXAMPLE = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
COMMAND = ["cross-validate", "--workdir=runs/rooms", r"--group-by=room(\d+)", "--config=fast"]


@pytest.fixture(scope="module")
def project(site, tmp_path_factory):
    """Six devices in two rooms. A fold has the array shapes of `site`, whose code is compiled."""
    root = tmp_path_factory.mktemp("project")
    for device, location in np.ndindex(6, 12):
        path = root / f"captures/radio{device}/room{location // 6}/{location}.pcap"
        site.write_capture(path, device, [location])
    with contextlib.chdir(root), pytest.MonkeyPatch.context() as patch:
        patch.setattr("csi2q_jax.reporting.report._render_figure", lambda figure: (b"", b""))

        def train_first_fold(configs, workdirs, *arguments, **keywords):
            if workdirs[0].name != "1":
                raise KeyboardInterrupt
            return csi2q_jax.train_together(configs, workdirs, *arguments, **keywords)

        with patch.context() as interruption:
            interruption.setattr(cross_validation, "train_together", train_first_fold)
            assert main([*COMMAND, "--config.data.path=captures"]) == 130
        first_fold = read_files(root / "runs/rooms/folds/1")
        exec(CROSS_VALIDATION_EXAMPLE, {})
        assert read_files(root / "runs/rooms/folds/1") == first_fold
        yield root


def test_the_evaluation_example_runs(site, tmp_path, capsys):
    shutil.copytree(site.model_path, tmp_path / "runs/a/model")
    for device in range(6):
        site.write_capture(tmp_path / f"captures/test/radio{device}/0.pcap", device)
    with contextlib.chdir(tmp_path):
        exec(EVALUATION_EXAMPLE, namespace := {})
    low, high = namespace["scores"]["intervals"]["eer"]
    assert low <= namespace["scores"]["eer"] <= high < 0.5
    assert "None" not in capsys.readouterr().out.splitlines()[0]


def test_the_summary_matches_each_folds_model_on_its_held_out_room(project):
    metrics = json.loads(Path("runs/rooms/metrics.json").read_bytes())
    frames, results = csi2q_jax.load_folder("captures")[0], []
    for number, fold in enumerate(metrics["folds"], 1):
        model = csi2q_jax.Fingerprinter.load(f"runs/rooms/folds/{number}/model")
        assert [*model.devices] == fold["enrolled"] and len(fold["unknown"]) == 2
        assert model.card.about["data"]["captures"] == 4 * 6
        test = frames[[f"room{fold['groups'][0]}" in name for name in frames.capture]]
        results.append(csi2q_jax.evaluate(model, test, [10])["windows"]["10"])
    summary = metrics["summary"]["10"]
    for name in ("accuracy", "far", "frr", "eer", "oscr"):
        values = [x[name] for x in results]
        expected = [np.mean(values), np.std(values, ddof=1), 3]
        assert [*summary[name].values()] == pytest.approx(expected)
    assert summary["det"]["frr"] == pytest.approx(np.mean([x["det"]["frr"] for x in results], 0))
    unknown, *enrolled = (x["per_device"]["radio0"]["refused"] for x in results)
    device = summary["per_device"]["radio0"]
    assert (device["far"], device["frr"]) == pytest.approx((1 - unknown, np.mean(enrolled)))

    header, row = Path("runs/rooms/tables/scores.csv").read_text().splitlines()[:2]
    cells = dict(zip(header.split(","), row.split(","), strict=True))
    assert float(cells["10 frames (SD)"]) == summary["accuracy"]["standard_deviation"]
    assert list(project.rglob("report.html")) == [project / "runs/rooms/report.html"]


def test_a_finished_cross_validation_pools_a_test_directory_and_prints_its_tables(project, capsys):
    shutil.copytree("captures", "moved")
    Path("moved2").mkdir()
    shutil.move("moved/radio5", "moved2")
    before = read_files(project / "runs/rooms/folds")
    flags = ["--config.data.path=moved", "--config.data.test_path=moved2"]
    assert main([*COMMAND, *flags]) == 0
    output = capsys.readouterr()
    assert "are pooled" in output.err and re.search(r"\(EER\) +[\d.]+ ± [\d.]+%", output.out)
    assert read_files(project / "runs/rooms/folds") == before


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        (
            "--config.train.epochs=5",
            "runs/rooms: holds a cross-validation with train.epochs=1, not",
        ),
        ("--unknown-sets=2", "runs/rooms: holds a cross-validation with other groups"),
        (r"--group-by=room(\d)/(?!0\.)", "have no group"),
        ("--workdir=runs/rooms/folds/1", "holds a metrics.json that is not a cross-validation's"),
    ],
)
def test_other_work_is_not_overwritten(project, capsys, flag, message):
    before = read_files(project / "runs")
    assert main([*COMMAND, "--config.data.path=captures", flag]) == 2
    assert message in capsys.readouterr().err
    assert read_files(project / "runs") == before
