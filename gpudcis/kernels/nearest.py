"""K-nearest-neighbour search among points on a pixel grid."""

from functools import cache

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads, configure_item_warps


@cache
def _build_search_offsets(radius: int) -> np.ndarray:
    """Return the int32 (dy, dx) offsets within `radius` pixels, sorted by distance, without (0, 0)."""
    offsets = np.mgrid[-radius : radius + 1, -radius : radius + 1].reshape(2, -1).T
    squared_distances = (offsets**2).sum(axis=1)
    return offsets[np.argsort(squared_distances, kind="stable")[1 : (squared_distances <= radius**2).sum()]].astype(
        np.int32
    )


def find_nearest_points(
    device: Device, y: Array, x: Array, shape: tuple[int, int], neighbour_count: int, radius: int
) -> Array:
    """Return int32 [n, neighbour_count]: the indices of the nearest other points within `radius` pixels, nearest first.

    `y` and `x` are int64 [n] and give distinct pixels of `shape`. A point with too few neighbours is padded with its
    own index.
    """
    xp, width = device.xp, shape[1] + 2 * radius
    point_grid = xp.full((shape[0] + 2 * radius) * width, -1, np.int32)
    output = xp.empty((len(y), neighbour_count), np.int32)
    if device.cuda:
        points, offsets = (
            (y, x, len(y), width, radius, point_grid),
            device.upload_constant(_build_search_offsets(radius)),
        )
        device.launch("nearest.index_points", *configure_item_threads(len(y)), *points)
        device.launch(
            "nearest.find_nearest",
            *configure_item_warps(len(y)),
            *points,
            offsets,
            len(offsets),
            neighbour_count,
            output,
        )
    else:
        flat_indices = ((y + radius) * width + x + radius).astype(np.int32)
        point_grid[flat_indices] = np.arange(len(flat_indices))
        _find_nearest(point_grid, flat_indices, (_build_search_offsets(radius) @ (width, 1)).astype(np.int32), output)
    return output


@compile_cpu_kernel
def _find_nearest(point_grid: np.ndarray, flat_indices: np.ndarray, offsets: np.ndarray, output: np.ndarray) -> None:
    for point in range(len(flat_indices)):
        output[point] = point
        found_count = 0
        for offset in offsets:
            other = point_grid[np.uint64(flat_indices[point] + offset)]
            if other >= 0:
                output[point, found_count] = other
                found_count += 1
                if found_count == output.shape[1]:
                    break
