"""Finds length-prefixed records in a byte buffer."""

import struct
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from csi2q_jax.captures.fields import Buffer, Offsets
from csi2q_jax.captures.reader import CorruptRecordError

# Lengths are read one at a time in batches, which grow while the sizes are irregular. If a batch
# ends with one size, or two alternating sizes (a payload, then its CSI), the following lengths are
# verified as an array.
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE = 6, 512
# The number of pairs to verify at once grows likewise, while the sizes are regular.
_MIN_PAIR_COUNT, _MAX_PAIR_COUNT = 128, 8192


class Framing(NamedTuple):
    """The length prefix of a record format.

    Attributes:
        length_format: The `struct` format of the length field.
        length_offset: Its offset in the record.
        overhead: The number of bytes in a record that the length does not count.
        min_size: The smallest valid record size.
        max_size: The largest valid record size.
    """

    length_format: str
    length_offset: int
    overhead: int
    min_size: int
    max_size: int

    def find_records(self, data: Buffer, start: int = 0) -> tuple[Offsets, Offsets, int]:
        """Locates the complete records in a buffer.

        Args:
            data: The buffer.
            start: The offset of the first record.

        Returns:
            The offsets and sizes of the records, and the offset after the last one.

        Raises:
            CorruptRecordError: A length is out of range.
        """
        runs, batch_size, pair_count = [np.array([start])], _MIN_BATCH_SIZE, _MIN_PAIR_COUNT
        while len(ends := self._follow_lengths(data, start, batch_size)) == batch_size:
            first_size, second_size = ends[-2] - ends[-3], ends[-1] - ends[-2]
            if not self.min_size <= second_size <= self.max_size:
                break
            runs.append(np.array(ends))
            start, batch_size = ends[-1], min(2 * batch_size, _MAX_BATCH_SIZE)
            if (first_size, second_size) == (ends[-4] - ends[-5], ends[-3] - ends[-4]):
                run = self._verify_run(data, start, first_size, second_size, pair_count)
                runs.append(run)
                start = int(run[-1]) if len(run) else start
                pair_count = min(max(4 * len(run), _MIN_PAIR_COUNT), _MAX_PAIR_COUNT)
                if len(run) >= _MIN_PAIR_COUNT:
                    batch_size = _MIN_BATCH_SIZE
        boundaries = np.concatenate([*runs, np.array(ends, int)])
        sizes = boundaries[1:] - boundaries[:-1]
        is_invalid = (sizes < self.min_size) | (sizes > self.max_size)
        count = int(is_invalid.argmax()) if is_invalid.any() else len(sizes)
        end = int(boundaries[count])
        if count < len(sizes) and not is_all_zeros(bytes(data[end:])):
            raise CorruptRecordError(f"a record has the invalid length {sizes[count]}", end)
        if end > len(data):
            count -= 1
        return boundaries[:count], sizes[:count], int(boundaries[count])

    def _follow_lengths(self, data: Buffer, start: int, max_count: int) -> list[int]:
        """Returns the end offsets of consecutive records, without validating their lengths."""
        read_length = struct.Struct(self.length_format).unpack_from
        length_offset, overhead = self.length_offset, self.overhead
        ends = []
        # The buffer can end before `max_count` records.
        with suppress(struct.error):
            for _ in range(max_count):
                start += read_length(data, start + length_offset)[0] + overhead
                ends.append(start)
        return ends

    def _verify_run(
        self, data: Buffer, start: int, first_size: int, second_size: int, max_pair_count: int
    ) -> Offsets:
        """Returns the end offsets of the pairs of records from `start` that have these sizes."""
        pair_size = first_size + second_size
        pair_count = min((len(data) - start) // pair_size, max_pair_count)
        if pair_count <= 0:
            return np.zeros(0, int)
        shape, strides = (2, pair_count), (first_size, pair_size)
        lengths = np.ndarray(shape, self.length_format, data, start + self.length_offset, strides)
        differs = lengths[0] != first_size - self.overhead
        differs |= lengths[1] != second_size - self.overhead
        pair_count = int(differs.argmax()) if differs.any() else pair_count
        ends = np.arange(start + pair_size, start + pair_size * pair_count + 1, pair_size).repeat(2)
        ends[::2] -= second_size
        return ends


def append_incomplete_record(data: bytes, starts: Offsets, end: int, header_size: int) -> Offsets:
    """Lists the records whose headers can be validated.

    A corrupt length can point past the end of the file, and looks like truncation unless the
    header of that last record is validated too.

    Args:
        data: The buffer.
        starts: The offsets of its complete records.
        end: The offset after the last complete record.
        header_size: The number of bytes that validation needs.

    Returns:
        `starts`, followed by `end` if a complete header begins there.
    """
    has_header = end + header_size <= len(data) and not is_all_zeros(data[end + header_size - 1 :])
    return np.append(starts, end) if has_header else starts


def is_all_zeros(data: bytes) -> bool:
    """Detects the zeros that a crash leaves at the end of a file, which count as truncation.

    Args:
        data: The unparsed bytes.

    Returns:
        Whether every byte is zero.
    """
    return data.count(0) == len(data)
