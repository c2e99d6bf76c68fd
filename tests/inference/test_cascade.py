import numpy as np
import pytest

from csi2q_jax import Fingerprinter
from csi2q_jax.inference import cascade
from csi2q_jax.inference.enrollment import update_scorer_state
from csi2q_jax.inference.execution import defer_compilation
from tests.simulated_site import DEVICE_COUNT, get_mac, make_capture

WINDOW = 50


@pytest.fixture(autouse=True)
def interpreted_models():
    with defer_compilation(10**9):
        yield


def replace_network_weights(site, **weights):
    """The site's captures are too short to calibrate long windows, so their limit is lifted."""
    weights = site.model.open_set.scorer["network_weights"] | weights
    weights = {name: np.float32(weight) for name, weight in weights.items()}
    entries = {"network_weights": weights, "max_window_length": np.float32(100)}
    return update_scorer_state(site.model, entries)


def identify_counting_frames(model, parts, min_frame_count):
    """Returns the predictions, and the number of frames that the network was applied to."""
    compute_statistics, counts = Fingerprinter.compute_statistics, []

    def count_frames(self, csi):
        counts.append(len(csi))
        return compute_statistics(self, csi)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cascade, "_MIN_FRAME_COUNT", min_frame_count)
        patch.setattr(Fingerprinter, "compute_statistics", count_frames)
        return list(model.identify_parts(parts, "test", WINDOW)), sum(counts)


@pytest.mark.parametrize(("window_rejection", "is_omitted"), [(0, True), (0.6, False)])
def test_omitting_the_network_changes_no_prediction(site, window_rejection, is_omitted):
    model = replace_network_weights(site, match=30, window_rejection=window_rejection)
    csi = np.concatenate([site.get_csi(device) for device in range(DEVICE_COUNT)])
    macs = np.repeat([get_mac(device) for device in range(DEVICE_COUNT)], len(csi) // DEVICE_COUNT)
    macs[::12], csi[5::100] = "", 0
    order = np.random.default_rng(0).permutation(len(csi))
    parts = [make_capture(csi[rows], macs[rows]) for rows in np.split(order, [1, 800])]

    expected, full_count = identify_counting_frames(model, parts, len(csi))
    actual, count = identify_counting_frames(model, parts, 1)
    assert full_count == len(csi) and (count < 0.8 * full_count) == is_omitted
    for actual_part, expected_part in zip(actual, expected, strict=True):
        for name in ("frame", "time", "mac", "frames", "device", "best_match"):
            np.testing.assert_array_equal(getattr(actual_part, name), getattr(expected_part, name))
        np.testing.assert_allclose(
            actual_part.probabilities, expected_part.probabilities, atol=1e-4
        )


def test_the_network_decides_only_close_matches_of_long_windows(site):
    parts = [site.get_capture(0)]
    for match_weight, expected_count in ((1, 40), (1e4, 240)):
        model = replace_network_weights(site, match=match_weight)
        assert identify_counting_frames(model, parts, 1)[1] == expected_count
