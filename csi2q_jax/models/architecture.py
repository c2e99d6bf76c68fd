"""The static description of a network, and its JSON form."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from immutabledict import immutabledict

# These imports register the built-in components.
import csi2q_jax.features.fingerprint
import csi2q_jax.features.preamble
import csi2q_jax.features.residual
import csi2q_jax.models.extractors  # noqa: F401
from csi2q_jax.registry import EXTRACTORS, FRONT_ENDS, Component

PRIMARY, RESIDUAL, FINGERPRINT = "primary", "residual", "fingerprint"


class Branch(NamedTuple):
    """A front end and the extractor that reads it. Without an extractor, only its mask is used."""

    front_end: Component
    extractor: Component | None


@dataclasses.dataclass(frozen=True)
class Architecture:
    """Everything that is fixed when a network is compiled.

    Attributes:
        class_count: Number of logits.
        branches: The branches whose features the classifier concatenates. "primary" holds
            `model.front_end` and `model.extractor`, "residual" the whitened residual features, and
            "fingerprint" the estimator, which only the scorer reads.
        embedding_size: Width of the classifier's hidden layer.
        cosine: Whether the logits are scaled cosine similarities.
        dtype: Computation type of the classifier.
    """

    class_count: int
    branches: immutabledict[str, Branch]
    embedding_size: int = 64
    cosine: bool = False
    dtype: str = "float32"

    def to_json(self) -> dict[str, Any]:
        """Returns the fields, with each component as its name and keyword arguments."""
        branches = [
            {
                "name": name,
                "front_end": front_end.to_json(),
                "extractor": extractor and extractor.to_json(),
            }
            for name, (front_end, extractor) in self.branches.items()
        ]
        return vars(self) | {"branches": branches}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Architecture:
        """Inverts `to_json`.

        Args:
            fields: The result of `to_json`.

        Returns:
            The architecture, with its components resolved.

        Raises:
            InputError: A component is not registered.
        """
        branches = {
            branch["name"]: Branch(
                FRONT_ENDS.resolve(**branch["front_end"]),
                branch["extractor"] and EXTRACTORS.resolve(**branch["extractor"]),
            )
            for branch in fields["branches"]
        }
        return cls(**{**fields, "branches": immutabledict(branches)})
