"""Explain the verdicts of `watch` on a capture, in one self-contained HTML page."""

import argparse
import itertools
import sys
from pathlib import Path

from csi2q_jax.cli import options
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.mac_addresses import normalize_mac
from csi2q_jax.utils.paths import require_local

_MAX_STEM_BYTES = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument("capture", metavar="CAPTURE", help="a capture file, or a saved alert")
    parser.add_argument(
        "--output",
        type=Path,
        metavar="PAGE",
        help="the .html file to write or replace (default: a new file that is named after CAPTURE, "
        "in the working directory)",
    )
    parser.add_argument(
        "--mac",
        action="append",
        default=[],
        help="an address to explain in detail; may be repeated (default: the 3 most important)",
    )
    parser.add_argument(
        "--device",
        metavar="NAME",
        help="the claimed identity of --mac, or else of the most frequent transmitter",
    )
    parser.add_argument(
        "--mac-names", type=Path, metavar="CSV", help="additional MAC addresses of enrolled devices"
    )


def run(arguments: argparse.Namespace) -> None:
    disable_blas_threads()
    require_local(arguments.capture, "CAPTURE")
    addresses = [normalize_mac(mac, "--mac") for mac in arguments.mac]
    if arguments.output:
        _validate_output(arguments.output, Path(arguments.capture))

    from csi2q_jax.evaluation.explanation.analysis import explain_capture
    from csi2q_jax.inference.execution import defer_compilation
    from csi2q_jax.inference.fingerprinter import Fingerprinter
    from csi2q_jax.reporting.explanation_page import write_explanation
    from csi2q_jax.reporting.explanation_text import format_conclusion

    model = Fingerprinter.load(arguments.model)
    with defer_compilation():
        explanation = explain_capture(
            model,
            arguments.capture,
            options.read_additional_macs(arguments.mac_names, model),
            addresses=addresses,
            device=arguments.device,
            any_receiver=arguments.any_receiver,
            component_order=arguments.component_order,
        )
    if explanation.source.read_error:
        _print_notice(
            f"Only the frames before this error are explained: {explanation.source.read_error}"
        )
    output = arguments.output or _find_unused_path(Path(arguments.capture))
    write_explanation(explanation, output)
    lines = [format_conclusion(explanation, mac) for mac in explanation.details]
    print(*map(escape_control_characters, [*lines, f"Page: {output}"]), sep="\n")


def _validate_output(output: Path, capture: Path) -> None:
    if output.is_dir() or output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output {output}: must be a file whose name ends in .html.")
    if output.resolve() == capture.resolve():
        raise InputError(f"--output {output}: is the capture itself. Choose another path.")


def _find_unused_path(capture: Path) -> Path:
    stem = Path(capture.name.removesuffix(".gz")).stem.encode(errors="replace")
    name = stem[:_MAX_STEM_BYTES].decode(errors="ignore")
    paths = (Path(f"{name}{f'-{n}' * (n > 1)}.html") for n in itertools.count(1))
    return next(path for path in paths if not path.exists(follow_symlinks=False))


def _print_notice(message: str) -> None:
    print(f"csi2q: {escape_control_characters(message)}", file=sys.stderr)
