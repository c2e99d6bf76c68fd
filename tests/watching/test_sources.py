import json
import os
import pty
import signal
import threading

import pytest

from csi2q_jax import InputError
from csi2q_jax.cli import main
from csi2q_jax.openset.sequential import MIN_FRAMES_TO_CONFIRM
from csi2q_jax.watching.sources import listen
from experiments.benchmarks.capture_files.builders import nexmon_bytes
from experiments.benchmarks.capture_files.esp32 import build_esp32_log
from tests.simulated_site import get_mac

CLAIMED_MAC = get_mac(0)


def count_frames_until_idle(parts):
    """Three consecutive idle polls of a file mean that all of it has been read."""
    count = idle = 0
    while idle < 3:
        part = next(parts)
        count, idle = (count, idle + 1) if part is None else (count + len(part), 0)
    return count


def test_stream_without_csi_warns_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("csi2q_jax.watching.sources._FIRST_FRAME_TIMEOUT_SECONDS", 0)
    (tmp_path / "idle.pcap").touch()
    assert count_frames_until_idle(listen(tmp_path / "idle.pcap", follow=True)) == 0
    assert caplog.text.count("has given no CSI") == 1


def append_bytes(path, content):
    with path.open("ab") as file:
        file.write(content)


def test_partial_record_is_buffered_until_complete(site, tmp_path):
    content, path = nexmon_bytes(site.get_csi(0)[:10]), tmp_path / "live.pcap"
    path.touch()
    parts = listen(path, follow=True)
    counts = []
    for piece in (b"", content[:11], content[11:-100], content[-100:]):
        append_bytes(path, piece)
        counts.append(count_frames_until_idle(parts))
    assert counts == [0, 0, 9, 1]


def test_rotated_file_is_read_to_its_end_before_the_new_file(site, tmp_path):
    content, path = nexmon_bytes(site.get_csi(0)[:10]), tmp_path / "live.pcap"
    path.write_bytes(content[:-500])
    parts = listen(path, follow=True)
    assert count_frames_until_idle(parts) == 8
    old = path.rename(tmp_path / "live.pcap.1")
    assert count_frames_until_idle(parts) == 0
    append_bytes(old, content[-500:-20])
    path.write_bytes(nexmon_bytes(site.get_csi(1)[:5]))
    assert count_frames_until_idle(parts) == 1 + 5


@pytest.mark.parametrize("frames", [3, 10, 30])
def test_rewritten_file_is_read_from_its_start(site, tmp_path, frames):
    path = tmp_path / "live.pcap"
    path.write_bytes(nexmon_bytes(site.get_csi(0)[:10]))
    parts = listen(path, follow=True)
    assert count_frames_until_idle(parts) == 10
    path.write_bytes(nexmon_bytes(site.get_csi(1)[:frames]))
    assert count_frames_until_idle(parts) == frames


def test_serial_lines_are_read_from_a_pipe(site, tmp_path):
    os.mkfifo(port := tmp_path / "port")
    lines = b"boot: ESP-IDF\r\n" + build_esp32_log(site.get_csi(0)[:12] / 20, CLAIMED_MAC)
    threading.Thread(target=port.write_bytes, args=[lines], daemon=True).start()
    assert [mac for part in filter(None, listen(port)) for mac in part.mac] == [CLAIMED_MAC] * 12


@pytest.mark.parametrize("magic", [b"PK\x03\x04", b"\x93NUMPY"])
def test_array_file_in_a_pipe_is_refused_with_its_remedy(tmp_path, magic):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[magic + bytes(200)], daemon=True).start()
    with pytest.raises(InputError, match=r"cannot be read from a pipe\. Give its path"):
        list(listen(pipe))


def test_invalid_sources_raise_input_errors(tmp_path):
    (tmp_path / "csi.npy").write_bytes(b"\x93NUMPY\x01\x00")
    for name, cause in (("none.pcap", "no such file"), ("", "is a directory"), ("csi.npy", "grow")):
        with pytest.raises(InputError, match=cause):
            next(listen(tmp_path / name, follow=True))


def test_complete_file_gives_json_lines(site, tmp_path, capsys):
    path = site.write_capture(tmp_path / "door.pcap", 1, mac="0a:00:00:00:00:01")
    path.write_bytes(path.read_bytes()[:-9])
    (tmp_path / "macs.csv").write_text("mac,name\n0A-00-00-00-00-01,radio0\n0a0000000002,toaster\n")
    assert main(["watch", str(site.model_path), str(path), f"--mac-names={tmp_path}/macs.csv"]) == 0
    output, notes = capsys.readouterr()
    last = json.loads(output.splitlines()[-1])
    assert last.pop("score") > 1
    expected = {
        "time": 3.38,
        "mac": "0a:00:00:00:00:01",
        "device": "radio0",
        "verdict": "impostor",
        "frames": 239,
        "looks_like": "radio1",
        "alerts": 1,
        "reason": "mismatch",
        "source": str(path),
    }
    assert {key: last[key] for key in expected} == expected
    assert "toaster" in notes and "cut short" in notes


def test_slow_stream_gets_an_immediate_verdict_and_sigint_gives_final_verdicts(site, start_watch):
    content = nexmon_bytes(site.get_csi(0)[: MIN_FRAMES_TO_CONFIRM + 3], CLAIMED_MAC)
    process = start_watch("-")
    process.stdin.write(content[:-50])
    process.stdin.flush()
    assert json.loads(process.stdout.readline())["verdict"] == "genuine"
    process.send_signal(signal.SIGINT)
    assert json.loads(process.stdout.read())["frames"] == MIN_FRAMES_TO_CONFIRM + 2
    assert (process.wait(), process.stderr.read()) == (130, b"")


def test_terminal_shows_the_table_and_closed_stdout_ends_an_idle_watch(site, start_watch, tmp_path):
    screen, terminal = pty.openpty()
    path = site.write_capture(tmp_path / "door.pcap", 1, mac=CLAIMED_MAC)
    process = start_watch(path, "--follow", stderr=terminal, env=os.environ | {"TERM": "xterm"})
    os.close(terminal)
    assert json.loads(process.stdout.readline())["verdict"] == "impostor"
    displayed = b""
    while b"240 frames" not in displayed:
        displayed += os.read(screen, 4096)
    process.stdout.close()
    assert process.wait() == 0
    os.close(screen)
    assert CLAIMED_MAC.encode() in displayed and b"impostor" in displayed
