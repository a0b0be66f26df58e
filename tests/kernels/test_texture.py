import mahotas
import numpy as np
import pytest
from skimage import feature

from gpudcis.kernels.cooccurrence import compute_cooccurrence
from gpudcis.kernels.device import CPU
from gpudcis.kernels.haralick import compute_haralick_features
from gpudcis.kernels.lbp import compute_lbp
from tests.kernels.images import for_each_shape, generate_noise, generate_smooth_noise, generate_zones


@for_each_shape
@pytest.mark.parametrize("radius", [1, 2, 3])
def test_lbp_matches_skimage(shape, radius):
    """Diagonal neighbours that nearly tie with the centre may differ, because the weights have eight bits."""
    plane = generate_noise(*shape)
    padded = np.pad(plane, radius, mode="edge")
    expected = feature.local_binary_pattern(padded, 8, radius, "uniform")[radius:-radius, radius:-radius]
    assert (compute_lbp(CPU, plane[None], radius)[0] != expected).sum() <= 0.01 * plane.size


@pytest.mark.parametrize("radius", [1, 2])
def test_lbp_is_invariant_to_rotation_reflection_and_brightness(radius):
    planes = generate_smooth_noise(1, 31, 40) // 2
    codes = compute_lbp(CPU, planes, radius)
    assert np.array_equal(compute_lbp(CPU, planes + 100, radius), codes)
    for transform in (lambda images: np.rot90(images, axes=(1, 2)), lambda images: images[:, ::-1]):
        assert np.array_equal(compute_lbp(CPU, transform(planes).copy(), radius), transform(codes))
    assert (compute_lbp(CPU, np.full_like(planes, 255), radius) == 8).all()


@for_each_shape
@pytest.mark.parametrize("upsample_factor", [1, 4])
def test_cooccurrence_matches_skimage_per_label(shape, upsample_factor):
    image, labels = (
        generate_noise(shape[0] * upsample_factor, shape[1] * upsample_factor, upper_bound=8),
        generate_zones(*shape),
    )
    offsets = np.array([(0, 3), (3, 0), (2, 2), (2, -2), (-1, 0)])
    actual = compute_cooccurrence(CPU, image, labels, 2, 8, offsets.tolist())
    for label in range(2):
        masked = np.where(np.kron(labels == label, np.ones((upsample_factor, upsample_factor))), image, 8)
        matrices = [feature.graycomatrix(masked, [np.hypot(*step)], [np.arctan2(*step)], 9, True) for step in offsets]
        assert np.array_equal(actual[label], sum(matrices)[:8, :8, 0, 0])


@pytest.mark.parametrize("seed", range(4))
def test_haralick_matches_mahotas(seed):
    counts = compute_cooccurrence(
        CPU, generate_smooth_noise(60, 60, seed=seed) >> 4, np.zeros((60, 60), np.int32), 1, 16, [(0, 1), (2, 1)]
    )
    expected = mahotas.features.texture.haralick_features(counts, use_x_minus_y_variance=True)[0]
    # The last mahotas statistic is not Haralick's, so the expected value comes from his definition.
    joint = counts[0] / counts.sum()
    marginal = joint.sum(axis=0)
    q = np.einsum("ik,jk,i,k->ij", joint, joint, 1 / marginal, 1 / marginal)
    expected = [*expected, np.sqrt(np.sort(np.linalg.eigvals(q).real)[-2])]
    np.testing.assert_allclose(compute_haralick_features(CPU, counts, np.zeros(1, np.int32))[0], expected, rtol=1e-5)


def test_haralick_is_finite_for_empty_and_single_level_matrices():
    counts = np.zeros((2, 16, 16), np.int32)
    counts[1, 3, 3] = 40
    actual = compute_haralick_features(CPU, counts, np.arange(2, dtype=np.int32))
    assert np.isfinite(actual).all()
    assert actual[1, :2].tolist() == [1, 0]
