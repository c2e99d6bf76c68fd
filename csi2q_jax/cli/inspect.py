"""Show a capture's receiver, radio metadata and transmitters, or a model's devices and scores."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from csi2q_jax.cli.inspect_model import format_model, is_model
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters
from csi2q_jax.utils.paths import parse_path

if TYPE_CHECKING:
    from csi2q_jax.captures.summary import Summary

_PLOT_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_PLOT_COUNT = 24
_MAX_TRANSMITTER_COUNT = 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the command's arguments.

    Args:
        parser: The subcommand's parser.
    """
    parser.add_argument(
        "captures", nargs="+", metavar="PATH", help="a capture, a directory of captures, or a model"
    )
    parser.add_argument(
        "--plot",
        type=Path,
        metavar="FIGURE",
        help="also plot amplitude and phase by transmitter, to a .png, .pdf or .svg file",
    )
    parser.add_argument(
        "--all",
        action="store_true",
        help=f"list every transmitter, not only the {_MAX_TRANSMITTER_COUNT} most frequent",
    )
    parser.add_argument(
        "--json", action="store_true", help="print a JSON array with one object per file"
    )


def run(arguments: argparse.Namespace) -> None:
    """Prints a description of each path. An unreadable file does not stop the others.

    Args:
        arguments: The parsed command line.

    Raises:
        InputError: At least one path could not be read.
    """
    disable_blas_threads()
    if arguments.plot:
        _validate_plot_path(arguments.plot)
    summaries, documents, errors = [], [], []
    for path, result in _iter_results(arguments.captures):
        try:
            if isinstance(result, InputError):
                raise result
            if arguments.json:
                documents.append(_build_document(path, result))
            else:
                lines = _format_lines(path, result, arguments.all)
                print(*map(escape_control_characters, lines), "", sep="\n", flush=True)
        except InputError as error:
            errors.append(error)
            documents.append({"path": path, "kind": "error", "error": str(error)})
            continue
        if arguments.plot and result is not None:
            summaries.append(result)
            if len(summaries) > _MAX_PLOT_COUNT:
                raise InputError(f"--plot draws at most {_MAX_PLOT_COUNT} captures. Give fewer.")
    if arguments.json:
        print(json.dumps(documents, indent=2))
    if summaries:
        from csi2q_jax.reporting.capture_plot import plot_captures
        from csi2q_jax.utils.temporary import write_atomically

        with write_atomically(arguments.plot.resolve()) as temporary_path:
            plot_captures(summaries).savefig(temporary_path, format=arguments.plot.suffix[1:])
        message = f"Plot: {escape_control_characters(str(arguments.plot))}"
        print(message, file=sys.stderr if arguments.json else sys.stdout)
    for earlier_error in errors[:-1]:
        _print_notice(str(earlier_error))
    if errors:
        raise errors[-1]


def _iter_results(paths: Sequence[str]) -> Iterator[tuple[str, Summary | InputError | None]]:
    """Yields each file with its summary or its error, and each model with None."""
    for path in paths:
        try:
            if is_model(Path(path)):
                yield path, None
            elif Path(path).is_dir():
                yield from _iter_directory(Path(path))
            else:
                yield path, _summarize_file(path)
        except InputError as error:
            yield path, error


def _iter_directory(directory: Path) -> Iterator[tuple[str, Summary | InputError]]:
    from csi2q_jax.captures.reading import is_unrelated_file
    from csi2q_jax.datasets.files import list_files

    has_captures = False
    # Opening a named pipe would block.
    for file in filter(Path.is_file, list_files(directory)):
        result = _summarize_file(str(file))
        if isinstance(result, InputError) and is_unrelated_file(file, result):
            _print_notice(f"Skipped {file}, which is not a capture.")
        else:
            has_captures = True
            yield str(file), result
    if not has_captures:
        raise InputError(f"{directory}: this directory contains no capture. Check the path.")


def _summarize_file(path: str) -> Summary | InputError:
    from csi2q_jax.captures.summary import summarize_capture

    try:
        return summarize_capture(path)
    except InputError as error:
        return error


def _format_lines(path: str, summary: Summary | None, lists_all: bool) -> list[str]:
    from csi2q_jax.reporting.capture_summary import format_summary

    if summary is None:
        return format_model(Path(path))
    return list(format_summary(summary, None if lists_all else _MAX_TRANSMITTER_COUNT))


def _build_document(path: str, summary: Summary | None) -> dict[str, Any]:
    from csi2q_jax.reporting.capture_summary import convert_summary_to_json

    if summary is not None:
        return {"path": path, "kind": "capture", **convert_summary_to_json(summary)}
    from csi2q_jax.inference.serialization import read_model

    header, _ = read_model(parse_path(path))
    header.get("card", {}).pop("packed_precision", None)
    return {"path": path} | {key: value for key, value in header.items() if "checksum" not in key}


def _validate_plot_path(path: Path) -> None:
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise InputError(f"--plot {path}: the figure's name must end in .png, .pdf or .svg.")
    if not path.parent.is_dir():
        raise InputError(f"--plot {path}: there is no directory {path.parent}. Create it first.")


def _print_notice(message: str) -> None:
    print(f"csi2q: {escape_control_characters(message)}", file=sys.stderr)
