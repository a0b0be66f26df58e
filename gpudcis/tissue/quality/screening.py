"""Whole-slide screening on cells of 16 µm or more, for the artifacts and stain properties that exceed one block."""

from dataclasses import dataclass

import cv2
import numpy as np

from gpudcis.tissue.quality.bubbles import HALO_CELLS, find_bubbles, find_grey_lines, fit_grey_axis
from gpudcis.tissue.quality.cells import GRAIN_SCALE, CellGrid
from gpudcis.tissue.quality.hues import Palette, is_he_coloured
from gpudcis.tissue.quality.masks import close_mask, dilate_mask, filter_components, open_mask
from gpudcis.tissue.quality.pen import TileReader, confirm_pen, find_pen, find_pen_candidates, find_tissue_under_pen
from gpudcis.tissue.quality.staining import (
    MAX_PALENESS,
    TYPICAL_STRENGTH,
    compute_paleness,
    get_unsupported_stain_reason,
)
from gpudcis.utils.thread_pool import ThreadPool

RIM_UM = 200
"""The depth to which margin ink penetrates a section."""
MAX_LUMEN_UM2 = 1e6
CLEAR_DENSITY = 0.05


@dataclass(frozen=True)
class Screening:
    """The result of screening. The masks are boolean, on cells of `step` × `step` tissue-map pixels."""

    step: int
    cell_um: float
    white_point: np.ndarray
    palette: Palette
    unsupported_stain_reason: str | None
    paleness: float
    pen: np.ndarray
    debris: np.ndarray
    """The part of `pen` that is dust or a coverslip's edge."""
    bubbles: np.ndarray
    covered_tissue: np.ndarray
    """Tissue that is visible through pen or in a bubble."""
    foreign: np.ndarray
    """Pen, and any other dark colour that is not the slide's stain."""
    stained: np.ndarray
    blank: np.ndarray
    """Unread in the overview."""
    missing: np.ndarray
    """Unscanned holes in a section."""
    section: np.ndarray
    """Tissue and fat."""
    rim: np.ndarray
    """The exterior glass, dilated by `RIM_UM`."""

    @property
    def density_scale(self) -> float:
        """The factor by which densities are raised, so that a pale slide's faint tissue is not background.

        It is 1 for a `paleness` of 1, and approaches the factor that restores a stain of typical strength.
        """
        return min(self.paleness**2.5, TYPICAL_STRENGTH * self.paleness, MAX_PALENESS)


def screen_overview(
    cells: CellGrid, step: int, unscanned: np.ndarray, unread: np.ndarray, read_tile: TileReader, pool: ThreadPool
) -> Screening:
    """Screen `cells`, each `step` tissue-map pixels wide. `unscanned` and `unread` are masks of cells."""
    cell_um = cells.cell_um
    glass, visible, he_coloured, uniform, very_dense = cells.compute_masks(
        pool,
        lambda band: (
            (band.hues.density < 0.02) & (band.rgb[..., 1] < 255),
            band.hues.density > 0.015,
            is_he_coloured(band.hues),
            *find_pen_candidates(band),
        ),
        halo=1,
    )
    film, certain_pen = confirm_pen(cells, uniform, very_dense, read_tile)
    rough = cells.grain > int(0.5 * GRAIN_SCALE + 1.6 * _measure_noise(cells, glass & ~unscanned))
    # Opening removes lines, specks and the edges of flat artifacts.
    textured = open_mask(rough & visible, 45 / cell_um)
    candidates = textured & he_coloured & ~dilate_mask(film, 100 / cell_um)
    first_palette = Palette.from_tissue(cells.sample_cells(candidates).hues) if candidates.any() else Palette()
    exterior = _find_exterior_glass(cells, rough, unscanned, first_palette, pool)
    pen, debris = find_pen(cells, first_palette, film, certain_pen, exterior, pool)

    tissue = textured & he_coloured & ~pen
    sample = cells.sample_cells(tissue) if tissue.any() else None
    palette = Palette.from_tissue(sample.hues) if sample else Palette()
    paleness = compute_paleness(sample, cells.compute_area_mm2(tissue))
    grey_axis, has_pen = fit_grey_axis(sample), pen.any()
    foreign, dense, grey_lines, under_pen = cells.compute_masks(
        pool,
        lambda band: (
            (band.hues.density > 0.3) & (palette.is_unstained(band.hues, 1.2) | palette.is_too_blue(band.hues)),
            band.hues.density > 0.08 / paleness,
            find_grey_lines(band, grey_axis),
            find_tissue_under_pen(band) if has_pen else np.zeros(band.grain.shape, bool),
        ),
        halo=HALO_CELLS,
    )
    stained = he_coloured & dense & ~pen
    section = open_mask(close_mask(rough & he_coloured & visible & ~pen, 45 / cell_um), 60 / cell_um) & ~pen
    bubbles = find_bubbles(grey_lines, section, cell_um)
    return Screening(
        step=step,
        cell_um=cell_um,
        white_point=cells.white_point,
        palette=palette,
        unsupported_stain_reason=get_unsupported_stain_reason(cells, textured & ~pen, unscanned),
        paleness=paleness,
        pen=pen,
        debris=debris,
        bubbles=bubbles,
        covered_tissue=open_mask(under_pen & ~dilate_mask(~pen, 64 / cell_um), 32 / cell_um) | (bubbles & stained),
        foreign=pen | bubbles | foreign,
        stained=stained,
        blank=unread,
        missing=_find_missing_tissue(unscanned & ~unread, stained),
        section=section,
        rim=dilate_mask(exterior, RIM_UM / cell_um),
    )


def _measure_noise(cells: CellGrid, glass: np.ndarray) -> float:
    """Return the lower quartile of the grain of `glass`, or 0 if it covers too little of the slide."""
    grain = cells.grain[::3, ::3][glass[::3, ::3]]
    return float(np.percentile(grain, 25)) if len(grain) > min(0.02 * glass.size / 9, 200) else 0


def _find_exterior_glass(
    cells: CellGrid, rough: np.ndarray, unscanned: np.ndarray, palette: Palette, pool: ThreadPool
) -> np.ndarray:
    """Return the clear or evenly shaded glass that reaches the edge of the scan or exceeds `MAX_LUMEN_UM2`."""
    clear, grey = cells.compute_masks(
        pool,
        lambda band: (
            band.hues.density < min(CLEAR_DENSITY, palette.density / 4),
            (band.hues.density < 0.25) & (band.hues.magenta < 0.15),
        ),
    )
    scan_edge = dilate_mask(unscanned, 2)
    scan_edge[[0, -1]] = scan_edge[:, [0, -1]] = True
    # Opening removes the clefts in tissue.
    glass = open_mask((clear | (grey & ~rough)) & ~unscanned, 16 / cells.cell_um)
    return glass & filter_components(dilate_mask(glass, 1), min_area=MAX_LUMEN_UM2 / cells.cell_um**2, seeds=scan_edge)


def _find_missing_tissue(unscanned: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """Return the components of `unscanned` away from the image border whose edge is a quarter tissue or more."""
    if not unscanned.any():
        return unscanned
    count, labels = cv2.connectedComponents(dilate_mask(unscanned, 2).view(np.uint8))
    labels, border = np.asarray(labels, np.int32), dilate_mask(unscanned, 2) & ~dilate_mask(unscanned, 1)
    is_hole = 4 * np.bincount(labels[border & stained], minlength=count) > np.bincount(labels[border], minlength=count)
    is_hole[labels[[0, -1]]] = is_hole[labels[:, [0, -1]]] = False
    return is_hole.take(labels) & unscanned
