"""Step 1 of Algorithm 1: the source extractor, which is trained on IQ samples."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from immutabledict import immutabledict

from csi2q_jax import __version__
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.inference.serialization import read_model, translate_header_errors, write_model
from csi2q_jax.models.architecture import PRIMARY, Architecture, Branch
from csi2q_jax.models.network import Variables
from csi2q_jax.registry import FRONT_ENDS, LOSSES
from csi2q_jax.training import distributed
from csi2q_jax.training.checkpoints import Checkpoint, Curves
from csi2q_jax.training.data import load_auxiliary
from csi2q_jax.training.initialization import create_train_state, initialize_weights
from csi2q_jax.training.jobs import Examples, Job
from csi2q_jax.training.loop import Progress, run_training
from csi2q_jax.training.optimizer import Hyperparameters
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.steps import Constants, StepConfig, source_step
from csi2q_jax.utils.grouping import encode_labels
from csi2q_jax.utils.paths import StoragePath, parse_path, path_exists


class SourceExtractor(NamedTuple):
    """The Flax variables of E_S, and the learning curves of its training."""

    weights: Variables
    curves: Curves


def train_source_extractors(
    runs: Sequence[RunInputs], progress: Progress | None = None, frames: Frames | None = None
) -> list[SourceExtractor]:
    """Loads each run's E_S from `auxiliary.pretrained` or the cache, or else trains it.

    Args:
        runs: Runs that use auxiliary learning. A trained extractor is saved in each `source/`.
        progress: Receives the training progress.
        frames: IQ preambles to use instead of the settings' auxiliary data.

    Returns:
        One extractor per run.

    Raises:
        InputError: The auxiliary data is invalid, or a pretrained extractor does not match.
    """
    extractors: dict[RunInputs, SourceExtractor] = {}
    pending: list[tuple[RunInputs, Job, Path | None]] = []
    for run in runs:
        auxiliary = run.settings.auxiliary
        if auxiliary.pretrained:
            extractors[run] = _load_extractor(parse_path(auxiliary.pretrained), run)
            continue
        # Simulated IQ is determined by the settings. Other sources are identified by their content.
        has_data = frames is not None or auxiliary.path or auxiliary.dataset
        examples = _load_examples(run, frames) if has_data else None
        cache_path = _get_cache_path(run, examples)
        # The cache may be local to each host, and all hosts must train the same jobs.
        is_cached = distributed.is_true_on_all_hosts(bool(cache_path and cache_path.exists()))
        if cache_path and is_cached:
            extractors[run] = _load_extractor(cache_path, run)
        else:
            pending.append(
                (run, create_source_job(run, examples or _load_examples(run)), cache_path)
            )
    checkpoints = run_training([job for _, job, _ in pending], progress)
    for (run, job, cache_path), checkpoint in zip(pending, checkpoints, strict=True):
        extractors[run] = _select_extractor(checkpoint)
        if distributed.is_primary_host():
            _save_extractor(run, extractors[run], job.config.architecture.class_count, cache_path)
    return [extractors[run] for run in runs]


def create_source_job(run: RunInputs, examples: Examples) -> Job:
    """Describes the training of E_S and the discriminator D.

    Args:
        run: Supplies the settings and the extractor.
        examples: IQ preambles of the auxiliary transmitters.

    Returns:
        The job.
    """
    settings, batch_size = run.settings, run.settings.train.batch_size
    branch = Branch(FRONT_ENDS.resolve("preamble"), run.components.extractor)
    architecture = Architecture(
        int(examples.labels.max()) + 1, immutabledict({PRIMARY: branch}), dtype=settings.model.dtype
    )
    rows = np.flatnonzero(examples.samples.any(-1))
    step_count = -(-settings.auxiliary.epochs * len(rows) // batch_size)
    first_batch = examples.samples[np.resize(rows, batch_size)]
    weights = initialize_weights(architecture, {}, first_batch, settings.seed)
    return Job(
        name="source",
        step=source_step,
        config=StepConfig(architecture, LOSSES.resolve("cross_entropy")),
        initial_state=create_train_state(*weights),
        constants=Constants(
            Hyperparameters(step_count, settings.auxiliary.learning_rate), {}, {}, {}
        ),
        examples=examples,
        rows=rows,
        batch_size=batch_size,
        seed=settings.seed,
        workdir=run.workdir,
        checkpoint_seconds=settings.train.checkpoint_seconds,
    )


def _load_examples(run: RunInputs, frames: Frames | None = None) -> Examples:
    frames = load_auxiliary(run.settings) if frames is None else frames
    _, antenna_count, width = frames.samples.shape
    labels = np.repeat(encode_labels(frames.device), antenna_count).astype(np.int32)
    return Examples(frames.samples.reshape(-1, width), labels)


def _select_extractor(checkpoint: Checkpoint) -> SourceExtractor:
    collections = checkpoint.state.params | checkpoint.state.collections
    weights = {name: tree[PRIMARY] for name, tree in collections.items() if PRIMARY in tree}
    return SourceExtractor(weights, checkpoint.curves)


def _get_extractor_spec(run: RunInputs) -> dict[str, Any]:
    """The weights are float32 whatever the computation type, so that is left out."""
    assert run.components.extractor is not None
    spec = run.components.extractor.to_json()
    spec["kwargs"].pop("dtype", None)
    return spec


def _get_cache_path(run: RunInputs, examples: Examples | None) -> Path | None:
    settings = run.settings
    if not settings.auxiliary.cache_dir:
        return None
    auxiliary = dataclasses.replace(
        settings.auxiliary, cache_dir="", weight=0, path=examples.digest if examples else ""
    )
    key = [dataclasses.asdict(auxiliary), _get_extractor_spec(run), settings.seed]
    key += [settings.train.batch_size, settings.model.dtype, __version__]
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()
    return Path(settings.auxiliary.cache_dir).expanduser() / f"source-{digest[:16]}"


def _save_extractor(
    run: RunInputs, extractor: SourceExtractor, class_count: int, cache_path: Path | None
) -> None:
    header = {
        "extractor": _get_extractor_spec(run),
        "transmitters": class_count,
        "training_accuracy": float(extractor.curves["accuracy"][-1]),
    }
    if not path_exists(run.workdir / "source"):
        write_model(run.workdir / "source", "source", header, extractor._asdict())
    if cache_path:
        # Another run may fill the cache first.
        with contextlib.suppress(InputError, OSError):
            write_model(cache_path, "source", header, extractor._asdict())


def _load_extractor(path: StoragePath, run: RunInputs) -> SourceExtractor:
    header, arrays = read_model(path, "source")
    with translate_header_errors(path):
        if (stored := header["extractor"]) != (expected := _get_extractor_spec(run)):
            raise InputError(
                f"{path}: was trained with the extractor {stored['name']} {stored['kwargs']}, and "
                f"this run has {expected['name']} {expected['kwargs']}. Set model.extractor and "
                "model.channels, or model.extractor_kwargs, to match."
            )
        return SourceExtractor(**arrays)
