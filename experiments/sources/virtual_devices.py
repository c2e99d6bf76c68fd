"""Virtual devices: real training frames, multiplied by simulated impairments."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Complex, Float, Int

from csi2q_jax.datasets.simulated import simulated_hardware
from csi2q_jax.phy.channel import draw_responses
from csi2q_jax.phy.covariances import IQ_IMBALANCE_PATTERN
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.phy.receiver import estimate_channel
from csi2q_jax.phy.transmitter import MARGIN, Hardware, transmit
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.grouping import encode_labels, group_indices

# Standard deviations of a subcarrier's relative gain: between units, and between captures.
_UNIT_DEVIATION_RANGE, _WHITE_DRIFT, _IQ_DRIFT = (0.002, 0.02), 0.001, 0.004
_MAX_MULTIPATH_AMPLITUDE = 0.3
_BATCH_SIZE = 128


class VirtualCaptures(NamedTuple):
    """Two captures per virtual device, from disjoint rows of one real device.

    Attributes:
        rows: Indices of the real rows.
        gains: The product of the device's response and of the capture's multipath and drift.
    """

    rows: Int[np.ndarray, "devices 2 length"]
    gains: Complex[np.ndarray, "devices 2 52"]


def draw_virtual_captures(
    labels: Int[np.ndarray, " rows"],
    capture_ids: Int[np.ndarray, " rows"],
    device_count: int,
    max_length: int,
    seed: int,
) -> VirtualCaptures:
    """Draws virtual devices. Hundreds share each real device, so they are hard to separate.

    Args:
        labels: Class index of each real row.
        capture_ids: The capture of each real row. A device's only capture is split into halves.
        device_count: Number of virtual devices.
        max_length: Maximum number of rows per virtual capture. A short real capture is repeated.
        seed: Seed of all draws.

    Returns:
        The captures.
    """
    rng, segments = np.random.default_rng(seed), []
    for rows in (rows for rows in group_indices(labels) if len(rows) > 1):
        captures = [rows[x] for x in group_indices(encode_labels(capture_ids[rows]))]
        segments.append(captures if len(captures) > 1 else np.array_split(rows, 2))
    length = min(max_length, int(np.median([len(x) for group in segments for x in group])))

    def draw_window(segment: np.ndarray) -> np.ndarray:
        return np.resize(segment[rng.integers(max(len(segment) - length, 0) + 1) :], length)

    def draw_gaussian(*shape: int) -> np.ndarray:
        return rng.standard_normal((device_count, *shape, 2)) @ np.array([1, 1j]) / 2**0.5

    windows = [
        [draw_window(group[index]) for index in rng.choice(len(group), 2, replace=False)]
        for group in (segments[device % len(segments)] for device in range(device_count))
    ]
    responses = map_rows(_compute_responses, simulated_hardware(seed, device_count, "auxiliary"))
    # The scale spans units of one model, near 0, and different models, near 1.
    deviations = rng.random((device_count, 1)) ** 2 * (responses / responses.mean(0) - 1)
    unit_deviations = np.exp(rng.uniform(*np.log(_UNIT_DEVIATION_RANGE), (device_count, 1)))
    deviations += unit_deviations * draw_gaussian(SUBCARRIER_COUNT)
    multipath = jax.jit(draw_responses, static_argnums=1)(jax.random.key(seed), 2 * device_count)
    amplitudes = rng.uniform(0, _MAX_MULTIPATH_AMPLITUDE, (device_count, 2, 1))
    channels = 1 + amplitudes * np.reshape(multipath, (device_count, 2, -1))
    drift = _WHITE_DRIFT * draw_gaussian(2, SUBCARRIER_COUNT)
    drift += _IQ_DRIFT * draw_gaussian(2, 1) * IQ_IMBALANCE_PATTERN
    gains = (1 + deviations[:, None] + drift) * channels
    return VirtualCaptures(np.array(windows), gains.astype(np.complex64))


def map_virtual_captures(
    function: Callable[[Complex[Array, "batch 52"]], Float[Array, "batch width"]],
    samples: Complex[np.ndarray, "rows 52"],
    captures: VirtualCaptures,
) -> Float[np.ndarray, "devices 2 length width"]:
    """Applies a front end to every row of the virtual captures.

    Args:
        function: Maps CSI to features. It is compiled.
        samples: The real rows that `captures.rows` indexes.
        captures: The result of `draw_virtual_captures`.

    Returns:
        The features.
    """
    compiled = jax.jit(function)

    def map_batch(batch: VirtualCaptures) -> np.ndarray:
        csi = samples[batch.rows] * batch.gains[:, :, None]
        return np.reshape(compiled(csi.reshape(-1, SUBCARRIER_COUNT)), (*batch.rows.shape, -1))

    return map_rows(map_batch, captures, batch_size=32)


def minimize_loss[Params](
    loss_fn: Callable[[Params, Any], Float[Array, ""]],
    params: Params,
    examples: Any,
    step_count: int,
    learning_rate: float,
    seed: int,
) -> Params:
    """Runs Adam with cosine decay on random batches.

    Args:
        loss_fn: A pure function of the parameters and a batch.
        params: The initial parameters.
        examples: A tree of arrays with one row per example.
        step_count: Number of steps.
        learning_rate: Initial value of the schedule.
        seed: Seed of the batches.

    Returns:
        The final parameters, as NumPy arrays.
    """
    optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, max(step_count, 1)))

    @jax.jit
    def update_params(params: Any, state: Any, batch: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(jax.grad(loss_fn)(params, batch), state)
        return optax.apply_updates(params, updates), state

    rng, state = np.random.default_rng(seed), jax.jit(optimizer.init)(params)
    row_count = len(jax.tree.leaves(examples)[0])
    for _ in range(step_count):
        batch = take_rows(examples, rng.choice(row_count, min(_BATCH_SIZE, row_count), False))
        params, state = update_params(params, state, batch)
    return jax.device_get(params)


def compute_matching_loss(logits: Float[Array, "devices devices"]) -> Float[Array, ""]:
    """Returns the mean cross-entropy of `logits`, in which each row's class is its own index."""
    return -jnp.diagonal(jax.nn.log_softmax(logits)).mean()


@jax.jit
@jax.vmap
def _compute_responses(hardware: Hardware) -> Complex[Array, " 52"]:
    """Returns a transmitter's CSI without a channel or noise."""
    return estimate_channel(jnp.fft.ifft(transmit(hardware))[MARGIN:-MARGIN], backoff=0)
