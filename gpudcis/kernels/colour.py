"""Stain-normalised conversion from RGB to hue-saturation-density (HSD), the background mask and colour histograms."""

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads, configure_pixel_threads

CX, CY, DENSITY, NUCLEAR = range(4)
"""Plane indices of `convert_to_hsd`. NUCLEAR is the density of the red channel, to which eosin adds little."""

DENSITY_UNIT = 1024
GAIN_BITS = 16
GAIN_CELL_BITS = 4
"""Each gain applies to a cell of 16 × 16 pixels."""
CHROMA_SCALE = 160.0
CHROMA_DAMPING = 12
"""Added to the density sum in the chroma denominator, so that glass has a neutral hue instead of noise."""


def build_density_table(white_rgb: np.ndarray) -> np.ndarray:
    """Return int32 [3, 256]: the optical density -ln(value / `white_rgb`) per channel, in units of 1/DENSITY_UNIT."""
    density = -np.log(np.maximum(np.arange(256), 1) / np.asarray(white_rgb, float)[:, None])
    return np.rint(np.maximum(density, 0) * DENSITY_UNIT).astype(np.int32)


def convert_to_hsd(device: Device, rgb: Array, table: Array, gains: Array) -> Array:
    """Convert uint8 `rgb` [H, W, 3] to uint8 planes [4, H, W]; CX and CY are centred on 128.

    The density of a channel is `table[channel, value] * gain >> GAIN_BITS`. `gains` is int32 [rows, columns, 3] with
    values below 2**17; its last row and column also apply to all pixels beyond them.
    """
    planes = device.xp.empty((4, *rgb.shape[:2]), np.uint8)
    if device.cuda:
        shape = rgb.shape[:2]
        device.launch(
            "colour.convert_to_hsd",
            *configure_pixel_threads(*shape),
            rgb,
            *shape,
            table,
            gains,
            *gains.shape[:2],
            planes,
        )
    else:
        _convert_to_hsd(np.ascontiguousarray(rgb), table, np.ascontiguousarray(gains), planes)
    return planes


@compile_cpu_kernel
def _convert_to_hsd(rgb: np.ndarray, table: np.ndarray, gains: np.ndarray, planes: np.ndarray) -> None:
    _, height, width = planes.shape
    stride = width + 16
    densities = np.empty(3 * stride, np.int32)

    def scale_density(channel: int, x: int, cell: int) -> Array:
        product = simd.load(densities, channel * stride + x, 16) * simd.get_item(gains, cell + channel)
        return simd.convert((product + (1 << GAIN_BITS - 1)) >> GAIN_BITS, np.float32)

    def write_plane(plane: int, y: int, x: int, values: Array) -> None:
        clamped = min(max(simd.convert(values, np.int32), 0), 255)
        simd.store(planes, (plane * height + y) * width + x, clamped, width - x)

    for y in range(height):
        for x in range(width):
            for channel in range(3):
                value = simd.get_item(rgb, 3 * (y * width + x) + channel)
                simd.set_item(densities, channel * stride + x, simd.get_item(table, 256 * channel + value))
        gain_row = min(y >> GAIN_CELL_BITS, gains.shape[0] - 1) * gains.shape[1]
        for x in range(0, width, 16):
            cell = 3 * (gain_row + min(x >> GAIN_CELL_BITS, gains.shape[1] - 1))

            r, g, b = scale_density(0, x, cell), scale_density(1, x, cell), scale_density(2, x, cell)
            total = r + g + b
            chroma_factor = CHROMA_SCALE / (total + CHROMA_DAMPING)
            write_plane(CX, y, x, (r + r - g - b) * chroma_factor + 128.5)
            write_plane(CY, y, x, (g - b) * 3**0.5 * chroma_factor + 128.5)
            write_plane(DENSITY, y, x, total * (1 / 3) + 0.5)
            write_plane(NUCLEAR, y, x, r)


def mask_background(
    device: Device, rgb: Array, table: Array, mean_density_limit: float, channel_density_limit: float
) -> Array:
    """Return a uint8 mask [H, W] of the pixels of `rgb` [H, W, 3] whose optical density in `table` is low.

    The mean over channels must be below `mean_density_limit`, and every channel below `channel_density_limit`.
    """
    output = device.xp.empty(rgb.shape[:2], np.uint8)
    limits = round(3 * mean_density_limit * DENSITY_UNIT), round(channel_density_limit * DENSITY_UNIT)
    if device.cuda:
        device.launch(
            "colour.mask_background", *configure_item_threads(output.size), rgb, output.size, table, *limits, output
        )
    else:
        _mask_background(rgb.reshape(-1, 3), table, *limits, output.reshape(-1))
    return output


@compile_cpu_kernel
def _mask_background(
    rgb: np.ndarray, table: np.ndarray, sum_limit: int, channel_limit: int, output: np.ndarray
) -> None:
    for i in range(len(output)):
        red, green, blue = table[0, rgb[i, 0]], table[1, rgb[i, 1]], table[2, rgb[i, 2]]
        output[i] = (red + green + blue < sum_limit) & (max(red, green, blue) < channel_limit)


def compute_colour_histograms(
    device: Device, rgb: Array, skip_mask: Array, cell_of_row: Array, cell_of_column: Array, cell_count: int
) -> Array:
    """Return int32 histograms [cell_count, 3, 256] of `rgb` [H, W, 3], over the pixels where uint8 `skip_mask` is 0.

    Pixel (y, x) belongs to cell `cell_of_row[y] + cell_of_column[x]`.
    """
    counts = device.xp.zeros((cell_count, 3, 256), np.int32)
    if device.cuda:
        launch_config = configure_pixel_threads(*skip_mask.shape)
        device.launch(
            "colour.accumulate_histograms",
            *launch_config,
            rgb,
            skip_mask,
            *skip_mask.shape,
            cell_of_row,
            cell_of_column,
            counts,
        )
    else:
        _accumulate_colour_histograms(rgb, skip_mask, cell_of_row, cell_of_column, counts)
    return counts


@compile_cpu_kernel
def _accumulate_colour_histograms(
    rgb: np.ndarray, skip: np.ndarray, cell_of_row: np.ndarray, cell_of_column: np.ndarray, counts: np.ndarray
) -> None:
    for y in range(skip.shape[0]):
        for x in range(skip.shape[1]):
            if not skip[y, x]:
                cell = np.uint64(cell_of_row[y] + cell_of_column[x])
                for channel in range(3):
                    counts[cell, channel, rgb[y, x, channel]] += 1
