"""The interface for writing an experiment. docs/experiments.md has an example."""

from csi2q_jax.reporting.report import ReportFigure, Table
from experiments.framework.context import Context
from experiments.framework.protocols import NotApplicableError
from experiments.framework.registry import FigurePanel, Findings, experiment
from experiments.framework.spread import Spread, format_difference, spread

__all__ = [
    "Context",
    "FigurePanel",
    "Findings",
    "NotApplicableError",
    "ReportFigure",
    "Spread",
    "Table",
    "experiment",
    "format_difference",
    "spread",
]
