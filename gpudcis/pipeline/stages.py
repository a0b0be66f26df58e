"""The three stages, run in order on one open slide: tissue, ducts, regions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np
import shapely

from gpudcis.config import Settings
from gpudcis.ducts import find_ducts
from gpudcis.errors import SlideError
from gpudcis.pipeline.model_loader import LoadedModel
from gpudcis.pipeline.roi import add_context, clip_outline, clip_tissue, describe_roi, select_outlines
from gpudcis.pipeline.timing import StageTimer
from gpudcis.regions.feature_sets import extract_region_features
from gpudcis.regions.network_features import find_unusual_regions
from gpudcis.regions.scoring import RegionScorer
from gpudcis.result import DisplayClass, Region, ResultImages, Status
from gpudcis.slides import PyramidSlide
from gpudcis.tissue import find_tissue
from gpudcis.tissue.cavities import compute_duct_points
from gpudcis.tissue.overview import Overview, read_overview
from gpudcis.tissue.quality.checks import check_focus, check_losses, check_region_count, check_stain, measure_losses
from gpudcis.tissue.quality.exclusion import exclude_unread
from gpudcis.tissue.quality.margins import compute_ink_distances_mm
from gpudcis.tissue.tissue_map import EXCLUDED_CLASSES, TISSUE_CLASSES, TissueClass, TissueMap
from gpudcis.utils.thread_pool import ThreadPool

MIN_TISSUE_MM2 = 0.005
"""A slide with less tissue than this, lost tissue included, has the status `no_tissue`."""


class ThreadPools(NamedTuple):
    """`block` runs tasks that use the device, each on its own CUDA stream; `host` runs CPU-only tasks."""

    block: ThreadPool
    host: ThreadPool


@dataclass(frozen=True)
class TissueSummary:
    """The fields of `Result` that describe the tissue map. They are empty if the tissue stage did not complete."""

    pictures: ResultImages | None = None
    tissue_mm2: float | None = None
    epithelium_mm2: float | None = None
    excluded_mm2: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Findings:
    """The output of the stages. The fields have the meanings that they have in `Result`."""

    status: Status
    error: str | None = None
    warnings: Sequence[str] = ()
    tissue: TissueSummary = field(default_factory=TissueSummary)
    regions: list[Region] = field(default_factory=list)
    features: dict[str, np.ndarray] = field(default_factory=dict)


def run_stages(
    slide: PyramidSlide,
    model: LoadedModel,
    settings: Settings,
    threshold: float,
    pools: ThreadPools,
    timer: StageTimer,
    roi: shapely.Geometry | None = None,
) -> Findings:
    """Analyse `slide`, or only `roi`, which is in level-0 pixels.

    A `SlideError` gives the status `failed`, with the tissue summary if it was computed by then.
    """
    analysis, summary = settings.analysis, TissueSummary()
    roi_um = None if roi is None else shapely.transform(roi, lambda points: points * slide.info.mpp)
    warnings = [describe_roi(roi_um)] if roi_um else []
    feature_names = model.bundle.regions.features
    try:
        with timer.time_stage("tissue") as progress:
            overview = read_overview(slide, analysis.map_mpp, pools.block)
            warnings += slide.warnings + check_stain(slide, overview.screening)
            area_um = add_context(roi_um) if roi_um else None
            tissue, _ = find_tissue(slide, model.tissue, settings, pools.block, progress, overview, area_um)
        while True:
            with timer.time_stage("tissue"):
                reported = clip_tissue(tissue, roi_um) if roi_um else tissue
                areas_mm2 = reported.compute_areas_mm2()
                summary = _summarise_tissue(reported, overview, areas_mm2)
                losses = measure_losses(reported, overview.screening, areas_mm2, pools.host)
                tissue_mm2 = summary.tissue_mm2 or 0.0
                if tissue_mm2 + sum(loss.area_mm2 for loss in losses.values()) < MIN_TISSUE_MM2:
                    return Findings("no_tissue", None, warnings, summary)
                loss_warnings = check_losses(slide, losses, tissue_mm2, settings.quality)
                loss_warnings += check_focus(reported, tissue_mm2, settings.quality, pools.host)
            unread_boxes = slide.unread_boxes
            with timer.time_stage("ducts"):
                ducts = find_ducts(compute_duct_points(tissue, analysis), slide.extent_um, analysis, pools.host.map)
                if roi_um:
                    ducts = [ducts[index] for index in select_outlines(ducts, roi_um, analysis.least_region_um2)]
                check_region_count(slide, len(ducts), settings.quality)
            with timer.time_stage("regions") as progress:
                features = extract_region_features(
                    overview.slide, tissue, ducts, feature_names, analysis, pools.block, progress
                )
            if slide.unread_boxes == unread_boxes:
                break
            # The region stage reads a finer level and found corrupt tiles there: exclude them and repeat.
            tissue = exclude_unread(tissue, slide, overview.screening, pools.host)
    except SlideError as error:
        return Findings("failed", str(error), warnings, summary)
    with timer.time_stage("classify"):
        scorer = RegionScorer(model.regions, feature_names, (threshold, model.bundle.invasive_threshold))
        scored = scorer.score_regions(slide.device, tissue, slide.extent_um, ducts, features)
        if roi_um:  # Invasive areas may lie outside it.
            scored = scored.select_rows(
                np.sort(select_outlines(list(scored.outlines_um), roi_um, analysis.least_region_um2)).astype(int)
            )
        outlines_um = [clip_outline(outline, roi_um) if roi_um else outline for outline in scored.outlines_um]
        _, features, scores = scored
        is_unusual = find_unusual_regions(features, feature_names)
        regions = _build_regions(outlines_um, scores, is_unusual, tissue, slide.info.mpp)
        named_features = dict(zip(feature_names, features.T, strict=True))
    return Findings("ok", None, warnings + loss_warnings, summary, regions, named_features)


def _summarise_tissue(tissue: TissueMap, overview: Overview, areas_mm2: dict[TissueClass, float]) -> TissueSummary:
    display_classes = np.full(256, DisplayClass.OTHER, np.uint8)
    display_classes[[TissueClass.GLASS, TissueClass.EPITHELIUM]] = DisplayClass.GLASS, DisplayClass.EPITHELIUM
    display_classes[list(EXCLUDED_CLASSES)] = DisplayClass.EXCLUDED
    margin_ink = tissue.margin_ink.mask if tissue.margin_ink else None
    return TissueSummary(
        pictures=ResultImages(cv2.LUT(tissue.class_map, display_classes), overview.rgb, margin_ink),
        tissue_mm2=sum(areas_mm2[tissue_class] for tissue_class in TISSUE_CLASSES),
        epithelium_mm2=areas_mm2[TissueClass.EPITHELIUM],
        excluded_mm2={tissue_class.name.lower(): areas_mm2[tissue_class] for tissue_class in EXCLUDED_CLASSES},
    )


def _build_regions(
    ducts_um: list[shapely.Polygon],
    scores: np.ndarray,
    is_unusual: np.ndarray,
    tissue: TissueMap,
    level0_mpp: tuple[float, float],
) -> list[Region]:
    outlines = shapely.transform(np.array(ducts_um, object), lambda points: points / level0_mpp)
    ink_distances_mm = compute_ink_distances_mm(tissue.margin_ink, ducts_um)
    return [
        Region(
            outlines[index],
            float(scores[index, 0]),
            float(scores[index, 1]),
            duct.area / 1e6,
            distance_mm,
            bool(is_unusual[index]),
        )
        for index, (duct, distance_mm) in enumerate(zip(ducts_um, ink_distances_mm, strict=True))
    ]
