"""Margin ink: artifacts that follow the edge of a section. Pen, scratches and dust cross the edge or lie apart."""

from collections.abc import Sequence

import cv2
import numpy as np
import shapely

from gpudcis.tissue.quality.masks import dilate_mask, label_components, select_seeded_components
from gpudcis.tissue.quality.screening import RIM_UM, Screening
from gpudcis.tissue.tissue_map import MarginInk

ADJACENT_UM, MAX_DISTANCE_UM = 48, 190
"""Distances from the section: of the ink that counts towards `MIN_LENGTH_UM`, and of any margin ink."""
MIN_LENGTH_UM = 200
MIN_DENSE_UM2 = 4000
"""The area of dense ink that a slide needs to have a margin. Specks and dried fat membranes are grey but faint."""


def find_margin_ink(artifacts: np.ndarray, screening: Screening) -> MarginInk | None:
    """Return the margin ink among `artifacts`, a mask of the screening cells with ink or debris; or None."""
    cell_um = screening.cell_um
    artifacts = artifacts & ~screening.bubbles
    at_edge = artifacts & screening.rim & dilate_mask(screening.section, MAX_DISTANCE_UM / cell_um)
    min_dense_cells = MIN_DENSE_UM2 / cell_um**2
    if np.count_nonzero(at_edge & screening.foreign) < min_dense_cells:
        return None
    crossing = _select_long_components(artifacts & ~at_edge, cell_um, 1.5 * MIN_LENGTH_UM)
    at_edge &= ~dilate_mask(crossing, 1.5 * RIM_UM / cell_um)
    along_edge = _select_long_components(
        at_edge & dilate_mask(screening.section, ADJACENT_UM / cell_um), cell_um, MIN_LENGTH_UM
    )
    dilated = dilate_mask(at_edge, 1)
    inked = (
        at_edge & select_seeded_components(dilated, along_edge) & select_seeded_components(dilated, screening.foreign)
    )
    return MarginInk(inked, cell_um) if np.count_nonzero(inked & screening.foreign) >= min_dense_cells else None


def _select_long_components(mask: np.ndarray, cell_um: float, min_length_um: float) -> np.ndarray:
    """Return the components, joined across gaps of two cells, that are at least `min_length_um` long."""
    labels, stats = label_components(dilate_mask(mask, 1))
    lengths = np.maximum(stats[:, cv2.CC_STAT_WIDTH], stats[:, cv2.CC_STAT_HEIGHT]) - 2
    return (lengths * cell_um >= min_length_um).take(labels) & mask


def compute_ink_distances_mm(
    margin_ink: MarginInk | None, outlines_um: Sequence[shapely.Geometry]
) -> list[float | None]:
    """Return each outline's distance to the nearest margin ink, to within a cell; all None without margin ink."""
    if margin_ink is None:
        return [None] * len(outlines_um)
    distances = cv2.distanceTransform((~margin_ink.mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    edges = shapely.segmentize(shapely.boundary(np.array(outlines_um, object)), 2 * margin_ink.cell_um)
    points, outline_indices = shapely.get_coordinates(edges, return_index=True)
    x, y = np.clip(points / margin_ink.cell_um, 0, np.array(distances.shape[::-1]) - 1).astype(int).T
    min_distances = np.full(len(outlines_um), np.inf, np.float32)
    np.minimum.at(min_distances, outline_indices, distances[y, x])
    return (min_distances.astype(float) * margin_ink.cell_um / 1000).round(3).tolist()
