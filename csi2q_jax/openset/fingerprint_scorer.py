"""The default scorer: PLDA on the fingerprint estimate of a window, fused with the network."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from immutabledict import immutabledict
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.errors import InputError
from csi2q_jax.openset.embeddings import (
    accumulate_embeddings,
    denoise_distances,
    fit_embeddings,
    fit_new_prototypes,
    normalize_by_cohort,
    sort_antennas,
)
from csi2q_jax.openset.plda import CapturePrior, estimate_deviations, fit_basis, fit_class
from csi2q_jax.openset.plda_distances import (
    Estimates,
    compute_log_likelihoods,
    compute_mismatch,
    project_windows,
)
from csi2q_jax.openset.scorer import (
    WINDOW_LENGTHS,
    AnyArray,
    FrameFeatures,
    Scorer,
    Scores,
    State,
    SufficientStatistics,
)
from csi2q_jax.registry import register_scorer
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.utils.kernels import MATMUL_PRECISION

_PER_CLASS_ENTRIES = ("means", "subspaces", "prototypes", "has_one_capture")
# A window with less information per frame than this quantile of training counts as shorter.
_LOW_INFORMATION_QUANTILE = 0.25
# Enrollment has no capture indices, so runs of this many frames stand in for captures.
_ENROLLMENT_RUN_LENGTH = 200
# A claim is penalized as another class's log-likelihood exceeds that of the claimed class.
_MATCH_GAP_WEIGHT, _MATCH_GAP_SCALE = 0.5, 10
_MAX_TRIAL_GAP = 5
# From this window length, the network only decides close matches, unless it has a large weight.
_MIN_LONG_WINDOW_LENGTH, _MAX_NEGLIGIBLE_WEIGHT = 50, 0.01
NETWORK_TERMS = ("distances", "embedding")
"""The terms of `FingerprintScorer.accumulate_statistics` that need the network."""


@dataclasses.dataclass(frozen=True)
class FingerprintScorer(Scorer):
    """Averages the fingerprint over a window, and then compares it with each device's once.

    The network also recognizes a device's location, and its errors do not average out. So its
    prototype distances get a large weight only to the extent that devices have one training capture
    each, where nothing shows how a device varies between captures.

    Attributes:
        prior: Fields of `CapturePrior` that replace the defaults.
        prototype_count: Number of the network's prototypes per class.
        noise_correlation: Correlation of the noise of two frames in a window.
        energy_exponent: Exponent p in the score `log(distance / energy ** p)`.
        cohort_weight: Weight of the term `log(distance / distance_to_nearest_other_class)`.
        drift_limit: The variance, in units of B, above which a distance is penalized absolutely.
        drift_prior_count: Shrinks the estimate of that variance where few dimensions are reliable.
        match_weights: Weight of the network's distance in the choice of the best match, if devices
            have several captures and if they have one.
        rejection_weights: Weights of the logarithm of the network's distance in the unknown score.
            The first is divided by the window length. The second, which decays more slowly, applies
            if devices have one capture.
        network_bias: If devices have one capture, the fraction of the gap between genuine and
            impostor trials of one frame that is due to the network having been trained on both.
        small_sample_bias: Divided by the square of the number of devices, a margin for the similar
            pairs that so few devices are unlikely to include.
        drift_scores: The claim scores that a genuine device can reach on another day, if it has
            several captures, and in another location, if it has one capture on one antenna.
        sibling_deviation: See `Scorer`.
    """

    prior: Mapping[str, float] = immutabledict()
    prototype_count: int = 6
    noise_correlation: float = 0.007
    energy_exponent: float = 0.48
    cohort_weight: float = 0.33
    drift_limit: float = 13.0
    drift_prior_count: float = 12.0
    match_weights: tuple[float, float] = (4.0, 600.0)
    rejection_weights: tuple[float, float] = (0.2, 0.6)
    network_bias: float = 0.37
    small_sample_bias: float = 1.8
    drift_scores: tuple[float, float] = (1.5, 4.0)
    sibling_deviation: float = 0.0078
    branch_inputs = ("fingerprint", "residual")

    def __post_init__(self) -> None:
        if unknown := sorted(self.prior.keys() - CapturePrior._fields):
            raise InputError(
                f"The scorer's prior has no field {unknown[0]!r}. Choose from "
                f"{', '.join(CapturePrior._fields)}."
            )

    def fit(
        self,
        features: FrameFeatures,
        labels: Int[np.ndarray, " frames"],
        capture_ids: Int[np.ndarray, " frames"],
    ) -> State:
        prior, frames = CapturePrior(**self.prior), np.sum(features.inputs["fingerprint"], 1)
        usable = np.asarray(features.frame_weights) >= 1
        groups = [x[usable[x]] if usable[x].any() else x for x in group_indices(labels)]
        model = fit_basis(frames[usable], labels[usable], capture_ids[usable], prior)
        classes = [fit_class(model, frames[rows], capture_ids[rows], prior) for rows in groups]
        means, subspaces = map(np.stack, zip(*classes, strict=True))
        constants = {
            "noise_correlation": self.noise_correlation,
            "energy_exponent": self.energy_exponent,
            "cohort_weight": self.cohort_weight,
            "drift_limit": self.drift_limit,
            "drift_prior_count": self.drift_prior_count,
            "antenna_count": np.median(_count_antennas(features)[usable]),
            "low_information": np.quantile(
                estimate_deviations(frames[usable])[1], _LOW_INFORMATION_QUANTILE
            ),
        }
        return {
            **model,
            **fit_embeddings(_sort_antennas(features), labels, groups, self.prototype_count),
            **self.fit_capture_layout(labels, capture_ids),
            "means": means,
            "subspaces": subspaces,
            "constants": {name: np.float32(value) for name, value in constants.items()},
        }

    def fit_capture_layout(
        self, labels: Int[np.ndarray, " frames"], capture_ids: Int[np.ndarray, " frames"]
    ) -> State:
        has_one_capture = np.array([np.ptp(capture_ids[x]) == 0 for x in group_indices(labels)])
        # A network with one class has learned nothing.
        is_trained = len(has_one_capture) > 1
        reliance = np.mean(has_one_capture) ** 4
        weights = {
            "match": np.interp(is_trained * reliance, (0, 1), self.match_weights),
            "frame_rejection": is_trained * self.rejection_weights[0],
            "window_rejection": is_trained * reliance * self.rejection_weights[1],
            "bias": reliance * self.network_bias,
        }
        longest_capture = int(np.unique(capture_ids, return_counts=True)[1].max())
        return {
            "network_weights": {name: np.float32(x) for name, x in weights.items()},
            # The channel model of very few devices is narrow, so they drift further from it.
            "drift_score": np.float32(self.drift_scores[0] + 1 / len(has_one_capture) ** 2),
            "has_one_capture": has_one_capture.astype(np.float32),
            "max_window_length": np.float32(min(longest_capture, WINDOW_LENGTHS[-1])),
        }

    def add_class(self, state: State, features: FrameFeatures) -> State:
        frames = np.sum(features.inputs["fingerprint"], 1)
        runs = np.arange(len(frames)) // _ENROLLMENT_RUN_LENGTH
        mean, subspace = fit_class(state, frames, runs, CapturePrior(**self.prior))
        prototypes = fit_new_prototypes(state, _sort_antennas(features))
        rows = mean, subspace, prototypes, np.asarray(np.median(state["has_one_capture"]))
        return {
            name: np.concatenate([state[name], row[None]], dtype=np.float32)
            for name, row in zip(_PER_CLASS_ENTRIES, rows, strict=True)
        }

    def remove_class(self, state: State, class_index: int) -> State:
        return {name: np.delete(state[name], class_index, axis=0) for name in _PER_CLASS_ENTRIES}

    def accumulate_statistics(self, state: State, features: FrameFeatures) -> dict[str, Array]:
        return accumulate_embeddings(state, features, should_sort=True) | {
            "fingerprint": jnp.sum(features.inputs["fingerprint"], 1),
            "antenna_count": jnp.asarray(_count_antennas(features), jnp.float32),
        }

    def compute_scores(self, state: State, statistics: SufficientStatistics) -> Scores:
        estimates = project_statistics(state, statistics)
        class_scores = _score_classes(state, statistics, estimates)
        best_match = class_scores.argmax(-1)
        return Scores(
            class_scores,
            _score_claims(state, statistics, estimates, best_match),
            effective_frame_count=_count_effective_frames(state, statistics),
        )

    def compute_claim_scores(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return _score_penalized_claims(state, statistics, claims, remove_echoes=True)

    def rank_frames(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        # An echo is common to the frames of a window, so it hardly changes their order.
        return _score_penalized_claims(state, statistics, claims, remove_echoes=False)

    def convert_to_claim_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return unknown_score

    def compute_drift_scores(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        # Each antenna has its own channel, so several of them average the location out.
        antenna_count = jnp.minimum(
            statistics.means["antenna_count"], state["constants"]["antenna_count"]
        )
        one_capture_scores = jnp.where(antenna_count > 1.5, -jnp.inf, self.drift_scores[1])
        has_one_capture = state["has_one_capture"][claims] > 0
        return jnp.where(has_one_capture, one_capture_scores, state["drift_score"])

    def estimate_impostor_bias(
        self, state: State, window_lengths: np.ndarray, gaps: np.ndarray
    ) -> Float[np.ndarray, " window_lengths"]:
        network_bias = state["network_weights"]["bias"] * window_lengths**-0.1
        # The impostors of a single device are simulated, in any number.
        class_count = len(state["means"])
        margin = (class_count > 1) * self.small_sample_bias / class_count**2
        margin *= (window_lengths / 100) ** 0.25
        return network_bias * gaps.clip(0, _MAX_TRIAL_GAP) + margin

    def fit_score_distribution(
        self, state: State, features: FrameFeatures, labels: np.ndarray, is_held_out: bool
    ) -> State:
        return {}

    def normalize_unknown_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        return 0.5 + jnp.arctan(unknown_score) / jnp.pi

    def compute_activations(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames 104"]:
        deviations, _ = estimate_deviations(jnp.sum(features.inputs["fingerprint"], 1))
        values = jnp.matmul(deviations, state["basis"], precision=MATMUL_PRECISION)
        return values * jax.lax.rsqrt(1 + state["noise_variances"])[None]


def _count_antennas(features: FrameFeatures) -> AnyArray:
    return (features.antenna_weights > 0).sum(1)


def _count_effective_frames(state: State, statistics: SufficientStatistics) -> Array:
    _, information = estimate_deviations(statistics.sums["fingerprint"])
    return jnp.minimum(statistics.frame_count, information / state["constants"]["low_information"])


def _limit_frame_count(state: State, statistics: SufficientStatistics) -> Float[Array, " rows"]:
    """Scores a window like the longest calibrated one, since more precision would magnify drift."""
    effective_count = jnp.maximum(_count_effective_frames(state, statistics), 1)
    scale = jnp.minimum(state["max_window_length"] / effective_count, 1)
    # A window of unusable frames has a tiny weight, and still gets the best match of one frame.
    return jnp.maximum(scale * statistics.frame_count, 1)


def project_statistics(state: State, statistics: SufficientStatistics) -> Estimates:
    """Returns the fingerprint of each window of `statistics`, in the basis of `state`."""
    frame_count = _limit_frame_count(state, statistics)
    sums = statistics.means["fingerprint"] * frame_count[:, None]
    return project_windows(state, sums, frame_count)


def can_omit_network(state: State, window_length: ArrayLike) -> Bool[Array, "..."]:
    """Returns whether the network only decides close matches in windows of `window_length`."""
    is_negligible = state["network_weights"]["window_rejection"] < _MAX_NEGLIGIBLE_WEIGHT
    length = jnp.minimum(window_length, state["max_window_length"])
    return is_negligible & (length > _MIN_LONG_WINDOW_LENGTH - 0.5)


def mask_network_windows(state: State, statistics: SufficientStatistics) -> Bool[Array, " rows"]:
    """Returns which windows have scores that depend on `NETWORK_TERMS`, without reading those."""
    log_likelihoods = compute_log_likelihoods(state, project_statistics(state, statistics))
    return _needs_network(state, statistics, log_likelihoods)


def _has_network_terms(statistics: SufficientStatistics) -> bool:
    return all(name in statistics.sums for name in NETWORK_TERMS)


def _needs_network(
    state: State, statistics: SufficientStatistics, log_likelihoods: Float[Array, "rows classes"]
) -> Bool[Array, " rows"]:
    # To close a larger gap, the cosine distances of two classes would have to differ by over 1.
    gaps = log_likelihoods.max(-1, keepdims=True) - log_likelihoods
    is_close = (gaps <= state["network_weights"]["match"]).sum(-1) > 1
    return is_close | ~can_omit_network(state, _limit_frame_count(state, statistics))


def _score_classes(
    state: State, statistics: SufficientStatistics, estimates: Estimates
) -> Float[Array, "rows classes"]:
    log_likelihoods = compute_log_likelihoods(state, estimates)
    if not _has_network_terms(statistics):
        return log_likelihoods
    weights = state["network_weights"]["match"] * _needs_network(state, statistics, log_likelihoods)
    return log_likelihoods - weights[:, None] * denoise_distances(statistics.means)


def _score_penalized_claims(
    state: State, statistics: SufficientStatistics, claims: Array, remove_echoes: bool
) -> Float[Array, " rows"]:
    estimates = project_statistics(state, statistics)
    class_scores = _score_classes(state, statistics, estimates)
    gaps = class_scores.max(-1) - jnp.take_along_axis(class_scores, claims[:, None], -1)[:, 0]
    penalty = _MATCH_GAP_WEIGHT * jnp.log1p(gaps / _MATCH_GAP_SCALE)
    return _score_claims(state, statistics, estimates, claims, remove_echoes) + penalty


def _score_claims(
    state: State,
    statistics: SufficientStatistics,
    estimates: Estimates,
    claims: Array,
    remove_echoes: bool = True,
) -> Float[Array, " rows"]:
    mismatch = compute_mismatch(state, estimates, claims, remove_echoes)
    if not _has_network_terms(statistics):
        return mismatch
    distances = denoise_distances(statistics.means)
    distances = normalize_by_cohort(distances, jnp.ones(distances.shape[-1], bool), 0.75)
    network_score = jnp.log(jnp.take_along_axis(distances, claims[:, None], -1)[:, 0] + 0.02)
    # The estimate improves with the window's length, and the network's score hardly does.
    weights, length = state["network_weights"], _limit_frame_count(state, statistics)
    weight = weights["frame_rejection"] / length + weights["window_rejection"] * length**-0.3
    weight = jnp.where(can_omit_network(state, length), 0, weight)
    return mismatch + weight * network_score


def _sort_antennas(features: FrameFeatures) -> FrameFeatures:
    """Orders each frame's antennas by amplitude, so that their order in a capture is irrelevant."""
    per_antenna = features.embedding, features.inputs, features.antenna_weights
    embedding, inputs, antenna_weights = sort_antennas(per_antenna, features.antenna_weights)
    return features._replace(embedding=embedding, inputs=inputs, antenna_weights=antenna_weights)


register_scorer("fingerprint", FingerprintScorer)
