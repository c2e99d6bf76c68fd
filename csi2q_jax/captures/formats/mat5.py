"""Loads the numeric, character and cell arrays of MAT-files of versions 5 to 7.

`scipy.io.loadmat` trusts the type codes and dimensions in a file: a corrupt one causes a
segmentation fault or an arbitrarily large allocation. This module returns the same arrays.
"""

import math
import struct
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from csi2q_jax.captures.fields import Buffer, Offsets, group_by_layout, read_field, read_rows
from csi2q_jax.captures.framing import Framing

_FILE_HEADER_SIZE, _TAG_SIZE = 128, 8
_MATRIX, _COMPRESSED = 14, 15
_INT32, _UINT32 = 5, 6
# By data type code.
_NUMBER_TYPES = {1: "i1", 2: "u1", 3: "i2", 4: "u2", 5: "i4", 6: "u4", 7: "f4", 9: "f8"}
_NUMBER_TYPES |= {12: "i8", 13: "u8"}
_TEXT_ENCODINGS = {1: "ascii", 2: "ascii", 4: "utf-16", 16: "utf-8", 17: "utf-16", 18: "utf-32"}
_CELL_CLASS, _CHAR_CLASS, _NUMERIC_CLASSES = 1, 4, range(6, 16)
_COMPLEX_FLAG = 0x800
_MAX_MATRIX_HEADER_SIZE = 1024
_CHUNK_SIZE = 1 << 20
# The memory that one NumPy array takes apart from its data.
_CELL_OVERHEAD_BYTES = 256
# Cells of one size are parsed together in up to this many groups, and any others one by one.
_MAX_GROUP_COUNT = 16


class _MatrixHeader(NamedTuple):
    matlab_class: int
    is_complex: bool
    shape: tuple[int, ...]
    name: bytes
    data_offset: int


def load_variables(
    path: Path,
    select_names: Callable[[list[str]], Collection[str]],
    reserve_bytes: Callable[[int], None],
) -> dict[str, np.ndarray]:
    """Loads the selected variables, except those that hold structures, objects or sparse arrays.

    Args:
        path: The MAT-file.
        select_names: Chooses among the names of the variables.
        reserve_bytes: Is called before each allocation, and raises if there is to be none.

    Returns:
        Arrays by name. Numbers keep the type in which they are stored.

    Raises:
        ValueError: The file is truncated or corrupt. zlib and struct add other types.
    """
    arrays = {}
    with path.open("rb") as file:
        byte_order = "<" if file.read(_FILE_HEADER_SIZE).endswith(b"IM") else ">"
        variables = dict(_index_variables(file, byte_order))
        for name in select_names(list(variables)):
            element, size = variables[name]
            reserve_bytes(size)
            # Unlike a `bytearray`, this takes no memory for content that is only declared.
            content, end = np.empty(size, np.uint8).data, 0
            for chunk in _iter_content(file, *element, size):
                content[end : end + len(chunk)] = chunk
                end += len(chunk)
            if end < size:
                raise ValueError("it is truncated")
            parser = _MatrixParser(content, byte_order, reserve_bytes)
            if (array := parser.parse_matrix(0, size)) is not None:
                arrays[name] = array
    return arrays


def _index_variables(
    file: IO[bytes], byte_order: str
) -> Iterator[tuple[str, tuple[tuple[int, int, int], int]]]:
    """Yields each variable's name, its element's type, offset and size, and its matrix's size."""
    offset = _FILE_HEADER_SIZE
    while tag := file.read(_TAG_SIZE):
        if len(tag) < _TAG_SIZE:
            raise ValueError("it is truncated")
        data_type, size = struct.unpack(byte_order + "II", tag)
        element = data_type, offset, size
        head = next(_iter_content(file, *element, _MAX_MATRIX_HEADER_SIZE))
        header = _parse_matrix_header(head, 0, byte_order)
        # MATLAB stores the data of its objects in a variable without a name.
        if header and header.name:
            (matrix_size,) = struct.unpack_from(byte_order + "I", head, 4)
            yield header.name.decode("latin1"), (element, _TAG_SIZE + matrix_size)
        offset = file.seek(offset + _TAG_SIZE + size)


def _iter_content(
    file: IO[bytes], data_type: int, offset: int, size: int, max_size: int
) -> Iterator[bytes]:
    """Yields up to `max_size` decompressed bytes of a top-level element's matrix."""
    is_compressed = data_type == _COMPRESSED
    remaining_input = size if is_compressed else _TAG_SIZE + size
    file.seek(offset + _TAG_SIZE * is_compressed)
    decompressor = zlib.decompressobj()
    # Reading one byte too many makes zlib verify the checksum at the end of its stream.
    remaining_output = max_size + 1
    while remaining_output > 0 and not decompressor.eof:
        data = decompressor.unconsumed_tail
        if not data:
            data = file.read(min(remaining_input, _CHUNK_SIZE, 4 * max_size))
            remaining_input -= len(data)
        chunk_size = min(remaining_output, _CHUNK_SIZE)
        chunk = decompressor.decompress(data, chunk_size) if is_compressed else data
        if not data and not chunk:
            if is_compressed or remaining_input:
                raise ValueError("it is truncated")
            return
        yield chunk[: remaining_output - 1]
        remaining_output -= len(chunk)


def _parse_tag(content: Buffer, offset: int, byte_order: str) -> tuple[int, int, int, int]:
    """Returns an element's data type, its data's offset and size, and the next element's offset."""
    data_type, size = struct.unpack_from(byte_order + "II", content, offset)
    if data_type >> 16:
        # The small element format holds up to four bytes within the tag.
        return data_type & 0xFFFF, offset + 4, min(data_type >> 16, 4), offset + _TAG_SIZE
    return data_type, offset + _TAG_SIZE, size, offset + _TAG_SIZE + size + -size % 8


def _parse_matrix_header(content: Buffer, offset: int, byte_order: str) -> _MatrixHeader | None:
    """Returns None for a class other than numbers, characters and cells."""
    data_type, _, flags_type, flags_size, flags = struct.unpack_from(
        byte_order + "5I", content, offset
    )
    if (data_type, flags_type, flags_size) != (_MATRIX, _UINT32, 8):
        raise ValueError("an array has an invalid header")
    matlab_class = flags & 0xFF
    if matlab_class not in _NUMERIC_CLASSES and matlab_class not in (_CELL_CLASS, _CHAR_CLASS):
        return None
    shape_type, start, size, offset = _parse_tag(content, offset + 3 * _TAG_SIZE, byte_order)
    if shape_type not in (_INT32, _UINT32) or size % 4 or not 8 <= size <= 128:
        raise ValueError("an array has invalid dimensions")
    shape = struct.unpack_from(f"{byte_order}{size // 4}I", content, start)
    _, start, size, offset = _parse_tag(content, offset, byte_order)
    name = bytes(content[start : start + min(size, _MAX_MATRIX_HEADER_SIZE)])
    return _MatrixHeader(matlab_class, bool(flags & _COMPLEX_FLAG), shape, name, offset)


class _MatrixParser(NamedTuple):
    """Converts the decompressed elements of one variable to arrays."""

    content: memoryview
    byte_order: str
    reserve_bytes: Callable[[int], None]

    def parse_matrix(self, start: int, stop: int) -> np.ndarray | None:
        """Returns the matrix between two offsets, or None if it holds an unsupported class."""
        header = _parse_matrix_header(self.content, start, self.byte_order)
        if header is None:
            return None
        if math.prod(header.shape) > stop - start:
            raise ValueError("an array's dimensions exceed its data")
        if header.matlab_class == _CELL_CLASS:
            return self._parse_cells(header, stop)
        if header.matlab_class == _CHAR_CLASS:
            return self._parse_text(header, stop)
        return np.asarray(self._parse_numbers(header, stop, np.zeros(1, int))[0])

    def _locate_parts(self, header: _MatrixHeader, stop: int) -> list[tuple[int, int, int]]:
        """Returns the data type, offset and size of the real part and of any imaginary part."""
        parts, offset = [], header.data_offset
        for _ in range(2 if header.is_complex and header.matlab_class != _CHAR_CLASS else 1):
            data_type, start, size, offset = _parse_tag(self.content, offset, self.byte_order)
            if start + size > stop:
                raise ValueError("an array's data has an invalid type or size")
            parts.append((data_type, start, size))
        if offset < stop:
            raise ValueError("an array is followed by unexpected data")
        return parts

    def _parse_numbers(self, header: _MatrixHeader, stop: int, shifts: Offsets) -> np.ndarray:
        """Stacks a numeric matrix and those of the same structure that lie `shifts` from it."""
        components = []
        for data_type, start, size in self._locate_parts(header, stop):
            dtype = np.dtype(self.byte_order + _NUMBER_TYPES.get(data_type, "V1"))
            count = math.prod(header.shape)
            if data_type not in _NUMBER_TYPES or size != count * dtype.itemsize:
                raise ValueError("an array's data has an invalid type or size")
            if len(shifts) > 1 and count:
                components.append(read_rows(self.content, start + shifts, dtype.str, count))
            else:
                components.append(np.ndarray((len(shifts), count), dtype, self.content, start))
        values, *imaginary = components
        if imaginary:
            complex_type = np.dtype(np.complex64 if values.itemsize == 4 else np.complex128)
            if complex_type.itemsize > 2 * values.itemsize:
                # MATLAB stores whole numbers in a narrow type.
                self.reserve_bytes(complex_type.itemsize * values.size)
            values = np.empty(values.shape, complex_type)
            values.real, values.imag = components
        # MATLAB's order is column-major.
        stacked = values.reshape(len(values), *header.shape[::-1])
        return stacked.transpose(0, *range(len(header.shape), 0, -1))

    def _parse_text(self, header: _MatrixHeader, stop: int) -> np.ndarray:
        """Returns one string per row."""
        ((data_type, start, size),) = self._locate_parts(header, stop)
        *row_shape, width = header.shape
        if not (count := math.prod(header.shape)):
            return np.zeros(0, str)
        if (encoding := _TEXT_ENCODINGS.get(data_type)) is None:
            raise ValueError("an array's data has an invalid type or size")
        if encoding in ("utf-16", "utf-32"):
            encoding += "-le" if self.byte_order == "<" else "-be"
        text = str(self.content[start : start + size], encoding, "replace").ljust(count)
        characters = np.array([text], f"U{count}").view("U1").reshape(header.shape, order="F")
        return np.ascontiguousarray(characters).view(f"U{width}").reshape(row_shape)

    def _parse_cells(self, header: _MatrixHeader, stop: int) -> np.ndarray | None:
        count, word = math.prod(header.shape), self.byte_order + "I"
        self.reserve_bytes(_CELL_OVERHEAD_BYTES * count)
        framing = Framing(word, 4, _TAG_SIZE, _TAG_SIZE, 1 << 33)
        starts, sizes, end = framing.find_records(self.content[:stop], header.data_offset)
        is_valid = (read_field(self.content, starts, word) == _MATRIX) & (sizes % 8 == 0)
        if len(starts) != count or end != stop or not is_valid.all():
            raise ValueError("a cell is not a valid array")
        cells = np.empty(count, object)
        for (size,), members in group_by_layout(sizes):
            for index in self._parse_similar_cells(starts, size, members, cells):
                start = int(starts[index])
                is_empty = size == _TAG_SIZE
                cell = np.zeros((1, 0)) if is_empty else self.parse_matrix(start, start + size)
                if cell is None:
                    return None
                cells[index] = cell
        return cells.reshape(header.shape, order="F")

    def _parse_similar_cells(
        self, starts: Offsets, size: int, members: Offsets, cells: np.ndarray
    ) -> Offsets:
        """Fills in the `cells` that share their structure, and returns the other `members`."""
        for _ in range(_MAX_GROUP_COUNT):
            if len(members) < 2 or size == _TAG_SIZE:
                break
            start = int(starts[members[0]])
            header = _parse_matrix_header(self.content, start, self.byte_order)
            if header is None or header.matlab_class not in _NUMERIC_CLASSES:
                break
            # Compare the header and the tag of each part.
            shifts, is_similar = starts[members] - start, np.ones(len(members), bool)
            tags = [(x - _TAG_SIZE, x) for _, x, _ in self._locate_parts(header, start + size)]
            for low, high in (start, header.data_offset), *tags:
                rows = read_rows(self.content, low + shifts, f"S{high - low}", 1)[:, 0]
                is_similar &= rows == rows[0]
            values = self._parse_numbers(header, start + size, shifts[is_similar])
            cells[members[is_similar]] = np.fromiter(values, object, len(values))
            members = members[~is_similar]
        return members
