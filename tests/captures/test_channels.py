import numpy as np
import pytest

from csi2q_jax.captures.channels import (
    convert_channel_to_mhz,
    convert_mhz_to_channel,
    get_band,
    infer_primary_subband,
)


@pytest.mark.parametrize(
    ("channel", "frequency_mhz", "band"),
    [
        (1, 2412, "2.4 GHz"),
        (13, 2472, "2.4 GHz"),
        (14, 2484, "2.4 GHz"),
        (36, 5180, "5 GHz"),
        (177, 5885, "5 GHz"),
        (184, 4920, "5 GHz"),
        (1, 5955, "6 GHz"),
        (2, 5935, "6 GHz"),
        (233, 7115, "6 GHz"),
    ],
)
def test_channels_of_the_standard(channel, frequency_mhz, band):
    assert convert_channel_to_mhz(channel, band) == frequency_mhz
    assert convert_mhz_to_channel(frequency_mhz) == channel
    assert get_band(frequency_mhz) == band


def test_the_primary_subband_follows_the_channel_plan():
    frequencies = convert_channel_to_mhz([1, 9, 10, 36, 48, 100, 144, 149, 161])
    assert infer_primary_subband(frequencies, 40).tolist() == [0, 0, 1, 0, 1, 0, 1, 0, 1]
    assert infer_primary_subband(frequencies[3:], 80).tolist() == [0, 3, 0, 3, 0, 3]


def test_invalid_values_are_not_converted():
    assert np.isnan(convert_channel_to_mhz([0, 15, 6.5, 300, np.nan])).all()
    assert np.isnan(convert_mhz_to_channel([0, 2413, 9000, np.nan])).all()
    assert get_band(np.nan) == get_band(900) == ""
