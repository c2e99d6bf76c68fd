"""Data sets of simulated transmitters, each received at several locations.

The signal model is JAX, in `phy`. The random draws use NumPy, which needs no compilation and gives
the same radios on every accelerator.
"""

import dataclasses
import functools
import itertools
import math

import jax
import numpy as np
from jaxtyping import Complex64

from csi2q_jax.config.simulator import Scenario
from csi2q_jax.datasets import simulated_variation as variation
from csi2q_jax.datasets.frames import Frames, make_frames
from csi2q_jax.datasets.preambles import estimate_channels
from csi2q_jax.errors import InputError
from csi2q_jax.phy import channel as tgn
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SAMPLE_RATE
from csi2q_jax.phy.receiver import WINDOW_BACKOFF
from csi2q_jax.phy.simulator import (
    PHASE_NOISE_TERM_COUNT,
    Conditions,
    ReceiverFilter,
    apply_receiver_filter,
    receive,
)
from csi2q_jax.phy.transmitter import (
    CARRIER,
    HARDWARE_DRAW_COUNT,
    Hardware,
    make_hardware,
    transmit,
)
from csi2q_jax.utils.batching import map_batches, map_rows

CHANNELS = ("mixed", *tgn.MODELS)
POPULATIONS = ("target", "auxiliary")
FRAME_INTERVAL = 0.01

_SNR_RANGE_DB = (20, 40)
_CARRIER_DRIFT = 0.2e-6 * CARRIER / SAMPLE_RATE
_HARDWARE, _LINKS, _ANTENNAS, _TRANSMITTER_VARIATION, _RECEIVERS, _GAIN_STATES = range(6)
_NO_VARIATION = Scenario()
# 2025-01-01 08:00 UTC. A day's captures start within twelve hours, and so on one date.
_START_TIME, _SECONDS_PER_DAY = 1_735_718_400, 86_400
_transmit = jax.jit(jax.vmap(transmit))
_receive = jax.jit(jax.vmap(receive))
_apply_receiver_filter = jax.jit(jax.vmap(apply_receiver_filter))


def simulated_iq(
    seed: int,
    *,
    devices: int,
    places: int,
    frames: int,
    snr_db: float | None = None,
    channel: str = "mixed",
    population: str = "auxiliary",
    scenario: Scenario = _NO_VARIATION,
) -> Frames:
    """Simulates received preambles, including their carrier frequency offset.

    Args:
        seed: Seed of the hardware, the channels and the noise.
        devices: Number of transmitters.
        places: Number of locations, and so of captures, per device.
        frames: Number of frames per capture.
        snr_db: Signal-to-noise ratio. By default, each capture draws one from 20 to 40 dB.
        channel: One of `CHANNELS`. "mixed" draws a TGn model for each capture.
        population: "target" gives the preambles behind the first antenna of `simulated_csi`.
            "auxiliary" gives a disjoint set of devices.
        scenario: As for `simulated_csi`.

    Returns:
        Frames with samples of shape [captures * frames, 1, 320].

    Raises:
        InputError: An argument is out of range.
    """
    simulation = _Simulation(seed, population, devices, places, frames, snr_db, channel, scenario)
    return simulation.label_samples(simulation.simulate_preambles(antenna=0)[:, None])


def simulated_csi(
    seed: int,
    *,
    devices: int,
    places: int,
    frames: int,
    antennas: int = 1,
    estimator: str = "ls",
    snr_db: float | None = None,
    channel: str = "mixed",
    backoff: int = WINDOW_BACKOFF,
    scenario: Scenario = _NO_VARIATION,
) -> Frames:
    """Simulates CSI of the target population.

    Args:
        seed: Seed of the hardware, the channels and the noise.
        devices: Number of transmitters.
        places: Number of locations, and so of captures, per device.
        frames: Number of frames per capture.
        antennas: Number of receive antennas.
        estimator: Channel estimator, "ls" or "mmse".
        snr_db: Signal-to-noise ratio. By default, each capture draws one from 20 to 40 dB.
        channel: One of `CHANNELS`. "mixed" draws a TGn model for each capture.
        backoff: Number of samples by which the receiver's FFT window starts early.
        scenario: Transmitter models, days, receivers and gain states. With any of them, the frames
            have MAC addresses and calendar times, and captures are named by day and receiver.

    Returns:
        Frames with samples of shape [captures * frames, antennas, 52]. There is one capture for
        each device, day, receiver and location, in that order.

    Raises:
        InputError: An argument is out of range.
    """
    _require_at_least(1, antennas=antennas)
    simulation = _Simulation(seed, "target", devices, places, frames, snr_db, channel, scenario)
    csi = [
        estimate_channels(simulation.simulate_preambles(n), estimator, backoff)
        for n in range(antennas)
    ]
    return simulation.label_samples(np.stack(csi, axis=1))


def simulated_hardware(seed: int, devices: int, population: str = "target") -> Hardware:
    """Returns the ground-truth impairments of simulated devices.

    Args:
        seed: Seed of the simulation.
        devices: Number of devices. Increasing it does not change the first ones.
        population: "target" or "auxiliary".

    Returns:
        Impairments with a leading axis of length `devices`.
    """
    rng = np.random.default_rng([seed, POPULATIONS.index(population), _HARDWARE])
    return make_hardware(rng.random((devices, HARDWARE_DRAW_COUNT)))


def make_device_names(
    device_count: int, population: str = "target", model_count: int = 0
) -> list[str]:
    """Names the first simulated devices.

    Args:
        device_count: Number of devices.
        population: "target" or "auxiliary".
        model_count: `Scenario.models`. Consecutive devices are of consecutive models.

    Returns:
        Names such as "radio-007", or "model01-unit02" if there are models.
    """
    if model_count:
        prefix = "model" if population == "target" else "auxiliary"
        pairs = (divmod(index, model_count) for index in range(device_count))
        return [f"{prefix}{model:02d}-unit{unit:02d}" for unit, model in pairs]
    prefix = "radio" if population == "target" else "auxiliary"
    return [f"{prefix}-{index:03d}" for index in range(device_count)]


def _require_at_least(minimum: int, **settings: int) -> None:
    for name, value in settings.items():
        if value < minimum:
            raise InputError(f"The simulator's {name} must be at least {minimum}, got {value}.")


@dataclasses.dataclass(frozen=True)
class _Simulation:
    seed: int
    population: str
    devices: int
    places: int
    frames: int
    snr_db: float | None
    channel: str
    scenario: Scenario

    def __post_init__(self) -> None:
        _require_at_least(0, seed=self.seed)
        _require_at_least(1, devices=self.devices, places=self.places, frames=self.frames)
        for value, choices in ((self.channel, CHANNELS), (self.population, POPULATIONS)):
            if value not in choices:
                raise InputError(
                    f"The simulator has no {value!r}. Choose from {', '.join(choices)}."
                )
        if self.snr_db is not None and not self.snr_db > -100:
            raise InputError(f"The simulator's snr_db must be above -100, got {self.snr_db}.")
        variation.validate_scenario(self.scenario, self.places)

    @property
    def _capture_shape(self) -> tuple[int, int, int, int]:
        return self.devices, self.scenario.days, self.scenario.receivers, self.places

    def _make_rng(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, POPULATIONS.index(self.population), *stream])

    def simulate_preambles(self, antenna: int) -> Complex64[np.ndarray, "frames 320"]:
        """Simulates one antenna. Antennas share oscillators and timing, and fade independently."""
        scenario, captures = self.scenario, math.prod(self._capture_shape)
        device, day, receiver, location = np.indices(self._capture_shape).reshape(4, -1)
        power_cycle = location * scenario.power_cycles // self.places
        session = (device * scenario.days + day) * scenario.power_cycles + power_cycle
        hardware, distortion = variation.draw_transmitters(
            functools.partial(self._make_rng, _TRANSMITTER_VARIATION),
            simulated_hardware(self.seed, self.devices, self.population),
            scenario,
        )
        spectra = map_rows(lambda rows: _transmit(*rows), (hardware, distortion), batch_size=32)
        ripples, oscillator_offsets = variation.draw_receivers(
            functools.partial(self._make_rng, _RECEIVERS), scenario.receivers
        )
        link_rng, antenna_rng = self._make_rng(_LINKS), self._make_rng(_ANTENNAS, antenna)
        model = link_rng.integers(len(tgn.TGN_MODELS), size=captures)
        if self.channel != "mixed":
            model[:] = tgn.MODELS.index(self.channel)
        snr_db = link_rng.uniform(*_SNR_RANGE_DB, captures)
        if self.snr_db is not None:
            snr_db[:] = self.snr_db
        noise_scale = np.sqrt(10 ** (-snr_db / 10) / 2).astype(np.float32)
        offset = np.asarray(hardware.carrier_offset)[session] - oscillator_offsets[receiver]
        offset = offset + _CARRIER_DRIFT * link_rng.standard_normal(captures)
        phase_noise = np.asarray(hardware.phase_noise)[session]

        fading = (
            variation.draw_complex_gaussians(
                antenna_rng, captures, tgn.DOPPLER_TERM_COUNT, tgn.TAP_COUNT
            )
            / 2**0.5
        )
        taps = (
            tgn.compute_doppler_weights(FRAME_INTERVAL * np.arange(self.frames)).astype(
                np.complex64
            )
            @ fading
        )
        taps *= tgn.SCATTERED[model, None]
        taps += tgn.DIRECT[model, None] * np.exp(2j * np.pi * antenna_rng.random((captures, 1, 1)))
        taps *= np.exp(2j * np.pi * link_rng.random((captures, self.frames, 1)))

        def draw_conditions(indices: np.ndarray) -> tuple[np.ndarray, Conditions]:
            capture, frame = np.divmod(indices, self.frames)
            phase_noise_draws = link_rng.standard_normal((len(indices), PHASE_NOISE_TERM_COUNT))
            return spectra[session[capture]], Conditions(
                taps=taps[capture, frame],
                delay=link_rng.uniform(-0.5, 0.5, len(indices)),
                carrier_offset=offset[capture],
                phase_noise=phase_noise[capture, None] * phase_noise_draws,
                noise=noise_scale[capture, None]
                * variation.draw_complex_gaussians(antenna_rng, len(indices), PREAMBLE_LENGTH),
            )

        preambles = map_batches(_receive, draw_conditions, captures * self.frames, 256)
        if scenario.receivers == 1 and not scenario.gain_states:
            return preambles
        return self._filter_preambles(preambles, ripples[receiver])

    def _filter_preambles(
        self,
        preambles: Complex64[np.ndarray, "frames 320"],
        ripples: Complex64[np.ndarray, "captures taps"],
    ) -> Complex64[np.ndarray, "frames 320"]:
        corners = self.scenario.gain_states * variation.draw_high_pass_corners(
            self._make_rng(_GAIN_STATES), len(ripples), self.frames
        )

        def get_arguments(indices: np.ndarray) -> tuple[np.ndarray, ReceiverFilter]:
            capture, frame = np.divmod(indices, self.frames)
            return preambles[indices], ReceiverFilter(ripples[capture], corners[capture, frame])

        return map_batches(_apply_receiver_filter, get_arguments, len(preambles), 256)

    def label_samples(self, samples: Complex64[np.ndarray, "frames antennas width"]) -> Frames:
        """Attaches device names, capture names and timestamps to simulated `samples`."""
        names = make_device_names(self.devices, self.population, self.scenario.models)
        cells = list(itertools.product(*map(range, self._capture_shape[1:])))
        if self.scenario == _NO_VARIATION:
            stems = [f"place-{location:02d}" for _, _, location in cells]
            start_times, macs = np.zeros(len(cells)), [""] * self.devices
        else:
            stems = ["day{:02d}-receiver{:02d}-place{:02d}".format(*cell) for cell in cells]
            day, _, location = np.transpose(cells)
            start_times = _START_TIME + _SECONDS_PER_DAY * (day + location / (2 * self.places))
            # The first octet marks a locally administered address.
            prefix = bytes([2, POPULATIONS.index(self.population)])
            macs = [(prefix + index.to_bytes(4)).hex(":") for index in range(self.devices)]
        frames_per_device = len(cells) * self.frames
        frames = make_frames(
            samples,
            np.repeat(names, frames_per_device),
            np.repeat([f"{name}/{stem}" for name in names for stem in stems], self.frames),
            "simulated",
        )
        time = np.add.outer(start_times, FRAME_INTERVAL * np.arange(self.frames)).ravel()
        return dataclasses.replace(
            frames, time=np.tile(time, self.devices), mac=np.repeat(macs, frames_per_device)
        )
