"""The built-in feature extractors, for both the source (E_S) and the target (E_T) network."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from csi2q_jax.registry import register_extractor


def _delay_sequence(sequence: Float[Array, "batch time"], delay: int) -> Float[Array, "batch time"]:
    """Shifts a sequence later by `delay` steps, or earlier if negative, and fills with zeros."""
    return jax.lax.pad(sequence, jnp.zeros((), sequence.dtype), ((0, 0, 0), (delay, -delay, 0)))


class StridedConv(nn.Module):
    """A strided convolution as matrix products, whose gradient XLA computes far faster on CPUs.

    Attributes:
        channels: Number of output channels.
        stride: The input is divided into blocks of this many steps.
        delays: The receptive field: each output reads the blocks at these delays.
        dtype: Computation type.
    """

    channels: int
    stride: int
    delays: tuple[int, ...]
    dtype: DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, inputs: Float[Array, "batch time _"]) -> Float[Array, "batch _ channels"]:
        batch_size, _, input_channels = inputs.shape
        blocks = inputs.reshape(-1, self.stride * input_channels)
        layer = _DelayedDense(self.channels, self.delays, self.dtype, name="Dense_0")
        return layer(blocks, batch_size)


class _DelayedDense(nn.Module):
    """A dense layer on concatenated delayed blocks. Delaying its narrower outputs costs less."""

    channels: int
    delays: tuple[int, ...]
    dtype: DTypeLike

    @nn.compact
    def __call__(self, blocks: Float[Array, "blocks _"], batch_size: int) -> Array:
        shape = len(self.delays) * blocks.shape[-1], self.channels
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape).astype(self.dtype)
        bias = self.param("bias", nn.initializers.zeros, shape[1:]).astype(self.dtype)
        total = jnp.tile(bias, len(blocks) // batch_size)[None]
        for delay, tap in zip(self.delays, jnp.split(kernel, len(self.delays)), strict=True):
            product = blocks.astype(self.dtype) @ tap
            total += _delay_sequence(product.reshape(batch_size, -1), delay * self.channels)
        return total.reshape(batch_size, -1, self.channels)


class BuiltInExtractor(nn.Module):
    """The base of the extractors that `model.channels` and `model.dtype` configure.

    Attributes:
        channels: Width of every layer.
        dtype: Computation type.
    """

    channels: int = 32
    dtype: DTypeLike = jnp.float32


def standardize_samples(
    sequence: Float[Array, "batch time channels"], train: bool
) -> Float[Array, "batch time channels"]:
    """Applies batch normalization with separate statistics for each time step.

    Over 90% of a synthesized preamble's energy is the standard's waveform, which all frames share.
    It varies in time, so neither a convolution's bias nor the usual batch normalization removes it.
    """
    layer = nn.BatchNorm(not train, momentum=0.9, use_bias=False, use_scale=False)
    return layer(sequence.reshape(len(sequence), -1)).reshape(sequence.shape)


class DilatedTCN(BuiltInExtractor):
    """The paper's TCN: four dilated causal convolutions of width 3, at full resolution.

    The receptive field has 81 samples without gaps, which is more than one OFDM symbol.
    """

    @nn.compact
    def __call__(
        self, preamble: Float[Array, "batch 320 2"], train: bool = False
    ) -> Float[Array, "batch features"]:
        hidden, length = standardize_samples(preamble, train), preamble.shape[1]
        for dilation in (1, 3, 9, 27):
            # On CPUs, the gradient of `nn.Conv` takes over ten times as long as that of a product.
            padded = jnp.pad(hidden, ((0, 0), (2 * dilation, 0), (0, 0)))
            taps = [padded[:, tap * dilation :][:, :length] for tap in range(3)]
            outputs = nn.relu(nn.Dense(self.channels, dtype=self.dtype)(jnp.concatenate(taps, -1)))
            hidden = outputs if dilation == 1 else hidden + outputs
        return standardize_samples(hidden, train).reshape(len(hidden), -1)


class TCN(BuiltInExtractor):
    """Four causal convolutions with strides, which cost far less than those of `DilatedTCN`."""

    @nn.compact
    def __call__(self, preamble: Float[Array, "batch 320 2"]) -> Float[Array, "batch features"]:
        hidden = preamble
        for stride, dilation in ((16, 1), (2, 1), (2, 1), (1, 2)):
            hidden = nn.relu(StridedConv(self.channels, stride, (dilation, 0), self.dtype)(hidden))
        return hidden.reshape(len(hidden), -1)


class CNN(BuiltInExtractor):
    """Four centered convolutions without dilation."""

    @nn.compact
    def __call__(self, preamble: Float[Array, "batch 320 2"]) -> Float[Array, "batch features"]:
        hidden = preamble
        for stride in (8, 2, 2, 2):
            hidden = nn.relu(StridedConv(self.channels, stride, (1, 0, -1), self.dtype)(hidden))
        return hidden.reshape(len(hidden), -1)


class RNN(BuiltInExtractor):
    """Four stacked GRUs that read 32 samples per step."""

    @nn.compact
    def __call__(self, preamble: Float[Array, "batch 320 2"]) -> Float[Array, "batch features"]:
        hidden = preamble.reshape(len(preamble), 10, -1)
        for _ in range(4):
            hidden = jnp.asarray(nn.RNN(nn.GRUCell(self.channels, dtype=self.dtype))(hidden))
        return hidden.reshape(len(hidden), -1)


class DenseExtractor(BuiltInExtractor):
    """Two dense layers on flattened features of any shape."""

    @nn.compact
    def __call__(self, features: Float[Array, "batch *shape"]) -> Float[Array, "batch channels"]:
        hidden = features.reshape(len(features), -1)
        for _ in range(2):
            hidden = nn.relu(nn.Dense(self.channels, dtype=self.dtype)(hidden))
        return hidden


BUILT_IN_EXTRACTORS = {
    "dilated_tcn": DilatedTCN,
    "tcn": TCN,
    "cnn": CNN,
    "rnn": RNN,
    "dense": DenseExtractor,
}
for _name, _module_class in BUILT_IN_EXTRACTORS.items():
    register_extractor(_name, _module_class)
