"""Open-set recognition: identifying enrolled devices while rejecting unknown ones."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Shaped
from sklearn.metrics import f1_score

from csi2q_jax.datasets.frames import Frames
from csi2q_jax.evaluation.metrics import Outcome, compute_outcomes, summarize_outcome
from csi2q_jax.inference.identification import RESERVED_NAMES, UNKNOWN, UNUSABLE
from csi2q_jax.pipeline import Run
from csi2q_jax.reporting.figures import plot_confusion_matrix, plot_lines, plot_per_device_metrics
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

_TCN, _ALIQ, _OPENMAX = "TCN", "TCN + ALIQ", "TCN + ALIQ + OpenMax"
_PAPER_ACCURACY = {
    _TCN: {"synthetic": "71.6%", "in-lab": "53.6%", "in-the-wild": "56.9%"},
    _ALIQ: {"synthetic": "78.2%", "in-lab": "65.0%", "in-the-wild": "72.3%"},
    _OPENMAX: {"synthetic": "94.6%", "in-lab": "81.5%", "in-the-wild": "82.3%"},
}
_PAPER_F1 = {
    _TCN: {"synthetic": "0.78", "in-lab": "0.58", "in-the-wild": "0.63"},
    _ALIQ: {"synthetic": "0.82", "in-lab": "0.65", "in-the-wild": "0.74"},
    _OPENMAX: {"synthetic": "0.95", "in-lab": "0.76", "in-the-wild": "0.80"},
}
_THRESHOLDS = (1e-6, 1e-4, 0.01, 0.15, 0.5, 0.9, 0.99, 1.0)
_RATE_KEYS = {"Accuracy": "open_world_accuracy", "FAR": "far", "FRR": "enrolled_refused"}


@experiment
def open_world(context: Context) -> Findings:
    """Open-set metrics of a TCN, then with ALIQ, then with OpenMax (Tables II, IV, V)."""
    outcomes, devices = _evaluate_models(context)
    rows, accuracy = [], {}
    for name, seed_outcomes in outcomes.items():
        rates = _compute_rates(seed_outcomes, devices)
        accuracy[name] = rates["Accuracy"]
        f1 = Spread.from_values((_compute_f1(x, devices) for x in seed_outcomes), is_rate=False)
        citations = (context.cite_paper(values[name]) for values in (_PAPER_ACCURACY, _PAPER_F1))
        rows.append([name, *rates.values(), f1, *citations])
    device_count = len({*outcomes[_OPENMAX][0].labels, *devices})
    auroc = spread(context.train(open_set=True), "auroc")
    summary = (
        f"{len(devices)} of {device_count} devices are enrolled, and accuracy is "
        f"{accuracy[_OPENMAX]}. The transform and ALIQ: "
        f"{format_difference(accuracy[_ALIQ], accuracy[_TCN])}. OpenMax: "
        f"{format_difference(accuracy[_OPENMAX], accuracy[_ALIQ])}, with an AUROC of {auroc}."
    )
    columns = ["Model", *_RATE_KEYS, "Macro F1", "Paper's accuracy", "Paper's F1"]
    caption = (
        "Unknown devices form one more class, for which rejection is correct. TCN reads raw CSI "
        "(TDSG alone on the authors' data sets), and the others read the transform's output. "
        "Without OpenMax, only the frames that jitter correction drops are rejected."
    )
    return Findings(summary, [Table("open_set", "Open-set metrics", columns, rows, caption)])


@experiment
def per_device(context: Context) -> Findings:
    """The confusion matrix, and each device's accuracy (Fig. 11, 14)."""
    runs, test = context.train(), context.load_task().test
    test = test[np.isin(test.device, runs[0].model.devices)]
    closed_set = _apply_threshold(_predict_frames(runs, test), 1)
    confusion = plot_confusion_matrix(
        np.concatenate([outcome.labels for outcome in closed_set]),
        np.concatenate([outcome.predictions.device for outcome in closed_set]),
        runs[0].model.devices,
    )
    outcomes, devices = _evaluate_models(context)
    accuracy = {x: _compute_device_accuracy(outcomes[x], devices) for x in (_TCN, _OPENMAX)}
    names = list(accuracy[_OPENMAX])
    rows = [[name, *(cells[name] for cells in accuracy.values())] for name in names]
    means = {model: {name: accuracy[model][name].mean for name in names} for model in accuracy}
    enrolled = [name for name in names if name in devices]
    improved_count = sum(means[_OPENMAX][name] > means[_TCN][name] for name in enrolled)
    ccr = [means[_OPENMAX][name] for name in enrolled]
    return Findings(
        f"the CCR of CSI²Q ranges from {min(ccr):.0%} to {max(ccr):.0%} over the enrolled devices, "
        f"and exceeds the TCN's for {improved_count} of {len(enrolled)}.",
        [
            ReportFigure(
                "confusion", "Closed-set confusion matrix", confusion, "Seeds are pooled."
            ),
            ReportFigure(
                "per_device",
                "Open-set accuracy by device",
                plot_per_device_metrics(means, names),
                "A frame of an unknown device is correct if it is rejected.",
            ),
            Table("per_device", "Open-set accuracy by device", ["Device", *accuracy], rows),
        ],
    )


@experiment
def threshold(context: Context) -> Findings:
    """FAR and FRR against OpenMax's threshold, delta."""
    runs = context.train(open_set=True)
    outcomes = _predict_frames(runs, context.load_task(open_set=True).test)
    configured = context.load_config().openmax.threshold
    rates = {
        delta: _compute_rates(_apply_threshold(outcomes, delta), runs[0].model.devices)
        for delta in sorted({*_THRESHOLDS, configured})
    }
    series = {label: [cells[label].values for cells in rates.values()] for label in _RATE_KEYS}
    figure = plot_lines([f"{x:g}" for x in rates], series, "Delta", "Rate", percent=True)
    rows = [[f"{delta:g}", *cells.values()] for delta, cells in rates.items()]
    best = max(rates, key=lambda delta: rates[delta]["Accuracy"].mean)
    caption = "These are test frames, so the sweep must not be used to select delta."
    return Findings(
        f"delta = {configured:g} gives an FAR of {rates[configured]['FAR']} and an FRR of "
        f"{rates[configured]['FRR']}. Test accuracy is highest at {best:g}: "
        f"{format_difference(rates[best]['Accuracy'], rates[configured]['Accuracy'])}.",
        [
            ReportFigure("threshold", "Open-set metrics against delta", figure, caption),
            Table("threshold", "Open-set metrics against delta", ["Delta", *series], rows, caption),
        ],
    )


def _evaluate_models(context: Context) -> tuple[dict[str, list[Outcome]], Sequence[str]]:
    """Returns the outcomes of each model and seed, and the enrolled devices."""
    inputs = context.protocol.inputs
    tcn_overrides = {**inputs["raw CSI" if "raw CSI" in inputs else "TDSG"], **WITHOUT_ALIQ}
    runs = context.compare({_TCN: tcn_overrides, _OPENMAX: {}}, open_set=True)
    tcn = _predict_frames(runs[_TCN], context.load_task(tcn_overrides, open_set=True).test)
    full = _predict_frames(runs[_OPENMAX], context.load_task(open_set=True).test)
    outcomes = {_TCN: _apply_threshold(tcn, 1), _ALIQ: _apply_threshold(full, 1), _OPENMAX: full}
    return outcomes, runs[_OPENMAX][0].model.devices


def _predict_frames(runs: Sequence[Run], test: Frames) -> list[Outcome]:
    return [compute_outcomes(run.model, test)[0] for run in runs]


def _apply_threshold(outcomes: Sequence[Outcome], delta: float) -> list[Outcome]:
    """Repeats the decision of Eq. 28 with another threshold. At 1, OpenMax rejects nothing."""
    results = []
    for labels, predictions in outcomes:
        device = np.where(predictions.unknown_score > delta, UNKNOWN, predictions.best_match)
        device = np.where(predictions.device == UNUSABLE, UNUSABLE, device)
        results.append(Outcome(labels, dataclasses.replace(predictions, device=device)))
    return results


def _compute_rates(outcomes: Sequence[Outcome], devices: Sequence[str]) -> dict[str, Spread]:
    metrics = [summarize_outcome(outcome, devices) for outcome in outcomes]
    return {label: Spread.from_metrics(metrics, key) for label, key in _RATE_KEYS.items()}


def _merge_unknown_classes(
    outcome: Outcome, devices: Sequence[str]
) -> tuple[Shaped[np.ndarray, " rows"], Shaped[np.ndarray, " rows"]]:
    """Returns the labels and predictions, with unknown devices and rejections as one class."""
    labels, predictions = outcome.labels, outcome.predictions.device
    return (
        np.where(np.isin(labels, devices), labels, UNKNOWN),
        np.where(np.isin(predictions, RESERVED_NAMES), UNKNOWN, predictions),
    )


def _compute_f1(outcome: Outcome, devices: Sequence[str]) -> float:
    labels, predictions = _merge_unknown_classes(outcome, devices)
    return float(f1_score(labels, predictions, labels=np.unique(labels), average="macro"))


def _compute_device_accuracy(
    outcomes: Sequence[Outcome], devices: Sequence[str]
) -> dict[str, Spread]:
    labels = outcomes[0].labels
    correct_masks = [np.equal(*_merge_unknown_classes(outcome, devices)) for outcome in outcomes]
    return {
        name if name in devices else f"{name} (unknown)": Spread.from_values(
            is_correct[labels == name].mean() for is_correct in correct_masks
        )
        for name in sorted(np.unique(labels).tolist(), key=lambda name: name not in devices)
    }
