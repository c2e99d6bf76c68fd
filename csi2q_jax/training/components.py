"""The components and the architecture that the settings select."""

import dataclasses
from typing import NamedTuple

from immutabledict import immutabledict

# These imports register the built-in components.
import csi2q_jax.losses
import csi2q_jax.openset.decision  # noqa: F401
from csi2q_jax.config.schema import Kwargs, OpenSetSettings, Settings
from csi2q_jax.config.selection import select_extractor, select_scorer
from csi2q_jax.errors import InputError
from csi2q_jax.models.architecture import FINGERPRINT, PRIMARY, RESIDUAL, Architecture, Branch
from csi2q_jax.models.extractors import BUILT_IN_EXTRACTORS
from csi2q_jax.openset.scorer import build_scorer
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT
from csi2q_jax.registry import AUGMENTATIONS, EXTRACTORS, FRONT_ENDS, LOSSES, SCORERS, Component


class Components(NamedTuple):
    """The registered components of a run. None means that the run does not use one."""

    front_end: Component
    extractor: Component | None
    augmentation: Component | None
    pretraining_loss: Component | None
    loss: Component
    scorer: Component


def resolve_components(settings: Settings, is_csi: bool = True) -> Components:
    """Looks up every component that the settings name.

    A built-in component receives its dedicated settings, such as `model.channels`, as keyword
    arguments. Explicit keyword arguments take precedence.

    Args:
        settings: The settings of a run.
        is_csi: False for time-domain preambles, which only a network can read.

    Returns:
        The components.

    Raises:
        InputError: A component is not registered, or does not accept its keyword arguments.
    """
    train = settings.train
    augmentation = pretraining_loss = None
    if train.augmentation:
        augmentation = AUGMENTATIONS.resolve(train.augmentation, train.augmentation_kwargs)
    if train.pretraining_loss:
        pretraining_loss = LOSSES.resolve(train.pretraining_loss, train.pretraining_loss_kwargs)
    return Components(
        front_end=_resolve_front_end(settings),
        extractor=_resolve_extractor(settings, is_csi),
        augmentation=augmentation,
        pretraining_loss=pretraining_loss,
        loss=LOSSES.resolve(train.loss, train.loss_kwargs),
        scorer=_resolve_scorer(settings.openmax, select_scorer(settings, is_csi)),
    )


def build_architecture(settings: Settings, class_count: int, sample_width: int) -> Architecture:
    """Describes the target network.

    Args:
        settings: The settings of a run.
        class_count: Number of enrolled devices.
        sample_width: 52 for CSI, or the length of a time-domain preamble, which has no residual
            features.

    Returns:
        The architecture.

    Raises:
        InputError: No branch has an extractor.
    """
    model, is_csi = settings.model, sample_width == SUBCARRIER_COUNT
    components = resolve_components(settings, is_csi)
    branches = {PRIMARY: Branch(components.front_end, components.extractor)}
    if model.residual_width and is_csi:
        layers = EXTRACTORS.resolve(
            "dense", {"channels": model.residual_width, "dtype": model.dtype}
        )
        branches[RESIDUAL] = Branch(FRONT_ENDS.resolve("residual"), layers)
    elif components.extractor is None:
        raise InputError("These frames are preambles, which need a model.extractor. Set one.")
    if FINGERPRINT in build_scorer(components.scorer).branch_inputs:
        branches[FINGERPRINT] = Branch(FRONT_ENDS.resolve("fingerprint"), None)
    return Architecture(
        class_count, immutabledict(branches), model.embedding, model.cosine, model.dtype
    )


def _resolve_front_end(settings: Settings) -> Component:
    model, kwargs = settings.model, {}
    if model.front_end == "preamble":
        transform = dataclasses.asdict(settings.transform)
        if set(transform["tone_weights"]) == {1.0}:
            transform["tone_weights"] = 1.0
        kwargs = {"transform": transform, "trainable": settings.train.learn_transform}
    return FRONT_ENDS.resolve(model.front_end, {**kwargs, **model.front_end_kwargs})


def _resolve_extractor(settings: Settings, is_csi: bool) -> Component | None:
    model, name = settings.model, select_extractor(settings, is_csi)
    if name == "none":
        return None
    kwargs = (
        {"channels": model.channels, "dtype": model.dtype} if name in BUILT_IN_EXTRACTORS else {}
    )
    return EXTRACTORS.resolve(name, {**kwargs, **model.extractor_kwargs})


def _resolve_scorer(settings: OpenSetSettings, name: str) -> Component:
    weibull = {"distance_weight": settings.distance_weight, "tail_size": settings.tail}
    prototypes = {"prototype_count": settings.prototypes} if settings.prototypes else {}
    built_in_kwargs: dict[str, Kwargs] = {
        "fingerprint": prototypes,
        "prototype": weibull | prototypes | {"normalization_exponent": settings.contrast},
        "openmax": weibull,
    }
    component = SCORERS.resolve(name, {**built_in_kwargs.get(name, {}), **settings.scorer_kwargs})
    # An invalid scorer must fail before the data is read.
    build_scorer(component)
    return component
