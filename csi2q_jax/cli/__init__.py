"""The `csi2q` command. Each subcommand's module has `add_arguments(parser)` and `run(arguments)`,
which may return an exit status. It imports anything heavy inside `run`, so `--help` stays fast."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence

from csi2q_jax import __version__
from csi2q_jax.cli.failures import discard_stdout, exit_cleanly_on_sigterm, format_failure
from csi2q_jax.cli.options import import_plugins, require_local_arguments
from csi2q_jax.cli.process import prepare_process
from csi2q_jax.utils.escaping import escape_control_characters

COMMANDS = (
    *("check", "train", "identify", "evaluate", "inspect", "enroll", "calibrate", "watch"),
    *("explain", "adapt", "refresh", "cross-validate", "sweep", "download"),
)
_COMMANDS_WITH_SETTINGS = ("train", "cross-validate", "sweep")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command.

    Args:
        argv: The arguments; those of the process by default.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(
        prog="csi2q",
        description="Identify WiFi transmitters by their CSI, and reject unknown devices.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name in COMMANDS:
        module = importlib.import_module(f"csi2q_jax.cli.{name.replace('-', '_')}")
        command = commands.add_parser(
            name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(command)
        command.add_argument(
            "--plugin",
            action="append",
            default=[],
            metavar="MODULE",
            help="a module or .py file that registers components; may be repeated",
        )
        command.set_defaults(run=module.run)
    arguments, extra = parser.parse_known_args(argv)
    # Settings are too many, and too slow to import, to be flags of their own.
    if extra and arguments.command not in _COMMANDS_WITH_SETTINGS:
        parser.error(f"unrecognized arguments: {escape_control_characters(' '.join(extra))}")
    arguments.overrides = extra
    prepare_process()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with exit_cleanly_on_sigterm():
            require_local_arguments(arguments)
            # `train` imports them once it has joined its cluster, which must learn of a failure.
            if arguments.command != "train":
                import_plugins(arguments.plugin)
            exit_status = arguments.run(arguments)
            sys.stdout.flush()
            return exit_status or 0
    except BrokenPipeError:
        discard_stdout()
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if (message := format_failure(error)) is None:
            raise
        print(f"csi2q: {escape_control_characters(message)}", file=sys.stderr)
        return 2
    return 0
