"""A scorer on the network alone: cosine distance from a normalized embedding to prototypes."""

import dataclasses

import numpy as np
from jaxtyping import Array, Float, Int

from csi2q_jax.openset.embeddings import (
    accumulate_embeddings,
    denoise_distances,
    embed_frames,
    fit_embeddings,
    fit_new_prototypes,
    normalize_by_cohort,
)
from csi2q_jax.openset.scorer import FrameFeatures, State, SufficientStatistics
from csi2q_jax.openset.weibull_scorer import (
    NO_LOGIT,
    WeibullScorer,
    append_class,
    gather_log_probabilities,
    initialize_classes,
)
from csi2q_jax.registry import register_scorer

# Similar captures show none of a new class's spread, so its radius is at least the smaller of a
# fixed distance and a multiple of the typical radius.
_MIN_ENROLLMENT_RADIUS, _MIN_RADIUS_FACTOR = 0.5, 4
_ORTHOGONAL_DISTANCE = 1.0


@dataclasses.dataclass(frozen=True)
class PrototypeScorer(WeibullScorer):
    """Compares the embedding and the residual features, each whitened within classes.

    Attributes:
        prototype_count: Number of k-means centers per class, as radios switch transmit modes.
        normalization_exponent: Exponent p in `distance / nearest_competing_distance ** p`.
    """

    prototype_count: int = 3
    normalization_exponent: float = 0.5
    branch_inputs = ("residual",)

    def fit(
        self, features: FrameFeatures, labels: Int[np.ndarray, " frames"], capture_ids: np.ndarray
    ) -> State:
        groups = self.group_exemplars(features, labels)
        state = fit_embeddings(features, labels, groups, self.prototype_count)
        return state | initialize_classes(state["prototypes"])

    def add_class(self, state: State, features: FrameFeatures) -> State:
        return append_class(state, fit_new_prototypes(state, features))

    def limit_enrollment_radius(self, radius: float, typical_radius: float) -> float:
        min_radius = min(_MIN_ENROLLMENT_RADIUS, _MIN_RADIUS_FACTOR * typical_radius)
        return float(np.clip(radius, min_radius, _ORTHOGONAL_DISTANCE))

    def compute_activations(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames antennas width"]:
        return embed_frames(state["projections"], features)

    def accumulate_statistics(self, state: State, features: FrameFeatures) -> dict[str, Array]:
        log_probabilities = gather_log_probabilities(state, features)
        return accumulate_embeddings(state, features) | {"log_probabilities": log_probabilities}

    def compute_class_distances(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "rows classes"]:
        return denoise_distances(statistics.means)

    def normalize_distances(
        self, state: State, distances: Float[Array, "rows classes"]
    ) -> Float[Array, "rows classes"]:
        # A class enrolled after training does not compete, so it changes no other's threshold.
        is_competing = state["logit_indices"] != NO_LOGIT
        return normalize_by_cohort(distances, is_competing, self.normalization_exponent)


register_scorer("prototype", PrototypeScorer)
