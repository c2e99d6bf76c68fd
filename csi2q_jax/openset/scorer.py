"""The interface of open-set scorers."""

import abc
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from csi2q_jax.errors import InputError
from csi2q_jax.registry import Component
from csi2q_jax.utils.batching import map_rows

type AnyArray = Array | np.ndarray
type State = dict[str, Any]

# The window lengths that have a calibrated threshold. Others are interpolated.
WINDOW_LENGTHS = (1, 2, 5, 10, 20, 50, 100)
# An unusable frame has a best match of its own, but no influence on a window with usable frames.
UNUSABLE_FRAME_WEIGHT = 1e-9


class FrameFeatures(NamedTuple):
    """The network's results for frames with all their antennas.

    Attributes:
        logits: The mean of the antennas' logits, weighted by `antenna_weights`.
        embedding: The classifier's hidden layer for each antenna; zero for an ignored antenna.
        inputs: The front ends' outputs for the branches in `Scorer.branch_inputs`, flattened.
        antenna_weights: Each antenna's fraction of the frame's amplitude.
        frame_weights: 1 for a usable frame, 1e-9 for one that a front end masks, and 0 for one
            without a signal.
        is_noise: Whether every antenna holds white noise; None if a front end masks such frames.
    """

    logits: Float[AnyArray, "frames logits"]
    embedding: Float[AnyArray, "frames antennas embedding"]
    inputs: dict[str, Float[AnyArray, "frames antennas width"]]
    antenna_weights: Float[AnyArray, "frames antennas"]
    frame_weights: Float[AnyArray, " frames"]
    is_noise: Bool[AnyArray, " frames"] | None = None

    @property
    def mean_embedding(self) -> Float[AnyArray, "frames embedding"]:
        """The mean of the antennas' embeddings, weighted by `antenna_weights`."""
        return (self.antenna_weights[..., None] * self.embedding).sum(1)


class SufficientStatistics(NamedTuple):
    """Statistics of windows of frames. Every field is additive, so pooling is a sum.

    Attributes:
        sums: The sum over each window of `Scorer.accumulate_statistics`, times the frame weights.
        frame_count: The sum of the frame weights.
        noise_count: The part of `frame_count` that is due to `FrameFeatures.is_noise`.
    """

    sums: Any
    frame_count: Float[AnyArray, " rows"]
    noise_count: Float[AnyArray, " rows"] | None = None

    @property
    def means(self) -> Any:
        """`sums` divided by `frame_count`."""
        count = jnp.maximum(self.frame_count, UNUSABLE_FRAME_WEIGHT)
        return jax.tree.map(lambda total: total / _align_rows(count, total), self.sums)


class Scores(NamedTuple):
    """A scorer's result for windows of frames.

    Attributes:
        class_scores: One value per enrolled class. The largest is the best match.
        unknown_score: Any real number that is higher for an unknown device.
        probabilities: Optionally, a probability per class followed by that of an unknown device.
            By default they are derived from the other two fields.
        effective_frame_count: Optionally, a smaller length for a window of weak frames. It selects
            the threshold, and a window below half a frame is never accepted.
    """

    class_scores: Float[Array, "rows classes"]
    unknown_score: Float[Array, " rows"]
    probabilities: Float[Array, "rows classes+1"] | None = None
    effective_frame_count: Float[Array, " rows"] | None = None

    def count_frames(self, statistics: SufficientStatistics) -> Float[Array, " rows"]:
        """Gives the length that selects each window's threshold.

        Args:
            statistics: The windows that were scored.

        Returns:
            `effective_frame_count`, or else the number of usable frames. It is almost 0 for a
            window that is mostly noise.
        """
        count = self.effective_frame_count
        count = jnp.asarray(statistics.frame_count if count is None else count)
        if statistics.noise_count is not None:
            count *= 2 * statistics.noise_count <= statistics.frame_count
        return jnp.maximum(count, UNUSABLE_FRAME_WEIGHT)


class Scorer(abc.ABC):
    """Scores windows of frames against the enrolled classes. Thresholds are calibrated outside it.

    A scorer is immutable. Its state is nested dicts of nonempty arrays, and is saved with the
    model. A method that updates the state returns only the top-level entries that change.

    Attributes:
        branch_inputs: The front end outputs that the scorer reads from `FrameFeatures.inputs`:
            "primary" for that of `model.front_end`, "residual" or "fingerprint".
        is_probabilistic: Whether `openmax.threshold` applies to the normalized unknown score when
            no frames are held out. Otherwise the threshold is then fitted to the training frames.
        sibling_deviation: If above 0, calibration also uses simulated other units of each enrolled
            device, whose subcarrier gains differ from it by this standard deviation. A model of
            one device has no other impostor trials.
    """

    branch_inputs: tuple[str, ...] = ()
    is_probabilistic: bool = False
    sibling_deviation: float = 0

    @abc.abstractmethod
    def fit(
        self,
        features: FrameFeatures,
        labels: Int[np.ndarray, " frames"],
        capture_ids: Int[np.ndarray, " frames"],
    ) -> State:
        """Fits the scorer to training frames.

        Args:
            features: NumPy arrays, with at least one frame of every class.
            labels: Class index of each frame, which is also the index of its logit.
            capture_ids: An integer that the frames of one device in one capture share.

        Returns:
            The state.
        """

    @abc.abstractmethod
    def accumulate_statistics(self, state: State, features: FrameFeatures) -> Any:
        """Computes each frame's term of the sums over a window. The method is pure.

        Args:
            state: The scorer's state.
            features: A batch of frames.

        Returns:
            An array, or a tree of arrays, with one row per frame.
        """

    @abc.abstractmethod
    def compute_scores(self, state: State, statistics: SufficientStatistics) -> Scores:
        """Scores each window independently. The method is pure.

        Args:
            state: The scorer's state.
            statistics: One row per window.

        Returns:
            The scores per class, and of an unknown device.
        """

    @abc.abstractmethod
    def remove_class(self, state: State, class_index: int) -> State:
        """Removes a class. Calibration uses this to score a device as if it were unknown.

        Args:
            state: The scorer's state.
            class_index: The class to remove. Later classes move down by one.

        Returns:
            The entries of the state that change.
        """

    def add_class(self, state: State, features: FrameFeatures) -> State:
        """Appends a class that the network was not trained on. `csi2q enroll` needs this method.

        Args:
            state: The scorer's state.
            features: Usable frames of the new class, as NumPy arrays.

        Returns:
            The entries of the state that change.
        """
        raise InputError(
            f"The scorer {type(self).__name__} has no add_class method, so it cannot enroll a "
            "device. Train again with the new device's captures."
        )

    def fit_capture_layout(
        self, labels: Int[np.ndarray, " frames"], capture_ids: Int[np.ndarray, " frames"]
    ) -> State:
        """Derives constants from the captures of all frames, including those that are held out.

        Calibration adds them to the result of `fit`, so that it measures the final model's score.

        Args:
            labels: Class index of each frame.
            capture_ids: As for `fit`.

        Returns:
            Entries that replace those of the state. By default there are none.
        """
        return {}

    def fit_score_distribution(
        self,
        state: State,
        features: FrameFeatures,
        labels: Int[np.ndarray, " frames"],
        is_held_out: bool,
    ) -> State:
        """Fits the parameters of `normalize_unknown_score` to genuine frames.

        Args:
            state: The result of `fit`.
            features: Frames of the enrolled classes, as NumPy arrays.
            labels: Class index of each frame.
            is_held_out: Whether the network and `fit` have not seen these frames.

        Returns:
            Entries to add to the state. They are kept when the network is refitted.
        """
        scores = map_rows(
            lambda batch: compute_unknown_scores(
                self, state, compute_frame_statistics(self, state, batch)
            ),
            features,
        )
        return {"score_median": np.median(scores), "score_deviation": scores.std() + 1e-12}

    def normalize_unknown_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Maps `Scores.unknown_score` monotonically to the range from 0 to 1 that users see.

        Args:
            state: The scorer's state.
            unknown_score: Unnormalized scores.

        Returns:
            By default, 0.5 for the median genuine frame.
        """
        # Unlike a sigmoid, this function does not saturate in float32.
        standardized = (unknown_score - state["score_median"]) / state["score_deviation"]
        return 0.5 + jnp.arctan(standardized) / jnp.pi

    def compute_claim_scores(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Scores each window against a claimed class, for `csi2q watch`. The method is pure.

        Args:
            state: The scorer's state.
            statistics: One row per window.
            claims: The claimed class of each window.

        Returns:
            Scores on a roughly logarithmic scale, which for the best match equal those of
            `convert_to_claim_score`. By default, they rise with the gap to the best class score.
        """
        class_scores, unknown_score, *_ = self.compute_scores(state, statistics)
        gaps = class_scores.max(-1) - jnp.take_along_axis(class_scores, claims[:, None], -1)[:, 0]
        return self.convert_to_claim_score(state, unknown_score + gaps) + jnp.log1p(gaps)

    def rank_frames(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Orders single frames by how badly they fit a claim, to find interleaved impostor frames.

        `csi2q watch` calls the method for every frame, so it may approximate. It is pure.

        Args:
            state: The scorer's state.
            statistics: One row per frame.
            claims: The claimed class of each frame.

        Returns:
            By default, the result of `compute_claim_scores`.
        """
        return self.compute_claim_scores(state, statistics, claims)

    def convert_to_claim_score(
        self, state: State, unknown_score: Float[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Maps `Scores.unknown_score` monotonically to the scale of `compute_claim_scores`.

        Args:
            state: The scorer's state.
            unknown_score: Unnormalized scores.

        Returns:
            By default, the inverse hyperbolic sine of the standardized score.
        """
        return jnp.arcsinh((unknown_score - state["score_median"]) / state["score_deviation"])

    def compute_drift_scores(
        self, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
    ) -> Float[Array, " rows"]:
        """Gives the claim scores that genuine devices can reach by drift. The method is pure.

        Held-out captures show only the drift that occurred during training. At or below these
        scores, an alert needs a match with another device, or evidence of mixed transmitters.

        Args:
            state: The scorer's state.
            statistics: One row per window.
            claims: The claimed class of each window.

        Returns:
            By default, minus infinity.
        """
        return jnp.full(claims.shape, -jnp.inf)

    def estimate_impostor_bias(
        self, state: State, window_lengths: np.ndarray, gaps: np.ndarray
    ) -> Float[np.ndarray, " window_lengths"]:
        """Estimates how much higher a removed class scores than a device that was never seen.

        Args:
            state: The scorer's state.
            window_lengths: The lengths of the calibration trials.
            gaps: For each, the 10% quantile of the impostor scores minus the genuine median.

        Returns:
            The amounts to subtract from the impostor scores. By default they are 0.
        """
        return np.zeros_like(gaps)

    def calibrate_added_class(
        self, state: State, statistics: SufficientStatistics, threshold: float
    ) -> State:
        """Adapts the last class after `add_class`. By default nothing changes.

        Args:
            state: The state with the new class.
            statistics: Cross-validated windows of the new class.
            threshold: The threshold on the normalized unknown score for such windows.

        Returns:
            The entries of the state that change.
        """
        return {}

    def compute_activations(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames *shape"]:
        """Gives the vectors that the report's t-SNE figure shows. The method is pure.

        Args:
            state: The scorer's state.
            features: A batch of frames.

        Returns:
            By default, the mean embedding.
        """
        return jnp.asarray(features.mean_embedding)


@functools.cache
def build_scorer(component: Component) -> Scorer:
    """Instantiates a scorer once, so that all models that use it share compiled code.

    Args:
        component: A registered scorer with its keyword arguments.

    Returns:
        The instance.

    Raises:
        InputError: The instance is not a hashable `Scorer`.
    """
    scorer = component()
    if not isinstance(scorer, Scorer) or not isinstance(scorer, Hashable):
        raise InputError(
            f"The scorer {component.name!r} must be a hashable subclass of csi2q_jax.Scorer. If it "
            "is a dataclass, declare it with frozen=True."
        )
    return scorer


@functools.partial(jax.jit, static_argnums=0)
def compute_frame_statistics(
    scorer: Scorer, state: State, features: FrameFeatures
) -> SufficientStatistics:
    """Computes the statistics of windows of one frame.

    Args:
        scorer: The scorer.
        state: Its state.
        features: A batch of frames.

    Returns:
        One row per frame. A frame without a signal contributes zeros.
    """

    def apply_weights(terms: Array) -> Array:
        weights = _align_rows(features.frame_weights, terms)
        return jnp.where(weights > 0, weights * terms, 0)

    terms = scorer.accumulate_statistics(state, features)
    sums, noise_count = jax.tree.map(apply_weights, (terms, features.is_noise))
    return SufficientStatistics(sums, features.frame_weights, noise_count)


@functools.partial(jax.jit, static_argnums=0)
def compute_unknown_scores(
    scorer: Scorer, state: State, statistics: SufficientStatistics
) -> Float[Array, " rows"]:
    """Returns the unnormalized unknown score of each row of `statistics`."""
    return scorer.compute_scores(state, statistics).unknown_score


@functools.partial(jax.jit, static_argnums=0)
def compute_claim_scores(
    scorer: Scorer, state: State, statistics: SufficientStatistics, claims: Int[Array, " rows"]
) -> Float[Array, " rows"]:
    """Returns the score of each row of `statistics` against its class in `claims`."""
    return scorer.compute_claim_scores(state, statistics, claims)


def _align_rows(values: Float[AnyArray, " rows"], like: AnyArray) -> AnyArray:
    return values.reshape(-1, *[1] * (like.ndim - 1))
