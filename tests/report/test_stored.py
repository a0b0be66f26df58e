import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from PIL import Image

from gpudcis.errors import InputError
from gpudcis.report import load_result, read_summary_row
from gpudcis.result import DisplayClass, Region
from gpudcis.slides import open_slide
from gpudcis.slides.info import SlideInfo
from tests.report.samples import (
    SLIDE,
    make_failed_result,
    make_no_tissue_result,
    make_region,
    make_result,
    write_sample,
)

FORMATS = ("asap", "parquet")
FORMAT_1 = Path(__file__).parents[1] / "stored_formats/v1/result"


@pytest.fixture
def result_with_slide(tmp_path):
    """A result whose slide exists, and is black only under its first region."""
    pixels = np.full((1200, 2400, 3), 200, np.uint8)
    pixels[500:700, 1000:1200] = 0
    Image.fromarray(pixels).save(path := tmp_path / "slide.jpg", quality=95)
    regions = [
        make_region(1000, 500, 200, 0.9),
        make_region(0, 0, 100, 0.6),
        make_region(2000, 900, 100, 0.3),
        make_region(300, 900, 100, 0.1, 0.9),
    ]
    slide = SlideInfo(2400, 1200, (0.5, 0.5), "override", "jpeg")
    return make_result(regions, path=path, slide=slide, features={"area": np.arange(4, dtype="f4")})


def read_comparable_files(directory):
    files = {path.name: path.read_bytes() for path in directory.iterdir()}
    files["result.json"] = json.loads(files["result.json"]) | {"timings_s": None}
    files["report.html"] = files["report.html"].split(b"<dt>Time</dt>")[0]
    del files["overlay.jpg"]  # drawn on the stored overview, which is a JPEG
    return files


def test_crop_is_read_at_full_resolution(tmp_path, result_with_slide):
    with Image.open(write_sample(result_with_slide, tmp_path / "out") / "region-1.jpg") as image:
        dark = np.argwhere(np.array(image.convert("L")) < 100)
        assert image.size == (400, 400)
    assert (dark.min(), dark.max(), len(dark)) == (100, 299, 200 * 200)


def test_replaced_slide_file_yields_no_crops(tmp_path, result_with_slide):
    Image.new("RGB", (900, 900)).save(result_with_slide.path)
    directory = write_sample(result_with_slide, tmp_path / "out")
    assert not list(directory.glob("region-*"))
    assert "Low resolution" in (directory / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("threshold", [0.05, 0.95])
def test_rethresholding_without_the_slide_equals_a_fresh_result(tmp_path, result_with_slide, threshold):
    first = write_sample(replace(result_with_slide), tmp_path / "first", formats=FORMATS, crops=3)
    fresh = write_sample(replace(result_with_slide, threshold=threshold), tmp_path / "fresh", formats=FORMATS, crops=3)
    result_with_slide.path.unlink()
    again = write_sample(replace(load_result(first), threshold=threshold), tmp_path / "again", formats=FORMATS, crops=3)
    assert read_comparable_files(again) == read_comparable_files(fresh) != read_comparable_files(first)
    write_sample(replace(load_result(first), threshold=threshold), first, crops=3)
    assert read_comparable_files(first) == read_comparable_files(fresh)


@pytest.mark.parametrize("make", [make_result, make_failed_result, make_no_tissue_result])
def test_load_result_round_trips(tmp_path, make):
    result = replace(make(), warnings=["pâle"], excluded_mm2={"ink": 0.5})
    loaded = load_result(write_sample(result, tmp_path))
    assert loaded.timings_s.keys() == {*result.timings_s, "report", "total"}
    assert replace(loaded, pictures=None, timings_s=result.timings_s) == replace(result, pictures=None)
    if result.pictures:
        np.testing.assert_array_equal(loaded.pictures.tissue, result.pictures.tissue)


def test_holes_multipolygons_and_bounds_origin_round_trip(tmp_path):
    outline = (shapely.Point(900, 900).buffer(333) - shapely.Point(900, 900).buffer(99)) | shapely.box(
        2e3, 99, 3e3, 999
    )
    result = make_result([Region(outline, 1 / 3, 1 / 7, 0.3)], slide=replace(SLIDE, bounds_origin=(17, 33)))
    (region,) = load_result(write_sample(result, tmp_path), pictures=False).regions
    assert (region.score, region.invasive_score, region.ink_distance_mm) == (1 / 3, 1 / 7, None)
    assert region.outline.equals_exact(outline, 0.01)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("result.json", None, "cannot read"),
        ("result.json", "{", "not valid JSON"),
        ("result.json", "[]", "no format number"),
        ("result.json", '{"format": 2}', "upgrade"),
        ("result.json", '{"format": 1}', "invalid result"),
        ("regions.geojson", None, "damaged"),
        ("regions.geojson", "{", "damaged"),
        ("regions.geojson", "[]", "was changed"),
        ("tissue.png", "not an image", "damaged"),
        ("overview.jpg", "not an image", "damaged"),
    ],
)
def test_corrupt_result_raises_one_line_error(tmp_path, file, content, cause):
    (write_sample(make_result(), tmp_path) / file).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(InputError, match=cause) as raised:
        load_result(tmp_path)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("change", [{"score": "n/a"}, {"score": None}, {"status": "OK"}, {"status": "failed"}])
def test_read_summary_row_rejects_inconsistent_status_and_score(tmp_path, change):
    (tmp_path / "result.json").write_text(json.dumps(json.loads((FORMAT_1 / "result.json").read_text()) | change))
    with pytest.raises(InputError, match=r"invalid result .*(status|score)"):
        read_summary_row(tmp_path)


def test_summary_row_matches_record(tmp_path):
    row = read_summary_row(write_sample(make_result(), tmp_path, name="x/s.svs", patient="7")).model_dump(mode="json")
    record = json.loads((tmp_path / "result.json").read_text())
    assert (row.pop("slide"), row.pop("superseded_by")) == ("x/s.svs", None)
    assert row == {key: record[key] for key in row}


def test_large_region_gets_a_full_resolution_detail_of_its_epithelium(tmp_path, result_with_slide):
    tissue = np.full((150, 300), DisplayClass.OTHER, np.uint8)
    tissue[62:88, 125:150] = DisplayClass.EPITHELIUM  # under the slide's black square
    regions = [Region(shapely.box(100, 50, 2300, 1150), 0.9, 0, 0.6)]
    result = replace(result_with_slide, regions=regions, pictures=replace(result_with_slide.pictures, tissue=tissue))
    result.pictures = replace(result.pictures, overview=np.zeros((512, 1024, 3), np.uint8))
    with Image.open(write_sample(result, tmp_path / "out") / "region-1-detail.jpg") as image:
        assert (np.array(image.convert("L")) < 100).sum() == 200 * 200


def test_slide_is_reopened_with_the_named_decoder(tmp_path, result_with_slide, monkeypatch):
    requested = []

    def open_with_spy(path, *, mpp, settings):
        requested.append(settings.decoder)
        return open_slide(path, mpp=mpp)

    monkeypatch.setattr("gpudcis.report.slide_reader.open_slide", open_with_spy)
    for decoder in ("openslide", "nvimgcodec"):
        result_with_slide.provenance = {"settings": {"reading": {"decoder": decoder}}}
        assert (write_sample(result_with_slide, tmp_path / decoder) / "region-1.jpg").exists()
    assert requested == ["openslide", "tiff"]


def test_margin_ink_round_trips(tmp_path):
    result, mask = make_result(), np.eye(30, 40, dtype=bool)
    result.pictures = replace(result.pictures, margin_ink=mask)
    np.testing.assert_array_equal(load_result(write_sample(result, tmp_path)).pictures.margin_ink, mask)
