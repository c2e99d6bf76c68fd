"""A trained model: loading, saving, and identification."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Complex, Complex64, Float, Float64, Int, Shaped

from csi2q_jax.captures.capture import Capture, ComponentOrder
from csi2q_jax.datasets.frames import select_strongest_antenna
from csi2q_jax.errors import InputError
from csi2q_jax.inference import serialization
from csi2q_jax.inference.card import ModelCard
from csi2q_jax.inference.cascade import measure_frames
from csi2q_jax.inference.compatibility import CompatibilityFilter
from csi2q_jax.inference.differentiable import DifferentiableModel, require_window
from csi2q_jax.inference.execution import map_frames, select_execution
from csi2q_jax.inference.identification import (
    UNKNOWN,
    UNUSABLE,
    Identification,
    concatenate_identifications,
)
from csi2q_jax.inference.orientation import orient_array
from csi2q_jax.inference.pooling import Windows, pool_by_mac
from csi2q_jax.inference.scoring import (
    compute_sample_activations,
    compute_sample_statistics,
    decide_frames,
    extract_features,
)
from csi2q_jax.models.architecture import Architecture
from csi2q_jax.models.network import Variables
from csi2q_jax.openset.decision import Decision, OpenSetState, decide
from csi2q_jax.openset.fingerprint_scorer import FingerprintScorer
from csi2q_jax.openset.scorer import (
    FrameFeatures,
    SufficientStatistics,
)
from csi2q_jax.registry import SCORERS, Component
from csi2q_jax.utils.batching import map_rows, take_rows
from csi2q_jax.utils.paths import parse_path


class _RowLabels(NamedTuple):
    """The fields of `Windows` that identify a row."""

    mac: Shaped[np.ndarray, " rows"]
    first_frame: Int[np.ndarray, " rows"]
    time: Float64[np.ndarray, " rows"]
    length: Int[np.ndarray, " rows"]


@dataclasses.dataclass(frozen=True, eq=False)
class Fingerprinter(DifferentiableModel):
    """An open-set classifier: it identifies the enrolled devices and rejects unknown ones.

    Attributes:
        devices: The enrolled devices' names, in class order.
        card: What the model was trained on.
        architecture: The network's components and sizes.
        weights: The network's Flax variables.
        logit_indices: Each device's logit, or -1 if it was enrolled after training.
        scorer_component: The open-set scorer's name and keyword arguments.
        open_set: The scorer's state and the thresholds.
    """

    devices: tuple[str, ...]
    card: ModelCard
    architecture: Architecture
    weights: Variables = dataclasses.field(repr=False)
    logit_indices: tuple[int, ...] = dataclasses.field(repr=False)
    scorer_component: Component
    open_set: OpenSetState = dataclasses.field(repr=False)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Fingerprinter:
        """Loads a model of any released format version. No code in it is run.

        Args:
            path: A model directory, or a zip archive of one, which may be a gs:// URL.

        Returns:
            The model.

        Raises:
            InputError: The model is missing or corrupt, or uses a component that is not registered.
        """
        path = parse_path(path)
        header, arrays = serialization.read_model(path, "fingerprinter")
        with serialization.translate_header_errors(path):
            try:
                architecture = Architecture.from_json(header["architecture"])
                scorer_component = SCORERS.resolve(**header["scorer"])
            except InputError as error:
                raise InputError(f"{path}: {error}") from None
            model = cls(
                devices=tuple(header["devices"]),
                card=ModelCard(**header["card"]),
                architecture=architecture,
                weights=arrays["weights"],
                logit_indices=tuple(header["logit_indices"]),
                scorer_component=scorer_component,
                open_set=OpenSetState(**arrays["open_set"]),
            )
        if len(model.devices) != len(model.logit_indices):
            raise serialization.CorruptModelError(path, "its device names do not match its weights")
        return model

    def save(self, path: str | os.PathLike[str]) -> None:
        """Saves the model atomically.

        Args:
            path: A new directory, or a new archive if the name ends in .zip. It may be a gs:// URL.

        Raises:
            InputError: `path` exists. Nothing is overwritten.
        """
        header = {
            "devices": self.devices,
            "logit_indices": self.logit_indices,
            "card": dataclasses.asdict(self.card),
            "architecture": self.architecture.to_json(),
            "scorer": self.scorer_component.to_json(),
        }
        arrays = {"weights": self.weights, "open_set": self.open_set._asdict()}
        serialization.write_model(parse_path(path), "fingerprinter", header, arrays)

    def identify(
        self,
        csi: Capture | Complex[np.ndarray, "*frames 52"],
        window: int = 1,
        *,
        any_receiver: bool = False,
        component_order: ComponentOrder = "unknown",
    ) -> Identification:
        """Identifies the transmitter of each frame, or of each window of frames.

        Args:
            csi: A capture, or one transmitter's array of shape `[52]`, `[frames, 52]` or
                `[frames, antennas, 52]`.
            window: Number of one transmitter's frames per decision.
            any_receiver: Accept a capture that does not match the training conditions.
            component_order: The order of Nexmon captures that do not show theirs.

        Returns:
            One prediction per window, ordered by first frame.

        Raises:
            InputError: The shape or `window` is invalid, or the capture is incompatible.
        """
        if isinstance(csi, Capture):
            parts = list(
                self.identify_parts(
                    [csi],
                    "The capture",
                    window,
                    any_receiver=any_receiver,
                    component_order=component_order,
                )
            )
        else:
            samples = orient_array(self.card, self.prepare_samples(csi))
            labels = _label_frames(np.zeros(len(samples), "U1"), np.zeros(len(samples)), 0)
            parts = list(self._identify_batches([(samples, labels)], window))
        if len(parts) == 1:
            return parts[0]
        predictions = concatenate_identifications(parts)
        return predictions.take(np.argsort(predictions.frame))

    def identify_parts(
        self,
        parts: Iterable[Capture],
        name: str,
        window: int = 1,
        *,
        any_receiver: bool = False,
        component_order: ComponentOrder = "unknown",
    ) -> Iterator[Identification]:
        """Identifies a capture part by part, in bounded memory.

        Args:
            parts: The consecutive parts of one capture, as from `iter_capture`.
            name: The capture's name, for error messages.
            window: Number of one transmitter's frames per decision.
            any_receiver: Accept a capture that does not match the training conditions.
            component_order: The order of Nexmon captures that do not show theirs.

        Returns:
            An iterator over the predictions of each part. Incomplete windows come last.
        """

        def iter_batches() -> Iterator[tuple[np.ndarray, _RowLabels]]:
            frame_count = 0
            checker = CompatibilityFilter(self.card, name, any_receiver, component_order)
            for part, _ in checker.iter_parts(parts):
                yield (
                    self.prepare_samples(part.csi),
                    _label_frames(part.mac, part.time, frame_count),
                )
                frame_count += len(part)

        return self._identify_batches(iter_batches(), window)

    def extract_features(self, csi: Complex[np.ndarray, "*frames width"]) -> FrameFeatures:
        """Applies the network.

        Args:
            csi: One or more frames, in a shape that `identify` accepts.

        Returns:
            The logits and embeddings, as NumPy arrays.
        """
        samples = self.prepare_samples(csi)
        return map_rows(self._bind_network(extract_features, len(samples)), samples)

    def compute_statistics(self, csi: Complex[np.ndarray, "*frames width"]) -> SufficientStatistics:
        """Computes the scorer's statistics, which add up to those of a window.

        Args:
            csi: Frames in a shape that `identify` accepts.

        Returns:
            One row per frame, as NumPy arrays.
        """
        samples = self.prepare_samples(csi)
        if len(samples) == 0:
            placeholder = np.zeros((1, *samples.shape[1:]), samples.dtype)
            return take_rows(self.compute_statistics(placeholder), slice(0))
        return self._map_frames(self._bind_model(compute_sample_statistics, len(samples)), samples)

    def compute_activations(
        self, csi: Complex[np.ndarray, "*frames width"]
    ) -> Float[np.ndarray, "frames *shape"]:
        """Computes the vectors that the scorer compares.

        Args:
            csi: One or more frames, in a shape that `identify` accepts.

        Returns:
            The result of `Scorer.compute_activations`.
        """
        samples = self.prepare_samples(csi)
        return map_rows(self._bind_model(compute_sample_activations, len(samples)), samples)

    def predict_windows(self, windows: Windows) -> Identification:
        """Decides on pooled statistics.

        Args:
            windows: Sums of rows of `compute_statistics`.

        Returns:
            One prediction per window.
        """
        decide_batch = functools.partial(
            select_execution(decide, len(windows.length)), self.scorer, self._device_open_set
        )
        labels = _RowLabels(*windows[:-1])
        decision = map_rows(decide_batch, windows.statistics) if len(labels.mac) else None
        return self._to_identification(decision, labels)

    def prepare_samples(
        self, csi: Complex[np.ndarray, "*frames width"]
    ) -> Complex64[np.ndarray, "frames antennas width"]:
        """Validates an array, and selects the antennas that the model uses.

        Args:
            csi: Frames in a shape that `identify` accepts.

        Returns:
            The frames with an antenna axis.

        Raises:
            InputError: The type or shape is invalid.
        """
        samples = self._reshape_samples(np.asarray(csi)).astype(np.complex64, copy=False)
        return select_strongest_antenna(samples) if self.card.antennas == "strongest" else samples

    def _identify_batches(
        self, batches: Iterable[tuple[Any, _RowLabels]], window: int
    ) -> Iterator[Identification]:
        require_window(window)
        if window == 1:
            return (self._identify_frames(samples, labels) for samples, labels in batches)
        parts = (Windows(*labels, samples) for samples, labels in batches)
        model = self.architecture, self.scorer, self._device_weights, self._device_open_set
        measure = functools.partial(measure_frames, *model, self.compute_statistics)
        return map(self.predict_windows, pool_by_mac(parts, window, measure))

    def _identify_frames(self, samples: np.ndarray, labels: _RowLabels) -> Identification:
        decide_batch = self._bind_model(decide_frames, len(samples))
        # A lone frame gets the smallest fast batch: XLA multiplies one row slower than two.
        batch_size = 2 if len(samples) == 1 and labels.first_frame[0] == 0 else 0
        decision = (
            self._map_frames(decide_batch, samples, None, batch_size) if len(samples) else None
        )
        return self._to_identification(decision, labels)

    def _to_identification(self, decision: Decision | None, labels: _RowLabels) -> Identification:
        if decision is None:
            decision = Decision(np.zeros((0, len(self.devices) + 1), "f4"), np.zeros((0, 2), int))
        probabilities, indices = map(np.asarray, decision)
        best_match, device = self._names[indices.T]
        return Identification(
            frame=labels.first_frame,
            time=labels.time,
            mac=labels.mac,
            device=device,
            best_match=best_match,
            unknown_score=probabilities[:, -1],
            frames=labels.length,
            probabilities=probabilities,
        )

    def _bind_network(self, function: Callable[..., Any], row_count: int) -> Callable[..., Any]:
        function = select_execution(function, row_count)
        return functools.partial(function, self.architecture, self.scorer, self._device_weights)

    def _bind_model(self, function: Callable[..., Any], row_count: int) -> Callable[..., Any]:
        return functools.partial(self._bind_network(function, row_count), self._device_open_set)

    @property
    def _map_frames(self) -> Callable[..., Any]:
        """Another scorer's statistics may have an antenna axis."""
        return map_frames if type(self.scorer) is FingerprintScorer else map_rows

    @functools.cached_property
    def _names(self) -> np.ndarray:
        """The last three are at `REJECTED_INDEX`, `UNUSABLE_INDEX` and `NO_MATCH_INDEX`."""
        return np.array([*self.devices, UNKNOWN, UNUSABLE, ""])


def _label_frames(mac: np.ndarray, time: np.ndarray, first_index: int) -> _RowLabels:
    indices = np.arange(first_index, first_index + len(mac))
    return _RowLabels(mac, indices, time, np.ones(len(mac), int))
