"""A source extractor that is trained on simulated IQ without a channel or a carrier offset."""

import dataclasses
from pathlib import Path

import numpy as np

from csi2q_jax.config.schema import AuxiliarySettings, Settings
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.preambles import equalize_preambles
from csi2q_jax.datasets.simulated import simulated_iq
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH
from csi2q_jax.phy.receiver import IDEAL_PREAMBLE, estimate_carrier_offset
from csi2q_jax.training.data import Task
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.source import train_source_extractors


def simulate_equalized_iq(settings: AuxiliarySettings, is_ideal: bool) -> Frames:
    """Simulates the auxiliary transmitters, and removes the channel and the carrier offset.

    CSI has no carrier offset, so an extractor that relied on it would have nothing to transfer.

    Args:
        settings: The numbers of devices, locations and frames.
        is_ideal: Whether to remove exactly the true channel. Otherwise the MMSE equalizer is used,
            which also removes the transmitter's linear frequency response.

    Returns:
        Preambles in phase with the ideal one.
    """
    sizes = {"devices": settings.devices, "places": settings.places, "frames": settings.frames}
    frames = simulated_iq(0, channel="flat" if is_ideal else "mixed", **sizes)
    preambles = frames.samples[:, 0] if is_ideal else equalize_preambles(frames.samples[:, 0])
    cycles = np.outer(estimate_carrier_offset(preambles), np.arange(PREAMBLE_LENGTH))
    preambles = preambles * np.exp(-2j * np.pi * cycles)
    preambles /= np.sign(preambles @ IDEAL_PREAMBLE.conj())[:, None]
    return dataclasses.replace(frames, samples=preambles[:, None].astype(np.complex64))


def train_equalized_source(settings: Settings, task: Task, workdir: Path, is_ideal: bool) -> Path:
    """Runs the source phase on `simulate_equalized_iq`.

    Args:
        settings: The settings of a run with auxiliary learning.
        task: That run's data, which only selects the extractor.
        workdir: The directory for the checkpoints and the result.
        is_ideal: See `simulate_equalized_iq`.

    Returns:
        The value for `auxiliary.pretrained`.
    """
    frames = simulate_equalized_iq(settings.auxiliary, is_ideal)
    # A cached extractor would not be written to the workdir.
    auxiliary = dataclasses.replace(settings.auxiliary, cache_dir="")
    settings = dataclasses.replace(settings, auxiliary=auxiliary)
    train_source_extractors([RunInputs(settings, task, workdir)], frames=frames)
    return workdir / "source"
