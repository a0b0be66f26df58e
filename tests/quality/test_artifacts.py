import cv2
import numpy as np
import pytest
import shapely

from gpudcis.config import Settings
from gpudcis.pipeline.detector import Detector
from gpudcis.result import DisplayClass
from gpudcis.slides import create_array_slide
from gpudcis.tissue import overview as overview_module
from gpudcis.tissue.quality.artifacts import find_artifacts
from gpudcis.tissue.quality.exclusion import compute_coverage
from gpudcis.tissue.quality.margins import find_margin_ink
from gpudcis.tissue.stain import measure_stain
from gpudcis.tissue.tissue_map import EXCLUDED_CLASSES, TissueClass
from gpudcis.utils.geometry import Box
from gpudcis.utils.thread_pool import ThreadPool
from tests.quality.degradations import (
    MARGIN_INKS,
    PENS,
    SHAPE,
    apply_streaky_pen,
    apply_tint,
    compute_class_fraction,
    fill_mask,
    make_blank_slide,
    make_disk_mask,
    make_line_mask,
)

STROKE = [(250, 100), (900, 130), (1000, 350), (960, 750)]
"""From the glass into the tissue."""


def get_edge_mask(section_mask, depth):
    return section_mask & (cv2.distanceTransform(section_mask.view(np.uint8), cv2.DIST_L2, 3) < depth)


def detect_artifacts(rgb):
    overview = overview_module.read_overview(create_array_slide(rgb, 1.0), 4.0, ThreadPool())
    artifacts = find_artifacts(overview.rgb, Box(0, 0, *overview.rgb.shape[:2]), overview.screening)
    return artifacts, find_margin_ink(
        compute_coverage(artifacts, overview.screening.step, EXCLUDED_CLASSES, ThreadPool()) > 0, overview.screening
    )


def get_loss_warnings(result):
    return [warning for warning in result.warnings if "would be missed" in warning]


def test_clean_slide_has_no_exclusions(clean_result):
    assert clean_result.status == "ok" and clean_result.regions and not get_loss_warnings(clean_result)
    assert clean_result.excluded_mm2 == dict.fromkeys(("ink", "unread", "out_of_focus", "debris", "cautery", "fold"), 0)
    assert {region.ink_distance_mm for region in clean_result.regions} == {None}


def test_pen_over_tissue_is_excluded_with_warning(analyse_rgb, slide_rgb):
    mask = make_line_mask(STROKE, 150)
    result = analyse_rgb(apply_tint(slide_rgb, mask, PENS["red"]))
    assert result.status == "ok" and "pen marks" in get_loss_warnings(result)[0]
    assert compute_class_fraction(result, mask, DisplayClass.EXCLUDED) > 0.98
    assert result.excluded_mm2["ink"] == pytest.approx(mask.sum() / 1e6, rel=0.25)
    assert {region.ink_distance_mm for region in result.regions} == {None}
    middle = shapely.LineString(STROKE).buffer(60)
    assert sum(region.outline.intersection(middle).area for region in result.regions) < 0.01 * middle.area


@pytest.mark.parametrize("colour", PENS)
@pytest.mark.parametrize("path", [STROKE, [(600, 950), (1000, 1020), (1350, 950)]], ids=["from glass", "on tissue"])
def test_pen_of_each_colour_is_ink(slide_rgb, colour, path):
    mask = make_line_mask(path, 130)
    artifacts, margin_ink = detect_artifacts(apply_tint(slide_rgb, mask, PENS[colour]))
    assert (artifacts[mask[2::4, 2::4]] == TissueClass.INK).mean() > 0.9 and margin_ink is None
    assert np.count_nonzero(artifacts) < 1.6 * mask.sum() / 16


@pytest.mark.parametrize("colour", MARGIN_INKS)
def test_margin_ink_of_each_colour_is_detected(slide_rgb, section_mask, colour):
    mask = get_edge_mask(section_mask, 25)
    artifacts, margin_ink = detect_artifacts(apply_tint(slide_rgb, mask, MARGIN_INKS[colour]))
    assert (artifacts[mask[2::4, 2::4]] > 0).mean() > 0.9 and margin_ink.mask[mask[8::16, 8::16]].mean() > 0.9


def test_pen_on_glass_is_not_lost_tissue(analyse_rgb, slide_rgb, clean_result):
    mask = make_line_mask([(100, 100), (1900, 100), (1900, 1500), (100, 1500), (100, 100)], 170)
    result = analyse_rgb(apply_tint(slide_rgb, mask, PENS["blue"], softness=61))
    assert result.status == "ok" and not get_loss_warnings(result) and result.excluded_mm2["ink"] > 1
    assert result.tissue_mm2 == pytest.approx(clean_result.tissue_mm2, rel=0.01)
    assert result.score == pytest.approx(clean_result.score, abs=0.05)


def test_slide_covered_by_pen_fails(analyse_rgb, slide_rgb):
    result = analyse_rgb(apply_tint(slide_rgb, make_disk_mask([(1000, 800)], 800), PENS["green"]))
    assert result.status == "failed" and "under pen marks" in result.error and "max_lost_share" in result.error
    assert result.score is None


def test_max_lost_share_is_configurable(analyse_rgb, slide_rgb):
    strict = Detector(device="cpu", settings=Settings(quality={"max_lost_share": 0.01}), threads=1)
    assert analyse_rgb(fill_mask(slide_rgb, make_line_mask(STROKE, 150), PENS["black"]), strict).status == "failed"


def test_margin_ink_is_excluded_and_sets_region_distances(analyse_rgb, slide_rgb, section_mask):
    mask = get_edge_mask(section_mask, 25)
    mask[:, 900:] = False
    result = analyse_rgb(apply_tint(slide_rgb, mask, MARGIN_INKS["brown"]))
    assert result.status == "ok" and result.regions and not get_loss_warnings(result)
    assert compute_class_fraction(result, mask, DisplayClass.EXCLUDED) > 0.9
    assert result.excluded_mm2["ink"] > 10 * result.excluded_mm2["debris"]
    ink = shapely.multipoints(np.argwhere(mask)[::20, ::-1])
    for region in result.regions:
        assert region.ink_distance_mm == pytest.approx(region.outline.distance(ink) / 1000, abs=0.04)


def test_dust_scratches_and_coverslip_edge_are_debris(analyse_rgb, slide_rgb, clean_result):
    dust = make_disk_mask([(150, 300), (1800, 200), (700, 1450), (1000, 1100)], 22)
    scratch, edge = (
        make_line_mask([(200, 1550), (500, 1000), (600, 100)], 14),
        make_line_mask([(1880, 0), (1900, 1600)], 70),
    )
    degraded = apply_tint(
        apply_tint(fill_mask(slide_rgb, dust, (40, 38, 38)), scratch, (170, 170, 172)), edge, (70, 70, 70)
    )
    result = analyse_rgb(degraded)
    assert min(compute_class_fraction(result, mask, DisplayClass.EXCLUDED) for mask in (dust, edge)) > 0.95
    assert compute_class_fraction(result, scratch & ~make_disk_mask([(1000, 800)], 800), DisplayClass.EXCLUDED) > 0.9
    assert result.excluded_mm2["debris"] > 0.1 and result.excluded_mm2["ink"] == 0
    assert result.tissue_mm2 == pytest.approx(clean_result.tissue_mm2, rel=0.02)
    assert {region.ink_distance_mm for region in result.regions} == {None}


@pytest.mark.parametrize(
    ("colour", "radius", "count"),
    [((45, 20, 80), 4, 500), ((205, 45, 65), 4, 1200), ((55, 20, 75), 35, 8), ((150, 100, 45), 7, 90)],
    ids=["dark nuclei", "blood", "calcification", "pigment"],
)
def test_dark_and_coloured_tissue_is_not_ink(slide_rgb, colour, radius, count):
    centres = np.random.default_rng(1).uniform(-100, 100, (count, 2)) + np.array([950, 800])
    assert not detect_artifacts(fill_mask(slide_rgb, make_disk_mask(centres, radius), colour))[0].any()


def test_artifacts_do_not_bias_stain_estimate(slide_rgb, section_mask):
    def estimate_stain(rgb):
        slide, analysis = create_array_slide(rgb, 1.0), Settings().analysis
        return measure_stain(
            slide, overview_module.read_overview(slide, analysis.map_mpp, ThreadPool()), analysis, ThreadPool()
        )

    edge = get_edge_mask(section_mask, 30)
    actual = estimate_stain(
        apply_tint(apply_tint(slide_rgb, edge, MARGIN_INKS["black"]), make_line_mask(STROKE, 200), PENS["green"])
    )
    expected = estimate_stain(slide_rgb)
    assert np.array_equal(actual.densities, expected.densities)
    assert actual.gains == pytest.approx(expected.gains, rel=0.06)


def test_artifacts_are_detected_with_downsampled_overview(analyse_rgb, slide_rgb, section_mask, monkeypatch):
    edge = get_edge_mask(section_mask, 25)
    edge[:900] = False
    pen = make_line_mask(STROKE, 150)
    monkeypatch.setattr(overview_module, "MAX_OVERVIEW_PIXELS", 20_000)
    result = analyse_rgb(apply_tint(apply_tint(slide_rgb, edge, MARGIN_INKS["brown"]), pen, PENS["blue"]))
    assert result.status == "ok" and result.pictures.overview.shape[1] == 125
    assert min(compute_class_fraction(result, mask, DisplayClass.EXCLUDED) for mask in (edge, pen)) > 0.9
    assert result.regions[0].ink_distance_mm is not None


@pytest.mark.parametrize("colour", [(110, 60, 160), (150, 110, 190), (200, 40, 140), (200, 70, 100)], ids=str)
def test_streaky_pen_in_stain_colours_on_glass_is_ink(analyse_rgb, slide_rgb, clean_result, colour):
    mask = make_line_mask([(120, 120), (1880, 120), (1880, 1480), (120, 1480), (120, 120)], 160)
    result = analyse_rgb(apply_streaky_pen(slide_rgb, mask, colour))
    assert (result.status, result.warnings) == ("ok", clean_result.warnings)
    assert result.excluded_mm2["ink"] > 0.95 * mask.sum() / 1e6 and result.excluded_mm2["out_of_focus"] == 0
    assert result.tissue_mm2 == pytest.approx(clean_result.tissue_mm2, rel=0.01)


@pytest.mark.parametrize("colour", [(110, 60, 160), PENS["red"]], ids=["purple", "red"])
def test_pen_dot_wholly_over_tissue_is_ink(slide_rgb, colour):
    mask = make_disk_mask([(950, 800)], 180)
    artifacts, _ = detect_artifacts(apply_streaky_pen(slide_rgb, mask, colour))
    assert (artifacts[mask[2::4, 2::4]] == TissueClass.INK).mean() > 0.9


def test_lymphoid_tissue_in_downsampled_overview_is_not_pen(monkeypatch):
    monkeypatch.setattr(overview_module, "MAX_OVERVIEW_PIXELS", 20_000)
    centres = np.mgrid[600:1400:7, 400:1200:7].reshape(2, -1).T
    nuclei = make_disk_mask(centres + np.random.default_rng(0).integers(-1, 2, centres.shape), 3)
    rgb = fill_mask(
        fill_mask(make_blank_slide(), make_disk_mask([(1000, 800)], 390), (225, 195, 220)), nuclei, (50, 35, 115)
    )
    assert not overview_module.read_overview(create_array_slide(rgb, 1.0), 4.0, ThreadPool()).screening.pen.any()


def test_air_bubble_is_lost_tissue(analyse_rgb, slide_rgb):
    inside = make_disk_mask([(950, 800)], 200)
    result = analyse_rgb(apply_tint(slide_rgb, inside & ~make_disk_mask([(950, 800)], 180), (90, 90, 90)))
    assert result.status == "ok" and "air bubbles" in get_loss_warnings(result)[0]
    assert compute_class_fraction(result, inside, DisplayClass.EXCLUDED) > 0.8
    assert {region.ink_distance_mm for region in result.regions} == {None}


@pytest.mark.parametrize(
    ("centre", "axes"),
    [((950, 800), (260, 160)), ((950, 350), (300, 300)), ((0, 800), (700, 700))],
    ids=["elliptical", "across the section's edge", "cut by the image border"],
)
def test_bubble_of_other_shape_is_detected(slide_rgb, centre, axes):
    outline, inside = (
        cv2.ellipse(np.zeros(SHAPE, np.uint8), centre, axes, 0, 0, 360, 1, width) > 0 for width in (16, -1)
    )
    rgb = apply_tint(slide_rgb, outline, (110, 110, 110))
    bubbles = overview_module.read_overview(create_array_slide(rgb, 1.0), 4.0, ThreadPool()).screening.bubbles
    assert bubbles[inside[8::16, 8::16]].mean() > 0.95 and bubbles.sum() < 1.5 * inside.sum() / 256


@pytest.mark.parametrize("angle", [140, 360])
def test_ink_on_round_section_is_not_bubble(slide_rgb, angle):
    rgb = np.where(make_disk_mask([(950, 800)], 330)[..., None], slide_rgb, slide_rgb[0, 0])
    ink = cv2.ellipse(np.zeros(SHAPE, np.uint8), (950, 800), (320, 320), 0, 0, angle, 1, 22) > 0
    artifacts, margin_ink = detect_artifacts(apply_tint(rgb, ink, (60, 60, 60)))
    assert margin_ink is not None and np.count_nonzero(artifacts) < 2.5 * ink.sum() / 16


def test_faint_specks_at_section_edge_are_not_margin_ink(slide_rgb, section_mask):
    edge = get_edge_mask(section_mask, 14)
    edge[:, 700:] = False
    faint_line = fill_mask(slide_rgb, edge, (185, 183, 182))
    y, x = np.argwhere(edge)[[500, 4000]].T
    assert detect_artifacts(fill_mask(faint_line, make_disk_mask(zip(x, y, strict=True), 12), (50, 50, 50)))[1] is None
