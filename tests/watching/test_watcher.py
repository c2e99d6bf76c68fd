import dataclasses
import tracemalloc

import numpy as np
import pytest

from csi2q_jax import InputError, Watcher
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_CONFIRM
from csi2q_jax.watching import tracker
from tests.simulated_site import ENROLLED_COUNT, get_mac, make_capture, watch_captures

CLAIMED_MAC = get_mac(0)


def interleave_frames(genuine, impostor):
    csi = genuine.copy()
    csi[3::4] = impostor[: len(csi[3::4])]
    return csi


def generate_macs(count, seed=0):
    numbers = np.random.default_rng(seed).integers(2**40, 2**48, count).tolist()
    return np.array([number.to_bytes(6).hex(":") for number in numbers])


def test_training_records_each_mac(site):
    assert site.model.card.macs == {
        get_mac(index): f"radio{index}" for index in range(ENROLLED_COUNT)
    }


@pytest.mark.parametrize("device", range(ENROLLED_COUNT))
def test_genuine_device_at_new_locations_gives_two_verdicts(site, device):
    first, last = watch_captures(site.model, site.get_capture(device))
    assert (first.verdict, first.frames, last.verdict, last.frames) == (
        "genuine",
        MIN_FRAMES_TO_CONFIRM,
        "genuine",
        240,
    )
    assert last.device == last.looks_like == f"radio{device}"
    assert last.score < 1 and last.alerts == 0 and last.time == pytest.approx(2.39)


@pytest.mark.parametrize("is_mixed", [False, True])
@pytest.mark.parametrize("impostor", [1, 2, 4, 5])
def test_impostor_raises_an_alert_within_50_frames(site, impostor, is_mixed):
    csi = (
        interleave_frames(site.get_csi(0), site.get_csi(impostor))
        if is_mixed
        else site.get_csi(impostor)
    )
    verdicts = watch_captures(site.model, make_capture(csi, CLAIMED_MAC))
    alert = next(verdict for verdict in verdicts if verdict.verdict == "impostor")
    assert alert.frames <= 50 and alert.score > 1 and alert.device == "radio0"
    assert impostor >= ENROLLED_COUNT or alert.looks_like == f"radio{impostor}"
    assert verdicts[-1].verdict == "impostor" and len(verdicts) <= 3


def test_start_and_end_of_spoofing_are_reported(site):
    csi = np.concatenate([site.get_csi(0), site.get_csi(1)[:40], site.get_csi(0)])
    verdicts = watch_captures(site.model, make_capture(csi, CLAIMED_MAC))
    assert [v.verdict for v in verdicts] == ["genuine", "impostor", "genuine", "genuine"]
    assert 240 < verdicts[1].frames <= 264 and verdicts[-1].alerts == 1


def test_verdicts_do_not_depend_on_stream_chunking(site):
    macs = np.resize([CLAIMED_MAC, get_mac(1), CLAIMED_MAC, get_mac(5), ""], 240)
    unsplit = make_capture(interleave_frames(site.get_csi(0), site.get_csi(4)), macs, interval=1)
    ranges = np.split(np.arange(240), [1, 2, 9, 10, 77, 200])
    parts = [
        dataclasses.replace(make_capture(unsplit.csi[index], macs[index]), time=unsplit.time[index])
        for index in ranges
    ]
    for one, other in zip(
        watch_captures(site.model, unsplit), watch_captures(site.model, *parts), strict=True
    ):
        inexact = {
            "score": 0,
            "threshold": 0,
            "genuine_threshold": 0,
            "wall_time": "",
            "sources": (),
        }
        assert one._replace(**inexact) == other._replace(**inexact)
        assert one.score == pytest.approx(other.score, abs=1e-4)


def test_unchanged_verdict_is_repeated_at_the_interval(site):
    verdicts = watch_captures(
        site.model, make_capture(site.get_csi(0), CLAIMED_MAC, interval=1), every=100
    )
    first, repeated, last = (verdict.time for verdict in verdicts)
    assert 100 <= repeated - first < 100 + tracker.STRIDE and last == 239


def test_long_stream_is_tested_less_often_and_a_takeover_is_still_detected(site):
    csi = np.concatenate([*[site.get_csi(0)] * 14, site.get_csi(1)])
    verdicts = watch_captures(site.model, make_capture(csi, CLAIMED_MAC, interval=0.001), every=0)
    assert [x.frames for x in verdicts[398:402]] == [3192, 3200, 3232, 3264]
    assert 3360 < next(x.frames for x in verdicts if x.verdict == "impostor") <= 3360 + 64


def test_every_mac_gets_a_final_verdict(site):
    new = site.get_capture(1, mac="0a:00:00:00:00:01")
    brief = make_capture(site.get_csi(0)[:3], CLAIMED_MAC)
    silent = make_capture(np.zeros((60, 1, 52), np.complex64), get_mac(2))
    last = {verdict.mac: verdict for verdict in watch_captures(site.model, new, brief, silent)}
    assert {mac: (v.verdict, v.device, v.looks_like, v.frames) for mac, v in last.items()} == {
        "0a:00:00:00:00:01": ("unknown", "unknown", "radio1", 240),
        CLAIMED_MAC: ("unknown", "radio0", "radio0", 3),
        get_mac(2): ("unknown", "radio2", "unknown", 60),
    }
    assert last[get_mac(2)].score is None


def test_additional_macs_can_be_assigned(site):
    capture = site.get_capture(1, mac="0a:00:00:00:00:0b")
    verdicts = watch_captures(site.model, capture, macs={"0A:00:00:00:00:0B": "radio1"})
    assert verdicts[-1].verdict == "genuine"
    with pytest.raises(InputError, match="not enrolled"):
        Watcher(site.model, {CLAIMED_MAC: "toaster"})


def test_antenna_count_may_change_within_a_stream(site):
    two = np.concatenate([site.get_csi(0), np.zeros_like(site.get_csi(0))], axis=1)
    verdicts = watch_captures(
        site.model, make_capture(site.get_csi(0)[:20], CLAIMED_MAC), make_capture(two, CLAIMED_MAC)
    )
    assert {verdict.verdict for verdict in verdicts} == {"genuine"}


def test_mac_flood_neither_grows_memory_nor_hides_an_impostor(site, monkeypatch):
    monkeypatch.setattr(tracker, "MAX_UNENROLLED_ADDRESSES", 100)
    watcher, attack, verdicts, sizes = (
        Watcher(site.model),
        interleave_frames(site.get_csi(0), site.get_csi(1)),
        [],
        [],
    )
    tracemalloc.start()
    try:
        for index in range(0, 48, 2):
            verdicts += watcher.update(make_capture(attack[index : index + 2], CLAIMED_MAC))
            verdicts += watcher.update(make_capture(site.get_csi(5), generate_macs(240, index)))
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (verdicts[-1].verdict, verdicts[-1].mac) == ("impostor", CLAIMED_MAC) and len(
        verdicts
    ) <= 2
    assert watcher.eviction_count == 24 * 240 - 100
    # Keeping these 4,000 addresses would take over 5 MB.
    assert sizes[-1] - sizes[6] < 500_000


def test_another_receiver_and_frames_without_macs_are_rejected(site):
    incompatible = make_capture(site.get_csi(0), CLAIMED_MAC, receiver="ESP32")
    with pytest.raises(InputError, match=r"door\.csv: comes from ESP32"):
        watch_captures(site.model, incompatible, name="door.csv")
    assert watch_captures(site.model, incompatible, any_receiver=True)[-1].verdict == "genuine"
    with pytest.raises(InputError, match="no transmitter address"):
        watch_captures(site.model, site.get_capture(0, mac=""))


def test_openmax_scorer_supports_verification(site, logit_model):
    assert {v.verdict for v in watch_captures(logit_model, site.get_capture(0))} == {"genuine"}
    assert (
        watch_captures(logit_model, site.get_capture(1, mac=CLAIMED_MAC))[-1].verdict == "impostor"
    )
