"""Sampling the records of a capture file without decoding them, so that none is altered."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from csi2q_jax.captures.fields import Offsets, read_field, read_mac, read_transmitter
from csi2q_jax.captures.framing import Framing
from csi2q_jax.captures.reader import CorruptRecordError
from csi2q_jax.errors import InputError

BLOCK_LENGTH = 100

_PCAP_HEADER_SIZE = 24
_PCAP_FRAMING = Framing("<I", 8, 16, 17, 1 << 20)
# After the record, Ethernet, IPv4 and UDP headers, and the first four bytes of Nexmon's header.
_NEXMON_MAC_OFFSET = 16 + 14 + 20 + 8 + 4
_PICOSCENES_FRAMING = Framing("<I", 0, 4, 11, 1 << 27)
_INTEL5300_FRAMING = Framing(">H", 0, 2, 3, 8192)
_INTEL5300_CSI_CODE = 0xBB


class Records(NamedTuple):
    """Records of one file.

    Attributes:
        data: The file's content.
        header_size: Number of bytes before the file's first record.
        starts: Offset of each record.
        sizes: Number of bytes in each record.
    """

    data: bytes
    header_size: int
    starts: Offsets
    sizes: Offsets

    @property
    def record_count(self) -> int:
        """The number of records."""
        return len(self.starts)

    def select_records(self, index: np.ndarray | slice) -> Records:
        """Returns the records that `index` selects."""
        return self._replace(starts=self.starts[index], sizes=self.sizes[index])

    def encode_file(self) -> bytes:
        """Returns a file of the same format with only these records."""
        spans = zip(self.starts.tolist(), self.sizes.tolist(), strict=True)
        return self.data[: self.header_size] + b"".join(self.data[i : i + n] for i, n in spans)


def find_nexmon_records(data: bytes, mac: str, name: str) -> Records:
    """Finds one transmitter's packets in a little-endian pcap file of Nexmon CSI over Ethernet.

    Args:
        data: The file's content.
        mac: Transmitter address.
        name: The file's name, for the error message.

    Returns:
        The packets, which may be none.
    """
    records = _find_records(data, _PCAP_FRAMING, _PCAP_HEADER_SIZE, name)
    macs = read_mac(data, records.starts + _NEXMON_MAC_OFFSET)
    return records.select_records(macs == _parse_mac(mac))


def find_picoscenes_records(data: bytes, mac: str, name: str) -> Records:
    """Finds one transmitter's frames in a PicoScenes file. See `find_nexmon_records`."""
    records = _find_records(data, _PICOSCENES_FRAMING, 0, name)
    has_length_fields = read_field(data, records.starts + 8, "<u2") > 1
    segment_counts = read_field(data, records.starts + 10, "u1")
    offsets = records.starts + np.where(has_length_fields, 13, 11)
    for index in range(segment_counts.max(initial=0)):
        offsets += (index < segment_counts) * (4 + read_field(data, offsets, "<u4"))
    offsets += 4 * has_length_fields
    macs = read_transmitter(data, offsets, records.starts + records.sizes - offsets)
    return records.select_records(macs == _parse_mac(mac))


def find_intel5300_records(data: bytes, name: str) -> Records:
    """Finds the CSI records in a log of the Linux 802.11n CSI Tool. See `find_nexmon_records`."""
    records = _find_records(data, _INTEL5300_FRAMING, 0, name)
    return records.select_records(read_field(data, records.starts + 2, "u1") == _INTEL5300_CSI_CODE)


def sample_records(record_count: int, sample_count: int) -> Int[np.ndarray, " selected"]:
    """Selects evenly spaced records, starting with the first.

    Args:
        record_count: Number of records to select from.
        sample_count: Maximum number to select.

    Returns:
        Ascending indices.
    """
    sample_count = min(sample_count, record_count)
    return np.arange(sample_count) * record_count // max(sample_count, 1)


def sample_blocks(record_count: int, block_count: int) -> Int[np.ndarray, " selected"]:
    """Selects evenly spaced blocks of `BLOCK_LENGTH` consecutive records.

    Args:
        record_count: Number of records to select from.
        block_count: Maximum number of blocks. Blocks never overlap.

    Returns:
        Ascending indices. The first block starts at the first record, and the last of two or more
        blocks ends at the last record.
    """
    block_count = min(block_count, record_count // BLOCK_LENGTH)
    starts = np.arange(block_count) * (record_count - BLOCK_LENGTH) // max(block_count - 1, 1)
    return np.add.outer(starts, np.arange(BLOCK_LENGTH)).ravel()


def _find_records(data: bytes, framing: Framing, header_size: int, name: str) -> Records:
    try:
        starts, sizes, _ = framing.find_records(data, header_size)
    except CorruptRecordError as error:
        raise InputError(
            f"{name}: at byte {error.offset}, {error}. Delete the download and try again."
        ) from None
    return Records(data, header_size, starts, sizes)


def _parse_mac(mac: str) -> int:
    return int(mac.replace(":", ""), 16)
