"""The constant colour that fills the unscanned parts of a slide, which is neither glass, tissue nor ink."""

import math
from typing import NamedTuple

import cv2
import numpy as np

from gpudcis.kernels.device import Array
from gpudcis.slides.slide import Slide
from gpudcis.tissue.quality.glass import (
    estimate_glass_colour,
    estimate_white_without_glass,
    is_glass_coloured,
    is_pale_tissue,
    shows_much_glass,
    subsample_image,
)
from gpudcis.tissue.quality.masks import dilate_mask, erode_mask, label_components, open_mask, upsample_window
from gpudcis.utils.geometry import Box, add_halo, get_cell_box, get_slices

TOLERANCE = 2
"""In grey levels, for JPEG's rounding."""
RINGING_TOLERANCE, RINGING_RADIUS_PX = 8, 12
MAX_BLACK = 12
MIN_BORDER_FRACTION = 0.03
MIN_AREA_FRACTION = 0.002
MIN_STRAIGHT_FRACTION, MIN_HOLE_STRAIGHT_FRACTION = 0.6, 0.85
MAX_COLOUR_COUNT = 3
_WORKING_PIXELS = 160_000


class Fill(NamedTuple):
    """The (n, 3) RGB `colours` of the unscanned area, and its `mask` at the overview's resolution."""

    colours: np.ndarray
    mask: np.ndarray


def find_fill(rgb: np.ndarray) -> Fill | None:
    """Return the unscanned area of the overview `rgb`, or None if it has none or it has the colour of the glass.

    A constant colour is fill if it ends at straight lines, or at glass of another colour. Glass can
    be constant too, but ends at the irregular edge of the tissue.
    """
    mask, colours = np.zeros(rgb.shape[:2], bool), []
    candidates = _find_candidate_colours(rgb)
    for colour, border_fraction in candidates:
        matches = _match_colour(rgb, colour, TOLERANCE)
        rows, columns = _select_working_grid(matches | mask)
        small, known = (image.take(rows, axis=0).take(columns, axis=1) for image in (rgb, mask))
        if len(candidates) > 1 and _matches_remaining_glass(small, colour, [other for other, _ in candidates]):
            continue
        area = _find_area(small, colour, border_fraction, dilate_mask(known, 1))
        if area is not None:
            y, x = (
                np.searchsorted(kept, range(size), "right") - 1
                for kept, size in zip((rows, columns), mask.shape, strict=True)
            )
            mask |= _add_ringing(rgb, colour, matches & dilate_mask(area, 1).take(x, axis=1).take(y, axis=0))
            colours.append(colour)
    return Fill(np.array(colours), mask) if colours else None


class FilledSlide:
    """A `Slide` that reads `source` with `white_point` in place of `fill`, whose mask is at `mask_mpp` µm/px."""

    def __init__(self, source: Slide, fill: Fill, mask_mpp: float, white_point: np.ndarray) -> None:
        self.path, self.info, self.device = source.path, source.info, source.device
        self._source, self._fill, self._mask_mpp, self._white_point = source, fill, mask_mpp, white_point

    @property
    def unread_boxes(self) -> list[tuple[int, int, int, int]]:
        return self._source.unread_boxes

    @property
    def extent_um(self) -> tuple[float, float]:
        return self._source.extent_um

    def get_shape(self, mpp: float) -> tuple[int, int]:
        return self._source.get_shape(mpp)

    def read_region(self, mpp: float, y: int, x: int, height: int, width: int) -> Array:
        rgb = self._source.read_region(mpp, y, x, height, width)
        step = max(round(self._mask_mpp / mpp), 1)
        window = Box(y, x, y + height, x + width)
        cells = add_halo(get_cell_box(window, step), 2, self._fill.mask.shape)
        mask = self._fill.mask[get_slices(cells)]
        if not mask.any():
            return rgb
        rgb, mask = np.array(self.device.to_host(rgb)), np.ascontiguousarray(mask)
        slices = window.get_slices_within(Box(*(step * edge for edge in cells)))
        inside, nearby = (upsample_window(cell_mask, step, *slices) for cell_mask in (mask, dilate_mask(mask, 2)))
        # The exact edge is found at this resolution. Dilation covers the pixels that mix fill with tissue.
        matches = np.any([_match_colour(rgb, colour, RINGING_TOLERANCE) for colour in self._fill.colours], axis=0)
        replace_pixels(rgb, inside | dilate_mask(open_mask(matches, 1) & nearby, 1), self._white_point)
        return self.device.xp.asarray(rgb)


def replace_pixels(rgb: np.ndarray, mask: np.ndarray, colour: np.ndarray) -> None:
    """Set the pixels of `mask` to `colour`, in place."""
    cv2.copyTo(np.tile(np.rint(colour).astype(np.uint8), (len(rgb), rgb.shape[1], 1)), mask.view(np.uint8), rgb)


def _find_candidate_colours(rgb: np.ndarray) -> list[tuple[np.ndarray, float]]:
    """Return the frequent colours of the image border, then of constant areas, each with its border fraction."""
    border = np.concatenate([rgb[0], rgb[-1], rgb[:, 0], rgb[:, -1]]).astype(np.int32)
    colours = _find_modes(border, MIN_BORDER_FRACTION * len(border))
    small = subsample_image(rgb, _WORKING_PIXELS / 4)
    interior = (
        cv2.inRange(cv2.morphologyEx(small, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)), (0, 0, 0), (0, 0, 0)) > 0
    )
    for colour in colours:
        interior &= ~_match_colour(small, colour, 2 * TOLERANCE)
    colours += _find_modes(small[interior].astype(np.int32), MIN_AREA_FRACTION * interior.size)
    return [(colour, (np.abs(border - colour).max(axis=1) <= TOLERANCE).mean()) for colour in colours]


def _find_modes(pixels: np.ndarray, min_count: float) -> list[np.ndarray]:
    """Return the most frequent colours of the (n, 3) `pixels`, each of which `min_count` of them match."""
    colours: list[np.ndarray] = []
    while len(pixels) >= min_count and len(colours) < MAX_COLOUR_COUNT:
        packed = np.unique_counts(pixels @ [1 << 16, 1 << 8, 1])
        colour = packed.values[packed.counts.argmax()] >> np.array([16, 8, 0]) & 255
        matches = np.abs(pixels - colour).max(axis=1) <= TOLERANCE
        if matches.sum() < min_count:
            break
        colours.append(colour)
        pixels = pixels[~matches]
    return colours


def _select_working_grid(constant: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return about `_WORKING_PIXELS` rows × columns, without long runs of all-`constant` ones, as in a sparse scan."""
    kept = []
    for axis in (1, 0):
        varies = ~constant.all(axis=axis)
        varies[[0, -1]] = True
        kept.append(np.flatnonzero(dilate_mask(varies[None], 2 * RINGING_RADIUS_PX)))
    step = math.ceil(math.sqrt(len(kept[0]) * len(kept[1]) / _WORKING_PIXELS))
    return kept[0][::step], kept[1][::step]


def _matches_remaining_glass(rgb: np.ndarray, colour: np.ndarray, constant_colours: list[np.ndarray]) -> bool:
    """Return whether `colour` is that of the glass outside the areas of `constant_colours`, such as in fat."""
    areas = [_add_ringing(rgb, other, open_mask(_match_colour(rgb, other, TOLERANCE), 2)) for other in constant_colours]
    constant = np.any(areas, axis=0)
    glass_colour = estimate_glass_colour(rgb, ~dilate_mask(constant, 2))
    return glass_colour is not None and np.abs(glass_colour - colour).max() <= 3 * TOLERANCE


def _find_area(rgb: np.ndarray, colour: np.ndarray, border_fraction: float, known: np.ndarray) -> np.ndarray | None:
    """Return the mask of the fill of `colour`, or None if `colour` is not fill. `known` masks other colours' fill."""
    area = open_mask(_match_colour(rgb, colour, TOLERANCE), 1)
    if not area.any() or (area | known).all():
        return None
    edge = area & ~erode_mask(area | known, 1)
    lines = [cv2.morphologyEx(edge.view(np.uint8), cv2.MORPH_OPEN, np.ones(s, np.uint8)) for s in ((1, 7), (7, 1))]
    labels, stats = label_components(area)
    straight = np.logical_or(*lines)
    lengths, straight_lengths = (np.bincount(labels[mask], minlength=len(stats)) for mask in (edge, straight))
    # Away from the border, only rectangular holes are fill: lumens and fat can have the same colour.
    selected = (straight_lengths > MIN_HOLE_STRAIGHT_FRACTION * lengths) & (lengths >= 24)
    selected[labels[[0, -1]]] = selected[labels[:, [0, -1]]] = True
    selected[0] = False
    area = selected.take(labels)
    is_straight = straight_lengths[selected].sum() > MIN_STRAIGHT_FRACTION * lengths[selected].sum()
    scanned = ~(dilate_mask(_add_ringing(rgb, colour, area), 1) | known)
    ring = rgb[dilate_mask(~scanned & ~known, 2) & scanned]
    if not len(ring):
        return area if is_straight and not is_glass_coloured(colour) else None
    if colour.max() <= MAX_BLACK:  # The background of a fluorescence scan borders on dark pixels.
        return area if is_straight or (border_fraction > 0.25 and ring.mean() > 110) else None
    if not is_glass_coloured(colour):  # An opaque pen stroke reaches the border only with its ends.
        return area if border_fraction > (0.1 if is_straight else 0.75) else None
    glass_colour = estimate_glass_colour(rgb, scanned)
    if glass_colour is None:
        # `colour` is the better white point if the scan's brightest pixels agree with it, or are too dark to be gaps.
        excess = (colour - estimate_white_without_glass(rgb, scanned)).mean()
        return area if is_straight and (excess < -2 * TOLERANCE or 12 < excess < 55) else None
    if np.abs(glass_colour - colour).max() <= (2 * TOLERANCE if border_fraction > 0.1 else RINGING_TOLERANCE):
        return None
    if is_pale_tissue(glass_colour, colour):
        return None
    ends_at_glass = (np.abs(ring - glass_colour).max(axis=1) <= 2 * TOLERANCE).mean() > 0.25
    if is_straight or (ends_at_glass and border_fraction > 0.75):
        return area
    is_brighter = (colour - glass_colour).min() > RINGING_TOLERANCE and np.ptp(colour - glass_colour) < 12
    return (
        area if is_brighter and border_fraction > 0.25 and (ends_at_glass or shows_much_glass(rgb, scanned)) else None
    )


def _match_colour(rgb: np.ndarray, colour: np.ndarray, tolerance: float) -> np.ndarray:
    return cv2.inRange(rgb, colour - float(tolerance), colour + float(tolerance)) > 0


def _add_ringing(rgb: np.ndarray, colour: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Add the pixels near `mask` that differ from `colour` only by JPEG's ringing at the edge of the fill."""
    return mask | (dilate_mask(mask, RINGING_RADIUS_PX) & _match_colour(rgb, colour, RINGING_TOLERANCE))
