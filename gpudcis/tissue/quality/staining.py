"""Whether a slide is H&E, and how pale it is."""

import cv2
import numpy as np

from gpudcis.tissue.quality.cells import CellGrid
from gpudcis.tissue.quality.hues import Hues, is_grey

MIN_STAIN_CHECK_MM2 = 0.04
MAX_PALENESS = 4
"""Scaling the densities by more than this would turn the noise of the glass into tissue."""
REFERENCE_DENSITIES = 0.17, 0.3
"""The median and 95th percentile density of the palest tissue that needs no scaling."""
TYPICAL_STRENGTH = 1.4
"""The density of typical tissue, relative to `REFERENCE_DENSITIES`."""


def get_unsupported_stain_reason(cells: CellGrid, section: np.ndarray, unscanned: np.ndarray) -> str | None:
    """Return why the slide is not H&E, or None. `section` is a mask of its textured cells without pen."""
    if _is_dark_field(cells.rgb, unscanned):
        return "its background is dark, as in fluorescence"
    if cells.compute_area_mm2(section) < MIN_STAIN_CHECK_MM2:
        return None
    sample, white_point = cells.sample_cells(section), cells.white_point
    hues = sample.hues
    if _compute_weighted_fraction(hues, is_grey(hues)) > 0.8:
        return "it has no colour"
    brown = _compute_weighted_fraction(hues, (hues.blue < -0.3) & (hues.magenta < 0.25))
    eosin = _compute_weighted_fraction(hues, _compute_eosin_index(hues) > 0.55)
    if brown > 0.02 and brown > eosin:
        return "it is brown where H&E is pink, as in a DAB immunostain"
    if _compute_weighted_fraction(hues, hues.magenta > 0.08) < 0.3:
        return "its colours are not those of haematoxylin and eosin"
    # What was taken for glass may be a pink fluid, against which no eosin would show.
    against_grey = Hues.from_densities(sample.mean_density + np.log(white_point.max() / white_point).astype(np.float32))
    if max(np.percentile(_compute_eosin_index(variant), 95) for variant in (hues, against_grey)) < 0.05:
        return "it has no eosin, as in the counterstain of an immunostain"
    return None


def _compute_eosin_index(hues: Hues) -> np.ndarray:
    """About 0 for haematoxylin, and over 1 for pure eosin."""
    return hues.magenta - 0.6 * hues.blue


def _is_dark_field(rgb: np.ndarray, unscanned: np.ndarray) -> bool:
    step = 1 + max(unscanned.shape) // 100
    red, green, blue = cv2.split(np.ascontiguousarray(rgb[::step, ::step]))
    min_channel = np.minimum(np.minimum(red, green), blue)
    scanned = (min_channel < 250) & ~unscanned[::step, ::step]
    if scanned.mean() <= 0.3 * (1 - unscanned[::step, ::step].mean()):
        return False
    brightness = (red[scanned].astype(np.int16) + green[scanned] + blue[scanned]) / 3
    return bool(np.median(brightness) < 55 and (min_channel[scanned] > 120).mean() < 0.03)


def _compute_weighted_fraction(hues: Hues, mask: np.ndarray) -> float:
    """Weights are densities, since faint cells have noisy hues; they are capped so that ink cannot dominate."""
    weights = np.minimum(hues.density, 0.4)
    return float(weights[mask].sum() / weights.sum())


def compute_paleness(tissue: CellGrid | None, area_mm2: float) -> float:
    """Return the factor, at least 1, by which `tissue`, a sample of `area_mm2`, is paler than `REFERENCE_DENSITIES`."""
    if tissue is None or area_mm2 < MIN_STAIN_CHECK_MM2 / 4:
        return 1.0
    density = tissue.hues.density
    strong = np.percentile(density, 95)
    median = np.median(density[density > strong / 5])
    return max(float(min(np.divide(REFERENCE_DENSITIES, (median, strong)))), 1.0)
