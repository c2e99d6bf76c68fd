"""How simulated radios vary between models, units, days, power cycles and receivers.

The sizes reproduce what `python -m experiments variation` measures on real captures, and were fixed
before any accuracy was computed on them. docs/simulator.md has the measurements.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
from jaxtyping import Complex64, Float

from csi2q_jax.config.simulator import Scenario
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SAMPLE_RATE, SUBCARRIER_COUNT
from csi2q_jax.phy.simulator import RIPPLE_DELAYS
from csi2q_jax.phy.transmitter import CARRIER, NEPERS_PER_DB, Distortion, Hardware
from csi2q_jax.utils.batching import take_rows

type RngFactory = Callable[..., np.random.Generator]

# The RMS of each complex term: the image's amplitude at the center of the band, its two
# frequency-dependent terms, and the error of each subcarrier.
_TERM_COUNTS = (1, 2, SUBCARRIER_COUNT)
_MODEL_RMS = (0.0, 0.0, 0.0085)
_UNIT_RMS = (0.0039, 0.004, 0.0048)
_DRIFT_RMS = (0.0, 0.0, 0.00124)
_RECALIBRATION_RMS = (0.0017, 0.0, 0.0)
# Most devices drift little on most days, and a few far: the drift's size is log-normal.
_DRIFT_LOG_DEVIATION = 1.0
_RIPPLE_TAP_RMS = 0.000125
_MAX_OSCILLATOR_OFFSET = 20e-6 * CARRIER / SAMPLE_RATE
_HIGH_PASS_CORNER = 575e3 / SAMPLE_RATE
# In a fraction of the captures, the gain state changes from frame to frame.
_SWITCHING_CAPTURE_FRACTION, _UNFILTERED_FRAME_FRACTION = 0.2, 0.55
_MODELS, _UNITS, _DAYS, _DRIFT_SIZES, _POWER_CYCLES = range(5)


def validate_scenario(scenario: Scenario, location_count: int) -> None:
    """Checks that each setting of a scenario is in range and has an effect.

    Args:
        scenario: The scenario.
        location_count: Number of captures per device, day and receiver.

    Raises:
        InputError: A setting is out of range, or has no effect.
    """
    for field in dataclasses.fields(Scenario):
        constraint, value = field.metadata["constraint"], getattr(scenario, field.name)
        if not constraint.is_satisfied(value):
            raise InputError(
                f"The simulator's {field.name} must be {constraint.description}, got {value}."
            )
    if scenario.power_cycles > location_count:
        raise InputError(
            f"The simulator's power_cycles must be at most its places ({location_count}), got "
            f"{scenario.power_cycles}."
        )
    if scenario.drift != 1 and scenario.days == 1:
        raise InputError("The simulator's drift has no effect with days=1. Raise days.")
    if scenario.recalibration != 1 and scenario.days * scenario.power_cycles == 1:
        raise InputError(
            "The simulator's recalibration has no effect with days=1 and power_cycles=1. Raise one."
        )


def draw_complex_gaussians(rng: np.random.Generator, *shape: int) -> Complex64[np.ndarray, "..."]:
    """Draws circular complex Gaussians with variance 2."""
    return rng.standard_normal((*shape, 2), np.float32).view(np.complex64)[..., 0]


def draw_transmitters(
    make_rng: RngFactory, hardware: Hardware, scenario: Scenario
) -> tuple[Hardware, Distortion | None]:
    """Draws the state of each device after each power-on.

    Args:
        make_rng: Maps integers to an independent generator.
        hardware: Independently drawn impairments, with one row per device.
        scenario: The variation to add.

    Returns:
        The arguments of `transmit`, with one row per device, day and power cycle, in that order.
    """
    device_count = np.size(hardware.carrier_offset)
    days, power_cycles = scenario.days, scenario.power_cycles
    if not scenario.models and days * power_cycles == 1:
        return hardware, None

    # Each stream has one row per device, so that no device depends on the number of others.
    def draw_terms(rms: tuple[float, float, float], *stream: int) -> np.ndarray:
        scales = np.repeat(rms, _TERM_COUNTS) / 2**0.5
        return scales * draw_complex_gaussians(make_rng(*stream), device_count, len(scales))

    terms = np.zeros((days, power_cycles, device_count, sum(_TERM_COUNTS)), np.complex64)
    if scenario.models:
        model_indices = np.arange(device_count) % scenario.models
        terms += draw_terms(_MODEL_RMS, _MODELS)[model_indices] + draw_terms(_UNIT_RMS, _UNITS)
        # Units share their model's filter and amplifier, and have calibrated mixers.
        hardware = take_rows(hardware, model_indices)._replace(
            carrier_offset=hardware.carrier_offset,
            leakage=hardware.leakage,
            gain_imbalance_db=np.zeros(device_count),
            phase_imbalance=np.zeros(device_count),
        )
    for day, cycle in np.ndindex(days, power_cycles):
        if days > 1:
            sizes = make_rng(_DRIFT_SIZES, day).lognormal(
                0, _DRIFT_LOG_DEVIATION, (device_count, 1)
            )
            terms[day, cycle] += scenario.drift * sizes * draw_terms(_DRIFT_RMS, _DAYS, day)
        if days * power_cycles > 1:
            error = draw_terms(_RECALIBRATION_RMS, _POWER_CYCLES, day, cycle)
            terms[day, cycle] += scenario.recalibration * error

    rows = np.moveaxis(terms, 2, 0).reshape(-1, terms.shape[-1])
    center_image, image, subcarrier_errors = np.split(rows, np.cumsum(_TERM_COUNTS)[:-1], axis=1)
    hardware = jax.tree.map(lambda field: np.repeat(field, days * power_cycles, axis=0), hardware)
    # To first order, the image's amplitude is (-gain + j phase) / 2, in nepers and radians.
    hardware = hardware._replace(
        gain_imbalance_db=hardware.gain_imbalance_db - 2 * center_image[:, 0].real / NEPERS_PER_DB,
        phase_imbalance=hardware.phase_imbalance + 2 * center_image[:, 0].imag,
    )
    return hardware, Distortion(image, subcarrier_errors)


def draw_receivers(
    make_rng: RngFactory, receiver_count: int
) -> tuple[Complex64[np.ndarray, "receivers taps"], Float[np.ndarray, " receivers"]]:
    """Draws what differs between receivers. A single receiver has neither impairment.

    Args:
        make_rng: Maps integers to an independent generator.
        receiver_count: Number of receivers.

    Returns:
        Each receiver's `ReceiverFilter.ripple`, and its oscillator's offset in cycles per sample.
    """
    taps = draw_complex_gaussians(make_rng(0), receiver_count, len(RIPPLE_DELAYS)) / 2**0.5
    offsets = make_rng(1).uniform(-1, 1, receiver_count)
    scale = float(receiver_count > 1)
    return scale * _RIPPLE_TAP_RMS * taps, scale * _MAX_OSCILLATOR_OFFSET * offsets


def draw_high_pass_corners(
    rng: np.random.Generator, capture_count: int, frame_count: int
) -> Float[np.ndarray, "captures frames"]:
    """Draws the receiver's gain state for each frame.

    Args:
        rng: The generator.
        capture_count: Number of captures.
        frame_count: Number of frames per capture.

    Returns:
        Each frame's `ReceiverFilter.high_pass_corner`.
    """
    is_switching = rng.random((capture_count, 1)) < _SWITCHING_CAPTURE_FRACTION
    is_unfiltered = rng.random((capture_count, frame_count)) < _UNFILTERED_FRAME_FRACTION
    return np.where(is_switching & is_unfiltered, 0, _HIGH_PASS_CORNER)
