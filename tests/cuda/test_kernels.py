"""Each CUDA kernel against its CPU implementation."""

from dataclasses import astuple

import numpy as np
import pytest

from gpudcis.kernels import colour
from gpudcis.kernels.circles import compute_circle_scores, compute_nucleus_planes
from gpudcis.kernels.color_table import apply_color_table, build_color_grid, pack_color_table
from gpudcis.kernels.convolution import apply_convolution, compute_softmax, quantize_rgb
from gpudcis.kernels.cooccurrence import compute_cooccurrence
from gpudcis.kernels.device import CPU
from gpudcis.kernels.filter_bank import STRIDE, apply_filter_bank
from gpudcis.kernels.focus import measure_detail
from gpudcis.kernels.haralick import compute_haralick_features
from gpudcis.kernels.lbp import compute_lbp
from gpudcis.kernels.nearest import find_nearest_points
from gpudcis.kernels.neighbourhood import compute_neighbour_mean, compute_neighbour_std, find_neighbours
from gpudcis.kernels.nuclei import measure_nuclei
from gpudcis.kernels.nucleus_finder import find_nuclei
from gpudcis.kernels.resample import compute_area_taps, resample_rgb
from gpudcis.kernels.slic import Superpixels, segment_slic
from gpudcis.kernels.smoothing import blur_multiscale, blur_to_uint8, halve_resolution
from gpudcis.kernels.stain_classes import classify_stain
from gpudcis.kernels.statistics import compute_histograms, compute_statistics
from gpudcis.kernels.structures import compute_structure_planes
from tests.kernels.images import (
    for_each_shape,
    generate_noise,
    generate_smooth_noise,
    generate_superpixels,
    generate_zones,
)
from tests.kernels.test_convolution import (
    EXPONENTIALS,
    IMAGE_SHAPES,
    for_each_layer,
    generate_activations,
    generate_layer,
)

TABLE = colour.build_density_table(np.array([245, 238, 250]))


@pytest.fixture
def assert_parity(gpu_in_each_thread_order):
    """Return a function that asserts equal types and values on both devices, and returns the CPU result."""

    def upload_value(value):
        if isinstance(value, Superpixels):
            return Superpixels(*map(upload_value, astuple(value)))
        return gpu_in_each_thread_order.xp.asarray(value) if isinstance(value, np.ndarray) else value

    def assert_equal(actual, expected, tolerance):
        if isinstance(expected, Superpixels):
            assert_equal(tuple(vars(actual).values()), astuple(expected), tolerance)
        elif isinstance(expected, tuple):
            for pair in zip(actual, expected, strict=True):
                assert_equal(*pair, tolerance)
        elif isinstance(expected, np.ndarray):
            np.testing.assert_allclose(
                gpu_in_each_thread_order.to_host(actual), expected, tolerance, tolerance, False, strict=True
            )
        else:
            assert actual == expected

    def run_and_compare(kernel, *arguments, tolerance=0):
        expected = kernel(CPU, *arguments)
        assert_equal(kernel(gpu_in_each_thread_order, *map(upload_value, arguments)), expected, tolerance)
        return expected

    return run_and_compare


@for_each_shape
def test_colour_matches_cpu(assert_parity, shape):
    rgb, random = generate_noise(*shape, 3), np.random.default_rng(0)
    for cells in ((1, 1), (2, 3), (9, 9)):
        assert_parity(
            colour.convert_to_hsd,
            rgb,
            TABLE,
            random.integers(2000, 2**17 if cells == (9, 9) else 20000, (*cells, 3), np.int32),
        )
    skip_mask = assert_parity(colour.mask_background, rgb, TABLE, 0.6, 0.9)
    cell_of_row, cell_of_column = (np.arange(side, dtype=np.int32) // 16 for side in shape)
    assert_parity(colour.compute_colour_histograms, rgb, skip_mask, 5 * cell_of_row, cell_of_column, 15)


def test_hsd_rounding_matches_cpu(assert_parity):
    assert_parity(
        colour.convert_to_hsd, generate_noise(512, 512, 3), TABLE, np.array([[[9000, 7000, 11000]]], np.int32)
    )


@for_each_shape
@pytest.mark.parametrize("radius", [1, 2, 3])
def test_lbp_matches_cpu(assert_parity, shape, radius):
    assert_parity(
        compute_lbp,
        np.stack([generate_noise(*shape), generate_noise(*shape, upper_bound=3), generate_smooth_noise(*shape)]),
        radius,
    )


@for_each_shape
def test_smoothing_matches_cpu(assert_parity, shape):
    planes = np.stack([generate_noise(*shape), np.full(shape, 255, np.uint8), generate_smooth_noise(*shape)])
    for plane in planes:
        assert_parity(blur_multiscale, plane, (0.3, 1.4, 8))
    assert_parity(blur_to_uint8, planes, 1.2)
    assert_parity(halve_resolution, planes)
    assert_parity(halve_resolution, planes[0])


@for_each_shape
def test_structures_matches_cpu(assert_parity, shape):
    assert_parity(compute_structure_planes, generate_noise(*shape), generate_smooth_noise(*shape))
    assert_parity(compute_structure_planes, generate_smooth_noise(*shape), generate_noise(*shape))


@for_each_shape
@pytest.mark.parametrize(("step", "compactness"), [(2, 128), (6, 40), (9, 1), (32, 120)])
def test_slic_matches_cpu(assert_parity, shape, step, compactness):
    assert_parity(segment_slic, generate_smooth_noise(3, *shape), generate_zones(*shape), step, compactness)
    assert_parity(segment_slic, np.zeros((3, *shape), np.uint8), np.zeros(shape, np.int32), step, compactness)


@for_each_shape
@pytest.mark.parametrize(("step", "upsample_factor"), [(4, 1), (12, 2), (7, 3), (9, 8)])
def test_statistics_matches_cpu(assert_parity, shape, step, upsample_factor):
    superpixels, nonempty_labels = generate_superpixels(shape, step)
    fine = shape[0] * upsample_factor, shape[1] * upsample_factor
    assert_parity(
        compute_statistics,
        superpixels,
        nonempty_labels[::-1],
        np.stack([generate_noise(*fine), generate_smooth_noise(*fine)]),
    )
    for code_count in (2, 50):
        assert_parity(
            compute_histograms,
            superpixels,
            nonempty_labels[::2],
            generate_noise(2, *fine, upper_bound=code_count),
            code_count,
        )


def test_statistics_do_not_overflow_for_large_superpixel(assert_parity):
    superpixels = segment_slic(CPU, np.zeros((3, 25, 25), np.uint8), np.zeros((25, 25), np.int32), 25, 10)
    actual = assert_parity(
        compute_statistics, superpixels, np.zeros(1, np.int32), 255 - generate_noise(1, 400, 400, upper_bound=2)
    )
    assert actual[0, 0, 2] > 2**24


def test_statistics_accept_empty_selection(assert_parity):
    superpixels, nonempty_labels = generate_superpixels((33, 31), 6)
    assert assert_parity(compute_statistics, superpixels, nonempty_labels[:0], generate_noise(2, 33, 31)).shape == (
        0,
        2,
        8,
    )


@for_each_shape
@pytest.mark.parametrize("distance", [1, 2])
def test_neighbourhood_matches_cpu(assert_parity, shape, distance):
    superpixels, nonempty_labels = generate_superpixels(shape, 3)
    neighbour_indices = assert_parity(find_neighbours, superpixels, nonempty_labels, distance)
    values = np.random.default_rng(0).lognormal(0, 3, (len(nonempty_labels), 11)).astype(np.float32)
    assert_parity(
        compute_neighbour_std,
        values,
        neighbour_indices,
        assert_parity(compute_neighbour_mean, values, neighbour_indices),
    )


@for_each_shape
@pytest.mark.parametrize("upsample_factor", [1, 8])
def test_cooccurrence_matches_cpu(assert_parity, shape, upsample_factor):
    image = generate_noise(shape[0] * upsample_factor, shape[1] * upsample_factor, upper_bound=16)
    assert_parity(
        compute_cooccurrence, image, generate_zones(*shape), 2, 16, [(0, 3), (3, 0), (2, 2), (2, -2), (-1, 0)]
    )


@pytest.mark.parametrize("levels", [2, 5, 16, 32])
def test_haralick_matches_cpu(assert_parity, levels):
    counts = generate_noise(8, levels, levels).astype(np.int32) ** 3
    counts[:3] = 0
    counts[1, 1, 1] = counts[2, 0, -1] = 9
    counts[3] = np.eye(levels)
    counts[4] = 1
    counts[5, ::2] = counts[5, :, ::2] = 0
    counts[6] = np.triu(np.tril(counts[6], 1))
    assert_parity(
        compute_haralick_features,
        counts + counts.transpose(0, 2, 1),
        np.arange(8, dtype=np.int32)[::-1],
        tolerance=1e-6,
    )


@for_each_shape
def test_filter_bank_matches_cpu(assert_parity, shape):
    grey = generate_smooth_noise(shape[0] * STRIDE, shape[1] * STRIDE, sigma=1)
    assert_parity(apply_filter_bank, grey, generate_zones(*shape) if min(shape) > 9 else np.zeros(shape, np.int32))


@for_each_shape
@pytest.mark.parametrize("stride", [6, 8])
def test_stain_classes_matches_cpu(assert_parity, shape, stride):
    assert_parity(
        classify_stain,
        generate_noise(4, shape[0] * 8 + 1, shape[1] * 8 + 3),
        generate_noise(32, 32, 32, upper_bound=3),
        stride,
    )


@for_each_shape
def test_nucleus_detection_matches_cpu(assert_parity, shape):
    assert_parity(compute_circle_scores, generate_noise(*shape))
    y, x, *_ = assert_parity(find_nuclei, generate_smooth_noise(shape[0] * 2, shape[1] * 2), generate_zones(*shape))
    assert len(y) > 10 or min(shape) < 9
    for count, radius in ((6, 26), (3, 7), (40, 30)):
        assert_parity(find_nearest_points, y, x, (shape[0] * 2, shape[1] * 2), count, radius)


@pytest.mark.parametrize("shape", [(1, 1), (4, 5), (33, 31)], ids=str)
def test_nuclei_matches_cpu(assert_parity, shape):
    hsd = generate_smooth_noise(4, shape[0] * 8, shape[1] * 8, sigma=4)
    y, _, _ = assert_parity(
        measure_nuclei,
        hsd,
        halve_resolution(CPU, hsd),
        np.maximum(generate_zones(*shape), -(shape[0] > 9)),
        tolerance=1e-6,
    )
    assert len(y) or shape == (1, 1)


@pytest.mark.parametrize("ratios", [(2, 2), (0.5, 0.97), (3.3, 1.07)])
def test_resample_matches_cpu(assert_parity, ratios):
    rows, columns = compute_area_taps(5, 19, ratios[0]), compute_area_taps(3, 45, ratios[1])
    assert_parity(
        resample_rgb, generate_noise(*(stop - start for start, stop in (rows.span, columns.span)), 3), rows, columns
    )


@pytest.mark.parametrize(("shape", "cell_shape"), [((1, 1), (1, 1)), ((7, 90), (2, 3)), ((131, 77), (3, 2))])
def test_focus_detail_matches_cpu(gpu_in_each_thread_order, shape, cell_shape):
    rgb, gpu = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8), gpu_in_each_thread_order
    actual = measure_detail(gpu, gpu.xp.asarray(rgb), cell_shape)
    np.testing.assert_array_equal(actual, measure_detail(CPU, rgb, cell_shape))


def test_nucleus_planes_match_cpu(assert_parity):
    y, x = np.mgrid[:45, :70]
    disks = sum(np.hypot(y - 22, x - centre) < radius for centre, radius in ((10, 2.5), (28, 4.5), (52, 7)))
    planes = assert_parity(compute_nucleus_planes, (disks * 200).astype(np.uint8))
    assert [np.argmax(plane.max(axis=0)) * 2 for plane in planes] == pytest.approx([10, 28, 52], abs=2)


def test_color_table_matches_cpu(assert_parity):
    rgb = generate_noise(19, 45, 3)
    rgb[0, :2] = [[0], [255]]
    table = pack_color_table(generate_noise(*build_color_grid().shape))
    assert_parity(apply_color_table, rgb, table)


@for_each_layer
def test_convolution_matches_cpu(assert_parity, input_count, output_count, kernel_size, stride, dilation):
    layer = generate_layer(input_count, output_count, kernel_size, stride, dilation)
    for shape in IMAGE_SHAPES:
        assert_parity(apply_convolution, generate_activations(shape, input_count), layer)


def test_softmax_matches_cpu(assert_parity):
    assert_parity(compute_softmax, generate_activations((9, 37), 16), 12, EXPONENTIALS)


def test_quantize_rgb_matches_cpu(assert_parity):
    assert_parity(quantize_rgb, generate_noise(9, 37, 3), generate_noise(3, 256) // 2)
