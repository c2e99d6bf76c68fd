"""The output of `watch`: events on stdout, and messages and a live table on stderr."""

import contextlib
import heapq
import logging
import sys
import time
from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from csi2q_jax.cli.progress import install_log_handler
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, Verdict
from csi2q_jax.watching.watcher import Watcher

_STYLES = {IMPOSTOR: "bold red", GENUINE: "green", UNKNOWN: ""}  # the most urgent first
_MAX_ROWS = 20
_REFRESH_SECONDS = 0.25
# A table of thousands of addresses takes a large part of that interval, which would delay verdicts.
_MAX_REFRESH_TIME_FRACTION = 0.05


class Display:
    """Interleaves events and messages with the live table, if there is one."""

    def __init__(self, console: Console, live: Live | None) -> None:
        self._console, self._live, self._next_refresh_time = console, live, 0.0

    def print_lines(self, lines: Iterable[str]) -> None:
        """Writes `lines` to standard output, and flushes it."""
        if not (text := "".join(f"{line}\n" for line in lines)):
            return
        if self._live and sys.stdout.isatty():
            # The console moves the table below the new lines.
            self._console.out(text, end="", highlight=False)
        else:
            print(text, end="", flush=True)

    def print_message(self, text: str) -> None:
        """Writes `text` to standard error, with control characters escaped."""
        text = escape_control_characters(text)
        # A full or closed standard error must not stop the verdicts.
        with contextlib.suppress(OSError):
            if self._live:
                self._console.out(text, highlight=False)
            else:
                print(f"{text}\n", end="", file=sys.stderr, flush=True)

    def update_table(self, watcher: Watcher, force: bool = False) -> None:
        """Redraws the verdicts of `watcher`, at a limited rate unless `force` is set."""
        start_time = time.monotonic()
        if self._live and (force or start_time >= self._next_refresh_time):
            rows = min(_MAX_ROWS, max(self._console.height - 8, 1))
            self._live.update(build_verdict_table(watcher, rows), refresh=True)
            interval = (time.monotonic() - start_time) / _MAX_REFRESH_TIME_FRACTION
            self._next_refresh_time = start_time + max(interval, _REFRESH_SECONDS)


class _MessageHandler(logging.Handler):
    def __init__(self, display: Display) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "csi2q: " if record.levelno >= logging.ERROR else ""
        self._display.print_message(prefix + record.getMessage())


@contextlib.contextmanager
def open_display(show_table: bool) -> Iterator[Display]:
    """Yields a display, with a live table if `show_table` is set and there is a terminal."""
    console = Console(stderr=True)
    live = None
    if show_table and console.is_terminal:
        live = Live(console=console, auto_refresh=False, redirect_stdout=False)
    display = Display(console, live)
    with install_log_handler(_MessageHandler(display)), live or contextlib.nullcontext():
        yield display


def build_verdict_table(watcher: Watcher, rows: int) -> Table:
    """Returns a table of the `rows` most urgent verdicts of `watcher`."""

    def get_priority(verdict: Verdict) -> tuple[int, int, str]:
        return list(_STYLES).index(verdict.verdict), -verdict.alerts, verdict.mac

    verdicts = watcher.get_verdicts()
    caption = f"{watcher.frame_count:,} frames"
    if len(verdicts) > rows:
        caption += f"; {len(verdicts) - rows:,} more addresses"
    table = Table(box=box.SIMPLE_HEAD, caption=caption, pad_edge=False, collapse_padding=True)
    for heading in ("MAC", "Device", "Verdict", "Reason", "Looks like"):
        table.add_column(heading, no_wrap=heading in ("MAC", "Verdict"))
    for heading in ("Score", "Frames", "Alerts"):
        table.add_column(heading, justify="right", no_wrap=True)
    for row in heapq.nsmallest(rows, verdicts, get_priority):
        table.add_row(
            *(
                Text(escape_control_characters(text))
                for text in (row.mac, row.device, row.verdict, row.reason, row.looks_like)
            ),
            "-" if row.score is None else f"{row.score:.2f}",
            f"{row.frames:,}",
            str(row.alerts),
            style=_STYLES[row.verdict],
        )
    return table
