"""Runs `csi2q watch` in this process, with a scenario that acts between its polls."""

import json
import socket
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from csi2q_jax.cli import main
from experiments.benchmarks.capture_files.builders import nexmon_bytes

_TIMEOUT_SECONDS = 60


class LiveWatch:
    """A scenario is a generator of conditions. The watch stops after the last one holds."""

    def __init__(self, site, monkeypatch, capsys):
        self._site, self._monkeypatch, self._capsys = site, monkeypatch, capsys
        self._events, self._messages = [], []

    @property
    def events(self):
        self._read_output()
        return self._events

    @property
    def messages(self):
        self._read_output()
        return self._messages

    def list_verdicts(self, mac):
        return [event["verdict"] for event in self.events if event["mac"] == mac]

    def run_command(self, *arguments, scenario=None):
        self._read_output()
        self._events, self._messages = [], []
        deadline, conditions = time.monotonic() + _TIMEOUT_SECONDS, [lambda: True]

        def should_stop():
            assert time.monotonic() < deadline, f"Timed out: {self.messages}"
            if scenario and conditions[-1]():
                conditions.append(next(scenario, None))
            return conditions[-1] is None

        self._monkeypatch.setattr("csi2q_jax.cli.watch._is_stdout_closed", should_stop)
        exit_status = main(["watch", str(self._site.model_path), *map(str, arguments)])
        assert scenario is None or conditions[-1] is None, f"Ended early: {self.messages}"
        return exit_status

    def _read_output(self):
        output, errors = self._capsys.readouterr()
        self._events += map(json.loads, output.splitlines())
        self._messages += errors.splitlines()


def find_free_port(kind=socket.SOCK_STREAM):
    with socket.socket(type=kind) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def build_datagrams(csi, *arguments, **options):
    """Returns the UDP payloads of the pcap file that `nexmon_bytes` builds."""
    records = nexmon_bytes(csi, *arguments, **options)[24:]
    size = 16 + int.from_bytes(records[8:12], "little")
    return [records[start + 16 + 42 : start + size] for start in range(0, len(records), size)]


def send_datagrams(datagrams, port):
    with socket.socket(type=socket.SOCK_DGRAM) as client:
        for datagram in datagrams:
            client.sendto(datagram, ("127.0.0.1", port))


def is_udp_port_bound(port):
    """Binding the port to find out could make the watch's own attempt fail."""
    with open("/proc/net/udp") as table:  # noqa: PTH123
        return f"0100007F:{port:04X} " in table.read()


def fetch_text(port, path="/metrics"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", timeout=_TIMEOUT_SECONDS) as response:
        return response.read().decode()


def scrape_metrics(port):
    """Returns the values by (name without its prefix, *label values in the order of their keys)."""
    return {
        (x.name.removeprefix("csi2q_"), *(x.labels[key] for key in sorted(x.labels))): x.value
        for family in text_string_to_metric_families(fetch_text(port))
        for x in family.samples
        if x.name.startswith("csi2q_")
    }
