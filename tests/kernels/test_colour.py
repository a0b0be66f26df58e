import numpy as np
import pytest
from scipy import ndimage

from gpudcis.kernels import colour
from gpudcis.kernels.device import CPU
from gpudcis.kernels.stain_classes import BIN_BITS, classify_stain
from tests.kernels.images import for_each_shape, generate_noise

WHITE = np.array([245, 238, 250])
TABLE = colour.build_density_table(WHITE)


def compute_densities(rgb):
    return np.maximum(-np.log(np.maximum(rgb, 1) / WHITE), 0)


@for_each_shape
def test_hsd_matches_published_formula(shape):
    rgb = 20 + generate_noise(*shape, 3, upper_bound=200)
    gains = np.random.default_rng(0).integers(4000, 9000, (2, 3, 3), np.int32)
    y, x = np.indices(shape) // 16
    scaled = (
        compute_densities(rgb) * colour.DENSITY_UNIT * gains[np.minimum(y, 1), np.minimum(x, 2)] / 2**colour.GAIN_BITS
    )
    red, green, blue = np.moveaxis(scaled, -1, 0)
    mean = scaled.mean(axis=-1)
    chroma = colour.CHROMA_SCALE * mean / (mean + colour.CHROMA_DAMPING / 3)
    expected = [128 + chroma * (red / mean - 1), 128 + chroma * (green - blue) / (3**0.5 * mean), mean, red]
    errors = np.abs(colour.convert_to_hsd(CPU, rgb, TABLE, gains) - np.clip(expected, 0, 255))
    assert errors[2:].max() <= 1
    # Each density is rounded to a whole number, which matters most where they are small.
    assert (errors[:2] <= 0.6 + 130 / mean).all()


def test_hsd_is_neutral_for_glass_and_saturates_for_black():
    rgb = np.array([[WHITE, (255, 255, 255), (0, 0, 0)]], np.uint8)
    planes = colour.convert_to_hsd(CPU, rgb, TABLE, np.full((1, 1, 3), 2**17 - 1, np.int32))
    assert planes[:, 0, :2].T.tolist() == [[128, 128, 0, 0]] * 2
    assert planes[2:, 0, 2].tolist() == [255, 255]


@for_each_shape
def test_background_mask_applies_both_density_limits(shape):
    rgb = 190 + generate_noise(*shape, 3, upper_bound=66)
    margin = np.minimum(0.1 - compute_densities(rgb).mean(axis=-1), 0.14 - compute_densities(rgb).max(axis=-1))
    is_unambiguous = np.abs(margin) > 1 / colour.DENSITY_UNIT
    assert np.array_equal(
        colour.mask_background(CPU, rgb, TABLE, 0.1, 0.14)[is_unambiguous], margin[is_unambiguous] > 0
    )


@for_each_shape
def test_colour_histograms_match_numpy(shape):
    rgb, skip_mask = generate_noise(*shape, 3), generate_noise(*shape, upper_bound=2)
    cell_of_row, cell_of_column = (np.arange(side, dtype=np.int32) // 16 for side in shape)
    cells = (5 * cell_of_row[:, None] + cell_of_column)[skip_mask == 0]
    actual = colour.compute_colour_histograms(CPU, rgb, skip_mask, 5 * cell_of_row, cell_of_column, 15)
    for channel in range(3):
        expected = np.histogram2d(cells, rgb[skip_mask == 0][:, channel], (range(16), range(257)))[0]
        assert np.array_equal(actual[:, channel], expected)


@for_each_shape
@pytest.mark.parametrize("stride", [6, 7, 8])
def test_classify_stain_matches_scipy_median_filter(shape, stride):
    planes, table = (
        generate_noise(3, shape[0] * stride + 1, shape[1] * stride + 2),
        generate_noise(32, 32, 32, upper_bound=5) % 3,
    )
    expected = ndimage.median_filter(table[tuple(planes >> BIN_BITS)], 5)[stride // 2 :: stride, stride // 2 :: stride]
    assert np.array_equal(classify_stain(CPU, planes, table, stride), expected)
