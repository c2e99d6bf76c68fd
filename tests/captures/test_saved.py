import dataclasses
import io
import json

import numpy as np
import pytest

from csi2q_jax import Capture, InputError, read_capture
from csi2q_jax.captures.formats.saved import HEADER_NAME, serialize_capture
from tests.phy.channels import draw_gaussians


def make_noise_capture(frame_count=52):
    """As a plain array, white noise of this shape would be ambiguous, and then skipped."""
    generator = np.random.default_rng(0)
    return Capture(
        csi=np.complex64(draw_gaussians(generator, frame_count, 2, 52)),
        mac=np.resize(["00:11:22:aa:bb:cc", ""], frame_count),
        time=1.7e9 + generator.random(frame_count),
        format="saved frames",
        receiver="Broadcom 4339",
        measured=np.arange(52) != 5,
        skipped={},
        rssi_dbm=np.float32(np.resize([-40, np.nan], frame_count)),
        snr_db=np.float32(generator.random(frame_count)),
        frequency_mhz=np.full(frame_count, 5180, np.float32),
        bandwidth_mhz=np.full(frame_count, 80, np.float32),
        phy_format=np.full(frame_count, "VHT"),
        receive_chain=np.full(frame_count, "BA"),
        component_order="imaginary_first",
        has_ambiguous_header=True,
    )


@pytest.mark.parametrize("frame_count", [1, 52])
def test_round_trip_restores_every_field(tmp_path, frame_count):
    expected, path = make_noise_capture(frame_count), tmp_path / "frames.npz"
    path.write_bytes(serialize_capture(expected, {"receiver": "overridden", "note": "é\udcff"}))
    actual = read_capture(path)
    for field in dataclasses.fields(Capture):
        np.testing.assert_equal(getattr(actual, field.name), getattr(expected, field.name))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("csi", np.ones((52, 52), np.complex64)),
        ("csi", np.full((52, 1, 52), np.nan, np.complex64)),
        ("csi", np.ones((0, 1, 52), np.complex64)),
        ("time", None),
        ("time", np.full(52, np.inf)),
        ("mac", np.arange(52)),
        ("rssi_dbm", np.zeros(3)),
        ("phy_format", np.full(52, "x" * 100)),
        (HEADER_NAME, np.arange(3)),
        (HEADER_NAME, np.bytes_("[" * 100_000)),
        (HEADER_NAME, {"receiver": "\x1b[2J"}),
        (HEADER_NAME, {"measured": [True]}),
        (HEADER_NAME, {"component_order": "reversed"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_invalid_variable_is_named(tmp_path, key, value):
    variables = dict(np.load(io.BytesIO(serialize_capture(make_noise_capture()))))
    if isinstance(value, dict):
        value = np.bytes_(json.dumps(json.loads(variables[key].item()) | value))
    variables[key] = value
    np.savez(tmp_path / "bad.npz", **{k: v for k, v in variables.items() if v is not None})
    with pytest.raises(InputError, match=f"bad.npz: its variable {key} is missing or"):
        read_capture(tmp_path / "bad.npz")
