"""Three-tap channels in NumPy, independent of the simulator."""

import numpy as np

SUBCARRIERS = np.r_[-26:0, 1:27]


def draw_gaussians(rng, *shape):
    return rng.normal(size=shape) + 1j * rng.normal(size=shape)


def draw_channels(count, noise=0.02, seed=0):
    rng = np.random.default_rng(seed)
    delays = rng.uniform(0.3, 3, (count, 1, 1)) + np.arange(3)[:, None]
    taps = draw_gaussians(rng, count, 3, 1) * np.array([0.1, 0.2, 0.1])[:, None] + [[1], [0], [0]]
    csi = (taps * np.exp(-2j * np.pi * delays * SUBCARRIERS / 64)).sum(1)
    return (csi + noise * draw_gaussians(rng, count, 52)).astype(np.complex64)
