import numpy as np
import pytest
from scipy import ndimage
from skimage import segmentation

from gpudcis.kernels.device import CPU
from gpudcis.kernels.neighbourhood import compute_neighbour_mean, compute_neighbour_std, find_neighbours
from gpudcis.kernels.slic import ITERATION_COUNT, SUBPIXEL_SCALE, segment_slic
from gpudcis.kernels.statistics import compute_histograms, compute_statistics
from tests.kernels.images import (
    for_each_shape,
    generate_noise,
    generate_smooth_noise,
    generate_superpixels,
    generate_zones,
)


def segment_by_brute_force(planes, zones, step, compactness):
    """Run SLIC by comparing every pixel with every centre."""
    y, x = np.indices(zones.shape).reshape(2, -1)
    zones, columns = zones.ravel(), -(-zones.shape[1] // step)
    points, cell = (
        np.column_stack([*planes.reshape(3, -1), SUBPIXEL_SCALE * y, SUBPIXEL_SCALE * x]),
        y // step * columns + x // step,
    )
    cells = np.arange(cell.max() + 1)
    off_centre = np.hypot(y % step - (step - 1) / 2, x % step - (step - 1) / 2).round(9) + 1e6 * (zones < 0)
    cell_zones = np.array([zones[cell == cell_index][off_centre[cell == cell_index].argmin()] for cell_index in cells])
    labels = np.where((zones >= 0) & (zones == cell_zones[cell]), cell, -1)
    is_candidate = (abs(y[:, None] // step - cells // columns) <= 1) & (abs(x[:, None] // step - cells % columns) <= 1)
    weights = [SUBPIXEL_SCALE**2] * 3 + [max(round((compactness / step) ** 2), 1)] * 2
    for _ in range(ITERATION_COUNT):
        members = labels[:, None] == cells
        centres = np.floor(members.T @ points / np.maximum(members.sum(axis=0), 1)[:, None] + 0.5)
        allowed = is_candidate & members.any(axis=0) & (zones[:, None] == cell_zones)
        distances = np.where(allowed, (points[:, None] - centres) ** 2 @ weights, np.inf)
        labels = np.where(allowed.any(axis=1), distances.argmin(axis=1), -1)
    return labels.reshape(planes.shape[1:])


@for_each_shape
@pytest.mark.parametrize(("step", "compactness"), [(5, 128), (6, 40), (9, 1), (32, 120)])
def test_slic_matches_brute_force_k_means(shape, step, compactness):
    planes, zones = generate_smooth_noise(3, *shape), generate_zones(*shape)
    assert np.array_equal(
        segment_slic(CPU, planes, zones, step, compactness).labels,
        segment_by_brute_force(planes, zones, step, compactness),
    )


def test_slic_sizes_centres_and_zones_match_labels():
    actual, nonempty_labels = generate_superpixels((45, 70), 6)
    is_labelled = actual.labels >= 0
    assert np.array_equal(actual.sizes, np.bincount(actual.labels[is_labelled], minlength=np.prod(actual.grid)))
    assert np.array_equal(actual.zones[actual.labels[is_labelled]], generate_zones(45, 70)[is_labelled])
    centres = np.array(ndimage.center_of_mass(is_labelled, actual.labels + 1, nonempty_labels + 1))
    assert np.abs(actual.centres[nonempty_labels] - SUBPIXEL_SCALE * centres).max() <= 0.5 + 1e-9


def test_slic_boundary_error_matches_skimage():
    patches = generate_smooth_noise(120, 120, sigma=7) > 128
    planes = (70 + 90 * patches + generate_noise(3, 120, 120, upper_bound=20)).astype(np.uint8)
    reference = segmentation.slic(planes, 100, 40 / np.ptp(planes), channel_axis=0, convert2lab=False)

    def compute_boundary_error(labels):
        inside = np.bincount(labels.ravel(), patches.ravel())
        return np.minimum(inside, np.bincount(labels.ravel()) - inside).sum() / labels.size

    assert (
        compute_boundary_error(segment_slic(CPU, planes, np.zeros((120, 120), np.int32), 12, 40).labels)
        <= compute_boundary_error(reference) + 0.005
    )


@for_each_shape
@pytest.mark.parametrize(("step", "upsample_factor"), [(7, 1), (12, 2), (9, 8)])
def test_statistics_and_histograms_match_numpy(shape, step, upsample_factor):
    superpixels, nonempty_labels = generate_superpixels(shape, step)
    selected_labels, planes = (
        nonempty_labels[::-2].copy(),
        generate_noise(2, shape[0] * upsample_factor, shape[1] * upsample_factor),
    )
    labels = np.kron(superpixels.labels, np.ones((upsample_factor, upsample_factor), int))
    actual = (
        compute_statistics(CPU, superpixels, selected_labels, planes),
        compute_histograms(CPU, superpixels, selected_labels, planes % 10, 10),
    )
    for label, summary, histogram in zip(selected_labels, *actual, strict=True):
        values = planes[:, labels == label]
        moments = [function(values, axis=1) for function in (np.min, np.max, np.sum, np.mean, np.std)]
        quartiles = np.quantile(values, (0.25, 0.5, 0.75), axis=1, method="inverted_cdf")
        np.testing.assert_allclose(summary.T, [*moments, *quartiles], rtol=1e-6)
        np.testing.assert_allclose(histogram, (values[..., None] % 10 == np.arange(10)).mean(axis=1), rtol=1e-6)


@for_each_shape
@pytest.mark.parametrize("distance", [1, 2])
def test_neighbour_indices_mean_and_std_match_numpy(shape, distance):
    superpixels, nonempty_labels = generate_superpixels(shape, 4)
    index_by_cell = {divmod(label, superpixels.grid[1]): index for index, label in enumerate(nonempty_labels.tolist())}
    steps = [(dy, dx) for dy in (-distance, 0, distance) for dx in (-distance, 0, distance) if dy or dx]
    neighbour_indices = find_neighbours(CPU, superpixels, nonempty_labels, distance)
    assert neighbour_indices.tolist() == [
        [index_by_cell.get((y + dy, x + dx), own_index) for (y, x), own_index in index_by_cell.items()]
        for dy, dx in steps
    ]
    values = generate_noise(len(nonempty_labels), 5).astype(np.float32)
    mean = compute_neighbour_mean(CPU, values, neighbour_indices)
    np.testing.assert_allclose(mean, values[neighbour_indices].mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(
        compute_neighbour_std(CPU, values, neighbour_indices, mean), values[neighbour_indices].std(axis=0), rtol=1e-5
    )
