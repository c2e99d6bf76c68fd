"""SMoRFFI (Guo et al., arXiv:2511.07770): preambles of 123 transmitters of one model."""

import csv
import sys
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Complex64

from csi2q_jax.captures.formats.iq import validate_samples
from csi2q_jax.datasets.builders.base import FramesBuilder
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.iq_folder import estimate_csi_frames, label_preambles
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH
from csi2q_jax.phy.receiver import ESTIMATORS
from csi2q_jax.utils.mac_addresses import MAC_PATTERN, normalize_mac

ROW_LENGTH = 288
# A row is at 20 Msps, and its strongest path starts at this sample of the 802.11 preamble.
ROW_OFFSET = 33
# The address column is read by index, because its title is not the same in every file.
_MAC_INDEX, _PREAMBLE_COLUMN = 1, "preamble"


class SmorffiIq(FramesBuilder):
    """SMoRFFI's preambles. The first 33 samples were not recorded, and are zero."""

    HOMEPAGE = "https://www.kaggle.com/datasets/yinchen1986/rffi-123-m5stack-iq-wifi-802-11g-2-4g"
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        f"Download {HOMEPAGE}, and extract its CSV files into smorffi/ in the manual directory."
    )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        root = self._find_manual_subdirectory("smorffi")
        tables = (_read_table(root, file) for file in list_files(root, (".csv",)))
        if not (captures := [frames for frames in tables if frames is not None]):
            raise InputError(
                f"{root}: no CSV file has a {_PREAMBLE_COLUMN!r} column. "
                f"{self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
            )
        return {"train": self._generate_examples(map(self._postprocess, captures))}

    def _postprocess(self, frames: Frames) -> Frames:
        return frames


class SmorffiCsi(SmorffiIq):
    """Channel estimates of SMoRFFI's preambles."""

    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ESTIMATORS)

    def _postprocess(self, frames: Frames) -> Frames:
        return estimate_csi_frames(frames, self.builder_config.name)


def _read_table(root: Path, file: Path) -> Frames | None:
    """Reads one device's file. Returns None for a table without preambles, such as of features."""
    try:
        with file.open(encoding="utf-8-sig", newline="") as stream:
            reader = csv.reader(stream)
            if _PREAMBLE_COLUMN not in (header := next(reader, [])):
                _print_message(f"Skipped {file.name!r}, which has no {_PREAMBLE_COLUMN!r} column.")
                return None
            rows = list(filter(None, reader))
    except (UnicodeDecodeError, csv.Error) as error:
        raise InputError(
            f"{file}: it is not a UTF-8 CSV file ({error}). Extract the download again."
        ) from None
    index = header.index(_PREAMBLE_COLUMN)
    macs, preambles = set(), []
    for row in rows:
        has_fields = len(row) > max(index, _MAC_INDEX) and MAC_PATTERN.fullmatch(row[_MAC_INDEX])
        if has_fields and (preamble := _parse_preamble(row[index])) is not None:
            macs.add(normalize_mac(row[_MAC_INDEX]))
            preambles.append(preamble)
    if len(macs) != 1:
        raise InputError(
            f"{file}: expected rows of one MAC address, in the second column, with {ROW_LENGTH} "
            f"complex samples each; found {len(macs)} addresses. Extract the download again."
        )
    if skipped_count := len(rows) - len(preambles):
        _print_message(f"Skipped {skipped_count} incomplete rows of {file.name!r}.")
    samples = np.pad(validate_samples(file, np.array(preambles)), [(0, 0), (ROW_OFFSET, 0)])
    return label_preambles(
        samples[:, :PREAMBLE_LENGTH], macs.pop(), file.relative_to(root).as_posix()
    )


def _print_message(message: str) -> None:
    """Prints `message` among the progress messages of TFDS."""
    print(message, file=sys.stderr)


def _parse_preamble(text: str) -> Complex64[np.ndarray, " 288"] | None:
    """Parses an array as NumPy prints it, which may pad a number between its two parts."""
    terms = "".join(text.strip("[] ").split()).split("j")[:-1]
    try:
        samples = np.array([complex(f"{term}j") for term in terms])
    except ValueError:
        return None
    return samples if len(samples) == ROW_LENGTH else None
