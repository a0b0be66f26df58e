import numpy as np

from gpudcis.kernels.color_table import apply_color_table, build_color_grid, pack_color_table
from gpudcis.kernels.device import CPU

NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)


def test_affine_mapping_is_interpolated_exactly():
    table = pack_color_table(255 - build_color_grid()[..., [2, 0, 1]])
    assert np.array_equal(apply_color_table(CPU, NOISE, table), 255 - NOISE[..., [2, 0, 1]])


def test_pure_white_and_black_are_unchanged():
    rgb = np.array([[[0, 0, 0], [255, 255, 255], [0, 0, 1], [255, 255, 254]]], np.uint8)
    table = pack_color_table(np.full_like(build_color_grid(), 99))
    assert apply_color_table(CPU, rgb, table)[0, :, 0].tolist() == [0, 255, 99, 99]
