"""The paper's front end: the CSI²Q transform."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.features.front_end import FrontEnd, State
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SUBCARRIER_COUNT
from csi2q_jax.phy.transform import (
    TransformParams,
    correct_phase,
    mitigate_channel,
    synthesize_components,
)
from csi2q_jax.registry import register_front_end
from csi2q_jax.utils.kernels import interleave_components, sanitize_samples

_JITTER_FIELDS = ("unwrapping", "jitter", "jitter_softness")


@dataclasses.dataclass(frozen=True)
class PreambleFrontEnd(FrontEnd):
    """Gives a preamble at unit mean power, as `[batch, 320, 2]` real and imaginary components.

    CSI is transformed. Time-domain samples are only normalized and zero-padded.

    Attributes:
        transform: Fields of `TransformParams` that replace the paper's values.
        trainable: Whether the state holds the transform's parameters, for the optimizer to update.
    """

    transform: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    trainable: bool = False

    def get_params(self, state: State) -> TransformParams:
        """Returns the transform's parameters, with those in `state` taking precedence."""
        return TransformParams(**{**self.transform, **state})

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        if not self.trainable or samples.shape[-1] != SUBCARRIER_COUNT:
            return {}
        params = self.get_params({})
        state = {name: np.array(value, np.float32) for name, value in params._asdict().items()}
        state["tone_weights"] = state["tone_weights"] * np.ones(SUBCARRIER_COUNT, np.float32)
        # Jitter correction drops frames at any strength but 0, so it is trained only if it is on.
        return {k: v for k, v in state.items() if params.jitter or k not in _JITTER_FIELDS}

    def apply(
        self, state: State, samples: Complex[Array, "batch width"]
    ) -> tuple[Float[Array, "batch 320 2"], Bool[Array, " batch"]]:
        if samples.shape[-1] == SUBCARRIER_COUNT:
            params = self.get_params(state)
            csi, usable = correct_phase(samples, params)
            components = synthesize_components(mitigate_channel(csi, params), params)
        else:
            preamble, usable = sanitize_samples(samples)
            padding = (0, 0), (0, PREAMBLE_LENGTH - samples.shape[-1])
            components = interleave_components(jnp.pad(preamble, padding))
        return components.reshape(-1, PREAMBLE_LENGTH, 2), usable


register_front_end("preamble", PreambleFrontEnd)
