"""Image pyramids for the viewer. Level 0 is the finest, and each further level halves the resolution."""

import math
import threading
from dataclasses import dataclass

import cv2
import numpy as np

from gpudcis.utils.geometry import Box, ceil_divide, get_slices

TILE_SIDE = 256


@dataclass(frozen=True)
class TileGrid:
    """Square pixels of `mpp` µm at level 0, over a slide of `extent_um` (width, height)."""

    extent_um: tuple[float, float]
    mpp: float

    @property
    def max_level(self) -> int:
        """The first level that fits in one tile."""
        return max(0, math.ceil(math.log2(max(self.get_shape(0)) / TILE_SIDE)))

    def get_shape(self, level: int) -> tuple[int, int]:
        """Return the height and width of `level`."""
        width, height = (ceil_divide(math.ceil(round(side / self.mpp, 6)), 2**level) for side in self.extent_um)
        return height, width

    def describe_levels(self) -> dict[str, float]:
        """Return the grid as the viewer's script reads it."""
        height, width = self.get_shape(0)
        return {"width": width, "height": height, "mpp": self.mpp, "maxLevel": self.max_level}

    def get_tile_box(self, level: int, column: int, row: int) -> Box | None:
        """Return the pixels of a tile within `level`; None if the tile does not exist."""
        if not 0 <= level <= self.max_level:
            return None
        box = Box(row * TILE_SIDE, column * TILE_SIDE, (row + 1) * TILE_SIDE, (column + 1) * TILE_SIDE)
        box = box.clip(Box(0, 0, *self.get_shape(level)))
        return box if min(box.shape) > 0 else None


class ImagePyramid:
    """An `image` that covers the whole slide, resized to any level on first use with an OpenCV `interpolation`."""

    def __init__(self, image: np.ndarray, extent_um: tuple[float, float], interpolation: int) -> None:
        self.image, self._interpolation = image, interpolation
        self.grid = TileGrid(extent_um, max(extent_um[0] / image.shape[1], extent_um[1] / image.shape[0]))
        self._levels = {image.shape[:2]: image}
        self._lock = threading.Lock()

    def read_box(self, shape: tuple[int, int], box: Box) -> np.ndarray:
        """Return `box` of the image resized to `shape` (height, width)."""
        with self._lock:
            if shape not in self._levels:
                self._levels[shape] = self._resize_image(shape)
            return self._levels[shape][get_slices(box)]

    def _resize_image(self, shape: tuple[int, int]) -> np.ndarray:
        # Halving is several times faster than INTER_AREA at other ratios, and the coarser levels share its outputs.
        source = self.image
        while self._interpolation != cv2.INTER_NEAREST_EXACT and min(np.divide(source.shape[:2], shape)) >= 2:
            half_shape = source.shape[0] // 2, source.shape[1] // 2
            if half_shape not in self._levels:
                self._levels[half_shape] = cv2.resize(source, half_shape[::-1], interpolation=self._interpolation)
            source = self._levels[half_shape]
        return cv2.resize(source, shape[::-1], interpolation=self._interpolation)
