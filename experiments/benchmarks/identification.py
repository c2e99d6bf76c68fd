"""The speed of identification, per frame and in windows, against the reference network."""

import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

from csi2q_jax import Fingerprinter, load_config, load_folder, train_and_evaluate
from csi2q_jax.datasets.frames import select_strongest_antenna
from experiments.benchmarks import reference
from experiments.benchmarks.measurement import SHORT_TRAINING, Measurement, time_function

_WINDOW_LENGTH = 100
_IS_CPU = reference.DEVICE.type == "cpu"
_REFERENCE_BATCH_SIZES = (16, 64, 256) if _IS_CPU else (1024, 4096, 16_384)
_REFERENCE_FRAME_COUNT = 4096 if _IS_CPU else 49_152


def run_benchmark(quick: bool, data_directory: Path) -> Iterator[Measurement]:
    """Yields the measurements on the train/ and test/ of `data_directory`; smaller if `quick`."""
    frames = load_folder(data_directory / "train")[0]
    # Training frames would have fewer close matches, so their windows would take less time.
    samples = load_folder(data_directory / "test")[0].samples
    csi = np.resize(samples, (5000 if quick else 50_000, *samples.shape[1:]))
    network = reference.build_network(len(frames.names))
    # On a GPU the reference's NumPy transform dominates, so compilation would gain nothing.
    compile_options = (False, True) if _IS_CPU and not quick else (False,)
    predictors = [reference.create_predictor(network, option) for option in compile_options]
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        runs = {
            preset: train_and_evaluate(
                load_config(preset, SHORT_TRAINING), directory / preset, frames
            )
            for preset in ("default", "fast")
        }
        for batch in {1: select_strongest_antenna(csi), csi.shape[1]: csi}.values():
            rates, latencies = zip(*(_time_reference(x, batch) for x in predictors), strict=True)
            for preset, run in runs.items():
                yield from _time_api(run.model, preset, batch, max(rates), min(latencies))


def _time_reference(predict: Callable[..., object], csi: np.ndarray) -> tuple[float, float]:
    """Returns the frames per second at the best batch size, and the seconds for a single frame."""
    csi = csi[:_REFERENCE_FRAME_COUNT]
    # NumPy's idle threads would otherwise compete with PyTorch's.
    with threadpool_limits(1 if _IS_CPU else None, "blas"):
        times = [time_function(functools.partial(predict, csi, n)) for n in _REFERENCE_BATCH_SIZES]
        latency = time_function(functools.partial(predict, csi[:1], 1), call_count=200)
    return len(csi) / min(times), latency


def _time_api(
    model: Fingerprinter,
    preset: str,
    csi: np.ndarray,
    reference_rate: float,
    reference_latency: float,
) -> Iterator[Measurement]:
    label = f"identify, {preset} preset, {csi.shape[1]}-antenna frames"
    rate = len(csi) / time_function(functools.partial(model.identify, csi))
    yield Measurement(label, rate, "frames/s", reference_rate, "reference")
    rate = len(csi) / time_function(functools.partial(model.identify, csi, _WINDOW_LENGTH))
    window_label = f"{label}, windows of {_WINDOW_LENGTH}"
    yield Measurement(window_label, rate, "frames/s", reference_rate, "reference")
    latency = time_function(functools.partial(model.identify, csi[:1]), call_count=200)
    yield Measurement(
        f"{label}, latency", 1e3 * latency, "ms", 1e3 * reference_latency, "reference"
    )
