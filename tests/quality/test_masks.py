import numpy as np
import pytest
from scipy import ndimage

from gpudcis.tissue.quality.masks import dilate_mask, filter_components, label_components, map_bands, upsample_window
from gpudcis.utils.thread_pool import ThreadPool


@pytest.fixture(params=[0, 0.003, 0.05, 0.4])
def mask(request):
    return dilate_mask(np.random.default_rng(0).random((300, 23)) < request.param / 4, 1)


def test_components_match_scipy(mask):
    expected, count = ndimage.label(mask, np.ones((3, 3)))
    labels, stats = label_components(mask)
    assert len(stats) == count + 1
    for label, (rows, columns) in enumerate(ndimage.find_objects(expected), 1):
        (actual_label,) = np.unique(labels[expected == label])
        box = [columns.start, rows.start, columns.stop - columns.start, rows.stop - rows.start]
        assert stats[actual_label].tolist() == [*box, (expected == label).sum()]
    assert np.array_equal(filter_components(mask, 10), mask & (np.bincount(expected.ravel()) >= 10)[expected])


def test_bands_with_halo_match_whole_image(mask):
    (actual,) = map_bands(ThreadPool(2), lambda rows: [dilate_mask(mask[rows], 3)], len(mask), halo=3)
    assert np.array_equal(actual, dilate_mask(mask, 3))


def test_upsampled_window_matches_kronecker_product(mask):
    window = np.s_[7:500, 2:68]
    assert np.array_equal(upsample_window(mask, 3, *window), np.kron(mask, np.ones((3, 3), bool))[window])
