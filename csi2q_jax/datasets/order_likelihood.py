"""Compares the component order of frames with that of reference CSI, by a likelihood ratio.

Exchanging real and imaginary parts conjugates the covariance S of CSI. S is far from real, because
of the receiver's filters and of causal multipath. Under the angular Gaussian model, the likelihood
of a frame h falls with its squared Mahalanobis distance h* S⁻¹ h, so the distances of h and of
conj(h) show which of the two matches the reference.
"""

from typing import TYPE_CHECKING

import numpy as np

from csi2q_jax.captures.formats.nexmon_csi import CHIPS
from csi2q_jax.captures.quality import (
    compute_adjacent_correlation,
    make_delay_phasors,
    select_strongest_antenna,
)
from csi2q_jax.phy.covariances import estimate_covariance
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIER_COUNT

if TYPE_CHECKING:
    from jaxtyping import Complex, Complex64

type Precision = Complex[np.ndarray, "52 52"]
"""The transposed inverse covariance of CSI without its gain and timing offset."""

AMBIGUOUS_RECEIVERS = frozenset(chip.name for chip in CHIPS.values() if not chip.exponent_bits)
"""The receiver types whose firmware exists in both component orders."""

MAX_EVIDENCE_FRAME_COUNT = 128
_MAX_FIT_FRAME_COUNT = 2000
_NOISE_FLOOR = 1e-4
_MIN_DISTANCE_RATIO = 2
# A frame that is further from the reference in both orders is an outlier with a random ratio.
_MAX_DISTANCE = 1000
_MIN_VOTE_COUNT = 8
_MIN_VOTE_FRACTION = 0.5
_MIN_VOTE_RATIO = 10


def fit_precision(csi: Complex64[np.ndarray, "frames antennas 52"]) -> Precision | None:
    """Estimates the reference distribution.

    Args:
        csi: Frames in one component order.

    Returns:
        The precision matrix, or None if no frame has a signal.
    """
    rows = _align_frames(csi[:: len(csi) // _MAX_FIT_FRAME_COUNT + 1])
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(rows):
        return None
    covariance = estimate_covariance(rows, _NOISE_FLOOR / 10) + _NOISE_FLOOR * np.eye(
        SUBCARRIER_COUNT
    )
    return np.linalg.inv(covariance).T.astype(np.complex64)


def detect_swap(
    precision: Precision, csi: Complex64[np.ndarray, "frames antennas 52"], is_final: bool = True
) -> bool | None:
    """Tests sequentially whether frames have the opposite component order to the reference.

    The test stops at the first frame at which the votes suffice, so later frames cannot change it.

    Args:
        precision: The result of `fit_precision`.
        csi: The first frames of a capture. Those after `MAX_EVIDENCE_FRAME_COUNT` are ignored.
        is_final: Whether the capture ends there. Fewer than 8 frames then decide if unanimous.

    Returns:
        True for the opposite order, False for the same order, and None without enough evidence.
    """
    if len(csi) < _MIN_VOTE_COUNT and not is_final:
        return None
    rows = _align_frames(csi[:MAX_EVIDENCE_FRAME_COUNT])
    distances = np.stack([((x @ precision) * x.conj()).real.sum(1) for x in (rows, rows.conj())])
    votes = (distances < _MAX_DISTANCE) & (_MIN_DISTANCE_RATIO * distances < distances[::-1])
    counts = votes.cumsum(axis=1)
    min_count = min(_MIN_VOTE_COUNT, len(rows))
    required_counts = np.maximum(
        _MIN_VOTE_FRACTION * np.arange(1, len(rows) + 1), _MIN_VOTE_RATIO * counts.min(axis=0)
    )
    decided = np.flatnonzero(counts.max(axis=0) >= np.maximum(required_counts, min_count))
    return bool(counts[:, decided[0]].argmax()) if len(decided) else None


def _align_frames(
    csi: Complex64[np.ndarray, "frames antennas 52"],
) -> Complex[np.ndarray, "frames 52"]:
    """The strongest antenna at unit power without a phase slope; NaN if it has no signal."""
    with np.errstate(all="ignore"):
        rows = select_strongest_antenna(np.ascontiguousarray(csi, np.complex128))
        rows = rows / np.sqrt(np.mean(np.abs(rows) ** 2, axis=1, keepdims=True))
        slope = np.angle(compute_adjacent_correlation(rows))
        return np.asarray(rows * make_delay_phasors(slope * FFT_SIZE / (2 * np.pi)))
