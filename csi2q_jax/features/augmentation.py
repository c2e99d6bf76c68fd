"""Augmentation of training batches: the interface for plugins, and random multipath."""

import abc

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Complex, Complex64, Int, PRNGKeyArray

from csi2q_jax.features.front_end import State
from csi2q_jax.phy.ofdm import compute_subcarrier_exponentials
from csi2q_jax.utils.kernels import multiply_complex_matrix

# In samples of 50 ns. A delay can be negative, as the receiver may synchronize to a later path.
_TAP_DELAYS = np.linspace(-1, 3, 6)
_TAP_RESPONSES = (
    compute_subcarrier_exponentials(-_TAP_DELAYS).T / np.sqrt(len(_TAP_DELAYS))
).astype(np.complex64)


class Augmentation(abc.ABC):
    """Modifies the samples of each training batch, before the front end."""

    def fit(
        self,
        samples: Complex64[np.ndarray, "rows width"],
        labels: Int[np.ndarray, " rows"],
        capture_ids: Int[np.ndarray, " rows"],
    ) -> State:
        """Estimates the state from training data. By default there is none.

        Args:
            samples: All usable training rows, in frame order, with one row per antenna.
            labels: Class index of each row.
            capture_ids: An integer that the rows of one device in one capture share.

        Returns:
            Nested dicts of arrays. They are not saved with the model.
        """
        return {}

    @abc.abstractmethod
    def apply(
        self,
        state: State,
        key: PRNGKeyArray,
        samples: Complex[Array, "batch width"],
        labels: Int[Array, " batch"],
    ) -> Complex[Array, "batch width"]:
        """Augments a batch. The method is pure.

        Args:
            state: The result of `fit`.
            key: A new random key at each step.
            samples: The batch.
            labels: Class index of each row.

        Returns:
            Samples of the same shape, for the same labels.
        """


def add_multipath(
    key: PRNGKeyArray, csi: Complex[Array, "batch 52"], strength: ArrayLike
) -> Complex[Array, "batch 52"]:
    """Passes each frame through its own weak multipath channel, as if from another location.

    Args:
        key: A random key.
        csi: The frames.
        strength: Mean amplitude of the added taps. Each frame draws 0 to 2 times this value.

    Returns:
        The augmented frames.
    """
    draws = jax.random.uniform(key, (len(csi), 1 + 2 * len(_TAP_DELAYS)), minval=-1, maxval=1)
    real, imaginary = jnp.split(draws[:, 1:] * 1.5**0.5, 2, axis=-1)
    taps = strength * (1 + draws[:, :1]) * jax.lax.complex(real, imaginary)
    return csi * (1 + multiply_complex_matrix(taps, _TAP_RESPONSES))
