"""Released import paths, argument names and attributes. Additions are allowed."""

import inspect
import pkgutil

import jax
import numpy as np
import pytest

import csi2q_jax
from csi2q_jax.datasets.simulated import simulated_csi, simulated_iq
from csi2q_jax.evaluation.sensitivity import labelled_csi, loss, sensitivity, transform_params
from csi2q_jax.training.data import load_task
from experiments.framework import spread

TOP_LEVEL_NAMES = {
    *("Capture", "Fingerprinter", "Identification", "InputError", "TransformParams", "Watcher"),
    *("enrol", "evaluate", "load_config", "load_folder", "read_capture", "remove_device"),
    *("synthesize_preamble", "train_and_evaluate", "train_together", "transform"),
}
# The docs name these without showing a call.
IMPORT_PATHS = [
    *(f"csi2q_jax:{name}" for name in sorted(TOP_LEVEL_NAMES)),
    "csi2q_jax.captures:StreamDecoder",
    "csi2q_jax.datasets.builders",
    "csi2q_jax.datasets.builders.authors",
    "csi2q_jax.datasets.builders.public",
    "csi2q_jax.datasets.builders.simulated",
    "csi2q_jax.datasets.builders.wisig",
    "csi2q_jax.models.network:forward",
    "csi2q_jax.phy.simulator:receive",
    "csi2q_jax.phy.transform:transform",
    "csi2q_jax.phy.transmitter:transmit",
]
TRANSFORM_PARAMETERS = """
    unwrapping jitter jitter_softness division synthesis tone_weights stf_weight ltf_weight window
    derotation clipping
"""
SIMULATOR_KEYWORDS = "devices places frames channel snr_db"
RECEIVER_KEYWORDS = "antennas estimator backoff"
# Each row is a call: the import path, the positional argument count, and the keyword arguments.
# The count includes `self` for a method.
DOCUMENTED_CALLS = [
    ("csi2q_jax:Fingerprinter.load", 1, ""),
    ("csi2q_jax:Fingerprinter.save", 2, ""),
    ("csi2q_jax:Fingerprinter.identify", 2, ""),
    ("csi2q_jax:Fingerprinter.identify", 2, "window"),
    ("csi2q_jax:TransformParams", 0, ""),
    ("csi2q_jax:TransformParams", 0, TRANSFORM_PARAMETERS),
    ("csi2q_jax:Watcher", 1, ""),
    ("csi2q_jax:Watcher.update", 2, ""),
    ("csi2q_jax:Watcher.finish", 1, ""),
    ("csi2q_jax:enrol", 3, ""),
    ("csi2q_jax:evaluate", 2, ""),
    ("csi2q_jax:load_config", 2, ""),
    ("csi2q_jax:load_folder", 1, ""),
    ("csi2q_jax:read_capture", 1, ""),
    ("csi2q_jax:remove_device", 2, ""),
    ("csi2q_jax:train_and_evaluate", 2, ""),
    ("csi2q_jax:train_together", 2, ""),
    ("csi2q_jax:train_together", 0, "configs workdirs"),
    ("csi2q_jax:transform", 1, ""),
    ("csi2q_jax:transform", 0, "csi"),
    ("csi2q_jax.captures:iter_capture", 1, ""),
    ("csi2q_jax.datasets.iq_folder:estimate_csi_frames", 2, ""),
    ("csi2q_jax.datasets.iq_folder:load_iq_folder", 1, "sample_rate equalise"),
    ("csi2q_jax.datasets.published:load_dataset", 1, ""),
    ("csi2q_jax.datasets.simulated:simulated_csi", 1, SIMULATOR_KEYWORDS),
    ("csi2q_jax.datasets.simulated:simulated_csi", 1, f"{SIMULATOR_KEYWORDS} {RECEIVER_KEYWORDS}"),
    ("csi2q_jax.datasets.simulated:simulated_iq", 1, f"{SIMULATOR_KEYWORDS} population"),
    ("csi2q_jax.datasets.simulated:simulated_hardware", 2, ""),
    ("csi2q_jax.datasets.simulated:simulated_hardware", 0, "seed devices"),
    ("csi2q_jax.phy.channel:draw_responses", 2, ""),
    ("csi2q_jax.phy.channel:draw_responses", 0, "key count"),
    ("csi2q_jax.training.settings:default_config", 0, ""),
    ("csi2q_jax.watching.sources:listen", 1, ""),
    ("experiments.framework:Context.compare", 2, ""),
    ("experiments.framework:Findings", 2, ""),
    ("experiments.framework:Table", 4, ""),
    ("experiments.framework:experiment", 1, ""),
]
MAC_ADDRESS = "00:16:ea:12:34:56"


@pytest.fixture(scope="module")
def capture_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("captures") / "radio-000" / "office.npz"
    path.parent.mkdir()
    csi = simulated_csi(0, devices=4, places=8, frames=20).samples[:20]
    np.savez(path, csi=csi, mac=[MAC_ADDRESS], time=0.01 * np.arange(len(csi)))
    return path


def test_package_exports_released_names():
    assert set(csi2q_jax.__all__) >= TOP_LEVEL_NAMES


@pytest.mark.parametrize("import_path", IMPORT_PATHS)
def test_import_path_resolves(import_path):
    resolved = pkgutil.resolve_name(import_path)
    assert callable(resolved) if ":" in import_path else inspect.ismodule(resolved)


@pytest.mark.parametrize(("import_path", "positional_count", "keywords"), DOCUMENTED_CALLS)
def test_signature_accepts_documented_call(import_path, positional_count, keywords):
    signature = inspect.signature(pkgutil.resolve_name(import_path))
    bound = signature.bind(*range(positional_count), **dict.fromkeys(keywords.split()))
    assert bound.arguments.keys() >= set(keywords.split())


def test_capture_has_released_attributes(capture_path):
    capture = csi2q_jax.read_capture(capture_path)
    assert (capture.csi.shape, capture.csi.dtype) == ((20, 1, 52), np.complex64)
    assert capture.mac.tolist() == [MAC_ADDRESS] * 20
    np.testing.assert_allclose(capture.time, 0.01 * np.arange(20))
    assert capture.measured.tolist() == [True] * 52
    assert not capture.skipped


def test_input_error_names_the_file(tmp_path):
    with pytest.raises(csi2q_jax.InputError, match=r"missing\.pcap"):
        csi2q_jax.read_capture(tmp_path / "missing.pcap")


def test_simulated_frames_have_released_shapes():
    assert simulated_csi(0, devices=4, places=8, frames=20).samples.shape == (640, 1, 52)
    assert simulated_iq(0, devices=4, places=2, frames=20).samples.shape == (160, 1, 320)


def test_transform_returns_preamble_and_usable_flag(capture_path):
    preamble, usable = csi2q_jax.transform(csi2q_jax.read_capture(capture_path).csi)
    assert (preamble.shape, usable.shape, usable.dtype) == ((20, 1, 320), (20, 1), bool)


def test_predictions_have_released_attributes(tiny_run, capture_path):
    model = csi2q_jax.Fingerprinter.load(tiny_run.workdir / "model")
    capture = csi2q_jax.read_capture(capture_path)
    for predictions, row_count in (
        (model.identify(capture, window=10), 2),
        (model.identify(capture.csi), 20),
    ):
        columns = predictions.device, predictions.best_match, predictions.unknown_score
        assert [len(column) for column in columns] == [row_count] * 3


def test_evaluate_accepts_the_frames_of_load_folder(tiny_run, capture_path):
    frames, _ = csi2q_jax.load_folder(capture_path.parents[1])
    best_match = tiny_run.model.identify(frames.samples).best_match
    accuracy = csi2q_jax.evaluate(tiny_run.model, frames)["accuracy"]
    assert accuracy == pytest.approx(np.mean(best_match == "radio-000"))


def test_watcher_events_have_released_attributes(tiny_run, capture_path):
    watcher = csi2q_jax.Watcher(tiny_run.model)
    *_, event = [*watcher.update(csi2q_jax.read_capture(capture_path)), *watcher.finish()]
    assert (event.mac, event.verdict) == (MAC_ADDRESS, "unknown")
    assert np.isfinite(event.score)


def test_sensitivity_functions_have_released_interfaces(tiny_run, tiny_settings):
    model, params = tiny_run.model, transform_params(tiny_run.model)
    csi, labels = labelled_csi(
        model, load_task(csi2q_jax.load_config("default", tiny_settings)).test
    )
    compute_gradients = jax.jit(jax.grad(loss, (1, 2)), static_argnums=0)
    parameter_gradients, csi_gradient = compute_gradients.eval_shape(
        model, params._replace(division=0.5), csi, labels
    )
    assert (parameter_gradients.division.shape, csi_gradient.shape) == ((), csi.shape)
    magnitudes = sensitivity(model, csi, labels).params
    assert magnitudes.tone_weights.shape == (52,)
    assert magnitudes.division > 0 and magnitudes.window > 0


def test_spread_accepts_runs_and_a_metric_name(tiny_run):
    assert spread([tiny_run], "accuracy") != spread([tiny_run], "frames")
