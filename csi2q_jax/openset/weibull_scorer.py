"""Weibull models of the distance to each class (Eq. 24-28), shared by the built-in scorers."""

import abc
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.openset.scorer import (
    FrameFeatures,
    Scorer,
    Scores,
    State,
    SufficientStatistics,
    compute_frame_statistics,
)
from csi2q_jax.openset.weibull import Weibull, compute_cumulative_hazard, fit_pooled, fit_tails
from csi2q_jax.utils.batching import map_rows, split_into_chunks
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.utils.kernels import mask_maximum

NO_LOGIT = -1
_PER_CLASS_ENTRIES = ("prototypes", "weibull_shape", "weibull_scale", "logit_indices")
# A few captures understate the spread of a device across locations.
_ENROLLMENT_MARGIN, _ENROLLMENT_QUANTILE = 1.25, 0.9


@dataclasses.dataclass(frozen=True)
class WeibullScorer(Scorer):
    """Combines the classifier's probabilities p with a Weibull CDF F of the distance to each class.

    The probability of an unknown device is g = sum(p * F). A subclass defines the space and the
    distance. The state has one row per class in "prototypes", "weibull_shape", "weibull_scale" and
    "logit_indices", which is `NO_LOGIT` for a class that was enrolled after training.

    Attributes:
        distance_weight: Weight w in the fused score `log_probability - w * distance`.
        tail_size: Without held-out frames, the number of largest training distances to fit.
    """

    distance_weight: float = 0.0
    tail_size: int = 20
    is_probabilistic = True

    @abc.abstractmethod
    def compute_class_distances(
        self, statistics: SufficientStatistics
    ) -> Float[Array, "rows classes"]:
        """Returns each window's distance to each class."""

    def normalize_distances(
        self, state: State, distances: Float[Array, "rows classes"]
    ) -> Float[Array, "rows classes"]:
        """Returns the values that the Weibull distributions model; by default, `distances`."""
        return distances

    def select_exemplars(
        self, features: FrameFeatures, labels: Int[np.ndarray, " frames"]
    ) -> Bool[np.ndarray, " frames"]:
        """Returns the training frames that represent their class; by default, the usable ones."""
        return np.asarray(features.frame_weights) >= 1

    def limit_enrollment_radius(self, radius: float, typical_radius: float) -> float:
        """Returns the acceptance radius of a new class, given the one that its frames need."""
        return radius

    def compute_scores(self, state: State, statistics: SufficientStatistics) -> Scores:
        distances = self.compute_class_distances(statistics)
        fused_scores = statistics.means["log_probabilities"] - self.distance_weight * distances
        # Classes enrolled after training have no logit; select them by prototype distance.
        has_logit = state["logit_indices"][None] != NO_LOGIT
        is_nearest = mask_maximum(-distances)
        is_eligible = jnp.where(
            (is_nearest & has_logit).any(-1, keepdims=True), has_logit, is_nearest
        )
        fused_scores = jnp.where(is_eligible, fused_scores, -jnp.inf)
        closed_set = jax.nn.softmax(fused_scores)

        distributions = Weibull(state["weibull_shape"][None], state["weibull_scale"][None])
        hazards = compute_cumulative_hazard(
            distributions, self.normalize_distances(state, distances)
        )
        outlier_probabilities = -jnp.expm1(-hazards)
        unknown = jnp.minimum(jnp.sum(closed_set * outlier_probabilities, -1), 1)
        probabilities = jnp.concatenate(
            [closed_set * (1 - outlier_probabilities), unknown[:, None]], -1
        )
        # g saturates at 1, so the unknown score is the equivalent distance in Weibull scales.
        total_hazard = jnp.where(
            unknown < 0.5,
            -jnp.log1p(-jnp.minimum(unknown, 0.5)),
            -jax.nn.logsumexp(jax.nn.log_softmax(fused_scores) - hazards, -1),
        )
        unknown_score = total_hazard ** (1 / state["weibull_shape"].mean())
        return Scores(fused_scores, unknown_score, probabilities)

    def compute_claim_scores(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        distances = self.normalize_distances(state, self.compute_class_distances(statistics))
        claimed = jnp.take_along_axis(distances, claims[:, None], -1)[:, 0]
        return self.convert_to_claim_score(state, claimed / state["weibull_scale"][claims])

    def convert_to_claim_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return jnp.log(jnp.maximum(unknown_score, 1e-6))

    def normalize_unknown_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        distribution = Weibull(state["weibull_shape"].mean(), np.ones((), np.float32))
        return -jnp.expm1(-compute_cumulative_hazard(distribution, unknown_score))

    def fit_score_distribution(
        self,
        state: State,
        features: FrameFeatures,
        labels: Int[np.ndarray, " frames"],
        is_held_out: bool,
    ) -> State:
        class_count, device_state = len(state["prototypes"]), jax.device_put(state)

        def compute_distances(batch: FrameFeatures) -> Array:
            statistics = compute_frame_statistics(self, device_state, batch)
            return _compute_modeled_distances(self, device_state, statistics)

        genuine_distances = np.concatenate(
            [
                map_rows(compute_distances, features, rows)[np.arange(len(rows)), labels[rows]]
                for rows in split_into_chunks(len(labels), class_count)
            ]
        )
        if is_held_out:
            groups = group_indices(labels, class_count)
            shape, scale = fit_pooled([genuine_distances[rows] for rows in groups])
        else:
            groups = self.group_exemplars(features, labels)
            shape, scale = fit_tails([genuine_distances[rows] for rows in groups], self.tail_size)
        return {"weibull_shape": shape, "weibull_scale": scale}

    def remove_class(self, state: State, class_index: int) -> State:
        return {name: np.delete(state[name], class_index, axis=0) for name in _PER_CLASS_ENTRIES}

    def calibrate_added_class(
        self, state: State, statistics: SufficientStatistics, threshold: float
    ) -> State:
        """Widens the last class's distribution until its cross-validated windows are accepted."""
        compute_distances = functools.partial(_compute_modeled_distances, self, state)
        distances = map_rows(compute_distances, statistics)[:, -1]
        hazard = -np.log1p(-np.clip(threshold, 1e-6, 1 - 1e-6))
        radius_in_scales = hazard ** (1 / float(state["weibull_shape"][-1]))
        scale = np.array(state["weibull_scale"])
        radius = self.limit_enrollment_radius(
            _ENROLLMENT_MARGIN * np.quantile(distances, _ENROLLMENT_QUANTILE),
            scale[-1] * radius_in_scales,
        )
        scale[-1] = max(scale[-1], radius / radius_in_scales)
        return {"weibull_scale": scale}

    def group_exemplars(
        self, features: FrameFeatures, labels: Int[np.ndarray, " frames"]
    ) -> list[Int[np.ndarray, " _"]]:
        """Returns the rows of each class's exemplars, or all its rows if it has none."""
        is_exemplar = self.select_exemplars(features, labels)
        return [
            rows[is_exemplar[rows]] if is_exemplar[rows].any() else rows
            for rows in group_indices(labels)
        ]


def initialize_classes(prototypes: Float[np.ndarray, "classes *shape"]) -> State:
    """Returns the per-class entries of a state whose distributions are not fitted yet."""
    return {
        "prototypes": prototypes,
        "weibull_shape": np.ones(len(prototypes), np.float32),
        "weibull_scale": np.ones(len(prototypes), np.float32),
        "logit_indices": np.arange(len(prototypes), dtype=np.int32),
    }


def append_class(state: State, prototypes: Float[np.ndarray, "*shape"]) -> State:
    """Returns the per-class entries with a new class that has the median distribution."""
    row = {
        "prototypes": prototypes,
        "weibull_shape": np.median(state["weibull_shape"]),
        "weibull_scale": np.median(state["weibull_scale"]),
        "logit_indices": NO_LOGIT,
    }
    return {
        name: np.concatenate([state[name], np.asarray([value], state[name].dtype)])
        for name, value in row.items()
    }


def gather_log_probabilities(
    state: State, features: FrameFeatures
) -> Float[Array, "frames classes"]:
    """Returns the classifier's log-probability of each class; arbitrary if it has no logit."""
    return jax.nn.log_softmax(features.logits)[:, jnp.maximum(state["logit_indices"], 0)]


@functools.partial(jax.jit, static_argnums=0)
def _compute_modeled_distances(
    scorer: WeibullScorer, state: State, statistics: SufficientStatistics
) -> Float[Array, "rows classes"]:
    return scorer.normalize_distances(state, scorer.compute_class_distances(statistics))
