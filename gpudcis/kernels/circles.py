"""A circular Hough transform for nuclei: how completely intensity falls across a circle around each pixel.

The gradient magnitude saturates, so direction dominates and a large pale nucleus outscores the dark specks in it.
"""

from functools import cache

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import compile_cpu_kernel, configure_pixel_threads
from gpudcis.kernels.smoothing import BLUR_BITS, blur_plane

RADII_PX = (2.4, 3.1, 3.9, 4.9, 6.1, 7.6)
DIRECTION_COUNT = 8
"""Directions over 180 degrees; each votes at both ends of its diameter."""
SLOPE_UNIT = 127
HALF_VOTE_SLOPE = float(10 << BLUR_BITS)
"""The central difference that counts as half a vote."""
MAX_SCORE = 2 * DIRECTION_COUNT * SLOPE_UNIT * 64
RADIUS_BITS = 3
MARGIN = 8
_BRIGHTNESS_SHIFT = 10 + RADIUS_BITS
_BRIGHTNESS = np.clip(((np.arange(2 * MAX_SCORE >> 10) << 10) / MAX_SCORE - 0.4) * 600, 0, 255).astype(np.uint8)
"""The value in the nucleus planes of each packed score, shifted right by `_BRIGHTNESS_SHIFT`."""
_RING_ROWS = 32  # A power of two above 2 * MARGIN.


@cache
def _build_tables() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return float32 (sine, cosine) per direction, int32 (dy, dx) per radius and direction, and radius weights."""
    angles = np.arange(DIRECTION_COUNT) * np.pi / DIRECTION_COUNT
    unit_vectors, radii = np.column_stack([np.sin(angles), np.cos(angles)]), np.array(RADII_PX)
    # Large circles are usually less complete than small ones, so their weight is slightly higher.
    weights = np.rint(64 * (radii / 4) ** 0.2)
    return (
        unit_vectors.astype(np.float32),
        np.rint(radii[:, None, None] * unit_vectors).astype(np.int32),
        weights.astype(np.int32),
    )


def compute_circle_scores(device: Device, plane: Array) -> Array:
    """Return the packed score of the best circle centred on each pixel of uint8 `plane` [H, W].

    The result is int32 [H, W]: `score << RADIUS_BITS | radius_index`, where `score` is from 0 to about MAX_SCORE and
    `radius_index` indexes RADII_PX.
    """
    xp, (height, width) = device.xp, plane.shape
    blurred = blur_plane(device, plane, 0.8)
    output = xp.empty(plane.shape, np.int32)
    unit_vectors, offsets, weights = _build_tables()
    if device.cuda:
        slopes = xp.zeros((DIRECTION_COUNT, height + 2 * MARGIN, width + 2 * MARGIN), np.int8)
        grid, block = configure_pixel_threads(height, width)
        device.launch(
            "circles.compute_slopes",
            grid,
            block,
            blurred,
            device.upload_constant(unit_vectors),
            height,
            width,
            HALF_VOTE_SLOPE,
            slopes,
        )
        tables = device.upload_constant(offsets), device.upload_constant(weights), len(weights)
        device.launch("circles.accumulate_votes", grid, block, slopes, *tables, height, width, output)
    else:
        slopes = np.zeros((_RING_ROWS, DIRECTION_COUNT, width + 2 * MARGIN + 32), np.int8)
        _score_circles(blurred, unit_vectors, offsets, weights, slopes, output)
    return output


def compute_nucleus_planes(device: Device, plane: Array) -> Array:
    """Return uint8 [3, H / 2, W / 2] for uint8 `plane` [H, W]: the centres of small, medium and large nuclei."""
    scores, brightness = compute_circle_scores(device, plane), device.upload_constant(_BRIGHTNESS)
    output = device.xp.empty((len(RADII_PX) // 2, len(plane) // 2, plane.shape[1] // 2), np.uint8)
    if device.cuda:
        shape = output.shape[1:]
        device.launch(
            "circles.pool_by_size", *configure_pixel_threads(*shape), scores, plane.shape[1], brightness, *shape, output
        )
    else:
        _pool_by_size(scores, brightness, output)
    return output


@compile_cpu_kernel
def _pool_by_size(scores: np.ndarray, brightness: np.ndarray, output: np.ndarray) -> None:
    _, height, width = output.shape
    for y in range(height):
        for x in range(width):
            sums = 0x20002 << 16 | 2  # A 16-bit sum per size, each starting at the term that rounds it.
            for corner in range(4):
                score = simd.get_item(scores, (2 * y + corner // 2) * scores.shape[1] + 2 * x + corner % 2)
                sums += np.int64(simd.get_item(brightness, score >> _BRIGHTNESS_SHIFT)) << 8 * (score & 6)
            for size in range(3):
                simd.set_item(output, (size * height + y) * width + x, sums >> 16 * size + 2 & 255)


@compile_cpu_kernel
def _score_circles(
    blurred: np.ndarray,
    unit_vectors: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    slopes: np.ndarray,
    output: np.ndarray,
) -> None:
    """`slopes` is a zeroed ring buffer of directional derivatives, which are 0 on and beyond the plane's border."""
    (height, width), stride = output.shape, slopes.shape[2]
    starts = np.empty(offsets.size, np.int64)

    def locate_slopes(y: int, direction: int) -> int:
        return ((y & _RING_ROWS - 1) * DIRECTION_COUNT + direction) * stride + MARGIN

    def compute_difference(index: int, step: int) -> Array:
        difference = simd.load_partial(blurred, index + step, 16) - simd.load_partial(blurred, index - step, 16)
        return simd.convert(difference, np.float32)

    for y in range(-MARGIN, height):
        row = y + MARGIN
        for x in range(1, width - 1, 16):
            dy = dx = simd.broadcast(np.float32(0), 16)
            if 0 < row < height - 1:
                dy, dx = compute_difference(row * width + x, width), compute_difference(row * width + x, 1)
            scale = SLOPE_UNIT / (simd.compute_square_root(dy * dy + dx * dx) + HALF_VOTE_SLOPE)
            for direction in range(DIRECTION_COUNT):
                slope = dy * scale * unit_vectors[direction, 0] + dx * scale * unit_vectors[direction, 1]
                simd.store(slopes, locate_slopes(row, direction) + x, simd.convert(slope, np.int32), width - 1 - x)
        for i in range(0, len(starts), 2):
            offset_y, offset_x = simd.get_item(offsets, i), simd.get_item(offsets, i + 1)
            starts[i] = locate_slopes(y - offset_y, i // 2 % DIRECTION_COUNT) - offset_x
            starts[i + 1] = locate_slopes(y + offset_y, i // 2 % DIRECTION_COUNT) + offset_x
        for x in range(0, width if y >= 0 else 0, 32):
            best = simd.broadcast(np.int32(0), 32)
            for radius_index in range(len(weights)):
                total = simd.broadcast(np.int16(0), 32)
                for direction in range(DIRECTION_COUNT):
                    i = 2 * (radius_index * DIRECTION_COUNT + direction)
                    total += simd.convert(simd.load(slopes, simd.get_item(starts, i) + x, 32), np.int16)
                    total -= simd.convert(simd.load(slopes, simd.get_item(starts, i + 1) + x, 32), np.int16)
                best = max(best, simd.convert(total, np.int32) * (weights[radius_index] << RADIUS_BITS) + radius_index)
            simd.store(output, y * width + x, best, width - x)
