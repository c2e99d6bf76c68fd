"""The pure functions from frames with all their antennas to features and decisions."""

import functools

import jax
import jax.numpy as jnp
from flax.errors import FlaxError
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.errors import InputError
from csi2q_jax.models.architecture import FINGERPRINT, Architecture
from csi2q_jax.models.network import Variables, forward
from csi2q_jax.openset.decision import Decision, OpenSetState, decide
from csi2q_jax.openset.scorer import (
    UNUSABLE_FRAME_WEIGHT,
    FrameFeatures,
    Scorer,
    SufficientStatistics,
    compute_frame_statistics,
)
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.utils.kernels import (
    compute_power,
    compute_rms,
    compute_safe_rsqrt,
    multiply_conjugate,
    sanitize_samples,
    scale_complex,
)

# Of the phase steps between subcarriers. One row of white noise in 4,000 exceeds it.
_MIN_RESULTANT_LENGTH = 0.4


@functools.partial(jax.jit, static_argnums=(0, 1))
def extract_features(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    samples: Complex[Array, "frames antennas width"],
) -> FrameFeatures:
    """Applies the network to every antenna, and weights the antennas by amplitude.

    Args:
        architecture: The network's components and sizes.
        scorer: Selects the front end outputs to keep.
        weights: The network's Flax variables.
        samples: A batch of frames. An absent antenna is all zeros.

    Returns:
        The features of each frame.

    Raises:
        InputError: `weights` do not match the modules, as after a change to a plugin's code.
    """
    frame_count, antenna_count, width = samples.shape
    rows = samples.reshape(-1, width)
    try:
        outputs = forward(architecture, weights, rows)
    except FlaxError as error:
        raise InputError(
            f"The model's weights do not match its extractor: {error} Use the version of the "
            "plugin that the model was trained with."
        ) from None
    amplitudes = compute_rms(rows).reshape(frame_count, antenna_count)
    usable = outputs.usable.reshape(frame_count, antenna_count) & (amplitudes > 0)
    amplitudes = jnp.where(usable | ~usable.any(-1, keepdims=True), amplitudes, 0)
    total = amplitudes.sum(-1, keepdims=True)
    antenna_weights = amplitudes / jnp.where(total > 0, total, 1)
    may_pass_noise = width == SUBCARRIER_COUNT and FINGERPRINT not in architecture.branches

    def split_antennas(values: Array) -> Array:
        # A plugin's front end may give NaN for an absent antenna.
        values = values.reshape(frame_count, antenna_count, -1)
        return jnp.where(antenna_weights[..., None] > 0, values, 0)

    return FrameFeatures(
        logits=(antenna_weights[..., None] * split_antennas(outputs.logits)).sum(1),
        embedding=split_antennas(outputs.embedding),
        inputs={
            k: split_antennas(v) for k, v in outputs.inputs.items() if k in scorer.branch_inputs
        },
        antenna_weights=antenna_weights,
        frame_weights=jnp.where(usable.any(-1), 1, UNUSABLE_FRAME_WEIGHT * (total[:, 0] > 0)),
        is_noise=_is_white_noise(samples) if may_pass_noise else None,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_sample_statistics(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    open_set: OpenSetState,
    samples: Complex[Array, "frames antennas width"],
) -> SufficientStatistics:
    """Computes each frame's statistics in one dispatch. The arguments are `decide_frames`'s."""
    features = extract_features(architecture, scorer, weights, samples)
    return compute_frame_statistics(scorer, open_set.scorer, features)


@functools.partial(jax.jit, static_argnums=(0, 1))
def compute_sample_activations(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    open_set: OpenSetState,
    samples: Complex[Array, "frames antennas width"],
) -> Float[Array, "frames *shape"]:
    """Computes the vectors that the scorer compares. The arguments are `decide_frames`'s."""
    features = extract_features(architecture, scorer, weights, samples)
    return scorer.compute_activations(open_set.scorer, features)


@functools.partial(jax.jit, static_argnums=(0, 1))
def decide_frames(
    architecture: Architecture,
    scorer: Scorer,
    weights: Variables,
    open_set: OpenSetState,
    samples: Complex[Array, "frames antennas width"],
) -> Decision:
    """Identifies single frames in one dispatch.

    Args:
        architecture: The network's components and sizes.
        scorer: The open-set scorer.
        weights: The network's Flax variables.
        open_set: The scorer's state and the thresholds.
        samples: A batch of frames.

    Returns:
        The decision on each frame.
    """
    statistics = compute_sample_statistics(architecture, scorer, weights, open_set, samples)
    return decide(scorer, open_set, statistics)


@functools.partial(jax.jit, static_argnums=(0, 3))
def compute_window_statistics(
    scorer: Scorer, open_set: OpenSetState, features: FrameFeatures, window: int
) -> SufficientStatistics:
    """Sums the statistics of consecutive frames, as `pool_windows` does on the host.

    Args:
        scorer: The open-set scorer.
        open_set: Its state and the thresholds.
        features: The frames of one transmitter.
        window: Frames per window. The last window may be shorter.

    Returns:
        One row per window.
    """

    def sum_windows(rows: Array) -> Array:
        length = min(window, len(rows))
        padding = [(0, -len(rows) % length)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding).reshape(-1, length, *rows.shape[1:]).sum(1)

    return jax.tree.map(sum_windows, compute_frame_statistics(scorer, open_set.scorer, features))


@functools.partial(jax.jit, static_argnums=0)
def score_best_matches(
    scorer: Scorer, open_set: OpenSetState, statistics: SufficientStatistics
) -> Float[Array, " rows"]:
    """Returns each window's claim score for its best match, which does not saturate."""
    best_matches = scorer.compute_scores(open_set.scorer, statistics).class_scores.argmax(-1)
    return scorer.compute_claim_scores(open_set.scorer, statistics, best_matches)


def _is_white_noise(csi: Complex[Array, "frames antennas 52"]) -> Bool[Array, " frames"]:
    """Only the fingerprint front end masks noise, and other scorers match it to a device."""
    csi, _ = sanitize_samples(csi)
    phasors = scale_complex(csi, compute_safe_rsqrt(compute_power(csi)))
    mean_step = multiply_conjugate(phasors[..., 1:], phasors[..., :-1]).mean(-1)
    return jnp.all(compute_power(mean_step) < _MIN_RESULTANT_LENGTH**2, axis=1)
