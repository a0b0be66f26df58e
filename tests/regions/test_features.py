import cv2
import numpy as np
import pytest

from gpudcis.kernels.device import CPU
from gpudcis.kernels.nuclei import NUCLEUS_FEATURE_NAMES, measure_nuclei
from gpudcis.kernels.slic import segment_slic
from gpudcis.kernels.smoothing import halve_resolution
from gpudcis.kernels.stain_classes import CLEAR, EOSIN, HAEMATOXYLIN
from gpudcis.regions.architecture import (
    ARCHITECTURE_NAMES,
    RegionRaster,
    compute_architecture_features,
    compute_depth_um,
)
from gpudcis.regions.pooling import _pool_rows
from gpudcis.regions.texture import TEXTURE_NAMES, compute_texture_features
from gpudcis.tissue.tissue_map import TissueClass


def measure_nucleus_lattice(axes, angles):
    """Return the count and median features of 8 × 8 ellipses 20 µm apart, with semi-axes `axes` in µm."""
    plane = np.full((320, 320), 40, np.uint8)
    for (y, x), angle in zip(np.ndindex(8, 8), angles, strict=False):
        cv2.ellipse(plane, (40 * x + 21, 40 * y + 21), [round(2 * axis) for axis in axes], angle, 0, 360, 150, -1)
    planes = np.stack([plane] * 4)
    _, _, rows = measure_nuclei(CPU, planes, halve_resolution(CPU, planes), np.zeros((40, 40), np.int32))
    return len(rows), dict(zip(NUCLEUS_FEATURE_NAMES, np.median(rows, axis=0), strict=True))


@pytest.mark.parametrize("radius", [2.5, 4, 6])
def test_round_nuclei_are_counted_and_measured(radius):
    count, actual = measure_nucleus_lattice((radius, radius), np.zeros(64))
    assert count == 64
    assert actual["radius"] == pytest.approx(radius, abs=0.5)
    assert actual["nearest"] == 20
    assert actual["darkness"] == pytest.approx(150, abs=15)
    assert actual["elongation"] < 0.1


def test_alignment_separates_aligned_from_random_nuclei():
    _, aligned = measure_nucleus_lattice((4.5, 3), np.full(64, 30.0))
    _, unaligned = measure_nucleus_lattice((4.5, 3), np.random.default_rng(0).uniform(0, 180, 64))
    assert aligned["elongation"] == pytest.approx(0.2, abs=0.06)
    assert aligned["alignment"] > 0.85 > 0.55 > unaligned["alignment"]


def test_ring_architecture_matches_analytic_values():
    radius = np.hypot(*np.mgrid[-80:81, -80:81]) * 4
    mask, lumen = radius <= 200, radius <= 100
    stain_map = np.select([lumen, mask], [CLEAR, HAEMATOXYLIN], EOSIN).astype(np.uint8)
    class_map = np.select([lumen, mask], [TissueClass.GLASS, TissueClass.EPITHELIUM], TissueClass.STROMA).astype(
        np.uint8
    )
    actual = dict(
        zip(
            ARCHITECTURE_NAMES,
            compute_architecture_features(RegionRaster(mask, compute_depth_um(mask, 4), stain_map, class_map, 4)),
            strict=True,
        )
    )
    expected = {
        "architecture.haematoxylin_share": 0.75,
        "architecture.eosin_share": 0,
        "architecture.margination_share_p50": 1 - (0.625**0.5),
        "architecture.zone1": 1,
        "architecture.zone6": 0,
        "architecture.log_clear_clustering": np.log(101),
        "shape.log_area": np.log(np.pi * 200**2),
        "shape.solidity": 1,
        "wall.log_thickness_max": np.log(53),
        "lumens.largest_share": 0.25,
        "lumens.round_share": 0.25,
        "contents.centre_glass": 1,
        "surroundings.rim_stroma": 1,
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, abs=0.04)


def test_stripe_texture_is_rotation_invariant():
    def measure_texture(plane):
        planes = np.stack([plane] * 4)
        superpixels = segment_slic(CPU, halve_resolution(CPU, planes[:3], 3), np.zeros((27, 27), np.int32), 9, 120)
        return dict(
            zip(
                TEXTURE_NAMES,
                compute_texture_features(CPU, planes, superpixels, np.array([4], np.int32))[0],
                strict=True,
            )
        )

    stripes = np.tile(100 + 40 * np.sin((np.arange(216) + 0.5) * 2 * np.pi / 8), (216, 1)).round().astype(np.uint8)
    vertical, horizontal = measure_texture(stripes), measure_texture(stripes.T.copy())
    assert vertical == pytest.approx(horizontal, abs=1e-3)
    assert vertical["grey.mean"] == 100
    assert max((name for name in vertical if name.startswith("gabor") and name.endswith("mean")), key=vertical.get) == (
        "gabor.scale1_turn0_mean"
    )


@pytest.mark.parametrize("count", [1, 2, 57])
def test_pooling_matches_numpy(count):
    rows = np.random.default_rng(count).normal(size=(count, 4))
    expected = [rows.mean(axis=0), rows.std(axis=0), *np.percentile(rows, [5, 95], axis=0)]
    assert _pool_rows(rows, (5, 95)) == pytest.approx(np.concatenate(expected))
