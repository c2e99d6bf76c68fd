import numpy as np
import pytest
from scipy import stats

from csi2q_jax.openset.weibull import Weibull, compute_cumulative_hazard, fit_tails, fit_weibull


def compute_cdf(distribution, values):
    return -np.expm1(-compute_cumulative_hazard(distribution, values))


def fit_values(values):
    padded = np.zeros((1, 50), np.float32)
    padded[0, : len(values)] = values
    shape, scale = fit_weibull(padded, padded > 0)
    return float(shape[0]), float(scale[0])


@pytest.mark.parametrize("shape", [0.4, 1, 3, 20, 300, 5000])
@pytest.mark.parametrize(("scale", "count"), [(0.01, 5), (1, 20), (40, 50)])
def test_fit_matches_scipy(shape, scale, count):
    values = np.float32(scale * np.random.default_rng(count).weibull(shape, count))
    expected = stats.weibull_min.fit(values.astype(float), floc=0)
    np.testing.assert_allclose(fit_values(values), expected[::2], rtol=1e-3)


def test_fit_to_a_narrow_tail_with_an_outlier_matches_scipy():
    values = np.float32([*np.linspace(1, 1.01, 40), 30])
    np.testing.assert_allclose(
        fit_values(values), stats.weibull_min.fit(values, floc=0)[::2], rtol=1e-3
    )


@pytest.mark.parametrize("values", [[2.0], [2.0] * 7])
def test_equal_values_give_a_step_function(values):
    distribution = Weibull(*np.float32(fit_values(values)))
    np.testing.assert_allclose(
        compute_cdf(distribution, np.float32([0, 1.99, 2.01, 1e9])), [0, 0, 1, 1]
    )


def test_no_values_give_a_step_at_zero():
    assert compute_cdf(Weibull(*np.float32(fit_values([]))), np.float32(1e-6)) == 1


def test_cdf_matches_scipy():
    values = np.linspace(0, 5, 30, dtype=np.float32)
    actual = compute_cdf(Weibull(np.float32(2.5), np.float32(1.7)), values)
    np.testing.assert_allclose(actual, stats.weibull_min.cdf(values, 2.5, scale=1.7), atol=1e-6)


def test_tails_are_fitted_to_the_largest_distances_of_any_count():
    distances = np.float32(np.random.default_rng(0).weibull(2, 200))
    fits = fit_tails([distances, np.float32([3]), np.float32([])], 20)
    expected = stats.weibull_min.fit(np.sort(distances)[-20:], floc=0)[::2]
    np.testing.assert_allclose([fits.shape[0], fits.scale[0]], expected, rtol=1e-3)
    assert np.isfinite(fits).all()
