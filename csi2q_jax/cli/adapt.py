"""Adapt a model to another receiver from a few minutes of its captures, without training."""

import argparse
import sys
from pathlib import Path

from csi2q_jax.cli import options
from csi2q_jax.utils.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "captures",
        nargs="+",
        metavar="CAPTURE",
        help="the new receiver's files or directories, with three or more enrolled devices; a "
        "directory of <device>/<captures> gives labels",
    )
    parser.add_argument(
        "--trust-macs",
        action="store_true",
        help="label the other frames by their enrolled MAC addresses",
    )
    options.add_output_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    from csi2q_jax.datasets.directory import load_folder
    from csi2q_jax.datasets.scanning import iter_captures
    from csi2q_jax.inference.adaptation import Captures, adapt
    from csi2q_jax.inference.fingerprinter import Fingerprinter

    output = options.parse_output_model(arguments)
    model, order = Fingerprinter.load(arguments.model), arguments.component_order
    captures: dict[str, Captures] = {}
    notes: list[str] = []
    for path in map(Path, arguments.captures):
        if path.is_dir() and any(x.is_dir() and x.name in model.devices for x in path.iterdir()):
            captures[str(path)], warnings = load_folder(
                path, model.card.macs, component_order=order
            )
            notes += warnings
        else:
            captures |= {str(file): capture for file, capture in iter_captures(path, notes)}
    result = adapt(
        model,
        captures,
        trust_macs=arguments.trust_macs,
        any_receiver=arguments.any_receiver,
        component_order=order,
    )
    result.model.save(output)
    change = result.model.card.about["changes"][-1]
    print(escape_control_characters(f"{change[0].upper()}{change[1:]}."))
    print(f"Verified  {escape_control_characters(', '.join(result.devices))}")
    print(f"Model     {escape_control_characters(str(output))}", flush=True)
    for note in notes + result.notes:
        print(f"Warning: {escape_control_characters(note)}", file=sys.stderr)
