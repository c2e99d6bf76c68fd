"""Loading IQ recordings as labeled preambles, and estimating CSI from them."""

import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from jaxtyping import Bool, Complex64
from threadpoolctl import threadpool_limits

from csi2q_jax.captures.formats.iq import (
    RECORDING_SUFFIXES,
    exclude_sigmf_datasets,
    read_recordings,
)
from csi2q_jax.captures.formats.iq_packets import (
    PICKLE_SUFFIXES,
    parse_wisig_transmitter,
    read_packets,
    read_pickle,
)
from csi2q_jax.datasets.checks.layout import find_split_directories
from csi2q_jax.datasets.checks.names import find_name_conflicts
from csi2q_jax.datasets.checks.problems import require_no_errors
from csi2q_jax.datasets.files import list_files, resolve_data_path
from csi2q_jax.datasets.frames import Frames, concatenate, make_frames
from csi2q_jax.datasets.preambles import equalize_preambles, estimate_channels
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import FFT_SIZE, PREAMBLE_LENGTH

RECEIVER = "software-defined radio"
# Stored models hold this spelling.
_EQUALIZED_RECEIVER = f"{RECEIVER}, equalised"
_SUFFIXES = (*RECORDING_SUFFIXES, *PICKLE_SUFFIXES, ".mat")


def load_iq_folder(
    path: str | os.PathLike[str], *, sample_rate: float | None = None, equalise: bool = False
) -> Frames:
    """Loads the preambles of IQ recordings.

    Args:
        path: A directory arranged as <device>/<recordings>. Pickles and WiSig's packet files name
            their own devices, so they may be anywhere in it, or be `path` itself.
        sample_rate: Samples per second. The default is the rate that a file states, 25e6 for
            WiSig's files, and otherwise 20e6.
        equalise: Whether to remove the channel from each preamble.

    Returns:
        Frames with samples of shape [frames, 1, 320], at 20 Msps.

    Raises:
        InputError: A file cannot be read or labeled, or there is no preamble.
    """
    root = resolve_data_path(path)
    files = [root] if root.is_file() else list_files(root, (*_SUFFIXES, ".sigmf-data"))
    files = exclude_sigmf_datasets(files)
    # Detection multiplies small matrices, which BLAS threads slow sixfold on a busy machine.
    with threadpool_limits(1, "blas"):
        parts = [part for file in files for part in _read_file(root, file, sample_rate, equalise)]
    if not any(map(len, parts)):
        raise InputError(
            f"{root}: no preambles were found. Put IQ in <device>/<recording>, as files ending in "
            f"{', '.join(_SUFFIXES)}, and check the sample rate."
        )
    labeled = [(str(part.device[0]), str(part.capture[0])) for part in parts if len(part)]
    paths = [(device, *name.split("/")[1:]) for device, name in labeled]
    require_no_errors(find_split_directories(root, paths) + find_name_conflicts(dict(labeled)))
    frames = concatenate(parts)
    is_complete = _has_complete_ltf(frames.samples[:, 0])
    if is_complete.any() and not is_complete.all():
        raise InputError(
            f"{root}: {frames.capture[is_complete.argmin()]} holds part of a preamble, and "
            f"{frames.capture[is_complete.argmax()]} complete ones. A model would separate them by "
            "length alone, so keep them in separate directories."
        )
    return dataclasses.replace(frames, receiver=_EQUALIZED_RECEIVER) if equalise else frames


def estimate_csi_frames(frames: Frames, estimator: str) -> Frames:
    """Estimates CSI from IQ preambles.

    Args:
        frames: Complete preambles that are not equalized.
        estimator: "ls" for least squares, or "mmse" for minimum mean square error.

    Returns:
        The same frames, with 52 subcarriers as their samples.

    Raises:
        InputError: `frames` does not hold such preambles, or `estimator` is unknown.
    """
    frame_count, antenna_count, width = frames.samples.shape
    if width != PREAMBLE_LENGTH or frame_count == 0:
        raise InputError(
            f"frames must hold IQ preambles, got {frame_count} frames of width {width}."
        )
    if frames.receiver == _EQUALIZED_RECEIVER:
        raise InputError(
            "Equalization removes the channel, so the CSI of equalized IQ is flat for every "
            "device. Set equalise to False to estimate CSI."
        )
    _require_complete_ltf(frames, "give CSI")
    csi = estimate_channels(frames.samples.reshape(-1, width), estimator)
    return dataclasses.replace(frames, samples=csi.reshape(frame_count, antenna_count, -1))


def label_preambles(
    samples: Complex64[np.ndarray, "frames 320"],
    device: str,
    capture: str,
    receiver: str = RECEIVER,
) -> Frames:
    """Labels the preambles of one capture.

    Args:
        samples: The preambles.
        device: Device name.
        capture: Capture name.
        receiver: Receiver type.

    Returns:
        Frames with one antenna.
    """
    frame_count = len(samples)
    return make_frames(
        samples[:, None], np.full(frame_count, device), np.full(frame_count, capture), receiver
    )


def _read_file(
    root: Path, file: Path, sample_rate: float | None, equalise: bool
) -> Iterator[Frames]:
    relative_path = Path(file.name) if file == root else file.relative_to(root)
    name, suffix = relative_path.as_posix(), file.suffix.lower()
    if suffix in PICKLE_SUFFIXES:
        for group in read_pickle(file, equalise):
            part = label_preambles(
                group.samples, group.device, f"{name}/{group.device}/{group.capture}"
            )
            yield _equalize_frames(part) if equalise and not group.is_equalized else part
        return

    device = parse_wisig_transmitter(file) or (
        relative_path.parts[0] if len(relative_path.parts) > 1 else None
    )
    if device is None:
        raise InputError(
            f"{file}: its path does not say which device sent it. Arrange the files as "
            "<device>/<recordings>, and give the parent of the device directories."
        )
    if suffix == ".mat":
        parts = [label_preambles(read_packets(file, sample_rate), device, name)]
    else:
        parts = [
            dataclasses.replace(
                label_preambles(samples, device, (relative_path / key).as_posix()), time=time
            )
            for key, (samples, time) in read_recordings(file, sample_rate).items()
        ]
    for part in parts:
        yield _equalize_frames(part) if equalise and len(part) else part


def _equalize_frames(frames: Frames) -> Frames:
    _require_complete_ltf(frames, "be equalized")
    return dataclasses.replace(frames, samples=equalize_preambles(frames.samples[:, 0])[:, None])


def _has_complete_ltf(
    preambles: Complex64[np.ndarray, "frames 320"],
) -> Bool[np.ndarray, " frames"]:
    return np.asarray(preambles[:, -FFT_SIZE:].any(axis=1))


def _require_complete_ltf(frames: Frames, purpose: str) -> None:
    is_complete = _has_complete_ltf(frames.samples[:, 0])
    if not is_complete.all():
        raise InputError(
            f"{frames.capture[is_complete.argmin()]}: its packets end inside the L-LTF, "
            f"as WiSig's 256-sample pickles do, so they cannot {purpose}. Use them as they are for "
            "auxiliary IQ, or use WiSig's packet files."
        )
