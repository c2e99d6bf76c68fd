"""The argument of an experiment: one data set, and training on it that reuses finished runs."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ml_collections import ConfigDict

from csi2q_jax import load_config, train_together
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.datasets.mac_names import read_mac_names
from csi2q_jax.pipeline import Run
from csi2q_jax.training.data import Task, load_task, read_frames
from csi2q_jax.training.data_identity import hash_task
from csi2q_jax.training.workdir import select_relevant_settings
from experiments.framework.protocols import Protocol
from experiments.framework.scales import Overrides, Scale

_log = logging.getLogger(__name__)
# The `data` settings that determine what `_read_frames` returns. The others apply afterwards.
_SOURCE_FIELDS = (
    *("path", "test_path", "iq_path", "dataset", "mac_names"),
    *("estimator", "sample_rate", "equalise", "seed", "split", "max_examples"),
)


class Options(NamedTuple):
    """The command line's options.

    Attributes:
        workdir: The directory for the runs and the reports.
        scale: The size of the runs.
        seed_count: Number of runs per configuration.
        use_vmap: Whether runs on the same frames train together.
        overrides: The values of `--config.NAME=VALUE`.
        methods: The methods that `--method` selects; all if it is empty.
        seed_index: The only seed to run, counted from 0; all if it is None.
        report_only: Whether to read score files instead of data.
    """

    workdir: Path
    scale: Scale
    seed_count: int
    use_vmap: bool
    overrides: Overrides
    methods: tuple[str, ...] = ()
    seed_index: int | None = None
    report_only: bool = False


class RunSpec(NamedTuple):
    """The arguments of one run. Its workdir is named by a hash of its settings and its data."""

    config: ConfigDict
    frames: Frames
    test: Frames | None
    workdir: Path


@dataclasses.dataclass(eq=False)
class Context:
    """Loads and trains on one data set.

    Settings come from the preset, the scale, the protocol, the command line and the experiment, in
    increasing order of precedence.

    Attributes:
        protocol: The data set and its splits.
        options: The command line's options.
    """

    protocol: Protocol
    options: Options
    _frame_cache: dict[str, tuple[Frames, Frames | None]] = dataclasses.field(default_factory=dict)

    def load_config(self, overrides: Overrides | None = None, preset: str = "paper") -> ConfigDict:
        """Builds the config of the first seed.

        Args:
            overrides: The experiment's settings, by dotted name.
            preset: A preset's name, or the path of a config file.

        Returns:
            The config.
        """
        defaults = {"report": False, "auxiliary.cache_dir": self.options.workdir / "sources"}
        sizes = self.options.scale.get_overrides(preset, self.protocol.counterpart == "synthetic")
        explicit = {**self.protocol.overrides, **self.options.overrides, **(overrides or {})}
        # Each layer is applied to every variant, so none of its values need have an effect.
        return load_config(preset, optional=defaults | sizes | explicit)

    def load_task(
        self, overrides: Overrides | None = None, preset: str = "paper", open_set: bool = False
    ) -> Task:
        """Returns the frames that `train` trains and tests on, given the same arguments."""
        return load_task(*self._load_inputs(overrides or {}, preset, open_set))

    def train(
        self, overrides: Overrides | None = None, preset: str = "paper", open_set: bool = False
    ) -> list[Run]:
        """Returns one run per seed. It is `compare` for the single variant `overrides`."""
        return self.compare({"": overrides or {}}, preset, open_set)[""]

    def compare[Label](
        self, variants: Mapping[Label, Overrides], preset: str = "paper", open_set: bool = False
    ) -> dict[Label, list[Run]]:
        """Trains each variant with each seed. Identical runs are shared among all experiments.

        Args:
            variants: Settings by dotted name, for each label.
            preset: A preset's name, or the path of a config file.
            open_set: Whether to hold out unknown devices if the test set has none.

        Returns:
            One run per seed, for each label.

        Raises:
            NotApplicableError: `open_set` is set, and there are fewer than three devices.
        """
        specs = {
            label: self.create_run_specs(overrides, preset, open_set)
            for label, overrides in variants.items()
        }
        runs = self.train_specs(spec for variant_specs in specs.values() for spec in variant_specs)
        return {label: [runs[spec.workdir] for spec in specs[label]] for label in variants}

    def train_specs(self, specs: Iterable[RunSpec]) -> dict[Path, Run]:
        """Trains or loads the results of `create_run_specs`, and returns the runs by workdir."""
        groups: dict[object, dict[Path, RunSpec]] = {}
        for spec in specs:
            key = (id(spec.frames), id(spec.test)) if self.options.use_vmap else spec.workdir
            groups.setdefault(key, {})[spec.workdir] = spec
        runs: dict[Path, Run] = {}
        for number, group in enumerate(groups.values(), 1):
            configs, frames, tests, workdirs = zip(*group.values(), strict=True)
            if not all((workdir / "metrics.json").exists() for workdir in workdirs):
                _log.info("  training %d of %d", number, len(groups))
            group_runs = train_together(configs, workdirs, frames[0], tests[0])
            runs.update(zip(workdirs, group_runs, strict=True))
        return runs

    def create_run_specs(self, overrides: Overrides, preset: str, open_set: bool) -> list[RunSpec]:
        """Returns the arguments of the runs that `train` makes, given the same arguments."""
        config, frames, test = self._load_inputs(overrides, preset, open_set)
        data_hash = hash_task(load_task(config, frames, test))
        specs = []
        for seed in range(config.seed, config.seed + self.options.seed_count):
            seeded_config = config.copy_and_resolve_references()
            seeded_config.seed = seed
            settings = select_relevant_settings(parse_settings(seeded_config))
            identity = json.dumps([settings, data_hash], sort_keys=True)
            workdir = (
                self.options.workdir / "runs" / hashlib.sha256(identity.encode()).hexdigest()[:16]
            )
            specs.append(RunSpec(seeded_config, frames, test, workdir))
        return specs

    def replace_options(self, **fields: Any) -> Context:
        """Returns a context on the same frames, with other values for `fields` of `Options`."""
        return dataclasses.replace(self, options=self.options._replace(**fields))

    def cite_paper(self, values: Mapping[str, str]) -> str | None:
        """Selects the paper's result for the data set that is most similar to this one.

        Args:
            values: Results by the paper's data set: "synthetic", "in-lab" or "in-the-wild".

        Returns:
            The result with its origin, or None if `values` has none.
        """
        counterpart = self.protocol.counterpart
        if counterpart not in values:
            return None
        origin = "this data" if self.protocol.is_paper_data else f"other data: {counterpart}"
        return f"{values[counterpart]} ({origin})"

    def _load_inputs(
        self, overrides: Overrides, preset: str, open_set: bool
    ) -> tuple[ConfigDict, Frames, Frames | None]:
        protocol_overrides = self.protocol.open_set_overrides if open_set else {}
        config = self.load_config({**protocol_overrides, **overrides}, preset)
        cache_key = f"{[config.data[name] for name in _SOURCE_FIELDS]}{config.simulator}"
        if cache_key not in self._frame_cache:
            self._frame_cache[cache_key] = _read_frames(config)
        frames, test = self._frame_cache[cache_key]
        has_unknown = config.data.strangers or (test and set(test.names) - set(frames.names))
        if open_set and not has_unknown:
            enrolled, unknown = self.protocol.split_devices(frames.names, config.data.seed)
            config.data.strangers = ",".join(unknown)
            if len(selected := enrolled + unknown) < len(frames.names):
                test = test and test[np.isin(test.device, selected)]
                frames = frames[np.isin(frames.device, selected)]
                # `compare` groups runs by the identity of their frames.
                frames, test = self._frame_cache.setdefault(f"{cache_key} open", (frames, test))
        return config, frames, test


def _read_frames(config: ConfigDict) -> tuple[Frames, Frames | None]:
    """For a random split, the enrolled devices' test captures are pooled with the others."""
    data = config.data
    mac_names = read_mac_names(Path(data.mac_names).expanduser()) if data.mac_names else {}
    frames, test, notes = read_frames(parse_settings(config), mac_names)
    for note in notes:
        _log.warning("%s", note)
    if test is not None and data.split == "random":
        return concatenate([frames, test[np.isin(test.device, frames.names)]]), None
    return frames, test
