"""Drift reports on real streams, and on months that are simulated from real windows."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from csi2q_jax import Fingerprinter, Watcher
from csi2q_jax.captures.capture import Capture, concatenate_captures
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.watching.drift import DriftMonitor
from csi2q_jax.watching.verdicts import Verdict
from experiments.tasks.scoring import convert_to_capture

_MAC = "02:aa:00:00:00:00"
_DAY_COUNT, _MINUTES_PER_DAY, _SEED_COUNT = 30, 1440, 3
_START_TIME = 1_800_000_000
# How long a simulated device stays in the conditions of one capture.
_DWELL_MINUTES = {"10 minutes": 10, "an hour": 60, "8 hours": 480}
# The standard deviation of the simulated gains on the last day.
_FINAL_DEVIATION, _LEVEL_COUNT = 0.006, 7

type _Pools = Sequence[Sequence[Verdict]]
"""The verdicts on each capture's full windows."""


def measure_real_drift(model: Fingerprinter, test: Frames) -> Iterator[str]:
    """Yields the reports on each device's captures in order of time, with a verdict per test."""
    for name in sorted(set(model.devices) & set(test.names)):
        stream, monitor = concatenate_captures(_list_captures(test, name)), DriftMonitor()
        verdicts = _watch_capture(model, name, stream)
        reports = [(x.frames, report) for x in verdicts if (report := monitor.update(x))]
        listing = [f"frame {n}: {x.baseline_ratio:.2f} to {x.recent_ratio:.2f}" for n, x in reports]
        drift = monitor.get_drift().get(name, math.nan)
        yield f"{name}: {len(stream)} frames, final drift {drift:.2f}, reports {listing}"


def measure_simulated_drift(model: Fingerprinter, test: Frames) -> Iterator[str]:
    """Yields the rate of false reports without drift, and the warning time with it."""
    names = sorted(set(model.devices) & set(test.names))
    days = {name: _group_by_day(_list_captures(test, name)) for name in names}
    pools = {name: _collect_levels(model, name, days[name][-1]) for name in names}
    trials = list(itertools.product(names, range(_SEED_COUNT)))
    for label, dwell in _DWELL_MINUTES.items():
        reported = [x for x, seed in trials if _simulate_month(pools[x][:1], dwell, seed)]
        yield f"No drift, new capture after {label}: {len(reported)} of {len(trials)} {reported}"
    for name in (name for name in names if len(days[name]) > 1):
        pair = [_collect_pools(model, name, days[name][index]) for index in (0, -1)]
        for first, second in pair, pair[::-1]:
            levels = [first] * 15 + [second] * 16
            first_days = [_simulate_month(levels, 60, seed) for seed in range(_SEED_COUNT)]
            yield (
                f"Another day of {name} from day 15: ratio {_compute_median_ratio(first):.2f} to "
                f"{_compute_median_ratio(second):.2f}; first report on days {first_days}"
            )
    for name, levels in pools.items():
        medians = [*map(_compute_median_ratio, levels)]
        level_days = np.linspace(0, _DAY_COUNT, _LEVEL_COUNT)
        crossing = np.interp(1, np.maximum.accumulate(medians), level_days, right=math.inf)
        first_days = [_simulate_month(levels, 60, seed) for seed in range(_SEED_COUNT)]
        yield (
            f"Drift of {name}: ratio {medians[0]:.2f} to {medians[-1]:.2f}, which passes 1 on day "
            f"{crossing:.1f}; first report on days {first_days}"
        )


def _list_captures(test: Frames, name: str) -> list[Capture]:
    frames = test[test.device == name]
    captures = [convert_to_capture(frames[x]) for x in frames.group_rows_by_capture().values()]
    return sorted(captures, key=lambda capture: capture.time[0])


def _watch_capture(model: Fingerprinter, name: str, capture: Capture) -> list[Verdict]:
    watcher = Watcher(model, {_MAC: name}, every=0)
    return watcher.update(dataclasses.replace(capture, mac=np.full(len(capture), _MAC)))


def _group_by_day(captures: Sequence[Capture]) -> list[list[Capture]]:
    groups = itertools.groupby(captures, lambda capture: capture.time[0] // 86_400)
    return [list(group) for _, group in groups]


def _compute_median_ratio(pools: _Pools) -> float:
    ratios = [x.score / x.genuine_threshold for pool in pools for x in pool if x.score]
    return float(np.median(ratios))


def _collect_pools(model: Fingerprinter, name: str, captures: Iterable[Capture]) -> _Pools:
    pools = ([x for x in _watch_capture(model, name, y) if x.frames >= 100] for y in captures)
    return [pool for pool in pools if pool]


def _collect_levels(model: Fingerprinter, name: str, captures: Sequence[Capture]) -> list[_Pools]:
    """Returns the pools at each level of a gain error that is independent between subcarriers."""
    pattern = np.random.default_rng(model.devices.index(name)).normal(size=(52, 2)) @ [1, 1j]
    deviations = np.linspace(0, _FINAL_DEVIATION, _LEVEL_COUNT)
    return [
        _collect_pools(model, name, (dataclasses.replace(x, csi=x.csi * gains) for x in captures))
        for gains in np.complex64(1 + np.outer(deviations, pattern) / math.sqrt(2))
    ]


def _simulate_month(levels: Sequence[_Pools], dwell: int, seed: int) -> float | None:
    """Draws a verdict per minute from rising `levels`, and returns the day of the first report."""
    generator, monitor = np.random.default_rng(seed), DriftMonitor()
    minute_count = _DAY_COUNT * _MINUTES_PER_DAY
    captures = generator.random(minute_count // dwell).repeat(dwell)
    # A minute between two levels takes either, in proportion to its distance.
    indices = np.linspace(0, len(levels) - 1, minute_count, endpoint=False)
    indices = np.floor(indices + generator.random(minute_count)).astype(int)
    draws = zip(
        indices.tolist(), captures.tolist(), generator.random(minute_count).tolist(), strict=True
    )
    for minute, (level, capture, window) in enumerate(draws):
        pool = levels[level][int(capture * len(levels[level]))]
        wall_time = datetime.fromtimestamp(_START_TIME + 60 * minute, UTC).isoformat()
        if monitor.update(pool[int(window * len(pool))]._replace(wall_time=wall_time)):
            return round(minute / _MINUTES_PER_DAY, 2)
    return None
