import base64
import contextlib
import dataclasses
import io
import json
import os
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.image import imread

from csi2q_jax import Fingerprinter
from csi2q_jax.cli import main
from csi2q_jax.evaluation.explanation.analysis import explain_capture
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.reporting import explanation_figures, explanation_page
from experiments.benchmarks.capture_files.builders import write_nexmon
from tests.html_pages import MARKUP, Page
from tests.simulated_site import add_noise, get_mac, make_capture, replace_thresholds

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

DOCS_PAGE = Path(__file__).parents[2] / "docs" / "explaining.md"
FORMAT_1 = Path(__file__).parents[1] / "compatibility" / "format-1"


@pytest.fixture
def skip_rendering(monkeypatch):
    monkeypatch.setattr(explanation_page, "render_png", lambda figure: b"")


@pytest.fixture
def skip_loading(site, monkeypatch):
    monkeypatch.setattr(Fingerprinter, "load", lambda path: site.model)


@pytest.fixture
def write_page(site, tmp_path):
    def write(capture, model=site.model, **options):
        explanation = explain_capture(model, capture, **options)
        explanation_page.write_explanation(explanation, tmp_path / "page.html")
        return Page(tmp_path / "page.html")

    return write


@pytest.mark.usefixtures("skip_rendering")
def test_the_documented_commands_agree_with_watch(site, run_command, tmp_path, capsys):
    shutil.copytree(site.model_path, tmp_path / "runs/office/model")
    site.write_capture(tmp_path / "hall.pcap", 1, mac=get_mac(0))
    (tmp_path / "hall.html").write_text("mine")
    text = DOCS_PAGE.read_text("utf-8").replace("--device printer", "--device radio1")
    (script,), (code,) = (re.findall(rf"```{x}\n(.*?)```", text, re.S) for x in ("sh", "python"))
    with contextlib.chdir(tmp_path):
        first, second = (run_command(*shlex.split(x, True)[1:]) for x in script.splitlines())
        alert = json.loads(run_command("watch", "runs/office/model", "hall.pcap").split("\n")[0])
        page = Page(tmp_path / "page.html")
        exec(code, {})
    assert (
        first == f"Impostor: the frames from {get_mac(0)} do not match radio0.\nPage: page.html\n"
    )
    assert page.texts[1] == first.splitlines()[0]
    assert f"after {alert['frames']} frames of 240" in page.texts[2]
    assert "look like the enrolled device radio1" in page.texts[2]
    assert second.startswith("Genuine") and second.endswith("Page: hall-2.html\n")
    assert (tmp_path / "hall.html").read_text() == "mine"
    assert capsys.readouterr().out.startswith(f"{get_mac(0)} impostor ")


def test_a_mixture_with_hostile_names_is_one_inert_page(site, write_page, tmp_path):
    names = (MARKUP + "{device}", "$\\nope$ 厨房\x1b[2J", "radio2", "radio3")
    card = dataclasses.replace(site.model.card, macs={get_mac(0): names[0]})
    model = dataclasses.replace(site.model, devices=names, card=card)
    csi = np.where(np.arange(240)[:, None, None] % 4, site.get_csi(0), site.get_csi(1))
    page = write_page(write_nexmon(tmp_path / "<img src=x>\u202e.pcap", csi, get_mac(0)), model)
    assert page.texts[0] == "Who sent <img src=x>\\u202e.pcap?"
    assert (
        page.texts[1] == f"Impostor: some of the frames from {get_mac(0)} do not match {names[0]}."
    )
    assert "two radios probably share the address" in page.texts[2]
    assert not page.tags & {"script", "link", "iframe", "object"}
    assert "$\\nope$ 厨房\\x1b[2J" in page.texts and "The two populations" in page.texts
    images = [base64.b64decode(x.removeprefix("data:image/png;base64,")) for x in page.links]
    assert [imread(io.BytesIO(image)).std() > 0 for image in images] == [True] * 4


@pytest.mark.usefixtures("skip_rendering")
def test_each_outcome_has_its_statement(site, write_page):
    csi, mac = site.get_csi(0), get_mac(0)
    strict_model = replace_thresholds(site.model, 0)
    for capture, options, expected in [
        (make_capture(csi[:1], mac), {}, "No verdict: .* too few to verify radio0"),
        (make_capture(add_noise(csi, -30), mac), {}, "No verdict: .* too noisy"),
        (make_capture(np.tile(csi, (2, 1, 1)), mac), {"model": strict_model}, "Unverifiable"),
        (site.get_capture(1, mac=get_mac(9)), {}, "Not enrolled: .* look like radio1"),
        (make_capture(csi[:20], get_mac(9)), {}, "Not enrolled: .* resemble radio0, but"),
        (site.get_capture(4), {"model": strict_model}, "Not enrolled: .* The nearest is radio"),
        (make_capture(csi, "", interval=0), {}, "No claimed identity: the frames look like radio0"),
        (make_capture(csi, ""), {"device": "radio2"}, "Impostor: the frames do not match radio2"),
    ]:
        texts = write_page(capture, **options).texts
        assert re.match(expected, texts[1])
        assert ("Nearest devices" in texts) == ("noisy" not in expected)


@pytest.mark.usefixtures("skip_rendering")
def test_several_addresses_get_a_summary(site, write_page):
    csi = np.concatenate([site.get_csi(0), site.get_csi(2)])
    page = write_page(make_capture(csi, np.repeat([get_mac(0), "", get_mac(1)], [233, 7, 240])))
    assert page.texts[1] == "Enrolled addresses in this capture: 1 with an alert, 1 genuine."
    row = page.texts.index(get_mac(1))
    assert page.texts[row + 1 : row + 3] == ["radio1", "impostor (mismatch)"]
    assert page.texts[row + 4 : row + 6] == ["240", "radio2"]
    assert page.texts[page.texts.index("Skipped: no transmitter address") + 1] == "7"


@pytest.mark.usefixtures("skip_rendering")
def test_a_released_paper_model_gets_the_other_sections(write_page):
    model = Fingerprinter.load(FORMAT_1 / "model-paper.zip")
    texts = write_page(FORMAT_1 / "frames.npy", model, device=model.devices[0]).texts
    assert "does not estimate a fingerprint" in texts[texts.index("Fingerprint") + 1]
    assert {"Score and signal over time", "Signal quality", "Nearest devices"} <= {*texts}


def test_figures_show_the_marks_the_scores_and_the_thresholds(site):
    capture = dataclasses.replace(site.get_capture(1, mac=get_mac(0)), rssi_dbm=np.arange(240.0))
    (details,) = explain_capture(site.model, capture).details.values()
    comparison, timeline = details.window.pooled.fingerprint, details.history.timeline
    amplitude_axes, phase_axes, _ = explanation_figures.plot_fingerprint(comparison, "a", 1).axes
    marked = {*amplitude_axes.lines[2].get_xdata(), *phase_axes.lines[2].get_xdata()}
    assert marked == {*SUBCARRIERS[comparison.ratios > 1]} != set()
    score_axes, rssi_axes = explanation_figures.plot_timeline(details).axes
    scores, *_, acceptance, alert = (line.get_xydata().tolist() for line in score_axes.lines)
    assert scores == [[x.time, x.score] for x in timeline]
    assert acceptance == [[x.time, x.genuine_threshold] for x in timeline]
    assert alert == [[x.time, x.threshold] for x in timeline]
    np.testing.assert_array_equal(rssi_axes.lines[0].get_ydata(), capture.rssi_dbm)


@pytest.mark.usefixtures("skip_loading")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["a.pcap", "--output", "a.pcap"], "ends in .html"),
        (["a.html", "--output", "a.html"], "is the capture itself"),
        (["a.pcap", "--mac", "nope"], "--mac: 'nope' is not a MAC"),
        (["missing.pcap"], "missing.pcap: No such file"),
        (["pipe"], "pipe: is a stream"),
    ],
)
def test_invalid_arguments_write_nothing(site, tmp_path, capsys, arguments, expected):
    content = site.write_capture(tmp_path / "a.pcap", 0).read_bytes()
    os.mkfifo(tmp_path / "pipe")
    with contextlib.chdir(tmp_path):
        assert main(["explain", "model", *arguments]) == 2
    assert expected in capsys.readouterr().err
    assert {x.name for x in tmp_path.iterdir()} == {"a.pcap", "pipe"}
    assert (tmp_path / "a.pcap").read_bytes() == content


@pytest.mark.usefixtures("skip_loading", "skip_rendering")
def test_frames_before_a_corrupt_record_are_explained(
    site, run_command, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("csi2q_jax.captures.reading.BLOCK_SIZE", 20_000)
    capture = site.write_capture(tmp_path / "a.pcap", 0)
    capture.write_bytes(capture.read_bytes() + b"\xff" * 100)
    assert "Genuine" in run_command("explain", "model", capture, "--output", tmp_path / "a.html")
    assert "is damaged at byte" in capsys.readouterr().err
    assert Page(tmp_path / "a.html").texts[4].startswith("Reading ended early")


@pytest.mark.usefixtures("skip_loading", "skip_rendering")
def test_mac_names_assign_a_claim(site, run_command, tmp_path):
    capture = site.write_capture(tmp_path / "a.pcap", 1, mac=get_mac(9))
    (tmp_path / "macs.csv").write_text(f"{get_mac(9)},radio3\n")
    options = "--mac-names", tmp_path / "macs.csv", "--output", tmp_path / "a.html"
    assert "do not match radio3" in run_command("explain", "model", capture, *options)
