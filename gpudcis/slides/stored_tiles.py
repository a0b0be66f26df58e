"""A source's tiles exactly as they are stored, decoded through an LRU cache."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np
from cachetools import LRUCache, cached

from gpudcis.slides.base import WHITE, CorruptTileError, Level, TileSource
from gpudcis.utils.geometry import Box

CACHE_BYTES = 128 << 20
"""Neighbouring regions share the tiles along their edges."""
_ENTRY_OVERHEAD_BYTES = 512


class StoredTile(NamedTuple):
    """A decoded tile, and what may be missing from it."""

    rgb: np.ndarray | None
    """None if the tile is absent or corrupt."""
    has_gap: bool = False
    """Whether the tile is absent, corrupt, of one colour or partly transparent."""
    transparent_mask: np.ndarray | None = None
    is_corrupt: bool = False


def cache_tiles[Function: Callable[..., StoredTile]](load_tile: Function, max_bytes: int) -> Function:
    """Return `load_tile` behind an LRU cache of `max_bytes`. Threads that request one tile wait for one call."""

    def get_cost(tile: StoredTile) -> int:
        """A tile larger than the cache evicts all others and is still kept."""
        arrays = (array for array in (tile.rgb, tile.transparent_mask) if array is not None)
        return min(_ENTRY_OVERHEAD_BYTES + sum(array.nbytes for array in arrays), max_bytes)

    decorator = cached(LRUCache(max_bytes, get_cost), key=lambda *key: key, condition=threading.Condition())
    return decorator(load_tile)  # type: ignore[return-value]


def assemble_region(
    level: Level, downsample: int, box: Box, get_rgb: Callable[[int, int], np.ndarray | None]
) -> np.ndarray:
    """Return `box` of `level` reduced by `downsample`, from `get_rgb(row, column)`. A tile that is None is white."""
    region = np.empty((*box.shape, 3), np.uint8)
    height, width = level.tile_shape[0] // downsample, level.tile_shape[1] // downsample
    for row, column in level.list_tiles(box, downsample):
        y, x = row * height, column * width
        top, left, bottom, right = (
            max(y, box.top),
            max(x, box.left),
            min(y + height, box.bottom),
            min(x + width, box.right),
        )
        rgb = get_rgb(row, column)
        region[top - box.top : bottom - box.top, left - box.left : right - box.left] = (
            WHITE if rgb is None else rgb[top - y : bottom - y, left - x : right - x]
        )
    return region


class StoredTiles:
    """Decodes the tiles of `source`, and repairs nothing. It is thread-safe."""

    def __init__(self, source: TileSource) -> None:
        self.source = source
        self.get_tile = cache_tiles(self._decode_tile, CACHE_BYTES)

    def read_region(self, level: int, box: Box) -> np.ndarray:
        """Return `box`, which lies inside `level`, as uint8 RGB. Absent and corrupt tiles are white."""
        return assemble_region(
            self.source.levels[level], 1, box, lambda row, column: self.get_tile(level, row, column, 1).rgb
        )

    def list_tiles(self, level: int, box: Box) -> list[StoredTile]:
        """Return the tiles of `level` that overlap `box`."""
        return [self.get_tile(level, *position, 1) for position in self.source.levels[level].list_tiles(box)]

    def _decode_tile(self, level: int, row: int, column: int, downsample: int) -> StoredTile:
        try:
            pixels = self.source.read_tile(level, row, column, downsample)
        except CorruptTileError:
            return StoredTile(None, has_gap=True, is_corrupt=True)
        if pixels is None:
            return StoredTile(None, has_gap=True)
        height, width = self.source.levels[level].get_visible_box(row, column).shape
        if pixels.shape[0] < height // downsample or pixels.shape[1] < width // downsample:
            return StoredTile(None, has_gap=True, is_corrupt=True)
        if pixels.shape[2] == 4:
            mask = pixels[: max(height // downsample, 1), : max(width // downsample, 1), 3] == 0
            rgb = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
            return StoredTile(rgb, has_gap=True, transparent_mask=mask) if mask.any() else StoredTile(rgb)
        return StoredTile(pixels, has_gap=_is_constant(pixels[: height // downsample + 1, : width // downsample + 1]))


def _is_constant(rgb: np.ndarray) -> bool:
    """Judge from a grid of about 16 × 16 pixels, which leaves out the last row and column, as they may be padding."""
    if rgb.item(0, 0, 1) != rgb.item(len(rgb) // 3, rgb.shape[1] // 3, 1):
        return False
    samples = rgb[: -1 : len(rgb) // 16 + 1, : -1 : rgb.shape[1] // 16 + 1].tobytes()
    return samples[3:] == samples[:-3]
