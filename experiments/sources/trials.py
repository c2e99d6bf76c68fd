"""One trial trains with one source phase and one seed, and stores its scores as JSON."""

import dataclasses
import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

# These imports register the components.
import experiments.sources.learned_metric
import experiments.sources.pretrained_layers  # noqa: F401
from csi2q_jax import Fingerprinter
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.evaluation.metrics import compute_outcomes
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.training.open_set import fit_open_set
from csi2q_jax.training.run_inputs import RunInputs
from csi2q_jax.training.target import TargetNetwork
from csi2q_jax.utils.storage import write_json
from experiments.framework import Context
from experiments.sources.equalized_iq import train_equalized_source

ATTEMPTS = {
    "none": "No source phase",
    "tcn": "Control: a TCN without a source phase",
    "iq": "Simulated IQ",
    "equalized_iq": "IQ after an MMSE equalizer",
    "ideal_iq": "IQ after an ideal equalizer",
    "random_layers": "Control: layers from random weights",
    "initial_layers": "Virtual devices: initial layers",
    "frozen_layers": "Virtual devices: frozen layers",
    "metric": "Virtual devices: PLDA metric",
}
WINDOW_LENGTHS = (1, 10, 100)
# No score depends on a threshold, so the calibration phase is skipped.
_COMMON = {"openmax.validation_fraction": 0}
_PAPER = {"auxiliary.weight": 0.3}
# The default of 85 auxiliary devices gives 4,080 virtual ones.
_VIRTUAL_DEVICE_FACTOR = 48


def run_trial(context: Context, attempt: str, seed: int) -> dict[str, Any]:
    """Runs a trial, or reads its stored result. Different trials can run in parallel processes.

    Args:
        context: The data set and the settings.
        attempt: A key of `ATTEMPTS`.
        seed: Seed of the source phase and of the target network.

    Returns:
        The trial's identity, its CPU time, and "scores": `score_model` with the default scorer as
        "fingerprint", and with the network alone as "signature".
    """
    context, overrides = context.replace_options(seed_count=1), _COMMON | {"seed": seed}
    # The control's workdir is named by a hash of the settings and the data.
    (control,) = context.create_run_specs(overrides, "default", open_set=True)
    name = f"{attempt}-{seed}-{control.workdir.name}"
    path = context.options.workdir / "source_phase" / "trials" / f"{name}.json"
    if not path.exists():
        start_time = time.process_time()
        overrides |= _prepare_attempt(
            context, attempt, overrides, path.parent.parent / "sources" / name
        )
        result = {"attempt": attempt, "seed": seed, "data": context.protocol.name}
        result |= {"max_frames": control.config.data.max_frames}
        result |= {"scores": _train_and_score(context, overrides)}
        path.parent.mkdir(parents=True, exist_ok=True)
        write_json(path, result | {"cpu_seconds": round(time.process_time() - start_time, 1)})
    return json.loads(path.read_bytes())


def score_model(model: Fingerprinter, test: Frames) -> dict[str, dict[str, float | None]]:
    """Scores the complete windows of `test`, with equal weight for each device.

    Args:
        model: The trained model.
        test: Frames of enrolled and unknown devices.

    Returns:
        The "accuracy" and the "auroc" by window length; None where no capture is that long.
    """
    test = check_frames(model.card, test, False, "unknown")
    outcomes = compute_outcomes(model, test, WINDOW_LENGTHS)
    scores = {}
    for length, (labels, predictions) in zip(WINDOW_LENGTHS, outcomes, strict=True):
        _, devices, counts = np.unique(labels, return_inverse=True, return_counts=True)
        weights, is_enrolled = 1 / counts[devices], np.isin(labels, model.devices)
        accuracy = auroc = None
        if is_enrolled.any():
            accuracy = float(np.average(predictions.best_match == labels, 0, weights * is_enrolled))
        if is_enrolled.any() and not is_enrolled.all():
            auroc = float(
                roc_auc_score(~is_enrolled, predictions.unknown_score, sample_weight=weights)
            )
        scores[str(length)] = {"accuracy": accuracy, "auroc": auroc}
    return scores


def _prepare_attempt(
    context: Context, attempt: str, overrides: dict[str, Any], source_directory: Path
) -> dict[str, Any]:
    """Returns the attempt's settings, after training its source extractor if it needs one."""
    settings = parse_settings(context.load_config(overrides | _PAPER, "default"))
    if attempt in ("equalized_iq", "ideal_iq"):
        task = context.load_task(overrides, "default", open_set=True)
        source = train_equalized_source(settings, task, source_directory, attempt == "ideal_iq")
        return _PAPER | {"auxiliary.pretrained": str(source)}
    source_kwargs = {
        "device_count": _VIRTUAL_DEVICE_FACTOR * settings.auxiliary.devices,
        "step_count": settings.train.min_steps * (attempt != "random_layers"),
        "seed": settings.seed,
    }
    layer_kwargs = source_kwargs | {"width": settings.model.residual_width}
    frozen_layers = {
        "model.front_end": "pretrained_layers",
        "model.front_end_kwargs": layer_kwargs,
        "model.extractor": "identity",
    }
    # These layers replace the built-in ones. A width of 0 would remove the scorer's input too.
    trainable_layers = frozen_layers | {
        "model.front_end_kwargs": layer_kwargs | {"trainable": True},
        "model.residual_width": 1,
    }
    return {
        "none": {},
        "tcn": {"model.extractor": "tcn"},
        "iq": _PAPER,
        "random_layers": trainable_layers,
        "initial_layers": trainable_layers,
        "frozen_layers": frozen_layers,
        "metric": {
            "model.front_end": "scorer_csi",
            "model.extractor": "none",
            "openmax.scorer": "learned_metric",
            "openmax.scorer_kwargs": source_kwargs,
        },
    }[attempt]


def _train_and_score(context: Context, overrides: dict[str, Any]) -> dict[str, Any]:
    """Both scorers share one network, so the second is only fitted."""
    ((model, _, workdir),) = context.train(overrides, "default", open_set=True)
    task = context.load_task(overrides, "default", open_set=True)
    overrides = {k: v for k, v in overrides.items() if not k.startswith("openmax.scorer")}
    config = context.load_config(overrides | {"openmax.space": "signature"}, "default")
    run = RunInputs(parse_settings(config), task, workdir)
    network = TargetNetwork(model.weights, {}, run.samples.any((1, 2)))
    network_model = dataclasses.replace(
        model,
        architecture=run.architecture,
        scorer_component=run.components.scorer,
        open_set=fit_open_set(run, network, None).state,
    )
    models = {"fingerprint": model, "signature": network_model}
    return {space: score_model(model, task.test) for space, model in models.items()}
