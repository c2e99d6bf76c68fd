"""Dense layers on the residual features, pretrained to identify virtual devices."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.features.front_end import FrontEnd, State
from csi2q_jax.features.residual import ResidualFrontEnd
from csi2q_jax.models.extractors import DenseExtractor
from csi2q_jax.registry import register_extractor, register_front_end
from csi2q_jax.utils.kernels import normalize_length
from experiments.sources.virtual_devices import (
    compute_matching_loss,
    draw_virtual_captures,
    map_virtual_captures,
    minimize_loss,
)

_CAPTURE_LENGTH, _WINDOW_LENGTH, _EMBEDDING_SIZE = 16, 2, 64
_LEARNING_RATE, _COSINE_SCALE = 2e-3, 15.0


@dataclasses.dataclass(frozen=True)
class PretrainedFrontEnd(FrontEnd):
    """Gives the output of the layers. Its `fit` is the source phase, so it sees only training rows.

    Attributes:
        device_count: Number of virtual devices.
        step_count: Length of the source phase; 0 leaves the layers at their random initialization.
        seed: Seed of the source phase.
        width: Width of the layers.
        trainable: Whether the target phase fine-tunes the layers. Otherwise they are frozen.
    """

    device_count: int = 4000
    step_count: int = 1000
    seed: int = 0
    width: int = 256
    trainable: bool = False

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        front_end = ResidualFrontEnd()
        residual = front_end.fit(samples, labels, capture_ids)
        captures = draw_virtual_captures(
            labels, capture_ids, self.device_count, _CAPTURE_LENGTH, self.seed
        )
        features = map_virtual_captures(
            lambda csi: front_end.apply(residual, csi)[0], samples, captures
        )
        # A trainable state must be real-valued.
        residual["whitener"] = np.stack([residual["whitener"].real, residual["whitener"].imag])
        return {"residual": residual, "layers": self._train_layers(features)}

    def apply(
        self, state: State, samples: Complex[Array, "batch 52"]
    ) -> tuple[Float[Array, "batch width"], Bool[Array, " batch"]]:
        residual = jax.lax.stop_gradient(state["residual"])
        residual = residual | {"whitener": jax.lax.complex(*residual["whitener"])}
        features, usable = ResidualFrontEnd().apply(residual, samples)
        layers = DenseExtractor(self.width, parent=None)
        return layers.apply({"params": state["layers"]}, features), usable

    def _train_layers(self, features: Float[np.ndarray, "devices 2 length 312"]) -> State:
        """Trains the layers and a linear head to match short windows between two captures."""
        length = min(_WINDOW_LENGTH, features.shape[2])
        starts = range(0, features.shape[2] - length + 1, length)
        windows = np.concatenate([features[:, :, start : start + length] for start in starts])
        network = nn.Sequential([DenseExtractor(self.width), nn.Dense(_EMBEDDING_SIZE)])

        def loss_fn(params: State, batch: Array) -> Float[Array, ""]:
            embeddings = network.apply({"params": params}, batch.reshape(-1, batch.shape[-1]))
            embeddings = normalize_length(embeddings).reshape(*batch.shape[:-1], -1)
            first, second = normalize_length(embeddings.mean(2)).swapaxes(0, 1)
            return compute_matching_loss(_COSINE_SCALE * first @ second.T)

        params = jax.jit(network.init)(jax.random.key(self.seed), features[0, 0])["params"]
        params = minimize_loss(loss_fn, params, windows, self.step_count, _LEARNING_RATE, self.seed)
        return params["layers_0"]


class IdentityExtractor(nn.Module):
    """Passes the front end's output to the classifier."""

    def __call__(self, features: Float[Array, "batch width"]) -> Float[Array, "batch width"]:
        return features


register_front_end("pretrained_layers", PretrainedFrontEnd)
register_extractor("identity", IdentityExtractor)
