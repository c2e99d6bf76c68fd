"""Files of PicoScenes: frames of named, versioned segments, followed by the 802.11 frame."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.captures.clock import RelativeClock
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.fields import Offsets, read_field, read_transmitter
from csi2q_jax.captures.formats import ax2xx
from csi2q_jax.captures.formats.picoscenes_csi import (
    AX2XX_DEVICE_CODES,
    MAX_CSI_VERSION,
    Segment,
    decode_segments,
    read_phy_formats,
)
from csi2q_jax.captures.framing import Framing, append_incomplete_record
from csi2q_jax.captures.reader import CorruptRecordError, Reader, UnsupportedFormatError

if TYPE_CHECKING:
    from jaxtyping import Float

_MAGIC = b"\x15\x03\x15\x20"
# A software radio stores the frame's samples too, which is megabytes at 160 MHz.
_FRAMING = Framing("<I", 0, 4, 11, 1 << 27)
_MAX_VERSIONS = {"frame": 2, "RxSBasic": 6, "CSI": MAX_CSI_VERSION}
# Offsets by RxSBasic version. From version 3 on, the receiver's bandwidth follows the control
# frequency. The noise floor is followed by the RSSI, and then by that of each chain.
_CENTER_OFFSETS, _CONTROL_OFFSETS, _NOISE_FLOOR_OFFSETS = np.array(
    [
        (10, 10, 21),
        (10, 10, 21),
        (10, 10, 23),
        (10, 12, 27),
        (18, 20, 35),
        (18, 22, 37),
        (18, 22, 37),
    ]
).T
_MIN_BASIC_SIZE = 22
# In MVMExtra, the firmware's header follows a 16-bit length.
_FIRMWARE_HEADER_OFFSET = 2
# A software radio's clock counts nanoseconds since 1970; a card's counts microseconds since boot.
_MIN_EPOCH_NANOSECONDS = 10**17
# The segments that are read, one per row, are identified by name length and first seven letters.
_NAME_SIZES, _NAME_MASKS, _NAME_PREFIXES = np.array(
    [
        (len(name), (1 << 8 * len(name[:7])) - 1, int.from_bytes(name[:7], "little"))
        for name in (b"RxSBasic", b"MVMExtra", b"CSI", b"LegacyCSI")
    ]
).T[..., None]


class _PrimaryChannel(NamedTuple):
    """Each frame's primary sub-band, or 0 if it is not recorded, and its frequency, or NaN."""

    subband: Offsets
    frequency_mhz: Float[np.ndarray, " records"]


class PicoScenesReader(Reader):
    """Reads the `.csi` files of PicoScenes, for every receiver that it supports."""

    format = "PicoScenes"

    def __init__(self) -> None:
        self._clock = RelativeClock()
        self._last_time = 0.0

    @staticmethod
    def matches_header(head: bytes) -> bool:
        return head[4:8] == _MAGIC

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        starts, sizes, end = _FRAMING.find_records(data)
        headers = append_incomplete_record(data, starts, end, 8)
        is_corrupt = read_field(data, headers + 4, ">u4") != int.from_bytes(_MAGIC)
        if is_corrupt.any():
            raise CorruptRecordError("a frame lacks its magic number", int(headers[is_corrupt][0]))
        version = read_field(data, starts + 8, "<u2")
        _check_version("frame", version)
        (basic, firmware, main, legacy), segments_end = _find_segments(data, starts, sizes, version)
        # The estimate from the L-LTF is the one that frames of every PHY format share.
        csi = Segment(*np.where(legacy.size > 0, legacy, main))
        _check_version("RxSBasic", basic.version)
        _check_version("CSI", np.maximum(csi.version, main.version))

        mpdu_starts = np.where(version > 1, segments_end + 4, segments_end)
        mpdu_sizes = starts + sizes - mpdu_starts
        declared_sizes = np.where(version > 1, read_field(data, segments_end, "<u4"), mpdu_sizes)
        mac = read_transmitter(data, mpdu_starts, np.minimum(mpdu_sizes, declared_sizes))
        time = self._read_times(data, basic, firmware)
        has_csi = (basic.size >= _MIN_BASIC_SIZE) & (csi.size > 0)
        usable = np.flatnonzero(collector.count_rejected(has_csi, "no CSI in the frame"))
        phy_format, bandwidth = read_phy_formats(
            data, Segment(*np.where(main.size > 0, main, legacy))
        )
        primary = _read_primary_channel(data, basic, bandwidth)
        rssi_dbm = _read_rssi(data, basic)
        has_rate_flags = firmware.size >= _FIRMWARE_HEADER_OFFSET + ax2xx.RATE_FLAGS_OFFSET + 4
        chains = ax2xx.read_receive_chains(data, firmware.start + _FIRMWARE_HEADER_OFFSET)
        chains[~has_rate_flags] = ""
        segments = Segment(*(column[usable] for column in csi))
        for group in decode_segments(data, segments, primary.subband[usable], collector):
            members = usable[group.indices]
            collector.add_frames(
                group.receiver,
                members,
                group.estimates,
                mac[members],
                time[members],
                rssi_dbm=rssi_dbm[members],
                frequency_mhz=primary.frequency_mhz[members],
                bandwidth_mhz=bandwidth[members],
                phy_format=phy_format[members],
                receive_chain=chains[members] if group.chains is None else group.chains,
            )
        return end

    def _read_times(
        self, data: bytes, basic: Segment, firmware: Segment
    ) -> Float[np.ndarray, " records"]:
        """The system time where it is recorded, or else the radio's own."""
        ticks = read_field(data, basic.start + 2, "<u8")
        clock_offset = _FIRMWARE_HEADER_OFFSET + ax2xx.FIRMWARE_CLOCK_OFFSET
        firmware_ticks = read_field(data, firmware.start + clock_offset, "<u4")
        # An AX200 leaves the first clock at 0 on many frames, and its firmware's on none.
        has_firmware_clock = (firmware.size >= clock_offset + 4) & (firmware_ticks > 0)
        ticks = np.where(has_firmware_clock, firmware_ticks, ticks)
        time = np.where(ticks > _MIN_EPOCH_NANOSECONDS, ticks / 1e9, ticks / 1e6)
        is_32_bit = (ticks > 0) & (ticks < 1 << 32)
        time[is_32_bit] = self._clock.convert_to_seconds(ticks[is_32_bit])
        system_ticks = np.where(basic.version >= 4, read_field(data, basic.start + 10, "<u8"), 0)
        time = np.where(system_ticks > 0, system_ticks / 1e9, time)
        # A frame with no timestamp takes that of the previous frame.
        time = np.concatenate([[self._last_time], time])
        time = time[np.maximum.accumulate(np.where(time > 0, np.arange(len(time)), 0))]
        self._last_time = float(time[-1])
        return time[1:]


def _check_version(name: str, versions: Offsets) -> None:
    if versions.max(initial=0) > _MAX_VERSIONS[name]:
        raise UnsupportedFormatError(
            f"PicoScenes {name} version {versions.max()} is newer than {_MAX_VERSIONS[name]}, "
            "the last that csi2q reads. Update csi2q, or export the CSI to a .mat or .npy array."
        )


def _find_segments(
    data: bytes, starts: Offsets, sizes: Offsets, version: Offsets
) -> tuple[list[Segment], Offsets]:
    """Returns RxSBasic, MVMExtra, CSI and LegacyCSI, and the end of each frame's segments."""
    segments = np.zeros((len(_NAME_SIZES), 3, len(starts)), np.int64)
    segment_counts = read_field(data, starts + 10, "u1")
    offset = starts + np.where(version > 1, 13, 11)
    for index in range(segment_counts.max(initial=0)):
        is_present = index < segment_counts
        name_size = read_field(data, offset + 4, "u1")
        body, end = offset + 7 + name_size, offset + 4 + read_field(data, offset, "<u4")
        is_corrupt = is_present & ((end > starts + sizes) | (end < body))
        if is_corrupt.any():
            raise CorruptRecordError("a segment exceeds its frame", int(starts[is_corrupt][0]))
        # Later releases count a terminating zero as part of the name.
        name_size -= read_field(data, offset + 4 + name_size, "u1") == 0
        prefix = read_field(data, offset + 5, "<u8")
        matches = is_present & (name_size == _NAME_SIZES) & (prefix & _NAME_MASKS == _NAME_PREFIXES)
        for name_index in matches.any(axis=1).nonzero()[0]:
            segment = np.array([body, end - body, read_field(data, body - 2, "<u2")])
            np.copyto(segments[name_index], segment, where=matches[name_index])
        offset = np.where(is_present, end, offset)
    return [Segment(*columns) for columns in segments], offset


def _read_primary_channel(
    data: bytes, basic: Segment, frame_bandwidth: Float[np.ndarray, " records"]
) -> _PrimaryChannel:
    center = read_field(data, basic.start + _CENTER_OFFSETS[basic.version], "<u2")
    control_offset = basic.start + _CONTROL_OFFSETS[basic.version]
    control = read_field(data, control_offset, "<u2")
    bandwidth = read_field(data, control_offset + 2, "<u2")
    subband, remainder = np.divmod(control - center + bandwidth // 2 - 10, 20)
    is_in_band = (remainder == 0) & (subband >= 0) & (subband < np.minimum(bandwidth, 320) // 20)
    has_control = basic.version >= 3
    # Earlier versions have one frequency, which is the primary channel's only at 20 MHz.
    has_frequency = (control > 0) & (has_control | (frame_bandwidth == 20))
    return _PrimaryChannel(
        np.where(has_control & is_in_band, subband, 0), np.where(has_frequency, control, np.nan)
    )


def _read_rssi(data: bytes, basic: Segment) -> Float[np.ndarray, " records"]:
    offset = _NOISE_FLOOR_OFFSETS[basic.version]
    noise_floor, rssi, first_chain, second_chain = (
        read_field(data, basic.start + offset + index, "i1") for index in range(4)
    )
    # Before version 3, the RSSI is relative to the noise floor.
    rssi = np.where(basic.version < 3, noise_floor + rssi, rssi)
    # For an AX2xx, PicoScenes averages in the -127 dBm of an inactive chain.
    is_ax2xx = np.isin(read_field(data, basic.start, "<u2"), AX2XX_DEVICE_CODES)
    rssi_dbm = np.where(
        is_ax2xx & (basic.version >= 3), ax2xx.average_chain_rssi(first_chain, second_chain), rssi
    )
    is_recorded = (basic.size >= offset + 4) & (rssi_dbm > -128) & (rssi_dbm < 0)
    return np.where(is_recorded, rssi_dbm, np.nan)
