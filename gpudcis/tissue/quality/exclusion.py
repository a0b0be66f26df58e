"""Exclusions that need the whole slide: blur, margin ink and unread tiles. Each returns a new `TissueMap`."""

from collections.abc import Sequence
from dataclasses import replace

import cv2
import numpy as np

from gpudcis.slides.slide import Slide
from gpudcis.tissue.quality.focus import FOCUS_CELL_PX, find_out_of_focus_cells
from gpudcis.tissue.quality.margins import find_margin_ink
from gpudcis.tissue.quality.masks import (
    dilate_mask,
    downsample_mean,
    filter_components,
    map_bands,
    upsample_window,
)
from gpudcis.tissue.quality.screening import Screening
from gpudcis.tissue.tissue_map import EXCLUDED_CLASSES, SECTION_CLASSES, STAIN_CELL_PX, TissueClass, TissueMap
from gpudcis.utils.geometry import Box, ceil_divide, get_cell_box, get_slices, split_into_blocks
from gpudcis.utils.thread_pool import ThreadPool

MAX_UNREAD_GLASS_UM2 = 3e5
"""A larger area that is unread at every level could contain a whole tissue fragment, and counts as lost tissue."""
_BLOCK_PX = 1024


def compute_coverage(class_map: np.ndarray, step: int, classes: Sequence[TissueClass], pool: ThreadPool) -> np.ndarray:
    """Return the uint8 fraction, out of 255, of each `step` × `step` cell of `class_map` that is one of `classes`."""
    table = np.zeros(256, np.uint8)
    table[list(classes)] = 255

    def reduce_band(rows: slice) -> list[np.ndarray]:
        band = class_map[rows.start * step : rows.stop * step]
        if band.max() < min(classes):
            return [np.zeros([ceil_divide(side, step) for side in band.shape], np.uint8)]
        return [downsample_mean(cv2.LUT(band, table), step)]

    return map_bands(pool, reduce_band, ceil_divide(len(class_map), step))[0]


def exclude_blurred(tissue: TissueMap, detail: np.ndarray, pool: ThreadPool) -> TissueMap:
    """Exclude out-of-focus tissue, and set `soft_focus`. `detail` has the `measure_detail` of each focus cell."""
    coverage = compute_coverage(tissue.class_map, FOCUS_CELL_PX, SECTION_CLASSES, pool)
    blurred, soft = find_out_of_focus_cells(detail, coverage > 25)
    tissue = replace(tissue, soft_focus=soft)
    if not blurred.any():
        return tissue
    histograms = tissue.colour_histograms.copy()
    histograms[downsample_mean(blurred * np.uint8(255), STAIN_CELL_PX // FOCUS_CELL_PX) > 127] = 0
    class_map = _relabel_cells(
        tissue.class_map, blurred, FOCUS_CELL_PX, SECTION_CLASSES, TissueClass.OUT_OF_FOCUS, pool
    )
    return replace(tissue, class_map=class_map, colour_histograms=histograms)


def add_margin_ink(tissue: TissueMap, screening: Screening, pool: ThreadPool) -> TissueMap:
    """Set `margin_ink`, and relabel the debris within it as ink."""
    artifacts = compute_coverage(tissue.class_map, screening.step, (TissueClass.INK, TissueClass.DEBRIS), pool) > 0
    margin_ink = find_margin_ink(artifacts, screening)
    if margin_ink is None:
        return tissue
    class_map = _relabel_cells(
        tissue.class_map, margin_ink.mask, screening.step, [TissueClass.DEBRIS], TissueClass.INK, pool
    )
    return replace(tissue, class_map=class_map, margin_ink=margin_ink)


def compute_unread_mask(slide: Slide, shape: tuple[int, ...], mpp: float) -> np.ndarray:
    """Return a boolean mask, of `shape` at `mpp` µm/px, of the pixels that overlap a tile that failed to decode."""
    mask = np.zeros(shape, bool)
    for box in slide.unread_boxes:
        corners = np.reshape(box, (2, 2)) * slide.info.mpp / mpp
        (left, top), (right, bottom) = np.floor(corners[0]).astype(int), np.ceil(corners[1]).astype(int)
        mask[top:bottom, left:right] = True
    return mask


def exclude_unread(tissue: TissueMap, slide: Slide, screening: Screening, pool: ThreadPool) -> TissueMap:
    """Exclude the tissue in missing or undecodable tiles, and drop the epithelium points in any excluded area.

    The overview says whether such a tile holds tissue. Where the overview is unread too, the area counts as tissue if
    it touches tissue or exceeds `MAX_UNREAD_GLASS_UM2`.
    """
    class_map, lost = tissue.class_map, screening.missing
    if slide.unread_boxes:
        unread = compute_unread_mask(slide, screening.blank.shape, screening.cell_um)
        unknown = unread & dilate_mask(screening.blank, 1)
        min_area = MAX_UNREAD_GLASS_UM2 / screening.cell_um**2
        lost = (
            lost
            | (unread & screening.stained)
            | filter_components(unknown, min_area, dilate_mask(screening.stained, 2))
        )
    if lost.any():
        old_classes = (TissueClass.GLASS, *SECTION_CLASSES)
        class_map = _relabel_cells(class_map, lost, screening.step, old_classes, TissueClass.UNREAD, pool)
    x, y = (
        np.minimum((tissue.epithelium_um[:, axis] / tissue.mpp).astype(int), class_map.shape[1 - axis] - 1)
        for axis in (0, 1)
    )
    excluded = np.isin(range(256), EXCLUDED_CLASSES).take(class_map.take(y * class_map.shape[1] + x))
    return replace(tissue, class_map=class_map, epithelium_um=tissue.epithelium_um.compress(~excluded, axis=0))


def _relabel_cells(
    class_map: np.ndarray,
    cell_mask: np.ndarray,
    step: int,
    old_classes: Sequence[TissueClass],
    new_class: TissueClass,
    pool: ThreadPool,
) -> np.ndarray:
    """Return a copy of `class_map` with `new_class` for `old_classes` in the `step` × `step` cells of `cell_mask`."""
    table, output = np.arange(256, dtype=np.uint8), np.empty_like(class_map)
    table[list(old_classes)] = new_class

    def relabel_block(box: Box) -> None:
        block = output[get_slices(box)]
        block[:] = class_map[get_slices(box)]
        if cell_mask[get_slices(get_cell_box(box, step))].any():
            np.copyto(block, cv2.LUT(block, table), where=upsample_window(cell_mask, step, *get_slices(box)))

    list(pool.map(relabel_block, split_into_blocks(class_map.shape, _BLOCK_PX, step)))
    return output
