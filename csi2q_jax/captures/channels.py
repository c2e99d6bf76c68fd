"""Conversions between IEEE 802.11 channel numbers, center frequencies and bands."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from jaxtyping import Float32, Float64, Integer, Real

_BAND_EDGES_MHZ = {"2.4 GHz": (2400, 2500), "5 GHz": (4900, 5925), "6 GHz": (5925, 7130)}
_CHANNEL_SPACING_MHZ = 5
# The lowest 20 MHz channel of each range in which wide channels are contiguous, in MHz.
_GROUP_STARTS = [5955, 5745, 5180]


def convert_channel_to_mhz(channel: ArrayLike, band: str = "") -> Float32[np.ndarray, "..."]:
    """Converts channel numbers to center frequencies.

    Args:
        channel: A channel number, or an array of them.
        band: "6 GHz" selects that band, whose channel numbers overlap the others'. Otherwise,
            1 to 14 are 2.4 GHz channels, and 32 to 196 are 5 GHz channels.

    Returns:
        Frequencies in MHz with the shape of `channel`; NaN where it is not a channel number.
    """
    number = np.asarray(channel, np.float64)
    if band == "6 GHz":
        ranges = [(1, 233, 5950), (2, 2, 5925)]
    else:
        ranges = [(1, 13, 2407), (14, 14, 2414), (32, 181, 5000), (182, 196, 4000)]
    starting_frequency = np.full(number.shape, np.nan)
    for first, last, start in ranges:
        starting_frequency[(first <= number) & (number <= last)] = start
    frequency = starting_frequency + _CHANNEL_SPACING_MHZ * number
    return np.where(number == np.floor(number), frequency, np.nan).astype(np.float32)


def convert_mhz_to_channel(frequency_mhz: ArrayLike) -> Float64[np.ndarray, "..."]:
    """Converts center frequencies to channel numbers.

    Args:
        frequency_mhz: A frequency, or an array of them.

    Returns:
        Channel numbers with the shape of `frequency_mhz`; NaN where it is no channel's center.
    """
    frequency = np.asarray(frequency_mhz, np.float64)
    centers, numbers = _list_channels()
    nearest = np.minimum(np.searchsorted(centers, frequency), len(centers) - 1)
    return np.where(centers[nearest] == frequency, numbers[nearest], np.nan)


@cache
def _list_channels() -> tuple[Float32[np.ndarray, " n"], Integer[np.ndarray, " n"]]:
    """Returns all center frequencies in ascending order, and their channel numbers."""
    numbers = np.arange(1, 234)
    centers = np.concatenate([convert_channel_to_mhz(numbers, band) for band in ("6 GHz", "")])
    order = np.argsort(centers, kind="stable")
    return centers[order], np.tile(numbers, 2)[order]


def infer_primary_subband(
    frequency_mhz: Real[np.ndarray, " frames"], bandwidth_mhz: int, min_upper_channel: int = 10
) -> Integer[np.ndarray, " frames"]:
    """Locates the primary 20 MHz channel within a wider channel.

    Channels are grouped in a fixed way at 5 and 6 GHz. At 2.4 GHz, only channels 10 and above
    must have their secondary channel below.

    Args:
        frequency_mhz: The center frequency of the primary channel, or NaN.
        bandwidth_mhz: The width of the wider channel.
        min_upper_channel: The lowest 2.4 GHz channel that is taken as the upper half of 40 MHz.

    Returns:
        The subband index, counted from the lowest frequency; 0 where the frequency leaves it open.
    """
    group_start = np.select([frequency_mhz >= start for start in _GROUP_STARTS], _GROUP_STARTS)
    is_upper = frequency_mhz >= convert_channel_to_mhz(min_upper_channel)
    index = np.where(group_start > 0, (frequency_mhz - group_start) // 20, is_upper)
    return index.astype(int) % (bandwidth_mhz // 20)


def get_band(frequency_mhz: float) -> str:
    """Names the band that contains a frequency.

    Args:
        frequency_mhz: A center frequency, or NaN.

    Returns:
        "2.4 GHz", "5 GHz" or "6 GHz"; the empty string for NaN or any other frequency.
    """
    bands = (band for band, (low, high) in _BAND_EDGES_MHZ.items() if low <= frequency_mhz < high)
    return next(bands, "")
