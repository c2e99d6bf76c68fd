"""The speed of the default preset's target step: alone, in bfloat16, and under vmap."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import jax

from csi2q_jax import load_config, train_together
from experiments.benchmarks.measurement import Measurement

_SINGLE_TARGET_PHASE = {"report": False, "openmax.validation_fraction": 0}


class _PhaseFinishedError(Exception):
    """Ends the runs before their calibration, which is not measured."""


def run_benchmark(quick: bool) -> Iterator[Measurement]:
    """Yields the measurements; with fewer steps and seeds if `quick`."""
    max_seed_count = 16 if jax.default_backend() == "cpu" else 64
    step_count, seed_count = (500, 2) if quick else (1000, max_seed_count)
    base_rate = _measure_step_rate(step_count, 1, "float32")
    yield Measurement("target steps, one run", base_rate, "steps/s")
    rate = _measure_step_rate(step_count, 1, "bfloat16")
    yield Measurement("target steps, one run in bfloat16", rate, "steps/s", base_rate, "float32")
    rate = _measure_step_rate(step_count, seed_count, "float32")
    yield Measurement(f"target steps, {seed_count} seeds", rate, "steps/s", base_rate, "one run")


def _measure_step_rate(step_count: int, seed_count: int, dtype: str) -> float:
    """Returns the steps per second of all runs together, without compilation and saving."""
    timestamps: list[tuple[int, float]] = []

    def record_progress(phase: str, completed_steps: int, total_steps: int) -> None:
        if phase == "target":
            timestamps.append((completed_steps, time.perf_counter()))
            if completed_steps == total_steps:
                raise _PhaseFinishedError

    overrides = _SINGLE_TARGET_PHASE | {"train.min_steps": step_count, "model.dtype": dtype}
    configs = [load_config("default", overrides | {"seed": seed}) for seed in range(seed_count)]
    with tempfile.TemporaryDirectory() as temporary, contextlib.suppress(_PhaseFinishedError):
        workdirs = [Path(temporary, str(config.seed)) for config in configs]
        train_together(configs, workdirs, progress=record_progress)
    (first_step, start_time), (last_step, stop_time) = timestamps[2], timestamps[-2]
    return seed_count * (last_step - first_step) / (stop_time - start_time)
