import dataclasses
import errno
import os
import stat
import tracemalloc

import numpy as np
import pytest

from csi2q_jax import Watcher, read_capture
from csi2q_jax.watching import recorder as recorder_module
from csi2q_jax.watching.frame_buffer import MAX_FRAMES_PER_ADDRESS, FrameBuffer
from csi2q_jax.watching.recorder import FrameRecorder, list_verified_files
from tests.phy.channels import draw_gaussians
from tests.simulated_site import get_mac, make_capture, watch_captures
from tests.watching.synthetic_verdicts import HOUR, START_TIME, make_verdict

MACS = [get_mac(0), get_mac(1)]


def make_part(macs, start=0):
    """The time of each frame is its index in the stream."""
    csi = np.complex64(draw_gaussians(np.random.default_rng(start), len(macs), 1, 52))
    return dataclasses.replace(make_capture(csi, macs), time=start + np.arange(float(len(macs))))


def make_recorder(sources=("hall",), **options):
    recorder = FrameRecorder(MACS, **options)
    for source in sources:
        recorder.add_frames(make_part(np.resize(MACS, 1000)), source)
    return recorder


def save_alert(recorder, number, mac=MACS[0], **fields):
    return recorder.save_frames(make_verdict("mismatch", number, mac=mac, alerts=number, **fields))


def send_genuine_verdicts(recorder, seconds):
    for index, time in enumerate(seconds):
        recorder.save_frames(make_verdict("match", time, {"hall": (2 * index, 2 * index + 1)}))


def list_verified_hours(directory):
    return sorted((x.time - START_TIME) / HOUR for x in list_verified_files(directory, "radio0"))


def test_buffer_matches_a_list_of_all_frames():
    generator, buffer, macs = np.random.default_rng(0), FrameBuffer(MACS), np.zeros(0, "U17")
    for length in [1, 3000, 0, *[1] * 20, 2500, 7, 9000, 5000, 1]:
        part = generator.choice([*MACS, get_mac(9), ""], length, p=[0.6, 0.01, 0.29, 0.1])
        start, macs = len(macs), np.concatenate([macs, part])
        buffer.add_frames(make_part(part, start))
        for mac in MACS:
            earlier = np.flatnonzero(macs[:start] == mac)[-MAX_FRAMES_PER_ADDRESS:]
            first = earlier[0] if len(earlier) else 0
            expected = first + np.flatnonzero(macs[first:-1] == mac)
            window = buffer.select_frames(mac, first, len(macs) - 2)
            assert (window.time.tolist() if window else []) == expected.tolist()


def test_buffer_does_not_join_two_component_orders():
    buffer, part = FrameBuffer(MACS), make_part(np.resize(MACS, 10))
    buffer.add_frames(part)
    buffer.add_frames(dataclasses.replace(part, component_order="unknown"))
    window = buffer.select_frames(MACS[0], 0, 19)
    assert (len(window), window.component_order) == (5, "unknown")


def test_memory_is_flat_under_random_addresses(tmp_path):
    recorder, part = FrameRecorder(MACS, tmp_path), make_part(np.resize(MACS, 1000))
    sizes = []
    tracemalloc.start()
    for index in range(40):
        macs = np.where(np.arange(1000) % 2, np.arange(1000) + 1000 * index, MACS[0])
        recorder.add_frames(dataclasses.replace(part, csi=part.csi.copy(), mac=macs), "hall")
        recorder.save_frames(make_verdict("not_enrolled", mac=macs[1]))
        sizes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert max(sizes[20:]) < 1.02 * max(sizes[:20]) < 4e6


def test_new_alert_gives_one_private_file_per_source(tmp_path):
    directory, windows = tmp_path / "new/alerts", {"../../a\n": (10, 29), "udp://[::1]:5": (0, 9)}
    recorder = make_recorder(windows, alert_directory=directory)
    path = save_alert(recorder, 1, windows=windows, device="/é" + "x" * 500)
    assert read_capture(path).time.tolist() == list(range(10, 30, 2))
    assert save_alert(recorder, 1, windows=windows) is None
    for reason in "match", "recent_alert":
        assert recorder.save_frames(make_verdict(reason, windows=windows, alerts=2)) is None
    assert sorted(len(read_capture(x)) for x in directory.iterdir()) == [5, 10]
    assert {stat.S_IMODE(x.stat().st_mode) for x in tmp_path.rglob("*")} == {0o600, 0o700}
    assert path.parent == directory and len(path.name) < 120


def test_flood_keeps_other_addresses_and_its_own_first_alert(tmp_path):
    quota = 120_000
    other = save_alert(make_recorder(alert_directory=tmp_path), 1, MACS[1])
    recorder = make_recorder(alert_directory=tmp_path, quota_bytes=quota)
    paths = []
    for number in range(1, 13):
        paths.append(save_alert(recorder, number))
        assert sum(x.stat().st_size for x in tmp_path.iterdir()) <= quota
    assert set(tmp_path.iterdir()) == {other, paths[0], *paths[-3:]}


def test_quota_deletes_no_foreign_file(tmp_path):
    recorder = make_recorder(alert_directory=tmp_path, quota_bytes=30_000)
    edited = save_alert(recorder, 1)
    copy = edited.copy(tmp_path / "copy.npz")
    edited.write_bytes(edited.read_bytes() + b"\0")
    assert save_alert(recorder, 2) != (latest := save_alert(recorder, 3))
    assert set(tmp_path.iterdir()) == {edited, copy, latest}


def test_alert_above_the_quota_is_an_error_and_deletes_nothing(tmp_path):
    earlier = save_alert(make_recorder(alert_directory=tmp_path), 1)
    with pytest.raises(OSError, match="exceed the quota of 1,000"):
        save_alert(make_recorder(alert_directory=tmp_path, quota_bytes=1000), 2)
    assert list(tmp_path.iterdir()) == [earlier]


def test_alert_rate_is_limited_per_address(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "ALERT_BURST_COUNT", 3)
    clock = [0.0]
    monkeypatch.setattr(recorder_module.time, "monotonic", lambda: clock[0])
    recorder = make_recorder(alert_directory=tmp_path)
    assert [bool(save_alert(recorder, x)) for x in range(1, 6)] == [True] * 3 + [False] * 2
    assert save_alert(recorder, 1, MACS[1])
    clock[0] += 60
    assert save_alert(recorder, 6) and not save_alert(recorder, 7)
    assert caplog.text.count("has raised over 3 alerts") == 1


def test_full_disk_leaves_no_file_and_still_discards_verified_windows(tmp_path, monkeypatch):
    recorder = make_recorder(alert_directory=tmp_path / "a", verified_directory=tmp_path / "v")
    send_genuine_verdicts(recorder, [0])

    def raise_disk_full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match="Free some disk space"):
        patch.setattr(os, "fsync", raise_disk_full)
        save_alert(recorder, 1)
    assert not [x for x in tmp_path.rglob("*") if x.is_file()]
    assert save_alert(recorder, 2).exists()


def test_verified_windows_are_bounded_and_spread_across_restarts(tmp_path):
    for hours in np.split(np.arange(0, 60, 0.5), [9, 50]):
        send_genuine_verdicts(make_recorder(verified_directory=tmp_path), hours * HOUR)
    assert list_verified_hours(tmp_path) == np.arange(12.5, 60, 2).tolist()
    assert len(list_verified_files(tmp_path, "radio0", "hall")) == 24
    assert not list_verified_files(tmp_path, "radio0", "Hall")


def test_windows_of_former_sources_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder_module, "MAX_VERIFIED_COUNT_PER_DEVICE", 2)
    for hour, expected in [(0, [0]), (1, [0, 1]), (2, [1, 2]), (400, [400])]:
        recorder = make_recorder([f"{hour}.pcap"], verified_directory=tmp_path)
        recorder.save_frames(make_verdict("match", hour * HOUR, {f"{hour}.pcap": (0, 9)}))
        assert list_verified_hours(tmp_path) == expected
    assert len(list(tmp_path.glob("*/*"))) == 1


def test_verified_windows_do_not_overlap(tmp_path):
    recorder = make_recorder(verified_directory=tmp_path)
    for index, window in enumerate([(0, 39), (0, 99), (40, 139)]):
        recorder.save_frames(make_verdict("match", index * HOUR, {"hall": window}))
    assert list_verified_hours(tmp_path) == [0, 2]


def test_windows_near_an_alert_are_discarded_even_after_a_restart(tmp_path):
    send_genuine_verdicts(make_recorder(verified_directory=tmp_path), HOUR * np.array([0, 3, 5]))
    recorder = make_recorder(verified_directory=tmp_path)
    recorder.save_frames(make_verdict("mismatch", 6 * HOUR, alerts=1))
    send_genuine_verdicts(recorder, HOUR * np.array([7, 9]))
    assert list_verified_hours(tmp_path) == [0, 3, 9]


@pytest.mark.parametrize("part_length", [37, 1000])
def test_saved_alert_reproduces_its_scores(site, tmp_path, part_length):
    csi = np.concatenate([site.get_csi(0), site.get_csi(4)]).repeat(2, axis=0)
    csi[1::2] = np.tile(site.get_csi(1), (2, 1, 1))
    macs, watcher, saved = np.resize(MACS, len(csi)), Watcher(site.model), []
    recorder = FrameRecorder(watcher.macs, tmp_path)
    for start in range(0, len(csi), part_length):
        part = make_capture(csi[start : start + part_length], macs[start : start + part_length])
        recorder.add_frames(part, "hall")
        saved += [(x, recorder.save_frames(x)) for x in watcher.update(part, "hall")]
    ((alert, path),) = [x for x in saved if x[1]]
    capture = read_capture(path)
    np.testing.assert_array_equal(capture.csi, csi[alert.first_frame : alert.last_frame + 1 : 2])
    replayed = watch_captures(site.model, capture)[-1]
    assert (replayed.verdict, replayed.reason) == ("impostor", alert.reason)
    assert replayed.score == pytest.approx(alert.score, rel=1e-3)
