"""Reads one field of many records at once, and groups records by their fields."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from csi2q_jax.captures.collector import NO_MAC

if TYPE_CHECKING:
    from jaxtyping import Complex64, Integer, Shaped

type Offsets = Integer[np.ndarray, " records"]
type Buffer = bytes | memoryview

# From this many offsets on, it is faster to check first whether they are evenly spaced.
_MIN_STRIDED_COUNT = 1000
# The first frame control byte, without the protocol version, of frames with no transmitter address.
_CTS, _ACK, _CONTROL_WRAPPER = 0xC4, 0xD4, 0x74
GROUP_ADDRESS_BIT = 1 << 40


def read_rows(
    data: Buffer, offsets: Offsets, dtype: str, count: int
) -> Shaped[np.ndarray, "records count"]:
    """Reads an array from each record.

    Args:
        data: The buffer.
        offsets: The start of each array. The caller has checked the bounds.
        dtype: The element type.
        count: The number of elements in each array.

    Returns:
        A copy of the arrays.
    """
    size = np.dtype(dtype).itemsize * count
    # As opaque items, whole rows are copied in one step each.
    items = np.ndarray(max(len(data) - size + 1, 0), f"V{size}", data, 0, (1,))
    return items[offsets].view(dtype).reshape(len(offsets), count)


def read_field(data: Buffer, offsets: Offsets, dtype: str) -> Integer[np.ndarray, " records"]:
    """Reads an integer from each record.

    Args:
        data: The buffer.
        offsets: The offset of each integer. One past the end gives an unspecified value.
        dtype: The integer type.

    Returns:
        The integers as int64.
    """
    offset_count = len(data) - np.dtype(dtype).itemsize + 1
    if offset_count <= 0:
        return np.zeros(len(offsets), np.int64)
    values = np.ndarray(offset_count, dtype, data, 0, (1,))
    if offset_count == len(data):
        return values.take(offsets, mode="clip").astype(np.int64)
    if len(offsets) >= _MIN_STRIDED_COUNT and offsets[-1] < offset_count:
        # Gathering unaligned values is slower than a strided copy.
        steps = offsets[1:] - offsets[:-1]
        if steps[0] > 0 and (steps == steps[0]).all():
            return values[offsets[0] : offsets[-1] + 1 : steps[0]].astype(np.int64)
    return values[np.minimum(offsets, offset_count - 1)].astype(np.int64)


class BitFields(NamedTuple):
    """The locations of bit-packed complex values in a record. Each value spans at most 4 bytes."""

    record_size: int
    bit_width: int
    byte_offsets: Integer[np.ndarray, "used chains"]
    shifts: Integer[np.ndarray, "2 used chains 1"]

    @classmethod
    def from_bit_offsets(
        cls, bit_offsets: Integer[np.ndarray, "2 used chains"], bit_width: int, record_size: int
    ) -> Self:
        """Precomputes the byte offsets and shifts.

        Args:
            bit_offsets: The first bit of each real part, then of each imaginary part.
            bit_width: The number of bits in each signed part. If it is 8, the imaginary part
                must directly follow the real part.
            record_size: The number of bytes in the packed matrix.

        Returns:
            The locations.
        """
        byte_offsets = np.minimum(bit_offsets.min(axis=0) // 8, record_size - 4)
        shifts = (32 - bit_width - bit_offsets + 8 * byte_offsets).astype(np.uint32)
        return cls(record_size, bit_width, byte_offsets, shifts[..., None])

    def read_values(
        self, data: bytes, offsets: Offsets, chunk: slice
    ) -> Complex64[np.ndarray, "records chains used"]:
        """Unpacks the values of many records.

        Args:
            data: The buffer.
            offsets: The start of each packed matrix.
            chunk: The records to unpack.

        Returns:
            A transposed view. Records are contiguous, so every step vectorizes over long rows.
        """
        matrices = read_rows(data, offsets[chunk], "u1", self.record_size)
        shape, strides = (self.record_size - 3, len(matrices)), (1, self.record_size)
        words = np.ndarray(shape, "<u4", matrices, 0, strides)[self.byte_offsets]
        if self.bit_width == 8:
            words <<= self.shifts[1]
            words >>= 16
            return words.astype("<u2", order="C").view("i1").astype(np.float32).view(np.complex64).T
        # Each part moves to the top of one half of the word; the right shift then extends its sign.
        real = words << self.shifts[0]
        real >>= 16
        words <<= self.shifts[1]
        words &= 0xFFFF0000
        words |= real
        components = np.ascontiguousarray(words).view("<i2")
        components >>= 16 - self.bit_width
        return components.astype(np.float32).view(np.complex64).T


def read_mac(data: bytes, offsets: Offsets) -> Integer[np.ndarray, " records"]:
    """Reads a MAC address from each record.

    Args:
        data: The buffer.
        offsets: The offset of each address, at least 2 so that one 8-byte read suffices.

    Returns:
        The addresses as 48-bit integers.
    """
    return read_field(data, offsets - 2, ">i8") & (1 << 48) - 1


def read_transmitter(
    data: bytes, starts: Offsets, sizes: Offsets
) -> Integer[np.ndarray, " records"]:
    """Reads the transmitter address (Address 2) of 802.11 frames.

    Args:
        data: The buffer.
        starts: The offset of each MAC header.
        sizes: The number of bytes available from there.

    Returns:
        48-bit integers, or `NO_MAC` for truncated headers and for frames such as CTS and ACK.
    """
    subtype = read_field(data, starts, "u1") & 0xFC
    has_address = (
        (sizes >= 16) & (subtype != _CTS) & (subtype != _ACK) & (subtype != _CONTROL_WRAPPER)
    )
    address = read_mac(data, starts + 10)
    # Control frames set the group bit to signal bandwidth; the transmitter is the same.
    address = np.where(subtype & 0x0C == 0x04, address & ~GROUP_ADDRESS_BIT, address)
    return np.where(has_address, address, NO_MAC)


def name_receive_chains(masks: Integer[np.ndarray, " frames"]) -> Shaped[np.ndarray, " frames"]:
    """Converts bit masks of up to four receive chains to letters.

    Args:
        masks: Bit 0 is chain A.

    Returns:
        Strings such as "A" or "AC"; empty for a mask of 0.
    """
    return _CHAIN_NAMES.take(masks)


_CHAIN_NAMES = np.array(
    ["".join("ABCD"[bit] for bit in range(4) if mask >> bit & 1) for mask in range(16)]
)


def group_by_layout(*columns: Integer[np.ndarray, " n"]) -> Iterator[tuple[list[int], np.ndarray]]:
    """Groups records by the values of some fields.

    Args:
        *columns: One array per field.

    Yields:
        Each distinct combination of values with its ascending record indices, in order of first
        appearance.
    """
    table = np.array(columns)
    if not table.size:
        return
    varying = table[(table != table[:, :1]).any(axis=1)]
    if not len(varying):
        yield table[:, 0].tolist(), np.arange(table.shape[1])
        return
    order = np.lexsort(varying)
    changes = np.flatnonzero(np.diff(varying[:, order]).any(axis=0)) + 1
    for members in sorted(np.split(order, changes), key=lambda members: members[0]):
        yield table[:, members[0]].tolist(), members
