import base64
import json
import re

import numpy as np
import pytest

from csi2q_jax import InputError, read_capture
from csi2q_jax.captures import StreamDecoder, UnknownFormatError
from csi2q_jax.captures.formats.esp32_columns import match_tool_columns
from csi2q_jax.captures.formats.integer_arrays import parse_integer_arrays
from experiments.benchmarks.capture_files.builders import MAC_PATTERN, SUBCARRIERS, channel
from experiments.benchmarks.capture_files.esp32 import (
    HEADERS,
    build_esp32_log,
    build_l_ltf_buffers,
    build_table,
    build_wifi6_log,
    interleave_parts,
)

CSI = channel(SUBCARRIERS, 12)
BUFFERS = build_l_ltf_buffers(CSI)
TOOLS = list(HEADERS)


def read_content(tmp_path, content):
    (tmp_path / "log.csv").write_bytes(content)
    return read_capture(tmp_path / "log.csv")


def decode_pieces(pieces):
    decoder = StreamDecoder("source")
    return list(filter(None, [*map(decoder.feed, pieces), decoder.finish()]))


@pytest.mark.parametrize("has_header", [False, True])
@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("secondary", [0, 1, 2])
def test_both_tools_and_subcarrier_orders(tmp_path, tool, secondary, has_header):
    # The counter is printed signed, so it is negative after 36 minutes, and wraps after 72.
    time = [1, 2000, 2200, 4200, 4300]
    content = build_esp32_log(CSI[:5], time=time, tool=tool, secondary=secondary)
    capture = read_content(tmp_path, f"{HEADERS[tool]}\n".encode() * has_header + content)
    np.testing.assert_allclose(capture.csi, CSI[:5], atol=2)
    np.testing.assert_allclose(capture.time, time)
    assert SUBCARRIERS[~capture.measured].tolist() == ([] if secondary else [1])
    assert set(capture.mac) == {MAC_PATTERN}
    radio = capture.rssi_dbm, capture.frequency_mhz, capture.bandwidth_mhz, capture.phy_format
    assert set(zip(*radio, capture.receive_chain, strict=True)) == {(-52, 2447, 20, "HT", "A")}


def test_time_continues_after_a_reboot(tmp_path):
    capture = read_content(tmp_path, build_esp32_log(CSI[:6], time=[600, 601, 2, 3, 8, 1]))
    np.testing.assert_allclose(capture.time, [600, 601, 603, 604, 609, 610])


SAVED_VARIANTS = {
    "CRLF and BOM": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "no final newline": bytes.strip,
    "semicolons": lambda text: text.replace(b",", b";").replace(b"0.25", b"0,25"),
    "tabs": lambda text: text.replace(b",", b"\t"),
    "UTF-16": lambda text: text.decode().encode("utf-16"),
    "title and wrong header": lambda text: b"Run 1\n\ntype,role,mac,rssi,len,CSI_DATA\n" + text,
    "no marker": lambda text: text.replace(b"CSI_DATA,", b""),
    "no brackets": lambda text: text.replace(b"[", b"").replace(b"]", b""),
    "no brackets or quotes": lambda text: text.translate(None, b'[]"'),
    "time appended": lambda text: text.replace(b"\n", b",1700000000.5\n"),
    "lost line break": lambda text: text.replace(b"\n", b"", 2),
    "starts inside a row": lambda text: text.splitlines(keepends=True)[0][-30:] + text,
    "colored by grep": lambda text: text.replace(b"CSI_DATA", b"\x1b[01;31mCSI_DATA\x1b[m\x1b[K"),
    "serial log": lambda text: (
        b"\xff\xfeets Jun  8 2016\r\n"
        + text.replace(b"CSI_DATA", b"\x1b[0;32mI (612) csi: [ok], go\x1b[0m\n[12:00:01] CSI_DATA")
    ),
}


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("variant", SAVED_VARIANTS)
def test_saved_variants_equal_the_original(tmp_path, tool, variant):
    content = build_esp32_log(CSI, tool=tool)
    expected = read_content(tmp_path, content)
    capture = read_content(tmp_path, SAVED_VARIANTS[variant](content))
    np.testing.assert_array_equal(capture.csi, expected.csi)
    np.testing.assert_array_equal(capture.time, expected.time)
    assert (set(capture.mac), capture.skipped) == ({MAC_PATTERN}, {})


def make_numbered_names(*patterns, count=128):
    return ",".join(pattern.format(index) for index in range(count) for pattern in patterns)


RADAR_HEADER = (
    "type,seq,timestamp,taget_seq,taget,mac,rssi,rate,sig_mode,mcs,cwb,smoothing,not_sounding,"
    "aggregation,stbc,fec_coding,sgi,noise_floor,ampdu_cnt,channel_primary,channel_secondary,"
    "local_timestamp,ant,sig_len,rx_state,agc_gain,fft_gain,len,first_word_invalid,data"
)
RADAR_FIELDS = (
    "CSI_DATA,{index},2024-01-01 00:00:01.5,0,walk,{mac},-55,11,1,0,1,1,1,0,0,0,0,-96,0,11"
)
ASCENDING_52 = interleave_parts(CSI[:, 0])
FFT_ORDER_52 = np.roll(ASCENDING_52, 52, axis=1)
# Each table holds CSI. A "+" in its name means that it records the MAC address.
TABLES = {
    "+reordered": build_table("data,label,RSSI,Source MAC", '"[{values}]",a,-40,{mac}', BUFFERS),
    "+renamed": build_table("a;b;c", "{mac};-40;{values}", BUFFERS),
    "+two addresses": build_table("dst,from,csi", '00:00:00:00:00:09,{mac},"{values}"', BUFFERS),
    "+source beside mac": build_table("mac,src,csi", "00:00:00:00:00:09,{mac},[{values}]", BUFFERS),
    "+line in one cell": build_table("raw,label", '"CSI_DATA,{mac},-40,""[{values}]""",a', BUFFERS),
    "+bytes literals": build_table("", "b'CSI_DATA,{mac},-40,[{values}]\\r\\n'", BUFFERS),
    "list of strings": build_table("rssi,data", '-40,"[{values}]"', BUFFERS, ", ", "'{}'"),
    "NumPy scalars": build_table("rssi,data", '-40,"[{values}]"', BUFFERS, ", ", "np.int8({})"),
    "padded with zeros": build_table(
        f"len,{make_numbered_names('csi_{}', count=384)}", "128,{values}" + ",0" * 256, BUFFERS
    ),
    "+no header": build_table("", "CSI,{mac},-40,[{values}]", BUFFERS),
    "+unquoted": build_table("mac,data,label", "{mac},{values},a", BUFFERS),
    "+label with a comma": build_table("label,mac,csi", '"a, [b]\nc",{mac},"{values}"', BUFFERS),
    "parentheses": build_table("rssi,data,channel", '-40,"({values})",1', BUFFERS, ", "),
    "spaces": build_table("csi_data", "{values}", BUFFERS, " "),
    "wrapped by NumPy": b"id,csi\n" + "".join(f'1,"{row}"\n' for row in BUFFERS).encode(),
    "decimals": build_table("rssi,data", '-40.0,"[{values}]"', BUFFERS, ", ", "{:.1f}"),
    "unsigned bytes": build_table("rssi,data", '-40,"[{values}]"', BUFFERS % 256),
    "ascending": build_table("data", "[{values}]", build_l_ltf_buffers(CSI, is_ascending=True)),
    "derived array": build_table("csi_amp,csi", f'"{[1.5] * 64}","[{{values}}]"', BUFFERS),
    "flat": build_table(f"rssi,{make_numbered_names('sub_{}')},label", "-40,{values},3", BUFFERS),
    "flat from pandas": build_table(f",{make_numbered_names('{}')}", "{index},{values}", BUFFERS),
    "flat without header": build_table("", "{index},-40,{values},1", BUFFERS, ",", "{:.1f}"),
    "flat with minus signs": build_table(make_numbered_names("csi{}"), "{values}", BUFFERS).replace(
        b"-", "\N{MINUS SIGN}".encode()
    ),
    "flat real and imaginary": build_table(
        make_numbered_names("real_{}", "imag_{}", count=64),
        "{values}",
        BUFFERS.reshape(-1, 64, 2)[..., ::-1].reshape(-1, 128),
    ),
    "flat sorted as text": build_table(
        ",".join(f"v{index}" for index in sorted(range(128), key=str)),
        "{values}",
        BUFFERS[:, sorted(range(128), key=str)],
    ),
    "+radar ascending": build_table(
        RADAR_HEADER, RADAR_FIELDS + ',2,5,0,47,0,172,4,104,0,"[{values}]"', ASCENDING_52
    ),
    "+radar in FFT order": build_table(
        RADAR_HEADER, RADAR_FIELDS + ',0,5,0,47,0,172,4,104,0,"[{values}]"', FFT_ORDER_52
    ),
    "+radar without gains": build_table(
        RADAR_HEADER.replace("agc_gain,fft_gain,", ""),
        RADAR_FIELDS + ',2,5,0,47,0,104,0,"[{values}]"',
        ASCENDING_52,
    ),
    "+radar in Base64": build_table(
        "",
        RADAR_FIELDS + ",2,5,0,47,0,172,4,104,0,{values}",
        [[base64.b64encode(row.astype(np.int8)).decode()] for row in ASCENDING_52],
    ),
    "radar without its channel": build_table("rssi,data", '-40,"[{values}]"', ASCENDING_52),
    "+C6": build_wifi6_log(build_l_ltf_buffers(CSI, is_ascending=True)),
}


@pytest.mark.parametrize("name", TABLES)
def test_tables_are_read_by_column_name_or_content(tmp_path, name):
    capture = read_content(tmp_path, TABLES[name])
    np.testing.assert_array_equal(capture.csi, CSI.round())
    assert (set(capture.mac), capture.skipped) == ({MAC_PATTERN if "+" in name else ""}, {})


@pytest.mark.parametrize("name", TABLES)
def test_streamed_tables_equal_whole_ones(name):
    content = TABLES[name]
    boundaries = sorted(np.random.default_rng(0).integers(len(content), size=40).tolist())
    pieces = [content[a:b] for a, b in zip([0, *boundaries], [*boundaries, None], strict=True)]
    parts = decode_pieces(pieces)
    np.testing.assert_array_equal(np.concatenate([part.csi for part in parts]), CSI.round())
    assert not any(part.skipped for part in parts)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", TABLES)
def test_mutated_tables_give_frames_or_an_input_error(name):
    size = max(2500, len(TABLES[name]) // 2)
    rng, content = np.random.default_rng(1), np.frombuffer(TABLES[name][:size], np.uint8)
    frame_counts = []
    for _ in range(12):
        mutant = content.copy()
        mutant[rng.integers(len(content), size=4)] = rng.choice(list(b'\0\n",[]-.9e\xff'), 4)
        try:
            parts = decode_pieces([mutant.tobytes()])
        except InputError as error:
            assert str(error).startswith("source: ")
            continue
        assert all(np.isfinite(part.csi).all() and np.isfinite(part.time).all() for part in parts)
        frame_counts.append(sum(map(len, parts)))
    assert 0 < max(frame_counts) <= len(CSI)


def test_concatenated_tables_keep_their_own_columns(tmp_path):
    names = ["+reordered", "flat", "flat", "+radar ascending", "+reordered"]
    capture = read_content(tmp_path, b"".join(TABLES[name] for name in names))
    np.testing.assert_array_equal(capture.csi, np.tile(CSI.round(), (5, 1, 1)))
    assert (capture.rssi_dbm[::12].tolist(), capture.skipped) == ([-40, -40, -40, -55, -40], {})


def test_numbered_nodes_become_distinct_transmitters(tmp_path):
    header = (
        "timestamp_script,receiver_node,sender_node,channel_index,node_timestamp_us,csi_data_array"
    )
    template = '2025-04-09T11:32:00.5,2,{index},6,6829993548,"[{values}]"'
    capture = read_content(tmp_path, build_table(header, template, BUFFERS))
    assert capture.mac.tolist() == [f"02:00:00:00:00:{index:02x}" for index in range(12)]
    assert (set(capture.time), set(capture.frequency_mhz)) == ({1744198320.5}, {2437})
    assert capture.measured.all()


@pytest.mark.parametrize(
    ("name", "template", "start", "step"),
    [
        ("timestamp", "170000000{index}.25", 1700000000.25, 1),
        ("timestamp", "170000000{index}250", 1700000000.25, 1),
        ("timestamp", "50{index}0000", 5, 0.01),
        ("timestamp", "50{index}0", 5, 0.01),
        ("local_timestamp", '"5,0{index}0,000"', 5, 0.01),
        ("local_timestamp", "{index}.000", 0, 0.001),
        ("time_ms", "1{index}0000", 100, 10),
        ("Time", "01:00:0{index}.5", 3600.5, 1),
        ("date", "13/01/1970 00:00:0{index}", 12 * 86400, 1),
        ("date", "1/13/1970 00:00:0{index}", 12 * 86400, 1),
        ("date", "02.02.1970 00:00:0{index}", 32 * 86400, 1),
        ("date", "1970/01/02 00:00:0{index}", 86400, 1),
        ("timestamp", "1970-01-02_00-00-0{index}-250", 86400.25, 1),
        ("timestamp", "19700102_00000{index}", 86400, 1),
    ],
)
def test_time_columns(tmp_path, name, template, start, step):
    capture = read_content(
        tmp_path, build_table(f"{name},data", template + ",[{values}]", BUFFERS[:9])
    )
    np.testing.assert_allclose(capture.time, start + step * np.arange(9), rtol=1e-12)


@pytest.mark.parametrize("date", ["0{index}/01/2024", "Thu 01/02/2024", "24-03-14", "14.03.24"])
def test_an_ambiguous_date_is_never_guessed(tmp_path, date):
    content = build_table("time,data", date + " 10:00:00.5,[{values}]", BUFFERS[:9])
    with pytest.raises(InputError, match="day-first or month-first"):
        read_content(tmp_path, content)
    template = date + " 10:00:00.5,{index}000000,[{values}]"
    content = build_table("time,local_timestamp,data", template, BUFFERS[:9])
    np.testing.assert_allclose(read_content(tmp_path, content).time, np.arange(9))


def test_addresses_without_leading_zeros(tmp_path):
    capture = read_content(tmp_path, build_table("mac,csi", "0:1A:2:33:4:5,[{values}]", BUFFERS))
    assert set(capture.mac) == {"00:1a:02:33:04:05"}


@pytest.mark.parametrize(
    ("header", "template", "cause"),
    [("mac,csi", "board,[{values}]", "valid MAC"), ("len,csi", "47,[{values}]", "len column")],
)
def test_an_invalid_column_is_named(tmp_path, header, template, cause):
    with pytest.raises(InputError, match=cause):
        read_content(tmp_path, build_table(header, template, BUFFERS))


@pytest.mark.parametrize("is_fft_order", [False, True])
@pytest.mark.parametrize(
    ("bin_count", "field_count", "edges", "spacing", "channel_number", "center", "expected"),
    [
        (53, 1, (1, 26), 1, 1, 0, (np.nan, "")),
        (57, 1, (1, 28), 1, 1, 0, (20, "")),
        (57, 2, (1, 28), 1, 1, 0, (20, "")),
        (117, 1, (2, 58), 1, 1, -32, (40, "HT")),
        (117, 2, (2, 58), 1, 153, 32, (40, "HT")),
        (128, 1, (2, 58), 1, 11, 32, (40, "HT")),
        (128, 2, (2, 58), 1, 44, -32, (40, "HT")),
        (245, 1, (2, 122), 4, 6, 0, (20, "HE")),
        (256, 1, (2, 122), 4, 6, 0, (20, "HE")),
    ],
)
def test_c5_c6_and_c61_layouts(
    tmp_path, is_fft_order, bin_count, field_count, edges, spacing, channel_number, center, expected
):
    indices = np.arange(bin_count) - bin_count // 2
    is_used = (np.abs(indices) >= edges[0]) & (np.abs(indices) <= edges[1])
    values = channel(indices / spacing)[:, 0] * is_used
    values = np.tile(np.fft.ifftshift(values, 1) if is_fft_order else values, field_count)
    capture = read_content(tmp_path, build_wifi6_log(interleave_parts(values), channel_number, 0))
    np.testing.assert_array_equal(capture.csi, channel(SUBCARRIERS + center).round())
    np.testing.assert_equal((capture.bandwidth_mhz[0], capture.phy_format[0]), expected)


def test_garbled_rows_are_counted(tmp_path):
    rows = build_esp32_log(CSI[:6]).splitlines(keepends=True)
    rows[1] = rows[1][:200] + rows[1][230:]
    rows[2] = rows[2][:200]
    rows[4] = rows[4].replace(b" -9 ", b" -9x ")
    rows[5] = rows[5].replace(b",-98,0", b"")
    capture = read_content(tmp_path, b"".join(rows))
    np.testing.assert_allclose(capture.csi, CSI[[0, 3]], atol=2)
    assert capture.skipped == {"garbled row": 4}


def test_integer_arrays_are_parsed_like_python():
    valid = [" ".join(map(str, range(-999, 1000))), "7", "-1,\t20;-300 ", " 007 -0", "1.0 +5 -2.00"]
    malformed = ["1 2x", "1-2", "--3", "1.5", "1 \xb2", "70000", "99999", "nan", "4 -", ""]
    values, starts, counts = parse_integer_arrays([*malformed, *valid])
    assert counts[: len(malformed)].tolist() == [0] * len(malformed)
    for text, start, count in zip(valid, starts[-5:], counts[-5:], strict=True):
        expected = [float(number) for number in text.replace(",", " ").replace(";", " ").split()]
        assert values[start : start + count].tolist() == expected


def test_plain_and_malformed_arrays_are_distinguished_in_any_sequence():
    rng = np.random.default_rng(0)
    tokens = ["7", "-", "25", "0", " ", " ", ",", " -", "x"]
    texts = ["1" + "".join(rng.choice(tokens, 5)) + "1" for _ in range(1500)]
    values, starts, counts = parse_integer_arrays(texts)
    assert 200 < np.count_nonzero(counts) < 1300
    for text, start, count in zip(texts, starts, counts, strict=True):
        words = text.replace(",", " ").split()
        if all(re.fullmatch(r"-?\d+", word) and abs(int(word)) < 1 << 15 for word in words):
            assert values[start : start + count].tolist() == list(map(int, words))
        # NumPy accepts a space after a minus sign.
        elif "-" not in words:
            assert count == 0, text


@pytest.mark.parametrize("tool", TOOLS)
def test_the_row_pattern_agrees_with_the_general_splitter(tool):
    rng = np.random.default_rng(0)
    row = build_esp32_log(CSI[:1], tool=tool).decode().strip()
    schema = match_tool_columns(row)
    indices = sorted(schema.columns.values())
    pattern, match_count = schema.compile_row_pattern(indices), 0
    for index in rng.integers(len(row), size=500):
        mutant = row[:index] + rng.choice([*',"[]1 ', "CSI_DATA"]) + row[index + 1 :]
        if match := pattern.fullmatch(mutant):
            assert list(match.groups()) == [schema.split_row(mutant)[i] for i in indices]
            assert mutant.count("CSI_DATA") == 1
            match_count += 1
    assert 100 < match_count < 450


PACKED_12_BIT = np.pad(4 * ASCENDING_52[:, :52] & 0xFFF, [(0, 0), (0, 1)]).astype("<u2").view("i1")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (build_wifi6_log(np.tile([3, -4], (2, 100))), "no known layout has 200 values"),
        (build_wifi6_log(np.tile([3, -4], (2, 128))), "null subcarriers match no known layout"),
        (build_wifi6_log(PACKED_12_BIT), "12-bit L-LTF"),
        (build_table("rssi,data", "-4,[{values}]", np.tile([3, -4], (2, 52))), "secondary_channel"),
        (build_table("", "{mac},{mac},[{values}]", BUFFERS), "Name the transmitter's column"),
        (build_table("time,data", "01/02/2024 10:00,[{values}]", BUFFERS), "day-first"),
        (
            build_table("sig_mode,noise_floor,data", "1,-95,[{values}]", np.abs(BUFFERS) + 0.5),
            "non-integer",
        ),
    ],
    ids=range(7),
)
def test_errors_name_the_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        read_content(tmp_path, content)
    assert not isinstance(error.value, UnknownFormatError)


RANDOM_INTEGERS = np.random.default_rng(0).integers(-99, 99, (20, 128))


@pytest.mark.parametrize(
    "content",
    [
        b"Rows start with CSI_DATA, then the role.\n",
        f"mac,device\n{MAC_PATTERN},lamp\n".encode(),
        f"file,mac,time,frames,device,rssi\ncsi_data.csv,{MAC_PATTERN},1.5,10,lamp,-40\n".encode(),
        build_table(make_numbered_names("x{}"), "{values}", RANDOM_INTEGERS),
        build_table("a,b,embedding", '{mac},{mac},"[{values}]"', RANDOM_INTEGERS / 7),
        build_table("", "{values}", np.maximum(RANDOM_INTEGERS, 0) * (np.arange(128) > 90)),
    ],
    ids=range(6),
)
def test_unrelated_tables_have_an_unknown_format(tmp_path, content):
    with pytest.raises(UnknownFormatError):
        read_content(tmp_path, content)


def test_reported_files_read_as_expected(shared_data):
    expectations = json.loads((shared_data / "reported/expected.json").read_text())
    names = [name for name in expectations if name.startswith("esp32-")]
    assert names
    for name in names:
        capture, expected = read_capture(shared_data / "reported" / name), expectations[name]
        assert (len(capture), set(capture.mac)) == (expected["frames"], {expected["mac"]}), name
        for subcarrier, parts in expected["right_reading"]["first_frame_tones"].items():
            assert capture.csi[0, 0, int(subcarrier) == SUBCARRIERS] == complex(*parts), name
        products = capture.csi[:, 0, 1:] * capture.csi[:, 0, :-1].conj()
        smoothness = np.abs(products.sum(axis=1)) / np.abs(products).sum(axis=1)
        np.testing.assert_allclose(smoothness, expected["right_reading"]["smoothness"], atol=0.01)
