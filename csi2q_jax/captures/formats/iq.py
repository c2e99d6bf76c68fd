"""Preambles from continuous IQ recordings: SigMF, raw samples and NumPy arrays."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex64, Float64

from csi2q_jax.captures.formats import sigmf_recordings
from csi2q_jax.captures.formats.loading import convert_library_errors
from csi2q_jax.captures.formats.sigmf_recordings import (
    ARCHIVE_SUFFIXES,
    DATASET_SUFFIX,
    METADATA_SUFFIX,
    Recording,
)
from csi2q_jax.errors import InputError
from csi2q_jax.phy.detection import (
    compute_resampling_ratio,
    extract_segments,
    find_preambles,
    resample,
)
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH, SAMPLE_RATE

_INT16_SUFFIXES = (".ci16", ".cs16", ".sc16")
_FLOAT_SUFFIXES = (".cf32", ".fc32", ".cfile", ".complex64")
_UNTYPED_SUFFIXES = (".dat", ".bin", ".iq", ".raw")
RECORDING_SUFFIXES = (
    METADATA_SUFFIX,
    *ARCHIVE_SUFFIXES,
    *_INT16_SUFFIXES,
    *_FLOAT_SUFFIXES,
    *_UNTYPED_SUFFIXES,
    ".npy",
)

_MAX_SAMPLE_RATE = 1e9
# Below the float32 maximum by a margin for the gain of the resampling filter.
_MAX_MAGNITUDE = 1e30
_BLOCK_LENGTH = 2**18
# In samples at 20 Msps: a preamble, its search window, and the resampling filter's transient.
_BLOCK_OVERLAP = 1024


class Preambles(NamedTuple):
    """The preambles of one recording.

    Attributes:
        samples: The L-STF and L-LTF at 20 Msps.
        time: The start of each preamble, in seconds from the start of the recording.
    """

    samples: Complex64[np.ndarray, "frames 320"]
    time: Float64[np.ndarray, " frames"]


def check_sample_rate(path: Path, sample_rate: float) -> float:
    """Checks that a sample rate can represent a 20 MHz channel.

    Args:
        path: The file to name in the error message.
        sample_rate: The rate in Hz.

    Returns:
        `sample_rate`.

    Raises:
        InputError: The rate is out of range.
    """
    if not SAMPLE_RATE <= sample_rate <= _MAX_SAMPLE_RATE:
        raise InputError(
            f"{path}: the sample rate must be from 20e6 to {_MAX_SAMPLE_RATE:g} samples per "
            f"second for a 20 MHz channel, got {sample_rate:g}."
        )
    return sample_rate


def validate_samples(path: Path, samples: np.ndarray) -> Complex64[np.ndarray, "..."]:
    """Converts samples to complex64 and checks that they are finite.

    Args:
        path: The file to name in the error message.
        samples: IQ samples of any shape.

    Returns:
        The converted samples.

    Raises:
        InputError: A sample is NaN, infinite or too large to filter.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        samples = np.asarray(samples, np.complex64)
    if not np.all(np.abs(samples) < _MAX_MAGNITUDE):
        raise InputError(
            f"{path}: some samples are NaN, infinite or larger than {_MAX_MAGNITUDE:g}. "
            "The file is corrupt, or its samples have another data type: check it or remove it."
        )
    return samples


def exclude_sigmf_datasets(paths: Sequence[Path]) -> list[Path]:
    """Removes the files that are read through SigMF metadata, so that none is read twice.

    Args:
        paths: The files of a directory.

    Returns:
        `paths` without the dataset of any .sigmf-meta file among them.

    Raises:
        InputError: A metadata file is invalid, or no metadata file describes a .sigmf-data file.
    """
    metadata_paths = [path for path in paths if path.suffix.lower() == METADATA_SUFFIX]
    datasets = {sigmf_recordings.find_dataset(path).resolve() for path in metadata_paths}
    remaining = [path for path in paths if not datasets or path.resolve() not in datasets]
    for path in remaining:
        if path.suffix.lower() == DATASET_SUFFIX:
            raise InputError(
                f"{path}: its {METADATA_SUFFIX} file is missing or names another dataset. "
                "Give the directory that holds both files."
            )
    return remaining


def read_recordings(path: Path, sample_rate: float | None = None) -> dict[str, Preambles]:
    """Extracts the preambles of each recording in a file, which may be a SigMF archive.

    Args:
        path: A file with one of `RECORDING_SUFFIXES`.
        sample_rate: As in `read_recording`.

    Returns:
        The preambles by recording name. The name is empty if the file holds one recording.

    Raises:
        InputError: As in `read_recording`, for any of the recordings.
    """
    if not path.name.lower().endswith(ARCHIVE_SUFFIXES):
        return {"": read_recording(path, sample_rate)}
    preambles = {
        name: _extract_preambles(path / name, recording, sample_rate)
        for name, recording in sigmf_recordings.iter_archive(path)
    }
    return preambles if len(preambles) > 1 else {"": preambles.popitem()[1]}


def read_recording(path: Path, sample_rate: float | None = None) -> Preambles:
    """Extracts every complete preamble of one recording, in constant memory.

    Args:
        path: A .sigmf-meta file, a .npy file or a file of raw samples.
        sample_rate: The rate in Hz. The default is the rate that the file states, or else 20e6.

    Returns:
        At least one preamble.

    Raises:
        InputError: The file is corrupt or holds no preamble, or the sample rate is out of range.
    """
    openers = {METADATA_SUFFIX: sigmf_recordings.open_recording, ".npy": _open_npy}
    return _extract_preambles(path, openers.get(path.suffix.lower(), _open_raw)(path), sample_rate)


def _extract_preambles(path: Path, recording: Recording, sample_rate: float | None) -> Preambles:
    if recording.sample_count == 0:
        raise InputError(f"{path}: it holds no samples. Record it again or remove it.")
    rates = (sample_rate, recording.sample_rate, SAMPLE_RATE)
    rate = check_sample_rate(path, next(rate for rate in rates if rate is not None))
    ratio = compute_resampling_ratio(rate)
    # Blocks start where the sample grids of the two rates coincide.
    step = _BLOCK_LENGTH // ratio.denominator * ratio.denominator
    overlap = -(-_BLOCK_OVERLAP // ratio.numerator) * ratio.denominator

    samples, starts = [], []
    for block_start in range(0, recording.sample_count, step):
        start = max(block_start - overlap, 0)
        stop = min(block_start + step + overlap, recording.sample_count)
        block = resample(validate_samples(path, recording.read_samples(start, stop - start)), rate)
        offsets = find_preambles(block)
        indices = offsets + int(start * ratio)
        mask = (indices >= int(block_start * ratio)) & (indices < int((block_start + step) * ratio))
        mask &= offsets + PREAMBLE_LENGTH <= len(block)
        samples.append(extract_segments(block, offsets[mask]))
        starts.append(indices[mask])
    if not any(map(len, starts)):
        raise InputError(
            f"{path}: no 802.11 OFDM preamble was found at {rate / 1e6:g} Msps. Check the sample "
            "rate and type, and that it is IQ centered on a 20 MHz channel; or remove the file."
        )
    return Preambles(np.concatenate(samples), np.concatenate(starts) / SAMPLE_RATE)


def _has_float_samples(path: Path) -> bool:
    """Pairs of int16 samples that are read as float32 are nearly all NaN, huge or subnormal."""
    with np.errstate(invalid="ignore"):
        magnitudes = np.abs(np.fromfile(path, "<f4", _BLOCK_LENGTH))
        is_plausible = (magnitudes > 1e-20) & (magnitudes < 1e10)
        return bool(np.count_nonzero(is_plausible) > 0.9 * np.count_nonzero(magnitudes))


def _open_raw(path: Path) -> Recording:
    suffix = path.suffix.lower()
    is_float = suffix in _FLOAT_SUFFIXES or (
        suffix not in _INT16_SUFFIXES and _has_float_samples(path)
    )
    dtype = np.dtype("<f4" if is_float else "<i2")

    def read_samples(start: int, count: int) -> np.ndarray:
        components = np.fromfile(path, dtype, 2 * count, offset=2 * start * dtype.itemsize)
        return (components if is_float else components * np.float32(2**-15)).view(np.complex64)

    # The file names of WiSig's raw captures state the sample rate.
    match = re.search(r"rxSampRate.(\d+e6)", path.name)
    sample_count = path.stat().st_size // (2 * dtype.itemsize)
    return Recording(sample_count, read_samples, float(match[1]) if match else None)


def _open_npy(path: Path) -> Recording:
    with convert_library_errors(path, "this array cannot be read", "Save it again."):
        array = np.lib.format.open_memmap(path, "r")
    if array.dtype.kind != "c" or array.size not in array.shape:
        raise InputError(
            f"{path}: it holds {array.dtype} of shape {array.shape}. "
            "Save a recording as a vector of complex samples."
        )
    dtype, offset = array.dtype, array.offset

    def read_samples(start: int, count: int) -> np.ndarray:
        return np.fromfile(path, dtype, count, offset=offset + start * dtype.itemsize)

    return Recording(array.size, read_samples)
