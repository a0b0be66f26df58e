import numpy as np
import pytest
from scipy import ndimage
from skimage import filters, transform

from gpudcis.kernels import filter_bank as bank
from gpudcis.kernels.device import CPU
from gpudcis.kernels.gabor import build_gabor_kernel, build_log_kernel
from gpudcis.kernels.smoothing import BLUR_BITS, blur_multiscale, blur_plane, blur_to_uint8, halve_resolution
from gpudcis.kernels.structures import compute_structure_planes
from tests.kernels.images import draw_ellipses, for_each_shape, generate_noise, generate_smooth_noise, generate_zones


def blur_with_scipy(plane, sigma):
    return ndimage.gaussian_filter(plane.astype(float), sigma, mode="nearest", radius=int(np.ceil(3 * sigma)))


@for_each_shape
def test_blur_matches_scipy(shape):
    plane, sigmas = generate_noise(*shape), (0.5, 1.2, 5.6)
    for sigma, actual in zip(sigmas, blur_multiscale(CPU, plane, sigmas), strict=True):
        assert np.abs(actual / 2**BLUR_BITS - blur_with_scipy(plane, sigma)).max() < 0.6
        assert np.abs(blur_to_uint8(CPU, plane[None], sigma)[0] - actual / 2**BLUR_BITS).max() <= 0.5


def test_blur_preserves_white_and_rejects_radius_over_limit():
    white = np.full((5, 4), 255, np.uint8)
    assert (blur_plane(CPU, white, 8) == 255 << BLUR_BITS).all()
    with pytest.raises(ValueError, match=r"25 px \(limit 24\)"):
        blur_plane(CPU, white, 8.1)


@pytest.mark.parametrize("shape", [(2, 2), (2, 3), (33, 31), (45, 70)], ids=str)
def test_halve_resolution_matches_rounded_mean(shape):
    planes = generate_noise(3, *shape)
    means = transform.downscale_local_mean(planes[:, : shape[0] // 2 * 2, : shape[1] // 2 * 2], (1, 2, 2))
    assert np.array_equal(halve_resolution(CPU, planes), np.floor(means + 0.5))


@pytest.mark.parametrize("angle", [0, 0.4, np.pi / 2])
def test_gabor_kernel_matches_skimage_with_zero_mean(angle):
    actual, reference = (
        build_gabor_kernel(4, angle, 2),
        filters.gabor_kernel(1 / 4, angle, sigma_x=2, sigma_y=2, n_stds=5),
    )
    middle = len(reference) // 2
    assert (
        np.abs(actual - reference[middle - 5 : middle + 6, middle - 5 : middle + 6]).max() < 0.02 * np.abs(actual).max()
    )
    assert abs(actual.sum()) < 1e-12


def test_log_kernel_matches_scipy():
    impulse = np.pad([[1.0]], 5)
    assert np.allclose(build_log_kernel(1.4, 5), -(1.4**2) * ndimage.gaussian_laplace(impulse, 1.4), atol=5e-4)


@pytest.mark.parametrize("shape", [(1, 1), (2, 3), (17, 22)], ids=str)
def test_filter_bank_matches_scipy_correlation_on_pyramid(shape):
    grey = level_grey = generate_smooth_noise(shape[0] * bank.STRIDE, shape[1] * bank.STRIDE, sigma=1)
    labels = generate_zones(*shape) if shape[0] > 2 else np.zeros(shape, np.int32)
    gabor, log = bank.apply_filter_bank(CPU, grey, labels)
    rows, columns = np.nonzero(labels >= 0)
    assert not gabor[..., labels < 0].any()
    for level in range(bank.LOG_SCALE_COUNT):
        y, x = ((np.stack([rows, columns]) * bank.STRIDE + bank.STRIDE // 2) >> level) + 9
        padded = np.pad(level_grey.astype(float), 9, mode="edge")
        expected = 128 + ndimage.correlate(padded, build_log_kernel(bank.LOG_SIGMA_PX, bank.RADIUS))[y, x]
        assert np.abs(log[level, rows, columns] - expected.clip(0, 255)).max() < 0.7
        for orientation in range(bank.ORIENTATION_COUNT * (level < bank.GABOR_SCALE_COUNT)):
            wave = build_gabor_kernel(
                bank.WAVELENGTH_PX, orientation * np.pi / bank.ORIENTATION_COUNT, bank.GABOR_SIGMA_PX
            )
            magnitude = np.abs(ndimage.correlate(padded, wave)[y, x]).clip(0, 64)
            low, high = ((gabor[level, orientation, rows, columns] + np.array([[0], [1]])) / bank.GABOR_GAIN) ** 2
            assert ((low - 0.1 <= magnitude) & (magnitude <= high + 0.1)).all()
        level_grey = halve_resolution(CPU, level_grey) if min(level_grey.shape) > 1 else level_grey


@for_each_shape
def test_structure_planes_match_hessian_eigenvalues_and_gradient(shape):
    nuclear, density = generate_smooth_noise(*shape), generate_noise(*shape, upper_bound=100)
    actual, smooth = compute_structure_planes(CPU, nuclear, density), blur_with_scipy(nuclear, 1)

    def correlate_along_axis(plane, axis, taps):
        return ndimage.correlate1d(plane.astype(float), taps, axis, mode="nearest")

    xy = correlate_along_axis(correlate_along_axis(smooth, 0, (-0.5, 0, 0.5)), 1, (-0.5, 0, 0.5))
    hessian = np.array(
        [[correlate_along_axis(smooth, 0, (1, -2, 1)), xy], [xy, correlate_along_axis(smooth, 1, (1, -2, 1))]]
    )
    low, high = np.moveaxis(np.linalg.eigvalsh(hessian.transpose(2, 3, 0, 1)), -1, 0)
    levels = np.array([nuclear, smooth, blur_with_scipy(nuclear, 2), blur_with_scipy(nuclear, 4)])
    expected = [nuclear, *(128 - 2 * np.diff(levels, axis=0)), -12 * high, 6 * (high - low)]
    assert np.abs(actual.shapes - np.clip(expected, 0, 255)).max() < 2.5
    slope = correlate_along_axis(density, 1, (-1, 0, 1)) + 1j * correlate_along_axis(density, 0, (-1, 0, 1))
    doubled = np.abs(slope) * np.exp(2j * np.angle(slope))
    expected = [np.abs(slope), 128 + doubled.real, 128 + doubled.imag]
    assert np.abs(actual.gradients[3:] - np.clip(expected, 0, 255)).max() <= 1


def test_structure_planes_distinguish_blob_from_ridge():
    plane = draw_ellipses((21, 61), [(10, 10), (10, 40)], [(1.5, 1.5), (1, 15)], inside=90)
    blob_response, ridge_response = compute_structure_planes(CPU, plane, plane).shapes[4:, 10, [10, 40]].astype(int)
    assert blob_response[0] > 50 + blob_response[1]
    assert ridge_response[1] > 50 + ridge_response[0]
