"""Features of linen that the example in docs/extending.md does not use."""

import flax.linen as nn
import jax
import numpy as np

import csi2q_jax
from csi2q_jax.utils.checkpoint_format import decode_checkpoint, encode_checkpoint
from tests.training.small_jobs import create_jobs, get_step_call


class NoisyExtractor(nn.Module):
    @nn.compact
    def __call__(self, preamble, *, training):
        inputs = preamble.reshape(len(preamble), -1)
        if training:
            inputs += jax.random.normal(self.make_rng("noise"), inputs.shape)
        features = nn.SpectralNorm(nn.Dense(8))(inputs, update_stats=training)
        self.sow("diagnostics", "mean", features.mean())
        return features


def test_custom_rng_stream_spectral_norm_and_sow_are_supported(tmp_path):
    csi2q_jax.register_extractor("noisy", NoisyExtractor)
    overrides = {"model.extractor": "noisy", "model.residual_width": 0}
    _, job = create_jobs(csi2q_jax.load_config("default", overrides), tmp_path)
    step, *arguments, key = get_step_call(job)
    step = jax.jit(step)
    state, metrics = step(*arguments, key)
    assert metrics["loss"] != step(*arguments, jax.random.key(1))[1]["loss"]
    assert jax.tree.structure(state) == jax.tree.structure(job.initial_state)
    assert state.collections.keys() == {"batch_stats"}
    # The names of SpectralNorm's variables contain slashes.
    loaded = decode_checkpoint(encode_checkpoint(state.collections))
    jax.tree.map(np.testing.assert_array_equal, loaded, state.collections)
