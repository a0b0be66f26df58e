"""Limiting an analysis to a region of interest, which is in µm here.

Tissue is mapped beyond the region too, so that a duct on its border is scored whole, as it is without a region.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import shapely

from gpudcis.regions.rasterization import RasterOutline
from gpudcis.slides.info import SlideInfo
from gpudcis.tissue.tissue_map import TissueMap
from gpudcis.utils.geometry import Box

CONTEXT_UM = 1500
"""Covers the rest of a duct on the border, and the surroundings from which its stain is normalised."""

type RoiReader = Callable[[SlideInfo], shapely.Geometry]
"""Returns a slide's region of interest in level-0 pixels, or raises `SlideError`."""


def add_context(roi_um: shapely.Geometry) -> shapely.Geometry:
    """Return the area whose tissue must be mapped to analyse `roi_um`."""
    return shapely.union_all(shapely.buffer(shapely.convex_hull(shapely.get_parts(roi_um)), CONTEXT_UM, quad_segs=2))


def clip_tissue(tissue: TissueMap, roi_um: shapely.Geometry) -> TissueMap:
    """Return `tissue` with glass outside `roi_um`."""
    mask = np.zeros(tissue.class_map.shape, np.uint8)
    RasterOutline.from_outlines([roi_um], tissue.mpp, mask.shape)[0].rasterize_into(mask, Box(0, 0, *mask.shape), 255)
    return replace(tissue, class_map=tissue.class_map & mask)


def select_outlines(outlines_um: Sequence[shapely.Geometry], roi_um: shapely.Geometry, min_um2: float) -> np.ndarray:
    """Return the indices of the outlines with at least `min_um2`, or half of their area, inside `roi_um`."""
    outlines = np.array(outlines_um, object)
    inside_um2 = shapely.area(shapely.intersection(outlines, roi_um))
    return np.flatnonzero(inside_um2 >= np.minimum(min_um2, shapely.area(outlines) / 2))


def clip_outline(outline_um: shapely.Geometry, roi_um: shapely.Geometry) -> shapely.Geometry:
    """Return the polygons of `outline_um` inside `roi_um`."""
    if roi_um.covers(outline_um):
        return outline_um
    return shapely.union_all([part for part in shapely.get_parts(outline_um.intersection(roi_um)) if part.area])


def describe_roi(roi_um: shapely.Geometry) -> str:
    """Return the warning that every result limited to `roi_um` carries."""
    return (
        f"Only a region of interest of {roi_um.area / 1e6:.3f} mm² was analysed: "
        "this result says nothing about the rest of the slide."
    )
