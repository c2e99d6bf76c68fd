"""The scorer of CSI-RFF (Kong and Chen, IEEE TIFS 2024)."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Complex64, Float, Int

from csi2q_jax import FrameFeatures, InputError, Scorer, Scores, SufficientStatistics
from csi2q_jax.openset.scorer import State
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.utils.kernels import compute_power, normalize_power
from experiments.baselines.blocks import split_into_blocks
from experiments.baselines.front_ends import is_smooth
from experiments.baselines.robust_mean import PowerSums, accumulate_power_sums, compute_robust_mean


class _WindowSums(NamedTuple):
    """Sums over the smooth measurements, and over all of them for a window that has none."""

    smooth: PowerSums
    total: PowerSums


@dataclasses.dataclass(frozen=True)
class NearestNeighborScorer(Scorer):
    """Scores a window by its mean L1 distance to the ⌈√n⌉ nearest of a class's n fingerprints.

    It reads the output of the front end "micro_csi", and ignores the network.

    Attributes:
        block_length: Number of frames per enrolled fingerprint.
    """

    block_length: int = 20
    branch_inputs = ("primary",)

    def fit(self, features: FrameFeatures, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        if features.inputs["primary"].shape[-1] != 2 * SUBCARRIER_COUNT:
            raise InputError("The scorer 'csi_rff' reads micro-CSI. Set model.front_end=micro_csi.")
        blocks = split_into_blocks(capture_ids, self.block_length)
        fingerprints = _compute_block_fingerprints(features, blocks)
        block_labels = labels[[rows[0] for rows in blocks]]
        return _build_state([fingerprints[rows] for rows in group_indices(block_labels)])

    def accumulate_statistics(self, state: State, features: FrameFeatures) -> _WindowSums:
        return _accumulate_frames(features)

    def compute_scores(self, state: State, statistics: SufficientStatistics) -> Scores:
        enrolled, counts = state["fingerprints"], state["counts"][None, :, None]
        differences = _compute_fingerprints(statistics.sums)[:, None, None] - enrolled[None]
        distances = jnp.sqrt(compute_power(differences)).sum(-1)
        indices = jnp.arange(enrolled.shape[1])[None, None]
        max_neighbor_count = math.ceil(math.sqrt(enrolled.shape[1]))
        scores, _ = jax.lax.top_k(
            jnp.where(indices < counts, -distances, -jnp.inf), max_neighbor_count
        )
        # The ranks r with r² < n are the ⌈√n⌉ smallest.
        class_scores = jnp.mean(scores, -1, where=indices[..., :max_neighbor_count] ** 2 < counts)
        return Scores(class_scores, -class_scores.max(-1))

    def remove_class(self, state: State, class_index: int) -> State:
        return {name: np.delete(state[name], class_index, 0) for name in ("fingerprints", "counts")}

    def add_class(self, state: State, features: FrameFeatures) -> State:
        blocks = split_into_blocks(np.zeros(len(features.logits), int), self.block_length)
        pairs = zip(state["fingerprints"], state["counts"], strict=True)
        enrolled = [fingerprints[:count] for fingerprints, count in pairs]
        return _build_state([*enrolled, _compute_block_fingerprints(features, blocks)])

    def compute_activations(
        self, state: State, features: FrameFeatures
    ) -> Float[Array, "frames 104"]:
        fingerprints = _compute_fingerprints(_accumulate_frames(features))
        return jnp.concatenate([fingerprints.real, fingerprints.imag], -1)


@jax.jit
def _accumulate_frames(features: FrameFeatures) -> _WindowSums:
    components = features.inputs["primary"]
    # Micro-CSI is near 1, and the standardization of a fingerprint removes any constant.
    micro_csi = jax.lax.complex(components[..., ::2] - 1, components[..., 1::2])
    is_present = jnp.asarray(features.antenna_weights > 0)
    return _WindowSums(
        accumulate_power_sums(micro_csi, is_present & is_smooth(micro_csi)),
        accumulate_power_sums(micro_csi, is_present),
    )


@jax.jit
def _compute_fingerprints(sums: _WindowSums) -> Complex[Array, "rows 52"]:
    """Returns each window's robust mean, standardized across subcarriers."""
    has_smooth = sums.smooth.value_count > 0
    mean = compute_robust_mean(jax.tree.map(lambda x, y: jnp.where(has_smooth, x, y), *sums))
    return normalize_power(mean - mean.mean(-1, keepdims=True))


def _compute_block_fingerprints(
    features: FrameFeatures, blocks: Sequence[Int[np.ndarray, " _"]]
) -> Complex64[np.ndarray, "blocks 52"]:
    terms = map_rows(_accumulate_frames, features, np.concatenate(blocks))
    starts = np.cumsum([0, *map(len, blocks[:-1])])
    return map_rows(
        _compute_fingerprints, jax.tree.map(lambda x: np.add.reduceat(x, starts), terms)
    )


def _build_state(fingerprints: Sequence[Complex64[np.ndarray, "_ 52"]]) -> State:
    """Pads the `fingerprints` of each class to the same count."""
    counts = np.array([*map(len, fingerprints)], np.int32)
    padded = [np.pad(rows, ((0, counts.max() - len(rows)), (0, 0))) for rows in fingerprints]
    return {"fingerprints": np.stack(padded), "counts": counts}
