"""`csi2q watch` with several sources."""

import os
import socket
import threading

import pytest

from experiments.benchmarks.capture_files.builders import nexmon_bytes
from tests.simulated_site import get_mac, replace_thresholds
from tests.watching.live import (
    build_datagrams,
    find_free_port,
    is_udp_port_bound,
    scrape_metrics,
    send_datagrams,
)


def test_files_of_one_base_name_are_fused_the_same_way_in_every_run(site, watch, tmp_path):
    paths = [site.write_capture(tmp_path / name / "door.pcap", 0) for name in ("hall", "roof")]
    runs = []
    for _ in range(2):
        assert watch.run_command(*paths, "--fail-on-impostor") == 0
        runs.append([event | {"wall_time": None} for event in watch.events])
    last = runs[0][-1]
    assert runs[0] == runs[1] and watch.messages == []
    assert (last["verdict"], last["frames"]) == ("genuine", 480)
    assert sorted(x["source"] for x in last["sources"]) == [*map(str, paths)]


def test_failed_sources_give_a_line_each_and_the_others_continue(site, watch, tmp_path):
    spoofed = site.write_capture(tmp_path / "spoofed.pcap", 1, mac=get_mac(0))
    (tmp_path / "corrupt.pcap").write_bytes(spoofed.read_bytes()[:24] + b"\xff" * 99)
    (tmp_path / "other.pcap").write_bytes(nexmon_bytes(site.get_csi(2), chip="4366c0"))
    with socket.socket(type=socket.SOCK_DGRAM) as occupant:
        occupant.bind(("127.0.0.1", 0))
        causes = {
            f"{tmp_path}/corrupt.pcap": "damaged",
            f"{tmp_path}/other.pcap": "the model was trained on",
            f"{tmp_path}/absent.pcap": "no such file",
            f"udp://127.0.0.1:{occupant.getsockname()[1]}": "Address already in use",
        }
        assert watch.run_command(*causes, spoofed) == 2
    assert watch.list_verdicts(get_mac(0))[-1] == "impostor"
    assert len(watch.messages) == len(causes)
    for name, cause in causes.items():
        assert any(x.startswith(f"csi2q: {name}: ") and cause in x for x in watch.messages)
    assert watch.run_command(tmp_path / "absent.pcap", spoofed, "--fail-on-impostor") == 3


def test_stalled_pipe_is_reported_while_silent_and_is_reopened(site, watch, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    spoofed = site.write_capture(tmp_path / "spoofed.pcap", 1, mac=get_mac(0))

    def run_scenario():
        yield lambda: "impostor" in watch.list_verdicts(get_mac(0))
        yield lambda: sum(f"{pipe} is silent" in x for x in watch.messages) >= 2
        for device in (2, 3):
            content = nexmon_bytes(site.get_csi(device), get_mac(device))
            threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
            yield lambda device=device: "genuine" in watch.list_verdicts(get_mac(device))
            yield (
                lambda count=device - 1: (
                    watch.messages.count(f"{pipe} has ended. Opening it again.") == count
                )
            )

    arguments = pipe, spoofed, "--silence-timeout=0.05", "--reopen"
    assert watch.run_command(*arguments, scenario=run_scenario()) == 0
    assert any(f"{pipe} has resumed" in x for x in watch.messages)
    assert all(x.startswith(str(pipe)) for x in watch.messages)


def test_udp_source_survives_bad_datagrams_and_metrics_count_everything(site, watch, tmp_path):
    port, metrics_port = find_free_port(socket.SOCK_DGRAM), find_free_port()
    source, scrapes = f"udp://127.0.0.1:{port}", []
    finished = str(site.write_capture(tmp_path / 'a"\\b.pcap', 2))
    foreign = build_datagrams(site.get_csi(0)[:2], get_mac(0), chip="4366c0")
    unenrolled = [f"0a:00:00:00:00:{index // 8:02x}" for index in range(40)]

    def run_scenario():
        scrapes.append(scrape_metrics(metrics_port))
        yield lambda: is_udp_port_bound(port)
        send_datagrams([*foreign, b"hello", b"", b"\x11" * 99], port)
        send_datagrams(build_datagrams(site.get_csi(4)[:40], unenrolled), port)
        send_datagrams(build_datagrams(site.get_csi(1)[:64], get_mac(0)), port)
        yield lambda: scrape_metrics(metrics_port)["frames_total", source] == 104
        yield lambda: not scrape_metrics(metrics_port)["source_up", finished]
        scrapes.extend(scrape_metrics(metrics_port) for _ in range(2))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", metrics_port)).close()

    arguments = source, finished, f"--metrics-port={metrics_port}", "--fail-on-impostor"
    assert watch.run_command(*arguments, scenario=run_scenario()) == 3
    first, last, later = scrapes
    assert first.keys() == last.keys() and "0a:00" not in str(last)
    assert not any(value for key, value in first.items() if key[0].endswith("_total"))
    expected = {
        ("frames_total", finished): 240,
        ("source_up", source): 1,
        ("skipped_frames_total", "malformed", source): 3,
        ("skipped_frames_total", "invalid", source): 2,
        ("alerts_total", "radio0"): 1,
        ("alerts_total", "radio2"): 0,
        ("addresses", "radio0", "impostor"): 1,
        ("verdicts_total", "radio2", "genuine"): 1,
        ("verdicts_total", "unknown", "unknown"): 5,
    }
    assert {key: last[key] for key in expected} == expected
    age = "source_last_frame_age_seconds", source
    assert later[age] > last[age] and last["last_impostor_timestamp_seconds", "radio0"] > 1e9
    assert sum("skipped a malformed datagram" in x for x in watch.messages) == 1
    assert sum("the model was trained on" in x for x in watch.messages) == 1
    assert not is_udp_port_bound(port)


def test_each_source_is_verified_by_its_own_model(site, watch, tmp_path, monkeypatch):
    models = {"own=model": replace_thresholds(site.model, -50), str(site.model_path): site.model}
    monkeypatch.setattr("csi2q_jax.Fingerprinter.load", models.get)
    hall, roof = site.write_capture(tmp_path / "a=b.pcap", 0), site.write_capture(tmp_path / "a", 2)
    assert watch.run_command(hall, roof) == 0
    assert "genuine" in watch.list_verdicts(get_mac(0))
    assert watch.run_command(hall, roof, "--source-model", f"{hall}=own=model") == 0
    assert "genuine" not in watch.list_verdicts(get_mac(0))
    assert watch.list_verdicts(get_mac(2))[-1] == "genuine"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--source-model", "other.pcap=model"], "must be SOURCE=MODEL"),
        (["--source-model", "a.pcap="], "must be SOURCE=MODEL"),
        (["--source-model", "a.pcap=x", "--source-model", "a.pcap=y"], "has a model already"),
        (["--metrics-address", "127.0.0.1"], "without --metrics-port"),
        (["--alert-quota", "5"], "without --save-alerts"),
        (["--syslog", "./a.pcap"], "neither the path of a socket nor HOST:PORT"),
        (["--state", "a.pcap"], "cannot be written"),
    ],
)
def test_invalid_flags_give_one_line(site, watch, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    site.write_capture(tmp_path / "a.pcap", 0, [8])
    assert watch.run_command("a.pcap", *flags) == 2
    assert len(watch.messages) == 1 and cause in watch.messages[0] and not watch.events


@pytest.mark.parametrize("flags", [[], ["--follow"]])
def test_frames_before_a_corrupt_record_get_their_verdict(site, watch, tmp_path, flags):
    path = site.write_capture(tmp_path / "spoofed.pcap", 1, mac=get_mac(0))
    path.write_bytes(path.read_bytes() + b"\xff" * 99)
    assert watch.run_command(path, *flags) == 2
    assert (watch.events[-1]["verdict"], watch.events[-1]["frames"]) == ("impostor", 240)
    assert len(watch.messages) == 1 and "damaged" in watch.messages[0]
