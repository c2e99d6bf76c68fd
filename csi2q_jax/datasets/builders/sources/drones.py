"""`drones`, from SecureLink (arXiv:2511.05796)."""

from collections.abc import Iterator

from csi2q_jax.datasets.builders.sources.downloads import Downloader, TaskFile, download_files
from csi2q_jax.datasets.builders.sources.records import find_picoscenes_records, sample_blocks

REPOSITORY, COMMIT = "PhyGroup/SecureLink_data", "74294a17d57cf763399950f0f03fe060a620a02f"

_DAYS = "train/2024-05-17", "train/2024-05-19", "test/2024-06-06", "test/2024-06-07"
# Each drone's address, and its flights on each of `_DAYS`. Flight numbers are not in time order.
DRONES = (
    ("60:60:1f:dc:67:0a", (1, 2, 3, 4, 5), (6, 7, 8), (9, 11, 13, 19), (15, 17, 21)),
    ("60:60:1f:5a:28:39", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:fd:ed:d4", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("34:d2:62:9f:d1:0b", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:62:e7:53", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:c5:7b:70", (1, 2, 3, 4), (5, 6, 7, 8, 9), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:5f:91:21", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:d1:62:65", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
    ("60:60:1f:59:1e:41", (1, 2, 3, 4, 5), (6, 7, 8, 18, 19), (9, 11, 13), (15, 17, 21)),
    ("34:d2:62:f1:3e:a2", (1, 2, 3, 4, 5), (6, 7, 8, 9, 10), (11, 13, 15), (17, 19, 21)),
)
_BLOCK_COUNT = 2


def iter_drones_files(download: Downloader) -> Iterator[TaskFile]:
    """Yields the flights of May for training, and the odd-numbered ones of June for testing."""
    flights = {}
    for number, (mac, *flights_by_day) in enumerate(DRONES):
        for day, day_flights in zip(_DAYS, flights_by_day, strict=True):
            split, date = day.split("/")
            for flight in day_flights:
                path = f"{split}/drone{number:02d}/{date}-flight{flight:02d}.csi"
                flights[f"CSI_{number:02d}/{flight}.csi"] = path, mac
    for source_path, file in download_files(download, REPOSITORY, COMMIT, flights).items():
        path, mac = flights[source_path]
        records = find_picoscenes_records(file.read_bytes(), mac, str(file))
        indices = sample_blocks(records.record_count, _BLOCK_COUNT)
        yield path, records.select_records(indices).encode_file()
