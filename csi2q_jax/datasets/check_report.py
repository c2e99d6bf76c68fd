"""The result of `csi2q check`: coverage per device, problems and recommendations."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.captures.channels import convert_mhz_to_channel
from csi2q_jax.captures.clock import UNIX_TIME_RANGE
from csi2q_jax.datasets.checks.layout import find_split_directories, get_split_role
from csi2q_jax.datasets.checks.names import find_reserved_names
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.files import resolve_data_path
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_resolution import resolve_scans
from csi2q_jax.datasets.scanning import scan_directory
from csi2q_jax.datasets.validation import find_problems
from csi2q_jax.utils.grouping import factorize_labels, find_run_starts, group_indices

_SECONDS_PER_DAY = 86_400
_RECOMMENDED_CAPTURE_COUNT = 3
_RECOMMENDED_FRAME_COUNT = 300
_RECOMMENDED_SNR_DB = 15


@dataclasses.dataclass(frozen=True)
class DeviceCoverage:
    """What one directory holds of one device. An empty list or None means not recorded.

    Attributes:
        name: Device name.
        directory: The data directory.
        captures: Number of captures.
        frames: Number of frames.
        days: UTC dates of the frames, in ISO format.
        channels: IEEE 802.11 channel numbers.
        phy_formats: PHY formats.
        snr_db: Median SNR of the frames.
        macs: Transmitter addresses.
    """

    name: str
    directory: str
    captures: int
    frames: int
    days: list[str]
    channels: list[int]
    phy_formats: list[str]
    snr_db: float | None
    macs: list[str]


@dataclasses.dataclass(frozen=True)
class CheckReport:
    """The devices of the checked directories, the problems, and what to capture next."""

    devices: list[DeviceCoverage]
    problems: list[Problem]
    recommendations: list[str]


def check_directory(
    path: str | os.PathLike[str],
    mac_names: Mapping[str, str] | None = None,
    *,
    component_order: ComponentOrder = "unknown",
) -> CheckReport:
    """Runs the checks of `load_folder`, and summarizes the data.

    Args:
        path: A data directory, or a directory with `train/` and `test/`, which are then checked
            as `data.path` and `data.test_path`.
        mac_names: Device names by address, in lower case with colons.
        component_order: As for `load_folder`.

    Returns:
        The report, with every problem.

    Raises:
        InputError: `path` does not exist.
    """
    root = resolve_data_path(path)
    roots, problems = _find_splits(root)
    scans = [scan_directory(split, mac_names or {}, keep_samples=False) for split in roots]
    scans = resolve_scans(scans, component_order)
    problems += find_problems(scans, mac_names or {})
    coverage = [summarize_coverage(scan.frames, scan.root) if scan.frames else [] for scan in scans]
    if get_split_role(roots[0].resolve().name) in ("", "train"):
        problems += _find_untrainable_devices(roots[0], [device.name for device in coverage[0]])
    problems.sort(key=lambda problem: problem.severity != "error")
    return CheckReport(
        devices=[device for devices in coverage for device in devices],
        problems=problems,
        recommendations=list(recommend_captures(coverage[0], coverage[1:])),
    )


def _find_splits(root: Path) -> tuple[list[Path], list[Problem]]:
    """Returns the data directories, training first, and an error unless `train` accepts them."""
    splits = [path for path in sorted(root.glob("*/")) if get_split_role(path.name)]
    splits.sort(key=lambda path: get_split_role(path.name) != "train")
    if len(splits) < 2:
        return [root], []
    problems = []
    if [get_split_role(path.name) for path in splits] != ["train", "test"]:
        problems += find_split_directories(root, [(path.name, "") for path in splits])
    if others := [str(path) for path in sorted(root.glob("[!.]*/")) if path not in splits]:
        message = f"Skipped {format_list(others)}: outside {format_list(splits)}."
        problems.append(Problem("warning", "skipped-directory", message, tuple(others)))
    return splits, problems


def _find_untrainable_devices(root: Path, names: Sequence[str]) -> list[Problem]:
    problems = find_reserved_names(root, names)
    if len(names) == 1:
        message = (
            f"{root}: holds only one device, {names[0]}, so a model can only verify that one. For "
            "several, give the directory that has one subdirectory per device."
        )
        problems.append(Problem("warning", "single-device", message))
    return problems


def _list_distinct(values: np.ndarray) -> list:
    return sorted(filter(None, set(values[find_run_starts(values)].tolist())))


def summarize_coverage(frames: Frames, root: Path = Path()) -> list[DeviceCoverage]:
    """Returns the captures, days, channels and SNR of each device of `frames`, under `root`."""
    frequencies = np.unique(frames.frequency_mhz)
    channels = dict(zip(frequencies.tolist(), convert_mhz_to_channel(frequencies), strict=True))
    channels = {frequency: int(number) for frequency, number in channels.items() if number > 0}
    devices = []
    names, labels = factorize_labels(frames.device)
    for name, indices in zip(names.tolist(), group_indices(labels), strict=True):
        time, snr_db = frames.time[indices], frames.snr_db[indices]
        time = time[(UNIX_TIME_RANGE[0] < time) & (time < UNIX_TIME_RANGE[1])]
        snr_db = snr_db[np.isfinite(snr_db)]
        days = _list_distinct((time // _SECONDS_PER_DAY).astype(int))
        used_frequencies = _list_distinct(np.nan_to_num(frames.frequency_mhz[indices]))
        devices.append(
            DeviceCoverage(
                name=name,
                directory=str(root),
                captures=len(_list_distinct(frames.capture[indices])),
                frames=len(indices),
                days=[str(np.datetime64(day, "D")) for day in days],
                channels=[channels[f] for f in used_frequencies if f in channels],
                phy_formats=_list_distinct(frames.phy_format[indices]),
                snr_db=round(float(np.median(snr_db)), 1) if len(snr_db) else None,
                macs=_list_distinct(frames.mac[indices]),
            )
        )
    return devices


def recommend_captures(
    training: Sequence[DeviceCoverage], test_sets: Sequence[Sequence[DeviceCoverage]]
) -> Iterator[str]:
    """Yields what to capture next, given the coverage of `training` and of the `test_sets`."""

    def format_names(names: list[str]) -> str:
        return "every device" if len(names) == len(training) > 1 else format_list(names)

    tested = [device for devices in test_sets for device in devices]
    tested_channels = {(device.name, channel) for device in tested for channel in device.channels}
    all_channels = {channel for device in training for channel in device.channels}
    trained_names, tested_names = {d.name for d in training}, {d.name for d in tested}
    recommendations = {
        f"at least {_RECOMMENDED_FRAME_COUNT} frames in total": [
            device.name for device in training if device.frames < _RECOMMENDED_FRAME_COUNT
        ],
        f"at least {_RECOMMENDED_CAPTURE_COUNT} locations, one file each, so that whole captures "
        "can be held out": [d.name for d in training if d.captures < _RECOMMENDED_CAPTURE_COUNT],
        "another day, after a power cycle, because fingerprints drift": [
            device.name for device in training if len(device.days) == 1
        ],
        f"a location closer to the receiver, for an SNR of {_RECOMMENDED_SNR_DB} dB or more": [
            d.name for d in training if d.snr_db is not None and d.snr_db < _RECOMMENDED_SNR_DB
        ],
        f"the channels that other devices use ({format_list(sorted(all_channels))})": [
            d.name for d in training if d.channels and set(d.channels) != all_channels
        ],
        "training captures on the channels of the test captures": [
            device.name
            for device in training
            if any(n == device.name and c not in device.channels for n, c in tested_channels)
        ],
        "test captures": sorted(trained_names - tested_names) if tested else [],
    }
    for recommendation, names in recommendations.items():
        if names:
            yield f"For {format_names(names)}: {recommendation}."
    if tested and tested_names <= trained_names:
        yield "For the test set: a device that is not enrolled, to measure false acceptance."
