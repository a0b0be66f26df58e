"""Splitting a mask where two ducts touch."""

from collections.abc import Iterator

import cv2
import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.components import label_pixels_above
from gpudcis.kernels.launch import compile_cpu_kernel

MAX_NECK_RATIO = 0.6
"""A mask is split at a neck that is narrower than this fraction of the thinner side."""
MIN_CORE_RADIUS_UM = 36
"""A bulge with a smaller radius is not split off."""
_CHAMFER_STEPS = np.array(
    [(dy, dx, round(2**16 * {1: 1, 2: 1.4, 5: 2.1969}[dy * dy + dx * dx])) for dy, dx in
     ((-2, -1), (-2, 1), (-1, -2), (-1, -1), (-1, 0), (-1, 1), (-1, 2), (0, -1))]
)  # fmt: skip
"""The (dy, dx, length) of the forward pass of a 5 × 5 chamfer distance transform."""
_FAR = 1 << 30


def split_at_necks(mask: np.ndarray, mpp: float) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield the (x, y) origin and the uint8 mask, of 0 and 1, of each part of `mask`, at `mpp` µm per pixel."""
    depth = np.minimum(cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_5), max(mask.shape))
    cores, components = np.zeros(mask.shape, np.int32), np.empty(mask.shape, np.int32)
    core_count, max_depth = _label_cores(depth, MIN_CORE_RADIUS_UM / mpp, components, cores)
    if core_count < 2:
        yield (0, 0), mask
        return
    _grow_cores(depth, max_depth, components, cores)
    for core in range(1, core_count + 1):
        part = (cores == core).view(np.uint8)
        left, top, width, height = cv2.boundingRect(part)
        yield (left, top), part[top : top + height, left : left + width]


@compile_cpu_kernel
def _label_cores(depth: np.ndarray, min_radius: float, components: np.ndarray, cores: np.ndarray) -> tuple[int, float]:
    """Label in `cores` the maxima of `depth` that are still disconnected at `MAX_NECK_RATIO` times their depth.

    Return their count and the maximum depth.
    """
    max_depth = 0.0
    for index in range(depth.size):
        max_depth = max(max_depth, simd.get_item(depth, index))
    core_count, level = 0, max_depth * MAX_NECK_RATIO
    while level >= min_radius * MAX_NECK_RATIO:
        # Bit 0: the component is deep enough for a core. Bit 1: it already has one.
        states = np.zeros(label_pixels_above(depth, np.float32(level), components) + 1, np.int32)
        min_depth, previous_count = np.float32(level / MAX_NECK_RATIO - 1e-3), core_count
        for index in range(depth.size):
            component = simd.get_item(components, index)
            if component > 0:
                states[component] |= (simd.get_item(depth, index) >= min_depth) | 2 * (simd.get_item(cores, index) > 0)
        for component in range(len(states)):
            core_count += states[component] == 1
            states[component] = core_count if states[component] == 1 else 0
        if core_count > previous_count:
            for index in range(depth.size):
                simd.set_item(cores, index, simd.get_item(cores, index) + states[simd.get_item(components, index)])
        level *= 0.9
    return core_count, max_depth


@compile_cpu_kernel
def _grow_cores(depth: np.ndarray, level: float, components: np.ndarray, cores: np.ndarray) -> None:
    """Grow each core through decreasing depths from `level`, so that the parts meet at the necks."""
    height, width = depth.shape
    stride = width + 4
    distances, nearest = np.empty((height + 4) * stride, np.int32), np.empty((height + 4) * stride, np.int32)
    while level > 0:
        level = level * 0.6 if level > 3 else 0
        has_core = np.zeros(label_pixels_above(depth, np.float32(level), components) + 1, np.int32)
        for index in range(len(distances)):
            distances[index] = _FAR
        for y in range(height):
            for x in range(width):
                if cores[y, x]:
                    distances[(y + 2) * stride + x + 2], nearest[(y + 2) * stride + x + 2] = 0, cores[y, x]
                    has_core[components[y, x]] = components[y, x] > 0
        for sign in (1, -1):
            for row in range(height):
                index = (row + 2) * stride + 2 if sign > 0 else (height + 1 - row) * stride + width + 1
                for _ in range(width):
                    best, source = simd.get_item(distances, index), index
                    if best:
                        for step in range(len(_CHAMFER_STEPS)):
                            other = index + sign * (_CHAMFER_STEPS[step, 0] * stride + _CHAMFER_STEPS[step, 1])
                            distance = simd.get_item(distances, other) + _CHAMFER_STEPS[step, 2]
                            best, source = min(best, distance), other if distance < best else source
                        simd.set_item(distances, index, best)
                        simd.set_item(nearest, index, simd.get_item(nearest, source))
                    index += sign
        for y in range(height):
            for x in range(width):
                if has_core[components[y, x]]:
                    cores[y, x] = nearest[(y + 2) * stride + x + 2]
