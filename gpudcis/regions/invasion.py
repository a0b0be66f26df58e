"""Invasive carcinoma as a pattern over a neighbourhood, which includes the nests that are too small to be regions."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import cv2
import numpy as np
import shapely
from scipy.ndimage import gaussian_filter1d
from shapely import Geometry, Polygon

from gpudcis.models.network import ARTIFACT_CLASSES, NetworkClass
from gpudcis.regions.rasterization import RasterOutline
from gpudcis.tissue.tissue_map import EXCLUDED_CLASSES, NETWORK_CELL_PX, TissueMap
from gpudcis.utils.geometry import Box

CELL_PX = 2 * NETWORK_CELL_PX
"""The side, in map pixels, of the cells of the evidence maps."""
NEIGHBOURHOOD_SIGMA_UM, OUTLINE_SIGMA_UM = 500, 130
"""A cell's evidence is the lower of those at the two scales, so that it does not spread into benign tissue."""
DCIS_WEIGHT = 0.5
"""Solid invasive nests resemble DCIS, so the network's DCIS probability counts in part."""
PRIOR_EPITHELIUM_FRACTION = 0.4
"""Benign epithelium that is added everywhere, so that a few suspicious cells in stroma are weak evidence."""
MIN_AREA_EVIDENCE = 0.12
MIN_TUMOUR_PROBABILITY, CLOSING_CELLS = 0.15, 11
"""An area ends at its outermost cells of this probability, and spans gaps between them of up to this width."""
MAX_HOLE_UM2 = 200_000
_BENIGN_CLASSES = (NetworkClass.BENIGN, NetworkClass.NECROSIS, *ARTIFACT_CLASSES)
"""Artefacts count against invasion, because the network mistakes some of the cells around them for tumour."""


class InvasionEvidence(NamedTuple):
    """A float32 map, with cells of `cell_um`, of the fraction of the nearby epithelium that is invasive."""

    fractions: np.ndarray
    local_fractions: np.ndarray
    """The same at the finer scale alone, which gives an area its whole extent."""
    tumour: np.ndarray
    """Each cell's own probability of tumour."""
    cell_um: float


def compute_invasion_evidence(tissue: TissueMap, dcis_outlines_um: Sequence[Geometry] = ()) -> InvasionEvidence:
    """Return the evidence from the network's probabilities, without excluded tissue and `dcis_outlines_um`."""
    assert tissue.probabilities is not None
    cell_um, centres = CELL_PX * tissue.mpp, tissue.class_map[::CELL_PX, ::CELL_PX]
    is_ignored = np.isin(centres, EXCLUDED_CLASSES).view(np.uint8)
    for outline in RasterOutline.from_outlines(dcis_outlines_um, cell_um, centres.shape):
        outline.rasterize_into(is_ignored, Box(0, 0, *centres.shape), 1)
    weights = (1 - is_ignored) * np.float32(1 / 255)
    probabilities = tissue.probabilities
    benign_sum = reduce(cv2.add, (probabilities[channel] for channel in _BENIGN_CLASSES))
    benign, dcis, invasive = (
        cv2.resize(plane, centres.shape[::-1], interpolation=cv2.INTER_AREA) * weights
        for plane in (benign_sum, probabilities[NetworkClass.DCIS], probabilities[NetworkClass.INVASIVE])
    )
    planes = invasive + np.float32(DCIS_WEIGHT) * dcis, benign + dcis + invasive

    def compute_fraction(sigma_um: float) -> np.ndarray:
        sigma = sigma_um / cell_um
        tumour, epithelium = (
            cv2.GaussianBlur(plane, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT) for plane in planes
        )
        # Only the part of the neighbourhood that lies inside the image has a prior.
        coverages = (gaussian_filter1d(np.ones(side, np.float32), sigma, mode="constant") for side in centres.shape)
        return tumour / (epithelium + np.float32(PRIOR_EPITHELIUM_FRACTION) * np.multiply.outer(*coverages))

    local_fractions = compute_fraction(OUTLINE_SIGMA_UM)
    fractions = np.minimum(compute_fraction(NEIGHBOURHOOD_SIGMA_UM), local_fractions)
    return InvasionEvidence(fractions, local_fractions, planes[0], cell_um)


def outline_invasive_areas(evidence: InvasionEvidence, extent_um: tuple[float, float]) -> list[Polygon]:
    """Return valid polygons, in µm, around the candidate invasive areas. They have no small holes."""
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (CLOSING_CELLS, CLOSING_CELLS))
    nests = cv2.morphologyEx((evidence.tumour > MIN_TUMOUR_PROBABILITY).view(np.uint8), cv2.MORPH_CLOSE, kernel)
    mask = np.where(evidence.local_fractions > MIN_AREA_EVIDENCE, nests, np.uint8(0))
    if not mask.any():
        return []
    contours, hierarchy = cv2.findContours(mask.repeat(2, 0).repeat(2, 1), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    step_um, shells, holes = evidence.cell_um / 2, {}, [[] for _ in contours]  # type: ignore[var-annotated]
    for index, (contour, (*_, parent)) in enumerate(zip(contours, hierarchy[0], strict=True)):
        ring = (contour[:, 0] + 0.5) * step_um
        if parent < 0:
            shells[index] = ring
        elif cv2.contourArea(contour) * step_um**2 > MAX_HOLE_UM2:
            holes[parent].append(ring)
    polygons = shapely.simplify([Polygon(shell, holes[index]) for index, shell in shells.items()], 1.5 * step_um)
    valid = shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.intersection(valid, shapely.box(0, 0, *extent_um)))
    return list(parts[shapely.area(parts) > 0])
