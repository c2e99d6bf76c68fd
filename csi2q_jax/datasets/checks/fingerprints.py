"""A fast NumPy estimate of each capture's hardware fingerprint, for validation only.

A frame is modeled per subcarrier as h = (1 + e) c, where c ~ CN(0, S) is the channel and the
receiver, and e is the transmitter's fingerprint. S has low effective rank, so the component of e
outside its principal subspace can be estimated in any environment.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from csi2q_jax.phy.ofdm import FFT_SIZE, LTF, SUBCARRIER_COUNT, SUBCARRIERS

if TYPE_CHECKING:
    from jaxtyping import Bool, Complex, Float, Int

_MAX_COVARIANCE_FRAMES = 1500
_TYLER_ITERATIONS = 4
_MAX_FOLD_COUNT = 16
_IDENTITY = np.eye(SUBCARRIER_COUNT)
_IS_ADJACENT = np.diff(SUBCARRIERS) == 1


def _compute_multipath_correlation(delay_spread_samples: float) -> Float[np.ndarray, "52 52"]:
    spacing = np.subtract.outer(SUBCARRIERS, SUBCARRIERS) / FFT_SIZE
    return np.exp(-0.5 * (2 * np.pi * spacing * delay_spread_samples) ** 2)


# Weak additional multipath keeps S from fitting the few channels of a small data set.
_COVARIANCE_TAPER = 1 + 0.1**2 * _compute_multipath_correlation(2)
# How e varies between captures of one device: white, smooth, and along the pattern of IQ
# imbalance, which some radios calibrate anew at power-on.
_IQ_IMBALANCE_PATTERN = LTF[::-1] / LTF
_CAPTURE_COVARIANCE = (
    0.0015**2 * _IDENTITY
    + 0.1**2 * _compute_multipath_correlation(2.5)
    + 0.004**2 * np.outer(_IQ_IMBALANCE_PATTERN, _IQ_IMBALANCE_PATTERN)
)


class Fingerprints(NamedTuple):
    """The estimate of e for each capture, and the prior covariance around a device's mean."""

    estimates: Complex[np.ndarray, "captures 52"]
    covariance: Complex[np.ndarray, "52 52"]


class Similarities(NamedTuple):
    """Cosine similarities of each capture to the mean fingerprints of devices.

    Attributes:
        labeled: To the device that it is labeled with; NaN if that has no other reference capture.
        nearest: To the most similar other device; NaN if there is none.
        nearest_label: Label of that device.
    """

    labeled: Float[np.ndarray, " captures"]
    nearest: Float[np.ndarray, " captures"]
    nearest_label: Int[np.ndarray, " captures"]


def estimate_fingerprints(
    captures: Sequence[Complex[np.ndarray, "_frames _antennas 52"]],
) -> Fingerprints:
    """Estimates each capture's fingerprint, without labels.

    Args:
        captures: The CSI of each capture, all from one receiver type.

    Returns:
        The fingerprints.
    """
    total_count = sum(csi.shape[0] * csi.shape[1] for csi in captures)
    stride = -(-total_count // _MAX_COVARIANCE_FRAMES)
    sample = np.concatenate([csi.reshape(-1, SUBCARRIER_COUNT)[::stride] for csi in captures])
    precision = _estimate_channel_precision(_normalize_frames(sample))
    estimates, noise_covariance = [], np.zeros_like(precision)
    for csi in captures:
        frames = _normalize_frames(csi.reshape(-1, SUBCARRIER_COUNT))
        information = precision * _compute_weighted_scatter(frames, precision).conj()
        covariance = np.linalg.inv(information + _IDENTITY)
        estimates.append(covariance @ (information.sum(axis=1) - len(frames)))
        noise_covariance += covariance / len(captures)
    return Fingerprints(np.array(estimates), noise_covariance + _CAPTURE_COVARIANCE)


def _normalize_frames(csi: Complex[np.ndarray, "rows 52"]) -> Complex[np.ndarray, "nonzero 52"]:
    """Drops absent antennas, and removes each row's gain and timing offset."""
    frames = csi[csi.any(axis=1)].astype(np.complex128)
    slope = np.angle((frames[:, 1:] * frames[:, :-1].conj()) @ _IS_ADJACENT)
    angles = np.outer(-slope, SUBCARRIERS).astype(np.float32)
    gain = np.sqrt(SUBCARRIER_COUNT / np.vecdot(frames, frames).real)
    return frames * (np.cos(angles) + 1j * np.sin(angles)) * gain[:, None]


def _compute_weighted_scatter(
    frames: Complex[np.ndarray, "frames 52"], precision: Complex[np.ndarray, "52 52"]
) -> Complex[np.ndarray, "52 52"]:
    """Sums h h^H with Tyler's weights, which discount noisy frames."""
    weights = SUBCARRIER_COUNT / np.vecdot(frames, frames @ precision.T).real
    return (frames.T * weights) @ frames.conj()


def _estimate_channel_precision(
    frames: Complex[np.ndarray, "frames 52"],
) -> Complex[np.ndarray, "52 52"]:
    precision = _IDENTITY.astype(complex)
    for _ in range(_TYLER_ITERATIONS):
        scatter = _compute_weighted_scatter(frames, precision)
        covariance = scatter * (SUBCARRIER_COUNT / np.trace(scatter).real)
        precision = np.linalg.inv(covariance * _COVARIANCE_TAPER + 1e-6 * _IDENTITY)
    return precision


def cross_validate_similarities(
    fingerprints: Fingerprints,
    labels: Int[np.ndarray, " captures"],
    groups: Int[np.ndarray, " captures"],
) -> Similarities:
    """Compares each capture with device means that are computed without its group.

    The metric whitens the within-device scatter, and is centered on the mean of the devices.

    Args:
        fingerprints: The result of `estimate_fingerprints`.
        labels: Device index of each capture.
        groups: Captures with the same value are held out together. A group has one label.

    Returns:
        The similarities; NaN where fewer than two devices remain as references.
    """
    labeled, nearest = np.full((2, len(labels)), np.nan)
    nearest_label = np.zeros(len(labels), int)
    for is_held_out in _iter_folds(labels, groups):
        classes, class_indices = np.unique(labels[~is_held_out], return_inverse=True)
        if len(classes) < 2:
            continue
        references = fingerprints.estimates[~is_held_out]
        means = np.zeros((len(classes), SUBCARRIER_COUNT), complex)
        np.add.at(means, class_indices, references)
        means /= np.bincount(class_indices)[:, None]
        residuals = references - means[class_indices]
        scatter = residuals.T @ residuals.conj() / max(1, len(references) - len(classes))
        cholesky_factor = np.linalg.cholesky(fingerprints.covariance + scatter)
        vectors = np.concatenate([means, fingerprints.estimates[is_held_out]]) - means.mean(axis=0)
        vectors = np.linalg.solve(cholesky_factor, vectors.T).T
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + np.finfo(float).tiny
        cosines = (vectors[len(classes) :] @ vectors[: len(classes)].conj().T).real
        is_labeled = labels[is_held_out, None] == classes
        labeled[is_held_out] = np.where(
            is_labeled.any(axis=1), (cosines * is_labeled).sum(axis=1), np.nan
        )
        cosines[is_labeled] = -np.inf
        nearest[is_held_out] = cosines.max(axis=1)
        nearest_label[is_held_out] = classes[cosines.argmax(axis=1)]
    return Similarities(labeled, nearest, nearest_label)


def _iter_folds(
    labels: Int[np.ndarray, " captures"], groups: Int[np.ndarray, " captures"]
) -> Iterator[Bool[np.ndarray, " captures"]]:
    """Assigns groups to folds round-robin by device, so that each fold leaves references."""
    group_ranks = np.unique(labels * (groups.max() + 1) + groups, return_inverse=True)[1]
    folds = group_ranks % _MAX_FOLD_COUNT
    return (folds == fold for fold in range(folds.max() + 1))
