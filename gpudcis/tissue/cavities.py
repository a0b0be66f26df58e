"""Lumens and necrotic centres: gaps that epithelium nearly or wholly surrounds."""

import cv2
import numpy as np

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.kernels.components import count_labels, select_labels
from gpudcis.tissue.tissue_map import TissueClass, TissueMap

MIN_ENCLOSURE_FRACTION = 0.7
"""The fraction of a cavity's perimeter that must be epithelium. Under 1, since epithelial rings are often broken."""
MAX_BORDER_FRACTION = 0.45
"""A gap with more of its perimeter than this on the image border is exterior glass."""
MAX_CAVITY_UM2 = 8e6
MAX_OPENING_UM = 400
"""The widest opening to the glass through which a cut duct still keeps its lumen."""
MIN_WALL_UM2 = 10_000
_SQUARE = np.ones((3, 3), np.uint8)


def compute_duct_points(tissue: TissueMap, settings: AnalysisSettings) -> np.ndarray:
    """Return the (n, 2) points, (x, y) in µm, that the duct stage clusters.

    These are the epithelial superpixels' centres and a grid of points in each cavity, which makes a duct solid.
    """
    step = max(round(settings.fine_superpixel_um / tissue.mpp), 1)
    class_map = np.ascontiguousarray(tissue.class_map[step // 2 :: step, step // 2 :: step])
    if not class_map.size or not len(tissue.epithelium_um):
        return tissue.epithelium_um
    cavity_pixels = np.column_stack(
        np.divmod(np.flatnonzero(_find_cavities(class_map, step * tissue.mpp)), class_map.shape[1])[::-1]
    )
    return np.concatenate(
        [tissue.epithelium_um, (cavity_pixels * step + step // 2 + 0.5) * tissue.mpp], dtype=np.float32
    )


def _find_cavities(class_map: np.ndarray, mpp: float) -> np.ndarray:
    epithelium = (class_map == TissueClass.EPITHELIUM.value).view(np.uint8)
    gaps = ((class_map == TissueClass.GLASS.value) | (class_map == TissueClass.NECROSIS.value)).view(np.uint8)
    near_epithelium = cv2.dilate(epithelium, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5)))
    # Opening removes the clefts between adjacent ducts, and separates a lumen from the glass beyond a broken wall.
    gaps = cv2.morphologyEx(gaps, cv2.MORPH_OPEN, _SQUARE)
    cavities = _find_enclosed_gaps(gaps, near_epithelium, mpp)
    count, labels = cv2.connectedComponents(epithelium)
    walls = select_labels(labels, count_labels(labels, count, epithelium) * mpp**2 >= MIN_WALL_UM2)
    cavities |= _find_enclosed_gaps(
        gaps & _find_unreachable_pixels(walls, MAX_OPENING_UM / 2 / mpp, mpp), near_epithelium, mpp
    )
    solid = cv2.dilate(cavities, _SQUARE) | epithelium
    # Fill the remaining holes (misclassified cells, debris), unless they are mostly stroma, as between ducts.
    count, holes = cv2.connectedComponents(1 - solid, connectivity=4)
    areas, stroma_areas = (
        count_labels(holes, count, mask) for mask in (1 - solid, class_map == TissueClass.STROMA.value)
    )
    is_interior = (areas * mpp**2 <= MAX_CAVITY_UM2) & (2 * stroma_areas < areas)
    is_interior[_get_border_labels(holes)] = False
    return (solid | select_labels(holes, is_interior)) > epithelium


def _find_enclosed_gaps(gaps: np.ndarray, near_epithelium: np.ndarray, mpp: float) -> np.ndarray:
    count, labels = cv2.connectedComponents(gaps, connectivity=4)
    wall = gaps > cv2.erode(gaps, _SQUARE)
    area, wall_length, lined_length = (
        count_labels(labels, count, mask) for mask in (gaps, wall, wall & near_epithelium)
    )
    border_length = np.bincount(_get_border_labels(labels), minlength=count)
    enclosed = (lined_length > MIN_ENCLOSURE_FRACTION * wall_length) & (
        border_length <= MAX_BORDER_FRACTION * (border_length + wall_length)
    )
    return select_labels(labels, enclosed & (area * mpp**2 <= MAX_CAVITY_UM2))


def _get_border_labels(labels: np.ndarray) -> np.ndarray:
    return np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])


def _find_unreachable_pixels(walls: np.ndarray, radius: float, mpp: float) -> np.ndarray:
    """Return a mask of the pixels that a disk of `radius` pixels cannot reach from the exterior without
    overlapping `walls`.
    """
    free = (cv2.distanceTransform(1 - walls, cv2.DIST_L2, cv2.DIST_MASK_3) > radius).view(np.uint8)
    count, labels = cv2.connectedComponents(free)
    is_closed = count_labels(labels, count, free) * mpp**2 <= MAX_CAVITY_UM2
    is_closed[_get_border_labels(labels)], is_closed[0] = False, True
    return cv2.distanceTransform(select_labels(labels, is_closed), cv2.DIST_L2, cv2.DIST_MASK_3) > radius
