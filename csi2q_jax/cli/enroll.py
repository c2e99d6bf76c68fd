"""Add a device to a model from a few captures, refresh one or remove one, without training."""

import argparse
import sys
from pathlib import Path

from csi2q_jax.cli import options
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    change = parser.add_mutually_exclusive_group(required=True)
    change.add_argument("--name", help="the device to add, or to refresh if it is enrolled")
    change.add_argument("--remove", metavar="NAME", help="the device to remove")
    captures = parser.add_argument(
        "captures",
        nargs="+",
        metavar="CAPTURE",
        help="files or directories, from two or more locations",
    )
    # With nargs="*", argparse would match it to nothing as soon as it had read MODEL.
    captures.required = False
    parser.add_argument(
        "--mac",
        action="append",
        default=[],
        help="the device's address; may be repeated (default: each capture's most frequent)",
    )
    options.add_output_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    disable_blas_threads()
    if arguments.remove is not None and (arguments.captures or arguments.mac):
        raise InputError("--remove takes a name alone, with no captures and no --mac.")
    if arguments.remove is None and not arguments.captures:
        raise InputError(f"Give captures of {arguments.name}, from two or more locations.")

    from csi2q_jax.datasets.scanning import iter_captures
    from csi2q_jax.datasets.verified import merge_verified_entries
    from csi2q_jax.inference.enrollment import enrol, remove_device
    from csi2q_jax.inference.fingerprinter import Fingerprinter

    output = options.parse_output_model(arguments)
    model = Fingerprinter.load(arguments.model)
    notes: list[str] = []
    if arguments.remove is not None:
        model = remove_device(model, arguments.remove)
    else:
        paths = [Path(path) for path in arguments.captures]
        groups = (iter_captures(path, notes) for path in paths)
        captures = {str(file): capture for group in groups for file, capture in group}
        model, _, _, warnings = enrol(
            model,
            arguments.name,
            captures,
            arguments.mac,
            any_receiver=arguments.any_receiver,
            component_order=arguments.component_order,
            verified=merge_verified_entries(
                path if path.is_dir() else path.parent for path in paths
            ),
        )
        notes += warnings
    model.save(output)
    change = model.card.about["changes"][-1]
    print(escape_control_characters(f"{change[0].upper()}{change[1:]}."))
    if macs := [mac for mac, device in model.card.macs.items() if device == arguments.name]:
        print(f"MAC     {escape_control_characters(', '.join(macs))}")
    print(f"Model   {escape_control_characters(str(output))}", flush=True)
    for note in notes:
        print(f"Warning: {escape_control_characters(note)}", file=sys.stderr)
