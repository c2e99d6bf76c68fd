"""The radio conditions of a model's training frames, and which other frames they cover."""

from collections.abc import Iterable
from typing import Any, TypedDict

import numpy as np
from jaxtyping import Bool, Shaped

from csi2q_jax.captures import Capture
from csi2q_jax.captures.channels import convert_mhz_to_channel, get_band
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.utils.grouping import encode_labels, factorize_labels

# A value in fewer of each device's frames has too few examples to count as trained.
_MIN_FRAME_FRACTION = 0.05
_SNR_PERCENTILES = (1, 99)


class RadioConditions(TypedDict, total=False):
    """What the training frames recorded. A missing key was not recorded, and is not checked.

    Attributes:
        bands: Band names, such as "2.4 GHz".
        frequencies_mhz: Center frequencies of the channels.
        bandwidths_mhz: Frame bandwidths.
        phy_formats: PHY formats, such as "HT".
        snr_range_db: The 1st and 99th percentiles of the SNR.
    """

    bands: list[str]
    frequencies_mhz: list[float]
    bandwidths_mhz: list[float]
    phy_formats: list[str]
    snr_range_db: list[float]


def summarize_conditions(frames: Frames) -> RadioConditions:
    """Finds the conditions that frames cover.

    Args:
        frames: One or more labeled frames.

    Returns:
        The values in at least 5% of some device's frames. A key is omitted if that many frames
        do not record it, because they could have any value.
    """
    labels = encode_labels(frames.device)
    columns = {
        "bands": _get_bands(frames),
        "frequencies_mhz": np.nan_to_num(frames.frequency_mhz),
        "bandwidths_mhz": np.nan_to_num(frames.bandwidth_mhz),
        "phy_formats": frames.phy_format,
    }
    frequent = {key: _list_frequent_values(column, labels) for key, column in columns.items()}
    conditions: Any = {key: values for key, values in frequent.items() if values and all(values)}
    if len(snr_db := frames.snr_db[np.isfinite(frames.snr_db)]):
        percentiles = np.percentile(snr_db, _SNR_PERCENTILES).tolist()
        conditions["snr_range_db"] = [round(value, 1) for value in percentiles]
    return RadioConditions(**conditions)


def extend_conditions(conditions: RadioConditions, frames: Frames) -> RadioConditions:
    """Adds the channels, PHY formats and SNRs of a new enrollee.

    Bands and bandwidths stay as they are, since enrollment does not train the network on them.

    Args:
        conditions: The model's conditions. Keys that they lack stay unrecorded.
        frames: The enrolled frames. Those of another band or bandwidth are ignored.

    Returns:
        The extended conditions.
    """
    if not (is_supported := find_supported_frames(conditions, frames)).any():
        return conditions
    added: Any = summarize_conditions(frames[is_supported])
    extended: Any = dict(conditions)
    for key in extended.keys() & added.keys() - {"bands", "bandwidths_mhz"}:
        values = sorted({*extended[key], *added[key]})
        extended[key] = [values[0], values[-1]] if key == "snr_range_db" else values
    return RadioConditions(**extended)


def find_supported_frames(
    conditions: RadioConditions, frames: Capture | Frames
) -> Bool[np.ndarray, " frames"]:
    """Checks each frame's band and bandwidth.

    Args:
        conditions: The model's conditions.
        frames: The frames to check.

    Returns:
        False for each frame that records a band or a bandwidth outside `conditions`.
    """
    is_supported = np.ones(len(frames), bool)
    if bands := conditions.get("bands"):
        is_supported &= np.isin(_get_bands(frames), ["", *bands])
    if bandwidths := conditions.get("bandwidths_mhz"):
        is_supported &= np.isin(frames.bandwidth_mhz, bandwidths) | np.isnan(frames.bandwidth_mhz)
    return is_supported


def describe_mismatch(conditions: RadioConditions, frames: Capture | Frames, index: int) -> str:
    """Explains why a frame is not supported.

    Args:
        conditions: The model's conditions.
        frames: Any frames.
        index: A frame for which `find_supported_frames` gives False.

    Returns:
        A clause that follows "the frames".
    """
    band, bands = get_band(frames.frequency_mhz[index]), conditions.get("bands")
    if band and bands and band not in bands:
        return f"are in the {band} band, and the model's training band is {' or '.join(bands)}"
    return (
        f"have a bandwidth of {frames.bandwidth_mhz[index]:g} MHz, and the model's training "
        f"bandwidth is {_format_numbers(conditions['bandwidths_mhz'], ' or ')} MHz"
    )


def format_channels(frequencies_mhz: Iterable[float]) -> str:
    """Returns the channel number of each of `frequencies_mhz`, or the frequency if it has none."""
    frequencies = list(frequencies_mhz)
    return ", ".join(
        f"{frequency:g} MHz" if np.isnan(channel) else f"{channel:g}"
        for frequency, channel in zip(frequencies, convert_mhz_to_channel(frequencies), strict=True)
    )


def format_conditions(conditions: RadioConditions) -> dict[str, str]:
    """Formats conditions for display.

    Args:
        conditions: A model's conditions.

    Returns:
        Text by label, which is "not recorded" for a missing key.
    """
    bandwidths = _format_numbers(conditions.get("bandwidths_mhz", []), ", ")
    snr_range = _format_numbers(conditions.get("snr_range_db", []), " to ")
    texts = {
        "Bands": ", ".join(conditions.get("bands", [])),
        "Channels": format_channels(conditions.get("frequencies_mhz", [])),
        "Bandwidth": bandwidths and f"{bandwidths} MHz",
        "PHY": ", ".join(conditions.get("phy_formats", [])),
        "SNR": snr_range and f"{snr_range} dB",
    }
    return {label: text or "not recorded" for label, text in texts.items()}


def _format_numbers(values: Iterable[float], separator: str) -> str:
    return separator.join(f"{value:g}" for value in values)


def _get_bands(frames: Capture | Frames) -> Shaped[np.ndarray, " frames"]:
    frequencies, indices = np.unique(frames.frequency_mhz, return_inverse=True)
    return np.array([*map(get_band, frequencies.tolist())], str)[indices]


def _list_frequent_values(column: np.ndarray, labels: np.ndarray) -> list[Any]:
    values, value_indices = factorize_labels(column)
    pairs, counts = np.unique(labels * len(values) + value_indices, return_counts=True)
    is_frequent = counts >= _MIN_FRAME_FRACTION * np.bincount(labels)[pairs // len(values)]
    return list(values[np.unique(pairs[is_frequent] % len(values))].tolist())
