"""The SNR estimate, and the rejection of frames that cannot be channel estimates."""

import numpy as np
import pytest

from csi2q_jax import InputError
from csi2q_jax.captures.collector import NO_MAC, NOT_A_CHANNEL, Collector
from csi2q_jax.captures.quality import assess_frames, project_rows
from csi2q_jax.captures.subcarriers import SubcarrierEstimates
from experiments.benchmarks.capture_files import builders as build
from experiments.benchmarks.capture_files.builders import (
    SUBCARRIERS,
    generate_noise,
    generate_rayleigh_channels,
)

pytestmark = pytest.mark.filterwarnings("error")

ALL_MEASURED = np.ones(52, bool)


def collect_frames(csi):
    collector, positions = Collector(), np.arange(len(csi))
    estimates = SubcarrierEstimates(csi.astype(np.complex64), ALL_MEASURED)
    collector.add_frames("test", positions, estimates, np.full(len(csi), NO_MAC), positions)
    if capture := collector.build_capture("test"):
        return capture
    raise collector.make_no_frames_error("source", "test", "")


@pytest.mark.parametrize("snr_db", [0, 10, 20, 30, 40])
@pytest.mark.parametrize("rms_delay", [0.2, 1])
def test_snr_estimate_matches_the_simulated_snr(rms_delay, snr_db):
    estimate = assess_frames(
        generate_rayleigh_channels(1000, rms_delay, snr_db), ALL_MEASURED
    ).snr_db
    assert np.median(estimate) == pytest.approx(snr_db, abs=0.5)
    assert np.std(estimate) < 2.5


@pytest.mark.parametrize("snr_db", [5, 15, 25])
def test_interpolation_does_not_inflate_the_snr(read_bytes, snr_db):
    csi = build.channel(build.INTEL_SUBCARRIERS, 1000, size=35)
    noise = generate_noise(*csi.shape) * np.linalg.norm(csi, axis=2, keepdims=True) / 30**0.5
    capture = read_bytes(build.intel5300_bytes(csi + noise * 10 ** (-snr_db / 20)))
    assert np.median(capture.snr_db) == pytest.approx(snr_db, abs=1)


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_results_do_not_depend_on_scale_or_on_empty_antennas(scale):
    csi = generate_rayleigh_channels(50, 1, snr_db=5)
    quality = assess_frames(
        np.concatenate([0 * csi, csi * np.float32(scale)], axis=1), ALL_MEASURED
    )
    np.testing.assert_allclose(quality.snr_db, assess_frames(csi, ALL_MEASURED).snr_db, atol=0.05)
    assert quality.is_channel.all()


@pytest.mark.parametrize(("snr_db", "min_fraction"), [(-3, 0.75), (0, 0.995), (3, 1)])
def test_weak_frames_are_kept(snr_db, min_fraction):
    assert len(collect_frames(generate_rayleigh_channels(2000, 1, snr_db))) >= 2000 * min_fraction


@pytest.mark.parametrize("antenna_count", [1, 3])
def test_noise_passes_at_the_significance_level(antenna_count):
    quality = assess_frames(
        generate_noise(10_000, antenna_count, 52).astype(np.complex64), ALL_MEASURED
    )
    assert quality.is_channel.mean() < 0.002
    assert not quality.has_high_snr.any()


@pytest.mark.parametrize("noise_count", [1, 20, 190])
def test_noise_frames_are_skipped_and_counted(noise_count):
    csi = generate_rayleigh_channels(200, 1, snr_db=25)
    csi[:noise_count] = generate_noise(noise_count, 1, 52)
    capture = collect_frames(csi)
    assert capture.skipped == {NOT_A_CHANNEL: noise_count}
    assert capture.time.tolist() == list(range(noise_count, 200))


@pytest.mark.parametrize(("noise_count", "expected_count"), [(2, 200), (3, 197)])
def test_nexmon_at_20_mhz_keeps_up_to_one_percent_of_noise_frames(
    read_bytes, noise_count, expected_count
):
    csi = generate_rayleigh_channels(200, 1, snr_db=25)
    csi[:noise_count] = generate_noise(noise_count, 1, 52)
    capture = read_bytes(build.nexmon_bytes(1000 * csi))
    assert len(capture) == expected_count
    assert np.sum(capture.snr_db < 5) == noise_count + expected_count - 200


@pytest.mark.parametrize(
    ("encode", "subcarrier_count"),
    [
        (build.nexmon_bytes, 52),
        (lambda csi: build.nexmon_bytes(csi, bandwidth=80), 52),
        (build.intel5300_bytes, 30),
        (lambda csi: build.intel5300_bytes(csi, bandwidth=40), 30),
        (build.atheros_bytes, 56),
        (build.feitcsi_bytes, 56),
    ],
)
def test_a_file_of_noise_is_an_error(read_bytes, encode, subcarrier_count):
    with pytest.raises(InputError, match=f"{NOT_A_CHANNEL}: 4000.*look like noise"):
        read_bytes(encode(30 * generate_noise(4000, 1, subcarrier_count)))


def test_impulses_are_not_channels():
    with pytest.raises(InputError, match=NOT_A_CHANNEL):
        collect_frames((np.eye(52) + 1e-4 * generate_noise(52, 52))[:, None])


def test_the_error_names_the_likely_cause():
    static_channel = generate_rayleigh_channels(1, 2, snr_db=60) + 0.02 * generate_noise(100, 1, 52)
    with pytest.raises(InputError, match="wrong order"):
        collect_frames(static_channel[..., np.random.default_rng(0).permutation(52)])
    csi = build.channel(SUBCARRIERS, 100)
    with pytest.raises(InputError, match="training sequence"):
        collect_frames(csi * np.sign(generate_noise(52).real))


@pytest.mark.parametrize("row_count", [0, 1, 2, 33, 64, 100])
def test_project_rows_is_a_matrix_product(row_count):
    values, matrix = generate_noise(row_count, 52), generate_noise(52, 16, seed=1)
    np.testing.assert_allclose(project_rows(values, matrix), values @ matrix)
