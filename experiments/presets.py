"""The metrics of the presets, and the effect of auxiliary learning on the default preset."""

from experiments.framework import (
    Context,
    Findings,
    Spread,
    Table,
    experiment,
    format_difference,
    spread,
)
from experiments.variants import WITHOUT_ALIQ

_NETWORKS = {
    "default with the TCN": {"model.extractor": "tcn"},
    "extractor alone": {"model.residual_width": 0, "openmax.space": "signature"},
}
_AUXILIARY_VARIANTS = {
    "Without ALIQ": WITHOUT_ALIQ,
    "Lambda 0.3": {"auxiliary.weight": 0.3},
    "Lambda 10": {"auxiliary.weight": 10},
}
_OPEN_SET_METRICS = {"AUROC": "auroc", "FAR": "far", "CCR": "enrolled_named"}


@experiment
def headline(context: Context) -> Findings:
    """Closed-set and open-set metrics of the three presets."""
    columns: dict[str, dict[str, Spread]] = {}
    for preset in ("default", "fast", "paper"):
        closed_set, open_set = (context.train(preset=preset, open_set=x) for x in (False, True))
        cells = {"Accuracy, 1 frame": spread(closed_set, "accuracy")}
        if "one_antenna" in closed_set[0].metrics:
            cells["Accuracy, 1 antenna"] = spread(closed_set, "one_antenna", "accuracy")
        for length in closed_set[0].metrics["windows"]:
            cells[f"Accuracy, {length} frames"] = spread(closed_set, "windows", length, "accuracy")
        for label, key in _OPEN_SET_METRICS.items():
            cells[f"{label}, 1 frame"] = spread(open_set, key)
            cells[f"{label}, 10 frames"] = spread(open_set, "windows", "10", key)
        columns[preset] = cells
    rows = [[name, *(x.get(name) for x in columns.values())] for name in columns["default"]]
    default, paper = (columns[preset]["Accuracy, 1 frame"] for preset in ("default", "paper"))
    return Findings(
        f"accuracy at one frame is {default} for the default preset and {paper} for the paper's.",
        [Table("presets", "Test metrics", ["Metric", *columns], rows)],
    )


@experiment
def auxiliary_frames(context: Context) -> Findings:
    """The effect of auxiliary learning with 30 and 300 frames per device."""
    rows, differences = [], []
    for network, overrides in _NETWORKS.items():
        for frame_count in context.options.scale.select_variants("auxiliary_frames", (30, 300)):
            common = overrides | {"data.max_frames": frame_count}
            variants = {name: variant | common for name, variant in _AUXILIARY_VARIANTS.items()}
            accuracy = [
                spread(x, "accuracy") for x in context.compare(variants, "default").values()
            ]
            rows.append([network, frame_count, *accuracy])
            if network == "default with the TCN":
                difference = format_difference(accuracy[1], accuracy[0])
                differences.append(f"{difference} with {frame_count} frames per device")
    columns = ["Network", "Frames", *_AUXILIARY_VARIANTS]
    return Findings(
        f"auxiliary learning changes the default preset's accuracy by {' and '.join(differences)}.",
        [Table("auxiliary", "Accuracy at one frame", columns, rows)],
    )
