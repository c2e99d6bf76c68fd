"""The simulator's output at a fixed seed, in the size of the paper's synthetic sets."""

from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from csi2q_jax.datasets.builders.base import FramesBuilder, split_captures
from csi2q_jax.datasets.simulated import simulated_csi, simulated_iq
from csi2q_jax.phy.receiver import ESTIMATORS

DEVICE_COUNT, LOCATION_COUNT, FRAME_COUNT = 85, 10, 30
_TEST_LOCATION_COUNT = 2


class SimulatedIq(FramesBuilder):
    """IQ preambles of 85 simulated transmitters, 30 frames at each of 10 locations."""

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        frames = simulated_iq(0, devices=DEVICE_COUNT, places=LOCATION_COUNT, frames=FRAME_COUNT)
        return {"train": self._generate_examples(split_captures(frames))}


class SimulatedCsi(FramesBuilder):
    """CSI of 85 other simulated transmitters: 8 training locations and 2 test locations."""

    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ESTIMATORS)

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        estimator = self.builder_config.name
        frames = simulated_csi(
            0, devices=DEVICE_COUNT, places=LOCATION_COUNT, frames=FRAME_COUNT, estimator=estimator
        )
        held_out = (
            np.arange(len(frames)) // FRAME_COUNT % LOCATION_COUNT
            >= LOCATION_COUNT - _TEST_LOCATION_COUNT
        )
        return {
            "train": self._generate_examples(split_captures(frames[~held_out])),
            "test": self._generate_examples(split_captures(frames[held_out])),
        }
