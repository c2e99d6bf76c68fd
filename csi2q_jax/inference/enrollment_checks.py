"""Checks of enrollment captures against the devices that a model already has."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from csi2q_jax.datasets.capture_records import CaptureRecord
from csi2q_jax.datasets.checks.addresses import INJECTION_MACS
from csi2q_jax.datasets.checks.problems import Problem, format_list
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME
from csi2q_jax.inference.identification import RESERVED_NAMES, Identification
from csi2q_jax.utils.mac_addresses import is_locally_administered

# Fractions of windows: to match a device, and to be the best match of a drifted phone.
_MIN_MATCH_FRACTION = 0.5
_MIN_BEST_MATCH_FRACTION = 0.2


def find_foreign_macs(
    records: Sequence[CaptureRecord], mac_devices: Mapping[str, str]
) -> list[Problem]:
    """Finds captures that another enrolled device's address sent.

    Args:
        records: The captures to enroll.
        mac_devices: The model's device names by address.

    Returns:
        One error per address, unless the user has verified it.
    """
    groups = defaultdict(list)
    for record in records:
        is_foreign = mac_devices.get(record.mac, record.device) != record.device
        if is_foreign and not record.is_verified and record.mac not in INJECTION_MACS:
            groups[record.mac].append(str(record.file))
    return [
        Problem(
            "error",
            "shared-mac",
            f"{format_list(files)}: sent by {mac}, the address of {mac_devices[mac]}. Give "
            f"captures of {records[0].device} instead. If the address has moved, reassign it with "
            f"--mac {mac}; if both use it, list it in {VERIFIED_FILE_NAME} beside the captures.",
            tuple(files),
        )
        for mac, files in groups.items()
    ]


def select_refresh_candidates(
    records: Sequence[CaptureRecord], mac_devices: Mapping[str, str]
) -> list[list[CaptureRecord]]:
    """Selects the captures of a refresh whose address does not vouch for them.

    The device's own address does, so a drifted device passes. So does a new address that the user
    gives, so replaced hardware passes. Another device's address never does.

    Args:
        records: The captures of an enrolled device.
        mac_devices: The model's device names by address.

    Returns:
        Groups of captures: one per address, and one for each capture without a usable address.
    """
    groups = defaultdict(list)
    for record in records:
        mac = "" if record.mac in INJECTION_MACS else record.mac
        mac_device = mac_devices.get(mac)
        if mac_device != record.device and (mac_device or not record.is_verified):
            groups[mac or record.file].append(record)
    return list(groups.values())


def find_refresh_mismatch(
    records: Sequence[CaptureRecord], predictions: Identification, mac_devices: Mapping[str, str]
) -> list[Problem]:
    """Finds whether captures would replace a device's fingerprint with another transmitter's.

    Args:
        records: One group from `select_refresh_candidates`.
        predictions: The unmodified model's predictions for windows of those captures.
        mac_devices: The model's device names by address.

    Returns:
        At most one error.
    """
    name, mac = records[0].device, records[0].mac
    enrolled_macs = [address for address, device in mac_devices.items() if device == name]
    is_new_address = mac not in ("", *INJECTION_MACS, *mac_devices)
    is_burned_in = is_new_address and not is_locally_administered(mac)
    randomizes = sum(map(is_locally_administered, enrolled_macs)) > 1
    is_best_match = np.mean(predictions.best_match == name) >= _MIN_BEST_MATCH_FRACTION
    prediction, count = Counter(predictions.device.tolist()).most_common(1)[0]
    if prediction == name or (is_best_match and (randomizes or not is_burned_in)):
        return []
    if count > _MIN_MATCH_FRACTION * len(predictions.device) and prediction not in RESERVED_NAMES:
        cause = f"the model identifies the transmitter as {prediction}, not as {name}"
    elif is_new_address and enrolled_macs and (is_burned_in or not randomizes):
        cause = f"neither the address {mac} nor the fingerprint is that of {name}"
    else:
        return []
    remedy = (
        f"confirm the new address with --mac {mac}"
        if is_new_address
        else f"remove {name} with --remove, and then enroll it"
    )
    files = tuple(str(record.file) for record in records)
    message = (
        f"{format_list(files)}: {cause}. Give captures of {name} instead. If this is {name}, as "
        f"after its hardware was replaced, {remedy}."
    )
    return [Problem("error", "mislabeled-capture", message, files)]
