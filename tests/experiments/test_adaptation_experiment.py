import dataclasses
from types import SimpleNamespace

import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.datasets.frames import concatenate, label_capture
from csi2q_jax.inference.receiver_gain import correct_gains
from experiments import adaptation
from experiments.framework import NotApplicableError

LOG_GAINS = 0.03 * np.random.default_rng(0).normal(size=52)


def create_context(site, capture_name):
    """Four enrolled devices and an unknown one, at a receiver with a ripple in its gains."""
    captures = {f"radio{device}": site.get_capture(device) for device in (0, 1, 2, 3, 5)}
    frames = concatenate(
        [label_capture(x, np.full(len(x), k), f"{k}/{capture_name}") for k, x in captures.items()]
    )
    task = SimpleNamespace(
        enrolled=dataclasses.replace(frames, capture=np.full(len(frames), "receiver1.pcap")),
        test=dataclasses.replace(frames, samples=np.complex64(frames.samples * np.exp(LOG_GAINS))),
    )
    return SimpleNamespace(
        protocol=SimpleNamespace(require_input=lambda _: None),
        load_task=lambda **_: task,
        train=lambda **_: [site],
    )


def test_each_half_is_scored_after_adaptation_on_the_other(site, monkeypatch):
    calls, scored = [], []

    def adapt_with_true_gains(model, frames):
        calls.append(frames)
        if frames.names == ("",):
            raise InputError("Refused.")
        return SimpleNamespace(model=correct_gains(model, np.r_[LOG_GAINS, np.zeros(52)]))

    def record_outcomes(model, frames, lengths, compute_outcomes=adaptation.compute_outcomes):
        scored.append(frames)
        return compute_outcomes(model, frames, lengths)

    monkeypatch.setattr(adaptation, "adapt", adapt_with_true_gains)
    monkeypatch.setattr(adaptation, "compute_outcomes", record_outcomes)
    (table,) = adaptation.adaptation(create_context(site, "receiver2-channel6.pcap")).sections
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
    assert [row["Receiver"] for row in rows] == ["receiver2"] * 4 + ["All"] * 4
    assert [row["CCR"].mean for row in rows[:4]] == [0, 0, 1, 1]
    assert [row["Refused"].mean for row in rows[:4]] == [0, 1, 0, 0]
    for frames, scored_frames in zip(calls, scored[1:4] + scored[5:], strict=True):
        assert set(frames.time).isdisjoint(scored_frames.time)
    spoofed = calls[2]
    assert spoofed.names == site.model.devices
    assert len(set(spoofed.capture)) == 4
    assert any(name.startswith("radio5") for name in spoofed.capture)


@pytest.mark.parametrize("capture_name", ["hall.pcap", "receiver1.pcap"])
def test_one_receiver_is_not_applicable(site, capture_name):
    with pytest.raises(NotApplicableError):
        adaptation.adaptation(create_context(site, capture_name))
