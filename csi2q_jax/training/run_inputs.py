"""The inputs of one run, with its enrolled frames as arrays."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Complex64, Int

from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets.frames import select_strongest_antenna
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.models.architecture import PRIMARY, Architecture
from csi2q_jax.openset.scorer import Scorer, build_scorer
from csi2q_jax.training.components import Components, build_architecture, resolve_components
from csi2q_jax.training.data import Task
from csi2q_jax.training.initial_model import InitialModel
from csi2q_jax.training.jobs import Examples
from csi2q_jax.utils.grouping import encode_labels
from csi2q_jax.utils.paths import StoragePath


@dataclasses.dataclass(frozen=True, eq=False)
class RunInputs:
    """What Algorithm 1 needs to train one model.

    Attributes:
        settings: The run's settings.
        task: Its frames and their splits.
        workdir: The directory of its checkpoints.
        initial_model: The model to fine-tune, if there is one.
    """

    settings: Settings
    task: Task
    workdir: StoragePath
    initial_model: InitialModel | None = None

    @functools.cached_property
    def components(self) -> Components:
        """The components that the settings name, or that the initial model has."""
        components = resolve_components(self.settings, self.task.enrolled.is_csi)
        return components._replace(**self.architecture.branches[PRIMARY]._asdict())

    @property
    def scorer(self) -> Scorer:
        """The open-set scorer."""
        return build_scorer(self.components.scorer)

    @functools.cached_property
    def architecture(self) -> Architecture:
        """The target network's architecture."""
        class_count = len(self.task.enrolled.names)
        configured = build_architecture(self.settings, class_count, self.samples.shape[-1])
        initial = self.initial_model
        return initial.adopt_architecture(configured) if initial else configured

    @functools.cached_property
    def samples(self) -> Complex64[np.ndarray, "frames antennas width"]:
        """The enrolled frames, with the antennas that `data.antennas` selects."""
        samples = self.task.enrolled.samples
        return (
            samples if self.settings.data.antennas == "all" else select_strongest_antenna(samples)
        )

    @functools.cached_property
    def labels(self) -> Int[np.ndarray, " frames"]:
        """Class index of each enrolled frame."""
        return encode_labels(self.task.enrolled.device).astype(np.int32)

    @functools.cached_property
    def capture_ids(self) -> Int[np.ndarray, " frames"]:
        """An integer that the frames of one device in one capture share."""
        return encode_streams(self.task.enrolled)

    @functools.cached_property
    def examples(self) -> Examples:
        """The enrolled frames, with one row per antenna."""
        _, antenna_count, width = self.samples.shape
        return Examples(self.samples.reshape(-1, width), np.repeat(self.labels, antenna_count))
