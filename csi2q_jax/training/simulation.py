"""The simulated frames that a run's settings ask for."""

import dataclasses
import math

import numpy as np

from csi2q_jax.config.schema import Settings
from csi2q_jax.config.simulator import Scenario
from csi2q_jax.datasets import simulated
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError

MAX_SIMULATED_FRAMES = 20_000_000


def simulate_target_frames(settings: Settings) -> tuple[Frames, Frames | None]:
    """Simulates the enrolled and the unknown devices of the `simulator` settings.

    Args:
        settings: The run's settings.

    Returns:
        The training frames and the test frames. Of several days, the test frames are from the
        last and the training frames from the others, and likewise of several receivers. With one
        day and one receiver, there are no separate test frames.

    Raises:
        InputError: A setting is out of range, or there would be too many frames.
    """
    simulator, data = settings.simulator, settings.data
    device_count = simulator.devices + simulator.strangers
    shape = (device_count, simulator.days, simulator.receivers, simulator.places * simulator.frames)
    _require_simulation_size("simulator", math.prod(shape) * simulator.antennas)
    scenario = {x.name: getattr(simulator, x.name) for x in dataclasses.fields(Scenario)}
    arguments: dict = {
        "devices": device_count,
        "places": simulator.places,
        "frames": simulator.frames,
        "channel": simulator.channel,
        "snr_db": simulator.snr_db if math.isfinite(simulator.snr_db) else None,
        "scenario": Scenario(**scenario),
    }
    if data.estimator == "none":
        frames = simulated.simulated_iq(data.seed, population="target", **arguments)
    else:
        frames = simulated.simulated_csi(
            data.seed, antennas=simulator.antennas, estimator=data.estimator, **arguments
        )
    indices = np.indices(shape, sparse=True)
    is_last = [
        np.broadcast_to(indices[axis] == shape[axis] - 1, shape).ravel()
        for axis in (1, 2)
        if shape[axis] > 1
    ]
    if not is_last:
        return frames, None
    return frames[~np.any(is_last, axis=0)], frames[np.all(is_last, axis=0)]


def list_simulated_unknown_devices(settings: Settings) -> list[str]:
    """Returns the names of the `simulator.strangers` devices, which follow the enrolled ones."""
    simulator = settings.simulator
    device_count = simulator.devices + simulator.strangers
    names = simulated.make_device_names(device_count, model_count=simulator.models)
    return names[simulator.devices :]


def simulate_auxiliary_frames(settings: Settings) -> Frames:
    """Simulates the source phase's IQ preambles.

    Args:
        settings: The run's settings.

    Returns:
        The preambles of `auxiliary.devices` transmitters.

    Raises:
        InputError: There would be too many frames.
    """
    source = settings.auxiliary
    _require_simulation_size("auxiliary", source.devices * source.places * source.frames)
    return simulated.simulated_iq(
        0, devices=source.devices, places=source.places, frames=source.frames
    )


def _require_simulation_size(section: str, frame_count: int) -> None:
    if frame_count > MAX_SIMULATED_FRAMES:
        raise InputError(
            f"The {section} settings ask for {frame_count:,} frames, and the limit is "
            f"{MAX_SIMULATED_FRAMES:,}. Lower {section}.devices, places or frames."
        )
