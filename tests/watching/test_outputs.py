"""The outputs of `csi2q watch`, none of whose failures may lose an alert from standard output."""

import contextlib
import json
import logging
import resource
import socket
import stat
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from csi2q_jax import read_capture
from csi2q_jax.watching import metrics, syslog
from csi2q_jax.watching.drift import DriftMonitor
from csi2q_jax.watching.state_directory import StateDirectory
from experiments.benchmarks.capture_files.builders import nexmon_bytes
from tests.simulated_site import get_mac
from tests.watching.live import find_free_port, scrape_metrics

MAC = get_mac(0)


@pytest.fixture
def spoofed(site, tmp_path):
    return site.write_capture(tmp_path / "spoofed.pcap", 1, mac=MAC)


@pytest.fixture
def socket_path(monkeypatch):
    monkeypatch.setattr(syslog, "_RETRY_SECONDS", 0.02)
    # The path of a Unix socket has at most 107 bytes, which `tmp_path` can exceed.
    with tempfile.TemporaryDirectory() as directory:
        yield Path(directory, "log")


@contextlib.contextmanager
def bind_syslog(path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.settimeout(60)
        daemon.bind(str(path))
        yield daemon
    path.unlink()


@contextlib.contextmanager
def limit_file_size(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_syslog_over_udp_gets_each_line_at_the_severity_of_its_verdict(site, watch, spoofed):
    genuine = site.write_capture(spoofed.with_name("genuine.pcap"), 2)
    with socket.socket(type=socket.SOCK_DGRAM) as daemon:
        daemon.bind(("127.0.0.1", 0))
        daemon.setblocking(False)
        address = f"127.0.0.1:{daemon.getsockname()[1]}"
        assert watch.run_command(spoofed, genuine, "--syslog", address) == 0
        # The facility is daemon (3), and the severities are crit (2) and info (6).
        priorities = {"impostor": 8 * 3 + 2, "genuine": 8 * 3 + 6}
        assert {event["verdict"] for event in watch.events} == set(priorities)
        for event in watch.events:
            expected = f"<{priorities[event['verdict']]}>csi2q: {json.dumps(event)}"
            assert daemon.recv(9999).decode() == expected


def test_vanished_syslog_gives_one_line_and_gets_the_alert_on_its_return(
    site, watch, tmp_path, socket_path
):
    path = site.write_capture(tmp_path / "live.pcap", 0)

    def run_scenario():
        with bind_syslog(socket_path) as daemon:
            yield lambda: watch.list_verdicts(MAC)
            assert b'"genuine"' in daemon.recv(9999)
        with path.open("ab") as file:
            file.write(nexmon_bytes(site.get_csi(1), MAC)[24:])
        yield lambda: "impostor" in watch.list_verdicts(MAC) and watch.messages
        with bind_syslog(socket_path) as daemon:
            while b'"impostor"' not in daemon.recv(9999):
                pass
            yield lambda: "The syslog output works again." in watch.messages
            assert len(watch.messages) == 2 and "cannot send" in watch.messages[0]

    assert (
        watch.run_command(path, "--follow", "--syslog", socket_path, scenario=run_scenario()) == 0
    )


def test_absent_syslog_gives_one_line(watch, spoofed, socket_path):
    assert watch.run_command(spoofed, "--syslog", socket_path) == 0
    assert f"--syslog {socket_path}: cannot send" in watch.messages[0]
    assert watch.list_verdicts(MAC)[-1] == "impostor"
    assert len(watch.messages) == 1 and "No such file" in watch.messages[0]


def test_blocked_syslog_never_blocks_and_reserves_capacity_for_alerts(
    socket_path, monkeypatch, caplog
):
    monkeypatch.setattr(syslog, "_MAX_QUEUED_ROUTINE_MESSAGES", 1000)
    with bind_syslog(socket_path) as daemon:
        output = syslog.SyslogOutput(str(socket_path))
        for _ in range(3000):
            output.send_message(logging.INFO, "routine")
        output.send_message(logging.CRITICAL, "alert")
        while output.health.is_up:
            output.report_blocked_send(timeout=0.05)
        assert caplog.text.count("is not reading") == 1
        received = [*iter(lambda: daemon.recv(9999), b"<26>csi2q: alert")]
        assert f"{3000 - len(received):,} messages were dropped" in daemon.recv(9999).decode()
        output.close()
    assert output.health.is_up


def test_metrics_port_in_use_gives_one_line_and_is_bound_later(watch, spoofed, monkeypatch):
    monkeypatch.setattr(metrics, "_BIND_RETRY_SECONDS", 0)
    occupant = socket.create_server(("127.0.0.1", 0))
    port = occupant.getsockname()[1]

    def run_scenario():
        with occupant:
            yield lambda: "impostor" in watch.list_verdicts(MAC)
        assert len(watch.messages) == 1 and "Address already in use" in watch.messages[0]
        yield lambda: len(watch.messages) == 2
        assert scrape_metrics(port)["alerts_total", "radio0"] == 1

    arguments = spoofed, "--follow", "--metrics-port", port
    assert watch.run_command(*arguments, scenario=run_scenario()) == 0


def test_alerts_and_state_are_saved_privately(site, watch, spoofed, tmp_path):
    genuine = site.write_capture(tmp_path / "genuine.pcap", 2)
    root = tmp_path / "new"
    flags = "--state", root / "state", "--save-alerts", root / "alerts"
    assert watch.run_command(spoofed, genuine, *flags) == 0
    alert = next(event for event in watch.events if event["verdict"] == "impostor")
    (saved,) = (root / "alerts").iterdir()
    expected = read_capture(spoofed).csi[alert["first_frame"] : alert["last_frame"] + 1]
    assert (read_capture(saved).csi == expected).all()
    assert [*root.glob("state/verified/radio2*/*/*.npz")]
    for path in root.rglob("[!.]*"):
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600)

    port = find_free_port()

    def run_scenario():
        assert scrape_metrics(port)["addresses", "radio0", "impostor"] == 1
        yield lambda: scrape_metrics(port)["frames_total", str(spoofed)]
        assert scrape_metrics(port)["alerts_total", "radio0"] == 0

    arguments = spoofed, "--follow", "--metrics-port", port
    assert watch.run_command(*arguments, *flags, scenario=run_scenario()) == 0
    assert (watch.events[-1]["frames"], watch.events[-1]["alerts"], watch.messages) == (480, 1, [])


def test_drift_is_reported_and_its_gauge_survives_a_restart(site, watch, tmp_path, monkeypatch):
    update_monitor, report = DriftMonitor.update, SimpleNamespace(message="radio0 has drifted")
    monkeypatch.setattr(DriftMonitor, "update", lambda *x: update_monitor(*x) or report)
    csi, path, port = site.get_csi(0), tmp_path / "days.pcap", find_free_port()
    path.write_bytes(nexmon_bytes(csi, MAC, 1.7e9 + 3600 * np.arange(len(csi))))
    assert watch.run_command(path, "--state", tmp_path) == 0
    assert report.message in watch.messages

    def run_scenario():
        assert [key[1] for key in scrape_metrics(port) if key[0] == "drift_ratio"] == ["radio0"]
        yield lambda: True

    path.write_bytes(b"")
    arguments = path, "--follow", "--state", tmp_path, "--metrics-port", port
    assert watch.run_command(*arguments, scenario=run_scenario()) == 0


@pytest.mark.parametrize("flag", ["--state", "--save-alerts"])
def test_full_disk_gives_one_line_and_loses_no_verdict(site, watch, spoofed, tmp_path, flag):
    sources = spoofed, site.write_capture(tmp_path / "second.pcap", 1, mac=get_mac(2))
    sources += (site.write_capture(tmp_path / "genuine.pcap", 3),)
    assert watch.run_command(*sources) == 0
    expected = [event | {"wall_time": None} for event in watch.events]
    with limit_file_size(0):
        exit_status = watch.run_command(*sources, flag, tmp_path / "output")
    assert [event | {"wall_time": None} for event in watch.events] == expected
    assert exit_status == 2 and not [*tmp_path.glob("output/**/[!.]*.*")]
    assert len(watch.messages) == 1 and f"{flag} {tmp_path}/output: cannot be" in watch.messages[0]


def test_unusable_alert_directory_is_reported_before_any_alert(site, watch, tmp_path):
    genuine = site.write_capture(tmp_path / "genuine.pcap", 0)
    assert watch.run_command(genuine, "--save-alerts", genuine / "alerts") == 2
    assert watch.list_verdicts(MAC)[-1] == "genuine"
    assert len(watch.messages) == 1 and "--save-alerts" in watch.messages[0]


def test_alert_that_could_not_be_printed_is_not_saved_as_reported(
    watch, spoofed, tmp_path, monkeypatch
):
    full_device = Path("/dev/full").open("w")  # noqa: SIM115
    with monkeypatch.context() as patch, full_device:
        patch.setattr("sys.stdout", full_device)
        assert watch.run_command(spoofed, "--state", tmp_path) == 2
    assert len(watch.messages) == 1 and "standard output: cannot be written" in watch.messages[0]
    assert MAC not in (tmp_path / "state.json").read_text()


def test_full_standard_error_loses_no_verdict(watch, spoofed, monkeypatch):
    with contextlib.suppress(OSError), Path("/dev/full").open("w") as full_device:
        monkeypatch.setattr("sys.stderr", full_device)
        exit_status = watch.run_command(spoofed.with_name("absent.pcap"), spoofed)
        monkeypatch.undo()
    assert exit_status == 2 and watch.list_verdicts(MAC)[-1] == "impostor"


def test_corrupt_state_is_reported_and_kept(watch, spoofed, tmp_path):
    contents = [b"", b"\xff\xfe{", b"[]", b'{"format": 1}', b'{"format": 1, "drift": 1}']
    contents.append(b'{"format": 1, "drift": {}, "watcher": null}')
    for number, content in enumerate(contents, 1):
        (tmp_path / "state.json").write_bytes(content)
        assert watch.run_command(spoofed, "--state", tmp_path) == 0
        assert (
            len(watch.messages) == 1 and f"kept as state.json.corrupt-{number}" in watch.messages[0]
        )
        assert (tmp_path / f"state.json.corrupt-{number}").read_bytes() == content
        assert watch.events[-1]["frames"] == 240


def test_second_watch_cannot_use_the_state_directory(watch, spoofed, tmp_path):
    with contextlib.closing(StateDirectory(tmp_path)):
        assert watch.run_command(spoofed, "--state", tmp_path) == 2
    assert len(watch.messages) == 1 and "another watch is using it" in watch.messages[0]
    assert not (tmp_path / "state.json").exists()


def test_alert_survives_sigkill_and_the_next_start_says_so(watch, start_watch, spoofed, tmp_path):
    process = start_watch(spoofed, "--follow", "--state", tmp_path)
    assert json.loads(process.stdout.readline())["verdict"] == "impostor"
    while MAC not in (tmp_path / "state.json").read_text():
        assert process.poll() is None
    process.kill()
    process.wait()
    assert watch.run_command(spoofed, "--state", tmp_path) == 0
    assert len(watch.messages) == 1 and "did not stop cleanly" in watch.messages[0]
    assert watch.events[-1]["alerts"] == 1 and watch.events[-1]["frames"] > 240
