"""The time and memory of `csi2q train`, report included, against the size of its data."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from csi2q_jax.datasets.simulated import simulated_csi
from experiments.benchmarks.capture_files.builders import write_nexmon
from experiments.benchmarks.measurement import CommandCost, Measurement, measure_command

_SIMULATED_CAPTURE_LENGTH = 100


class DataSize(NamedTuple):
    """The numbers of devices, of captures per device, and of frames per capture."""

    devices: int
    captures: int
    frames: int


def run_benchmark(quick: bool) -> Iterator[Measurement]:
    """Yields the measurements for one epoch of the default preset; on less data if `quick`."""
    base_size = DataSize(5 if quick else 50, 5, _SIMULATED_CAPTURE_LENGTH)
    base_seconds = measure_training(base_size).seconds
    yield Measurement(f"train, {np.prod(base_size):,} frames", base_seconds, "s")
    for dimension, count in base_size._asdict().items():
        seconds = measure_training(base_size._replace(**{dimension: 10 * count})).seconds
        yield Measurement(f"train, ten times the {dimension}", seconds / base_seconds, "times")
    if not quick:
        cost = measure_training(DataSize(100, 10, 10_000))
        yield Measurement("train, 10 million frames", cost.seconds, "s")
        yield Measurement("train, 10 million frames, peak memory", cost.peak_megabytes, "MB")


def measure_training(size: DataSize) -> CommandCost:
    """Writes Nexmon captures of `size`, at 330 bytes per frame, and trains on them."""
    shape = size.devices, size.captures, _SIMULATED_CAPTURE_LENGTH
    frames = simulated_csi(0, devices=shape[0], places=shape[1], frames=shape[2])
    captures, rng = frames.samples.reshape(*shape, 1, -1), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as temporary:
        data_directory = Path(temporary, "data")
        for device, location in np.ndindex(shape[:2]):
            # A longer capture repeats its frames with other phases, which is faster to simulate.
            phasors = np.exp(2j * np.pi * rng.random((size.frames, 1, 1), np.float32))
            csi = captures[device, location, np.arange(size.frames) % shape[2]] * phasors
            write_nexmon(data_directory / f"device{device}" / f"{location}.pcap", csi)
        flags = f"--config.data.path={data_directory}", "--config.train.epochs=1"
        return measure_command("train", "--workdir", Path(temporary, "run"), *flags)
