"""Architectural features: the layout of nuclei, cytoplasm and gaps within a region and around it."""

from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.kernels.stain_classes import CLEAR, EOSIN, HAEMATOXYLIN
from gpudcis.tissue.tissue_map import TissueClass

ZONE_COUNT = 10
PERCENTILES = (10, 30, 50, 70, 90)
RIM_UM, SURROUNDINGS_UM = 16, 80
MIN_LUMEN_UM2 = 150
_STAINS = {"clear": CLEAR, "eosin": EOSIN, "haematoxylin": HAEMATOXYLIN}
_CLASSES = (
    TissueClass.GLASS,
    TissueClass.EPITHELIUM,
    TissueClass.STROMA,
    TissueClass.LYMPHOCYTES,
    TissueClass.NECROSIS,
)

ARCHITECTURE_NAMES = (
    *(f"architecture.{stain}_{measure}" for measure in ("log_area", "share") for stain in _STAINS),
    *(
        f"architecture.{measure}_p{percentile}"
        for measure in ("log_margination", "margination_share")
        for percentile in PERCENTILES
    ),
    *(f"architecture.zone{zone}" for zone in range(ZONE_COUNT)),
    *(f"architecture.log_{name}_clustering" for name in ("eosin", "clear", "eosin_or_clear")),
    *(f"shape.{name}" for name in ("log_area", "log_depth", "log_mean_depth", "compactness", "solidity", "roughness")),
    *(f"wall.log_{name}_{pool}" for name in ("thickness", "solid_thickness") for pool in ("mean", "max")),
    *(f"lumens.{name}" for name in ("log_density", "roundness", "round_share", "largest_share")),
    *(f"contents.{zone}_{tissue_class.name.lower()}" for zone in ("whole", "centre") for tissue_class in _CLASSES),
    *(f"surroundings.{zone}_{tissue_class.name.lower()}" for zone in ("rim", "near") for tissue_class in _CLASSES),
    "surroundings.scatter",
)


class RegionRaster(NamedTuple):
    """A region and its surroundings at `mpp` µm/px. The image border does not count as the region's boundary."""

    mask: np.ndarray
    depth_um: np.ndarray
    stain_map: np.ndarray
    class_map: np.ndarray
    mpp: float


def compute_depth_um(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Return each pixel's float32 distance, in µm, to the nearest pixel outside `mask`."""
    depth = cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    return np.minimum(depth, max(mask.shape)) * np.float32(mpp)


def compute_architecture_features(raster: RegionRaster) -> np.ndarray:
    """Return the float32 `ARCHITECTURE_NAMES`. Sizes are logarithms, which suits the linear classifier."""
    measures = (_measure_stain_layout, _measure_shape, _measure_wall, _measure_lumens, _measure_contents)
    return np.array([value for measure in measures for value in measure(raster)], np.float32)


def _measure_stain_layout(raster: RegionRaster) -> list[float]:
    mask, mpp = raster.mask, raster.mpp
    depths, stains = raster.depth_um[mask], raster.stain_map[mask]
    counts, dark, deepest = np.bincount(stains, minlength=3), stains == HAEMATOXYLIN, depths.max()
    margins = np.sort(depths[dark]) if dark.any() else np.zeros(1)
    margins = margins[np.array(PERCENTILES) * len(margins) // 100]
    zones = np.minimum((depths * (ZONE_COUNT / deepest)).astype(int), ZONE_COUNT - 1)
    # A thin region has empty zones, which get the fraction of the whole region.
    zone_fractions = (np.bincount(zones, dark, ZONE_COUNT) + dark.mean()) / (
        np.bincount(zones, minlength=ZONE_COUNT) + 1
    )
    patches = (raster.stain_map == EOSIN, raster.stain_map == CLEAR, raster.stain_map != HAEMATOXYLIN)
    return [
        *np.log1p(counts * mpp**2),
        *counts / len(stains),
        *np.log1p(margins),
        *margins / deepest,
        *zone_fractions,
        *(np.log1p(compute_depth_um(patch & mask, mpp).max()) for patch in patches),
    ]


def _measure_shape(raster: RegionRaster) -> list[float]:
    depths = raster.depth_um[raster.mask]
    area = len(depths) * raster.mpp**2
    contours, _ = cv2.findContours(raster.mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.convexHull(np.concatenate(contours))
    length = sum(cv2.arcLength(contour, True) for contour in contours) + 1
    return [
        np.log(area),
        np.log(depths.max()),
        np.log(depths.mean()),
        depths.mean() / np.sqrt(area),
        len(depths) / (cv2.contourArea(hull) + cv2.arcLength(hull, True) / 2 + 1),
        np.log(length / (cv2.arcLength(hull, True) + 1)),
    ]


def _measure_wall(raster: RegionRaster) -> list[float]:
    """Normal ducts have two cell layers and DCIS has many. Solid thickness also ends at unstained pixels."""
    cells = raster.mask & (raster.class_map == TissueClass.EPITHELIUM)
    values = []
    for wall in (cells, cells & (raster.stain_map != CLEAR)):
        depths = compute_depth_um(wall, raster.mpp)
        values += [np.log1p(depths.sum() / max(wall.sum(), 1)), np.log1p(depths.max())]
    return values


def _measure_lumens(raster: RegionRaster) -> list[float]:
    """Cribriform DCIS has round, punched-out lumens; hyperplasia has slits."""
    gaps = raster.mask & ((raster.stain_map == CLEAR) | (raster.class_map == TissueClass.NECROSIS))
    count, labels = cv2.connectedComponents(gaps.view(np.uint8), connectivity=4)
    gap_labels, pixel_um2 = labels[gaps], raster.mpp**2
    areas = np.bincount(gap_labels, minlength=count) * pixel_um2
    depths = np.bincount(gap_labels, compute_depth_um(gaps, raster.mpp)[gaps] - raster.mpp / 2, count) * pixel_um2
    lumens = areas >= MIN_LUMEN_UM2
    # The mean depth of a disc is a third of its radius.
    roundness = 3 * depths[lumens] / areas[lumens] / np.sqrt(areas[lumens] / np.pi)
    region_um2 = raster.mask.sum() * pixel_um2
    return [
        np.log1p(lumens.sum() / region_um2 * 1e5),
        (roundness.sum() + 0.7) / (len(roundness) + 1),
        areas[lumens][roundness > 0.8].sum() / region_um2,
        areas.max() / region_um2,
    ]


def _measure_contents(raster: RegionRaster) -> list[float]:
    """The tissue classes in and around the region. An invasive nest has scattered epithelium around it."""
    distance_um = compute_depth_um(~raster.mask, raster.mpp)
    near = ~raster.mask & (distance_um <= SURROUNDINGS_UM)
    zones = (raster.mask, raster.depth_um >= raster.depth_um.max() / 2, near & (distance_um <= RIM_UM), near)
    values = []
    for zone in zones:
        counts = np.bincount(raster.class_map[zone], minlength=len(TissueClass))[: len(_CLASSES)]
        values += list(np.sqrt(counts / max(int(counts.sum()), 1)))
    cells = (raster.class_map == TissueClass.EPITHELIUM).view(np.uint8)
    fringe = (cells > cv2.erode(cells, np.ones((3, 3), np.uint8))) & near
    return [*values, np.sqrt(fringe.sum() / max(near.sum(), 1))]
