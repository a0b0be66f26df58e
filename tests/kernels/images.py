"""Seeded test images for the kernels."""

import numpy as np
import pytest
from scipy import ndimage

from gpudcis.kernels.device import CPU
from gpudcis.kernels.slic import segment_slic

for_each_shape = pytest.mark.parametrize("shape", [(1, 1), (1, 9), (7, 1), (2, 3), (33, 31), (45, 70)], ids=str)


def generate_noise(*shape, seed=0, upper_bound=256):
    return np.random.default_rng([seed, *shape]).integers(0, upper_bound, shape, np.uint8)


def generate_smooth_noise(*shape, seed=0, sigma=2):
    """Return noise smoothed over the last two axes, with saturated areas at 0 and 255 that cause ties."""
    smooth = ndimage.gaussian_filter(generate_noise(*shape, seed=seed) - 127.5, sigma, axes=(-2, -1))
    return (128 + smooth * 5 * sigma).clip(0, 255).astype(np.uint8)


def generate_zones(*shape, seed=0):
    """Return int32 patches of -1, 0 and 1."""
    return np.digitize(generate_smooth_noise(*shape, seed=seed + 100, sigma=4), (70, 150)).astype(np.int32) - 1


def draw_ellipses(shape, centres, radii, inside=200, outside=30):
    y, x = np.indices(shape)
    plane = np.full(shape, outside, np.uint8)
    for (row, column), (radius_y, radius_x) in zip(centres, radii, strict=True):
        plane[np.hypot((y - row) / radius_y, (x - column) / radius_x) <= 1] = inside
    return plane


def generate_superpixels(shape, step):
    """Return superpixels of smooth noise, and their non-empty labels."""
    zones = generate_zones(*shape) if min(shape) > 9 else np.zeros(shape, np.int32)
    superpixels = segment_slic(CPU, generate_smooth_noise(3, *shape), zones, step, 20)
    return superpixels, np.flatnonzero(superpixels.sizes).astype(np.int32)
