"""Division of captures into blocks of consecutive rows, which both baselines average."""

import numpy as np
from jaxtyping import Int

from csi2q_jax.utils.grouping import encode_labels, group_indices


def split_into_blocks(
    capture_ids: Int[np.ndarray, " rows"], block_length: int
) -> list[Int[np.ndarray, " _"]]:
    """Splits the rows of each capture into blocks.

    Args:
        capture_ids: An integer that the rows of one device in one capture share.
        block_length: Rows per block. The last block of a capture may be shorter.

    Returns:
        The row indices of each block.
    """
    return [
        rows[start : start + block_length]
        for rows in group_indices(encode_labels(capture_ids))
        for start in range(0, len(rows), block_length)
    ]
