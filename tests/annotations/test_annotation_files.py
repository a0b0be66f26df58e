import json
import math

import numpy as np
import pytest

from gpudcis.annotations import read_annotations, reader
from gpudcis.errors import InputError
from gpudcis.slides.info import SlideInfo

INFO = SlideInfo(50_000, 50_000, (0.5, 0.5), "vendor", "tiff")
SQUARE = {"type": "Polygon", "coordinates": [[[0, 0], [10, 0], [10, 10], [0, 10], [0, 0]]]}


def make_feature(geometry=SQUARE, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def read_names_and_areas(directory, content):
    path = directory / ("a.XML" if isinstance(content, str) else "a.geojson")
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return [(annotation.name, annotation.outline.area) for annotation in read_annotations(path, INFO)]


def format_asap(points, attributes='PartOfGroup="DCIS"'):
    vertices = "".join(f'<Coordinate Order="{order}" X="{x}" Y="{y}"/>' for order, x, y in points)
    shapes = f"<Annotation {attributes}><Coordinates>{vertices}</Coordinates></Annotation>"
    return f"<ASAP_Annotations><Annotations>{shapes}</Annotations></ASAP_Annotations>"


def format_region(low, high, attributes='Type="1"', inner=""):
    vertices = f'<Vertices><Vertex X="{low}" Y="{low}"/><Vertex X="{high}" Y="{high}"/></Vertices>'
    return f"<Region {attributes}>{inner}{vertices}</Region>"


def format_imagescope(regions, name=""):
    return f'<Annotations><Annotation Name="{name}" Type="4"><Regions>{regions}</Regions></Annotation></Annotations>'


DCIS = make_feature(classification={"name": "DCIS", "colorRGB": -65536}, measurements=[{"name": "x", "value": "NaN"}])


@pytest.mark.parametrize(
    "content",
    [
        {"type": "FeatureCollection", "features": [DCIS]},
        DCIS,
        [
            DCIS,
            make_feature(objectType="cell"),
            make_feature({"type": "Point", "coordinates": [3, 3]}),
            make_feature(None),
        ],
        [make_feature(name="DCIS")],
        [make_feature({"type": "Polygon", "coordinates": [SQUARE["coordinates"][0][:4]]}, classification="DCIS")],
        [make_feature({"type": "GeometryCollection", "geometries": [SQUARE, SQUARE]}, name="DCIS")],
        format_asap([(2, "10,5", 10), (0, "0,5", 0), (1, "10,5", 0), (3, "0,5", 10)]),
        format_asap([(0, 0, 0), (1, 20, 0), (2, 0, 10)], 'Name="DCIS" PartOfGroup="None" Type="Polygon"'),
        format_imagescope(format_region(0, 10), "DCIS"),
        format_imagescope(format_region(0, 10, 'Type="1" Text="DCIS"') + format_region(0, 99, 'Type="4"'), "Layer 1"),
        format_imagescope(format_region(0, 10, inner='<Attributes><Attribute Name="1" Value="DCIS"/></Attributes>')),
    ],
)
def test_equivalent_files_give_same_outline(tmp_path, content):
    assert read_names_and_areas(tmp_path, content) == [("DCIS", 100)]


def test_self_intersecting_outline_keeps_both_lobes(tmp_path):
    assert read_names_and_areas(tmp_path, format_asap([(0, 0, 0), (1, 10, 10), (2, 10, 0), (3, 0, 10)])) == [
        ("DCIS", 50)
    ]


def test_imagescope_reads_ellipses_holes_and_islands(tmp_path):
    shapes = (
        format_region(0, 100) + format_region(20, 80, 'Type="1" NegativeROA="1"') + format_region(40, 60, 'Type="2"')
    )
    areas = [area for _, area in read_names_and_areas(tmp_path, format_imagescope(shapes))]
    assert areas == pytest.approx([100**2 - 60**2, math.pi * 100], rel=1e-3)


SCRIBBLE = {"type": "Polygon", "coordinates": [np.random.default_rng(0).integers(0, 999, (2000, 2)).tolist()]}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid XML"),
        ("<svg/>", "neither ASAP nor ImageScope"),
        ('<!DOCTYPE a [<!ENTITY e "text">]><Annotations>&e;</Annotations>', "declares XML entities"),
        ('<!DOCTYPE a [<!ENTITY e SYSTEM "other.txt">]><Annotations>&e;</Annotations>', "declares XML entities"),
        (format_asap([(0, "left", 0)]), "no usable X and Y"),
        (format_asap([("first", 0, 0)]), "Order is not a number"),
        (3, "holds no GeoJSON features"),
        ({"tumour": [1, 2]}, "object 1 is not a GeoJSON shape"),
        (
            [DCIS, make_feature({"type": "Polygon", "coordinates": [[[0, math.nan]]]})],
            "object 2 is not a GeoJSON shape",
        ),
        ([make_feature(objectType="detection")], "1 detections and no annotations"),
        ([make_feature(SCRIBBLE)], "scribble"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=rf"a\.(XML|geojson): .*{cause}"):
        read_names_and_areas(tmp_path, content)


@pytest.mark.parametrize("start", ['[{"coordinates"', "<Coordinates>", "<Vertices>"])
def test_shape_limit_is_checked_before_parsing(tmp_path, start):
    with pytest.raises(InputError, match="limit of 200,000 shapes"):
        read_names_and_areas(tmp_path, start * (reader.MAX_ANNOTATIONS + 1))


def test_size_limit_is_checked_before_reading(tmp_path):
    with (tmp_path / "a.xml").open("wb") as file:
        file.truncate(reader.MAX_BYTES + 1)
    with pytest.raises(InputError, match="limit of 128 MB"):
        read_annotations(tmp_path / "a.xml", INFO)


def test_real_exports_are_read(data):
    actual = {path.name: read_annotations(path, INFO) for path in (data / "formats/annotations").iterdir()}
    assert {annotation.name for annotation in actual["asap-1.xml"]} == {"malignant", "benign"}
    assert len(actual["asap-2.xml"]) == 3
    assert actual["asap-2.xml"][0].outline.bounds == (5954.99219, 24058.1719, 8336.99023, 26360.7676)
    assert [annotation.name for annotation in actual["qupath-0.5.geojson"]] == ["UT", "I", "I"]
    # ImageScope states the first region's area as 255.0.
    assert actual["imagescope.xml"][0].outline.area == pytest.approx(255, rel=0.02)
    assert 510 <= len(actual["imagescope.xml"]) <= 521


def test_child_objects_are_read_at_any_depth_and_once(tmp_path):
    nested = DCIS | {"id": "6f1c2a1e-0000-4000-8000-000000000001"}
    core = make_feature(objectType="tmaCore", childObjects=[make_feature(name="Benign", childObjects=[nested])])
    parent = make_feature(name="Region*", childObjects=[make_feature(objectType="cell"), core])
    root = make_feature(None, objectType="root") | {"childObjects": [parent]}
    assert read_names_and_areas(tmp_path, [root, nested]) == [("Region*", 100), ("Benign", 100), ("DCIS", 100)]


def test_asap_spline_follows_curve_between_control_points(tmp_path):
    angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)
    points = [(order, 200 + 100 * np.cos(angle), 200 + 100 * np.sin(angle)) for order, angle in enumerate(angles)]
    [(_, area)] = read_names_and_areas(tmp_path, format_asap(points, 'PartOfGroup="DCIS" Type="Spline"'))
    assert area == pytest.approx(math.pi * 100**2, rel=0.02)  # The octagon has 10% less.
