import pytest

from gpudcis.slides import open_slide
from gpudcis.tissue.overview import read_overview
from gpudcis.tissue.quality.artifacts import find_artifacts
from gpudcis.tissue.quality.exclusion import compute_coverage
from gpudcis.tissue.quality.margins import find_margin_ink
from gpudcis.tissue.tissue_map import EXCLUDED_CLASSES
from gpudcis.utils.geometry import Box
from gpudcis.utils.thread_pool import ThreadPool


def test_real_margin_ink_is_not_epithelium(detector, data):
    result = detector.analyse(data / "crops" / "A03_0.tif")
    assert result.status == "ok" and not result.warnings and result.excluded_mm2["ink"] > 0.1
    inked_fat = result.pictures.tissue[40:380, 480:]
    assert (inked_fat == 1).mean() < 0.005
    assert all(region.ink_distance_mm is not None for region in result.regions)


def test_tissue_area_agrees_across_formats(detector, data):
    copies = {"wrong-resolution-tag.tiff": 0.499, "webp-tiles.tiff": 0.499, "dicom/ybr-full": None}

    def measure_section_mm2(name, mpp=None):
        result = detector.analyse(data / "formats" / name, mpp)
        return result.tissue_mm2 + result.excluded_mm2["cautery"] + result.excluded_mm2["fold"]

    original = measure_section_mm2("aperio-jpeg-rgb.svs")
    for name, mpp in copies.items():
        assert measure_section_mm2(name, mpp) == pytest.approx(original, rel=0.03)


def test_real_fluorescence_fails_and_image_without_glass_passes(detector, data):
    assert "not H&E" in detector.analyse(data / "formats" / "fluorescence.ndpi").error
    result = detector.analyse(data / "formats" / "qupath-export.ome.tif")
    assert result.status == "ok" and result.tissue_mm2 == pytest.approx(0.06, abs=0.005)


@pytest.mark.parametrize(("name", "is_inked"), [("biopsy/lobular.tif", False), ("excision/margin.tif", True)])
def test_margin_is_found_only_on_inked_slide(data, name, is_inked):
    with open_slide(data / name) as slide:
        screening = read_overview(slide, 4.0, ThreadPool()).screening
        rgb = slide.read_region(4.0, 0, 0, *slide.get_shape(4.0))
    artifacts = find_artifacts(rgb, Box(0, 0, *rgb.shape[:2]), screening)
    coverage = compute_coverage(artifacts, screening.step, EXCLUDED_CLASSES, ThreadPool())
    assert (find_margin_ink(coverage > 0, screening) is not None) == is_inked and not screening.bubbles.any()
