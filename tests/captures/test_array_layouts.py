"""Inference of an array's axes, subcarrier order, bandwidth and complex encoding."""

import numpy as np
import pytest

from csi2q_jax import InputError, read_capture
from experiments.benchmarks.capture_files.builders import SUBCARRIERS, channel
from experiments.benchmarks.capture_files.esp32 import build_l_ltf_buffers

CSI = channel(SUBCARRIERS, 20)


def read_array(tmp_path, csi, **variables):
    np.savez(tmp_path / "array.npz", csi=csi, **variables)
    return read_capture(tmp_path / "array.npz")


def mirror_range(inner, outer, excluded=()):
    upper = np.setdiff1d(np.arange(inner, outer + 1), excluded)
    return np.r_[-upper[::-1], upper]


# By column count: the indices, the occupied range, the spacing divisor, the center of the lowest
# subband, and the bandwidth if it must be stated.
LAYOUTS = {
    "48": (mirror_range(1, 26, [7, 21]), (1, 26), 1, 0, None),
    "52": (SUBCARRIERS, (1, 26), 1, 0, None),
    "53": (np.arange(-26, 27), (1, 26), 1, 0, None),
    "56": (mirror_range(1, 28), (1, 28), 1, 0, None),
    "57": (np.arange(-28, 29), (1, 28), 1, 0, None),
    "64": (np.arange(-32, 32), (1, 28), 1, 0, None),
    "108": (mirror_range(2, 58, [11, 25, 53]), (2, 58), 1, -32, None),
    "114": (mirror_range(2, 58), (2, 58), 1, -32, None),
    "117": (np.arange(-58, 59), (2, 58), 1, -32, None),
    "128": (np.arange(-64, 64), (2, 58), 1, -32, None),
    "234": (mirror_range(2, 122, [11, 39, 75, 103]), (2, 122), 1, -96, 80),
    "242": (mirror_range(2, 122), (2, 122), 1, -96, 80),
    "256": (np.arange(-128, 128), (2, 122), 1, -96, 80),
    "242 HE": (mirror_range(2, 122), (2, 122), 4, 0, 20),
    "256 HE": (np.arange(-128, 128), (2, 122), 4, 0, 20),
    "996 HE": (mirror_range(3, 500), (3, 500), 4, -96, None),
}


@pytest.mark.parametrize("is_fft_order", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_standard_subcarrier_counts(tmp_path, name, is_fft_order):
    indices, (inner, outer), spacing, center, bandwidth = LAYOUTS[name]
    csi = channel(indices / spacing, 20, 2) * np.isin(indices, mirror_range(inner, outer))
    csi = np.fft.ifftshift(csi, -1) if is_fft_order else csi
    capture = read_array(tmp_path, csi, **({"bandwidth_mhz": bandwidth} if bandwidth else {}))
    np.testing.assert_allclose(capture.csi, channel(SUBCARRIERS + center, 20, 2), atol=0.1)
    np.testing.assert_array_equal(
        capture.measured, np.isin(SUBCARRIERS + center, indices / spacing)
    )
    if bandwidth:
        with pytest.raises(InputError, match=r"bandwidth_mhz with the value 80 \(VHT\) or 20"):
            read_array(tmp_path, csi)


def test_the_intel_5300s_30_subcarriers(tmp_path):
    capture = read_array(tmp_path, channel(np.r_[-28:0:2, -1:28:2, 28], 20, 3).swapaxes(1, 2))
    np.testing.assert_allclose(capture.csi, channel(SUBCARRIERS, 20, 3), atol=0.1)
    assert capture.measured.sum() == 27


@pytest.mark.parametrize("is_fft_order", [False, True])
def test_narrow_frames_are_read_from_their_subband(tmp_path, is_fft_order):
    rng = np.random.default_rng(0)
    csi = rng.normal(size=(20, 256)) + 1j * rng.normal(size=(20, 256))
    for index, frame in enumerate(CSI):
        csi[index, SUBCARRIERS + (32 if index % 5 else 224)] = frame[0]
    capture = read_array(tmp_path, np.fft.ifftshift(csi, -1) if is_fft_order else csi)
    np.testing.assert_allclose(capture.csi, CSI, rtol=1e-6)


def test_the_channel_selects_the_primary_subband(tmp_path):
    capture = read_array(tmp_path, channel(mirror_range(2, 122)), channel=157, bandwidth_mhz=80)
    np.testing.assert_allclose(capture.csi, channel(SUBCARRIERS + 32), rtol=1e-6)


def test_arbitrary_nulls_and_invalid_pilots_are_not_used(tmp_path):
    rng = np.random.default_rng(0)
    csi = 5000 * (rng.normal(size=(20, 64)) + 1j * rng.normal(size=(20, 64)))
    csi[:, SUBCARRIERS] = CSI[:, 0]
    csi[:, [-21, 7]] *= -1
    capture = read_array(tmp_path, csi)
    np.testing.assert_allclose(capture.csi, CSI, atol=0.1)
    assert SUBCARRIERS[~capture.measured].tolist() == [-21, 7]


def test_stated_subcarriers_override_inference(tmp_path):
    indices = np.random.default_rng(0).permutation(np.r_[-27:28:2])
    capture = read_array(tmp_path, channel(indices, 20), subcarriers=indices)
    np.testing.assert_allclose(capture.csi, CSI, atol=0.1)


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize(("frame_count", "name"), [(52, "52"), (52, "56"), (52, "64"), (64, "52")])
def test_a_frame_count_that_is_a_subcarrier_count(tmp_path, frame_count, name, transpose):
    indices, (inner, outer), *_ = LAYOUTS[name]
    csi = channel(indices, frame_count)[:, 0] * np.isin(indices, mirror_range(inner, outer))
    capture = read_array(tmp_path, csi.T if transpose else csi)
    np.testing.assert_allclose(capture.csi, channel(SUBCARRIERS, frame_count), rtol=1e-6)


def test_52_frames_of_an_unknown_layout_are_not_transposed(tmp_path):
    with pytest.raises(InputError, match="52 frames of 60 subcarriers"):
        read_array(tmp_path, channel(np.arange(60), 52)[:, 0])


def test_axes_without_evidence_need_a_per_frame_variable(tmp_path):
    static = np.tile(channel(mirror_range(1, 28), 1)[0], (52, 1))
    with pytest.raises(InputError, match="which axis holds the frames"):
        read_array(tmp_path, static)
    assert len(read_array(tmp_path, static, time=np.arange(52))) == 52
    assert len(read_array(tmp_path, np.tile(CSI[0], (64, 1)))) == 64


def simulate_static_frames(response, noise_amplitude):
    noise = np.random.default_rng(0).normal(size=(256, 52, 2)) @ [1, 1j]
    return response + noise_amplitude * noise


def test_a_static_fade_at_dc_is_not_taken_for_fft_order(tmp_path):
    csi = simulate_static_frames(1 - 0.9 * np.exp(-2j * np.pi * SUBCARRIERS / 64), 0.05)
    np.testing.assert_allclose(read_array(tmp_path, csi).csi[:, 0], csi, rtol=1e-6)


@pytest.mark.parametrize(
    "csi",
    [
        simulate_static_frames(1 + 0.05j * (SUBCARRIERS / 26) ** 3, 0.05),
        SUBCARRIERS / (SUBCARRIERS - 2j),
    ],
    ids=["step below one frame's noise", "one frame with a DC notch"],
)
def test_fft_order_in_a_flat_channel_is_noticed(tmp_path, csi):
    np.testing.assert_allclose(read_array(tmp_path, csi).csi.squeeze(), csi, rtol=1e-6)
    with pytest.raises(InputError, match="FFT order"):
        read_array(tmp_path, np.fft.ifftshift(csi, -1))


def test_weak_evidence_of_fft_order_is_rejected(tmp_path):
    # The step at the center is about twice the one between the last and first columns.
    csi = np.r_[np.linspace(2, 3.2, 26), np.ones(26)] * 1j
    with pytest.raises(InputError, match="FFT order"):
        read_array(tmp_path, csi)


@pytest.mark.parametrize("convert_phase", [np.array, np.degrees, lambda phase: phase % (2 * np.pi)])
def test_amplitude_and_wrapped_phase_are_converted(tmp_path, convert_phase):
    capture = read_array(tmp_path, np.stack([np.abs(CSI), convert_phase(np.angle(CSI))], -1))
    np.testing.assert_allclose(capture.csi, CSI, rtol=1e-5)


@pytest.mark.parametrize(
    "components",
    [
        (np.abs(CSI), np.unwrap(np.angle(CSI))),
        (np.angle(CSI), np.abs(CSI)),
        (20 * np.log10(np.abs(CSI) / 60), np.angle(CSI)),
    ],
)
def test_other_polar_forms_are_rejected(tmp_path, components):
    with pytest.raises(InputError, match="amplitude and phase"):
        read_array(tmp_path, np.stack(components, -1))


def test_int8_pairs(tmp_path):
    pairs = np.stack([CSI.real, CSI.imag], -1).round().astype(np.int8)
    np.testing.assert_array_equal(read_array(tmp_path, pairs).csi, CSI.round())
    buffers = build_l_ltf_buffers(CSI, first_word_invalid=True).astype(np.int8)
    for array in buffers, buffers[:, 1::2] + 1j * buffers[:, ::2]:
        capture = read_array(tmp_path, array)
        np.testing.assert_allclose(capture.csi, CSI, atol=2)
        assert SUBCARRIERS[~capture.measured].tolist() == [1]
    with pytest.raises(InputError, match="which part comes first"):
        read_array(tmp_path, pairs.reshape(20, 104))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", LAYOUTS)
def test_mutated_values_give_frames_or_an_input_error(tmp_path, name):
    rng, csi = np.random.default_rng(0), channel(LAYOUTS[name][0], 3).astype(np.complex64)
    frame_counts = []
    for trial in range(6):
        mutant = csi.copy()
        mutant[rng.random(csi.shape) < trial / 5] = rng.choice([0, 1, 1e-40, 3e38, -1e20j])
        try:
            capture = read_array(tmp_path, mutant, bandwidth_mhz=LAYOUTS[name][4] or 20)
        except InputError as error:
            assert "array.npz" in str(error)
        else:
            assert np.isfinite(capture.csi).all()
            frame_counts.append(len(capture))
    assert max(frame_counts) == 3


@pytest.mark.parametrize("task", ["home", "drones", "mesh", "lab30", "moved", "campus"])
def test_the_order_of_real_captures(tmp_path, shared_data, task):
    """Broadcom's DC filter leaves a step at the center of CSI that is in ascending order."""
    paths = sorted((shared_data / task / "train").glob("*/*"))
    for path in paths[:: len(paths) // 3]:
        capture = read_capture(path)
        csi = capture.csi[capture.snr_db > 10][:256]
        np.testing.assert_array_equal(read_array(tmp_path, csi).csi, csi)
        try:
            corrected = read_array(tmp_path, np.fft.ifftshift(csi, -1))
        except InputError as error:
            assert "FFT order" in str(error)
        else:
            np.testing.assert_array_equal(corrected.csi, csi)
