"""Training tiles for the network: normalised densities, and for each map pixel the set of classes that it may have.

A diagnosis or an outline rarely fixes one class, so a label is a bit mask of `NetworkClass` values. The forests' tissue
map narrows it down.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from shapely import Geometry

from gpudcis.annotations import read_mask, read_outlines
from gpudcis.annotations.masks import EPITHELIUM, OTHER
from gpudcis.config import Settings
from gpudcis.config.labels import OUTLINE_CLASSES
from gpudcis.ducts import find_ducts
from gpudcis.manifest import ManifestEntry
from gpudcis.models.classifiers import TissueModel
from gpudcis.models.network import NetworkClass
from gpudcis.regions.rasterization import RasterOutline
from gpudcis.slides.blocks import read_block
from gpudcis.tissue import find_tissue
from gpudcis.tissue.cavities import compute_duct_points
from gpudcis.tissue.tissue_map import TissueClass
from gpudcis.training.augmentation import AugmentedSlide
from gpudcis.training.cache import Arrays
from gpudcis.training.regions import MAX_FIELD_AREA_UM2
from gpudcis.utils.geometry import Box, get_slices, split_into_blocks
from gpudcis.utils.thread_pool import ThreadPool

STROMA, LYMPHOCYTES, BLOOD, VESSEL, CALCIFICATION, DEBRIS, CAUTERY, FOLD, BENIGN, DCIS, INVASIVE, NECROSIS = (
    1 << network_class for network_class in NetworkClass
)
NON_EPITHELIAL = STROMA | LYMPHOCYTES | BLOOD | VESSEL | CALCIFICATION
ANY_CLASS = (1 << len(NetworkClass)) - 1
TILE_PX = 320
MAX_TILE_COUNT = 24
"""Per slide, which bounds a slide's samples at about 120 MB."""
MAIN_LESION_UM2 = 40_000
"""In a DCIS field without outlines, a region is DCIS from this area on, or from 40% of the largest region's."""
_LABEL_BY_OUTLINE_CLASS = {
    "stroma": STROMA,
    "fat": STROMA,
    "lymphocytes": LYMPHOCYTES,
    "vessel": VESSEL,
    "blood": BLOOD,
    "cautery": CAUTERY,
    "debris": DEBRIS,
    "necrosis": NECROSIS,
    "calcification": CALCIFICATION,
    "fold": FOLD,
    "ignore": ANY_CLASS,
}


class TileTruth(NamedTuple):
    """What is known about one tile, on the grid of the tissue map."""

    diagnosis: str | None
    class_map: np.ndarray
    outline_masks: dict[str, np.ndarray]
    """A boolean mask for each of `OUTLINE_CLASSES`."""


def extract_network_samples(
    settings: Settings, model: TissueModel, entry: ManifestEntry, slide: AugmentedSlide
) -> Arrays:
    """Return `densities_N`, uint8 [4 H, 4 W, 3], and `labels_N`, uint16 [H, W], for each tile N of `slide`."""
    pool, analysis = ThreadPool(), settings.analysis
    tissue, overview = find_tissue(slide, replace(model, network=None), settings, pool, lambda _: None)
    level0_outlines = read_outlines(entry.annotations, slide.info, settings.labels) if entry.annotations else {}
    outlines: dict[str, list[Geometry]] = {
        name: [shapely.transform(outline, slide.transform_from_level0) for outline in level0_outlines.get(name, ())]
        for name in OUTLINE_CLASSES
    }
    # A lesion label says nothing about the unoutlined tissue of a slide that is much larger than one field.
    is_field = math.prod(slide.extent_um) <= MAX_FIELD_AREA_UM2
    diagnosis = "benign" if entry.label in ("normal", "benign") else entry.label if is_field else None
    if diagnosis == "dcis" and not outlines["dcis"]:
        ducts = find_ducts(compute_duct_points(tissue, analysis), slide.extent_um, analysis, pool.map)
        min_area = min(MAIN_LESION_UM2, 0.4 * max((duct.area for duct in ducts), default=0))
        outlines["dcis"] = [region for region in (*ducts, *outlines["epithelium"]) if region.area >= min_area]
    if diagnosis == "dcis" and outlines["invasive"]:
        diagnosis = None
    class_map, shape = tissue.class_map, tissue.class_map.shape
    if entry.mask:
        mask = cv2.resize(read_mask(entry.mask, slide.info), shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        class_map = np.where(mask == OTHER, np.uint8(TissueClass.STROMA), class_map)
        class_map[mask == EPITHELIUM] = TissueClass.EPITHELIUM
    rasters = {name: RasterOutline.from_outlines(outlines[name], tissue.mpp, shape) for name in outlines}
    boxes = [box for box in split_into_blocks(shape, TILE_PX, 1) if class_map[get_slices(box)].any()]
    boxes.sort(key=lambda box: _rank_tile(box, class_map, rasters), reverse=True)
    arrays, table = {}, np.ascontiguousarray(tissue.stain.normalised_densities.T)[None]
    for index, box in enumerate(boxes[:MAX_TILE_COUNT]):
        masks = {name: _rasterize_outlines(rasters[name], box) for name in rasters}
        arrays[f"labels_{index}"] = label_tile(TileTruth(diagnosis, class_map[get_slices(box)], masks))
        arrays[f"densities_{index}"] = cv2.LUT(
            slide.device.to_host(read_block(overview.slide, tissue.mpp, box, 4)), table
        )
    return arrays


def _rank_tile(box: Box, class_map: np.ndarray, rasters: dict[str, list[RasterOutline]]) -> tuple[int, int]:
    """Tiles with outlines of more classes come first, and then those with more epithelium."""
    class_count = sum(bool(_rasterize_outlines(outlines, box).any()) for outlines in rasters.values())
    return class_count, int((class_map[get_slices(box)] == TissueClass.EPITHELIUM).sum())


def _rasterize_outlines(outlines: list[RasterOutline], box: Box) -> np.ndarray:
    mask = np.zeros(box.shape, np.uint8)
    for outline in outlines:
        if min(outline.box.clip(box).shape) > 0:
            outline.rasterize_into(mask, box, 1)
    return mask.view(bool)


def _blur_mask(mask: np.ndarray, sigma_px: float) -> np.ndarray:
    return cv2.GaussianBlur(mask.astype(np.float32), (0, 0), sigma_px)


def label_tile(truth: TileTruth) -> np.ndarray:
    """Return the uint16 bit mask of the classes that each pixel may have. Outlines override the diagnosis."""
    class_map, masks = truth.class_map, truth.outline_masks
    epithelium = (class_map == TissueClass.EPITHELIUM) | masks["epithelium"]
    near_epithelium = _blur_mask(epithelium, 4) > 0.05
    has_artifacts = masks["cautery"].any() or masks["debris"].any()
    labels = np.full(class_map.shape, NON_EPITHELIAL, np.uint16)
    if truth.diagnosis not in ("benign", "invasive"):
        labels[near_epithelium] |= BENIGN | DCIS | NECROSIS | (0 if truth.diagnosis == "dcis" else INVASIVE)
    labels[np.isin(class_map, (TissueClass.INK, TissueClass.DEBRIS))] |= DEBRIS

    benign = masks["benign"] | (truth.diagnosis == "benign")
    labels[benign] &= ANY_CLASS ^ (DCIS | INVASIVE)
    labels[benign & (near_epithelium | (class_map != TissueClass.GLASS))] |= BENIGN
    labels[_blur_mask(class_map == TissueClass.NECROSIS, 3) > 0.1] |= NECROSIS
    # The forests take cautery and debris for epithelium.
    sure_epithelium = masks["epithelium"] | ((_blur_mask(epithelium, 2) > 0.5) & (not has_artifacts))
    labels[benign & sure_epithelium] = BENIGN

    invasive = masks["invasive"] | (~benign & (truth.diagnosis == "invasive"))
    labels[invasive] = NON_EPITHELIAL | INVASIVE
    # The forests take single files of tumour cells for lymphocytes.
    cellularity = _blur_mask(epithelium | (class_map == TissueClass.LYMPHOCYTES), 3)
    labels[invasive & (cellularity > 0.3)] = INVASIVE
    labels[invasive & (_blur_mask(class_map == TissueClass.LYMPHOCYTES, 6) > 0.6)] |= LYMPHOCYTES

    near_dcis = _blur_mask(masks["dcis"], 3) > 0.05
    labels[near_dcis] = NON_EPITHELIAL | DCIS | NECROSIS
    if has_artifacts:
        labels[~np.isin(labels, (BENIGN, INVASIVE))] |= CAUTERY | DEBRIS | FOLD
    dcis = _blur_mask(masks["dcis"], 2) > 0.8
    labels[dcis] = DCIS | NECROSIS
    labels[dcis & (_blur_mask(class_map == TissueClass.GLASS, 4) > 0.9)] = STROMA | NECROSIS
    dcis_cells = dcis & (masks["epithelium"] | (_blur_mask(epithelium, 3) > 0.5))
    labels[dcis_cells] = DCIS

    for name, label in _LABEL_BY_OUTLINE_CLASS.items():
        labels[masks[name]] = label
    labels[masks["stroma"] & invasive] = STROMA | INVASIVE
    labels[dcis & (masks["blood"] | masks["calcification"])] |= NECROSIS
    return labels
