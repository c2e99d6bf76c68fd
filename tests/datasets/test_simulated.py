import numpy as np
import pytest

from csi2q_jax.datasets.iq_folder import estimate_csi_frames
from csi2q_jax.datasets.simulated import simulated_csi, simulated_hardware, simulated_iq
from csi2q_jax.errors import InputError
from csi2q_jax.phy.receiver import estimate_carrier_offset
from csi2q_jax.phy.transform import transform
from tests.phy.waveforms import compute_correlation

SIZE = {"devices": 5, "places": 3, "frames": 40}


def test_frames_are_labeled_and_repeatable():
    frames = simulated_csi(1, **SIZE, antennas=2)
    assert frames.samples.shape == (600, 2, 52)
    assert (len(frames.names), len(set(frames.capture)), frames.receiver) == (5, 15, "simulated")
    np.testing.assert_array_equal(frames.samples, simulated_csi(1, **SIZE, antennas=2).samples)
    assert not np.allclose(frames.samples, simulated_csi(2, **SIZE, antennas=2).samples)


def test_target_csi_is_estimated_from_target_iq():
    iq = simulated_iq(1, **SIZE, population="target")
    csi = simulated_csi(1, **SIZE, antennas=2, estimator="mmse")
    np.testing.assert_array_equal(estimate_csi_frames(iq, "mmse").samples, csi.samples[:, :1])


@pytest.mark.parametrize("population", ["target", "auxiliary"])
def test_a_devices_offset_can_be_measured_whatever_else_is_simulated(population):
    frames = simulated_iq(3, **SIZE, population=population)
    measured = np.median(np.reshape(estimate_carrier_offset(frames.samples[:, 0]), (5, -1)), axis=1)
    expected = simulated_hardware(3, 50, population).carrier_offset[:5]
    np.testing.assert_allclose(measured * 20e6, expected * 20e6, atol=1500)


def test_the_populations_share_no_device():
    target, auxiliary = (simulated_hardware(0, 200, name) for name in ("target", "auxiliary"))
    assert not set(target.carrier_offset) & set(auxiliary.carrier_offset)
    assert not set(simulated_iq(0, **SIZE).names) & set(simulated_csi(0, **SIZE).names)


def test_noise_has_the_requested_snr():
    samples = simulated_iq(0, **SIZE, snr_db=10, channel="flat").samples[:, 0]
    assert compute_correlation(samples[:, 180:244], samples[:, 244:308]).mean() == pytest.approx(
        10 / 11, 0.01
    )


def test_the_channel_drifts_with_time_and_changes_with_location():
    csi = simulated_csi(0, devices=10, places=2, frames=100, snr_db=50, channel="D-nlos").samples
    size = abs(csi).reshape(10, 2, 100, 52)
    next_frame, last_frame, other_location = (
        abs(size[:, 0, 0] - other).mean()
        for other in (size[:, 0, 1], size[:, 0, 99], size[:, 1, 0])
    )
    assert 2 * next_frame < last_frame < other_location


def test_the_jitter_rule_keeps_frames_only_if_the_window_is_backed_off():
    size = {"devices": 20, "places": 5, "frames": 10}
    valid_fractions = [
        np.mean(transform(simulated_csi(0, **size, backoff=b).samples)[1]) for b in (4, 0)
    ]
    assert valid_fractions[0] > 0.98
    assert valid_fractions[1] < 0.7


@pytest.mark.parametrize(
    "setting",
    [{"devices": 0}, {"antennas": 0}, {"channel": "Z"}, {"snr_db": np.nan}, {"backoff": 40}],
)
def test_bad_settings_are_rejected(setting):
    with pytest.raises(InputError):
        simulated_csi(0, **SIZE | setting)
