"""`lab30`, `moved` and `home`, from Yan et al., IEEE Internet of Things Journal 10(7)."""

import datetime
import zipfile
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from csi2q_jax.datasets.builders.sources.downloads import (
    Downloader,
    TaskFile,
    download_files,
    open_archive,
)
from csi2q_jax.datasets.builders.sources.records import (
    find_intel5300_records,
    find_nexmon_records,
    sample_blocks,
    sample_records,
)
from csi2q_jax.errors import InputError

REPOSITORY, COMMIT = "YanDawei101/WiFi_device_fingerprint", "4c00aed"

# The addresses of Dataset II. The phone has others on days A and C.
MACS = {
    "bedside-lamp": "44:23:7c:36:42:10",
    "induction-cooker-1": "54:48:e6:11:6d:80",
    "laptop": "4c:1d:96:13:ce:8c",
    "microwave": "54:48:e6:28:9a:75",
    "phone": "ca:2f:9a:ac:74:41",
    "plug-1": "54:48:e6:57:93:46",
    "plug-2": "58:b6:23:ea:a4:c0",
    "rice-cooker-2": "54:48:e6:82:d7:53",
    "table-lamp-1": "54:48:e6:92:9d:d7",
    "table-lamp-2": "5c:e5:0c:9a:80:d9",
}
# Day B: each device's name in the repository's files.
_SCENE_NAMES = {
    "bedside-lamp": "CTD",
    "microwave": "WBL",
    "phone": "oneplus6T",
    "rice-cooker-2": "DFB",
}
_LOCATION_NAMES = {
    "bedside-lamp": "CTD",
    "laptop": "Thinkpad",
    "phone": "oneplus",
    "rice-cooker-2": "DFB",
}
_SAMPLED_LOCATIONS = (1, 2, 5, 6, 9)
_MOVED_NAMES = {"bedside-lamp": "lamp", "rice-cooker-2": "rice-cooker"}
# The first packet of a capture's device is within this many bytes.
_HEAD_SIZE = 1 << 20


class HomeCapture(NamedTuple):
    """A file of `Dataset II/device_identify`, identified by its content.

    Attributes:
        path: Its path in the task, without the suffix.
        start_time: The UTC second of the device's first packet, on the receiver's clock.
        block_count: Number of blocks to sample.
        other_mac: The device's address, if it is not the one in `MACS`.
    """

    path: str
    start_time: str
    block_count: int
    other_mac: str = ""

    @property
    def mac(self) -> str:
        """The device's address in this capture."""
        return self.other_mac or MACS[self.path.split("/")[1]]


HOME_CAPTURES = tuple(
    HomeCapture(*fields)
    for fields in (
        ("train/bedside-lamp/dayC-huawei", "2021-09-17 02:25:40", 10),
        ("train/bedside-lamp/dayC-xiaomi08F2", "2021-09-17 04:24:31", 10),
        ("train/laptop/dayC-huawei", "2021-09-17 03:12:08", 10),
        ("train/laptop/dayC-tplink", "2021-09-17 06:31:47", 10),
        ("train/laptop/dayC-xiaomi0848", "2021-09-17 05:32:33", 10),
        ("train/laptop/dayC-xiaomi08F2", "2021-09-17 05:05:53", 10),
        ("train/microwave/dayC-huawei", "2021-09-17 01:51:55", 10),
        ("train/microwave/dayC-tplink", "2021-09-17 07:14:16", 10),
        ("train/microwave/dayC-xiaomi0848", "2021-09-17 05:43:43", 10),
        ("train/microwave/dayC-xiaomi08F2", "2021-09-17 03:56:27", 10),
        ("train/phone/dayC-xiaomi0848", "2021-09-17 05:24:10", 10, "c2:e9:49:68:f3:3b"),
        ("train/phone/dayC-xiaomi08F2", "2021-09-17 05:14:18", 10, "da:1f:21:db:94:60"),
        ("train/plug-1/dayC-huawei", "2021-09-17 03:27:26", 10),
        ("train/plug-1/dayC-tplink", "2021-09-17 07:25:58", 10),
        ("train/plug-1/dayC-xiaomi08F2", "2021-09-17 03:47:13", 10),
        ("train/rice-cooker-2/dayC-huawei", "2021-09-17 02:15:32", 10),
        ("train/rice-cooker-2/dayC-tplink", "2021-09-17 06:58:00", 10),
        ("train/rice-cooker-2/dayC-xiaomi0848", "2021-09-17 05:55:53", 10),
        ("train/rice-cooker-2/dayC-xiaomi08F2", "2021-09-17 04:54:59", 10),
        ("train/table-lamp-2/dayC-huawei", "2021-09-17 02:42:50", 10),
        ("train/table-lamp-2/dayC-xiaomi08F2", "2021-09-17 04:44:37", 10),
        ("test/induction-cooker-1/dayA", "2018-05-05 06:35:12", 40),
        ("test/phone/dayA-ap1", "2018-05-05 05:16:02", 10, "c0:ee:fb:50:0d:82"),
        ("test/phone/dayA-ap3", "2018-05-05 05:23:24", 10, "3a:1c:d7:3f:f2:70"),
        ("test/phone/dayA-ap5", "2018-05-05 05:09:48", 10, "c0:ee:fb:50:0d:82"),
        ("test/phone/dayA-ap7", "2018-05-05 05:34:19", 10, "c0:ee:fb:50:0d:82"),
        ("test/phone/dayA", "2018-05-05 07:29:47", 40, "3e:ae:ce:e7:23:99"),
        ("test/plug-1/dayA", "2018-05-05 06:59:40", 40),
        ("test/plug-2/dayA", "2018-05-05 07:13:48", 40),
        ("test/rice-cooker-2/dayA", "2018-05-05 06:20:54", 40),
        ("test/table-lamp-1/dayA", "2018-05-05 05:35:48", 40),
        ("test/table-lamp-2/dayA", "2018-05-05 05:43:49", 40),
    )
)


def iter_lab30_files(download: Downloader, is_sampled: bool) -> Iterator[TaskFile]:
    """Yields an early and a late span of each of Dataset I's 30 captures.

    Args:
        download: The downloader.
        is_sampled: Whether to sample short spans, or to keep every record of long ones.
    """
    paths = {
        f"device{n:02d}": f"Dataset I/device_identify/data_device{n:02d}.dat" for n in range(1, 31)
    }
    files = download_files(download, REPOSITORY, COMMIT, paths.values())
    for device, path in paths.items():
        records = find_intel5300_records(files[path].read_bytes(), str(files[path]))
        count = records.record_count
        if is_sampled:
            late_start, late_stop = count // 2, count * 6 // 10
            early = records.select_records(sample_records(count * 4 // 10, 300))
            late = records.select_records(late_start + sample_records(late_stop - late_start, 100))
        else:
            early = records.select_records(slice(round(0.7 * count)))
            late = records.select_records(slice(round(0.8 * count), None))
        yield f"train/{device}/early.dat", early.encode_file()
        yield f"test/{device}/late.dat", late.encode_file()


def iter_moved_files(download: Downloader, is_sampled: bool) -> Iterator[TaskFile]:
    """Yields day B of Dataset II: the scenes for training, and the locations for testing.

    Args:
        download: The downloader.
        is_sampled: Whether to sample five locations and every scene, or to keep everything.
    """
    scenes = _list_scenes(range(1, 12))
    locations = _list_locations(_SAMPLED_LOCATIONS if is_sampled else range(1, 11))
    files = download_files(download, REPOSITORY, COMMIT, scenes | locations)
    splits = ("train", scenes, "scene", 60), ("test", locations, "place", 100)
    for split, captures, prefix, frame_count in splits:
        for path, (device, number) in captures.items():
            records = find_nexmon_records(files[path].read_bytes(), MACS[device], str(files[path]))
            if is_sampled:
                records = records.select_records(sample_records(records.record_count, frame_count))
            name = _MOVED_NAMES.get(device, device)
            yield f"{split}/{name}/{prefix}{number:02d}.pcap", records.encode_file()


def iter_home_files(download: Downloader) -> Iterator[TaskFile]:
    """Yields day C of Dataset II for training, and days A and B for testing."""

    def sample_file(file: zipfile.Path, mac: str, block_count: int) -> bytes:
        records = find_nexmon_records(file.read_bytes(), mac, str(file))
        indices = sample_blocks(records.record_count, block_count)
        return records.select_records(indices).encode_file()

    day_b = {
        "scene": _list_scenes(range(1, 12, 2)),
        "location": _list_locations(_SAMPLED_LOCATIONS),
    }
    with open_archive(download, REPOSITORY, COMMIT) as root:
        for capture, file in _find_home_captures(root / "Dataset II" / "device_identify").items():
            yield f"{capture.path}.pcap", sample_file(file, capture.mac, capture.block_count)
        for prefix, captures in day_b.items():
            for path, (device, number) in captures.items():
                content = sample_file(root / path, MACS[device], 2)
                yield f"test/{device}/dayB-{prefix}{number:02d}.pcap", content


def _list_scenes(numbers: Iterable[int]) -> dict[str, tuple[str, int]]:
    return {
        f"Dataset II/environment_invariance/{name}_con_{number:02d}.pcap": (device, number)
        for number in numbers
        for device, name in _SCENE_NAMES.items()
    }


def _list_locations(numbers: Iterable[int]) -> dict[str, tuple[str, int]]:
    return {
        f"Dataset II/location_invariance/loca_{name}_{number:03d}.pcap": (device, number)
        for number in numbers
        for device, name in _LOCATION_NAMES.items()
    }


def _find_home_captures(directory: zipfile.Path) -> dict[HomeCapture, zipfile.Path]:
    """Matches files by address and start time, since their names do not identify every unit."""
    files_by_start = {}
    for file in directory.glob("*.pcap"):
        with file.open("rb") as stream:
            head = stream.read(_HEAD_SIZE)
        for mac in {capture.mac for capture in HOME_CAPTURES}:
            for start in find_nexmon_records(head, mac, str(file)).starts[:1]:
                seconds = int.from_bytes(head[start : start + 4], "little")
                time = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
                files_by_start[mac, f"{time:%Y-%m-%d %H:%M:%S}"] = file
    for capture in HOME_CAPTURES:
        if (capture.mac, capture.start_time) not in files_by_start:
            raise InputError(
                f"{directory}: no capture of {capture.mac} starts at {capture.start_time} UTC, as "
                f"{capture.path} does. Delete the download and try again."
            )
    return {capture: files_by_start[capture.mac, capture.start_time] for capture in HOME_CAPTURES}
