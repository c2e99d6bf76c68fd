import dataclasses

import numpy as np
import pytest

from csi2q_jax import InputError, load_config
from csi2q_jax.datasets import splits
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.training.data import load_task


def make_random_frames(sizes, seed=0):
    """`sizes` maps each device to the frame counts of its captures."""
    pairs = [
        (d, f"{d}/{c}")
        for d, lengths in sizes.items()
        for c, n in enumerate(lengths)
        for _ in range(n)
    ]
    samples = np.random.default_rng(seed).normal(size=(len(pairs), 1, 52))
    return make_frames(samples, *zip(*pairs, strict=True), "test")


@pytest.mark.parametrize("seed", range(10))
def test_captures_stay_whole_and_each_device_is_on_both_sides(seed):
    rng = np.random.default_rng(seed)
    frames = make_random_frames({d: rng.integers(1, 60, rng.integers(2, 9)) for d in "abcd"})
    retained, held_out = splits.hold_out(frames, 0.25, seed)
    assert (retained ^ held_out).all()
    assert not set(frames.capture[retained]) & set(frames.capture[held_out])
    assert frames[retained].names == frames[held_out].names == tuple("abcd")
    assert splits.describe_split(frames[retained], frames[held_out]) == "whole captures"


def test_a_single_capture_holds_out_its_last_frames_after_a_gap():
    frames = make_random_frames({"a": [100]})
    retained, held_out = splits.hold_out(frames, 0.2, 0)
    np.testing.assert_array_equal(np.flatnonzero(retained), np.arange(75))
    np.testing.assert_array_equal(np.flatnonzero(held_out), np.arange(80, 100))
    assert "after a gap" in splits.describe_split(frames[retained], frames[held_out])


def test_the_random_split_is_labeled():
    frames = make_random_frames({"a": [50, 50]})
    retained, held_out = splits.hold_out(frames, 0.2, 0, at_random=True)
    assert held_out.sum() == 20
    assert len(set(frames.capture[held_out])) == 2
    assert "optimistic" in splits.describe_split(frames[retained], frames[held_out], at_random=True)


def test_a_copy_on_both_sides_is_detected():
    train, test = (
        make_random_frames({"a": [40], "b": [40]}),
        make_random_frames({"c": [30]}, seed=1),
    )
    splits.require_distinct_captures(train, test)
    test.samples[:10] = train.samples[50:60]
    with pytest.raises(InputError, match="b/0 and c/0 hold identical frames"):
        splits.require_distinct_captures(train, test)


@pytest.mark.parametrize("seed", range(5))
def test_whole_days_are_held_out_of_a_device_that_has_several(seed):
    """Device a has four captures on each of three days, and b has four on one day."""
    frames = make_random_frames({"a": [10] * 12, "b": [10] * 4})
    days = np.arange(160) // 40
    frames = dataclasses.replace(frames, time=1.7e9 + 86_400 * days + np.arange(160))
    retained, held_out = splits.hold_out(frames, 0.25, seed, by_day=True)
    assert (retained ^ held_out).all()
    assert sorted(np.bincount(days, held_out)[:3]) == [0, 0, 40] and held_out[120:].sum() == 10


def test_a_clock_without_a_date_gives_no_days():
    frames = make_random_frames({"a": [10] * 8})
    frames = dataclasses.replace(frames, time=86_400.0 * (np.arange(80) // 40))
    assert splits.hold_out(frames, 0.25, 0, by_day=True)[1].sum() == 20


@pytest.mark.parametrize(("hold_out_days", "expected_count"), [(True, 40), (False, 20)])
def test_calibration_holds_out_days_unless_that_is_disabled(hold_out_days, expected_count):
    frames = make_random_frames({"a": [10] * 8})
    frames = dataclasses.replace(frames, time=1.7e9 + 86_400 * (np.arange(80) // 40))
    changes = {"data.test_fraction": 0} | (
        {} if hold_out_days else {"openmax.hold_out_days": False}
    )
    assert (
        load_task(load_config("default", changes), frames).validation_mask.sum() == expected_count
    )
