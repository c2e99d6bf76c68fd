"""DeepCRF's augmentation: denoised frames, passed through simulated channels."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Int, PRNGKeyArray

from csi2q_jax import Augmentation
from csi2q_jax.features.front_end import State
from csi2q_jax.phy.channel import draw_responses
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.kernels import normalize_power
from experiments.baselines.blocks import split_into_blocks
from experiments.baselines.front_ends import compute_micro_csi, is_smooth, normalize_csi


@dataclasses.dataclass(frozen=True)
class FadingAugmentation(Augmentation):
    """Replaces half of a batch by averaged frames of the same classes, with fading and noise.

    Each row gets its own TGn channel: model B, C or D, with or without line of sight.

    Attributes:
        block_length: Number of consecutive rows per average. Only the smooth ones are averaged,
            or all if none is smooth.
        min_snr_db: Lower limit of the uniformly distributed SNR.
        max_snr_db: Its upper limit.
    """

    block_length: int = 40
    min_snr_db: float = 5.0
    max_snr_db: float = 40.0

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        normalized, smooth = map_rows(_preprocess_rows, samples)
        blocks = sorted(
            split_into_blocks(capture_ids, self.block_length), key=lambda rows: labels[rows[0]]
        )
        averages = [normalized[rows[smooth[rows] | ~smooth[rows].any()]].mean(0) for rows in blocks]
        counts = np.bincount([labels[rows[0]] for rows in blocks]).astype(np.int32)
        offsets = np.cumsum(counts, dtype=np.int32) - counts
        return {"averages": np.stack(averages), "class_offsets": offsets, "class_counts": counts}

    def apply(
        self,
        state: State,
        key: PRNGKeyArray,
        samples: Complex[Array, "batch 52"],
        labels: Int[Array, " batch"],
    ) -> Complex[Array, "batch 52"]:
        index_key, channel_key, snr_key, noise_key = jax.random.split(key, 4)
        row_count = len(samples) // 2
        offsets, counts = (state[x][labels[:row_count]] for x in ("class_offsets", "class_counts"))
        averages = state["averages"][
            offsets + jax.random.randint(index_key, (row_count,), 0, counts)
        ]
        faded = normalize_power(averages * draw_responses(channel_key, row_count))
        snr_db = jax.random.uniform(
            snr_key, (row_count, 1), minval=self.min_snr_db, maxval=self.max_snr_db
        )
        noise = 10 ** (-snr_db / 20) * jax.random.normal(noise_key, faded.shape, jnp.complex64)
        return jnp.concatenate([faded + noise, samples[row_count:]])


@jax.jit
def _preprocess_rows(
    csi: Complex[Array, "rows 52"],
) -> tuple[Complex[Array, "rows 52"], Bool[Array, " rows"]]:
    return normalize_csi(csi), is_smooth(compute_micro_csi(csi))
