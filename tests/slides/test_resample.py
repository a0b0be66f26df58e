import cv2
import numpy as np
import pytest

from gpudcis.kernels.device import CPU
from gpudcis.kernels.resample import WEIGHT_BITS, compute_area_taps, resample_rgb

NOISE = np.random.default_rng(0).integers(0, 256, (160, 160, 3), np.uint8)


def resample_window(source, start, count, ratios):
    rows, columns = (compute_area_taps(start, count, ratio) for ratio in ratios)
    return resample_rgb(CPU, np.ascontiguousarray(source[slice(*rows.span), slice(*columns.span)]), rows, columns)


@pytest.mark.parametrize("ratio", [2, 4, 8])
def test_integer_ratio_is_box_filter(ratio):
    means = NOISE.reshape(160 // ratio, ratio, -1, ratio, 3).mean((1, 3))
    assert np.array_equal(resample_window(NOISE, 0, 160 // ratio, (ratio, ratio)), np.floor(means + 0.5))


@pytest.mark.parametrize("ratios", [(0.5, 0.5), (0.97, 1.07), (1.6, 2.14), (3.3, 1)])
def test_ramp_is_not_shifted_and_constant_is_preserved(ratios):
    y, x = np.indices((160, 160), np.uint8)
    actual = resample_window(np.dstack([y, x, np.full_like(y, 255)]), 4, 40, ratios)
    centres = np.arange(4.5, 44)
    assert np.abs(actual[..., 0] - (centres[:, None] * ratios[0] - 0.5)).max() <= 0.55
    assert np.abs(actual[..., 1] - (centres * ratios[1] - 0.5)).max() <= 0.55
    assert actual[..., 2].min() == 255


def test_ratio_near_one_blurs_less_than_bilinear():
    bilinear = cv2.resize(NOISE, (150, 150), interpolation=cv2.INTER_LINEAR)
    assert resample_window(NOISE, 2, 140, (160 / 150,) * 2).std() > 1.1 * bilinear.std()


def test_weights_sum_to_one_far_from_origin():
    for ratio in np.random.default_rng(0).uniform(0.2, 70, 50):
        assert (compute_area_taps(300_000, 20, ratio).weights.sum(1) == 1 << WEIGHT_BITS).all()
