"""The eight grid neighbours of each superpixel, and the mean and standard deviation over them."""

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import configure_item_threads
from gpudcis.kernels.slic import Superpixels

NEIGHBOUR_COUNT = 8


def find_neighbours(device: Device, superpixels: Superpixels, selected_labels: Array, distance: int) -> Array:
    """Return int32 [8, n]: the indices into `selected_labels` of the superpixels `distance` grid cells away.

    `selected_labels` is ascending int32 [n]. A missing neighbour is replaced by the superpixel's own index.
    """
    rows, columns = superpixels.grid
    if device.cuda:
        output = device.xp.empty((NEIGHBOUR_COUNT, len(selected_labels)), np.int32)
        device.launch(
            "neighbourhood.find_neighbours",
            *configure_item_threads(output.size),
            selected_labels,
            len(selected_labels),
            columns,
            distance,
            output,
        )
        return output
    width = columns + 2 * distance
    flat_indices = (selected_labels // columns + distance) * width + selected_labels % columns + distance
    index_grid = np.full((rows + 2 * distance) * width, -1, np.int32)
    index_grid[flat_indices] = own_indices = np.arange(len(selected_labels), dtype=np.int32)
    offsets = [distance * (dy * width + dx) for dy in (-1, 0, 1) for dx in (-1, 0, 1) if dy or dx]
    neighbour_indices = index_grid[flat_indices + np.asarray(offsets)[:, None]]
    return np.where(neighbour_indices < 0, own_indices, neighbour_indices)


def compute_neighbour_mean(device: Device, values: Array, neighbour_indices: Array) -> Array:
    """Return the mean [n, F] of float32 `values` [n, F] over the `neighbour_indices` from `find_neighbours`."""
    if device.cuda:
        return _launch_reduction(device, "neighbourhood.compute_mean", values, neighbour_indices)
    # Summed sequentially, so that rounding matches the CUDA kernel.
    return sum(values[rows] for rows in neighbour_indices) / NEIGHBOUR_COUNT


def compute_neighbour_std(device: Device, values: Array, neighbour_indices: Array, mean: Array) -> Array:
    """Return the standard deviation [n, F] of `values` about the `mean` from `compute_neighbour_mean`."""
    if device.cuda:
        return _launch_reduction(device, "neighbourhood.compute_std", values, neighbour_indices, mean)
    return np.sqrt(sum((values[rows] - mean) * (values[rows] - mean) for rows in neighbour_indices) / NEIGHBOUR_COUNT)


def _launch_reduction(device: Device, kernel: str, values: Array, *inputs: Array) -> Array:
    output = device.xp.empty(values.shape, np.float32)
    device.launch(kernel, *configure_item_threads(output.size), values, *values.shape, *inputs, output)
    return output
