"""ASAP XML. Coordinates are those of the uncropped slide; there are no holes, so they are written filled."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

import shapely

from gpudcis.annotations.annotation import UNCLASSIFIED, Annotation, AnnotationFormatError, get_class_color
from gpudcis.annotations.formats import markup
from gpudcis.annotations.geometry import build_polygon, interpolate_spline, snap_to_grid
from gpudcis.slides.info import SlideInfo

ROOT_TAG = "ASAP_Annotations"
_DEFAULT_NAME = re.compile(r"Annotation \d+")


def write_annotations(path: Path, annotations: Iterable[Annotation], info: SlideInfo) -> None:
    """Write `annotations` to `path`: a group per class, and a polygon per part, named with its measurements."""
    root = Element(ROOT_TAG)
    container, groups = SubElement(root, "Annotations"), SubElement(root, "AnnotationGroups")
    colors: dict[str, str] = {}
    for number, annotation in enumerate(annotations, 1):
        group = markup.sanitize_text(annotation.name)
        color = colors.setdefault(group, "#{:02X}{:02X}{:02X}".format(*get_class_color(group)))
        name = markup.format_caption(number, annotation)
        for part in snap_to_grid(annotation.outline):
            polygon = SubElement(container, "Annotation", Name=name, Type="Polygon", PartOfGroup=group, Color=color)
            ring = SubElement(polygon, "Coordinates")
            for order, (x, y) in enumerate(shapely.get_coordinates(part.exterior)[:-1].tolist()):
                SubElement(ring, "Coordinate", Order=str(order), X=str(x), Y=str(y))
    for group, color in colors.items():
        SubElement(SubElement(groups, "Group", Name=group, PartOfGroup="None", Color=color), "Attributes")
    markup.write_xml(path, root)


def parse_annotations(root: Element) -> Iterator[Annotation]:
    """Yield the annotations below `root`. Raises `AnnotationFormatError`.

    The class is the group, or the name if there is no group.
    """
    for element in root.iterfind("Annotations/Annotation"):
        shape_type = element.get("Type", "Polygon").strip().lower()
        if shape_type == "measurement":
            continue
        try:
            vertices = sorted(
                element.iterfind("Coordinates/Coordinate"), key=lambda vertex: int(vertex.get("Order", 0))
            )
        except ValueError as error:
            raise AnnotationFormatError(
                f"a vertex's Order is not a number ({error}); save it again from ASAP"
            ) from error
        points = markup.parse_vertices(vertices)
        if shape_type == "spline":
            points = interpolate_spline(points)
        outline = shapely.multipoints(points) if shape_type in ("dot", "pointset") else build_polygon(points)
        group, name = element.get("PartOfGroup", "").strip(), element.get("Name", "").strip()
        measurements = markup.parse_caption(name)
        if group in ("", "None"):
            group = name if measurements is None and not _DEFAULT_NAME.fullmatch(name) else ""
        yield Annotation(outline, group or UNCLASSIFIED, measurements or {})
