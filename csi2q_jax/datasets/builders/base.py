"""The base class of all builders: the storage format, and offline preparation."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds

from csi2q_jax.captures.capture import METADATA_FILL_VALUES
from csi2q_jax.datasets.frames import Frames, concatenate
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SUBCARRIER_COUNT

_LABEL_FEATURES = ("device", "capture", "mac")
_TEXT_METADATA = {name for name, value in METADATA_FILL_VALUES.items() if isinstance(value, str)}


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """Does nothing, because these data sets are not in the public bucket of TFDS."""


class FramesBuilder(tfds.core.GeneratorBasedBuilder):
    """A data set with one example per capture, since splits keep captures disjoint.

    A subclass's `_split_generators` maps each split to `_generate_examples(captures)`.

    Attributes:
        METADATA_FEATURES: The radio metadata fields that examples store. A text field is stored
            as its per-frame values, joined by commas.
        STORES_COMPONENT_ORDER: Whether examples store `Capture.component_order`.
    """

    VERSION = tfds.core.Version("1.0.0")
    HOMEPAGE: str | None = None
    METADATA_FEATURES: tuple[str, ...] = ()
    STORES_COMPONENT_ORDER = False

    def __init__(self, **settings: Any) -> None:
        super().__init__(**{**settings, "file_format": "array_record"})

    def _info(self) -> tfds.core.DatasetInfo:
        def make_tensor(dtype: type, *shape: int | None) -> tfds.features.Tensor:
            return tfds.features.Tensor(shape=shape, dtype=dtype, encoding="bytes")

        features = {
            # The axes are frames, antennas, subcarriers or samples, and real and imaginary part.
            "samples": make_tensor(np.float32, None, None, None, 2),
            "time": make_tensor(np.float64, None),
            "measured": make_tensor(np.uint8, SUBCARRIER_COUNT),
            **{name: tfds.features.Text() for name in (*_LABEL_FEATURES, "receiver")},
        }
        for name in self.METADATA_FEATURES:
            is_text = name in _TEXT_METADATA
            features[name] = tfds.features.Text() if is_text else make_tensor(np.float32, None)
        if self.STORES_COMPONENT_ORDER:
            features["component_order"] = tfds.features.Text()
        return _LocalInfo(
            builder=self,
            description=self.__doc__,
            homepage=self.HOMEPAGE,
            features=tfds.features.FeaturesDict(features),
            disable_shuffling=True,
        )

    def _generate_examples(
        self, captures: Iterable[Frames]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        return enumerate(map(self._encode_example, filter(len, captures)))

    def _encode_example(self, frames: Frames) -> dict[str, Any]:
        example = {
            "samples": np.stack([frames.samples.real, frames.samples.imag], axis=-1),
            "time": frames.time,
            "measured": frames.measured.astype(np.uint8),
            "receiver": frames.receiver,
            **{name: str(getattr(frames, name)[0]) for name in _LABEL_FEATURES},
        }
        for name in self.METADATA_FEATURES:
            column = getattr(frames, name)
            example[name] = ",".join(column) if name in _TEXT_METADATA else np.float32(column)
        if self.STORES_COMPONENT_ORDER:
            example["component_order"] = frames.get_component_order(frames.capture[0])
        return example

    def _decode_example(self, example: dict[str, Any]) -> Frames:
        samples = np.ascontiguousarray(example["samples"]).view(np.complex64)[..., 0]
        columns = {name: np.full(len(samples), example[name].decode()) for name in _LABEL_FEATURES}
        for name in self.METADATA_FEATURES:
            value = example[name]
            columns[name] = np.array(value.decode().split(",")) if name in _TEXT_METADATA else value
        order = example.get("component_order", b"real_first").decode()
        return Frames(
            samples=samples,
            time=example["time"],
            receiver=example["receiver"].decode(),
            measured=example["measured"].astype(bool),
            component_orders={example["capture"].decode(): order},
            **columns,
        )

    def download_and_prepare(
        self,
        *,
        download_dir: str | Path | None = None,
        download_config: tfds.download.DownloadConfig | None = None,
        **settings: Any,
    ) -> None:
        """Prepares the data set as TFDS does, without contacting its bucket.

        Args:
            download_dir: Directory for downloads. The default is <data_dir>/downloads.
            download_config: Download options. `manual_dir` defaults to <download_dir>/manual.
            **settings: Other arguments of `tfds.core.DatasetBuilder.download_and_prepare`.
        """
        config = download_config or tfds.download.DownloadConfig()
        download_dir = Path(download_dir or self.data_dir_root / "downloads")
        # `DownloadManager.manual_dir` raises instead of returning a path that does not exist yet.
        self._manual_directory = Path(config.manual_dir or download_dir / "manual").expanduser()
        config = config.replace(try_download_gcs=False)
        super().download_and_prepare(download_dir=download_dir, download_config=config, **settings)

    def prepare_once(self, manual_dir: Path | None = None) -> None:
        """Prepares the data set, unless that is done already.

        Args:
            manual_dir: Directory of manually downloaded files.
        """
        if not self.is_prepared():
            # TFDS prints its progress, and standard output is reserved for results.
            with contextlib.redirect_stdout(sys.stderr):
                config = tfds.download.DownloadConfig(manual_dir=manual_dir)
                self.download_and_prepare(download_config=config)

    def verify_content(self) -> None:
        """Compares the prepared content with a reference, for data sets that have one."""

    def load_frames(self) -> dict[str, Frames]:
        """Returns the frames of each split of the prepared data set."""
        return {
            str(split): concatenate([self._decode_example(source[i]) for i in range(len(source))])
            for split, source in self.as_data_source().items()
        }

    def _find_manual_subdirectory(self, name: str) -> Path:
        """Returns the subdirectory `name` of the manual directory, ignoring letter case."""
        for directory in sorted(self._manual_directory.glob("*/")):
            if directory.name.lower() == name.lower():
                return directory
        raise InputError(
            f"{self._manual_directory / name}: this directory is missing. "
            f"{self.MANUAL_DOWNLOAD_INSTRUCTIONS}"
        )


def split_captures(frames: Frames) -> Iterator[Frames]:
    """Splits frames at the boundaries between captures.

    Args:
        frames: Frames in which each capture is contiguous.

    Returns:
        The frames of each capture.
    """
    boundaries = [0, *np.flatnonzero(frames.capture[1:] != frames.capture[:-1]) + 1, len(frames)]
    return (frames[start:stop] for start, stop in itertools.pairwise(boundaries))
