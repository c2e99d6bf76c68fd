"""The wall-clock time of the commands that use a model, and of a small cross-validation."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from csi2q_jax import Fingerprinter, load_config, train_and_evaluate
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.simulated import simulated_csi
from experiments.benchmarks.measurement import (
    SHORT_TRAINING,
    Measurement,
    measure_command,
    time_function,
)
from experiments.benchmarks.readers import write_large_capture

_CALL_COUNT = 4
_DEVICE_COUNT, _LOCATION_COUNT, _CAPTURE_LENGTH = 6, 3, 100


def run_benchmark(quick: bool, data_directory: Path) -> Iterator[Measurement]:
    """Yields the measurements on the train/ and test/ of `data_directory`; smaller if `quick`."""
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        config = load_config("default", SHORT_TRAINING | {"data.path": data_directory / "train"})
        model_path = train_and_evaluate(config, directory / "run").workdir / "model"
        load_seconds = time_function(functools.partial(Fingerprinter.load, model_path))
        yield Measurement("Fingerprinter.load", 1e3 * load_seconds, "ms")
        yield from _time_short_commands(model_path, data_directory / "test", quick)
        yield from _time_large_capture(model_path, directory / "large.pcap", quick)
        yield _time_cross_validation(directory)


def _time_short_commands(
    model_path: Path, test_directory: Path, quick: bool
) -> Iterator[Measurement]:
    """Each command starts with an empty compilation cache, which its later calls reuse."""
    capture, device = list_files(test_directory)[0], Fingerprinter.load(model_path).devices[0]
    commands: dict[str, list[str | Path]] = {
        "--help": ["--help"],
        "inspect, a small capture": ["inspect", capture],
        "identify, a small capture": ["identify", model_path, capture],
        "evaluate, the test directory": ["evaluate", model_path, test_directory],
        "calibrate": ["calibrate", model_path, "--false-acceptance-rate", "0.01", "--output"],
        "explain, a small capture": [
            "explain",
            model_path,
            capture,
            "--device",
            device,
            "--output",
        ],
    }
    for label, arguments in commands.items():
        with tempfile.TemporaryDirectory() as temporary:
            seconds = []
            for index in range(2 if quick else _CALL_COUNT):
                name = f"page{index}.html" if arguments[0] == "explain" else f"model{index}"
                output = [Path(temporary, name)] if arguments[-1] == "--output" else []
                cost = measure_command(*arguments, *output, cache_directory=Path(temporary))
                seconds.append(cost.seconds)
        yield Measurement(f"csi2q {label}, first call", seconds[0], "s")
        yield Measurement(f"csi2q {label}", min(seconds[1:]), "s")


def _time_large_capture(model_path: Path, path: Path, quick: bool) -> Iterator[Measurement]:
    byte_count = 20 * 10**6 if quick else 2 * 10**9
    frame_count = write_large_capture(path, byte_count)
    cost = measure_command("identify", model_path, path, "--any-receiver")
    label = f"csi2q identify, {byte_count / 1e9:g} GB"
    yield Measurement(label, frame_count / cost.seconds, "frames/s")
    yield Measurement(f"{label}, peak memory", cost.peak_megabytes, "MB")


def _time_cross_validation(directory: Path) -> Measurement:
    frames = simulated_csi(0, devices=_DEVICE_COUNT, places=_LOCATION_COUNT, frames=_CAPTURE_LENGTH)
    csi = frames.samples.reshape(_DEVICE_COUNT, _LOCATION_COUNT, _CAPTURE_LENGTH, -1)
    for device, location in np.ndindex(csi.shape[:2]):
        path = directory / f"captures/radio{device}/location{location}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, csi[device, location])
    cost = measure_command(
        *("cross-validate", "--workdir", directory / "folds", "--group-by", r"location(\d+)"),
        *("--config", "fast", f"--config.data.path={directory / 'captures'}"),
    )
    label = f"csi2q cross-validate, {_LOCATION_COUNT} folds, {len(frames):,} simulated frames"
    return Measurement(label, cost.seconds, "s")
