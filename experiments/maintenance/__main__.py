"""Measure refreshes and drift reports with a trained model, on its task's test directory."""

import argparse
import logging

from csi2q_jax import Fingerprinter, load_folder
from experiments.maintenance.drift import measure_real_drift, measure_simulated_drift
from experiments.maintenance.refresh import measure_poisoning, measure_refresh

_MEASUREMENTS = {
    "refresh": measure_refresh,
    "poisoning": measure_poisoning,
    "real-drift": measure_real_drift,
    "simulated-drift": measure_simulated_drift,
}


def main() -> None:
    """Prints the selected measurements."""
    parser = argparse.ArgumentParser("python -m experiments.maintenance", description=__doc__)
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("directory", metavar="DIRECTORY", help="<device>/<captures>")
    parser.add_argument("names", nargs="*", choices=_MEASUREMENTS, help="default: all")
    arguments = parser.parse_args()
    # Each of hundreds of trials would repeat the warning about a new channel.
    logging.disable(logging.WARNING)
    model, (test, _) = Fingerprinter.load(arguments.model), load_folder(arguments.directory)
    for name in arguments.names or _MEASUREMENTS:
        print(name)
        for line in _MEASUREMENTS[name](model, test):
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
