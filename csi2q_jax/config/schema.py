"""Every setting, with its type, default, description and range. The presets override a few."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from immutabledict import immutabledict

from csi2q_jax.config.fields import Constraint, make_field, require_choice, require_range
from csi2q_jax.config.simulator import DEVICES, FRAMES, LOCATIONS, SimulatorSettings
from csi2q_jax.errors import InputError
from csi2q_jax.utils.paths import require_local

type Kwargs = Mapping[str, Any]


_PAPER_AUXILIARY_WEIGHT = 0.3
_UNIT, _FRACTION = require_range(0, 1), require_range(0, 0.9)
_SEED, _WEIGHT = require_range(0, 2**31 - 1), require_range(0, 1000)
_LEARNING_RATE, _EPOCHS = require_range(1e-8, 1), require_range(1, 100_000)
_GAIN = require_range(0, 10)
_SAMPLE_RATE = Constraint("0, or from 20e6 to 1e9", lambda rate: rate == 0 or 20e6 <= rate <= 1e9)
_PER_SUBCARRIER = Constraint("52 numbers", lambda weights: len(weights) == 52 and any(weights))


def _make_kwargs_field(component_setting: str) -> Any:
    return make_field(immutabledict(), f"Keyword arguments of {component_setting}")


@dataclass(frozen=True)
class DataSettings:
    """The source of the frames, and their splits."""

    path: str = make_field("", "Directory of captures. Without a source, devices are simulated")
    test_path: str = make_field("", "Directory of test captures. Without it, some are held out")
    iq_path: str = make_field("", "Directory of IQ recordings to estimate CSI from")
    dataset: str = make_field("", "Name of a published data set")
    dataset_dir: str = make_field("", "Directory of prepared data sets (~/tensorflow_datasets)")
    manual_dir: str = make_field("", "Directory of manually downloaded source files")
    mac_names: str = make_field("", "CSV file that maps MAC addresses to device names")
    component_order: str = make_field(
        "unknown",
        "How old Nexmon firmware stored complex values, for captures that do not show it",
        require_choice("unknown", "real_first", "imaginary_first"),
    )
    min_frames: int = make_field(
        20, "Devices with fewer frames are excluded from training", require_range(4, 10**9)
    )
    max_frames: int = make_field(
        0, "Maximum number of training frames per device; 0 is no limit", require_range(0, 10**9)
    )
    max_examples: int = make_field(
        1_000_000,
        "Frames times antennas to load from a directory; a larger one is sampled; 0 is no limit",
        require_range(0, 10**12),
    )
    strangers: str = make_field("", "Comma-separated devices to hold out as unknown devices")
    antennas: str = make_field(
        "all", "Antennas of a frame that the model uses", require_choice("all", "strongest")
    )
    split: str = make_field(
        "captures",
        "Hold out whole captures or random frames",
        require_choice("captures", "random"),
    )
    test_fraction: float = make_field(0.2, "Fraction held out without data.test_path", _FRACTION)
    seed: int = make_field(0, "Seed of the splits and the simulator", _SEED)
    estimator: str = make_field(
        "ls",
        "Channel estimator for IQ; none trains on the IQ samples",
        require_choice("ls", "mmse", "none"),
    )
    sample_rate: float = make_field(
        0.0, "Sample rate of IQ recordings in Hz; 0 uses their metadata, or 20e6", _SAMPLE_RATE
    )
    equalise: bool = make_field(False, "Equalize the channel of IQ recordings")


@dataclass(frozen=True)
class TransformSettings:
    """The `TransformParams` of the preamble front end."""

    unwrapping: float = make_field(1.0, "Strength of phase unwrapping", _UNIT)
    jitter: float = make_field(0.0, "Strength of jitter correction; above 0 drops frames", _UNIT)
    jitter_softness: float = make_field(
        0.0, "Transition width of jitter detection in radians", require_range(0, 4)
    )
    division: float = make_field(1.0, "Strength of cyclic shift division", _UNIT)
    derotation: float = make_field(1.0, "Strength of timing offset removal", _UNIT)
    clipping: float = make_field(0.5, "Limits subcarrier ratios to 1 / clipping", _GAIN)
    tone_weights: tuple[float, ...] = make_field(
        (1.0,) * 52, "Weight of each subcarrier", _PER_SUBCARRIER
    )
    synthesis: float = make_field(1.0, "Strength of preamble synthesis", _UNIT)
    stf_weight: float = make_field(1.0, "Weight of the L-STF", _GAIN)
    ltf_weight: float = make_field(1.0, "Weight of the L-LTF", _GAIN)
    window: float = make_field(1.0, "Strength of the window at the field boundaries", _UNIT)


@dataclass(frozen=True)
class ModelSettings:
    """The network's architecture."""

    front_end: str = make_field(
        "preamble", "Input of the extractor: preamble, residual or a plugin's front end"
    )
    front_end_kwargs: Kwargs = _make_kwargs_field("model.front_end")
    extractor: str = make_field(
        "auto",
        "Architecture of the source and target feature extractors: tcn, cnn, rnn, dense, none or a "
        "plugin's extractor; auto is tcn where another setting needs one, and otherwise none",
    )
    extractor_kwargs: Kwargs = _make_kwargs_field("model.extractor")
    channels: int = make_field(8, "Width of the built-in extractors", require_range(1, 1024))
    residual_width: int = make_field(
        256,
        "Width of the layers on the whitened residual features; 0 removes them",
        require_range(0, 4096),
    )
    embedding: int = make_field(
        64, "Width of the classifier's hidden layer", require_range(2, 1024)
    )
    cosine: bool = make_field(True, "Use scaled cosine similarities as logits")
    dtype: str = make_field(
        "float32", "Computation type of the built-in layers", require_choice("float32", "bfloat16")
    )


@dataclass(frozen=True)
class TrainSettings:
    """The optimization of the target network."""

    initial_model: str = make_field("", "A saved model to fine-tune, instead of random weights")
    frozen: str = make_field(
        "",
        "Comma-separated parts of train.initial_model to keep unchanged: estimator, front_end, "
        "extractor, embedding",
    )
    epochs: int = make_field(12, "Passes over every antenna of every frame", _EPOCHS)
    min_steps: int = make_field(1000, "Minimum number of steps", require_range(0, 10**8))
    batch_size: int = make_field(
        256, "Global batch size, over all accelerators", require_range(1, 2**16)
    )
    learning_rate: float = make_field(
        4e-3, "Initial learning rate of the cosine schedule", _LEARNING_RATE
    )
    weight_decay: float = make_field(0.05, "Decoupled weight decay of AdamW", _GAIN)
    label_smoothing: float = make_field(0.1, "Label smoothing of the target loss", _FRACTION)
    echoes: float = make_field(0.1, "Tap amplitude of the multipath augmentation", _UNIT)
    augmentation: str = make_field("", "A plugin's augmentation, applied before train.echoes")
    augmentation_kwargs: Kwargs = _make_kwargs_field("train.augmentation")
    loss: str = make_field("cross_entropy", "Target loss: cross_entropy or a plugin's loss")
    loss_kwargs: Kwargs = _make_kwargs_field("train.loss")
    pretraining_loss: str = make_field(
        "", "Loss of an optional first phase, as long as the one with train.loss"
    )
    pretraining_loss_kwargs: Kwargs = _make_kwargs_field("train.pretraining_loss")
    pretraining_learning_rate: float = make_field(
        4e-3, "Initial learning rate of the phase with train.pretraining_loss", _LEARNING_RATE
    )
    learn_transform: bool = make_field(False, "Train the transform's parameters with the network")
    checkpoint_seconds: float = make_field(
        20.0, "Interval between checkpoints", require_range(0, 86_400)
    )


@dataclass(frozen=True)
class AuxiliarySettings:
    """The source phase, and auxiliary learning from its extractor."""

    weight: float | None = make_field(
        None,
        "Weight lambda of the auxiliary loss; 0 skips the source phase; None is 0.3 if IQ or a "
        "pretrained extractor is given, and otherwise 0",
        _WEIGHT,
    )
    path: str = make_field("", "Directory of IQ recordings. Without a source, IQ is simulated")
    dataset: str = make_field("", "Name of a published IQ data set")
    pretrained: str = make_field("", "Another run's source/ directory, to skip the source phase")
    cache_dir: str = make_field("", "Directory in which runs share their source extractors")
    devices: int = make_field(85, "Maximum number of auxiliary transmitters", DEVICES)
    places: int = make_field(10, "Locations per simulated transmitter", LOCATIONS)
    frames: int = make_field(30, "Frames per simulated location", FRAMES)
    epochs: int = make_field(5, "Epochs of the source phase", _EPOCHS)
    learning_rate: float = make_field(3e-3, "Learning rate of the source phase", _LEARNING_RATE)


@dataclass(frozen=True)
class OpenSetSettings:
    """The open-set scorer and the calibration of its thresholds."""

    space: str = make_field(
        "fingerprint",
        "Space of the built-in scorer: the estimated fingerprint, the network's normalized "
        "embeddings (signature), or its logits (the paper's OpenMax)",
        require_choice("fingerprint", "signature", "logits"),
    )
    scorer: str = make_field("", "A plugin's scorer, which replaces the built-in one")
    scorer_kwargs: Kwargs = _make_kwargs_field("openmax.scorer")
    prototypes: int | None = make_field(
        None,
        "Prototypes per device among the normalized embeddings; None is 6, or 3 for signature",
        require_range(1, 256),
    )
    distance_weight: float = make_field(
        30.0,
        "For signature and logits: w in the fused score log_probability - w * distance",
        _WEIGHT,
    )
    contrast: float = make_field(
        0.5, "For signature: exponent p in distance / nearest_competing_distance ** p", _UNIT
    )
    validation_fraction: float = make_field(
        0.25, "Fraction of each device's frames that is held out for genuine trials", _FRACTION
    )
    hold_out_days: bool = make_field(True, "Hold out whole days of a device that has several")
    false_acceptance_rate: float | None = make_field(
        None,
        "Target false acceptance rate; None is 0.1 unless the next setting is given",
        _FRACTION,
    )
    false_refusal_rate: float | None = make_field(
        None, "Target false rejection rate; with both targets, the stricter one applies", _FRACTION
    )
    drift: float = make_field(
        0.125,
        "With a target false rejection rate: fraction of the gap to impostor scores to add",
        _UNIT,
    )
    refit: bool = make_field(True, "After calibration, train again with the held-out frames")
    tail: int = make_field(
        20, "Without validation: largest distances per Weibull fit", require_range(1, 10_000)
    )
    threshold: float = make_field(0.15, "Without validation: the paper's threshold delta", _UNIT)


@dataclass(frozen=True)
class Settings:
    """All settings of a run, typed and immutable.

    Attributes:
        custom_values: The keys that a user's config adds, by dotted name.
        changed_names: The settings that a user has changed from their preset's values.

    Raises:
        InputError: Two settings contradict each other.
    """

    seed: int = make_field(0, "Seed of the initial weights, batches and augmentation", _SEED)
    report: bool = make_field(True, "Write report.html and its figures")
    data: DataSettings = DataSettings()
    simulator: SimulatorSettings = SimulatorSettings()
    transform: TransformSettings = TransformSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    auxiliary: AuxiliarySettings = AuxiliarySettings()
    openmax: OpenSetSettings = OpenSetSettings()
    custom_values: Kwargs = immutabledict()
    changed_names: frozenset[str] = dataclasses.field(default=frozenset(), compare=False)

    def __post_init__(self) -> None:
        values = self.to_flat_dict()
        for exclusive_names in (
            ("data.path", "data.iq_path", "data.dataset"),
            ("auxiliary.path", "auxiliary.dataset", "auxiliary.pretrained"),
        ):
            if len(names := [name for name in exclusive_names if values[name]]) > 1:
                raise InputError(f"{' and '.join(names)} are both set. Keep one source.")
        for name, value in values.items():
            if name.endswith(("path", "_dir", "mac_names")):
                require_local(value, name)
            component_name = name.removesuffix("_kwargs")
            if component_name != name and value and values[component_name] in ("", "none", "auto"):
                raise InputError(f"{name} has no effect without {component_name}. Set that too.")
        if self.data.test_path and not (self.data.path or self.data.iq_path):
            raise InputError("data.test_path needs training captures. Set data.path too.")
        if self.model.extractor == "none" and not self.model.residual_width:
            raise InputError("model.extractor=none needs a model.residual_width above 0.")
        if self.model.extractor == "none" and self.auxiliary_weight:
            raise InputError("Auxiliary learning needs an extractor. Set auxiliary.weight=0 too.")
        if self.train.learn_transform and self.model.front_end != "preamble":
            raise InputError("train.learn_transform needs model.front_end=preamble.")
        if 0 < self.data.max_frames < 4:
            raise InputError(
                f"data.max_frames must be 0 or at least 4, got {self.data.max_frames}."
            )

    @property
    def auxiliary_weight(self) -> float:
        """`auxiliary.weight`, with its default resolved."""
        source = self.auxiliary
        has_source = bool(source.path or source.dataset or source.pretrained)
        return _PAPER_AUXILIARY_WEIGHT * has_source if source.weight is None else source.weight

    def to_flat_dict(self) -> dict[str, Any]:
        """Returns each setting's value by its dotted name, such as "train.epochs"."""
        return {name: value for name, _, value in _iter_fields(self)}


def _iter_fields(section: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field, Any]]:
    for field in dataclasses.fields(section):
        value = getattr(section, field.name)
        if dataclasses.is_dataclass(value):
            yield from _iter_fields(value, f"{field.name}.")
        elif field.metadata:
            yield f"{prefix}{field.name}", field, value


FIELDS = {name: field for name, field, _ in _iter_fields(Settings())}
"""Each setting's dataclass field by its dotted name."""
