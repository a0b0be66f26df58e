"""The limits at which a slide gets a warning or fails, and the lost tissue that they apply to."""

from typing import NamedTuple

import numpy as np

from gpudcis.config.quality import QualitySettings
from gpudcis.errors import SlideError
from gpudcis.slides.slide import Slide
from gpudcis.tissue.quality.exclusion import compute_coverage
from gpudcis.tissue.quality.focus import FOCUS_CELL_PX
from gpudcis.tissue.quality.masks import compute_distance_to, dilate_mask, label_components
from gpudcis.tissue.quality.screening import Screening
from gpudcis.tissue.quality.staining import MAX_PALENESS
from gpudcis.tissue.tissue_map import DAMAGED_CLASSES, EXCLUDED_CLASSES, SECTION_CLASSES, TissueClass, TissueMap
from gpudcis.utils.thread_pool import ThreadPool

WARN_PALENESS = 1.5
_CAUSES = {
    TissueClass.INK: ("under pen marks", "clean the slide and scan it again"),
    TissueClass.DEBRIS: ("under dust, scratches or air bubbles", "clean or remount the slide and scan it again"),
    TissueClass.OUT_OF_FOCUS: ("out of focus", "scan the slide again"),
    TissueClass.UNREAD: ("unread, as its tiles are missing or cannot be decoded", "copy or scan the slide again"),
    TissueClass.CAUTERY: ("cauterised or crushed", ""),
    TissueClass.FOLD: ("folded", ""),
}


class TissueLoss(NamedTuple):
    """The tissue lost to one cause: its total area, and that of its largest connected patch."""

    area_mm2: float
    largest_mm2: float


def check_stain(slide: Slide, screening: Screening) -> list[str]:
    """Return the warnings about the stain. Raises `SlideError` if it is not H&E or is too pale."""
    if screening.unsupported_stain_reason:
        raise SlideError(
            f"{slide.path}: not H&E: {screening.unsupported_stain_reason}; only brightfield H&E can be analysed"
        )
    if screening.paleness > MAX_PALENESS:
        raise SlideError(f"{slide.path}: the stain is too pale to tell tissue from glass; stain the slide again")
    return ["The stain is very pale, so faint tissue may be missed."] if screening.paleness > WARN_PALENESS else []


def check_focus(tissue: TissueMap, analysed_mm2: float, settings: QualitySettings, pool: ThreadPool) -> list[str]:
    """Return a warning if a patch of the `analysed_mm2` of tissue is slightly out of focus."""
    if tissue.soft_focus is None or not tissue.soft_focus.any():
        return []
    coverage = compute_coverage(tissue.class_map, FOCUS_CELL_PX, SECTION_CLASSES, pool)[tissue.soft_focus]
    area_mm2 = min(int(coverage.sum()) / 255 * (FOCUS_CELL_PX * tissue.mpp / 1000) ** 2, analysed_mm2)
    if area_mm2 <= settings.warn_lost_mm2:
        return []
    return [
        f"{area_mm2:.3f} mm² of tissue ({area_mm2 / analysed_mm2:.1%}) is slightly out of focus. It was analysed, "
        "but its scores may be too low, and a lesion there could be missed: scan the slide again."
    ]


def measure_losses(
    tissue: TissueMap, screening: Screening, areas_mm2: dict[TissueClass, float], pool: ThreadPool
) -> dict[TissueClass, TissueLoss]:
    """Return the tissue lost to each cause, given each class's area. Artifacts on glass and margin ink are no loss."""
    causes = [cause for cause in EXCLUDED_CLASSES if areas_mm2[cause]]
    coverages = {cause: compute_coverage(tissue.class_map, screening.step, [cause], pool) for cause in causes}
    if opaque := [cause for cause in (TissueClass.INK, TissueClass.DEBRIS) if cause in coverages]:
        occluded = _estimate_occluded_tissue(tissue, screening, np.any([coverages[c] for c in opaque], axis=0), pool)
        coverages |= {cause: coverages[cause] * occluded for cause in opaque}

    def measure_loss(coverage: np.ndarray) -> TissueLoss:
        lost = coverage > 0
        patches_mm2 = np.bincount(label_components(lost)[0][lost], coverage[lost]) / 255 * screening.cell_um**2 / 1e6
        return TissueLoss(float(patches_mm2.sum()), float(patches_mm2.max()))

    coverages = {cause: coverage for cause, coverage in coverages.items() if coverage.any()}
    return dict(zip(coverages, pool.map(measure_loss, coverages.values()), strict=True))


def _estimate_occluded_tissue(
    tissue: TissueMap, screening: Screening, artifacts: np.ndarray, pool: ThreadPool
) -> np.ndarray:
    """Return the cells with tissue visible under an artifact, or nearer to visible tissue than to visible glass."""
    uncovered = ~dilate_mask(artifacts, 1)
    classes = (*SECTION_CLASSES, TissueClass.UNREAD, TissueClass.OUT_OF_FOCUS)
    solid = compute_coverage(tissue.class_map, screening.step, classes, pool) > 127
    to_tissue, to_glass = pool.map(compute_distance_to, (solid & uncovered, ~solid & uncovered))
    occluded = ((to_tissue < to_glass) & ~screening.bubbles) | screening.covered_tissue
    return occluded & ~tissue.margin_ink.mask if tissue.margin_ink else occluded


def check_losses(
    slide: Slide, losses: dict[TissueClass, TissueLoss], analysed_mm2: float, settings: QualitySettings
) -> list[str]:
    """Return a warning for each cause that could hide a lesion. Raises `SlideError` past a limit in `settings`."""
    total_mm2 = analysed_mm2 + sum(loss.area_mm2 for loss in losses.values())
    fractions = {cause: loss.area_mm2 / total_mm2 for cause, loss in losses.items()}
    # Cautery and folds are part of the section, so failing the slide and scanning it again would gain nothing.
    recoverable = set(fractions) - set(DAMAGED_CLASSES)
    for name, classes in (("max_unread_share", {TissueClass.UNREAD}), ("max_lost_share", recoverable)):
        counted, limit = (
            {cause: fractions[cause] for cause in fractions if cause in classes},
            getattr(settings, name),
        )
        if sum(counted.values()) > limit:
            ranked = sorted(counted, key=counted.__getitem__, reverse=True)
            causes = " and ".join(
                f"{fractions[cause]:.0%} of the tissue is {_CAUSES[cause][0]}"
                for cause in ranked
                if fractions[cause] >= fractions[ranked[0]] / 10
            )
            raise SlideError(f"{slide.path}: {causes} (quality.{name} is {limit:g}); {_CAUSES[ranked[0]][1]}")
    return [
        f"{loss.area_mm2:.3f} mm² of tissue ({fractions[cause]:.1%}) is {_CAUSES[cause][0]}: "
        "a lesion there would be missed."
        for cause, loss in losses.items()
        if loss.largest_mm2 >= settings.warn_lost_mm2 or cause == TissueClass.UNREAD
    ]


def check_region_count(slide: Slide, region_count: int, settings: QualitySettings) -> None:
    """Raise `SlideError` if `region_count` exceeds `settings.max_regions`."""
    if region_count > settings.max_regions:
        raise SlideError(
            f"{slide.path}: {region_count:,} regions exceed quality.max_regions ({settings.max_regions:,}); "
            "check the pixel size, or raise the limit"
        )
