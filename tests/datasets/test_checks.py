"""Checks of data directories, on synthetic captures with known fingerprints."""

import dataclasses
import json
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest

from csi2q_jax import InputError, load_config, load_folder
from csi2q_jax.cli import main
from csi2q_jax.datasets.check_report import check_directory
from csi2q_jax.datasets.checks.confounding import find_confounders
from csi2q_jax.datasets.checks.fingerprints import estimate_fingerprints
from csi2q_jax.datasets.checks.names import normalize_device_name
from csi2q_jax.datasets.directory import load_directories
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.training.data import load_task

DEVICES = ("door", "lamp", "plug", "phone")
MACS = {name: f"00:11:22:33:4{index}:00" for index, name in enumerate((*DEVICES, "neighbor"))}
FRAME_COUNT = 30


def make_rng(text):
    return np.random.default_rng(zlib.crc32(text.encode()))


def draw_gaussians(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def make_fingerprint(transmitter):
    return 0.02 * draw_gaussians(make_rng(transmitter), 52)


def simulate_csi(transmitter, location):
    rng = make_rng(location)
    taps = (draw_gaussians(rng, 3) + 0.1 * draw_gaussians(rng, FRAME_COUNT, 3)) * [0.1, 0.1, 0.05]
    response = 1 + taps @ np.exp(-2j * np.pi * np.outer([0.5, 1, 2], SUBCARRIERS) / 64)
    timing = np.exp(1j * np.outer(rng.uniform(-0.4, 0, FRAME_COUNT), SUBCARRIERS))
    noise = 0.01 * draw_gaussians(rng, FRAME_COUNT, 52)
    return ((response * (1 + make_fingerprint(transmitter)) + noise) * timing)[:, None]


def write_capture(root, name, transmitter, mac=None, day=0):
    """Writes `root/name.npz`. `mac` defaults to the transmitter's; "" omits it."""
    path = root / f"{name}.npz"
    path.parent.mkdir(parents=True, exist_ok=True)
    mac = MACS[transmitter] if mac is None else mac
    columns = {"mac": np.full(FRAME_COUNT, mac)} if mac else {}
    time = 1.7e9 + 86400 * day + np.arange(FRAME_COUNT)
    np.savez(path, csi=simulate_csi(transmitter, root.name + name), time=time, **columns)
    return str(path)


def write_directory(root, pattern="{device}/day{day}", mac=None):
    for device in DEVICES:
        for day in range(3):
            word = ("alpha", "beta", "gamma")[day]
            write_capture(root, pattern.format(device=device, day=day, word=word), device, mac, day)
    return root


def list_errors(root, mac_names=None):
    return [p for p in check_directory(root, mac_names).problems if p.severity == "error"]


def test_fingerprint_differences_recover_the_simulated_ones():
    captures = [simulate_csi(name, f"{name}{index}") for index in range(4) for name in DEVICES]
    estimates = estimate_fingerprints(captures).estimates
    actual = np.diff(estimates[0] - estimates[1], 2)
    expected = np.diff(make_fingerprint("door") - make_fingerprint("lamp"), 2)
    assert np.vdot(actual, expected).real > 0.8 * np.linalg.norm(actual) * np.linalg.norm(expected)


@pytest.mark.parametrize("mac", [None, "", "00:16:ea:12:34:56", "00:aa:bb:cc:dd:ee"])
@pytest.mark.parametrize(
    "pattern", ["{device}/day{day}", "{device}/day{day}/a", "{device}/{word}/a"]
)
def test_correct_directories_pass_with_own_shared_or_no_addresses(tmp_path, pattern, mac):
    frames, warnings = load_folder(write_directory(tmp_path, pattern, mac))
    assert frames.names == tuple(sorted(DEVICES))
    assert ["share the address" in warning for warning in warnings] == [True] * bool(mac)


@pytest.mark.parametrize("name", ["unknown", "unusable"])
def test_a_reserved_name_is_an_error_only_in_training_data(tmp_path, name):
    write_directory(tmp_path / "train")
    write_capture(write_directory(tmp_path / "test"), f"{name}/a", "neighbor")
    assert list_errors(tmp_path) == list_errors(tmp_path / "test") == []
    (tmp_path / "test" / name).rename(tmp_path / "train" / name)
    for root in tmp_path, tmp_path / "train":
        assert [problem.code for problem in list_errors(root)] == ["reserved-name"]


def test_a_phone_may_use_a_new_address_every_day(tmp_path):
    for day in range(3):
        write_capture(tmp_path / "one", f"phone/day{day}/a", "phone", f"da:00:00:00:0{day}:00")
        write_capture(tmp_path / "all", f"phone/new{day}", "phone", f"da:00:00:00:0{day}:00")
    assert [p.code for p in check_directory(tmp_path / "one").problems] == ["single-device"]
    assert check_directory(write_directory(tmp_path / "all")).problems == []


@pytest.mark.parametrize(
    ("transmitter", "mac", "code", "entry"),
    [
        ("plug", None, "shared-mac", MACS["plug"].upper()),
        ("neighbor", None, "mislabeled-capture", MACS["neighbor"]),
        ("neighbor", "da:00:00:00:00:01", "mislabeled-capture", "da-00-00-00-00-01"),
        ("plug", "", "mislabeled-capture", "hall\\extra.npz"),
    ],
)
def test_a_misfiled_capture_is_an_error_until_verified(tmp_path, transmitter, mac, code, entry):
    file = write_capture(write_directory(tmp_path), "lamp/hall/extra", transmitter, mac)
    assert [(error.code, error.files[0]) for error in list_errors(tmp_path)] == [(code, file)]
    with pytest.raises(InputError, match=r"extra\.npz.*verified\.txt"):
        load_folder(tmp_path)
    (tmp_path / "lamp/verified.txt").write_text(f"\ufeff# checked\r\n\r\n {entry}\r\n")
    assert file in load_folder(tmp_path)[0].capture


def test_a_second_burned_in_address_with_the_same_fingerprint_is_a_warning(tmp_path):
    write_capture(write_directory(tmp_path), "lamp/extra", "lamp", MACS["neighbor"])
    (problem,) = check_directory(tmp_path).problems
    assert (problem.severity, problem.code) == ("warning", "mislabeled-capture")


def test_one_device_under_two_names_is_an_error_also_across_splits(tmp_path):
    train, test = write_directory(tmp_path / "train"), tmp_path / "test"
    write_capture(test, "light/a", "lamp")
    with pytest.raises(InputError, match=r"light.*lamp|lamp.*light"):
        load_directories([train, test])
    for directory in train / "lamp", test / "light":
        (directory / "verified.txt").write_text(MACS["lamp"])
    assert list_errors(tmp_path) == []


def test_mac_names_contradicting_a_directory_are_an_error(tmp_path):
    (error,) = list_errors(write_directory(tmp_path), {MACS["lamp"]: "heater"})
    assert (error.code, len(error.files)) == ("shared-mac", 3)


def test_a_directory_of_unknown_devices_may_mix_transmitters(tmp_path):
    write_capture(write_directory(tmp_path), "strangers/a", "neighbor")
    write_capture(tmp_path, "strangers/b", "visitor", "00:99:00:00:00:00")
    assert list_errors(tmp_path) == []


@pytest.mark.parametrize(
    ("pattern", "mac"),
    [
        ("day{day}/{device}/a", None),
        ("day{day}/{device}", None),
        ("{word}/{device}/a", None),
        ("{word}/{device}", None),
        ("captures/{device}/day{day}", None),
        ("site/{word}/{device}/a", None),
        ("2024-05-1{day}/{device}/a", ""),
        ("room{day}/{device}/a", "00:16:ea:12:34:56"),
        ("{word}/{device}/a", ""),
    ],
)
def test_other_first_levels_are_not_taken_for_devices(tmp_path, pattern, mac):
    write_directory(tmp_path, pattern, mac)
    assert [error.code for error in list_errors(tmp_path)] == ["misordered-levels"]


def test_devices_named_like_days_can_be_verified(tmp_path):
    write_capture(tmp_path, "friday/a", "lamp", "")
    write_capture(tmp_path, "monday/a", "plug", "")
    assert len(list_errors(tmp_path)) == 1
    for name in "friday", "monday":
        (tmp_path / name / "verified.txt").touch()
    assert load_folder(tmp_path)[0].names == ("friday", "monday")


@pytest.mark.parametrize(
    "names", [("train/lamp/a", "val/lamp/a"), ("Training/a", "test_set/a"), ("train/lamp/a",)]
)
def test_splits_are_not_taken_for_devices(tmp_path, names):
    for name in names:
        write_capture(tmp_path, name, "lamp")
    with pytest.raises(InputError, match=r"would be taken for devices\. Give one split"):
        load_folder(tmp_path)


def test_one_device_may_be_named_test(tmp_path):
    write_capture(write_directory(tmp_path), "test/a", "neighbor")
    assert "test" in load_folder(tmp_path)[0].names


@pytest.mark.parametrize(
    "variant", ["CAFÉ 1", "café1", "café_1", "cafe\u0301 1", "café\xa01", "café \uff11", "café 1 "]
)
def test_variant_spellings_conflict_between_splits_and_with_mac_names(tmp_path, variant):
    write_capture(tmp_path / "train", "café 1/a", "lamp")
    write_capture(tmp_path / "test", f"{variant}/a", "lamp")
    assert [error.code for error in list_errors(tmp_path)] == ["name-conflict"]
    errors = list_errors(tmp_path / "train", {MACS["lamp"]: variant})
    assert [error.code for error in errors] == ["name-conflict"]


def test_training_checks_its_two_directories_against_each_other(tmp_path):
    write_directory(tmp_path / "train")
    write_capture(tmp_path / "test", "Lamp/a", "lamp")
    paths = {"data.path": tmp_path / "train", "data.test_path": tmp_path / "test"}
    with pytest.raises(InputError, match="differ only in"):
        load_task(load_config("fast", paths))
    with pytest.raises(InputError, match="differ only in"):
        load_task(load_config("fast"), *(load_folder(path)[0] for path in paths.values()))


def test_different_names_do_not_conflict():
    names = ["1-11", "11-1", "111", "cafe", "café", "lamp", "lamp2"]
    assert len(set(map(normalize_device_name, names))) == len(names)


@pytest.mark.parametrize(
    ("field", "values", "expected"),
    [
        ("frequency_mhz", [2412, 2412, 2437, 2437, 2462, 2462], "channel alone.*100%"),
        ("frequency_mhz", [2412, 2437, 2412, 2437, 2412, 2437], None),
        ("frequency_mhz", [2412, 2412, np.nan, np.nan, 2412, 2412], None),
        ("phy_format", ["HT", "HT", "HT", "HT", "legacy", "legacy"], "PHY format.*singles out c"),
        ("receive_chain", list("AABBAA"), "receiver alone.*67%"),
        ("capture", ["a/rx1", "a/x-rx1", "b/rx2", "b/x-rx2", "c/RX3", "c/x_rx3"], "receiver.*100%"),
        ("capture", ["a/rx1", "a/rx2", "b/rx1", "b/rx2", "c/rx1", "c/rx2"], None),
    ],
)
def test_confounders_are_warnings(field, values, expected):
    frames = make_frames(np.ones((6, 1, 52)), list("aabbcc"), list("uvwxyz"), "test")
    problems = find_confounders(dataclasses.replace(frames, **{field: np.array(values)}), [1] * 6)
    assert [problem.severity for problem in problems] == ["warning"] * bool(expected)
    assert all(re.search(expected, problem.message) for problem in problems)


def test_the_command_reports_every_problem_as_json(tmp_path, capsys):
    write_capture(write_directory(tmp_path), "lamp/extra", "plug")
    write_capture(tmp_path, "Door/a", "door")
    (tmp_path / "phone/copy.npz").write_bytes((tmp_path / "phone/day0.npz").read_bytes())
    (tmp_path / "plug/broken.npz").write_bytes(b"PK\3\4 truncated")
    (tmp_path / "plug/verified.txt").write_text("missing.npz")
    assert main(["check", str(tmp_path), "--json"]) == 2
    report = json.loads(capsys.readouterr().out)
    assert not report["ok"]
    assert {problem["code"] for problem in report["problems"]} == {
        "duplicate-capture",
        "invalid-verified-file",
        "name-conflict",
        "shared-mac",
        "unusable-capture",
    }
    plug = next(device for device in report["devices"] if device["name"] == "plug")
    assert (plug["captures"], plug["frames"], plug["macs"]) == (3, 90, [MACS["plug"]])
    assert plug["days"] == ["2023-11-14", "2023-11-15", "2023-11-16"]


def test_the_command_checks_train_and_test_together_without_jax(tmp_path):
    write_directory(tmp_path / "train")
    write_capture(tmp_path / "test", "lamp/a", "lamp")
    write_capture(tmp_path / "test", "\x1b[31mnew/a", "neighbor")
    program = "import sys; from csi2q_jax.cli import main; sys.exit(main() or 'jax' in sys.modules)"
    command = [sys.executable, "-c", program, "check", tmp_path]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    assert "For door, phone, plug: test captures." in output
    assert "\\x1b[31mnew" in output
    write_capture(tmp_path / "val", "lamp/a", "lamp")
    assert [error.code for error in list_errors(tmp_path)] == ["split-directories"]
