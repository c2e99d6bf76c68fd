"""The speed of the capture readers against csiread and SciPy, of `check`, the simulator and TFDS.

The benchmark writes its own captures. csiread is in the `benchmark` extra.
"""

import importlib.util
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat, savemat

from csi2q_jax import read_capture
from csi2q_jax.captures.formats.iq import read_recording
from csi2q_jax.datasets.published import load_dataset
from csi2q_jax.datasets.simulated import simulated_csi, simulated_iq
from experiments.benchmarks.capture_files import builders as build
from experiments.benchmarks.capture_files.esp32 import build_esp32_log
from experiments.benchmarks.capture_files.picoscenes import binary_examples
from experiments.benchmarks.measurement import CSI2Q, Measurement, measure_command, time_function

PCAP_HEADER_BYTES = 24
_SMALL_FRAME_COUNT, _LARGE_FRAME_COUNT, _QUICK_FRAME_COUNT = 200, 50_000, 2_000
# The class in csiread and its arguments, which select the smallest arrays that hold the file.
_CSIREAD_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "Nexmon 43455c0, 20 MHz": ("Nexmon", "43455c0", 20),
    "Nexmon 43455c0, 80 MHz": ("Nexmon", "43455c0", 80),
    "Nexmon 4366c0, 20 MHz": ("Nexmon", "4366c0", 20),
    "Intel 5300": ("Intel", 3, 1),
    "Intel 5300, varying streams": ("Intel", 3, 2),
    "Atheros": ("Atheros", 3, 1),
    "PicoScenes QCA9300": ("Picoscenes", {"CSI": (56, 3, 1)}),
    "PicoScenes 5300": ("Picoscenes", {"CSI": (30, 3, 1)}),
    "ESP32": ("ESP32",),
}
_READ_DIRECTORY = """
import pathlib, sys
from csi2q_jax import read_capture
for path in pathlib.Path(sys.argv[1]).glob("*/*"):
    read_capture(path)
"""


def run_benchmark(quick: bool) -> Iterator[Measurement]:
    """Yields the measurements; on smaller inputs if `quick`."""
    frame_counts = _SMALL_FRAME_COUNT, _QUICK_FRAME_COUNT if quick else _LARGE_FRAME_COUNT
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        for time_readers in (_time_capture_readers, _time_array_readers):
            for frame_count in frame_counts:
                yield from time_readers(directory, frame_count)
        for frame_count in (300,) if quick else (300, 5000):
            yield _time_check(directory / f"data-{frame_count}", 2 if quick else 20, frame_count)
        yield from _time_simulator_and_iq(directory, device_count=4 if quick else 85)
        dataset_names = ["simulated_iq"] if quick else ["simulated_iq", "simulated_csi"]
        yield from _time_dataset_builders(directory, dataset_names)
        yield from _time_inspect(directory, 20 * 10**6 if quick else 2 * 10**9)


def write_large_capture(path: Path, byte_count: int) -> int:
    """Writes a Nexmon 43455c0 capture of one transmitter, with one frame per millisecond.

    Args:
        path: The output file.
        byte_count: Its minimum size.

    Returns:
        The number of frames.
    """
    csi = build.channel(build.SUBCARRIERS, 1000)
    block = np.tile(csi * (8000 / np.abs(csi).max()), (10, 1, 1))
    frame_count = 0
    with path.open("wb") as file:
        while file.tell() < byte_count:
            times = 1.7e9 + (frame_count + np.arange(len(block))) / 1e3
            content = build.nexmon_bytes(block, time=times)
            file.write(content[PCAP_HEADER_BYTES if frame_count else 0 :])
            frame_count += len(block)
    return frame_count


def _time_reader(
    format_name: str,
    path: Path,
    frame_count: int,
    baseline: Callable[[], object] | None = None,
    baseline_name: str = "",
) -> Measurement:
    assert len(read_capture(path)) == frame_count
    rate = frame_count / time_function(partial(read_capture, path))
    baseline_rate = frame_count / time_function(baseline) if baseline else None
    label = f"read {format_name}, {frame_count:,} frames"
    return Measurement(label, rate, "frames/s", baseline_rate, baseline_name)


def _time_capture_readers(directory: Path, frame_count: int) -> Iterator[Measurement]:
    path = directory / "capture"
    esp32_log = build_esp32_log(build.channel(build.SUBCARRIERS, frame_count))
    others = {"ESP32": esp32_log, "Intel 5300, varying streams": _build_varying_log(frame_count)}
    has_csiread = importlib.util.find_spec("csiread") is not None
    for name, content in (binary_examples(frame_count) | others).items():
        path.write_bytes(content)
        baseline = None
        if has_csiread and name in _CSIREAD_ARGUMENTS:
            baseline = partial(_read_with_csiread, path, frame_count, *_CSIREAD_ARGUMENTS[name])
        yield _time_reader(name, path, frame_count, baseline, "csiread")


def _build_varying_log(frame_count: int) -> bytes:
    """In real Intel 5300 logs, the stream count varies and the antennas are permuted."""
    csi = build.channel(build.INTEL_SUBCARRIERS, frame_count, 3)
    logs = [build.intel5300_bytes(csi, streams=count, antennas=(1, 2, 0)) for count in (1, 2)]
    records = [np.frombuffer(log, np.uint8).reshape(frame_count, -1) for log in logs]
    choices = np.random.default_rng(0).integers(2, size=frame_count)
    return b"".join(records[choice][index] for index, choice in enumerate(choices))


def _read_with_csiread(path: Path, frame_count: int, class_name: str, *arguments: object) -> None:
    import csiread

    options = {"csi_only": True} if class_name == "ESP32" else {}
    reader = getattr(csiread, class_name)(str(path), *arguments, if_report=False, **options)
    reader.read()
    # For a variant that it does not support, csiread silently returns zeros.
    csi = reader.raw["CSI"]["CSI"] if class_name == "Picoscenes" else reader.csi
    assert len(csi) == frame_count and csi[-1].any()


def _time_array_readers(directory: Path, frame_count: int) -> Iterator[Measurement]:
    csi = build.channel(build.SUBCARRIERS, frame_count).astype(np.complex64)
    np.save(directory / "array.npy", csi)
    yield _time_reader(".npy", directory / "array.npy", frame_count)
    cells = np.empty((1, frame_count), object)
    cells[0] = list(csi)
    for name, variables in {".mat": {"csi": csi}, ".mat cells": {"csi_log": cells}}.items():
        savemat(path := directory / "array.mat", variables, do_compression=True)
        yield _time_reader(name, path, frame_count, partial(loadmat, path), "scipy.io.loadmat")


def _time_check(directory: Path, device_count: int, frame_count: int) -> Measurement:
    """Times `csi2q check` on 10 captures per device, against a process that only reads them."""
    capture_count = 10 * device_count
    for index in range(capture_count):
        device = index % device_count
        csi = build.generate_rayleigh_channels(frame_count, 1.5, 30, seed=index)
        path = directory / f"device{device}" / f"{index}.pcap"
        build.write_nexmon(path, csi, f"00:11:22:33:{device:02x}:00")

    def time_process(*command: str | Path) -> float:
        return time_function(partial(subprocess.check_output, [*command, directory]), 3)

    return Measurement(
        f"csi2q check, {capture_count} captures of {frame_count:,} frames",
        time_process(CSI2Q, "check"),
        "s",
        time_process(sys.executable, "-c", _READ_DIRECTORY),
        "read_capture alone",
    )


def _time_simulator_and_iq(directory: Path, device_count: int) -> Iterator[Measurement]:
    frame_count = device_count * 10 * 30
    for name, simulator in ("CSI", simulated_csi), ("IQ", simulated_iq):
        simulate = partial(simulator, 0, devices=device_count, places=10, frames=30)
        label = f"simulate {name}, {frame_count:,} frames"
        yield Measurement(
            f"{label}, first call", frame_count / time_function(simulate, 1), "frames/s"
        )
        yield Measurement(label, frame_count / time_function(simulate, 3), "frames/s")
    recording = np.pad(simulate().samples[:, 0], ((0, 0), (680, 0))).ravel()
    recording.tofile(path := directory / "recording.cf32")
    rate = len(recording) / 1e6 / time_function(partial(read_recording, path), 3)
    yield Measurement(f"find {frame_count:,} preambles in IQ", rate, "Msamples/s")


def _time_dataset_builders(directory: Path, names: list[str]) -> Iterator[Measurement]:
    def load_silently(name: str) -> None:
        # TFDS prints progress bars and notices.
        with redirect_stderr(io.StringIO()):
            load_dataset(name, data_dir=directory / "tfds")

    import_builders = partial(importlib.import_module, "csi2q_jax.datasets.builders.simulated")
    yield Measurement("import TFDS", time_function(import_builders, 1), "s")
    for name in names:
        yield Measurement(f"prepare {name}", time_function(partial(load_silently, name), 1), "s")
        yield Measurement(f"load {name}", time_function(partial(load_silently, name), 3), "s")


def _time_inspect(directory: Path, byte_count: int) -> Iterator[Measurement]:
    frame_count = write_large_capture(path := directory / "large.pcap", byte_count)
    cost = measure_command("inspect", path)
    label = f"csi2q inspect, {byte_count / 1e9:g} GB"
    yield Measurement(label, frame_count / cost.seconds, "frames/s")
    yield Measurement(f"{label}, peak memory", cost.peak_megabytes, "MB")
