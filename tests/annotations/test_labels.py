import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from shapely import box

from gpudcis.annotations import Annotation, check_on_tissue, read_mask, read_outlines
from gpudcis.annotations.formats import asap, imagescope, qupath
from gpudcis.config.labels import LabelSettings
from gpudcis.config.output import OutputSettings
from gpudcis.errors import InputError
from gpudcis.report import write_result
from gpudcis.result import Region, Result
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(1000, 800, (0.5, 0.5), "vendor", "mirax", bounds_origin=(100, 50))


def read_bounds(directory, shapes, **classes):
    qupath.write_annotations(directory / "a.geojson", [Annotation(outline, name) for name, outline in shapes], INFO)
    actual = read_outlines(directory / "a.geojson", INFO, LabelSettings(classes=classes))
    return {
        name: [outline.bounds for outline in class_outlines]
        for name, class_outlines in actual.items()
        if class_outlines
    }


def test_result_corrected_in_qupath_reads_with_default_settings(tmp_path):
    scores = [(0.9, 0), (0.8, 0), (0.2, 0.9), (0.1, 0)]
    regions = [Region(box(200 + 100 * i, 100, 250 + 100 * i, 150), *pair, 0.1) for i, pair in enumerate(scores)]
    result = Result(Path("s.mrxs"), "ok", slide=INFO, regions=regions, threshold=0.5, invasive_threshold=0.5)
    write_result(result, tmp_path, OutputSettings(), name="s.mrxs")
    features = json.loads((tmp_path / "regions.geojson").read_bytes())["features"]
    features[1]["properties"].update(classification={"name": "Benign", "color": [0, 114, 178]}, isLocked=True)
    for name, left in [("DCIS", 0), ("Ignore*", 20), ("Immune cells", 40), ("Region*", 60)]:
        properties = {"objectType": "annotation", "classification": {"name": name, "color": [0, 0, 0]}}
        geometry = box(left, 300, left + 10, 310).__geo_interface__
        features.append({"type": "Feature", "geometry": geometry, "properties": properties})
    (tmp_path / "corrected.geojson").write_text(json.dumps(features))

    actual = read_outlines(tmp_path / "corrected.geojson", INFO, LabelSettings())
    assert {
        name: [outline.bounds[:2] for outline in class_outlines]
        for name, class_outlines in actual.items()
        if class_outlines
    } == {
        "dcis": [(200, 100), (100, 350)],
        "benign": [(300, 100)],  # The region at (500, 100) was exported as benign, and nobody changed it.
        "invasive": [(400, 100)],
        "ignore": [(120, 350)],
        "lymphocytes": [(140, 350)],
    }


def test_unknown_class_names_are_listed_until_mapped(tmp_path):
    shapes = [("Tumor", box(200, 200, 300, 300)), ("Tumor", box(900, 700, 1020, 810)), ("Note", box(0, 0, 9, 9))]
    with pytest.raises(InputError, match=r"a\.geojson: unknown class names: 'Tumor' \(2\), 'Note' \(1\)"):
        read_bounds(tmp_path, shapes)
    assert read_bounds(tmp_path, shapes, tumor="dcis", note="skip") == {
        "dcis": [(200, 200, 300, 300), (900, 700, 1000, 800)]
    }


def test_outline_off_slide_is_rejected(tmp_path):
    with pytest.raises(InputError, match="outside the slide of 1000 × 800"):
        read_bounds(tmp_path, [("DCIS", box(2000, 0, 2100, 100))])


def test_classed_point_outside_outlines_is_rejected(tmp_path):
    point = {"type": "Feature", "geometry": {"type": "Point", "coordinates": [5, 5]}, "properties": {"name": "DCIS"}}
    (tmp_path / "a.json").write_text(json.dumps(point))
    with pytest.raises(InputError, match=r"\(105, 55\) is a point or a line"):
        read_outlines(tmp_path / "a.json", INFO, LabelSettings())


def test_outlines_on_glass_are_rejected():
    tissue = np.zeros((8, 10), np.uint8)
    tissue[:, 5:] = 2
    glass, on_tissue = box(100, 100, 200, 200), box(450, 100, 600, 200)
    check_on_tissue("a.xml", {"dcis": [on_tissue], "ignore": [glass, glass]}, tissue, INFO)
    with pytest.raises(InputError, match=r"a\.xml: 2 of its 3 outlines lie on bare glass"):
        check_on_tissue("a.xml", {"dcis": [on_tissue, glass, glass]}, tissue, INFO)


MASK = np.random.default_rng(0).integers(0, 3, (27, 33), np.uint8)


@pytest.mark.parametrize(("mode", "name"), [("L", "m.png"), ("P", "m.png"), ("RGBA", "m.png"), ("I", "m.tif")])
def test_mask_reads_in_any_lossless_mode(tmp_path, mode, name):
    Image.fromarray(MASK).convert(mode).save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name, INFO), MASK)


@pytest.mark.parametrize(
    ("pixels", "name", "cause"),
    [
        (MASK * 127, "m.png", "holds the values 127, 254"),
        (MASK == 1, "m.png", "black-and-white"),
        (MASK, "m.jpg", "JPEG changes"),
        (MASK.T, "m.png", "not the shape of its slide"),
        (np.dstack([MASK, MASK * 0, MASK]), "m.png", "in colour"),
    ],
)
def test_ambiguous_mask_is_rejected(tmp_path, pixels, name, cause):
    Image.fromarray(pixels).save(tmp_path / name)
    with pytest.raises(InputError, match=cause):
        read_mask(tmp_path / name, INFO)


@pytest.mark.parametrize(("writer", "name"), [(asap, "a.xml"), (imagescope, "a.xml"), (qupath, "a.geojson")])
@pytest.mark.parametrize(("scale", "expected"), [(2, "42%"), (4, "94%")])
def test_outlines_mostly_off_slide_are_rejected(tmp_path, writer, name, scale, expected):
    outline = box(*(scale * edge for edge in (150, 100, 600, 500)))
    writer.write_annotations(tmp_path / name, [Annotation(outline, "DCIS")], INFO)
    with pytest.raises(InputError, match=f"{name}: {expected} of the outlined area lies outside the slide"):
        read_outlines(tmp_path / name, INFO, LabelSettings())


def test_loose_ignore_outline_may_extend_off_slide(tmp_path):
    assert read_bounds(tmp_path, [("Ignore", box(900, 700, 2000, 2000))]) == {"ignore": [(900, 700, 1000, 800)]}
