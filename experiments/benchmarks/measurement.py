"""The result type and the timers that all benchmarks share."""

import os
import subprocess
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

CSI2Q = Path(sys.executable).with_name("csi2q")
# Speed does not depend on how well a network is trained.
SHORT_TRAINING = {"report": False, "train.epochs": 1, "train.min_steps": 0}

# A forked process inherits its parent's peak memory, so a small intermediate process starts it.
_MEASURE_CHILD = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


class Measurement(NamedTuple):
    """One line of output.

    Attributes:
        label: What was measured.
        value: The result for csi2q_jax.
        unit: "s" or "ms" for a duration. With any other unit, higher is better.
        baseline_value: The baseline's result, if there is one.
        baseline_name: Its name.
    """

    label: str
    value: float
    unit: str
    baseline_value: float | None = None
    baseline_name: str = ""

    def __str__(self) -> str:
        line = f"{self.label:<66}{self.value:>14,.2f} {self.unit:<9}"
        if not self.baseline_value:
            return line.rstrip()
        ratio = self.value / self.baseline_value
        speedup = 1 / ratio if self.unit in ("s", "ms") else ratio
        return f"{line}{speedup:8.2f}x {self.baseline_name} ({self.baseline_value:,.2f})"


class CommandCost(NamedTuple):
    """The wall-clock time and the peak resident memory of a process."""

    seconds: float
    peak_megabytes: float


def time_function(function: Callable[[], object], repeats: int = 5, call_count: int = 1) -> float:
    """Returns the seconds per call, as the minimum over `repeats` loops of `call_count` calls."""
    return min(timeit.repeat(function, number=call_count, repeat=repeats)) / call_count


def create_uncached_environment() -> dict[str, str]:
    """Returns environment variables with which a command compiles everything again."""
    return os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false"}


def measure_report_seconds(workdir: Path) -> float:
    """Returns the report's duration. A run writes it between model.json and metrics.json."""
    before, after = workdir / "model" / "model.json", workdir / "metrics.json"
    return after.stat().st_mtime - before.stat().st_mtime


def measure_command(*arguments: str | Path, cache_directory: Path | None = None) -> CommandCost:
    """Runs `csi2q` in a new process.

    Args:
        arguments: Its command line.
        cache_directory: The parent of the compilation cache. Without it, there is no cache.

    Returns:
        The time and the memory that the process used.
    """
    environment = create_uncached_environment()
    if cache_directory:
        environment = os.environ | {"XDG_CACHE_HOME": str(cache_directory)}
    start_time = timeit.default_timer()
    command = [sys.executable, "-S", "-c", _MEASURE_CHILD, CSI2Q, *arguments]
    max_rss = int(subprocess.check_output(command, env=environment))
    peak_bytes = max_rss * (1 if sys.platform == "darwin" else 1024)
    return CommandCost(timeit.default_timer() - start_time, peak_bytes / 1e6)
