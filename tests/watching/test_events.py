"""The fields of a verdict, several sources, and the state across a restart."""

import dataclasses
import datetime
import itertools
import json
import time

import numpy as np
import pytest

from csi2q_jax import InputError, Watcher, remove_device
from csi2q_jax.watching.state import export_state, restore_state
from tests.simulated_site import get_mac, make_capture, watch_captures

MAC, START_TIME = get_mac(0), 1.7e9


def feed_sources(watcher, streams, start_times=None):
    """Interleaves the CSI of each source in parts of 8 frames."""
    verdicts = []
    for start in range(0, max(map(len, streams.values())), 8):
        for name, csi in streams.items():
            part = make_capture(csi[start : start + 8], MAC)
            times = part.time + start / 100 + (start_times or {}).get(name, START_TIME)
            verdicts += watcher.update(dataclasses.replace(part, time=times), name)
    return verdicts


def feed_source(watcher, name, csi, start_time=START_TIME):
    capture = make_capture(csi, MAC)
    return watcher.update(dataclasses.replace(capture, time=capture.time + start_time), name)


def restart_watcher(watcher, model, macs=None):
    restarted = Watcher(model, macs)
    restore_state(restarted, json.loads(json.dumps(export_state(watcher))))
    return restarted


def test_alert_describes_its_frames(site):
    capture = make_capture(site.get_csi(1), np.resize(["", MAC, get_mac(1)], 240))
    metadata = {"rssi_dbm": -np.arange(240, dtype="f4"), "frequency_mhz": np.full(240, 5180, "f4")}
    capture = dataclasses.replace(capture, time=capture.time + START_TIME, **metadata)
    alert = next(x for x in watch_captures(site.model, capture, name="hall") if x.mac == MAC)
    event = json.loads(json.dumps(alert.to_json(), allow_nan=False))
    assert event.pop("score") > 1 > event.pop("genuine_threshold")
    assert 0 < event.pop("expected_false_alert_rate") < 0.05
    assert [x["frames"] for x in event.pop("sources")] == [16]
    assert event == {
        **{"time": START_TIME + 0.46, "wall_time": "2023-11-14T22:13:20.460+00:00", "mac": MAC},
        **{"device": "radio0", "looks_like": "radio1", "nearest_device": "radio1"},
        **{"verdict": "impostor", "reason": "mismatch", "frames": 16, "alerts": 1, "threshold": 1},
        **{"source": "hall", "first_frame": 1, "last_frame": 46, "rssi_dbm": -23.5, "channel": 36},
    }


def test_receiver_without_a_clock_or_metadata_gets_the_time_of_processing(site):
    start_time = time.time()
    verdict = watch_captures(site.model, site.get_capture(0))[-1]
    wall_time = datetime.datetime.fromisoformat(verdict.wall_time).timestamp()
    assert start_time - 0.001 <= wall_time <= time.time()
    assert (verdict.rssi_dbm, verdict.channel) == (None, None)


@pytest.mark.parametrize("device", [0, 4])
def test_genuine_threshold_separates_the_windows_that_identify_accepts(site, device):
    csi = site.get_csi(device)
    for verdict in watch_captures(site.model, make_capture(csi, MAC), every=0):
        window = csi[verdict.first_frame : verdict.last_frame + 1]
        is_accepted = site.model.identify(window, len(window)).device[0] == "radio0"
        assert (verdict.score <= verdict.genuine_threshold) == is_accepted


@pytest.mark.parametrize(("device", "expected"), [(1, "radio1"), (4, None), (5, None)])
def test_randomized_address_is_recognized_only_as_its_own_device(site, device, expected):
    verdicts = watch_captures(site.model, site.get_capture(device, mac="0a:00:00:00:00:01"))
    assert {x.verdict for x in verdicts} == {"unknown"}
    assert {x.looks_like for x in verdicts if x.reason == "recognized"} == {expected} - {None}


def test_sources_share_one_verdict(site):
    watcher, csi = Watcher(site.model), site.get_csi(0)
    first, last = feed_sources(watcher, {"a": csi[:120], "b": csi[120:]}) + watcher.finish()
    assert (first.verdict, last.verdict, last.frames) == ("genuine", "genuine", 240)
    assert [x[:4] for x in last.sources] == [("a", 20, 119, 100), ("b", 20, 119, 100)]


@pytest.mark.parametrize("start_time", [0, START_TIME])
def test_large_parts_are_fused_like_small_ones(site, start_time):
    streams = {
        "a": site.get_csi(0),
        "b": np.concatenate([site.get_csi(0), site.get_csi(1)])[120:360],
    }
    expected = feed_sources(Watcher(site.model), streams)
    watcher = Watcher(site.model)
    for name, csi in streams.items():
        capture = make_capture(csi, MAC)
        watcher.add_frames(dataclasses.replace(capture, time=capture.time + start_time), name)
    assert [(x.verdict, x.frames) for x in watcher.collect_verdicts()] == [
        (x.verdict, x.frames) for x in expected
    ]
    assert [x.verdict for x in expected] == ["genuine", "impostor"]


def test_impostor_in_range_of_one_source_raises_one_alert(site):
    watcher = Watcher(site.model)
    streams = {"a": site.get_csi(0), "b": site.get_csi(1), "c": site.get_csi(0)}
    (alert,) = feed_sources(watcher, streams)
    assert (alert.verdict, alert.source, alert.looks_like) == ("impostor", "b", "radio1")


def test_evidence_of_another_time_is_not_fused(site):
    watcher, csi = Watcher(site.model), site.get_csi(0)
    feed_sources(watcher, {"a": csi})
    feed_sources(watcher, {"b": csi[:16]}, {"b": START_TIME + 3600})
    (verdict,) = watcher.get_verdicts()
    assert (verdict.reason, len(verdict.sources)) == ("too_few_frames", 1)


def test_live_sources_are_fused_whatever_their_clocks(site):
    watcher, csi = Watcher(site.model), site.get_csi(0)[:48]
    for name in "ab":
        watcher.add_source(name, is_live=True)
    feed_sources(watcher, {"a": csi, "b": csi}, {"b": START_TIME + 3600})
    assert len(watcher.get_verdicts()[0].sources) == 2


def test_source_that_stalls_stops_contributing(site):
    watcher = Watcher(site.model)
    feed_sources(watcher, {"a": site.get_csi(1)[:24], "b": site.get_csi(0, range(16))})
    (verdict,) = watcher.get_verdicts()
    assert (verdict.verdict, verdict.alerts, len(verdict.sources)) == ("genuine", 1, 1)


@pytest.mark.parametrize("is_live", [False, True])
@pytest.mark.parametrize(("start_time", "earlier_count"), [(0, 99), (START_TIME, 3)])
@pytest.mark.parametrize(("earlier", "later"), [(0, 1), (1, 0)])
def test_untested_frames_from_long_ago_do_not_decide_the_final_verdict(
    site, monkeypatch, is_live, start_time, earlier_count, earlier, later
):
    watcher = Watcher(site.model)
    for name in "ab":
        watcher.add_source(name, is_live=is_live)
    monkeypatch.setattr("time.time", lambda: START_TIME)
    feed_source(watcher, "b", site.get_csi(earlier)[:earlier_count], start_time)
    monkeypatch.setattr("time.time", lambda: START_TIME + 3600)
    feed_source(watcher, "a", site.get_csi(later), start_time + 3600)
    watcher.update(site.get_capture(2, [8]), "b")
    (expected,) = (x for x in watcher.get_verdicts() if x.mac == MAC)
    (final,) = (x for x in watcher.finish() if x.mac == MAC)
    assert final == expected._replace(frames=240 + earlier_count)


def test_alert_from_the_last_frames_of_one_source_keeps_its_evidence(site):
    watcher, csi = Watcher(site.model), site.get_csi(0)
    feed_source(watcher, "a", np.concatenate([csi[:96], site.get_csi(1)[:7]]))
    feed_source(watcher, "b", csi[:3], START_TIME + 3600)
    alert = watcher.finish()[0]
    assert (alert.verdict, alert.source) == ("impostor", "a") and alert.score > 1


def test_last_frames_of_a_source_are_tested_when_it_ends(site):
    watcher, csi = Watcher(site.model, every=0), site.get_csi(0)
    feed_source(watcher, "a", csi[:45])
    feed_source(watcher, "b", csi[:48])
    (verdict,) = watcher.end_source("a")
    assert [x.frames for x in verdict.sources] == [45, 48]


def test_uptime_clock_keeps_the_time_of_processing_in_the_final_verdict(site, monkeypatch):
    watcher = Watcher(site.model)
    for device in (0, 2):
        monkeypatch.setattr("time.time", lambda device=device: START_TIME + 3600 * device)
        watcher.update(site.get_capture(device, [8]))
    assert {x.device: x.wall_time[:16] for x in watcher.finish()} == {
        "radio0": "2023-11-14T22:13",
        "radio2": "2023-11-15T00:13",
    }


def test_more_sources_repeat_a_verdict_no_more_often(site):
    watcher, csi, times = Watcher(site.model), site.get_csi(0), []
    for burst, name in itertools.product(range(3), "abc"):
        times += [burst for _ in feed_source(watcher, name, csi[:48], START_TIME + 600 * burst)]
    assert times == [0, 1, 2]


def test_alert_names_a_source_that_can_reject(site):
    watcher = Watcher(site.model)
    watcher.update(make_capture(site.get_csi(1)[:16], MAC), "a")
    watcher.update(make_capture(site.get_csi(1)[:8], MAC), "b")
    address = watcher.addresses[MAC]
    address.add_contribution(
        address.latest._replace(evidence=address.latest.evidence._replace(margin=19))
    )
    assert address.build_verdict().source == "a"


def test_source_models_are_matched_by_device_name(site):
    watcher = Watcher(site.model)
    watcher.add_source("b", remove_device(site.model, "radio0"))
    verdicts = [x for device in (0, 2) for x in watcher.update(site.get_capture(device), "b")]
    assert [(x.device, x.verdict, x.looks_like) for x in verdicts] == [
        ("radio2", "genuine", "radio2")
    ]


def test_alert_survives_a_restart_until_genuine_frames_clear_it(site):
    watcher = Watcher(site.model)
    watcher.update(site.get_capture(1, mac=MAC))
    restarted = restart_watcher(watcher, site.model)
    assert [(x.verdict, x.alerts) for x in restarted.get_verdicts()] == [("impostor", 1)]
    verdicts = restarted.update(site.get_capture(0))
    assert [(x.verdict, x.frames, x.alerts) for x in verdicts] == [
        ("impostor", 248, 1),
        ("genuine", 240 + 96, 1),
    ]
    assert restart_watcher(watcher, site.model, {MAC: "radio1"}).get_verdicts() == []


def test_impostor_does_not_inherit_a_genuine_verdict_across_a_restart(site):
    watcher = Watcher(site.model)
    watcher.update(site.get_capture(0))
    verdicts = restart_watcher(watcher, site.model).update(site.get_capture(4, mac=MAC))
    assert [x.verdict for x in verdicts] == ["unknown", "impostor"]


@pytest.mark.parametrize(
    "replacement",
    [('"version": 1', '"version": 2'), ('"excess"', '"x"'), ('"genuine"', "[]"), ("1.0,", '"a",')],
)
def test_corrupt_state_is_refused(site, replacement):
    watcher = Watcher(site.model)
    watcher.update(site.get_capture(0, range(2)))
    state = json.loads(json.dumps(export_state(watcher)).replace(*replacement))
    with pytest.raises(InputError, match=r"corrupt|version"):
        restore_state(Watcher(site.model), state)
