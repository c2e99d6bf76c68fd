"""A simulated attacker's per-subcarrier transmit filter, and three ways to estimate it."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax import Fingerprinter
from csi2q_jax.captures.subcarriers import build_subcarrier_map
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.features.fingerprint import FingerprintFrontEnd
from csi2q_jax.features.residual import align_csi
from csi2q_jax.openset.plda import estimate_deviations
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT, SUBCARRIERS
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import encode_labels, group_indices, subsample_per_class
from csi2q_jax.utils.kernels import MATMUL_PRECISION

type Pair = tuple[str, str]
"""The names of an attacker and of its victim."""

type Filters = dict[Pair, Complex[np.ndarray, " measured"]]
"""The gain of each measured subcarrier, for each pair."""

_MAX_OBSERVED_FRAMES = 500
_MATCHING_ITERATIONS, _MATCHING_STEP_SIZE = 8, 0.7
_GRADIENT_STEPS, _LEARNING_RATE = 60, 3e-3


def build_interpolation_matrix(measured: Bool[np.ndarray, " 52"]) -> Float[np.ndarray, "_ 52"]:
    """Returns the readers' interpolation from the `measured` subcarriers to all 52.

    An attacker has no separate control over a subcarrier that the receiver does not measure.
    """
    matrix = np.eye(SUBCARRIER_COUNT, dtype=np.float32)[measured]
    mapping = build_subcarrier_map(SUBCARRIERS[measured])
    assert mapping is not None
    for stencil in mapping.stencils:
        for taps, weight in zip(stencil.taps, stencil.weights[:, 0].real, strict=True):
            np.fill_diagonal(matrix[taps, stencil.targets], weight)
    return matrix


def estimate_filters_by_mean_csi(frames: Frames, pairs: list[Pair]) -> Filters:
    """Divides the victim's mean CSI by the attacker's, which copies its channel too.

    Args:
        frames: The attacker's recordings of the victims and of itself.
        pairs: The filters to estimate.

    Returns:
        The filters.
    """

    def average_csi(device: str) -> Complex[np.ndarray, " measured"]:
        rows = frames.samples[frames.device == device].reshape(-1, SUBCARRIER_COUNT)
        rows = map_rows(jax.jit(align_csi), rows)
        # Each frame has a common phase of its own, which the steps between subcarriers lack.
        steps = np.angle(np.sum(rows[:, 1:] * rows[:, :-1].conj(), 0))
        phases = np.cumulative_sum(steps, include_initial=True)
        return (np.sqrt(np.mean(np.abs(rows) ** 2, 0)) * np.exp(1j * phases))[frames.measured]

    means = {device: average_csi(device) for device in frames.names}
    return {(attacker, victim): means[victim] / means[attacker] for attacker, victim in pairs}


def estimate_filters_by_fingerprint(frames: Frames, pairs: list[Pair]) -> Filters:
    """Matches the attacker's fingerprint to the victim's, and ignores the channel.

    The attacker knows the published estimator, and fits its own channel model to its recordings.

    Args:
        frames: The attacker's recordings of the victims and of itself.
        pairs: The filters to estimate.

    Returns:
        The filters.
    """
    frames = frames[subsample_per_class(encode_labels(frames.device), _MAX_OBSERVED_FRAMES)]
    frame_indices, antenna_indices = np.nonzero(np.abs(frames.samples).sum(-1) > 0)
    rows, devices = frames.samples[frame_indices, antenna_indices], frames.device[frame_indices]
    front_end = FingerprintFrontEnd()
    state = front_end.fit(rows, encode_labels(devices), encode_streams(frames)[frame_indices])
    apply_front_end = functools.partial(jax.jit(front_end.apply), jax.device_put(state))
    matrix = build_interpolation_matrix(frames.measured)

    def estimate_deviation(csi: Complex[np.ndarray, "rows 52"]) -> Complex[np.ndarray, " measured"]:
        features, _ = map_rows(apply_front_end, csi.astype(np.complex64))
        real, imaginary = np.split(estimate_deviations(features.sum(0)[None])[0][0], 2)
        return (real + 1j * imaginary)[frames.measured]

    filters = {}
    for attacker, victim in pairs:
        target, attacker_rows = (
            estimate_deviation(rows[devices == victim]),
            rows[devices == attacker],
        )
        gains = np.ones(len(matrix), complex)
        # The estimator uses only the diagonal of the Fisher information, so one step is inexact.
        for _ in range(_MATCHING_ITERATIONS):
            deviation = estimate_deviation(attacker_rows * (gains @ matrix)[None])
            gains *= 1 + _MATCHING_STEP_SIZE * (target - deviation)
        filters[attacker, victim] = gains
    return filters


def estimate_filters_by_gradient(
    models: list[Fingerprinter], frames: Frames, pairs: list[Pair], window: int
) -> list[Filters]:
    """Minimizes the victim's claim score with Adam, without any recording of the victim.

    Args:
        models: The models to attack, which differ only in their arrays.
        frames: The attacker's recordings of itself.
        pairs: The filters to estimate.
        window: Frames per step, which are drawn from one capture.

    Returns:
        The filters for each model.
    """
    rng, matrix = np.random.default_rng(0), build_interpolation_matrix(frames.measured)
    optimize = jax.jit(functools.partial(_optimize_filter, models[0], matrix))

    def draw_windows(attacker: str) -> Complex[Array, "steps window antennas 52"]:
        recordings = frames[frames.device == attacker]
        streams = group_indices(encode_streams(recordings))
        rows = [rng.choice(streams[step % len(streams)], window) for step in range(_GRADIENT_STEPS)]
        return jnp.asarray(recordings.samples[np.array(rows)])

    windows = {attacker: draw_windows(attacker) for attacker in dict(pairs)}

    def attack_model(model: Fingerprinter) -> Filters:
        arrays = jax.device_put({"weights": model.weights, "open_set": model.open_set})
        return {
            (attacker, victim): np.asarray(
                optimize(arrays, windows[attacker], model.devices.index(victim))
            )
            for attacker, victim in pairs
        }

    return [*map(attack_model, models)]


def _optimize_filter(
    model: Fingerprinter,
    matrix: Float[np.ndarray, "measured 52"],
    arrays: Mapping[str, object],
    windows: Complex[Array, "steps window antennas 52"],
    victim_index: int,
) -> Complex[Array, " measured"]:
    model = dataclasses.replace(model, **arrays)
    optimizer = optax.adam(optax.cosine_decay_schedule(_LEARNING_RATE, len(windows)))

    def compute_score(components: Float[Array, "2 measured"], csi: Array) -> Array:
        gains = jax.lax.complex(*jnp.matmul(components, matrix, precision=MATMUL_PRECISION))
        return model.compute_claim_scores(csi * gains[None, None], victim_index, len(csi))[0]

    def apply_step(carry: tuple[Array, optax.OptState], csi: Array) -> tuple[tuple, None]:
        components, state = carry
        updates, state = optimizer.update(jax.grad(compute_score)(components, csi), state)
        return (components + updates, state), None

    identity = jnp.stack([jnp.ones(len(matrix)), jnp.zeros(len(matrix))])
    (components, _), _ = jax.lax.scan(apply_step, (identity, optimizer.init(identity)), windows)
    return jax.lax.complex(*components)
