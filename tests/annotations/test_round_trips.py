import json
import uuid
from dataclasses import replace

import numpy as np
import pytest
import shapely
from shapely import MultiPolygon, Polygon, box

from gpudcis.annotations import Annotation, read_annotations
from gpudcis.annotations.formats import asap, imagescope, qupath
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(9000, 8000, (0.25, 0.25), "vendor", "mirax", bounds_origin=(1000, 500))
RING = box(2000, 1000, 2600, 1500).difference(box(2100, 1100, 2200, 1200))
TRIANGLE = Polygon([(3000.25, 3000.5), (3400, 3100.75), (3100, 3500)])
PAIR = MultiPolygon([box(5000, 5000, 5100, 5100), box(5200, 5000, 5300, 5100)])
ANNOTATIONS = [
    Annotation(RING, "DCIS", {"DCIS score": 0.875, "Area mm2": 0.018125, "Ink distance mm": float("nan")}),
    Annotation(TRIANGLE, '<b>é & "x"', {"DCIS score": 0.25}),
    Annotation(PAIR, "Benign"),
]
FORMATS = {qupath: "a.geojson", asap: "a.xml", imagescope: "a.xml"}


def write_file(writer, directory, annotations=ANNOTATIONS):
    writer.write_annotations(directory / FORMATS[writer], annotations, INFO)
    return directory / FORMATS[writer]


@pytest.mark.parametrize("writer", FORMATS)
def test_round_trip_keeps_outlines_names_and_scores(tmp_path, writer):
    actual = read_annotations(write_file(writer, tmp_path), INFO)
    expected = (
        [replace(ANNOTATIONS[0], outline=Polygon(RING.exterior)), *ANNOTATIONS[1:]] if writer is asap else ANNOTATIONS
    )
    assert {annotation.name for annotation in actual} == {annotation.name for annotation in ANNOTATIONS}
    for source in expected:
        parts = [annotation for annotation in actual if annotation.name == source.name]
        assert shapely.union_all([part.outline for part in parts]).equals(source.outline)
        assert all(part.measurements == source.finite_measurements for part in parts)


@pytest.mark.parametrize("writer", FORMATS)
def test_empty_file_round_trips(tmp_path, writer):
    assert read_annotations(write_file(writer, tmp_path, []), INFO) == []


def test_geojson_follows_qupath_schema(tmp_path):
    features = json.loads(write_file(qupath, tmp_path).read_bytes())["features"]
    assert len({uuid.UUID(feature["id"]) for feature in features}) == 3
    assert [feature["geometry"]["type"] for feature in features] == ["Polygon", "Polygon", "MultiPolygon"]
    assert features[0]["properties"] == {
        "objectType": "annotation",
        "classification": {"name": "DCIS", "color": [213, 94, 0]},
        "measurements": {"DCIS score": 0.875, "Area mm2": 0.018125},
    }
    assert "measurements" not in features[2]["properties"]


def test_geojson_is_valid_on_qupath_grid(tmp_path):
    random = np.random.default_rng(0)
    tangles = [Annotation(Polygon(2000 + random.random((9, 2)) * size), "DCIS") for size in [0.05, 1, 300] * 15]
    features = json.loads(write_file(qupath, tmp_path, tangles).read_bytes())["features"]
    shapes = [shapely.geometry.shape(feature["geometry"]) for feature in features]
    assert len(shapes) >= 30
    assert all(shapely.transform(shape, lambda points: points.round(2)).is_valid for shape in shapes)


@pytest.mark.filterwarnings("ignore:Aiohttp is not available")
def test_dlup_reads_geojson_in_cropped_frame(tmp_path):
    from dlup.annotations import SlideAnnotations

    actual = SlideAnnotations.from_file_path(write_file(qupath, tmp_path, ANNOTATIONS[:2]), "geojson").polygons
    shapes = {polygon.label: shapely.affinity.translate(polygon.to_shapely(), 1000, 500) for polygon in actual}
    assert all(shapes[source.name].equals(source.outline) for source in ANNOTATIONS[:2])


def test_dlup_reads_asap_in_uncropped_frame(tmp_path):
    from dlup.annotations import SlideAnnotations

    actual = SlideAnnotations.from_file_path(write_file(asap, tmp_path), "asap_xml").polygons
    assert sorted(polygon.label for polygon in actual) == [ANNOTATIONS[1].name, "Benign", "Benign", "DCIS"]
    assert next(polygon for polygon in actual if polygon.label == ANNOTATIONS[1].name).to_shapely().equals(TRIANGLE)


def test_asap_declares_groups_and_orders_from_zero(tmp_path):
    from xml.etree import ElementTree

    root = ElementTree.parse(write_file(asap, tmp_path)).getroot()
    assert {a.get("PartOfGroup") for a in root.iter("Annotation")} == {g.get("Name") for g in root.iter("Group")}
    assert [point.get("Order") for point in root.find(".//Coordinates")] == ["0", "1", "2", "3"]


def test_wsi_annotations_kit_reads_imagescope_in_uncropped_frame(tmp_path):
    from wsi_annotations_kit.wsi_annotations_kit import Converter

    actual = Converter(
        str(write_file(imagescope, tmp_path)), {"second": 2, "third": 3}, verbose=False
    ).annotation.objects
    assert actual["second"][0].poly.equals(TRIANGLE)
    assert shapely.union_all([part.poly for part in actual["third"]]).equals(PAIR)
