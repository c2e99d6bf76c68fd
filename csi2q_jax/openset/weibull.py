"""The two-parameter Weibull distribution, and its maximum-likelihood fit."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float

MAX_SHAPE = 1e6
_NEWTON_STEPS = 12
_MIN_DISTANCE = 1e-6


class Weibull(NamedTuple):
    """The parameters of a batch of Weibull distributions."""

    shape: Float[Array | np.ndarray, "*batch"]
    scale: Float[Array | np.ndarray, "*batch"]


def compute_cumulative_hazard(
    distribution: Weibull, values: Float[ArrayLike, "*batch"]
) -> Float[Array, "*batch"]:
    """Computes (x / scale) ** shape in the log domain, as narrow tails have very large shapes.

    Args:
        distribution: Parameters that broadcast with `values`.
        values: The points x.

    Returns:
        The cumulative hazard H. The CDF is 1 - exp(-H).
    """
    log_ratio = jnp.log(jnp.maximum(jnp.divide(values, distribution.scale), 1e-30))
    return jnp.exp(jnp.minimum(distribution.shape * log_ratio, 30))


@jax.jit
def fit_weibull(
    values: Float[Array, "classes samples"], valid: Bool[Array, "classes samples"]
) -> Weibull:
    """Fits one distribution per row, as `scipy.stats.weibull_min.fit(floc=0)` does.

    Args:
        values: The samples. Those that are not positive are ignored.
        valid: Which samples to use.

    Returns:
        The parameters. Equal values give a step at that value, and no values a step at zero.
    """
    return jax.vmap(_fit_row)(values, valid)


def fit_tails(distances: list[Float[np.ndarray, " _"]], tail_size: int) -> Weibull:
    """Fits the paper's tail model.

    Args:
        distances: Each class's training distances.
        tail_size: Number of largest distances to fit per class.

    Returns:
        One distribution per class.
    """
    tails = np.zeros((len(distances), tail_size), np.float32)
    for tail, class_distances in zip(tails, distances, strict=True):
        tail[: len(class_distances)] = np.sort(class_distances)[-tail_size:]
    return jax.device_get(fit_weibull(tails, tails > 0))


def fit_pooled(distances: list[Float[np.ndarray, " _"]]) -> Weibull:
    """Fits one shape to all classes, and shrinks each class's scale towards the common one.

    A class's few held-out captures are too small a sample for a fit of its own.

    Args:
        distances: Each class's held-out distances, possibly none.

    Returns:
        One distribution per class.
    """
    overall_median = np.median(np.concatenate(distances)) + _MIN_DISTANCE
    medians = [np.median(x) + _MIN_DISTANCE if len(x) else overall_median for x in distances]
    factors = (np.array(medians, np.float32) / np.float32(overall_median)) ** 0.25
    pooled = np.concatenate([x / factor for x, factor in zip(distances, factors, strict=True)])
    values = np.maximum(pooled, _MIN_DISTANCE)[None]
    shape, scale = jax.device_get(fit_weibull(values, values > 0))
    return Weibull(np.repeat(shape, len(factors)), scale * factors)


def _fit_row(values: Float[Array, " samples"], valid: Bool[Array, " samples"]) -> Weibull:
    valid &= values > 0
    count = jnp.maximum(valid.sum(), 1)
    largest = jnp.where(valid.any(), jnp.where(valid, values, 0).max(), 1e-30)
    ratios = jnp.where(valid, values, largest) / largest
    # log1p of an exact difference keeps the digits that distinguish a narrow tail's values.
    precise_logs = jnp.log1p((jnp.where(valid, values, largest) - largest) / largest)
    logs = jnp.where(ratios > 0.5, precise_logs, jnp.log(ratios))
    log_spread = jnp.maximum(-logs.sum() / count, 1 / MAX_SHAPE)
    logs = logs / log_spread

    def compute_powers(shape: Float[Array, ""]) -> Float[Array, " samples"]:
        return jnp.where(valid, jnp.exp(shape * logs), 0)

    def apply_newton_step(_: int, shape: Float[Array, ""]) -> Float[Array, ""]:
        # The likelihood peaks where mean + 1 = 1 / shape, which is never below a shape of 1.
        weights = compute_powers(shape) / jnp.maximum(compute_powers(shape).sum(), 1)
        mean = jnp.sum(weights * logs)
        variance = jnp.sum(weights * jnp.square(logs - mean))
        step = (mean + 1 - 1 / shape) / (variance + 1 / shape**2)
        return jnp.maximum(shape - step, 1)

    shape = jax.lax.fori_loop(0, _NEWTON_STEPS, apply_newton_step, jnp.ones((), logs.dtype))
    mean_power = jnp.maximum(compute_powers(shape).sum(), 1) / count
    shape = jnp.minimum(shape / log_spread, MAX_SHAPE)
    return Weibull(shape, largest * mean_power ** (1 / shape))
