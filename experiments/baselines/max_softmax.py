"""DeepCRF's scorer: the maximum softmax probability of a window's mean logits."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from csi2q_jax import FrameFeatures, Scorer, Scores, SufficientStatistics
from csi2q_jax.openset.scorer import State


@dataclasses.dataclass(frozen=True)
class MaxSoftmaxScorer(Scorer):
    """Uses the log-odds against the best match as the unknown score.

    They rank windows as the maximum softmax probability does, and do not saturate in float32.
    """

    def fit(self, features: FrameFeatures, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        return {"logit_indices": np.arange(features.logits.shape[-1], dtype=np.int32)}

    def accumulate_statistics(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames logits"]:
        return jnp.asarray(features.logits)

    def compute_scores(self, state: State, statistics: SufficientStatistics) -> Scores:
        logits, logit_indices = statistics.means, jnp.asarray(state["logit_indices"])
        class_scores = logits[:, logit_indices]
        # The logit of a removed class still counts against the best match.
        best_index = logit_indices[class_scores.argmax(-1)]
        is_competing = jnp.arange(logits.shape[-1])[None] != best_index[:, None]
        log_odds = jax.nn.logsumexp(logits, -1, where=is_competing) - class_scores.max(-1)
        return Scores(class_scores, log_odds)

    def remove_class(self, state: State, class_index: int) -> State:
        return {"logit_indices": np.delete(state["logit_indices"], class_index)}
