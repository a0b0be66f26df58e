"""Rotation-invariant uniform local binary patterns (LBP) of eight neighbours."""

import math

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads

LBP_CODE_COUNT = 10
"""Codes 0 to 8 count the neighbours that are >= the centre, if those are contiguous. Code 9 is any other pattern."""
WEIGHT_UNIT = 256


def compute_lbp(device: Device, planes: Array, radius: int) -> Array:
    """Return uint8 codes [P, H, W] for uint8 `planes` [P, H, W], with neighbours at `radius` pixels.

    Diagonal neighbours are interpolated bilinearly. Edge pixels are replicated.
    """
    output = device.xp.empty(planes.shape, np.uint8)
    fraction, integer_part = math.modf(radius / math.sqrt(2))
    sampling = radius, int(integer_part), round(fraction * WEIGHT_UNIT)
    if device.cuda:
        depth, height, width = planes.shape
        device.launch(
            "lbp.compute_lbp", *configure_pixel_threads(height, width, depth), planes, height, width, *sampling, output
        )
    else:
        for plane, codes in zip(planes, output, strict=True):
            _compute_lbp(simd.pad_edges(plane, radius), *sampling, codes)
    return output


@compile_cpu_kernel
def _compute_lbp(padded: np.ndarray, radius: int, near: int, far_weight: int, output: np.ndarray) -> None:
    (height, width), stride = output.shape, padded.shape[1]
    far = np.float32(far_weight) / np.float32(WEIGHT_UNIT)

    def load_float(index: int) -> Array:
        return simd.convert(simd.load(padded, index, 32), np.float32)

    def compare_axial(index: int, step: int) -> Array:
        return simd.load(padded, index + radius * step, 32) >= simd.load(padded, index, 32)

    def compare_diagonal(index: int, step_y: int, step_x: int) -> Array:
        # Every term is a multiple of 2**-16 below 256, so float32 is exact.
        corner = index + near * (step_y + step_x)
        total = simd.multiply_add(load_float(corner), (1 - far) * (1 - far), 0)
        total = simd.multiply_add(load_float(corner + step_y) + load_float(corner + step_x), far * (1 - far), total)
        return simd.multiply_add(load_float(corner + step_y + step_x), far * far, total) >= load_float(index)

    for y in range(height):
        for x in range(0, width, 32):
            index, step_y, step_x = (y + radius) * stride + x + radius, stride, 1
            set_count = transition_count = simd.broadcast(np.uint8(0), 32)
            axial = compare_axial(index, step_x)
            for _ in range(4):
                diagonal, following = compare_diagonal(index, step_y, step_x), compare_axial(index, step_y)
                set_count += simd.convert(axial, np.uint8) + simd.convert(diagonal, np.uint8)
                transition_count += simd.convert(axial ^ diagonal, np.uint8) + simd.convert(
                    diagonal ^ following, np.uint8
                )
                axial, step_y, step_x = following, -step_x, step_y
            simd.store(
                output, y * width + x, simd.select(transition_count <= 2, set_count, LBP_CODE_COUNT - 1), width - x
            )
