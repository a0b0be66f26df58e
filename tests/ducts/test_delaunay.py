import numpy as np
import pytest
from scipy.spatial import Delaunay

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.ducts import find_ducts
from gpudcis.ducts.delaunay import triangulate_points


def create_points(layout, seed):
    rng = np.random.default_rng(seed)
    lattice = 12 * np.indices((40, 30)).reshape(2, -1).T
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    points = {
        "uniform": rng.uniform(0, 500, (1000, 2)),
        "lattice": lattice,
        "repeated": np.tile(lattice[:200], (3, 1)),
        "circle": 100 * np.column_stack([np.cos(angles), np.sin(angles)]),
        "islands": np.concatenate([lattice[:300], lattice[:300] + 2800]),
    }[layout]
    return 9e4 + points + rng.uniform(-0.02, 0.02, points.shape)


def collect_triangles(points, triangles):
    """Return the triangles whose circumradius is under 1 mm; larger ones may depend on the frame."""
    triangles = triangles[triangles.max(axis=1) < len(points)]
    sides = points[triangles] - points[np.roll(triangles, 1, axis=1)]
    radii = np.linalg.norm(sides, axis=2).prod(axis=1) / np.abs(2 * np.linalg.det(sides[:, :2]))
    return set(map(frozenset, triangles[radii < 1000].tolist()))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("layout", ["uniform", "lattice", "repeated", "circle", "islands"])
def test_triangles_match_qhull(layout, seed):
    points = create_points(layout, seed)
    actual, expected = triangulate_points(points).triangles, Delaunay(points - points[0]).simplices
    assert collect_triangles(points, actual) == collect_triangles(points, expected) != set()


@pytest.mark.parametrize("layout", ["uniform", "lattice"])
def test_neighbour_shares_the_side_opposite_its_corner(layout):
    triangles, neighbours, _ = triangulate_points(create_points(layout, 0))
    assert (neighbours < 0).sum() == 3
    for row, corner in np.argwhere(neighbours >= 0):
        assert set(triangles[row]) - set(triangles[neighbours[row, corner]]) == {triangles[row, corner]}


def test_coincident_points_give_no_duct():
    assert find_ducts(np.full((5, 2), 50, np.float32), (100, 100), AnalysisSettings()) == []
