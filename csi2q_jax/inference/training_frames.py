"""A model's record of its training frames, by which fine-tuning recognizes their captures."""

import base64

import numpy as np
from jaxtyping import Bool, UInt64

from csi2q_jax.datasets.checks.duplicates import hash_frames
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.splits import encode_streams
from csi2q_jax.utils.grouping import subsample_per_class

# The record holds about this many frames, and at least two of each device in each capture.
_HASH_COUNT, _MIN_HASHES_PER_STREAM = 4096, 2
_HASH_TYPE = np.dtype("<u8")


def record_frames(frames: Frames, earlier_record: str = "") -> str:
    """Hashes evenly spaced frames of each device in each capture.

    Args:
        frames: The training frames.
        earlier_record: The record of the model that training started from.

    Returns:
        The hashes of both, in Base64.
    """
    streams = encode_streams(frames)
    count = max(_HASH_COUNT // (streams.max() + 1), _MIN_HASHES_PER_STREAM)
    samples = frames.samples[subsample_per_class(streams, int(count))]
    # Frames without a signal are equal in unrelated captures.
    samples = samples[samples.any((1, 2)) & np.isfinite(samples).all((1, 2))]
    hashes = np.union1d(hash_frames(samples), _decode_record(earlier_record))
    return base64.b64encode(hashes.astype(_HASH_TYPE).tobytes()).decode()


def find_recorded_captures(record: str, frames: Frames) -> Bool[np.ndarray, " frames"]:
    """Finds the captures that a model was trained on, under any file and device names.

    Args:
        record: The result of `record_frames`.
        frames: Any frames.

    Returns:
        Whether each frame's device has a recorded frame in that frame's capture.
    """
    streams = encode_streams(frames)
    return np.isin(streams, streams[np.isin(hash_frames(frames.samples), _decode_record(record))])


def _decode_record(record: str) -> UInt64[np.ndarray, " hashes"]:
    return np.frombuffer(base64.b64decode(record), _HASH_TYPE)
