"""Open-set recognition on held-out captures: all methods, and ablations of the default preset."""

from collections.abc import Mapping, Sequence

from csi2q_jax.reporting.det_plot import plot_det_curves
from experiments.framework import Context, FigurePanel, Findings, Spread, Table, experiment
from experiments.tasks.runs import Method, collect_scores
from experiments.tasks.scoring import WINDOW_LENGTHS, TaskScores
from experiments.tasks.statistics import (
    INTERVAL_METHOD,
    estimate_watch_rates,
    estimate_window_metrics,
    pool_det_curve,
)
from experiments.variants import CSI_RFF_CONFIG, DEEPCRF_CONFIG


def _configure_scorer(**kwargs: object) -> dict[str, object]:
    return {"openmax.scorer": "fingerprint", "openmax.scorer_kwargs": kwargs}


_METHODS = {
    "default": Method("Default preset"),
    "fast": Method("Fast preset", "fast"),
    "paper": Method("Paper preset", "paper"),
    "csi-rff": Method("CSI-RFF", CSI_RFF_CONFIG),
    "deepcrf": Method("DeepCRF", DEEPCRF_CONFIG),
}
_ABLATION_OVERRIDES: dict[tuple[str, str], Mapping[str, object]] = {
    ("no-estimator", "Without the estimator"): {"openmax.space": "signature"},
    ("no-network", "Without the network"): _configure_scorer(
        match_weights=(0, 0), rejection_weights=(0, 0)
    ),
    ("basic-priors", "With only the white and multipath priors"): _configure_scorer(
        prior=dict.fromkeys(("iq_imbalance", "pilots", "band_edges", "dc_notch"), 0)
    ),
    ("no-scatter", "Without the measured scatter"): _configure_scorer(prior={"scatter_weight": 0}),
    ("no-subspaces", "Without device subspaces"): _configure_scorer(prior={"subspace_weight": 0}),
    ("no-drift-limit", "Without the drift limit"): _configure_scorer(drift_limit=1e9),
    ("no-siblings", "Without simulated siblings"): _configure_scorer(sibling_deviation=0),
    ("no-augmentation", "Without multipath augmentation"): {"train.echoes": 0},
    ("no-refit", "Without the refit"): {"openmax.refit": False},
    ("tcn", "With the TCN"): {"model.extractor": "tcn"},
    ("tcn-auxiliary", "With the TCN and auxiliary learning"): {
        "model.extractor": "tcn",
        "auxiliary.weight": 0.3,
    },
}
_ABLATIONS = {"default": _METHODS["default"]} | {
    name: Method(label, overrides=overrides)
    for (name, label), overrides in _ABLATION_OVERRIDES.items()
}
_METRIC_LABELS = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "far": "FAR",
    "frr": "FRR",
    "ccr": "CCR",
}
_ABLATION_COLUMNS = (
    *((metric, length) for metric in ("accuracy", "auroc") for length in WINDOW_LENGTHS),
    *((metric, WINDOW_LENGTHS[-1]) for metric in ("far", "ccr")),
)
_WATCH_LABELS = {
    "false_alert": "False alert",
    "verified": "Verified",
    "detected": "Detected",
    "falsely_genuine": "Falsely genuine",
}
_WATCH_CAPTION = (
    "An enrolled device claims its own identity: a false alert is an impostor verdict, and a "
    "verified capture ends as genuine. An unknown device claims the identity that it resembles "
    "most: it is detected by an impostor verdict, and is falsely genuine with any genuine verdict."
)


SCORED_METHODS = {"recognition": _METHODS, "ablation": _ABLATIONS}
"""The methods of each experiment that stores score files."""


@experiment
def recognition(context: Context) -> Findings:
    """Open-set recognition by the presets, CSI-RFF and DeepCRF, with confidence intervals."""
    scores = collect_scores(context, _METHODS)
    metrics = _estimate_metrics(scores)
    rows = [
        [label, length, *(metrics[label][length][name] for name in _METRIC_LABELS)]
        for label in scores
        for length in WINDOW_LENGTHS
    ]
    expected_rows = [
        [
            label,
            length,
            Spread.from_values(run.expected_rates[index, 0] for run in runs),
            metrics[label][length]["far"],
            Spread.from_values(run.expected_rates[index, 1] for run in runs),
            metrics[label][length]["frr"],
        ]
        for label, runs in scores.items()
        for index, length in enumerate(WINDOW_LENGTHS)
    ]
    watch_rows = [
        [label, *map(estimate_watch_rates(runs).get, _WATCH_LABELS)]
        for label, runs in scores.items()
    ]
    listing = "; ".join(f"{label} {x[10]['accuracy']}" for label, x in metrics.items())
    return Findings(
        f"closed-set accuracy at 10 frames: {listing}.",
        [
            Table(
                "identification",
                "Identification",
                ["Method", "Frames", *_METRIC_LABELS.values()],
                rows,
                f"{INTERVAL_METHOD} CSI-RFF is deterministic, and has one run.",
            ),
            Table(
                "watch",
                "Verdicts of watch",
                ["Method", *_WATCH_LABELS.values()],
                watch_rows,
                _WATCH_CAPTION,
            ),
            Table(
                "expected",
                "Expected and measured error rates",
                ["Method", "Frames", "Expected FAR", "FAR", "Expected FRR", "FRR"],
                expected_rows,
                "Each model predicts its error rates from its training captures alone.",
            ),
            *(_build_det_panel(scores, length) for length in WINDOW_LENGTHS),
        ],
    )


@experiment
def ablation(context: Context) -> Findings:
    """Open-set ablation of each component of the default preset."""
    options = context.options
    methods = options.methods or options.scale.select_variants("ablation", _ABLATIONS)
    metrics = _estimate_metrics(
        collect_scores(context.replace_options(methods=methods), _ABLATIONS)
    )
    rows = [
        [label, *(x[length][name] for name, length in _ABLATION_COLUMNS)]
        for label, x in metrics.items()
    ]
    columns = [f"{_METRIC_LABELS[name]}@{length}" for name, length in _ABLATION_COLUMNS]
    auroc = {label: x[10]["auroc"] for label, x in metrics.items()}
    worst = min(auroc, key=lambda label: auroc[label].mean)
    caption = f"The number after @ is the window length. {INTERVAL_METHOD}"
    return Findings(
        f"the lowest AUROC at 10 frames is {auroc[worst]} ({worst}).",
        [Table("ablation", "Ablation", ["Variant", *columns], rows, caption)],
    )


def _estimate_metrics(
    scores: Mapping[str, Sequence[TaskScores]],
) -> dict[str, dict[int, Mapping[str, Spread]]]:
    return {
        label: {length: estimate_window_metrics(runs, length) for length in WINDOW_LENGTHS}
        for label, runs in scores.items()
    }


def _build_det_panel(scores: Mapping[str, Sequence[TaskScores]], length: int) -> FigurePanel:
    curves = {label: pool_det_curve(runs, length) for label, runs in scores.items()}
    return FigurePanel(
        f"det-{length}",
        f"Detection error tradeoff at a window length of {length}",
        plot_det_curves,
        {label: curve for label, curve in curves.items() if curve},
        "A curve pools the windows of all seeds, and its marker is the models' own operating "
        "point, which can lie off the curve because weak windows have a stricter threshold. "
        "Rates below 0.1% are drawn at 0.1%.",
    )
