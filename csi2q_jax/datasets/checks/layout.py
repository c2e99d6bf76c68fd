"""Data directories whose first level is not the devices."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.fingerprints import (
    cross_validate_similarities,
    estimate_fingerprints,
)
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME
from csi2q_jax.utils.grouping import encode_labels
from csi2q_jax.utils.mac_addresses import is_locally_administered

_SPLIT_NAME = re.compile(
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?)|val(?:id(?:ation)?)?|eval(?:uation)?"
    r"|hold[-_ ]?out|held[-_ ]?out|calib(?:ration)?)(?:[-_ ]?(?:set|data|split))?",
    re.IGNORECASE,
)
_TIME_NAME = re.compile(
    r"(?:day|week|session|date)[-_ ]?(?:\d[-\d_.]*|[a-z])"
    r"|(?:mon|tues|wednes|thurs|fri|satur|sun)day"
    r"|20\d\d[-_.]?[01]\d[-_.]?[0-3]\d(?:[-_ T][-\d_.:]+)?|\d\d?[-_.]\d\d?[-_.]20\d\d",
    re.IGNORECASE,
)
_CONDITION_NAME = re.compile(
    r"(?:room|loc(?:ation)?|pos(?:ition)?|place|site|scene|run|trial|flight|rx|receiver"
    r"|ch(?:annel)?)[-_ ]?(?:\d[-\d_.]*|[a-z])",
    re.IGNORECASE,
)
_MIN_MATCH_RATE, _MIN_MATCH_RATE_GAIN = 0.7, 0.2
_MIN_SIMILARITY_GAIN = 0.4


def get_split_role(name: str) -> str:
    """Classifies a directory name.

    Args:
        name: Name of a directory.

    Returns:
        "train", "test" or "validation" if the name is that of a split; otherwise the empty string.
    """
    match = _SPLIT_NAME.fullmatch(name)
    return (match.lastgroup or "validation") if match else ""


def find_split_directories(root: Path, paths: Iterable[Sequence[str]]) -> list[Problem]:
    """Finds splits, such as `train/` and `val/`, at the level of the devices.

    One directory with such a name is a device, unless it has subdirectories.

    Args:
        root: The data directory.
        paths: The path components below `root` of each capture, beginning with its device.

    Returns:
        At most one error.
    """
    split_paths = [levels for levels in paths if len(levels) > 1 and get_split_role(levels[0])]
    names = sorted({levels[0] for levels in split_paths}, reverse=True)
    if len(names) < 2 and all(len(levels) == 2 for levels in split_paths):
        return []
    names.sort(key=lambda name: get_split_role(name) != "train")
    message = (
        f"{root}: holds {' and '.join(f'{name}/' for name in names)}, which would be taken for "
        f"devices. Give one split, such as {root / names[0]}, as data.path, and another as "
        "data.test_path; validation captures are held out from data.path. If a device does have "
        "such a name, rename its directory."
    )
    return [Problem("error", "split-directories", message, tuple(str(root / n) for n in names))]


def find_misordered_levels(
    root: Path, records: Sequence[CaptureRecord], verified_devices: Collection[str]
) -> list[Problem]:
    """Finds layouts such as `<day>/<device>/<file>`, in which the first level is not the devices.

    The evidence is the addresses where they differ, and otherwise the names and the fingerprints.

    Args:
        root: The data directory.
        records: Its captures, each filed under a device.
        verified_devices: Directories that the user confirms to be devices.

    Returns:
        At most one error.
    """
    records = [record for record in records if record.device not in verified_devices]
    devices = sorted({record.device for record in records})
    if not records or not (evidence := _find_evidence(records, devices)):
        return []
    message = (
        f"{root}: {format_list(devices)} would be taken for devices, but {evidence}. Arrange the "
        "captures as <device>/<capture> or <device>/<day>/<capture>, or give the directory that "
        f"holds the devices. If these are the devices, create a {VERIFIED_FILE_NAME} in each."
    )
    return [Problem("error", "misordered-levels", message, tuple(str(root / n) for n in devices))]


def _find_evidence(records: Sequence[CaptureRecord], devices: Sequence[str]) -> str:
    addressed = [record for record in records if record.mac]
    has_several_macs = len({record.mac for record in addressed}) > 1
    match_rate = _compute_match_rate(addressed, 0) if has_several_macs else 0
    levels = [
        level
        for level in range(1, max(len(record.levels) for record in records))
        if not _are_condition_names({_get_name(record, level) for record in records})
    ]
    for level in levels if has_several_macs else ():
        stable = _select_stable_addresses(addressed, level)
        min_match_rate = max(_MIN_MATCH_RATE, match_rate + _MIN_MATCH_RATE_GAIN)
        if (
            2 * len(stable) > len(addressed)
            and _compute_match_rate(stable, level) >= min_match_rate
        ):
            return f"the MAC addresses follow {_describe_level(stable, level)}"
    if match_rate >= _MIN_MATCH_RATE and len(devices) > 1:
        return ""
    if 2 * sum(bool(_TIME_NAME.fullmatch(name)) for name in devices) > len(devices):
        return f"their names are days or sessions, as in {records[0].file}"
    for level in levels:
        if _has_recurring_names(records, level) and (
            (_are_condition_names(devices) and len(records[0].levels) > level + 1)
            or _compute_similarity_gain(records, level) > _MIN_SIMILARITY_GAIN
        ):
            return f"the devices appear to be {_describe_level(records, level)}"
    return ""


def _get_name(record: CaptureRecord, level: int) -> str:
    return record.levels[min(level, len(record.levels) - 1)]


def _describe_level(records: Sequence[CaptureRecord], level: int) -> str:
    examples = {_get_name(record, level): record.file for record in records}
    return f"the names {format_list(examples)}, as in {next(iter(examples.values()))}"


def _are_condition_names(names: Collection[str]) -> bool:
    """Whether most of `names` denote a time, a location or another recording condition."""
    matches = [_TIME_NAME.fullmatch(name) or _CONDITION_NAME.fullmatch(name) for name in names]
    return 2 * sum(map(bool, matches)) > len(names)


def _has_recurring_names(records: Sequence[CaptureRecord], level: int) -> bool:
    """Whether most names at `level`, and at least two, occur under several first-level names."""
    pairs = {(_get_name(record, level), record.device) for record in records}
    parent_counts = Counter(name for name, _ in pairs)
    return 2 * sum(count > 1 for count in parent_counts.values()) > max(len(parent_counts), 2)


def _select_stable_addresses(records: Sequence[CaptureRecord], level: int) -> list[CaptureRecord]:
    """Omits captures whose address could match a name at `level` only because both are unique."""
    devices_by_mac = defaultdict(list)
    for record in records:
        devices_by_mac[record.mac].append(record.device)

    def is_stable(record: CaptureRecord) -> bool:
        devices = devices_by_mac[record.mac]
        is_directory = level < len(record.levels) - 1
        is_persistent = len(devices) > 1 or not is_locally_administered(record.mac)
        return devices[0] != devices[-1] or (is_directory and is_persistent)

    return list(filter(is_stable, records))


def _compute_match_rate(records: Sequence[CaptureRecord], level: int) -> float:
    """Returns the fraction of captures in a greedy one-to-one matching of names and addresses."""
    pair_counts = Counter((_get_name(record, level), record.mac) for record in records)
    names, macs, matched_count = set(), set(), 0
    for (name, mac), count in pair_counts.most_common():
        if name not in names and mac not in macs:
            names.add(name)
            macs.add(mac)
            matched_count += count
    return matched_count / len(records)


def _compute_similarity_gain(records: Sequence[CaptureRecord], level: int) -> float:
    """Returns how much better the names at `level` group the fingerprints than the first level."""
    fingerprints = estimate_fingerprints([record.csi for record in records])
    parents, children = (
        encode_labels(np.array([_get_name(record, index) for record in records]))
        for index in (0, level)
    )
    parent_similarity, child_similarity = (
        np.nan_to_num(cross_validate_similarities(fingerprints, labels, groups).labeled).mean()
        for labels, groups in ((parents, children), (children, parents))
    )
    return float(child_similarity - max(parent_similarity, 0))
