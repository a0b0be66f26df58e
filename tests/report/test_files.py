import csv
import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest
import shapely
from PIL import Image
from scipy.spatial.distance import pdist

from gpudcis.annotations import read_annotations
from gpudcis.annotations.annotation import get_class_color
from gpudcis.result import Region
from tests.report.samples import (
    SLIDE,
    make_failed_result,
    make_no_tissue_result,
    make_region,
    make_result,
    write_sample,
)

FINDINGS = ("score", "flagged", "invasive_score", "invasive_flagged", "flagged_regions", "flagged_mm2", "region_count")


def read_result_json(directory):
    return json.loads((directory / "result.json").read_text())


def read_geojson_features(directory):
    return json.loads((directory / "regions.geojson").read_text())["features"]


def test_record_holds_findings_and_measures(tmp_path):
    actual = read_result_json(
        write_sample(make_result(excluded_mm2={"ink": 0.1, "unread": 0.2}), tmp_path, patient="P1")
    )
    expected = {
        "format": 1,
        "name": "slide.svs",
        "patient": "P1",
        "status": "ok",
        "error": None,
        "warnings": [],
        "score": 0.9,
        "flagged": True,
        "threshold": 0.5,
        "invasive_score": 0.95,
        "invasive_flagged": True,
        "region_count": 4,
        "flagged_regions": 2,
        "flagged_mm2": 0.1,
        "invasive_regions": 1,
        "invasive_mm2": 0.04,
        "tissue_mm2": 2.1,
        "epithelium_mm2": 0.6,
        "excluded_total_mm2": 0.3,
        "ink_distance_mm": 0.25,  # the benign region is nearer, and does not count
    }
    assert {key: actual[key] for key in expected} == expected
    assert actual["flagged_largest_mm"] == pytest.approx(np.hypot(0.3, 0.3), abs=1e-3)
    assert actual["flagged_extent_mm"] == pytest.approx(np.hypot(1.3, 0.9), abs=1e-3)
    assert actual["slide"]["mpp"] == [0.5, 0.5]
    assert actual["timings_s"]["total"] == pytest.approx(1.5 + actual["timings_s"]["report"], abs=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_extents_match_brute_force_with_anisotropic_pixels(tmp_path, seed):
    rng = np.random.default_rng(seed)
    clouds = rng.uniform(400, 2500, (6, 1, 2)) + rng.normal(0, 100, (6, 20, 2))
    regions = [Region(shapely.MultiPoint(cloud).convex_hull, 0.9, 0, 0.01) for cloud in clouds]
    actual = read_result_json(
        write_sample(make_result(regions, slide=replace(SLIDE, mpp=(0.25, 0.6))), tmp_path, crops=0)
    )
    clouds_mm = clouds * (0.25e-3, 0.6e-3)
    assert actual["flagged_extent_mm"] == pytest.approx(pdist(clouds_mm.reshape(-1, 2)).max(), rel=1e-3)
    assert actual["flagged_largest_mm"] == pytest.approx(max(pdist(cloud).max() for cloud in clouds_mm), rel=1e-3)


@pytest.mark.parametrize("make", [make_failed_result, make_no_tissue_result])
def test_findings_are_null_unless_status_is_ok(tmp_path, make):
    actual = read_result_json(write_sample(make(), tmp_path))
    assert [actual[key] for key in FINDINGS] == [None] * len(FINDINGS)
    assert not (tmp_path / "overlay.jpg").exists()


def test_tissue_without_regions_scores_zero(tmp_path):
    actual = read_result_json(write_sample(make_result([]), tmp_path))
    assert [actual[key] for key in FINDINGS] == [0, False, 0, False, 0, 0, 0]
    assert read_geojson_features(tmp_path) == []


def test_geojson_has_classes_and_qupath_origin(tmp_path):
    actual = read_geojson_features(write_sample(make_result(slide=replace(SLIDE, bounds_origin=(100, 50))), tmp_path))
    assert [each["properties"]["classification"]["name"] for each in actual] == ["DCIS", "DCIS", "Benign", "Invasive"]
    assert shapely.geometry.shape(actual[0]["geometry"]).bounds == (300, 350, 900, 950)
    assert [each["properties"].get("name") for each in actual] == [None, None, "Not flagged (0.30)", None]
    measurements = actual[0]["properties"]["measurements"]
    assert (measurements["DCIS score"], measurements["Area mm2"]) == (0.9, 0.09)


def test_table_has_ranks_and_interior_points(tmp_path):
    ring = Region(shapely.Point(2000, 1500).buffer(300) - shapely.Point(2000, 1500).buffer(250), 0.95, 0, 0.02)
    write_sample(make_result([ring, make_region(0, 0)]), tmp_path)
    with (tmp_path / "regions.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [(row["rank"], row["class"], row["score"]) for row in rows] == [
        ("1", "DCIS", "0.95"),
        ("2", "Benign", "0.1"),
    ]
    assert ring.outline.contains(shapely.Point(float(rows[0]["x"]), float(rows[0]["y"])))
    assert float(rows[0]["extent_mm"]) == pytest.approx(0.3, abs=1e-3)


def test_tissue_map_is_a_palette_image_of_the_same_values(tmp_path):
    result = make_result()
    with Image.open(write_sample(result, tmp_path) / "tissue.png") as image:
        assert image.mode == "P"
        np.testing.assert_array_equal(image, result.pictures.tissue)


def test_overlay_draws_flagged_outlines_at_their_coordinates(tmp_path):
    with Image.open(write_sample(make_result(), tmp_path) / "overlay.jpg") as image:
        pixels, scale = np.array(image).astype(int), image.width / SLIDE.width
    for name, x, y in (("DCIS", 700, 400), ("Invasive", 600, 2200)):
        assert np.abs(pixels[int(y * scale), int(x * scale)] - get_class_color(name)).max() < 60
    assert np.abs(pixels[int(700 * scale), int(700 * scale)] - (230, 180, 210)).max() < 25


def test_other_formats_are_written_only_on_request(tmp_path):
    result = make_result(slide=replace(SLIDE, bounds_origin=(100, 50)), features={"area": np.arange(4, dtype="f4")})
    default_files = {path.name for path in write_sample(result, tmp_path / "default_files").iterdir()}
    directory = write_sample(result, tmp_path / "all", formats=("asap", "imagescope", "dicom", "parquet"))
    added = {path.name for path in directory.iterdir()} - default_files
    assert added == {"regions.asap.xml", "regions.imagescope.xml", "features.parquet"}
    for file in directory.glob("*.xml"):
        actual = {(each.name, each.outline.bounds) for each in read_annotations(file, result.slide)}
        assert actual == {(result.classify(region), region.outline.bounds) for region in result.regions}
    table = pyarrow.parquet.read_table(directory / "features.parquet")
    assert table.to_pydict() == {"rank": [1, 2, 3, 4], "area": [0, 1, 2, 3]}


def test_dicom_slide_gets_bulk_annotations(tmp_path, data):
    import highdicom

    from gpudcis.slides import open_slide

    path = data / "formats/dicom/ybr-full/0.dcm"
    with open_slide(path) as slide:
        result = make_result([make_region(100, 100, score=0.9)], path=path, slide=slide.info, pictures=None)
    (group,) = highdicom.ann.annread(
        write_sample(result, tmp_path, formats=("dicom",)) / "regions.dcm"
    ).get_annotation_groups()
    assert group.label == "DCIS"
    assert shapely.Polygon(group.get_graphic_data("2D")[0]).bounds == (100, 100, 300, 300)


def test_report_stays_small_with_many_detailed_regions(tmp_path, monkeypatch):
    from gpudcis.report import slide_page

    monkeypatch.setattr(slide_page, "_MAX_DRAWN_REGIONS", 200)
    monkeypatch.setattr(slide_page, "_MAX_DRAWN_POINTS", 3000)
    discs = shapely.buffer(shapely.points(np.random.default_rng(0).uniform(100, 2900, (400, 2))), 60, quad_segs=50)
    regions = [Region(disc, 0.4 - rank / 1000, 0.9 * (rank == 399), 0.01) for rank, disc in enumerate(discs)]
    page = (write_sample(make_result(regions), tmp_path) / "report.html").read_text(encoding="utf-8")
    assert len(page) < 250_000
    assert "regions.geojson has all 400" in page
    assert '"rank":[400,1,2,' in page  # the invasive region is last by DCIS score, and first shown
    assert len(read_geojson_features(tmp_path)) == 400
