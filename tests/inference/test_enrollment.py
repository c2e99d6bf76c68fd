import numpy as np
import pytest

from csi2q_jax import Fingerprinter, InputError, calibrate, enrol, remove_device
from csi2q_jax.cli import main
from csi2q_jax.datasets.verified import VerifiedEntries
from experiments.benchmarks.capture_files.builders import write_nexmon
from tests.files import read_files
from tests.simulated_site import (
    ENROLLED_COUNT,
    get_mac,
    make_capture,
    replace_thresholds,
    watch_captures,
)


def get_two_captures(site, device, mac=None):
    return [site.get_capture(device, [location], mac) for location in (0, 1)]


def compute_match_rate(model, capture, name):
    return np.mean(model.identify(capture, window=10).device == name)


def get_last_verdict(model, capture):
    return watch_captures(model, capture)[-1].verdict


@pytest.fixture(scope="module")
def strict_model(site):
    """Device 4 resembles radio2, and is among the false acceptances of the default rate."""
    return calibrate(site.model, false_acceptance_rate=0.01)


def test_enrolled_device_is_identified_at_new_locations_and_other_predictions_hold(
    site, strict_model
):
    model, frames, confused_with, notes = enrol(strict_model, "new", get_two_captures(site, 4))
    assert (frames, confused_with, notes) == (60, [], [])
    assert compute_match_rate(strict_model, site.get_capture(4), "unknown") > 0.9
    assert compute_match_rate(model, site.get_capture(4), "new") > 0.9
    assert compute_match_rate(model, site.get_capture(5), "unknown") > 0.9
    for device in range(ENROLLED_COUNT):
        before, after = (m.identify(site.get_capture(device)) for m in (strict_model, model))
        assert np.mean(before.best_match == after.best_match) > 0.99
        # The new device is a competitor, which raises the scores of a similar one.
        assert np.mean(before.device == after.device) > 0.9
    assert get_last_verdict(model, site.get_capture(4)) == "genuine"
    assert get_last_verdict(model, site.get_capture(5, mac=get_mac(4))) == "impostor"
    assert "new" not in strict_model.devices and get_mac(4) not in strict_model.card.macs


def test_confusable_device_is_reported_and_does_not_take_over_a_mac(site):
    captures = [site.get_capture(1, [location]) for location in (8, 9)]
    with pytest.raises(InputError, match=r"Capture 1, Capture 2: sent by .* address of radio1"):
        enrol(site.model, "clone", captures)
    verified = VerifiedEntries(macs=frozenset([get_mac(1)]))
    model, _, confused_with, notes = enrol(site.model, "clone", captures, verified=verified)
    assert confused_with == ["radio1"] and "clone is confusable with radio1" in notes[-1]
    assert model.card.macs == site.model.card.macs
    assert enrol(site.model, "clone", captures, [get_mac(1)]).model.card.macs[get_mac(1)] == "clone"


def test_device_that_the_operating_point_rejects_is_not_confusable(site):
    strict = replace_thresholds(site.model, 0)
    assert compute_match_rate(strict, site.get_capture(1), "unknown") == 1
    assert enrol(strict, "clone", [site.get_capture(1, mac=get_mac(9))]).confused_with == []


def test_refreshing_replaces_the_fingerprint(site, strict_model):
    model, _, confused_with, _ = enrol(
        strict_model, "radio0", get_two_captures(site, 4, get_mac(0))
    )
    assert sorted(model.devices) == list(site.model.devices) and not confused_with
    assert compute_match_rate(model, site.get_capture(4), "radio0") > 0.9
    assert get_last_verdict(model, site.get_capture(0)) == "impostor"
    assert compute_match_rate(model, site.get_capture(2), "radio2") == compute_match_rate(
        strict_model, site.get_capture(2), "radio2"
    )
    assert not enrol(site.model, "radio0", get_two_captures(site, 0)).notes


@pytest.mark.parametrize(
    ("mac", "macs", "cause"),
    [
        (get_mac(1), [], "the address of radio1"),
        (get_mac(1), [get_mac(1)], "identifies the transmitter as radio1"),
        (get_mac(9), [], "identifies the transmitter as radio1"),
        ("", [], "identifies the transmitter as radio1"),
    ],
)
def test_refreshing_with_another_enrolled_device_is_an_error(site, mac, macs, cause):
    captures = {"wrong.pcap": site.get_capture(1, mac=mac)}
    if not macs:
        captures["right.pcap"] = site.get_capture(0)
    with pytest.raises(InputError, match=rf"^wrong\.pcap: .*{cause}"):
        enrol(site.model, "radio0", captures, macs)
    reduced, given_macs = remove_device(site.model, "radio0"), [get_mac(0), mac or get_mac(0)]
    assert enrol(reduced, "radio0", captures, given_macs).confused_with == ["radio1"]


def test_a_changed_address_refreshes_and_replaced_hardware_needs_its_address(site):
    for mac in get_mac(9), "00:11:22:33:44:55":
        model = enrol(site.model, "radio0", get_two_captures(site, 0, mac)).model
        assert model.card.macs[mac] == "radio0"
    replacement = get_two_captures(site, 4, "00:11:22:33:44:55")
    with pytest.raises(InputError, match=r"neither the address.*--mac 00:11:22:33:44:55"):
        enrol(site.model, "radio0", replacement)
    model = enrol(site.model, "radio0", replacement, ["00:11:22:33:44:55"]).model
    assert compute_match_rate(model, site.get_capture(4), "radio0") > 0.9


def test_enroll_command_reads_verified_addresses(site, tmp_path):
    capture = site.write_capture(tmp_path / "spoofer/a.pcap", 4, mac=get_mac(1))
    command = ["enroll", str(site.model_path), "--name", "spoofer", str(capture), "--output"]
    assert main([*command, str(tmp_path / "new")]) == 2
    (tmp_path / "spoofer/verified.txt").write_text(get_mac(1))
    assert main([*command, str(tmp_path / "new")]) == 0
    assert Fingerprinter.load(tmp_path / "new").card.macs[get_mac(1)] == "radio1"


def test_removed_device_is_unknown(site):
    model = remove_device(site.model, "radio1")
    assert compute_match_rate(model, site.get_capture(1), "unknown") > 0.9
    assert get_last_verdict(model, site.get_capture(1)) == "unknown"
    for device in (0, 2, 3):
        assert set(model.identify(site.get_capture(device), 10).best_match) == {f"radio{device}"}
    assert "scores" in site.model.card.about and "scores" not in model.card.about


def test_last_device_cannot_be_removed(site):
    model = enrol(site.model, "new", get_two_captures(site, 4)).model
    for name in site.model.devices:
        model = remove_device(model, name)
    model = enrol(model, "new", get_two_captures(site, 4)).model
    assert compute_match_rate(model, site.get_capture(4), "new") > 0.9
    assert get_last_verdict(model, site.get_capture(4)) == "genuine"
    with pytest.raises(InputError, match="only device"):
        remove_device(model, "new")


def test_single_capture_with_more_antennas_and_no_mac_enrolls_with_warnings(site):
    csi = np.concatenate([site.get_csi(4, [0]), site.get_csi(4, [1])], axis=1)
    model, _, _, notes = enrol(site.model, "new", [make_capture(csi, "")])
    assert compute_match_rate(model, site.get_capture(4), "new") > 0.9
    assert "no MAC address" in notes[0] and "One capture" in notes[1]


def test_openmax_scorer_supports_enrollment(site, logit_model):
    model = enrol(logit_model, "new", get_two_captures(site, 4)).model
    assert np.mean(model.identify(site.get_capture(4), 10).best_match == "new") > 0.9


def test_invalid_enrollments_are_rejected(site):
    valid, csi = get_two_captures(site, 4), site.get_csi(4)
    mixed = make_capture(csi, np.resize([get_mac(4), get_mac(5)], len(csi)))
    two_radios = [site.get_capture(4 + i, mac=f"00:00:00:00:0{i}:00") for i in (0, 1)]
    for cause, name, captures, macs in (
        ("cannot be a device's name", "unknown", valid, []),
        ("differ only in", "Radio 1", valid, []),
        ("sent by 00:00:00:00:01:00", "new", two_radios, []),
        ("one or more captures", "new", [], []),
        ("19 usable frames", "new", [make_capture(csi[:19], get_mac(4))], []),
        ("comes from ESP32", "new", [make_capture(csi, get_mac(4), receiver="ESP32")], []),
        ("identical frames", "new", [valid[0], valid[0]], []),
        ("with --mac", "new", [mixed], []),
        ("holds no frame from", "new", valid, [get_mac(9)]),
    ):
        with pytest.raises(InputError, match=cause):
            enrol(site.model, name, captures, macs)


def test_enroll_command_writes_a_new_model_and_does_not_modify_the_input(site, tmp_path, capsys):
    def run_enroll(*arguments):
        status = main(["enroll", *map(str, arguments)])
        return status, "".join(capsys.readouterr())

    before, new = read_files(site.model_path), tmp_path / "new.zip"
    desk = site.write_capture(tmp_path / "desk.pcap", 4, [0])
    mixed = np.concatenate([site.get_csi(4, [1]), site.get_csi(5)])
    write_nexmon(tmp_path / "more/hall.pcap", mixed, [get_mac(4)] * 30 + [get_mac(5)] * 240)
    arguments = (
        site.model_path,
        "--name",
        "tablet\x1b",
        desk,
        tmp_path / "more",
        "--mac",
        "020000-000004",
    )
    status, text = run_enroll(*arguments, "--output", new)
    assert status == 0 and text.startswith("Enrolled tablet\\x1b from 60 frames in 2 captures.")
    assert compute_match_rate(Fingerprinter.load(new), site.get_capture(4), "tablet\x1b") > 0.9
    for output, cause in (
        (new, "exists"),
        (site.model_path, "exists"),
        (site.model_path / "a", "inside"),
    ):
        status, text = run_enroll(*arguments, "--output", output)
        assert status == 2 and cause in text
    assert read_files(site.model_path) == before

    assert run_enroll(new, "--remove", "toaster", "--output", tmp_path / "less")[0] == 2
    assert run_enroll(new, "--name", "toaster", "--output", tmp_path / "less")[0] == 2
    assert run_enroll(new, "--remove", "radio0", "--output", tmp_path / "less")[0] == 0
    assert main(["inspect", str(tmp_path / "less")]) == 0
    text = capsys.readouterr().out
    assert "removed radio0" in text and get_mac(4) in text and get_mac(0) not in text
    assert "Closed-set accuracy" not in text and "\x1b" not in text
