"""Air bubbles under the coverslip, detected by their outline: a thin grey line that is closed and convex, or an arc."""

import cv2
import numpy as np

from gpudcis.tissue.quality.cells import CellGrid
from gpudcis.tissue.quality.masks import dilate_mask, erode_mask, filter_components
from gpudcis.utils.geometry import Box, add_halo, get_slices

MAX_OUTLINE_RADIUS_CELLS = 4
HALO_CELLS = 2 * MAX_OUTLINE_RADIUS_CELLS + 8
MIN_OUTLINE_DENSITY = 0.09
MIN_CONTRAST = 2
MIN_DIAMETER_UM, MIN_DIAMETER_CELLS = 200, 9
MIN_SOLIDITY = 0.85
MAX_CLUTTER = 0.2
MIN_ARC_DEGREES = 100
MIN_ARC_CHORD_CELLS = 24
_TYPICAL_STAIN_WEIGHTS = np.array([0.2, 0.35])


def fit_grey_axis(tissue: CellGrid | None) -> np.ndarray:
    """Return float32 (1, 3) weights of the channel densities that give 0 for the stains in `tissue` and more for grey.

    Two stains span a plane, so in tissue the blue density is a linear function of red and green; grey deviates from it.
    """
    weights = _TYPICAL_STAIN_WEIGHTS
    if tissue:
        densities = tissue.mean_density[0].astype(float)
        red_green, ridge = densities[:, :2], 1e-4 * len(densities) * np.eye(2)
        weights = np.linalg.solve(red_green.T @ red_green + ridge, red_green.T @ densities[:, 2] + ridge @ weights)
    return (np.array([[*-weights, 1]]) / max(1 - weights.sum(), 0.25)).astype(np.float32)


def find_grey_lines(cells: CellGrid, grey_axis: np.ndarray) -> np.ndarray:
    """Return a mask of the cells on thin lines that darken all channels equally, unlike nuclei, folds and blood."""
    footprint = np.ones((2 * MAX_OUTLINE_RADIUS_CELLS + 1,) * 2, np.uint8)
    # Blood and pigment are off the stains' plane too, but absorb little red.
    planes = cv2.transform(cells.mean_density, grey_axis), cv2.extractChannel(cells.mean_density, 0)
    grey, red = (cv2.morphologyEx(plane, cv2.MORPH_TOPHAT, footprint) for plane in planes)
    # The threshold rises with the local response, which is high in dense nuclei.
    threshold = np.maximum(
        MIN_CONTRAST * cv2.blur(grey, (2 * HALO_CELLS - 4 * MAX_OUTLINE_RADIUS_CELLS + 1,) * 2), MIN_OUTLINE_DENSITY
    )
    return (
        (grey > threshold) & (red > np.maximum(0.4 * grey, MIN_OUTLINE_DENSITY)) & (grey > 0.4 * grey_axis.sum() * red)
    )


def find_bubbles(grey_lines: np.ndarray, section: np.ndarray, cell_um: float) -> np.ndarray:
    """Return a mask of the bubbles with their outlines, given masks of `find_grey_lines` and of tissue and fat."""
    bubbles = np.zeros(grey_lines.shape, np.uint8)
    long_lines = filter_components(grey_lines, min_area=6)
    # Dilation closes gaps in an outline, but also joins it to the tissue's own lines; so try both.
    for lines in (long_lines, dilate_mask(long_lines, 1)):
        contours, hierarchy = cv2.findContours(lines.view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_NONE)
        for contour, parent in zip(contours, hierarchy[0, :, 3].tolist() if contours else (), strict=True):
            if len(contour) < 2 * max(MIN_DIAMETER_UM / cell_um, MIN_DIAMETER_CELLS):
                continue
            outline = _fit_closed_outline(contour, cell_um) if parent >= 0 else _fit_arc(contour[:, 0])
            if outline is not None and _is_bubble(outline, contour, grey_lines, section):
                cv2.fillPoly(bubbles, [outline], (1,))
    inside = bubbles.view(bool)
    return dilate_mask(inside | (long_lines & dilate_mask(inside, 2 * MAX_OUTLINE_RADIUS_CELLS)), 1)


def _is_bubble(outline: np.ndarray, contour: np.ndarray, grey_lines: np.ndarray, section: np.ndarray) -> bool:
    """Return False if `outline`, along `contour`, is in a mesh of lines, as in cautery, or a section's inked edge."""
    left, top, width, height = cv2.boundingRect(outline)
    box = add_halo(Box(top, left, top + height, left + width), 10, grey_lines.shape)
    inside = cv2.fillPoly(np.zeros(box.shape, np.uint8), [outline], (1,), offset=(-box.left, -box.top)).view(bool)
    line = cv2.drawContours(np.zeros(box.shape, np.uint8), [contour], 0, (1,), offset=(-box.left, -box.top))
    nearby = dilate_mask(line.view(bool), 10)
    sides = nearby & ~dilate_mask(inside, 5), nearby & erode_mask(inside, 2) & ~erode_mask(inside, 7)
    (outer_lines, inner_lines), (outer_tissue, inner_tissue) = (
        [np.count_nonzero(mask[get_slices(box)] & side) / max(int(side.sum()), 1) for side in sides]
        for mask in (grey_lines, section)
    )
    return bool(max(outer_lines, inner_lines) <= MAX_CLUTTER and abs(inner_tissue - outer_tissue) < 0.5)


def _fit_closed_outline(hole: np.ndarray, cell_um: float) -> np.ndarray | None:
    """Return the convex hull of the contour `hole`, if it is wide and nearly convex."""
    hull = cv2.convexHull(hole)
    is_wide = min(cv2.minAreaRect(hull)[1]) >= max(MIN_DIAMETER_UM / cell_um, MIN_DIAMETER_CELLS) - 2
    return hull if is_wide and cv2.contourArea(hole) >= MIN_SOLIDITY * cv2.contourArea(hull) else None


def _fit_arc(points: np.ndarray) -> np.ndarray | None:
    """Return the vertices of a circle that most of `points` follow for `MIN_ARC_DEGREES`."""
    if max(cv2.boundingRect(points)[2:]) < MIN_ARC_CHORD_CELLS:
        return None
    # The contour of an arc runs along it twice, and encloses little of its hull.
    hull = cv2.convexHull(points)
    if len(points) > 2.5 * cv2.arcLength(hull, True) or cv2.contourArea(points) > 0.75 * cv2.contourArea(hull):
        return None
    origin = points.mean(axis=0)
    offsets, inliers = points - origin, np.ones(len(points), bool)
    design, squares = np.column_stack([2 * offsets, np.ones(len(points))]), (offsets**2).sum(axis=1)
    for _ in range(3):
        *centre, constant = np.linalg.lstsq(design[inliers], squares[inliers])[0]
        radius = np.sqrt(constant + np.square(centre).sum())
        errors = np.abs(np.hypot(*(offsets - centre).T) - radius)
        inliers = errors <= np.percentile(errors, 80)
    if errors[inliers].max() > min(2 + 0.02 * radius, 0.15 * radius):
        return None
    angles = np.degrees(np.arctan2(*(offsets[inliers] - centre).T))
    if 10 * len(np.unique(angles // 10)) - 10 < MIN_ARC_DEGREES:
        return None
    x, y = np.rint(origin + centre).astype(int).tolist()
    return np.array(cv2.ellipse2Poly((x, y), (max(round(radius) - 1, 1),) * 2, 0, 0, 360, 3))
