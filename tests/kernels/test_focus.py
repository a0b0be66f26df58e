import numpy as np
import pytest
from scipy import ndimage
from skimage.measure import block_reduce

from gpudcis.kernels.device import CPU
from gpudcis.kernels.focus import FINEST_ROW_STEP, LEVEL_COUNT, measure_detail


def test_detail_matches_scipy_laplacian():
    rgb = np.random.default_rng(0).integers(0, 256, (128, 192, 3), np.uint8)
    detail = measure_detail(CPU, rgb, (2, 3))
    for level in range(LEVEL_COUNT):
        squares = ndimage.laplace(block_reduce(rgb[..., 1], 2**level, np.mean), mode="nearest") ** 2
        squares = squares[:: 1 if level else FINEST_ROW_STEP]
        expected = np.sqrt(block_reduce(squares, (len(squares) // 2, 64 >> level), np.mean))
        assert detail[..., level] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(1, 1), (3, 70), (40, 2)])
def test_constant_image_of_any_size_has_no_detail(shape):
    assert not measure_detail(CPU, np.full((*shape, 3), 200, np.uint8), (2, 2)).any()
