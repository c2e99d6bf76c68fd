"""Experiments by name. Plugins and the modules directly under experiments/ register them."""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from matplotlib.figure import Figure

import experiments
from csi2q_jax.reporting.report import ReportFigure, Table
from experiments.framework.context import Context


class FigurePanel(NamedTuple):
    """One data set's part of a figure that all data sets share.

    Attributes:
        name: The file's stem.
        title: The section's heading.
        plot: Draws the figure from the `content` of each data set, by the data set's name.
        content: The data of this panel.
        caption: A paragraph above the figure.
    """

    name: str
    title: str
    plot: Callable[[Mapping[str, Any]], Figure]
    content: Any
    caption: str = ""


class Findings(NamedTuple):
    """The result of one experiment on one data set.

    Attributes:
        summary: A sentence that follows the data set's name and a colon.
        sections: The tables and figures of the report.
    """

    summary: str
    sections: Sequence[Table | ReportFigure | FigurePanel]


type ExperimentFunction = Callable[[Context], Findings]


class Experiment(NamedTuple):
    """A registered experiment."""

    name: str
    title: str
    function: ExperimentFunction


_EXPERIMENTS: dict[str, Experiment] = {}


def experiment(function: ExperimentFunction) -> ExperimentFunction:
    """Registers an experiment. Use it as a decorator.

    Args:
        function: Its name is the experiment's name, and its docstring's first line the title.

    Returns:
        `function`, unchanged.
    """
    title = (function.__doc__ or function.__name__).splitlines()[0].rstrip(".")
    _EXPERIMENTS[function.__name__] = Experiment(function.__name__, title, function)
    return function


def discover_experiments() -> dict[str, Experiment]:
    """Imports the modules directly under experiments/, and returns all experiments by name."""
    for module in pkgutil.iter_modules(experiments.__path__):
        if not module.ispkg and not module.name.startswith("_"):
            importlib.import_module(f"experiments.{module.name}")
    return dict(sorted(_EXPERIMENTS.items()))
