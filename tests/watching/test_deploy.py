"""The files in deploy/, checked with the tools that read them."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulated_site import get_mac
from tests.watching.live import fetch_text, find_free_port

ROOT = Path(__file__).parents[2]


def run_tool(*command, **options):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT / "deploy", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def test_prometheus_accepts_the_config_and_the_rules_pass_their_tests():
    run_tool("promtool", "check", "config", "prometheus.yml")
    run_tool("promtool", "test", "rules", "alerts_test.yml")


def test_systemd_accepts_the_unit_and_rates_it_as_confined(tmp_path):
    text = (ROOT / "deploy/csi2q.service").read_text()
    (unit := tmp_path / "csi2q.service").write_text(
        text.replace("/opt/csi2q/bin/csi2q", sys.executable)
    )
    assert "csi2q.service" not in run_tool("systemd-analyze", "verify", unit)
    run_tool("systemd-analyze", "security", "--offline=true", "--threshold=20", unit)


def test_flags_of_the_unit_give_the_documented_metrics_that_the_rules_use(site, watch, tmp_path):
    unit = (ROOT / "deploy/csi2q.service").read_text()
    flags, port = re.search(r"\\\n(.*) (\d+)\n", unit).groups()
    assert f"127.0.0.1:{port}" in (ROOT / "deploy/prometheus.yml").read_text()
    port, texts = find_free_port(), []

    def run_scenario():
        yield lambda: watch.events
        texts.append(fetch_text(port))

    path = site.write_capture(tmp_path / "spoofed.pcap", 1, mac=get_mac(0))
    arguments = shlex.split(flags.replace("/var/lib/csi2q", str(tmp_path)))
    assert watch.run_command(path, "--follow", *arguments, port, scenario=run_scenario()) == 0
    served = set(re.findall(r"# TYPE (csi2q_\w+)", texts[0]))
    assert set(re.findall(r"csi2q_\w+", (ROOT / "deploy/alerts.yml").read_text())) <= served
    assert set(re.findall(r"\| `(csi2q_\w+)`", (ROOT / "docs/monitoring.md").read_text())) == served
    run_tool("promtool", "check", "metrics", input=texts[0])
