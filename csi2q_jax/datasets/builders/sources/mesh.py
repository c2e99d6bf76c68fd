"""`mesh`, from "Underground Root Tuber Sensing via a Wi-Fi Mesh Network", SenSys 2025."""

import datetime
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from csi2q_jax.datasets.builders.sources.downloads import Downloader, TaskFile, download_files
from csi2q_jax.datasets.builders.sources.records import sample_records
from csi2q_jax.errors import InputError
from csi2q_jax.phy.ofdm import SUBCARRIERS

REPOSITORY = "Data-driven-RTI/undergroud_sensing_wifi_csi"
COMMIT = "7d3d8e2f68bc7e7f2c1e1ffdae527cac4794ac25"

# Every fourth recording, in time order: the date, and the start times by directory.
RECORDINGS = {
    "train": (
        "20250409",
        {
            "calibration": "003109 004018 005012 104950 110219 111141 114531 123132 124055",
            "potato_5": "201008 201905 202820 205655 211646 212525 213404 214247 215118",
            "potato_6": "220750 221631 222509 223341 224215 225058 230041 230917",
            "potato_1": "232401 233246 234130 235015 235851",
        },
    ),
    "test": (
        "20250410",
        {
            "potato_1": "000740 002420",
            "potato_2": "082540 083519 084351 085246 090120 091018 091912 092756",
            "potato_3": "115210 120051 120940 122037 122918 123754 124637 125855 130758 131752",
            "potato_4": "133336 134237 135118 140029 140919 141844 142718 143551",
        },
    ),
}
RECEIVERS = {"train": (0, 2, 3, 5, 6, 8, 9, 11, 13, 15), "test": (1, 7, 12)}
_FRAME_COUNTS = {"train": 100, "test": 200}
_NODE_COUNT, _CHANNELS = 16, (1, 6, 11)
HEADER = (
    b"timestamp_script,receiver_node,sender_node,channel_index,rssi,rate,sig_mode,mcs,bandwidth,"
    b"noise_floor,node_timestamp_us,csi_data_array"
)
# The serial link garbles some rows, which do not match.
_ROW_PATTERN = re.compile(
    rb"(?P<time>\d{4}-\d\d-\d\dT[\d:.]+),(?P<receiver>\d+),(?P<transmitter>\d+),(?P<channel>\d+),"
    rb'(?P<rssi>-?\d\d?),(?:-?\d+,){6}"\[(?P<csi>(?:-?\d{1,3},){127}-?\d{1,3})\]"\s*'
)


def iter_mesh_files(download: Downloader) -> Iterator[TaskFile]:
    """Yields one array file per transmitter, receiver and channel, with a day for each split."""
    for split, (date, times_by_directory) in RECORDINGS.items():
        paths = [
            f"raw_data/{directory}/rec_{date}_{time}/csi_data_{date}_{time}.csv"
            for directory, times in times_by_directory.items()
            for time in times.split()
        ]
        files = download_files(download, REPOSITORY, COMMIT, paths).values()
        for (transmitter, receiver, channel), rows in _group_rows(files, RECEIVERS[split]).items():
            sample = [rows[index] for index in sample_records(len(rows), _FRAME_COUNTS[split])]
            path = f"{split}/node{transmitter:02d}/receiver{receiver:02d}-channel{channel:02d}.npz"
            yield path, _encode_arrays(sample, transmitter, channel)


def _group_rows(
    files: Iterable[Path], receivers: Iterable[int]
) -> dict[tuple[int, int, int], list[re.Match[bytes]]]:
    """Returns the valid rows of each transmitter, receiver and channel, in file order."""
    rows = defaultdict(list)
    for file in files:
        with file.open("rb") as lines:
            if next(lines, b"").strip() != HEADER:
                raise InputError(
                    f"{file}: its first line is not {HEADER.decode()}. Delete this download and "
                    "try again."
                )
            for row in filter(None, map(_ROW_PATTERN.fullmatch, lines)):
                transmitter, receiver, channel = map(
                    int, row.group("transmitter", "receiver", "channel")
                )
                is_link = (
                    transmitter < _NODE_COUNT and transmitter != receiver and channel in _CHANNELS
                )
                if is_link and receiver in receivers:
                    rows[transmitter, receiver, channel].append(row)
    return rows


def _encode_arrays(rows: list[re.Match[bytes]], transmitter: int, channel: int) -> bytes:
    # An ESP32 gives the 64 FFT bins, each with its imaginary part first.
    parts = np.array([row["csi"].split(b",") for row in rows], np.float32)
    # The times have no zone, and are read as UTC so that each split is one calendar day.
    times = [datetime.datetime.fromisoformat(f"{row['time'].decode()}Z") for row in rows]
    content = io.BytesIO()
    np.savez_compressed(
        content,
        csi=np.ascontiguousarray((parts[:, 1::2] + 1j * parts[:, ::2])[:, SUBCARRIERS]),
        # The tables have no addresses, so each board gets a locally administered one.
        mac=np.array([f"02:00:00:00:00:{transmitter:02x}"]),
        time=np.array([time.timestamp() for time in times]),
        rssi=np.array([int(row["rssi"]) for row in rows], np.int8),
        channel=np.array([channel], np.int64),
    )
    return content.getvalue()
