"""Rasterization of a region's outline on the grid of the tissue map."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import cv2
import numpy as np
import shapely

from gpudcis.utils.geometry import Box

FULL_DETAIL_UM2 = 3e6
"""A larger region keeps an even sample of its superpixels and nuclei, about as many as this area has."""
_FRACTIONAL_BITS = 4


class RasterOutline(NamedTuple):
    """An outline's `rings` in map pixels, with its bounding `box` and the `sample_stride` of its measurements."""

    rings: list[np.ndarray]
    box: Box
    sample_stride: int

    @classmethod
    def from_outlines(
        cls, outlines_um: Sequence[shapely.Geometry], mpp: float, map_shape: tuple[int, ...]
    ) -> list[Self]:
        """Convert `outlines_um` to a map of `map_shape` with `mpp` µm per pixel."""
        outlines, bounds = np.array(outlines_um, object), Box(0, 0, *map_shape)
        parts, part_owners = shapely.get_parts(outlines, return_index=True)
        rings, ring_owners = shapely.get_rings(parts, return_index=True)
        ring_points = np.split(shapely.get_coordinates(rings) / mpp, shapely.get_num_coordinates(rings).cumsum())
        firsts = np.searchsorted(part_owners[ring_owners], np.arange(len(outlines) + 1)).tolist()
        boxes = (shapely.bounds(outlines) / mpp).astype(int)[:, [1, 0, 3, 2]] + np.array([0, 0, 2, 2])
        strides = np.ceil(shapely.area(outlines) / FULL_DETAIL_UM2).astype(int).tolist()
        return [
            cls(ring_points[first:last], Box(*box).clip(bounds), stride)
            for (first, last), box, stride in zip(pairwise(firsts), boxes.tolist(), strides, strict=True)
        ]

    def rasterize_into(self, canvas: np.ndarray, box: Box, value: int, step: int = 1) -> None:
        """Fill the outline with `value` in `canvas`, which holds every `step`-th pixel of `box`."""
        origin = np.array([box.left, box.top]) + 0.5
        rings = [np.rint((ring - origin) / step * (1 << _FRACTIONAL_BITS)).astype(np.int32) for ring in self.rings]
        cv2.fillPoly(canvas, rings, (value,), shift=_FRACTIONAL_BITS)
