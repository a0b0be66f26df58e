"""Stage 2: from epithelial points to duct polygons, all in µm."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import shapely
from shapely import Polygon

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts.clusters import Cluster, find_clusters
from gpudcis.ducts.outlines import outline_clusters
from gpudcis.utils.thread_pool import MapFunction

POINTS_PER_TASK = 5000


def find_ducts(
    points: np.ndarray, extent_um: tuple[float, float], settings: AnalysisSettings, map_function: MapFunction = map
) -> list[Polygon]:
    """Return valid outlines, clipped to (0, 0) and `extent_um`, of the clusters of the (n, 2) (x, y) `points`.

    `map_function` runs the work on tiles and clusters, and may do so in parallel.
    """
    batches = _batch_clusters(find_clusters(points, settings, map_function))
    outline_function = partial(outline_clusters, extent_um=extent_um, settings=settings)
    ducts = [duct for outlines in map_function(outline_function, batches) for duct in outlines]
    if not ducts:
        return []
    # Drop clusters inside another outline: cells shed into a lumen belong to that duct.
    inner, outer = shapely.STRtree(ducts).query(shapely.point_on_surface(ducts), "within")
    areas = shapely.area(ducts)
    nested = set(inner[areas[inner] < areas[outer]].tolist())
    return [duct for index, duct in enumerate(ducts) if index not in nested]


def _batch_clusters(clusters: Iterable[Cluster]) -> Iterator[list[Cluster]]:
    batch, point_count = [], 0
    for cluster in clusters:
        batch.append(cluster)
        point_count += len(cluster.members)
        if point_count >= POINTS_PER_TASK:
            yield batch
            batch, point_count = [], 0
    yield batch
