import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from csi2q_jax.cli import main
from csi2q_jax.datasets.simulated import simulated_csi
from experiments.benchmarks.capture_files.builders import nexmon_bytes
from tests.files import read_files

NAMES = ["=cmd()", "[red]灯\x1b[2J", "lamp, old", "visitor"]
CELLS = ["'=cmd()", "[red]灯\\x1b[2J", "lamp, old"]
MACS = [f"02:00:00:00:00:0{number}" for number in range(4)]


def format_flags(settings):
    """Omits the simulator's settings, which have no effect on captures."""
    return [f"--config.{k}={v}" for k, v in settings.items() if not k.startswith("simulator.")]


@pytest.fixture(scope="module")
def project(tmp_path_factory, tiny_settings):
    """Nexmon captures of simulated devices, and a model that was moved out of its workdir."""
    root = tmp_path_factory.mktemp("project")
    csi = simulated_csi(0, devices=4, places=8, frames=20).samples.reshape(4, 8, 20, 1, 52)
    for device, location in np.ndindex(4, 8):
        directory = root / ("test" if location > 5 or device == 3 else "train") / NAMES[device]
        directory.mkdir(parents=True, exist_ok=True)
        scaled = csi[device, location] * 2000 / np.abs(csi[device, location]).max()
        (directory / f"{location}.pcap").write_bytes(nexmon_bytes(scaled, MACS[device]))
    flags = format_flags(tiny_settings)
    flags += ["--config.data.path", str(root / "train"), f"--config.data.test_path={root}/test"]
    assert main(["train", "--workdir", str(root / "run"), *flags]) == 0
    shutil.move(root / "run" / "model", root / "model")
    return root


def run_command(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def test_identify_reproduces_the_accuracy_of_the_run(project, capsys):
    files = sorted(project.glob("test/*/*.pcap"))
    text = run_command(capsys, "identify", project / "model", *files)
    assert text.startswith("file,frame,time,mac,device,best_match,unknown_score\n")
    assert "\x1b" not in text
    rows = [row for row in csv.DictReader(io.StringIO(text)) if row["mac"] != MACS[3]]
    is_correct = [row["best_match"] == CELLS[MACS.index(row["mac"])] for row in rows]
    assert (
        np.mean(is_correct)
        == json.loads((project / "run/metrics.json").read_text())["accuracy"]
        > 0.5
    )


def test_identify_writes_windows_to_a_file(project, tmp_path, capsys):
    capture, output = project / "test/visitor/0.pcap", tmp_path / "out.csv"
    for _ in range(2):
        run_command(
            capsys, "identify", project / "model", capture, "--window", 8, "--output", output
        )
    rows = list(csv.DictReader(output.read_text().splitlines()))
    assert [(row["file"], row["frame"]) for row in rows] == [
        (str(capture), f"{n}") for n in (0, 8, 16)
    ]


def test_identify_overwrites_no_capture_and_leaves_no_partial_file(project, tmp_path, capsys):
    capture = shutil.copy(project / "test/visitor/0.pcap", tmp_path)
    (tmp_path / "bad.pcap").write_text("not a capture")
    before = read_files(tmp_path)
    command = ["identify", str(project / "model"), capture]
    assert main([*command, "--output", capture]) == 2
    assert main([*command, f"{tmp_path}/bad.pcap", "--output", f"{tmp_path}/out.csv"]) == 2
    assert "bad.pcap: not a CSI capture" in capsys.readouterr().err
    assert read_files(tmp_path) == before


def test_evaluate_reproduces_the_metrics_of_the_run(project, capsys):
    scores = json.loads(
        run_command(capsys, "evaluate", project / "model", project / "test", "--json")
    )
    assert scores.items() <= json.loads((project / "run/metrics.json").read_text()).items()
    table = run_command(capsys, "evaluate", project / "model", project / "test")
    assert CELLS[1] in table
    assert "visitor (unknown)" in table
    low, high = scores["intervals"]["auroc"]
    assert f"{scores['auroc']:.3f} [{low:.3f}, {high:.3f}]" in table


def test_evaluate_writes_a_report_and_overwrites_none(project, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("csi2q_jax.reporting.report._render_figure", lambda figure: (b"", b""))
    command = ["evaluate", project / "model", project / "test", "--report", tmp_path]
    scores = json.loads(run_command(capsys, *command, "--json", "--false-acceptance-rate", 0.05))
    assert json.loads((tmp_path / "metrics.json").read_bytes()) == scores
    assert rf"TAR at 5\% FAR & {100 * scores['tar_at_far_0.05']:.1f}" in (
        tmp_path / "tables/scores.tex"
    ).read_text("utf-8")
    assert (tmp_path / "figures/det.pdf").exists()
    before = read_files(tmp_path)
    assert main([*map(str, command)]) == 2
    assert "already exists" in capsys.readouterr().err and read_files(tmp_path) == before


def test_unlabeled_captures_are_labeled_by_mac(project, tiny_settings, tmp_path, capsys):
    (tmp_path / "captures").mkdir()
    for number, file in enumerate(project.glob("t*/*/*.pcap")):
        if file.parent.name != "visitor" or file.stem == "0":
            shutil.copy(file, tmp_path / "captures" / f"{number}.pcap")
    (tmp_path / "names.csv").write_text(f"mac,name\n{MACS[0]},door\n")
    settings = tiny_settings | {
        "data.path": tmp_path / "captures",
        "data.mac_names": tmp_path / "names.csv",
        "data.min_frames": 50,
    }
    flags = format_flags(settings)
    run_command(capsys, "train", "--workdir", tmp_path / "run", *flags)
    header = json.loads((tmp_path / "run/model/model.json").read_text())
    assert header["devices"] == [MACS[1], MACS[2], "door"]
    assert header["card"]["macs"][MACS[0]] == "door"
    assert str(tmp_path) not in json.dumps(header)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train"], "--workdir"),
        (["train", "--config.train.epochs=-1"], "train.epochs must be"),
        (["train", "--epochs=1"], "--epochs is not an option"),
        (["train", "--config", "papr"], "no such config"),
        (["identify", "nowhere", __file__], "nowhere: there is no such model"),
        (["identify", "nowhere", "lost.pcap"], "lost.pcap: there is no such file"),
    ],
)
def test_usage_errors_print_one_line(arguments, message, capsys):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_help_does_not_import_jax():
    script = "import sys; sys.modules['jax'] = None; from csi2q_jax.cli import main; main(['-h'])"
    assert b"identify" in subprocess.check_output([sys.executable, "-c", script])
