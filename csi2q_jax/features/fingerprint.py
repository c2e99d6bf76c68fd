"""The front end of the fingerprint estimator."""

import dataclasses
import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Complex, Float

from csi2q_jax.errors import InputError
from csi2q_jax.features.channel_model import fit_channel_model
from csi2q_jax.features.front_end import FrontEnd, State
from csi2q_jax.features.residual import FIT_BATCH_SIZE, align_csi
from csi2q_jax.features.residual_params import expand_component_weights, get_residual_params
from csi2q_jax.phy.estimator import EstimatorParams, estimate_fingerprint
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.registry import register_front_end
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.interpreter import interpret

# A row is masked if its information is 15 dB below that of the weakest 5% of the training rows.
_WEAK_QUANTILE, _MIN_INFORMATION_RATIO = 0.05, 1 / 30


@dataclasses.dataclass(frozen=True)
class FingerprintFrontEnd(FrontEnd):
    """Gives the estimator's gradient, as real and imaginary parts, and then its information.

    The output has shape `[batch, 156]`, in units of the mean information of the training rows. It
    masks rows that the channel model cannot explain, such as noise.

    Attributes:
        state_count: Number of receiver states, each with its own channel covariance.
    """

    state_count: int = 2
    max_fit_rows = 6000

    def fit(self, samples: np.ndarray, labels: np.ndarray, capture_ids: np.ndarray) -> State:
        if samples.shape[-1] != SUBCARRIER_COUNT:
            raise InputError("The fingerprint front end needs CSI, and these frames are preambles.")
        aligned = map_rows(interpret(align_csi), samples, batch_size=FIT_BATCH_SIZE)
        precisions = fit_channel_model(aligned, labels, capture_ids, self.state_count)
        params = {
            "precisions": precisions.astype(np.complex64),
            "log_determinants": np.linalg.slogdet(precisions)[1].astype(np.float32),
        }
        estimate = functools.partial(
            interpret(estimate_fingerprint), params=EstimatorParams(**params)
        )
        _, information = map_rows(estimate, aligned, batch_size=FIT_BATCH_SIZE)
        mean_information = information.mean(0) + 1e-9
        weak_information = np.quantile((information / mean_information).mean(1), _WEAK_QUANTILE)
        return {
            "estimator": params,
            "mean_information": mean_information,
            "min_information": np.float32(_MIN_INFORMATION_RATIO * weak_information),
        }

    def apply(
        self, state: State, samples: Complex[Array, "batch 52"]
    ) -> tuple[Float[Array, "batch 156"], Bool[Array, " batch"]]:
        params = get_residual_params(state)
        gradients, information = estimate_fingerprint(
            align_csi(samples, params.derotation), EstimatorParams(**state["estimator"])
        )
        real_weights, imaginary_weights = expand_component_weights(params)
        parts = [gradients.real * real_weights[None], gradients.imag * imaginary_weights[None]]
        parts = [part / state["mean_information"][None] for part in (*parts, information)]
        return jnp.concatenate(parts, -1), parts[-1].mean(-1) >= state["min_information"]


register_front_end("fingerprint", FingerprintFrontEnd)
