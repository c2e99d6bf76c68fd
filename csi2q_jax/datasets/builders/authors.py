"""The three data sets of the CSI²Q authors, whose frames are already transformed preambles."""

import abc
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from csi2q_jax.captures.formats.iq import validate_samples
from csi2q_jax.captures.formats.iq_packets import read_cells
from csi2q_jax.datasets.builders.base import FramesBuilder
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.iq_folder import label_preambles
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import PREAMBLE_LENGTH

# With and without the paper's channel interference mitigation.
_SUBDIRECTORIES = {"cim": "packets_sltf_eq", "no_cim": "packets_sltf"}


class _AuthorsDataset(FramesBuilder):
    HOMEPAGE = "https://github.com/PhyGroup/CSI2Q"
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        f"Download the data set linked from {HOMEPAGE}, and extract IN_lab, In_wild "
        "and wisig into the manual directory."
    )
    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in _SUBDIRECTORIES)

    @property
    @abc.abstractmethod
    def directory_name(self) -> str:
        """Directory in the download. An abstract member keeps TFDS from registering this class."""

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        root = (
            self._find_manual_subdirectory(self.directory_name)
            / _SUBDIRECTORIES[self.builder_config.name]
        )
        captures = [self._read_capture(root, file) for file in list_files(root, (".mat",))]
        if not any(map(len, captures)):
            raise InputError(f"{root}: it holds no frames. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}")
        return {"train": self._generate_examples(captures)}

    def _read_capture(self, root: Path, file: Path) -> Frames:
        """Reads one file. As in the authors' code, its name gives the device in any directory."""
        cells = read_cells(file)
        if invalid_lengths := {len(cell) for cell in cells} - {PREAMBLE_LENGTH}:
            raise InputError(
                f"{file}: it has frames of {min(invalid_lengths)} values, and the authors' have "
                f"{PREAMBLE_LENGTH}. Extract their download again."
            )
        return label_preambles(
            validate_samples(file, np.reshape(cells, (-1, PREAMBLE_LENGTH))),
            device=file.stem.removeprefix("packets_"),
            capture=file.relative_to(root).as_posix(),
            receiver=f"{self.name}/{self.builder_config.name}, already transformed",
        )


class Csi2qLab(_AuthorsDataset):
    """The paper's in-lab set: 10 routers."""

    directory_name = "IN_lab"


class Csi2qWild(_AuthorsDataset):
    """The paper's in-the-wild set: 25 access points."""

    directory_name = "In_wild"


class Csi2qWisig(_AuthorsDataset):
    """The paper's synthetic set, as its authors derived it from WiSig."""

    directory_name = "wisig"
