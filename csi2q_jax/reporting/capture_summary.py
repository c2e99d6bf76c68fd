"""The text and JSON that `csi2q inspect` prints for a capture."""

from collections import Counter
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np

from csi2q_jax.captures.channels import convert_mhz_to_channel
from csi2q_jax.captures.clock import UNIX_TIME_RANGE
from csi2q_jax.captures.summary import LevelStatistics, Summary
from csi2q_jax.phy.ofdm import SUBCARRIERS

_NOT_RECORDED = "not recorded"
_MAX_LISTED_VALUE_COUNT = 8
_COMPONENT_ORDER_NOTES = {
    "imaginary_first": "imaginary part first (old Nexmon firmware), corrected",
    "unknown": "unknown (old Nexmon header), read with the real part first",
}


def format_summary(summary: Summary, max_transmitter_count: int | None) -> Iterator[str]:
    """Formats a capture's statistics for a terminal.

    Args:
        summary: The statistics.
        max_transmitter_count: How many transmitters to list, or None for all.

    Yields:
        Unescaped lines.
    """
    frame_count, measured_count = summary.transmitters.total(), int(summary.measured.sum())

    def format_category(name: str, format_value: Callable[[Any], str] = str) -> str:
        return _format_counts(summary.categories[name], frame_count, format_value)

    rows = {
        "Format": summary.format,
        "Receiver": summary.receiver,
        "Antennas": summary.antenna_count,
        "Chains": format_category("receive_chain"),
        "Subcarriers": "all 52 measured"
        if summary.measured.all()
        else f"{measured_count} of 52 measured, the rest interpolated",
        "I/Q order": _COMPONENT_ORDER_NOTES.get(summary.component_order),
        "Frequency": format_category("frequency_mhz", _format_frequency),
        "Bandwidth": format_category("bandwidth_mhz", "{:g} MHz".format),
        "PHY format": format_category("phy_format"),
        "RSSI": _format_level(summary.levels["rssi_dbm"], "dBm"),
        "SNR": _format_level(summary.levels["snr_db"], "dB"),
        "Time": _format_time_span(summary.first_time, summary.last_time),
        "Frames": f"{frame_count:,}",
    }
    yield summary.name
    yield from (f"  {label:13}{value}" for label, value in rows.items() if value is not None)
    listed = summary.transmitters.most_common(max_transmitter_count)
    for mac, count in listed:
        yield f"    {count:>11,}  {mac or 'no transmitter address'}"
    if unlisted_count := len(summary.transmitters) - len(listed):
        remainder = frame_count - sum(count for _, count in listed)
        yield f"    {remainder:>11,}  from {unlisted_count:,} more, which --all lists"
    yield f"  {'Skipped':13}{summary.skipped.total():,}"
    for reason, count in summary.skipped.most_common():
        yield f"    {count:>11,}  {reason}"


def convert_summary_to_json(summary: Summary) -> dict[str, Any]:
    """Converts a capture's statistics to JSON types.

    Args:
        summary: The statistics.

    Returns:
        The fields that docs/formats.md lists. What is not recorded is empty or None, never NaN.
    """
    has_time = bool(summary.first_time or summary.last_time)
    categories = {
        name: {
            value if isinstance(value, str) else f"{value:g}": count
            for value, count in counts.most_common()
        }
        for name, counts in summary.categories.items()
    }
    return {
        "format": summary.format,
        "receiver": summary.receiver,
        "component_order": summary.component_order,
        "antennas": summary.antenna_count,
        "interpolated_subcarriers": SUBCARRIERS[~summary.measured].tolist(),
        "frames": summary.transmitters.total(),
        "first_time": summary.first_time if has_time else None,
        "last_time": summary.last_time if has_time else None,
        **categories,
        **{name: level and level._asdict() for name, level in summary.levels.items()},
        "transmitters": dict(summary.transmitters.most_common()),
        "skipped": dict(summary.skipped.most_common()),
    }


def _format_counts(
    counts: Counter[Any], frame_count: int, format_value: Callable[[Any], str]
) -> str:
    items = [(format_value(v), count) for v, count in counts.most_common(_MAX_LISTED_VALUE_COUNT)]
    if other_count := counts.total() - sum(count for _, count in items):
        items.append(("other", other_count))
    if missing_count := frame_count - counts.total():
        items.append((_NOT_RECORDED, missing_count))
    if len(items) == 1:
        return items[0][0]
    return "; ".join(f"{label}: {count:,}" for label, count in items)


@lru_cache
def _format_frequency(frequency_mhz: float) -> str:
    channel = convert_mhz_to_channel(frequency_mhz)
    return f"{frequency_mhz:g} MHz" + ("" if np.isnan(channel) else f" (channel {channel:g})")


def _format_level(level: LevelStatistics | None, unit: str) -> str:
    if level is None:
        return _NOT_RECORDED
    return f"median {level.median:.1f} {unit}, from {level.min:.1f} to {level.max:.1f}"


def _format_time_span(first_time: float, last_time: float) -> str:
    if first_time == last_time == 0:
        return _NOT_RECORDED
    duration = f"{last_time - first_time:,.3f} s"
    if UNIX_TIME_RANGE[0] < first_time < UNIX_TIME_RANGE[1]:
        return f"{duration}, from {datetime.fromtimestamp(first_time, UTC):%Y-%m-%d %H:%M:%S} UTC"
    return duration
