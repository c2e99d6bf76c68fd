"""Measure speed and memory. A speedup above 1 means that csi2q_jax is faster than the baseline."""

import argparse
import importlib
import importlib.util
import os
import platform
from pathlib import Path

import jax

from csi2q_jax.cli.process import configure_gpu_environment

_REFERENCE_BENCHMARKS = ("training", "identification")
_DATA_BENCHMARKS = (*_REFERENCE_BENCHMARKS, "commands")
_BENCHMARKS = (*_DATA_BENCHMARKS, "steps", "kernels", "scaling", "readers", "watching")


def main() -> None:
    """Runs the benchmarks that the command line names, and prints one line per measurement."""
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks", description=__doc__)
    parser.add_argument("names", nargs="+", choices=["all", *_BENCHMARKS])
    parser.add_argument("--data", type=Path, help="a directory with train/ and test/")
    parser.add_argument("--quick", action="store_true", help="use small inputs")
    arguments = parser.parse_args()
    names = _BENCHMARKS if "all" in arguments.names else arguments.names
    has_data = arguments.data and all((arguments.data / x).is_dir() for x in ("train", "test"))
    if set(names) & set(_DATA_BENCHMARKS) and not has_data:
        parser.error(
            f"{', '.join(_DATA_BENCHMARKS)} need --data, a directory with train/ and test/"
        )
    if set(names) & set(_REFERENCE_BENCHMARKS) and not importlib.util.find_spec("torch"):
        parser.error("the reference network needs PyTorch: pip install '.[benchmark]'")
    configure_gpu_environment()
    print(f"{os.cpu_count()} {platform.machine()} cores; JAX on {jax.devices()[0].device_kind}")
    for name in names:
        module = importlib.import_module(f"experiments.benchmarks.{name}")
        data_arguments = [arguments.data] if name in _DATA_BENCHMARKS else []
        for measurement in module.run_benchmark(arguments.quick, *data_arguments):
            print(measurement, flush=True)


if __name__ == "__main__":
    main()
