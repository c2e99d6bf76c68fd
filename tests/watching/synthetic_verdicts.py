"""Verdicts with chosen fields, for the consumers of a watcher."""

from datetime import UTC, datetime

from csi2q_jax.watching.verdicts import SourceEvidence, Verdict

START_TIME, HOUR, DAY = 1_800_000_000, 3600, 86_400
_VERDICTS = {"match": "genuine", "mismatch": "impostor", "recent_alert": "impostor"}


def make_verdict(reason, seconds=0, windows=None, **fields):
    """`windows` maps each source to its first and last frame."""
    sources = tuple(
        SourceEvidence(name, *frames, 100, 0.2, None, None)
        for name, frames in (windows or {"hall": (0, 99)}).items()
    )
    defaults = {
        "mac": "02:00:00:00:00:00",
        "device": "radio0",
        "verdict": _VERDICTS.get(reason, "unknown"),
        "reason": reason,
        "score": 0.2,
        "genuine_threshold": 0.5,
        "alerts": 0,
        "source": sources[0].source,
        "sources": sources,
        "wall_time": datetime.fromtimestamp(START_TIME + seconds, UTC).isoformat(),
    }
    return Verdict(**dict.fromkeys(Verdict._fields) | defaults | fields)
