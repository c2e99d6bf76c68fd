"""How much a fingerprint differs between captures, days, receivers, units and models.

The simulator's scenarios take their ranges from these statistics. Nothing here trains a model.
"""

import re
from collections import defaultdict
from pathlib import PurePath
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Complex, Float, Shaped

from csi2q_jax.datasets.frames import Frames, concatenate, select_strongest_antenna
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.features.channel_model import fit_channel_model
from csi2q_jax.features.residual import FIT_BATCH_SIZE, align_csi
from csi2q_jax.phy.covariances import IQ_IMBALANCE_PATTERN, compute_mahalanobis
from csi2q_jax.phy.ofdm import FFT_SIZE, SUBCARRIER_COUNT, SUBCARRIERS
from csi2q_jax.reporting.report import Number
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.grouping import encode_labels, group_indices, subsample_per_class
from experiments.framework import Context, Findings, NotApplicableError, Table, experiment
from experiments.framework.protocols import SIMULATOR

SCENARIO = {
    "data.estimator": "ls",
    "simulator.devices": 16,
    "simulator.places": 2,
    "simulator.frames": 60,
    "simulator.models": 4,
    "simulator.days": 3,
    "simulator.receivers": 3,
    "simulator.gain_states": True,
}
SAME_DAY, OTHER_DAY, OTHER_RECEIVER = "Another capture", "Another day", "Another receiver"
OTHER_UNIT, OTHER_MODEL = "Another unit", "Another model"
# The pair whose difference each kind of pair includes. Other devices are from other days.
_BASELINES = {OTHER_DAY: SAME_DAY, OTHER_UNIT: OTHER_DAY, OTHER_MODEL: OTHER_DAY}
_ALL_FRAMES = {"data.split": "captures", "data.test_fraction": 0}
_MIN_FRAMES, _MAX_CAPTURES, _MAX_FIT_ROWS = 20, 2000, 6000
_PRIOR_PRECISION = np.eye(SUBCARRIER_COUNT) / 0.1**2
# The ratio of the subcarriers -1 and 1 to -3 and 3 that separates the two gain states.
_NOTCH_THRESHOLD = 0.75
_MIN_STATE_FRACTION = 0.1


def _build_fine_projection() -> Float[np.ndarray, "52 52"]:
    """Removes what delays of up to 8 samples can cause, and the subcarriers beside DC."""
    multipath = np.sinc(16 * np.subtract.outer(SUBCARRIERS, SUBCARRIERS) / FFT_SIZE)
    identity = np.eye(SUBCARRIER_COUNT)
    nuisance = [np.linalg.eigh(multipath)[1][:, -17:], identity[:, abs(SUBCARRIERS) == 1]]
    basis = np.linalg.qr(np.hstack(nuisance))[0]
    return identity - basis @ basis.T


_FINE_PROJECTION = _build_fine_projection()
_IMAGE_PATTERN = _FINE_PROJECTION @ IQ_IMBALANCE_PATTERN


class CaptureFingerprints(NamedTuple):
    """Two independent estimates of each capture's fingerprint, and the capture's conditions."""

    halves: Complex[np.ndarray, "captures 2 52"]
    device: Shaped[np.ndarray, " captures"]
    model: Shaped[np.ndarray, " captures"]
    day: Shaped[np.ndarray, " captures"]
    receiver: Shaped[np.ndarray, " captures"]
    frequency: Shaped[np.ndarray, " captures"]


class Difference(NamedTuple):
    """The difference between pairs of fingerprints, in fractions of the CSI.

    Each device gives the median of its pairs. The fields are the median of those, and for
    `high_fine_structure` their 90th percentile.
    """

    device_count: int
    fine_structure: float
    high_fine_structure: float
    iq_imbalance: float


@experiment
def variation(context: Context) -> Findings:
    """Variation of fingerprints between days, receivers, units and models."""
    scenario = SCENARIO if context.protocol is SIMULATOR else {}
    task = context.load_task({**scenario, **context.options.overrides, **_ALL_FRAMES}, "default")
    frames = concatenate([task.enrolled, task.test])
    if not frames.is_csi or not frames.measured.all():
        raise NotApplicableError("it does not measure CSI on all 52 subcarriers")
    differences = measure_differences(estimate_capture_fingerprints(frames))
    rows = [_format_row(name, differences) for name in differences]
    gain_states = measure_gain_states(frames)
    sections = [
        Table(
            "differences",
            "Differences between fingerprints",
            ["Pair", "Count", "Fine", "Fine, P90", "IQ", "Fine excess", "IQ excess"],
            rows,
            "Pairs are on one WiFi channel, and the estimation noise is removed. Values are the "
            "median or the 90th percentile (P90) over Count devices or receivers. IQ is the "
            "difference of the image's complex amplitude, and Fine the RMS over subcarriers of the "
            "rest that multipath cannot cause. The excess is what is left after subtracting, in "
            "quadrature, the same device on the same day from another day, and the same device on "
            "another day from another device. Names that differ only in their last number are "
            "units of one model, and receiverN in a file name gives the receiver.",
        ),
        Table(
            "gain_states",
            "Gain states of the receiver",
            ["Statistic", "Value"],
            [[name, _format_percentage(value, 0)] for name, value in gain_states.items()],
            f"A frame has a notch if its subcarriers ±1 are below {_NOTCH_THRESHOLD} of ±3.",
        ),
    ]
    listing = ", ".join(
        f"{differences[name].fine_structure:.2%} for {name.lower()}"
        for name in _BASELINES
        if name in differences
    )
    summary = f"the fine structure differs by {listing}."
    return Findings(summary if listing else "there are no captures from another day.", sections)


def estimate_capture_fingerprints(frames: Frames) -> CaptureFingerprints:
    """Estimates the fine structure of the fingerprint from each half of each capture.

    Args:
        frames: CSI on all subcarriers.

    Returns:
        The estimates for the captures that have enough frames.

    Raises:
        NotApplicableError: Fewer than two captures have enough frames.
    """
    csi = select_strongest_antenna(frames.samples)[:, 0]
    csi = map_rows(jax.jit(align_csi), csi, batch_size=FIT_BATCH_SIZE).astype(complex)
    is_usable = csi.any(axis=1)
    csi, frames = csi[is_usable], frames[is_usable]
    streams = encode_streams(frames)
    captures = [rows for rows in group_indices(streams) if len(rows) >= _MIN_FRAMES]
    if len(captures) < 2:
        raise NotApplicableError(f"fewer than two captures have {_MIN_FRAMES} frames")
    captures = captures[:: 1 + len(captures) // _MAX_CAPTURES]

    # With several receiver states, the channel model would sort devices into them.
    labels = encode_labels(frames.device)
    fit_rows = subsample_per_class(labels, 1 + _MAX_FIT_ROWS // len(frames.names))
    (precision,) = fit_channel_model(csi[fit_rows], labels[fit_rows], streams[fit_rows], 1)
    halves = [
        [_estimate_deviation(half, precision) for half in np.array_split(csi[rows], 2)]
        for rows in captures
    ]
    first = frames[np.array([rows[0] for rows in captures])]
    receivers = [re.findall(r"receiver\d+", PurePath(name).name) for name in first.capture]
    return CaptureFingerprints(
        halves=np.array(halves) @ _FINE_PROJECTION,
        device=first.device,
        model=np.strings.rstrip(first.device.astype(str), "0123456789"),
        day=first.time // 86_400,
        receiver=np.array(["".join(matches) for matches in receivers]),
        frequency=np.nan_to_num(first.frequency_mhz),
    )


def measure_differences(captures: CaptureFingerprints) -> dict[str, Difference]:
    """Compares fingerprints, grouped by what differs between their captures.

    Args:
        captures: The result of `estimate_capture_fingerprints`.

    Returns:
        The difference for each kind of pair that occurs.
    """
    device, model, day, receiver, frequency = (np.equal.outer(x, x) for x in captures[1:])
    pairs = {
        SAME_DAY: device & day & ~np.eye(len(device), dtype=bool),
        OTHER_DAY: device & ~day,
        OTHER_UNIT: ~device & model & ~day,
        OTHER_MODEL: ~model & ~day,
    }
    differences = {
        name: _summarize_pairs(captures.halves, is_pair & frequency, captures.device)
        for name, is_pair in pairs.items()
        if (is_pair & frequency).any()
    }
    if (is_reference := device & day & frequency & ~receiver).any():
        responses = _estimate_receiver_responses(captures, is_reference)
        is_pair = np.equal.outer(responses.frequency, responses.frequency)
        is_pair &= np.not_equal.outer(responses.receiver, responses.receiver)
        if is_pair.any():
            differences[OTHER_RECEIVER] = _summarize_pairs(
                responses.halves, is_pair, responses.receiver
            )
    return differences


def measure_gain_states(frames: Frames) -> dict[str, float]:
    """Measures the notch beside DC that a receiver has in one of its gain states.

    Args:
        frames: CSI on all subcarriers.

    Returns:
        Fractions by name. A statistic without any frame to compute it from is left out.
    """
    amplitudes = abs(select_strongest_antenna(frames.samples)[:, 0])
    inner, outer = (amplitudes[:, abs(SUBCARRIERS) == index].prod(1) for index in (1, 3))
    ratios = np.sqrt(inner / np.maximum(outer, np.finfo(outer.dtype).tiny))
    has_notch, streams = ratios < _NOTCH_THRESHOLD, encode_streams(frames)
    fractions = np.bincount(streams, has_notch) / np.bincount(streams)
    is_switching = np.minimum(fractions, 1 - fractions) > _MIN_STATE_FRACTION
    statistics = {"Frames with a notch": has_notch.mean()}
    if has_notch.mean() > _MIN_STATE_FRACTION:
        statistics["Median ratio of ±1 to ±3 in them"] = np.median(ratios[has_notch])
    statistics["Captures with both states"] = is_switching.mean()
    if is_switching.any():
        statistics["Median fraction with a notch in them"] = np.median(fractions[is_switching])
    return {name: float(value) for name, value in statistics.items()}


def _estimate_deviation(
    csi: Complex[np.ndarray, "rows 52"], precision: Complex[np.ndarray, "52 52"]
) -> Complex[np.ndarray, " 52"]:
    """Returns the estimator's e in h = (1 + e) * c, under a weak prior that does not shrink it."""
    weights = SUBCARRIER_COUNT / compute_mahalanobis(csi, precision)
    information = precision * ((csi.conj() * weights[:, None]).T @ csi)
    return np.linalg.solve(information + _PRIOR_PRECISION, information.sum(1) - len(csi))


def _estimate_receiver_responses(
    captures: CaptureFingerprints, is_reference: Bool[np.ndarray, "captures captures"]
) -> CaptureFingerprints:
    """Averages each receiver's offset from the others, per channel and half of the devices."""
    fingerprints, parities = captures.halves.mean(1), encode_labels(captures.device) % 2
    groups = defaultdict(list)
    for index in np.flatnonzero(is_reference.any(1)):
        offset = fingerprints[index] - _compute_median(fingerprints[is_reference[index]])
        # An offset from the mean of the n - 1 others is n / (n - 1) times that from all n.
        other_count = len(set(captures.receiver[is_reference[index]]))
        key = captures.receiver[index], captures.frequency[index]
        groups[key].append((index, offset * other_count / (other_count + 1)))
    first_indices, halves = [], []
    for group in groups.values():
        indices, offsets = map(np.array, zip(*group, strict=True))
        if len(set(parities[indices])) == 2:
            first_indices.append(indices[0])
            halves.append([_compute_median(offsets[parities[indices] == x]) for x in (0, 1)])
    return take_rows(captures, np.array(first_indices, int))._replace(halves=np.array(halves))


def _compute_median(rows: Complex[np.ndarray, "rows 52"]) -> Complex[np.ndarray, " 52"]:
    return np.median(rows.real, axis=0) + 1j * np.median(rows.imag, axis=0)


def _summarize_pairs(
    halves: Complex[np.ndarray, "items 2 52"],
    is_pair: Bool[np.ndarray, "items items"],
    groups: Shaped[np.ndarray, " items"],
) -> Difference:
    images = halves @ _IMAGE_PATTERN[:, None] / (_IMAGE_PATTERN @ _IMAGE_PATTERN)
    masks = [is_pair & (groups == name)[:, None] for name in np.unique(groups[is_pair.any(1)])]
    fine, image = (
        np.sqrt(np.maximum([np.median(squares[mask]) for mask in masks], 0))
        for squares in map(_compute_squared_distances, (halves - images * _IMAGE_PATTERN, images))
    )
    return Difference(len(masks), *np.percentile(fine, [50, 90]).tolist(), float(np.median(image)))


def _compute_squared_distances(
    halves: Complex[np.ndarray, "items 2 width"],
) -> Float[np.ndarray, "items items"]:
    """The product of two independent estimates of a difference has no bias from their noise."""
    products = (halves[:, 0] @ halves[:, 1].conj().T).real / halves.shape[-1]
    return np.add.outer(np.diag(products), np.diag(products)) - products - products.T


def _format_row(name: str, differences: dict[str, Difference]) -> list[object]:
    count, fine, high_fine, image = differences[name]
    cells: list[object] = [_format_percentage(value, 2) for value in (fine, high_fine, image)]
    if baseline := differences.get(_BASELINES.get(name, "")):
        squares = fine**2 - baseline.fine_structure**2, image**2 - baseline.iq_imbalance**2
        cells += [_format_percentage(max(square, 0) ** 0.5, 2) for square in squares]
    else:
        cells += [None, None]
    return [name, count, *cells]


def _format_percentage(fraction: float, digit_count: int) -> Number:
    return Number(fraction, f"{fraction:.{digit_count}%}")
