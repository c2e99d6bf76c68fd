"""Saving the frames behind alerts, and a sample of verified frames for `csi2q refresh`."""

import contextlib
import logging
import math
import os
import time
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path

from csi2q_jax.captures.capture import Capture
from csi2q_jax.captures.formats.saved import serialize_capture
from csi2q_jax.captures.reading import read_capture
from csi2q_jax.errors import InputError
from csi2q_jax.utils.mac_addresses import normalize_mac
from csi2q_jax.watching import frame_files
from csi2q_jax.watching.frame_buffer import FrameBuffer
from csi2q_jax.watching.verdicts import GENUINE, IMPOSTOR, SourceEvidence, Verdict

_log = logging.getLogger(__name__)
DEFAULT_QUOTA_BYTES = 100_000_000
VERIFIED_DIRECTORY_NAME = "verified"
# A token bucket per address keeps a flood of alerts from wearing out flash storage.
ALERT_BURST_COUNT, ALERT_INTERVAL_SECONDS = 100, 60
# Per device and source. The first few are not spaced, so that a short run can be refreshed from.
MAX_VERIFIED_COUNT, UNSPACED_VERIFIED_COUNT, VERIFIED_INTERVAL_SECONDS = 24, 6, 2 * 3600
# A source that is a file may have another name in every run, and one may stop for good.
MAX_VERIFIED_COUNT_PER_DEVICE, MAX_VERIFIED_AGE_SECONDS = 8 * MAX_VERIFIED_COUNT, 14 * 24 * 3600
# A mixture can begin before it is detected, and continue after its alert.
ALERT_EXCLUSION_SECONDS = 2 * 3600


class FrameRecorder:
    """Saves the frames of verdicts as captures that every command reads.

    Args:
        macs: The enrolled addresses, such as `Watcher.macs`.
        alert_directory: Receives one file per source of each new alert.
        quota_bytes: The limit on the size of those files, including those of earlier runs.
        verified_directory: Receives recent windows with the verdict "genuine", for `refresh`.
    """

    def __init__(
        self,
        macs: Iterable[str],
        alert_directory: str | os.PathLike[str] | None = None,
        quota_bytes: int = DEFAULT_QUOTA_BYTES,
        verified_directory: str | os.PathLike[str] | None = None,
    ) -> None:
        self._macs, self._quota_bytes = set(map(normalize_mac, macs)), quota_bytes
        self._alert_directory, self._verified_directory = (
            None if x is None else Path(x).expanduser()
            for x in (alert_directory, verified_directory)
        )
        self._buffers: dict[str, FrameBuffer] = {}
        self._alert_counts: dict[str, int] = {}
        self._bucket_times: dict[str, float] = {}
        self._limited_macs: set[str] = set()
        self._alert_times: dict[str, float] = {}
        # By device and source: the last frame of the latest verified window, and the time near
        # which no window is due.
        self._last_verified: dict[tuple[str, str], tuple[int, float]] = {}

    def add_frames(self, capture: Capture, source: str) -> None:
        """Buffers frames. Call it with each part, before `Watcher.update`.

        Args:
            capture: The source's next frames.
            source: The name that the watcher has for the source.
        """
        if self._alert_directory or self._verified_directory:
            if source not in self._buffers:
                self._buffers[source] = FrameBuffer(self._macs)
            self._buffers[source].add_frames(capture)

    def save_frames(self, verdict: Verdict) -> Path | None:
        """Saves the frames of a new alert, or of a genuine verdict if a window is due.

        Args:
            verdict: Each verdict in turn, before the next call of `add_frames`.

        Returns:
            The file with the frames of a new alert at `verdict.source`, if one was saved.

        Raises:
            OSError: A file cannot be written. Later verdicts can still be saved.
        """
        if verdict.mac not in self._macs:
            return None
        if verdict.verdict == GENUINE and self._verified_directory:
            self._save_verified_windows(self._verified_directory, verdict)
        if verdict.verdict != IMPOSTOR:
            return None
        # An alert that only holds, as after a restart, has no frames that show it.
        is_held = verdict.reason == "recent_alert"
        if is_new := not is_held and verdict.alerts != self._alert_counts.get(verdict.mac):
            self._alert_counts[verdict.mac] = verdict.alerts
        try:
            if is_new and self._alert_directory and self._take_token(verdict.mac):
                return self._save_alert(self._alert_directory, verdict)
        finally:
            if self._verified_directory:
                self._discard_verified_windows(self._verified_directory, verdict)
        return None

    def _take_token(self, mac: str) -> bool:
        now = time.monotonic()
        full_time = max(self._bucket_times.get(mac, now), now) + ALERT_INTERVAL_SECONDS
        if has_token := full_time - now < (ALERT_BURST_COUNT + 0.5) * ALERT_INTERVAL_SECONDS:
            self._bucket_times[mac] = full_time
        elif mac not in self._limited_macs:
            self._limited_macs.add(mac)
            message = "%s has raised over %d alerts. The frames of one in %d seconds are saved."
            _log.warning(message, mac, ALERT_BURST_COUNT, ALERT_INTERVAL_SECONDS)
        return has_token

    def _save_alert(self, directory: Path, verdict: Verdict) -> Path | None:
        path = None
        # The file of the verdict's own source comes last, so the quota cannot delete it.
        for evidence in sorted(verdict.sources, key=lambda x: x.source == verdict.source):
            if file := self._serialize_window(verdict, evidence):
                name, content = file
                if not (path := directory / name).exists():
                    size = len(content)
                    frame_files.enforce_quota(directory, self._quota_bytes, verdict.mac, size)
                    frame_files.write_private_file(path, content)
        return path

    def _save_verified_windows(self, root: Path, verdict: Verdict) -> None:
        now = get_verdict_time(verdict)
        if abs(now - self._alert_times.get(verdict.device, math.inf)) <= ALERT_EXCLUSION_SECONDS:
            return
        for evidence in verdict.sources:
            key = verdict.device, evidence.source
            last_frame, last_time = self._last_verified.get(key, (-1, math.inf))
            is_early = abs(now - last_time) < VERIFIED_INTERVAL_SECONDS
            if is_early or evidence.first_frame <= last_frame:
                continue
            directory = root.joinpath(*map(frame_files.format_directory_name, key))
            files = frame_files.list_frame_files(directory)
            nearby = [x.time for x in files if abs(now - x.time) < VERIFIED_INTERVAL_SECONDS]
            if nearby and len(files) >= UNSPACED_VERIFIED_COUNT:
                self._last_verified[key] = last_frame, max(nearby)
            elif file := self._serialize_window(verdict, evidence):
                # If the write fails, the next attempt waits for an interval.
                self._last_verified[key] = evidence.last_frame, now
                frame_files.write_private_file(directory / file[0], file[1])
                self._last_verified[key] = evidence.last_frame, math.inf
                _delete_old_windows(root, *key, now)

    def _discard_verified_windows(self, root: Path, verdict: Verdict) -> None:
        now = self._alert_times[verdict.device] = get_verdict_time(verdict)
        for file in list_verified_files(root, verdict.device):
            if abs(now - file.time) <= ALERT_EXCLUSION_SECONDS:
                frame_files.delete_frame_file(file.path)

    def _serialize_window(
        self, verdict: Verdict, evidence: SourceEvidence
    ) -> tuple[str, bytes] | None:
        """Returns a file's name and content, unless the frames are no longer buffered."""
        buffer, mac, source = self._buffers.get(evidence.source), verdict.mac, evidence.source
        frames = buffer and buffer.select_frames(mac, evidence.first_frame, evidence.last_frame)
        if not frames:
            return None
        content = serialize_capture(frames, {"source": source, "verdict": verdict.to_json()})
        seconds = get_verdict_time(verdict)
        return frame_files.format_file_name(seconds, mac, verdict.device, source, content), content


def _delete_old_windows(root: Path, device: str, source: str, now: float) -> None:
    for file in list_verified_files(root, device, source)[:-MAX_VERIFIED_COUNT]:
        frame_files.delete_frame_file(file.path)
    for index, file in enumerate(reversed(list_verified_files(root, device))):
        if index >= MAX_VERIFIED_COUNT_PER_DEVICE or now - file.time > MAX_VERIFIED_AGE_SECONDS:
            frame_files.delete_frame_file(file.path)
            # This fails unless the directory is now empty.
            with contextlib.suppress(OSError):
                file.path.parent.rmdir()


def get_verdict_time(verdict: Verdict) -> float:
    """Returns `verdict.wall_time` in seconds since the epoch."""
    return datetime.fromisoformat(verdict.wall_time).timestamp()


def list_verified_files(
    verified_directory: Path, device: str, source: str | None = None
) -> list[frame_files.FrameFile]:
    """Lists the verified windows that a recorder has saved.

    Args:
        verified_directory: As for `FrameRecorder`.
        device: The device's name.
        source: The name of one source. By default, all are listed.

    Returns:
        The files, oldest first.
    """
    root = verified_directory / frame_files.format_directory_name(device)
    pattern = "*/" if source is None else frame_files.format_directory_name(source)
    return sorted(file for x in root.glob(pattern) for file in frame_files.list_frame_files(x))


def read_verified_windows(
    state_directory: str | os.PathLike[str], device: str, source: str | None = None
) -> dict[str, Capture]:
    """Reads the verified windows that `csi2q watch --state` has kept.

    Args:
        state_directory: The directory of `--state`.
        device: The device's name.
        source: The name of one source. By default, the windows of all are read.

    Returns:
        The windows by file name, oldest first.

    Raises:
        InputError: There is no such window, or a file is corrupt.
    """
    directory = Path(state_directory).expanduser()
    if not directory.is_dir():
        raise InputError(f"{directory}: there is no such directory. Give that of `watch --state`.")
    if not (files := list_verified_files(directory / VERIFIED_DIRECTORY_NAME, device, source)):
        raise InputError(
            f"{directory}: holds no verified frames of {device}"
            f"{'' if source is None else f' from the source {source}'} that this user can read. "
            "`csi2q watch --state` keeps them while the verdict is genuine, except within "
            f"{ALERT_EXCLUSION_SECONDS // 3600} hours of an alert. Keep watching, or give captures."
        )
    return {str(file.path): read_capture(file.path) for file in files}
