import itertools

import numpy as np
import pytest
import shapely
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts import clusters, find_ducts, outlines
from gpudcis.kernels.components import label_graph_components
from gpudcis.utils.thread_pool import ThreadPool

SETTINGS = AnalysisSettings()


def make_disk(x, y, radius):
    return shapely.Point(x, y).buffer(radius)


def sample_points(area, seed=0):
    left, top, right, bottom = area.bounds
    points = np.mgrid[left + 3 : right : 12, top + 3 : bottom : 12].reshape(2, -1).T
    points = points + np.random.default_rng(seed).uniform(-2, 2, points.shape)
    return points[shapely.contains_xy(area, points)].astype(np.float32)


def run_find_ducts(points, extent=(1e5, 1e5), thread_count=1):
    return find_ducts(points, extent, SETTINGS, ThreadPool(thread_count).map)


def compute_iou(first, second):
    return first.intersection(second).area / first.union(second).area


@pytest.mark.parametrize("seed", range(3))
def test_solid_duct_outline_matches_disk(seed):
    duct = make_disk(500, 400, 150)
    (actual,) = run_find_ducts(sample_points(duct, seed))
    assert compute_iou(actual, duct) > 0.92


def test_ring_includes_lumen_and_shed_cells():
    duct = make_disk(500, 500, 250)
    cells = duct.difference(make_disk(500, 500, 200)).union(make_disk(500, 500, 80))
    (actual,) = run_find_ducts(sample_points(cells))
    assert compute_iou(actual, duct) > 0.92


@pytest.mark.parametrize("seed", range(3))
def test_ducts_separated_by_thin_stroma_stay_separate(seed):
    left, right = shapely.box(100, 100, 300, 400), shapely.box(324, 100, 524, 400)
    actual = run_find_ducts(np.concatenate([sample_points(left, seed), sample_points(right, seed + 9)]))
    assert [round(polygon.centroid.x, -2) for polygon in sorted(actual, key=lambda polygon: polygon.centroid.x)] == [
        200,
        400,
    ]


def test_touching_ducts_are_split_at_neck():
    pair = [make_disk(300, 300, 150), make_disk(590, 300, 150)]
    actual = sorted(run_find_ducts(sample_points(shapely.union_all(pair))), key=lambda polygon: polygon.centroid.x)
    assert [compute_iou(*both) > 0.88 for both in zip(actual, pair, strict=True)] == [True, True]


def test_stroma_between_three_ducts_is_excluded():
    three = shapely.union_all([make_disk(400, 400, 305), make_disk(1000, 400, 305), make_disk(700, 920, 305)])
    actual = run_find_ducts(sample_points(three))
    assert len(actual) == 3
    assert not shapely.contains_xy(actual, 700, 573).any()


def test_outline_is_independent_of_tile_boundaries():
    points = sample_points(make_disk(0, 0, 200).difference(make_disk(120, 0, 120)))
    (within,), (across,) = (run_find_ducts(points + offset, thread_count=2) for offset in (1000, clusters.TILE_UM))
    assert compute_iou(shapely.transform(within, lambda offset: offset + clusters.TILE_UM - 1000), across) > 0.995


def test_cluster_over_raster_limit_is_one_region(monkeypatch):
    monkeypatch.setattr(outlines, "MAX_RASTER_PIXELS", 10_000)
    sheet = shapely.box(100, 100, 1500, 1300)
    (actual,) = run_find_ducts(sample_points(sheet))
    assert compute_iou(actual, sheet) > 0.94


@pytest.mark.parametrize("count", [0, 1, 2, 3, 40])
def test_too_few_or_collinear_points_give_no_region(count):
    assert run_find_ducts(np.column_stack([np.arange(count) * 12.0, np.full(count, 50.0)])) == []


@pytest.mark.parametrize("seed", range(6))
def test_outlines_are_valid_in_bounds_and_disjoint(seed):
    random = np.random.default_rng(seed)
    blobs = shapely.union_all([make_disk(*random.uniform(0, 1000, 2), random.uniform(20, 110)) for _ in range(30)])
    slide = shapely.box(0, 0, 990.5, 870.3)
    points = sample_points(blobs.intersection(slide), seed)
    actual = run_find_ducts(points[random.random(len(points)) < 0.92], slide.bounds[2:])
    assert len(actual) > 2
    for duct in actual:
        assert duct.geom_type == "Polygon" and duct.is_valid and slide.covers(duct)
        assert duct.area >= SETTINGS.least_region_um2
    for first, second in itertools.combinations(actual, 2):
        assert first.intersection(second).area < 0.05 * min(first.area, second.area)


def test_elongation_equals_condition_number_of_affine_map():
    maps = np.random.default_rng(0).normal(size=(50, 2, 2))
    equilateral = np.array([[0, 0], [1, 0], [0.5, 3**0.5 / 2]])
    assert clusters.compute_elongations(equilateral @ maps) == pytest.approx(np.linalg.cond(maps), rel=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_links_have_components_of_relative_neighbourhood_graph(seed):
    points = np.random.default_rng(seed).uniform(0, 300, (150, 2))
    distances = cdist(points, points)
    neighbours = (distances <= np.maximum(distances[:, None], distances[None]).min(axis=2)) & (
        distances <= SETTINGS.link_um
    )
    expected = connected_components(neighbours)[1]
    _, links = clusters._triangulate_tile(points, SETTINGS, ((0, 0), np.arange(len(points))))
    actual = label_graph_components(len(points), links)
    assert len(set(actual)) == len(set(expected)) == len(set(zip(actual, expected, strict=True))) > 5


def test_regrowth_adds_one_point_per_round():
    points = np.array([[0, 0], [0, 10], [10, 0], *([x, 0] for x in (20, 30, 40, 50)), [0, 40]], float)
    links = np.array([[2, 3], [3, 4], [4, 5], [5, 6], [1, 7]])
    labels = np.array([0, 0, 0, 1, 2, 3, 4, 5])
    clusters._regrow_clusters(points, labels, np.array([[0, 1, 2]]), links)
    assert labels.tolist() == [0, 0, 0, 0, 0, 0, -1, -1]


def test_regrowth_skips_point_between_two_clusters():
    points = np.array([[0, 0], [0, 10], [10, 0], [20, 0], [30, 0], [40, 0], [40, 10]], float)
    labels = np.array([0, 0, 0, 1, 2, 2, 2])
    clusters._regrow_clusters(points, labels, np.array([[0, 1, 2], [4, 5, 6]]), np.array([[2, 3], [3, 4]]))
    assert labels[3] == -1
