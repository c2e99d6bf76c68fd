"""A trained model's own transform: reading, overriding and applying it."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Complex, Inexact

from csi2q_jax.errors import InputError
from csi2q_jax.features.fingerprint import FingerprintFrontEnd
from csi2q_jax.features.preamble import PreambleFrontEnd
from csi2q_jax.features.residual import ResidualFrontEnd
from csi2q_jax.features.residual_params import STATE_KEY, MissingStageError, ResidualParams
from csi2q_jax.models.architecture import PRIMARY, Architecture
from csi2q_jax.models.network import Variables, apply_front_end
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.phy.transform import TransformParams, is_constant, transform

type Params = TransformParams | ResidualParams
type Overrides = Params | Mapping[str, ArrayLike]
"""All parameters of a transform, or some of them by name."""

# Each of these parameters belongs to a stage, and has no effect while that stage's strength is 0.
_PARENT_STAGES = {
    "unwrapping": "jitter",
    "jitter_softness": "jitter",
    "stf_weight": "synthesis",
    "ltf_weight": "synthesis",
    "window": "synthesis",
}


def get_transform_params(architecture: Architecture, weights: Variables) -> Params:
    """Gets the transform that a network's extractor reads.

    Args:
        architecture: The network's components and sizes.
        weights: Its Flax variables, which hold the parameters of a learned transform.

    Returns:
        The parameters as arrays, with one weight per subcarrier.

    Raises:
        InputError: The network reads only front ends without such parameters.
    """
    params = _get_static_params(architecture, weights.get("front_ends", {}).get(PRIMARY, {}))
    tone_weights = jnp.broadcast_to(jnp.asarray(params.tone_weights), (SUBCARRIER_COUNT,))
    values = params._replace(tone_weights=tone_weights)
    return type(params)(*(jnp.asarray(value, float) for value in values))


def override_transform(
    architecture: Architecture, weights: Variables, overrides: Overrides
) -> Variables:
    """Replaces parameters of a network's transform. The function is pure.

    Args:
        architecture: The network's components and sizes.
        weights: Its Flax variables, which are not modified.
        overrides: The new values. Names refer to the result of `get_transform_params`.

    Returns:
        Variables with the new values in the state of each front end that uses them.

    Raises:
        InputError: A parameter does not exist, or cannot have any effect on this network.
    """
    states = weights.get("front_ends", {})
    if isinstance(overrides, Mapping):
        values = dict(overrides)
        params = _get_static_params(architecture, states.get(PRIMARY, {}))
        _require_effect(params, values)
    else:
        values, params = overrides._asdict(), overrides
    if (shape := jnp.asarray(values.get("tone_weights", 1)).shape) not in ((), (SUBCARRIER_COUNT,)):
        raise InputError(f"tone_weights must be a scalar or 52 numbers, got the shape {shape}.")
    if isinstance(params, TransformParams):
        if not _get_preamble_front_end(architecture):
            raise MissingStageError("TransformParams")
        return weights | {"front_ends": states | {PRIMARY: states.get(PRIMARY, {}) | values}}
    if not _list_residual_branches(architecture):
        raise InputError(
            "ResidualParams cannot have any effect, since this model has no residual features. "
            "Use model.transform_params, or train with a model.residual_width above 0."
        )
    names = _list_branches(architecture, ResidualFrontEnd, FingerprintFrontEnd)
    return weights | {"front_ends": states | {x: states[x] | {STATE_KEY: values} for x in names}}


@functools.partial(jax.jit, static_argnums=0)
def apply_transform(
    architecture: Architecture, weights: Variables, csi: Complex[Array, "frames antennas 52"]
) -> tuple[Inexact[Array, "frames antennas _"], Bool[Array, "frames antennas"]]:
    """Applies the transform of `get_transform_params`.

    Args:
        architecture: The network's components and sizes.
        weights: Its Flax variables.
        csi: A batch of frames.

    Returns:
        The complex preambles or the whitened residual features, and the transform's mask.
    """
    params = get_transform_params(architecture, weights)
    if isinstance(params, TransformParams):
        return transform(csi, params)
    name, rows = _list_residual_branches(architecture)[0], csi.reshape(-1, SUBCARRIER_COUNT)
    front_end, state = architecture.branches[name].front_end, weights["front_ends"][name]
    features, usable = apply_front_end(front_end, state, rows)
    return features.reshape(*csi.shape[:-1], -1), usable.reshape(csi.shape[:-1])


def _list_residual_branches(architecture: Architecture) -> list[str]:
    names = _list_branches(architecture, ResidualFrontEnd)
    return [name for name in names if architecture.branches[name].extractor]


def _list_branches(architecture: Architecture, *front_end_types: type) -> list[str]:
    branches = architecture.branches.items()
    return [name for name, branch in branches if isinstance(branch.front_end(), front_end_types)]


def _get_preamble_front_end(architecture: Architecture) -> PreambleFrontEnd | None:
    component, extractor = architecture.branches[PRIMARY]
    front_end = component()
    return front_end if extractor and isinstance(front_end, PreambleFrontEnd) else None


def _get_static_params(architecture: Architecture, primary_state: Variables) -> Params:
    """Fixed parameters stay Python numbers, so they can be examined during tracing."""
    if front_end := _get_preamble_front_end(architecture):
        return front_end.get_params(primary_state)
    if _list_residual_branches(architecture):
        return ResidualParams()
    raise InputError(
        f"The model's front end is {architecture.branches[PRIMARY].front_end.name!r}, which has no "
        "transform parameters. Differentiate its state in model.weights['front_ends'] instead."
    )


def _require_effect(params: Params, values: Mapping[str, ArrayLike]) -> None:
    for name in values:
        if name not in params._fields and name not in TransformParams._fields:
            raise InputError(
                f"The model's transform has no parameter {name!r}. Choose from "
                f"{', '.join(params._fields)}."
            )
    params = params._replace(**values)
    for name, stage in _PARENT_STAGES.items():
        if name in values and is_constant(getattr(params, stage), 0):
            raise InputError(
                f"{name} cannot have any effect while {stage} is 0. Set {stage} in params too."
            )
