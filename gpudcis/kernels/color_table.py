"""A three-dimensional colour lookup table with tetrahedral interpolation, in integers."""

import numpy as np

from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads

# color_table.cu has the same constants.
GRID_STEP = 3
"""A table entry holds three 10-bit fields, in which a sum of 8-bit values with this total weight cannot overflow."""
GRID_SIDE = 255 // GRID_STEP + 2
"""The last node is past 255, and only ever has the weight 0."""


def build_color_grid() -> np.ndarray:
    """Return the colour of each node of the table, as a uint8 RGB image of shape (GRID_SIDE ** 2, GRID_SIDE, 3)."""
    values = np.minimum(np.arange(GRID_SIDE) * GRID_STEP, 255).astype(np.uint8)
    return np.stack(np.meshgrid(values, values, values, indexing="ij"), axis=-1).reshape(-1, GRID_SIDE, 3)


def pack_color_table(colors: np.ndarray) -> np.ndarray:
    """Return the int32 table that maps the colours of `build_color_grid` to `colors`, of the same shape."""
    red, green, blue = colors.reshape(-1, 3).astype(np.int32).T
    return red | green << 10 | blue << 20


def apply_color_table(device: Device, rgb: Array, table: Array) -> Array:
    """Return contiguous uint8 `rgb` mapped through `table`, from `pack_color_table`. Both are on `device`.

    Pure white and pure black mark unscanned areas, and are not changed.
    """
    output = device.xp.empty(rgb.shape, np.uint8)
    if device.cuda:
        pixel_count = rgb.size // 3
        device.launch(
            "color_table.apply_color_table", *configure_item_threads(pixel_count), rgb, table, pixel_count, output
        )
    else:
        _apply_color_table(rgb.reshape(-1), table, output.reshape(-1))
    return output


@compile_cpu_kernel
def _apply_color_table(rgb: np.ndarray, table: np.ndarray, output: np.ndarray) -> None:
    red_stride, green_stride = GRID_SIDE * GRID_SIDE, GRID_SIDE
    diagonal = red_stride + green_stride + 1
    nodes, fractions = np.arange(256) // GRID_STEP, np.arange(256) % GRID_STEP
    quotients = ((np.arange(1024) + 1) // GRID_STEP).astype(np.uint8)
    for pixel in range(len(rgb) // 3):
        red, green, blue = rgb[3 * pixel], rgb[3 * pixel + 1], rgb[3 * pixel + 2]
        origin = nodes[red] * red_stride + nodes[green] * green_stride + nodes[blue]
        # The tetrahedron's edges follow the axes in descending order of their fractions, which the high bits sort.
        red_key, green_key = fractions[red] << 16 | red_stride, fractions[green] << 16 | green_stride
        blue_key = fractions[blue] << 16 | 1
        high_key, low_key = max(red_key, green_key, blue_key), min(red_key, green_key, blue_key)
        high, low = high_key >> 16, low_key >> 16
        middle = (red_key + green_key + blue_key - high_key - low_key) >> 16
        # Unsigned indices avoid Numba's check for negative ones.
        total = (
            (GRID_STEP - high) * table[np.uint64(origin)]
            + (high - middle) * table[np.uint64(origin + (high_key & 0xFFFF))]
            + (middle - low) * table[np.uint64(origin + diagonal - (low_key & 0xFFFF))]
            + low * table[np.uint64(origin + diagonal)]
        )
        is_fill = origin + high == 0 or (red & green & blue) == 255
        output[3 * pixel] = red if is_fill else quotients[total & 1023]
        output[3 * pixel + 1] = red if is_fill else quotients[total >> 10 & 1023]
        output[3 * pixel + 2] = red if is_fill else quotients[total >> 20 & 1023]
