"""The size of the runs: that of the paper, one for two CPU cores, or a smoke test."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple

from immutabledict import immutabledict

type Overrides = Mapping[str, Any]


class Scale(NamedTuple):
    """The settings that determine the cost of the runs.

    Attributes:
        description: A sentence for the report.
        seed_count: Default number of runs per configuration.
        common: The settings for every preset.
        by_preset: Further settings, by the name of a preset or the stem of a config file.
        synthetic_by_preset: Further settings on the synthetic data sets, which have 85 devices.
        variants_by_experiment: The only variants that an experiment runs. By default it runs all.
    """

    description: str
    seed_count: int
    common: Overrides
    by_preset: Mapping[str, Overrides]
    synthetic_by_preset: Mapping[str, Overrides]
    variants_by_experiment: Mapping[str, Collection[object]] = immutabledict()

    def get_overrides(self, preset: str, is_synthetic: bool) -> dict[str, Any]:
        """Returns the settings for `preset`, which may be the path of a config file."""
        name = PurePath(preset).stem
        synthetic = self.synthetic_by_preset.get(name, {}) if is_synthetic else {}
        return {**self.common, **self.by_preset.get(name, {}), **synthetic}

    def select_variants[T](self, experiment_name: str, variants: Iterable[T]) -> tuple[T, ...]:
        """Returns those of `variants` that the experiment `experiment_name` runs at this scale."""
        selected = self.variants_by_experiment.get(experiment_name)
        return tuple(x for x in variants if selected is None or x in selected)


# The size of the paper's synthetic data set.
_SIMULATOR = {"simulator.devices": 85, "simulator.places": 10, "simulator.frames": 30}

SCALES = {
    "paper": Scale(
        "The paper preset is at its full size, with the paper's TCN.",
        3,
        _SIMULATOR,
        {"paper": {"model.extractor": "dilated_tcn", "model.channels": 8}},
        {},
    ),
    "reduced": Scale(
        "The paper preset is scaled down to the strongest antenna, half the width, three times the "
        "learning rates, 10 source epochs and 2,000 target steps (6,000 on synthetic data).",
        3,
        _SIMULATOR,
        {
            "paper": {
                "data.antennas": "strongest",
                "model.channels": 32,
                "train.epochs": 1,
                "train.min_steps": 2000,
                "train.learning_rate": 3e-3,
                "auxiliary.epochs": 10,
                "auxiliary.learning_rate": 3e-3,
            },
            # Its two phases together draw as many examples as the paper preset's target phase.
            "deepcrf_config": {
                "model.extractor_kwargs.channels": 32,
                "train.epochs": 1,
                "train.min_steps": 1000,
                "train.batch_size": 128,
                "train.learning_rate": 3e-3,
            },
        },
        {"paper": {"train.min_steps": 6000}, "deepcrf_config": {"train.batch_size": 384}},
    ),
    "quick": Scale(
        "This is a smoke test, whose scores are not meaningful.",
        2,
        {
            "simulator.devices": 6,
            "simulator.places": 5,
            "simulator.frames": 24,
            "model.channels": 8,
            "train.epochs": 1,
            "train.min_steps": 150,
            "train.batch_size": 64,
            "auxiliary.devices": 12,
            "auxiliary.places": 4,
            "auxiliary.frames": 10,
            "auxiliary.epochs": 10,
        },
        {
            "paper": {"train.learning_rate": 1e-2, "auxiliary.learning_rate": 1e-2},
            "deepcrf_config": {
                "model.extractor_kwargs.channels": 8,
                "train.min_steps": 75,
                "train.learning_rate": 1e-2,
            },
        },
        {},
        # These experiments compile the most networks.
        {
            "ablation": ("default", "no-estimator", "no-refit"),
            "auxiliary_frames": (30,),
            "networks": ("CSI²Q",),
        },
    ),
}
