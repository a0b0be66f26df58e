"""Scanners' own formats, through OpenSlide."""

import ctypes
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import openslide

from gpudcis.slides.base import WHITE, CorruptTileError, Level, TileSource, UnsupportedFormatError
from gpudcis.slides.formats.level_scale import compute_shape_ratio, infer_level_scale, is_whole_tiles
from gpudcis.slides.formats.samples import composite_on_white
from gpudcis.slides.pixel_size import parse_pixel_size
from gpudcis.slides.pool import HandlePool

TILE_SIDE = 512
CACHE_BYTES = 64 << 20
_PLAIN_GRID_VENDORS = ("aperio", "dicom", "generic-tiff")
"""For these, OpenSlide takes a level's stored shape at face value, even if it is padded to whole tiles."""


def detect_vendor(path: Path) -> str | None:
    """Return OpenSlide's name for the format of the file at `path`, or None if it does not recognise it."""
    return openslide.OpenSlide.detect_format(path)


class OpenSlideSource(TileSource):
    """The slide at `path`. Raises `UnsupportedFormatError` if OpenSlide cannot open it."""

    def __init__(self, path: Path) -> None:
        self._path, self._cache = path, openslide.OpenSlideCache(CACHE_BYTES)
        self._handles = HandlePool(self._open_handle)
        try:
            with self._handles.borrow() as handle:
                properties = dict(handle.properties)
                shapes = [(height, width) for width, height in handle.level_dimensions]
                self._downsamples = handle.level_downsamples
                with suppress(OSError):  # An invalid profile.
                    self.icc_profile = profile.tobytes() if (profile := handle.color_profile) else None
        except openslide.OpenSlideError as error:
            raise UnsupportedFormatError(" ".join(str(error).split())) from error
        if properties.get("zeiss.Information.Image.PixelType") == "Bgr48":
            raise UnsupportedFormatError("it reads 10- to 14-bit CZI samples as nearly black")
        self.format = properties["openslide.vendor"]
        scales = {index: _infer_scale(properties, shapes, index) for index in range(len(shapes))}
        self._level_indices = [index for index, scale in scales.items() if scale]
        self.levels = [Level(shapes[index], scale, (TILE_SIDE, TILE_SIDE)) for index, scale in scales.items() if scale]
        self.mpp = parse_pixel_size(properties.get("openslide.mpp-x"), properties.get("openslide.mpp-y"))
        if self.format == "generic-tiff":
            self.mpp_source = "tiff-tags"
        self.bounds_origin = int(properties.get("openslide.bounds-x", 0)), int(properties.get("openslide.bounds-y", 0))

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray:
        level_index = self._level_indices[level]
        # OpenSlide divides by its own downsample, so this selects the tile even where that is 4.0003.
        x, y = (round(index * TILE_SIDE * self._downsamples[level_index]) for index in (column, row))
        height, width = self.levels[level].get_visible_box(row, column).shape
        bgra = np.empty((height, width, 4), np.uint8)
        buffer = (ctypes.c_uint32 * (height * width)).from_buffer(bgra.data)
        try:
            # The public read_region goes through Pillow, which costs more than decoding JPEG and holds the GIL.
            with self._handles.borrow() as handle:
                openslide.lowlevel._read_region(handle._osr, buffer, x, y, level_index, width, height)
        except openslide.OpenSlideError as error:
            raise CorruptTileError(str(error)) from error
        if bgra.view("<u4").min() >> 24 == WHITE:
            return cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGB)
        return composite_on_white(cv2.cvtColor(bgra, cv2.COLOR_BGRA2RGBA), premultiplied=True)

    def close(self) -> None:
        self._handles.clear()

    def _open_handle(self) -> openslide.OpenSlide:
        handle = openslide.OpenSlide(self._path)
        handle.set_cache(self._cache)
        return handle


def _infer_scale(
    properties: Mapping[str, str], shapes: list[tuple[int, int]], index: int
) -> tuple[float, float] | None:
    height, width = (int(properties.get(f"openslide.level[{index}].tile-{side}", 0)) for side in ("height", "width"))
    is_tiled = index and height and width and properties["openslide.vendor"] in _PLAIN_GRID_VENDORS
    if is_tiled and is_whole_tiles(shapes[index], (height, width)):
        return infer_level_scale(shapes[0], shapes[index], (height, width))
    return compute_shape_ratio(shapes[0], shapes[index])
