"""Aperio ImageScope XML, in pixels of the uncropped slide."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import shapely
from shapely import Geometry

from gpudcis.annotations.annotation import UNCLASSIFIED, Annotation, get_class_color
from gpudcis.annotations.formats import markup
from gpudcis.annotations.geometry import build_ellipse, build_polygon, snap_to_grid
from gpudcis.slides.info import SlideInfo

ROOT_TAG = "Annotations"
_MANUAL_LAYER, _ANALYSIS_LAYER = "4", "3"
_POLYGON, _RECTANGLE, _ELLIPSE, _ARROW, _RULER, _COUNTER = "012345"
_DEFAULT_NAME = re.compile(r"Layer \d+|Description|\d*")


def write_annotations(path: Path, annotations: Iterable[Annotation], info: SlideInfo) -> None:
    """Write `annotations` to `path`: a layer per class and a region per ring. Holes are negative regions."""
    root = Element(ROOT_TAG, MicronsPerPixel=f"{info.mpp[0]:.6f}")
    layers: dict[str, Element] = {}
    for number, annotation in enumerate(annotations, 1):
        if annotation.name not in layers:
            layers[annotation.name] = _add_layer(root, annotation.name)
        regions = layers[annotation.name]
        for part in snap_to_grid(annotation.outline):
            for index, ring in enumerate(shapely.get_rings(part)):
                region = SubElement(regions, "Region", Id=str(len(regions) + 1), Type=_POLYGON)
                region.set("Text", "" if index else markup.format_caption(number, annotation))
                region.set("NegativeROA", "1" if index else "0")
                SubElement(region, "Attributes")
                vertices = SubElement(region, "Vertices")
                for x, y in shapely.get_coordinates(ring).tolist():
                    SubElement(vertices, "Vertex", X=str(x), Y=str(y))
    markup.write_xml(path, root)


def _add_layer(root: Element, name: str) -> Element:
    red, green, blue = get_class_color(name)
    layer = SubElement(root, "Annotation", Id=str(len(root) + 1), Name=markup.sanitize_text(name), Type=_MANUAL_LAYER)
    layer.attrib.update(LineColor=str(red | green << 8 | blue << 16), Visible="1")
    SubElement(layer, "Attributes")
    return SubElement(layer, "Regions")


def parse_annotations(root: Element) -> Iterator[Annotation]:
    """Yield the annotations below `root`. Raises `AnnotationFormatError`.

    The class may be the layer's name, an attribute or the region's text; all are kept, in that order.
    """
    for layer in root.iterfind("Annotation"):
        if layer.get("Type") == _ANALYSIS_LAYER:
            continue
        layer_names = [layer.get("Name", ""), *_get_attribute_values(layer)]
        annotations, holes = [], []
        for region in layer.iterfind("Regions/Region"):
            outline = _parse_outline(region)
            if region.get("NegativeROA", "0").strip().lower() in ("1", "true"):
                holes.append(outline)
                continue
            text = region.get("Text", "").strip()
            measurements = markup.parse_caption(text)
            candidate_names = [
                name.strip() for name in (*layer_names, *_get_attribute_values(region), text * (measurements is None))
            ]
            # Layers are numbered by default, but a number may also be a laboratory's code for a class.
            names = [name for name in candidate_names if not _DEFAULT_NAME.fullmatch(name)] or [UNCLASSIFIED]
            names += [name for name in candidate_names if _DEFAULT_NAME.fullmatch(name) and name]
            annotations.append(Annotation(outline, names[0], measurements or {}, tuple(names[1:])))
        yield from _subtract_holes(annotations, holes)


def _get_attribute_values(element: Element) -> list[str]:
    return [item.get("Value") or item.get("Name", "") for item in element.iterfind("Attributes/Attribute")]


def _parse_outline(region: Element) -> Geometry:
    region_type = region.get("Type", _POLYGON).strip()
    points = markup.parse_vertices(region.iterfind("Vertices/Vertex"))
    if region_type in (_ARROW, _RULER) or not len(points):
        return shapely.Polygon()
    if region_type == _COUNTER:
        return shapely.multipoints(points)
    if region_type == _ELLIPSE and len(points) == 2:
        return build_ellipse(points)
    if region_type == _RECTANGLE and len(points) == 2:
        points = shapely.get_coordinates(shapely.box(*points.ravel()))
    return build_polygon(points)


def _subtract_holes(annotations: list[Annotation], holes: list[Geometry]) -> list[Annotation]:
    """Subtract each hole from the smallest enclosing region, or else from those it overlaps. Islands remain."""
    outlines = [annotation.outline for annotation in annotations]
    tree = shapely.STRtree(outlines)
    holes_by_index: dict[int, list[Geometry]] = {}
    for hole in holes:
        enclosing = sorted(tree.query(hole, "covered_by"), key=lambda index: outlines[index].area)
        for index in enclosing[:1] or tree.query(hole, "overlaps"):
            holes_by_index.setdefault(index, []).append(hole)
    for index, region_holes in holes_by_index.items():
        annotations[index] = replace(
            annotations[index], outline=outlines[index].difference(shapely.union_all(region_holes))
        )
    return annotations
