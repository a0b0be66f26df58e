"""The output of the tissue stage: the class of each pixel, and the slide's stain."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from gpudcis.kernels.colour import DENSITY_UNIT, GAIN_BITS, GAIN_CELL_BITS
from gpudcis.utils.geometry import Box

NETWORK_CELL_PX = 4
"""The side, in map pixels, of the cells that the network classifies."""
STAIN_CELL_PX = 64
"""The side, in tissue-map pixels, of the cells that have a colour histogram each."""
STAIN_RADIUS_CELLS = 2
TARGET_DENSITY = 160
"""The value to which the gains scale the 99th percentile of each channel's density."""
MIN_STAIN_DENSITY = 0.15


class TissueClass(IntEnum):
    """The pixel values of `TissueMap.class_map`."""

    GLASS = 0
    EPITHELIUM = 1
    STROMA = 2
    LYMPHOCYTES = 3
    NECROSIS = 4
    INK = 5
    UNREAD = 6
    OUT_OF_FOCUS = 7
    DEBRIS = 8
    CAUTERY = 9
    FOLD = 10


TISSUE_CLASSES = (TissueClass.EPITHELIUM, TissueClass.STROMA, TissueClass.LYMPHOCYTES, TissueClass.NECROSIS)
DAMAGED_CLASSES = (TissueClass.CAUTERY, TissueClass.FOLD)
"""Tissue that cannot be judged however it is scanned. Only a model with a network finds it."""
SECTION_CLASSES = (*TISSUE_CLASSES, *DAMAGED_CLASSES)
"""All visible tissue. The focus check covers it, because the network can take blurred tissue for cautery."""
EXCLUDED_CLASSES = (TissueClass.INK, TissueClass.UNREAD, TissueClass.OUT_OF_FOCUS, TissueClass.DEBRIS, *DAMAGED_CLASSES)


@dataclass(frozen=True)
class Stain:
    """The colour normalisation of one slide."""

    densities: np.ndarray
    """int32 (3, 256): the optical density of each value of each channel, relative to the slide's glass."""
    gains: np.ndarray
    """int32 (1, 1, 3): fixed-point channel gains for the whole slide."""
    sample: tuple[np.ndarray, np.ndarray] | None = None
    """The uint8 RGB pixels that the stain was measured on, and the mask of those that are not tissue."""

    @property
    def normalised_densities(self) -> np.ndarray:
        """uint8 [3, 256]: `densities` times `gains`, on the scale of `TARGET_DENSITY`."""
        scaled = (self.densities.astype(np.int64) * self.gains.reshape(3, 1) + (1 << GAIN_BITS - 1)) >> GAIN_BITS
        return np.minimum(scaled, 255).astype(np.uint8)


class MarginInk(NamedTuple):
    """A boolean `mask` of the ink on the edge of the tissue, on a grid of `cell_um` µm."""

    mask: np.ndarray
    cell_um: float


@dataclass(frozen=True)
class TissueMap:
    """The tissue of a whole slide at `mpp` µm/px. Its arrays are never modified."""

    class_map: np.ndarray
    """uint8 (height, width) `TissueClass` values."""
    mpp: float
    epithelium_um: np.ndarray
    """float32 (n, 2): the (x, y) centre of each epithelial superpixel."""
    stain: Stain
    colour_histograms: np.ndarray
    """int32 (rows, columns, 3, 256): the RGB histograms of the tissue in each stain cell."""
    probabilities: np.ndarray | None = None
    """uint8 [classes, rows, columns]: each network cell's `NetworkClass` probabilities; None without a network."""
    margin_ink: MarginInk | None = None
    soft_focus: np.ndarray | None = None
    """A mask of the focus cells that are slightly out of focus, and are analysed nevertheless."""

    def compute_areas_mm2(self) -> dict[TissueClass, float]:
        """Return the area of each class."""
        # Count in bands, since OpenCV's float32 counts are exact only up to 2**24.
        bands = np.array_split(self.class_map, self.class_map.size // 2**23 + 1)
        counts = sum(
            cv2.calcHist([band], [0], None, [len(TissueClass)], (0, len(TissueClass))).astype(int).ravel()
            for band in bands
        )
        return {tissue_class: int(np.asarray(counts)[tissue_class]) * self.mpp**2 / 1e6 for tissue_class in TissueClass}

    def compute_local_gains(self, box: Box, upsample_factor: int) -> np.ndarray:
        """Return a grid of gains for `box` read `upsample_factor` times finer, each from the stain within 1 mm."""
        top, left = (max(edge // STAIN_CELL_PX - STAIN_RADIUS_CELLS - 1, 0) for edge in box[:2])
        bottom, right = (edge // STAIN_CELL_PX + STAIN_RADIUS_CELLS + 2 for edge in box[2:])
        histograms = self.colour_histograms[top:bottom, left:right].astype(np.float32)
        histograms = ndimage.gaussian_filter(histograms, 1.3, mode="constant", radius=STAIN_RADIUS_CELLS, axes=(0, 1))
        gains = compute_gains(histograms, self.stain.densities).astype(np.float32)
        cell_size = (1 << GAIN_CELL_BITS) / upsample_factor
        y = (np.arange(box.top, box.bottom, cell_size) + cell_size / 2) / STAIN_CELL_PX - 0.5 - top
        x = (np.arange(box.left, box.right, cell_size) + cell_size / 2) / STAIN_CELL_PX - 0.5 - left
        coordinates = np.meshgrid(x.astype(np.float32), y.astype(np.float32))
        return cv2.remap(gains, *coordinates, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE).astype(np.int32)


def compute_gains(counts: np.ndarray, densities: np.ndarray) -> np.ndarray:
    """Return the int32 (..., 3) channel gains for the (..., 3, 256) pixel-value histograms `counts`."""
    cumulative = counts.cumsum(axis=-1)
    darkest = (cumulative < 0.01 * cumulative[..., -1:]).sum(axis=-1)
    strong_density = np.maximum(densities[np.arange(3), darkest], MIN_STAIN_DENSITY * DENSITY_UNIT)
    return np.rint((TARGET_DENSITY << GAIN_BITS) / strong_density).astype(np.int32)
