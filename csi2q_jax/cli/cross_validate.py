"""Train and test with groups of captures held out, such as locations, days or receivers."""

import argparse

from csi2q_jax.cli.options import add_config_argument, parse_positive_integer
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import path_exists


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the command's arguments to `parser`."""
    parser.epilog = (
        "Give the data and change any setting with --config.NAME=VALUE, such as "
        "--config.data.path=captures. Run the same command again to resume."
    )
    parser.add_argument("--workdir", required=True, help="output directory, local or gs://")
    grouping = parser.add_mutually_exclusive_group(required=True)
    grouping.add_argument(
        "--group-by",
        metavar="REGEX",
        help=r"finds the group in a capture's path, such as 'room(\d+)'",
    )
    grouping.add_argument(
        "--group-by-metadata",
        choices=("day", "channel", "capture"),
        help="group by the UTC date, the WiFi channel or the file",
    )
    add_config_argument(parser)
    parser.add_argument(
        "--folds",
        type=parse_positive_integer,
        metavar="N",
        help="number of test sets (default: one per group, up to 10)",
    )
    parser.add_argument(
        "--unknown-sets",
        type=int,
        metavar="N",
        help="number of sets of devices that are unknown in turn; 0 rotates none (default: 3)",
    )
    parser.add_argument(
        "--all-combinations",
        action="store_true",
        help="pair every test set with every set of unknown devices",
    )
    parser.add_argument(
        "--ungrouped",
        choices=("error", "train", "omit"),
        default="error",
        help="what to do with captures without a group (default: error)",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the folds, and exit")


def run(arguments: argparse.Namespace) -> None:
    """Runs the command."""
    from csi2q_jax.cli.progress import show_progress
    from csi2q_jax.cli.scores import print_table
    from csi2q_jax.cli.train import parse_overrides
    from csi2q_jax.cross_validation import cross_validate
    from csi2q_jax.reporting import fold_tables
    from csi2q_jax.training.settings import load_config

    config = load_config(arguments.config, parse_overrides(arguments.overrides))
    with show_progress() as progress:
        folds, metrics, workdir = cross_validate(
            config,
            arguments.workdir,
            arguments.group_by,
            group_by_metadata=arguments.group_by_metadata,
            fold_count=arguments.folds,
            unknown_set_count=arguments.unknown_sets,
            all_combinations=arguments.all_combinations,
            ungrouped=arguments.ungrouped,
            dry_run=arguments.dry_run,
            progress=progress,
        )
    if arguments.dry_run:
        print_table(fold_tables.build_plan_table([fold._asdict() for fold in folds]))
        return
    fold_table = fold_tables.build_fold_table(metrics, show_intervals=False)
    print(fold_table.title)
    print_table(fold_table)
    print("Mean ± standard deviation over the folds")
    print_table(fold_tables.build_summary_table(metrics))
    for label, name in (("Scores", "metrics.json"), ("Report", "report.html")):
        if path_exists(workdir / name):
            print(f"{label:7} {escape_control_characters(str(workdir / name))}")
