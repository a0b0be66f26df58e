"""Per-superpixel statistics and histograms."""

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_warps
from gpudcis.kernels.slic import Superpixels

STATISTIC_NAMES = ("min", "max", "sum", "mean", "std", "q1", "median", "q3")
MEAN_INDEX = STATISTIC_NAMES.index("mean")


def compute_statistics(device: Device, superpixels: Superpixels, selected_labels: Array, planes: Array) -> Array:
    """Return float32 [n, P, 8], ordered as STATISTIC_NAMES, for the non-empty int32 `selected_labels` [n].

    `planes` is uint8 [P, H, W], at the resolution of the labels or an integer multiple of it. Quartiles use the
    inverted cumulative distribution function.
    """
    output = device.xp.empty((len(selected_labels), len(planes), len(STATISTIC_NAMES)), np.float32)
    if device.cuda:
        _launch_per_superpixel(device, "statistics.compute_statistics", superpixels, selected_labels, planes, output)
    else:
        _reduce_on_cpu(superpixels, selected_labels, planes, False, output)
    return output


def compute_histograms(
    device: Device, superpixels: Superpixels, selected_labels: Array, planes: Array, code_count: int
) -> Array:
    """Return float32 [n, P, code_count]: the fraction of the pixels of each superpixel that have each value.

    The arguments are those of `compute_statistics`; all values in `planes` must be below `code_count`.
    """
    output = device.xp.empty((len(selected_labels), len(planes), code_count), np.float32)
    if device.cuda:
        _launch_per_superpixel(
            device, "statistics.compute_histograms", superpixels, selected_labels, planes, code_count, output
        )
    else:
        _reduce_on_cpu(superpixels, selected_labels, planes, True, output)
    return output


def _launch_per_superpixel(
    device: Device, kernel: str, superpixels: Superpixels, selected_labels: Array, planes: Array, *arguments: object
) -> None:
    labels, launch_config = superpixels.labels, configure_item_warps(len(selected_labels), len(planes))
    upsample_factor = planes.shape[1] // len(labels)
    device.launch(
        kernel,
        *launch_config,
        labels,
        *labels.shape,
        superpixels.step,
        selected_labels,
        len(selected_labels),
        planes,
        upsample_factor,
        *arguments,
    )


def _reduce_on_cpu(
    superpixels: Superpixels, selected_labels: Array, planes: Array, as_histogram: bool, output: np.ndarray
) -> None:
    upsample_factor = planes.shape[1] // len(superpixels.labels)
    max_size = int(superpixels.sizes.max(initial=0)) * upsample_factor**2
    buffers = np.empty((max_size, 2), np.int64), np.empty(max_size + 32, np.uint8)
    inputs = np.ascontiguousarray(selected_labels, np.int32), np.ascontiguousarray(planes)
    _reduce_superpixels(*superpixels.runs, *inputs, upsample_factor, as_histogram, *buffers, output)


@compile_cpu_kernel
def _reduce_superpixels(
    starts: np.ndarray,
    runs: np.ndarray,
    selected_labels: np.ndarray,
    planes: np.ndarray,
    upsample_factor: int,
    as_histogram: bool,
    segments: np.ndarray,
    values: np.ndarray,
    output: np.ndarray,
) -> None:
    """Copy each superpixel's pixels to `values`, in `segments` of one vector, and reduce them by vector operations."""
    plane_count, height, width = planes.shape
    for i in range(len(selected_labels)):
        segment_count = size = 0
        for run in range(starts[selected_labels[i]], starts[selected_labels[i] + 1]):
            top, left, length = runs[run, 0], runs[run, 1] * upsample_factor, runs[run, 2] * upsample_factor
            for y in range(top * upsample_factor, (top + 1) * upsample_factor):
                for x in range(0, length, 32):
                    simd.set_item(segments, 2 * segment_count, y * width + left + x)
                    simd.set_item(segments, 2 * segment_count + 1, size + x)
                    segment_count += 1
                size += length
        for plane in range(plane_count):
            for segment in range(segment_count):
                pixels = simd.load_partial(planes, plane * height * width + simd.get_item(segments, 2 * segment), 32)
                simd.store(values, simd.get_item(segments, 2 * segment + 1), pixels, 32)
            # The last vector is filled with 255, which no code equals and no threshold exceeds.
            simd.store(values, size, simd.broadcast(np.uint8(255), 32), 32)
            entry = (i * plane_count + plane) * output.shape[2]
            if as_histogram:
                for code in range(output.shape[2]):
                    count = -(-size % 32) if code == 255 else 0
                    for start in range(0, size, 32):
                        count += simd.count_true(simd.load(values, start, 32) == code)
                    simd.set_item(output, entry + code, np.float32(count) / np.float32(size))
                continue
            # Each quartile is found bit by bit: the largest value with fewer pixels below it than the quartile's rank.
            first = median = third = 0
            for bit in (128, 64, 32, 16, 8, 4, 2, 1):
                below_first = below_median = below_third = 0
                for start in range(0, size, 32):
                    pixels = simd.load(values, start, 32)
                    below_first += simd.count_true(pixels < first + bit)
                    below_median += simd.count_true(pixels < median + bit)
                    below_third += simd.count_true(pixels < third + bit)
                first += bit * (4 * below_first < size)
                median += bit * (2 * below_median < size)
                third += bit * (4 * below_third < 3 * size)
            # Filled with the median instead, the last vector leaves the extremes alone.
            simd.store(values, size, simd.broadcast(np.uint8(median), 32), 32)
            low = high = simd.broadcast(np.uint8(median), 32)
            total, squares = -(-size % 32) * median, -(-size % 32) * median * median
            for start in range(0, size, 32):
                pixels = simd.load(values, start, 32)
                low, high, wide = min(low, pixels), max(high, pixels), simd.convert(pixels, np.int32)
                total += simd.reduce_sum(wide)
                squares += simd.reduce_sum(wide * wide)
            deviation = np.sqrt(np.float64(squares * size - total * total)) / size
            extremes = float(simd.reduce_min(low)), float(simd.reduce_max(high))
            row = (*extremes, float(total), total / size, deviation, float(first), float(median), float(third))
            for column in range(len(row)):
                simd.set_item(output, entry + column, row[column])
