"""Checks of one source against a reference source that has opened the same file."""

import numpy as np

from gpudcis.slides.base import TileSource
from gpudcis.slides.formats.codecs import list_largest_tiles
from gpudcis.slides.stored_tiles import StoredTiles
from gpudcis.slides.tile_cache import TileCache
from gpudcis.utils.geometry import Box


def measure_color_difference(source: TileSource, reference: TileSource) -> float:
    """Return the largest difference in a channel's mean, of 255, on the largest level-0 tile that both can decode."""
    tile_sizes, tile_sets = reference.get_tile_sizes(0), (StoredTiles(source), StoredTiles(reference))
    if tile_sizes is None or source.levels[0].shape != reference.levels[0].shape:
        return 0
    for position in list_largest_tiles(tile_sizes):
        box = reference.levels[0].get_visible_box(*position)
        if not any(tile.is_corrupt for tiles in tile_sets for tile in tiles.list_tiles(0, box)):
            actual, expected = (tiles.read_region(0, box).mean(axis=(0, 1)) for tiles in tile_sets)
            return float(np.abs(actual - expected).max())
    return 0


def find_lost_boxes(reference: TileSource) -> list[Box]:
    """Return the level-0 box of each absent level-0 tile of `reference` that hides tissue."""
    tile_sizes, tile_cache = reference.get_tile_sizes(0), TileCache(reference)
    for position in [] if tile_sizes is None else np.argwhere(tile_sizes == 0).tolist():
        tile_cache.read_region(0, 1, reference.levels[0].get_visible_box(*position))
    return [Box(top, left, bottom, right) for left, top, right, bottom in tile_cache.unread_boxes]
