"""The continuous parameters of the residual and the fingerprint front end, for ablations."""

from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from csi2q_jax.errors import InputError
from csi2q_jax.features.front_end import State
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.phy.transform import TransformParams

STATE_KEY = "residual_params"
"""The optional entry of a front end's state that holds fields of `ResidualParams`."""


class MissingStageError(InputError, AttributeError):
    """A field of `TransformParams` was requested from `ResidualParams`."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} cannot have any effect, since no extractor of this model reads the preamble "
            f"transform. Use one of {', '.join(ResidualParams._fields)}, or train with the paper "
            "preset or with model.extractor=tcn."
        )


class _Fields(NamedTuple):
    derotation: ArrayLike = 1.0
    tone_weights: ArrayLike = 1.0
    amplitude_weight: ArrayLike = 1.0
    phase_weight: ArrayLike = 1.0
    fine_weight: ArrayLike = 1.0
    medium_weight: ArrayLike = 1.0
    coarse_weight: ArrayLike = 1.0
    clipping: ArrayLike = 1.0


class ResidualParams(_Fields):
    """The transform of the default and fast presets, as a named tuple. 1 is on, and 0 is off.

    The first four fields apply to the whitened residual features and to the fingerprint estimator.
    The others apply to the residual features alone.

    Attributes:
        derotation: Strength of the removal of the timing offset.
        tone_weights: A scalar, or one weight per subcarrier, applied after whitening.
        amplitude_weight: Weight of the real components, which measure amplitude deviations.
        phase_weight: Weight of the imaginary components, which measure phase deviations.
        fine_weight: Weight of the residual at the lowest noise floor, which is whitened most.
        medium_weight: The same for the middle noise floor.
        coarse_weight: The same for the highest noise floor, which keeps the channel's shape.
        clipping: Strength of the soft clipping of the residual at the lowest noise floor.
    """

    __slots__ = ()

    def __getattr__(self, name: str) -> Any:
        if name in TransformParams._fields:
            raise MissingStageError(name)
        return object.__getattribute__(self, name)

    def _replace(self, **fields: Any) -> Self:
        for name in fields:
            getattr(self, name)
        return super()._replace(**fields)


def get_residual_params(state: State) -> ResidualParams:
    """Returns the parameters in a front end's `state`, with the defaults for those it lacks."""
    return ResidualParams(**state.get(STATE_KEY, {}))


def expand_component_weights(params: ResidualParams) -> list[Float[Array, " 52"]]:
    """Returns the weights of each subcarrier's real component, and those of its imaginary one."""
    weights = jnp.broadcast_to(jnp.asarray(params.tone_weights), (SUBCARRIER_COUNT,))
    return [weights * params.amplitude_weight, weights * params.phase_weight]
