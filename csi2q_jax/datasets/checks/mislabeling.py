"""Captures whose address and fingerprint both differ from those of their device."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.addresses import INJECTION_MACS, group_by_mac
from csi2q_jax.datasets.checks.fingerprints import (
    Similarities,
    cross_validate_similarities,
    estimate_fingerprints,
)
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME
from csi2q_jax.utils.grouping import encode_labels
from csi2q_jax.utils.mac_addresses import are_distinct_burned_in_addresses, is_locally_administered

if TYPE_CHECKING:
    from jaxtyping import Float

# A test directory with such a name may collect any number of transmitters.
_MIXED_DIRECTORY_NAME = re.compile(
    r"(unknown|stranger|other|impost[eo]r|rogue)s?([-_ ]devices)?", re.IGNORECASE
)
# Thresholds on cosine similarity. docs/data.md gives their measured error rates.
_BURNED_IN_THRESHOLD_RANGE = (0.3, 0.7)
_MAX_MISMATCH_SIMILARITY = 0.4
# The minimum similarity to another device, and its minimum margin over the labeled device. Less
# suffices if the other device's randomized addresses explain the capture's address.
_MATCH_LIMITS = (0.75, 0.6)
_EXPLAINED_MATCH_LIMITS = (0.33, 0.25)
_MIN_MATCH_DEVICE_COUNT = 4
_MIN_GENUINE_COUNT = 4


class _Evidence(NamedTuple):
    """A candidate's mean similarities, and the own-device similarities of all other captures."""

    labeled: float
    nearest: float
    matched_label: int | None  # The other device that it clearly matches, if any.
    genuine: Float[np.ndarray, " captures"]


def find_mislabeled_captures(
    records: Sequence[CaptureRecord], mac_names: Mapping[str, str]
) -> list[Problem]:
    """Finds captures that another transmitter sent.

    A capture is a candidate if its address is not the usual one of its device, or says nothing
    about the device. The fingerprint decides, and the evidence that an error needs depends on the
    address: little for a second burned-in address, more for a randomized one, most for none.

    Args:
        records: The captures, all from one receiver type and each filed under a device.
        mac_names: Device names by address, as the user gives them.

    Returns:
        An error for each mismatch, and a warning where the evidence is weaker.
    """
    candidates = _list_candidates(records, mac_names)
    if not candidates:
        return []
    labels = encode_labels(np.array([record.device for record in records]))
    groups = np.arange(len(records))
    for indices, _ in candidates:
        groups[indices] = indices[0]
    fingerprints = estimate_fingerprints([record.csi for record in records])
    similarities = cross_validate_similarities(fingerprints, labels, groups)
    devices = sorted({record.device for record in records})
    randomizing = {r.device for r in records if r.mac and is_locally_administered(r.mac)}
    randomizes = [device in randomizing for device in devices]
    problems = []
    for indices, usual in candidates:
        captures = [records[index] for index in indices]
        is_anomalous = bool(usual) and _is_unexpectedly_random(captures[0].mac, usual[0].mac)
        evidence = _summarize_evidence(similarities, indices, randomizes, is_anomalous)
        if severity := _decide_severity(captures[0].mac, usual, evidence, len(candidates)):
            message = _describe_candidate(captures, usual, evidence, devices)
            files = tuple(str(capture.file) for capture in captures)
            problems.append(Problem(severity, "mislabeled-capture", message, files))
    return problems


def _list_candidates(
    records: Sequence[CaptureRecord], mac_names: Mapping[str, str]
) -> list[tuple[list[int], list[CaptureRecord]]]:
    """Returns the indices of each candidate, with the captures of its device's usual address."""
    shared_macs = {mac for mac, groups in group_by_mac(records).items() if len(groups) > 1}
    uninformative_macs = {"", *INJECTION_MACS, *shared_macs}
    candidates: list[tuple[list[int], list[CaptureRecord]]] = []
    by_device: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    capture_counts = Counter(record.device for record in records)
    for index, record in enumerate(records):
        if capture_counts[record.device] < 2 or _MIXED_DIRECTORY_NAME.fullmatch(record.device):
            continue
        if record.mac not in uninformative_macs:
            by_device[record.device][record.mac].append(index)
        elif not record.is_verified:
            candidates.append(([index], []))
    for device, by_mac in by_device.items():
        capture_counts_by_mac = {mac: len(indices) for mac, indices in by_mac.items()}
        usual = by_mac.pop(_select_usual_mac(capture_counts_by_mac, device, mac_names))
        for indices in by_mac.values():
            if unverified := [index for index in indices if not records[index].is_verified]:
                candidates.append((unverified, [records[index] for index in usual]))
    return candidates


def _select_usual_mac(
    capture_counts: Mapping[str, int], device: str, mac_names: Mapping[str, str]
) -> str:
    """Prefers a named address, then the most frequent one, then the more frequent address type."""
    is_mostly_local = 2 * sum(map(is_locally_administered, capture_counts)) > len(capture_counts)
    return max(
        capture_counts,
        key=lambda mac: (
            mac_names.get(mac) == device,
            capture_counts[mac],
            is_locally_administered(mac) == is_mostly_local,
        ),
    )


def _is_unexpectedly_random(mac: str, usual_mac: str) -> bool:
    return is_locally_administered(mac) and not is_locally_administered(usual_mac)


def _summarize_evidence(
    similarities: Similarities, indices: list[int], randomizes: Sequence[bool], is_anomalous: bool
) -> _Evidence:
    """`randomizes` is per device. `is_anomalous` marks a random address at a device with none."""
    labeled, nearest = similarities.labeled[indices].mean(), similarities.nearest[indices].mean()
    nearest_label, *other_labels = set(similarities.nearest_label[indices].tolist())
    explains_address = is_anomalous and randomizes[nearest_label]
    min_similarity, min_margin = _EXPLAINED_MATCH_LIMITS if explains_address else _MATCH_LIMITS
    is_match = (
        len(randomizes) >= _MIN_MATCH_DEVICE_COUNT
        and not other_labels
        and nearest > min_similarity
        and nearest - labeled > min_margin
    )
    genuine = np.delete(similarities.labeled, indices)
    matched_label = nearest_label if is_match else None
    return _Evidence(labeled, nearest, matched_label, genuine[~np.isnan(genuine)])


def _estimate_quantile(
    genuine: Float[np.ndarray, " captures"], probability: float, default: float = -1
) -> float:
    """Estimates a lower quantile of a new genuine similarity; `default` for too few samples."""
    if len(genuine) < _MIN_GENUINE_COUNT:
        return default
    # Fisher's transform makes cosines roughly normal. The factor approximates Student's t.
    transformed = np.arctanh(np.clip(genuine, -0.99, 0.99))
    z_score = -NormalDist().inv_cdf(probability)
    factor = z_score * (1 + z_score / (len(genuine) - 2))
    return float(np.tanh(transformed.mean() - factor * transformed.std(ddof=1)))


def _decide_severity(
    mac: str, usual: Sequence[CaptureRecord], evidence: _Evidence, candidate_count: int
) -> Literal["error", "warning"] | None:
    def is_outlier(significance: float, default: float = -1) -> bool:
        # Bonferroni's correction, because one false error stops the run.
        quantile = _estimate_quantile(evidence.genuine, significance / candidate_count, default)
        return evidence.labeled < min(quantile, _MAX_MISMATCH_SIMILARITY)

    matches_other = evidence.matched_label is not None
    if not usual:
        return "error" if matches_other and is_outlier(0.5, default=0.2) else None
    low_quantile = _estimate_quantile(evidence.genuine, 0.15)
    if are_distinct_burned_in_addresses(mac, usual[0].mac):
        threshold = np.clip(low_quantile, *_BURNED_IN_THRESHOLD_RANGE)
        # NaN, for lack of a second device, does not confirm the label.
        return "warning" if evidence.labeled >= threshold else "error"
    if is_locally_administered(usual[0].mac) and not is_locally_administered(mac):
        return "error" if evidence.labeled < min(low_quantile, _MAX_MISMATCH_SIMILARITY) else None
    if matches_other and _is_unexpectedly_random(mac, usual[0].mac):
        return "error"
    randomizes_address = len(usual) == 1 and is_locally_administered(mac)
    if is_outlier(0.001 if randomizes_address else 0.025) or (matches_other and is_outlier(0.1)):
        return "error"
    return "warning" if is_outlier(0.15, default=0.2) else None


def _describe_candidate(
    captures: Sequence[CaptureRecord],
    usual: Sequence[CaptureRecord],
    evidence: _Evidence,
    devices: Sequence[str],
) -> str:
    record = captures[0]
    message = f"{format_list(capture.file for capture in captures)}: filed under {record.device}"
    if usual:
        usual_files = format_list(capture.file for capture in usual)
        message += f", but sent by {record.mac}, not by {usual[0].mac} ({usual_files})"
    if np.isnan(evidence.labeled):
        message += ". Without a second device, the fingerprints cannot be compared"
    else:
        message += f". The fingerprint's similarity to {record.device} is {evidence.labeled:.2f}"
    if len(evidence.genuine) >= _MIN_GENUINE_COUNT:
        message += f" (typically {np.median(evidence.genuine):.2f})"
    if evidence.matched_label is not None:
        message += f", and to {devices[evidence.matched_label]} it is {evidence.nearest:.2f}"
    entry = record.mac if usual else "/".join((*record.levels[1:-1], record.file.name))
    return (
        f"{message}. Move or remove the captures of another transmitter. If the label is right, "
        f"list {entry} in {VERIFIED_FILE_NAME} in the directory of {record.device}."
    )
