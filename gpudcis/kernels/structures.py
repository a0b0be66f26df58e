"""Blob, ridge and gradient planes, for tissue at about 2 µm/px."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads
from gpudcis.kernels.smoothing import BLUR_BITS, blur_multiscale

SIGMAS_PX = (1, 2, 4)


class StructurePlanes(NamedTuple):
    """Stacks of uint8 planes."""

    shapes: Array
    """[6, H, W]: the nuclear plane, three differences of Gaussians, the blob response and the ridge response."""
    gradients: Array
    """[6, H, W]: magnitude, cosine and sine terms of the blurred nuclear plane, then of the density plane."""
    blurred: Array
    """[1, H, W]: the nuclear plane blurred by SIGMAS_PX[0]."""


def compute_structure_planes(device: Device, nuclear: Array, density: Array) -> StructurePlanes:
    """Compute the feature planes of uint8 `nuclear` and `density` [H, W]. Edge pixels are replicated."""
    blurred, shape = blur_multiscale(device, nuclear, SIGMAS_PX), nuclear.shape
    output = StructurePlanes(*(device.xp.empty((depth, *shape), np.uint8) for depth in (6, 6, 1)))
    if device.cuda:
        device.launch(
            "structures.compute_planes", *configure_pixel_threads(*shape), nuclear, density, blurred, *shape, *output
        )
    else:
        padded = simd.pad_edges(blurred[0], 1), simd.pad_edges(density, 1)
        _compute_planes(np.ascontiguousarray(nuclear), blurred, *padded, *output)
    return output


@compile_cpu_kernel
def _compute_planes(
    nuclear: np.ndarray,
    blurred: np.ndarray,
    padded_blurred: np.ndarray,
    padded_density: np.ndarray,
    shapes: np.ndarray,
    gradients: np.ndarray,
    rounded: np.ndarray,
) -> None:
    (height, width), stride = nuclear.shape, padded_density.shape[1]

    def load_level(index: int) -> Array:
        return simd.convert(simd.load(padded_blurred, index, 16), np.float32) / (1 << BLUR_BITS)

    def load_density(index: int) -> Array:
        return simd.convert(simd.load(padded_density, index, 16), np.float32)

    def write_plane(planes: np.ndarray, plane: int, pixel: int, count: int, values: Array) -> None:
        clamped = min(max(simd.convert(values + 0.5, np.int32), 0), 255)
        simd.store(planes, plane * nuclear.size + pixel, clamped, count)

    for y in range(height):
        for x in range(0, width, 16):
            pixel, index, count = y * width + x, (y + 1) * stride + x + 1, width - x
            finer = simd.convert(simd.load_partial(nuclear, pixel, 16), np.float32)
            write_plane(shapes, 0, pixel, count, finer)
            for scale in range(len(blurred)):
                coarser = simd.convert(simd.load_partial(blurred, scale * nuclear.size + pixel, 16), np.float32)
                write_plane(shapes, 1 + scale, pixel, count, 128 + 2 * (finer - coarser / (1 << BLUR_BITS)))
                finer = coarser / (1 << BLUR_BITS)
            simd.store(rounded, pixel, simd.load(padded_blurred, index, 16) >> BLUR_BITS, count)

            # The Hessian's eigenvalues give the blob response (nuclei) and the ridge response (fibroblasts).
            above, below = load_level(index - stride), load_level(index + stride)
            left, centre, right = load_level(index - 1), load_level(index), load_level(index + 1)
            yy, xx = below + above - 2 * centre, right + left - 2 * centre
            xy = load_level(index + stride + 1) + load_level(index - stride - 1)
            xy = (xy - load_level(index + stride - 1) - load_level(index - stride + 1)) / 2
            anisotropy = simd.compute_square_root((xx - yy) * (xx - yy) + xy * xy)
            write_plane(shapes, 4, pixel, count, -6 * (xx + yy + anisotropy))
            write_plane(shapes, 5, pixel, count, 6 * anisotropy)

            # The cosine and sine are of twice the gradient's angle, so that opposite gradients agree.
            dy, dx = below - above, right - left
            for first in range(0, 6, 3):
                magnitude = simd.compute_square_root(dx * dx + dy * dy + 0.25)
                write_plane(gradients, first, pixel, count, magnitude)
                write_plane(gradients, first + 1, pixel, count, 128 + (dx * dx - dy * dy) / magnitude)
                write_plane(gradients, first + 2, pixel, count, 128 + 2 * dx * dy / magnitude)
                dy = load_density(index + stride) - load_density(index - stride)
                dx = load_density(index + 1) - load_density(index - 1)
