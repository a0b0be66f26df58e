"""Conversion of compressed strips to tiles. A strip spans the slide, so each region would decode it again."""

import os
import tempfile
import threading
from pathlib import Path

import numpy as np

from gpudcis.errors import SlideError
from gpudcis.slides.base import CorruptTileError, Level, TileSource
from gpudcis.slides.tile_cache import TileCache
from gpudcis.utils.geometry import Box

TILE_SIDE = 256
MAX_CACHED_PIXELS = 32_000_000
"""A level up to this size fits in the tile cache, and is not converted."""


def retile_strips(source: TileSource, path: Path) -> TileSource:
    """Return a tiled view of `source`, the stripped TIFF at `path`; or `source` itself if it is small."""
    height, width = source.levels[0].shape
    return source if height * width <= MAX_CACHED_PIXELS else _RetiledSource(source, path)


class _RetiledSource(TileSource):
    """Decodes each band of strips once, into an anonymous temporary file."""

    def __init__(self, strips: TileSource, path: Path) -> None:
        self.format, self.focal_plane_count = strips.format, strips.focal_plane_count
        self.mpp, self.mpp_source, self.icc_profile = strips.mpp, strips.mpp_source, strips.icc_profile
        self.levels = [Level(level.shape, level.scale, (TILE_SIDE, TILE_SIDE)) for level in strips.levels]
        self._path, self._strips, self._lock = path, TileCache(strips), threading.Lock()
        self._file = tempfile.TemporaryFile(buffering=TILE_SIDE * TILE_SIDE * 3)  # noqa: SIM115
        self._band_starts: dict[tuple[int, int], int | None] = {}

    def read_tile(self, level: int, row: int, column: int, downsample: int) -> np.ndarray:
        with self._lock:
            if (level, row) not in self._band_starts:
                self._band_starts[level, row] = self._store_band(level, row)
        if (start := self._band_starts[level, row]) is None:
            raise CorruptTileError
        size = TILE_SIDE * TILE_SIDE * 3
        data = os.pread(self._file.fileno(), size, start + column * size)
        return np.frombuffer(data, np.uint8).reshape(TILE_SIDE, TILE_SIDE, 3)

    def close(self) -> None:
        self._strips.close()
        self._file.close()

    def _store_band(self, level: int, row: int) -> int | None:
        grid = self.levels[level]
        height, width = grid.shape
        box = Box(row * TILE_SIDE, 0, min((row + 1) * TILE_SIDE, height), width)
        band = self._strips.read_region(level, 1, box)
        if self._strips.has_unread_tiles(level, box):
            return None
        band = np.pad(band, ((0, TILE_SIDE - len(band)), (0, -width % TILE_SIDE), (0, 0)))
        try:
            start = self._file.tell()
            self._file.write(band.reshape(TILE_SIDE, -1, TILE_SIDE * 3).swapaxes(0, 1).tobytes())
            self._file.flush()
        except OSError as error:
            raise SlideError(
                f"{self._path}: its strips cannot be unpacked in {tempfile.gettempdir()} ({error.strerror}): "
                "set TMPDIR to a larger disk, or save the image as a tiled TIFF"
            ) from error
        return start
