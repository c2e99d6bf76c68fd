"""Distances between windows and classes under the PLDA model. Pure JAX."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from csi2q_jax.openset.plda import SUBSPACE_RANK, WIDTH, estimate_deviations
from csi2q_jax.openset.scorer import State
from csi2q_jax.utils.kernels import MATMUL_PRECISION, find_peak

_ECHO_COUNT = 2
# An echo is removed to the extent that its energy exceeds this multiple of a typical pattern's.
_ECHO_THRESHOLD = 10
# The penalty rises steeply at the drift limit. It is then compressed, as outliers set thresholds.
_DRIFT_EXPONENT, _DRIFT_COMPRESSION = 8, 0.4
_multiply = functools.partial(jnp.matmul, precision=MATMUL_PRECISION)


class Estimates(NamedTuple):
    """The fingerprints of windows, in the model's basis.

    Attributes:
        values: The estimates.
        precisions: The inverse variance of each value around its device's mean, at most 1.
    """

    values: Float[Array, "rows 104"]
    precisions: Float[Array, "rows 104"]


def project_windows(
    state: State, sums: Float[Array, "rows 156"], frame_count: Float[Array, " rows"]
) -> Estimates:
    """Estimates the fingerprint of each window.

    Args:
        state: The fingerprint scorer's state.
        sums: Sums of the fingerprint front end's output.
        frame_count: Length of each window. Noise is correlated between frames, so it falls more
            slowly than 1 / `frame_count`.

    Returns:
        The estimates.
    """
    deviations, information = estimate_deviations(sums)
    correlation = state["constants"]["noise_correlation"]
    noise_scale = (1 + correlation * (frame_count - 1)) / information
    precisions = 1 / (1 + state["noise_variances"][None] * noise_scale[:, None])
    return Estimates(_multiply(deviations, state["basis"]), precisions)


def compute_log_likelihoods(state: State, estimates: Estimates) -> Float[Array, "rows classes"]:
    """Scores every class, with an unknown overall scale of the variation.

    Args:
        state: The fingerprint scorer's state.
        estimates: The windows.

    Returns:
        Log-likelihoods, up to a constant per row.
    """
    distances, determinants = _compute_distances(state, estimates)
    return -WIDTH / 2 * jnp.log(distances) - jnp.log(determinants) / 2


def compute_mismatch(
    state: State, estimates: Estimates, classes: Int[Array, " rows"], remove_echoes: bool = True
) -> Float[Array, " rows"]:
    """Scores each window against one class.

    The squared distance d to the class is compared with the window's own energy and with its
    distance to the nearest other class, so a distinctive fingerprint may drift further than a faint
    one. Another unit of the same model shares most of that energy, so d has an absolute limit too.

    Args:
        state: The fingerprint scorer's state.
        estimates: The windows.
        classes: The class to compare each window with.
        remove_echoes: Whether to discount late paths, which takes most of the time.

    Returns:
        A score on a logarithmic scale, which is higher for a worse match.
    """
    constants, precisions = state["constants"], estimates.precisions
    correlate = functools.partial(_correlate, precisions)
    class_distances, _ = _compute_distances(state, estimates)
    is_other = jnp.arange(len(state["means"]))[None] != classes[:, None]
    if remove_echoes:
        template, errors, coefficients = fit_templates(state, estimates, classes)
        distances = correlate(errors, errors) + sum(c**2 for c in coefficients) + 1e-3
        values = template + errors
    else:
        distances, values = jnp.where(is_other, 0, class_distances).sum(-1), estimates.values
    energies = correlate(values, values) + 1e-3

    relative = jnp.log(distances / WIDTH) - constants["energy_exponent"] * jnp.log(energies / WIDTH)
    nearest = jnp.where(is_other, class_distances, jnp.inf).min(-1)
    relative += constants["cohort_weight"] * jnp.log(distances / jnp.minimum(nearest, energies))
    reliable_count = precisions.sum(-1)
    excess = jnp.maximum(distances - (WIDTH - reliable_count), 0)
    drift = excess / (reliable_count + constants["drift_prior_count"])
    log_ratio = jnp.log(drift / constants["drift_limit"] + 1e-6)
    penalty = jax.nn.softplus(_DRIFT_EXPONENT * log_ratio)
    return relative + jnp.log1p(_DRIFT_COMPRESSION * penalty) / _DRIFT_COMPRESSION


def fit_templates(
    state: State, estimates: Estimates, classes: Int[Array, " rows"]
) -> tuple[Float[Array, "rows 104"], Float[Array, "rows 104"], tuple[Array, Array]]:
    """Splits each window's estimate into one class's template and a residual.

    Args:
        state: The fingerprint scorer's state.
        estimates: The windows.
        classes: The class to compare each window with.

    Returns:
        The class mean, moved toward the window within the class's subspace; the residual without
        late paths; and the coefficients of that move.
    """
    values, precisions = estimates
    template, subspace = state["means"][classes], state["subspaces"][classes]
    directions = [subspace[:, index] for index in range(SUBSPACE_RANK)]
    correlate = functools.partial(_correlate, precisions)
    gram = [correlate(directions[i], directions[j]) for i, j in ((0, 0), (0, 1), (1, 1))]
    coefficients, _ = _solve_subspace(gram, [correlate(values - template, x) for x in directions])
    template += sum(c[:, None] * x for c, x in zip(coefficients, directions, strict=True))
    errors = _remove_echoes(values - template, precisions, state["echo_patterns"])
    return template, errors, coefficients


def _correlate(precisions: Array, a: Array, b: Array) -> Float[Array, " rows"]:
    return jnp.sum(a * b * precisions, -1)


def _compute_distances(
    state: State, estimates: Estimates
) -> tuple[Float[Array, "rows classes"], Float[Array, "rows classes"]]:
    """Returns the squared Mahalanobis distances, and the determinants that the subspaces add."""
    values, precisions = estimates
    means, (first, second) = state["means"], jnp.moveaxis(state["subspaces"], 1, 0)
    linear = _multiply(values * precisions, jnp.concatenate([means, first, second]).T)
    pairs = [means**2, means * first, means * second, first**2, first * second, second**2]
    quadratic = _multiply(precisions, jnp.concatenate(pairs).T)
    (x_m, x_1, x_2), (m_m, m_1, m_2, *gram) = jnp.split(linear, 3, -1), jnp.split(quadratic, 6, -1)
    projections = x_1 - m_1, x_2 - m_2
    coefficients, determinants = _solve_subspace(gram, projections)
    distances = jnp.sum(values**2 * precisions, -1, keepdims=True) - 2 * x_m + m_m
    distances -= sum(c * p for c, p in zip(coefficients, projections, strict=True))
    return jnp.maximum(distances, 1e-3), determinants


def _solve_subspace(
    gram: list[Array], projections: tuple[Array, ...] | list[Array]
) -> tuple[tuple[Array, Array], Array]:
    """Solves (I + G) c = p for a symmetric 2 x 2 matrix G, and returns c and the determinant."""
    a, b, d = 1 + gram[0], gram[1], 1 + gram[2]
    determinant, (p, q) = a * d - b**2, projections
    determinant = jnp.maximum(determinant, 1)
    return ((d * p - b * q) / determinant, (a * q - b * p) / determinant), determinant


def _remove_echoes(
    errors: Float[Array, "rows 104"],
    precisions: Float[Array, "rows 104"],
    patterns: Float[Array, "2 delays 104"],
) -> Float[Array, "rows 104"]:
    """Subtracts the strongest late paths by matching pursuit. A distant wall can cause one."""
    norms = _multiply(precisions, jnp.mean(patterns**2, 0).T) + 1e-12
    columns = patterns.reshape(-1, WIDTH).T
    for _ in range(_ECHO_COUNT):
        weighted = errors * precisions
        real, imaginary = jnp.split(_multiply(weighted, columns), 2, -1)
        energies = (real**2 + imaginary**2) / norms
        peaks = energies.max(-1, keepdims=True)
        delays = find_peak(energies, peaks)
        background = (jnp.sum(weighted * errors, -1, keepdims=True) - peaks) / (WIDTH / 2)
        gains = jnp.maximum(1 - _ECHO_THRESHOLD * jnp.maximum(background, 1) / (peaks + 1e-9), 0)
        for products, pattern in zip((real, imaginary), patterns, strict=True):
            amplitudes = jnp.take_along_axis(products / norms, delays[:, None], -1)
            errors -= gains * amplitudes * pattern[delays]
    return errors
