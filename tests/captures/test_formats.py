"""Each binary format round-trips a known channel and its metadata, in every layout."""

import subprocess
import sys

import numpy as np
import pytest

from csi2q_jax import InputError
from experiments.benchmarks.capture_files import builders as build
from experiments.benchmarks.capture_files.builders import (
    INTEL_SUBCARRIERS,
    MAC_PATTERN,
    SUBCARRIERS,
    channel,
)
from experiments.benchmarks.capture_files.picoscenes import picoscenes_bytes

MACS = [MAC_PATTERN, "aa:bb:cc:dd:ee:f0", MAC_PATTERN, MAC_PATTERN, "00:16:ea:12:34:56"]
TIMES = [5.0, 5.25, 6.0, 6.000125, 9.5]


def mirror_spans(*spans):
    upper = np.concatenate([np.arange(first, last + 1) for first, last in spans])
    return np.r_[-upper[::-1], upper]


# The standard's occupied subcarriers, and its pilots in the upper half of the band.
BANDS = {
    (20, False): (mirror_spans((1, 28)), [7, 21]),
    (40, False): (mirror_spans((2, 58)), [11, 25, 53]),
    (80, False): (mirror_spans((2, 122)), [11, 39, 75, 103]),
    (160, False): (mirror_spans((6, 126), (130, 250)), [25, 53, 89, 117, 139, 167, 203, 231]),
    (20, True): (mirror_spans((2, 122)), [22, 48, 90, 116]),
    (40, True): (mirror_spans((3, 244)), [10, 36, 78, 104, 144, 170, 212, 238]),
    (80, True): (mirror_spans((3, 500)), [24, 92, 158, 226, 266, 334, 400, 468]),
    (160, True): (
        mirror_spans((12, 509), (515, 1012)),
        [44, 112, 178, 246, 286, 354, 420, 488, 536, 604, 670, 738, 778, 846, 912, 980],
    ),
}
HT20 = BANDS[20, False][0]


def assert_metadata(capture, **expected):
    for name, value in expected.items():
        np.testing.assert_array_equal(getattr(capture, name), np.broadcast_to(value, len(capture)))


def assert_frames(capture, csi, tolerance=1.2):
    assert capture.csi.dtype == np.complex64
    np.testing.assert_allclose(capture.csi, csi, rtol=0, atol=tolerance)
    assert capture.mac.tolist() == MACS
    np.testing.assert_allclose(capture.time, TIMES, rtol=0, atol=1e-7)
    assert capture.skipped == {}


def get_subband_indices(bandwidth, subband):
    return SUBCARRIERS + 64 * subband + 32 - 32 * bandwidth // 20


@pytest.mark.parametrize("chip", build.NEXMON_CHIPS)
@pytest.mark.parametrize(("bandwidth", "subband"), [(20, 0), (40, 1), (80, 0), (80, 2)])
def test_nexmon_chips_and_channels(read_bytes, chip, bandwidth, subband):
    csi = channel(SUBCARRIERS, antennas=3, size=1000) * np.array([1.2, 0.1, 0.5])[:, None]
    content = build.nexmon_bytes(
        csi, MACS, TIMES, chip=chip, bandwidth=bandwidth, subband=subband, streams=2
    )
    capture = read_bytes(content)
    assert_frames(capture, csi, tolerance=12 if chip == "4358" else 1.5)
    assert capture.receiver == f"Broadcom {chip}"
    assert_metadata(
        capture,
        rssi_dbm=-60,
        frequency_mhz=5180 + 20 * subband,
        bandwidth_mhz=20,
        receive_chain="ABC",
        phy_format="",
    )
    assert capture.measured.all()


@pytest.mark.parametrize("pcapng", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"order": ">"},
        {"nanoseconds": True},
        {"link": 113},
        {"trailer": bytes(4)},
        {"vlan_tags": [0x8100]},
        {"vlan_tags": [0x88A8, 0x8100], "link": 113},
    ],
)
def test_nexmon_containers(read_bytes, pcapng, options):
    csi = channel(SUBCARRIERS)
    assert_frames(read_bytes(build.nexmon_bytes(csi, MACS, TIMES, pcapng=pcapng, **options)), csi)


def test_nexmon_frames_are_separated_without_sequence_numbers(read_bytes):
    csi = channel(SUBCARRIERS, antennas=2)
    # Frame 0 loses its second core and frame 1 its first: only the time gap separates them.
    keep = [0, *range(3, 10)]
    capture = read_bytes(build.nexmon_bytes(csi, MAC_PATTERN, TIMES, sequence=0, keep=keep))
    csi[0, 1] = csi[1, 0] = 0
    np.testing.assert_allclose(capture.csi, csi, atol=1)


def test_nexmon_wide_frame_has_its_pilots_interpolated(read_bytes):
    subcarriers, pilots = BANDS[80, False]
    csi = np.where(np.isin(abs(subcarriers), pilots), 900, channel(subcarriers))
    capture = read_bytes(
        build.nexmon_bytes(csi, MACS, TIMES, bandwidth=80, subband=1, subcarriers=subcarriers)
    )
    assert_frames(capture, channel(get_subband_indices(80, 1)))
    assert SUBCARRIERS[~capture.measured].tolist() == [-7, 21]


@pytest.mark.parametrize("bandwidth", [20, 80])
@pytest.mark.parametrize(
    ("header", "rssi_dbm", "frequency_mhz", "component_order"),
    [
        ("original", np.nan, 5180, "unknown"),
        *[
            (header, -60, 5180, "real_first")
            for header in ("current", "gain-22", "gain-30", "gain-70", "plus")
        ],
        *[(header, np.nan, np.nan, "real_first") for header in ("2018", "2018-rate")],
    ],
)
def test_nexmon_header_variants(
    read_bytes, bandwidth, header, rssi_dbm, frequency_mhz, component_order
):
    csi = channel(SUBCARRIERS)
    content = build.nexmon_bytes(
        csi, MACS, TIMES, header=header, bandwidth=bandwidth, trailer=bytes(4)
    )
    assert_frames(capture := read_bytes(content), csi)
    assert_metadata(capture, rssi_dbm=rssi_dbm, frequency_mhz=frequency_mhz)
    assert capture.component_order == component_order


@pytest.mark.parametrize("chip", ["43455c0", "4366c0"])
@pytest.mark.parametrize(
    ("frame_bandwidth", "lowest_subband", "expected_subband"),
    [
        (20, 0, 0),
        (20, 3, 3),
        (20, 6, 6),
        (40, 0, 1),
        (40, 2, 2),
        (80, 0, 1),
        (80, 4, 4),
        (160, 0, 1),
    ],
)
def test_nexmon_frames_are_read_where_they_are(
    read_bytes, chip, frame_bandwidth, lowest_subband, expected_subband
):
    subcarriers, pilots = BANDS[frame_bandwidth, False]
    csi = np.where(np.isin(abs(subcarriers), pilots), 900, channel(subcarriers, size=1500))
    offset = 64 * lowest_subband + 32 * frame_bandwidth // 20 - 256
    capture = read_bytes(
        build.nexmon_bytes(
            csi, MACS, TIMES, chip=chip, bandwidth=160, subband=1, subcarriers=subcarriers + offset
        )
    )
    expected_indices = get_subband_indices(160, expected_subband) - offset
    assert_frames(capture, channel(expected_indices, size=1500), tolerance=3)
    np.testing.assert_array_equal(~capture.measured, np.isin(abs(expected_indices), pilots))
    assert_metadata(
        capture, bandwidth_mhz=frame_bandwidth, frequency_mhz=5180 + 20 * expected_subband
    )


def test_nexmon_duplicate_frames_keep_their_pilots(read_bytes):
    csi, subcarriers = channel(SUBCARRIERS), np.r_[SUBCARRIERS - 32, SUBCARRIERS + 32]
    capture = read_bytes(
        build.nexmon_bytes(np.tile(csi, 2), MACS, TIMES, bandwidth=40, subcarriers=subcarriers)
    )
    assert_frames(capture, csi)
    assert capture.measured.all()


def test_nexmon_ignores_the_iq_image_in_the_primary_subband(read_bytes):
    csi = channel(SUBCARRIERS, size=3000)
    with_image = np.concatenate([csi, csi.conj() / 30], axis=2)
    subcarriers = np.r_[SUBCARRIERS + 96, -SUBCARRIERS - 96]
    assert_frames(
        read_bytes(
            build.nexmon_bytes(with_image, MACS, TIMES, bandwidth=80, subcarriers=subcarriers)
        ),
        csi,
    )


@pytest.mark.parametrize("snr_db", [3, 10, 30])
def test_nexmon_valid_pilots_are_measured_in_noise_and_multipath(read_bytes, snr_db):
    csi = 1000 * build.generate_rayleigh_channels(2000, rms_delay=2, snr_db=snr_db)
    capture = read_bytes(build.nexmon_bytes(csi))
    assert capture.measured.all()
    np.testing.assert_array_equal(capture.csi, csi.round())


@pytest.mark.parametrize("pcapng", [False, True])
def test_nexmon_short_snaplen_is_read_if_it_covers_the_primary_subband(read_bytes, pcapng):
    csi, options = channel(SUBCARRIERS), {"bandwidth": 80, "pcapng": pcapng}
    capture = read_bytes(build.nexmon_bytes(csi, MACS, TIMES, snaplen=900, **options))
    assert_frames(capture, csi)
    assert_metadata(capture, bandwidth_mhz=np.nan)
    for snaplen in 44, 54, 96, 700:
        with pytest.raises(InputError, match=r"snapshot length: 5\).*-s 0"):
            read_bytes(build.nexmon_bytes(csi, snaplen=snaplen, **options))


def test_pcap_of_other_traffic_is_an_error(read_bytes):
    with pytest.raises(InputError, match="not a Nexmon CSI packet: 3"):
        read_bytes(build.encode_pcap(np.full((3, 400), 0x45, np.uint8), np.arange(3)))


@pytest.mark.parametrize("slope", [0.0, -0.5, 1.2])
@pytest.mark.parametrize("streams", [1, 2, 3])
def test_intel5300_interpolates_along_the_slope(read_bytes, slope, streams):
    csi = channel(INTEL_SUBCARRIERS, antennas=3, slope=slope)
    capture = read_bytes(build.intel5300_bytes(csi, MACS, TIMES, streams=streams))
    assert_frames(capture, channel(SUBCARRIERS, antennas=3, slope=slope))
    np.testing.assert_array_equal(capture.measured, np.isin(SUBCARRIERS, INTEL_SUBCARRIERS))
    exact = csi[..., np.isin(INTEL_SUBCARRIERS, SUBCARRIERS)].round()
    np.testing.assert_array_equal(capture.csi[..., capture.measured], exact)


def test_intel5300_antennas_are_physical(read_bytes):
    csi = channel(INTEL_SUBCARRIERS, 1, 3)
    orders = [[0, 1, 2], [2, 0, 1], [1, 2, 0], [2, 0], [1]]
    capture = read_bytes(b"".join(build.intel5300_bytes(csi[:, o], antennas=o) for o in orders))
    for frame, order in zip(capture.csi, orders, strict=True):
        present = np.isin(np.arange(3), order)[:, None]
        np.testing.assert_allclose(frame, channel(SUBCARRIERS, 1, 3)[0] * present, atol=1.2)
    assert set(capture.mac) == {""}
    assert capture.receive_chain.tolist() == ["ABC", "BCA", "CAB", "BA", "A"]


def test_intel5300_at_40_mhz(read_bytes):
    content = build.intel5300_bytes(channel(np.r_[-58:59:4]), MACS, TIMES, bandwidth=40)
    assert_frames(read_bytes(content), channel(get_subband_indices(40, 0)), tolerance=1.5)


def test_intel5300_skips_other_record_codes(read_bytes):
    csi = channel(INTEL_SUBCARRIERS)
    capture = read_bytes(
        build.intel5300_bytes(csi, MACS, TIMES, other_codes=[0xC0, 0xD0, 0xD1, 0x1C])
    )
    assert_frames(capture, channel(SUBCARRIERS))
    assert_metadata(capture, bandwidth_mhz=20, phy_format="HT", frequency_mhz=np.nan)
    # Three antennas at 40 dB, minus the tool's constant and an AGC gain of 30 dB.
    np.testing.assert_allclose(capture.rssi_dbm, 40 + 10 * np.log10(3) - 44 - 30, atol=1e-4)
    capture = read_bytes(build.intel5300_bytes(csi, MACS, other_codes=[0x42]))
    assert (capture.mac.tolist(), capture.skipped) == (MACS, {"record with an unknown code": 10})


def test_a_reboot_is_not_a_wraparound(read_bytes):
    content = build.intel5300_bytes(channel(INTEL_SUBCARRIERS), time=[600, 601, 20, 21, 22])
    np.testing.assert_allclose(read_bytes(content).time, [600, 601, 621, 622, 623])


def test_a_32_bit_clock_is_unwrapped(read_bytes):
    time = [4000, 4294.9, 4295.1, 8000, 8600]
    capture = read_bytes(build.intel5300_bytes(channel(INTEL_SUBCARRIERS), time=time))
    np.testing.assert_allclose(capture.time, time)


@pytest.mark.parametrize(
    ("order", "marker"), [("<", b""), (">", b""), ("<", b"\x00"), (">", b"\xff")]
)
def test_atheros_variants(read_bytes, order, marker):
    csi = channel(HT20, antennas=3, size=380)
    content = build.atheros_bytes(csi, MACS, TIMES, streams=2, order=order, marker=marker)
    assert_frames(read_bytes(content), channel(SUBCARRIERS, antennas=3, size=380))


@pytest.mark.parametrize(
    ("frequency", "subband"), [(5180, 0), (5200, 1), (5765, 1), (2442, 0), (2447, 1)]
)
def test_atheros_at_40_mhz(read_bytes, frequency, subband):
    content = build.atheros_bytes(channel(BANDS[40, False][0]), MACS, TIMES, frequency=frequency)
    assert_frames(read_bytes(content), channel(get_subband_indices(40, subband)))


@pytest.mark.parametrize(("noise_floor", "rssi_dbm"), [(0, np.nan), (-92, -52)])
def test_atheros_metadata(read_bytes, noise_floor, rssi_dbm):
    capture = read_bytes(build.atheros_bytes(channel(HT20), noise_floor=noise_floor))
    assert_metadata(
        capture, rssi_dbm=rssi_dbm, frequency_mhz=2437, bandwidth_mhz=20, phy_format="HT"
    )


def test_atheros_random_mac_headers_give_no_transmitter(read_bytes):
    records = (
        np.frombuffer(build.atheros_bytes(channel(HT20, 3000)), np.uint8).reshape(3000, -1).copy()
    )
    records[::2, -24:] = np.random.default_rng(0).integers(256, size=(1500, 24))
    assert read_bytes(records.tobytes()).mac.tolist() == ["", MAC_PATTERN] * 1500


def test_atheros_injected_frames_keep_their_transmitter(read_bytes):
    content = build.atheros_bytes(channel(HT20), control=b"\x08\0\xff\xff")
    assert set(read_bytes(content).mac) == {MAC_PATTERN}


def make_ax2xx_csi(bandwidth, he, padding=0):
    subcarriers, pilots = BANDS[bandwidth, he]
    csi = channel(subcarriers / (4 if he else 1), antennas=2)
    csi[..., np.isin(abs(subcarriers), pilots)] = 999
    return np.insert(csi, [len(subcarriers) // 2] * padding, 999, axis=-1)


@pytest.mark.parametrize(
    ("bandwidth", "he", "padding"), [(*band, 0) for band in BANDS] + [(160, 0, 14), (160, 1, 28)]
)
def test_ax2xx_bands(read_bytes, bandwidth, he, padding):
    csi = make_ax2xx_csi(bandwidth, he, padding)
    capture = read_bytes(
        build.feitcsi_bytes(csi, MACS, TIMES, streams=2, phy_format="HE" if he else "VHT")
    )
    assert_frames(capture, channel(get_subband_indices(bandwidth, 0), antennas=2))
    for subband in range(bandwidth // 20):
        content = picoscenes_bytes(
            csi, MACS, TIMES, packet_format=2 + he, bandwidth=bandwidth, subband=subband
        )
        assert_frames(
            read_bytes(content), channel(get_subband_indices(bandwidth, subband), antennas=2)
        )


@pytest.mark.parametrize(("bandwidth", "he"), BANDS)
def test_ax2xx_data_subcarriers_only(read_bytes, bandwidth, he):
    subcarriers, pilots = BANDS[bandwidth, he]
    csi = make_ax2xx_csi(bandwidth, he)[..., ~np.isin(abs(subcarriers), pilots)]
    phy_format = "HE" if he else "VHT"
    for content in (
        build.feitcsi_bytes(csi, MACS, TIMES, phy_format=phy_format),
        picoscenes_bytes(csi, MACS, TIMES, packet_format=2 + he, bandwidth=bandwidth),
    ):
        assert_frames(
            capture := read_bytes(content), channel(get_subband_indices(bandwidth, 0), antennas=2)
        )
        assert_metadata(capture, bandwidth_mhz=bandwidth, phy_format=phy_format)


def test_ax2xx_rssi_is_the_mean_of_the_active_chains(read_bytes):
    capture = read_bytes(build.feitcsi_bytes(channel(HT20, antennas=2)))
    assert_metadata(capture, rssi_dbm=-46, receive_chain="AB", frequency_mhz=np.nan)
    assert_metadata(
        read_bytes(picoscenes_bytes(channel(HT20), chain_rssi=(-127, -45))), rssi_dbm=-45
    )


def test_ax2xx_legacy_frames_list_pilots_first(read_bytes):
    pilots = [-21, -7, 7, 21]
    csi = channel(np.r_[pilots, np.setdiff1d(SUBCARRIERS, pilots)])
    capture = read_bytes(
        picoscenes_bytes(csi, MACS, TIMES, packet_format=0, bandwidth=80, subband=3)
    )
    assert_metadata(capture, bandwidth_mhz=20, phy_format="legacy", frequency_mhz=5240)
    assert_frames(capture, channel(SUBCARRIERS))
    assert capture.measured.all()


@pytest.mark.parametrize(
    "versions", [(1, 1, 1), (1, 2, 2), (1, 3, 3), (1, 4, 4), (2, 5, 5), (2, 5, 6), (2, 6, 7)]
)
@pytest.mark.parametrize(
    ("device", "receiver"),
    [
        ("AX200", "Intel AX200"),
        ("AX210", "Intel AX210"),
        ("QCA9300", "Atheros QCA9300"),
        ("5300", "Intel 5300"),
        ("USRP", "USRP"),
    ],
)
def test_picoscenes_versions_and_devices(read_bytes, versions, device, receiver):
    subcarriers = INTEL_SUBCARRIERS if device == "5300" else HT20
    csi = channel(subcarriers, antennas=2)
    capture = read_bytes(
        picoscenes_bytes(
            csi, MACS, TIMES, device=device, versions=versions, streams=2, subcarriers=subcarriers
        )
    )
    assert_frames(capture, channel(SUBCARRIERS, antennas=2))
    assert capture.receiver == receiver
    assert_metadata(capture, rssi_dbm=-52, frequency_mhz=5210, bandwidth_mhz=20, phy_format="HT")


@pytest.mark.parametrize(("bandwidth", "he"), BANDS)
def test_picoscenes_software_radio_bands(read_bytes, bandwidth, he):
    subcarriers, subband = BANDS[bandwidth, he][0], bandwidth // 40
    content = picoscenes_bytes(
        channel(subcarriers / (4 if he else 1)),
        MACS,
        TIMES,
        device="USRP",
        subcarriers=subcarriers,
        packet_format=2 + he,
        bandwidth=bandwidth,
        subband=subband,
    )
    assert_frames(
        read_bytes(content), channel(get_subband_indices(bandwidth, subband)), tolerance=1e-4
    )


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ((3, 6, 7), "frame version 3"),
        ((2, 7, 7), "RxSBasic version 7"),
        ((2, 6, 8), "CSI version 8"),
    ],
)
def test_picoscenes_newer_versions_are_rejected_by_name(read_bytes, versions, message):
    with pytest.raises(InputError, match=message):
        read_bytes(picoscenes_bytes(channel(HT20), versions=versions))


def test_picoscenes_mixed_frames_keep_their_order_and_are_counted(read_bytes):
    one, two = channel(HT20, 1), channel(HT20, 1, 2)
    capture = read_bytes(
        picoscenes_bytes(one, time=[1])
        + picoscenes_bytes(two, time=[2], control=b"\xd4")
        + picoscenes_bytes(0 * one, time=[3])
        + picoscenes_bytes(one[..., :50], time=[4])
        + picoscenes_bytes(one, time=[5], device="AX200")
        + picoscenes_bytes(one, "03:00:00:00:00:01", time=[6], control=b"\xb4")
    )
    assert capture.time.tolist() == [1, 2, 6]
    assert capture.mac.tolist() == [MAC_PATTERN, "", MAC_PATTERN]
    assert capture.csi.any(axis=2).tolist() == [[True, False], [True, True], [True, False]]
    assert capture.skipped == {
        "all-zero CSI": 1,
        "CSI in an unknown layout": 1,
        "from a second receiver, Intel AX200": 1,
    }


def test_reading_imports_no_heavy_library():
    code = "import sys, csi2q_jax.captures; print({'jax', 'scipy', 'h5py'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
