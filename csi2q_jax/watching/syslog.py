"""Sends verdicts and messages to syslog from a thread, so that the watch never waits for it."""

import logging
import threading
import time
from collections import deque
from logging.handlers import SysLogHandler
from pathlib import Path

from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.watching.health import OutputHealth
from csi2q_jax.watching.socket_addresses import parse_socket_address

_RETRY_SECONDS = 1.0
_SEND_TIMEOUT_SECONDS = 5.0
_CLOSE_TIMEOUT_SECONDS = 2.0
# Routine messages cannot use the capacity that alerts need during an outage.
_MAX_QUEUED_ROUTINE_MESSAGES, _MAX_QUEUED_MESSAGES = 5_000, 10_000


class _RaisingHandler(SysLogHandler):
    ident = "csi2q: "
    append_nul = False

    def handleError(self, record: logging.LogRecord) -> None:
        raise  # The default prints a traceback for each message.


class SyslogOutput(logging.Handler):
    """A log handler that queues its records for syslog, and retries until they are sent.

    Args:
        address: The path of a Unix socket, or HOST:PORT for UDP.

    Raises:
        InputError: `address` is neither.
    """

    def __init__(self, address: str) -> None:
        self._address_text, self._address = address, _parse_address(address)
        super().__init__()
        self.health = OutputHealth("syslog")
        self._records: deque[logging.LogRecord] = deque()
        self._changed = threading.Condition()
        self._is_closed = False
        self._send_time: float | None = None
        self._drop_count = 0
        self._thread = threading.Thread(target=self._send_records, daemon=True)
        self._thread.start()

    def emit(self, record: logging.LogRecord) -> None:
        """Queues the message of `record`."""
        self.send_message(record.levelno, escape_control_characters(record.getMessage()))

    def send_message(self, level: int, text: str) -> None:
        """Queues `text` at a `logging` level, or drops it if the queue is full."""
        is_routine = level < logging.ERROR
        with self._changed:
            limit = _MAX_QUEUED_ROUTINE_MESSAGES if is_routine else _MAX_QUEUED_MESSAGES
            if len(self._records) >= limit:
                self._drop_count += 1
                return
            fields = {"msg": text, "levelname": logging.getLevelName(level)}
            self._records.append(logging.makeLogRecord(fields))
            self._changed.notify()

    def report_blocked_send(self, timeout: float = _SEND_TIMEOUT_SECONDS) -> None:
        """Reports a failure if one message has been waiting on the socket for `timeout` seconds."""
        if (send_time := self._send_time) and time.monotonic() - send_time >= timeout:
            self._record_failure("the syslog daemon is not reading")

    def close(self) -> None:
        """Waits briefly for the queued messages to be sent."""
        with self._changed:
            was_closed, self._is_closed = self._is_closed, True
            self._changed.notify()
        if not was_closed:
            self._thread.join(_CLOSE_TIMEOUT_SECONDS)
            self.report_blocked_send(timeout=0)
        super().close()

    def _send_records(self) -> None:
        handler = None
        while self._wait_for_record():
            is_last_attempt = self._is_closed
            try:
                self._send_time = time.monotonic()
                handler = handler or _RaisingHandler(self._address, SysLogHandler.LOG_DAEMON)
                handler.emit(self._records[0])
            except OSError as error:
                self._send_time = None
                self._record_failure(error.strerror or str(error))
                # A new handler resolves the host, and detects the type of the socket, again.
                if handler:
                    handler.close()
                handler = None
                if is_last_attempt:
                    break
                with self._changed:
                    self._changed.wait_for(lambda: self._is_closed, _RETRY_SECONDS)
            else:
                self._send_time = None
                self._records.popleft()
                self._record_success()
        if handler:
            handler.close()

    def _wait_for_record(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._records or self._is_closed)
            return bool(self._records)

    def _record_success(self) -> None:
        self.health.record_success()
        if self._drop_count and not self._records:
            with self._changed:
                drop_count, self._drop_count = self._drop_count, 0
            message = f"{drop_count:,} messages were dropped. Standard output has all verdicts."
            self.send_message(logging.WARNING, message)

    def _record_failure(self, cause: str) -> None:
        self.health.record_failure(
            f"--syslog {self._address_text}: cannot send: {cause}. Messages are queued until it "
            "works again, and standard output has all verdicts."
        )


def _parse_address(address: str) -> str | tuple[str, int]:
    if host_and_port := parse_socket_address(address):
        return host_and_port
    path = Path(address)
    # `--syslog` takes an optional value, so it can consume the source that follows it.
    if path.is_socket() or ("/" in address and "://" not in address and not path.exists()):
        return address
    raise InputError(
        f"--syslog {address}: is neither the path of a socket nor HOST:PORT. For the local "
        "daemon, put --syslog after the sources, with no value."
    )
