"""Run the paper's experiments and further ones. Repeat a command to resume it."""

import argparse
import logging
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import rich
import rich.box
import rich.table
from rich.text import Text

from csi2q_jax import InputError
from csi2q_jax.cli.options import import_plugins, parse_positive_integer
from csi2q_jax.cli.process import configure_gpu_environment
from csi2q_jax.cli.train import parse_overrides
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.reporting.report import Number
from csi2q_jax.training.data import load_auxiliary
from csi2q_jax.utils.escaping import escape_control_characters
from experiments.framework.context import Context, Options
from experiments.framework.protocols import (
    PROTOCOLS,
    SIMULATOR,
    NotApplicableError,
    create_iq_protocol,
    resolve_protocol,
)
from experiments.framework.registry import Experiment, discover_experiments
from experiments.framework.runner import Result, run_experiment
from experiments.framework.scales import SCALES
from experiments.recognition import SCORED_METHODS
from experiments.tasks.runs import collect_scores

_SOURCE_SETTINGS = {"data.path", "data.test_path", "data.iq_path", "data.dataset"}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command.

    Args:
        argv: The arguments; by default those of the process.

    Returns:
        The exit status.
    """
    configure_gpu_environment()
    # Plugins are imported first, since they may register experiments.
    plugin_parser = argparse.ArgumentParser(
        "python -m experiments", add_help=False, allow_abbrev=False
    )
    plugin_parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE",
        help="a module or .py file that registers components or experiments; may be repeated",
    )
    try:
        import_plugins(plugin_parser.parse_known_args(argv)[0].plugin)
        experiments = discover_experiments()
        arguments, flags = _create_parser(experiments, plugin_parser).parse_known_args(argv)
        contexts = _create_contexts(arguments, flags)
        _enable_compilation_cache(contexts[0].options.workdir / "compiled")
        names = list(experiments) if "all" in arguments.names else arguments.names
        _validate_selection(arguments, names, contexts[0].options.seed_count)
        for context in [] if arguments.report_only else contexts:
            _validate_data(context)
        for name in names:
            if arguments.scores_only or arguments.seed_index is not None:
                for context in contexts:
                    collect_scores(context, SCORED_METHODS[name])
            else:
                _print_result(run_experiment(experiments[name], contexts))
    except (InputError, NotApplicableError, OSError) as error:
        print(f"experiments: {escape_control_characters(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    return 0


def _create_parser(
    experiments: Mapping[str, Experiment], parent: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:19}{entry.title}" for name, entry in experiments.items())
    parser = argparse.ArgumentParser(
        prog=parent.prog,
        description=__doc__,
        epilog=f"Override any setting with --config.NAME=VALUE.\n\nexperiments:\n{listing}",
        parents=[parent],
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("names", nargs="+", choices=["all", *experiments], metavar="NAME", help="see below, or all")
    add("--workdir", type=Path, required=True, help="directory for the runs and the reports")
    add(
        "--data",
        nargs="+",
        action="extend",
        help="directories of captures, with or without train/ and test/, or names of published "
        f"data sets. These use the paper's protocols: {', '.join(PROTOCOLS)} (default: simulator)",
    )
    add("--iq", nargs="+", action="extend", type=Path, help="directories of IQ recordings")
    add("--scale", choices=SCALES, default="reduced", help="size of the runs (default: reduced)")
    add("--quick", action="store_const", dest="scale", const="quick", help="same as --scale quick")
    add(
        "--seeds",
        type=parse_positive_integer,
        help="number of runs per configuration (default: 3; 2 with --quick)",
    )
    add(
        "--together",
        action=argparse.BooleanOptionalAction,
        help="train seeds and configurations at once under vmap (default: on accelerators)",
    )
    group = parser.add_argument_group(f"options of {' and '.join(SCORED_METHODS)}")
    methods = "; ".join(f"{name}: {', '.join(x)}" for name, x in SCORED_METHODS.items())
    group.add_argument(
        "--method", nargs="+", action="extend", default=[], help=f"only these methods ({methods})"
    )
    stages = group.add_mutually_exclusive_group()
    stages.add_argument(
        "--scores-only", action="store_true", help="write WORKDIR/scores, and no report"
    )
    stages.add_argument(
        "--seed-index", type=int, metavar="N", help="the same, for one seed, counted from 0"
    )
    stages.add_argument(
        "--report-only", action="store_true", help="build the report from WORKDIR/scores alone"
    )
    return parser


def _validate_selection(
    arguments: argparse.Namespace, names: Sequence[str], seed_count: int
) -> None:
    index = arguments.seed_index
    is_partial = arguments.method or arguments.scores_only or arguments.report_only
    if (is_partial or index is not None) and (others := set(names) - set(SCORED_METHODS)):
        raise InputError(
            "--method, --seed-index, --scores-only and --report-only apply to "
            f"{' and '.join(SCORED_METHODS)}, not to {min(others)}."
        )
    if index is not None and not 0 <= index < seed_count:
        raise InputError(f"--seed-index must be from 0 to {seed_count - 1}, got {index}.")


def _create_contexts(arguments: argparse.Namespace, flags: Sequence[str]) -> list[Context]:
    scale, overrides = SCALES[arguments.scale], parse_overrides(flags)
    if sources := sorted(_SOURCE_SETTINGS & set(overrides)):
        raise InputError(f"Give the data with --data or --iq, not with --config.{sources[0]}.")
    use_vmap = jax.default_backend() != "cpu" if arguments.together is None else arguments.together
    seed_count = arguments.seeds or scale.seed_count
    options = Options(
        arguments.workdir.expanduser(),
        scale,
        seed_count,
        use_vmap,
        overrides,
        tuple(arguments.method),
        arguments.seed_index,
        arguments.report_only,
    )
    protocols = [
        *map(resolve_protocol, arguments.data or []),
        *map(create_iq_protocol, arguments.iq or []),
    ]
    return [Context(protocol, options) for protocol in protocols or [SIMULATOR]]


def _enable_compilation_cache(directory: Path) -> None:
    if not jax.config.values["jax_compilation_cache_dir"]:
        jax.config.update("jax_compilation_cache_dir", str(directory))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def _validate_data(context: Context) -> None:
    """Reads the data, so that an error in it is reported before any training."""
    config, task, protocol = context.load_config(), context.load_task(), context.protocol
    if config.auxiliary.path or config.auxiliary.dataset:
        load_auxiliary(parse_settings(config))
    if "raw CSI" in protocol.inputs and not task.enrolled.is_csi:
        raise InputError(
            f"{protocol.name}: contains preambles, and the experiments need CSI. Choose one of "
            f"{', '.join(PROTOCOLS)}, or a directory of captures."
        )
    if not set(task.test.names) & set(task.enrolled.names):
        raise InputError(
            f"{protocol.name}: no enrolled device has test frames, so nothing can be scored. Use "
            "the same device names in train/ and test/, or raise data.test_fraction."
        )


def _print_result(result: Result) -> None:
    def format_cell(cell: object) -> Text:
        cell = cell.text if isinstance(cell, Number) else cell
        return Text("-" if cell is None else escape_control_characters(str(cell)))

    for table in result.tables:
        # The first column names the data set. With only one, the title saves the terminal's width.
        title, first_column = table.title, 0
        if len({row[0] for row in table.rows}) == 1:
            title, first_column = f"{title}: {table.rows[0][0]}", 1
        output = rich.table.Table(
            title=format_cell(title), box=rich.box.SIMPLE_HEAD, title_justify="left"
        )
        for column in table.columns[first_column:]:
            output.add_column(format_cell(column), overflow="fold")
        for row in table.rows:
            output.add_row(*map(format_cell, row[first_column:]))
        rich.print(output)
    lines = [*result.summary, f"Report: {result.report_path}"]
    print(*map(escape_control_characters, lines), sep="\n", end="\n\n", flush=True)


class _EscapingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))


if __name__ == "__main__":
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("experiments").setLevel(logging.INFO)
    # Experiments share runs, so the warning that a run is already finished is expected.
    logging.getLogger("csi2q_jax.pipeline").setLevel(logging.ERROR)
    sys.exit(main())
