import json
import shlex

import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.watching.drift import DriftMonitor
from tests.watching.synthetic_verdicts import DAY, make_verdict

INTERVAL = 300


def send_margins(monitor, margins, start=0, interval=INTERVAL, **fields):
    """Returns the reports by day. A margin is log(score / genuine_threshold)."""
    reports = {}
    for index, margin in enumerate(margins, start):
        reason = "match" if margin <= 0 else "unverifiable"
        verdict = make_verdict(reason, index * interval, score=0.5 * np.exp(margin), **fields)
        if report := monitor.update(verdict):
            reports[index * interval / DAY] = report
    return reports


def draw_noise(day_count, seed=0):
    """White noise and a daily cycle."""
    days = np.arange(0, day_count, INTERVAL / DAY)
    return np.random.default_rng(seed).normal(0.15 * np.sin(2 * np.pi * days), 0.3)


@pytest.mark.parametrize("baseline", [-2, -0.3, 0.5])
def test_stationary_scores_give_no_report(baseline):
    monitor = DriftMonitor()
    assert not send_margins(monitor, baseline + draw_noise(15))
    assert abs(monitor.get_drift()["radio0"]) < 0.2


def test_slow_drift_is_reported_before_and_after_the_threshold():
    noise = draw_noise(12)
    monitor = DriftMonitor(None, "my model", "state")
    # The margin crosses 0 on day 10.
    reports = send_margins(monitor, np.linspace(-2, 0.4, len(noise)) + noise, device="a b")
    (first_day, first), (second_day, second) = reports.items()
    assert 5 < first_day < 6.5 and first.drift == pytest.approx(0.5, abs=0.05)
    assert 10 < second_day < 11 and second.recent_ratio > 1 and "past" in second.message
    command = shlex.split(first.message.partition("run: ")[2])
    assert command[:7] == ["csi2q", "refresh", "my model", "--name", "a b", "--state", "state"]
    assert json.loads(json.dumps(first.to_json()))["device"] == "a b"


def test_lasting_drift_of_a_quiet_device_is_reported_weekly():
    reports = send_margins(DriftMonitor(), [-2] * 20 + [-0.5] * 80, interval=DAY / 4)
    assert np.diff(list(reports)).tolist() == [7, 7]


@pytest.mark.parametrize("reason", ["mismatch", "low_quality", "too_few_frames", "not_enrolled"])
def test_other_verdicts_are_ignored(reason):
    monitor = DriftMonitor()
    monitor.update(make_verdict(reason))
    for fields in {"score": None}, {"genuine_threshold": None}, {"score": float("nan")}:
        monitor.update(make_verdict("match", **fields))
    assert monitor.export_state() == {}


def test_restart_changes_no_report_and_the_state_is_bounded():
    margins = np.linspace(-2, 0.4, 4000)
    expected = send_margins(DriftMonitor(), margins)
    state, reports = "{}", {}
    for start in range(0, len(margins), 777):
        monitor = DriftMonitor()
        monitor.restore_state(json.loads(state))
        reports |= send_margins(monitor, margins[start : start + 777], start)
        state = json.dumps(monitor.export_state())
    assert reports == expected and len(expected) == 2 and len(state) < 7000


def test_new_template_starts_a_new_baseline():
    monitor = DriftMonitor({"a": "1", "b": "1", "c": "1"})
    for device in "abc":
        send_margins(monitor, [-1] * 120, device=device)
    restarted = DriftMonitor({"a": "1", "b": "2"})
    restarted.restore_state(monitor.export_state())
    assert restarted.get_drift() == {"a": 0}


@pytest.mark.parametrize("blocks", [None, [[0]], [[0, "x"]], [[0, float("nan")]], [[10**400, 0]]])
def test_corrupt_state_is_refused(blocks):
    fields = {"template_id": "", "open_block": [], "blocks": blocks, "last_report": None}
    for state in {"a": fields}, {"a": {}}, {"a": 1}, []:
        with pytest.raises(InputError, match="corrupt"):
            DriftMonitor().restore_state(state)
