"""The speed and memory of `csi2q watch`, and the duration of `csi2q enroll`.

The model has the default preset's size, and is trained briefly on simulated devices. The watched
frames pass through a pipe. Times include process start and compilation.
"""

import itertools
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Complex

from csi2q_jax import load_config, train_and_evaluate
from csi2q_jax.datasets.simulated import simulated_csi
from csi2q_jax.watching.tracker import STRIDE
from experiments.benchmarks.capture_files.builders import nexmon_bytes, write_nexmon
from experiments.benchmarks.measurement import CSI2Q, Measurement, measure_command
from experiments.benchmarks.readers import PCAP_HEADER_BYTES

_DEVICE_COUNT, _LOCATION_COUNT, _CAPTURE_LENGTH = 10, 10, 100
_BLOCK_LENGTH, _SOURCE_COUNT = 10_000, 8
# The last device is not in the training data.
_MACS = np.array([f"02:00:00:00:00:{device:02x}" for device in range(_DEVICE_COUNT + 1)])
_SHORT_TRAINING = {
    "train.epochs": 1,
    "train.min_steps": 300,
    "auxiliary.weight": 0,
    "report": False,
}


def run_benchmark(quick: bool) -> Iterator[Measurement]:
    """Yields the measurements; on shorter streams if `quick`."""
    csi = simulated_csi(
        0, devices=len(_MACS), places=_LOCATION_COUNT, frames=_CAPTURE_LENGTH
    ).samples
    csi = (2000 * csi / np.abs(csi).max(-1, keepdims=True)).reshape(len(_MACS), -1, 1, 52)
    frame_count, address_count = (100_000, 10_000) if quick else (10_000_000, 100_000)
    random_blocks = _build_random_address_blocks(csi[-1], address_count)
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        model_path = _train_model(directory, csi)
        genuine_blocks, label = [_build_genuine_block(csi)], f"{_DEVICE_COUNT} enrolled devices"
        for source_count in (1, _SOURCE_COUNT):
            yield from _time_watch(
                model_path, genuine_blocks, frame_count // 4, label, source_count
            )
        mixed_blocks = [x for block in random_blocks for x in (block, *genuine_blocks)]
        for count in (frame_count // 10, frame_count):
            label = f"those and {address_count:,} random MACs"
            yield from _time_watch(model_path, mixed_blocks, count, label, _SOURCE_COUNT)
        latency = _measure_latency(model_path, csi[0])
        yield Measurement("watch, last frame to verdict on a slow stream", 1e3 * latency, "ms")
        arguments = "--name", "new", directory / "enrollee", "--output", directory / "extended"
        cost = measure_command("enroll", model_path, *arguments)
        yield Measurement("enroll from 1,000 frames", cost.seconds, "s")


def _train_model(directory: Path, csi: Complex[np.ndarray, "devices frames 1 52"]) -> Path:
    for device, location in np.ndindex(len(_MACS), _LOCATION_COUNT):
        split = "train" if device < _DEVICE_COUNT else "enrollee"
        frames = csi[device, location * _CAPTURE_LENGTH : (location + 1) * _CAPTURE_LENGTH]
        write_nexmon(directory / split / f"radio{device}/{location}.pcap", frames, _MACS[device])
    config = load_config("default", _SHORT_TRAINING | {"data.path": directory / "train"})
    return train_and_evaluate(config, directory / "run").workdir / "model"


def _build_genuine_block(csi: Complex[np.ndarray, "devices frames 1 52"]) -> bytes:
    frame, device = np.divmod(np.arange(_BLOCK_LENGTH), _DEVICE_COUNT)
    return nexmon_bytes(csi[device, frame], _MACS[device], np.arange(_BLOCK_LENGTH) / 1e4)


def _build_random_address_blocks(
    csi: Complex[np.ndarray, "frames 1 52"], address_count: int
) -> list[bytes]:
    numbers = np.random.default_rng(0).integers(2**46, 2**48, address_count).tolist()
    macs = np.array([number.to_bytes(6).hex(":") for number in numbers])
    block = np.resize(csi, (_BLOCK_LENGTH, 1, 52))
    return [nexmon_bytes(block, block_macs) for block_macs in macs.reshape(-1, _BLOCK_LENGTH)]


def _time_watch(
    model_path: Path, blocks: list[bytes], frame_count: int, transmitters: str, source_count: int
) -> Iterator[Measurement]:
    block_count = max(frame_count // _BLOCK_LENGTH // source_count, 1)
    frame_count = block_count * _BLOCK_LENGTH * source_count

    def write_blocks(pipe: Path) -> None:
        with pipe.open("wb") as stream:
            stream.write(blocks[0][:PCAP_HEADER_BYTES])
            for block in itertools.islice(itertools.cycle(blocks), block_count):
                stream.write(memoryview(block)[PCAP_HEADER_BYTES:])

    pipes = [model_path.with_name(f"pipe{index}") for index in range(source_count)]
    for pipe in pipes:
        os.mkfifo(pipe)
        threading.Thread(target=write_blocks, args=[pipe], daemon=True).start()
    cost = measure_command("watch", model_path, *pipes)
    for pipe in pipes:
        pipe.unlink()
    label = f"watch {source_count} x {frame_count // source_count:,} frames of {transmitters}"
    yield Measurement(label, frame_count / cost.seconds, "frames/s")
    yield Measurement(f"{label}, peak memory", cost.peak_megabytes, "MB")


def _measure_latency(model_path: Path, csi: Complex[np.ndarray, "frames 1 52"]) -> float:
    """Returns the median seconds from a new address's first `STRIDE` frames to its verdict."""
    latencies, command = [], [str(CSI2Q), "watch", str(model_path), "-"]
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdin is not None and process.stdout is not None
        for index in range(20):
            content = nexmon_bytes(csi[:STRIDE], f"0a:00:00:00:00:{index:02x}")
            start_time = time.perf_counter()
            process.stdin.write(content[PCAP_HEADER_BYTES if index else 0 :])
            process.stdout.readline()
            latencies.append(time.perf_counter() - start_time)
        process.communicate()
    return float(np.median(latencies))
