"""Validate a data directory, summarize each device's captures, and recommend what to add."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from csi2q_jax.cli import options
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.errors import InputError
from csi2q_jax.utils.escaping import escape_control_characters

if TYPE_CHECKING:
    from csi2q_jax.datasets.check_report import CheckReport, DeviceCoverage

_HEADINGS = ("Device", "Captures", "Days", "Channels", "Frames", "SNR (dB)")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declares the arguments of `csi2q check` on `parser`."""
    parser.add_argument(
        "directory",
        metavar="DIRECTORY",
        help="a directory with one subdirectory per device, or one with train/ and test/",
    )
    parser.add_argument(
        "--mac-names", type=Path, metavar="CSV", help="mac,name rows, as for data.mac_names"
    )
    options.add_component_order_argument(parser)
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")


def run(arguments: argparse.Namespace) -> None:
    """Prints the report for `arguments.directory`, and raises InputError if it has an error."""
    disable_blas_threads()
    from csi2q_jax.datasets.check_report import check_directory
    from csi2q_jax.datasets.mac_names import read_mac_names

    mac_names = read_mac_names(arguments.mac_names.expanduser()) if arguments.mac_names else {}
    report = check_directory(
        arguments.directory, mac_names, component_order=arguments.component_order
    )
    error_count = sum(problem.severity == "error" for problem in report.problems)
    if arguments.json:
        content = {
            "ok": error_count == 0,
            "devices": [dataclasses.asdict(device) for device in report.devices],
            "problems": [problem._asdict() for problem in report.problems],
            "recommendations": report.recommendations,
        }
        print(json.dumps(content, indent=2), flush=True)
    else:
        print(*map(escape_control_characters, _format_report(report)), sep="\n", flush=True)
    if error_count:
        plural = "s" * (error_count > 1)
        raise InputError(f"{arguments.directory}: {error_count} error{plural} would stop training.")


def _format_report(report: CheckReport) -> Iterator[str]:
    for directory in dict.fromkeys(device.directory for device in report.devices):
        yield directory
        yield from _format_table([d for d in report.devices if d.directory == directory])
        yield ""
    for problem in report.problems:
        yield f"{problem.severity.capitalize()}: {problem.message}"
    if all(problem.severity != "error" for problem in report.problems):
        yield "No errors."
    if report.recommendations:
        yield from ("", "What to capture next")
        yield from (f"  {recommendation}" for recommendation in report.recommendations)


def _format_table(devices: Sequence[DeviceCoverage]) -> Iterator[str]:
    rows = [_HEADINGS] + [
        (
            escape_control_characters(device.name),
            f"{device.captures:,}",
            str(len(device.days) or "-"),
            ",".join(map(str, device.channels)) or "-",
            f"{device.frames:,}",
            "-" if device.snr_db is None else f"{device.snr_db:.0f}",
        )
        for device in devices
    ]
    name_width, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join(["", name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)])
