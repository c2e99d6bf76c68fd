import numpy as np
import pytest

from csi2q_jax import InputError, load_folder
from csi2q_jax.datasets.mac_names import read_mac_names
from experiments.benchmarks.capture_files.builders import SUBCARRIERS, channel, nexmon_bytes

A, B, C = (f"02:00:00:00:00:0{letter}" for letter in "abc")


def write_capture(path, macs, seed=0, chip="43455c0"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(nexmon_bytes(channel(SUBCARRIERS, len(macs), seed=seed), macs, chip=chip))


def test_a_device_directory_keeps_only_its_own_frames(tmp_path):
    write_capture(tmp_path / "lamp" / "day 1" / "a.pcap", [A] * 8 + [C] * 2)
    write_capture(tmp_path / "phone" / "b.pcap", [B] * 5, seed=1)
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (tmp_path / "lamp" / "README.md").write_text("Taken in the kitchen.\n")
    frames, notes = load_folder(tmp_path)
    assert frames.device.tolist() == ["lamp"] * 8 + ["phone"] * 5
    assert any("README.md" in note for note in notes)
    assert any("2 frames" in note for note in notes)


def test_top_level_captures_are_labeled_by_mac(tmp_path):
    write_capture(tmp_path / "all.pcap", [A, B, C, A])
    assert (
        load_folder(tmp_path, {A: "lamp", C: "lamp"})[0].device.tolist()
        == ["lamp", B] + ["lamp"] * 2
    )


@pytest.mark.parametrize(
    ("name", "macs", "chip", "message"),
    [
        ("phone/b.pcap", [B] * 4, "4358", "different receiver kinds"),
        ("phone/b.pcap", [A, B, C], "43455c0", "unclear which is phone"),
        ("b.pcap", [B] * 4, "43455c0", "outside the device directories"),
    ],
)
def test_ambiguous_directories_are_rejected(tmp_path, name, macs, chip, message):
    write_capture(tmp_path / "lamp" / "a.pcap", [A] * 4)
    write_capture(tmp_path / name, macs, seed=1, chip=chip)
    with pytest.raises(InputError, match=message):
        load_folder(tmp_path)


@pytest.mark.parametrize(
    ("lamp_elsewhere", "phone"), [([A] * 6, [B] * 6), ([C] * 4 + [A] * 2, [B] * 4 + [C] * 2)]
)
def test_a_dominant_access_point_is_not_taken_for_the_device(tmp_path, lamp_elsewhere, phone):
    write_capture(tmp_path / "lamp" / "a.pcap", [C] * 4 + [A] * 2)
    write_capture(tmp_path / "lamp" / "b.pcap", lamp_elsewhere, seed=1)
    write_capture(tmp_path / "phone" / "a.pcap", phone, seed=2)
    with pytest.raises(InputError, match=f"a.pcap: {C} sent most.*lamp is {A}"):
        load_folder(tmp_path)
    assert set(load_folder(tmp_path, {A: "lamp"})[0].mac) == {A, B}


def test_devices_that_appear_in_each_others_captures_or_change_address_are_accepted(tmp_path):
    write_capture(tmp_path / "lamp" / "a.pcap", [A] * 4 + [B] * 2)
    write_capture(tmp_path / "phone" / "a.pcap", [B] * 4 + [A] * 2, seed=1)
    write_capture(tmp_path / "phone" / "b.pcap", [C] * 4, seed=2)
    assert load_folder(tmp_path)[0].mac.tolist() == [A] * 4 + [B] * 4 + [C] * 4


def test_train_and_test_are_not_taken_for_devices(tmp_path):
    write_capture(tmp_path / "train" / "lamp" / "a.pcap", [A] * 4)
    write_capture(tmp_path / "test" / "lamp" / "a.pcap", [A] * 4, seed=1)
    with pytest.raises(InputError, match="holds train/ and test/"):
        load_folder(tmp_path)


def test_a_damaged_capture_is_never_skipped(tmp_path):
    write_capture(tmp_path / "lamp" / "a.pcap", [A] * 4)
    (tmp_path / "lamp" / "b.pcap").write_bytes(np.random.default_rng(0).bytes(500))
    with pytest.raises(InputError, match=r"b\.pcap"):
        load_folder(tmp_path)


@pytest.mark.parametrize(
    "text",
    [
        f"{A},lamp\n{B},my phone",
        f"\ufeffMAC;Name\r\n\r\n{A.upper()};lamp\r\n{B.replace(':', '-')}; my phone\r\n",
        f'Our devices\nroom,name,mac\nhall,lamp,{A}\n"a, b",my phone,0200.0000.000b\n,,\n',
        f"#,asset,mac,name\n#1,100200300401,{A},lamp\n# a remark\n#2,,{B},my phone\n#{C},old",
        f"```csv\n{A},lamp\0\n{B},my\xa0phone\n```\n",
        f"lamp\t{A}\nmy phone\t{B}\n",
    ],
)
def test_mac_names_as_people_save_them(tmp_path, text):
    (tmp_path / "names.csv").write_bytes(text.encode())
    assert read_mac_names(tmp_path / "names.csv") == {A: "lamp", B: "my phone"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no MAC address"),
        (f"{A},lamp\n{A},phone", "line 2.*named both"),
        (f"{A},lamp\n02:00:00:00:0b,phone", "line 2: no MAC"),
        (f"02-00-00-00-00-0,lamp\n{B},phone", "line 1: no MAC"),
        (f"name,wired,wireless\nlamp,{A},{B}", "line 2: either"),
        (f"{A},lamp\n{B},Lamp", "line 1.*line 2.*differ only in"),
        (f"{A},lamp,hall", "expected one name"),
    ],
)
def test_bad_mac_names_are_explained(tmp_path, text, message):
    (tmp_path / "names.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_mac_names(tmp_path / "names.csv")
