import dataclasses

import numpy as np
import pytest

from csi2q_jax import evaluate, load_folder
from experiments import deployment, monitoring
from tests.simulated_site import remove_drift_allowance


@pytest.fixture(scope="module")
def test_frames(site, tmp_path_factory):
    """Three captures each of two enrolled and two unknown devices."""
    directory = tmp_path_factory.mktemp("test")
    for device in (0, 1, 4, 5):
        for location in (8, 10, 12):
            path = directory / f"radio{device}/{location}.pcap"
            site.write_capture(path, device, [location, location + 1])
    return load_folder(directory)[0]


@pytest.fixture(scope="module")
def alert_rates(site, test_frames):
    return deployment.measure_alert_rates(site.model, test_frames)


def test_alert_rates_distinguish_a_calibrated_model_from_a_permissive_one(
    site, test_frames, alert_rates
):
    assert [rate.trial_count for rate in alert_rates.values()] == [24, 36, 18, 18, 6, 2]
    # One unknown device is confusable with an enrolled one, and others are within the drift scores.
    assert alert_rates["Unknown impostor"].fraction > 0.4
    rates = deployment.measure_alert_rates(remove_drift_allowance(site.model), test_frames)
    assert rates["Unknown impostor"].fraction > 0.8
    assert alert_rates["Genuine"].fraction == alert_rates["Genuine, across captures"].fraction == 0
    open_set = site.model.open_set._replace(
        impostor_thresholds=site.model.open_set.impostor_thresholds + 100,
        mixture_threshold=site.model.open_set.mixture_threshold + 100,
    )
    permissive = dataclasses.replace(site.model, open_set=open_set)
    rates = deployment.measure_alert_rates(permissive, test_frames)
    assert not any(rate.fraction for rate in rates.values())


def test_enrolled_and_interleaved_impostors_are_detected(alert_rates):
    assert alert_rates["Enrolled impostor"].fraction == 1
    assert alert_rates["Enrolled impostor, interleaved"].fraction == 1
    assert alert_rates["Unknown impostor, interleaved"].fraction > 0.7


def test_enrollment_adds_a_device_and_keeps_the_other_rates(site, test_frames):
    rates = deployment.measure_enrollment_rates(site.model, test_frames)
    assert rates["CCR, new enrollee"][1] > 0.9
    before, after = (rates[f"CCR, others, {stage}"][1] for stage in ("before", "after"))
    assert after == pytest.approx(before, abs=0.01)
    unknown = test_frames[~np.isin(test_frames.device, site.model.devices)]
    assert rates["FAR, before"][0] == pytest.approx(evaluate(site.model, unknown)["far"])
    assert rates["FAR, after"][1] <= rates["FAR, before"][1] + 0.05


def test_long_genuine_streams_raise_alerts_only_under_other_labels(site, test_frames):
    assert monitoring.count_false_alerts(site.model, test_frames)[0] == 0
    exchanged = dataclasses.replace(site.model, devices=site.model.devices[::-1])
    assert monitoring.count_false_alerts(exchanged, test_frames)[0] == 2


def test_detection_rates_rise_with_the_number_of_frames(site, test_frames):
    rates = monitoring.measure_detection(site.model, test_frames)
    assert all(values == sorted(values) for values in rates.values())
    assert rates["Enrolled impostor"][-1] == 1
    assert rates["Enrolled impostor, takeover"][-1] == 1
