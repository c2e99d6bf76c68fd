"""Simulated devices at one Nexmon receiver. Locations 8 to 15 are never in the training set."""

import dataclasses

import numpy as np

from csi2q_jax import Capture, Watcher
from csi2q_jax.datasets.simulated import simulated_csi
from experiments.benchmarks.capture_files.builders import write_nexmon
from tests.phy.channels import draw_gaussians

ENROLLED_COUNT, DEVICE_COUNT, LOCATION_COUNT, FRAME_COUNT = 4, 6, 16, 30
TRAIN_LOCATIONS, TEST_LOCATIONS = range(8), range(8, LOCATION_COUNT)


def get_mac(device):
    return f"02:00:00:00:00:{device:02x}"


class Site:
    """The `site` fixture sets `model`, which it trains on `directory / "train"`."""

    def __init__(self, directory):
        sizes = {"devices": DEVICE_COUNT, "places": LOCATION_COUNT, "frames": FRAME_COUNT}
        samples = simulated_csi(0, channel="flat", snr_db=45, **sizes).samples
        samples = 2000 * samples / np.abs(samples).max(-1, keepdims=True)
        self._csi = samples.reshape(DEVICE_COUNT, LOCATION_COUNT, FRAME_COUNT, 1, 52)
        self.directory, self.model_path, self.model = directory, directory / "run/model", None
        self.overrides = {"report": False, "data.path": directory / "train", "train.min_steps": 400}

    def get_csi(self, device, locations=TEST_LOCATIONS):
        return np.concatenate(self._csi[device, list(locations)])

    def write_capture(self, path, device, locations=TEST_LOCATIONS, mac=None):
        write_nexmon(path, self.get_csi(device, locations), mac or get_mac(device))
        return path

    def get_capture(self, device, locations=TEST_LOCATIONS, mac=None):
        mac = get_mac(device) if mac is None else mac
        return make_capture(self.get_csi(device, locations), mac)


def make_capture(csi, mac, interval=0.01, receiver="Broadcom 43455c0"):
    macs, time = np.broadcast_to(mac, len(csi)), interval * np.arange(len(csi))
    return Capture(csi, macs, time, "Nexmon", receiver, np.ones(52, bool), {})


def replace_thresholds(model, threshold):
    """Returns `model` with one acceptance threshold, and with the same alert thresholds."""
    thresholds = np.full_like(model.open_set.thresholds, threshold)
    open_set = model.open_set._replace(thresholds=thresholds, genuine_thresholds=thresholds)
    return dataclasses.replace(model, open_set=open_set)


def watch_captures(model, *captures, **options):
    watcher = Watcher(model, **options)
    return [x for capture in captures for x in watcher.update(capture)] + watcher.finish()


def add_noise(csi, snr_db, seed=0):
    noise = draw_gaussians(np.random.default_rng(seed), *csi.shape)
    noise_power = np.mean(np.abs(csi) ** 2, -1, keepdims=True) * 10 ** (-snr_db / 10)
    return np.complex64(csi + np.sqrt(noise_power / 2) * noise)


def remove_drift_allowance(model):
    state = model.open_set.scorer | {"drift_score": np.float32(-10)}
    return dataclasses.replace(model, open_set=model.open_set._replace(scorer=state))
