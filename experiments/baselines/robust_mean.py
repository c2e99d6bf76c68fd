"""An outlier-resistant mean from power sums, which are additive over frames.

CSI-RFF averages the values within one standard deviation of a window's mean, which needs a second
pass over the window. With deviations d from the mean, this module instead computes

    mean - E[|d|² d] E[|d|²] / E[|d|⁴].

The correction is zero for symmetric noise, and cancels the shift that a rare outlier causes.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.utils.kernels import compute_power


class PowerSums(NamedTuple):
    """The sums of 1, x, x², |x|², |x|² x and |x|⁴ over the values x of each subcarrier."""

    value_count: Float[Array, "rows 1"]
    value: Complex[Array, "rows 52"]
    square: Complex[Array, "rows 52"]
    power: Float[Array, "rows 52"]
    power_times_value: Complex[Array, "rows 52"]
    squared_power: Float[Array, "rows 52"]


def accumulate_power_sums(
    values: Complex[Array, "rows values 52"], mask: Bool[Array, "rows values"]
) -> PowerSums:
    """Sums the powers of each row's values.

    Args:
        values: Numbers near zero, which limits the cancellation in the central moments.
        mask: The values to include.

    Returns:
        The sums.
    """
    values = jnp.where(mask[..., None], values, 0)
    power = compute_power(values)
    terms = mask[..., None].astype(power.dtype), values, values**2, power, power * values, power**2
    return PowerSums(*(term.sum(1) for term in terms))


def compute_robust_mean(sums: PowerSums) -> Complex[Array, "rows 52"]:
    """Computes the mean, corrected by the third and fourth central moments.

    Args:
        sums: The sums over each window.

    Returns:
        A value within one standard deviation of the mean, or zero for an empty window.
    """
    count = jnp.where(sums.value_count > 0, sums.value_count, 1)
    _, mean, square, power, power_times_value, squared_power = (total / count for total in sums)
    conjugate, mean_power = jnp.conj(mean), compute_power(mean)
    variance = jnp.maximum(power - mean_power, 0)
    third = power_times_value - conjugate * square - 2 * mean * (power - mean_power)
    fourth = (
        squared_power
        - 4 * jnp.real(conjugate * power_times_value)
        + 2 * jnp.real(conjugate**2 * square)
        + mean_power * (4 * power - 3 * mean_power)
    )
    # Exact moments satisfy this bound, which limits the correction. Rounded ones may not.
    lower_bound = jnp.maximum(variance**2, jnp.abs(third) * jnp.sqrt(variance))
    return mean - third * (variance / jnp.maximum(fourth, lower_bound + 1e-30))
