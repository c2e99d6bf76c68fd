"""Released commands, flags, output files, CSV columns and JSON keys. Additions are allowed."""

import csv
import hashlib
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from csi2q_jax.datasets.simulated import simulated_csi

REPOSITORY_ROOT = Path(__file__).parents[2]

COMMAND_FLAGS = {
    "train": "--config --workdir --settings --distributed",
    "identify": "--window --output --any-receiver",
    "evaluate": "--window --mac-names --json --any-receiver",
    "inspect": "--plot --all",
    "enroll": "--name --remove --mac --output --any-receiver",
    "watch": "--follow --mac-names --every --no-table --any-receiver",
}
MODULE_ARGUMENTS = {
    "csi2q_jax.train": COMMAND_FLAGS["train"],
    "experiments": """
        --workdir --data --iq --scale --quick --seeds --together --config
        paper reduced quick simulator wisig_csi csi2q_wisig csi2q_lab csi2q_wild
        all ablation auxiliary_devices auxiliary_frames auxiliary_weight baselines components
        embeddings enrolment headline impostors learned_transform networks noise open_world
        per_device sensitivity splits stages threshold training_frames windows
    """,
    "experiments.benchmarks": """
        --data --quick all training identification steps kernels scaling readers watching
    """,
}
WORKDIR_ENTRIES = {
    *("model", "model/model.json", "model/weights", "source", "checkpoints", "config.json"),
    *("metrics.json", "report.html", "figures", "tables", "tensorboard"),
}
IDENTIFY_COLUMNS = ["file", "frame", "time", "mac", "device", "best_match", "unknown_score"]
SCORE_KEYS = {
    *("accuracy", "macro_f1", "auroc", "strangers_refused", "enrolled_refused", "enrolled_named"),
    *("open_world_accuracy", "frames", "stranger_frames", "frames_dropped"),
}
PER_DEVICE_KEYS = {"frames", "accuracy", "precision", "f1", "refused"}
RUN_KEYS = {"windows", "per_device", "split", "curves", "seed", "versions"}
WATCH_KEYS = {"time", "mac", "device", "verdict", "score", "frames", "looks_like", "alerts"}

# The model of `tiny_run` enrolls all but the last of these simulated devices.
MAC_ADDRESSES = {f"radio-{index:03}": f"02:00:00:00:01:{index:02x}" for index in range(4)}
FRAMES_PER_CAPTURE = 100


def split_tokens(text):
    return set(re.findall(r"[\w-]+", text))


@pytest.fixture(scope="module")
def model_path(tiny_run):
    return tiny_run.workdir / "model"


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """Writes two two-antenna captures per device, as `<device>/<index>.npz`."""
    directory = tmp_path_factory.mktemp("captures")
    frames = simulated_csi(0, devices=4, places=2, frames=FRAMES_PER_CAPTURE, antennas=2)
    samples = frames.samples.reshape(4, 2, FRAMES_PER_CAPTURE, 2, 52)
    for (device, mac), captures in zip(MAC_ADDRESSES.items(), samples, strict=True):
        (directory / device).mkdir()
        for index, csi in enumerate(captures):
            time = 100 * index + 0.01 * np.arange(len(csi))
            np.savez(directory / device / f"{index}.npz", csi=csi, mac=[mac], time=time)
    return directory


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_released_flags(run_command, command):
    assert split_tokens(COMMAND_FLAGS[command]) <= split_tokens(run_command(command, "--help"))


@pytest.mark.parametrize("module", MODULE_ARGUMENTS)
def test_module_has_released_flags_and_choices(module):
    command = [sys.executable, "-m", module, "--help"]
    help_text = subprocess.check_output(command, cwd=REPOSITORY_ROOT, text=True)
    assert split_tokens(MODULE_ARGUMENTS[module]) <= split_tokens(help_text)


def test_train_writes_released_workdir_entries(run_command, tiny_settings, tmp_path):
    settings = tiny_settings | {"report": True}
    flags = [f"--config.{name}={value}" for name, value in settings.items()]
    run_command("train", "--config", "default", "--workdir", tmp_path, *flags)
    entries = {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*")}
    assert entries >= WORKDIR_ENTRIES


def test_metrics_json_has_released_keys(tiny_run):
    metrics = json.loads((tiny_run.workdir / "metrics.json").read_text())
    assert metrics.keys() >= SCORE_KEYS | RUN_KEYS
    assert metrics["windows"]["10"].keys() >= SCORE_KEYS
    assert metrics["per_device"]["radio-000"].keys() >= PER_DEVICE_KEYS
    for phase in ("source", "calibration", "target"):
        assert metrics["curves"][phase].keys() >= {"step", "loss"}


def test_model_json_has_documented_content(tiny_run, model_path):
    # The docs list the content and not the field names, which belong to the format version.
    header_text = (model_path / "model.json").read_text()
    assert json.loads(header_text)["format_version"] >= 1
    weight_files = [path for path in (model_path / "weights").rglob("*") if path.is_file()]
    assert weight_files
    expected_values = [
        *list(MAC_ADDRESSES)[:3],
        *tiny_run.metrics["versions"].values(),
        *(hashlib.sha256(path.read_bytes()).hexdigest() for path in weight_files),
        tiny_run.metrics["accuracy"],
        "model.channels",
    ]
    assert [value for value in expected_values if json.dumps(value) not in header_text] == []


def test_identify_writes_released_columns(run_command, model_path, data_directory, tmp_path):
    capture_path, output_path = data_directory / "radio-000/0.npz", tmp_path / "predictions.csv"
    arguments = ["identify", model_path, capture_path, "--window", 10, "--any-receiver"]
    run_command(*arguments, "--output", output_path)
    assert output_path.read_text() == run_command(*arguments)
    reader = csv.DictReader(io.StringIO(output_path.read_text()))
    assert reader.fieldnames[: len(IDENTIFY_COLUMNS)] == IDENTIFY_COLUMNS
    rows = list(reader)
    assert [int(row["frame"]) for row in rows] == list(range(0, FRAMES_PER_CAPTURE, 10))
    for row in rows:
        assert (row["file"], row["mac"]) == (str(capture_path), MAC_ADDRESSES["radio-000"])
        assert float(row["time"]) == pytest.approx(0.01 * int(row["frame"]))
        assert row["best_match"] in MAC_ADDRESSES
        assert row["device"] in (row["best_match"], "unknown")
        assert 0 <= float(row["unknown_score"]) <= 1


def test_evaluate_json_has_released_keys(run_command, model_path, data_directory):
    scores = json.loads(run_command("evaluate", model_path, data_directory, "--json"))
    for group in (scores, scores["windows"]["10"], scores["windows"]["100"], scores["one_antenna"]):
        assert group.keys() >= SCORE_KEYS
    assert scores["per_device"]["radio-000"].keys() >= PER_DEVICE_KEYS
    assert scores["stranger_frames"] == 2 * FRAMES_PER_CAPTURE


def test_watch_lines_have_released_keys(run_command, model_path, data_directory, tmp_path):
    mac, mac_names_path = MAC_ADDRESSES["radio-000"], tmp_path / "macs.csv"
    mac_names_path.write_text(f"mac,name\n{mac},radio-000\n")
    flags = ["--mac-names", mac_names_path, "--every", 30, "--no-table"]
    output = run_command("watch", model_path, data_directory / "radio-000/0.npz", *flags)
    events = [json.loads(line) for line in output.splitlines()]
    for event in events:
        assert event.keys() >= WATCH_KEYS
        assert (event["mac"], event["device"]) == (mac, "radio-000")
        assert event["verdict"] in ("genuine", "impostor", "unknown")
    assert events[-1]["frames"] == FRAMES_PER_CAPTURE


def test_enroll_adds_and_removes_a_device(run_command, model_path, data_directory, tmp_path):
    mac, enrolled_path = MAC_ADDRESSES["radio-003"], tmp_path / "enrolled"
    arguments = ["--name", "laptop", data_directory / "radio-003", "--mac", mac]
    run_command("enroll", model_path, *arguments, "--output", enrolled_path)
    assert mac in run_command("inspect", enrolled_path)
    run_command("enroll", enrolled_path, "--remove", "laptop", "--output", tmp_path / "removed.zip")
    assert mac not in run_command("inspect", tmp_path / "removed.zip")


def test_inspect_describes_and_plots_a_capture(run_command, data_directory, tmp_path):
    capture_path, plot_path = data_directory / "radio-001/0.npz", tmp_path / "subcarriers.png"
    output = run_command("inspect", capture_path, "--all", "--plot", plot_path)
    assert MAC_ADDRESSES["radio-001"] in output
    assert plot_path.read_bytes().startswith(b"\x89PNG")
