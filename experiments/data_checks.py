"""Measures the detection and false error rates of the label checks on correctly labeled data.

Usage: python -m experiments.data_checks DIRECTORY...
"""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.scanning import DirectoryScan, scan_directory
from csi2q_jax.datasets.validation import find_problems

TRIAL_COUNT = 100
Records = list[CaptureRecord]


def refile_capture(record: CaptureRecord, device: str) -> CaptureRecord:
    """Returns `record` as if its file were in the directory of `device`."""
    return dataclasses.replace(record, device=device, levels=(device, *record.levels[1:]))


def plant_enrolled_capture(records: Records, rng: np.random.Generator) -> Records:
    """Moves a random capture to another device."""
    moved = records[rng.integers(len(records))]
    device = str(rng.choice(sorted({record.device for record in records} - {moved.device})))
    return [refile_capture(record, device) if record is moved else record for record in records]


def plant_unknown_capture(records: Records, rng: np.random.Generator) -> Records:
    """Moves a random capture to another device, and removes the rest of its own device."""
    planted = plant_enrolled_capture(records, rng)
    pairs = zip(records, planted, strict=True)
    source = next(before.device for before, after in pairs if before is not after)
    return [record for record in planted if record.device != source]


def select_subset(records: Records, rng: np.random.Generator) -> Records:
    """Selects two or more random devices, and one or more random captures of each."""
    devices = rng.permutation(sorted({record.device for record in records}))
    subset = []
    for device in devices[: rng.integers(2, len(devices) + 1)]:
        captures = [record for record in records if record.device == device]
        order = rng.permutation(len(captures))[: rng.integers(1, len(captures) + 1)]
        subset += [captures[index] for index in order]
    return subset


def randomize_one_device(records: Records, rng: np.random.Generator) -> Records:
    """Gives each capture of one device of a subset its own locally administered address."""
    subset = select_subset(records, rng)
    return [
        dataclasses.replace(record, mac="da:" + rng.bytes(5).hex(":"))
        if record.device == subset[0].device
        else record
        for record in subset
    ]


def remove_addresses(records: Records) -> Records:
    """Returns `records` as if their format did not record addresses."""
    return [dataclasses.replace(record, mac="", runner_up_macs=()) for record in records]


TRIALS: dict[str, Callable[[Records, np.random.Generator], Records]] = {
    "Capture of another device": plant_enrolled_capture,
    "Capture of an unknown device": plant_unknown_capture,
    "Capture of another device, no MACs": lambda records, rng: remove_addresses(
        plant_enrolled_capture(records, rng)
    ),
    "Correct subset": select_subset,
    "Correct subset, one device randomizes its MAC": randomize_one_device,
    "Correct subset, no MACs": lambda records, rng: remove_addresses(select_subset(records, rng)),
}


def count_errors(records: Sequence[CaptureRecord], trial: str, trial_count: int) -> int:
    """Counts the trials in which the checks report an error.

    Args:
        records: Correctly labeled captures.
        trial: A key of `TRIALS`.
        trial_count: Number of random modifications of `records`.

    Returns:
        The number of modifications that would stop training.
    """
    rng = np.random.default_rng(0)
    scans = (
        DirectoryScan(Path(), None, TRIALS[trial](list(records), rng), frozenset(), [])
        for _ in range(trial_count)
    )
    return sum(
        any(problem.severity == "error" for problem in find_problems([scan], {})) for scan in scans
    )


def main(directories: Sequence[str]) -> None:
    """Prints a Markdown table with one column for each of `directories`."""
    columns = [scan_directory(Path(path), {}, keep_samples=False).records for path in directories]
    print("| Trial |", " | ".join(directories), "|\n|", " --- |" * (len(directories) + 1))
    for trial in TRIALS:
        counts = (str(count_errors(records, trial, TRIAL_COUNT)) for records in columns)
        print("|", trial, "|", " | ".join(counts), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
