import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest

import csi2q_jax.sweep
from csi2q_jax import Fingerprinter, InputError, load_config
from csi2q_jax.cli import main
from csi2q_jax.cli.sweep import parse_grid
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.reporting.labels import format_score
from csi2q_jax.sweep import run_sweep
from csi2q_jax.training.workdir import select_run_settings


@pytest.fixture
def trained_groups(monkeypatch, tiny_run):
    """Replaces training, and records each group's configs. A learning rate of 1 diverges."""
    groups = []

    def train_together(configs, workdirs, *_, load_model):
        for config, workdir in zip(configs, workdirs, strict=True):
            select_run_settings(workdir, parse_settings(config))
            if config.train.learning_rate == 1:
                raise InputError("the target phase diverged")
        groups.append(configs)
        return [SimpleNamespace(metrics=tiny_run.metrics) for _ in configs]

    monkeypatch.setattr(csi2q_jax.sweep, "train_together", train_together)
    return groups


@pytest.fixture
def config(tiny_settings):
    return load_config("default", optional=tiny_settings)


def test_documented_sweep_and_its_resumption(
    read_example, run_command, site, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "captures").symlink_to(site.directory / "train")
    # A group of one run reuses the compiled step of `site`.
    flags = ["--group-size=1", "--config.train.min_steps=50"]
    output = run_command(*read_example("Sweeps", "sh"), *flags)
    with (tmp_path / "runs/rates/tables/sweep.csv").open() as file:
        rows = [*csv.DictReader(file)]
    assert [row["train.learning_rate"] for row in rows] == ["0.002", "0.008"]
    for row in rows:
        rate = row["train.learning_rate"]
        paths = sorted(tmp_path.glob(f"runs/rates/runs/*={rate},*/metrics.json"))
        runs = [json.loads(path.read_text()) for path in paths]
        assert [run["seed"] for run in runs] == [0, 1]
        settings = json.loads(paths[0].with_name("config.json").read_text())["settings"]
        assert settings["train.learning_rate"] == float(rate)
        for heading, values in {
            "Validation CCR": [run["expected"]["10"]["ccr"] for run in runs],
            "Test CCR": [run["windows"]["10"]["enrolled_named"] for run in runs],
        }.items():
            assert float(row[heading]) == pytest.approx(np.mean(values))
            assert float(row[f"{heading} (SD)"]) == pytest.approx(np.std(values, ddof=1))
            assert f"± {format_score('ccr', np.std(values, ddof=1))}" in output

    def get_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/runs/*/*.json")}

    times, namespace = get_times(), {}
    code = read_example("Sweeps", "python")
    with pytest.raises(InputError, match="min_steps=50, not 100"):
        exec(code, namespace)
    exec(code.replace("False}", 'False, "train.min_steps": 50}'), namespace)
    assert len(namespace["sweep"].runs) == 4
    assert get_times() == times


def test_runs_with_one_train_step_share_groups_of_bounded_size(config, trained_groups, tmp_path):
    grid = {"train.learning_rate": [1e-3, 2e-3, 4e-3], "model.embedding": [8, 16]}
    sweep = run_sweep(config, tmp_path, grid, 2, group_size=4)
    embeddings = [[config.model.embedding for config in group] for group in trained_groups]
    assert embeddings == [[8] * 3] * 2 + [[16] * 3] * 2
    assert len({run.workdir for run in sweep.runs}) == 12
    assert [row[:3] for row in sweep.summary.rows[:2]] == [["0.001", "8", 2], ["0.001", "16", 2]]


def test_failed_run_is_reported_and_stops_no_other(trained_groups, tmp_path, capsys):
    flags = ["--config.simulator.devices=3", "--config.simulator.places=8"]
    arguments = ["sweep", f"--workdir={tmp_path}", "--sweep=train.learning_rate=1,0.1", *flags]
    assert main(arguments) == 2
    assert [group[0].train.learning_rate for group in trained_groups] == [0.1]
    assert "1 of 2 runs failed" in capsys.readouterr().err
    assert "phase diverged" in (tmp_path / "report.html").read_text()


def test_setting_needs_an_effect_in_only_one_combination(config, trained_groups, tmp_path):
    run_sweep(config, tmp_path, {"auxiliary.weight": [0, 0.3], "auxiliary.epochs": [1, 2]})
    assert sum(map(len, trained_groups)) == 4


@pytest.mark.parametrize(
    ("grid", "message"),
    [
        ({"train.learning_rate": [0.1, 7]}, "learning_rate must be from"),
        ({"train.learning_rate": ["1e-3", 0.001]}, "twice"),
        ({"train.learning_rate": 0.1}, "nonempty list"),
        ({"model.extractor": ["tcn", "mlp"]}, "'mlp' is not registered"),
        ({"data.strangers": ["radio-000", "nobody"]}, "names nobody"),
        ({"openmax.contrast": [0.5, 0.7]}, "has no effect"),
        ({"train.initial_model": ["absent"]}, "there is no such model"),
        ({"train.frozen": ["extractor"]}, "train.frozen has no effect"),
        ({"note": ["a", "b"]}, "give the same settings"),
        ({"seed": range(10**9)}, "limit is 1,000"),
    ],
)
def test_every_combination_is_validated_first(config, trained_groups, tmp_path, grid, message):
    with config.unlocked():
        config.note = ""
    with pytest.raises(InputError, match=message):
        run_sweep(config, tmp_path / "sweep", grid)
    assert not trained_groups and not (tmp_path / "sweep").exists()


def test_initial_model_is_read_once_for_all_runs(site, tmp_path, monkeypatch):
    models, load = [], Fingerprinter.load
    monkeypatch.setattr(Fingerprinter, "load", lambda path: models.append(load(path)) or models[-1])
    config = load_config("fast", site.overrides | {"train.initial_model": site.model_path})
    sweep = run_sweep(config, tmp_path, {}, 2, group_size=1)
    assert ["was trained on all these captures" in run.error for run in sweep.runs] == [True] * 2
    assert len(models) == 1


def test_automatic_extractor_must_not_differ_between_combinations(tmp_path):
    with pytest.raises(InputError, match=r"adds a TCN for model.channels=16 and not for .*=8"):
        run_sweep(load_config(), tmp_path, {"model.channels": [4, 8, 16]})


def test_workdir_of_a_run_is_not_overwritten(config, tiny_run):
    with pytest.raises(InputError, match="not a sweep's"):
        run_sweep(config, tiny_run.workdir, {}, 2)


def test_values_are_split_outside_brackets_and_quotes():
    arguments = ["a=1, 2", "b[3]=[1,2],(3,4)", 'c="x,y",,z', """d={"k": "]"},it's,it's"""]
    assert parse_grid(arguments) == {
        "a": ["1", "2"],
        "b[3]": ["[1,2]", "(3,4)"],
        "c": ["x,y", "", "z"],
        "d": ['{"k": "]"}', "it's", "it's"],
    }
