"""Loading data directories: one subdirectory per device, or captures labeled by MAC address."""

import os
from collections.abc import Mapping, Sequence

from csi2q_jax.captures.capture import ComponentOrder
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.checks.receivers import find_mixed_receivers
from csi2q_jax.datasets.files import resolve_data_path
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_resolution import resolve_scans
from csi2q_jax.datasets.scanning import scan_directory
from csi2q_jax.datasets.validation import find_problems


def load_folder(
    path: str | os.PathLike[str],
    mac_names: Mapping[str, str] | None = None,
    *,
    component_order: ComponentOrder = "unknown",
) -> tuple[Frames, list[str]]:
    """Loads and validates a data directory.

    Args:
        path: A directory with one subdirectory per device, in which frames from other transmitters
            are skipped. Or a capture, or a directory of them, labeled by transmitter address.
        mac_names: Device names by address, in lower case with colons.
        component_order: The order of real and imaginary parts in Nexmon captures that do not show
            it themselves. By default, it is inferred from all captures together.

    Returns:
        The labeled frames, and warnings.

    Raises:
        InputError: `csi2q check` would report an error.
    """
    (frames,), warnings = load_directories([path], mac_names, component_order=component_order)
    return frames, warnings


def load_directories(
    paths: Sequence[str | os.PathLike[str]],
    mac_names: Mapping[str, str] | None = None,
    *,
    component_order: ComponentOrder = "unknown",
    max_examples: int = 0,
) -> tuple[list[Frames], list[str]]:
    """Loads data directories, and validates them against each other too.

    Args:
        paths: The training directory, followed by any test directories; see `load_folder`.
        mac_names: Device names by address, in lower case with colons.
        component_order: As for `load_folder`.
        max_examples: Limit on each directory's frames times their antennas, above which they are
            sampled; 0 is no limit.

    Returns:
        The labeled frames of each directory, and warnings.

    Raises:
        InputError: `csi2q check` would report an error.
    """
    roots = [resolve_data_path(path) for path in paths]
    scans = [scan_directory(root, mac_names or {}, max_examples=max_examples) for root in roots]
    scans = resolve_scans(scans, component_order)
    warnings = require_no_errors(find_problems(scans, mac_names or {}))
    return [scan.frames for scan in scans if scan.frames is not None], warnings


def require_one_receiver(parts: Sequence[Frames]) -> None:
    """Requires that frames come from one receiver type.

    Args:
        parts: Sets of frames. Empty ones are ignored.

    Raises:
        InputError: The receiver types differ.
    """
    require_no_errors(find_mixed_receivers((p.capture[0], p.receiver) for p in parts if len(p)))
