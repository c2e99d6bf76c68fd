"""Lower bounds on the default preset's results on real captures of other days and locations."""

import dataclasses

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from csi2q_jax import load_config, load_folder, read_capture, train_and_evaluate
from tests.simulated_site import get_mac, watch_captures


@pytest.mark.parametrize("task", ["moved", "home"])
def test_enrolled_devices_are_recognized_and_unknown_ones_rejected(shared_data, task, tmp_path):
    settings = {"data.path": shared_data / task / "train", "data.test_fraction": 0, "report": False}
    model = train_and_evaluate(load_config("default", settings), tmp_path).model
    windows, captures = [], []
    for path in sorted((shared_data / task / "test").glob("*/*")):
        capture, label = read_capture(path), path.parent.name
        predictions = model.identify(capture, 100)
        predictions = predictions.take(predictions.frames == 100)
        columns = predictions.best_match, predictions.device, predictions.unknown_score
        windows += [(label, *row) for row in zip(*columns, strict=True)]
        is_enrolled = label in model.devices
        claim = label if is_enrolled else model.identify(capture.csi, len(capture)).best_match[0]
        capture = dataclasses.replace(capture, mac=np.full(len(capture), get_mac(0)))
        verdicts = {x.verdict for x in watch_captures(model, capture, macs={get_mac(0): claim})}
        captures.append((is_enrolled, "genuine" in verdicts, "impostor" in verdicts))

    labels, best_matches, devices, unknown_scores = map(np.array, zip(*windows, strict=True))
    is_enrolled = np.isin(labels, model.devices)
    assert np.mean(best_matches == labels, where=is_enrolled) > 0.95
    assert roc_auc_score(~is_enrolled, unknown_scores) > 0.9
    assert np.mean(devices == labels, where=is_enrolled) > 0.55
    assert np.mean(np.isin(devices, model.devices), where=~is_enrolled) < 0.25

    is_enrolled, is_verified, has_alert = np.array(captures).T
    assert is_verified[is_enrolled].mean() > 0.8 and has_alert[is_enrolled].mean() < 0.1
    assert is_verified[~is_enrolled].mean() < 0.25 and has_alert[~is_enrolled].mean() > 0.5


@pytest.mark.parametrize(("task", "device"), [("campus", "ap-6790"), ("lab30", "device15")])
def test_model_of_one_device_rejects_the_others(shared_data, task, device, tmp_path):
    train, test = (load_folder(shared_data / task / split)[0] for split in ("train", "test"))
    config = load_config("default", {"data.test_fraction": 0, "report": False})
    model = train_and_evaluate(config, tmp_path, train[train.device == device]).model
    assert np.mean(model.identify(test[test.device != device].samples, 100).device == device) < 0.2
