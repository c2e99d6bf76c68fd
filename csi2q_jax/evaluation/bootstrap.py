"""The bootstrap over captures, whose frames share a channel and are not independent."""

import numpy as np
from jaxtyping import Bool, Float, Shaped

from csi2q_jax.utils.grouping import encode_labels, group_indices

REPLICATE_COUNT = 2000
RESAMPLING_METHOD = (
    "draw n - 1 of each device's n test captures with replacement. Devices with one capture are "
    "resampled among themselves, the enrolled apart from the unknown."
)


def draw_capture_weights(
    devices: Shaped[np.ndarray, " captures"],
    is_enrolled: Bool[np.ndarray, " captures"],
    replicate_count: int = REPLICATE_COUNT,
) -> Float[np.ndarray, "replicates+1 captures"]:
    """Resamples the captures of each device.

    The seed is fixed, so that models which are tested on the same captures share their replicates.

    Args:
        devices: The device of each capture.
        is_enrolled: Whether that device is enrolled.
        replicate_count: Number of bootstrap replicates.

    Returns:
        The weight of each capture in each replicate, with an expectation of 1. Row 0 is the sample
        itself, and is all ones.
    """
    rng, weights = np.random.default_rng(0), np.ones((1 + replicate_count, len(devices)))
    for captures in (np.flatnonzero(is_enrolled), np.flatnonzero(~is_enrolled)):
        groups = [captures[rows] for rows in group_indices(encode_labels(devices[captures]))]
        single_captures = np.array([group[0] for group in groups if len(group) == 1])
        for stratum in (*groups, single_captures):
            if (count := len(stratum)) > 1:
                # count - 1 draws make the variance unbiased for few units (Rao and Wu, 1988).
                draws = rng.multinomial(count - 1, np.full(count, 1 / count), replicate_count)
                weights[1:, stratum] = draws * count / (count - 1)
    return weights


def compute_interval(replicates: Float[np.ndarray, " replicates"]) -> tuple[float, float]:
    """Returns the 95% percentile interval of `replicates`."""
    low, high = np.quantile(replicates, [0.025, 0.975]).tolist()
    return low, high
