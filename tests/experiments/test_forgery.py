import json
import shutil

import numpy as np

from csi2q_jax.captures.subcarriers import GROUPED_SUBCARRIERS, build_subcarrier_map
from csi2q_jax.datasets.frames import make_frames
from csi2q_jax.pipeline import Run
from experiments import forgery, forgery_filters
from experiments.__main__ import main
from experiments.framework import context
from tests.phy.channels import draw_gaussians


def test_precise_filters_forge_an_identity_and_imprecise_ones_do_not(site, tmp_path, monkeypatch):
    data = tmp_path / "site"
    shutil.copytree(site.directory / "train", data / "train")
    for device in (0, 1, 5):
        for location in range(8, 16):
            site.write_capture(data / f"test/radio{device}/{location}.pcap", device, [location])
    arguments = {}

    def record_arguments(name):
        function = getattr(forgery, name)

        def call_function(*args):
            arguments[name] = args
            return function(*args)

        monkeypatch.setattr(forgery, name, call_function)

    for name in ("cut_windows", "estimate_filters_by_mean_csi", "estimate_filters_by_gradient"):
        record_arguments(name)
    monkeypatch.setattr(context, "train_together", lambda *_: [Run(site.model, {}, tmp_path)])
    flags = ["--data", str(data), "--workdir", str(tmp_path), "--quick", "--seeds=1"]
    assert main(["forgery", *flags]) == 0

    results = json.loads((tmp_path / "forgery/results.json").read_bytes())
    (references,) = results["references"]
    assert (references["Frames"], references["Pairs"]) == (20, 2)
    assert references["Genuine"][0] > 0.8 and references["Unknown as the victim"] == [0]
    by_mean, by_fingerprint, by_gradient = (x["At -60 dB"][0] for x in results["forgery"])
    # Matching the fingerprint alone leaves smooth differences.
    assert by_mean > 0.7 and by_fingerprint > 0.2 and by_gradient > 0.7
    assert [row["At -20 dB"] for row in results["forgery"]] == [[0]] * 3
    scored_captures = set(arguments["cut_windows"][0].capture)
    assert scored_captures.isdisjoint(arguments["estimate_filters_by_mean_csi"][0].capture)
    assert scored_captures.isdisjoint(arguments["estimate_filters_by_gradient"][1].capture)
    assert (tmp_path / "forgery/figures/forgery.png").exists()


def test_windows_stay_within_one_capture():
    captures = np.repeat([0, 1, 2], [29, 25, 300])
    samples = np.broadcast_to(captures[:, None, None], (354, 1, 52))
    frames = make_frames(samples, np.where(captures < 2, "a", "b"), captures.astype(str), "")
    length, windows = forgery.cut_windows(frames)
    assert length == 20
    assert windows["a"][:, :, 0, 0].tolist() == [[0] * 20, [1] * 20]
    assert windows["b"].shape == (10, 20, 1, 52)


def test_a_filter_is_interpolated_as_the_reader_interpolates_its_effect():
    mapping = build_subcarrier_map(GROUPED_SUBCARRIERS[20])
    gains = 1 + 0.02 * draw_gaussians(np.random.default_rng(0), len(mapping.columns))
    expected = mapping.apply(np.complex64(gains)[None, None]).csi[0, 0]
    actual = expected[mapping.measured] @ forgery_filters.build_interpolation_matrix(
        mapping.measured
    )
    # At the band edges, the reader also has subcarriers beyond the 52.
    np.testing.assert_allclose(actual[4:-4], expected[4:-4], atol=1e-4)
