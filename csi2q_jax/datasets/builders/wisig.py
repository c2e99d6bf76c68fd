"""WiSig (Hanna, Karunaratne and Cabric, arXiv:2112.15363), from its packet files."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from jaxtyping import Bool
from threadpoolctl import threadpool_limits

from csi2q_jax.captures.formats.iq_packets import parse_wisig_transmitter, read_packets
from csi2q_jax.datasets.builders.base import FramesBuilder
from csi2q_jax.datasets.files import list_files
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.datasets.iq_folder import estimate_csi_frames, label_preambles
from csi2q_jax.datasets.preambles import equalize_preambles
from csi2q_jax.errors import InputError

TRANSMITTER_COUNT, RECEIVER_COUNT, PACKET_COUNT = 85, 10, 30


class WisigIq(FramesBuilder):
    """WiSig's preambles at 20 Msps: 85 transmitters, 10 receivers and 30 packets, or all."""

    HOMEPAGE = "https://cores.ee.ucla.edu/downloads/datasets/wisig"
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "Follow steps 1 to 3 of https://github.com/WiSig-dataset/wisig-process-raw, and put the "
        "result in the manual directory as wisig/<day>/packets/<receiver>/packets_<node>.mat."
    )
    BUILDER_CONFIGS = tuple(
        tfds.core.BuilderConfig(name=name) for name in ("paper", "paper_equalised", "all")
    )

    def _split_generators(self, dl_manager: tfds.download.DownloadManager) -> dict[str, Any]:
        root = self._find_manual_subdirectory("wisig")
        # The authors' own download has a directory of this name too, with other content.
        files = [
            file
            for file in list_files(root, (".mat",))
            if parse_wisig_transmitter(file) and file.parent.parent.name == "packets"
        ]
        if not files:
            raise InputError(
                f"{root}: it holds no packet files. {self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
            )
        all_captures = (_read_capture(root, file) for file in files)
        captures = (
            all_captures if self.builder_config.name == "all" else _select_paper_subset(root, files)
        )
        return {"train": self._generate_examples(map(self._postprocess, filter(len, captures)))}

    def download_and_prepare(self, **settings: Any) -> None:
        """Prepares the data set on one BLAS thread, which suits detection's small matrices."""
        with threadpool_limits(1, "blas"):
            super().download_and_prepare(**settings)

    def _postprocess(self, frames: Frames) -> Frames:
        if self.builder_config.name != "paper_equalised":
            return frames
        return dataclasses.replace(
            frames, samples=equalize_preambles(frames.samples[:, 0])[:, None]
        )


class WisigCsi(WisigIq):
    """MMSE channel estimates of WiSig's preambles: the paper's synthetic CSI."""

    BUILDER_CONFIGS = tuple(tfds.core.BuilderConfig(name=name) for name in ("paper", "all"))

    def _postprocess(self, frames: Frames) -> Frames:
        return estimate_csi_frames(frames, "mmse")


def _read_capture(root: Path, file: Path, limit: int | None = None) -> Frames:
    name = file.relative_to(root).as_posix()
    return label_preambles(
        read_packets(file, limit=limit), str(parse_wisig_transmitter(file)), name
    )


def _select_paper_subset(root: Path, files: list[Path]) -> Iterator[Frames]:
    """Returns 30 preambles per selected pair of nodes, from the first day that has that many."""
    pairs: dict[tuple[str, str], Frames] = {}
    for file in files:
        pair = str(parse_wisig_transmitter(file)), file.parent.name
        if (
            pair not in pairs
            and len(frames := _read_capture(root, file, PACKET_COUNT)) == PACKET_COUNT
        ):
            pairs[pair] = frames
    transmitters = sorted({transmitter for transmitter, _ in pairs})
    receivers = sorted({receiver for _, receiver in pairs})
    is_received = np.array([[(t, r) in pairs for r in receivers] for t in transmitters], bool)
    rows, columns = _select_complete_block(is_received.reshape(len(transmitters), len(receivers)))
    if len(rows) < TRANSMITTER_COUNT or len(columns) < RECEIVER_COUNT:
        raise InputError(
            f"{root}: the paper uses {TRANSMITTER_COUNT} transmitters with {PACKET_COUNT} packets "
            f"at each of {RECEIVER_COUNT} receivers, and only {len(rows)} were found at "
            f"{len(columns)}. "
            "Add more receivers or days, or choose the config 'all'."
        )
    return (pairs[transmitters[row], receivers[column]] for row in rows for column in columns)


def _select_complete_block(
    is_received: Bool[np.ndarray, "transmitters receivers"],
) -> tuple[list[int], list[int]]:
    """Greedily selects the receivers that keep the most transmitters; the paper names neither."""
    is_selected = np.ones(len(is_received), bool)
    columns: list[int] = []
    for _ in range(min(RECEIVER_COUNT, is_received.shape[1])):
        counts = is_received[is_selected].sum(axis=0)
        counts[columns] = -1
        columns.append(int(counts.argmax()))
        is_selected &= is_received[:, columns[-1]]
    return np.flatnonzero(is_selected)[:TRANSMITTER_COUNT].tolist(), sorted(columns)
