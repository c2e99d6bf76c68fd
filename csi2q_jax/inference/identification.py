"""The result of identification."""

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Float, Float64, Int, Shaped

from csi2q_jax.datasets.checks.names import RESERVED_NAMES

UNKNOWN, UNUSABLE = RESERVED_NAMES


@dataclasses.dataclass(frozen=True, eq=False)
class Identification:
    """Predictions, with one row per frame or per window of one transmitter's frames.

    Attributes:
        frame: Index of the row's first frame, from 0.
        time: That frame's time in seconds.
        mac: The transmitter's address; empty if it is not recorded.
        device: An enrolled name, "unknown" for a rejected row, or "unusable".
        best_match: The closed-set prediction; empty for a frame without a signal.
        unknown_score: From 0 to 1; higher for an unknown device.
        frames: Number of frames in the row.
        probabilities: The paper's G: one column per device, then `unknown_score`. Rows sum to 1.
    """

    frame: Int[np.ndarray, " rows"]
    time: Float64[np.ndarray, " rows"]
    mac: Shaped[np.ndarray, " rows"]
    device: Shaped[np.ndarray, " rows"]
    best_match: Shaped[np.ndarray, " rows"]
    unknown_score: Float[np.ndarray, " rows"]
    frames: Int[np.ndarray, " rows"]
    probabilities: Float[np.ndarray, "rows devices+1"]

    def __len__(self) -> int:
        return len(self.frame)

    def take(self, rows: np.ndarray) -> Identification:
        """Selects rows.

        Args:
            rows: Indices or a mask.

        Returns:
            The selected predictions.
        """
        return Identification(*(field[rows] for field in vars(self).values()))


def concatenate_identifications(parts: Iterable[Identification]) -> Identification:
    """Returns the rows of one or more `parts`, in order."""
    columns = zip(*(vars(part).values() for part in parts), strict=True)
    return Identification(*map(np.concatenate, columns))
