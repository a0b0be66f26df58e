"""Construction and repair of polygons, so that they are valid in Shapely and in the viewers."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely
from shapely import Geometry, Polygon

from gpudcis.annotations.annotation import AnnotationFormatError

MAX_COORDINATE = 1e8
# Repair time is quadratic in the self-intersections, so a ring's length is limited relative to its bounding box's.
_MAX_PERIMETER_RATIO = 100
_GRID_PX = 0.01
_SPLINE_STEP_COUNT = 8


def parse_points(coordinates: Any) -> np.ndarray:
    """Return `coordinates` as a float array of shape (n, 2). Raises `ValueError` if they are not pixel positions."""
    points = np.asarray(coordinates, dtype=float)
    if points.size == 0:
        return np.empty((0, 2))
    if points.ndim != 2 or points.shape[1] < 2 or not (np.abs(points[:, :2]) < MAX_COORDINATE).all():
        raise ValueError("its coordinates are not pairs of pixel positions")
    return points[:, :2]


def build_polygon(shell: np.ndarray, holes: Sequence[np.ndarray] = ()) -> Geometry:
    """Return the valid area inside `shell` and outside `holes`; empty if `shell` has fewer than 3 points.

    Rings are (n, 2) arrays, and may be open or self-intersecting. Raises `AnnotationFormatError` if a ring is too
    tangled to repair.
    """
    if len(shell) < 3:
        return Polygon()
    polygon = Polygon(shell, [hole for hole in holes if len(hole) >= 3])
    if polygon.is_valid:
        return polygon
    for ring in shapely.get_rings(polygon):
        if ring.length > _MAX_PERIMETER_RATIO * ring.envelope.length and not ring.is_simple:
            raise AnnotationFormatError(
                "an outline is a scribble that crosses itself too often to repair; draw it again"
            )
    return _repair_outline(polygon)


def build_ellipse(corners: np.ndarray) -> Geometry:
    """Return the axis-aligned ellipse inscribed in the bounding box of `corners`, an (n, 2) array."""
    low, high = corners.min(axis=0), corners.max(axis=0)
    angles = np.linspace(0, 2 * np.pi, 128, endpoint=False)
    return build_polygon((low + high) / 2 + (high - low) / 2 * np.column_stack([np.cos(angles), np.sin(angles)]))


def interpolate_spline(points: np.ndarray) -> np.ndarray:
    """Return a ring along the closed Catmull-Rom spline through `points`, an (n, 2) array, which is how ASAP draws."""
    if len(points) < 3:
        return points
    previous, start, end, following = (np.roll(points, -offset, axis=0)[:, None] for offset in (-1, 0, 1, 2))
    t = np.linspace(0, 1, _SPLINE_STEP_COUNT, endpoint=False)[:, None]
    quadratic, cubic = 2 * previous - 5 * start + 4 * end - following, 3 * (start - end) + following - previous
    return (start + t * (end - previous + t * (quadratic + t * cubic)) / 2).reshape(-1, 2)


def translate_outline(outline: Geometry, x: float, y: float) -> Geometry:
    """Return `outline` translated by `x` and `y` pixels."""
    return shapely.transform(outline, lambda points: points + np.array([x, y])) if x or y else outline


def get_polygons(outline: Geometry) -> list[Polygon]:
    """Return the non-empty polygons in `outline`, without its points and lines."""
    parts = shapely.get_parts(shapely.get_parts(outline))
    return [part for part in parts if isinstance(part, Polygon) and not part.is_empty]


def snap_to_grid(outline: Geometry) -> list[Polygon]:
    """Return the polygons of `outline` on the 0.01 px grid to which QuPath snaps, valid after rounding."""
    rounded = shapely.transform(outline, lambda points: points.round(2))
    return get_polygons(rounded if rounded.is_valid else shapely.set_precision(_repair_outline(outline), _GRID_PX))


def _repair_outline(outline: Geometry) -> Geometry:
    return shapely.make_valid(outline, method="structure", keep_collapsed=False)
