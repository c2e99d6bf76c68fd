"""The events of `watch`: a verdict on one MAC address, with its reasons."""

from typing import Any, NamedTuple

GENUINE, IMPOSTOR = "genuine", "impostor"
_DECIMALS = {"time": 6, "score": 3, "threshold": 3, "genuine_threshold": 3, "rssi_dbm": 1}


class SourceEvidence(NamedTuple):
    """The window of one source that contributed to a verdict.

    Attributes:
        source: The source's name.
        first_frame: Index in the source's stream of the window's first frame.
        last_frame: The same for its last frame. The window is the address's frames in this range.
        frames: Number of usable frames in the window.
        score: The score of this window alone; see `Verdict`.
        rssi_dbm: The window's mean signal strength, if it is recorded.
        channel: The channel of its last frame, if it is recorded.
    """

    source: str
    first_frame: int
    last_frame: int
    frames: int
    score: float | None
    rssi_dbm: float | None
    channel: int | None


class Verdict(NamedTuple):
    """The state of one MAC address.

    Attributes:
        time: Time of its latest frame, in seconds on the capture's clock.
        mac: The address.
        device: The claimed identity: the enrolled device that the address belongs to, or "unknown".
        verdict: "genuine", "impostor", or "unknown" if there is not enough evidence for either.
        score: Above 1, some recent frames are not from the claimed device, or for an address that
            is not enrolled, not from any enrolled device. None without a usable frame.
        frames: Number of frames received from the address, by all sources.
        looks_like: The enrolled device that the frames in question are accepted as, or "unknown".
        alerts: Number of times that the verdict has changed to "impostor".
        reason: "match" for a genuine address; "mismatch", "mixed_transmitters" or "recent_alert"
            for an impostor; and otherwise "not_enrolled", "recognized", "too_few_frames",
            "low_quality", "unsupported_frames", "inconclusive" or "unverifiable".
        nearest_device: The best match of the frames in question, however poor, or "unknown".
        threshold: The score above which the test raises an alert. It is at least 1, and falls
            while scores above 1 persist.
        genuine_threshold: The score up to which the window is accepted; None without a `score`.
        expected_false_alert_rate: The fraction of genuine windows with a score above 1, estimated
            from the model's calibration trials; None if it has none.
        source: The source with the highest score, which the next four fields describe. Windows
            that are too short or too weak for an alert rank last.
        first_frame: See `SourceEvidence`.
        last_frame: See `SourceEvidence`.
        rssi_dbm: See `SourceEvidence`.
        channel: See `SourceEvidence`.
        wall_time: `time` in ISO 8601 and UTC. If the capture's clock counts uptime, it is the time
            at which the frame was processed.
        sources: The evidence of each source that was fused.
    """

    time: float
    mac: str
    device: str
    verdict: str
    score: float | None
    frames: int
    looks_like: str
    alerts: int
    reason: str
    nearest_device: str
    threshold: float
    genuine_threshold: float | None
    expected_false_alert_rate: float | None
    source: str
    first_frame: int
    last_frame: int
    rssi_dbm: float | None
    channel: int | None
    wall_time: str
    sources: tuple[SourceEvidence, ...]

    def to_json(self) -> dict[str, Any]:
        """Converts the verdict for `json.dumps`.

        Returns:
            The fields by name, rounded.
        """
        sources = [_round_fields(x._asdict()) for x in self.sources]
        return _round_fields(self._asdict()) | {"sources": sources}


def _round_fields(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: round(value, _DECIMALS[name]) if name in _DECIMALS and value is not None else value
        for name, value in fields.items()
    }
