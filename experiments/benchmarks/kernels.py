"""The speed of the transform against NumPy, and of the Weibull fit against SciPy."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from scipy import stats

from csi2q_jax import transform
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.openset.weibull import fit_weibull
from csi2q_jax.utils.batching import map_rows
from experiments.benchmarks.measurement import Measurement, time_function
from experiments.benchmarks.numpy_transform import transform_with_numpy

# `map_rows` is timed only on arrays of many batches.
_MIN_BATCHED_FRAMES = 10_000


def run_benchmark(quick: bool) -> Iterator[Measurement]:
    """Yields the measurements, without compilation time; on smaller inputs if `quick`."""
    samples = simulated_csi(0, devices=10, places=10, frames=100).samples[:, 0]
    errors = np.abs(transform(samples)[0] - transform_with_numpy(samples)[0]).max(1)
    assert np.mean(errors < 1e-3) > 0.99
    for frame_count in (1, 100, 10_000) if quick else (1, 100, 10_000, 200_000):
        csi = np.resize(samples, (frame_count, 52))
        numpy_rate = _measure_rate(transform_with_numpy, csi)
        functions: dict[str, Callable] = {"transform": transform}
        if frame_count >= _MIN_BATCHED_FRAMES:
            functions["transform through map_rows"] = functools.partial(map_rows, transform)
        for name, function in functions.items():
            label, rate = f"{name}, {frame_count:,} frames", _measure_rate(function, csi)
            yield Measurement(label, rate, "frames/s", numpy_rate, "NumPy")
    for device_count in (85,) if quick else (85, 1000):
        tails = np.sort(np.random.default_rng(0).weibull(3, (device_count, 300)))[:, -20:]
        seconds = time_function(
            functools.partial(_call_blocking, fit_weibull, np.float32(tails), tails > 0)
        )
        scipy_seconds = time_function(functools.partial(_fit_with_scipy, tails), 1)
        label = f"Weibull fits, {device_count:,} devices"
        yield Measurement(label, 1e3 * seconds, "ms", 1e3 * scipy_seconds, "SciPy")


def _measure_rate(function: Callable[[np.ndarray], Any], csi: np.ndarray) -> float:
    call = functools.partial(_call_blocking, function, csi)
    return len(csi) / time_function(call, call_count=max(1, 1000 // len(csi)))


def _call_blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    return jax.block_until_ready(function(*arguments))


def _fit_with_scipy(tails: np.ndarray) -> list[tuple[float, ...]]:
    return [stats.weibull_min.fit(tail, floc=0) for tail in tails]
