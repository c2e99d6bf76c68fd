"""Detect MAC spoofing: verify each enrolled address's hardware, and print JSON Lines."""

import argparse
import contextlib
import functools
import logging
import math
import select
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from csi2q_jax.cli import options
from csi2q_jax.cli.failures import discard_stdout
from csi2q_jax.errors import InputError

if TYPE_CHECKING:
    from csi2q_jax.inference.fingerprinter import Fingerprinter
    from csi2q_jax.watching.service import ServiceOptions

_log = logging.getLogger(__name__)
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ERROR_STATUS, _IMPOSTOR_STATUS = 2, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a capture file, a named pipe, a serial port, udp://ADDRESS:PORT for Nexmon's "
        "datagrams, or - for standard input",
    )
    parser.add_argument(
        "--mac-names", type=Path, metavar="CSV", help="additional MAC addresses of enrolled devices"
    )
    _add_source_arguments(parser.add_argument_group("sources"))
    _add_output_arguments(parser.add_argument_group("outputs"))


def _add_source_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--source-model",
        action="append",
        default=[],
        metavar="SOURCE=MODEL",
        help="the model of one source's own receiver; may be repeated",
    )
    group.add_argument(
        "--follow", action="store_true", help="keep reading files as they grow or are replaced"
    )
    group.add_argument(
        "--reopen",
        action="store_true",
        help="open a named pipe or a serial port again when it ends or fails",
    )
    group.add_argument(
        "--silence-timeout",
        type=_parse_positive_number,
        default=60,
        metavar="SECONDS",
        help="report a live source that has given no frame for this long (default: 60)",
    )


def _add_output_arguments(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--every",
        type=options.parse_positive_integer,
        default=60,
        metavar="SECONDS",
        help="repeat an unchanged verdict this often while its address is active (default: 60)",
    )
    group.add_argument("--no-table", action="store_true", help="show no live table on a terminal")
    group.add_argument(
        "--fail-on-impostor",
        action="store_true",
        help=f"end with exit status {_IMPOSTOR_STATUS} if any verdict was impostor",
    )
    group.add_argument(
        "--metrics-port", type=_parse_port, metavar="PORT", help="serve Prometheus metrics"
    )
    group.add_argument(
        "--metrics-address",
        metavar="ADDRESS",
        help="the local address of --metrics-port (default: 127.0.0.1)",
    )
    group.add_argument(
        "--syslog",
        nargs="?",
        const="/dev/log",
        metavar="ADDRESS",
        help="also log to a Unix socket (default: /dev/log), or to HOST:PORT over UDP",
    )
    group.add_argument(
        "--state",
        type=Path,
        metavar="DIRECTORY",
        help="keep alerts, drift history and verified frames across restarts",
    )
    group.add_argument(
        "--save-alerts",
        type=Path,
        metavar="DIRECTORY",
        help="save the frames behind each alert as a capture",
    )
    group.add_argument(
        "--alert-quota",
        type=_parse_positive_number,
        metavar="MB",
        help="the limit on the size of those captures (default: 100)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Watches until every source has ended or a signal arrives, and returns the exit status."""
    from csi2q_jax.watching.multiplexing import Multiplexer
    from csi2q_jax.watching.sources import open_sources

    if "-" in arguments.sources and sys.stdin.isatty():
        raise InputError("Nothing is piped in. Try: tcpdump -U -w - ... | csi2q watch MODEL -")
    _require_dependent_flags(arguments)
    model_paths = _parse_source_models(arguments.source_model, arguments.sources)
    sources = open_sources(arguments.sources, arguments.follow, arguments.reopen)
    with contextlib.ExitStack() as stack:
        # Live sources are buffered from here on, while JAX and the models are loaded.
        multiplexer = stack.enter_context(contextlib.closing(Multiplexer(sources)))

        from csi2q_jax.cli.live_table import open_display
        from csi2q_jax.inference.execution import defer_compilation
        from csi2q_jax.inference.fingerprinter import Fingerprinter
        from csi2q_jax.watching.service import Service

        stack.enter_context(defer_compilation())
        model = Fingerprinter.load(arguments.model)
        load_model = functools.cache(Fingerprinter.load)
        source_models = {name: load_model(path) for name, path in model_paths.items()}
        display = stack.enter_context(open_display(not arguments.no_table))
        signals = stack.enter_context(_defer_signals())
        macs = _read_additional_macs(arguments.mac_names, model)
        service = Service(
            multiplexer, model, source_models, macs, display.print_lines, _get_options(arguments)
        )

        def should_stop() -> bool:
            display.update_table(service.watcher)
            return bool(signals) or _is_stdout_closed()

        try:
            service.watch_sources(should_stop)
        except BrokenPipeError:
            discard_stdout()
        else:
            display.update_table(service.watcher, force=True)
            for line in service.iter_summary_lines():
                display.print_message(line)
    if signal.SIGINT in signals:
        raise KeyboardInterrupt
    if arguments.fail_on_impostor and service.has_reported_impostor:
        return _IMPOSTOR_STATUS
    return _ERROR_STATUS if service.has_failed else 0


def _parse_positive_number(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e12:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number above 0, got {text!r}")


def _parse_port(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) < 2**16:
        raise argparse.ArgumentTypeError(f"must be an integer from 1 to 65535, got {text!r}")
    return int(text)


def _require_dependent_flags(arguments: argparse.Namespace) -> None:
    if arguments.metrics_address is not None and not arguments.metrics_port:
        raise InputError("--metrics-address has no effect without --metrics-port. Add that.")
    if arguments.alert_quota and not arguments.save_alerts:
        raise InputError("--alert-quota has no effect without --save-alerts. Add that.")


def _parse_source_models(assignments: Sequence[str], sources: Sequence[str]) -> dict[str, str]:
    """Returns the model's path by source name. Either path can contain an equals sign."""
    from csi2q_jax.watching.sources import get_source_name

    paths = {}
    for assignment in assignments:
        source = max((x for x in sources if assignment.startswith(f"{x}=")), key=len, default="")
        if not source or not (path := assignment[len(source) + 1 :]):
            raise InputError(
                f"--source-model {assignment}: must be SOURCE=MODEL, with a SOURCE exactly as it "
                f"is given: {', '.join(sources)}."
            )
        if (name := get_source_name(source)) in paths:
            raise InputError(f"--source-model {assignment}: {name} has a model already. Give one.")
        paths[name] = path
    return paths


def _get_options(arguments: argparse.Namespace) -> ServiceOptions:
    from csi2q_jax.watching.outputs import OutputOptions
    from csi2q_jax.watching.service import ServiceOptions

    quota = arguments.alert_quota
    outputs = OutputOptions(
        syslog_address=arguments.syslog,
        metrics_port=arguments.metrics_port,
        metrics_address=arguments.metrics_address or OutputOptions.metrics_address,
        state_directory=arguments.state and arguments.state.expanduser(),
        alert_directory=arguments.save_alerts and arguments.save_alerts.expanduser(),
        alert_quota_bytes=math.ceil(quota * 1e6) if quota else OutputOptions.alert_quota_bytes,
    )
    return ServiceOptions(
        every=arguments.every,
        any_receiver=arguments.any_receiver,
        component_order=arguments.component_order,
        silence_timeout=arguments.silence_timeout,
        model_path=arguments.model,
        outputs=outputs,
    )


def _read_additional_macs(path: Path | None, model: Fingerprinter) -> dict[str, str]:
    macs = options.read_additional_macs(path, model)
    if not macs and not model.card.macs:
        _log.warning(
            "This model knows no MAC address, so every verdict will be unknown. Assign addresses "
            "to devices with --mac-names."
        )
    return macs


@contextlib.contextmanager
def _defer_signals() -> Iterator[list[int]]:
    """Defers the first signal to the end of a batch, so that no verdict is lost."""
    received: list[int] = []

    def record_signal(number: int, _: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {number: signal.signal(number, record_signal) for number in _STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _is_stdout_closed() -> bool:
    """A failed write would show this, but an idle network causes no writes."""
    if sys.platform == "win32":
        return False
    output = select.poll()
    output.register(1, select.POLLERR | select.POLLHUP)
    return bool(output.poll(0))
