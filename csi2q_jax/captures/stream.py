"""Incremental decoding of a capture, as its bytes arrive."""

import copy
from collections.abc import Iterator, Mapping

from csi2q_jax.captures.capture import Capture, UnknownFormatError, concatenate_captures
from csi2q_jax.captures.collector import Collector
from csi2q_jax.captures.component_order import ComponentOrderDetector
from csi2q_jax.captures.compression import GZIP_MAGIC, OTHER_COMPRESSION_MAGICS, GzipDecompressor
from csi2q_jax.captures.formats.atheros import AtherosReader
from csi2q_jax.captures.formats.esp32 import Esp32Reader
from csi2q_jax.captures.formats.feitcsi import FeitCsiReader
from csi2q_jax.captures.formats.intel5300 import Intel5300Reader
from csi2q_jax.captures.formats.nexmon import NexmonReader
from csi2q_jax.captures.formats.picoscenes import PicoScenesReader
from csi2q_jax.captures.framing import is_all_zeros
from csi2q_jax.captures.reader import CorruptRecordError, Reader, UnsupportedFormatError
from csi2q_jax.errors import InputError

# Formats with a magic number come first.
_READERS: tuple[type[Reader], ...] = (
    NexmonReader,
    PicoScenesReader,
    Intel5300Reader,
    AtherosReader,
    FeitCsiReader,
    Esp32Reader,
)
# A serial log can have many boot messages before its first frame.
_MAX_DETECTION_SIZE = 1 << 20


class _CorruptStreamError(InputError):
    """A corrupt record, which follows `intact_size` of the pending bytes."""

    intact_size: int


class StreamDecoder:
    """Converts the bytes of a capture, in chunks of any size, to frames.

    The format, and gzip compression, are detected from the first bytes.

    Args:
        name: The name of the source, for error messages.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._decompressor: GzipDecompressor | None = None
        self._reader: Reader | None = None
        self._collector = Collector()
        self._order_detector = ComponentOrderDetector()
        self._pending = b""
        self._offset = 0
        self._has_frames = False

    @property
    def skipped(self) -> Mapping[str, int]:
        """The frames skipped since the last `Capture` was returned, by reason."""
        return self._collector.skipped

    def feed(self, data: bytes) -> Capture | None:
        """Decodes the next bytes. An incomplete record is buffered until the rest arrives.

        Args:
            data: Any number of bytes.

        Returns:
            The frames that `data` completes, or None if there are none.

        Raises:
            InputError: The stream is corrupt, or of an unknown or unsupported format.
        """
        parts = list(self.iter_parts(data))
        return concatenate_captures(parts) if parts else None

    def iter_parts(self, data: bytes) -> Iterator[Capture]:
        """Does what `feed` does, in parts whose size is bounded even if `data` is compressed.

        Args:
            data: Any number of bytes.

        Yields:
            Non-empty parts of the capture. The frames before a corrupt record precede its error.
        """
        is_undetected = self._reader is None and self._decompressor is None
        if is_undetected and (self._pending[:3] + data[:3]).startswith(GZIP_MAGIC):
            self._decompressor = GzipDecompressor(self._name)
            data, self._pending = self._pending + data, b""
        blocks = self._decompressor.iter_blocks(data) if self._decompressor else [data]
        return (part for block in blocks for part in self._decode_block(block) if part)

    def finish(self) -> Capture | None:
        """Ends the stream.

        Returns:
            The frames that were still buffered, or None if there are none.

        Raises:
            InputError: The whole stream contained no usable frame.
        """
        if self._reader is None:
            if self._pending:
                raise self._make_unknown_format_error()
            raise InputError(f"{self._name}: it is empty. Check that the capture tool was running.")
        capture = self._parse_pending(self._reader, is_final=True)
        if not self._has_frames:
            raise self._collector.make_no_frames_error(
                self._name, self._reader.format, self._reader.remedy
            )
        return capture

    def _decode_block(self, block: bytes) -> Iterator[Capture | None]:
        self._pending += block
        if self._reader is None:
            matching = (reader() for reader in _READERS if reader.matches_header(self._pending))
            self._reader = next(matching, None)
        if self._reader is None:
            if len(self._pending) > _MAX_DETECTION_SIZE:
                raise self._make_unknown_format_error()
            return
        yield from self._parse_intact_records(self._reader, is_final=False)

    def _parse_intact_records(self, reader: Reader, is_final: bool) -> Iterator[Capture | None]:
        saved_reader, saved_collector = copy.deepcopy((reader, self._collector))
        try:
            yield self._parse_pending(reader, is_final)
        except _CorruptStreamError as error:
            # The shorter input may fail another check, at an earlier record.
            if error.intact_size < len(self._pending):
                self._collector, self._pending = saved_collector, self._pending[: error.intact_size]
                yield from self._parse_intact_records(saved_reader, is_final=True)
            raise

    def _parse_pending(self, reader: Reader, is_final: bool) -> Capture | None:
        consumed = 0
        try:
            if self._pending or reader.has_pending_frames():
                consumed = reader.parse_records(self._pending, self._collector, is_final)
        except CorruptRecordError as error:
            offset = self._offset + error.offset
            pipeline = "zcat | " if self._decompressor else ""
            stream_error = _CorruptStreamError(
                f"{self._name}: this {reader.format} file is damaged at byte {offset}: {error}. "
                f"Copy it again, or keep the records before it with `{pipeline}head -c {offset}`."
            )
            stream_error.intact_size = error.offset
            raise stream_error from None
        except UnsupportedFormatError as error:
            raise InputError(f"{self._name}: {error}") from None
        self._pending = self._pending[consumed:]
        self._offset += consumed
        if is_all_zeros(self._pending):
            # Trailing zeros end the capture at any length, and a crash can leave gigabytes of them.
            self._pending = self._pending[:_MAX_DETECTION_SIZE]
        if is_final and self._pending:
            self._collector.count_skipped("cut short by the end of the file")
            self._pending = b""
        capture = self._collector.build_capture(reader.format)
        self._has_frames |= capture is not None
        return self._order_detector.correct_part(capture, is_final)

    def _make_unknown_format_error(self) -> UnknownFormatError:
        for magic, compression in OTHER_COMPRESSION_MAGICS.items():
            if self._pending.startswith(magic):
                return UnknownFormatError(
                    f"{self._name}: it is compressed with {compression}, and only gzip is "
                    "supported. Decompress it first."
                )
        return UnknownFormatError(
            f"{self._name}: not a CSI capture. Give a file from PicoScenes, Nexmon, the Intel 5300 "
            "or Atheros CSI Tool, an ESP32 or FeitCSI, or an array in .npy, .npz or .mat."
        )
