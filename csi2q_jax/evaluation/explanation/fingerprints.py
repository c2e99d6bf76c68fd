"""A window's fingerprint beside a device's, per subcarrier, as far as multipath cannot mimic it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from csi2q_jax.inference.execution import select_execution
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.openset.decision import OpenSetState, interpolate_threshold
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer, project_statistics
from csi2q_jax.openset.plda import WIDTH
from csi2q_jax.openset.plda_distances import (
    Estimates,
    compute_log_likelihoods,
    compute_mismatch,
    fit_templates,
)
from csi2q_jax.openset.scorer import SufficientStatistics

# The filter suppresses directions in which one device varies by more than this relative gain.
_FILTER_DEVIATION = 0.004
# In standard deviations. One of 104 normal values exceeds it in about 5% of windows.
_TOLERANCE_DEVIATIONS = 3.5
_RESIDUAL_SCALES = np.geomspace(1 / 16, 16, 65, dtype=np.float32)
# To first order, a relative gain's real part is in nepers and its imaginary part in radians.
_UNIT_FACTORS = np.array([[20 / np.log(10)], [180 / np.pi]])


class FingerprintComparison(NamedTuple):
    """Row 0 of each array is amplitude in dB, and row 1 is phase in degrees.

    Attributes:
        measured: The window's fingerprint.
        enrolled: The device's fingerprint.
        tolerance: The difference that noise, multipath and the drift that the model accepts can
            cause in a window of this length.
    """

    measured: Float[np.ndarray, "2 52"]
    enrolled: Float[np.ndarray, "2 52"]
    tolerance: Float[np.ndarray, "2 52"]

    @property
    def ratios(self) -> Float[np.ndarray, " 52"]:
        """The larger of each subcarrier's two differences, in units of its tolerance."""
        return np.max(np.abs(self.measured - self.enrolled) / self.tolerance, 0)


def compare_fingerprints(
    model: Fingerprinter, window: SufficientStatistics, class_index: int
) -> FingerprintComparison | None:
    """Converts the quantities that the fingerprint scorer compares to amplitude and phase.

    A raw estimate varies with the location more than between two units of one model. So both
    fingerprints pass through the Wiener filter for a white difference between devices, under the
    scorer's covariance of one device's windows. The tolerance is that covariance after the filter,
    scaled up to the residual at which the model stops accepting the window.

    Args:
        model: The trained model.
        window: One row, the sum of the statistics of usable frames.
        class_index: The device to compare the window with.

    Returns:
        The comparison, or None if the model's scorer estimates no fingerprint.
    """
    if not isinstance(scorer := model.scorer, FingerprintScorer):
        return None
    classes = np.array([class_index], np.int32)
    outputs = select_execution(_fit_window, 1)(scorer, model.open_set, window, classes)
    template, residual, precisions, scale = (np.asarray(x, float) for x in outputs)
    to_subcarriers = np.linalg.inv(np.asarray(model.open_set.scorer["basis"], float))
    covariance = to_subcarriers.T @ (to_subcarriers / precisions[:, None])
    wiener_filter = np.linalg.inv(np.eye(WIDTH) + covariance / _FILTER_DEVIATION**2)
    # A change of one typical subcarrier keeps its size.
    projection = to_subcarriers @ wiener_filter / np.median(np.diag(wiener_filter))
    variance_ratio = max(scale**2 * np.mean(residual**2 * precisions), 1)
    deviations = np.sqrt(variance_ratio / precisions @ projection**2)
    curves = (template + residual) @ projection, template @ projection
    return FingerprintComparison(
        *(_UNIT_FACTORS * x.reshape(2, -1) for x in (*curves, _TOLERANCE_DEVIATIONS * deviations))
    )


@functools.partial(jax.jit, static_argnums=0)
def _fit_window(
    scorer: FingerprintScorer,
    open_set: OpenSetState,
    window: SufficientStatistics,
    classes: Int[Array, " 1"],
) -> tuple[Float[Array, " 104"], Float[Array, " 104"], Float[Array, " 104"], Float[Array, ""]]:
    """Returns the template, residual and precisions, and the largest accepted residual scale."""
    state, scale_count = open_set.scorer, len(_RESIDUAL_SCALES)
    estimates = project_statistics(state, window)
    template, residual, _ = fit_templates(state, estimates, classes)
    # The choice of the best match does not discount late paths, and a claim fails if it loses that.
    is_nearest = compute_log_likelihoods(state, estimates).argmax(-1) == classes
    residual = jnp.where(is_nearest[:, None], residual, estimates.values - template)
    scaled = Estimates(
        template + _RESIDUAL_SCALES[:, None] * residual,
        jnp.repeat(estimates.precisions, scale_count, 0),
    )
    mismatches = compute_mismatch(state, scaled, jnp.repeat(classes, scale_count))
    is_best_match = compute_log_likelihoods(state, scaled).argmax(-1) == classes
    scores = jax.lax.cummax(
        jnp.where(is_best_match, scorer.normalize_unknown_score(state, mismatches), 1)
    )
    threshold = interpolate_threshold(open_set.thresholds, jnp.asarray(window.frame_count))[0]
    scale = jnp.exp(jnp.interp(threshold, scores, np.log(_RESIDUAL_SCALES)))
    return template[0], residual[0], estimates.precisions[0], scale
