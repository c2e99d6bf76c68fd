"""The simulator's scenarios, through the statistics that their ranges were fitted to."""

import re
from pathlib import Path

import numpy as np
import pytest

from csi2q_jax import load_config
from csi2q_jax.config.simulator import Scenario
from csi2q_jax.datasets.simulated import simulated_csi, simulated_iq
from csi2q_jax.errors import InputError
from csi2q_jax.phy.covariances import IQ_IMBALANCE_PATTERN
from csi2q_jax.phy.receiver import estimate_carrier_offset
from csi2q_jax.training.data import load_task
from experiments import variation

PAGE = Path(__file__).parents[2] / "docs" / "simulator.md"
CABLE = {"channel": "flat", "snr_db": 50}
SIZE = {"devices": 3, "strangers": 1, "places": 2, "frames": 20}


def measure_differences(devices, **scenario):
    frames = simulated_csi(
        0, devices=devices, places=2, frames=20, scenario=Scenario(**scenario), **CABLE
    )
    return variation.measure_differences(variation.estimate_capture_fingerprints(frames))


def load_simulated_task(**settings):
    overrides = {f"simulator.{name}": value for name, value in (SIZE | settings).items()}
    return load_task(load_config("default", overrides))


def list_groups(frames, group):
    return sorted({int(re.search(rf"{group}(\d+)", name)[1]) for name in set(frames.capture)})


def test_days_units_and_models_differ_as_much_as_real_ones():
    differences = measure_differences(48, models=12, days=2)
    assert differences[variation.SAME_DAY].fine_structure < 0.0005
    for pair, fine_structure, iq_imbalance in (
        (variation.OTHER_DAY, 0.0019, 0.0021),
        (variation.OTHER_UNIT, 0.0063, 0.0054),
        (variation.OTHER_MODEL, 0.0114, 0.0054),
    ):
        assert differences[pair].fine_structure == pytest.approx(fine_structure, rel=0.2)
        assert differences[pair].iq_imbalance == pytest.approx(iq_imbalance, rel=0.25)
    other_day = differences[variation.OTHER_DAY]
    assert other_day.high_fine_structure > 2 * other_day.fine_structure


def test_drift_and_recalibration_scale_separately():
    differences = measure_differences(12, models=1, days=2, drift=0, recalibration=2)
    other_day = differences[variation.OTHER_DAY]
    assert other_day.fine_structure < 0.0006
    assert other_day.iq_imbalance == pytest.approx(2 * 0.0021, rel=0.4)


def test_receivers_differ_as_much_as_real_ones():
    difference = measure_differences(4, models=1, receivers=8)[variation.OTHER_RECEIVER]
    assert difference.fine_structure == pytest.approx(0.0006, rel=0.25)


def test_a_receivers_oscillator_shifts_all_devices_alike():
    frames = simulated_iq(0, devices=3, places=1, frames=20, scenario=Scenario(receivers=2))
    offsets = np.reshape(estimate_carrier_offset(frames.samples[:, 0]), (3, 2, 20))
    shifts_hz = 20e6 * np.diff(np.median(offsets, axis=-1))
    assert np.ptp(shifts_hz) < 3000 < abs(shifts_hz).min()


def test_the_iq_imbalance_changes_only_at_power_on():
    # The factor lifts the change above the receiver's own image, which averages out slowly.
    scenario = Scenario(power_cycles=2, recalibration=10)
    csi = simulated_csi(0, devices=8, places=4, frames=20, scenario=scenario, **CABLE).samples
    images = (np.log(abs(csi)) @ IQ_IMBALANCE_PATTERN).reshape(8, 4, 20).mean(-1)
    first_cycle, power_on, second_cycle = abs(np.diff(images)).mean(0)
    assert power_on > 3 * max(first_cycle, second_cycle)


def test_gain_states_match_the_measured_notch_on_all_antennas():
    scenario = Scenario(gain_states=True)
    size = {"devices": 10, "places": 10, "frames": 20, "antennas": 2}
    frames = simulated_csi(0, scenario=scenario, **size, **CABLE)
    statistics = variation.measure_gain_states(frames)
    assert list(statistics.values()) == pytest.approx([0.89, 0.56, 0.18, 0.45], abs=0.06)
    has_notch = abs(frames.samples[..., 26]) < 0.75 * abs(frames.samples[..., 28])
    np.testing.assert_array_equal(has_notch[:, 0], has_notch[:, 1])


@pytest.mark.parametrize(
    ("days", "receivers", "expected_train", "expected_test"),
    [(3, 1, ([0, 1], [0]), ([2], [0])), (1, 3, ([0], [0, 1]), ([0], [2])),
     (2, 3, ([0], [0, 1]), ([1], [2]))],
)  # fmt: skip
def test_the_last_day_and_receiver_are_the_test_set(days, receivers, expected_train, expected_test):
    task = load_simulated_task(days=days, receivers=receivers, models=2)
    for frames, expected in (task.enrolled, expected_train), (task.test, expected_test):
        assert (list_groups(frames, "day"), list_groups(frames, "receiver")) == expected
    assert set(task.test.names) - set(task.enrolled.names) == {"model01-unit01"}
    assert len(set(zip(task.test.device, task.test.mac, strict=True))) == 4
    assert len(set(task.test.mac)) == 4
    assert task.is_simulated


def test_validation_holds_out_a_whole_day_of_each_device():
    task = load_simulated_task(days=4, places=4)
    for name in task.enrolled.names:
        is_device = task.enrolled.device == name
        (held_out_day,) = list_groups(task.enrolled[is_device & task.validation_mask], "day")
        assert held_out_day not in list_groups(task.enrolled[is_device & task.train_mask], "day")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"days": 0}, "days must be from 1 to 100"),
        ({"days": 2, "drift": np.nan}, "drift must be from 0 to 10"),
        ({"power_cycles": 3}, "at most its places"),
        ({"drift": 2}, "drift has no effect"),
        ({"recalibration": 0}, "recalibration has no effect"),
    ],
)
def test_invalid_scenarios_are_rejected(settings, message):
    with pytest.raises(InputError, match=message):
        simulated_csi(0, devices=2, places=2, frames=2, scenario=Scenario(**settings))


def test_days_and_receivers_count_toward_the_size_limit():
    with pytest.raises(InputError, match="80,000,000 frames"):
        load_simulated_task(days=100, receivers=100, frames=1000)


def test_the_documented_snippets_print_their_comments(capsys):
    code = "".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL))
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"print\(.*  # (.*)", code)
