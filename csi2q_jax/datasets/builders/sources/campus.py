"""`campus`, from Wang and Pasricha, IPIN 2022."""

import re
from collections.abc import Iterator

from csi2q_jax.datasets.builders.sources.downloads import Downloader, TaskFile, open_archive
from csi2q_jax.datasets.builders.sources.records import find_nexmon_records, sample_records

REPOSITORY = "EPIC-CSU/csi-rssi-dataset-indoor-nav"
COMMIT = "3801fd84cbf85eb309354ce6e50d7568afc5292b"

# Each access point's address, its sampled training rooms, and its test rooms.
ACCESS_POINTS = {
    "ap-19b0": (
        "00:4e:35:ec:19:b0",
        "254 258 263 265 268 269A 276 277A 279 281 283 286 290",
        "256 264 269 277 280 284 292",
    ),
    "ap-6790": ("b8:3a:5a:b2:67:90", "233 235 237 239 241 243 245 247", "234 238 242 246"),
    "ap-6e70": ("b8:3a:5a:b2:6e:70", "204 206 208 210 212 214 216", "205 209 213"),
    "ap-9990": ("b8:3a:5a:b2:99:90", "217 219 221 223 225 227 230", "218 222 226"),
    "ap-9c70": ("b8:3a:5a:b2:9c:70", "A203 A207 A211 A215", "A205 A213"),
    "ap-c570": ("d0:d3:e0:97:c5:70", "A217 A221 A225 A229 A235 A239 A243", "A219 A227 A237 A245"),
}
_TEST_ROOMS = {room for _, _, rooms in ACCESS_POINTS.values() for room in rooms.split()}
_FILE_PATTERN = re.compile(r"ref_([0-9A-Z]+)_(\d+)_\d+\.pcap")
_FRAME_COUNT = 100


def iter_campus_files(download: Downloader, is_sampled: bool) -> Iterator[TaskFile]:
    """Yields each access point's packets at each location, split by room.

    Args:
        download: The downloader.
        is_sampled: Whether to sample the rooms of `ACCESS_POINTS`, or to keep every packet, with
            every room but the test rooms for training.
    """
    with open_archive(download, REPOSITORY, COMMIT) as root:
        for file in root.glob("data/ref/*.pcap"):
            if not (match := _FILE_PATTERN.fullmatch(file.name)):
                continue
            (room, location), data = match.groups(), file.read_bytes()
            split = "test" if room in _TEST_ROOMS else "train"
            for device, (mac, *rooms) in ACCESS_POINTS.items():
                if is_sampled and room not in " ".join(rooms).split():
                    continue
                records = find_nexmon_records(data, mac, str(file))
                if is_sampled:
                    indices = sample_records(records.record_count, _FRAME_COUNT)
                    records = records.select_records(indices)
                if records.record_count:
                    yield f"{split}/{device}/room{room}-{location}.pcap", records.encode_file()
