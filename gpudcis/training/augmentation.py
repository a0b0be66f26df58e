"""Data augmentation: a slide with simulated variation in stain, optics, compression, scale and rotation."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from gpudcis.kernels.device import Array
from gpudcis.slides.slide import Slide

# Ruifrok and Johnston's optical densities of haematoxylin and eosin, and a third vector orthogonal to both.
_STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [-0.33, -0.08, 0.94]])


@dataclass(frozen=True)
class Augmentation:
    """A rotation by `quarter_turns` counterclockwise, a magnification by `scale` and a colour transform."""

    name: str
    """Identifies the augmentation in the feature cache key."""
    quarter_turns: int = 0
    scale: float = 1.0
    transform_colors: Callable[[np.ndarray, float], np.ndarray] | None = None
    """Maps a uint8 RGB host array and its pixel size in µm to a uint8 RGB array of the same shape."""


IDENTITY = Augmentation("unchanged")


def sample_augmentation(seed: int) -> Augmentation:
    """Return a random augmentation that depends only on `seed`."""
    rng = np.random.default_rng(seed)
    stain_matrix = _STAIN_MATRIX + rng.normal(0, 0.08, (3, 3))
    stain_gains = np.exp(rng.uniform(-0.3, 0.3) + rng.uniform(-0.45, 0.45, 3))
    mixing_matrix = (np.linalg.inv(_STAIN_MATRIX) @ (stain_gains[:, None] * stain_matrix)).T.astype(np.float32)
    # The exponent simulates stray light and scanner tone curves, which change the relative density of dark nuclei.
    density_table = (-np.log((np.arange(256) + 1) / 256)) ** math.exp(rng.uniform(-0.3, 0.3))
    sigma_um, sharpening = rng.uniform(0.2, 0.85), rng.uniform(0.3, 1.2)
    filter_name = rng.choice(["blur", "blur", "sharpen", "none"])
    jpeg_quality = int(rng.integers(50, 96))

    def transform_colors(rgb: np.ndarray, mpp: float) -> np.ndarray:
        transmittance = cv2.exp(cv2.transform(cv2.LUT(rgb, density_table.astype(np.float32)), -mixing_matrix))
        rgb = cv2.convertScaleAbs(transmittance, alpha=255)
        if filter_name != "none":
            blurred = cv2.GaussianBlur(rgb, (0, 0), sigma_um / mpp)
            rgb = blurred if filter_name == "blur" else cv2.addWeighted(rgb, 1 + sharpening, blurred, -sharpening, 0)
        if mpp > 1.5:
            return rgb
        quality = jpeg_quality if mpp < 0.7 else (jpeg_quality + 200) // 3
        _, encoded = cv2.imencode(".jpg", rgb, [cv2.IMWRITE_JPEG_QUALITY, quality])
        return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_COLOR))

    return Augmentation(
        f"augmentation {seed}", int(rng.integers(4)), math.exp(rng.uniform(-0.2, 0.2)), transform_colors
    )


class AugmentedSlide:
    """Implements `Slide` for `slide` after `augmentation`. Lengths are in µm of the augmented tissue.

    A rotated or scaled slide is cropped to whole pixels of size `map_mpp`, so that all scales share an origin. Any
    other keeps its extent, so that it has the regions and features that inference gives.
    """

    def __init__(self, slide: Slide, augmentation: Augmentation, map_mpp: float) -> None:
        self.path, self.info, self.device = slide.path, slide.info, slide.device
        self._slide, self._augmentation = slide, augmentation
        self._unrotated_shape_um = [
            max(side - 1, 1) * map_mpp for side in slide.get_shape(map_mpp / augmentation.scale)
        ]
        if augmentation.scale == 1 and not augmentation.quarter_turns:
            self._unrotated_shape_um = list(slide.extent_um[::-1])

    @property
    def unread_boxes(self) -> list[tuple[int, int, int, int]]:
        """Always empty: training checks the source slide for unread tiles."""
        return []

    @property
    def is_upright(self) -> bool:
        return not self._augmentation.quarter_turns

    @property
    def extent_um(self) -> tuple[float, float]:
        height, width = self._unrotated_shape_um
        return (height, width) if self._augmentation.quarter_turns % 2 else (width, height)

    def get_shape(self, mpp: float) -> tuple[int, int]:
        width, height = (math.ceil(round(side / mpp, 6)) for side in self.extent_um)
        return height, width

    def read_region(self, mpp: float, y: int, x: int, height: int, width: int) -> Array:
        augmentation, xp = self._augmentation, self.device.xp
        row_count, column_count = self.get_shape(mpp)
        for _ in range(augmentation.quarter_turns):
            y, x, height, width = x, row_count - y - height, width, height
            row_count, column_count = column_count, row_count
        rgb = self._slide.read_region(mpp / augmentation.scale, y, x, height, width)
        if augmentation.transform_colors:
            rgb = xp.asarray(augmentation.transform_colors(self.device.to_host(rgb), mpp))
        return xp.ascontiguousarray(xp.rot90(rgb, augmentation.quarter_turns))

    def transform_from_level0(self, points: np.ndarray) -> np.ndarray:
        """Map [n, 2] (x, y) `points` from level-0 pixels of the source slide to µm of the augmented slide."""
        x, y = (points * self.info.mpp * self._augmentation.scale).T
        height, width = self._unrotated_shape_um
        for _ in range(self._augmentation.quarter_turns):
            x, y, height, width = y, width - x, width, height
        return np.column_stack([x, y])

    def transform_to_level0(self, points: np.ndarray) -> np.ndarray:
        """The inverse of `transform_from_level0`."""
        origin, *axes = self.transform_from_level0(np.array([[0.0, 0], [1, 0], [0, 1]]))
        return (points - origin) @ np.linalg.inv(np.array(axes) - origin)
