"""Train and test a model on a directory of captures, or on simulated devices."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from csi2q_jax.cli.options import add_config_argument, import_plugins
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import path_exists

if TYPE_CHECKING:
    from ml_collections import ConfigDict

_PREFIX, _NEGATED_PREFIX = "--config.", "--noconfig."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Change any setting with --config.NAME=VALUE, such as --config.data.path=captures/train "
        "--config.data.test_path=captures/test. Run the same command again to resume."
    )
    add_config_argument(parser)
    parser.add_argument("--workdir", help="output directory of the run, local or gs://")
    parser.add_argument("--settings", action="store_true", help="list every setting, and exit")
    parser.add_argument(
        "--distributed",
        nargs="?",
        const="",
        metavar="HOST:PORT,RANK,COUNT",
        help="train across hosts that share the workdir; under Slurm or on TPUs, give no value",
    )


def run(arguments: argparse.Namespace) -> None:
    is_local = arguments.distributed is None or arguments.settings
    config = _load_config(arguments) if is_local else _load_config_in_cluster(arguments)
    if arguments.settings:
        from csi2q_jax.training.settings import format_settings

        print(*map(escape_control_characters, format_settings(config)), sep="\n")
        return
    if not arguments.workdir:
        raise InputError("--workdir is required, such as --workdir runs/a.")

    from csi2q_jax.cli.progress import show_progress
    from csi2q_jax.cli.scores import print_expectations, print_scores
    from csi2q_jax.pipeline import train_and_evaluate
    from csi2q_jax.training import distributed

    with show_progress(enabled=distributed.is_primary_host()) as progress:
        model, metrics, workdir = train_and_evaluate(config, arguments.workdir, progress=progress)
    if distributed.is_primary_host():
        print_scores(metrics)
        print(*map(escape_control_characters, metrics["trust"]), sep="\n", end="\n\n")
        print_expectations(model.card.about)
        for label, name in (
            ("Model", "model"),
            ("Scores", "metrics.json"),
            ("Report", "report.html"),
        ):
            if path_exists(workdir / name):
                print(f"{label:7} {escape_control_characters(str(workdir / name))}")


def parse_overrides(flags: Sequence[str]) -> dict[str, str]:
    """Parses the flags that override settings.

    Args:
        flags: Arguments such as `--config.a=1`, `--config.a 1`, a bare `--config.a` for true, or
            `--noconfig.a` for false.

    Returns:
        The values as text, by dotted name, in the order of each name's last flag.

    Raises:
        InputError: An argument is not such a flag.
    """
    from csi2q_jax.config.values import BareFlag

    overrides: dict[str, str] = {}
    remaining = list(flags)
    while remaining:
        flag, has_value, value = remaining.pop(0).partition("=")
        if flag.startswith(_NEGATED_PREFIX):
            if has_value:
                raise InputError(f"{flag} takes no value, got {value!r}.")
            value = BareFlag("false")
        elif not flag.startswith(_PREFIX):
            raise InputError(f"{flag} is not an option. Settings are given as {_PREFIX}NAME=VALUE.")
        elif not has_value:
            value = remaining.pop(0) if remaining and remaining[0][:2] != "--" else BareFlag("true")
        name = flag.partition(".")[2]
        overrides.pop(name, None)
        overrides[name] = value
    return overrides


def _load_config_in_cluster(arguments: argparse.Namespace) -> ConfigDict:
    """Joins the cluster first, so that no host waits for one whose config is invalid."""
    from csi2q_jax.training import distributed

    distributed.join_cluster(arguments.distributed)
    with distributed.propagate_errors():
        return _load_config(arguments)


def _load_config(arguments: argparse.Namespace) -> ConfigDict:
    from csi2q_jax.training.settings import load_config

    import_plugins(arguments.plugin)
    return load_config(arguments.config, parse_overrides(arguments.overrides))
