"""The interface of a format's incremental parser, and the errors that it raises."""

from abc import ABC, abstractmethod
from typing import ClassVar

from csi2q_jax.captures.collector import Collector


class CorruptRecordError(Exception):
    """Parsing cannot continue past `offset` in the current buffer."""

    def __init__(self, cause: str, offset: int) -> None:
        super().__init__(cause)
        self.offset = offset


class UnsupportedFormatError(Exception):
    """An unreadable variant of a known format. The message gives the cause and the remedy."""


class Reader(ABC):
    """The incremental parser of one format. An instance holds the state of one stream.

    Attributes:
        format: The name of the capture tool.
        remedy: What the user should do about a file with no usable frame.
    """

    format: ClassVar[str]
    remedy: ClassVar[str] = "Check the capture tool's settings and record it again."

    @staticmethod
    @abstractmethod
    def matches_header(head: bytes) -> bool:
        """Detects the format.

        Args:
            head: Any number of bytes from the start of the stream.

        Returns:
            Whether `head` is certainly of this format.
        """

    @abstractmethod
    def parse_records(self, data: bytes, collector: Collector, is_final: bool, /) -> int:
        """Decodes the complete records in a buffer.

        Args:
            data: The bytes that earlier calls have not consumed.
            collector: Receives the frames and the skipped counts.
            is_final: Whether the stream ends after `data`.

        Returns:
            The number of bytes consumed.

        Raises:
            CorruptRecordError: The record boundaries are lost.
            UnsupportedFormatError: The records are of a variant that cannot be read.
        """

    def has_pending_frames(self) -> bool:
        """Returns whether a frame from consumed bytes has not yet been added to the collector."""
        return False
