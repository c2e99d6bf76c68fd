"""Writes capture files from given CSI, MAC addresses and timestamps, with NumPy only.

Each `*_bytes` function takes `csi` as [frames, antennas, subcarriers] in ascending order, rounds it
to the format's integers, and returns the file's content. `mac` is one address or one per frame.
"""

import struct
from pathlib import Path

import numpy as np

SUBCARRIERS = np.r_[-26:0, 1:27]
INTEL_SUBCARRIERS = np.r_[-28:0:2, -1:28:2, 28]
MAC_PATTERN = "02:00:00:00:00:01"
NEXMON_CHIPS = {"4339": 0x0001, "43455c0": 0x0065, "4358": 0xDEAD, "4366c0": 0x006A}
NEXMON_RSSI_DBM = -60


def channel(subcarriers, frames=5, antennas=1, seed=0, size=60.0, slope=-0.3):
    """Returns a smooth two-path channel at any subcarriers, with an amplitude of about `size`."""
    rng = np.random.default_rng(seed)
    phase, second_phase, delay = rng.uniform(0, 1, (3, frames, antennas, 1))
    second_path = 0.3 * np.exp(2j * np.pi * second_phase - 0.15j * delay * subcarriers)
    return size * np.exp(2j * np.pi * phase + 1j * slope * subcarriers) * (1 + second_path)


def generate_noise(*shape, seed=0):
    """Returns circular Gaussian noise of unit power."""
    return np.random.default_rng(seed).normal(0, 0.5**0.5, (*shape, 2)) @ np.array([1, 1j])


def generate_rayleigh_channels(frame_count, rms_delay, snr_db, seed=0):
    """Returns unit-power [frames, 1, 52] CSI with an exponential delay profile, in samples."""
    delays = np.arange(0, 24, 0.5)
    gains = generate_noise(frame_count, len(delays), seed=seed) * np.exp(-delays / rms_delay / 2)
    timing_offsets = np.random.default_rng(seed).uniform(-5, 5, frame_count)
    csi = gains @ np.exp(-2j * np.pi * np.outer(delays, SUBCARRIERS) / 64)
    csi *= np.exp(-2j * np.pi * np.outer(timing_offsets, SUBCARRIERS) / 64)
    csi /= np.sqrt(np.mean(np.abs(csi) ** 2, axis=1, keepdims=True))
    noise = generate_noise(frame_count, 52, seed=seed + 1000) * 10 ** (-snr_db / 20)
    return (csi + noise)[:, None].astype(np.complex64)


def join_columns(count, *columns):
    """Returns `count` rows of bytes, from constant byte strings and arrays with one row each."""
    blocks = [
        np.broadcast_to(np.frombuffer(column, np.uint8), (count, len(column)))
        if isinstance(column, bytes)
        else np.ascontiguousarray(column).reshape(count, -1).view(np.uint8)
        for column in columns
    ]
    return np.concatenate(blocks, axis=1)


def pack_macs(mac, count):
    distinct, inverse = np.unique(np.broadcast_to(mac, count), return_inverse=True)
    return np.array([list(bytes.fromhex(m.replace(":", ""))) for m in distinct], np.uint8)[inverse]


def microseconds(time, count):
    seconds = 1 + 0.01 * np.arange(count) if time is None else np.asarray(time)
    return np.round(seconds * 1e6).astype(np.int64)


def pairs(csi, dtype, imaginary_first=False):
    parts = [csi.imag, csi.real] if imaginary_first else [csi.real, csi.imag]
    return np.stack(parts, axis=-1).round().astype(dtype)


def pack_floats(values, mantissa_bits, exponent_bits):
    peak = np.maximum(np.abs(values.real), np.abs(values.imag))
    exponent = np.frexp(peak)[1] - (mantissa_bits - 1)
    words = np.zeros(values.shape, np.int64)
    for part in values.real, values.imag:
        magnitude = np.ldexp(np.abs(part), -exponent).astype(np.int64)
        words = words << mantissa_bits | (part < 0) << (mantissa_bits - 1) | magnitude
    return (words << exponent_bits | exponent & ((1 << exponent_bits) - 1)).astype("<u4")


def pack_nexmon_header(variant, mac, sequence, radio_fields):
    """Returns the columns of a payload header. `radio_fields` are core, chanspec and chip code."""
    original_magic, rssi = b"\x11" * 4, struct.pack("b", NEXMON_RSSI_DBM)
    current = [b"\x11\x11" + rssi + b"\x88", mac, sequence, *radio_fields]
    addresses = [b"\xff" * 6, mac, b"\x02" * 6]
    return {
        "current": current,
        "original": [original_magic, *current[1:]],
        "gain-22": [*current, b"\x07" * 4],
        "gain-30": [*current, b"\x07" * 12],
        "gain-70": [*current, b"\x07" * 52],
        "plus": [original_magic, *addresses, b"\x88\0", sequence, rssi + bytes(11), *radio_fields],
        "2018": [original_magic, mac],
        "2018-rate": [original_magic, mac, b"\x07" * 4],
    }[variant]


def nexmon_bytes(
    csi,
    mac=MAC_PATTERN,
    time=None,
    *,
    chip="43455c0",
    header="current",
    bandwidth=20,
    subband=0,
    subcarriers=None,
    sequence=None,
    streams=1,
    keep=slice(None),
    **container,
):
    """Writes one packet per antenna and stream, of which `keep` selects a subset.

    `csi` fills the primary `subband` unless its `subcarriers` are given. The other bins hold noise.
    The receiver's lowest 20 MHz is channel 36.
    """
    frame_count, antenna_count, _ = csi.shape
    bin_count, packets_per_frame = 64 * bandwidth // 20, antenna_count * streams
    if subcarriers is None:
        subcarriers = SUBCARRIERS + 64 * subband + 32 - bin_count // 2
    spectrum = np.empty((frame_count, antenna_count, streams, bin_count), np.complex64)
    spectrum[:] = 3 * generate_noise(bin_count)
    spectrum[:, :, 0, subcarriers] = csi
    float_bits = {"4358": (9, 5), "4366c0": (12, 6)}.get(chip)
    values = pack_floats(spectrum, *float_bits) if float_bits else pairs(spectrum, "<i2")
    if sequence is None:
        sequence = np.arange(frame_count) << 4
    center_channel = 34 + bandwidth // 10
    chanspec = 0xC000 | (bandwidth // 20).bit_length() + 1 << 11 | subband << 8 | center_channel
    core_and_stream = np.arange(antenna_count)[:, None] | np.arange(streams) << 3
    radio_fields = [
        np.tile(core_and_stream.ravel(), frame_count).astype("<u2"),
        struct.pack("<HH", chanspec, NEXMON_CHIPS[chip]),
    ]
    header_columns = pack_nexmon_header(
        header,
        pack_macs(mac, frame_count).repeat(packets_per_frame, axis=0),
        np.broadcast_to(sequence, frame_count).astype("<u2").repeat(packets_per_frame),
        radio_fields,
    )
    payloads = join_columns(frame_count * packets_per_frame, *header_columns, values)
    size = payloads.shape[1]
    ip_header = struct.pack(">BBHIBBH8x", 0x45, 0, size + 28, 0, 1, 17, 0)
    udp_header = struct.pack(">4H", 5500, 5500, size + 8, 0)
    datagrams = join_columns(len(payloads), ip_header + udp_header, payloads)
    ticks = microseconds(time, frame_count).repeat(packets_per_frame)
    return encode_pcap(datagrams[keep], ticks[keep], **container)


def encode_pcap(
    datagrams,
    ticks,
    *,
    pcapng=False,
    order="<",
    nanoseconds=False,
    link=1,
    vlan_tags=(),
    trailer=b"",
    snaplen=1 << 18,
):
    count, word = len(datagrams), order + "u4"
    tags = b"".join(struct.pack(">HH", ethertype, 7) for ethertype in vlan_tags)
    link_header = {1: b"\xff" * 6 + b"NEXMON", 113: bytes(14)}[link] + tags + b"\x08\x00"
    packets = join_columns(count, link_header, datagrams, trailer)
    sizes = struct.pack(order + "II", min(packets.shape[1], snaplen), packets.shape[1])
    packets = packets[:, :snaplen]
    tick_rate = 10**9 if nanoseconds else 10**6
    ticks = ticks * (tick_rate // 10**6)
    if not pcapng:
        magic = 0xA1B23C4D if nanoseconds else 0xA1B2C3D4
        timestamps = np.stack(np.divmod(ticks, tick_rate), axis=1).astype(word)
        header = struct.pack(order + "IHH4I", magic, 2, 4, 0, 0, snaplen, link)
        return header + join_columns(count, timestamps, sizes, packets).tobytes()
    section = struct.pack(order + "3IHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
    digits = 9 if nanoseconds else 6
    interface = struct.pack(order + "IIHHIHHB3xII", 1, 32, link, 0, 0, 9, 1, digits, 0, 32)
    padding = bytes(-packets.shape[1] % 4)
    length = struct.pack(order + "I", 32 + packets.shape[1] + len(padding))
    block_header = struct.pack(order + "I", 6) + length + bytes(4)
    timestamps = np.stack(np.divmod(ticks, 1 << 32), axis=1).astype(word)
    blocks = join_columns(count, block_header, timestamps, sizes, packets, padding + length)
    return section + interface + blocks.tobytes()


def write_nexmon(path, csi, mac=MAC_PATTERN, time=None, **options):
    """Writes CSI of any scale, with or without an antenna axis, and creates the directory."""
    csi = np.asarray(csi)
    csi = csi[:, None] if csi.ndim == 2 else csi
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    scale = 8000 / (np.abs(csi).max() or 1)
    path.write_bytes(nexmon_bytes(csi * scale, mac, time, **options))
    return path


def pack_mac_header(mac, count, control=b"\x08"):
    """`control` is the start of the frame control and duration fields."""
    return join_columns(
        count, control.ljust(4, b"\0") + b"\xff" * 6, pack_macs(mac, count), bytes(8)
    )


def pack_intel5300_matrix(csi, streams):
    frames, chains, _ = csi.shape
    values = np.full((frames, 30, chains, streams), 7 + 7j)
    values[..., 0] = csi.transpose(0, 2, 1)
    octets = pairs(values, np.int8).view(np.uint8).reshape(frames, 30, -1)
    bits = np.pad(np.unpackbits(octets, axis=-1, bitorder="little"), [(0, 0), (0, 0), (3, 0)])
    return np.packbits(bits.reshape(frames, -1), axis=-1, bitorder="little")


def intel5300_bytes(
    csi, mac=None, time=None, *, streams=1, antennas=(0, 1, 2), bandwidth=20, other_codes=()
):
    """`csi` is by chain on the card's 30 subcarriers, and `antennas` names each chain's antenna."""
    frames, chains, _ = csi.shape
    matrix = pack_intel5300_matrix(csi, streams)
    selection = sum(antenna << 2 * chain for chain, antenna in enumerate(antennas))
    rate = 0x901 if bandwidth == 40 else 0x101
    payload = [] if mac is None else [struct.pack(">HB", 25, 0xC1), pack_mac_header(mac, frames)]
    other_records = b"".join(struct.pack(">HB9x", 10, code) for code in other_codes)
    return join_columns(
        frames,
        other_records,
        *payload,
        other_records,
        struct.pack(">HB", 21 + matrix.shape[1], 0xBB),
        microseconds(time, frames).astype("<u4"),
        struct.pack("<4x5BbBB", chains, streams, 40, 40, 40, -90, 30, selection),
        struct.pack("<HH", matrix.shape[1], rate),
        matrix,
    ).tobytes()


def atheros_bytes(
    csi,
    mac=MAC_PATTERN,
    time=None,
    *,
    streams=1,
    order="<",
    marker=b"",
    frequency=2437,
    noise_floor=0,
    control=b"\x08",
):
    """`csi` is on 56 or 114 subcarriers."""
    frames, chains, count = csi.shape
    matrix = pack_atheros_matrix(csi, streams)
    size = matrix.shape[1]
    status = (
        size,
        frequency,
        0,
        noise_floor,
        0x80,
        count > 56,
        count,
        chains,
        streams,
        40,
        40,
        40,
        40,
        24,
    )
    records = join_columns(
        frames,
        struct.pack(order + "H", 25 + size + 24),
        microseconds(time, frames).astype(order + "u8"),
        struct.pack(order + "HHBb9BH", *status),
        matrix,
        pack_mac_header(mac, frames, control),
    )
    return marker + records.tobytes()


def pack_atheros_matrix(csi, streams):
    frames, chains, count = csi.shape
    values = np.full((frames, count, streams, chains), 7 + 7j)
    values[:, :, 0] = csi.transpose(0, 2, 1)
    octets = pairs(values, "<i2", imaginary_first=True).reshape(frames, -1, 1).view(np.uint8)
    bits = np.unpackbits(octets, axis=-1, count=10, bitorder="little")
    return np.packbits(bits.reshape(frames, -1), axis=-1, bitorder="little")


def pack_ax2xx_matrix(csi, streams):
    """`csi` is in the firmware's own order of subcarriers."""
    values = np.full((*csi.shape[:2], streams, csi.shape[2]), 7 + 7j)
    values[:, :, 0] = csi
    return pairs(values, "<i2", imaginary_first=True).reshape(len(csi), -1).view(np.uint8)


def feitcsi_bytes(csi, mac=MAC_PATTERN, time=None, *, streams=1, phy_format="HT"):
    frames, chains, count = csi.shape
    modulation = ["CCK", "legacy", "HT", "VHT", "HE"].index(phy_format)
    matrix = pack_ax2xx_matrix(csi, streams)
    return join_columns(
        frames,
        struct.pack("<I42xBB4xI4xII", matrix.shape[1], chains, streams, count, 44, 48),
        pack_macs(mac, frames),
        bytes(14),
        microseconds(time, frames).astype("<u4"),
        struct.pack("<I176x", modulation << 8 | (1 << chains) - 1 << 14),
        matrix,
    ).tobytes()
