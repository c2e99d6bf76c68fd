"""The network of DeepCRF (Kong and Chen, IEEE TIFS 2025)."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from csi2q_jax.models.extractors import StridedConv

type _Sequence = Float[Array, "batch subcarriers channels"]


class DeepCRF(nn.Module):
    """Two convolutions, two inception blocks and a dense layer.

    Attributes:
        channels: Width of the convolutions. Each of a block's four branches has a quarter of it.
        feature_count: Width of the output.
        dropout_rate: Dropout before the dense layer.
    """

    channels: int = 64
    feature_count: int = 52
    dropout_rate: float = 0.5

    @nn.compact
    def __call__(
        self, csi: Float[Array, "batch 52 2"], train: bool
    ) -> Float[Array, "batch features"]:
        batch_size, subcarrier_count, _ = csi.shape
        # The first convolution shares its kernel between the real and imaginary components.
        components = csi.swapaxes(1, 2).reshape(2 * batch_size, subcarrier_count, 1)
        hidden = _convolve(components, self.channels, 3)
        hidden = hidden.reshape(batch_size, 2, subcarrier_count, self.channels)
        hidden = _apply_norm_and_gelu(jnp.concatenate([hidden[:, 0], hidden[:, 1]], -1))
        hidden = _apply_norm_and_gelu(_convolve(hidden, self.channels, 3))
        for _ in range(2):
            hidden = _apply_inception_block(hidden, max(self.channels // 4, 1))
        hidden = _pool_maximum(hidden, stride=2).reshape(batch_size, -1)
        hidden = nn.Dropout(self.dropout_rate, deterministic=not train)(hidden)
        return nn.gelu(nn.Dense(self.feature_count)(hidden))


def _apply_inception_block(inputs: _Sequence, branch_channels: int) -> _Sequence:
    # Three branches start with a pointwise convolution, which one matrix product computes.
    pointwise, narrow, wide = jnp.split(_convolve(inputs, 3 * branch_channels, 1), 3, -1)
    branches = [
        pointwise,
        _convolve(nn.gelu(narrow), branch_channels, 3),
        _convolve(nn.gelu(wide), branch_channels, 5),
        _convolve(_pool_maximum(inputs, stride=1), branch_channels, 1),
    ]
    return jnp.concatenate([*map(_apply_norm_and_gelu, branches)], -1)


def _convolve(inputs: _Sequence, channels: int, kernel_size: int) -> _Sequence:
    delays = tuple(range(kernel_size // 2, -kernel_size // 2, -1))
    return StridedConv(channels, 1, delays)(inputs)


def _apply_norm_and_gelu(inputs: _Sequence) -> _Sequence:
    """The layer norm spans subcarriers and channels, and has no affine terms."""
    return nn.gelu(jax.nn.standardize(inputs, (1, 2)))


def _pool_maximum(inputs: _Sequence, stride: int) -> _Sequence:
    """Pools windows of 3 by slicing, since the gradient of XLA's pooling is slow on CPUs."""
    padded = jnp.pad(inputs, ((0, 0), (1, 1), (0, 0)), constant_values=-jnp.inf)
    left, center, right = (
        padded[:, start : start + inputs.shape[1] : stride] for start in range(3)
    )
    return jnp.maximum(jnp.maximum(left, center), right)
