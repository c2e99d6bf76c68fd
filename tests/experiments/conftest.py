import numpy as np
import pytest

from csi2q_jax.datasets.simulated import simulated_csi

# "visitor" is an unknown device, which appears only in the test set.
DEVICE_NAMES = ["=door", "<b>lamp", "visitor", "灯 $x$"]


@pytest.fixture(scope="session")
def data_directory(tmp_path_factory):
    """Captures of four devices, with three locations for training and two for testing."""
    root = tmp_path_factory.mktemp("data") / "my radios"
    frames = simulated_csi(0, devices=4, places=5, frames=40, channel="B-los")
    for device, captures in zip(DEVICE_NAMES, frames.samples.reshape(4, 5, 40, 1, 52), strict=True):
        for location, csi in enumerate(captures):
            if device != "visitor" or location >= 3:
                directory = root / ("train" if location < 3 else "test") / device
                directory.mkdir(parents=True, exist_ok=True)
                np.save(directory / f"location{location}.npy", csi)
    return root
