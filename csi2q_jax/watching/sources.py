"""Frames from a finished file, a growing one, a pipe or a UDP port, as soon as they arrive."""

import contextlib
import logging
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Generator, Hashable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from csi2q_jax.captures import Capture, StreamDecoder, iter_capture
from csi2q_jax.captures.formats.arrays import is_array_file
from csi2q_jax.errors import InputError
from csi2q_jax.watching.buffers import POLL_SECONDS, Batch, Batches, ByteBuffer
from csi2q_jax.watching.udp import UDP_PREFIX, receive_datagrams

_log = logging.getLogger(__name__)
_READ_BYTES = 1 << 21
_PIPE_READ_BYTES = 1 << 16
# If the last bytes that were read have changed, the file has been rewritten.
_OVERLAP_BYTES = 256
_FIRST_FRAME_TIMEOUT_SECONDS = 10
_REOPEN_POLL_COUNT = 20


class Source(NamedTuple):
    """An opened source.

    Attributes:
        name: Its name in events, messages and metrics.
        is_live: False for a finished file.
        batches: Its frames. A live source gives an empty batch every 50 ms while it is idle.
    """

    name: str
    is_live: bool
    batches: Batches


def get_source_name(source: str | os.PathLike[str]) -> str:
    """Returns the name of `source` for messages."""
    return "standard input" if source == "-" else os.fspath(source)


def listen(source: str | os.PathLike[str], follow: bool = False) -> Iterator[Capture | None]:
    """Reads a capture as it arrives.

    Args:
        source: A file, a named pipe, a serial port, "-" for standard input, or
            "udp://ADDRESS:PORT" for Nexmon's datagrams.
        follow: Keep reading a file as it grows, and again from its start when it is replaced.

    Returns:
        An iterator over the parts of the capture, which gives None every 50 ms while it waits.

    Raises:
        InputError: `source` does not exist, or is a directory.
    """
    return (batch.part for batch in open_source(source, follow).batches)


def open_source(
    source: str | os.PathLike[str], follow: bool = False, reopen: bool = False
) -> Source:
    """Prepares to read a source. Nothing is read until its first batch is requested.

    Args:
        source: As for `listen`.
        follow: As for `listen`.
        reopen: Open a named pipe or a serial port again whenever it ends or fails.

    Returns:
        The source.

    Raises:
        InputError: `source` does not exist, is a directory, or is an incomplete UDP address.
    """
    path, name = Path(source), get_source_name(source)
    if source == "-":
        return Source(name, True, _decode_blocks(_read_pipe(0), name))
    if name.startswith(UDP_PREFIX):
        return Source(name, True, receive_datagrams(name))
    if not path.exists() or path.is_dir():
        cause = "is a directory" if path.is_dir() else "there is no such file"
        raise InputError(f"{name}: {cause}. Give a capture file, or - for standard input.")
    if not path.is_file():
        batches = _reopen_pipe(path, name) if reopen else _decode_blocks(_read_pipe(path), name)
        return Source(name, True, batches)
    if follow:
        return Source(name, True, _follow_file(path, name))
    return Source(name, False, (Batch(part, part.skipped) for part in iter_capture(name)))


def open_sources(
    sources: Sequence[str], follow: bool = False, reopen: bool = False
) -> list[Source]:
    """Prepares to read several sources. One that cannot be opened raises its error when it is read.

    Args:
        sources: Values for `open_source`.
        follow: As for `open_source`.
        reopen: As for `open_source`.

    Returns:
        The sources, in the same order.

    Raises:
        InputError: Two of `sources` are the same, or the only one cannot be opened.
    """
    _require_distinct_sources(sources)
    opened = []
    for source in sources:
        try:
            opened.append(open_source(source, follow, reopen))
        except InputError as error:
            if len(sources) == 1:
                raise
            opened.append(Source(source, True, _raise_when_read(error)))
    return opened


def _raise_when_read(error: InputError) -> Batches:
    yield Batch()
    raise error


def _require_distinct_sources(sources: Sequence[str]) -> None:
    """The evidence of a source that is given twice, under any name, would count twice."""
    names: dict[Hashable, str] = {}
    for source in sources:
        name = get_source_name(source)
        keys: list[Hashable] = [name]
        with contextlib.suppress(OSError):
            status = os.fstat(0) if source == "-" else Path(source).stat()
            keys.append((status.st_dev, status.st_ino))
        if (other := next((names[key] for key in keys if key in names), None)) is not None:
            cause = "is given twice" if other == name else f"is the same file as {other}"
            raise InputError(f"{name}: {cause}. Give each source once.")
        names |= dict.fromkeys(keys, name)


def _follow_file(path: Path, name: str) -> Batches:
    while True:
        yield from _decode_blocks(_read_growing_file(path), name, may_be_empty=True)
        _log.warning("%s was replaced. Reading the new file from its start.", name)


def _reopen_pipe(path: Path, name: str) -> Batches:
    reported_message = ""
    while True:
        message = f"{name} has ended."
        try:
            for batch in _decode_blocks(_read_pipe(path), name, may_be_empty=True):
                reported_message = "" if batch.part else reported_message
                yield batch
        except InputError as error:
            message = str(error)
        except OSError as error:
            message = f"{name}: it could not be read: {error.strerror}."
        if message != reported_message:
            _log.warning("%s Opening it again.", reported_message := message)
        for _ in range(_REOPEN_POLL_COUNT):
            time.sleep(POLL_SECONDS)
            yield Batch()


def _decode_blocks(blocks: Generator[bytes], name: str, may_be_empty: bool = False) -> Batches:
    decoder, deadline = StreamDecoder(name), time.monotonic() + _FIRST_FRAME_TIMEOUT_SECONDS
    attached: Counter[str] = Counter()
    reported: Counter[str] = Counter()

    def build_batch(part: Capture | None) -> Batch:
        # The decoder holds its counts until the next frame, which a broken sensor never sends.
        attached.update(part.skipped if part else {})
        skipped = attached + Counter(decoder.skipped) - reported
        reported.update(skipped)
        return Batch(part, skipped)

    with contextlib.closing(blocks):
        for block in _reject_array_file(blocks, name):
            part = None
            for part in decoder.iter_parts(block) if block else ():
                deadline = math.inf
                yield build_batch(part)
            # A live stream never ends, so the error for an empty capture would never come.
            if time.monotonic() > deadline:
                _log.warning("%s has given no CSI so far. Check the capture command.", name)
                deadline = math.inf
            if part is None:
                yield build_batch(None)
    with contextlib.suppress(*[InputError] * may_be_empty):
        if part := decoder.finish():
            yield build_batch(part)
    for reason, count in decoder.skipped.items():
        _log.warning("Skipped %d frames at the end of %s: %s.", count, name, reason)


def _reject_array_file(blocks: Iterator[bytes], name: str) -> Iterator[bytes]:
    for block in blocks:
        if is_array_file(block):
            raise InputError(f"{name}: an array file cannot be read from a pipe. Give its path.")
        yield block
        if block:
            break
    yield from blocks


def _read_growing_file(path: Path) -> Generator[bytes]:
    """Yields a file's bytes until it is replaced, and an empty block while it is idle."""
    with path.open("rb", buffering=0) as file:
        overlap = b""
        while True:
            # This is checked first, so that what was written before the replacement is still read.
            is_replaced = _is_replaced(path, os.fstat(file.fileno()))
            file.seek(-len(overlap), os.SEEK_CUR)
            block = file.read(_READ_BYTES)
            if not block.startswith(overlap) or (is_replaced and block == overlap):
                return
            if not overlap and is_array_file(block):
                raise InputError(f"{path}: an array file cannot grow. Leave out --follow.")
            if block == overlap:
                time.sleep(POLL_SECONDS)
            yield block[len(overlap) :]
            overlap = block[-_OVERLAP_BYTES:]


def _is_replaced(path: Path, opened: os.stat_result) -> bool:
    """Until the new file has content, the capture tool may still be writing to the old one."""
    try:
        current = path.stat()
    except FileNotFoundError:
        return False
    return current.st_size > 0 and not os.path.samestat(current, opened)


def _read_pipe(source: int | Path) -> Generator[bytes]:
    """Yields all available bytes each time. A thread drains the pipe during scoring."""
    buffer = ByteBuffer(_READ_BYTES)

    def open_without_terminal(path: str, flags: int) -> int:
        # A daemon would adopt a serial port as its terminal, and get SIGHUP when it is unplugged.
        return os.open(path, flags | getattr(os, "O_NOCTTY", 0))

    def drain_pipe() -> None:
        try:
            with open(
                source, "rb", buffering=0, closefd=source != 0, opener=open_without_terminal
            ) as pipe:
                while (block := pipe.read(_PIPE_READ_BYTES)) and buffer.append_bytes(block):
                    pass
            buffer.close()
        except OSError as error:
            buffer.close(error)

    threading.Thread(target=drain_pipe, daemon=True).start()
    with contextlib.closing(buffer):
        yield from buffer.iter_blocks()
