"""The group of each frame, such as its location or day, from file names or from metadata."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
from jaxtyping import Shaped

from csi2q_jax.captures.channels import convert_mhz_to_channel
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_days, encode_streams
from csi2q_jax.errors import InputError
from csi2q_jax.utils.grouping import encode_labels, factorize_labels

METADATA_FIELDS = ("day", "channel", "capture")

type Groups = Shaped[np.ndarray, " frames"]
"""The name of each frame's group; the empty string for a frame without one."""


def compile_group_pattern(pattern: str) -> re.Pattern[str]:
    """Returns the regular expression `pattern`, or raises an `InputError` if it is invalid."""
    try:
        return re.compile(unicodedata.normalize("NFC", pattern))
    except (re.PatternError, OverflowError) as error:
        raise InputError(
            f"The group pattern '{pattern}' is not a regular expression: {error}. For example, "
            r"'room(\d+)' puts room12-a.pcap in the group 12."
        ) from None


def match_groups(frames: Frames, pattern: re.Pattern[str], roots: Sequence[PurePath]) -> Groups:
    """Searches the path of each capture for a pattern.

    The pattern is applied to the paths below the devices' directories, so that it cannot match a
    device's name by accident. If it matches none of those, it is applied to the whole paths.

    Args:
        frames: Labeled frames.
        pattern: Its capturing groups, joined by "-", name the group; or else its whole match.
        roots: The data directories.

    Returns:
        The group of each frame.
    """
    streams = encode_streams(frames)
    rows = np.unique(streams, return_index=True)[1]
    paths = [PurePath(capture) for capture in frames.capture[rows]]
    short_paths = [*map(_shorten_path, paths, frames.device[rows], [roots] * len(rows))]
    names = [_match_path(pattern, path) for path in short_paths]
    if not any(names):
        names = [_match_path(pattern, path) for path in paths]
    return np.array(names, object)[streams]


def read_groups(frames: Frames, field: str) -> Groups:
    """Takes the groups from the frames' metadata.

    Args:
        frames: Labeled frames.
        field: "day" for the UTC date on which a capture starts, "channel" for a frame's WiFi
            channel, or "capture" for the file.

    Returns:
        The group of each frame.
    """
    if field == "capture":
        return frames.capture
    if field == "day":
        days, indices = factorize_labels(encode_days(frames, encode_labels(frames.capture)))
        names = [str(np.datetime64(day, "D")) if day else "" for day in days.tolist()]
    else:
        frequencies, indices = factorize_labels(np.nan_to_num(frames.frequency_mhz))
        names = [*map(_format_channel, frequencies.tolist())]
    return np.array(names, object)[indices]


def _shorten_path(path: PurePath, device: str, roots: Sequence[PurePath]) -> PurePath:
    path = min(
        (path.relative_to(root) for root in roots if root in path.parents),
        key=lambda relative_path: len(relative_path.parts),
        default=PurePath(path.name) if path in roots else path,
    )
    return next((path.relative_to(x) for x in path.parents[::-1] if x.name == device), path)


def _match_path(pattern: re.Pattern[str], path: PurePath) -> str:
    # macOS stores file names in decomposed form.
    if not (match := pattern.search(unicodedata.normalize("NFC", path.as_posix()))):
        return ""
    return "-".join(filter(None, match.groups())) if pattern.groups else match[0]


def _format_channel(frequency_mhz: float) -> str:
    """Includes the frequency, because the bands reuse channel numbers."""
    if not frequency_mhz:
        return ""
    number, frequency = convert_mhz_to_channel(frequency_mhz), f"{frequency_mhz:g} MHz"
    return frequency if np.isnan(number) else f"channel {number:g} ({frequency})"
