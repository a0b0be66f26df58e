"""QuPath GeoJSON. QuPath crops a slide to its scanned area, so its origin is the slide's `bounds_origin`."""

import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from pydantic_core import to_json
from shapely import Geometry, GeometryType

from gpudcis.annotations.annotation import UNCLASSIFIED, Annotation, AnnotationFormatError, get_class_color
from gpudcis.annotations.geometry import build_polygon, get_polygons, parse_points, snap_to_grid, translate_outline
from gpudcis.slides.info import SlideInfo

_UUID = re.compile(r"[0-9a-fA-F-]{36}")
_DETECTION_TYPES = {"detection", "cell", "tile", "tmacore", "root"}
_LEGACY_DETECTION_IDS = {"PathDetectionObject", "PathCellObject", "PathTileObject", "TMACoreObject", "PathRootObject"}


def write_annotations(path: Path, annotations: Iterable[Annotation], info: SlideInfo) -> None:
    """Write one feature per annotation to `path`, in order. The output is deterministic."""
    annotations = list(annotations)
    outlines = np.array([annotation.outline for annotation in annotations], dtype=object)
    features = []
    for number, (annotation, parts, bounds) in enumerate(
        zip(annotations, _list_coordinates(outlines, info), shapely.bounds(outlines).tolist(), strict=True), 1
    ):
        if not parts:
            continue
        geometry_type, coordinates = ("Polygon", parts[0]) if len(parts) == 1 else ("MultiPolygon", parts)
        properties: dict[str, Any] = {
            "objectType": "annotation",
            "classification": {"name": annotation.name, "color": get_class_color(annotation.name)},
        }
        if annotation.title:
            properties["name"] = annotation.title
        if measurements := annotation.finite_measurements:
            properties["measurements"] = measurements
        feature_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{number} {tuple(bounds)}"))
        geometry = {"type": geometry_type, "coordinates": coordinates}
        features.append(to_json({"type": "Feature", "id": feature_id, "geometry": geometry, "properties": properties}))
    path.write_bytes(b'{"type":"FeatureCollection","features":[%s]}' % b",".join(features))


def _list_coordinates(outlines: np.ndarray, info: SlideInfo) -> list[list[list[Any]]]:
    """Return the points of each outline in QuPath's frame and precision, nested by polygon and ring."""
    translated = shapely.transform(outlines, lambda points: points - info.bounds_origin)
    snapped = shapely.transform(translated, lambda points: points.round(2))
    for index in np.flatnonzero(~shapely.is_valid(snapped) | (shapely.get_type_id(snapped) != GeometryType.POLYGON)):
        snapped[index] = shapely.MultiPolygon(snap_to_grid(translated[index]))
    polygons, outline_indices = shapely.get_parts(snapped, return_index=True)
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    points, ends = shapely.get_coordinates(rings).tolist(), shapely.get_num_points(rings).cumsum().tolist()
    rings_by_polygon: dict[int, list[Any]] = {}
    for polygon_index, (start, end) in zip(polygon_indices.tolist(), pairwise([0, *ends]), strict=True):
        rings_by_polygon.setdefault(polygon_index, []).append(points[start:end])
    coordinates: list[list[list[Any]]] = [[] for _ in outlines]
    for polygon_index, polygon in rings_by_polygon.items():
        coordinates[outline_indices[polygon_index]].append(polygon)
    return coordinates


def parse_annotations(content: bytes, info: SlideInfo) -> Iterator[Annotation]:
    """Yield the annotations in the GeoJSON `content`, at any depth, without detections, cells and tiles.

    Raises `AnnotationFormatError`.
    """
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise AnnotationFormatError(f"not valid JSON ({error}); export it again as GeoJSON") from error
    features = document.get("features", [document]) if isinstance(document, dict) else document
    if not isinstance(features, list):
        raise AnnotationFormatError("holds no GeoJSON features; export it again as GeoJSON")
    pending, visited_ids = features[::-1], set()
    number = detection_count = annotation_count = 0
    while pending:
        feature, number = pending.pop(), number + 1
        try:
            properties = feature.get("properties") or {}
            pending += reversed(properties.get("childObjects") or feature.get("childObjects") or [])
            object_type = properties.get("objectType") or properties.get("object_type") or ""
            if object_type.lower() in _DETECTION_TYPES or feature.get("id") in _LEGACY_DETECTION_IDS:
                detection_count += 1
                continue
            # An export can list an object both at the top level and below its parent.
            if _UUID.fullmatch(feature_id := str(feature.get("id"))):
                if (key := (feature_id, str(feature.get("geometry")), _parse_class_name(properties))) in visited_ids:
                    continue
                visited_ids.add(key)
            annotation_count += 1
            outline = _parse_geometry(feature.get("geometry", feature))
            yield Annotation(
                translate_outline(outline, *info.bounds_origin),
                _parse_class_name(properties),
                _parse_measurements(properties),
            )
        except (AttributeError, LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
            raise AnnotationFormatError(f"object {number} is not a GeoJSON shape ({error}); export it again") from error
    if detection_count and not annotation_count:
        raise AnnotationFormatError(
            f"holds {detection_count} detections and no annotations; export the annotations instead"
        )


def _parse_geometry(geometry: dict[str, Any] | None) -> Geometry:
    if geometry is None:
        return shapely.Polygon()
    match geometry["type"].lower():
        case "polygon":
            return _parse_polygon(geometry["coordinates"])
        case "multipolygon":
            return _merge_outlines(map(_parse_polygon, geometry["coordinates"]))
        case "geometrycollection":
            return _merge_outlines(map(_parse_geometry, geometry["geometries"]))
        case "point":
            return shapely.multipoints(parse_points([geometry["coordinates"]]))
        case "multipoint":
            return shapely.multipoints(parse_points(geometry["coordinates"]))
        case "linestring":
            points = parse_points(geometry["coordinates"])
            closed = len(points) > 3 and (points[0] == points[-1]).all()
            return build_polygon(points) if closed else shapely.multipoints(points)
        case "multilinestring":
            return shapely.multipoints(parse_points([point for line in geometry["coordinates"] for point in line]))
        case other:
            raise ValueError(f"unknown type {other!r}")


def _parse_polygon(rings: list[Any]) -> Geometry:
    return (
        build_polygon(parse_points(rings[0]), [parse_points(ring) for ring in rings[1:]])
        if rings
        else shapely.Polygon()
    )


def _merge_outlines(outlines: Iterable[Geometry]) -> Geometry:
    parts = [part for outline in outlines for part in get_polygons(outline)]
    merged = shapely.MultiPolygon(parts)
    return merged if merged.is_valid else shapely.union_all(parts)


def _parse_class_name(properties: dict[str, Any]) -> str:
    classification = properties.get("classification")
    if isinstance(classification, dict):
        classification = classification.get("name") or classification.get("names")
    if isinstance(classification, list):
        classification = ": ".join(classification)
    return str(classification or properties.get("name") or "").strip() or UNCLASSIFIED


def _parse_measurements(properties: dict[str, Any]) -> dict[str, float]:
    entries = properties.get("measurements") or {}
    if isinstance(entries, list):  # before QuPath 0.4
        entries = {item["name"]: item["value"] for item in entries}
    measurements = {}
    for name, value in entries.items():
        with suppress(TypeError, ValueError):
            measurements[name] = float(value)
    return measurements
