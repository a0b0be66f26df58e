"""Gaussian blur and 2 × 2 downsampling of uint8 planes, in integer arithmetic."""

import math
from functools import cache

import numpy as np

from gpudcis.kernels import simd
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.launch import WARP_SIZE, WARPS_PER_BLOCK, compile_cpu_kernel, configure_pixel_threads
from gpudcis.utils.geometry import ceil_divide

TAP_BITS = 10
BLUR_BITS = 6
"""Fractional bits of a blurred plane, so that the difference of two blurs keeps its precision."""
MAX_RADIUS = 24
"""The maximum blur radius in pixels: a tile with this halo fits in the shared memory of a CUDA block."""


@cache
def build_gaussian_taps(sigma: float) -> np.ndarray:
    """Return int32 taps that sum to 2**TAP_BITS. Raises ValueError if 3 × `sigma` pixels exceeds MAX_RADIUS."""
    radius = math.ceil(3 * sigma)
    if radius > MAX_RADIUS:
        raise ValueError(
            f"sigma {sigma} needs a radius of {radius} px (limit {MAX_RADIUS}): downsample the plane first"
        )
    gaussian = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    taps = np.rint(gaussian / gaussian.sum() * (1 << TAP_BITS)).astype(np.int32)
    taps[radius] += (1 << TAP_BITS) - taps.sum()
    return taps


def blur_plane(device: Device, plane: Array, sigma: float) -> Array:
    """Blur uint8 `plane` [H, W] by `sigma` pixels, replicating edges. Returns int16, scaled by 2**BLUR_BITS."""
    return blur_multiscale(device, plane, (sigma,))[0]


def blur_multiscale(device: Device, plane: Array, sigmas: tuple[float, ...]) -> Array:
    """Return int16 [len(sigmas), H, W]: `blur_plane` for each of `sigmas`."""
    output = device.xp.empty((len(sigmas), *plane.shape), np.int16)
    if device.cuda:
        _launch_blur(device, "smoothing.blur_multiscale", plane, sigmas, output)
    else:
        for sigma, blurred in zip(sigmas, output, strict=True):
            _blur_plane(np.ascontiguousarray(plane), build_gaussian_taps(sigma), blurred)
    return output


def blur_to_uint8(device: Device, planes: Array, sigma: float) -> Array:
    """Blur uint8 `planes` [..., H, W] by `sigma` pixels and round to uint8."""
    output = device.xp.empty(planes.shape, np.uint8)
    if device.cuda:
        _launch_blur(device, "smoothing.blur_to_uint8", planes, (sigma,), output)
    else:
        for plane in np.ndindex(planes.shape[:-2]):
            output[plane] = (blur_plane(device, planes[plane], sigma) + (1 << BLUR_BITS - 1)) >> BLUR_BITS
    return output


def _launch_blur(device: Device, kernel: str, planes: Array, sigmas: tuple[float, ...], output: Array) -> None:
    *leading_shape, height, width = output.shape
    grid = ceil_divide(width, WARP_SIZE), ceil_divide(height, WARP_SIZE), math.prod(leading_shape)
    device.launch(
        kernel,
        grid,
        (WARP_SIZE, WARPS_PER_BLOCK),
        planes,
        height,
        width,
        device.upload_constant(_pack_filters(sigmas)),
        output,
    )


@cache
def _pack_filters(sigmas: tuple[float, ...]) -> np.ndarray:
    """Return one row per sigma: the radius, then the taps from the centre outwards."""
    table = np.zeros((len(sigmas), MAX_RADIUS + 2), np.int32)
    for row, taps in zip(table, map(build_gaussian_taps, sigmas), strict=True):
        radius = len(taps) // 2
        row[: radius + 2] = radius, *taps[radius:]
    return table


@compile_cpu_kernel
def _blur_plane(plane: np.ndarray, taps: np.ndarray, output: np.ndarray) -> None:
    height, width = plane.shape
    radius, shift = len(taps) // 2, 2 * TAP_BITS - BLUR_BITS
    line = np.empty(width + 2 * radius + 32, np.int32)
    for y in range(height):
        for x in range(0, width, 32):
            total = simd.broadcast(np.int32(0), 32)
            for tap in range(len(taps)):
                values = simd.load_partial(plane, min(max(y + tap - radius, 0), height - 1) * width + x, 32)
                total += simd.convert(values, np.int32) * simd.get_item(taps, tap)
            simd.store(line, radius + x, total, 32)
        for offset in range(radius):
            line[offset], line[radius + width + offset] = line[radius], line[radius + width - 1]
        for x in range(0, width, 32):
            total = simd.broadcast(np.int32(1 << shift - 1), 32)
            for tap in range(len(taps)):
                total += simd.load(line, x + tap, 32) * simd.get_item(taps, tap)
            simd.store(output, y * width + x, total >> shift, width - x)


def halve_resolution(device: Device, planes: Array, repeat_count: int = 1) -> Array:
    """Replace each 2 × 2 pixels of uint8 `planes` [..., H, W] by their rounded mean, `repeat_count` times.

    An odd last row or column is dropped.
    """
    for _ in range(repeat_count):
        *leading_shape, height, width = planes.shape
        output = device.xp.empty((*leading_shape, height // 2, width // 2), np.uint8)
        if device.cuda:
            launch_config = configure_pixel_threads(height // 2, width // 2, math.prod(leading_shape))
            device.launch("smoothing.halve_resolution", *launch_config, planes, height, width, output)
        else:
            rows = np.ascontiguousarray(planes[..., : height // 2 * 2, :]).reshape(-1, width)
            _halve_resolution(rows, output.reshape(len(rows) // 2, width // 2))
        planes = output
    return planes


@compile_cpu_kernel
def _halve_resolution(rows: np.ndarray, output: np.ndarray) -> None:
    for y in range(len(output)):
        upper, lower, line = rows[2 * y], rows[2 * y + 1], output[y]
        for x in range(len(line)):
            left, right = np.uint64(2 * x), np.uint64(2 * x + 1)
            line[x] = (upper[left] + upper[right] + lower[left] + lower[right] + 2) >> 2
