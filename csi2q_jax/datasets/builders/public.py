"""Real CSI that its collectors publish on GitHub, downloaded from fixed commits."""

from collections.abc import Iterator

import tensorflow_datasets as tfds

from csi2q_jax.datasets.builders.sources import campus, drones, mesh, yan
from csi2q_jax.datasets.builders.sources.downloads import GITHUB, Downloader, TaskFile
from csi2q_jax.datasets.builders.tasks import TaskBuilder


def _make_configs() -> tuple[tfds.core.BuilderConfig, ...]:
    return tuple(tfds.core.BuilderConfig(name=name) for name in ("sampled", "all"))


class Home(TaskBuilder):
    """Seven home devices on one day; with three unknown ones on two others (Yan et al.)."""

    HOMEPAGE = f"{GITHUB}/{yan.REPOSITORY}"
    DIGEST = "5ad17570d7b273e4"

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return yan.iter_home_files(download)


class Drones(TaskBuilder):
    """Ten drones of one model, tested three weeks later (SecureLink, arXiv:2511.05796)."""

    HOMEPAGE = f"{GITHUB}/{drones.REPOSITORY}"
    DIGEST = "a2a5b80af39b2ff3"

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return drones.iter_drones_files(download)


class Mesh(TaskBuilder):
    """Sixteen ESP32 boards, tested the next day on other receivers (Elhadi et al., SenSys 2025)."""

    HOMEPAGE = f"{GITHUB}/{mesh.REPOSITORY}"
    DIGEST = "e47b8723c426833c"

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return mesh.iter_mesh_files(download)


class Lab30(TaskBuilder):
    """Thirty devices at an Intel 5300, tested later in the same captures (Yan et al.)."""

    HOMEPAGE = f"{GITHUB}/{yan.REPOSITORY}"
    DIGEST = "b5878496d1a70899"
    BUILDER_CONFIGS = _make_configs()

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return yan.iter_lab30_files(download, self.is_sampled)


class Moved(TaskBuilder):
    """Four devices in 11 scenes; three of them and an unknown one elsewhere (Yan et al.)."""

    HOMEPAGE = f"{GITHUB}/{yan.REPOSITORY}"
    DIGEST = "71bc1d3969077bf5"
    BUILDER_CONFIGS = _make_configs()

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return yan.iter_moved_files(download, self.is_sampled)


class Campus(TaskBuilder):
    """Six access points, tested at rooms that training lacks (Wang and Pasricha, IPIN 2022)."""

    HOMEPAGE = f"{GITHUB}/{campus.REPOSITORY}"
    DIGEST = "12dc225cc25f30f0"
    BUILDER_CONFIGS = _make_configs()

    def _iter_task_files(self, download: Downloader) -> Iterator[TaskFile]:
        return campus.iter_campus_files(download, self.is_sampled)
