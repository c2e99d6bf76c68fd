import dataclasses

import numpy as np

from csi2q_jax.captures.capture import METADATA_FILL_VALUES
from csi2q_jax.datasets.frames import concatenate, make_frames


def make_zero_frames(frame_count):
    labels = np.full(frame_count, "lamp")
    return make_frames(np.zeros((frame_count, 1, 52)), labels, labels, "test")


def test_metadata_defaults_to_not_recorded_and_takes_no_memory():
    frames = concatenate([make_zero_frames(5), make_zero_frames(4)])[np.array([0, 8, 3])]
    for name, fill_value in METADATA_FILL_VALUES.items():
        np.testing.assert_array_equal(getattr(frames, name), [fill_value] * 3)
        assert getattr(frames, name).strides == (0,)


def test_metadata_follows_indexing_and_concatenation():
    recorded = dataclasses.replace(
        make_zero_frames(3),
        rssi_dbm=np.float32([-40, np.nan, -60]),
        frequency_mhz=np.float32([2412] * 3),
        phy_format=np.array(["HT", "legacy", "HT"]),
    )
    frames = concatenate([make_zero_frames(1), recorded[:0], recorded])[np.array([3, 0, 2])]
    np.testing.assert_array_equal(frames.rssi_dbm, [-60, np.nan, np.nan])
    np.testing.assert_array_equal(frames.frequency_mhz, [2412, np.nan, 2412])
    assert frames.phy_format.tolist() == ["HT", "", "legacy"]
    assert frames.rssi_dbm.dtype == frames.snr_db.dtype == np.float32
