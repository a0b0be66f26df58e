"""The colour of a slide's glass, which is the white point for optical densities."""

import math

import cv2
import numpy as np

from gpudcis.tissue.quality.masks import dilate_mask

MIN_GLASS_FRACTION = 0.003
MIN_GLASS_INTENSITY = 80
MAX_GLASS_COLOUR_CAST = 75
"""The largest difference between two channels of glass, in grey levels. A flat area with more is pen."""
_SATURATED = 253
_MAX_SAMPLE_PIXELS = 400_000


def subsample_image(image: np.ndarray, max_pixels: float) -> np.ndarray:
    """Return every n-th row and column of uint8 `image`, for the least n that leaves about `max_pixels`."""
    step = math.ceil(math.sqrt(math.prod(image.shape[:2]) / max_pixels))
    return np.ascontiguousarray(image[::step].take(np.arange(0, image.shape[1], step), axis=1))


def is_glass_coloured(colour: np.ndarray) -> bool:
    """Return whether the RGB `colour` is bright and neutral enough to be glass."""
    return bool(colour.min() >= MIN_GLASS_INTENSITY and np.ptp(colour) <= MAX_GLASS_COLOUR_CAST)


def is_pale_tissue(colour: np.ndarray, white_point: np.ndarray) -> bool:
    """Return whether `colour` is `white_point` with a tint of H&E, which absorbs green about twice as much."""
    red, green, blue = white_point - colour
    return bool(green > max(0.9 * (red + blue), 0) + 1)


def _find_glass(rgb: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Return a mask of the brightest flat pixels of `rgb` within the mask `scanned`."""
    red, green, blue = cv2.split(rgb)
    min_channel = cv2.min(cv2.min(red, green), blue)
    flat = cv2.morphologyEx(min_channel, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) <= 6
    return scanned & flat & (min_channel >= _compute_percentile(min_channel, 0, scanned, 99) - 10)


def shows_much_glass(rgb: np.ndarray, scanned: np.ndarray) -> bool:
    """Return whether over 5% of the mask `scanned` is bright and flat in `rgb`."""
    return bool(np.count_nonzero(_find_glass(rgb, scanned)) > 0.05 * np.count_nonzero(scanned))


def estimate_glass_colour(rgb: np.ndarray, scanned: np.ndarray) -> np.ndarray | None:
    """Return the median colour of the glass within the mask `scanned`, or None if `rgb` shows too little of it."""
    max_pixels = _MAX_SAMPLE_PIXELS * scanned.size / max(int(np.count_nonzero(scanned)), 1)
    rgb, scanned = subsample_image(rgb, max_pixels), subsample_image(scanned, max_pixels)
    glass = _find_glass(rgb, scanned)
    if np.count_nonzero(glass) < max(MIN_GLASS_FRACTION * np.count_nonzero(scanned), 1):
        return None
    colour = np.array([_compute_percentile(rgb, channel, glass, 50) for channel in range(3)], float)
    if colour.min() >= _SATURATED:
        # Missing tiles are read as white, whatever the colour of the glass.
        unsaturated = scanned & ~dilate_mask(cv2.inRange(rgb, (_SATURATED,) * 3, (255,) * 3) > 0, 2)
        darker = estimate_glass_colour(rgb, unsaturated) if shows_much_glass(rgb, unsaturated) else None
        return colour if darker is None or is_pale_tissue(darker, colour) else darker
    return colour if is_glass_coloured(colour) else None


def estimate_white_without_glass(rgb: np.ndarray, scanned: np.ndarray) -> np.ndarray:
    """Return the colour of the brightest pixels within `scanned`, with green raised to remove the tint of tissue."""
    red, green, blue = (_compute_percentile(rgb, channel, scanned, 99.8) for channel in range(3))
    return np.maximum([red, max(green, (red + blue) / 2), blue], 120.0)


def _compute_percentile(image: np.ndarray, channel: int, mask: np.ndarray, percentile: float) -> int:
    cumulative = cv2.calcHist([image], [channel], mask.view(np.uint8), [256], (0, 256)).cumsum(dtype=float)
    return int(np.searchsorted(cumulative, percentile / 100 * cumulative[-1]))
