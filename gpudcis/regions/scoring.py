"""Scoring a slide's ducts, and replacing the nests of invasive carcinoma with whole invasive areas."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry

from gpudcis.kernels.device import Device
from gpudcis.models.classifiers import RegionModel
from gpudcis.regions.feature_sets import select_features
from gpudcis.regions.invasion import compute_invasion_evidence, outline_invasive_areas
from gpudcis.regions.network_features import NETWORK_FEATURE_NAMES, compute_network_features
from gpudcis.tissue.tissue_map import TissueMap

MIN_INVASIVE_AREA_UM2 = 20_000
TUMOUR_PRIOR_UM2 = 3e6
"""An invasive area of this size doubles the odds that a duct within `CONTACT_UM` of it is an invasive nest."""
CONTACT_UM = 100


class ScoredRegions(NamedTuple):
    """n outlines in µm, as an object array, with [n, F] `features` and [n, 2] DCIS and invasive `scores`."""

    outlines_um: np.ndarray
    features: np.ndarray
    scores: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "ScoredRegions":
        """Return the regions that `selection`, a mask or indices, selects."""
        return ScoredRegions(*(column[selection] for column in self))


class RegionScorer(NamedTuple):
    """A region model with the names of its features, and its (DCIS, invasive) thresholds."""

    model: RegionModel
    feature_names: Sequence[str]
    thresholds: tuple[float, float]

    def score_regions(
        self,
        device: Device,
        tissue: TissueMap,
        extent_um: tuple[float, float],
        ducts_um: Sequence[Geometry],
        features: np.ndarray,
    ) -> ScoredRegions:
        """Return the ducts and any flagged invasive areas, by descending DCIS score. They do not overlap.

        A duct that is flagged as DCIS is cut out of an invasive area; any other duct inside one is merged into it.
        """
        regions = ScoredRegions(np.array(ducts_um, object), features, self.model.predict_scores(device, features))
        if self.uses_network(tissue):
            was_dcis = regions.scores[:, 0] >= self.thresholds[0]
            areas = self.find_invasive_areas(device, tissue, extent_um, regions.outlines_um[was_dcis])
            regions = _apply_tumour_prior(regions, was_dcis, areas.outlines_um)
            is_dcis = regions.scores[:, 0] >= self.thresholds[0]
            if (is_dcis != was_dcis).any():
                areas = self.find_invasive_areas(device, tissue, extent_um, regions.outlines_um[is_dcis])
            regions = _merge_areas(regions, is_dcis, areas)
        return regions.select_rows(np.argsort(-regions.scores[:, 0], kind="stable"))

    def uses_network(self, tissue: TissueMap) -> bool:
        """Return whether the model scores by the network's probabilities, which invasive areas require."""
        return tissue.probabilities is not None and NETWORK_FEATURE_NAMES[0] in self.feature_names

    def find_invasive_areas(
        self, device: Device, tissue: TissueMap, extent_um: tuple[float, float], dcis_um: np.ndarray
    ) -> ScoredRegions:
        """Return the invasive areas that reach the invasive threshold, ignoring the DCIS outlines `dcis_um`."""
        evidence = compute_invasion_evidence(tissue, list(dcis_um))
        outlines = [area for area in outline_invasive_areas(evidence, extent_um) if area.area >= MIN_INVASIVE_AREA_UM2]
        columns = dict(zip(NETWORK_FEATURE_NAMES, compute_network_features(tissue, outlines, evidence).T, strict=True))
        features = select_features(self.feature_names, columns, len(outlines))
        invasive = self.model.predict_scores(device, features, are_ducts=False)[:, 1]
        areas = ScoredRegions(np.array(outlines, object), features, np.column_stack([0 * invasive, invasive]))
        return areas.select_rows(invasive >= self.thresholds[1])


def _apply_tumour_prior(ducts: ScoredRegions, is_dcis: np.ndarray, areas_um: np.ndarray) -> ScoredRegions:
    """Raise the odds of invasive carcinoma for each flagged duct, by the size of the invasive areas that it touches.

    The classifier is calibrated on images of under 1 mm², but a large tumour has hundreds of nests to mistake for DCIS.
    """
    indices = np.flatnonzero(is_dcis)
    area_indices, pair_indices = shapely.STRtree(ducts.outlines_um[indices]).query(areas_um, "dwithin", CONTACT_UM)
    tumour_um2 = np.bincount(indices[pair_indices], shapely.area(areas_um)[area_indices], len(is_dcis))
    dcis, invasive = ducts.scores.T
    added = invasive * tumour_um2 / TUMOUR_PRIOR_UM2
    return ducts._replace(scores=np.column_stack([dcis, invasive + added]) / (1 + added)[:, None])


def _merge_areas(ducts: ScoredRegions, is_dcis: np.ndarray, areas: ScoredRegions) -> ScoredRegions:
    """Drop the unflagged ducts that lie mostly inside an area, and cut the other ducts out of the areas.

    An area takes the highest DCIS score of the ducts that it replaces, so the slide's score does not change.
    """
    duct_indices, area_indices = shapely.STRtree(areas.outlines_um).query(ducts.outlines_um, "intersects")
    overlaps = shapely.area(shapely.intersection(ducts.outlines_um[duct_indices], areas.outlines_um[area_indices]))
    is_kept = is_dcis | (np.bincount(duct_indices, overlaps, len(is_dcis)) < shapely.area(ducts.outlines_um) / 2)
    outlines, scores, is_merged = areas.outlines_um.copy(), areas.scores.copy(), ~is_kept[duct_indices]
    np.maximum.at(scores[:, 0], area_indices[is_merged], ducts.scores[duct_indices[is_merged], 0])
    for index, outline in enumerate(outlines):
        cutters = ducts.outlines_um[duct_indices[(area_indices == index) & is_kept[duct_indices]]]
        parts = shapely.get_parts(shapely.difference(outline, shapely.union_all(cutters)))
        outlines[index] = shapely.union_all(parts[shapely.area(parts) >= MIN_INVASIVE_AREA_UM2])
    areas = areas._replace(outlines_um=outlines, scores=scores).select_rows(~shapely.is_empty(outlines))
    return ScoredRegions(*map(np.concatenate, zip(ducts.select_rows(is_kept), areas, strict=True)))
