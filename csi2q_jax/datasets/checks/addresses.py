"""Checks of each capture's transmitter address against those of the other captures."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME

# Default source addresses: of PicoScenes, FeitCSI and the Linux 802.11n CSI Tool; and of esp-csi.
INJECTION_MACS = frozenset({"00:16:ea:12:34:56", "1a:00:00:00:00:00"})
_MIN_INJECTING_DEVICE_COUNT = 3


def group_by_mac(records: Sequence[CaptureRecord]) -> dict[str, dict[str, list[CaptureRecord]]]:
    """Groups captures by their leading address, and then by device.

    Args:
        records: The captures. Those without an address are omitted.

    Returns:
        `groups[mac][device]` lists the captures of `device` that `mac` leads.
    """
    groups: dict[str, dict[str, list[CaptureRecord]]] = {}
    for record in records:
        if record.mac:
            groups.setdefault(record.mac, {}).setdefault(record.device, []).append(record)
    return groups


def find_ambiguous_transmitters(records: Sequence[CaptureRecord]) -> list[Problem]:
    """Finds captures whose device is probably the runner-up, as when an access point sends more.

    Args:
        records: The captures.

    Returns:
        One error per capture.
    """
    observed_under, leads_under = defaultdict(set), defaultdict(set)
    for record in records:
        leads_under[record.mac].add(record.device)
        for mac in (record.mac, *record.runner_up_macs):
            observed_under[mac].add(record.device)
    problems = []
    for record in records:
        is_leader_shared = len(observed_under[record.mac]) > 1
        for mac in () if record.mac in INJECTION_MACS else record.runner_up_macs:
            is_runner_up_shared = len(observed_under[mac]) > 1
            leads_elsewhere = record.device in leads_under[mac]
            # The address that occurs under other devices too is the less likely one.
            if is_leader_shared + leads_elsewhere > is_runner_up_shared:
                message = (
                    f"{record.file}: {record.mac} sent most of its frames, but the other captures "
                    f"suggest that {record.device} is {mac}. Capture with a MAC filter, or list "
                    f"the address of {record.device} in {VERIFIED_FILE_NAME} in its directory."
                )
                problems.append(
                    Problem("error", "ambiguous-transmitter", message, (str(record.file),))
                )
                break
    return problems


def find_shared_macs(
    records: Sequence[CaptureRecord], mac_names: Mapping[str, str]
) -> list[Problem]:
    """Finds addresses that lead captures of several devices.

    An injection tool's default address is legitimate. So is any address that is the usual one of
    at least three devices and of more than half of all devices.

    Args:
        records: The captures.
        mac_names: Device names by address, as the user gives them.

    Returns:
        An error for each address whose sharing is unexplained, and a warning for each other one.
    """
    capture_counts = Counter(record.device for record in records if record.mac)
    problems = []
    for mac, groups in group_by_mac(records).items():
        fractions = {name: len(group) / capture_counts[name] for name, group in groups.items()}
        regular_devices = [name for name in groups if fractions[name] > 0.5]
        if mac in INJECTION_MACS:
            expected_devices = list(groups)
        elif mac in mac_names:
            expected_devices = [mac_names[mac]]
        elif len(regular_devices) >= max(_MIN_INJECTING_DEVICE_COUNT, len(capture_counts) // 2 + 1):
            expected_devices = regular_devices
        else:
            rank = {n: (fractions[n], len(g), g[0].is_verified) for n, g in groups.items()}
            expected_devices = [max(rank, key=rank.__getitem__)]
        expected = [record for name in expected_devices for record in groups.get(name, [])]
        unexpected = [
            record
            for name in sorted(groups.keys() - expected_devices)
            for record in groups[name]
            if not record.is_verified
        ]
        if unexpected:
            problems.append(_describe_conflict(mac, expected_devices, expected, unexpected))
        elif len(groups) > 1:
            message = (
                f"{format_list(groups)} share the address {mac}, so `csi2q watch` cannot tell "
                "which of them a frame claims to be. Give each its own address to guard it."
            )
            problems.append(Problem("warning", "shared-mac", message))
    return problems


def _describe_conflict(
    mac: str,
    expected_devices: Sequence[str],
    expected: Sequence[CaptureRecord],
    unexpected: Sequence[CaptureRecord],
) -> Problem:
    devices = format_list(dict.fromkeys(record.device for record in unexpected))
    evidence = format_list(record.file for record in expected) or "in the MAC names or the model"
    message = (
        f"{format_list(record.file for record in unexpected)}: filed under {devices}, but sent by "
        f"{mac}, the address of {format_list(expected_devices)} ({evidence}). Move each capture "
        "to the device that sent it. If different devices do use this address, as with an "
        f"injection tool or spoofing, list it in {VERIFIED_FILE_NAME} in the directory of each."
    )
    files = tuple(str(record.file) for record in (*unexpected, *expected))
    return Problem("error", "shared-mac", message, files)
