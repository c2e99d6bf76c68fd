"""The fingerprint scorer, with a PLDA metric that is refined by gradient on virtual devices."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.features.fingerprint import FingerprintFrontEnd
from csi2q_jax.features.front_end import FrontEnd
from csi2q_jax.features.residual import align_csi
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer
from csi2q_jax.openset.plda import SUBSPACE_RANK, WIDTH, CapturePrior, fit_class
from csi2q_jax.openset.plda_distances import (
    compute_log_likelihoods,
    compute_mismatch,
    project_windows,
)
from csi2q_jax.openset.scorer import FrameFeatures, State
from csi2q_jax.registry import register_front_end, register_scorer
from csi2q_jax.utils.grouping import group_indices, subsample_per_class
from experiments.sources.virtual_devices import (
    compute_matching_loss,
    draw_virtual_captures,
    map_virtual_captures,
    minimize_loss,
)

_CAPTURE_LENGTH, _QUERY_LENGTHS = 48, (1, 10, 48)
_LEARNING_RATE, _RANKING_SCALE = 2e-2, 4.0


class AlignedCsiFrontEnd(FrontEnd):
    """Gives the scorer the CSI itself, as real and then imaginary parts."""

    def apply(
        self, state: State, samples: Complex[Array, "batch 52"]
    ) -> tuple[Float[Array, "batch 104"], Bool[Array, " batch"]]:
        csi = align_csi(samples)
        return jnp.concatenate([csi.real, csi.imag], -1), csi.any(-1)


@dataclasses.dataclass(frozen=True)
class LearnedMetricScorer(FingerprintScorer):
    """Learns the capture variance and the noise variance along each axis of the default's basis.

    It needs `AlignedCsiFrontEnd` as `model.front_end`.

    Attributes:
        device_count: Number of virtual devices.
        step_count: Length of the source phase; 0 gives the default scorer.
        seed: Seed of the source phase.
        penalty: Weight of the squared distance from the default's metric in the loss.
    """

    device_count: int = 4000
    step_count: int = 1000
    seed: int = 0
    penalty: float = 0.002
    branch_inputs = ("primary", *FingerprintScorer.branch_inputs)

    def fit(self, features: FrameFeatures, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        state = super().fit(features, labels, capture_ids)
        params = {
            "log_gains": np.zeros(WIDTH, np.float32),
            "log_noise_gains": np.zeros(WIDTH, np.float32),
            "log_temperature": np.float32(0),
        }
        loss_fn = functools.partial(_compute_loss, state, self.penalty)
        windows = self._simulate_windows(features, labels, capture_ids)
        params = minimize_loss(loss_fn, params, windows, self.step_count, _LEARNING_RATE, self.seed)
        state = jax.device_get(_correct_metric(state, params))

        frames, prior = features.inputs["fingerprint"].sum(1), CapturePrior(**self.prior)
        usable = features.frame_weights >= 1
        groups = [x[usable[x]] if usable[x].any() else x for x in group_indices(labels)]
        classes = [fit_class(state, frames[rows], capture_ids[rows], prior) for rows in groups]
        means, subspaces = map(np.stack, zip(*classes, strict=True))
        return state | {"means": means, "subspaces": subspaces}

    def _simulate_windows(
        self, features: FrameFeatures, labels: np.ndarray, capture_ids: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Returns each virtual device's enrollment window, and a query from its other capture."""
        frames, antennas = np.nonzero(
            features.antenna_weights * features.frame_weights[:, None] > 1e-6
        )
        real, imaginary = np.split(features.inputs["primary"][frames, antennas], 2, -1)
        samples, labels, capture_ids = real + 1j * imaginary, labels[frames], capture_ids[frames]
        # A scorer cannot read the front end's state, so the channel model is fitted again.
        front_end = FingerprintFrontEnd()
        rows = subsample_per_class(labels, -(-front_end.max_fit_rows // (labels.max() + 1)))
        estimator = front_end.fit(samples[rows], labels[rows], capture_ids[rows])
        captures = draw_virtual_captures(
            labels, capture_ids, self.device_count, _CAPTURE_LENGTH, self.seed
        )
        terms = map_virtual_captures(
            lambda csi: front_end.apply(estimator, csi)[0], samples, captures
        )
        length = terms.shape[2]
        query_lengths = np.random.default_rng(self.seed).choice(_QUERY_LENGTHS, len(terms))
        is_in_query = np.arange(length) < query_lengths[:, None]
        return {
            "enrollment": terms[:, 0].sum(1),
            "enrollment_length": np.full(len(terms), length, np.float32),
            "query": terms[:, 1].sum(1, where=is_in_query[..., None]),
            "query_length": is_in_query.sum(1, dtype=np.float32),
        }


def _correct_metric(state: State, params: State) -> State:
    """Rescales each axis. Mixing them would correlate the noise, which the scorer cannot model."""
    # The scorer's constants assume the default's overall scale.
    gains = jnp.exp(params["log_gains"] - params["log_gains"].mean())
    return state | {
        "basis": state["basis"] * gains[None],
        "echo_patterns": state["echo_patterns"] * gains[None, None],
        "noise_variances": state["noise_variances"] * gains**2 * jnp.exp(params["log_noise_gains"]),
    }


def _compute_loss(state: State, penalty: float, params: State, batch: State) -> Float[Array, ""]:
    """Adds an identification loss and a ranking loss, both through the scorer's own functions."""
    state = _correct_metric(state, params)
    means = project_windows(state, batch["enrollment"], batch["enrollment_length"]).values
    state |= {"means": means, "subspaces": jnp.zeros((len(means), SUBSPACE_RANK, WIDTH))}
    queries = project_windows(state, batch["query"], batch["query_length"])
    logits = compute_log_likelihoods(state, queries)
    classes = jnp.arange(len(means))
    nearest_impostors = jnp.where(jnp.eye(len(means), dtype=bool), -jnp.inf, logits).argmax(-1)
    genuine, impostor = (compute_mismatch(state, queries, x) for x in (classes, nearest_impostors))
    # One threshold serves all windows of a length, so all such pairs are ranked.
    is_comparable = batch["query_length"][:, None] == batch["query_length"][None]
    ranking_losses = jax.nn.softplus(_RANKING_SCALE * (genuine[:, None] - impostor[None]))
    # The likelihood is overconfident, which a temperature absorbs in place of the metric.
    temperature = jnp.exp(params["log_temperature"])
    return (
        compute_matching_loss(logits / temperature)
        + ranking_losses.mean(where=is_comparable)
        + penalty * (jnp.sum(params["log_gains"] ** 2) + jnp.sum(params["log_noise_gains"] ** 2))
    )


register_front_end("scorer_csi", AlignedCsiFrontEnd)
register_scorer("learned_metric", LearnedMetricScorer)
