"""The paper's scorer: OpenMax on the Euclidean distance between logits."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.openset.scorer import FrameFeatures, State, SufficientStatistics
from csi2q_jax.openset.weibull_scorer import (
    WeibullScorer,
    append_class,
    gather_log_probabilities,
    initialize_classes,
)
from csi2q_jax.registry import register_scorer
from csi2q_jax.utils.kernels import MATMUL_PRECISION, compute_safe_sqrt


@dataclasses.dataclass(frozen=True)
class OpenMaxScorer(WeibullScorer):
    """Represents each class by the mean logits of its correctly classified training frames."""

    def fit(self, features: FrameFeatures, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        groups = self.group_exemplars(features, labels)
        return initialize_classes(np.stack([features.logits[rows].mean(0) for rows in groups]))

    def select_exemplars(
        self, features: FrameFeatures, labels: Int[np.ndarray, " frames"]
    ) -> Bool[np.ndarray, " frames"]:
        is_correct = np.asarray(features.logits).argmax(-1) == labels
        return super().select_exemplars(features, labels) & is_correct

    def add_class(self, state: State, features: FrameFeatures) -> State:
        return append_class(state, np.asarray(features.logits).mean(0))

    def compute_activations(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames logits"]:
        return jnp.asarray(features.logits)

    def accumulate_statistics(self, state: State, features: FrameFeatures) -> dict[str, Array]:
        logits, means = features.logits, state["prototypes"]
        squared_norms = jnp.square(logits).sum(-1)[:, None] + jnp.square(means).sum(-1)[None]
        products = jnp.matmul(logits, means.T, precision=MATMUL_PRECISION)
        return {
            "log_probabilities": gather_log_probabilities(state, features),
            "distances": compute_safe_sqrt(squared_norms - 2 * products),
        }

    def compute_class_distances(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "rows classes"]:
        return statistics.means["distances"]


register_scorer("openmax", OpenMaxScorer)
