"""Gabor and Laplacian-of-Gaussian (LoG) responses, sampled at one pixel of every 8 × 8.

Each scale applies the same small filters to the next level of an image pyramid, so all scales cost the same.
"""

from functools import cache

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.gabor import build_gabor_kernel, build_log_kernel
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads
from gpudcis.kernels.smoothing import halve_resolution

STRIDE = 8
GABOR_SCALE_COUNT, ORIENTATION_COUNT, LOG_SCALE_COUNT = 4, 8, 5
WAVELENGTH_PX, GABOR_SIGMA_PX, LOG_SIGMA_PX = 4.0, 2.0, 1.4
RADIUS = 5
WEIGHT_BITS = 14
GABOR_GAIN = 32.0
"""Gabor responses are stored as GABOR_GAIN × √magnitude, to resolve weak ones; LoG responses as 128 + response."""


@cache
def build_filter_weights() -> np.ndarray:
    """Return int32 [taps, 17] zero-sum filters: the Gabor real parts, the Gabor imaginary parts, and the LoG."""
    gabor_kernels = [
        build_gabor_kernel(WAVELENGTH_PX, k * np.pi / ORIENTATION_COUNT, GABOR_SIGMA_PX)
        for k in range(ORIENTATION_COUNT)
    ]
    filters = np.stack(
        [*np.real(gabor_kernels), *np.imag(gabor_kernels), build_log_kernel(LOG_SIGMA_PX, RADIUS)], axis=-1
    )
    weights = np.rint(filters.reshape(-1, filters.shape[-1]) * (1 << WEIGHT_BITS)).astype(np.int32)
    weights[len(weights) // 2] -= weights.sum(axis=0, dtype=np.int32)
    return weights


def apply_filter_bank(device: Device, grey: Array, labels: Array) -> tuple[Array, Array]:
    """Filter uint8 `grey` [h * STRIDE, w * STRIDE] wherever `labels` [h, w] is not -1; other outputs are 0.

    Returns uint8 Gabor responses [GABOR_SCALE_COUNT, ORIENTATION_COUNT, h, w] and LoG responses [LOG_SCALE_COUNT, h,
    w].
    """
    xp = device.xp
    gabor = xp.zeros((LOG_SCALE_COUNT, ORIENTATION_COUNT, *labels.shape), np.uint8)
    laplacian = xp.zeros((LOG_SCALE_COUNT, *labels.shape), np.uint8)
    weights = device.upload_constant(build_filter_weights())
    for level in range(LOG_SCALE_COUNT):
        grey = halve_resolution(device, grey) if level and min(grey.shape) > 1 else grey
        with_gabor = int(level < GABOR_SCALE_COUNT)
        if device.cuda:
            inputs = grey, *grey.shape, level, labels, *labels.shape, weights, with_gabor
            device.launch(
                "filter_bank.apply_filters",
                *configure_pixel_threads(*labels.shape),
                *inputs,
                gabor[level],
                laplacian[level],
            )
        else:
            _apply_filters(grey, level, labels, weights, with_gabor, gabor[level], laplacian[level])
    return gabor[:GABOR_SCALE_COUNT], laplacian


@compile_cpu_kernel
def _apply_filters(
    grey: np.ndarray,
    level: int,
    labels: np.ndarray,
    weights: np.ndarray,
    with_gabor: int,
    gabor: np.ndarray,
    laplacian: np.ndarray,
) -> None:
    height, width = grey.shape
    side = 2 * RADIUS + 1
    padded_weights = np.zeros((weights.shape[1], 128), np.int16)
    padded_weights[:, : len(weights)] = weights.T
    patch, sums = np.zeros(128, np.int16), np.zeros(weights.shape[1], np.int32)
    for row in range(labels.shape[0]):
        top = ((row * STRIDE + STRIDE // 2) >> level) - RADIUS
        for column in range(labels.shape[1]):
            if labels[row, column] < 0:
                continue
            left = ((column * STRIDE + STRIDE // 2) >> level) - RADIUS
            for dy in range(side):
                y = np.uint64(min(max(top + dy, 0), height - 1))
                if 0 <= left <= width - side:
                    for dx in range(side):
                        patch[dy * side + dx] = grey[y, np.uint64(left + dx)]
                else:
                    for dx in range(side):
                        patch[dy * side + dx] = grey[y, min(max(left + dx, 0), width - 1)]
            for filter_index in range(0 if with_gabor else 2 * ORIENTATION_COUNT, len(sums)):
                total = np.int32(0)
                for tap in range(128):
                    total = np.int32(total + padded_weights[np.uint64(filter_index), tap] * patch[tap])
                sums[filter_index] = total
            laplacian[row, column] = min(max(128 + ((sums[-1] + (1 << WEIGHT_BITS - 1)) >> WEIGHT_BITS), 0), 255)
            for k in range(ORIENTATION_COUNT * with_gabor):
                real, imaginary = np.float32(sums[k]), np.float32(sums[k + ORIENTATION_COUNT])
                root = np.sqrt(np.sqrt(real * real + imaginary * imaginary))
                gabor[k, row, column] = min(np.int32(root * np.float32(GABOR_GAIN / (1 << WEIGHT_BITS // 2))), 255)
