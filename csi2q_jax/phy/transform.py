"""The CSI²Q transform (Eq. 4-18): channel interference mitigation, then preamble synthesis."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex, Float, Inexact

from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SUBCARRIER_COUNT, SUBCARRIERS
from csi2q_jax.phy.preamble import (
    DISTINCT_SAMPLES,
    REPEAT_COUNTS,
    build_synthesis_matrix,
    repeat_symbols,
)
from csi2q_jax.utils.kernels import (
    broadcast_last_axis,
    compute_phase,
    compute_phasor,
    compute_power,
    compute_safe_rsqrt,
    interleave_components,
    map_components,
    materialize,
    multiply_as_real,
    multiply_conjugate,
    sanitize_samples,
    scale_complex,
)

MAX_JITTERS = 5
# Integer-valued subcarriers often have equal phases, and rounding must not give that step a sign.
MIN_PHASE_STEP = 1e-5
# A subcarrier this far below the frame's mean power (-100 dB) counts as zero.
_POWER_FLOOR = 1e-10
# Selects every pair of neighboring subcarriers except the one across DC.
_IS_ADJACENT = np.float32(np.diff(SUBCARRIERS) == 1)
HELD_SUBCARRIERS = np.arange(PREAMBLE_LENGTH) * SUBCARRIER_COUNT // PREAMBLE_LENGTH
"""The subcarrier that each sample holds without synthesis, so that no shape changes."""
_ZERO_ORDER_HOLD = np.float32(np.arange(SUBCARRIER_COUNT)[:, None] == HELD_SUBCARRIERS)


class TransformParams(NamedTuple):
    """The continuous parameters of the transform. The defaults give the paper's transform.

    A stage's strength is 1 for on and 0 for off, and every field has a gradient.

    Attributes:
        unwrapping: Strength of phase unwrapping.
        jitter: Strength of jitter correction. Any value but 0 also flags unusable frames.
        jitter_softness: Transition width of jitter detection in radians; 0 is the paper's rule.
        division: Strength of cyclic shift division.
        derotation: Strength of the removal of the timing offset, which survives division.
        clipping: Limits the magnitude of each ratio to `1 / clipping`.
        tone_weights: A scalar, or one weight per subcarrier, applied after division.
        synthesis: Strength of preamble synthesis.
        stf_weight: Weight of the L-STF.
        ltf_weight: Weight of the L-LTF.
        window: Strength of the window at the field boundaries.
    """

    unwrapping: ArrayLike = 1.0
    jitter: ArrayLike = 1.0
    jitter_softness: ArrayLike = 0.0
    division: ArrayLike = 1.0
    derotation: ArrayLike = 0.0
    clipping: ArrayLike = 0.0
    tone_weights: ArrayLike = 1.0
    synthesis: ArrayLike = 1.0
    stf_weight: ArrayLike = 1.0
    ltf_weight: ArrayLike = 1.0
    window: ArrayLike = 1.0


@jax.jit
def transform(
    csi: Complex[ArrayLike, "*batch 52"], params: TransformParams | None = None
) -> tuple[Complex[Array, "*batch 320"], Bool[Array, "*batch"]]:
    """Transforms CSI into a legacy preamble with less channel interference.

    The function is pure, so it works under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        csi: CSI on subcarriers -26..-1, 1..26.
        params: The strengths of the stages; the paper's by default.

    Returns:
        The preamble at unit mean power, and a `usable` flag. The flag is false for a frame that
        has more than five jitters, is all zeros or is not finite.

    Raises:
        ValueError: The last axis of `csi` does not have 52 entries.
    """
    csi = jnp.asarray(csi) + 0j
    if csi.shape[-1:] != (SUBCARRIER_COUNT,):
        raise ValueError(f"csi must have 52 subcarriers on its last axis, got shape {csi.shape}.")
    params = TransformParams() if params is None else params
    corrected, usable = correct_phase(csi, params)
    return synthesize_components(mitigate_channel(corrected, params), params, _to_complex), usable


def correct_phase(
    csi: Complex[Array, "*batch 52"], params: TransformParams
) -> tuple[Complex[Array, "*batch 52"], Bool[Array, "*batch"]]:
    """Applies the stages before division: normalization, jitter correction and timing removal.

    Args:
        csi: CSI of any magnitude.
        params: The strengths of the stages.

    Returns:
        The corrected CSI at unit mean power, and whether each frame is usable.
    """
    csi, usable = sanitize_samples(csi)
    if not is_constant(params.jitter, 0):
        csi, has_few_jitters = correct_jitter(
            materialize(csi), params.jitter, params.jitter_softness, params.unwrapping
        )
        usable &= has_few_jitters | jnp.equal(params.jitter, 0)
    if not is_constant(params.derotation, 0):
        csi = remove_timing_offset(csi, params.derotation)
    return csi, usable


def mitigate_channel(
    csi: Complex[Array, "*batch 52"], params: TransformParams
) -> Complex[Array, "*batch 52"]:
    """Applies division, clipping and the subcarrier weights.

    Args:
        csi: The output of `correct_phase`.
        params: The strengths of the stages.

    Returns:
        The weighted ratios of neighboring subcarriers.
    """
    ratios = divide_neighbors(csi)
    if not is_constant(params.clipping, 0):
        ratios = clip_ratios(ratios, params.clipping)
    if not is_constant(params.division, 1):
        ratios = scale_complex(ratios, params.division) + scale_complex(csi, 1 - params.division)
    return scale_complex(ratios, broadcast_last_axis(params.tone_weights, ratios))


def synthesize_components(
    ratios: Complex[Array, "*batch 52"],
    params: TransformParams,
    convert: Callable[[Array], Array] = lambda components: components,
) -> Inexact[Array, "*batch _"]:
    """Synthesizes the preamble at unit mean power.

    Args:
        ratios: The output of `mitigate_channel`.
        params: The strengths of the stages.
        convert: Is applied to the interleaved components of the distinct samples, before they
            are repeated.

    Returns:
        By default, the 640 interleaved real and imaginary components.
    """
    matrix = build_synthesis_matrix(params.stf_weight, params.ltf_weight, params.window)
    if is_periodic := is_constant(params.synthesis, 1):
        matrix, repeat_counts = matrix[:, DISTINCT_SAMPLES], REPEAT_COUNTS
    else:
        matrix = params.synthesis * matrix + (1 - params.synthesis) * _ZERO_ORDER_HOLD
        repeat_counts = np.ones(PREAMBLE_LENGTH, int)
    # With each sample weighted by its fraction of the preamble, a plain sum gives the mean power.
    weights = np.sqrt(repeat_counts / PREAMBLE_LENGTH, dtype=np.float32)
    components = multiply_as_real(ratios, matrix * weights[None], interleave_components)
    scale = compute_safe_rsqrt(jnp.square(components).sum(-1, keepdims=True))
    samples = convert(components * scale * broadcast_last_axis(1 / weights.repeat(2), components))
    return repeat_symbols(samples) if is_periodic else samples


def compute_phase_steps(
    csi: Complex[Array, "*batch 52"], unwrapping: ArrayLike = 1.0
) -> Float[Array, "*batch 51"]:
    """Computes the phase difference from each subcarrier to the next.

    Args:
        csi: CSI of moderate magnitude.
        unwrapping: At 1, each difference lies within ±π.

    Returns:
        The differences in radians.
    """
    unwrapped = compute_phase(_correlate_neighbors(csi))
    if is_constant(unwrapping, 1):
        return unwrapped
    return unwrapped + (1 - unwrapping) * (jnp.diff(compute_phase(csi)) - unwrapped)


def unwrap_phase(csi: Complex[Array, "*batch 52"]) -> Float[Array, "*batch 52"]:
    """Unwraps the phase across subcarriers.

    Args:
        csi: CSI of moderate magnitude.

    Returns:
        The phase in radians, without jumps of 2π.
    """
    steps = jnp.concatenate([compute_phase(csi[..., :1]), compute_phase_steps(csi)], -1)
    return jnp.cumsum(steps, -1)


def correct_jitter(
    csi: Complex[Array, "*batch 52"],
    strength: ArrayLike = 1.0,
    softness: ArrayLike = 0.0,
    unwrapping: ArrayLike = 1.0,
) -> tuple[Complex[Array, "*batch 52"], Bool[Array, "*batch"]]:
    """Corrects each subcarrier whose phase step has the opposite sign to both neighboring steps.

    Such a subcarrier takes the mean phase of its neighbors, and keeps its amplitude.

    Args:
        csi: CSI of moderate magnitude.
        strength: Fraction of the correction to apply.
        softness: Transition width of the detection in radians; 0 is a hard decision.
        unwrapping: Strength of phase unwrapping.

    Returns:
        The corrected CSI, and whether each frame has at most five jitters.
    """
    steps = materialize(compute_phase_steps(csi, unwrapping))
    step, next_step = steps[..., 1:-1], steps[..., 2:]
    signed = jnp.where(jnp.abs(steps) > MIN_PHASE_STEP, steps, 0)
    is_reversed = signed[..., 1:] * signed[..., :-1] < 0
    is_jitter = is_reversed[..., :-1] & is_reversed[..., 1:]
    weight = is_jitter.astype(step.dtype)
    if not is_constant(softness, 0):
        is_soft = jnp.not_equal(softness, 0)
        sign = jnp.tanh(steps / jnp.where(is_soft, jnp.abs(softness), 1))
        reversal = (1 - sign[..., 1:] * sign[..., :-1]) / 2
        weight = jnp.where(is_soft, reversal[..., :-1] * reversal[..., 1:], weight)
    angle = strength * weight * (next_step - step) / 2
    angle = jnp.pad(angle, [(0, 0)] * (csi.ndim - 1) + [(2, 1)])
    return materialize(_rotate_phase(csi, angle)), is_jitter.sum(-1) <= MAX_JITTERS


def remove_timing_offset(
    csi: Complex[Array, "*batch 52"], strength: ArrayLike = 1.0
) -> Complex[Array, "*batch 52"]:
    """Removes the phase slope that the receiver's timing offset adds across subcarriers.

    Args:
        csi: CSI of moderate magnitude.
        strength: Fraction of the slope to remove.

    Returns:
        CSI whose power-weighted mean phase step is zero at full strength.
    """
    is_adjacent = broadcast_last_axis(_IS_ADJACENT, csi)
    correlation = map_components(
        lambda x: jnp.sum(is_adjacent * x, -1, keepdims=True), _correlate_neighbors(csi)
    )
    subcarriers = broadcast_last_axis(np.float32(SUBCARRIERS), csi)
    return _rotate_phase(csi, -compute_phase(correlation) * strength * subcarriers)


def divide_neighbors(csi: Complex[Array, "*batch 52"]) -> Complex[Array, "*batch 52"]:
    """Applies cyclic shift division (Eq. 6, 7).

    Args:
        csi: CSI at unit mean power.

    Returns:
        Each subcarrier divided by the previous one, and the first by the second. Division by a
        zero subcarrier gives zero.
    """
    divisors = map_components(lambda x: jnp.concatenate([x[..., 1:2], x[..., :-1]], -1), csi)
    inverse_power = 1 / (compute_power(divisors) + _POWER_FLOOR)
    return scale_complex(multiply_conjugate(csi, divisors), inverse_power)


def clip_ratios(
    ratios: Complex[Array, "*batch 52"], clipping: ArrayLike
) -> Complex[Array, "*batch 52"]:
    """Limits magnitudes smoothly, so that one faded subcarrier cannot dominate a frame.

    Args:
        ratios: The output of `divide_neighbors`.
        clipping: The reciprocal of the largest magnitude; 0 is no limit.

    Returns:
        The ratios with their phases unchanged.
    """
    return scale_complex(ratios, jax.lax.rsqrt(1 + jnp.square(clipping) * compute_power(ratios)))


def is_constant(value: ArrayLike, constant: float) -> bool:
    """Whether a parameter is the Python number `constant`, for which its stage is the identity."""
    return isinstance(value, int | float) and value == constant


def _rotate_phase(csi: Complex[Array, "*batch 52"], angle: Float[Array, "*batch 52"]) -> Array:
    return multiply_conjugate(csi, compute_phasor(-angle))


def _correlate_neighbors(csi: Complex[Array, "*batch 52"]) -> Complex[Array, "*batch 51"]:
    return multiply_conjugate(
        map_components(lambda x: x[..., 1:], csi), map_components(lambda x: x[..., :-1], csi)
    )


def _to_complex(components: Float[Array, "*batch 2*width"]) -> Complex[Array, "*batch width"]:
    pairs = components.reshape(*components.shape[:-1], components.shape[-1] // 2, 2)
    return jax.lax.complex(pairs[..., 0], pairs[..., 1])
