import numpy as np

from csi2q_jax.datasets.frames import concatenate, make_frames
from experiments.explanation import count_marks


def test_marks_are_counted_by_the_kind_of_transmitter(site):
    parts = [
        make_frames(site.get_csi(x), [f"radio{x}"] * 240, [x] * 240, site.model.card.receiver)
        for x in (0, 4)
    ]
    counts = count_marks(site.model, concatenate(parts))
    assert counts.pop("Genuine") == [0]
    assert {name: np.count_nonzero(x) for name, x in counts.items()} == {
        "Another enrolled device": 3,
        "Unknown device": 4,
    }
