"""The settings of the simulator."""

import math
from dataclasses import dataclass

from csi2q_jax.config.fields import make_field, require_range

DEVICES, LOCATIONS = require_range(2, 10_000), require_range(1, 1000)
FRAMES = require_range(1, 1_000_000)
_COUNT, _FACTOR = require_range(1, 100), require_range(0, 10)


@dataclass(frozen=True)
class Scenario:
    """The variation that the simulator adds to its devices. The defaults add none.

    docs/simulator.md gives the measurements that determine the size of each effect.

    Attributes:
        models: Number of transmitter models, whose units differ as little as real ones. With 0,
            each device is drawn independently from the standard's limits.
        days: Number of days. A device drifts, and is powered on, each day.
        power_cycles: Number of power-ons per day, at which a device recalibrates its IQ imbalance.
        receivers: Number of receivers, each with its own response and oscillator.
        gain_states: Whether a receiver's gain state switches a high-pass filter, which halves the
            subcarriers -1 and 1.
        drift: Factor on the measured drift between days.
        recalibration: Factor on the measured change of the IQ imbalance at power-on.
    """

    models: int = make_field(
        0,
        "Transmitter models, whose units differ as little as real ones; 0 draws unrelated devices",
        require_range(0, 10_000),
    )
    days: int = make_field(1, "Days of captures. Of several, the last is the test set", _COUNT)
    power_cycles: int = make_field(
        1, "Power-ons per day, each of which recalibrates the IQ imbalance", LOCATIONS
    )
    receivers: int = make_field(1, "Receivers. Of several, the last is the test set", _COUNT)
    gain_states: bool = make_field(
        False, "Switch a receiver's high-pass filter with its gain state"
    )
    drift: float = make_field(1.0, "Factor on the measured drift between days", _FACTOR)
    recalibration: float = make_field(
        1.0, "Factor on the measured change of the IQ imbalance at power-on", _FACTOR
    )


@dataclass(frozen=True)
class SimulatorSettings(Scenario):
    """The simulated data that is used when no source is given."""

    devices: int = make_field(10, "Number of enrolled devices", DEVICES)
    strangers: int = make_field(
        3, "Number of unknown devices, which appear only in the test set", require_range(0, 10_000)
    )
    places: int = make_field(
        20, "Locations per device, day and receiver, with one capture each", LOCATIONS
    )
    frames: int = make_field(30, "Frames per capture", FRAMES)
    antennas: int = make_field(1, "Number of receive antennas", require_range(1, 8))
    channel: str = make_field("mixed", "A TGn channel model, or mixed to draw one per capture")
    snr_db: float = make_field(
        math.inf, "Fixed SNR; inf draws 20 to 40 dB per capture", require_range(-20, math.inf)
    )
