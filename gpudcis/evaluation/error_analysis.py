"""The worst false negatives and false positives, each with an image."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations.annotation import get_class_color
from gpudcis.annotations.geometry import get_polygons
from gpudcis.errors import GpudcisError
from gpudcis.evaluation.matching import SlideComparison
from gpudcis.report import load_result
from gpudcis.report.images import encode_jpeg
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.result import Result
from gpudcis.slides.info import SlideInfo

MAX_EXAMPLES = 18
LESION_COLOR = (0, 0, 0)
_SIDE_PX = 384
_MIN_SIDE_UM = 300
_MAX_READ_SIDE_UM = 3000
"""A wider image is cut from the stored overview, since a slide without a pyramid would take too long to read."""


@dataclass(frozen=True)
class Misclassification:
    """A false negative or a false positive. Without `lesion` and `region_index`, it concerns the whole slide."""

    slide: SlideComparison
    description: str
    score: float
    """The DCIS score; `UNDETECTED_SCORE` where there is no region."""
    lesion: Geometry | None = None
    region_index: int | None = None


@dataclass(frozen=True)
class Thumbnail:
    """A square image of a misclassification."""

    jpeg: bytes | None
    center: tuple[int, int]
    """In level-0 pixels."""
    side_um: float


def find_false_negatives(slides: Sequence[SlideComparison]) -> list[Misclassification]:
    """Return up to `MAX_EXAMPLES` lesions and positive slides that got no flag, lowest score first."""
    errors = []
    for slide in filter(lambda slide: slide.is_analysed, slides):
        missed = [lesion for lesion in slide.lesions if not lesion.is_detected]
        errors += [Misclassification(slide, "Outlined lesion", lesion.score, lesion.outline) for lesion in missed]
        if slide.label == "dcis" and not slide.lesions and not slide.flagged:
            errors.append(Misclassification(slide, "DCIS slide", slide.top_region_score))
        if slide.label == "invasive" and not slide.any_flagged:
            errors.append(Misclassification(slide, "Invasive slide with no flag", slide.top_region_score))
    return heapq.nsmallest(MAX_EXAMPLES, errors, key=lambda error: error.score)


def find_false_positives(slides: Sequence[SlideComparison]) -> list[Misclassification]:
    """Return up to `MAX_EXAMPLES` flagged regions of negative slides, highest score first."""
    errors = (
        Misclassification(slide, f"Region {index + 1} of a {slide.label} slide", score, region_index=index)
        for slide in slides
        if slide.is_analysed and slide.is_negative
        for index, score in zip(slide.region_indices, slide.region_scores[: slide.flag_count], strict=False)
    )
    return heapq.nlargest(MAX_EXAMPLES, errors, key=lambda error: error.score)


def render_thumbnails(errors: Sequence[Misclassification]) -> list[Thumbnail | None]:
    """Return a thumbnail for each of `errors`, or None where its result does not load. Loads one result at a time."""
    thumbnails: dict[int, Thumbnail] = {}
    for directory in filter(None, dict.fromkeys(error.slide.result_directory for error in errors)):
        try:
            result = load_result(directory)
        except GpudcisError:
            continue
        for index, error in enumerate(errors):
            if error.slide.result_directory == directory and result.slide:
                thumbnails[index] = _render_thumbnail(error, result, result.slide)
    return [thumbnails.get(index) for index in range(len(errors))]


def _render_thumbnail(error: Misclassification, result: Result, info: SlideInfo) -> Thumbnail:
    subject = error.lesion if error.region_index is None else result.regions[error.region_index].outline
    low, high = np.reshape(subject.bounds if subject else (0, 0, info.width, info.height), (2, 2))
    center, mpp = (low + high) / 2, np.array(info.mpp)
    side_um = max(_MIN_SIDE_UM, float(((high - low) * mpp).max()) * (1.3 if subject else 1))
    pixel_um = side_um / _SIDE_PX
    origin = np.round(center * mpp / pixel_um - _SIDE_PX / 2)
    image = _read_window(error.slide.entry.slide, result, info, origin, pixel_um)
    if image is not None:
        window = shapely.box(*(origin * pixel_um / mpp), *((origin + _SIDE_PX) * pixel_um / mpp))
        visible = [region for region in reversed(result.regions) if window.intersects(region.outline)]
        outlines = [(region.outline, get_class_color(result.classify(region))) for region in visible]
        outlines += [(error.lesion, LESION_COLOR)] if error.lesion else []
        for outline, color in outlines:
            rings = map(shapely.get_coordinates, shapely.get_rings(get_polygons(outline)))
            polylines = [(ring * mpp / pixel_um - origin).astype(np.int32) for ring in rings]
            cv2.polylines(image, polylines, False, (255, 255, 255), 3, cv2.LINE_AA)
            cv2.polylines(image, polylines, False, color, 2, cv2.LINE_AA)
    x, y = center.round().astype(int).tolist()
    return Thumbnail(None if image is None else encode_jpeg(image), (x, y), side_um)


def _read_window(path: Path, result: Result, info: SlideInfo, origin: np.ndarray, pixel_um: float) -> np.ndarray | None:
    """Read the window at `origin` from the slide at `path`, or else from the stored overview."""
    left, top = origin.astype(int).tolist()
    if pixel_um * _SIDE_PX <= _MAX_READ_SIDE_UM:
        with LazySlideReader(path, info, result.provenance) as reader:
            if (pixels := reader.read_region(pixel_um, top, left, _SIDE_PX, _SIDE_PX)) is not None:
                return pixels.copy()
    if result.pictures is None:
        return None
    width, height = get_extent_um(info) / pixel_um
    overview = result.pictures.overview
    if width < overview.shape[1]:
        overview = cv2.resize(overview, (max(1, round(width)), max(1, round(height))), interpolation=cv2.INTER_AREA)
    scale_x, scale_y = width / overview.shape[1], height / overview.shape[0]
    transform = np.array([[scale_x, 0, (scale_x - 1) / 2 - left], [0, scale_y, (scale_y - 1) / 2 - top]])
    return cv2.warpAffine(overview, transform, (_SIDE_PX, _SIDE_PX), borderValue=(255, 255, 255))
