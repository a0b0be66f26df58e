from itertools import groupby

import mahotas.features
import numpy as np
import pytest
import pywt
from scipy import ndimage, stats
from skimage import measure

from gpudcis.kernels.gabor import build_gabor_kernel
from gpudcis.mammography.descriptors.gradients import compute_hgd, compute_hog, find_lesion_center
from gpudcis.mammography.descriptors.intensity import compute_histogram_measures, compute_intensity_statistics
from gpudcis.mammography.descriptors.moments import compute_hu_moments, compute_zernike_moments
from gpudcis.mammography.descriptors.multiscale import (
    compute_curvelet_measures,
    compute_gabor_measures,
    compute_wavelet_measures,
)
from gpudcis.mammography.descriptors.preprocessing import normalize_range, quantize_patch
from gpudcis.mammography.descriptors.registry import VARIANTS, compute_descriptors, get_variant
from gpudcis.mammography.descriptors.texture import (
    compute_gray_differences,
    compute_haralick_features,
    compute_run_lengths,
)


def make_blob(spicules=0.0, centre=(63.5, 63.5), radius=36):
    y, x = np.indices((128, 128)) - np.reshape(centre, (2, 1, 1))
    edge = radius * (1 + spicules * np.cos(11 * np.arctan2(y, x)))
    return 1 / (1 + np.exp((np.hypot(y, x) - edge) / 4))


def make_texture(shape=(40, 57)):
    return normalize_range(ndimage.gaussian_filter(np.random.default_rng(0).random(shape), 1.5))


def to_array(measures):
    return np.array(list(measures.values()))


def compute_hgd_histograms(patch, rings=4, bins=8, **options):
    return to_array(compute_hgd(patch, rings, bins, **options)).reshape(rings, bins)


def make_stripes(wavelength):
    return np.tile(0.5 + 0.4 * np.sin(2 * np.pi * np.arange(128) / wavelength), (128, 1))


@pytest.mark.parametrize(("rings", "bins"), [(4, 8), (8, 16)])
def test_hgd_of_disk_is_first_bin_and_of_hole_is_last_bin(rings, bins):
    assert compute_hgd_histograms(make_blob(), rings, bins)[:, 0].min() > 0.99
    assert compute_hgd_histograms(1 - make_blob(), rings, bins)[:, -1].min() > 0.99


def test_hgd_of_spiculated_mass_spreads_over_bins():
    margin = compute_hgd_histograms(make_blob(spicules=0.3))[2]
    assert margin[0] < 0.2
    assert np.count_nonzero(margin > 0.05) >= 3


@pytest.mark.parametrize("centred", [False, True])
def test_hgd_is_invariant_to_quarter_turns_and_flips(centred):
    patch = make_texture((90, 161))
    for rotated in np.rot90(patch), np.rot90(patch, 2), patch[::-1]:
        assert compute_hgd_histograms(rotated, center_on_lesion=centred) == pytest.approx(
            compute_hgd_histograms(patch, center_on_lesion=centred), abs=1e-3
        )


def test_hgd_is_approximately_rotation_invariant():
    patch = make_blob(spicules=0.2) + 0.3 * make_texture((128, 128))
    assert compute_hgd_histograms(ndimage.rotate(patch, 33, reshape=False, mode="reflect")) == pytest.approx(
        compute_hgd_histograms(patch), abs=0.03
    )


def test_centring_finds_an_off_centre_lesion_on_a_slope():
    lesion = make_blob(centre=(88, 70), radius=18)
    assert find_lesion_center(lesion + np.linspace(1, 0, 128)) == pytest.approx((88, 70), abs=3)
    assert (
        compute_hgd_histograms(lesion)[1, 0] < 0.5 < 0.95 < compute_hgd_histograms(lesion, center_on_lesion=True)[1, 0]
    )


def test_intensity_and_histogram_match_scipy():
    patch = make_texture()
    actual = compute_intensity_statistics(patch, 0)
    assert actual["skewness"] == pytest.approx(stats.skew(patch.ravel()))
    assert actual["kurtosis"] == pytest.approx(stats.kurtosis(patch.ravel()))
    assert compute_intensity_statistics(patch, 0.25)["mean"] == pytest.approx(patch[10:30, 14:43].mean())
    assert compute_histogram_measures(patch, 16)["entropy"] == pytest.approx(
        stats.entropy(np.histogram(patch, 16)[0], base=2)
    )


def test_hu_moments_match_scikit_image():
    expected = measure.moments_hu(measure.moments_normalized(measure.moments_central(make_texture())))
    assert abs(to_array(compute_hu_moments(make_texture(), False))) ** [1, 2, 2, 2, 4, 3, 4] == pytest.approx(
        abs(expected), 1e-6, 0
    )


def test_zernike_moments_are_rotation_invariant_and_named_by_order():
    assert compute_zernike_moments(np.rot90(make_texture()), 6) == pytest.approx(
        compute_zernike_moments(make_texture(), 6), abs=1e-6
    )
    y, x = np.indices((48, 48)) - 23.5
    three_lobes = compute_zernike_moments(1 + np.cos(3 * np.arctan2(y, x)), 6)
    assert max(three_lobes, key=three_lobes.get) == "n3_m3"


@pytest.mark.parametrize("distance", [1, 4])
def test_haralick_matches_mahotas(distance):
    expected = mahotas.features.haralick(
        quantize_patch(make_texture(), 32), distance=distance, return_mean=True, use_x_minus_y_variance=True
    )
    assert to_array(compute_haralick_features(make_texture(), distance))[:13] == pytest.approx(expected)


def test_grey_differences_match_direct_subtraction():
    gray = quantize_patch(make_texture(), 32).astype(int)
    pairs = (
        gray[:, 4:] - gray[:, :-4],
        gray[4:] - gray[:-4],
        gray[4:, 4:] - gray[:-4, :-4],
        gray[4:, :-4] - gray[:-4, 4:],
    )
    actual = compute_gray_differences(make_texture(), 4)
    assert actual["mean"] == pytest.approx(np.mean([abs(pair).mean() for pair in pairs]))
    entropies = [stats.entropy(np.bincount(abs(pair).ravel()), base=2) for pair in pairs]
    assert actual["entropy"] == pytest.approx(np.mean(entropies))


def test_run_lengths_match_brute_force():
    gray = quantize_patch(make_texture(), 8).astype(int) + 1
    diagonals = [[image.diagonal(k) for k in range(-39, 57)] for image in (gray, gray[::-1])]
    expected = []
    for lines in gray, gray.T, *diagonals:
        level, length = np.array([(key, len(list(run))) for line in lines for key, run in groupby(line)]).T
        expected.append([np.mean(length**2), np.mean(level**2 / length**2), len(level) / gray.size])
    actual = compute_run_lengths(make_texture(), 8)
    assert [actual["long_runs"], actual["short_high_runs"], actual["run_share"]] == pytest.approx(np.mean(expected, 0))


def test_gabor_matches_direct_convolution_and_finds_the_stripes():
    patch = make_texture((128, 128))
    direct = abs(ndimage.convolve(patch, build_gabor_kernel(6, np.pi / 4, 3), mode="reflect"))
    assert compute_gabor_measures(patch, (6,))["wavelength6_angle45_std"] == pytest.approx(direct.std(), 1e-4)
    actual = compute_gabor_measures(make_stripes(12), (6, 12, 24))
    assert max(actual, key=actual.get) == "wavelength12_angle0_mean"


def test_wavelets_match_the_multilevel_transform():
    coarsest = pywt.wavedec2(make_texture(), "haar", level=4)[1]
    assert compute_wavelet_measures(make_texture(), "haar")["level4_vertical_mean"] == pytest.approx(
        abs(coarsest[1]).mean()
    )


def test_curvelets_separate_scale_and_direction():
    def find_strongest_wedge(patch):
        actual = {
            name: mean for name, mean in compute_curvelet_measures(patch, 4).items() if not name.startswith("scale0")
        }
        return max(actual, key=actual.get).split("_")[:2]

    fine, rotated, coarse = (
        find_strongest_wedge(make_stripes(128 / 48)),
        find_strongest_wedge(make_stripes(128 / 48).T),
        find_strongest_wedge(make_stripes(128 / 12)),
    )
    assert (fine[0], rotated[0], coarse[0]) == ("scale3", "scale3", "scale1")
    assert fine[1] != rotated[1]


def test_hog_has_a_histogram_for_each_block():
    assert to_array(compute_hog(make_stripes(20), 5, 8)).reshape(25, 8)[:, 0] == pytest.approx(1, abs=1e-3)


def test_degenerate_patches_give_same_finite_columns():
    speck = np.zeros((16, 16))
    speck[0, 0] = 1
    columns = list(compute_descriptors(make_blob(), VARIANTS))
    assert {get_variant(column) for column in columns} == set(VARIANTS)
    assert len({column.split(".")[0] for column in columns} - {"hgd_centred"}) == 12
    for patch in speck, 1 - speck, make_texture((16, 700)), np.indices((17, 17)).sum(axis=0) % 2.0:
        actual = compute_descriptors(patch, VARIANTS)
        assert list(actual) == columns
        assert np.isfinite(to_array(actual)).all()
