"""How often `csi2q explain` marks subcarriers, for genuine devices and for impostors."""

import jax
import numpy as np

from csi2q_jax import Fingerprinter
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.evaluation.explanation.fingerprints import compare_fingerprints
from csi2q_jax.inference.compatibility import check_frames
from csi2q_jax.openset.sequential import MAX_WINDOW_LENGTH
from csi2q_jax.utils.batching import take_rows
from csi2q_jax.utils.grouping import group_indices
from csi2q_jax.watching.evidence import mask_usable_frames
from experiments.framework import Context, Findings, Spread, Table, experiment


@experiment
def explanation(context: Context) -> Findings:
    """The subcarriers that `explain` marks, for genuine devices and for impostors."""
    test = context.load_task(preset="default", open_set=True).test
    runs = context.train(preset="default", open_set=True)
    seed_counts = [count_marks(run.model, test) for run in runs]
    rows = [
        [
            name,
            len(counts),
            Spread.from_values(float(np.mean(np.array(x[name]) > 0)) for x in seed_counts),
            round(float(np.mean([x[name] for x in seed_counts])), 1),
        ]
        for name, counts in seed_counts[0].items()
    ]
    columns = ["Transmitter", "Trials", "With a mark", "Mean number of marks"]
    caption = (
        f"The last {MAX_WINDOW_LENGTH} usable frames of each test capture are compared with every "
        "enrolled device."
    )
    listing = "; ".join(f"{str(row[0]).lower()}: {row[2]}" for row in rows)
    return Findings(
        f"the fractions of trials with a marked subcarrier are {listing}.",
        [Table("marks", "Marked subcarriers", columns, rows, caption)],
    )


def count_marks(model: Fingerprinter, test: Frames) -> dict[str, list[int]]:
    """Compares the last window of each test capture with every enrolled device.

    Args:
        model: A model with the fingerprint scorer.
        test: Labeled frames of enrolled and unknown devices.

    Returns:
        The number of subcarriers outside the tolerance in each trial, by the kind of transmitter.
    """
    counts: dict[str, list[int]] = {}
    test = check_frames(model.card, test)
    for rows in filter(len, group_indices(encode_streams(test))):
        statistics = model.compute_statistics(test.samples[rows[-2 * MAX_WINDOW_LENGTH :]])
        if not len(usable := np.flatnonzero(mask_usable_frames(statistics))):
            continue
        frames = take_rows(statistics, usable[-MAX_WINDOW_LENGTH:])
        window = jax.tree.map(lambda x: x.sum(0, keepdims=True), frames)
        label = test.device[rows[0]]
        impostor_kind = "Another enrolled device" if label in model.devices else "Unknown device"
        for index, device in enumerate(model.devices):
            if comparison := compare_fingerprints(model, window, index):
                kind = "Genuine" if device == label else impostor_kind
                counts.setdefault(kind, []).append(int(np.sum(comparison.ratios > 1)))
    return dict(sorted(counts.items()))
