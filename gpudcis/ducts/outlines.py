"""From clusters to polygons: each concave hull with the superpixels on its rim, split where two ducts touch.

A slide has thousands of clusters, so each takes only a few calls, and those release the GIL.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from shapely import Polygon

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts.clusters import Cluster
from gpudcis.ducts.necks import split_at_necks
from gpudcis.kernels.launch import compile_cpu_kernel

RASTER_MPP = 4.0
MAX_RASTER_PIXELS = 4_000_000
"""A larger cluster is rasterized at a multiple of `RASTER_MPP`."""
SMALL_HOLE_UM2 = 3500
ROUND_HOLE_SOLIDITY = 0.9
_SUBPIXEL_SCALE = 8


class _TracedPolygon(NamedTuple):
    rings: list[np.ndarray]
    """The shell and then the holes, as int32 [n, 1, 2] contours of a part's mask at twice its resolution."""
    placement: tuple[float, ...]
    """The (x, y) origin of the part in its raster, the (x, y) origin of the raster in µm, and its pixel size."""


def outline_clusters(
    clusters: Sequence[Cluster], extent_um: tuple[float, float], settings: AnalysisSettings
) -> list[Polygon]:
    """Return the valid polygons of `clusters`, in µm, that reach the minimum region area within `extent_um`."""
    traced = [polygon for cluster in clusters for polygon in _trace_cluster(cluster, extent_um, settings)]
    if not traced:
        return []
    contours = [ring for polygon in traced for ring in polygon.rings]
    ring_indices = np.repeat(np.arange(len(contours)), list(map(len, contours)))
    rings = shapely.linearrings((np.concatenate(contours)[:, 0] + 0.5) / 2, indices=ring_indices)
    polygon_indices = np.repeat(np.arange(len(traced)), [len(polygon.rings) for polygon in traced])
    outlines = shapely.polygons(rings, indices=polygon_indices)
    is_invalid = ~shapely.is_valid(outlines)
    outlines[is_invalid] = shapely.make_valid(outlines[is_invalid], method="structure", keep_collapsed=False)
    points, owners = shapely.get_coordinates(outlines, return_index=True)
    placements = np.array([polygon.placement for polygon in traced])[owners]
    shapely.set_coordinates(outlines, (points + placements[:, :2]) * placements[:, 4:] + placements[:, 2:4])
    is_outside = (shapely.bounds(outlines)[:, 2:] > extent_um).any(axis=1)
    outlines[is_outside] = shapely.intersection(outlines[is_outside], shapely.box(0, 0, *extent_um))
    parts = shapely.get_parts(outlines)
    return parts[shapely.area(parts) >= settings.least_region_um2].tolist()


def _trace_cluster(
    cluster: Cluster, extent_um: tuple[float, float], settings: AnalysisSettings
) -> Iterator[_TracedPolygon]:
    spacing = settings.fine_superpixel_um
    left, top, right, bottom = (
        edge + sign * 3 * spacing for edge, sign in zip(cluster.bounds, (-1, -1, 1, 1), strict=True)
    )
    mpp = RASTER_MPP * math.ceil(math.sqrt((right - left) * (bottom - top) / MAX_RASTER_PIXELS) / RASTER_MPP)
    left, top = max(left // mpp * mpp, 0.0), max(top // mpp * mpp, 0.0)
    shape = math.ceil((min(bottom, extent_um[1]) - top) / mpp), math.ceil((min(right, extent_um[0]) - left) / mpp)
    mask = np.zeros(shape, np.uint8)
    _draw_cluster(cluster.points, cluster.members, cluster.triangles, left, top, mpp, mask)
    # Dilation by a superpixel's width and erosion by half of it add the rim's superpixels and close their gaps.
    closed = cv2.erode(cv2.dilate(mask, _make_disk(1.05 * spacing / mpp)), _make_disk(0.55 * spacing / mpp))
    smoothed = (cv2.GaussianBlur(closed, (0, 0), 0.6 * spacing / mpp) > 120).view(np.uint8)
    _fill_lumens(smoothed, mpp)
    for origin, part in split_at_necks(smoothed, mpp):
        for rings in _trace_rings(part, settings.least_region_um2 / mpp**2):
            yield _TracedPolygon(rings, (*origin, left, top, mpp))


@cache
def _make_disk(radius: float) -> np.ndarray:
    y, x = np.ogrid[-int(radius) : int(radius) + 1, -int(radius) : int(radius) + 1]
    return (x * x + y * y <= radius * radius).astype(np.uint8)


@compile_cpu_kernel
def _draw_cluster(
    points: np.ndarray,
    members: np.ndarray,
    triangles: np.ndarray,
    left: float,
    top: float,
    mpp: float,
    mask: np.ndarray,
) -> None:
    """Set to 255 the pixels of the member points, of the triangles' sides, and those whose centres they contain."""
    height, width = mask.shape
    for point in members:
        y, x = int((points[point, 1] - top) // mpp), int((points[point, 0] - left) // mpp)
        mask[min(max(y, 0), height - 1), min(max(x, 0), width - 1)] = 255

    def locate(point: int, axis: int, origin: float) -> int:
        return int(np.rint(((points[point, axis] - origin) / mpp - 0.5) * _SUBPIXEL_SCALE))

    def round_to_pixel(position: int) -> int:
        return (position + _SUBPIXEL_SCALE // 2) // _SUBPIXEL_SCALE

    for triangle in range(len(triangles)):
        first, second, third = triangles[triangle, 0], triangles[triangle, 1], triangles[triangle, 2]
        xs = (
            round_to_pixel(locate(first, 0, left)),
            round_to_pixel(locate(second, 0, left)),
            round_to_pixel(locate(third, 0, left)),
        )
        ys = (
            round_to_pixel(locate(first, 1, top)),
            round_to_pixel(locate(second, 1, top)),
            round_to_pixel(locate(third, 1, top)),
        )
        for side in range(3):
            x, y, end_x, end_y = xs[side], ys[side], xs[(side + 1) % 3], ys[(side + 1) % 3]
            if end_x < x:
                x, y, end_x, end_y = end_x, end_y, x, y
            dx, dy, step_y = end_x - x, abs(end_y - y), 1 if end_y > y else -1
            major, minor = max(dx, dy), min(dx, dy)
            error = major - 2 * minor
            for _ in range(major + 1):  # Bresenham's line, from the left.
                if 0 <= y < height and 0 <= x < width:
                    mask[y, x] = 255
                x, y = x + (dx >= dy or error < 0), y + step_y * (dy > dx or error < 0)
                error += 2 * major * (error < 0) - 2 * minor
        for y in range(max(min(ys), 0), min(max(ys) + 1, height)):
            for x in range(max(min(xs), 0), min(max(xs) + 1, width)):
                turns = 0
                for side in range(3):
                    other = (side + 1) % 3
                    turns += (
                        1 if (xs[other] - xs[side]) * (y - ys[side]) > (ys[other] - ys[side]) * (x - xs[side]) else -1
                    )
                if abs(turns) == 3:
                    mask[y, x] = 255


def _fill_lumens(mask: np.ndarray, mpp: float) -> None:
    """Fill small or convex holes in place. The stroma between adjacent ducts is concave, and stays a hole."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for index in np.flatnonzero(hierarchy[0, :, 3] >= 0).tolist() if len(contours) > 1 else ():
        hole, area = contours[index], cv2.contourArea(contours[index])
        if area * mpp**2 < SMALL_HOLE_UM2 or area >= ROUND_HOLE_SOLIDITY * cv2.contourArea(cv2.convexHull(hole)):
            cv2.fillPoly(mask, [hole], (1,))


def _trace_rings(mask: np.ndarray, min_area: float) -> Iterator[list[np.ndarray]]:
    """Yield the smooth rings of each polygon of `mask` that has `min_area` pixels, as in `_TracedPolygon`."""
    if np.count_nonzero(mask) < 0.8 * min_area:
        return
    # OpenCV's contours pass through pixel centres; upsampling brings them close to the pixel edges.
    doubled = cv2.medianBlur(cv2.resize(mask, None, fx=2, fy=2, interpolation=cv2.INTER_NEAREST), 5)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings_by_parent: dict[int, dict[int, np.ndarray]] = {}
    for index, contour in enumerate(contours):
        if len(ring := cv2.approxPolyDP(contour, 1.0, True)) >= 3:
            rings_by_parent.setdefault(int(hierarchy[0, index, 3]), {})[index] = ring
    for index, shell in rings_by_parent.get(-1, {}).items():
        if cv2.contourArea(contours[index]) >= 4 * min_area:
            yield [shell, *rings_by_parent.get(index, {}).values()]
