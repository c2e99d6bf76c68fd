"""Experiments that differentiate the transform: gradient-based ablation, and learning it."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Complex, Float, Int
from scipy.stats import spearmanr

from csi2q_jax import Fingerprinter
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.evaluation import sensitivity as gradients
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT, SUBCARRIERS
from csi2q_jax.reporting.figures import plot_lines
from csi2q_jax.utils.batching import map_rows
from experiments.framework import (
    Context,
    Findings,
    ReportFigure,
    Spread,
    Table,
    experiment,
    format_difference,
    spread,
)
from experiments.variants import WITHOUT_ALIQ

_STAGES = ("unwrapping", "jitter", "division", "synthesis", "stf_weight", "ltf_weight", "window")
_STRENGTHS = (0, 0.25, 0.5, 0.75, 1)
_QUARTILES = ("Most sensitive", "Second", "Third", "Least sensitive")
_MAX_FRAMES = 1024
# Softness and clipping have no gradient at the paper's value of 0, so they start above it.
_LEARNED_TRANSFORM = {
    "train.learn_transform": True,
    "transform.jitter_softness": 0.02,
    "transform.clipping": 0.05,
}


@experiment
def sensitivity(context: Context) -> Findings:
    """Stages and subcarriers ranked by gradient, against retraining without them."""
    context.protocol.require_input("raw CSI")
    runs, task = context.train(WITHOUT_ALIQ), context.load_task(WITHOUT_ALIQ)
    models = [run.model for run in runs]
    # Subcarriers are ranked on training frames, so that the test set does not influence the choice.
    results = [gradients.sensitivity(x, *_subsample_frames(x, task.enrolled)) for x in models]
    sweep = np.stack([_sweep_strengths(x, *_subsample_frames(x, task.test)) for x in models], -1)
    by_subcarrier = np.stack([result.params.tone_weights for result in results], -1)
    quartiles = dict(zip(_QUARTILES, np.split(np.argsort(-by_subcarrier.mean(-1)), 4), strict=True))

    ablations = {stage: {f"transform.{stage}": 0.0} for stage in _STAGES} | {
        name: {"transform.tone_weights": 1.0 - np.isin(np.arange(SUBCARRIER_COUNT), indices)}
        for name, indices in quartiles.items()
    }
    retrained = context.compare({name: ablations[name] | WITHOUT_ALIQ for name in ablations})
    accuracy = {name: spread(retrained[name], "accuracy") for name in retrained}
    values = {stage: [getattr(result.params, stage) for result in results] for stage in _STAGES}
    values |= {name: by_subcarrier[indices].mean(0) for name, indices in quartiles.items()}
    magnitudes = {name: Spread.from_values(values[name], is_rate=False) for name in values}

    ranking = sorted(_STAGES, key=lambda stage: -magnitudes[stage].mean)
    stage_rows = [["nothing", None, Spread.from_values(sweep[0, -1]), spread(runs, "accuracy")]] + [
        [name, magnitudes[name], Spread.from_values(sweep[_STAGES.index(name), 0]), accuracy[name]]
        for name in ranking
    ]
    subcarrier_rows = [
        [name, magnitudes[name], accuracy[name], " ".join(map(str, np.sort(SUBCARRIERS[indices])))]
        for name, indices in quartiles.items()
    ]
    subcarrier_curves = {
        "Subcarrier weight": by_subcarrier,
        "Input CSI": np.stack([result.csi for result in results], -1),
    }
    relative_curves = {name: curve / curve.mean() for name, curve in subcarrier_curves.items()}
    stage_curves = dict(zip(_STAGES, sweep, strict=True))
    return Findings(
        f"the loss is most sensitive to {ranking[0]}. The rank correlation between sensitivity and "
        f"the error after retraining is {_compute_correlation(_STAGES, magnitudes, accuracy):+.2f} "
        f"for stages and {_compute_correlation(_QUARTILES, magnitudes, accuracy):+.2f} for "
        "quartiles of the subcarriers.",
        [
            Table(
                "stages",
                "Accuracy without each stage",
                ["Without", "Sensitivity", "Same network", "Retrained"],
                stage_rows,
                "Sensitivity is the mean magnitude of a training frame's gradient. The same "
                f"network is scored on up to {_MAX_FRAMES:,} test frames, without dropping any.",
            ),
            Table(
                "subcarriers",
                "Accuracy without a quartile of the subcarriers",
                ["Without", "Sensitivity", "Retrained", "Subcarriers"],
                subcarrier_rows,
                "Weights apply after division, so a subcarrier remains in its neighbor's ratio.",
            ),
            ReportFigure(
                "sweep",
                "Accuracy against each stage's strength, without retraining",
                plot_lines(_STRENGTHS, stage_curves, "Strength", "Accuracy", percent=True),
            ),
            ReportFigure(
                "subcarriers",
                "Sensitivity by subcarrier",
                plot_lines(
                    SUBCARRIERS.tolist(),
                    relative_curves,
                    "Subcarrier",
                    "Relative gradient magnitude",
                ),
            ),
        ],
    )


@experiment
def learned_transform(context: Context) -> Findings:
    """Training the transform together with the network."""
    context.protocol.require_input("raw CSI")
    runs = context.compare({"Fixed": WITHOUT_ALIQ, "Learned": WITHOUT_ALIQ | _LEARNED_TRANSFORM})
    fixed, learned = (spread(seed_runs, "accuracy") for seed_runs in runs.values())
    all_params = [run.model.transform_params for run in runs["Learned"]]
    initial = context.load_config(_LEARNED_TRANSFORM).transform
    rows = [
        [name, initial[name], Spread.from_values((getattr(x, name) for x in all_params), False)]
        for name in all_params[0]._fields
        if name != "tone_weights"
    ]
    weights = {"Learned": np.stack([params.tone_weights for params in all_params], -1)}
    return Findings(
        f"learning the transform changes accuracy from {fixed} to {learned}: "
        f"{format_difference(learned, fixed)}.",
        [
            Table("accuracy", "Closed-set accuracy without ALIQ", list(runs), [[fixed, learned]]),
            Table(
                "values", "The transform's parameters", ["Parameter", "Initial", "Learned"], rows
            ),
            ReportFigure(
                "subcarrier_weights",
                "Learned subcarrier weights",
                plot_lines(SUBCARRIERS.tolist(), weights, "Subcarrier", "Weight"),
            ),
        ],
    )


def _compute_correlation(
    names: Sequence[str], magnitudes: Mapping[str, Spread], accuracy: Mapping[str, Spread]
) -> float:
    """Returns Spearman's correlation between the magnitudes and the error rates of `names`."""
    errors = [1 - accuracy[name].mean for name in names]
    if not np.ptp(errors):
        return np.nan
    return spearmanr([magnitudes[name].mean for name in names], errors).statistic


def _subsample_frames(
    model: Fingerprinter, frames: Frames
) -> tuple[Complex[np.ndarray, "frames 52"], Int[np.ndarray, " frames"]]:
    csi, labels = gradients.labelled_csi(model, frames)
    rows = np.linspace(0, len(csi) - 1, min(len(csi), _MAX_FRAMES)).astype(int)
    return csi[rows], labels[rows]


def _sweep_strengths(
    model: Fingerprinter, csi: Complex[np.ndarray, "frames 52"], labels: Int[np.ndarray, " frames"]
) -> Float[np.ndarray, "stages strengths"]:
    """Returns the accuracy with each stage at each strength, from one vmap over the parameters."""
    params = model.transform_params
    grid = [params._replace(**{stage: value}) for stage in _STAGES for value in _STRENGTHS]
    stacked = jax.tree.map(lambda *leaves: np.array(leaves, np.float32), *grid)
    compute_logits = jax.vmap(lambda x, batch: model.compute_logits(batch, params=x), (0, None), 1)
    predictions = map_rows(lambda batch: jnp.argmax(compute_logits(stacked, batch), -1), csi)
    return (predictions == labels[:, None]).mean(0).reshape(len(_STAGES), -1)
