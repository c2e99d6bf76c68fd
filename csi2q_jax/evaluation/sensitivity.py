"""Gradients of a trained model's loss with respect to the transform's parameters and the CSI."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Complex, Float, Int

from csi2q_jax.datasets.frames import Frames, select_strongest_antenna
from csi2q_jax.errors import InputError
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.transform_params import Overrides, Params
from csi2q_jax.models.network import Variables
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.kernels import sanitize_samples


class Sensitivity(NamedTuple):
    """The magnitude of each frame's gradient, averaged over frames.

    Attributes:
        params: With respect to each parameter of the transform.
        csi: With respect to each subcarrier, at unit mean power.
    """

    params: Params
    csi: Float[np.ndarray, " 52"]


def transform_params(model: Fingerprinter) -> Params:
    """Gets a model's transform, fixed or learned.

    Args:
        model: A model of CSI.

    Returns:
        `Fingerprinter.transform_params`.

    Raises:
        InputError: The model has no transform with parameters.
    """
    return model.transform_params


def labelled_csi(
    model: Fingerprinter, frames: Frames
) -> tuple[Complex[np.ndarray, "frames 52"], Int[np.ndarray, " frames"]]:
    """Selects the frames of the devices that the network was trained on.

    Args:
        model: The trained model.
        frames: Labeled CSI.

    Returns:
        The strongest antenna of each such frame, and the index of its device's logit.

    Raises:
        InputError: The frames are not CSI, or none is from such a device.
    """
    if not frames.is_csi:
        raise InputError("These frames are preambles, which are not transformed. Give CSI.")
    logit_indices = dict(zip(model.devices, model.logit_indices, strict=True))
    labels = np.array([logit_indices.get(name, -1) for name in frames.device.tolist()], np.int32)
    if not (has_logit := labels >= 0).any():
        raise InputError("None of these frames is from a device that the model was trained on.")
    return select_strongest_antenna(frames.samples[has_logit])[:, 0], labels[has_logit]


def loss(
    model: Fingerprinter,
    params: Overrides,
    csi: Complex[Array, "frames 52"],
    labels: Int[Array, " frames"],
) -> Float[Array, ""]:
    """Computes the mean cross-entropy (Eq. 21). It is differentiable in `params` and `csi`.

    Args:
        model: The trained model.
        params: The transform's parameters, as from `transform_params`, or some of them by name.
        csi: One antenna per frame.
        labels: Logit indices, as from `labelled_csi`.

    Returns:
        The loss.

    Raises:
        InputError: `params` cannot have any effect on the loss.
    """
    if model.architecture.class_count == 1:
        raise InputError(
            "The network has one class, so its cross-entropy is always 0 and has no gradient. Use "
            "model.compute_claim_scores, or sensitivity with objective='claim_score'."
        )
    logits = model.compute_logits(csi, params=params)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.asarray(labels)).mean()


def sensitivity(
    model: Fingerprinter,
    csi: Complex[np.ndarray, "frames 52"],
    labels: Int[np.ndarray, " frames"],
    objective: Literal["loss", "claim_score"] = "loss",
) -> Sensitivity:
    """Averages the magnitudes of per-frame gradients, since the signed ones cancel after training.

    Args:
        model: The trained model.
        csi: One antenna per frame.
        labels: Logit indices, as from `labelled_csi`.
        objective: The network's cross-entropy, or each frame's claim score for its own device,
            which also depends on the open-set scorer and the fingerprint estimator.

    Returns:
        The mean magnitudes.

    Raises:
        InputError: `objective` is invalid, or the transform cannot have any effect on it.
    """
    if objective not in _OBJECTIVES:
        raise InputError(f"objective must be {' or '.join(_OBJECTIVES)}, got {objective!r}.")

    # With the weights as an argument, models of one architecture share a compilation cache entry.
    @jax.jit
    def compute_magnitudes(weights: Variables, params: Params, batch: tuple[Array, Array]) -> Any:
        traced_model, (csi, labels) = dataclasses.replace(model, weights=weights), batch
        compute_gradients = jax.grad(
            functools.partial(_OBJECTIVES[objective], traced_model), (0, 1)
        )
        frames = sanitize_samples(csi)[0]
        gradients = jax.vmap(compute_gradients, (None, 0, 0))(params, frames, labels[:, None])
        return jax.tree.map(jnp.abs, gradients)

    arguments = jax.device_put((model.weights, model.transform_params))
    magnitudes = map_rows(functools.partial(compute_magnitudes, *arguments), (csi, labels))
    return Sensitivity(*jax.tree.map(lambda leaf: leaf.mean(0), magnitudes))


def _compute_claim_score(model: Fingerprinter, params: Params, csi: Array, labels: Array) -> Array:
    claims = (labels[:, None] == np.array(model.logit_indices)[None]).argmax(-1)
    return model.compute_claim_scores(csi, claims, params=params).mean()


_OBJECTIVES: dict[str, Callable[..., Array]] = {"loss": loss, "claim_score": _compute_claim_score}
