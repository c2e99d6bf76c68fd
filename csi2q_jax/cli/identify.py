"""Identify the transmitter of each frame as an enrolled device or as unknown, and print CSV."""

import argparse
import contextlib
import csv
import itertools
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from csi2q_jax.cli import options
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters, escape_csv_cell
from csi2q_jax.utils.system_errors import translate_write_errors

if TYPE_CHECKING:
    from csi2q_jax.captures import Capture
    from csi2q_jax.inference.identification import Identification

COLUMNS = ("file", "frame", "time", "mac", "device", "best_match", "unknown_score")
_HEADER = ",".join(COLUMNS).encode()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "captures", nargs="+", metavar="CAPTURE", help="a file of any known format, or a directory"
    )
    parser.add_argument(
        "--window",
        type=options.parse_positive_integer,
        default=1,
        metavar="N",
        help="decide on N frames of one transmitter at a time, which is more accurate",
    )
    parser.add_argument("--output", type=Path, metavar="CSV", help="write to this file")


def run(arguments: argparse.Namespace) -> None:
    disable_blas_threads()
    for path in arguments.captures:
        if not Path(path).exists():
            raise InputError(f"{path}: there is no such file. Give capture files or directories.")
    with _open_output(arguments.output) as output, contextlib.ExitStack() as stack:
        from csi2q_jax.inference.execution import defer_compilation
        from csi2q_jax.inference.fingerprinter import Fingerprinter

        stack.enter_context(defer_compilation())
        model = Fingerprinter.load(arguments.model)
        batches = (
            _format_rows(path, predictions)
            for path, parts in _iter_sources(arguments.captures, arguments.output)
            for predictions in model.identify_parts(
                parts,
                path,
                arguments.window,
                any_receiver=arguments.any_receiver,
                component_order=arguments.component_order,
            )
        )
        # The first batch precedes the header, so that an invalid capture prints only its error.
        first_batch = next(batches)
        writer = csv.writer(output, lineterminator="\n")
        writer.writerows(
            itertools.chain([COLUMNS], first_batch, itertools.chain.from_iterable(batches))
        )


def _iter_sources(
    paths: Sequence[str], output_path: Path | None
) -> Iterator[tuple[str, Iterator[Capture]]]:
    """Yields the name and the parts of each capture. A file keeps the name that the user gave."""
    from csi2q_jax.datasets.scanning import iter_capture_streams

    def is_output(file: Path) -> bool:
        # Without --output, the shell may have redirected standard output into the directory.
        with contextlib.suppress(OSError):
            output = output_path.stat() if output_path else os.fstat(sys.stdout.fileno())
            return file.is_file() and os.path.samestat(file.stat(), output)
        return False

    capture_count = 0
    for path in paths:
        root, previous_count = Path(path), capture_count
        notes: list[str] = []
        for file, parts in iter_capture_streams(root, notes, is_output):
            capture_count += 1
            yield path if file == root else str(file), parts
        for note in notes:
            print(escape_control_characters(note), file=sys.stderr)
        if capture_count == previous_count and root.is_dir():
            raise InputError(f"{path}: holds no captures. Give a directory of capture files.")
    if not capture_count:
        raise InputError(f"{paths[0]}: is not a capture. Give capture files or directories.")


def _format_rows(path: str, predictions: Identification) -> Iterator[tuple[object, ...]]:
    devices, matches = predictions.device.tolist(), predictions.best_match.tolist()
    cells = {name: escape_csv_cell(name) for name in {*devices, *matches}}
    return zip(
        itertools.repeat(escape_csv_cell(path)),
        predictions.frame.tolist(),
        map("{:.6f}".format, predictions.time.tolist()),
        predictions.mac.tolist(),
        map(cells.get, devices),
        map(cells.get, matches),
        map("{:.8g}".format, predictions.unknown_score.tolist()),
    )


@contextlib.contextmanager
def _open_output(path: Path | None) -> Iterator[TextIO]:
    """Writes a file atomically. It replaces only an empty file or this command's earlier output."""
    if path is None:
        yield sys.stdout
        return
    if not path.parent.is_dir() or path.is_dir():
        raise InputError(f"--output {path}: give a file name in a directory that exists.")
    is_device = path.exists() and not path.is_file()
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as existing:
            if existing.readline(200).strip() != _HEADER:
                raise InputError(f"--output {path}: holds something else. Choose another name.")
    from csi2q_jax.utils.temporary import write_atomically

    with (
        translate_write_errors(path) if is_device else write_atomically(path.resolve()) as file,
        (file or path).open("w", encoding="utf-8", newline="") as output,
    ):
        yield output
