import dataclasses
import itertools

import jax
import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.captures.capture import concatenate_captures, take_frames
from csi2q_jax.captures.formats.saved import serialize_capture
from csi2q_jax.evaluation.explanation import history, scanning
from csi2q_jax.evaluation.explanation.analysis import explain_capture
from csi2q_jax.evaluation.explanation.fingerprints import compare_fingerprints
from csi2q_jax.evaluation.explanation.windows import split_scores
from csi2q_jax.phy.ofdm import SUBCARRIERS
from tests.simulated_site import ENROLLED_COUNT, add_noise, get_mac, make_capture, watch_captures


def compare_csi(model, csi, class_index):
    window = jax.tree.map(lambda x: x.sum(0, keepdims=True), model.compute_statistics(csi))
    return compare_fingerprints(model, window, class_index)


@pytest.mark.parametrize("interval", [0.01, 1.7])
def test_verdicts_are_those_of_watch(site, interval):
    """At the longer interval, the watcher also tests every 60 seconds."""
    csi = np.concatenate([site.get_csi(0), site.get_csi(1)[:99], site.get_csi(2)[:37]])
    capture = make_capture(csi, np.repeat([get_mac(0), get_mac(9)], [339, 37]), interval)
    capture = dataclasses.replace(capture, time=capture.time + 1.7e9)
    histories = explain_capture(site.model, capture).histories
    expected = watch_captures(site.model, capture)
    assert {x.verdict for x in expected} == {"genuine", "impostor", "unknown"}
    for verdict in expected:
        assert verdict in histories[verdict.mac].timeline
    assert {x.mac: x for x in expected} == {mac: x.latest for mac, x in histories.items()}


def test_only_an_impostor_leaves_the_tolerance(site):
    for device, claim in itertools.product(range(ENROLLED_COUNT), repeat=2):
        mark_count = np.sum(compare_csi(site.model, site.get_csi(device)[:100], claim).ratios > 1)
        assert mark_count == 0 if device == claim else mark_count >= 1


def test_a_known_gain_appears_on_its_subcarrier_in_db_and_degrees(site):
    csi, gains = site.get_csi(0)[:100], np.ones(52, np.complex64)
    gains[SUBCARRIERS == -12], gains[SUBCARRIERS == 15] = (
        10 ** (0.3 / 20),
        np.exp(np.radians(-2) * 1j),
    )
    before, after = (compare_csi(site.model, x, 0) for x in (csi, csi * gains[None, None]))
    change = (after.measured - after.enrolled) - (before.measured - before.enrolled)
    assert SUBCARRIERS[np.abs(change).argmax(1)].tolist() == [-12, 15]
    assert [change[0].max(), change[1].min()] == pytest.approx([0.3, -2], rel=0.3)
    assert {-12, 15} <= {*SUBCARRIERS[after.ratios > 1]}


def test_fewer_frames_widen_the_tolerance(site):
    few, many = (compare_csi(site.model, add_noise(site.get_csi(0), 35)[:n], 0) for n in (4, 100))
    assert np.median(few.tolerance / many.tolerance) > 1.1


@pytest.mark.parametrize("period", [2, 4])
def test_the_populations_of_a_mixture_are_its_transmitters(site, period):
    is_foreign = np.arange(240) % period == 0
    csi = np.where(is_foreign[:, None, None], site.get_csi(1), site.get_csi(0))
    (details,) = explain_capture(site.model, make_capture(csi, get_mac(0))).details.values()
    fitting, suspect = details.window.parts
    assert is_foreign[suspect.frame_indices].mean() > 0.9
    assert is_foreign[fitting.frame_indices].mean() < 0.1
    assert (fitting.accepted_device, suspect.accepted_device) == ("radio0", "radio1")


def test_a_takeover_is_explained_by_the_impostors_frames(site):
    parts = [site.get_capture(device, mac=get_mac(0)) for device in (0, 2, 0)]
    (details,) = explain_capture(site.model, concatenate_captures(parts)).details.values()
    assert (details.history.latest.verdict, details.history.latest.alerts) == ("genuine", 1)
    verdict, indices = details.history.decisive, details.window.pooled.frame_indices
    assert indices.tolist() == [*range(verdict.first_frame, verdict.last_frame + 1)]
    assert 240 <= indices[0] < indices[-1] < 480 and not details.window.parts
    assert next(iter(details.window.pooled.mismatches)) == verdict.nearest_device == "radio2"


def test_split_is_the_best_of_all_thresholds():
    scores = np.random.default_rng(0).gamma(2, size=40)
    masks = [scores >= x for x in np.sort(scores)[5:-4]]
    expected = min(masks, key=lambda x: x.sum() * scores[x].var() + (~x).sum() * scores[~x].var())
    np.testing.assert_array_equal(split_scores(scores, 5), expected)


def test_a_long_history_keeps_its_peaks_in_bounded_memory(site):
    template = watch_captures(site.model, site.get_capture(0))[0]
    verdicts = [template._replace(frames=index, score=0.1) for index in range(9001)]
    verdicts[4321] = template._replace(frames=4321, verdict="impostor", reason="mismatch", score=3)
    verdicts[77] = template._replace(frames=77, score=0.9)
    result = history.VerdictHistory(verdicts[0])
    for verdict in verdicts[1:]:
        result.add_verdict(verdict)
    assert len(result.timeline) <= history.MAX_TIMELINE_LENGTH
    assert [x.frames // result.stride for x in result.timeline] == [
        *range(9000 // result.stride + 1)
    ]
    assert verdicts[77] in result.timeline and verdicts[4321] in result.timeline
    assert result.decisive == result.first_alert == verdicts[4321]
    assert [x.frames for x in result.changes] == [0, 4321, 4322]


def test_selected_frames_do_not_depend_on_the_parts(site, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_SAMPLE_FRAMES", 50)
    capture = site.get_capture(0, mac=np.tile([get_mac(0), get_mac(1)], 120))
    template = watch_captures(site.model, site.get_capture(0))[0]
    verdicts = [template._replace(first_frame=30, last_frame=60)]
    parts = (take_frames(capture, slice(start, start + 7)) for start in range(0, 240, 7))
    window, sample = scanning.select_frames(parts, verdicts, {get_mac(0): 120})[get_mac(0)]
    assert window.indices.tolist() == [*range(30, 61, 2)]
    assert sample.indices.tolist() == [*range(0, 240, 6)]
    np.testing.assert_array_equal(sample.frames.csi, capture.csi[sample.indices])


def test_a_flood_of_addresses_hides_no_enrolled_one(site, monkeypatch):
    monkeypatch.setattr(scanning, "_MAX_COUNTED_ADDRESSES", 40)
    macs = np.array([f"06:00:00:00:00:{index // 2:02x}" for index in range(240)])
    parts = [take_frames(site.get_capture(1), slice(1)), site.get_capture(0, mac=macs)]
    explanation = explain_capture(site.model, concatenate_captures(parts))
    assert len(explanation.source.counts) == 41 and len(explanation.histories) == 31
    assert [*explanation.details] == [get_mac(1)]


def test_alerts_come_first_and_addresses_can_be_selected(site):
    parts = [site.get_capture(4), site.get_capture(0), site.get_capture(3)]
    parts.append(take_frames(site.get_capture(2, mac=get_mac(1)), slice(60)))
    capture = concatenate_captures(parts)
    assert [*explain_capture(site.model, capture).details] == [*map(get_mac, (1, 0, 3))]
    selected = explain_capture(site.model, capture, addresses=["0200.0000.0003"], device="radio0")
    assert [*selected.details] == [get_mac(3)]
    assert selected.histories[get_mac(3)].decisive.verdict == "impostor"
    with pytest.raises(InputError, match=r"has no frame from 02:00:00:00:00:09. Its addresses: 02"):
        explain_capture(site.model, capture, addresses=[get_mac(9)])
    with pytest.raises(InputError, match=r"'radio9' is not enrolled. Choose from radio0, "):
        explain_capture(site.model, capture, device="radio9")


@pytest.mark.parametrize(
    ("mac", "saved_device", "macs", "expected"),
    [
        (get_mac(9), "radio2", {}, "radio2"),
        (get_mac(0), "radio2", {}, "radio2"),
        (get_mac(0), "radio2", {get_mac(0): "radio3"}, "radio3"),
        (get_mac(0), "removed", {}, "radio0"),
        (get_mac(0), [], {}, "radio0"),
    ],
)
def test_saved_alert_keeps_its_claimed_device(site, tmp_path, mac, saved_device, macs, expected):
    annotations = {"verdict": {"mac": mac, "device": saved_device}}
    path = tmp_path / "alert.npz"
    path.write_bytes(serialize_capture(site.get_capture(1, [8], mac), annotations))
    verdict = explain_capture(site.model, path, macs).histories[mac].decisive
    assert (verdict.device, verdict.verdict) == (expected, "impostor")


def test_a_compatibility_warning_is_logged_once_and_kept(site, caplog):
    capture = dataclasses.replace(site.get_capture(0), frequency_mhz=np.full(240, 5180, "f4"))
    conditions = site.model.card.conditions | {"bands": [], "frequencies_mhz": [5200.0]}
    card = dataclasses.replace(site.model.card, conditions=conditions)
    notes = explain_capture(dataclasses.replace(site.model, card=card), capture).notes
    assert notes == caplog.messages and len(notes) == 1 and "channel 36" in notes[0]
