"""Fine-tuning: what a run takes from `train.initial_model`, and what `train.frozen` keeps fixed."""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from immutabledict import immutabledict

from csi2q_jax.config.schema import Settings
from csi2q_jax.datasets.checks.problems import format_list
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.order_likelihood import MAX_EVIDENCE_FRAME_COUNT
from csi2q_jax.errors import InputError
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.orientation import Source, infer_swap
from csi2q_jax.models.architecture import FINGERPRINT, PRIMARY, Architecture
from csi2q_jax.registry import FRONT_ENDS
from csi2q_jax.utils.storage import Tree

PARTS = ("estimator", "front_end", "extractor", "embedding")
"""The names that `train.frozen` accepts."""
NETWORK_SECTIONS = ("model.", "transform.")
"""The prefixes of the settings that the initial model's architecture replaces."""
_CLASSIFIER, _HIDDEN_LAYER = "classifier", "Dense_0"
type ModelLoader = Callable[[str], Fingerprinter]


@dataclasses.dataclass(frozen=True, eq=False)
class InitialModel:
    """The model that a run starts from.

    Attributes:
        model: The saved model.
        frozen: Those of `PARTS` that stay as they are.
    """

    model: Fingerprinter
    frozen: tuple[str, ...]

    @functools.cached_property
    def digest(self) -> str:
        """A SHA-256 hash of all that carries over, which is equal for a directory and its zip."""
        model = self.model
        header = model.devices, model.logit_indices, model.architecture.to_json()
        content = hashlib.sha256(json.dumps([header, model.card.frame_hashes]).encode())
        for leaf in jax.tree.leaves(model.weights):
            content.update(np.asarray(leaf).tobytes())
        return content.hexdigest()

    @property
    def frozen_paths(self) -> tuple[tuple[str, ...], ...]:
        """The subtrees of `TrainState.params` that the optimizer must not change."""
        branches = self.model.architecture.branches
        paths: dict[str, list[tuple[str, ...]]] = {
            "front_end": [("front_ends",)],
            "extractor": [("params", name) for name in branches],
            "embedding": [("params", _CLASSIFIER, _HIDDEN_LAYER)],
        }
        return tuple(path for part in self.frozen for path in paths.get(part, ()))

    def get_front_end_state(self, branch_name: str) -> Tree | None:
        """Returns the state that carries over to the branch `branch_name`, or None to fit one."""
        # No layer reads the estimator, so it is free to follow the new captures.
        if branch_name == FINGERPRINT and "estimator" not in self.frozen:
            return None
        return dict(self.model.weights.get("front_ends", {}).get(branch_name, {})) or None

    def adopt_architecture(self, configured: Architecture) -> Architecture:
        """Returns the model's network, with the classes and the estimator of `configured`."""
        stored = self.model.architecture
        branches = {k: v for k, v in stored.branches.items() if k != FINGERPRINT}
        branches |= {k: v for k, v in configured.branches.items() if k == FINGERPRINT}
        if (front_end := branches[PRIMARY].front_end).name == "preamble":
            # `train.learn_transform` is a setting of this run, and not part of the network.
            is_trained = configured.branches[PRIMARY].front_end.kwargs.get("trainable", False)
            front_end = FRONT_ENDS.resolve(
                "preamble", {**front_end.kwargs, "trainable": is_trained}
            )
            branches[PRIMARY] = branches[PRIMARY]._replace(front_end=front_end)
        return dataclasses.replace(
            stored, class_count=configured.class_count, branches=immutabledict(branches)
        )

    def copy_weights(
        self, params: Tree, collections: Tree, devices: Sequence[str]
    ) -> tuple[Tree, Tree]:
        """Replaces random weights with the model's.

        Args:
            params: A new `TrainState.params`. A_T and the logits of new devices are kept from it.
            collections: A new `TrainState.collections`.
            devices: The run's device names, in class order.

        Returns:
            The two trees.

        Raises:
            InputError: The model's weights do not match its modules.
        """
        weights, logits = self.model.weights, self._get_logit_indices()
        targets = [index for index, name in enumerate(devices) if name in logits]
        sources = [logits[devices[index]] for index in targets]

        def copy_logits(random: np.ndarray, stored: np.ndarray) -> np.ndarray:
            result = np.array(random)
            result[..., targets] = stored[..., sources]
            return result

        stored_classifier = weights["params"][_CLASSIFIER]
        classifier = stored_classifier | {
            name: jax.tree.map(copy_logits, layer, stored_classifier[name])
            for name, layer in params["params"][_CLASSIFIER].items()
            if name != _HIDDEN_LAYER
        }
        copied = (
            params | {"params": weights["params"] | {_CLASSIFIER: classifier}},
            {name: weights.get(name) for name in collections},
        )
        if jax.tree.map(np.shape, copied) != jax.tree.map(np.shape, (params, collections)):
            raise InputError(
                "The weights of train.initial_model do not match its extractor. Use the version of "
                "the plugin that the model was trained with."
            )
        return copied

    def summarize(self, devices: Sequence[str]) -> dict[str, Any]:
        """Returns the card's "initial_model" for a run on `devices`. It holds no path."""
        return {
            "sha256": self.digest,
            "frozen": list(self.frozen),
            "shared_devices": sorted(self._get_logit_indices().keys() & set(devices)),
        }

    def _get_logit_indices(self) -> dict[str, int]:
        pairs = zip(self.model.devices, self.model.logit_indices, strict=True)
        return {name: index for name, index in pairs if index >= 0}


def load_initial_model(
    settings: Settings, load_model: ModelLoader | None = None
) -> InitialModel | None:
    """Reads `train.initial_model`, and checks the other settings against it.

    Args:
        settings: The run's settings.
        load_model: Replaces `Fingerprinter.load`.

    Returns:
        The model, or None for a run from random weights.

    Raises:
        InputError: The model cannot be read, or lacks a part that a setting needs.
    """
    path, names = settings.train.initial_model, settings.train.frozen.split(",")
    frozen = {name.strip() for name in names} - {""}
    if not path:
        return None
    if invalid := sorted(frozen - set(PARTS)):
        raise InputError(
            f"train.frozen must list parts among {', '.join(PARTS)}, got {invalid[0]!r}."
        )
    try:
        model = (load_model or Fingerprinter.load)(path)
    except InputError as error:
        raise InputError(f"train.initial_model: {error}") from None
    if "estimator" in frozen and FINGERPRINT not in model.architecture.branches:
        raise InputError(f"{path}: has no estimator. Remove estimator from train.frozen.")
    front_end, extractor = model.architecture.branches[PRIMARY]
    is_trainable = any(x.front_end().trainable for x in model.architecture.branches.values())
    if "front_end" in frozen and not (is_trainable or settings.train.learn_transform):
        raise InputError(f"{path}: has no trainable front end. Remove front_end from train.frozen.")
    if settings.auxiliary_weight and not extractor:
        raise InputError(
            f"{path}: has model.extractor=none, and auxiliary learning needs an extractor. Set "
            "auxiliary.weight=0."
        )
    if settings.train.learn_transform and not (extractor and front_end.name == "preamble"):
        raise InputError(f"{path}: does not use the transform. Set train.learn_transform=False.")
    return InitialModel(model, tuple(part for part in PARTS if part in frozen))


def check_initial_model(
    initial: InitialModel, settings: Settings, frames: Frames, configured: Architecture
) -> list[str]:
    """Compares the initial model with a run's frames and settings.

    Args:
        initial: The initial model.
        settings: The run's settings.
        frames: The frames to enroll.
        configured: The architecture that `settings` describe.

    Returns:
        Warnings.

    Raises:
        InputError: The model cannot read the frames, or the scorer does not use a frozen part.
    """
    path, card, notes = settings.train.initial_model, initial.model.card, []
    if card.sample_width != frames.samples.shape[-1]:
        raise InputError(
            f"{path}: was trained on frames of {card.sample_width} values, and these have "
            f"{frames.samples.shape[-1]}. Fine-tune a model of CSI on CSI, and one of IQ on IQ."
        )
    name, rows = next(iter(frames.group_rows_by_capture().items()))
    source = Source(name, frames.receiver, frames.get_component_order(name))
    if frames.is_csi and infer_swap(card, source, frames.samples[rows[:MAX_EVIDENCE_FRAME_COUNT]]):
        raise InputError(
            f"{path}: was trained on CSI whose real and imaginary parts are exchanged relative to "
            f"{name}, so its weights do not apply. Train without train.initial_model."
        )
    if "estimator" in initial.frozen and FINGERPRINT not in configured.branches:
        raise InputError("This run's scorer uses no estimator. Remove estimator from train.frozen.")
    if card.receiver != frames.receiver:
        notes.append(
            f"The initial model is for {card.receiver}, and the frames are from {frames.receiver}. "
            "Its front ends are not refitted, so training from random weights may do better."
        )
    if absent := sorted(set(initial.model.devices) - set(frames.names)):
        notes.append(
            f"The training data lacks {format_list(absent)} of the initial model, which the new "
            "model treats as unknown."
        )
    changed = sorted(x for x in settings.changed_names if x.startswith(NETWORK_SECTIONS))
    if changed and initial.adopt_architecture(configured) != configured:
        notes.append(
            f"The network is the initial model's, which differs from the settings. Ignored: "
            f"{format_list(changed)}."
        )
    return notes
