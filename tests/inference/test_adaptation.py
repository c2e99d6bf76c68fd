"""Adaptation of the `site` model to a simulated receiver with a ripple in its gains."""

import dataclasses
import re
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest

from csi2q_jax import Fingerprinter, InputError, calibrate, enrol
from csi2q_jax.inference.adaptation import adapt
from csi2q_jax.inference.receiver_gain import correct_gains
from csi2q_jax.openset.plda import CapturePrior, fit_basis, update_noise
from experiments.benchmarks.capture_files.builders import write_nexmon
from tests.phy.channels import draw_gaussians
from tests.simulated_site import ENROLLED_COUNT, get_mac, make_capture, watch_captures

PAGE = Path(__file__).parents[2] / "docs" / "transfer.md"
ADAPTATION_LOCATIONS, SCORED_LOCATIONS = range(8, 12), range(12, 16)
ENROLLED, UNKNOWN_DEVICE = range(ENROLLED_COUNT), 5
GAINS = np.complex64(1 + 0.02 * draw_gaussians(np.random.default_rng(0), 52))[None, None]


def receive(site, device, locations=ADAPTATION_LOCATIONS, mac=None):
    return make_capture(site.get_csi(device, locations) * GAINS, mac or get_mac(device))


def identify_device(model, site, device):
    return model.identify(receive(site, device, SCORED_LOCATIONS), 120).device[0]


def assert_same_arrays(first, second):
    arrays = [(model.weights, model.open_set) for model in (first, second)]
    jax.tree.map(np.testing.assert_array_equal, *arrays)


@pytest.fixture(scope="module")
def captures(site):
    return [receive(site, device) for device in ENROLLED]


@pytest.fixture(scope="module")
def adapted(site, captures):
    return adapt(site.model, captures).model


def test_corrected_model_gives_the_features_of_divided_csi(site):
    # Real gains leave the estimate of the timing offset almost unchanged.
    gains = np.abs(GAINS)
    corrected = correct_gains(site.model, np.r_[np.log(gains[0, 0]), np.zeros(52)])
    csi = site.get_csi(0)
    expected = site.model.extract_features(csi)
    actual, uncorrected = (x.extract_features(csi * gains) for x in (corrected, site.model))
    for name, values in expected.inputs.items():
        errors = [np.abs(x.inputs[name] - values).mean() for x in (actual, uncorrected)]
        assert errors[0] < 0.05 * errors[1]


def test_noise_update_equals_a_generalized_eigendecomposition():
    rng, capture_ids = np.random.default_rng(0), np.arange(600) // 100
    old, new = (
        np.hstack([rng.normal(size=(600, 104)) * rng.uniform(1, 3, 104), np.ones((600, 52))])
        for _ in range(2)
    )
    model = fit_basis(old, capture_ids // 2, capture_ids, CapturePrior())
    model |= {"means": rng.normal(size=(3, 104)), "subspaces": rng.normal(size=(3, 2, 104))}
    updated = update_noise(model, new, capture_ids, 0.25)

    def restore_matrices(state):
        inverse = np.linalg.inv(state["basis"].astype(float))
        noise = inverse.T * state["noise_variances"] @ inverse
        return inverse.T @ inverse, noise, state["means"] @ inverse

    between, noise, means = restore_matrices(model)
    measured = np.mean([np.cov(x.T) for x in np.split(new[:, :104], 6)], 0)
    expected_matrices = between, 0.75 * noise + 0.25 * measured, means
    for actual, expected in zip(restore_matrices(updated), expected_matrices, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_adaptation_without_labels_restores_identification(site, adapted):
    assert {identify_device(site.model, site, device) for device in ENROLLED} == {"unknown"}
    assert tuple(identify_device(adapted, site, device) for device in ENROLLED) == adapted.devices
    assert identify_device(adapted, site, UNKNOWN_DEVICE) == "unknown"
    np.testing.assert_array_equal(adapted.open_set.thresholds, site.model.open_set.thresholds)


def test_adapted_model_can_watch_enroll_and_calibrate(site, adapted):
    assert watch_captures(adapted, receive(site, 0, SCORED_LOCATIONS))[-1].verdict == "genuine"
    enrolled = enrol(calibrate(adapted, 0.05), "new", [receive(site, UNKNOWN_DEVICE)]).model
    assert identify_device(enrolled, site, UNKNOWN_DEVICE) == "new"
    changes = [change.split()[0] for change in enrolled.card.about["changes"]]
    assert changes == ["adapted", "calibrated", "enrolled"]


def test_unknown_device_with_many_addresses_has_no_influence(site, captures, adapted):
    clones = [receive(site, UNKNOWN_DEVICE, mac=get_mac(100 + index)) for index in range(5)]
    result = adapt(site.model, captures + clones)
    assert_same_arrays(result.model, adapted)
    assert get_mac(100) in result.notes[0]


def test_match_that_contradicts_the_enrolled_addresses_is_not_used(site, captures, adapted):
    # Like a similar unknown unit, these transmitters pass as radio0 under another address.
    result = adapt(site.model, [*captures, receive(site, 0, SCORED_LOCATIONS, get_mac(100))])
    assert result.frames == adapt(site.model, captures).frames and get_mac(100) in result.notes[0]
    swapped = [receive(site, 0, mac=get_mac(1)), captures[2], captures[3]]
    with pytest.raises(InputError, match="verifies"):
        adapt(site.model, swapped)
    assert len(adapted.card.frame_hashes) > len(site.model.card.frame_hashes)


def test_spoofer_of_a_trusted_address_updates_no_fingerprint(site, captures):
    spoofer = receive(site, UNKNOWN_DEVICE, mac=get_mac(0))
    result = adapt(site.model, [spoofer, *captures[1:]], trust_macs=True)
    assert result.updated_devices == ["radio1", "radio2", "radio3"]
    assert f"not verified as it: radio0 ({get_mac(0)})" in result.notes[0]
    assert_same_arrays(result.model, adapt(site.model, captures[1:], trust_macs=True).model)
    assert identify_device(result.model, site, UNKNOWN_DEVICE) == "unknown"


def test_update_that_would_accept_an_unknown_device_is_omitted(site):
    drift = np.complex64(draw_gaussians(np.random.default_rng(1), 52))[None, None]

    def add_drift(scale, mac):
        return make_capture(site.get_csi(0) * np.complex64(1 + scale * drift), mac)

    def find_limit(model):
        """Bisects for the largest drift that `model` accepts."""
        low, high = 0, 0.02
        for _ in range(10):
            middle = (low + high) / 2
            is_accepted = model.identify(add_drift(middle, ""), 240).device[0] == "radio0"
            low, high = (middle, high) if is_accepted else (low, middle)
        return low

    # The enrolled device drifts towards an unknown one that lies just outside the threshold.
    limit = find_limit(site.model)
    captures = [add_drift(0.8 * limit, get_mac(0)), *map(site.get_capture, ENROLLED[1:3])]
    updated_limit = find_limit(adapt(site.model, captures, trust_macs=True).model)
    assert updated_limit > 1.03 * limit
    unknown = add_drift((limit + updated_limit) / 2, get_mac(9))
    result = adapt(site.model, [*captures, unknown], trust_macs=True)
    assert result.updated_devices == ["radio1", "radio2"]
    assert result.model.identify(unknown, 240).device[0] == "unknown"


@pytest.mark.parametrize("trust_macs", [False, True])
def test_one_spoofer_of_every_address_is_refused(site, trust_macs):
    spoofers = [receive(site, UNKNOWN_DEVICE, mac=get_mac(device)) for device in ENROLLED]
    with pytest.raises(InputError, match="among 4 transmitters, the model verifies"):
        adapt(site.model, spoofers, trust_macs=trust_macs)


def test_two_transmitters_need_labels(site, captures):
    with pytest.raises(InputError, match=r"Capture 1, Capture 2: .* is 2\. Separating"):
        adapt(site.model, captures[:2])
    assert adapt(site.model, captures[:2], trust_macs=True).devices == ["radio0", "radio1"]


def test_same_receiver_gets_almost_no_correction(site, adapted):
    same = adapt(site.model, [site.get_capture(x, ADAPTATION_LOCATIONS) for x in ENROLLED]).model
    original, *others = (
        x.weights["front_ends"]["residual"]["whitener"] for x in (site.model, same, adapted)
    )
    same_change, ripple_change = (np.abs(x / original - 1).mean() for x in others)
    assert same_change < 0.1 * ripple_change


def test_invalid_inputs_are_refused(site, logit_model, captures):
    with pytest.raises(InputError, match="needs the scorer 'fingerprint'"):
        adapt(logit_model, captures)
    with pytest.raises(InputError, match="no frames"):
        adapt(site.model, [])
    with pytest.raises(InputError, match="comes from ESP32"):
        adapt(site.model, [dataclasses.replace(x, receiver="ESP32") for x in captures])
    with pytest.raises(InputError, match="usable frames is 0"):
        adapt(site.model, [dataclasses.replace(x, csi=0 * x.csi) for x in captures])


def test_documented_commands_and_snippet_run(site, run_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    site.model.save("runs/a/model")
    csi = [site.get_csi(device, [8, 9]) for device in ENROLLED]
    for device in ENROLLED:
        write_nexmon(tmp_path / f"labeled/radio{device}/0.pcap", csi[device], get_mac(device))
        write_nexmon(tmp_path / f"unlabeled/{device}.pcap", csi[device], get_mac(device))
    page = PAGE.read_text()
    commands = re.findall(r"^csi2q (adapt .*)", page, re.MULTILINE)
    outputs = [run_command(*shlex.split(command, comments=True)) for command in commands]
    assert ["fingerprints of 4" in output for output in outputs] == [False, True, True]
    assert "adapted to a receiver from 240 frames" in run_command("inspect", "model-hall")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})
    assert_same_arrays(*map(Fingerprinter.load, ("model-hall-2", "model-hall-4")))
