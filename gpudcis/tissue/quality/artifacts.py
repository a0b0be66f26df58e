"""Pen, margin ink, bubbles, dust and scratches in one block, at the resolution of the tissue map."""

from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.tissue.quality.hues import Hues, compute_densities, is_grey
from gpudcis.tissue.quality.masks import (
    close_mask,
    dilate_mask,
    open_mask,
    select_seeded_components,
    upsample_window,
)
from gpudcis.tissue.quality.screening import Screening
from gpudcis.tissue.tissue_map import TissueClass
from gpudcis.utils.geometry import Box, get_cell_box, get_slices

SHADE = len(TissueClass)
"""Glass that is darker than the rest, as in the corners of a vignetted image."""
ARTIFACT_HALO_PX = 32
MIN_VISIBLE_DENSITY = 0.06
_MIN_CLUSTER_PIXELS = 7
_MIXED_TOLERANCE = 1.7
_SQUARE_3X3 = np.ones((3, 3), np.uint8)
_SCRATCH_FOOTPRINT = np.ones((25, 25), np.uint8)


class _ColourMasks(NamedTuple):
    """Masks of the pixels that differ from both the glass and the stain."""

    unstained: np.ndarray
    faint: np.ndarray
    """Pale and neutral enough to be shaded glass."""
    dark: np.ndarray
    black: np.ndarray
    green_or_blue: np.ndarray
    orange: np.ndarray
    mixed: np.ndarray
    """Possibly ink over stain."""


def find_artifacts(rgb: np.ndarray, box: Box, screening: Screening) -> np.ndarray:
    """Return a uint8 map of `TissueClass.INK`, `TissueClass.DEBRIS`, `SHADE` or 0 for `rgb`, which covers `box`.

    Black and brown are debris here; `add_margin_ink` relabels them where they follow a section's edge.
    """

    def crop_to_box(cells: np.ndarray) -> np.ndarray:
        return upsample_window(cells, screening.step, *get_slices(box))

    def overlaps_box(cells: np.ndarray) -> bool:
        return bool(cells[get_slices(get_cell_box(box, screening.step))].any())

    artifacts = np.zeros(box.shape, np.uint8)
    smoothed = cv2.GaussianBlur(rgb, (3, 3), 0)
    visible, colours = _compute_colour_masks(smoothed, screening)
    if colours:
        rim, on_glass = crop_to_box(screening.rim), visible & ~crop_to_box(screening.section)
        shade, scratches = _find_shade_and_scratches(smoothed, colours.unstained & on_glass, screening.white_point[1])
        shade &= colours.faint
        artifacts[shade] = SHADE
        artifacts[scratches & on_glass] = TissueClass.DEBRIS
        # Inside a section brown and orange are pigment, and only what is black is dust.
        coloured = colours.green_or_blue | (rim & colours.orange)
        seeds = _remove_isolated_pixels(coloured | (rim & colours.dark & ~shade) | open_mask(colours.black, 1))
        if seeds.any():
            spread = select_seeded_components((coloured | colours.mixed) & dilate_mask(seeds, 4), seeds)
            solid = dilate_mask(close_mask(spread, 2), 1) & visible
            artifacts[solid] = TissueClass.DEBRIS
            artifacts[solid & dilate_mask(seeds & coloured, 6)] = TissueClass.INK
    if overlaps_box(screening.bubbles):
        artifacts[crop_to_box(screening.bubbles) & dilate_mask(visible, 1)] = TissueClass.DEBRIS
    if overlaps_box(screening.pen):
        pen = crop_to_box(screening.pen) & dilate_mask(visible, 1)
        artifacts[pen] = TissueClass.INK
        artifacts[pen & crop_to_box(screening.debris)] = TissueClass.DEBRIS
    return artifacts


def _compute_colour_masks(rgb: np.ndarray, screening: Screening) -> tuple[np.ndarray, _ColourMasks | None]:
    """Return a mask of the pixels that differ from the glass, and their colours, or None if all are the stain's."""
    palette, densities = screening.palette, compute_densities(rgb, screening.white_point)
    visible, suspect = palette.find_suspect_pixels(
        densities, MIN_VISIBLE_DENSITY / screening.paleness, _MIXED_TOLERANCE
    )
    indices = np.flatnonzero(suspect)
    if len(indices) < _MIN_CLUSTER_PIXELS:
        return visible, None
    hues = Hues.from_densities(densities.reshape(-1, 3).take(indices, axis=0)[None])
    unstained, strong = palette.is_unstained(hues, 1.2), hues.density > 0.3
    values = _ColourMasks(
        unstained=unstained,
        faint=(hues.density < 0.5) & (hues.magenta > -0.25),
        dark=unstained & (hues.density > 0.2),
        black=unstained & is_grey(hues) & (hues.density > max(1.0, 2.5 * palette.density)),
        green_or_blue=(strong & (hues.magenta < -0.25)) | (palette.is_too_blue(hues) & (hues.density > 0.4)),
        orange=unstained & strong & (hues.blue < -1.3),
        mixed=palette.is_unstained(hues, _MIXED_TOLERANCE),
    )
    masks = np.zeros((len(values), visible.size), bool)
    masks[:, indices] = np.concatenate(values)
    return visible, _ColourMasks(*masks.reshape(-1, *visible.shape))


def _find_shade_and_scratches(rgb: np.ndarray, candidates: np.ndarray, white: float) -> tuple[np.ndarray, np.ndarray]:
    """Split `candidates` into wide, even areas and thin lines."""
    if not candidates.any():
        return candidates, candidates
    green = cv2.extractChannel(rgb, 1)
    thin = cv2.morphologyEx(green, cv2.MORPH_BLACKHAT, _SCRATCH_FOOTPRINT) > 0.05 * white
    even = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, _SQUARE_3X3) < 12
    return candidates & even & ~thin, dilate_mask(_remove_isolated_pixels(candidates & thin), 1)


def _remove_isolated_pixels(mask: np.ndarray) -> np.ndarray:
    """Remove specks such as one nucleus of an unusual colour."""
    return mask & (cv2.boxFilter(mask.view(np.uint8), -1, (5, 5), normalize=False) >= _MIN_CLUSTER_PIXELS)


def overlay_artifacts(class_map: np.ndarray, artifacts: np.ndarray) -> np.ndarray:
    """Return `class_map` with the ink and debris of `artifacts`, and with its shade as glass."""
    return np.where(artifacts > 0, artifacts * (artifacts != SHADE), class_map)


def get_exclusion_mask(artifacts: np.ndarray) -> np.ndarray:
    """Return a mask of the ink and debris in `artifacts`."""
    return (artifacts > 0) & (artifacts != SHADE)
