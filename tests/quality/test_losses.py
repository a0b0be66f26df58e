from pathlib import Path

import cv2
import numpy as np
import pytest

from gpudcis.config import Settings
from gpudcis.kernels.device import CPU
from gpudcis.kernels.focus import measure_detail
from gpudcis.pipeline.detector import Detector
from gpudcis.result import DisplayClass
from gpudcis.tissue.quality.focus import find_out_of_focus_cells
from tests.quality.degradations import add_noise, apply_blur, compress_jpeg, compute_class_fraction, fade_stain
from tests.slides.writers import corrupt_tile, write_svs

TILE, TILES_ACROSS = 128, 22


def test_blurred_patch_is_excluded_with_warning(analyse_rgb, slide_rgb):
    patch, sharp = np.zeros((2, *slide_rgb.shape[:2]), bool)
    patch[800:1150, 600:1000] = sharp[:650] = sharp[:, 1150:] = True
    result = analyse_rgb(np.where(patch[..., None], apply_blur(slide_rgb, 5), slide_rgb))
    assert result.status == "ok" and any("out of focus" in warning for warning in result.warnings)
    assert (
        compute_class_fraction(result, patch, DisplayClass.EXCLUDED) > 0.7
        and compute_class_fraction(result, sharp, DisplayClass.EXCLUDED) == 0
    )
    assert result.excluded_mm2["out_of_focus"] == pytest.approx(0.14, rel=0.35)


@pytest.mark.parametrize("sigma", [4, 30])
def test_blurred_slide_fails(analyse_rgb, slide_rgb, sigma):
    result = analyse_rgb(add_noise(apply_blur(slide_rgb, sigma), 1.5))
    assert result.status == "failed" and "out of focus" in result.error


def test_slightly_blurred_slide_is_analysed_with_warning(analyse_rgb, slide_rgb, clean_result):
    result = analyse_rgb(apply_blur(slide_rgb, 1.5))
    assert result.status == "ok" and any("slightly out of focus" in warning for warning in result.warnings)
    assert not any("focus" in warning for warning in clean_result.warnings)


@pytest.mark.parametrize("stain_strength", [1, 0.4])
@pytest.mark.parametrize(("sigma_um", "mpp"), [(0, 0.5), (0, 0.75), (1.2, 0.5), (1.5, 0.75), (2, 0.5)])
def test_focus_check_reports_only_blurred_scans(synthetic_slide, sigma_um, mpp, stain_strength):
    rgb = fade_stain(synthetic_slide[0][500:1500, 900:1900], stain_strength)
    rgb = apply_blur(rgb, 2 * sigma_um) if sigma_um else rgb
    scan = compress_jpeg(cv2.resize(rgb, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_AREA), 85)
    detail = measure_detail(CPU, cv2.resize(scan, (500, 500), interpolation=cv2.INTER_AREA), (8, 8))
    blurred, soft = find_out_of_focus_cells(detail, np.ones((8, 8), bool))
    assert (blurred | soft).mean() == pytest.approx(1 if sigma_um else 0, abs=0.2 if sigma_um else 0)


def write_damaged_slide(path, synthetic_slide, tiles, factors):
    write_svs(path, synthetic_slide[0], factors=factors)
    for row, column in tiles:
        corrupt_tile(path, 0, row * TILES_ACROSS + column)
    return path


@pytest.mark.parametrize("factors", [(1,), (1, 2, 8)], ids=["no pyramid", "region stage"])
def test_corrupt_tile_is_excluded_in_either_stage(detector, synthetic_slide, tmp_path, factors):
    if len(factors) > 1:  # Only a model with texture or nuclear features reads the slide in the region stage.
        detector = Detector(device="cpu", model=Path(__file__).parents[1] / "stored_formats" / "v1" / "model")
    solid = max(synthetic_slide[1], key=lambda duct: duct.outline.area).outline
    column, row = np.array(solid.exterior.coords[0]) * 0.3 + np.array(solid.centroid.coords[0]) * 0.7
    row, column = int(row // TILE), int(column // TILE)
    result = detector.analyse(
        write_damaged_slide(tmp_path / "a.svs", synthetic_slide, [(row, column), (0, 0)], factors)
    )
    assert result.status == "ok" and sum("unread" in warning for warning in result.warnings) == 1
    assert result.excluded_mm2["unread"] == pytest.approx((TILE / 2000) ** 2, rel=0.3)
    assert result.pictures.tissue[row * 16 + 8, column * 16 + 8] == DisplayClass.EXCLUDED
    assert any(region.outline.intersects(solid) for region in result.regions)


def test_corrupt_glass_tile_is_not_lost_tissue(detector, synthetic_slide, tmp_path):
    result = detector.analyse(write_damaged_slide(tmp_path / "a.svs", synthetic_slide, [(0, 0), (0, 1), (15, 0)], (1,)))
    assert result.status == "ok" and result.excluded_mm2["unread"] == 0 and not result.warnings


def test_unread_fraction_over_limit_fails(detector, synthetic_slide, tmp_path):
    tiles = [(row, column) for row in range(6, 11) for column in range(6, 12)]
    result = detector.analyse(write_damaged_slide(tmp_path / "a.svs", synthetic_slide, tiles, (1, 8)))
    assert result.status == "failed" and "unread" in result.error and "max_unread_share" in result.error


def test_region_count_over_limit_fails_before_feature_extraction(analyse_rgb, slide_rgb, clean_result):
    limited = Detector(
        device="cpu", settings=Settings(quality={"max_regions": len(clean_result.regions) - 1}), threads=1
    )
    result = analyse_rgb(slide_rgb, limited)
    assert result.status == "failed" and "max_regions" in result.error and "regions" not in result.timings_s
