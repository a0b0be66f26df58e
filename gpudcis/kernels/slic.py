"""SLIC superpixels in integer arithmetic, so that every device gives the same labels.

Each cell of a square grid seeds one superpixel, which takes its pixels from the surrounding 3 × 3 cells and keeps the
cell index as its label. Neighbours and member pixels can therefore be located without a search.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_item_threads, configure_item_warps
from gpudcis.utils.geometry import ceil_divide

ITERATION_COUNT = 4
SUBPIXEL_SCALE = 4
"""Centre positions are stored in quarter pixels."""
_Y, _X, _SIZE, _ZONE = 3, 4, 5, 6  # Columns of `centres`, after the three colour channels.
_LANES = np.arange(8, dtype=np.float32)


@dataclass(frozen=True)
class Superpixels:
    """A label image with per-cell sizes, centres and zones. `grid` is (rows, columns) of cells of `step` pixels."""

    labels: Array
    """int32 [H, W]: `row * columns + column` of the seed's cell, or -1."""
    step: int
    grid: tuple[int, int]
    sizes: Array
    """int32 pixel count per cell; 0 if the cell has no superpixel."""
    centres: Array
    """int32 (y, x) in units of 1/SUBPIXEL_SCALE pixel, from the centre of the first pixel."""
    zones: Array

    @cached_property
    def runs(self) -> tuple[np.ndarray, np.ndarray]:
        """On the CPU: each label's first index into the horizontal runs, and int32 (y, x, length) of each run."""
        starts = np.zeros(len(self.sizes) + 2, np.int64)
        return starts, _encode_runs(np.ascontiguousarray(self.labels), starts)


def segment_slic(device: Device, planes: Array, zones: Array, step: int, compactness: float) -> Superpixels:
    """Segment uint8 `planes` [3, H, W] into superpixels on a grid of `step` pixels.

    No superpixel crosses a boundary in int32 `zones` [H, W], and zone -1 gets none. `compactness`, at most 128, is the
    colour distance that is equivalent to a spatial distance of `step`.
    """
    xp = device.xp
    grid = ceil_divide(zones.shape[0], step), ceil_divide(zones.shape[1], step)
    centres = xp.empty((grid[0] * grid[1], 7), np.int32)
    labels = xp.empty(zones.shape, np.int32)
    weight = max(round((compactness / step) ** 2), 1)
    if device.cuda:
        cell_count, image_arguments = len(centres), (planes, xp.ascontiguousarray(zones), *zones.shape, step)
        sums = list(xp.zeros((ITERATION_COUNT + 1, cell_count, _SIZE + 1), np.int32))
        device.launch("slic.seed_centres", *configure_item_warps(cell_count), *image_arguments, centres, sums[0])
        for previous, current in pairwise(sums):
            device.launch(
                "slic.assign_pixels",
                *configure_item_warps(cell_count),
                *image_arguments,
                weight,
                centres,
                previous,
                current,
                labels,
            )
        device.launch("slic.update_centres", *configure_item_threads(sums[-1].size), sums[-1], cell_count, centres)
    else:
        planes, zones = np.ascontiguousarray(planes), np.ascontiguousarray(zones)
        _seed_centres(zones, step, centres, labels)
        for iteration in range(ITERATION_COUNT + 1):
            if iteration:
                _assign_pixels(planes, zones, step, weight, centres, labels)
            _update_centres(planes, labels, np.zeros((len(centres), 3), np.int64), centres)
    return Superpixels(labels, step, grid, centres[:, _SIZE], centres[:, _Y : _X + 1], centres[:, _ZONE])


@compile_cpu_kernel
def _seed_centres(zones: np.ndarray, step: int, centres: np.ndarray, labels: np.ndarray) -> None:
    """Give each cell the zone of its most central pixel that has one, and label its pixels of that zone."""
    height, width = zones.shape
    columns = -(-width // step)
    for cell in range(len(centres)):
        top, left = cell // columns * step, cell % columns * step
        min_distance, zone = 1 << 30, -1
        bottom, right = min(top + step, height), min(left + step, width)
        for y in range(top, bottom):
            for x in range(left, right):
                if simd.get_item(zones, y * width + x) >= 0:
                    dy, dx = 2 * (y - top) + 1 - step, 2 * (x - left) + 1 - step
                    if dy * dy + dx * dx < min_distance:
                        min_distance, zone = dy * dy + dx * dx, simd.get_item(zones, y * width + x)
        centres[cell, _ZONE] = zone
        for y in range(top, bottom):
            for index in range(y * width + left, y * width + right):
                simd.set_item(labels, index, cell if zone >= 0 and simd.get_item(zones, index) == zone else -1)


@compile_cpu_kernel
def _assign_pixels(
    planes: np.ndarray, zones: np.ndarray, step: int, weight: int, centres: np.ndarray, labels: np.ndarray
) -> None:
    """Label each pixel with the nearest of nine candidate centres in its zone; ties go to the first.

    The squared distance is expanded, and the pixel's own square, which all candidates share, is dropped. With
    positions relative to the cell, every term is an integer below 2**24, so float32 is exact.
    """
    height, width = zones.shape
    rows, columns = -(-height // step), -(-width // step)
    terms, candidates = np.empty((9, 8), np.float32), np.empty((9, 2), np.int32)

    def load_channel(channel: int, index: int) -> Array:
        return simd.convert(simd.load_partial(planes, channel * zones.size + index, 8), np.float32)

    for cell in range(len(centres)):
        row, column = cell // columns, cell % columns
        top, left, right, candidate_count = row * step, column * step, min((column + 1) * step, width), 0
        if centres[cell, _ZONE] < 0:
            continue
        for other_row in range(max(row - 1, 0), min(row + 2, rows)):
            for other in range(
                other_row * columns + max(column - 1, 0), other_row * columns + min(column + 2, columns)
            ):
                constant = 0
                for field in range(_SIZE):
                    value = simd.get_item(centres, 7 * other + field)
                    value -= SUBPIXEL_SCALE * (top if field == _Y else left if field == _X else 0)
                    factor = SUBPIXEL_SCALE * SUBPIXEL_SCALE if field < _Y else weight
                    simd.set_item(terms, 8 * candidate_count + field, -2 * factor * value)
                    constant += factor * value * value
                simd.set_item(terms, 8 * candidate_count + _SIZE, constant)
                simd.set_item(candidates, 2 * candidate_count, other)
                simd.set_item(candidates, 2 * candidate_count + 1, simd.get_item(centres, 7 * other + _ZONE))
                candidate_count += simd.get_item(centres, 7 * other + _SIZE) > 0
        for y in range(top, min(top + step, height)):
            scaled_y = simd.broadcast(np.float32(SUBPIXEL_SCALE * (y - top)), 8)
            for x in range(left, right, 8):
                index, scaled_x = y * width + x, (simd.load(_LANES, 0, 8) + (x - left)) * SUBPIXEL_SCALE
                fields = load_channel(0, index), load_channel(1, index), load_channel(2, index), scaled_y, scaled_x
                zone = simd.load_partial(zones, index, 8)
                best, label = simd.broadcast(np.float32(np.inf), 8), simd.broadcast(np.int32(-1), 8)
                for candidate in range(candidate_count):
                    distance = simd.broadcast(simd.get_item(terms, 8 * candidate + _SIZE), 8)
                    for field in range(_SIZE):
                        distance = simd.multiply_add(
                            fields[field], simd.get_item(terms, 8 * candidate + field), distance
                        )
                    distance = simd.select(zone == simd.get_item(candidates, 2 * candidate + 1), distance, np.inf)
                    label = simd.select(distance < best, simd.get_item(candidates, 2 * candidate), label)
                    best = min(distance, best)
                if index + 8 <= labels.size:  # A blend is faster than a partial store.
                    kept = simd.select(simd.load(_LANES, 0, 8) < right - x, label, simd.load(labels, index, 8))
                    simd.store(labels, index, kept, 8)
                else:
                    simd.store(labels, index, label, right - x)


@compile_cpu_kernel
def _update_centres(planes: np.ndarray, labels: np.ndarray, sums: np.ndarray, centres: np.ndarray) -> None:
    """Move each centre to the rounded mean of its pixels. `sums` is zeroed; each entry packs two 32-bit sums."""
    (height, width), plane_size = labels.shape, labels.size
    for y in range(height):
        for x in range(width):
            index = y * width + x
            entry = 3 * simd.get_item(labels, index)
            if entry >= 0:
                first = (
                    np.int64(simd.get_item(planes, index)) | np.int64(simd.get_item(planes, index + plane_size)) << 32
                )
                second = np.int64(simd.get_item(planes, index + 2 * plane_size)) | SUBPIXEL_SCALE * y << 32
                simd.set_item(sums, entry, simd.get_item(sums, entry) + first)
                simd.set_item(sums, entry + 1, simd.get_item(sums, entry + 1) + second)
                simd.set_item(sums, entry + 2, simd.get_item(sums, entry + 2) + (SUBPIXEL_SCALE * x | 1 << 32))
    for cell in range(len(centres)):
        size = sums[cell, 2] >> 32
        for field in range(_SIZE):
            total = np.uint32(sums[cell, field // 2] >> 32 * (field % 2))
            centres[cell, field] = np.uint32(total + size // 2) // np.uint32(max(size, 1))
        centres[cell, _SIZE] = size


@compile_cpu_kernel
def _encode_runs(labels: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the runs sorted by label, and write each label's first run to the zeroed `starts`."""
    height, width = labels.shape
    edges, edge_count = np.empty(labels.size + 1, np.int32), 0
    for y in range(height):
        previous = -2
        for index in range(y * width, (y + 1) * width):
            simd.set_item(edges, edge_count, index)
            edge_count += simd.get_item(labels, index) != previous
            previous = simd.get_item(labels, index)
    edges[edge_count] = labels.size
    for edge in range(edge_count):
        label = simd.get_item(labels, edges[edge])
        starts[label + 2] += label >= 0
    for label in range(1, len(starts)):
        starts[label] += starts[label - 1]
    runs = np.empty((starts[-1], 3), np.int32)
    for edge in range(edge_count):
        label = simd.get_item(labels, edges[edge])
        if label >= 0:
            run, y = starts[label + 1], edges[edge] // width
            runs[run, 0], runs[run, 1], runs[run, 2] = y, edges[edge] - y * width, edges[edge + 1] - edges[edge]
            starts[label + 1] += 1
    return runs
