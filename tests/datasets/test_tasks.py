"""The downloaded sets, on small files in the layouts of their repositories."""

import argparse
import datetime
import functools
import http.server
import io
import re
import shutil
import struct
import threading
import zipfile
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pytest

from csi2q_jax import InputError, load_config, read_capture
from csi2q_jax.captures.capture import METADATA_FILL_VALUES
from csi2q_jax.cli import download as download_command
from csi2q_jax.datasets.builders import public
from csi2q_jax.datasets.builders.sources import campus, downloads, drones, mesh, records, yan
from csi2q_jax.datasets.builders.tasks import hash_task_directory
from csi2q_jax.datasets.catalog import TASKS
from csi2q_jax.datasets.published import export_task
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.training.data import load_task
from experiments.benchmarks.capture_files.builders import channel, intel5300_bytes, nexmon_bytes
from experiments.benchmarks.capture_files.esp32 import build_l_ltf_buffers
from experiments.benchmarks.capture_files.picoscenes import picoscenes_bytes
from experiments.framework.protocols import resolve_protocol

pytestmark = pytest.mark.usefixtures("forbid_network_access")

PAGE = Path(__file__).parents[2] / "docs" / "published-data.md"
OTHER_MAC = "02:00:00:00:00:01"


@pytest.fixture
def server_root(tmp_path, monkeypatch):
    root = tmp_path / "server"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setattr(downloads, "GITHUB", f"http://127.0.0.1:{server.server_port}")
        yield root
        server.shutdown()


@pytest.fixture
def run_source(tmp_path):
    """Runs a source without TFDS, and returns a reader of its files and their names."""

    def run(iter_files, get_content, *arguments):
        def download(urls):
            files = [tmp_path / f"download{index}" for index in range(len(urls))]
            for file, url in zip(files, urls, strict=True):
                file.write_bytes(get_content(unquote(url)))
            return files

        def read_file(name):
            (tmp_path / "capture").write_bytes(contents[name])
            return read_capture(tmp_path / "capture")

        contents = dict(iter_files(download, *arguments))
        return read_file, set(contents)

    return run


def build_nexmon(mac, frame_count, start_time=1, seed=0):
    """Frame i of `mac` is at `start_time` + i. Another transmitter's frame precedes each."""
    csi = channel(SUBCARRIERS, frames=2 * frame_count, seed=seed, size=4000)
    time = start_time + np.arange(2 * frame_count) // 2
    return nexmon_bytes(csi, [OTHER_MAC, mac] * frame_count, time)


def build_archive(contents):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, data in contents.items():
            archive.writestr(f"repository-commit/{name}", data)
    return content.getvalue()


def get_indices(capture, start_time=1):
    return np.round(capture.time - start_time).tolist()


def assert_names_match_shared_task(names, task):
    """Compares with the captures behind the published results, where those are present."""
    root = Path(__file__).resolve().parents[3] / "shared" / "data" / task
    if root.is_dir():
        assert names == {path.relative_to(root).as_posix() for path in root.glob("*/*/*")}


@pytest.mark.parametrize(
    ("record_count", "starts"), [(99, []), (199, [0]), (299, [0, 199]), (1001, [0, 450, 901])]
)
def test_blocks_span_the_capture_without_overlap(record_count, starts):
    expected = [start + offset for start in starts for offset in range(100)]
    assert records.sample_blocks(record_count, 3).tolist() == expected


def test_lab30_samples_an_early_and_a_late_span(run_source, tmp_path):
    csi = channel(np.linspace(-28, 28, 30), frames=2000)
    content = intel5300_bytes(csi, time=1 + np.arange(2000), other_codes=(0xC0,))
    read_file, names = run_source(yan.iter_lab30_files, lambda _: content, True)
    assert_names_match_shared_task(names, "lab30")
    early, late = read_file("train/device30/early.dat"), read_file("test/device01/late.dat")
    assert get_indices(early, early.time[0])[:4] == [0, 2, 5, 8] and len(early) == 300
    np.testing.assert_array_equal(late.csi, read_capture(tmp_path / "download0").csi[1000:1200:2])
    read_file, _ = run_source(yan.iter_lab30_files, lambda _: content, False)
    early, late = read_file("train/device30/early.dat"), read_file("test/device01/late.dat")
    assert (len(early), len(late)) == (1400, 400)


def test_moved_samples_each_device_at_equal_intervals(run_source):
    names = {"CTD": "bedside-lamp", "DFB": "rice-cooker-2", "WBL": "microwave"}
    names |= {"oneplus": "phone", "Thinkpad": "laptop"}
    contents = {name: build_nexmon(yan.MACS[device], 300) for name, device in names.items()}

    def get_content(url):
        return contents[re.search("|".join(names), url)[0]]

    read_file, paths = run_source(yan.iter_moved_files, get_content, True)
    assert_names_match_shared_task(paths, "moved")
    assert get_indices(read_file("train/lamp/scene11.pcap")) == [*range(0, 300, 5)]
    laptop = read_file("test/laptop/place09.pcap")
    assert (get_indices(laptop), {*laptop.mac}) == ([*range(0, 300, 3)], {yan.MACS["laptop"]})
    read_file, paths = run_source(yan.iter_moved_files, get_content, False)
    assert (len(paths), len(read_file("test/phone/place10.pcap"))) == (4 * 11 + 4 * 10, 300)


def test_home_finds_its_captures_by_address_and_time(run_source):
    contents, start_times = {}, {}
    for index, capture in enumerate(yan.HOME_CAPTURES):
        start_time = datetime.datetime.fromisoformat(f"{capture.start_time}Z").timestamp()
        start_times[capture.path] = start_time
        contents[f"Dataset II/device_identify/{index}.pcap"] = build_nexmon(
            capture.mac, 230, start_time
        )
    for path, (device, _) in (
        yan._list_scenes([*range(12)]) | yan._list_locations([*range(10)])
    ).items():
        contents[path] = build_nexmon(yan.MACS[device], 1)
    read_file, names = run_source(yan.iter_home_files, lambda _: build_archive(contents))
    assert_names_match_shared_task(names, "home")
    for path in "train/phone/dayC-xiaomi0848", "test/plug-2/dayA":
        indices = get_indices(read_file(f"{path}.pcap"), start_times[path])
        assert indices == [*range(100), *range(130, 230)]
    del contents["Dataset II/device_identify/0.pcap"]
    with pytest.raises(InputError, match=f"no capture of {yan.HOME_CAPTURES[0].mac} starts at"):
        run_source(yan.iter_home_files, lambda _: build_archive(contents))


@pytest.mark.parametrize("versions", [(1, 3, 3), (2, 5, 7)])
def test_drones_keeps_the_first_and_last_frames_of_each_drone(run_source, versions):
    csi, time = channel(np.r_[-28:0, 1:29], frames=420), 1 + np.arange(420) // 2
    contents = [
        picoscenes_bytes(csi, [OTHER_MAC, mac] * 210, time, versions=versions)
        for mac, *_ in drones.DRONES
    ]
    read_file, names = run_source(
        drones.iter_drones_files, lambda url: contents[int(re.search(r"/CSI_(\d\d)/", url)[1])]
    )
    assert_names_match_shared_task(names, "drones")
    capture = read_file("train/drone08/2024-05-19-flight18.csi")
    assert get_indices(capture, capture.time[0]) == [*range(100), *range(110, 210)]
    assert {*capture.mac} == {drones.DRONES[8][0]}


def test_mesh_groups_valid_rows_by_link(run_source):
    csi = channel(SUBCARRIERS, frames=1, size=12).round()
    values = ",".join(map(str, build_l_ltf_buffers(csi)[0]))

    def get_content(url):
        time = datetime.datetime.strptime(url[-19:-4], "%Y%m%d_%H%M%S").isoformat()
        links = [(1, 4, 6)] * 10 + [(2, 4, 11), (4, 2, 1), (2, 44, 1), (2, 4, 61)]
        rows = [f'{time}.5,{r},{s},{c},-40,12,0,0,0,-94,9,"[{values}]"' for r, s, c in links]
        garbled = [rows[10][:99] + 'CSI_DATA,3,7,""[0,0]"', rows[10].replace("[0,", "[")]
        return "\r\n".join([mesh.HEADER.decode(), *garbled, *rows]).encode()

    read_file, names = run_source(mesh.iter_mesh_files, get_content)
    train_name = "train/node04/receiver02-channel11.npz"
    assert names == {train_name, "test/node04/receiver01-channel06.npz"}
    train, test = read_file(train_name), read_file("test/node04/receiver01-channel06.npz")
    assert (len(train), len(test)) == (31, 200)
    np.testing.assert_array_equal(train.csi[-1], csi[0])
    assert (train.mac[0], train.frequency_mhz[0], train.rssi_dbm[0]) == (
        "02:00:00:00:00:04",
        2462,
        -40,
    )
    assert (
        train.time[0]
        == datetime.datetime(2025, 4, 9, 0, 31, 9, tzinfo=datetime.UTC).timestamp() + 0.5
    )
    assert (np.diff(train.time) > 0).all() and (np.diff(test.time) >= 0).all()
    with pytest.raises(InputError, match="first line is not timestamp_script"):
        run_source(mesh.iter_mesh_files, lambda _: b"<html>")


def test_corrupt_downloads_are_explained(run_source):
    with pytest.raises(InputError, match="not a complete zip archive"):
        run_source(campus.iter_campus_files, lambda _: b"<html>", True)
    with pytest.raises(InputError, match=r"download0: at byte 0, .* Delete the download"):
        run_source(drones.iter_drones_files, lambda _: struct.pack("<I", 2**31) * 9)


def write_campus_archive(server_root):
    rooms = {"269A": "ap-19b0", "254": "ap-19b0", "260": "ap-19b0", "269": "ap-19b0"}
    rooms |= {"233": "ap-6790", "235": "ap-6790", "234": "ap-6790"}
    contents = {
        f"data/ref/ref_{room}_1_3500.pcap": build_nexmon(
            campus.ACCESS_POINTS[device][0], 200, 1.6e9 + 1e5 * seed, seed
        )
        for seed, (room, device) in enumerate(rooms.items())
    }
    contents |= {"data/ref/lab_5000.pcap": b"", "data/test/ref_233_2_3500.pcap": b""}
    path = server_root / campus.REPOSITORY / "archive" / f"{campus.COMMIT}.zip"
    path.parent.mkdir(parents=True)
    path.write_bytes(build_archive(contents))
    return path


def test_a_named_set_gives_the_task_of_its_exported_directory(
    load, server_root, tmp_path, monkeypatch, caplog, capsys
):
    with pytest.raises(InputError, match="could not be downloaded"):
        load("campus")
    archive = write_campus_archive(server_root)
    complete = load("campus/all")
    assert (len(complete["train"]), len(complete["test"])) == (1000, 400) and not caplog.messages
    archive.unlink()

    parser = argparse.ArgumentParser()
    download_command.add_arguments(parser)
    flags = ["campus", f"--output={tmp_path}/DATA", f"--dataset-dir={tmp_path}/tfds"]
    for status in "Written", "Exists already":
        download_command.run(parser.parse_args(flags))
        assert capsys.readouterr().out == f"{status}: {tmp_path}/DATA/campus\n"
    assert "not identical to those that the published results" in caplog.text
    root = tmp_path / "DATA/campus"
    with pytest.raises(InputError, match="exists already"):
        export_task("campus", root)
    with pytest.raises(InputError, match="not a downloaded set"):
        export_task("wisig_iq", tmp_path / "wisig")

    caplog.clear()
    monkeypatch.setattr(public.Campus, "DIGEST", hash_task_directory(root))
    named, expected = (
        load_task(load_config("fast", {**overrides, "data.dataset_dir": tmp_path / "tfds"}))
        for overrides in (resolve_protocol(source).overrides for source in ("campus", str(root)))
    )
    assert not caplog.messages
    assert {*named.test.capture} == {"test/ap-19b0/room269-1.pcap", "test/ap-6790/room234-1.pcap"}
    assert len(named.enrolled) == 400
    np.testing.assert_array_equal(named.validation_mask, expected.validation_mask)
    for frames, reference in (named.enrolled, expected.enrolled), (named.test, expected.test):
        for name in "samples", "device", "mac", "time", "measured", *METADATA_FILL_VALUES:
            np.testing.assert_array_equal(getattr(frames, name), getattr(reference, name))
        assert [*frames.component_orders.values()] == [*reference.component_orders.values()]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path / "tfds"))
    shutil.rmtree(root)
    (snippet,) = re.findall(r"```python\n([^`]*export_task[^`]*)```", PAGE.read_text("utf-8"))
    exec(snippet, namespace := {})
    assert len(namespace["test"]) == 200 and hash_task_directory(root) == public.Campus.DIGEST


@pytest.mark.parametrize("task", TASKS)
def test_digests_are_those_of_the_published_results(shared_data, task):
    assert hash_task_directory(shared_data / task) == getattr(public, task.capitalize()).DIGEST
