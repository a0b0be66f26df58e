"""The Laplacian's root mean square in each cell of an image, at several scales, for focus measurement."""

import cv2
import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_warps

LEVEL_COUNT = 6
FINEST_ROW_STEP = 4
"""Level 0 samples every fourth row, which is as many pixels as level 1 has."""


def measure_detail(device: Device, rgb: Array, cell_shape: tuple[int, ...]) -> np.ndarray:
    """Return the RMS 4-neighbour Laplacian of the green channel, in grey levels, as a float32 host array.

    Its shape is (*cell_shape, LEVEL_COUNT). uint8 (height, width, 3) `rgb` is divided evenly into `cell_shape` cells.
    A pixel of level n is the mean of 2**n × 2**n pixels, and edges are replicated. A level with no pixel gives 0.
    """
    row_count, column_count = cell_shape
    if device.cuda:
        sums = device.xp.empty((LEVEL_COUNT, row_count, column_count, 2), np.int64)
        launch_config = configure_item_warps(row_count * column_count, LEVEL_COUNT)
        device.launch("focus.sum_laplacian_squares", *launch_config, rgb, *rgb.shape[:2], *cell_shape, sums)
        sums = device.to_host(sums)
    else:
        sums = np.zeros((LEVEL_COUNT, row_count, column_count, 2), np.int64)
        plane = cv2.extractChannel(rgb, 1).astype(np.int32)
        for level in range(LEVEL_COUNT):
            if plane.size:
                plane = _sum_laplacian_squares(plane, 1 if level else FINEST_ROW_STEP, sums[level])
    rms = np.sqrt(sums[..., 0] / np.maximum(sums[..., 1], 1))
    return (np.moveaxis(rms, 0, -1) / 4 ** np.arange(LEVEL_COUNT)).astype(np.float32, order="C")


@compile_cpu_kernel
def _sum_laplacian_squares(plane: np.ndarray, row_step: int, sums: np.ndarray) -> np.ndarray:
    """Write each cell's sum of squares and pixel count to `sums`. Return the 2 × 2 sums of `plane`: the next level."""
    height, width = plane.shape
    row_count, column_count, _ = sums.shape
    laplacian = np.empty(width, np.int32)
    for row in range(row_count):
        top = row * height // row_count
        for y in range(top, max((row + 1) * height // row_count, top + 1), row_step):
            line, above, below = plane[y], plane[max(y - 1, 0)], plane[min(y + 1, height - 1)]
            inner, right = laplacian[1:], line[1:]
            for x in range(width):
                laplacian[x] = above[x] + below[x] - 4 * line[x]
            for x in range(width - 1):
                laplacian[x] += right[x]
            for x in range(width - 1):
                inner[x] += line[x]
            laplacian[0] += line[0]
            laplacian[width - 1] += line[width - 1]
            for column in range(column_count):
                left = column * width // column_count
                values, total = laplacian[left : max((column + 1) * width // column_count, left + 1)], 0
                for x in range(len(values)):
                    total += values[x] * values[x]
                sums[row, column, 0] += total
                sums[row, column, 1] += len(values)
    halved = np.empty((height // 2, width // 2), np.int32)
    for y in range(len(halved)):
        upper, lower, output = plane[2 * y], plane[2 * y + 1], halved[y]
        for x in range(len(output)):
            even, odd = np.uint64(2 * x), np.uint64(2 * x + 1)
            output[x] = upper[even] + upper[odd] + lower[even] + lower[odd]
    return halved
