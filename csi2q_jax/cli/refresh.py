"""Move a drifting device's fingerprint toward its recent frames that the model verifies."""

import argparse
import sys
from pathlib import Path

from csi2q_jax.cli import options
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("--name", required=True, help="the enrolled device")
    parser.add_argument(
        "--state",
        type=Path,
        metavar="DIRECTORY",
        help="use the verified frames that `csi2q watch --state DIRECTORY` has kept",
    )
    parser.add_argument(
        "--source",
        help="with --state, use only this source's frames, as its verdicts name it (default: all)",
    )
    captures = parser.add_argument(
        "captures", nargs="+", metavar="CAPTURE", help="recent files or directories"
    )
    # With nargs="*", argparse would match it to nothing as soon as it had read MODEL.
    captures.required = False
    parser.add_argument(
        "--mac",
        action="append",
        default=[],
        help="also use the frames of this address in the captures; may be repeated",
    )
    options.add_output_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.state and not arguments.captures:
        raise InputError("Give --state DIRECTORY, as for `csi2q watch`, or recent captures.")
    if not arguments.state and arguments.source is not None:
        raise InputError("--source selects among the frames of --state. Add that, or remove it.")

    from csi2q_jax.datasets.scanning import iter_captures
    from csi2q_jax.inference.fingerprinter import Fingerprinter
    from csi2q_jax.watching.maintenance import refresh_device, require_refreshable
    from csi2q_jax.watching.recorder import read_verified_windows

    output = options.parse_output_model(arguments)
    model, name = Fingerprinter.load(arguments.model), arguments.name
    require_refreshable(model, name)
    captures = (
        read_verified_windows(arguments.state, name, arguments.source) if arguments.state else {}
    )
    # The watcher may have had further addresses of the device, from --mac-names.
    macs = [*arguments.mac, *{str(capture.mac[0]) for capture in captures.values()} - {""}]
    notes: list[str] = []
    for path in map(Path, arguments.captures or ()):
        captures |= {str(file): capture for file, capture in iter_captures(path, notes)}
    result = refresh_device(
        model,
        name,
        captures,
        macs,
        any_receiver=arguments.any_receiver,
        component_order=arguments.component_order,
    )
    result.model.save(output)
    lines = [
        f"Refreshed {name} from {result.frames:,} verified frames.",
        f"Moved    {result.distance:.1f}, and {result.total_distance:.1f} since enrollment",
    ]
    if result.nearest_device is not None:
        lines.append(f"Nearest  {result.nearest_device}, at {result.nearest_distance:.1f}")
    print(*map(escape_control_characters, [*lines, f"Model    {output}"]), sep="\n", flush=True)
    for note in notes + result.notes:
        print(f"Warning: {escape_control_characters(note)}", file=sys.stderr)
