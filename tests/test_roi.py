import json
from functools import partial

import pytest
import shapely

from gpudcis.annotations.roi import find_roi_file, read_roi
from gpudcis.diagnostics.synthetic import draw_image
from gpudcis.errors import SlideError
from gpudcis.pipeline.detector import Detector
from gpudcis.result import DisplayClass
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(1000, 800, (0.5, 0.5), "vendor", "svs")


def write_geojson(path, *named_outlines):
    features = [
        {"type": "Feature", "geometry": outline.__geo_interface__, "properties": {"classification": {"name": name}}}
        for name, outline in named_outlines
    ]
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture(scope="module")
def analyse_roi():
    detector, rgb = Detector(device="cpu", threads=1), draw_image(size_mm=(1.2, 0.9))[0]
    return lambda roi: detector.analyse(rgb, 0.5, roi=roi)


@pytest.fixture(scope="module")
def whole_result(analyse_roi):
    return analyse_roi(None)


def test_roi_keeps_scores_and_clips_outlines_and_areas(analyse_roi, whole_result, tmp_path):
    largest = max(whole_result.regions, key=lambda region: region.area_mm2)
    left, top, _, bottom = largest.outline.bounds
    roi = shapely.box(left - 20, top - 20, largest.outline.centroid.x, bottom + 20)
    result = analyse_roi(partial(read_roi, write_geojson(tmp_path / "a.geojson", ("Region*", roi))))
    region = max(result.regions, key=lambda region: region.area_mm2)
    assert region.score == pytest.approx(largest.score)
    assert region.area_mm2 == pytest.approx(largest.outline.intersection(roi).area / 4e6)
    assert all(roi.buffer(0.01).covers(region.outline) for region in result.regions)
    assert result.roi.equals(roi) and result.roi_mm2 == pytest.approx(roi.area / 4e6, abs=1e-6)
    assert region.area_mm2 / 2 < result.tissue_mm2 < 1.05 * result.roi_mm2
    assert (result.pictures.tissue[:, int(roi.bounds[2] / 8) + 2 :] == DisplayClass.GLASS).all()
    assert "region of interest" in result.warnings[0] and whole_result.roi is whole_result.roi_mm2 is None


def test_roi_on_glass_has_no_score(analyse_roi):
    result = analyse_roi(lambda info: shapely.box(0, 0, 60, 60))
    assert (result.status, result.flagged) == ("no_tissue", None) and "region of interest" in result.warnings[0]


def test_unreadable_roi_file_fails_slide(analyse_roi, tmp_path):
    result = analyse_roi(partial(read_roi, tmp_path / "absent.geojson"))
    assert result.status == "failed" and "absent.geojson" in result.error


@pytest.mark.parametrize(("included", "expected_area"), [([shapely.box(0, 0, 200, 100)], 19_900), ([], 799_900)])
def test_ignore_outlines_are_subtracted(tmp_path, included, expected_area):
    outlines = [("Ignore*", shapely.box(10, 10, 20, 20)), *(("Tumor", outline) for outline in included)]
    assert read_roi(write_geojson(tmp_path / "a.geojson", *outlines), INFO).area == expected_area


@pytest.mark.parametrize(
    ("outline", "message"), [(shapely.box(900, 0, 1900, 100), "90% of"), (shapely.Point(5, 5), "no polygon")]
)
def test_unusable_roi_is_rejected(tmp_path, outline, message):
    with pytest.raises(SlideError, match=message):
        read_roi(write_geojson(tmp_path / "a.geojson", ("Region*", outline)), INFO)


def test_roi_directory_needs_exactly_one_file_per_slide(tmp_path):
    (tmp_path / "day2").mkdir()
    for name in ("a.geojson", "b.1.XML", "c.xml", "c.svs.geojson", "day2/a.xml"):
        (tmp_path / name).touch()
    assert find_roi_file(tmp_path, "day2/a.svs") == tmp_path / "day2/a.xml"
    assert [find_roi_file(tmp_path, name).name for name in ("x/a.ome.tif", "b.1.svs")] == ["a.geojson", "b.1.XML"]
    for name, message in (("c.svs", "c.svs.geojson and c.xml"), ("d.svs", "found none")):
        with pytest.raises(SlideError, match=message):
            find_roi_file(tmp_path, name)
