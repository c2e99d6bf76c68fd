"""Run one trial of the experiment source_phase, which then reads its result from the workdir."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from csi2q_jax import InputError
from csi2q_jax.cli.train import parse_overrides
from csi2q_jax.utils.escaping import escape_control_characters
from experiments.framework.context import Context, Options
from experiments.framework.protocols import NotApplicableError, resolve_protocol
from experiments.framework.scales import SCALES
from experiments.sources.trials import ATTEMPTS, run_trial


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and prints the result as JSON.

    Args:
        argv: The arguments; by default those of the process.

    Returns:
        The exit status.
    """
    parser = argparse.ArgumentParser(
        "python -m experiments.sources",
        description=__doc__,
        epilog="Override any setting with --config.NAME=VALUE, such as --config.seed=1.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("attempt", choices=ATTEMPTS, help="the source phase")
    add("--workdir", type=Path, required=True, help="directory for the runs and the results")
    add("--data", default="simulator", help="a directory of captures, or a data set's name")
    add("--quick", action="store_true", help="run at the size of a smoke test")
    arguments, flags = parser.parse_known_args(argv)
    scale = SCALES["quick" if arguments.quick else "reduced"]
    try:
        options = Options(arguments.workdir.expanduser(), scale, 1, False, parse_overrides(flags))
        context = Context(resolve_protocol(arguments.data), options)
        print(json.dumps(run_trial(context, arguments.attempt, context.load_config().seed)))
    except (InputError, NotApplicableError, OSError) as error:
        print(f"experiments: {escape_control_characters(str(error))}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
