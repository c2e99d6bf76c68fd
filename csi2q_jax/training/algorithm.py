"""Algorithm 1: the source phase, the target phase, and then the open-set scorer."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from csi2q_jax.inference.card import build_card
from csi2q_jax.inference.fingerprinter import Fingerprinter
from csi2q_jax.inference.operating_point import summarize_expectations
from csi2q_jax.inference.training_frames import record_frames
from csi2q_jax.training.checkpoints import Curves
from csi2q_jax.training.data import map_macs_to_devices
from csi2q_jax.training.limits import summarize_limits
from csi2q_jax.training.loop import Progress
from csi2q_jax.training.open_set import FittedOpenSet, fit_open_set, require_impostor_trials
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.source import train_source_extractors
from csi2q_jax.training.target import (
    TargetNetwork,
    TargetPhase,
    train_target_networks,
    warn_of_unusable_devices,
)


class TrainingResult(NamedTuple):
    """A trained model.

    Attributes:
        model: The model, with an empty `card.about`.
        curves: The learning curves, by phase.
        dropped_frame_count: Training frames without a signal, or that the front end masked.
        limits: The results of `summarize_limits` and `summarize_expectations`.
    """

    model: Fingerprinter
    curves: dict[str, Curves]
    dropped_frame_count: int
    limits: dict[str, Any]


class _Phases(NamedTuple):
    """The optional phases of a run."""

    source: bool
    pretraining: bool
    calibration: bool
    refit: bool


def train_models(
    runs: Sequence[RunInputs], progress: Progress | None = None
) -> list[TrainingResult]:
    """Trains one model per run, resuming from the checkpoints in its workdir.

    Args:
        runs: The runs. Those with the same phases advance together, so that they can share a vmap.
        progress: Receives the training progress.

    Returns:
        The results, in the order of `runs`.
    """
    groups = defaultdict(list)
    for run in runs:
        require_impostor_trials(run)
        settings, has_validation = run.settings, bool(run.task.validation_mask.any())
        phases = _Phases(
            source=settings.auxiliary_weight > 0,
            pretraining=bool(settings.train.pretraining_loss),
            calibration=has_validation,
            refit=has_validation and settings.openmax.refit,
        )
        groups[phases].append(run)
    results: dict[RunInputs, TrainingResult] = {}
    for phases, group in groups.items():
        results.update(zip(group, _run_algorithm(group, phases, progress), strict=True))
    return [results[run] for run in runs]


def _run_algorithm(
    runs: Sequence[RunInputs], phases: _Phases, progress: Progress | None
) -> list[TrainingResult]:
    """Every list below has one entry per run."""
    # Step 1: pretrain the source extractor E_S and the discriminator D on IQ samples.
    sources: list[dict] = [{} for _ in runs]
    curves: list[dict[str, Curves]] = [{} for _ in runs]
    if phases.source:
        extractors = train_source_extractors(runs, progress)
        sources = [extractor.weights for extractor in extractors]
        curves = [{"source": extractor.curves} for extractor in extractors]

    # Step 2: train the target extractor E_T, the classifier C and the auxiliary network A_T.
    # Beyond the paper, a first network lacks the held-out frames, and a refit has them too.
    hold_outs = {"calibration": True, "target": False} if phases.refit else {}
    target_phases = [
        TargetPhase(name, run, source, hold_out)
        for name, hold_out in (hold_outs or {"target": phases.calibration}).items()
        for run, source in zip(runs, sources, strict=True)
    ]
    networks = train_target_networks(target_phases, progress)

    # Step 3: fit the open-set scorer, and calibrate it on the first network's held-out frames.
    results = []
    for index, run in enumerate(runs):
        first, final = networks[index], networks[index - len(runs)]
        open_set = fit_open_set(run, final, first if phases.calibration else None)
        all_curves = curves[index] | first.curves | final.curves
        results.append(_assemble_result(run, final, open_set, all_curves))
    return results


def _assemble_result(
    run: RunInputs, network: TargetNetwork, open_set: FittedOpenSet, curves: dict[str, Curves]
) -> TrainingResult:
    warn_of_unusable_devices(run, network.usable)
    frames = run.task.enrolled
    card = build_card(frames, run.settings.data.antennas, map_macs_to_devices(run.task))
    earlier_hashes = run.initial_model.model.card.frame_hashes if run.initial_model else ""
    model = Fingerprinter(
        devices=frames.names,
        card=dataclasses.replace(card, frame_hashes=record_frames(frames, earlier_hashes)),
        architecture=run.architecture,
        weights=network.weights,
        logit_indices=tuple(range(len(frames.names))),
        scorer_component=run.components.scorer,
        open_set=open_set.state,
    )
    limits = summarize_limits(run, open_set) | summarize_expectations(model)
    dropped_count = int(np.sum(~network.usable))
    return TrainingResult(model, curves, dropped_count, limits)
