"""Why preamble synthesis, an invertible linear map, changes the accuracy of a network."""

import flax.linen as nn
import numpy as np
from jaxtyping import Array, Float

from csi2q_jax import register_extractor
from csi2q_jax.models.extractors import BUILT_IN_EXTRACTORS, standardize_samples
from csi2q_jax.phy.transform import HELD_SUBCARRIERS
from experiments.framework import Context, Findings, Table, experiment, format_difference, spread
from experiments.variants import WITHOUT_ALIQ, select_extractor

_STRIDED, _STANDARDIZED = "Strided TCN", "Strided TCN, standardized input"
_SHUFFLED = "CIM, subcarriers shuffled"


class StandardizedExtractor(nn.Module):
    """A built-in extractor whose input has zero mean and unit variance at each time step.

    Attributes:
        base: The built-in extractor's name.
        channels: Its width.
        shuffle: For an input without synthesis, whether to permute the subcarriers.
    """

    base: str = "tcn"
    channels: int = 32
    shuffle: bool = False

    @nn.compact
    def __call__(
        self, preamble: Float[Array, "batch 320 2"], train: bool
    ) -> Float[Array, "batch features"]:
        if self.shuffle:
            first_samples = np.unique(HELD_SUBCARRIERS, return_index=True)[1]
            order = np.random.default_rng(0).permutation(first_samples)
            preamble = preamble[:, order[HELD_SUBCARRIERS]]
        return BUILT_IN_EXTRACTORS[self.base](self.channels)(standardize_samples(preamble, train))


register_extractor("standardized", StandardizedExtractor)


@experiment
def synthesis(context: Context) -> Findings:
    """Accuracy with and without TDSG, with controls for the input's mean and locality."""
    context.protocol.require_input("CIM")
    inputs, strided = context.protocol.inputs, select_extractor(context, "tcn")
    channels = strided["model.channels"]

    def standardize_input(**kwargs: object) -> dict[str, object]:
        return {"model.extractor": "standardized", "model.extractor_kwargs": kwargs}

    networks = {
        _STRIDED: strided,
        _STANDARDIZED: standardize_input(channels=channels),
        "Dense, standardized input": standardize_input(base="dense", channels=4 * channels),
    }
    variants = {
        (network, name): {**overrides, **inputs[name], **WITHOUT_ALIQ}
        for network, overrides in networks.items()
        for name in ("CIM", "CIM + TDSG")
    }
    shuffled = standardize_input(channels=channels, shuffle=True)
    variants[_STANDARDIZED, _SHUFFLED] = variants[_STANDARDIZED, "CIM"] | shuffled
    accuracy = {key: spread(runs, "accuracy") for key, runs in context.compare(variants).items()}
    columns = ["CIM", "CIM + TDSG", _SHUFFLED]
    rows = [[network, *(accuracy.get((network, name)) for name in columns)] for network in networks]
    differences = [
        f"{x}: {format_difference(accuracy[x, 'CIM + TDSG'], accuracy[x, 'CIM'])}."
        for x in networks
    ]
    caption = (
        "Standardization removes the waveform that all frames share. Shuffling keeps the "
        "information, and separates neighboring subcarriers, as synthesis does. A dense network "
        "does not depend on the order of its inputs."
    )
    return Findings(
        f"the effect of TDSG depends on the network. {' '.join(differences)}",
        [Table("synthesis", "Closed-set accuracy", ["Network", *columns], rows, caption)],
    )
