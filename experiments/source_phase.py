"""Whether any source phase improves the default preset."""

from experiments.framework import Context, Findings, Spread, Table, experiment, format_difference
from experiments.sources.trials import ATTEMPTS, WINDOW_LENGTHS, run_trial

_SPACES = {"fingerprint": "Default scorer", "signature": "Network alone"}
_METRICS = {f"Accuracy@{length}": (str(length), "accuracy") for length in WINDOW_LENGTHS}
_METRICS["AUROC@100"] = ("100", "auroc")
_GAIN_METRIC = "Accuracy@10"
_CAPTION = "Scores are averaged over devices. The number after @ is the window length."


@experiment
def source_phase(context: Context) -> Findings:
    """Source phases on IQ, on equalized IQ and on virtual devices, against none."""
    first_seed = context.load_config().seed
    seeds = range(first_seed, first_seed + context.options.seed_count)
    scores = {x: [run_trial(context, x, seed)["scores"] for seed in seeds] for x in ATTEMPTS}

    def get_spread(attempt: str, space: str, metric: str) -> Spread:
        return Spread.from_metrics(scores[attempt], space, *_METRICS[metric])

    tables = [
        Table(
            space,
            title,
            ["Source", *_METRICS],
            [[name, *(get_spread(x, space, m) for m in _METRICS)] for x, name in ATTEMPTS.items()],
            _CAPTION,
        )
        for space, title in _SPACES.items()
    ]
    accuracy = {x: get_spread(x, "fingerprint", _GAIN_METRIC) for x in ATTEMPTS}
    control = accuracy.pop("none")
    best = max(accuracy, key=lambda attempt: accuracy[attempt].mean)
    return Findings(
        f"{_GAIN_METRIC} is {control} without a source phase. The best alternative is "
        f'"{ATTEMPTS[best]}": {format_difference(accuracy[best], control)}.',
        tables,
    )
