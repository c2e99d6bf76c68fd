import dataclasses
import json

import pytest

from csi2q_jax.pipeline import Run
from experiments.__main__ import main
from experiments.framework import (
    Context,
    Findings,
    NotApplicableError,
    Spread,
    Table,
    format_difference,
    registry,
    spread,
)
from experiments.framework.context import Options
from experiments.framework.protocols import (
    PROTOCOLS,
    Protocol,
    create_iq_protocol,
    resolve_protocol,
)
from experiments.framework.registry import Experiment
from experiments.framework.runner import run_experiment
from experiments.framework.scales import SCALES


def create_context(protocol, workdir, scale="quick", overrides=None):
    return Context(protocol, Options(workdir, SCALES[scale], 2, False, overrides or {}))


def test_a_spread_is_the_mean_and_the_sample_deviation():
    assert str(Spread.from_values([0.5, 0.6, 0.7])) == "60.0 ± 10.0%"
    assert str(Spread.from_values([0.5], is_rate=False)) == "0.500"
    assert str(Spread.from_values([None, 0.5])) == "-"
    runs = [Run(None, {"windows": {"10": {"auroc": value}}}, None) for value in (0.8, 0.9)]
    assert str(spread(runs, "windows", "10", "auroc")) == "0.850 ± 0.071"
    assert str(spread(runs, "windows", "100", "auroc")) == "-"


def test_a_difference_below_twice_its_standard_error_is_not_significant():
    before = Spread.from_values([0.50, 0.51, 0.52])
    assert format_difference(Spread.from_values([0.60, 0.61, 0.62]), before) == "+10.0 points"
    assert (
        format_difference(Spread.from_values([0.4, 0.5, 0.6]), before)
        == "-1.0 points (not significant)"
    )
    assert (
        format_difference(Spread.from_values([0.6]), Spread.from_values([0.5]))
        == "+10.0 points (one seed)"
    )


def test_later_overrides_take_precedence(tmp_path):
    command_line = {"model.channels": "5", "train.batch_size": "7"}
    context = create_context(PROTOCOLS["simulator"], tmp_path, "reduced", command_line)
    config = context.load_config({"train.batch_size": 9})
    assert (config.model.channels, config.train.batch_size, config.train.min_steps) == (5, 9, 6000)
    assert context.load_config(preset="default").train.min_steps != 6000


def test_a_workdir_depends_only_on_the_settings_and_the_data(data_directory, tmp_path):
    context = create_context(resolve_protocol(str(data_directory)), tmp_path)

    def list_workdirs(overrides, context=context):
        return [spec.workdir for spec in context.create_run_specs(overrides, "paper", False)]

    assert len(set(list_workdirs({}))) == 2
    assert list_workdirs({"auxiliary.weight": 0.3, "report": True}) == list_workdirs({})
    assert not set(list_workdirs({"auxiliary.weight": 0.1})) & set(list_workdirs({}))
    swapped = create_context(resolve_protocol(str(data_directory / "test")), tmp_path)
    assert not set(list_workdirs({}, swapped)) & set(list_workdirs({}))


def test_a_random_split_pools_the_captures_of_enrolled_devices(data_directory, tmp_path):
    task = create_context(resolve_protocol(str(data_directory)), tmp_path).load_task(
        {"data.split": "random"}
    )
    assert len(task.enrolled) + len(task.test) == 3 * 5 * 40
    assert set(task.test.capture) == set(task.enrolled.capture)


def test_an_open_set_task_has_unknown_devices_that_are_not_in_training(data_directory, tmp_path):
    provided = create_context(resolve_protocol(str(data_directory)), tmp_path).load_task(
        open_set=True
    )
    assert set(provided.test.names) - set(provided.enrolled.names) == {"visitor"}
    held_out = create_context(resolve_protocol(str(data_directory / "train")), tmp_path).load_task(
        open_set=True
    )
    assert (len(held_out.enrolled.names), len(held_out.test.names)) == (2, 3)
    counted = dataclasses.replace(PROTOCOLS["simulator"], open_set_counts=(3, 2))
    task = create_context(counted, tmp_path).load_task(open_set=True)
    assert (len(task.enrolled.names), len(task.test.names)) == (3, 5)


def test_every_third_device_is_unknown_unless_the_protocol_has_counts():
    names = [f"device{number:02}" for number in range(1, 31)]
    assert Protocol("", {}).split_devices(names, 0)[1] == [f"device{n:02}" for n in range(3, 31, 3)]
    assert [*map(len, PROTOCOLS["csi2q_wild"].split_devices(names, 0))] == [20, 5]
    with pytest.raises(NotApplicableError):
        Protocol("", {}).split_devices(names[:2], 0)


@pytest.mark.parametrize(
    ("name", "counts", "test_fraction"),
    [("wisig_csi", (45, 5), 60 / 300), ("csi2q_lab", (8, 2), 0.3), ("csi2q_wild", (20, 5), 0.2)],
)
def test_the_papers_data_sets_use_its_protocol(tmp_path, name, counts, test_fraction):
    context = create_context(resolve_protocol(name), tmp_path, "paper")
    config = context.load_config()
    assert (config.data.split, config.data.test_fraction) == ("random", test_fraction)
    assert (config.train.epochs, config.auxiliary.dataset) == (100, "wisig_iq")
    assert context.protocol.open_set_counts == counts
    assert context.cite_paper({context.protocol.counterpart: "1%"}) == "1% (this data)"
    for overrides in context.protocol.inputs.values():
        assert context.load_config(overrides).data.dataset


def test_an_iq_directory_provides_both_iq_and_csi(tmp_path):
    context = create_context(create_iq_protocol(tmp_path), tmp_path)
    assert (context.load_config().data.iq_path, context.load_config().data.estimator) == (
        str(tmp_path),
        "mmse",
    )
    assert context.load_config(context.protocol.inputs["IQ"]).data.estimator == "none"
    assert context.cite_paper({"synthetic": "1%"}) == "1% (other data: synthetic)"


def test_one_report_merges_the_data_sets_and_lists_the_skipped_ones(tmp_path):
    def measure_score(context):
        context.protocol.require_input("raw CSI")
        return Findings("fine.", [Table("t", "T", ["Score"], [[Spread.from_values([0.25, 0.75])]])])

    protocols = [PROTOCOLS["simulator"], PROTOCOLS["csi2q_lab"], Protocol("<i>mine", {})]
    result = run_experiment(
        Experiment("e", "E", measure_score), [create_context(s, tmp_path) for s in protocols]
    )
    assert json.loads((tmp_path / "e" / "results.json").read_text())["t"] == [
        {"Data": "simulator (random split)", "Score": [0.25, 0.75]},
        {"Data": "<i>mine", "Score": [0.25, 0.75]},
    ]
    assert result.summary[-1] == "Not run on csi2q_lab: it does not provide raw CSI."
    page = result.report_path.read_text("utf-8")
    assert "50.0 ± 35.4%" in page and "<i>mine" not in page
    assert (tmp_path / "e/tables/t.csv").read_text().splitlines()[::2] == [
        "Data,Score,Score (SD)",
        f"<i>mine,0.5,{0.125**0.5}",
    ]
    assert r"mine & 50.0 $\pm$ 35.4\% \\" in (tmp_path / "e/tables/t.tex").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--data", "nowhere"], "nowhere: there is no such directory"),
        (["--config.train.epoch=3"], "Did you mean train.epochs?"),
        (["--config.data.path=x"], "Give the data with --data"),
        (["--config.data.test_fraction=0"], "nothing can be scored"),
        (["--config.data.estimator=none"], "contains preambles"),
        (["--config.auxiliary.path=no-iq"], "no-iq"),
        (["--plugin", "no_such_plugin"], "Cannot import the plugin no_such_plugin"),
        (["--sedes", "3"], "--sedes is not an option"),
    ],
)
def test_bad_input_is_rejected_before_any_training(tmp_path, capsys, flags, message):
    assert main(["all", "--quick", "--workdir", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "runs").exists()


def test_spread_selects_a_nested_metric():
    runs = [Run(None, {"windows": {"10": {"far": rate}}}, None) for rate in (0.25, 0)]
    assert spread(runs, "windows", "10", "far").values == (0.25, 0)
    assert str(spread([Run(None, {"far": None}, None)], "far")) == "-"


PLUGIN = """
import flax.linen as nn
import csi2q_jax
from experiments.framework import Findings, experiment

csi2q_jax.register_extractor("experiment_plugin", lambda: nn.Dense(2))

@experiment
def show_extractor(context):
    return Findings(context.load_config().model.extractor, [])
"""


def test_a_plugin_registers_components_and_experiments(
    data_directory, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr(registry, "_EXPERIMENTS", registry.discover_experiments())
    (plugin_path := tmp_path / "experiment_plugin.py").write_text(PLUGIN)
    flags = ["--plugin", str(plugin_path), "--config.model.extractor=experiment_plugin"]
    flags += ["--data", str(data_directory), "--workdir", str(tmp_path)]
    assert main(["show_extractor", *flags]) == 0
    assert "my radios: experiment_plugin" in capsys.readouterr().out
