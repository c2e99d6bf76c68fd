"""Writes PicoScenes files of every version, with the conventions of `builders`."""

import struct

import numpy as np

from experiments.benchmarks.capture_files import builders as build

DEVICE_CODES = {"QCA9300": 0x9300, "5300": 0x5300, "AX200": 0x2000, "AX210": 0x2100, "USRP": 0x1234}


def picoscenes_bytes(
    csi,
    mac=build.MAC_PATTERN,
    time=None,
    *,
    device="AX210",
    versions=(2, 5, 7),
    packet_format=1,
    bandwidth=20,
    subband=0,
    streams=1,
    subcarriers=None,
    control=b"\x08",
    chain_rssi=(-50, -54),
):
    """`versions` are those of the frame, RxSBasic and CSI. `csi` is in the device's own order of
    subcarriers, and a USRP needs their numbers as `subcarriers`."""
    frames, chains, count = csi.shape
    frame_version, basic_version, csi_version = versions
    code = DEVICE_CODES[device]
    ticks = build.microseconds(time, frames).astype("<u8")
    control_frequency = 5210 - bandwidth // 2 + 10 + 20 * subband
    frequencies = [5210] * (1 + (basic_version >= 5)) + [control_frequency] * (basic_version >= 3)
    basic = [
        struct.pack("<H", code),
        ticks,
        *([ticks * 1000] if basic_version >= 4 else []),
        np.array(frequencies, "<i2").tobytes(),
        struct.pack("<H", bandwidth) if basic_version >= 3 else b"",
        struct.pack("<BHH4B", packet_format, bandwidth, 800, 0, streams, 0, chains),
        bytes(2) * (basic_version >= 2),
        # The noise floor, then the RSSI: relative to it at first, and later the chains' mean.
        struct.pack("bb", -95, sum(chain_rssi) // 2 + 95 * (basic_version < 3)),
        struct.pack("bbx", *chain_rssi) + bytes(5) * (basic_version >= 5),
    ]

    trailer = b""
    if device == "USRP":
        values = np.repeat(csi[:, :, None], streams, axis=2) * np.arange(1, streams + 1)[:, None]
        kind, dtype = (b"CF C", "<c8") if csi_version >= 6 else (b"CD@C", "<c16")
        description = b"BBv2" + struct.pack("<B4Q", 4, count, streams, chains, 1) + kind
        numbers = subcarriers.astype("<i2").tobytes()
        matrix = build.join_columns(
            frames, numbers * (csi_version < 7), description, values.astype(dtype)
        )
        trailer = (numbers + bytes(8 * streams * chains)) * (csi_version >= 7)
    else:
        pack = {"QCA9300": build.pack_atheros_matrix, "5300": build.pack_intel5300_matrix}
        matrix = pack.get(device, build.pack_ax2xx_matrix)(csi, streams)
    header = b"".join(
        [
            struct.pack("<H", code) + b"\x43" * (csi_version >= 4),
            struct.pack("<bHQ", packet_format, bandwidth, 5210 * 10**6),
            struct.pack("<QB", 5210 * 10**6, 0) * (csi_version >= 5),
            struct.pack("<QIH3B", bandwidth * 10**6, 312500, count, streams, chains, 0),
            struct.pack("<H", 1) * (csi_version >= 3),
            b"\x24" * (device == "5300") or b"\0",
            bytes(2) * (csi_version >= 2),
            struct.pack("<I", matrix.shape[1]),
        ]
    )

    def pack_segment(name, version, *columns):
        name += b"\0" * (basic_version >= 3)
        body = build.join_columns(frames, *columns)
        segment_header = struct.pack("<IB", 3 + len(name) + body.shape[1], len(name)) + name
        return build.join_columns(frames, segment_header, struct.pack("<H", version), body)

    content = build.join_columns(
        frames,
        struct.pack("<IHB", 0x20150315, frame_version, 3),
        struct.pack("<H", 1) * (frame_version >= 2),
        pack_segment(b"RxSBasic", basic_version, *basic),
        pack_segment(b"ExtraInfo", 1, bytes(4)),
        pack_segment(b"CSI", csi_version, header, matrix, trailer),
        struct.pack("<I", 24) * (frame_version >= 2),
        build.pack_mac_header(mac, frames, control),
    )
    return build.join_columns(frames, struct.pack("<I", content.shape[1]), content).tobytes()


def binary_examples(frames):
    """Returns a typical capture in each binary format, by name."""
    ht20 = np.r_[-28:0, 1:29]

    def make_csi(subcarriers, antennas):
        return build.channel(subcarriers, frames, antennas)

    return {
        "Nexmon 43455c0, 20 MHz": build.nexmon_bytes(make_csi(build.SUBCARRIERS, 1)),
        "Nexmon 43455c0, 80 MHz": build.nexmon_bytes(make_csi(build.SUBCARRIERS, 1), bandwidth=80),
        "Nexmon 4366c0, 20 MHz": build.nexmon_bytes(make_csi(build.SUBCARRIERS, 1), chip="4366c0"),
        "Nexmon 4366c0, 4 cores, pcapng": build.nexmon_bytes(
            make_csi(build.SUBCARRIERS, 4), chip="4366c0", bandwidth=80, pcapng=True
        ),
        "Intel 5300": build.intel5300_bytes(
            make_csi(build.INTEL_SUBCARRIERS, 3), build.MAC_PATTERN
        ),
        "Intel 5300, other records": build.intel5300_bytes(
            make_csi(build.INTEL_SUBCARRIERS, 3), build.MAC_PATTERN, other_codes=[0xD0]
        ),
        "Nexmon, original header": build.nexmon_bytes(
            make_csi(build.SUBCARRIERS, 1), header="original"
        ),
        "Nexmon, gain header, VLAN": build.nexmon_bytes(
            make_csi(build.SUBCARRIERS, 1), header="gain-70", vlan_tags=[0x8100]
        ),
        "Nexmon, plus header": build.nexmon_bytes(make_csi(build.SUBCARRIERS, 1), header="plus"),
        "Nexmon, 2018 header": build.nexmon_bytes(
            make_csi(build.SUBCARRIERS, 1), header="2018", bandwidth=40
        ),
        "Nexmon, short snaplen": build.nexmon_bytes(
            make_csi(build.SUBCARRIERS, 1), bandwidth=80, subband=2, snaplen=400
        ),
        "FeitCSI, data subcarriers": build.feitcsi_bytes(
            make_csi(np.setdiff1d(ht20, [-21, -7, 7, 21]), 2)
        ),
        "Atheros": build.atheros_bytes(make_csi(ht20, 3)),
        "FeitCSI": build.feitcsi_bytes(make_csi(ht20, 2)),
        "PicoScenes AX210": picoscenes_bytes(make_csi(ht20, 2)),
        "PicoScenes QCA9300": picoscenes_bytes(
            make_csi(ht20, 3), device="QCA9300", versions=(1, 1, 2)
        ),
        "PicoScenes 5300": picoscenes_bytes(
            make_csi(build.INTEL_SUBCARRIERS, 3), device="5300", versions=(1, 1, 2)
        ),
        "PicoScenes USRP": picoscenes_bytes(make_csi(ht20, 1), device="USRP", subcarriers=ht20),
    }
