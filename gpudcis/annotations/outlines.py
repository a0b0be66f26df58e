"""Annotations as labels: outlines grouped by class and validated against their slide."""

from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations.annotation import Annotation
from gpudcis.annotations.geometry import get_polygons
from gpudcis.annotations.reader import read_shapes
from gpudcis.config.labels import OUTLINE_CLASSES, LabelSettings
from gpudcis.errors import InputError
from gpudcis.result import DisplayClass
from gpudcis.slides.info import SlideInfo

type Outlines = dict[str, list[Geometry]]

_CLASSES_ALLOWED_ON_GLASS = ("ignore", "fat")
_SAMPLES_PER_SIDE = 64
_MAX_OFF_SLIDE_FRACTION = 0.25
"""Of the outlined area. A hand overshoots the slide's edge by little; coordinates at another scale do by much."""
_FORMAT_1_THRESHOLDS = {"DCIS score": 0.36, "Invasive score": 0.45}
"""Exports of release 0.1.0 have no `Flagged` measurement, so its default thresholds tell which were flagged."""


def read_outlines(path: Path | str, info: SlideInfo, settings: LabelSettings) -> Outlines:
    """Return the outlines in the file at `path` for every class, clipped to the slide that `info` describes.

    Raises `InputError` for an unknown class name, outlines off the slide, or a classed point or line that lies outside
    every outline of its class.
    """
    path = Path(path)
    slide = shapely.box(0, 0, info.width, info.height)
    outlines: Outlines = {}
    classes = _group_by_class(path, read_shapes(path, info), settings)
    for class_name, annotations in classes.items():
        areas = [annotation for annotation in annotations if annotation.outline.area > 0]
        outlines[class_name] = [_clip_to_slide(path, annotation, slide) for annotation in areas]
        tree = shapely.STRtree(outlines[class_name])
        for annotation in annotations:
            if (
                class_name != "ignore"
                and annotation.outline.area == 0
                and not len(tree.query(annotation.outline, "intersects"))
            ):
                raise InputError(
                    f"{path}: {_describe_annotation(annotation)} is a point or a line, which encloses nothing; "
                    "outline it or remove it"
                )
    _check_mostly_on_slide(path, classes, outlines, info)
    return outlines


def check_on_tissue(path: Path | str, outlines: Outlines, tissue: np.ndarray, info: SlideInfo) -> None:
    """Raise `InputError` if most `outlines` from `path` lie on glass in `tissue`, a class map of the whole slide."""
    checked = [
        outline
        for name, class_outlines in outlines.items()
        if name not in _CLASSES_ALLOWED_ON_GLASS
        for outline in class_outlines
    ]
    glass_count = sum(not _touches_tissue(outline, tissue, info) for outline in checked)
    if 2 * glass_count > len(checked):
        raise InputError(
            f"{path}: {glass_count} of its {len(checked)} outlines lie on bare glass; "
            "check that it belongs to this slide and was exported at full resolution"
        )


def _group_by_class(path: Path, annotations: list[Annotation], settings: LabelSettings) -> dict[str, list[Annotation]]:
    resolve_class = cache(settings.resolve_class)
    classes: dict[str, list[Annotation]] = {name: [] for name in OUTLINE_CLASSES}
    unknown: Counter[str] = Counter()
    for annotation in annotations:
        known = {
            class_name: name
            for name in (annotation.name, *annotation.other_names)
            if (class_name := resolve_class(name))
        }
        if len(known) > 1:
            names = " and ".join(map(repr, known.values()))
            raise InputError(f"{path}: {_describe_annotation(annotation)} is named both {names}; keep one")
        if not known and annotation.outline.area > 0:
            unknown[annotation.name] += 1
        for class_name in known.keys() - {"skip"}:
            if class_name != "benign" or not _is_unflagged_export(annotation):
                classes[class_name].append(annotation)
    if unknown:
        summary = ", ".join(f"{name[:60]!r} ({count})" for name, count in unknown.most_common(10))
        raise InputError(
            f"{path}: unknown class names: {summary}{', ...' * (len(unknown) > 10)}; map each under labels.classes "
            f"in the --config file to one of {', '.join(OUTLINE_CLASSES)} or skip"
        )
    return classes


def _is_unflagged_export(annotation: Annotation) -> bool:
    """Return whether `annotation` is an exported region that the model itself, not a person, classed as benign."""
    measurements = annotation.measurements
    if "Flagged" in measurements:
        return not measurements["Flagged"]
    return all(measurements.get(name, 1) < threshold for name, threshold in _FORMAT_1_THRESHOLDS.items())


def _clip_to_slide(path: Path, annotation: Annotation, slide: Geometry) -> Geometry:
    if slide.covers(annotation.outline.envelope):
        return annotation.outline
    parts = get_polygons(annotation.outline.intersection(slide))
    if not parts:
        width, height = slide.bounds[2:]
        raise InputError(
            f"{path}: {_describe_annotation(annotation)} lies outside the slide of {width:.0f} × {height:.0f} pixels; "
            "check that the file belongs to this slide"
        )
    return shapely.union_all(parts)


def _check_mostly_on_slide(
    path: Path, classes: dict[str, list[Annotation]], clipped: Outlines, info: SlideInfo
) -> None:
    """Outlines that may lie on glass are exempt, because they are often drawn loosely."""
    class_names = [name for name in classes if name not in _CLASSES_ALLOWED_ON_GLASS]
    total_area = sum(annotation.outline.area for name in class_names for annotation in classes[name])
    off_slide_area = total_area - sum(outline.area for name in class_names for outline in clipped[name])
    if off_slide_area > _MAX_OFF_SLIDE_FRACTION * total_area:
        raise InputError(
            f"{path}: {off_slide_area / total_area:.0%} of the outlined area lies outside the slide of "
            f"{info.width} × {info.height} pixels (limit {_MAX_OFF_SLIDE_FRACTION:.0%}); "
            "check that the file belongs to this slide and that its coordinates are level-0 pixels"
        )


def _describe_annotation(annotation: Annotation) -> str:
    centroid = annotation.outline.centroid
    return f"the {annotation.name[:60]!r} annotation at ({centroid.x:.0f}, {centroid.y:.0f})"


def _touches_tissue(outline: Geometry, tissue: np.ndarray, info: SlideInfo) -> bool:
    left, top, right, bottom = outline.bounds
    x, y = np.meshgrid(np.linspace(left, right, _SAMPLES_PER_SIDE), np.linspace(top, bottom, _SAMPLES_PER_SIDE))
    shapely.prepare(outline)
    inside = shapely.intersects_xy(outline, x, y)
    points = np.vstack([np.column_stack([x[inside], y[inside]]), shapely.get_coordinates(outline)])
    size = np.array(tissue.shape[::-1])
    columns, rows = np.clip(points * size / (info.width, info.height), 0, size - 1).astype(int).T
    return bool((tissue[rows, columns] != DisplayClass.GLASS).any())
