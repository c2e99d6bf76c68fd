"""Named data sets, which TensorFlow Datasets (without TensorFlow) prepares once and caches."""

import importlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING, cast

from csi2q_jax.datasets.catalog import BUILDERS, DATASETS, TASKS
from csi2q_jax.datasets.frames import Frames
from csi2q_jax.errors import InputError
from csi2q_jax.utils.library_logging import silence_library_logging
from csi2q_jax.utils.temporary import write_atomically

if TYPE_CHECKING:
    from csi2q_jax.datasets.builders.base import FramesBuilder
    from csi2q_jax.datasets.builders.tasks import TaskBuilder


def load_dataset(
    name: str,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    manual_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Frames]:
    """Loads a named data set. The first call downloads or simulates it.

    Args:
        name: One of `DATASETS`.
        data_dir: Directory of the prepared data sets. The default is ~/tensorflow_datasets.
        manual_dir: Directory of manually downloaded files. The default is
            <data_dir>/downloads/manual.

    Returns:
        The frames of the "train" split, and of the "test" split if there is one.

    Raises:
        InputError: `name` is unknown, or the source files are missing or cannot be downloaded.
    """
    builder = _prepare_builder(name, data_dir, manual_dir)
    with silence_library_logging():
        return builder.load_frames()


def export_task(
    name: str,
    output_directory: str | os.PathLike[str],
    *,
    data_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Writes a downloaded set as capture files, in the layout <split>/<device>/<captures>.

    Args:
        name: One of `TASKS`, optionally with a config.
        output_directory: A directory that does not exist yet.
        data_dir: As for `load_dataset`.

    Raises:
        InputError: `name` is not in `TASKS`, `output_directory` exists, or the download fails.
    """
    if name.partition("/")[0] not in TASKS:
        raise InputError(f"{name!r} is not a downloaded set. Choose from {', '.join(TASKS)}.")
    output_directory = Path(output_directory).expanduser()
    if output_directory.exists(follow_symlinks=False):
        raise InputError(
            f"{output_directory}: exists already, and is not overwritten. Choose a new name."
        )
    builder = cast("TaskBuilder", _prepare_builder(name, data_dir, None))
    with write_atomically(output_directory) as directory:
        shutil.copytree(builder.task_directory, directory)


def _prepare_builder(
    name: str,
    data_dir: str | os.PathLike[str] | None,
    manual_dir: str | os.PathLike[str] | None,
) -> FramesBuilder:
    if name not in DATASETS:
        raise InputError(f"There is no data set {name!r}. Choose from {', '.join(DATASETS)}.")
    builder_name, _, config = name.partition("/")
    module, class_name, _ = BUILDERS[builder_name]
    data_dir, manual_dir = (
        Path(directory).expanduser() if directory else None for directory in (data_dir, manual_dir)
    )
    with silence_library_logging():
        builders = importlib.import_module(f"{__package__}.builders.{module}")
        builder_class: type[FramesBuilder] = getattr(builders, class_name)
        builder = builder_class(config=config or None, data_dir=data_dir)
        builder.prepare_once(manual_dir)
    builder.verify_content()
    return builder
