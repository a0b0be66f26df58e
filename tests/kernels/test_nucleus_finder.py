import numpy as np
import pytest
from scipy.spatial import KDTree
from skimage import feature, transform

from gpudcis.kernels.circles import RADII_PX
from gpudcis.kernels.device import CPU
from gpudcis.kernels.nearest import find_nearest_points
from gpudcis.kernels.nucleus_finder import find_nuclei
from tests.kernels.images import draw_ellipses, for_each_shape, generate_noise


def test_find_nuclei_matches_skimage_hough_transform():
    centres = [(15 + 3 * k, 20 + 40 * k) for k in range(4)]
    plane = draw_ellipses((45, 160), centres, [(radius, radius) for radius in RADII_PX[2:]])
    y, x, radius_index, _ = find_nuclei(CPU, plane, np.zeros(plane.shape, np.int32))
    votes = transform.hough_circle(feature.canny(plane), range(4, 9))
    _, reference_x, reference_y, _ = transform.hough_circle_peaks(votes, range(4, 9), 9, 9, total_num_peaks=4)
    assert list(zip(y, x, strict=True)) == sorted(zip(reference_y, reference_x, strict=True)) == centres
    assert radius_index.tolist() == [2, 3, 4, 5]


def test_find_nuclei_detects_vesicular_nucleus_once():
    distance = np.hypot(*np.mgrid[-20:21, -20:21])
    plane = np.select([distance < 4.6, distance < 6.1], [80, 130], 50).astype(np.uint8)
    plane[18:20, 22:24] = 130
    y, x, radius_index, _ = find_nuclei(CPU, plane, np.zeros(plane.shape, np.int32))
    assert (y.tolist(), x.tolist(), radius_index.tolist()) == ([20], [20], [4])


@for_each_shape
@pytest.mark.parametrize(("count", "radius"), [(6, 26), (3, 4)])
def test_nearest_points_match_kd_tree(shape, count, radius):
    points = np.argwhere(generate_noise(*shape) <= max(generate_noise(*shape).min(), 12))
    expected = KDTree(points).query(points, count + 1, distance_upper_bound=radius + 1e-6)[0][:, 1:]
    actual = find_nearest_points(CPU, *points.T, shape, count, radius)
    np.testing.assert_allclose(
        np.linalg.norm(points[actual] - points[:, None], axis=2), np.nan_to_num(expected, posinf=0)
    )
