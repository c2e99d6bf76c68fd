import subprocess
import sys

import jax
import numpy as np
import pytest

from csi2q_jax.inference.execution import defer_compilation, map_frames, select_execution

IMPORT_CHECK = """
import sys, jax
from csi2q_jax.cli import main

def reject_compilation(event, duration, **_):
    assert "backend_compile" not in event

jax.monitoring.register_event_duration_secs_listener(reject_compilation)
model, capture, output = sys.argv[1:]
assert main(["identify", model, capture, "--window", "10"]) == 0
assert main(["enroll", model, "--name", "new", capture, "--output", output]) == 0
assert not {"orbax", "optax", "scipy", "matplotlib", "sklearn"} & set(sys.modules)
"""


def test_the_budget_is_cumulative_and_ends_with_its_context():
    double = jax.jit(lambda x: 2 * x)
    with defer_compilation(1000):
        selected = [select_execution(double, row_count) for row_count in (500, 300, 300, 1)]
    assert [x is double for x in selected] == [False, False, True, True]
    assert select_execution(double, 1) is double


def test_interpreted_and_compiled_identification_agree(site):
    csi = site.get_csi(0).copy()
    csi[3], csi[5] = 0, np.nan
    for window in (1, 10):
        expected = site.model.identify(csi, window)
        with defer_compilation(10_000):
            actual = site.model.identify(csi, window)
        np.testing.assert_array_equal(actual.device, expected.device)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=2e-3)


def test_small_commands_compile_nothing_and_import_no_training_library(site, tmp_path):
    site.write_capture(capture := tmp_path / "new.pcap", 4, [0])
    command = [sys.executable, "-c", IMPORT_CHECK, site.model_path, capture, tmp_path / "model"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("period", [7, 10**6])
def test_absent_antennas_are_omitted_and_the_order_is_kept(period):
    samples = np.random.default_rng(0).random((6000, 3, 2)).astype(np.complex64)
    samples[np.arange(1, 6001) % period > 0, 1:] = 0
    indices, antenna_counts = np.arange(5999, 100, -1), []

    def sum_antennas(batch):
        antenna_counts.append(batch.shape[1])
        return batch.sum(1)

    actual = map_frames(sum_antennas, samples, indices)
    np.testing.assert_array_equal(actual, samples[indices].sum(1))
    assert antenna_counts.count(1) > 4 * antenna_counts.count(3)
