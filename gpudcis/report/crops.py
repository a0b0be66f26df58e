"""The images of a result's leading regions."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import cv2
import numpy as np
import shapely

from gpudcis.report.images import CROP_FILE, encode_jpeg
from gpudcis.report.outlines import RankedRegions
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.result import DisplayClass

_MAX_SIDE_PX = 1280
_DETAIL_SIDE_UM = 240
_MIN_SIDE_UM = 200
_CONTEXT_FACTOR = 1.25
_MIN_RESOLUTION_GAIN = 1.1


@dataclass(frozen=True)
class CropWindow:
    """A square on the slide's grid of `mpp` µm pixels."""

    mpp: float
    x: int
    y: int
    side: int

    @property
    def box_um(self) -> list[float]:
        """Left, top, width and height."""
        return [round(value * self.mpp, 2) for value in (self.x, self.y, self.side, self.side)]

    @property
    def scale_bar_um(self) -> float:
        """The longest round length within a third of the side."""
        max_length_um = self.side * self.mpp / 3
        power = 10 ** math.floor(math.log10(max_length_um))
        return max(step * power for step in (1, 2, 5) if step * power <= max_length_um)


@dataclass(frozen=True)
class Crop:
    """The image of one region."""

    window: CropWindow
    jpeg: bytes | None
    """None where the overview is shown instead."""
    is_sharp: bool
    """False where the overview is too coarse and the slide could not be read again."""
    detail: "Crop | None" = None
    """Part of a region that is too large to show whole at full resolution."""


@dataclass(frozen=True)
class CropWriter:
    """Writes crops to `directory`. Safe across threads."""

    directory: Path
    reader: LazySlideReader
    regions: RankedRegions
    tissue: np.ndarray
    """The map of `DisplayClass` values."""
    overview_mpp: float
    """A crop is written only if it is sharper than this."""
    stored_jpegs: Mapping[str, bytes]
    """Crops by file name, which are not read again."""

    def write_crop(self, index: int) -> Crop:
        """Write the crop of the region at `index` and, if that is not at full resolution, a detail that is."""
        bounds_um = self.regions.bounds_um[index].reshape(2, 2)
        side_um = max(_MIN_SIDE_UM, _CONTEXT_FACTOR * np.ptp(bounds_um, axis=0).max())
        crop = self._write_window(str(index + 1), bounds_um.mean(axis=0), side_um)
        if crop.window.mpp <= self.reader.select_mpp(_DETAIL_SIDE_UM, _MAX_SIDE_PX):
            return crop
        detail = self._write_window(f"{index + 1}-detail", self._find_densest_point_um(index), _DETAIL_SIDE_UM)
        return replace(crop, detail=detail if detail.jpeg else None)

    def _write_window(self, name: str, center_um: np.ndarray, side_um: float) -> Crop:
        window, path = self._fit_window(center_um, side_um), self.directory / CROP_FILE.format(name)
        needs_slide = self.overview_mpp > window.mpp * _MIN_RESOLUTION_GAIN
        jpeg = self.stored_jpegs.get(path.name)
        if needs_slide and not jpeg:
            pixels = self.reader.read_region(window.mpp, window.y, window.x, window.side, window.side)
            jpeg = None if pixels is None else encode_jpeg(pixels)
        if jpeg:
            path.write_bytes(jpeg)
        return Crop(window, jpeg, is_sharp=bool(jpeg) or not needs_slide)

    def _fit_window(self, center_um: np.ndarray, side_um: float) -> CropWindow:
        """Return a window around `center_um`, shifted inside the slide where it fits."""
        extent_um = get_extent_um(self.reader.info)
        side_um = min(side_um, extent_um.max())
        mpp, max_origin = self.reader.select_mpp(side_um, _MAX_SIDE_PX), extent_um - side_um
        origin = np.minimum(np.maximum(center_um - side_um / 2, 0), max_origin)
        x, y = np.where(max_origin > 0, origin, max_origin / 2) / mpp
        return CropWindow(mpp, math.floor(x), math.floor(y), math.ceil(side_um / mpp))

    def _find_densest_point_um(self, index: int) -> np.ndarray:
        """Return the (x, y) around which a detail holds the most of the region's epithelium."""
        bounds_um = self.regions.bounds_um[index].reshape(2, 2)
        step_um = max(_DETAIL_SIDE_UM / 9, np.ptp(bounds_um, axis=0).max() / 100)
        points_um = np.stack(np.meshgrid(*(np.arange(low, high + step_um, step_um) for low, high in bounds_um.T)), -1)
        map_size = np.array(self.tissue.shape[::-1])
        cells = (points_um * map_size / get_extent_um(self.reader.info)).astype(int).clip(0, map_size - 1)
        is_inside = shapely.contains_xy(self.regions.outlines[index], (points_um / self.regions.mpp).reshape(-1, 2))
        is_epithelium = self.tissue[cells[..., 1], cells[..., 0]] == DisplayClass.EPITHELIUM
        weights = is_inside.reshape(is_epithelium.shape) * (is_epithelium + 0.01)
        density = cv2.GaussianBlur(weights, (0, 0), _DETAIL_SIDE_UM / step_um / 3, borderType=cv2.BORDER_CONSTANT)
        return points_um.reshape(-1, 2)[density.argmax()]
