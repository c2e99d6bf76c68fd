"""Inference of the order of real and imaginary parts in Nexmon's original packet format."""

from dataclasses import replace

import numpy as np
import pytest

from csi2q_jax import InputError, read_capture
from csi2q_jax.captures import StreamDecoder, resolve_component_order
from csi2q_jax.captures.component_order import (
    apply_component_order,
    compute_order_evidence,
    decide_component_order,
    swap_components,
)
from experiments.benchmarks.capture_files import builders as build
from experiments.benchmarks.capture_files.builders import (
    SUBCARRIERS,
    generate_noise,
    generate_rayleigh_channels,
)

# A first-order high-pass filter, like the one that removes DC in a 20 MHz Broadcom receiver.
DC_FILTER = 1j * SUBCARRIERS / (1j * SUBCARRIERS + 1.2)
CAUSAL_CSI = (1000 * generate_rayleigh_channels(40, 1, snr_db=30) * DC_FILTER).round()
SYMMETRIC_CSI = build.channel(SUBCARRIERS, 40, size=1000).round()


def encode_original(csi, order="real_first"):
    stored = csi.imag + 1j * csi.real if order == "imaginary_first" else csi
    return build.nexmon_bytes(stored, header="original")


@pytest.mark.parametrize("order", ["real_first", "imaginary_first"])
@pytest.mark.parametrize("chunk_size", [97, 332, 5000, 100_000])
@pytest.mark.parametrize("symmetric_count", [0, 4, 14])
def test_the_decision_is_independent_of_the_chunk_size(order, chunk_size, symmetric_count):
    csi = np.concatenate([SYMMETRIC_CSI[:symmetric_count], CAUSAL_CSI])
    content, decoder = encode_original(csi, order), StreamDecoder("source")
    parts = [decoder.feed(content[i : i + chunk_size]) for i in range(0, len(content), chunk_size)]
    parts = [part for part in [*parts, decoder.finish()] if part is not None]
    assert {part.component_order for part in parts} == {"unknown" if symmetric_count > 4 else order}
    corrected = [apply_component_order(part, order).csi for part in parts]
    np.testing.assert_array_equal(np.concatenate(corrected), csi)


@pytest.mark.parametrize(
    "options", [{}, {"header": "plus"}, {"header": "original", "chip": "4366c0"}]
)
def test_an_unambiguous_header_overrides_the_evidence(read_bytes, options):
    capture = read_bytes(build.nexmon_bytes(swap_components(CAUSAL_CSI), **options))
    assert (capture.component_order, capture.has_ambiguous_header) == ("real_first", False)


def test_one_file_never_mixes_firmware_versions(read_bytes):
    capture = read_bytes(encode_original(SYMMETRIC_CSI) + build.nexmon_bytes(SYMMETRIC_CSI)[24:])
    assert (len(capture), capture.skipped) == (40, {"from a second firmware version": 40})


def test_evidence_is_additive_and_antisymmetric():
    csi = np.concatenate([CAUSAL_CSI, SYMMETRIC_CSI]).astype(np.complex64)
    real, imaginary, neither = evidence = compute_order_evidence(csi)
    np.testing.assert_array_equal(
        evidence, compute_order_evidence(csi[:7]) + compute_order_evidence(csi[7:])
    )
    assert compute_order_evidence(swap_components(csi)).tolist() == [imaginary, real, neither]
    assert real > 20 and imaginary == 0


@pytest.mark.parametrize("rms_delay", [0.3, 1, 2])
@pytest.mark.parametrize("cyclic_shift", [0, 4])
@pytest.mark.parametrize("snr_db", [10, 25, 40])
def test_static_channels_are_never_taken_for_reversed(rms_delay, cyclic_shift, snr_db):
    first, second = (generate_rayleigh_channels(200, rms_delay, 90, seed) for seed in (0, 1))
    # A second transmit antenna's cyclic shift acts as a path up to 200 ns early.
    slopes = [
        np.angle(np.vecdot(csi[..., :-1], csi[..., 1:]))[..., None] for csi in (first, second)
    ]
    advance = np.exp(1j * (slopes[0] - slopes[1] + 2 * np.pi * cyclic_shift / 64) * SUBCARRIERS)
    channels = first + 0.5 * second * advance
    noise = generate_noise(200, 16, 1, 52) * 10 ** (-snr_db / 20)
    orders = {
        decide_component_order(compute_order_evidence(csi)) for csi in channels[:, None] + noise
    }
    assert "imaginary_first" not in orders


def test_a_set_takes_the_order_of_its_captures_with_the_same_header(read_bytes):
    late_evidence = np.concatenate([SYMMETRIC_CSI[:20], CAUSAL_CSI])
    contents = [encode_original(csi, "imaginary_first") for csi in (late_evidence, SYMMETRIC_CSI)]
    captures = [*map(read_bytes, contents), read_bytes(build.nexmon_bytes(CAUSAL_CSI))]
    assert [capture.component_order for capture in captures] == ["unknown", "unknown", "real_first"]
    resolved = resolve_component_order(captures)
    for capture, expected in zip(resolved, [late_evidence, SYMMETRIC_CSI, CAUSAL_CSI], strict=True):
        np.testing.assert_array_equal(capture.csi, expected)


def test_short_captures_pool_their_evidence(read_bytes):
    captures = [read_bytes(encode_original(csi[None], "imaginary_first")) for csi in CAUSAL_CSI]
    assert {capture.component_order for capture in captures} == {"unknown"}
    assert {c.component_order for c in resolve_component_order(captures)} == {"imaginary_first"}


def test_a_set_that_could_mix_orders_is_an_error(read_bytes):
    unknown = read_bytes(encode_original(SYMMETRIC_CSI))
    current = read_bytes(build.nexmon_bytes(CAUSAL_CSI))
    with pytest.raises(InputError, match=r"old.pcap: .* imaginary part first.*new.pcap"):
        resolve_component_order([current, unknown], ["new.pcap", "old.pcap"])
    both = [
        read_bytes(encode_original(CAUSAL_CSI, order))
        for order in ("real_first", "imaginary_first")
    ]
    with pytest.raises(InputError, match="capture 3"):
        resolve_component_order([*both, unknown])
    for captures in both, [unknown, unknown], [unknown, replace(current, receiver="other")]:
        assert resolve_component_order(captures) == captures


def test_every_campus_capture_is_decided_in_either_order(shared_data, read_bytes):
    paths = sorted((shared_data / "campus").glob("*/*/*"))
    assert len(paths) == 140
    for path in paths:
        capture = read_capture(path)
        rewritten = read_bytes(encode_original(capture.csi))
        assert (capture.component_order, rewritten.component_order) == (
            "imaginary_first",
            "real_first",
        )
        np.testing.assert_array_equal(rewritten.csi, capture.csi)


def test_no_real_capture_of_known_order_is_taken_for_reversed(shared_data):
    patterns = (
        "home/*/*/*",
        "moved/*/*/*",
        "drones/*/*/*",
        "lab30/*/*/*",
        "**/nexmon/*.pcap",
        "reported/nexmon-*",
    )
    for path in (path for pattern in patterns for path in shared_data.glob(pattern)):
        csi = read_capture(path).csi
        for frames in csi[:4], csi[:16], csi:
            assert decide_component_order(compute_order_evidence(frames)) != "imaginary_first", path
