"""Progress bars and log messages on standard error."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from csi2q_jax.utils.escaping import escape_control_characters


class _ConsoleHandler(logging.Handler):
    def __init__(self, console: Console) -> None:
        super().__init__()
        self._console = console

    def emit(self, record: logging.LogRecord) -> None:
        self._console.out(escape_control_characters(record.getMessage()), highlight=False)


@contextlib.contextmanager
def show_progress(enabled: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yields a callback that shows a bar per phase, or without a terminal a line per tenth."""
    console = Console(stderr=True, quiet=not enabled)
    bars = progress.Progress(
        progress.TextColumn("{task.description:12}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
        refresh_per_second=4,
        transient=not console.is_terminal,
        redirect_stdout=False,
    )
    tasks: dict[str, progress.Task] = {}

    def update_progress(name: str, completed: int, total: int) -> None:
        if name not in tasks or completed < tasks[name].completed:
            bars.add_task(name, total=total, completed=completed)
            tasks[name] = bars.tasks[-1]
        task = tasks[name]
        is_new_tenth = 10 * completed // total > 10 * task.completed // total
        bars.update(task.id, completed=completed)
        if is_new_tenth and not console.is_terminal:
            remaining = "" if task.time_remaining is None else f", {task.time_remaining:.0f} s left"
            console.out(f"{name}: step {completed:,} of {total:,}{remaining}", highlight=False)

    with redirect_log(console), bars if console.is_terminal else contextlib.nullcontext():
        yield update_progress


def redirect_log(console: Console) -> contextlib.AbstractContextManager[None]:
    """Sends the package's log to `console`, above any live display."""
    return install_log_handler(_ConsoleHandler(console))


@contextlib.contextmanager
def install_log_handler(handler: logging.Handler) -> Iterator[None]:
    """Sends the package's log to `handler`, and not to the root logger, during the block."""
    log = logging.getLogger("csi2q_jax")
    log.addHandler(handler)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = True
