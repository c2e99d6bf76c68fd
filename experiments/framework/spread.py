"""A metric over several seeds."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable

from csi2q_jax.evaluation.metrics import Scores
from csi2q_jax.pipeline import Run
from csi2q_jax.reporting.labels import DECIMAL_SCORES
from csi2q_jax.reporting.tables import Number


@dataclasses.dataclass(frozen=True)
class Spread:
    """One value per seed. A table shows it as the mean ± standard deviation.

    Attributes:
        values: The values; NaN where the metric is undefined.
        is_rate: Whether they are fractions, which are shown as percentages.
    """

    values: tuple[float, ...]
    is_rate: bool = True

    @classmethod
    def from_values(cls, values: Iterable[float | None], is_rate: bool = True) -> Spread:
        """Returns the spread of `values`, in which None means undefined."""
        return cls(tuple(math.nan if x is None else float(x) for x in values), is_rate)

    @classmethod
    def from_metrics(cls, all_metrics: Iterable[Scores], *keys: str) -> Spread:
        """Selects one metric from the results of `csi2q_jax.evaluate`.

        Args:
            all_metrics: One result per seed.
            keys: The path to the metric.

        Returns:
            The metric's values.
        """
        *parent_keys, name = keys
        values = (
            functools.reduce(lambda node, key: node.get(key, {}), parent_keys, metrics).get(name)
            for metrics in all_metrics
        )
        return cls.from_values(values, name not in DECIMAL_SCORES)

    @property
    def mean(self) -> float:
        """The mean over seeds."""
        return statistics.fmean(self.values)

    @property
    def standard_deviation(self) -> float:
        """The sample standard deviation; NaN for a single seed."""
        if len(self.values) < 2 or math.isnan(self.mean):
            return math.nan
        return statistics.stdev(self.values)

    def to_number(self) -> Number:
        """Returns the table cell, which keeps the mean and the spread unrounded for CSV."""
        return Number(self.mean, str(self), self.standard_deviation)

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return "-"
        numbers = [x for x in (self.mean, self.standard_deviation) if not math.isnan(x)]
        if self.is_rate:
            return " ± ".join(f"{100 * value:.1f}" for value in numbers) + "%"
        return " ± ".join(f"{value:.3f}" for value in numbers)


@dataclasses.dataclass(frozen=True)
class Estimate(Spread):
    """One value per seed. A table shows it as the mean, with its confidence interval.

    Attributes:
        interval: The lower and the upper confidence limit of the mean.
    """

    interval: tuple[float, float] = dataclasses.field(kw_only=True)

    def to_number(self) -> Number:
        """Returns the table cell, with the interval."""
        return super().to_number()._replace(interval=self.interval)

    def __str__(self) -> str:
        if math.isnan(self.mean):
            return "-"
        low, high = self.interval
        if self.is_rate:
            return f"{self.mean:.1%} [{100 * low:.1f}, {100 * high:.1f}]"
        return f"{self.mean:.3f} [{low:.3f}, {high:.3f}]"


def spread(runs: Iterable[Run], *keys: str) -> Spread:
    """Selects one metric from each run's metrics.json.

    Args:
        runs: One run per seed.
        keys: The path to the metric, as in `spread(runs, "windows", "10", "accuracy")`.

    Returns:
        The metric's values.
    """
    return Spread.from_metrics([run.metrics for run in runs], *keys)


def compute_difference(treatment: Spread, control: Spread) -> Number:
    """Computes the difference of two means, as a table cell.

    Args:
        treatment: The metric with a change.
        control: The metric without it, for as many seeds.

    Returns:
        The signed difference. Its text marks one below twice its standard error as not significant.
    """
    differences = [a - b for a, b in zip(treatment.values, control.values, strict=True)]
    difference = statistics.fmean(differences)
    deviation = math.hypot(treatment.standard_deviation, control.standard_deviation)
    standard_error = deviation / math.sqrt(len(differences))
    text = f"{100 * difference:+.1f} points" if treatment.is_rate else f"{difference:+.3f}"
    if math.isnan(standard_error):
        text += " (one seed)"
    elif abs(difference) <= 2 * standard_error:
        text += " (not significant)"
    return Number(difference, text, deviation)


def format_difference(treatment: Spread, control: Spread) -> str:
    """Returns the text of `compute_difference(treatment, control)`, for a sentence."""
    return compute_difference(treatment, control).text
