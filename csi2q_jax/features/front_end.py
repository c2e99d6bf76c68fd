"""The interface of front ends."""

import abc
from typing import Any

import numpy as np
from jaxtyping import Array, Bool, Complex, Complex64, Float, Int

type State = dict[str, Any]


class FrontEnd(abc.ABC):
    """Maps the samples of one antenna to the input of a feature extractor.

    Attributes:
        trainable: Whether the optimizer updates the state, which must then be real-valued.
        max_fit_rows: Approximate limit on the rows passed to `fit`, divided equally among classes.
    """

    trainable: bool = False
    max_fit_rows: int = 8192

    def fit(
        self,
        samples: Complex64[np.ndarray, "rows width"],
        labels: Int[np.ndarray, " rows"],
        capture_ids: Int[np.ndarray, " rows"],
    ) -> State:
        """Estimates the state from training data. By default there is none.

        Args:
            samples: Finite, nonzero rows: CSI if `width` is 52, otherwise time-domain preambles.
            labels: Class index of each row.
            capture_ids: An integer that the rows of one device in one capture share.

        Returns:
            Nested dicts of arrays, which are saved with the model.
        """
        return {}

    @abc.abstractmethod
    def apply(
        self, state: State, samples: Complex[Array, "batch width"]
    ) -> tuple[Float[Array, "batch *features"], Bool[Array, " batch"]]:
        """Computes features. The method is pure, and treats each row independently.

        Args:
            state: The result of `fit`.
            samples: Rows of any magnitude. The result for an all-zero or non-finite row is ignored.

        Returns:
            The features, and a mask that is false for rows to exclude from training and to
            report as unusable.
        """
