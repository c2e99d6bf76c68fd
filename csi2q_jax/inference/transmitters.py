"""The transmitters in a receiver's captures, as windows of frames, and their fingerprints."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Complex64, Float, Int

from csi2q_jax.datasets.checks.addresses import INJECTION_MACS
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.inference.enrollment import MIN_FRAMES
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.identification import Identification
from csi2q_jax.inference.pooling import Windows
from csi2q_jax.openset.fingerprint_scorer import project_statistics
from csi2q_jax.openset.plda_distances import Estimates
from csi2q_jax.openset.scorer import (
    WINDOW_LENGTHS,
    FrameFeatures,
    SufficientStatistics,
    compute_frame_statistics,
)
from csi2q_jax.utils.batching import map_rows
from csi2q_jax.utils.grouping import (
    encode_labels,
    find_run_starts,
    group_indices,
    subsample_per_class,
)

UNLABELED = ""
# More windows add time and no accuracy.
_MAX_WINDOW_COUNT = 12
_project_statistics = jax.jit(project_statistics)


class Transmitter(NamedTuple):
    """The usable frames of one address and label, or of one capture without an address.

    Attributes:
        name: Its address, or else its capture, for messages.
        label: The device that it claims to be, or `UNLABELED`.
        samples: The frames, ordered by window.
        window_ids: The window of each frame. No window spans two captures.
        capture_ids: The capture of each window.
    """

    name: str
    label: str
    samples: Complex64[np.ndarray, "frames antennas 52"]
    window_ids: Int[np.ndarray, " frames"]
    capture_ids: Int[np.ndarray, " windows"]

    @property
    def window_weights(self) -> Float[np.ndarray, " windows"]:
        """Weights that add up to 1 in each capture, whose windows share one offset."""
        return 1 / np.bincount(self.capture_ids)[self.capture_ids]

    def select_windows(self, indices: Int[np.ndarray, " selected"]) -> Transmitter:
        """Returns the transmitter with only the windows at the ascending `indices`."""
        mask = np.isin(self.window_ids, indices)
        return self._replace(
            samples=self.samples[mask],
            window_ids=encode_labels(self.window_ids[mask]),
            capture_ids=self.capture_ids[indices],
        )


class Measurement(NamedTuple):
    """A model's results for one transmitter.

    Attributes:
        features: The network's results for each frame.
        statistics: The scorer's statistics of each window.
        estimates: The fingerprint of each window.
    """

    features: FrameFeatures
    statistics: SufficientStatistics
    estimates: Estimates


def group_transmitters(model: Fingerprinter, frames: Frames) -> list[Transmitter]:
    """Divides frames by transmitter, and into windows.

    Args:
        model: Decides which frames are usable.
        frames: Frames in the model's component order, whose `device` is a label or `UNLABELED`.

    Returns:
        The transmitters with at least `MIN_FRAMES` usable frames in one capture.
    """
    captures, transmitters = encode_labels(frames.capture), []
    # An injection tool's address is shared, so it does not link two captures.
    has_address = ~np.isin(frames.mac, ["", *INJECTION_MACS])
    sources = np.where(has_address, encode_labels(frames.mac) + captures.max() + 1, captures)
    keys = encode_labels(sources * len(frames) + encode_labels(frames.device))
    for rows in group_indices(keys):
        if windows := _select_windows(model, frames.samples, rows, captures):
            first = rows[0]
            transmitters.append(
                Transmitter(
                    name=str(frames.mac[first] if has_address[first] else frames.capture[first]),
                    label=str(frames.device[first]),
                    samples=model.prepare_samples(frames.samples[np.concatenate(windows)]),
                    window_ids=np.repeat(np.arange(len(windows)), [*map(len, windows)]),
                    capture_ids=encode_labels(captures[[window[0] for window in windows]]),
                )
            )
    return transmitters


def measure_transmitter(model: Fingerprinter, transmitter: Transmitter) -> Measurement:
    """Applies `model`, which has the fingerprint scorer, to the windows of `transmitter`."""
    state, features = model.open_set.scorer, model.extract_features(transmitter.samples)
    statistics = map_rows(
        functools.partial(compute_frame_statistics, model.scorer, state), features
    )
    starts = find_run_starts(transmitter.window_ids)
    statistics = jax.tree.map(lambda values: np.add.reduceat(values, starts), statistics)
    estimates = map_rows(
        functools.partial(_project_statistics, state), statistics, batch_size=_MAX_WINDOW_COUNT
    )
    return Measurement(features, statistics, estimates)


def identify_transmitter(model: Fingerprinter, measurement: Measurement) -> Identification:
    """Returns the one decision of `model` on all windows of `measurement` together."""
    pooled = jax.tree.map(lambda values: values.sum(0, keepdims=True), measurement.statistics)
    return identify_windows(model, pooled)


def identify_windows(model: Fingerprinter, statistics: SufficientStatistics) -> Identification:
    """Returns the decision of `model` on each row of `statistics`."""
    zeros = np.zeros(len(statistics.frame_count), int)
    windows = Windows(np.full(len(zeros), ""), zeros, zeros.astype(float), zeros, statistics)
    return model.predict_windows(windows)


def _select_windows(
    model: Fingerprinter,
    samples: Complex64[np.ndarray, "frames antennas 52"],
    rows: Int[np.ndarray, " selected"],
    captures: Int[np.ndarray, " frames"],
) -> list[Int[np.ndarray, " _"]]:
    """Returns the usable rows of evenly spaced windows."""
    windows = [
        rows[window]
        for capture in group_indices(encode_labels(captures[rows]))
        for window in np.array_split(capture, max(len(capture) // WINDOW_LENGTHS[-1], 1))
        if len(window) >= MIN_FRAMES
    ]
    if not windows:
        return []
    windows = [
        windows[x] for x in subsample_per_class(np.zeros(len(windows), int), _MAX_WINDOW_COUNT)
    ]
    selected = np.concatenate(windows)
    usable = selected[model.extract_features(samples[selected]).frame_weights >= 1]
    windows = [np.intersect1d(window, usable) for window in windows]
    return [window for window in windows if len(window) >= MIN_FRAMES]
