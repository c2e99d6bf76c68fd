import numpy as np
import pytest

from csi2q_jax import load_config, read_capture
from csi2q_jax.captures import reading
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets import sampling
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.reporting.caveats import list_caveats
from csi2q_jax.training.data import load_task
from experiments.benchmarks.capture_files.builders import SUBCARRIERS, channel, write_nexmon

A, B = (f"02:00:00:00:00:0{letter}" for letter in "ab")


def sample_indices(lengths, max_examples, antenna_count=1):
    """Returns the indices of the frames that remain of each capture."""
    sample = sampling.DirectorySample(max_examples)
    for length in lengths:
        samples = np.broadcast_to(np.arange(length)[:, None, None], (length, antenna_count, 1))
        sample.add_capture(make_frames(samples, np.full(length, "a"), np.full(length, "x"), ""))
    indices = [part.samples[:, 0, 0].real.astype(int) for part in sample.collect_parts()]
    assert sample.dropped_count == sum(lengths) - sum(map(len, indices))
    return [x.tolist() for x in indices]


def test_long_captures_keep_evenly_spread_runs_and_short_ones_stay_whole():
    lengths = [20_000, 350, 5_000, 9_000]
    indices = sample_indices(lengths, 6_800, antenna_count=2)
    assert [*map(len, indices)] == [1000, 350, 1000, 1000]
    for length, kept in zip(lengths[::2], indices[::2], strict=True):
        runs = np.reshape(kept, (10, 100))
        assert (np.diff(runs) == 1).all()
        assert np.diff([*runs[:, 0], length]).max() < 2 * length / 10
    assert sample_indices(lengths[::-1], 6_800, antenna_count=2) == indices[::-1]


@pytest.mark.parametrize(
    ("max_examples", "expected"), [(0, [500, 30]), (530, [500, 30]), (1, [100, 30])]
)
def test_no_capture_is_lost_and_data_within_the_limit_is_whole(max_examples, expected):
    assert [*map(len, sample_indices([500, 30], max_examples))] == expected


def test_a_large_file_keeps_runs_of_each_transmitter(tmp_path, monkeypatch):
    monkeypatch.setattr(sampling, "_MAX_WHOLE_FILE_BYTES", 0)
    monkeypatch.setattr(reading, "BLOCK_SIZE", 50_000)
    path = write_nexmon(tmp_path / "a.pcap", channel(SUBCARRIERS, 4000), [A, A, A, B] * 1000)
    whole, sample = read_capture(path), sampling.read_capture_sample(path, 1200)
    assert 1000 <= len(sample) <= 1200
    assert sample.skipped == {sampling.SAMPLING_REASON: 4000 - len(sample)}
    for mac in (A, B):
        is_kept = np.isin(whole.time[whole.mac == mac], sample.time).reshape(-1, 100)
        assert (is_kept == is_kept[:, :1]).all()
        assert is_kept.mean() == pytest.approx(0.3, abs=0.1)
    np.testing.assert_array_equal(sample.csi, whole.csi[np.isin(whole.time, sample.time)])


def test_a_run_states_that_its_directory_was_sampled(tmp_path):
    for seed, (name, mac) in enumerate({"lamp": A, "phone": B}.items()):
        write_nexmon(tmp_path / name / "a.pcap", channel(SUBCARRIERS, 1000, seed=seed), mac)
    overrides = {"data.path": tmp_path, "data.max_examples": 600, "data.test_fraction": 0}
    settings = parse_settings(load_config("default", overrides))
    task = load_task(settings)
    assert "used a sample" in list_caveats(task, settings)[-1]
    assert task.enrolled.device.tolist() == 300 * ["lamp"] + 300 * ["phone"]
    assert any("1400 frames" in note and "data.max_examples=0" in note for note in task.notes)
