"""Real captures, against counts from their raw records, reference output, csiread and physics."""

import json
from collections import Counter

import numpy as np
import pytest
from scipy.io import loadmat

from csi2q_jax import read_capture
from csi2q_jax.captures.collector import NOT_A_CHANNEL
from csi2q_jax.captures.quality import assess_frames
from experiments.benchmarks.capture_files.builders import INTEL_SUBCARRIERS, SUBCARRIERS

FEITCSI = {"ht20": 48, "ht40": 34, "vht80": 40, "vht160": 35, "hesu20": 28, "hesu80": 28}
# Frames, then those of some transmitters.
SAMPLES = {
    "picoscenes/ax200.csi": (1348, {"00:16:ea:12:34:03": 973}),
    "picoscenes/ax200-with-acks.csi": (200, {"d0:6e:de:27:6b:63": 178, "": 21}),
    "picoscenes/ax210.csi": (300, {"7a:a2:55:64:78:10": 300}),
    "picoscenes/qca9300.csi": (200, {"00:0e:8e:59:8a:de": 200}),
    "picoscenes/iwl5300.csi": (100, {"4c:ed:fb:a9:d7:72": 100}),
    "picoscenes/usrp-n210.csi": (74, {"4c:ed:fb:a9:d7:72": 20, "": 41}),
    # 200 packets, at three streams a frame; and four, of two cores and two streams.
    "nexmon/4339-80mhz.pcap": (67, {}),
    "nexmon/4358-80mhz.pcap": (1, {}),
    "nexmon/43455c0-80mhz.pcap": (566, {}),
    "nexmon/4366c0-80mhz.pcap": (293, {}),
    "intel5300/example.dat": (26, {"": 26}),
    "intel5300/with-mac.dat": (200, {"00:16:ea:12:34:56": 200}),
    "atheros/ht20.dat": (401, {}),
    "esp32/csi-tool.csv": (200, {}),
    "esp32/esp-csi.csv": (167, {}),
    "esp32/no-header.csv": (13, {}),
    "esp32/short-rows.csv": (60, {}),
} | {f"feitcsi/{name}.csi": (n, {"00:16:ea:12:34:56": n}) for name, n in FEITCSI.items()}
MEASURED = np.isin(INTEL_SUBCARRIERS, SUBCARRIERS)


@pytest.fixture
def formats_directory(shared_data):
    return shared_data / "formats"


@pytest.mark.parametrize("name", SAMPLES)
def test_counts(formats_directory, name):
    capture, (frames, transmitters) = read_capture(formats_directory / name), SAMPLES[name]
    # One row of this file lost characters on the serial line.
    assert capture.skipped == ({"garbled row": 1} if name == "esp32/csi-tool.csv" else {})
    assert len(capture) + sum(capture.skipped.values()) == frames
    assert transmitters.items() <= Counter(capture.mac.tolist()).items()
    assert (np.diff(capture.time) >= 0).all()


def compute_roughness(csi):
    """Returns the median fraction of power that paths within 400 ns either way cannot explain."""
    strongest = csi[np.arange(len(csi)), np.abs(csi).sum(axis=2).argmax(axis=1)]
    slope = np.angle(np.sum(strongest[:, 1:] * strongest[:, :-1].conj(), axis=1))
    flat = strongest.T * np.exp(-1j * np.outer(SUBCARRIERS, slope))
    paths = np.exp(-2j * np.pi * np.outer(SUBCARRIERS, np.arange(-8, 9)) / 64)
    return np.median(np.linalg.lstsq(paths, flat)[1] / np.sum(np.abs(flat) ** 2, axis=0))


@pytest.mark.parametrize("name", SAMPLES)
def test_only_the_correct_subcarrier_order_is_smooth(formats_directory, name):
    csi = read_capture(formats_directory / name).csi
    pilots_first = np.argsort(~np.isin(np.abs(SUBCARRIERS), [7, 21]), kind="stable")
    wrong_orders = [pilots_first, np.argsort(pilots_first)]
    # This channel's two edges happen to be alike, so its halves also join the other way round.
    if name != "esp32/csi-tool.csv":
        wrong_orders.append(np.fft.fftshift(np.arange(52)))
    assert compute_roughness(csi) < 0.01
    assert all(
        compute_roughness(csi[..., order]) > compute_roughness(csi) for order in wrong_orders
    )


def iter_packet_sizes(path):
    content, offset = path.read_bytes(), 24
    while offset < len(content):
        yield (size := int.from_bytes(content[offset + 8 : offset + 12], "little"))
        offset += 16 + size


@pytest.mark.parametrize(
    ("chip", "center", "packets"),
    [("43455c0", -96, slice(None)), ("4366c0", -96, slice(None)), ("4358", 32, [0, 2])],
)
def test_nexmon_matches_the_reference(formats_directory, chip, center, packets):
    capture = read_capture(formats_directory / f"nexmon/{chip}-80mhz.pcap")
    reference = loadmat(formats_directory / f"nexmon/{chip}-80mhz.expected.mat")["csi_buff"]
    csi = capture.csi.reshape(-1, 52)[:, capture.measured]
    # The reference skips packets with four extra bytes, and leaves zeros at its end.
    sizes = np.array(list(iter_packet_sizes(formats_directory / f"nexmon/{chip}-80mhz.pcap")))[
        packets
    ]
    csi = csi[sizes == sizes.min()]
    expected = reference[packets][: len(csi), (center + SUBCARRIERS)[capture.measured]]
    # The reference scales each packet of floats by its own power of two, and drops the fractions.
    gain = 2 ** np.log2(np.abs(expected).sum(1) / np.abs(csi).sum(1)).round()
    np.testing.assert_allclose(csi * gain[:, None], expected, rtol=0, atol=2**0.5)


def test_intel5300_matches_the_reference(formats_directory):
    capture = read_capture(formats_directory / "intel5300/example.dat")
    cells = loadmat(formats_directory / "intel5300/example.expected.mat")["csi"]
    expected = np.stack([cell["csi"].item()[0] for cell in cells.ravel()])
    np.testing.assert_array_equal(capture.csi[..., capture.measured], expected[..., MEASURED])


def test_intel5300_matches_csiread_as_antennas_and_streams_change(shared_data):
    csiread = pytest.importorskip("csiread")
    for path in (shared_data / "lab30").glob("*/*/*.dat"):
        capture, reference = read_capture(path), csiread.Intel(str(path), 3, 3, if_report=False)
        reference.read()
        expected = reference.csi[..., 0].transpose(0, 2, 1)[..., MEASURED]
        np.testing.assert_array_equal(capture.csi[..., capture.measured], expected)


def test_atheros_matches_csiread(formats_directory):
    csiread = pytest.importorskip("csiread")
    reference = csiread.Atheros(str(formats_directory / "atheros/ht20.dat"), 3, 2, if_report=False)
    reference.read()
    # The values of a subcarrier are the same, but csiread takes the stream for the faster axis.
    expected = reference.csi.reshape(-1, 56, 6)[:, 2:-2, :3].transpose(0, 2, 1)
    np.testing.assert_array_equal(
        read_capture(formats_directory / "atheros/ht20.dat").csi, expected
    )


@pytest.mark.parametrize("task", ["home", "drones", "mesh", "lab30", "moved", "campus"])
def test_real_frames_pass_validation(shared_data, task):
    frame_count = invalid_count = 0
    for path in (shared_data / task).glob("*/*/*"):
        capture = read_capture(path)
        # Saved results refer to the frame indices of the test captures.
        assert not capture.skipped or path.parts[-3] == "train"
        frame_count += len(capture)
        invalid_count += capture.skipped.get(NOT_A_CHANNEL, 0)
        invalid_count += np.sum(~assess_frames(capture.csi, capture.measured).is_channel)
        assert 20 < np.median(capture.snr_db) < 50 or task == "lab30"
        assert capture.measured.all() or task in ("lab30", "mesh")
    # Collisions corrupt a few Nexmon frames.
    assert invalid_count <= (frame_count / 1000 if task in ("home", "campus") else 0)


def test_drones_alternate_between_receive_chains(shared_data):
    captures = [read_capture(path) for path in (shared_data / "drones/test").glob("*/*")]
    assert {chain for capture in captures for chain in capture.receive_chain} == {"A", "B", "AB"}
    # PicoScenes' own RSSI field is about -86 dBm here, because it includes the inactive chain.
    assert np.median(np.concatenate([capture.rssi_dbm for capture in captures])) > -70


@pytest.mark.parametrize(
    ("name", "interpolated", "bandwidth_mhz"),
    [
        ("nexmon-noise-a.pcap", [], 20),
        ("nexmon-pilots-a.pcap", [-21, -7, 7, 21], 20),
        ("nexmon-pilots-c.pcap", [-21, 7, 21], 40),
        ("nexmon-header-a.pcap", [-7, 21], 80),
        ("nexmon-header-b.pcap", [], 20),
        ("atheros-mac-a.dat", [], 20),
    ],
)
def test_reported_files(shared_data, name, interpolated, bandwidth_mhz):
    expected = json.loads((shared_data / "reported/expected.json").read_text())[name]
    capture = read_capture(shared_data / "reported" / name)
    expected_macs = np.broadcast_to(expected["mac"], expected["frames"]).tolist()
    if name.startswith("atheros"):
        expected_macs[1::2] = [""] * 4
    assert capture.mac.tolist() == expected_macs
    assert SUBCARRIERS[~capture.measured].tolist() == interpolated
    assert set(capture.bandwidth_mhz) == {bandwidth_mhz}
    csi = capture.csi[:, 0]
    products = (csi[:, 1:] * csi[:, :-1].conj())[:, np.diff(SUBCARRIERS) == 1]
    smoothness = np.abs(products.sum(axis=1)) / np.abs(products).sum(axis=1)
    assert smoothness.min() > 0.96
    if reading := expected.get("right_reading"):
        np.testing.assert_allclose(smoothness, reading["smoothness"], atol=0.002)
        for subcarrier, components in reading["first_frame_tones"].items():
            assert csi[0, int(subcarrier) == SUBCARRIERS].item() == complex(*components)
