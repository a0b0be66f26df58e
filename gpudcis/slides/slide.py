"""An open slide: RGB at any pixel size, on the device."""

import math
from pathlib import Path
from typing import Protocol, Self

import numpy as np

from gpudcis.kernels.color_table import apply_color_table
from gpudcis.kernels.device import Array, Device
from gpudcis.kernels.resample import compute_area_taps, resample_rgb
from gpudcis.slides.base import WHITE
from gpudcis.slides.info import SlideInfo
from gpudcis.slides.tile_cache import TileCache
from gpudcis.utils.geometry import Box

LEVEL_TOLERANCE = 1.06
"""A level this much coarser than requested is acceptable: the next finer one costs four times as much."""
MAX_CHUNK_SIDE = 4608
"""The limit on stored pixels per side that are held at once, which bounds memory without a pyramid."""


class RegionReader(Protocol):
    """Decodes the stored pixels of a level into an array on the device."""

    name: str

    def get_downsample_factors(self, level: int) -> tuple[int, ...]:
        """Return the factors by which this reader can reduce `level` while it decodes."""

    def read_region(self, level: int, downsample: int, box: Box) -> Array:
        """Return `box`, which lies inside `level` reduced by `downsample`, as new contiguous uint8 RGB."""

    def close(self) -> None: ...


class HostReader:
    """A `RegionReader` that decodes on the CPU, and uploads if `device` is a GPU."""

    def __init__(self, name: str, tile_cache: TileCache, device: Device) -> None:
        self.name, self.tile_cache, self.device = name, tile_cache, device

    def get_downsample_factors(self, level: int) -> tuple[int, ...]:
        return self.tile_cache.source.levels[level].downsample_factors

    def read_region(self, level: int, downsample: int, box: Box) -> Array:
        return self.device.xp.asarray(self.tile_cache.read_region(level, downsample, box))

    def close(self) -> None:
        pass


class Slide(Protocol):
    """What the analysis needs of a slide: RGB regions at any pixel size, on `device`."""

    path: Path
    info: SlideInfo
    """Of the underlying file."""
    device: Device

    @property
    def unread_boxes(self) -> list[tuple[int, int, int, int]]:
        """The level-0 (x0, y0, x1, y1) boxes that are known so far to be corrupt or lost, and were read as white."""

    @property
    def extent_um(self) -> tuple[float, float]:
        """The width and height in µm."""

    def get_shape(self, mpp: float) -> tuple[int, int]:
        """Return the height and width of the grid of square `mpp` µm pixels that covers the slide."""

    def read_region(self, mpp: float, y: int, x: int, height: int, width: int) -> Array:
        """Return a region of that grid as uint8 (height, width, 3) RGB; pixels outside the slide are white."""


class PyramidSlide:
    """A `Slide` that resamples the levels of an open file. It is thread-safe, and a context manager.

    `color_table`, from `build_srgb_table`, is applied to the pixels of every decoder.
    """

    def __init__(
        self,
        path: Path,
        info: SlideInfo,
        device: Device,
        tile_cache: TileCache,
        reader: RegionReader,
        color_table: np.ndarray | None = None,
    ) -> None:
        self.path, self.info, self.device = path, info, device
        self.warnings: list[str] = []
        self._tile_cache, self._reader = tile_cache, reader
        self._levels = tile_cache.valid_levels
        self._color_table = None if color_table is None else device.xp.asarray(color_table)
        device.synchronise()  # Other streams will read the table.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the decoder and the file."""
        self._reader.close()
        self._tile_cache.close()

    @property
    def decoder(self) -> str:
        """The decoder's name; `nvimgcodec+tiff` means that the second has read some regions as a fallback."""
        return self._reader.name

    @property
    def unread_boxes(self) -> list[tuple[int, int, int, int]]:
        """The level-0 (x0, y0, x1, y1) boxes that are known so far to be corrupt or lost, and were read as white."""
        return self._tile_cache.unread_boxes

    @property
    def extent_um(self) -> tuple[float, float]:
        """The width and height in µm."""
        return self.info.width * self.info.mpp[0], self.info.height * self.info.mpp[1]

    def get_shape(self, mpp: float) -> tuple[int, int]:
        """Return the height and width of the grid of square `mpp` µm pixels that covers the slide."""
        height, width = self.info.height * self.info.mpp[1] / mpp, self.info.width * self.info.mpp[0] / mpp
        return math.ceil(round(height, 6)), math.ceil(round(width, 6))

    def read_region(self, mpp: float, y: int, x: int, height: int, width: int) -> Array:
        """Return a region of that grid as uint8 RGB, white outside the slide. No pixel depends on the bounds."""
        window = Box(int(y), int(x), int(y + height), int(x + width))
        inside = window.clip(Box(0, 0, *self.get_shape(mpp)))
        level, downsample, ratio = self._select_level(mpp)
        step_y, step_x = (max(1, int(MAX_CHUNK_SIDE / axis_ratio)) for axis_ratio in ratio)
        chunks = [
            Box(top, left, top + step_y, left + step_x).clip(inside)
            for top in range(inside.top, inside.bottom, step_y)
            for left in range(inside.left, inside.right, step_x)
        ]
        if chunks == [window]:
            return self._read_chunk(level, downsample, ratio, window)
        rgb = self.device.xp.full((*window.shape, 3), WHITE, np.uint8)
        for chunk in chunks:
            rgb[chunk.get_slices_within(window)] = self._read_chunk(level, downsample, ratio, chunk)
        return rgb

    def _select_level(self, mpp: float) -> tuple[int, int, tuple[float, float]]:
        """Return the cheapest sufficient level and downsample, and their pixels per output pixel (y, x)."""

        def compute_ratio(level: int, downsample: int) -> tuple[float, float]:
            scale_y, scale_x = self._tile_cache.source.levels[level].scale
            size_x, size_y = self.info.mpp
            return round(mpp / (size_y * scale_y * downsample), 9), round(mpp / (size_x * scale_x * downsample), 9)

        level = max(
            (candidate for candidate in self._levels if min(compute_ratio(candidate, 1)) * LEVEL_TOLERANCE >= 1),
            default=0,
        )
        factors = self._reader.get_downsample_factors(level)
        downsample = max(
            (candidate for candidate in factors if min(compute_ratio(level, candidate)) * LEVEL_TOLERANCE >= 1),
            default=1,
        )
        return level, downsample, compute_ratio(level, downsample)

    def _read_chunk(self, level: int, downsample: int, ratio: tuple[float, float], box: Box) -> Array:
        rgb = self._read_resampled(level, downsample, ratio, box)
        return rgb if self._color_table is None else apply_color_table(self.device, rgb, self._color_table)

    def _read_resampled(self, level: int, downsample: int, ratio: tuple[float, float], box: Box) -> Array:
        if ratio == (1, 1):
            return self._read_stored(level, downsample, box)
        rows, columns = (
            compute_area_taps(box.top, box.shape[0], ratio[0]),
            compute_area_taps(box.left, box.shape[1], ratio[1]),
        )
        (top, bottom), (left, right) = rows.span, columns.span
        return resample_rgb(
            self.device, self._read_stored(level, downsample, Box(top, left, bottom, right)), rows, columns
        )

    def _read_stored(self, level: int, downsample: int, box: Box) -> Array:
        """Past the level's edge its last pixels repeat: a tile's own padding can be any colour."""
        height, width = (max(1, side // downsample) for side in self._tile_cache.source.levels[level].shape)
        top, left = min(max(box.top, 0), height - 1), min(max(box.left, 0), width - 1)
        inside = Box(top, left, min(max(box.bottom, 1), height), min(max(box.right, 1), width))
        pixels = self._reader.read_region(level, downsample, inside)
        if inside == box:
            return pixels
        margins = [
            (before := max(0, start - requested), total - available - before)
            for start, requested, total, available in zip(inside[:2], box[:2], box.shape, inside.shape, strict=True)
        ]
        return self.device.xp.pad(pixels, (*margins, (0, 0)), mode="edge")
