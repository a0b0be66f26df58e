"""The measures of a slide or a case, by the model and after review."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations.geometry import get_polygons
from gpudcis.report import SummaryRow, images
from gpudcis.report.measures import LesionMeasures, find_min_ink_distance_mm, measure_lesions
from gpudcis.report.outlines import RankedRegions
from gpudcis.result import Region, Result
from gpudcis.reviews import Decision, SlideReview
from gpudcis.server.open_result import OpenResult
from gpudcis.tissue.quality.margins import compute_ink_distances_mm
from gpudcis.tissue.tissue_map import MarginInk

type ReviewStatus = Literal["unreviewed", "in_progress", "signed_off", "new_flags"]


@dataclass(frozen=True)
class Measures:
    """The lesions of a slide or a case."""

    dcis: LesionMeasures
    invasive: LesionMeasures
    ink_distance_mm: float | None
    """The closest margin; None without margin ink or without a lesion."""
    has_unmeasured_margin: bool = False
    """Whether a lesion has no distance to the slide's ink, so that the closest margin may be closer."""

    @property
    def has_lesions(self) -> bool:
        return bool(self.dcis.regions or self.invasive.regions)


@dataclass(frozen=True)
class ReviewSummary:
    """The state of one slide's review."""

    status: ReviewStatus
    measures: Measures | None
    """After the decisions, with undecided flags counted as the model has them; None without a finding."""
    undecided_count: int | None = None
    """The flagged regions without a decision."""
    signed_off_by: str | None = None


def get_model_measures(row: SummaryRow) -> Measures | None:
    """Return the measures that the model gave the slide; None unless it was analysed."""
    if row.status != "ok":
        return None
    dcis, invasive = (
        LesionMeasures(*(getattr(row, f"{prefix}_{name}") or 0 for name in LesionMeasures._fields))
        for prefix in ("flagged", "invasive")
    )
    return Measures(dcis, invasive, row.ink_distance_mm)


def combine_measures(slides: Sequence[Measures | None]) -> Measures | None:
    """Return a case's measures: total counts and areas, and the largest extent and closest margin on one slide."""
    measured = [slide for slide in slides if slide]
    if not measured:
        return None

    def combine_lesions(lesions: list[LesionMeasures]) -> LesionMeasures:
        counts, areas_mm2, widths_mm, extents_mm = zip(*lesions, strict=True)
        return LesionMeasures(sum(counts), round(sum(areas_mm2), 6), max(widths_mm), max(extents_mm))

    return Measures(
        combine_lesions([slide.dcis for slide in measured]),
        combine_lesions([slide.invasive for slide in measured]),
        min((slide.ink_distance_mm for slide in measured if slide.ink_distance_mm is not None), default=None),
        any(slide.has_unmeasured_margin for slide in measured),
    )


def summarise_review(result: OpenResult, review: SlideReview) -> ReviewSummary:
    """Apply `review` to the regions of `result`."""
    regions = result.get_regions()
    decided = review.match_regions(regions.outlines)
    undecided = [int(index) for index in np.flatnonzero(regions.is_dcis | regions.is_invasive) if index not in decided]
    measures = _measure_reviewed_lesions(result, review, decided, undecided)
    status: ReviewStatus = "in_progress" if review.decisions or review.comments else "unreviewed"
    if review.sign_off:
        status = "new_flags" if undecided and review.sign_off.result_key != result.result_key else "signed_off"
    # Without an analysis, only a lesion that a reviewer drew is a finding.
    has_finding = result.record.status == "ok" or measures.has_lesions
    signed_off_by = review.sign_off.author if review.sign_off else None
    return ReviewSummary(status, measures if has_finding else None, len(undecided), signed_off_by)


def _measure_reviewed_lesions(
    result: OpenResult, review: SlideReview, decided: dict[int, Decision], undecided: list[int]
) -> Measures:
    """Measure the decided lesions and the undecided flags. A score of 1 or 0 stands for each one's class."""
    regions, pixel_mm2 = result.get_regions(), np.prod(result.info.mpp) / 1e6
    region_by_decision = {
        decision.id: regions.regions[index]
        for index, decision in decided.items()
        if decision.outline.equals_exact(regions.outlines[index], 0)
    }
    candidates = [
        (regions.regions[index], bool(regions.is_dcis[index]), bool(regions.is_invasive[index])) for index in undecided
    ]
    decision_tree = shapely.STRtree([decision.outline for decision in review.decisions])
    outlines = [_subtract_outlines(region.outline, decision_tree) for region, _, _ in candidates]
    for decision, outline in zip(review.decisions, review.compute_exclusive_outlines(), strict=True):
        if decision.label in ("dcis", "invasive"):
            region = region_by_decision.get(decision.id) or Region(shapely.Polygon(), 0, 0, 0)
            candidates.append((region, decision.label == "dcis", decision.label == "invasive"))
            outlines.append(outline)
    lesions: list[Region] = []
    changed = []
    for (region, is_dcis, is_invasive), outline in zip(candidates, outlines, strict=True):
        if not outline.area:
            continue
        # An unchanged region keeps its stored area and distance, so that confirming it changes no measure.
        if not outline.equals_exact(region.outline, 0):
            changed.append(len(lesions))
            region = Region(shapely.MultiPolygon(get_polygons(outline)), 0, 0, outline.area * pixel_mm2)
        lesions.append(replace(region, score=float(is_dcis), invasive_score=float(is_invasive)))
    distances_mm = _measure_ink_distances_mm(result, [lesions[index].outline for index in changed])
    for index, distance_mm in zip(changed, distances_mm, strict=True):
        lesions[index] = replace(lesions[index], ink_distance_mm=distance_mm)
    ranked = RankedRegions(Result(Path(), "ok", slide=result.info, regions=lesions, threshold=1, invasive_threshold=1))
    has_ink = any(region.ink_distance_mm is not None for region in regions.regions)
    return Measures(
        measure_lesions(ranked, ranked.is_dcis),
        measure_lesions(ranked, ranked.is_invasive),
        find_min_ink_distance_mm(ranked, ranked.is_dcis | ranked.is_invasive),
        has_unmeasured_margin=has_ink and any(lesion.ink_distance_mm is None for lesion in lesions),
    )


def _subtract_outlines(outline: Geometry, tree: shapely.STRtree) -> Geometry:
    overlapping = tree.geometries[tree.query(outline, "intersects")]
    return outline.difference(shapely.union_all(overlapping)) if len(overlapping) else outline


def _measure_ink_distances_mm(result: OpenResult, outlines: list[Geometry]) -> list[float | None]:
    if not outlines or not (result.directory / images.MARGIN_INK_FILE).exists():
        return [None] * len(outlines)
    mask = result.get_cached("ink", lambda: images.read_png(result.get_file(images.MARGIN_INK_FILE)).astype(bool))
    margin_ink = MarginInk(mask, result.extent_um[0] / mask.shape[1])
    outlines_um = shapely.transform(np.array(outlines, dtype=object), lambda points: points * result.info.mpp)
    return compute_ink_distances_mm(margin_ink, outlines_um)
