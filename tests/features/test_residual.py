import jax
import numpy as np

from csi2q_jax.features.residual import align_csi, compute_residual, fit_whitener
from tests.phy.channels import draw_channels


def test_residual_features_separate_transmitter_ripples_across_channels():
    ripples = 1 + 0.02 * np.random.default_rng(1).normal(size=(2, 52))
    labels = np.arange(600) % 2
    csi = (draw_channels(600, noise=0.001) * ripples[labels]).astype(np.complex64)
    aligned = np.asarray(jax.jit(align_csi)(csi))
    features = np.asarray(jax.jit(compute_residual)(aligned, fit_whitener(aligned)))
    means = np.stack([features[:300][labels[:300] == label].mean(0) for label in (0, 1)])
    predictions = np.square(features[300:, None] - means).sum(-1).argmin(1)
    assert np.mean(predictions == labels[300:]) > 0.95
