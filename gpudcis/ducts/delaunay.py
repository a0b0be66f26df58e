"""Delaunay triangulation by insertion and edge flips (Lawson, 1977). Qhull takes over ten times as long."""

from typing import NamedTuple

import numpy as np

from gpudcis.kernels.launch import compile_cpu_kernel

_FRAME = 300 * np.array([[-1.0, -1.0], [2.0, -1.0], [-1.0, 2.0]])
"""The corners of the first triangle, in multiples of the points' extent."""
_MIN_EXTENT = 100.0
"""In µm. It keeps the frame too distant to pass for a neighbour of points that nearly coincide."""
_BAND_COUNT = 48


class Triangulation(NamedTuple):
    """A triangulation that fills a frame."""

    triangles: np.ndarray
    """int32 [n, 3] indices of points. The three corners of the enclosing frame follow the points."""
    neighbours: np.ndarray
    """The index of the triangle opposite each corner, or -1 outside the frame."""
    points: np.ndarray
    """The points and the frame's corners, translated to the origin."""


def triangulate_points(points: np.ndarray) -> Triangulation:
    """Triangulate distinct float64 [n, 2] `points` within a distant triangular frame."""
    local = points - points.min(axis=0)
    extent = max(local.max(), _MIN_EXTENT)
    # Each point is located by a walk from the previous one, so the order is serpentine. Sparse subsets come first,
    # which keeps the flips local.
    band, indices = local[:, 1] * (_BAND_COUNT / extent) // 1, np.arange(len(points))
    density_level = (indices % 8 > 0).astype(int) + (indices % 64 > 0)
    order = np.argsort(density_level * 2 * _BAND_COUNT + band + np.abs(band % 2 - local[:, 0] / extent))
    local = np.concatenate([local, extent * _FRAME])
    corners, reverses = np.empty((2, 6 * len(points) + 3), np.int32)
    _insert_points(local, order, corners, reverses, np.empty(len(local), np.int64))
    return Triangulation(corners.reshape(-1, 3), np.roll(reverses.reshape(-1, 3) // 3, -1, axis=1), local)


@compile_cpu_kernel
def _insert_points(
    points: np.ndarray, order: np.ndarray, corners: np.ndarray, reverses: np.ndarray, stack: np.ndarray
) -> None:
    """Half-edge e starts at `corners[e]`, in anticlockwise triangle e // 3. Its reverse is `reverses[e]`, or -1."""
    for edge in range(3):
        corners[edge], reverses[edge] = len(order) + edge, -1
    base = 0
    for index in range(len(order)):
        point = order[index]
        x, y = points[point, 0], points[point, 1]
        side = 0
        while side < 3:
            start, end = corners[base + side], corners[base + (side + 1) % 3]
            if (points[start, 0] - x) * (points[end, 1] - y) < (points[start, 1] - y) * (points[end, 0] - x):
                base, side = reverses[base + side] // 3 * 3, 0
            else:
                side += 1

        # Split that triangle in three. From here on, a triangle at the point has it last, opposite its first edge.
        bases = base, 6 * index + 3, 6 * index + 6
        old_corners = corners[base], corners[base + 1], corners[base + 2]
        old_reverses = reverses[base], reverses[base + 1], reverses[base + 2]
        for side in range(3):
            edge, following = bases[side], bases[(side + 1) % 3]
            corners[edge], corners[edge + 1], corners[edge + 2] = old_corners[side], old_corners[(side + 1) % 3], point
            reverses[edge], reverses[edge + 1], reverses[following + 2] = old_reverses[side], following + 2, edge + 1
            if reverses[edge] >= 0:
                reverses[reverses[edge]] = edge
            stack[side] = edge

        stack_size = 3
        while stack_size:
            stack_size -= 1
            edge = stack[stack_size]
            reverse = reverses[edge]
            if reverse < 0:
                continue
            other = reverse // 3 * 3
            first, second = other + (reverse + 1) % 3, other + (reverse + 2) % 3
            start, end, apex = corners[edge], corners[edge + 1], corners[second]
            ax, ay, bx, by = points[start, 0] - x, points[start, 1] - y, points[apex, 0] - x, points[apex, 1] - y
            cx, cy = points[end, 0] - x, points[end, 1] - y
            in_circle = (ax * ax + ay * ay) * (bx * cy - by * cx) + (bx * bx + by * by) * (cx * ay - cy * ax)
            if in_circle + (cx * cx + cy * cy) * (ax * by - ay * bx) > 0:
                corners[edge + 1], corners[other], corners[other + 1], corners[other + 2] = apex, apex, end, point
                for new_edge, new_reverse in (
                    (edge, reverses[first]),
                    (other, reverses[second]),
                    (other + 1, reverses[edge + 1]),
                    (edge + 1, np.int32(other + 2)),
                ):
                    reverses[new_edge] = new_reverse
                    if new_reverse >= 0:
                        reverses[new_reverse] = new_edge
                stack[stack_size + 1] = other
                stack_size += 2
