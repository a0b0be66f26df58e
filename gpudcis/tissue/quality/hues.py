"""Colour tests that separate H&E from ink, dust and DAB. Haematoxylin and eosin both absorb green light most."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

_AXES = np.array([[1 / 3, 1 / 3, 1 / 3], [-0.5, 1, -0.5], [1, 0, -1]], np.float32)
MIN_INK_BLUE = 0.9
_DARK_NOISE = 4
"""Grey levels added before the logarithm, so that near-black pixels have no hue."""


class Hues(NamedTuple):
    """float32 images: the mean optical density, and two hues that are divided by it and so independent of fading."""

    density: np.ndarray
    magenta: np.ndarray
    """Green density minus the mean of red and blue: 0.3 to 1.5 in H&E, 0 in grey and brown, negative in green."""
    blue: np.ndarray
    """Red density minus blue density: about 0.4 in nuclei, -0.5 in eosin and -1 in blood."""

    @classmethod
    def from_densities(cls, densities: np.ndarray) -> Self:
        """Convert float32 (height, width, 3) optical densities."""
        density, magenta, blue = cv2.split(cv2.transform(densities, _AXES))
        scale = np.maximum(density, np.float32(0.01))
        return cls(density, magenta / scale, blue / scale)


def compute_densities(rgb: np.ndarray, white_point: np.ndarray) -> np.ndarray:
    """Return the float32 optical density of each channel of uint8 `rgb`, relative to `white_point`."""
    table = np.log((white_point + _DARK_NOISE) / (np.arange(256)[:, None] + _DARK_NOISE))
    return cv2.LUT(rgb, np.maximum(table, 0).astype(np.float32)[None])


@dataclass(frozen=True)
class Palette:
    """The median hues of a slide's tissue. Other colours are tested relative to these, since stains vary widely."""

    magenta: float = 0.8
    blue: float = -0.2
    density: float = 0.3

    @classmethod
    def from_tissue(cls, hues: Hues) -> Self:
        """Return the medians of `hues`, a sample of tissue."""
        return cls(*(float(np.median(plane)) for plane in (hues.magenta, hues.blue, hues.density)))

    def find_suspect_pixels(
        self, densities: np.ndarray, min_density: float, tolerance: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return masks of the pixels denser than `min_density`, and of a superset of those that are not the stain's.

        The superset covers `is_unstained` with `tolerance`, and `is_too_blue`. It is much faster to compute than hues.
        """
        density, magenta, blue = _AXES
        axes = np.array(
            [density, magenta - self._get_magenta_limit(tolerance) * density, blue - MIN_INK_BLUE * density]
        )
        densities, magenta_excess, blue_excess = cv2.split(cv2.transform(densities, axes))
        visible = densities > min_density
        return visible, visible & ((magenta_excess < 0) | (blue_excess > 0))

    def _get_magenta_limit(self, tolerance: float) -> float:
        return tolerance * min(0.3 * self.magenta, 0.25)

    def is_unstained(self, hues: Hues, tolerance: float = 1) -> np.ndarray:
        """Return a mask of grey, brown, green, yellow and orange. `tolerance` scales the limit on `magenta`."""
        return hues.magenta + 0.4 * np.maximum(hues.blue, 0) < self._get_magenta_limit(tolerance)

    def is_too_blue(self, hues: Hues) -> np.ndarray:
        """Return a mask of colours that are bluer than haematoxylin."""
        return (hues.blue > max(MIN_INK_BLUE, self.blue + 0.8)) & (hues.magenta < 0.6)

    def is_too_red(self, hues: Hues) -> np.ndarray:
        """Return a mask of colours that are redder than eosin: red ink, but also blood."""
        return hues.blue < min(-0.75, self.blue - 0.3)


def is_he_coloured(hues: Hues) -> np.ndarray:
    """Return a mask of the colours that H&E from any laboratory can have."""
    return (hues.magenta > 0.1) & (np.abs(hues.blue) < 1.05)


def is_grey(hues: Hues) -> np.ndarray:
    """Return a mask of neutral colours."""
    return (np.abs(hues.magenta) < 0.15) & (np.abs(hues.blue) < 0.25)
