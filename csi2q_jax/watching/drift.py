"""Reports of devices whose genuine scores trend toward their acceptance threshold.

A verdict's margin is log(score / genuine_threshold), which is negative while it is accepted.
Margins are reduced to the medians of blocks. A device's first day of blocks is its baseline, which
is compared with its latest day.
"""

import dataclasses
import hashlib
import math
import shlex
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from csi2q_jax.errors import InputError
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer
from csi2q_jax.watching.recorder import get_verdict_time
from csi2q_jax.watching.verdicts import Verdict

# Scores above the threshold count too. Without them, drift would seem to stop just below it.
_SCORED_REASONS = ("match", "inconclusive", "unverifiable")
# A block ends at either limit, so a device that seldom transmits has blocks too.
_BLOCK_VERDICT_COUNT, _BLOCK_SECONDS = 10, 3600
# The baseline and the recent period each span a day, which includes the daily cycle.
_PERIOD_SECONDS = 24 * 3600
_MIN_PERIOD_BLOCKS, _MAX_PERIOD_BLOCKS = 6, 144
# A report needs this fraction of the way to the threshold, and this many standard deviations.
_MIN_DRIFT, _MIN_DEVIATION_COUNT = 0.5, 2
# A device that starts close to its threshold would otherwise be reported for any small change.
_MIN_HEADROOM = 0.5
_REPEAT_SECONDS = 7 * 24 * 3600
_MAD_TO_DEVIATION = 1.4826

type _Sample = tuple[float, float]
"""A time in seconds since the epoch, and a margin."""


class DriftReport(NamedTuple):
    """A device whose scores have moved toward its threshold.

    Attributes:
        device: The device.
        drift: The fraction of the way from its baseline to the threshold that it has moved.
        baseline_ratio: Its median `score / genuine_threshold` in the baseline period.
        recent_ratio: The same in the recent period. Above 1, it is no longer verified.
        message: The finding and its remedy, for the operator.
    """

    device: str
    drift: float
    baseline_ratio: float
    recent_ratio: float
    message: str

    def to_json(self) -> dict[str, Any]:
        """Returns the fields, rounded."""
        return {k: round(v, 3) if isinstance(v, float) else v for k, v in self._asdict().items()}


class _Trend(NamedTuple):
    baseline: float
    recent: float
    drift: float
    is_reportable: bool


@dataclasses.dataclass(slots=True)
class _History:
    template_id: str = ""
    open_block: list[_Sample] = dataclasses.field(default_factory=list)
    blocks: list[_Sample] = dataclasses.field(default_factory=list)
    last_report: _Sample | None = None


class DriftMonitor:
    """Follows each enrolled device's scores. It changes no model.

    Args:
        template_ids: The result of `compute_template_ids`. When a device's differs from that in a
            restored state, as after a refresh, the device starts a new baseline.
        model_path: The model, for the command in messages.
        state_directory: The directory of `--state`, for the same.
    """

    def __init__(
        self,
        template_ids: Mapping[str, str] | None = None,
        model_path: str = "MODEL",
        state_directory: str = "DIRECTORY",
    ) -> None:
        self._template_ids = template_ids
        self._model_path, self._state_directory = model_path, state_directory
        self._histories: dict[str, _History] = {}
        self._drift: dict[str, float] = {}

    def update(self, verdict: Verdict) -> DriftReport | None:
        """Adds a verdict's score.

        Args:
            verdict: Any verdict. Alerts, and verdicts on weak or few frames, are ignored.

        Returns:
            A report, at most once a week per device and once more when it crosses the threshold.
        """
        score, threshold, device = verdict.score, verdict.genuine_threshold, verdict.device
        if verdict.reason not in _SCORED_REASONS or not score or not threshold:
            return None
        if not math.isfinite(margin := math.log(score) - math.log(threshold)):
            return None
        if device not in self._histories:
            self._histories[device] = _History((self._template_ids or {}).get(device, ""))
        history, now = self._histories[device], get_verdict_time(verdict)
        if not _add_sample(history, (now, margin)) or not (trend := _fit_trend(history.blocks)):
            return None
        self._drift[device] = trend.drift
        if not trend.is_reportable:
            return None
        if history.last_report:
            report_time, report_margin = history.last_report
            if abs(now - report_time) < _REPEAT_SECONDS and not report_margin <= 0 < trend.recent:
                return None
        history.last_report = now, trend.recent
        return self._build_report(device, trend)

    def get_drift(self) -> Mapping[str, float]:
        """Returns `DriftReport.drift` of each device with a baseline. It is negative if it fell."""
        return dict(self._drift)

    def export_state(self) -> dict[str, Any]:
        """Returns the state as JSON values, with at most 300 samples per device."""
        return {device: dataclasses.asdict(x) for device, x in self._histories.items()}

    def restore_state(self, state: Mapping[str, Any]) -> None:
        """Continues from a saved state.

        Args:
            state: The result of `export_state`.

        Raises:
            InputError: `state` is corrupt. The monitor is unchanged.
        """
        try:
            histories = {device: _parse_history(**fields) for device, fields in state.items()}
        except (AttributeError, OverflowError, TypeError, ValueError) as error:
            raise InputError(f"The drift history is corrupt ({str(error)[:100]}).") from None
        if (ids := self._template_ids) is not None:
            histories = {k: v for k, v in histories.items() if ids.get(k) == v.template_id}
        trends = {device: _fit_trend(history.blocks) for device, history in histories.items()}
        self._histories = histories
        self._drift = {device: trend.drift for device, trend in trends.items() if trend}

    def _build_report(self, device: str, trend: _Trend) -> DriftReport:
        baseline, recent = math.exp(trend.baseline), math.exp(trend.recent)
        # With an equals sign, a name that starts with a hyphen is not taken for a flag.
        name = [f"--name={device}"] if device.startswith("-") else ["--name", device]
        options = ["--state", self._state_directory, "--output", "NEW_MODEL"]
        command = shlex.join(["csi2q", "refresh", self._model_path, *name, *options])
        message = (
            f"{device} has drifted {'past' if trend.recent > 0 else 'toward'} its threshold: its "
            f"median score was {baseline:.0%} of genuine_threshold, and is now {recent:.0%}. Check "
            f"that no other transmitter uses its address, and then run: {command}"
        )
        return DriftReport(device, trend.drift, baseline, recent, message)


def compute_template_ids(*models: Fingerprinter) -> dict[str, str]:
    """Identifies what each device's scores are measured against.

    Args:
        *models: The models that the watcher uses, in any order.

    Returns:
        By device, a digest that changes with its templates and with the acceptance thresholds. With
        another scorer than the default, it changes with any change to the model.
    """
    contents = defaultdict(set)
    for model in models:
        thresholds = np.asarray(model.open_set.thresholds).tobytes()
        for index, device in enumerate(model.devices):
            if isinstance(model.scorer, FingerprintScorer):
                template = np.asarray(model.open_set.scorer["means"][index]).tobytes()
            else:
                template = ascii(model.card.about.get("changes")).encode()
            contents[device].add(thresholds + template)
    return {
        device: hashlib.blake2b(b"".join(sorted(content)), digest_size=6).hexdigest()
        for device, content in contents.items()
    }


def _add_sample(history: _History, sample: _Sample) -> bool:
    """Returns whether `sample` ends a block."""
    block = history.open_block
    block.append((round(sample[0]), round(sample[1], 3)))
    if len(block) < _BLOCK_VERDICT_COUNT and abs(sample[0] - block[0][0]) < _BLOCK_SECONDS:
        return False
    history.blocks.append((block[-1][0], round(statistics.median(x for _, x in block), 3)))
    del history.blocks[_MAX_PERIOD_BLOCKS:-_MAX_PERIOD_BLOCKS]
    block.clear()
    return True


def _fit_trend(blocks: Sequence[_Sample]) -> _Trend | None:
    if (half := len(blocks) // 2) < _MIN_PERIOD_BLOCKS:
        return None
    first, latest = _select_period(blocks[:half]), _select_period(blocks[::-1][:half])
    baseline, recent = statistics.median(first), statistics.median(latest)
    deviation = _MAD_TO_DEVIATION * statistics.median(abs(x - baseline) for x in first)
    shift = recent - baseline
    drift = shift / max(-baseline, _MIN_HEADROOM)
    # A shorter baseline has seen too few conditions to tell a trend from one of them.
    has_full_baseline = len(first) < half or half == _MAX_PERIOD_BLOCKS
    min_drift = _MIN_DRIFT if has_full_baseline else 1
    is_reportable = drift >= min_drift and shift > _MIN_DEVIATION_COUNT * deviation
    return _Trend(baseline, recent, drift, is_reportable)


def _select_period(blocks: Sequence[_Sample]) -> list[float]:
    """Returns the margins within a day of the first of `blocks`, or more if those are too few."""
    return [
        margin
        for index, (time, margin) in enumerate(blocks)
        if index < _MIN_PERIOD_BLOCKS or abs(time - blocks[0][0]) < _PERIOD_SECONDS
    ]


def _parse_history(template_id: Any, open_block: Any, blocks: Any, last_report: Any) -> _History:
    return _History(
        str(template_id),
        [*map(_parse_sample, open_block)],
        [*map(_parse_sample, blocks)],
        None if last_report is None else _parse_sample(last_report),
    )


def _parse_sample(sample: Any) -> _Sample:
    time, margin = sample
    if not (math.isfinite(time) and abs(margin) < 700):
        raise ValueError(f"invalid sample {sample}")
    return time, margin
