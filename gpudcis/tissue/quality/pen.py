"""Pen detection. Pen darkens every pixel under it, so its colour shows in the brightest pixels even over tissue."""

from collections.abc import Callable

import cv2
import numpy as np

from gpudcis.tissue.quality.cells import GRAIN_SCALE, CellGrid
from gpudcis.tissue.quality.hues import Hues, Palette, compute_densities, is_grey, is_he_coloured
from gpudcis.tissue.quality.masks import (
    compute_distance_to,
    dilate_mask,
    erode_mask,
    filter_components,
    label_components,
    open_mask,
    select_seeded_components,
)
from gpudcis.utils.thread_pool import ThreadPool

MIN_PEN_AREA_UM2 = 8000
FRINGE_UM = 32
MAX_EDGE_WIDTH_UM = 160
"""Pen is on the coverslip, above the focal plane, so its edges are blurred."""
MAX_HUE_RANGE = 0.1
"""Over 3 × 3 cells. Streaks change a pen's density but not its hue; tissue mixes two stains."""
MIN_DOT_RADIUS_UM = 80
MAX_PROBE_COUNT = 32

type TileReader = Callable[[float, float], np.ndarray]
"""Returns a small uint8 RGB tile at 1 µm/px, centred on (y, x) in µm, on the host."""


def find_pen_candidates(cells: CellGrid) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the cells that could be pen of any colour but eosin's: with a uniform hue, and very dense."""
    hues, min_density = cells.hues, cells.min_hues.density
    purple, pink = (hues.blue > 0.12) & (hues.magenta > 0.2), hues.magenta > 1.4
    dense = erode_mask((purple | pink | (np.abs(hues.blue) > 0.75) | (hues.magenta < -0.2)) & (min_density > 0.2), 1)
    if not (min_density > 0.2).any():
        return dense, dense
    blue, magenta = (
        cv2.morphologyEx(hue, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) for hue in (hues.blue, hues.magenta)
    )
    # Blood clots are red and dense too, but less so than red pen over tissue.
    very_dense = (purple & (min_density > 0.4)) | ((pink | (hues.blue < -0.6)) & (min_density > 0.8))
    return dense & (blue + magenta < MAX_HUE_RANGE), very_dense


def confirm_pen(
    cells: CellGrid, uniform: np.ndarray, very_dense: np.ndarray, read_tile: TileReader
) -> tuple[np.ndarray, np.ndarray]:
    """Return the components of `find_pen_candidates` that are a film of ink, and those that are certainly pen.

    In the overview, a lymph node can look like purple pen. At 1 µm/px it has pale gaps between its nuclei, so one tile
    is read from each of the `MAX_PROBE_COUNT` largest components.
    """
    cell_um = cells.cell_um
    candidates = dilate_mask(open_mask(uniform, 16 / cell_um), 1) | open_mask(very_dense, MIN_DOT_RADIUS_UM / cell_um)
    if not candidates.any():
        return candidates, candidates
    labels, stats = label_components(candidates)
    floors = np.zeros(len(stats))
    for label in np.argsort(-stats[:, cv2.CC_STAT_AREA])[: min(len(stats) - 1, MAX_PROBE_COUNT)]:
        left, top, width, height, _ = stats[label].tolist()
        depth = compute_distance_to(
            np.pad(labels[top : top + height, left : left + width] != label, 1, constant_values=True)
        )
        y, x = np.add(np.unravel_index(depth.argmax(), depth.shape), (top - 1, left - 1))
        densities = compute_densities(read_tile((y + 0.5) * cell_um, (x + 0.5) * cell_um), cells.white_point).mean(
            axis=2
        )
        floor, median = np.percentile(densities, (0.5, 50))
        floors[label] = floor if floor > 0.45 * median else 0
    return (floors > 0.15).take(labels), (floors > 0.4).take(labels) & dilate_mask(very_dense, 1)


def find_pen(
    cells: CellGrid, palette: Palette, film: np.ndarray, certain: np.ndarray, exterior: np.ndarray, pool: ThreadPool
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the solid artifacts, and a mask of those among them that are dust or a coverslip's edge.

    `film` and `certain` come from `confirm_pen`, and `exterior` is a mask of the glass around the sections.
    """
    cell_um = cells.cell_um
    dense, pen_coloured, red, foreign, grey, tinted = cells.compute_masks(
        pool, lambda band: _classify_colours(band, palette)
    )
    dense = open_mask(dense, 1)
    if not dense.any():
        return dense, dense
    # Blood and pigment have the `red` and `foreign` colours too, but are not flat, and lie in the tissue.
    red, foreign = red & dense, foreign & dense
    flat = erode_mask(cells.grain < 2 * GRAIN_SCALE, 1)
    on_glass = select_seeded_components(
        _select_large_components(foreign & flat, cell_um), dilate_mask(exterior, 80 / cell_um)
    )
    on_glass |= _select_on_glass(film, exterior, cell_um)
    pen = _select_large_components(pen_coloured | certain, cell_um)
    pen |= on_glass | _select_strokes(open_mask(red, 1), cell_um)
    if not pen.any():
        return pen, pen
    if (seeds := erode_mask(on_glass | certain, 1)).any():
        pen |= _extend_pen_over_tissue(cells, seeds, open_mask(foreign, 1))
    smooth_tint = tinted & (cells.grain < 1.5 * GRAIN_SCALE)
    debris = _select_narrow_components(pen, cell_um) & grey
    return _add_fringe(pen, smooth_tint, cell_um), _add_fringe(debris, smooth_tint, cell_um)


def find_tissue_under_pen(cells: CellGrid) -> np.ndarray:
    """Return a mask of the cells whose texture has the colour of H&E, and not that of the pen's own streaks."""
    if not (cells.min_hues.density > 0.2).any():
        return np.zeros(cells.grain.shape, bool)
    texture, pen = Hues.from_densities(cv2.blur(cells.mean_density - cells.min_density, (3, 3))), cells.min_hues
    differs = np.abs(texture.blue - pen.blue) + np.abs(texture.magenta - pen.magenta) > 0.35
    return differs & is_he_coloured(texture) & (texture.magenta > 0.25) & (texture.density > 0.06)


def _classify_colours(cells: CellGrid, palette: Palette) -> tuple[np.ndarray, ...]:
    hues = cells.min_hues
    dark = hues.density > max(0.6, 1.5 * palette.density)
    unstained = palette.is_unstained(hues) & palette.is_unstained(cells.hues, 2)
    green_or_black = unstained & (hues.blue > -0.25) & (dark | ((hues.magenta < -0.3) & (hues.density > 0.3)))
    blue = (hues.blue > max(0.75, palette.blue + 0.65)) & (hues.magenta < 0.6)
    blue &= cells.min_density[..., 0] > max(0.9, 2 * palette.density)
    red = palette.is_too_red(hues) & (hues.density > 0.45)
    foreign = palette.is_too_blue(hues) | red | (unstained & (hues.density > 0.4))
    return hues.density > 0.2, green_or_black | blue, red, foreign, is_grey(hues), cells.hues.density > 0.04


def _add_fringe(mask: np.ndarray, smooth_tint: np.ndarray, cell_um: float) -> np.ndarray:
    fading = dilate_mask(mask, MAX_EDGE_WIDTH_UM / cell_um) & smooth_tint
    mask = dilate_mask(mask, FRINGE_UM / cell_um)
    return select_seeded_components(mask | fading, mask)


def _select_on_glass(mask: np.ndarray, exterior: np.ndarray, cell_um: float) -> np.ndarray:
    """Return the components with at least a third of their border beside `exterior`."""
    if not mask.any():
        return mask
    labels, stats = label_components(mask)
    border, beside_glass = mask & ~erode_mask(mask, 1), dilate_mask(exterior, MAX_EDGE_WIDTH_UM / cell_um)
    lengths, on_glass = (np.bincount(labels[cells], minlength=len(stats)) for cells in (border, border & beside_glass))
    return (3 * on_glass > lengths).take(labels)


def _select_narrow_components(mask: np.ndarray, cell_um: float) -> np.ndarray:
    """Return the components that fit in a strip narrower than a pen's tip."""
    outlines, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    narrow = [outline for outline in outlines if min(cv2.minAreaRect(outline)[1]) * cell_um < 100]
    return cv2.drawContours(np.zeros(mask.shape, np.uint8), narrow, -1, 1, cv2.FILLED).view(bool)


def _select_large_components(mask: np.ndarray, cell_um: float) -> np.ndarray:
    return filter_components(open_mask(mask, 16 / cell_um), min_area=MIN_PEN_AREA_UM2 / cell_um**2)


def _select_strokes(mask: np.ndarray, cell_um: float) -> np.ndarray:
    """Return the components that are at least as wide as a pen's tip and five times as long."""
    mask = filter_components(mask, min_area=5 * (100 / cell_um) ** 2)
    if not mask.any():
        return mask
    labels, stats = label_components(mask)
    widths = np.zeros(len(stats), np.float32)
    np.maximum.at(widths, labels[mask], 2 * compute_distance_to(~mask)[mask])
    return ((widths * cell_um >= 100) & (stats[:, cv2.CC_STAT_AREA] > 5 * widths**2)).take(labels)


def _extend_pen_over_tissue(cells: CellGrid, seeds: np.ndarray, foreign: np.ndarray) -> np.ndarray:
    """Extend each colour of pen in `seeds` as far as every channel is nearly as dense as that pen."""
    extended, sample = np.zeros_like(seeds), cells.sample_cells(seeds)
    hues, grey = sample.min_hues, is_grey(sample.min_hues)
    for colour in (
        grey,
        (hues.blue > 0.12) & ~grey & (hues.magenta > -0.3),
        ~grey & (hues.magenta <= -0.3),
        hues.blue < -0.25,
    ):
        if (pen := colour & (hues.density > 0.25)).any():
            brightest = cells.white_point * np.exp(0.05 - 0.75 * np.median(sample.min_density[pen], axis=0))
            covered = open_mask(cv2.inRange(cells.max_rgb, np.zeros(3), brightest) > 0, 16 / cells.cell_um)
            extended |= select_seeded_components(covered, dilate_mask(seeds, 2) | foreign)
    return extended
