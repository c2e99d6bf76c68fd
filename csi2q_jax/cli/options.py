"""Arguments that several commands take."""

import argparse
import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import StoragePath, parse_path, require_local

if TYPE_CHECKING:
    from csi2q_jax.inference.fingerprinter import Fingerprinter

_log = logging.getLogger(__name__)


def add_config_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--config` to `parser`."""
    parser.add_argument(
        "--config",
        default="default",
        help="default, paper, fast, or FILE.py[:ARGUMENT] with a function get_config([argument])",
    )


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds MODEL, `--any-receiver` and `--component-order` to `parser`."""
    parser.add_argument(
        "model", metavar="MODEL", help="a run's model/ directory or a .zip of it, local or gs://"
    )
    parser.add_argument(
        "--any-receiver",
        action="store_true",
        help="accept another receiver type, band or bandwidth, with unreliable predictions",
    )
    add_component_order_argument(parser)


def add_component_order_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--component-order` to `parser`."""
    parser.add_argument(
        "--component-order",
        choices=("real_first", "imaginary_first"),
        default="unknown",
        help="how old Nexmon firmware stored complex values, for captures that do not show it",
    )


def add_output_model_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--output` to the `parser` of a command that derives a new model from MODEL."""
    parser.add_argument(
        "--output",
        required=True,
        metavar="NEW_MODEL",
        help="a new directory or .zip, local or gs://",
    )


def parse_output_model(arguments: argparse.Namespace) -> StoragePath:
    """Returns the path of `--output`, which must be new and outside MODEL."""
    from csi2q_jax.inference.serialization import require_new_path

    output = parse_path(arguments.output)
    require_new_path(output)
    if Path(output.resolve()).is_relative_to(Path(parse_path(arguments.model).resolve())):
        raise InputError(f"--output {output}: is inside the input model. Choose a path outside it.")
    return output


def read_additional_macs(path: Path | None, model: Fingerprinter) -> dict[str, str]:
    """Returns the addresses that the `--mac-names` file at `path` gives to devices of `model`."""
    from csi2q_jax.datasets.mac_names import read_mac_names

    mac_names = read_mac_names(path) if path else {}
    macs = {mac: name for mac, name in mac_names.items() if name in model.devices}
    if mac_names and not macs:
        raise InputError(f"{path}: names no enrolled device. `csi2q inspect MODEL` lists them.")
    if unenrolled := sorted(set(mac_names.values()) - set(model.devices)):
        listing = ", ".join(unenrolled[:5]) + (", ..." if len(unenrolled) > 5 else "")
        message = f"{path}: ignored names that are not enrolled: {listing}."
        _log.warning("%s", escape_control_characters(message))
    return macs


def parse_positive_integer(text: str) -> int:
    """Returns `text` as an integer of at least 1, or raises an error that argparse reports."""
    if not text.isdecimal() or not 0 < int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"must be an integer of at least 1, got {text!r}")
    return int(text)


def require_local_arguments(arguments: argparse.Namespace) -> None:
    """Raises an `InputError` for a URL in a `Path` option or among the captures."""
    for name, value in vars(arguments).items():
        if name == "directory":
            require_local(value, "DIRECTORY")
        elif isinstance(value, Path):
            require_local(value, f"--{name.replace('_', '-')}")
        # The paths of `inspect` may also be models.
        elif name == "captures" and arguments.command != "inspect":
            for path in value or ():
                require_local(path, "CAPTURE")


def import_plugins(modules: Sequence[str]) -> None:
    """Imports the `modules` of `--plugin`, which may also be in the working directory."""
    if not modules:
        return
    from csi2q_jax.registry import import_plugin

    # The directory comes last, so that its files cannot shadow installed packages.
    sys.path.append(str(Path.cwd()))
    for module in modules:
        import_plugin(module)
