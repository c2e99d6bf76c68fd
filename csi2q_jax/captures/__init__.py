"""Readers that convert capture files to the 52 legacy subcarriers of one 20 MHz channel.

Importing jaxtyping takes longer than reading a typical capture, so these modules import it only for
type checkers.
"""

from csi2q_jax.captures.capture import Capture, UnknownFormatError
from csi2q_jax.captures.component_order import resolve_component_order
from csi2q_jax.captures.reading import iter_capture, read_capture
from csi2q_jax.captures.stream import StreamDecoder

__all__ = [
    "Capture",
    "StreamDecoder",
    "UnknownFormatError",
    "iter_capture",
    "read_capture",
    "resolve_component_order",
]
