import subprocess
import sys

import numpy as np
import pytest
import shapely
from PIL import Image

import gpudcis
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.errors import InputError
from gpudcis.regions import extraction
from gpudcis.result import DisplayClass
from gpudcis.tissue import superpixels


@pytest.fixture(scope="module")
def synthetic_slide(tmp_path_factory):
    rgb, ducts = draw_image(size_mm=(1.5, 1.1))
    path = tmp_path_factory.mktemp("drawn") / "slide.png"
    Image.fromarray(rgb).save(path, compress_level=0)
    return path, rgb, ducts


@pytest.fixture(scope="module")
def result(synthetic_slide):
    return gpudcis.detect(synthetic_slide[0], mpp=0.5, device="cpu")


def find_best_match(outline, regions):
    return max(regions, key=lambda region: region.outline.intersection(outline).area)


def compute_iou(first, second):
    return first.intersection(second).area / first.union(second).area


def test_each_lesion_is_one_region_and_stroma_has_none(synthetic_slide, result):
    assert result.status == "ok"
    lesions = [duct.outline for duct in synthetic_slide[2] if duct.is_dcis]
    assert lesions
    for lesion in lesions:
        assert compute_iou(find_best_match(lesion, result.regions).outline, lesion) > 0.75
    ducts = shapely.union_all([duct.outline for duct in synthetic_slide[2]])
    assert all(region.outline.intersection(ducts).area > 0.4 * region.outline.area for region in result.regions)


def test_result_areas_match_outlines_and_tissue_map(result):
    scores = [region.score for region in result.regions]
    assert scores == sorted(scores, reverse=True) and 0 <= scores[-1] <= result.score <= 1
    assert (result.pictures.tissue == DisplayClass.EPITHELIUM).sum() * 16e-6 == pytest.approx(result.epithelium_mm2)
    assert [region.area_mm2 for region in result.regions] == pytest.approx(
        [region.outline.area * 0.25e-6 for region in result.regions]
    )
    assert np.exp(result.features["outline.log_area"]) / 1e6 == pytest.approx(
        [region.area_mm2 for region in result.regions], rel=1e-4
    )


def test_result_is_independent_of_thread_count(synthetic_slide, monkeypatch):
    monkeypatch.setattr(superpixels, "BLOCK_PX", 800)
    monkeypatch.setattr(extraction, "BLOCK_PX", 200)
    one, many = (gpudcis.Detector(device="cpu", threads=count).analyse(synthetic_slide[0], 0.5) for count in (1, 3))
    assert one.regions == many.regions
    np.testing.assert_array_equal(list(one.features.values()), list(many.features.values()))


def test_result_is_stable_across_block_sizes(synthetic_slide, result, monkeypatch):
    monkeypatch.setattr(superpixels, "BLOCK_PX", 600)
    monkeypatch.setattr(extraction, "BLOCK_PX", 130)
    small_blocks = gpudcis.detect(synthetic_slide[0], mpp=0.5, device="cpu")
    assert (small_blocks.pictures.tissue == result.pictures.tissue).mean() > 0.995
    for region in sorted(result.regions, key=lambda region: -region.area_mm2)[:3]:
        match = find_best_match(region.outline, small_blocks.regions)
        assert compute_iou(match.outline, region.outline) > 0.97
        assert match.score == pytest.approx(region.score, abs=0.05)


@pytest.mark.parametrize(
    ("shape", "expected_status"),
    [*((shape, "no_tissue") for shape in [(1, 1), (3, 700), (9, 9), (41, 57)]), ((260, 231), "ok")],
)
def test_detect_returns_status_for_small_image(synthetic_slide, tmp_path, shape, expected_status):
    centre = next(duct for duct in synthetic_slide[2] if duct.duct_type == "solid").outline.centroid
    Image.fromarray(synthetic_slide[1][int(centre.y) - 130 :, int(centre.x) - 115 :][: shape[0], : shape[1]]).save(
        tmp_path / "a.png"
    )
    result = gpudcis.detect(tmp_path / "a.png", mpp=0.5)
    assert (result.status, result.error) == (expected_status, None)


def test_failed_slide_has_cause_and_no_score(synthetic_slide, tmp_path):
    (tmp_path / "noise.svs").write_bytes(bytes(range(256)))
    for path, cause in (
        (tmp_path / "absent.svs", "absent.svs"),
        (tmp_path / "noise.svs", "noise.svs"),
        (synthetic_slide[0], "--mpp"),
    ):
        result = gpudcis.detect(path)
        assert (result.status, result.score, result.flagged) == ("failed", None, None)
        assert cause in result.error and "\n" not in result.error


def test_settings_that_conflict_with_model_are_rejected(synthetic_slide, tmp_path):
    (tmp_path / "other.yaml").write_text("analysis: {middle_superpixel_um: 40}")
    with pytest.raises(InputError, match=r"middle_superpixel_um 24.*not 40"):
        gpudcis.detect(synthetic_slide[0], mpp=0.5, config=tmp_path / "other.yaml")


def test_default_thread_count_follows_cpu_affinity():
    code = "import os, gpudcis; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]); "
    code += "print(*(pool.thread_count for pool in gpudcis.Detector(device='cpu')._pools))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["1", "1"]
