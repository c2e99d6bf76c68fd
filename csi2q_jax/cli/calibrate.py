"""Change a model's false acceptance or false rejection rate, without training."""

import argparse

from csi2q_jax.cli import options
from csi2q_jax.cli.process import disable_blas_threads
from csi2q_jax.utils.escaping import escape_control_characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With both rates, the stricter threshold applies."
    parser.add_argument("model", metavar="MODEL", help="a run's model/ directory, or a .zip of it")
    parser.add_argument(
        "--false-acceptance-rate",
        type=float,
        metavar="FRACTION",
        help="of unknown devices' windows to accept (default: 0.1, unless the other rate is given)",
    )
    parser.add_argument(
        "--false-rejection-rate",
        type=float,
        metavar="FRACTION",
        help="of enrolled devices' windows to reject",
    )
    options.add_output_model_argument(parser)


def run(arguments: argparse.Namespace) -> None:
    disable_blas_threads()
    from csi2q_jax.cli.scores import print_expectations
    from csi2q_jax.inference.fingerprinter import Fingerprinter
    from csi2q_jax.inference.operating_point import calibrate

    output = options.parse_output_model(arguments)
    model = calibrate(
        Fingerprinter.load(arguments.model),
        arguments.false_acceptance_rate,
        arguments.false_rejection_rate,
    )
    model.save(output)
    print_expectations(model.card.about)
    print(f"Model   {escape_control_characters(str(output))}")
