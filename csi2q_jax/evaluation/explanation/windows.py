"""The analysis of the frames behind one verdict: nearest devices, and populations."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from csi2q_jax.captures.capture import Capture
from csi2q_jax.evaluation.explanation.fingerprints import (
    FingerprintComparison,
    compare_fingerprints,
)
from csi2q_jax.inference.execution import select_execution
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import UNKNOWN
from csi2q_jax.openset.scorer import SufficientStatistics
from csi2q_jax.openset.sequential import (
    MAX_WINDOW_LENGTH,
    SUSPECT_COUNT,
    WindowTest,
    verify_windows,
)
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.watching.evidence import mask_usable_frames
from csi2q_jax.watching.verdicts import IMPOSTOR, Verdict


class Population(NamedTuple):
    """Usable frames that are pooled and compared with the enrolled devices.

    Attributes:
        frame_indices: Their indices in the capture.
        frame_mismatches: The mismatch of each single frame with the reference device, relative to
            that of the median frame of the whole window.
        rssi_dbm: Each frame's RSSI, or NaN.
        mismatches: The pooled frames' mismatch with each device, relative to that with the nearest
            device, in ascending order.
        accepted_device: The device that `identify` accepts them as, or "unknown".
        fingerprint: Their comparison with the reference device, if the model has an estimator.
    """

    frame_indices: Int[np.ndarray, " frames"]
    frame_mismatches: Float[np.ndarray, " frames"]
    rssi_dbm: Float[np.ndarray, " frames"]
    mismatches: dict[str, float]
    accepted_device: str
    fingerprint: FingerprintComparison | None


class WindowAnalysis(NamedTuple):
    """The frames behind a verdict.

    Attributes:
        reference_device: The claimed device, or the nearest one if there is no claim.
        pooled: All usable frames of the window.
        parts: For a mixture, the frames that fit the claim and those that do not; otherwise empty.
    """

    reference_device: str
    pooled: Population
    parts: tuple[Population, ...]

    @property
    def suspect(self) -> Population:
        """The frames in question: in a mixture, those that do not fit the claim."""
        return self.parts[-1] if self.parts else self.pooled


def analyze_window(
    model: Fingerprinter, verdict: Verdict, frames: Capture, indices: Int[np.ndarray, " frames"]
) -> WindowAnalysis | None:
    """Compares the frames behind a verdict with the enrolled devices.

    Args:
        model: The trained model.
        verdict: The verdict.
        frames: The frames of its address in its frame range, after `CompatibilityFilter`.
        indices: Their indices in the capture.

    Returns:
        The analysis, or None if no frame is usable.
    """
    statistics = model.compute_statistics(frames.csi)
    rows = np.flatnonzero(mask_usable_frames(statistics))[-MAX_WINDOW_LENGTH:]
    if not len(rows):
        return None
    reference_device = verdict.nearest_device if verdict.device == UNKNOWN else verdict.device
    reference = model.devices.index(reference_device)
    frame_tests = _test_claims(model, take_rows(statistics, rows), np.full(len(rows), reference))
    scores = np.asarray(frame_tests.claim_score) - np.median(frame_tests.claim_score)

    def pool_frames(subset: np.ndarray | slice) -> Population:
        window = jax.tree.map(lambda x: x[rows[subset]].sum(0, keepdims=True), statistics)
        classes = np.arange(len(model.devices))
        tests = _test_claims(model, take_rows(window, np.zeros_like(classes)), classes)
        ratios = np.exp(tests.claim_score.astype(float) - tests.claim_score.min())
        accepted_class = int(tests.accepted_class[0])
        return Population(
            frame_indices=indices[rows[subset]],
            frame_mismatches=np.exp(scores[subset].astype(float)),
            rssi_dbm=frames.rssi_dbm[rows[subset]],
            mismatches={model.devices[i]: float(ratios[i]) for i in np.argsort(ratios)},
            accepted_device=model.devices[accepted_class] if accepted_class >= 0 else UNKNOWN,
            fingerprint=compare_fingerprints(model, window, reference),
        )

    parts: tuple[Population, ...] = ()
    if verdict.verdict == IMPOSTOR and len(rows) >= 2 * SUSPECT_COUNT:
        is_suspect = split_scores(scores, SUSPECT_COUNT)
        parts = pool_frames(~is_suspect), pool_frames(is_suspect)
        # Many foreign frames make the whole window a mismatch, while the device still transmits.
        if verdict.reason != "mixed_transmitters" and parts[0].accepted_device != verdict.device:
            parts = ()
    return WindowAnalysis(reference_device, pool_frames(slice(None)), parts)


def split_scores(
    scores: Float[np.ndarray, " frames"], min_count: int
) -> Bool[np.ndarray, " frames"]:
    """Divides scores in two by Otsu's method, which is the exact 2-means in one dimension.

    Args:
        scores: At least `2 * min_count` values.
        min_count: Minimum size of each group.

    Returns:
        Whether each score is in the higher group.
    """
    order = np.argsort(scores)
    low_counts = np.arange(min_count, len(scores) - min_count + 1)
    low_sums = np.cumsum(scores[order] - scores.mean())[low_counts - 1]
    between_variances = low_sums**2 / (low_counts * (len(scores) - low_counts))
    return np.isin(np.arange(len(scores)), order[low_counts[between_variances.argmax()] :])


def _test_claims(
    model: Fingerprinter, statistics: SufficientStatistics, claims: Int[np.ndarray, " rows"]
) -> WindowTest:
    function = select_execution(verify_windows, len(claims))
    return map_rows(
        lambda batch: function(model.scorer, model.open_set, *batch),
        (statistics, claims.astype(np.int32), np.zeros(len(claims), bool)),
    )
