import jax
import numpy as np
import pytest

from csi2q_jax.features.augmentation import add_multipath


def test_multipath_has_the_documented_power():
    flat = np.ones((4000, 52), np.complex64)
    multipath = jax.jit(add_multipath)(jax.random.key(0), flat, 0.1) - flat
    # An amplitude that is uniform from 0 to 0.2 has a mean square of 0.04 / 3.
    assert np.mean(np.abs(multipath) ** 2) == pytest.approx(0.04 / 3, rel=0.1)
