"""Clustering points by pruning their Delaunay triangulation.

Only short edges matter, so the points are triangulated in overlapping tiles, in parallel and in bounded memory.
"""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts.delaunay import triangulate_points
from gpudcis.kernels.components import label_graph_components
from gpudcis.kernels.launch import compile_cpu_kernel
from gpudcis.utils.thread_pool import MapFunction

TILE_UM = 3000
REGROWTH_ROUNDS = 3


class Cluster(NamedTuple):
    """One cluster, as indices into the (x, y) `points` of the whole slide."""

    points: np.ndarray
    members: np.ndarray
    triangles: np.ndarray
    """int32 (n, 3): the triangles that survive pruning. Their union is the concave hull."""
    bounds: list[float]
    """The least x and y of the members, and the greatest."""


def find_clusters(points: np.ndarray, settings: AnalysisSettings, map_function: MapFunction = map) -> Iterator[Cluster]:
    """Yield the clusters of the (n, 2) `points`, in µm, that have enough points to form a region."""
    if len(points) < 3:
        return
    # On a lattice the triangulation is ambiguous, and two tiles might choose differently.
    points = points + np.random.default_rng(0).uniform(-0.02, 0.02, points.shape)
    tile_results = list(
        map_function(partial(_triangulate_tile, points, settings), _split_into_tiles(points, settings.prune_um))
    )
    triangles, links = (np.concatenate(part) for part in zip(*tile_results, strict=True))
    # The relative neighbourhood graph lies between the minimum spanning tree and the triangulation, so under one
    # edge limit all three have the same components.
    triangles = triangles[: _drop_bridging_triangles(triangles, label_graph_components(len(points), links))]
    clusters = label_graph_components(len(points), triangles)
    _regrow_clusters(points, clusters, triangles, links)
    members, member_starts = _group_rows(np.arange(len(points), dtype=np.int32)[:, None].copy(), clusters)
    triangles, triangle_starts = _group_rows(triangles, clusters)
    min_point_count = max(settings.least_region_um2 / settings.fine_superpixel_um**2 / 3, 3)
    large = np.flatnonzero(np.diff(member_starts) >= min_point_count)
    grouped = points.take(members[:, 0], axis=0)
    for cluster in large.tolist():
        rows, owned = (slice(starts[cluster], starts[cluster + 1]) for starts in (member_starts, triangle_starts))
        yield Cluster(points, members[rows, 0], triangles[owned], list(_compute_bounds(grouped[rows])))


def compute_elongations(corners: np.ndarray) -> np.ndarray:
    """Return the axis ratio of the Steiner circumellipse of each triangle in the (n, 3, 2) `corners`."""
    x, y = np.ascontiguousarray(corners.T)  # NumPy reduces slowly along a short last axis.
    squares = (x - x[[1, 2, 0]]) ** 2 + (y - y[[1, 2, 0]]) ** 2
    total = squares.sum(axis=0)
    unevenness = np.sqrt(2 * ((squares - squares[[1, 2, 0]]) ** 2).sum(axis=0))
    return np.sqrt((total + unevenness) / np.maximum(total - unevenness, 1e-6 * total))


def _split_into_tiles(points: np.ndarray, halo: float) -> Iterator[tuple[tuple[int, int], np.ndarray]]:
    """Yield each tile's (column, row), and the indices of the points in it or its halo."""
    for column, strip in _split_into_strips(points[:, 0], halo):
        for row, indices in _split_into_strips(points[strip, 1], halo):
            yield (column, row), strip[indices]


def _split_into_strips(values: np.ndarray, halo: float) -> Iterator[tuple[int, np.ndarray]]:
    for index in range(int(values.min() // TILE_UM), int(values.max() // TILE_UM) + 1):
        indices = np.flatnonzero(np.abs(values - (index + 0.5) * TILE_UM) <= TILE_UM / 2 + halo)
        if len(indices):
            yield index, indices.astype(np.int32)


def _triangulate_tile(
    points: np.ndarray, settings: AnalysisSettings, tile: tuple[tuple[int, int], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tile's triangles that survive pruning, and its edges under `link_um`, as point indices."""
    tile_index, indices = tile
    if len(indices) < 3:
        return np.empty((0, 3), np.int32), np.empty((0, 2), np.int32)
    local = points[indices]
    mesh = triangulate_points(local)
    simplices, owned = mesh.triangles, (local // TILE_UM == tile_index).all(axis=1)
    corners = mesh.points.take(simplices, axis=0)
    x, y = np.ascontiguousarray(corners.T)
    sides = np.hypot(x[[1, 2, 0]] - x[[2, 0, 1]], y[[1, 2, 0]] - y[[2, 0, 1]])
    elongation = compute_elongations(corners)
    # Triangles that span open stroma are ignored as neighbours: they depend on the tiling.
    own_indices, neighbours = np.arange(len(simplices)), np.ascontiguousarray(mesh.neighbours.T)
    close = (neighbours >= 0) & (sides.max(axis=0) < 2 * settings.link_um)[neighbours]
    heterogeneity = 1 + elongation[np.vstack([own_indices, np.where(close, neighbours, own_indices)])].std(axis=0)
    passes = sides.sum(axis=0) * elongation * heterogeneity <= settings.prune_um
    opposite, triangle = np.nonzero((sides <= settings.link_um) & (neighbours < own_indices))
    links = np.column_stack([simplices[triangle, (opposite + 1) % 3], simplices[triangle, (opposite + 2) % 3]])
    return _select_owned(indices, owned, simplices[passes]), _select_owned(indices, owned, links)


def _select_owned(indices: np.ndarray, owned: np.ndarray, simplices: np.ndarray) -> np.ndarray:
    return indices[simplices.compress(owned[np.ascontiguousarray(simplices.T).min(axis=0)], axis=0)]


@compile_cpu_kernel
def _drop_bridging_triangles(triangles: np.ndarray, components: np.ndarray) -> int:
    """Move the triangles that lie within one of the `components` to the front, and return their count."""
    kept_count = 0
    for row in range(len(triangles)):
        if components[triangles[row, 0]] == components[triangles[row, 1]] == components[triangles[row, 2]]:
            for corner in range(3):
                triangles[kept_count, corner] = triangles[row, corner]
            kept_count += 1
    return kept_count


@compile_cpu_kernel
def _regrow_clusters(points: np.ndarray, clusters: np.ndarray, triangles: np.ndarray, links: np.ndarray) -> None:
    """Add each point that is in no triangle to its only neighbouring cluster, or set it to -1 in `clusters`.

    The link must be no longer than that cluster's longest edge.
    """

    def measure_squared_length(first: int, second: int) -> float:
        dx, dy = points[first, 0] - points[second, 0], points[first, 1] - points[second, 1]
        return dx * dx + dy * dy

    longest = np.zeros(len(points))
    for row in range(len(triangles)):
        for corner in range(3):
            length = measure_squared_length(triangles[row, corner], triangles[row, corner - 1])
            longest[clusters[triangles[row, 0]]] = max(longest[clusters[triangles[row, 0]]], length)
    for point in range(len(points)):
        if longest[clusters[point]] == 0:
            clusters[point] = -1
    for _ in range(REGROWTH_ROUNDS):
        # A candidate is 0 for no neighbouring cluster, -1 for several, and otherwise the cluster plus one.
        candidates, is_near = np.zeros(len(points), np.int32), np.zeros(len(points), np.int32)
        for row in range(len(links)):
            for end in range(2):
                point, cluster = links[row, end], clusters[links[row, 1 - end]]
                if clusters[point] < 0 <= cluster:
                    candidates[point] = cluster + 1 if candidates[point] in (0, cluster + 1) else -1
                    is_near[point] |= measure_squared_length(links[row, 0], links[row, 1]) <= longest[cluster]
        for point in range(len(points)):
            if is_near[point] and candidates[point] > 0:
                clusters[point] = candidates[point] - 1


@compile_cpu_kernel
def _group_rows(rows: np.ndarray, clusters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort `rows` of point indices by the cluster of their first point, -1 first. Also return each cluster's start."""
    starts, grouped = np.zeros(len(clusters) + 2, np.int32), np.empty(rows.shape, np.int32)
    for row in range(len(rows)):
        starts[clusters[rows[row, 0]] + 2] += 1
    for cluster in range(1, len(starts)):
        starts[cluster] += starts[cluster - 1]
    for row in range(len(rows)):
        entry = clusters[rows[row, 0]] + 1
        for column in range(rows.shape[1]):
            grouped[starts[entry], column] = rows[row, column]
        starts[entry] += 1
    return grouped, starts


@compile_cpu_kernel
def _compute_bounds(points: np.ndarray) -> tuple[float, float, float, float]:
    left, top, right, bottom = np.inf, np.inf, -np.inf, -np.inf
    for row in range(len(points)):
        left, right = min(left, points[row, 0]), max(right, points[row, 0])
        top, bottom = min(top, points[row, 1]), max(bottom, points[row, 1])
    return left, top, right, bottom
