"""Per-pixel stain classes from a colour lookup table, with a 5 × 5 median filter."""

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads

CLEAR, EOSIN, HAEMATOXYLIN = range(3)
BIN_BITS = 3
"""The table has a bin for every 8 values of cx, cy and density."""


def classify_stain(device: Device, planes: Array, table: Array, stride: int) -> Array:
    """Return the uint8 class at the centre of each `stride` × `stride` cell of the HSD `planes` [3 or more, H, W].

    `table` is uint8 [32, 32, 32], and `stride` is at least 6.
    """
    output = device.xp.empty((planes.shape[1] // stride, planes.shape[2] // stride), np.uint8)
    if device.cuda:
        launch_config = configure_pixel_threads(*output.shape)
        device.launch("stain_classes.classify_stain", *launch_config, planes, *planes.shape[1:], table, stride, output)
    else:
        _classify_stain(planes, table, stride, output)
    return output


@compile_cpu_kernel
def _classify_stain(planes: np.ndarray, table: np.ndarray, stride: int, output: np.ndarray) -> None:
    for row in range(output.shape[0]):
        for column in range(output.shape[1]):
            stained_count = haematoxylin_count = 0
            for dy in range(5):
                for dx in range(5):
                    y, x = (
                        np.uint64(row * stride + stride // 2 - 2 + dy),
                        np.uint64(column * stride + stride // 2 - 2 + dx),
                    )
                    stain_class = table[
                        planes[0, y, x] >> BIN_BITS, planes[1, y, x] >> BIN_BITS, planes[2, y, x] >> BIN_BITS
                    ]
                    stained_count += stain_class >= EOSIN
                    haematoxylin_count += stain_class >= HAEMATOXYLIN
            output[row, column] = (stained_count >= 13) + (haematoxylin_count >= 13)
