"""Files of FeitCSI: the firmware's own 272-byte header before each AX200 or AX210 matrix."""

import numpy as np

from csi2q_jax.captures.clock import RelativeClock
from csi2q_jax.captures.collector import NO_MAC, Collector
from csi2q_jax.captures.fields import Offsets, group_by_layout, read_field, read_mac
from csi2q_jax.captures.formats import ax2xx
from csi2q_jax.captures.framing import Framing, append_incomplete_record
from csi2q_jax.captures.reader import CorruptRecordError, Reader

# The file does not record which of the two chips wrote it.
_RECEIVER = "Intel AX2xx"
_HEADER_SIZE = 272
_FRAMING = Framing("<I", 0, _HEADER_SIZE, _HEADER_SIZE + 1, 1 << 17)
# By the modulation type in the rate flags. Type 0 is CCK, which has no OFDM channel estimate.
_PHY_FORMATS = ("", "legacy", "HT", "VHT", "HE", "EHT", "", "")
# The address that the firmware writes for a control frame.
_PLACEHOLDER_MAC = 0xEFBEADDEADDE


class FeitCsiReader(Reader):
    """Reads the files that `feitcsi --output-file` writes."""

    format = "FeitCSI"

    def __init__(self) -> None:
        self._clock = RelativeClock()

    @staticmethod
    def matches_header(head: bytes) -> bool:
        # There is no magic number, but the header's dimensions must give its length.
        if len(head) < _HEADER_SIZE:
            return False
        size, *shape, _ = (int(column[0]) for column in _read_layout(head, np.array([0])))
        return (
            _HEADER_SIZE + size <= _FRAMING.max_size
            and size > 0
            and ax2xx.is_valid_matrix(size, *shape)
        )

    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        starts, _, end = _FRAMING.find_records(data)
        headers = append_incomplete_record(data, starts, end, _HEADER_SIZE)
        columns = np.stack(_read_layout(data, headers))
        is_corrupt = columns[0] != 4 * columns[1:4].prod(axis=0)
        if is_corrupt.any():
            raise CorruptRecordError(
                "a record's length does not match its dimensions", int(headers[is_corrupt][0])
            )
        mac = read_mac(data, starts + 68)
        mac[mac == _PLACEHOLDER_MAC] = NO_MAC
        # Later releases put the system time in a field that the firmware leaves empty.
        system_ticks = read_field(data, starts + 12, "<u8")
        firmware_ticks = read_field(data, starts + ax2xx.FIRMWARE_CLOCK_OFFSET, "<u4")
        firmware_time = self._clock.convert_to_seconds(firmware_ticks)
        time = np.where(system_ticks > 0, system_ticks / 1e6, firmware_time)
        # The firmware stores each chain's RSSI negated.
        rssi_dbm = ax2xx.average_chain_rssi(
            -read_field(data, starts + 60, "u1"), -read_field(data, starts + 64, "u1")
        )
        for (size, *shape, modulation), members in group_by_layout(*columns[:, : len(starts)]):
            subcarrier_count, chain_count, stream_count = shape
            phy_format = _PHY_FORMATS[modulation]
            layout = ax2xx.find_layout(phy_format or "legacy", subcarrier_count)
            if layout is None or not ax2xx.is_valid_matrix(size, *shape):
                reason = f"unknown layout of {subcarrier_count} subcarriers"
                collector.count_skipped(reason, len(members))
                continue
            matrix_starts = starts[members] + _HEADER_SIZE
            collector.add_frames(
                _RECEIVER,
                members,
                # The primary channel of a wide frame is not recorded, so the lowest is used.
                ax2xx.decode_matrices(data, matrix_starts, layout, chain_count, stream_count, 0),
                mac[members],
                time[members],
                rssi_dbm=rssi_dbm[members],
                bandwidth_mhz=layout.bandwidth,
                phy_format=phy_format,
                receive_chain=ax2xx.read_receive_chains(data, starts[members]),
            )
        return end


def _read_layout(data: bytes, starts: Offsets) -> tuple[Offsets, ...]:
    """The matrix size in bytes; the subcarrier, chain and stream counts; the modulation type."""
    return (
        read_field(data, starts, "<u4"),
        read_field(data, starts + 52, "<u4"),
        read_field(data, starts + 46, "u1"),
        read_field(data, starts + 47, "u1"),
        read_field(data, starts + ax2xx.RATE_FLAGS_OFFSET, "<u4") >> 8 & 7,
    )
