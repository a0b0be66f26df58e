"""Comparing one slide's result with its label, its outlined lesions and its epithelium mask."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import cv2
import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations import check_on_tissue, read_mask, read_outlines
from gpudcis.annotations.geometry import MAX_COORDINATE
from gpudcis.annotations.masks import EPITHELIUM, IGNORE
from gpudcis.config.labels import LabelSettings
from gpudcis.errors import InputError
from gpudcis.evaluation.curves import UNDETECTED_SCORE
from gpudcis.manifest import Label, ManifestEntry
from gpudcis.result import DisplayClass, Result
from gpudcis.slides.info import SlideInfo

_NEGATIVE_LABELS = ("benign", "normal")
_UNBOUNDED_SLIDE = SlideInfo(int(MAX_COORDINATE), int(MAX_COORDINATE), (1, 1), "override", "unknown")
"""Used to read the outlines of a slide that could not be opened, so that its lesions are counted."""


@dataclass(frozen=True)
class Lesion:
    """One outlined DCIS lesion."""

    outline: Geometry
    score: float = UNDETECTED_SCORE
    """The highest DCIS score of the regions that overlap it."""
    is_detected: bool = False
    """Whether one of those regions is flagged."""


@dataclass(frozen=True)
class SlideComparison:
    """A result beside its labels. A slide that was not analysed gets the wrong prediction, to count as an error."""

    entry: ManifestEntry
    label: Label | None
    status: str
    """The result's status, or `missing` where no result can be read."""
    error: str | None = None
    result_directory: Path | None = None
    threshold: float | None = None
    model_digest: str | None = None
    in_training_set: bool | None = None
    score: float = UNDETECTED_SCORE
    flagged: bool = False
    invasive_score: float = UNDETECTED_SCORE
    invasive_flagged: bool = False
    any_flagged: bool = False
    region_scores: np.ndarray = field(default_factory=lambda: np.empty(0))
    """In descending order, without the regions inside `Ignore` outlines."""
    region_indices: list[int] = field(default_factory=list)
    """The index in the result of each of `region_scores`."""
    ignored_region_count: int = 0
    flag_count: int = 0
    """The number of regions flagged as DCIS."""
    unmatched_flag_count: int = 0
    """The number of those that overlap no outlined lesion."""
    lesions: list[Lesion] = field(default_factory=list)
    lesion_dice: float | None = None
    epithelium_overlap: tuple[float, float] | None = None
    """The numerator and denominator of Dice, where there is a mask."""

    @property
    def is_analysed(self) -> bool:
        return self.status == "ok"

    @property
    def is_negative(self) -> bool:
        return self.label in _NEGATIVE_LABELS

    @property
    def detected_lesion_count(self) -> int:
        return sum(lesion.is_detected for lesion in self.lesions)

    @property
    def top_region_score(self) -> float:
        """As `score`, but `UNDETECTED_SCORE` on a slide without regions."""
        return float(self.region_scores.max(initial=UNDETECTED_SCORE))

    @property
    def epithelium_dice(self) -> float | None:
        """None without a mask, or where neither the mask nor the tissue map has epithelium."""
        numerator, denominator = self.epithelium_overlap or (0, 0)
        return numerator / denominator if denominator else None


def compare_result(entry: ManifestEntry, result: Result, settings: LabelSettings) -> SlideComparison:
    """Compare `result` with the labels of `entry`. `result` needs its pictures if `entry` has annotations or a mask.

    Raises `InputError` if the annotations or the mask are invalid, or contradict the label.
    """
    tissue = result.pictures.tissue if result.status == "ok" and result.pictures else None
    outlines = read_outlines(entry.annotations, result.slide or _UNBOUNDED_SLIDE, settings) if entry.annotations else {}
    if entry.annotations and result.slide and tissue is not None:
        check_on_tissue(entry.annotations, outlines, tissue, result.slide)
    label = _resolve_label(entry, outlines)
    overlap = compute_epithelium_overlap(read_mask(entry.mask, result.slide), tissue) if entry.mask else None
    ignored_area = shapely.union_all(outlines.get("ignore", []))
    lesions = outlines.get("dcis", []) if label == "dcis" else []
    slide = SlideComparison(
        entry,
        label,
        result.status,
        result.error,
        lesions=[Lesion(lesions[index]) for index in _find_outlines_outside(lesions, ignored_area)],
        epithelium_overlap=overlap,
    )
    if slide.is_analysed:
        indices = _find_outlines_outside([region.outline for region in result.regions], ignored_area)
        slide = replace(slide, region_indices=indices, ignored_region_count=len(result.regions) - len(indices))
        return _match_regions(slide, replace(result, regions=[result.regions[index] for index in indices]))
    if slide.is_negative:
        slide = replace(slide, score=np.inf, flagged=True, flag_count=1, region_scores=np.array([np.inf]))
        return replace(slide, invasive_score=np.inf, invasive_flagged=True)
    return slide


def compute_epithelium_overlap(mask: np.ndarray, tissue: np.ndarray | None) -> tuple[float, float]:
    """Return the numerator and denominator of Dice over the labelled pixels of `mask`.

    `tissue` is a map of `DisplayClass` values at any resolution; None predicts no epithelium.
    """
    expected = mask == EPITHELIUM
    if tissue is None:
        return 0, int(np.count_nonzero(expected))
    actual = cv2.resize(tissue, mask.shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT) == DisplayClass.EPITHELIUM
    actual &= mask != IGNORE
    return 2 * int(np.count_nonzero(expected & actual)), int(np.count_nonzero(expected) + np.count_nonzero(actual))


def _find_outlines_outside(outlines: list[Geometry], ignored_area: Geometry) -> list[int]:
    """Return the indices of the `outlines` of which at most half lies inside `ignored_area`."""
    geometries = np.array(outlines, dtype=object)
    ignored_areas = shapely.area(shapely.intersection(geometries, ignored_area))
    return np.flatnonzero(ignored_areas <= shapely.area(geometries) / 2).tolist()


def _resolve_label(entry: ManifestEntry, outlines: dict[str, list[Geometry]]) -> Label | None:
    """Return the manifest's label, else the one that the outlines imply. Outlines never imply a negative label."""
    outlined: Label | None = "invasive" if outlines.get("invasive") else "dcis" if outlines.get("dcis") else None
    if outlined and entry.label in _NEGATIVE_LABELS:
        raise InputError(
            f"{entry.annotations}: outlines {outlined} on {entry.name}, which the manifest labels {entry.label}; "
            "correct one of them"
        )
    return entry.label or outlined


def _match_regions(slide: SlideComparison, result: Result) -> SlideComparison:
    """Return `slide` with the predictions of `result`, and its lesions matched to the regions."""
    region_scores = np.array([region.score for region in result.regions])
    is_flagged = np.array([result.classify(region) == "DCIS" for region in result.regions], dtype=bool)
    lesion_outlines = np.array([lesion.outline for lesion in slide.lesions], dtype=object)
    region_outlines = np.array([region.outline for region in result.regions], dtype=object)
    lesion_indices, region_indices = _find_overlaps(lesion_outlines, region_outlines)
    lesion_scores = np.full(len(lesion_outlines), UNDETECTED_SCORE)
    np.maximum.at(lesion_scores, lesion_indices, region_scores[region_indices])
    detected, matched = (np.unique(indices[is_flagged[region_indices]]) for indices in (lesion_indices, region_indices))
    is_detected = np.isin(np.arange(len(lesion_outlines)), detected)
    return replace(
        slide,
        threshold=result.threshold,
        model_digest=result.provenance.get("model_digest"),
        score=result.score or 0.0,
        flagged=bool(result.flagged),
        invasive_score=result.invasive_score or 0.0,
        invasive_flagged=bool(result.invasive_flagged),
        any_flagged=result.any_flagged,
        region_scores=region_scores,
        flag_count=int(is_flagged.sum()),
        unmatched_flag_count=int(is_flagged.sum()) - len(matched),
        lesions=list(map(Lesion, lesion_outlines, lesion_scores.tolist(), is_detected.tolist())),
        lesion_dice=_compute_dice(lesion_outlines[detected], region_outlines[matched]) if len(detected) else None,
    )


def _find_overlaps(lesions: np.ndarray, regions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the lesion and region indices of each pair that shares area; a shared edge does not count."""
    lesion_indices, region_indices = shapely.STRtree(regions).query(lesions, "intersects")
    is_overlapping = ~shapely.touches(lesions[lesion_indices], regions[region_indices])
    return lesion_indices[is_overlapping], region_indices[is_overlapping]


def _compute_dice(lesions: np.ndarray, regions: np.ndarray) -> float:
    expected, actual = shapely.union_all(lesions), shapely.union_all(regions)
    return 2 * expected.intersection(actual).area / (expected.area + actual.area)
