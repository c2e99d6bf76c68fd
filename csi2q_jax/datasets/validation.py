"""Running all checks on scanned data directories."""

from collections.abc import Mapping, Sequence

import numpy as np
from threadpoolctl import threadpool_limits

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.addresses import find_ambiguous_transmitters, find_shared_macs
from csi2q_jax.datasets.checks.confounding import find_confounders
from csi2q_jax.datasets.checks.duplicates import find_duplicate_captures
from csi2q_jax.datasets.checks.layout import find_misordered_levels, find_split_directories
from csi2q_jax.datasets.checks.mislabeling import find_mislabeled_captures
from csi2q_jax.datasets.checks.names import find_name_conflicts, normalize_device_name
from csi2q_jax.datasets.checks.problems import Problem
from csi2q_jax.datasets.checks.receivers import find_mixed_receivers
from csi2q_jax.datasets.scanning import DirectoryScan


def find_problems(scans: Sequence[DirectoryScan], mac_names: Mapping[str, str]) -> list[Problem]:
    """Checks data directories, each by itself and all together.

    Args:
        scans: The training directory, followed by any test directories.
        mac_names: Device names by address, as the user gives them.

    Returns:
        All problems, errors first.
    """
    problems = [problem for scan in scans for problem in scan.problems]
    records = [record for scan in scans for record in scan.records]
    problems += find_receiver_and_duplicate_problems(records)
    name_sources = dict.fromkeys(mac_names.values(), "in the MAC names or the model") | {
        record.device: str(scan.root / record.device)
        for scan in scans
        for record in scan.records
        if record.device
    }
    problems += find_name_conflicts(name_sources)
    # The matrices are small, and BLAS threads slow them down on a busy machine.
    with threadpool_limits(1, "blas"):
        layout_problems = [problem for scan in scans for problem in _find_layout_problems(scan)]
        # With a wrong layout, every label is wrong, and the label checks would only repeat that.
        problems += layout_problems or _find_label_problems(scans, mac_names)
    return sorted(problems, key=lambda problem: problem.severity != "error")


def find_receiver_and_duplicate_problems(records: Sequence[CaptureRecord]) -> list[Problem]:
    """Runs the checks that do not depend on the labels.

    Args:
        records: The captures.

    Returns:
        Errors for mixed receiver types and for copies.
    """
    if not records:
        return []
    names = [str(record.file) for record in records]
    hashes = [record.frame_hashes for record in records]
    capture_indices = np.repeat(np.arange(len(records)), list(map(len, hashes)))
    return [
        *find_mixed_receivers((str(record.file), record.receiver) for record in records),
        *find_duplicate_captures(np.concatenate(hashes), capture_indices, names),
    ]


def _find_layout_problems(scan: DirectoryScan) -> list[Problem]:
    records = [record for record in scan.records if record.device]
    return find_split_directories(
        scan.root, [record.levels for record in records]
    ) or find_misordered_levels(scan.root, records, scan.verified_devices)


def _find_label_problems(
    scans: Sequence[DirectoryScan], mac_names: Mapping[str, str]
) -> list[Problem]:
    records = [record for scan in scans for record in scan.records if record.device]
    # A name conflict is reported already, so only one spelling of each name is checked.
    spellings = {normalize_device_name(r.device): r.device for r in reversed(records)}
    records = [r for r in records if spellings[normalize_device_name(r.device)] == r.device]
    mac_names = {mac: spellings.get(normalize_device_name(n), n) for mac, n in mac_names.items()}

    problems = find_ambiguous_transmitters(records)
    problems += find_shared_macs(_exclude_errors(records, problems), mac_names)
    records = _exclude_errors(records, problems)
    if len({record.receiver for record in records}) == 1:
        problems += find_mislabeled_captures(records, mac_names)
    if (training := scans[0]).frames is not None:
        antenna_counts = [record.csi.shape[1] for record in training.records]
        problems += find_confounders(training.frames, antenna_counts)
    return problems


def _exclude_errors(
    records: Sequence[CaptureRecord], problems: Sequence[Problem]
) -> list[CaptureRecord]:
    files = {file for problem in problems if problem.severity == "error" for file in problem.files}
    return [record for record in records if str(record.file) not in files]
