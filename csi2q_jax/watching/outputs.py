"""Where verdicts go. Standard output comes first, and no other output's failure affects it."""

import contextlib
import dataclasses
import json
import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from csi2q_jax.captures import Capture
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.watching import state
from csi2q_jax.watching.drift import DriftMonitor
from csi2q_jax.watching.frame_files import create_private_directory
from csi2q_jax.watching.health import OutputHealth, SourceHealth
from csi2q_jax.watching.metrics import MetricsServer, WatchMetrics
from csi2q_jax.watching.recorder import DEFAULT_QUOTA_BYTES, VERIFIED_DIRECTORY_NAME, FrameRecorder
from csi2q_jax.watching.state_directory import StateDirectory
from csi2q_jax.watching.syslog import SyslogOutput
from csi2q_jax.watching.verdicts import IMPOSTOR, Verdict
from csi2q_jax.watching.watcher import Watcher

_log = logging.getLogger(__name__)
_SAVE_INTERVAL_SECONDS = 60
# An alert is saved at once, unless another was saved less than this long ago.
_ALERT_SAVE_INTERVAL_SECONDS = 1
# An impostor can cause these reasons for an unknown verdict.
_SUSPICIOUS_REASONS = ("unverifiable", "low_quality", "unsupported_frames")


@dataclasses.dataclass(frozen=True)
class OutputOptions:
    """The optional outputs. None disables one.

    Attributes:
        syslog_address: The path of a Unix socket, or HOST:PORT for UDP.
        metrics_port: The TCP port for Prometheus.
        metrics_address: The local address of that port.
        state_directory: Receives the state, and recent verified frames.
        alert_directory: Receives the frames behind alerts.
        alert_quota_bytes: The limit on the size of those.
    """

    syslog_address: str | None = None
    metrics_port: int | None = None
    metrics_address: str = "127.0.0.1"
    state_directory: Path | None = None
    alert_directory: Path | None = None
    alert_quota_bytes: int = DEFAULT_QUOTA_BYTES


class Outputs(contextlib.AbstractContextManager["Outputs"]):
    """Publishes verdicts. Construction restores the saved state, and a clean exit saves it.

    Args:
        watcher: The origin of the verdicts.
        monitor: Receives each verdict, and its reports are logged.
        sources: The health of each source, for the metrics.
        print_lines: Writes lines to standard output, and flushes it.
        options: The other outputs.

    Raises:
        InputError: An address is invalid, or another process uses the state directory.
        WriteError: The state directory is not writable.
    """

    def __init__(
        self,
        watcher: Watcher,
        monitor: DriftMonitor,
        sources: Sequence[SourceHealth],
        print_lines: Callable[[Sequence[str]], None],
        options: OutputOptions,
    ) -> None:
        self._watcher, self._monitor, self._print_lines = watcher, monitor, print_lines
        self._alert_directory, directory = options.alert_directory, options.state_directory
        self._alert_health = OutputHealth("alerts")
        self._recorder = FrameRecorder(
            watcher.macs,
            options.alert_directory,
            options.alert_quota_bytes,
            directory and directory / VERIFIED_DIRECTORY_NAME,
        )
        self.has_reported_impostor = False
        self._has_unsaved_alert = False
        self._next_save_time = self._next_alert_save_time = -math.inf
        self._syslog: SyslogOutput | None = None
        self._state: StateDirectory | None = None
        self._server: MetricsServer | None = None
        healths: list[OutputHealth] = []
        with contextlib.ExitStack() as stack:
            if options.syslog_address is not None:
                self._syslog = syslog = SyslogOutput(options.syslog_address)
                stack.callback(syslog.close)
                logging.getLogger("csi2q_jax").addHandler(syslog)
                stack.callback(logging.getLogger("csi2q_jax").removeHandler, syslog)
                healths.append(syslog.health)
            if directory:
                self._state = stack.enter_context(contextlib.closing(StateDirectory(directory)))
                self._state.load_state(self._restore_state)
                healths.append(self._state.health)
            if options.alert_directory:
                self._check_alert_directory(options.alert_directory)
                healths.append(self._alert_health)
            self._alert_counts = {x.mac: x.alerts for x in watcher.get_verdicts() if x.alerts}
            self._metrics = WatchMetrics(watcher, sources, healths, monitor.get_drift)
            if options.metrics_port:
                server = MetricsServer(self._metrics, options.metrics_address, options.metrics_port)
                self._server = stack.enter_context(contextlib.closing(server))
            self.run_periodic_tasks()
            self._stack = stack.pop_all()

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._stack:
            # After an error, the state may hold an alert that was never printed.
            if error_type is None:
                self._save_state(is_running=False)

    @property
    def has_unwritten_files(self) -> bool:
        """Whether the latest attempt to save the state, or the frames of an alert, has failed."""
        return not self._alert_health.is_up or bool(self._state and not self._state.health.is_up)

    def add_frames(self, part: Capture, source: str) -> None:
        """Keeps the frames of `part` for saving. Call it before `Watcher.update`."""
        self._recorder.add_frames(part, source)

    def publish_verdicts(self, verdicts: Sequence[Verdict]) -> None:
        """Prints `verdicts` as JSON lines, and then passes them to the other outputs.

        Args:
            verdicts: The result of one call to the watcher.

        Raises:
            OSError: Standard output cannot be written. Syslog still receives `verdicts`.
        """
        lines = [json.dumps(verdict.to_json()) for verdict in verdicts]
        self.has_reported_impostor |= any(
            # An alert that only holds may be an earlier run's.
            x.verdict == IMPOSTOR and x.reason != "recent_alert"
            for x in verdicts
        )
        try:
            self._print_lines(lines)
        finally:
            if self._syslog:
                for verdict, line in zip(verdicts, lines, strict=True):
                    self._syslog.send_message(_get_severity(verdict), line)
        for verdict in verdicts:
            is_new_alert = verdict.alerts > self._alert_counts.get(verdict.mac, 0)
            if is_new_alert:
                self._alert_counts[verdict.mac], self._has_unsaved_alert = verdict.alerts, True
            self._metrics.record_verdict(verdict, is_new_alert)
            self._save_frames(verdict)
            if report := self._monitor.update(verdict):
                _log.warning("%s", report.message)

    def run_periodic_tasks(self) -> None:
        """Saves the state if that is due, and checks on the outputs that are failing."""
        now = time.monotonic()
        if self._has_unsaved_alert and now >= self._next_alert_save_time:
            self._has_unsaved_alert, self._next_save_time = False, now
            self._next_alert_save_time = now + _ALERT_SAVE_INTERVAL_SECONDS
        if now >= self._next_save_time:
            self._next_save_time = now + _SAVE_INTERVAL_SECONDS
            self._save_state(is_running=True)
        if self._server:
            self._server.bind_port()
        if self._syslog:
            self._syslog.report_blocked_send()

    def _save_frames(self, verdict: Verdict) -> None:
        try:
            if self._recorder.save_frames(verdict):
                self._alert_health.record_success()
        except OSError as error:
            if self._alert_directory and verdict.verdict == IMPOSTOR:
                self._record_alert_failure(error)
            elif self._state:
                self._state.record_failure(error)

    def _check_alert_directory(self, directory: Path) -> None:
        """The first alert can be weeks away, which is too late to learn of a wrong path."""
        try:
            create_private_directory(directory)
            tempfile.TemporaryFile(dir=directory).close()
        except OSError as error:
            self._record_alert_failure(error)

    def _record_alert_failure(self, error: OSError) -> None:
        self._alert_health.record_failure(
            f"--save-alerts {self._alert_directory}: cannot be written: {error.strerror}. "
            "Watching continues, and standard output has all alerts."
        )

    def _save_state(self, is_running: bool) -> None:
        if self._state:
            content = {
                "watcher": state.export_state(self._watcher),
                "drift": self._monitor.export_state(),
            }
            self._state.save_state(content, is_running)

    def _restore_state(self, content: dict[str, Any]) -> None:
        with contextlib.ExitStack() as rollback:
            self._monitor.restore_state(content["drift"])
            rollback.callback(self._monitor.restore_state, {})
            state.restore_state(self._watcher, content["watcher"])
            rollback.pop_all()


def _get_severity(verdict: Verdict) -> int:
    if verdict.verdict == IMPOSTOR:
        return logging.CRITICAL
    is_suspicious = verdict.reason in _SUSPICIOUS_REASONS and verdict.device != UNKNOWN
    return logging.WARNING if is_suspicious else logging.INFO
