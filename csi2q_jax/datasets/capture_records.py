"""Selecting a device's frames from a capture, and recording what the checks need about it."""

import dataclasses
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.datasets.checks.duplicates import hash_frames
from csi2q_jax.datasets.frames import Frames, label_capture
from csi2q_jax.datasets.verified import VERIFIED_FILE_NAME
from csi2q_jax.errors import InputError
from csi2q_jax.utils.grouping import factorize_labels

if TYPE_CHECKING:
    from jaxtyping import Complex64, UInt64

# A transmitter with a smaller fraction of a capture's frames cannot be the intended device.
_MIN_RUNNER_UP_FRACTION = 0.1
_FINGERPRINT_FRAME_COUNT = 128


@dataclasses.dataclass(frozen=True, eq=False)
class CaptureRecord:
    """What the checks know about one capture file.

    Attributes:
        file: Path of the capture.
        device: Name of the device that it is filed under; empty if it is labeled by MAC address.
        levels: The components of the path below the data directory, ending with the file's stem.
        mac: The address that sent most of the selected frames; empty if none is recorded.
        runner_up_macs: Other addresses that sent a substantial fraction of the capture.
        is_verified: Whether the user states that this file, or its `mac`, belongs to `device`.
        receiver: Receiver type.
        csi: Evenly spaced frames, for the fingerprint estimate.
        frame_hashes: Hash of every selected frame, for the detection of copies.
        component_order: As in `Capture`.
        has_ambiguous_header: As in `Capture`.
    """

    file: Path
    device: str
    levels: tuple[str, ...]
    mac: str
    runner_up_macs: tuple[str, ...]
    is_verified: bool
    receiver: str
    csi: Complex64[np.ndarray, "sample antennas 52"]
    frame_hashes: UInt64[np.ndarray, " frames"]
    component_order: ComponentOrder = "real_first"
    has_ambiguous_header: bool = False


def count_frames_by_mac(capture: Capture) -> dict[str, int]:
    """Counts the frames of each transmitter.

    Args:
        capture: A capture.

    Returns:
        Frame counts by address, largest first. Frames without an address are not counted.
    """
    macs, mac_indices = factorize_labels(capture.mac)
    frame_counts = np.bincount(mac_indices)
    order = np.argsort(-frame_counts, kind="stable")
    pairs = zip(macs[order].tolist(), frame_counts[order].tolist(), strict=True)
    return {mac: frame_count for mac, frame_count in pairs if mac}


def record_device_capture(
    capture: Capture,
    device: str,
    file: Path,
    device_macs: Collection[str] = (),
    *,
    levels: tuple[str, ...] = (),
    is_verified: bool = False,
) -> tuple[Frames, CaptureRecord]:
    """Selects one device's frames from a capture.

    Args:
        capture: The capture.
        device: Device name.
        file: Path of the capture.
        device_macs: Addresses that the user assigns to `device`. If the capture has none of them,
            the transmitter that sent more than half of the frames is selected.
        levels: See `CaptureRecord`.
        is_verified: Whether the user states that `file` belongs to `device`.

    Returns:
        The selected frames, and the record for the checks.

    Raises:
        InputError: No address is in `device_macs`, and none sent more than half of the frames.
    """
    frame_counts = count_frames_by_mac(capture)
    total_count = sum(frame_counts.values())
    verified_macs = [mac for mac in frame_counts if mac in device_macs]
    selected_macs = verified_macs or list(frame_counts)[:1]
    if frame_counts and not verified_macs and 2 * frame_counts[selected_macs[0]] <= total_count:
        raise InputError(
            f"{file}: holds {len(frame_counts)} transmitters and none sent most of its frames, so "
            f"it is unclear which is {device}. Capture with a MAC filter, or give the address of "
            f"{device}: in {VERIFIED_FILE_NAME} in its directory, or with --mac when enrolling."
        )
    frames = label_capture(capture, np.full(len(capture), device), str(file))
    if 0 < sum(frame_counts[mac] for mac in selected_macs) < len(capture):
        frames = frames[np.isin(capture.mac, selected_macs)]
    is_verified = is_verified or bool(verified_macs)
    min_count = _MIN_RUNNER_UP_FRACTION * total_count
    candidate_macs = [mac for mac, count in frame_counts.items() if count >= min_count]
    record = dataclasses.replace(
        _record_frames(frames, capture, file),
        device=device,
        levels=levels,
        mac=selected_macs[0] if selected_macs else "",
        runner_up_macs=() if is_verified else tuple(candidate_macs[1:]),
        is_verified=is_verified,
    )
    return frames, record


def record_mac_labeled_capture(
    capture: Capture, file: Path, mac_names: Mapping[str, str]
) -> tuple[Frames, CaptureRecord]:
    """Labels each frame of a capture by its transmitter's address.

    Args:
        capture: The capture.
        file: Path of the capture.
        mac_names: Device names by address. Any other address is its own device name.

    Returns:
        The frames that have an address, and the record for the checks.

    Raises:
        InputError: No frame has an address.
    """
    macs, mac_indices = factorize_labels(capture.mac)
    if macs.tolist() == [""]:
        raise InputError(
            f"{file}: has no MAC addresses to label its frames by. Put it in a directory named "
            "after its device, and give the parent of that directory."
        )
    names = np.array([mac_names.get(mac, mac) for mac in macs], str)
    frames = label_capture(capture, names[mac_indices], str(file))
    if macs[0] == "":
        frames = frames[mac_indices > 0]
    return frames, _record_frames(frames, capture, file)


def _record_frames(frames: Frames, capture: Capture, file: Path) -> CaptureRecord:
    """Returns the record of `frames`, read from `file`, without a device or an address."""
    stride = -(-len(frames) // _FINGERPRINT_FRAME_COUNT)
    csi = np.ascontiguousarray(frames.samples[::stride])
    hashes, order = hash_frames(frames.samples), capture.component_order
    return CaptureRecord(
        file,
        "",
        (),
        "",
        (),
        False,
        frames.receiver,
        csi,
        hashes,
        order,
        capture.has_ambiguous_header,
    )
