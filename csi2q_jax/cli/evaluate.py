"""Evaluate a model on labeled captures. Devices that are not enrolled count as unknown."""

import argparse
import json
import sys
from pathlib import Path

from csi2q_jax.cli import options
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import StoragePath, is_directory, list_directory, parse_path, path_exists


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "directory", metavar="DIRECTORY", help="<device>/<captures>, or captures labeled by MAC"
    )
    parser.add_argument(
        "--window",
        type=options.parse_positive_integer,
        action="append",
        metavar="N",
        help="also evaluate windows of N frames; may be repeated (default: 10 and 100)",
    )
    parser.add_argument(
        "--false-acceptance-rate",
        type=float,
        action="append",
        metavar="X",
        help="give the true acceptance rate at this FAR; may be repeated (default: 0.1 and 0.01)",
    )
    parser.add_argument(
        "--report",
        metavar="NEW_DIRECTORY",
        help="also write metrics.json and report.html, with PDF figures and LaTeX tables",
    )
    parser.add_argument(
        "--mac-names", type=Path, metavar="CSV", help="device names of additional MAC addresses"
    )
    parser.add_argument("--json", action="store_true", help="print the metrics as JSON")


def run(arguments: argparse.Namespace) -> None:
    from csi2q_jax.cli.scores import print_devices, print_impostors, print_scores
    from csi2q_jax.datasets.directory import load_folder
    from csi2q_jax.datasets.mac_names import read_mac_names
    from csi2q_jax.evaluation.metrics import DEFAULT_FARS, evaluate_checked_frames
    from csi2q_jax.inference.compatibility import check_frames
    from csi2q_jax.inference.fingerprinter import Fingerprinter

    report_directory = parse_path(arguments.report) if arguments.report else None
    if report_directory:
        _require_empty_directory(report_directory)
    model = Fingerprinter.load(arguments.model)
    mac_names = read_mac_names(arguments.mac_names) if arguments.mac_names else {}
    order = arguments.component_order
    frames, notes = load_folder(
        arguments.directory, model.card.macs | mac_names, component_order=order
    )
    windows = sorted(set(arguments.window or (10, 100)) - {1})
    frames = check_frames(model.card, frames, arguments.any_receiver, order)
    fars = arguments.false_acceptance_rate or DEFAULT_FARS
    scores = evaluate_checked_frames(model, frames, windows, fars)
    if not set(frames.names) & set(model.devices):
        notes.append("No device has an enrolled device's name, so all count as unknown devices.")
    for length in arguments.window or ():
        if length > 1 and str(length) not in scores["windows"]:
            notes.append(f"No capture fills a window of {length} frames.")
    for note in notes:
        print(escape_control_characters(note), file=sys.stderr)
    if arguments.json:
        print(json.dumps(scores, indent=2))
    else:
        print_devices(scores)
        print_impostors(scores)
        print_scores(scores, show_intervals=True)
    if report_directory:
        from csi2q_jax.reporting.evaluation_report import write_evaluation_report
        from csi2q_jax.utils.storage import write_json

        write_json(report_directory / "metrics.json", scores)
        notes.insert(
            0, f"The model is {arguments.model}, and the test set is {arguments.directory}."
        )
        path = write_evaluation_report(report_directory, model, frames, scores, notes)
        print(f"Report  {escape_control_characters(str(path))}", file=sys.stderr)


def _require_empty_directory(path: StoragePath) -> None:
    if path_exists(path) and (list_directory(path) or not is_directory(path)):
        raise InputError(f"--report {path}: already exists. Choose a new or empty directory.")
