import dataclasses
import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from csi2q_jax import Fingerprinter, InputError, enrol
from csi2q_jax.cli import main
from csi2q_jax.datasets.frames import label_capture
from csi2q_jax.inference.refresh import update_template
from csi2q_jax.inference.transmitters import group_transmitters
from csi2q_jax.watching.drift import compute_template_ids
from csi2q_jax.watching.maintenance import refresh_device
from tests.simulated_site import get_mac, make_capture, watch_captures

MAC, LOCATION_PAIRS = get_mac(0), [(8, 9), (10, 11), (12, 13), (14, 15)]


def get_means(model):
    return np.asarray(model.open_set.scorer["means"])


def make_captures(site, device, fraction=0.0):
    """Four captures under `MAC`, which have drifted by `fraction` of a fixed gain pattern."""
    gains = np.complex64(1 + 0.02 * fraction * np.random.default_rng(0).normal(size=52))
    return [make_capture(site.get_csi(device, x) * gains, MAC) for x in LOCATION_PAIRS]


def label_frames(capture, name):
    return label_capture(capture, np.full(len(capture), name), "capture")


def test_refresh_lowers_later_scores_and_changes_one_template(site):
    *earlier, later = make_captures(site, 0, 0.1)
    original = get_means(site.model).copy()
    result = refresh_device(site.model, "radio0", earlier)
    before, after = (watch_captures(x, later)[-1].score for x in (site.model, result.model))
    assert after < 0.9 * before and (result.frames, result.notes) == (180, [])
    np.testing.assert_array_equal(get_means(site.model), original)
    np.testing.assert_array_equal(get_means(result.model)[1:], original[1:])
    ids = [compute_template_ids(x) for x in (site.model, result.model)]
    assert [name for name in ids[0] if ids[0][name] != ids[1][name]] == ["radio0"]
    replaced = get_means(enrol(site.model, "radio0", earlier).model)[-1]
    step, full_step = get_means(result.model)[0] - original[0], replaced - original[0]
    # Three captures move the dimensions that they measure precisely by half the distance.
    is_precise = site.model.open_set.scorer["noise_variances"] < 1
    assert np.median((step / full_step)[is_precise]) == pytest.approx(0.5, abs=0.05)


def test_total_distance_accumulates_until_enrollment(site):
    captures = make_captures(site, 0, 0.1)
    first = refresh_device(site.model, "radio0", captures[:2])
    with pytest.raises(InputError, match="already used"):
        refresh_device(first.model, "radio0", captures[:2])
    second = refresh_device(first.model, "radio0", captures)
    assert second.frames == 120 and "Ignored 2 of the captures" in second.notes[0]
    state, change = site.model.open_set.scorer, get_means(second.model) - get_means(site.model)
    variances = 1 + state["noise_variances"] / (100 * state["constants"]["low_information"])
    expected = np.sqrt(np.sum(change[0] ** 2 / variances))
    assert second.total_distance == pytest.approx(expected, rel=1e-3)
    assert first.distance == first.total_distance < second.total_distance
    assert enrol(second.model, "radio0", captures).model.card.about["refresh_offsets"] == {}


def test_impostor_does_not_move_the_template(site):
    genuine, spoofed = make_captures(site, 0)[:1], [make_captures(site, x)[0] for x in (1, 4)]
    mixed = make_captures(site, 0)[2]
    mixed.csi[3::4] = spoofed[1].csi[3::4]
    with pytest.raises(InputError, match=r"0 of 3 windows .* raise an alert"):
        refresh_device(site.model, "radio0", [*spoofed, mixed])
    expected = refresh_device(site.model, "radio0", genuine)
    actual = refresh_device(site.model, "radio0", [*genuine, *spoofed, mixed])
    np.testing.assert_array_equal(get_means(actual.model), get_means(expected.model))
    assert "raise an alert" in actual.notes[0]
    with pytest.raises(InputError, match="already used"):
        refresh_device(actual.model, "radio0", spoofed)


def test_minority_of_verified_windows_is_refused(site):
    open_set = site.model.open_set
    open_set = open_set._replace(impostor_thresholds=open_set.impostor_thresholds + 100)
    model = dataclasses.replace(
        site.model, open_set=open_set._replace(mixture_threshold=np.float32(100))
    )
    captures = [make_captures(site, 0)[0], *make_captures(site, 4)[:2]]
    assert refresh_device(model, "radio0", captures[:2]).frames == 60
    with pytest.raises(InputError, match="1 of 3 windows are verified"):
        refresh_device(model, "radio0", captures)


def test_other_addresses_need_to_be_named(site):
    capture = site.get_capture(0, mac=get_mac(9))
    with pytest.raises(InputError, match="no frame is from an address of radio0"):
        refresh_device(site.model, "radio0", capture)
    result = refresh_device(site.model, "radio0", capture, [get_mac(9).upper()])
    assert result.model.card.macs == site.model.card.macs
    assert refresh_device(site.model, "radio0", site.get_capture(0, mac="")).frames == 240


def test_confusable_results_are_reported(site):
    frames = label_frames(site.get_capture(1), "radio0")
    model = site.model
    for _ in range(3):
        result = update_template(model, 3 * group_transmitters(model, frames), frames, frames[:0])
        model = result.model
    assert result.nearest_device == "radio1"
    assert any("radio0 has moved toward radio1" in note for note in result.notes)
    assert "radio0 is confusable with radio1" in result.notes[-1]

    model, frames, notes = site.model, label_frames(site.get_capture(4), "radio0"), []
    for _ in range(4):
        result = update_template(model, 3 * group_transmitters(model, frames), frames, frames)
        model, notes = result.model, notes + result.notes
    assert any(f"confusable with the transmitter {get_mac(4)}" in note for note in notes)


def test_format_1_model_is_refused():
    model = Fingerprinter.load(Path(__file__).parents[1] / "compatibility/format-1/model.zip")
    with pytest.raises(InputError, match=r"needs the scorer 'fingerprint'.*csi2q enroll"):
        refresh_device(model, model.devices[0], [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "Give --state"),
        (["a.pcap", "--source", "a"], "--source selects"),
        (["--state", "missing"], "no such directory"),
        (["--state", "."], "holds no verified frames of radio0"),
        (["--state", ".", "--name", "other"], "other is not enrolled"),
    ],
)
def test_command_refuses_bad_arguments(site, tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["refresh", str(site.model_path), "--name=radio0", "--output=new", *arguments]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_docs_page_runs(site, tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    # Loading and saving are tested elsewhere, and would take most of the time.
    models = {"runs/office/model": site.model}
    monkeypatch.setattr(Fingerprinter, "load", lambda path: models[str(path)])
    monkeypatch.setattr(Fingerprinter, "save", lambda self, path: models.update({str(path): self}))
    parts = [
        site.write_capture(Path("a.pcap"), 0, range(8, 12)),
        site.write_capture(Path("b.pcap"), 4, mac=get_mac(1)),
    ]
    # A pcap file has a header of 24 bytes.
    Path("hall.pcap").write_bytes(parts[0].read_bytes() + parts[1].read_bytes()[24:])
    site.write_capture(Path("tuesday/desk.pcap"), 0, range(12, 16))
    page = (Path(__file__).parents[2] / "docs/maintenance.md").read_text().replace("lamp", "radio0")
    outputs = []
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", page, re.S):
        if language == "python":
            exec(code, {})
            continue
        alerts = " ".join(map(str, Path("alerts").glob("*.npz")))
        lines = re.sub(r'"\$\(ls .*\)"|alerts/\*.npz', alerts, code).splitlines()
        # Explanations have their own tests, and are slow to draw.
        outputs += [run_command(*shlex.split(x)[1:]) for x in lines if " explain " not in x]
    watched, inspected, identified, replayed, *refreshed = outputs
    alert = next(x for x in map(json.loads, watched.splitlines()) if x["verdict"] == "impostor")
    assert json.loads(replayed.splitlines()[-1])["score"] == pytest.approx(alert["score"], 1e-3)
    assert "Broadcom 43455c0" in inspected and f"{get_mac(1)},unknown" in identified
    assert [x.split()[3] for x in refreshed] == ["40", "120"]
    assert len(models["office-3"].card.about["changes"]) == 2 and "office-4" in models
    assert len(list(Path("more-alerts").iterdir())) == 1
