"""Comparison of a slide's levels with each other, to find data that one of them has lost.

An absent or blank tile is normally unscanned glass. It is lost tissue if another level shows tissue at its position.
"""

import threading
from collections.abc import Iterator
from functools import cached_property

import cv2
import numpy as np

from gpudcis.slides.base import WHITE, Level
from gpudcis.slides.stored_tiles import StoredTile, StoredTiles
from gpudcis.utils.geometry import Box, get_slices

MIN_STAINED_FRACTION = 0.03
_MIN_MEAN_DIFFERENCE = 8
"""In the green channel, between two levels that contradict each other."""
_MAX_BLANK_RANGE = 16
_MAX_MARGIN_PX = 8
"""One JPEG block, over which the tissue beside a gap rings into it."""
_MAX_RANDOM_PROBES = 256
_EDGE_WIDTH_PX = 16


def find_stained_pixels(rgb: np.ndarray) -> np.ndarray:
    """Return a mask of the pixels of uint8 `rgb` that are strongly coloured, or coloured and darker than the rest."""
    red, green, blue = cv2.split(cv2.blur(rgb, (3, 3)))
    chroma = cv2.max(cv2.max(red, green), blue) - cv2.min(cv2.min(red, green), blue)
    return ((chroma >= 10) & (green <= int(green.max()) - 20)) | ((chroma >= 30) & (green < 180))


def find_valid_levels(tiles: StoredTiles) -> list[int]:
    """Return the indices of the levels that are not blank where level 0 shows tissue. Some converters leave them so."""
    level_indices = range(1, len(tiles.source.levels))
    tile_sizes = tiles.source.get_tile_sizes(0)
    if tile_sizes is not None and tile_sizes[tile_sizes > 0].min(initial=tile_sizes.max()) < tile_sizes.max():
        probes = {index: _list_probes_by_size(tiles, tile_sizes, index) for index in level_indices}
    else:
        probes = dict.fromkeys(level_indices, _list_probes_by_search(tiles) if level_indices else [])
    return [0, *(index for index in level_indices if not any(_is_blank_at(tiles, index, at) for at in probes[index]))]


def find_lost_holes(tiles: StoredTiles) -> Iterator[tuple[int, int]]:
    """Yield the row and column of the absent level-0 tiles that form a hole with tissue right up to its edges.

    A scanner omits only glass, so these are lost even if every level lacks them.
    """
    tile_sizes = tiles.source.get_tile_sizes(0)
    if tile_sizes is None or tile_sizes.all():
        return
    _, labels, statistics, _ = cv2.connectedComponentsWithStats((tile_sizes == 0).astype(np.uint8), connectivity=4)
    for label, (left, top, width, height, _) in enumerate(statistics[1:].tolist(), 1):
        if left and top and top + height < labels.shape[0] and left + width < labels.shape[1]:
            positions = np.argwhere(labels[top : top + height, left : left + width] == label) + np.array([top, left])
            if _count_stained_sides(tiles, positions) >= 3:
                yield from ((row, column) for row, column in positions.tolist())


class GapChecker:
    """Tells from the coarser levels of `tiles` whether a gap in a tile hides tissue. It is thread-safe."""

    def __init__(self, tiles: StoredTiles) -> None:
        self._tiles, self._levels = tiles, tiles.source.levels
        self._thumbnail_lock = threading.Lock()

    def hides_tissue(self, level: int, row: int, column: int, tile: StoredTile) -> bool:
        """Return whether the first coarser image with data there shows tissue in the gap of `tile`."""
        grid = self._levels[level]
        box = grid.get_visible_box(row, column)
        for index in range(level + 1, len(self._levels)):
            coarse_box = grid.project_box(box, self._levels[index])
            coarse_tiles = self._tiles.list_tiles(index, coarse_box) if all(coarse_box.shape) else []
            if any(coarse.rgb is not None and (not coarse.has_gap or _is_partial(coarse)) for coarse in coarse_tiles):
                return _shows_tissue_in_gap(self._tiles.read_region(index, coarse_box), tile)
        with self._thumbnail_lock:
            thumbnail = self._thumbnail
        if thumbnail is None:
            return False
        shape, base_shape = thumbnail.shape[:2], self._levels[0].shape
        thumbnail_level = Level(shape, (base_shape[0] / shape[0], base_shape[1] / shape[1]), shape)
        return _shows_tissue_in_gap(thumbnail[get_slices(grid.project_box(box, thumbnail_level))], tile)

    @cached_property
    def _thumbnail(self) -> np.ndarray | None:
        return self._tiles.source.read_thumbnail()


def _is_partial(tile: StoredTile) -> bool:
    return tile.transparent_mask is not None and not tile.transparent_mask.all()


def _shows_tissue_in_gap(coarse_rgb: np.ndarray, tile: StoredTile) -> bool:
    height, width = coarse_rgb.shape[:2]
    if not height or not width:
        return False
    gap: np.ndarray = np.ones((height, width), np.uint8)
    if tile.transparent_mask is not None:
        gap = cv2.resize(tile.transparent_mask.astype(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST)
    margin = min(_MAX_MARGIN_PX, min(height, width) // 4)
    footprint = np.ones((2 * margin + 1,) * 2, np.uint8)
    interior = cv2.erode(gap, footprint, borderType=cv2.BORDER_CONSTANT, borderValue=(0,)) > 0
    if not interior.any():
        return False
    gap_green = WHITE if tile.rgb is None or tile.transparent_mask is not None else int(tile.rgb[0, 0, 1])
    differs = np.abs(coarse_rgb[..., 1].astype(np.int16) - gap_green) > _MIN_MEAN_DIFFERENCE
    stained = find_stained_pixels(coarse_rgb) & differs
    return bool(stained[interior].mean() >= MIN_STAINED_FRACTION)


def _list_probes_by_size(tiles: StoredTiles, tile_sizes: np.ndarray, level: int) -> list[tuple[int, int]]:
    """Return the level-0 tiles that are largest, and largest relative to the tile of `level` that covers them."""
    base, coarse = tiles.source.levels[0], tiles.source.levels[level]
    coarse_sizes = tiles.source.get_tile_sizes(level)
    scores = [tile_sizes]
    if coarse_sizes is not None:
        rows, columns = (
            ((np.arange(count) + 0.5) * side / scale / coarse_side).astype(int).clip(max=coarse_count - 1)
            for count, side, scale, coarse_side, coarse_count in zip(
                base.grid_shape, base.tile_shape, coarse.scale, coarse.tile_shape, coarse.grid_shape, strict=True
            )
        )
        parent_sizes = coarse_sizes[np.ix_(rows, columns)]
        scores.append(tile_sizes * (parent_sizes > 0) / np.maximum(parent_sizes, 1))
    return [divmod(int(score.argmax()), base.grid_shape[1]) for score in scores]


def _list_probes_by_search(tiles: StoredTiles) -> list[tuple[int, int]]:
    """Return one level-0 tile with tissue, located on the coarsest level or else among random tiles."""
    levels = tiles.source.levels
    for index in (len(levels) - 1, 0):
        row_count, column_count = levels[index].grid_shape
        for tile_index in np.random.default_rng(0).permutation(row_count * column_count)[:_MAX_RANDOM_PROBES]:
            box = levels[index].get_visible_box(*divmod(int(tile_index), column_count))
            stained = find_stained_pixels(tiles.read_region(index, box))
            if stained.mean() > (0 if index else MIN_STAINED_FRACTION):
                y, x = divmod(int(cv2.blur(stained * np.uint8(255), (15, 15)).argmax()), stained.shape[1])
                densest = Box(box.top + y, box.left + x, box.top + y + 1, box.left + x + 1)
                return levels[0].list_tiles(levels[index].project_box(densest, levels[0]))[:1]
    return []


def _has_tissue(rgb: np.ndarray, min_fraction: float = MIN_STAINED_FRACTION) -> bool:
    return bool(find_stained_pixels(rgb).mean() >= min_fraction)


def _is_blank_at(tiles: StoredTiles, level: int, position: tuple[int, int]) -> bool:
    base = tiles.source.levels[0]
    box = base.get_visible_box(*position)
    coarse_box = base.project_box(box, tiles.source.levels[level])
    # An absent or corrupt tile does not invalidate its level: it is rebuilt.
    if min(coarse_box.shape) < 2 or any(tile.rgb is None for tile in tiles.list_tiles(level, coarse_box)):
        return False
    coarse_green = tiles.read_region(level, coarse_box)[..., 1]
    if np.ptp(coarse_green) > _MAX_BLANK_RANGE:
        return False
    rgb = tiles.read_region(0, box)
    return _has_tissue(rgb) and abs(rgb[..., 1].mean() - coarse_green.mean()) > _MIN_MEAN_DIFFERENCE


def _count_stained_sides(tiles: StoredTiles, positions: np.ndarray) -> int:
    """Count the sides of the hole at `positions` on which a neighbouring tile is stained along the shared edge."""
    base, count = tiles.source.levels[0], 0
    for axis, direction in ((0, -1), (0, 1), (1, -1), (1, 1)):
        outermost = positions[positions[:, axis] * direction == (positions[:, axis] * direction).max()]
        edges = list(base.get_visible_box(*outermost[len(outermost) // 2].tolist()))
        edge = edges[axis if direction < 0 else axis + 2]
        edges[axis], edges[axis + 2] = sorted((edge, edge + direction * _EDGE_WIDTH_PX))
        count += _has_tissue(tiles.read_region(0, Box(*edges).clip(Box(0, 0, *base.shape))), min_fraction=0.5)
    return count
