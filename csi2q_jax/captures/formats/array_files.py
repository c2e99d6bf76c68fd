"""The variables of .npy, .npz and .mat files, behind one interface that reads them on demand."""

import io
import math
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import IO, Literal, NamedTuple

import numpy as np

from csi2q_jax.captures.capture import UnknownFormatError
from csi2q_jax.captures.formats.loading import check_decompressed_size, convert_library_errors
from csi2q_jax.captures.formats.matlab import is_mat, load_mat

_NPY_MAGIC, _ZIP_MAGIC = b"\x93NUMPY", b"PK\x03\x04"
# The members of a larger archive are decompressed to temporary files and memory-mapped.
_MAX_IN_MEMORY_BYTES = 32 << 20


class Variable(NamedTuple):
    """An array in a file.

    Attributes:
        dtype: Its data type, which is known without reading it.
        get_array: Returns the array. A large one is memory-mapped anew by each call, so the pages
            that were read are released with the result.
    """

    dtype: np.dtype
    get_array: Callable[[], np.ndarray]


def is_array_file(head: bytes) -> bool:
    """Recognizes NumPy and MATLAB files.

    Args:
        head: At least the first 128 bytes of a file.

    Returns:
        Whether the file is a .npy file, a ZIP archive or a MATLAB file.
    """
    return head.startswith((_NPY_MAGIC, _ZIP_MAGIC)) or is_mat(head)


@contextmanager
def open_variables(
    path: Path, head: bytes, select_names: Callable[[list[str]], Collection[str]]
) -> Iterator[dict[str, Variable]]:
    """Opens an array file.

    Args:
        path: The file.
        head: Its first bytes.
        select_names: Chooses the variables to open in an archive or a MATLAB file.

    Yields:
        The variables by lowercase name. The array of a .npy file is named "csi".

    Raises:
        InputError: The file is corrupt, holds Python objects or exceeds the decompression limit.
        UnknownFormatError: It is an archive without arrays.
    """
    with ExitStack() as stack:
        if head.startswith(_NPY_MAGIC):
            get_array = partial(_map_npy, path)
            yield {"csi": Variable(get_array().dtype, get_array)}
        elif head.startswith(_ZIP_MAGIC):
            yield _open_npz(path, select_names, stack)
        else:
            arrays = load_mat(path, select_names)
            yield {name.lower(): Variable(x.dtype, x.view) for name, x in arrays.items()}


def _convert_errors(path: Path) -> AbstractContextManager[None]:
    problem = "this NumPy file is corrupt or holds Python objects"
    return convert_library_errors(path, problem, "Save it again, with arrays of numbers or text.")


def _map_npy(path: Path) -> np.ndarray:
    with _convert_errors(path):
        return np.asarray(np.lib.format.open_memmap(path, "r"))


def _open_npz(
    path: Path, select_names: Callable[[list[str]], Collection[str]], stack: ExitStack
) -> dict[str, Variable]:
    with _convert_errors(path):
        archive = stack.enter_context(zipfile.ZipFile(path))
        members = {
            member.filename.removesuffix(".npy"): member
            for member in archive.infolist()
            if member.filename.endswith(".npy")
        }
        if not members:
            raise UnknownFormatError(
                f"{path}: this archive holds no NumPy arrays. Extract it first."
            )
        members = {name: members[name] for name in select_names(list(members))}
        total_size = sum(member.file_size for member in members.values())
        check_decompressed_size(path, total_size, "Split it, or save it without compression.")
        return {
            name.lower(): _open_member(path, archive, member, stack, total_size)
            for name, member in members.items()
        }


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    major_version, _ = np.lib.format.read_magic(file)
    if major_version == 1:
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def _open_member(
    path: Path, archive: zipfile.ZipFile, member: zipfile.ZipInfo, stack: ExitStack, total_size: int
) -> Variable:
    """Reads a member of a small archive now, and one of a large archive on first use."""
    with archive.open(member) as file:
        content = file.read() if total_size <= _MAX_IN_MEMORY_BYTES else None
        header_file = file if content is None else io.BytesIO(content)
        shape, is_fortran_order, dtype = _read_header(header_file)
        offset = header_file.tell()
    if not dtype.hasobject and offset + math.prod(shape) * dtype.itemsize > member.file_size:
        raise ValueError(f"{member.filename} declares more bytes than it holds")
    order: Literal["C", "F"] = "F" if is_fortran_order else "C"

    @cache
    def decompress_member() -> IO[bytes]:
        # The file has no name, so nothing remains on disk if the process is killed.
        copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        with archive.open(member) as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        return copy

    def load_array() -> np.ndarray:
        with _convert_errors(path):
            if dtype.hasobject:
                raise ValueError(f"{member.filename} is an array of objects")
            if content is not None:
                return np.ndarray(shape, dtype, content, offset, order=order)
            return np.asarray(np.memmap(decompress_member(), dtype, "r", offset, shape, order))

    return Variable(dtype, load_array if content is None else cache(load_array))
