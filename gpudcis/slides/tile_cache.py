"""Regions of a level on the host, with lost tiles rebuilt from a finer level or else reported as unread."""

import threading
from functools import cached_property

import cv2
import numpy as np

from gpudcis.slides import stored_tiles
from gpudcis.slides.base import TileSource
from gpudcis.slides.consistency import GapChecker, find_lost_holes, find_valid_levels
from gpudcis.slides.stored_tiles import StoredTile, StoredTiles, assemble_region, cache_tiles
from gpudcis.utils.geometry import Box, ceil_divide

MAX_REBUILD_PIXELS = 1 << 25
_MAX_BLANK_BYTES_PER_PIXEL = 1 / 8
_BLANK_SIZE_SPREAD_BYTES = 16
"""Tiles of one colour are the smallest of their level, and differ in size only by how that colour is coded."""


class TileCache:
    """Reads regions from the tiles of `source`, and records the tiles that are lost. It is thread-safe."""

    def __init__(self, source: TileSource) -> None:
        self.source = source
        self._tiles = StoredTiles(source)
        self._gap_checker = GapChecker(self._tiles)
        self._get_repaired_tile = cache_tiles(self._repair_tile, stored_tiles.CACHE_BYTES // 4)
        self._lock = threading.Lock()
        self._unread: dict[tuple[int, int, int], Box] = {}
        self._blank_candidates: dict[int, np.ndarray] = {}
        for row, column in find_lost_holes(self._tiles):
            self._mark_unread(0, row, column)

    @cached_property
    def valid_levels(self) -> list[int]:
        """The indices of the levels that agree with level 0, in ascending order."""
        return find_valid_levels(self._tiles)

    @property
    def unread_boxes(self) -> list[tuple[int, int, int, int]]:
        """The level-0 (x0, y0, x1, y1) of each tile, or part of one, that is known to be lost so far."""
        with self._lock:
            boxes = {*self.source.lost_boxes, *self._unread.values()}
        return [(box.left, box.top, box.right, box.bottom) for box in sorted(boxes)]

    def read_region(self, level: int, downsample: int, box: Box) -> np.ndarray:
        """Return `box`, which lies inside `level` reduced by `downsample`, as uint8 RGB."""

        def get_rgb(row: int, column: int) -> np.ndarray | None:
            tile = self._tiles.get_tile(level, row, column, downsample)
            return (self._get_repaired_tile(level, row, column, downsample) if tile.has_gap else tile).rgb

        return assemble_region(self.source.levels[level], downsample, box, get_rgb)

    def find_blanked_tiles(self, level: int, rows: range, columns: range) -> np.ndarray:
        """Return a mask of the tiles in `rows` and `columns` that store one colour in place of tissue.

        Another decoder must leave these to `read_region`. Only the level's smallest tiles are decoded to find them.
        """
        if level not in self._blank_candidates:
            self._blank_candidates[level] = self._find_blank_candidates(level)
        mask = self._blank_candidates[level][rows.start : rows.stop, columns.start : columns.stop].copy()
        downsample = self.source.levels[level].downsample_factors[-1]
        for y, x in np.argwhere(mask).tolist():
            key = level, rows[y], columns[x], downsample
            tile = self._tiles.get_tile(*key)
            mask[y, x] = tile.has_gap and self._get_repaired_tile(*key).rgb is not tile.rgb
        return mask

    def has_unread_tiles(self, level: int, box: Box) -> bool:
        """Return whether a tile of `level` that overlaps `box` is known to be lost."""
        return any((level, *position) in self._unread for position in self.source.levels[level].list_tiles(box))

    def close(self) -> None:
        """Empty the caches and close the source."""
        for load_tile in (self._tiles.get_tile, self._get_repaired_tile):
            load_tile.cache_clear()  # type: ignore[attr-defined]
        self.source.close()

    def _find_blank_candidates(self, level: int) -> np.ndarray:
        grid, tile_sizes = self.source.levels[level], self.source.get_tile_sizes(level)
        if tile_sizes is None:
            return np.zeros(grid.grid_shape, bool)
        max_size = int(grid.tile_shape[0] * grid.tile_shape[1] * _MAX_BLANK_BYTES_PER_PIXEL)
        min_size = tile_sizes[tile_sizes > 0].min(initial=max_size)
        return (tile_sizes > 0) & (tile_sizes <= min_size + _BLANK_SIZE_SPREAD_BYTES)

    def _repair_tile(self, level: int, row: int, column: int, downsample: int) -> StoredTile:
        tile = self._tiles.get_tile(level, row, column, downsample)
        # Scanners omit some reduced tiles that cover tissue, so an absent one is rebuilt without further evidence.
        can_rebuild = self._can_rebuild(level, row, column)
        is_lost = tile.is_corrupt or (tile.rgb is None and can_rebuild)
        if not is_lost and not self._gap_checker.hides_tissue(level, row, column, tile):
            return tile
        if can_rebuild and (rgb := self._rebuild_tile(level, row, column, downsample)) is not None:
            return StoredTile(rgb)
        self._mark_unread(level, row, column, tile.transparent_mask, downsample)
        return tile if tile.transparent_mask is not None else StoredTile(None)

    def _can_rebuild(self, level: int, row: int, column: int) -> bool:
        """Return whether a finer level has, or may have, stored tiles under this one."""
        grid = self.source.levels[level]
        for index, finer in enumerate(self.source.levels[:level]):
            box = grid.project_box(grid.get_visible_box(row, column), finer)
            tile_sizes, (height, width) = self.source.get_tile_sizes(index), finer.tile_shape
            rows = slice(box.top // height, ceil_divide(box.bottom, height))
            columns = slice(box.left // width, ceil_divide(box.right, width))
            if all(box.shape) and (tile_sizes is None or tile_sizes[rows, columns].any()):
                return True
        return False

    def _rebuild_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray | None:
        """Compute a reduced tile from the next finer valid level; None if that would take too much memory."""
        finer_index = max(index for index in self.valid_levels if index < level)
        grid, finer = self.source.levels[level], self.source.levels[finer_index]
        tile_box = grid.get_visible_box(row, column)
        box = grid.project_box(tile_box, finer)
        if not 0 < box.shape[0] * box.shape[1] <= MAX_REBUILD_PIXELS:
            return None
        # A padded level extends past the finer one.
        covered = finer.project_box(box, grid).clip(tile_box)
        size = [max(ceil_divide(side, downsample), 1) for side in covered.shape[::-1]]
        rgb = cv2.resize(self.read_region(finer_index, 1, box), size, interpolation=cv2.INTER_AREA)
        bottom, right = (
            ceil_divide(side, downsample) - size for side, size in zip(tile_box.shape, rgb.shape, strict=False)
        )
        return cv2.copyMakeBorder(rgb, 0, bottom, 0, right, cv2.BORDER_REPLICATE)

    def _mark_unread(
        self, level: int, row: int, column: int, mask: np.ndarray | None = None, downsample: int = 1
    ) -> None:
        grid = self.source.levels[level]
        box = grid.get_visible_box(row, column)
        if mask is not None:
            left, top, width, height = (value * downsample for value in cv2.boundingRect(mask.astype(np.uint8)))
            box = Box(box.top + top, box.left + left, box.top + top + height, box.left + left + width)
        with self._lock:
            self._unread[level, row, column] = grid.project_box(box, self.source.levels[0])
