"""The frames that a run trains, calibrates and tests on."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import cast

import numpy as np
from jaxtyping import Bool
from ml_collections import ConfigDict

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.config.schema import DataSettings, Settings
from csi2q_jax.datasets import splits
from csi2q_jax.datasets.checks.names import find_name_conflicts, find_reserved_names
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.directory import load_directories, require_one_receiver
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.iq_folder import estimate_csi_frames, load_iq_folder
from csi2q_jax.datasets.mac_names import read_mac_names
from csi2q_jax.datasets.published import load_dataset
from csi2q_jax.errors import InputError
from csi2q_jax.training import simulation
from csi2q_jax.training.data_compatibility import align_component_order, select_supported_captures
from csi2q_jax.utils.grouping import encode_labels, subsample_per_class

SEPARATE_TEST_SET = "separate test captures"


@dataclasses.dataclass(frozen=True)
class Task:
    """The data of a run.

    Attributes:
        enrolled: The frames of the devices to enroll.
        train_mask: Those that the calibration network is trained on.
        validation_mask: Those that are held out for calibration. A gap may be in neither mask.
        test: The test frames, which may include unknown devices.
        test_split: A description of how the test frames were held out.
        validation_split: The same for the validation frames.
        mac_names: Device names by MAC address, from `data.mac_names`.
        notes: Warnings about the data.
        is_simulated: Whether the frames come from the simulator.
    """

    enrolled: Frames
    train_mask: Bool[np.ndarray, " frames"]
    validation_mask: Bool[np.ndarray, " frames"]
    test: Frames
    test_split: str
    validation_split: str
    mac_names: dict[str, str]
    notes: list[str]
    is_simulated: bool


def load_task(
    config: ConfigDict | Settings, frames: Frames | None = None, test: Frames | None = None
) -> Task:
    """Reads or simulates the frames, validates them, and splits them.

    Args:
        config: The run's settings.
        frames: Frames to use instead of the config's source.
        test: Test frames to use with `frames`. Without them, some of `frames` are held out.

    Returns:
        The task.

    Raises:
        InputError: The data is missing, inconsistent or too small.
    """
    settings = parse_settings(config)
    data, is_random = settings.data, settings.data.split == "random"
    source_name = data.path or data.iq_path or data.dataset
    mac_names = read_mac_names(Path(data.mac_names).expanduser()) if data.mac_names else {}
    is_validated = frames is None and bool(data.path)
    uses_simulator = frames is None and not source_name
    notes: list[str] = []
    if frames is None:
        frames, test, notes = read_frames(settings, mac_names)
    parts = [frames] if test is None else [frames, test]
    if not is_validated:
        _validate_frames(parts)

    if mac_names and mac_names.keys().isdisjoint(frames.mac.tolist()):
        notes.append(f"No address in {data.mac_names} sent a training frame.")
    device_names = {name for part in parts for name in part.names}
    unknown_devices = parse_unknown_devices(data.strangers, device_names)
    if uses_simulator:
        unknown_devices += simulation.list_simulated_unknown_devices(settings)
    frames = _drop_rare_devices(frames, data.min_frames, notes)
    if test is None:
        train_mask, test_mask = splits.hold_out(frames, data.test_fraction, data.seed, is_random)
        frames, test = frames[train_mask], frames[test_mask]
        test_split = splits.describe_split(frames, test, is_random)
    else:
        test_split = SEPARATE_TEST_SET
    if unknown_devices:
        frames = frames[~np.isin(frames.device, unknown_devices)]
    if data.max_frames:
        frames = frames[subsample_per_class(encode_labels(frames.device), data.max_frames)]
    _require_enrollable_devices(frames, source_name)
    if len(frames.names) == 1:
        notes.append(
            f"{frames.names[0]} is the only enrolled device, so its impostors are simulated. "
            "Train with captures of other devices too, for a more reliable threshold."
        )
    test = select_supported_captures(frames, test, test_split == SEPARATE_TEST_SET, notes)
    test = align_component_order(frames, test, cast(ComponentOrder, data.component_order))

    fraction = settings.openmax.validation_fraction
    train_mask, validation_mask = splits.hold_out(
        frames, fraction, data.seed, is_random, settings.openmax.hold_out_days
    )
    labels = dataclasses.replace(frames, samples=frames.samples[:, :0])
    return Task(
        enrolled=frames,
        train_mask=train_mask,
        validation_mask=validation_mask,
        test=test,
        test_split=test_split,
        validation_split=splits.describe_split(
            labels[train_mask], labels[validation_mask], is_random
        ),
        mac_names=mac_names,
        notes=notes,
        is_simulated="simulat" in frames.receiver,
    )


def load_auxiliary(settings: Settings) -> Frames:
    """Reads or simulates the source phase's data.

    Args:
        settings: The run's settings.

    Returns:
        IQ preambles of at most `auxiliary.devices` transmitters.

    Raises:
        InputError: The source is not IQ from two or more transmitters.
    """
    source = settings.auxiliary
    if source.path:
        frames = _load_iq(source.path, settings.data)
    elif source.dataset:
        frames = _load_published(source.dataset, settings.data)["train"]
    else:
        frames = simulation.simulate_auxiliary_frames(settings)
    if frames.is_csi or len(frames.names) < 2:
        raise InputError(
            f"{source.path or source.dataset}: auxiliary data must be IQ from two or more "
            "transmitters. Choose another source, or set auxiliary.weight=0."
        )
    return frames[np.isin(frames.device, frames.names[: source.devices])]


def read_frames(
    settings: Settings, mac_names: dict[str, str]
) -> tuple[Frames, Frames | None, list[str]]:
    """Reads or simulates the source that the settings name.

    Args:
        settings: The run's settings.
        mac_names: Device names by MAC address.

    Returns:
        The training frames, the test frames if the source has any, and warnings.
    """
    data = settings.data
    if data.path:
        paths = [data.path, data.test_path] if data.test_path else [data.path]
        order = cast(ComponentOrder, data.component_order)
        directories, notes = load_directories(
            paths, mac_names, component_order=order, max_examples=data.max_examples
        )
        return directories[0], directories[1] if data.test_path else None, notes
    if data.iq_path:
        test = _load_target_iq(data.test_path, data) if data.test_path else None
        return _load_target_iq(data.iq_path, data), test, []
    if data.dataset:
        dataset = _load_published(data.dataset, data)
        return dataset["train"], dataset.get("test"), []
    return *simulation.simulate_target_frames(settings), []


def map_macs_to_devices(task: Task) -> dict[str, str]:
    """Finds the device that each MAC address belongs to.

    Args:
        task: The run's data.

    Returns:
        Device names by address. An address that several devices share, as with injection tools,
        is left out unless `data.mac_names` assigns it.
    """
    frames = task.enrolled
    is_change = (frames.mac[1:] != frames.mac[:-1]) | (frames.device[1:] != frames.device[:-1])
    starts = np.flatnonzero(np.concatenate([[True], is_change]))
    devices_by_mac = defaultdict(set)
    for mac, device in zip(
        frames.mac[starts].tolist(), frames.device[starts].tolist(), strict=True
    ):
        devices_by_mac[mac].add(device)
    observed = {mac: min(names) for mac, names in devices_by_mac.items() if mac and len(names) == 1}
    enrolled_names = set(frames.names)
    assigned = {mac: name for mac, name in task.mac_names.items() if name in enrolled_names}
    return dict(sorted((observed | assigned).items()))


def _validate_frames(parts: list[Frames]) -> None:
    """Runs the checks of `load_directories` that need no files, for the other sources."""
    require_one_receiver(parts)
    splits.require_distinct_captures(*parts)
    roles = zip(parts, ("training data", "test data"), strict=False)
    sources = {name: role for part, role in roles for name in part.names}
    require_no_errors(find_name_conflicts(sources))


def _load_iq(path: str, data: DataSettings) -> Frames:
    return load_iq_folder(path, sample_rate=data.sample_rate or None, equalise=data.equalise)


def _load_target_iq(path: str, data: DataSettings) -> Frames:
    frames = _load_iq(path, data)
    return frames if data.estimator == "none" else estimate_csi_frames(frames, data.estimator)


def _load_published(name: str, data: DataSettings) -> dict[str, Frames]:
    return load_dataset(name, data_dir=data.dataset_dir or None, manual_dir=data.manual_dir or None)


def parse_unknown_devices(text: str, device_names: set[str]) -> list[str]:
    """Returns the names in `text`, the value of `data.strangers`, which must all exist."""
    names = [name.strip() for name in text.split(",") if name.strip()]
    if missing := sorted(set(names) - device_names):
        raise InputError(f"data.strangers names {missing[0]}, which is not in the data. Check it.")
    return names


def _drop_rare_devices(frames: Frames, min_count: int, notes: list[str]) -> Frames:
    labels = encode_labels(frames.device)
    counts = np.bincount(labels)
    if counts.min() >= min_count:
        return frames
    rare = [name for name, count in zip(frames.names, counts, strict=True) if count < min_count]
    listing = ", ".join(rare[:10]) + (", ..." if len(rare) > 10 else "")
    notes.append(f"Excluded {len(rare)} devices with under {min_count} frames: {listing}.")
    if len(counts) - len(rare) < min(len(counts), 2):
        raise InputError(
            f"Training needs {min_count} frames or more per device, and these have fewer: "
            f"{listing}. Capture more, or lower data.min_frames."
        )
    return frames[counts[labels] >= min_count]


def _require_enrollable_devices(frames: Frames, source_name: str) -> None:
    names = frames.names
    if not names:
        raise InputError(
            f"{source_name or 'The data'}: data.strangers leaves no device to enroll. Shorten it."
        )
    require_no_errors(find_reserved_names(source_name, names))
