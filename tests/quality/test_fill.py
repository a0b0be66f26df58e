"""Unscanned areas, filled with a constant colour, are neither glass, tissue nor ink."""

import cv2
import numpy as np
import pytest

from gpudcis.slides import create_array_slide
from gpudcis.tissue.overview import read_overview
from gpudcis.tissue.quality.fill import find_fill
from gpudcis.utils.thread_pool import ThreadPool
from tests.quality.degradations import SHAPE, add_noise, compress_jpeg, fade_stain, fill_mask, make_line_mask

GLASS = 215


@pytest.fixture(scope="module")
def grey_slide(slide_rgb):
    return cv2.convertScaleAbs(slide_rgb, alpha=GLASS / slide_rgb[0, 0, 1])


@pytest.fixture(scope="module")
def unscanned(section_mask):
    """The 64 µm tiles that are more than 30 µm from the section."""
    near_section = cv2.dilate(section_mask.view(np.uint8), np.ones((61, 61), np.uint8))
    tiles = np.pad(near_section, ((0, 0), (0, 48))).reshape(25, 64, 32, 64).any(axis=(1, 3))
    return ~tiles.repeat(64, axis=0).repeat(64, axis=1)[:, : SHAPE[1]]


@pytest.mark.parametrize("compressed", [False, True], ids=["lossless", "JPEG"])
@pytest.mark.parametrize("colour", [(255,) * 3, (250,) * 3, (232,) * 3, (128,) * 3, (0,) * 3, (0, 135, 0)], ids=str)
def test_fill_is_neither_glass_nor_pen(grey_slide, unscanned, colour, compressed):
    rgb = fill_mask(grey_slide, unscanned, colour)
    overview = read_overview(create_array_slide(compress_jpeg(rgb) if compressed else rgb, 1.0), 4.0, ThreadPool())
    assert overview.glass_colour[1] == pytest.approx(GLASS, abs=3)
    assert not overview.screening.foreign.any() and overview.screening.unsupported_stain_reason is None


@pytest.mark.parametrize("value", [0, 250])
def test_fill_does_not_change_result(analyse_rgb, grey_slide, unscanned, value):
    expected, actual = analyse_rgb(grey_slide), analyse_rgb(fill_mask(grey_slide, unscanned, (value,) * 3))
    assert (actual.status, actual.warnings, actual.excluded_mm2) == ("ok", expected.warnings, expected.excluded_mm2)
    assert actual.tissue_mm2 == pytest.approx(expected.tissue_mm2, rel=0.01)
    assert actual.score == pytest.approx(expected.score, abs=0.05)


@pytest.mark.parametrize("value", [0, 235, 250, 255])
def test_missing_glass_tiles_away_from_border_are_fill(grey_slide, value):
    rgb = grey_slide.copy()
    rgb[64:256, 128:1600] = rgb[1344:1536, 512:896] = value
    overview = read_overview(create_array_slide(compress_jpeg(rgb), 1.0), 4.0, ThreadPool())
    assert overview.glass_colour[1] == pytest.approx(GLASS, abs=3)
    assert not overview.screening.foreign.any() and not overview.screening.missing.any()


def test_small_scanned_area_of_sparse_slide_is_found(grey_slide, unscanned):
    overview = np.full((1563, 3125, 3), 255, np.uint8)  # 25 × 50 mm at 16 µm/px
    scan = cv2.resize(fill_mask(grey_slide, unscanned, (255,) * 3), (125, 100), interpolation=cv2.INTER_AREA)
    overview[100:200, 300:425] = overview[1300:1400, 2700:2825] = scan
    assert np.array_equal(find_fill(overview).mask[100:200, 300:425], (scan == 255).all(axis=2))


@pytest.mark.parametrize(("noise", "stain_strength"), [(0, 1), (2, 1), (0, 0.1), (0, 0.03)])
def test_constant_glass_is_not_fill(slide_rgb, noise, stain_strength):
    slide_rgb = fade_stain(slide_rgb, stain_strength)
    assert find_fill(cv2.resize(add_noise(slide_rgb, noise), (500, 400), interpolation=cv2.INTER_AREA)) is None


def test_opaque_stroke_from_image_border_is_not_fill(slide_rgb):
    assert (
        find_fill(fill_mask(slide_rgb, make_line_mask([(0, 800), (1200, 800)], 200), (40, 40, 45))[::4, ::4].copy())
        is None
    )


def test_unscanned_hole_in_tissue_is_lost_tissue(analyse_rgb, grey_slide, unscanned):
    mask = unscanned.copy()
    mask[768:896, 896:1024] = True
    result = analyse_rgb(fill_mask(grey_slide, mask, (0, 0, 0)))
    assert result.excluded_mm2["unread"] == pytest.approx(0.128**2, rel=0.3) and result.excluded_mm2["ink"] == 0
    assert any("unread" in warning for warning in result.warnings)
