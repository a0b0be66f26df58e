"""Area-preserving RGB resampling in integer arithmetic, so that every device and window gives the same pixels.

An output pixel is the mean of the image over its footprint. The image's cumulative sum is interpolated with a
Catmull-Rom spline, so an integer ratio is a box filter and a ratio near 1 keeps detail that bilinear would blur.
"""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads

WEIGHT_BITS = 11  # Two passes over 8-bit values then fit in 32 bits. Must match resample.cu.
_TAP_GROUP = 5  # The taps of a ratio from 1 to 2; a constant count lets the CPU loop be unrolled.


class Taps(NamedTuple):
    """Along one axis, output pixel `i` is the sum of `weights[i, t] * source[first[i] + t]`."""

    first: np.ndarray
    weights: np.ndarray

    @property
    def span(self) -> tuple[int, int]:
        """The (start, stop) of the required source pixels; it can extend slightly beyond the source image."""
        return int(self.first[0]), int(self.first[-1]) + self.weights.shape[1]


def compute_area_taps(start: int, pixel_count: int, ratio: float) -> Taps:
    """Return the taps of `pixel_count` output pixels from index `start`, each `ratio` source pixels long.

    The source and output grids share their origin.
    """
    is_integer = ratio == round(ratio)
    taps = Taps(np.empty(pixel_count, np.int32), np.empty((pixel_count, int(ratio) + 4 * (not is_integer)), np.int32))
    _fill_taps(start, float(ratio), int(not is_integer), *taps)
    return taps


@compile_cpu_kernel
def _fill_taps(start: int, ratio: float, margin: int, first: np.ndarray, weights: np.ndarray) -> None:
    def compute_fraction_before(distance: float) -> float:
        """Return the fraction of a source pixel that lies before a point `distance` pixels past the pixel's start."""
        t = distance - np.floor(distance)
        if distance < 0:
            return t * t * (t - 1) / 2 * (distance >= -1)
        return t * (1 + t * (3 - 2 * t)) / 2 if distance < 1 else 1 + t * (1 - t) * (1 - t) / 2 * (distance < 2)

    for index in range(len(first)):
        low, high = (start + index) * ratio, (start + index + 1) * ratio
        first[index], total, previous = np.floor(low) - margin, 0.0, 0.0
        for tap in range(weights.shape[1]):
            pixel = first[index] + tap
            total += compute_fraction_before(high - pixel) - compute_fraction_before(low - pixel)
            # Rounding the cumulative sum makes each pixel's weights sum to exactly one.
            rounded = np.rint(total * ((1 << WEIGHT_BITS) / ratio))
            weights[index, tap], previous = rounded - previous, rounded


def resample_rgb(device: Device, source: Array, rows: Taps, columns: Taps) -> Array:
    """Return uint8 [len(rows.first), len(columns.first), 3].

    `source` is contiguous uint8 RGB that covers exactly `rows.span` by `columns.span`.
    """
    xp = device.xp
    height, width = len(rows.first), len(columns.first)
    output = xp.empty((height, width, 3), np.uint8)
    taps = (rows.first - rows.first[0], rows.weights, columns.first - columns.first[0], columns.weights)
    if device.cuda:
        sizes = (source.shape[1], height, width, rows.weights.shape[1], columns.weights.shape[1])
        packed = device.to_device(np.concatenate(taps, axis=None))
        device.launch("resample.resample_rgb", *configure_pixel_threads(height, width), source, packed, *sizes, output)
    else:
        padded_weights = np.pad(columns.weights, ((0, 0), (0, -columns.weights.shape[1] % _TAP_GROUP)))
        _resample_rgb(source, *taps[:3], padded_weights, output)
    return output


@compile_cpu_kernel
def _resample_rgb(
    source: np.ndarray,
    first_row: np.ndarray,
    row_weights: np.ndarray,
    first_column: np.ndarray,
    column_weights: np.ndarray,
    output: np.ndarray,
) -> None:
    source_length, width, tap_count = 3 * source.shape[1], output.shape[1], column_weights.shape[1]
    line, sums = np.empty(source_length + 32, np.int32), np.empty(3 * width + 32, np.int32)
    for y in range(len(output)):
        for i in range(0, source_length, 32):
            column_sums = simd.broadcast(np.int32(0), 32)
            for tap in range(row_weights.shape[1]):
                values = simd.load_partial(source, (simd.get_item(first_row, y) + tap) * source_length + i, 32)
                column_sums += simd.convert(values, np.int32) * simd.get_item(
                    row_weights, y * row_weights.shape[1] + tap
                )
            simd.store(line, i, column_sums, 32)
        for x in range(width):
            # Three lanes hold the channels; the next pixel overwrites the fourth.
            pixel, start, tap = simd.broadcast(np.int32(0), 4), 3 * simd.get_item(first_column, x), 0
            while tap < tap_count:
                for _ in range(_TAP_GROUP):
                    pixel += simd.load(line, start + 3 * tap, 4) * simd.get_item(column_weights, x * tap_count + tap)
                    tap += 1
            simd.store(sums, 3 * x, pixel, 4)
        for i in range(0, 3 * width, 32):
            rounded = (simd.load(sums, i, 32) + (1 << 2 * WEIGHT_BITS - 1)) >> 2 * WEIGHT_BITS
            simd.store(output, 3 * width * y + i, min(max(rounded, 0), 255), 3 * width - i)
