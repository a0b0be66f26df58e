"""Colour and texture statistics of the overview, on cells of 16 µm or more."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import cv2
import numpy as np

from gpudcis.tissue.quality.hues import Hues, compute_densities
from gpudcis.tissue.quality.masks import downsample_mean, map_bands
from gpudcis.utils.geometry import ceil_divide
from gpudcis.utils.thread_pool import ThreadPool

CELL_UM = 16
MAX_FILTER_RADIUS_UM = 14
"""The radius in which the brightest pixel is sought. Tissue has a pale gap within it; pen has none."""
GRAIN_SCALE = 8
MAX_SAMPLE_CELLS = 22_000


@dataclass(frozen=True)
class CellGrid:
    """Statistics of each `cell_um` × `cell_um` cell of the overview, or of a band or a sample of its cells.

    Only uint8 images span the slide. Densities and hues are computed on first use, for a band or a sample.
    """

    cell_um: float
    white_point: np.ndarray
    rgb: np.ndarray
    max_rgb: np.ndarray
    """The mean colour of the brightest pixels within `MAX_FILTER_RADIUS_UM`."""
    grain: np.ndarray
    """The mean absolute difference between a pixel and its 3 × 3 mean, in grey levels times `GRAIN_SCALE`."""

    @classmethod
    def from_rgb(cls, rgb: np.ndarray, mpp: float, white_point: np.ndarray, pool: ThreadPool) -> Self:
        """Compute the statistics of uint8 `rgb` at `mpp` µm/px."""
        step = max(round(CELL_UM / mpp), 2)
        footprint = np.ones((2 * max(int(MAX_FILTER_RADIUS_UM / mpp), 1) + 1,) * 2, np.uint8)

        def reduce_band(rows: slice) -> list[np.ndarray]:
            band = rgb[rows.start * step : rows.stop * step]
            green = cv2.extractChannel(band, 1)
            grain = cv2.convertScaleAbs(cv2.absdiff(green, cv2.blur(green, (3, 3))), alpha=GRAIN_SCALE)
            return [downsample_mean(image, step) for image in (band, cv2.dilate(band, footprint), grain)]

        return cls(step * mpp, white_point, *map_bands(pool, reduce_band, ceil_divide(len(rgb), step), halo=1))

    @cached_property
    def mean_density(self) -> np.ndarray:
        """The float32 optical density of each channel of `rgb`."""
        return compute_densities(self.rgb, self.white_point)

    @cached_property
    def min_density(self) -> np.ndarray:
        """The float32 optical density of each channel of `max_rgb`."""
        return compute_densities(self.max_rgb, self.white_point)

    @cached_property
    def hues(self) -> Hues:
        """The hues of `mean_density`."""
        return Hues.from_densities(self.mean_density)

    @cached_property
    def min_hues(self) -> Hues:
        """The hues of `min_density`."""
        return Hues.from_densities(self.min_density)

    def compute_area_mm2(self, mask: np.ndarray) -> float:
        """Return the area of the cells in `mask`."""
        return np.count_nonzero(mask) * self.cell_um**2 / 1e6

    def downsample_mask(self, mask: np.ndarray | None, mpp: float) -> np.ndarray:
        """Return the cells that are mostly in `mask`, which is at `mpp` µm/px; no cell if it is None."""
        if mask is None:
            return np.zeros(self.grain.shape, bool)
        return downsample_mean(mask * np.uint8(255), round(self.cell_um / mpp)) > 127

    def sample_cells(self, mask: np.ndarray) -> "CellGrid":
        """Return one row of at most `MAX_SAMPLE_CELLS` cells, spread evenly over `mask`, which must not be empty."""
        indices = np.flatnonzero(mask)
        rows, columns = np.divmod(indices[None, :: math.ceil(len(indices) / MAX_SAMPLE_CELLS)], mask.shape[1])
        return self._select_cells((rows, columns))

    def compute_masks(
        self, pool: ThreadPool, function: Callable[["CellGrid"], Sequence[np.ndarray]], halo: int = 0
    ) -> list[np.ndarray]:
        """Apply `function` to bands of the grid, with `halo` extra rows, in parallel; return its masks joined."""
        return map_bands(pool, lambda rows: function(self._select_cells(rows)), len(self.rgb), halo)

    def _select_cells(self, index: slice | tuple[np.ndarray, np.ndarray]) -> "CellGrid":
        return CellGrid(self.cell_um, self.white_point, self.rgb[index], self.max_rgb[index], self.grain[index])
