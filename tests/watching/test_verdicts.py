"""The decision rule that `identify` and `watch` share, on weak, foreign and ambiguous input."""

import numpy as np
import pytest

from csi2q_jax import Fingerprinter, Watcher, calibrate, enrol
from csi2q_jax.openset.sequential import MAX_WINDOW_LENGTH, MIN_FRAMES_TO_CONFIRM
from csi2q_jax.watching.tracker import STRIDE
from tests.files import FORMAT_1_DIRECTORY
from tests.phy.channels import SUBCARRIERS, draw_gaussians
from tests.simulated_site import (
    DEVICE_COUNT,
    ENROLLED_COUNT,
    add_noise,
    get_mac,
    make_capture,
    replace_thresholds,
    watch_captures,
)

SNRS_DB = (45, 40, 35, 30, 25, 20, 15, 10, 5, 0, -10)


def watch_csi(model, csi, claimed_device=0):
    """Returns the verdict after every `STRIDE` frames, including those that are not reported."""
    watcher, verdicts = Watcher(model), []
    for start in range(0, len(csi), STRIDE):
        watcher.update(make_capture(csi[start : start + STRIDE], get_mac(claimed_device)))
        verdicts += watcher.get_verdicts()
    return verdicts


def collect_verdicts(model, csi, claimed_device=0):
    capture = make_capture(csi, get_mac(claimed_device))
    return {x.verdict for x in watch_captures(model, capture)}


def count_accepted_windows(model, csi):
    predictions = (model.identify(csi, window) for window in (1, 10, 100))
    return sum(np.isin(x.device, model.devices).sum() for x in predictions)


def draw_foreign_csi(kind):
    """Returns 400 frames that no transmitter sends through any channel."""
    rng, shape = np.random.default_rng(0), (400, 1, 52)
    noise = draw_gaussians(rng, *shape)
    csi = {
        "white_noise": noise,
        "random_phases": noise / np.abs(noise),
        "repeated_noise_frame": np.broadcast_to(noise[0], shape),
        "one_subcarrier": noise * (SUBCARRIERS == 5),
        "half_the_band": noise[..., :1] * (SUBCARRIERS > 0),
        "lowpass_noise": noise.cumsum(-1),
    }
    return np.complex64(1000 * csi[kind])


@pytest.mark.parametrize("snr_db", [45, 40])
@pytest.mark.parametrize("rate", [0.1, 0.9])
def test_genuine_verdict_implies_that_identify_accepts_the_window(site, rate, snr_db):
    """A false rejection rate of 0.9 puts the threshold among the genuine scores."""
    model = calibrate(site.model, false_rejection_rate=rate)
    csi = add_noise(np.concatenate([site.get_csi(0), site.get_csi(4)[:80]]), snr_db)
    outcomes = set()
    for verdict in watch_csi(model, csi):
        window = csi[: verdict.frames][-MAX_WINDOW_LENGTH:]
        (device,) = model.identify(window, len(window)).device
        outcomes.add((verdict.verdict, str(device)))
    assert ("impostor", "unknown") in outcomes
    assert {device for verdict, device in outcomes if verdict == "genuine"} <= {"radio0"}


@pytest.mark.parametrize(
    "kind",
    [
        "white_noise",
        "random_phases",
        "repeated_noise_frame",
        "one_subcarrier",
        "half_the_band",
        "lowpass_noise",
    ],
)
def test_input_unlike_any_training_frame_is_neither_accepted_nor_an_impostor(site, kind):
    csi = draw_foreign_csi(kind)
    for model in site.model, calibrate(site.model, false_rejection_rate=0):
        assert count_accepted_windows(model, csi) == 0
    verdicts = watch_csi(site.model, csi)
    assert {(x.verdict, x.reason) for x in verdicts} == {("unknown", "low_quality")}


def test_frames_at_a_low_snr_are_not_accepted(site):
    for device in range(ENROLLED_COUNT):
        assert count_accepted_windows(site.model, add_noise(site.get_csi(device), 10)) == 0


@pytest.mark.parametrize("device", range(ENROLLED_COUNT))
def test_noise_does_not_turn_a_genuine_device_into_an_impostor(site, device):
    verdicts = {
        snr_db: collect_verdicts(site.model, add_noise(site.get_csi(device), snr_db), device)
        for snr_db in SNRS_DB
    }
    assert verdicts[45] == {"genuine"} and verdicts[0] == {"unknown"}
    assert [snr_db for snr_db in SNRS_DB if "impostor" in verdicts[snr_db]] == []


@pytest.mark.parametrize("impostor", range(DEVICE_COUNT))
def test_noise_does_not_turn_an_impostor_into_a_genuine_device(site, impostor):
    claims = [device for device in range(ENROLLED_COUNT) if device != impostor]
    for snr_db in SNRS_DB:
        csi = add_noise(site.get_csi(impostor), snr_db)
        captures = [make_capture(csi, get_mac(claim)) for claim in claims]
        verdicts = {x.verdict for x in watch_captures(site.model, *captures)}
        assert "genuine" not in verdicts, snr_db
        assert snr_db < 45 or "impostor" in verdicts


@pytest.mark.parametrize("snr_db", [35, 30, 27])
def test_noise_on_every_fourth_frame_raises_no_alert(site, snr_db):
    for device in range(ENROLLED_COUNT):
        csi = site.get_csi(device)
        csi[::4] = add_noise(csi[::4], snr_db)
        assert "impostor" not in collect_verdicts(site.model, csi, device)


def test_noise_withdraws_a_genuine_verdict_and_does_not_clear_an_alert(site):
    noise = draw_foreign_csi("white_noise")
    for device, expected in (0, ["genuine", "unknown"]), (1, ["impostor"]):
        verdicts = watch_csi(site.model, np.concatenate([site.get_csi(device), noise]))
        assert list(dict.fromkeys(x.verdict for x in verdicts if x.frames > 100)) == expected


def test_interleaved_noise_prevents_a_genuine_verdict_and_hides_no_impostor(site):
    for device, expected in (0, "unknown"), (1, "impostor"):
        csi = site.get_csi(device)
        csi[::2] = draw_foreign_csi("white_noise")[:120]
        verdicts = [x.verdict for x in watch_csi(site.model, csi)]
        assert verdicts[-1] == expected and "genuine" not in verdicts


@pytest.mark.parametrize("snr_db", [25, 20, 15, 10])
@pytest.mark.parametrize("stride", [1, 2, 4])
def test_noisy_impostor_does_not_inherit_a_genuine_verdict(site, snr_db, stride):
    later = site.get_csi(0)
    later[::stride] = add_noise(site.get_csi(1), snr_db)[::stride]
    verdicts = watch_csi(site.model, np.concatenate([site.get_csi(0)[:120], later]))
    assert verdicts[13].verdict == "genuine"
    assert "genuine" not in {x.verdict for x in verdicts if x.frames > 120 + 48}


@pytest.mark.parametrize("snr_db", [30, 25, 20])
def test_impostor_does_not_clear_an_alert_by_becoming_noisy(site, snr_db):
    csi = site.get_csi(1)
    verdicts = watch_csi(site.model, np.concatenate([csi, *[add_noise(csi, snr_db)] * 2]))
    assert {x.verdict for x in verdicts if x.frames > 100} == {"impostor"}


def test_long_window_gets_the_score_of_the_longest_calibrated_one(site):
    csi = site.get_csi(0)
    short, long = (site.model.identify(x, len(x)) for x in (csi, np.tile(csi, (5, 1, 1))))
    np.testing.assert_allclose(long.unknown_score, short.unknown_score, atol=1e-4)


def test_reasons_of_a_genuine_device_and_of_impostors(site):
    def list_reasons(csi, claimed_device=0):
        return list(dict.fromkeys(x.reason for x in watch_csi(site.model, csi, claimed_device)))

    assert list_reasons(site.get_csi(0)) == ["too_few_frames", "match"]
    assert list_reasons(site.get_csi(0)[: MIN_FRAMES_TO_CONFIRM - 1]) == ["too_few_frames"]
    assert list_reasons(site.get_csi(1)) == ["too_few_frames", "mismatch"]
    assert list_reasons(site.get_csi(1), claimed_device=9) == ["not_enrolled", "recognized"]


def test_minority_of_impostor_frames_has_its_own_reason(site):
    """The mean of such a window is within the alert threshold."""
    csi = site.get_csi(0)
    csi[::4] = site.get_csi(1)[::4]
    last = watch_csi(site.model, csi)[-1]
    assert (last.verdict, last.reason) == ("impostor", "mixed_transmitters")


def test_address_between_the_thresholds_becomes_unverifiable(site):
    """No window is accepted under these thresholds, and the alert thresholds are unchanged."""
    model, csi = replace_thresholds(site.model, 0), site.get_csi(0, range(16))
    verdicts = watch_csi(model, csi)
    assert {x.verdict for x in verdicts} == {"unknown"}
    reasons = list(dict.fromkeys(x.reason for x in verdicts))
    assert reasons == ["too_few_frames", "inconclusive", "unverifiable"]
    (reported,) = Watcher(model).update(make_capture(csi, get_mac(0)))
    assert reported.reason == "unverifiable"


@pytest.mark.parametrize("impostor", [1, 4, 5])
def test_takeover_after_a_genuine_verdict_is_reported(site, impostor):
    csi = np.concatenate([site.get_csi(0), site.get_csi(impostor)])
    verdicts = watch_csi(site.model, csi)
    assert {x.verdict for x in verdicts if 100 < x.frames <= 240} == {"genuine"}
    assert {x.verdict for x in verdicts if x.frames > 240 + 48} == {"impostor"}


def test_device_enrolled_later_gets_the_verdicts_of_a_trained_one(site):
    model = enrol(site.model, "new", [site.get_capture(4, [x]) for x in (0, 1)]).model
    np.testing.assert_array_equal(model.open_set.thresholds, site.model.open_set.thresholds)
    for snr_db in SNRS_DB:
        genuine, impostor = (
            collect_verdicts(model, add_noise(site.get_csi(x), snr_db), 4) for x in (4, 5)
        )
        assert "impostor" not in genuine and "genuine" not in impostor, snr_db
        assert snr_db < 45 or (genuine, impostor) == ({"genuine"}, {"impostor"})
    mixed = site.get_csi(4)
    mixed[::4] = site.get_csi(5)[::4]
    assert watch_csi(model, mixed, 4)[-1].verdict == "impostor"
    assert count_accepted_windows(model, draw_foreign_csi("white_noise")) == 0


@pytest.mark.parametrize("model_name", ["model", "model-rnn", "model-paper"])
def test_format_1_model_goes_through_the_same_rule(model_name):
    model = Fingerprinter.load(FORMAT_1_DIRECTORY / f"{model_name}.zip")
    frames = np.load(FORMAT_1_DIRECTORY / "frames.npy")[:25].reshape(5, 5, 2, 52)
    macs = {get_mac(index): name for index, name in enumerate(model.devices)}
    outcomes = set()
    for csi in (*np.tile(frames, (1, 20, 1, 1)), draw_foreign_csi("white_noise")[:100]):
        (device,) = model.identify(csi, 100).device
        captures = [make_capture(csi, mac) for mac in macs]
        verdicts = watch_captures(model, *captures, macs=macs, any_receiver=True)
        last_verdicts = {x.device: x for x in verdicts}.values()
        outcomes |= {(x.verdict, x.device == device) for x in last_verdicts}
    assert ("genuine", False) not in outcomes and ("impostor", True) not in outcomes
    assert ("impostor", False) in outcomes
    assert {x.reason for x in last_verdicts} == {"low_quality"}
