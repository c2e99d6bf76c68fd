"""Download public recognition tasks, and write them as directories of captures."""

import argparse
from pathlib import Path

from csi2q_jax.datasets.catalog import TASKS
from csi2q_jax.utils.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tasks", nargs="+", choices=TASKS, metavar="TASK", help=", ".join(TASKS))
    parser.add_argument(
        "--output",
        type=Path,
        required=True,
        metavar="DIRECTORY",
        help="each task is written to DIRECTORY/TASK, unless that exists already",
    )
    parser.add_argument(
        "--dataset-dir",
        type=Path,
        metavar="DIRECTORY",
        help="for downloads and prepared data sets (default: ~/tensorflow_datasets)",
    )


def run(arguments: argparse.Namespace) -> None:
    from csi2q_jax.datasets.published import export_task

    for name in arguments.tasks:
        directory = arguments.output.expanduser() / name
        # Skipping finished tasks lets the same command resume after a failed download.
        if not (is_present := directory.exists()):
            export_task(name, directory, data_dir=arguments.dataset_dir)
        status = "Exists already" if is_present else "Written"
        print(f"{status}: {escape_control_characters(str(directory))}", flush=True)
