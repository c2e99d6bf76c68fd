import dataclasses
from pathlib import Path

import numpy as np
import pytest

from csi2q_jax import InputError, load_config
from csi2q_jax.cross_validation import cross_validate
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.evaluation import groups
from csi2q_jax.evaluation.folds import split_frames

FRAME_COUNT = 20


def make_labels(paths):
    """Returns frames of captures named DEVICE/..., possibly below a directory /data*."""
    devices = [path.split("/")[2 if path.startswith("/") else 0] for path in paths]
    samples = np.ones((FRAME_COUNT * len(paths), 1, 52))
    return make_frames(samples, np.repeat(devices, FRAME_COUNT), np.repeat(paths, FRAME_COUNT), "")


def list_paths(devices="abcdef", rooms=range(4)):
    return [f"{device}/room{room}.pcap" for device in devices for room in rooms]


@pytest.fixture
def plan(tmp_path):
    def run_dry(paths, group_by=r"room(\d+)", changes=None, **options):
        frames = make_labels(paths) if isinstance(paths, list) else paths
        config = load_config("default", changes)
        result = cross_validate(config, tmp_path, group_by, frames=frames, dry_run=True, **options)
        assert not list(tmp_path.iterdir())
        return result.folds, " ".join(result.metrics["notes"])

    return run_dry


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"\d+", ["7", "8"]),
        (r"^(\w+)/", ["monday", "tuesday"]),
        (r"(\w+)/rx(\d)", ["monday-7", "tuesday-8"]),
        (r"(mon)|(tues)", ["mon", "tues"]),
        (r"/data(\d)/", ["1", "2"]),
        ("mon|data", ["mon", ""]),
        ("Küche", ["", "Küche"]),
    ],
)
def test_a_pattern_searches_below_the_device_first(pattern, expected):
    frames = make_labels(["/data1/node3/monday/rx7.pcap", "/data2/node4/tuesday/rx8-Ku\u0308che"])
    roots = [Path("/data1"), Path("/data2")]
    names = groups.match_groups(frames, groups.compile_group_pattern(pattern), roots)
    assert names[::FRAME_COUNT].tolist() == expected


def test_a_pattern_skips_the_device_without_a_known_root():
    frames = make_labels(["/data1/node3/rx7.pcap", "/data1/node4/rx8.pcap"])
    names = groups.match_groups(frames, groups.compile_group_pattern(r"\d"), [])
    assert names[::FRAME_COUNT].tolist() == ["7", "8"]


def test_a_test_fraction_and_a_missing_model_are_refused_before_training(plan):
    with pytest.raises(InputError, match=r"data\.test_fraction has no effect"):
        plan(list_paths(), changes={"data.test_fraction": 0.5})
    with pytest.raises(InputError, match="there is no such model"):
        plan(list_paths(), changes={"train.initial_model": "absent"})


def test_groups_come_from_metadata():
    frames = dataclasses.replace(
        make_labels(list_paths("a", range(3))),
        # The first capture passes midnight, and the last has no calendar time.
        time=np.add.outer([1_715_990_390.0, 1_715_990_500, 5], range(FRAME_COUNT)).ravel(),
        frequency_mhz=np.repeat(np.float32([2412, 5955, np.nan]), FRAME_COUNT),
    )
    days, channels = (groups.read_groups(frames, field) for field in ("day", "channel"))
    assert days.tolist() == np.repeat(["2024-05-17", "2024-05-18", ""], FRAME_COUNT).tolist()
    assert channels[::FRAME_COUNT].tolist() == ["channel 1 (2412 MHz)", "channel 1 (5955 MHz)", ""]


def test_each_group_is_held_out_and_the_unknown_devices_rotate(plan):
    folds, notes = plan(list_paths(rooms=[1, 2, 10, 11]))
    assert [fold.groups for fold in folds] == [["1"], ["2"], ["10"], ["11"]] and not notes
    assert ["".join(fold.unknown) for fold in folds] == ["ad", "be", "cf", "ad"]
    assert all(sorted(fold.enrolled + fold.unknown) == [*"abcdef"] for fold in folds)
    assert len(plan(list_paths(), all_combinations=True)[0]) == 4 * 3
    assert [x.unknown for x in plan(list_paths("abc", range(2)))[0]] == [["a"], ["b"], ["c"]]


def test_many_groups_share_ten_folds(plan):
    folds, _ = plan(list_paths("abc", range(300)))
    assert len(folds) == 10
    assert sorted(int(name) for fold in folds for name in fold.groups) == [*range(300)]
    folds, _ = plan(list_paths(), None, group_by_metadata="capture", fold_count=4)
    assert [len(x.enrolled) for x in folds] == [4] * 4


def test_fixed_or_few_devices_are_not_rotated(plan):
    folds, _ = plan(list_paths(), changes={"data.strangers": "b"})
    assert [fold.unknown for fold in folds] == [["b"]] * 4
    folds, notes = plan(list_paths("ab"))
    assert [fold.enrolled for fold in folds] == [["a", "b"]] * 4 and "not measured" in notes


def test_devices_that_are_absent_from_groups(plan):
    paths = [*list_paths("abc", [1, 2]), *list_paths("ab", [3]), "y/room1", "z/room4"]
    folds, notes = plan(paths, unknown_set_count=0)
    assert [(x.groups, x.unknown) for x in folds] == [(["1"], ["y"]), (["2"], []), (["3"], [])]
    assert "are not tested" in notes and notes.endswith("bandwidth: 4.")
    assert all(fold.unknown for fold in plan(paths)[0])


def test_a_group_in_another_band_is_skipped(plan):
    frames = make_labels(list_paths(rooms=range(3)))
    frequencies = np.where(np.strings.endswith(frames.capture, "2.pcap"), 5180, 2412)
    frames = dataclasses.replace(frames, frequency_mhz=np.float32(frequencies))
    folds, notes = plan(frames)
    assert {fold.groups[0] for fold in folds} == {"0", "1"} and "bandwidth: 2." in notes


def test_a_fold_trains_on_neither_its_groups_nor_its_unknown_devices():
    frames = make_labels([*list_paths("ab", [1, 2]), "a/other"])
    names = np.repeat(["1", "2", "1", "2", ""], FRAME_COUNT)
    training, test, _ = split_frames(frames, names, ["2"], ["a"])
    assert set(training.capture) == {"a/room1.pcap", "a/other"}
    assert set(test.capture) == {"a/room2.pcap", "b/room2.pcap"}


def test_ungrouped_captures_are_trained_on_or_omitted_on_request(plan):
    paths = [*list_paths("ab"), "c/other.pcap"]
    for action, enrolled in (("train", [*"abc"]), ("omit", [*"ab"])):
        folds, notes = plan(paths, ungrouped=action, unknown_set_count=0)
        assert folds[0].enrolled == enrolled and "c/other.pcap" in notes


def test_groups_within_a_capture_are_noted(plan):
    labels = np.arange(FRAME_COUNT * 24) % 2
    assert "span several groups" in plan(list_paths(), labels)[1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_by": "room("}, "not a regular expression"),
        ({"group_by": "hall"}, "no group for captures such as a/room0.pcap"),
        ({"group_by": "room"}, "only the group 'room'"),
        ({"group_by": "room[01]"}, "12 of 24 captures have no group: a/room2.pcap"),
        ({"group_by": "^(.)/"}, "a/room0.pcap is in the group 'a'"),
        ({"group_by": ["1", "2"]}, "one group for each of the 480 frames"),
        ({"group_by": None, "group_by_metadata": "day"}, "The day metadata gives no group"),
        ({"group_by": None, "group_by_metadata": "room"}, "must be one of day"),
        ({"group_by_metadata": "day"}, "exactly one"),
        ({"ungrouped": "skip"}, "error, train or omit"),
        ({"fold_count": 5}, "number of groups, 4, got 5"),
        ({"unknown_set_count": 1}, "--unknown-sets must be"),
        ({"changes": {"data.strangers": "q"}}, "names q"),
        ({"changes": {"openmax.tail": 5}}, "openmax.tail"),
    ],
)
def test_an_invalid_grouping_is_explained(plan, options, message):
    with pytest.raises(InputError, match=message):
        plan(list_paths(), **options)
