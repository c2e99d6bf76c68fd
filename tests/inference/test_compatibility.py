"""Which captures a model accepts: component order, band, bandwidth and channel."""

import csv
import dataclasses
import io
import json
import logging

import numpy as np
import pytest

import csi2q_jax
from csi2q_jax import InputError, Watcher, enrol, read_capture
from csi2q_jax.captures.capture import METADATA_FILL_VALUES, concatenate_captures
from csi2q_jax.cli import main
from csi2q_jax.config.overrides import parse_settings
from csi2q_jax.datasets.check_report import check_directory
from csi2q_jax.datasets.directory import load_directories, load_folder
from csi2q_jax.datasets.frames import concatenate, label_capture
from csi2q_jax.evaluation.metrics import evaluate
from csi2q_jax.inference.card import build_card
from csi2q_jax.inference.compatibility import CompatibilityFilter
from csi2q_jax.inference.conditions import summarize_conditions
from csi2q_jax.phy.ofdm import SUBCARRIERS
from csi2q_jax.training.data import load_task
from csi2q_jax.training.data_identity import compute_data_identity
from csi2q_jax.training.workdir import serialize_settings
from experiments.benchmarks.capture_files.builders import write_nexmon

DEVICE_COUNT, LOCATION_COUNT, FRAME_COUNT = 3, 6, 40
SETTINGS = {
    "report": False,
    "data.test_fraction": 0.0,
    "model.residual_width": 32,
    "model.embedding": 16,
    "train.epochs": 1,
    "train.min_steps": 150,
}


def get_mac(device):
    return f"00:11:22:33:44:{device:02x}"


def generate_csi(device, location, frame_count=FRAME_COUNT):
    """A channel too short for the reader to see its order, behind a filter with a cubic phase."""
    position = SUBCARRIERS / 26
    fingerprint = 1 + 0.01 * np.random.default_rng(device).normal(size=104).view(complex)
    generator = np.random.default_rng([device, location])
    second_path = 0.1 * generator.normal(size=2).view(complex) * np.exp(-1j * position)
    response = fingerprint * (1 + second_path) * np.exp(0.8j * position**3)
    phases = np.exp(2j * np.pi * generator.random((frame_count, 1)))
    noise = 0.003 * generator.normal(size=(frame_count, 104)).view(complex)
    return phases * response[None] + noise


def generate_symmetric_csi():
    """A real response equals its conjugate, so it has no evidence for either order."""
    noise = 0.003 * np.random.default_rng(0).normal(size=(FRAME_COUNT, 104)).view(complex)
    return (1 + 0.2 * SUBCARRIERS[None] / 26) * np.exp(0.4j) + noise


def exchange_components(csi):
    return csi.imag + 1j * csi.real


def write_capture(path, csi, device=0, firmware="current"):
    """`firmware` is "current", or the order that firmware with the original header stores."""
    stored = exchange_components(csi) if firmware == "imaginary_first" else csi
    header = "current" if firmware == "current" else "original"
    return write_nexmon(path, stored, get_mac(device), header=header)


def write_directory(root, firmware="current", locations=range(LOCATION_COUNT)):
    for device in range(DEVICE_COUNT):
        for location in locations:
            path = root / f"device{device}" / f"{location}.pcap"
            write_capture(path, generate_csi(device, location), device, firmware)
    return root


def slice_capture(capture, start, stop):
    names = ("csi", "mac", "time", *METADATA_FILL_VALUES)
    return dataclasses.replace(capture, **{x: getattr(capture, x)[start:stop] for x in names})


def replace_metadata(capture, rows=slice(None), **values):
    columns = {name: getattr(capture, name).copy() for name in values}
    for name, value in values.items():
        columns[name][rows] = value
    return dataclasses.replace(capture, **columns)


def replace_card(model, **fields):
    return dataclasses.replace(model, card=dataclasses.replace(model.card, **fields))


def label_frames(capture, device="device0", name="capture"):
    return label_capture(capture, np.full(len(capture), device), name)


def watch_capture(model, capture, part_length):
    # The default threshold rejects device0, whose score is far above those of the other two.
    watcher = Watcher(csi2q_jax.calibrate(model, false_rejection_rate=0.01), every=1)
    parts = (
        slice_capture(capture, i, i + part_length) for i in range(0, len(capture), part_length)
    )
    verdicts = [verdict for part in parts for verdict in watcher.update(part)]
    return [(verdict.verdict, verdict.frames) for verdict in verdicts + watcher.finish()]


def assert_same_predictions(actual, expected):
    assert actual.device.tolist() == expected.device.tolist()
    np.testing.assert_allclose(actual.probabilities, expected.probabilities, atol=1e-3)


@pytest.fixture(scope="module")
def training_directory(tmp_path_factory):
    return write_directory(tmp_path_factory.mktemp("train"))


@pytest.fixture(scope="module")
def model_path(training_directory, tmp_path_factory):
    config = csi2q_jax.load_config("fast", SETTINGS | {"data.path": training_directory})
    return csi2q_jax.train_and_evaluate(config, tmp_path_factory.mktemp("run")).workdir / "model"


@pytest.fixture(scope="module")
def model(model_path):
    return csi2q_jax.Fingerprinter.load(model_path)


@pytest.fixture
def capture(tmp_path):
    return read_capture(write_capture(tmp_path / "current.pcap", generate_csi(0, 9, 200)))


@pytest.fixture
def run_command(capsys):
    def run(*arguments, expected_status=0):
        status = main([str(argument) for argument in arguments])
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output

    return run


@pytest.mark.parametrize("firmware", ["real_first", "imaginary_first"])
def test_model_covariance_decides_unknown_capture(model, capture, tmp_path, firmware):
    old = read_capture(write_capture(tmp_path / "old.pcap", generate_csi(0, 9, 200), 0, firmware))
    assert old.component_order == "unknown"
    expected = model.identify(capture)
    assert np.mean(expected.best_match == "device0") > 0.9
    for source in old, old.csi, dataclasses.replace(old, receiver="array"):
        assert_same_predictions(model.identify(source), expected)
    assert evaluate(model, label_frames(old)) == evaluate(model, label_frames(capture))
    for part_length in 3, 200:
        assert watch_capture(model, old, part_length) == watch_capture(model, capture, 200)


@pytest.mark.parametrize("firmware", ["real_first", "imaginary_first"])
def test_card_of_unknown_order_gets_current_captures_in_its_order(capture, tmp_path, firmware):
    frames, notes = load_folder(write_directory(tmp_path / "old", firmware))
    assert any("data.component_order" in note for note in notes)
    card = build_card(frames, "all", {})
    assert card.component_order == "unknown"
    ((checked, _),) = CompatibilityFilter(card, "name").iter_parts([capture])
    expected = exchange_components(capture.csi) if firmware == "imaginary_first" else capture.csi
    np.testing.assert_array_equal(checked.csi, expected)


def test_capture_without_evidence_is_refused_until_order_is_stated(
    model_path, run_command, tmp_path
):
    path = tmp_path / "test" / "device0" / "capture.pcap"
    expected = run_command(
        "identify", model_path, write_capture(path, generate_symmetric_csi())
    ).out
    write_capture(path, generate_symmetric_csi(), firmware="imaginary_first")
    commands = {
        "identify": [path],
        "watch": [path],
        "evaluate": [tmp_path / "test"],
        "enroll": [path, "--name", "new", "--mac", get_mac(0), "--output", tmp_path / "new"],
    }
    for name, arguments in commands.items():
        refusal = run_command(name, model_path, *arguments, expected_status=2)
        assert refusal.out == ""
        assert str(path) in refusal.err and "--component-order" in refusal.err
        output = run_command(name, model_path, *arguments, "--component-order", "imaginary_first")
        assert name != "identify" or output.out == expected


def test_model_of_unknown_order_needs_statement_only_for_other_firmware(model, tmp_path, caplog):
    unknown_model = replace_card(model, component_order="unknown")
    current, old = (
        read_capture(write_capture(tmp_path / firmware, generate_symmetric_csi(), 0, firmware))
        for firmware in ("current", "real_first")
    )
    assert_same_predictions(unknown_model.identify(old), model.identify(current))
    assert "same firmware" in caplog.text
    with pytest.raises(InputError, match="the model's training captures"):
        unknown_model.identify(current)
    exchanged = dataclasses.replace(current, csi=exchange_components(current.csi))
    assert_same_predictions(
        unknown_model.identify(current, component_order="imaginary_first"),
        model.identify(exchanged),
    )


def test_format_1_model_without_covariance_reads_captures_as_stored(model, capture, caplog):
    fields = {"component_order": "unknown", "is_order_corrected": False, "packed_precision": []}
    corrected = dataclasses.replace(
        capture, csi=exchange_components(capture.csi), component_order="imaginary_first"
    )
    for source in capture, corrected:
        predictions = replace_card(model, **fields).identify(source)
        assert_same_predictions(predictions, model.identify(capture))
    assert "--component-order" in caplog.text


def test_filter_decides_again_when_firmware_changes(model, capture):
    old = dataclasses.replace(
        capture, csi=exchange_components(capture.csi), component_order="unknown"
    )
    parts = CompatibilityFilter(model.card, "name").iter_parts([capture, old, capture])
    checked = concatenate_captures(part.capture for part in parts)
    np.testing.assert_array_equal(checked.csi, np.tile(capture.csi, (3, 1, 1)))


def test_array_that_joins_both_orders_is_decided_by_transmitter(model, capture):
    array = dataclasses.replace(capture, receiver="array")
    exchanged = dataclasses.replace(array, csi=exchange_components(array.csi))
    joined = concatenate_captures([replace_metadata(exchanged, mac=get_mac(1)), array])
    ((checked, _),) = CompatibilityFilter(model.card, "name").iter_parts([joined])
    np.testing.assert_array_equal(checked.csi, np.tile(capture.csi, (2, 1, 1)))


def test_data_set_decides_unknown_captures_from_determined_ones(training_directory, tmp_path):
    old = write_directory(tmp_path / "old", "imaginary_first", [7, 8])
    expected, _ = load_folder(write_directory(tmp_path / "current", "current", [7, 8]))
    (_, test), _ = load_directories([training_directory, old])
    np.testing.assert_array_equal(test.samples, expected.samples)
    stated, _ = load_folder(old, component_order="imaginary_first")
    np.testing.assert_array_equal(stated.samples, expected.samples)

    training, separate = load_folder(training_directory)[0], load_folder(old)[0]
    config = csi2q_jax.load_config("fast", SETTINGS)
    np.testing.assert_array_equal(load_task(config, training, separate).test.samples, test.samples)
    with pytest.raises(InputError, match="known and unknown component order"):
        load_task(config, concatenate([training, separate]))


def test_data_set_with_undecidable_capture_needs_stated_order(tmp_path):
    path = tmp_path / "device3" / "old.pcap"
    write_directory(tmp_path)
    write_capture(path, generate_symmetric_csi(), 3, "real_first")
    (problem,) = [x for x in check_directory(tmp_path).problems if x.severity == "error"]
    assert str(path) in problem.message and "--component-order" in problem.message
    settings = SETTINGS | {"data.path": tmp_path}
    with pytest.raises(InputError, match=r"data\.component_order"):
        load_task(csi2q_jax.load_config("fast", settings))
    config = csi2q_jax.load_config("fast", settings | {"data.component_order": "real_first"})
    assert len(load_task(config).enrolled.names) == 4


def test_enrollment_does_not_depend_on_firmware(model, tmp_path):
    def enroll_device(firmware):
        paths = [
            write_capture(tmp_path / f"{firmware}{x}", generate_csi(5, x), 5, firmware)
            for x in (0, 1)
        ]
        return enrol(model, "new", [*map(read_capture, paths)]).model

    csi = generate_csi(5, 2)
    expected = enroll_device("current").identify(csi)
    assert np.mean(expected.best_match == "new") > 0.9
    assert_same_predictions(enroll_device("imaginary_first").identify(csi), expected)


def test_format_1_run_resumes_on_uncorrected_samples(training_directory, tmp_path):
    stored, _ = load_folder(training_directory)
    corrected = dataclasses.replace(
        stored,
        samples=exchange_components(stored.samples),
        component_orders=dict.fromkeys(stored.capture, "imaginary_first"),
    )
    config = csi2q_jax.load_config("fast", SETTINGS)
    record = compute_data_identity(load_task(config, stored)) | {
        "run_format_version": 1,
        "settings": serialize_settings(parse_settings(config)),
    }
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "config.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="the earlier release read differently"):
        csi2q_jax.train_and_evaluate(config, tmp_path, corrected[1:])
    resumed = csi2q_jax.train_and_evaluate(config, tmp_path, corrected).model
    assert resumed.card.component_order == "unknown"
    assert evaluate(resumed, corrected)["accuracy"] > 0.9


def test_campus_predictions_do_not_depend_on_firmware(shared_data, tmp_path):
    format_1_model = csi2q_jax.Fingerprinter.load(shared_data / "format-1" / "campus-default.zip")
    new_card = build_card(load_folder(shared_data / "campus" / "train")[0], "all", {})
    assert new_card.component_order == "real_first"
    for path in sorted(shared_data.glob("campus/test/*/*"))[::4]:
        original = read_capture(path)
        unknown = dataclasses.replace(
            original, csi=exchange_components(original.csi), component_order="unknown"
        )
        rewritten = dataclasses.replace(original, component_order="real_first")
        array = dataclasses.replace(rewritten, receiver="array")
        for card, expected in (new_card, original.csi), (format_1_model.card, unknown.csi):
            for source in original, unknown, rewritten, array:
                ((checked, _),) = CompatibilityFilter(card, path.name).iter_parts([source])
                np.testing.assert_array_equal(checked.csi, expected)


def test_inspect_shows_training_conditions(model, model_path, training_directory, run_command):
    low, high = np.percentile(load_folder(training_directory)[0].snr_db, [1, 99])
    assert model.card.conditions == {
        "bands": ["5 GHz"],
        "frequencies_mhz": [5180],
        "bandwidths_mhz": [20],
        "snr_range_db": pytest.approx([low, high], abs=0.06),
    }
    lines = [" ".join(x.split()) for x in run_command("inspect", model_path).out.splitlines()]
    assert {"Bands 5 GHz", "Channels 36", "Bandwidth 20 MHz", "PHY not recorded"} <= set(lines)


def test_conditions_count_values_per_device(capture):
    stray = label_frames(replace_metadata(capture, slice(2), bandwidth_mhz=80))
    rare_device = label_frames(replace_metadata(capture, bandwidth_mhz=40), "rare")[:3]
    assert summarize_conditions(concatenate([stray, rare_device]))["bandwidths_mhz"] == [20, 40]
    unrecorded = label_frames(replace_metadata(capture, frequency_mhz=np.nan), "other")
    assert "bands" not in summarize_conditions(concatenate([stray, unrecorded]))


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [({"frequency_mhz": 2412}, r"2\.4 GHz band.*5 GHz"), ({"bandwidth_mhz": 40}, "40 MHz.*20 MHz")],
)
def test_other_band_or_bandwidth_is_refused(model, capture, training_directory, metadata, cause):
    other = replace_metadata(capture, **metadata)
    test = concatenate(
        [label_frames(slice_capture(capture, 0, 9)), label_frames(other, name="b")[9:]]
    )
    config = csi2q_jax.load_config("fast", SETTINGS)
    for call in (
        lambda: model.identify(other),
        lambda: evaluate(model, test),
        lambda: enrol(model, "device0", [other]),
        lambda: watch_capture(model, other, 7),
        lambda: load_task(config, load_folder(training_directory)[0], test),
    ):
        with pytest.raises(InputError, match=cause):
            call()
    expected = model.identify(capture)
    assert_same_predictions(model.identify(other, any_receiver=True), expected)
    assert_same_predictions(replace_card(model, conditions={}).identify(other), expected)
    unrecorded = replace_metadata(capture, **dict.fromkeys(metadata, np.nan))
    assert_same_predictions(model.identify(unrecorded), expected)


def test_other_channel_is_accepted_with_one_warning(model, capture, caplog):
    other = replace_metadata(capture, frequency_mhz=5200)
    with caplog.at_level(logging.WARNING):
        assert watch_capture(model, other, 50) == watch_capture(model, capture, 50)
    assert caplog.text.count("channel 40 is not among the model's (36)") == 1


def test_stray_frames_are_unusable(model, capture):
    stray_rows = [0, 1, 2, 77, 199]
    mixed = replace_metadata(capture, stray_rows, bandwidth_mhz=80)
    expected = model.identify(capture).device
    expected[stray_rows] = "unusable"
    parts = [slice_capture(mixed, 0, 2), slice_capture(mixed, 2, 200)]
    devices = np.concatenate([x.device for x in model.identify_parts(parts, "name")])
    assert devices.tolist() == model.identify(mixed).device.tolist() == expected.tolist()
    assert evaluate(model, label_frames(mixed))["frames_dropped"] == len(stray_rows)
    verdicts = watch_capture(model, mixed, 200)
    assert verdicts[-1] == ("genuine", len(capture) - len(stray_rows))
    assert watch_capture(model, mixed, 1) == verdicts


def test_watch_never_calls_unsupported_frames_genuine(model, capture):
    spoofed = replace_metadata(capture, slice(100, None), bandwidth_mhz=40)
    spoofed = dataclasses.replace(spoofed, time=np.arange(200.0))
    verdicts = watch_capture(model, spoofed, 200)
    assert ("genuine", 100) in verdicts
    assert {verdict for verdict, frame_count in verdicts if frame_count > 100} == {"unknown"}
    assert watch_capture(model, spoofed, 13) == verdicts


@pytest.mark.parametrize("part_length", [90, 1400])
def test_endless_unsupported_stream_is_refused_but_a_burst_is_not(model, capture, part_length):
    stream = replace_metadata(concatenate_captures([capture] * 7), slice(1200), bandwidth_mhz=80)

    def count_frames(frame_interval):
        timed = dataclasses.replace(stream, time=frame_interval * np.arange(len(stream)))
        parts = (slice_capture(timed, i, i + part_length) for i in range(0, 1400, part_length))
        return sum(
            len(x.capture) for x in CompatibilityFilter(model.card, "name").iter_parts(parts)
        )

    assert count_frames(0.001) == 1400
    with pytest.raises(InputError, match="80 MHz"):
        count_frames(0.1)


def test_enrollment_adds_channels_but_no_band(model, tmp_path):
    def enroll_device(frequency_mhz):
        paths = [write_capture(tmp_path / str(x), generate_csi(5, x), 5) for x in (0, 1)]
        captures = [replace_metadata(read_capture(x), frequency_mhz=frequency_mhz) for x in paths]
        return enrol(model, "new", captures, any_receiver=True).model.card.conditions

    assert enroll_device(5200)["frequencies_mhz"] == [5180, 5200]
    assert enroll_device(2412) == model.card.conditions


def test_identify_reads_directories_but_not_its_output(model_path, run_command, tmp_path):
    names = ["a/nested/1.pcap", "a/z.pcap", "b.pcap"]
    paths = [write_capture(tmp_path / name, generate_csi(0, 9)) for name in names]
    (tmp_path / "a" / "notes.txt").write_text("Recorded on Monday.\n")
    expected = run_command("identify", model_path, *paths).out
    files = dict.fromkeys(row["file"] for row in csv.DictReader(io.StringIO(expected)))
    assert list(files) == [*map(str, paths)]
    # With this suffix, reading the earlier output would be an error.
    output_path = tmp_path / "predictions.dat"
    for _ in range(2):
        notes = run_command("identify", model_path, tmp_path, "--output", output_path).err
        assert notes == f"Skipped {tmp_path / 'a' / 'notes.txt'}, which is not a capture.\n"
        assert output_path.read_text() == expected


def test_identify_reports_empty_directory_and_corrupt_capture(model_path, run_command, tmp_path):
    error = run_command("identify", model_path, tmp_path, expected_status=2).err
    assert "holds no captures" in error
    (tmp_path / "corrupt.pcap").write_text("not a capture")
    assert "corrupt.pcap" in run_command("identify", model_path, tmp_path, expected_status=2).err


@pytest.mark.parametrize("content", ["\nnotes\n", " \r\nnotes\n", "\n"])
def test_identify_keeps_unrelated_output_file(model_path, run_command, tmp_path, content):
    capture_path = write_capture(tmp_path / "capture.pcap", generate_csi(0, 9))
    (output_path := tmp_path / "notes.csv").write_bytes(content.encode())
    run_command("identify", model_path, capture_path, "--output", output_path, expected_status=2)
    assert output_path.read_bytes() == content.encode()
