"""Region features from the network's probabilities and the outline. They need no pixels of the slide."""

import math
from collections.abc import Sequence
from itertools import batched

import cv2
import numpy as np
import shapely
from shapely import Geometry

from gpudcis.kernels.launch import compile_cpu_kernel
from gpudcis.models.network import ARTIFACT_CLASSES, NetworkClass
from gpudcis.regions.invasion import InvasionEvidence
from gpudcis.regions.rasterization import RasterOutline
from gpudcis.tissue.tissue_map import NETWORK_CELL_PX, TissueMap
from gpudcis.utils.geometry import add_halo
from gpudcis.utils.thread_pool import MapFunction

BORDER_CELLS = 3.5
NEIGHBOUR_CELLS = (2, 12)
"""The depth of a region's border, and the range of distances of its neighbours, in network cells."""
INTERIOR_WEIGHT = 0.1
"""Of a region's cells in its border features. The image's edge is no border, so a region may have little or none."""
MAX_AREA_UM2 = 200_000
"""Larger regions count as this large: size is evidence only up to that of the ducts in a microscope field."""
UNUSUAL_ARTIFACT_FRACTION = 0.25
_PSEUDO_PROBABILITY = 0.02
_REGIONS_PER_TASK = 64
INVASION_FEATURE_NAME = "invasion.peak_log_odds"
NETWORK_FEATURE_NAMES = (
    *(f"network.{name}" for name in ("carcinoma_log_odds", "in_situ_log_odds", "log_dcis_area")),
    *(f"network.{name}_share" for name in ("stroma", "necrosis", "artifact")),
    *(f"border.{name}" for name in ("carcinoma_log_odds", "in_situ_log_odds")),
    *(f"neighbours.{name}_share" for name in ("stroma", "benign", "dcis", "invasive", "artifact")),
    *(f"outline.{name}" for name in ("log_area", "solidity", "roughness")),
    INVASION_FEATURE_NAME,
)


def compute_network_features(
    tissue: TissueMap, outlines_um: Sequence[Geometry], evidence: InvasionEvidence, map_function: MapFunction = map
) -> np.ndarray:
    """Return the float32 `NETWORK_FEATURE_NAMES`, one row per outline; NaN for neighbours outside the image."""
    assert tissue.probabilities is not None
    rasters = RasterOutline.from_outlines(outlines_um, NETWORK_CELL_PX * tissue.mpp, tissue.probabilities.shape[1:])
    sums, peaks = np.zeros((len(rasters), 3, len(NetworkClass) + 1)), np.full(len(rasters), np.nan)

    def pool_regions(indices: Sequence[int]) -> None:
        for index in indices:
            peaks[index] = _pool_region(tissue, rasters[index], evidence, sums[index])

    list(map_function(pool_regions, batched(range(len(rasters)), _REGIONS_PER_TASK)))
    sums[:, 1] += INTERIOR_WEIGHT * sums[:, 0]
    counts = sums[..., -1:]
    whole, border, neighbours = (sums[..., :-1] / np.where(counts, 255 * counts, np.nan)).transpose(1, 2, 0)
    outlines = np.array(outlines_um, object)
    areas_um2, hulls = shapely.area(outlines), shapely.convex_hull(outlines)
    columns = [
        *_compute_lesion_log_odds(whole),
        np.log(np.clip(areas_um2 * whole[NetworkClass.DCIS], 1000, MAX_AREA_UM2)),
        *whole[[NetworkClass.STROMA, NetworkClass.NECROSIS]],
        whole[ARTIFACT_CLASSES].sum(axis=0),
        *_compute_lesion_log_odds(border),
        *neighbours[[NetworkClass.STROMA, NetworkClass.BENIGN, NetworkClass.DCIS, NetworkClass.INVASIVE]],
        neighbours[ARTIFACT_CLASSES].sum(axis=0),
        np.log(np.minimum(areas_um2, MAX_AREA_UM2)),
        areas_um2 / shapely.area(hulls),
        np.log(shapely.length(outlines) / shapely.length(hulls)),
        _compute_log_ratio(peaks, 1 - peaks),
    ]
    return np.column_stack(columns).astype(np.float32)


def find_unusual_regions(features: np.ndarray, feature_names: Sequence[str]) -> np.ndarray:
    """Return a mask of the regions with so much blood, vessel wall, debris, cautery or fold that scores are unsure."""
    if "network.artifact_share" not in feature_names:
        return np.zeros(len(features), bool)
    return features[:, feature_names.index("network.artifact_share")] >= UNUSUAL_ARTIFACT_FRACTION


def _pool_region(tissue: TissueMap, outline: RasterOutline, evidence: InvasionEvidence, sums: np.ndarray) -> float:
    """Return the region's peak evidence, or NaN if it covers no cell.

    Add to `sums` the probabilities of each class, and the cell count, of the region, its border and its neighbours.
    """
    assert tissue.probabilities is not None
    box = add_halo(outline.box, NEIGHBOUR_CELLS[1], tissue.probabilities.shape[1:])
    inside = np.zeros(box.shape, np.uint8)
    outline.rasterize_into(inside, box, 1)
    if not inside.any():
        return math.nan
    depth, distance = (cv2.distanceTransform(mask, cv2.DIST_L2, cv2.DIST_MASK_5) for mask in (inside, 1 - inside))
    return _sum_zones(tissue.probabilities, evidence.fractions, box.top, box.left, depth, distance, sums)


@compile_cpu_kernel
def _sum_zones(
    probabilities: np.ndarray,
    evidence: np.ndarray,
    top: int,
    left: int,
    depth: np.ndarray,
    distance: np.ndarray,
    sums: np.ndarray,
) -> float:
    peak = -math.inf
    for y in range(depth.shape[0]):
        for x in range(depth.shape[1]):
            if depth[y, x] > 0:
                peak = max(peak, evidence[(top + y) // 2, (left + x) // 2])
                first_zone, last_zone = 0, int(depth[y, x] <= BORDER_CELLS)
            elif NEIGHBOUR_CELLS[0] < distance[y, x] < NEIGHBOUR_CELLS[1]:
                first_zone = last_zone = 2
            else:
                continue
            for zone in range(first_zone, last_zone + 1):
                sums[zone, -1] += 1
                for channel in range(len(probabilities)):
                    sums[zone, channel] += probabilities[channel, top + y, left + x]
    return peak


def _compute_lesion_log_odds(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the log odds of carcinoma against other cells and artefacts, and of DCIS against invasive carcinoma."""
    dcis, invasive = probabilities[[NetworkClass.DCIS, NetworkClass.INVASIVE]]
    # A duct's empty lumen is of the class `STROMA`, so that class counts little.
    others = probabilities[NetworkClass.LYMPHOCYTES : NetworkClass.DCIS].sum(axis=0)
    others += 0.3 * probabilities[NetworkClass.STROMA]
    return _compute_log_ratio(dcis + 0.5 * invasive, others), _compute_log_ratio(dcis, invasive)


def _compute_log_ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    return np.log((numerator + _PSEUDO_PROBABILITY) / (denominator + _PSEUDO_PROBABILITY))
