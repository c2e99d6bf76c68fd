"""Incremental gzip decompression, with bounded memory and a limit on expansion."""

import zlib
from collections.abc import Iterator

from csi2q_jax.errors import InputError

GZIP_MAGIC = b"\x1f\x8b\x08"
OTHER_COMPRESSION_MAGICS = {
    b"BZh": "bzip2",
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "Zstandard",
    b"7z\xbc\xaf\x27\x1c": "7-Zip",
    b"Rar!\x1a\x07": "RAR",
}
BLOCK_SIZE = 1 << 21

_GZIP_WINDOW_BITS = zlib.MAX_WBITS | 16
# Real captures expand by a factor of 2 to 20.
_MAX_EXPANSION_RATIO = 200
_UNCHECKED_OUTPUT_SIZE = 256 << 20


class GzipDecompressor:
    """Decompresses a gzip stream of one or more members as its bytes arrive.

    Unlike `gzip.GzipFile`, it needs no blocking file, and returns all of a truncated stream.

    Args:
        name: The file name, for error messages.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._member = zlib.decompressobj(_GZIP_WINDOW_BITS)
        self._input_size = 0
        self._output_size = 0

    def iter_blocks(self, data: bytes) -> Iterator[bytes]:
        """Decompresses the next bytes of the stream.

        Args:
            data: Any number of compressed bytes.

        Yields:
            Blocks of at most `BLOCK_SIZE` bytes.

        Raises:
            InputError: The stream is corrupt, or expands to over 256 MiB and 200 times its size.
        """
        self._input_size += len(data)
        is_block_full = False
        while data or is_block_full:
            if self._member.eof:
                # Members may be followed by zero padding.
                if not (data := data.lstrip(b"\0")):
                    return
                self._member = zlib.decompressobj(_GZIP_WINDOW_BITS)
            try:
                block = self._member.decompress(data, BLOCK_SIZE)
            except zlib.error as error:
                raise InputError(
                    f"{self._name}: the gzip data is corrupt ({error}). Copy the file again."
                ) from None
            data = self._member.unused_data if self._member.eof else self._member.unconsumed_tail
            is_block_full = len(block) == BLOCK_SIZE
            self._output_size += len(block)
            limit = max(_UNCHECKED_OUTPUT_SIZE, _MAX_EXPANSION_RATIO * self._input_size)
            if self._output_size > limit:
                raise InputError(
                    f"{self._name}: the gzip data expands to more than {_MAX_EXPANSION_RATIO} "
                    "times its size, which is the limit. If it is a capture, run gunzip first."
                )
            if block:
                yield block
