"""Nucleus detection: local maxima of the circle scores, with overlapping circles suppressed."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.circles import MAX_SCORE, RADII_PX, RADIUS_BITS, compute_circle_scores
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads, configure_pixel_threads
from gpudcis.kernels.nearest import find_nearest_points

MIN_SCORE = 0.36
_MIN_PACKED_SCORE = round(MIN_SCORE * MAX_SCORE) << RADIUS_BITS
_NEIGHBOUR_COUNT, _SEARCH_RADIUS_PX = 8, 10
# Two circles are one nucleus if their centres are closer than the larger radius plus 0.35 of the smaller one.
_MIN_SQUARED_DISTANCE = np.ceil(
    (np.maximum.outer(RADII_PX, RADII_PX) + 0.35 * np.minimum.outer(RADII_PX, RADII_PX)) ** 2
).astype(int)


class Nuclei(NamedTuple):
    """Detected nuclei: arrays of length n, with coordinates in pixels."""

    y: Array
    x: Array
    radius_index: Array
    """An index into RADII_PX."""
    score: Array
    """From 0 to about 1: the completeness and sharpness of the outline."""


def find_nuclei(device: Device, plane: Array, zones: Array) -> Nuclei:
    """Return the nuclei of uint8 `plane` [H, W], at about 1 µm/px, in raster order.

    Pixels where int32 `zones` is -1 are skipped; `zones` may be downsampled by an integer factor.
    """
    upsample_factor = len(plane) // len(zones)
    scores = compute_circle_scores(device, plane)
    if device.cuda:
        return _find_nuclei_on_gpu(device, scores, zones, upsample_factor)
    peaks = np.empty(scores.size + 8, np.int64)
    y, x = np.divmod(peaks[: _find_peaks(scores, np.ascontiguousarray(zones), upsample_factor, peaks)], scores.shape[1])
    score = scores[y, x]
    radius_index = score & ((1 << RADIUS_BITS) - 1)
    neighbours = find_nearest_points(device, y, x, plane.shape, _NEIGHBOUR_COUNT, _SEARCH_RADIUS_PX)
    squared_distances = (y[neighbours] - y[:, None]) ** 2 + (x[neighbours] - x[:, None]) ** 2
    is_outscored = score[neighbours] + (neighbours < np.arange(len(y))[:, None]) > score[:, None]
    kept = np.flatnonzero(
        ~(
            is_outscored & (squared_distances < _MIN_SQUARED_DISTANCE[radius_index[neighbours], radius_index[:, None]])
        ).any(axis=1)
    )
    return Nuclei(y[kept], x[kept], radius_index[kept], score[kept] / (MAX_SCORE << RADIUS_BITS))


@compile_cpu_kernel
def _find_peaks(scores: np.ndarray, zones: np.ndarray, upsample_factor: int, peaks: np.ndarray) -> int:
    """Write the flat indices of the local maxima inside the border to `peaks`, and return their count."""
    (height, width), peak_count = scores.shape, 0
    for y in range(1, height - 1):
        for start in range(1, width - 1, 8):
            index, highest = y * width + start, simd.broadcast(np.int32(_MIN_PACKED_SCORE), 8)
            for neighbour in range(9):
                offset = (neighbour // 3 - 1) * width + neighbour % 3 - 1
                highest = max(highest, simd.load_partial(scores, index + offset, 8))
            if simd.count_true(simd.load_partial(scores, index, 8) == highest):
                simd.store(peaks, peak_count, highest, 8)
                first_entry = peak_count
                for x in range(start, min(start + 8, width - 1)):
                    is_peak = scores[y, x] == peaks[first_entry + x - start]
                    if is_peak and zones[y // upsample_factor, x // upsample_factor] >= 0:
                        peaks[peak_count] = y * width + x
                        peak_count += 1
    return peak_count


def _find_nuclei_on_gpu(device: Device, scores: Array, zones: Array, upsample_factor: int) -> Nuclei:
    xp, shape, width = device.xp, scores.shape, scores.shape[1]
    peak_mask, limits = xp.empty(shape, np.uint8), (_MIN_PACKED_SCORE, zones, zones.shape[1], upsample_factor)
    device.launch("nucleus_finder.mask_peaks", *configure_pixel_threads(*shape), scores, *shape, *limits, peak_mask)
    flat_indices = xp.flatnonzero(peak_mask)
    y, x, kept = flat_indices // width, flat_indices % width, xp.empty(len(flat_indices), np.uint8)
    neighbour_arguments = (
        find_nearest_points(device, y, x, shape, _NEIGHBOUR_COUNT, _SEARCH_RADIUS_PX),
        _NEIGHBOUR_COUNT,
        device.upload_constant(_MIN_SQUARED_DISTANCE),
        len(_MIN_SQUARED_DISTANCE),
    )
    device.launch(
        "nucleus_finder.suppress_overlaps",
        *configure_item_threads(len(flat_indices)),
        scores,
        width,
        y,
        x,
        len(flat_indices),
        *neighbour_arguments,
        kept,
    )
    flat_indices = flat_indices[xp.flatnonzero(kept)]
    nuclei = Nuclei(*(xp.empty(len(flat_indices), dtype) for dtype in (np.int64, np.int64, np.int32, np.float64)))
    max_packed_score = MAX_SCORE << RADIUS_BITS
    device.launch(
        "nucleus_finder.unpack_peaks",
        *configure_item_threads(len(flat_indices)),
        scores,
        width,
        flat_indices,
        len(flat_indices),
        max_packed_score,
        *nuclei,
    )
    return nuclei
