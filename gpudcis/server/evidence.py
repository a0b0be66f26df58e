"""The measures that a pathologist grades by, computed from the slide's pixels for any outline.

They use no stored feature, so they exist for every model's regions and for drawn lesions.
"""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cache

import cv2
import numpy as np
import shapely
from scipy import ndimage
from shapely import Geometry

from gpudcis.annotations.geometry import get_polygons
from gpudcis.kernels.colour import build_density_table, convert_to_hsd
from gpudcis.kernels.device import CPU
from gpudcis.kernels.nuclei import NUCLEUS_FEATURE_NAMES, SCORE_WEIGHT_EXPONENT, measure_nuclei
from gpudcis.kernels.smoothing import halve_resolution
from gpudcis.models.bundle import load_bundle
from gpudcis.models.network import NETWORK_STRIDE, NetworkClass, TissueNetwork
from gpudcis.report.slide_reader import LazySlideReader, get_extent_um
from gpudcis.result import DisplayClass
from gpudcis.tissue.quality.masks import erode_mask, open_mask, select_seeded_components
from gpudcis.tissue.tissue_map import Stain, compute_gains
from gpudcis.utils.geometry import Box

MIN_NUCLEUS_COUNT = 10
MIN_REFERENCE_REGIONS = 3
MIN_LUMEN_UM2 = 250
MAX_NECROSIS_WINDOW_MM2 = 16

_NETWORK_MPP, _NETWORK_HALO = 1.0, 6
_NETWORK_CELL_UM = NETWORK_STRIDE * _NETWORK_MPP
_MIN_NECROSIS_PROBABILITY = 0.4
_NUCLEUS_MPP = 0.5
_NUCLEUS_WINDOW_PX = 384
_MAX_NUCLEUS_WINDOWS = 6
_MIN_LAYOUT_MPP, _MAX_LAYOUT_SIDE_PX = 2.0, 1024
_CLEAR_RATIO, _CLEAR_DENSITY_RANGE = 0.25, (0.08, 0.25)
"""A pixel is unstained below this fraction of the region's upper-quartile optical density, within these limits."""
_MIN_NUCLEUS_SCORE = 0.62
"""Weaker detections are mostly specks and cytoplasm."""
_MIN_LUMEN_WIDTH_UM = 4


@dataclass(frozen=True)
class Evidence:
    """The measures of one outline. A field is None where there is nothing to measure."""

    nuclear_diameter_um: float | None
    nuclear_diameter_sd_um: float | None
    necrosis_percent: float | None
    """The stained area that the network calls necrosis or other luminal content, where it reaches the centre."""
    lumen_count: float | None
    lumen_percent: float | None
    lumen_diameter_um: float | None
    """The median diameter of circles with the lumens' areas."""
    lumen_roundness: float | None
    """The median ratio of a lumen's inscribed circle to that diameter: 1 for a disc, near 0 for a slit."""


class EvidenceMeter:
    """Measures outlines on the slide of `reader`, whose RGB `overview` and `tissue_map` cover it exactly.

    Necrosis is measured only with a `network`.
    """

    def __init__(
        self, reader: LazySlideReader, overview: np.ndarray, tissue_map: np.ndarray, network: TissueNetwork | None
    ) -> None:
        self._reader, self._tissue_map, self._network = reader, tissue_map, network
        sample = overview[::8, ::8]
        is_glass = cv2.resize(tissue_map, sample.shape[1::-1], interpolation=cv2.INTER_NEAREST) == DisplayClass.GLASS
        pixels = sample[is_glass] if is_glass.mean() > 0.01 else sample.reshape(-1, 3)
        self._white_point = np.maximum(np.percentile(pixels, 75 if is_glass.mean() > 0.01 else 99.5, axis=0), 200)

    def measure_outline(self, outline: Geometry) -> Evidence | None:
        """Measure `outline`, in level-0 pixels. Returns None if the slide cannot be read."""
        outline_um = shapely.transform(outline, lambda points: points * self._reader.info.mpp)
        left, top, right, bottom = outline_um.bounds
        mpp = max(_MIN_LAYOUT_MPP, (right - left) / _MAX_LAYOUT_SIDE_PX, (bottom - top) / _MAX_LAYOUT_SIDE_PX)
        box = Box(int(top / mpp) - 2, int(left / mpp) - 2, int(bottom / mpp) + 3, int(right / mpp) + 3)
        rgb = self._reader.read_region(mpp, box.top, box.left, *box.shape)
        if rgb is None:
            return None
        # Holes are filled, since a hole in a duct's outline is its lumen.
        inside, classes = _rasterize_outline(outline_um, box, mpp), self._read_classes(box, mpp)
        density = cv2.GaussianBlur(self._compute_density(rgb), (0, 0), 1.5 / mpp)
        is_clear = density < np.clip(np.percentile(density[inside], 75) * _CLEAR_RATIO, *_CLEAR_DENSITY_RANGE)
        epithelium = inside & (classes == DisplayClass.EPITHELIUM) & ~is_clear
        nuclei = self._measure_nuclei(outline_um, (np.argwhere(epithelium) + box[:2]) * mpp)
        return Evidence(*nuclei, self._measure_necrosis(outline_um), *_measure_lumens(inside, is_clear, mpp))

    def _measure_necrosis(self, outline_um: Geometry) -> float | None:
        """Return the percentage of `outline_um` that is necrosis and connected to its centre."""
        left, top, right, bottom = (int(edge / _NETWORK_CELL_UM) for edge in outline_um.bounds)
        cells = Box(top - _NETWORK_HALO, left - _NETWORK_HALO, bottom + _NETWORK_HALO, right + _NETWORK_HALO)
        if self._network is None or math.prod(cells.shape) * _NETWORK_CELL_UM**2 > MAX_NECROSIS_WINDOW_MM2 * 1e6:
            return None
        box = Box(*(edge * NETWORK_STRIDE for edge in cells))
        rgb = self._reader.read_region(_NETWORK_MPP, box.top, box.left, *box.shape)
        if rgb is None:
            return None
        stain = self._measure_stain(rgb[::4, ::4].reshape(-1, 3))
        probabilities = self._network.predict_probabilities(CPU, rgb, stain.normalised_densities)
        # At a quarter of a cell, so that the outline and the stained pixels bound the result.
        fine_box = Box(*(edge * 4 for edge in cells))
        inside = _rasterize_outline(outline_um, fine_box, _NETWORK_CELL_UM / 4)
        is_necrosis = (
            cv2.resize(probabilities[NetworkClass.NECROSIS], fine_box.shape[::-1]) > 255 * _MIN_NECROSIS_PROBABILITY
        )
        necrosis = select_seeded_components(is_necrosis & inside, _find_center(inside))
        necrosis &= (
            self._compute_density(cv2.resize(rgb, fine_box.shape[::-1], interpolation=cv2.INTER_AREA))
            > _CLEAR_DENSITY_RANGE[0]
        )
        return 100 * float(necrosis.sum() / max(inside.sum(), 1))

    def _compute_density(self, rgb: np.ndarray) -> np.ndarray:
        return np.log(self._white_point / np.maximum(rgb, 1)).mean(axis=-1)

    def _measure_stain(self, pixels: np.ndarray) -> Stain:
        """Return the colour normalisation for the stained ones among the (n, 3) `pixels`."""
        stained = pixels[self._compute_density(pixels) > _CLEAR_DENSITY_RANGE[0]]
        histograms = np.array([np.bincount(channel, minlength=256) for channel in stained.T])
        densities = build_density_table(self._white_point)
        return Stain(densities, compute_gains(histograms[None, None], densities))

    def _read_classes(self, box: Box, mpp: float) -> np.ndarray:
        """Return the tissue map on `box` of the grid of `mpp` µm pixels."""
        shape = np.array(self._tissue_map.shape)
        scale_y, scale_x = mpp * shape / get_extent_um(self._reader.info)[::-1]
        rows = ((np.arange(box.top, box.bottom) + 0.5) * scale_y).astype(int).clip(0, shape[0] - 1)
        columns = ((np.arange(box.left, box.right) + 0.5) * scale_x).astype(int).clip(0, shape[1] - 1)
        return self._tissue_map[np.ix_(rows, columns)]

    def _measure_nuclei(self, outline_um: Geometry, epithelium_um: np.ndarray) -> tuple[float | None, float | None]:
        """Return the mean and standard deviation of nuclear diameter, from windows over the (y, x) `epithelium_um`."""
        if not len(epithelium_um):
            return None, None
        origin = (epithelium_um.min(axis=0) / _NUCLEUS_MPP).astype(int) - 16
        cells, sizes = np.unique(
            (epithelium_um / _NUCLEUS_MPP - origin) // _NUCLEUS_WINDOW_PX, axis=0, return_counts=True
        )
        corners = (
            origin + cells[np.argsort(-sizes, kind="stable")[:_MAX_NUCLEUS_WINDOWS]].astype(int) * _NUCLEUS_WINDOW_PX
        )
        boxes = [Box(top, left, top + _NUCLEUS_WINDOW_PX, left + _NUCLEUS_WINDOW_PX) for top, left in corners.tolist()]
        features = np.concatenate([self._find_nuclei(outline_um, box) for box in boxes])
        features = features[features[:, NUCLEUS_FEATURE_NAMES.index("score")] >= _MIN_NUCLEUS_SCORE]
        if len(features) < MIN_NUCLEUS_COUNT:
            return None, None
        radii, scores = (features[:, NUCLEUS_FEATURE_NAMES.index(name)].astype(float) for name in ("radius", "score"))
        diameters_um, weights = 2 * radii * 2 * _NUCLEUS_MPP, scores**SCORE_WEIGHT_EXPONENT
        mean_um = np.average(diameters_um, weights=weights)
        return float(mean_um), math.sqrt(np.average((diameters_um - mean_um) ** 2, weights=weights))

    def _find_nuclei(self, outline_um: Geometry, box: Box) -> np.ndarray:
        """Return the `NUCLEUS_FEATURE_NAMES` of the epithelial nuclei in `box`, with lengths in half-size pixels."""
        rgb = self._reader.read_region(_NUCLEUS_MPP, box.top, box.left, *box.shape)
        epithelium = self._read_classes(box, _NUCLEUS_MPP) == DisplayClass.EPITHELIUM
        mask = epithelium & _rasterize_outline(outline_um, box, _NUCLEUS_MPP)
        if rgb is None or not mask.any():
            return np.empty((0, len(NUCLEUS_FEATURE_NAMES)))
        stain = self._measure_stain(rgb[mask])
        hsd = convert_to_hsd(CPU, np.ascontiguousarray(rgb), stain.densities, stain.gains)
        return measure_nuclei(CPU, hsd, halve_resolution(CPU, hsd), mask[::2, ::2].astype(np.int32) - 1)[2]


@cache
def load_bundled_network() -> TissueNetwork | None:
    """Return the bundled model's tissue network, which measures necrosis whatever model made a result."""
    return load_bundle(None).load_tissue_model().network


def compute_median_evidence(samples: Sequence[Evidence]) -> Evidence | None:
    """Return each field's median over the `samples` that have it; None with under `MIN_REFERENCE_REGIONS` samples."""
    if len(samples) < MIN_REFERENCE_REGIONS:
        return None
    columns = ([value for value in column if value is not None] for column in zip(*map(astuple, samples), strict=True))
    return Evidence(*(float(np.median(column)) if column else None for column in columns))


def _rasterize_outline(outline_um: Geometry, box: Box, mpp: float) -> np.ndarray:
    """Return a mask over `box` of the area inside the outer rings of `outline_um`."""
    mask = np.zeros(box.shape, np.uint8)
    for polygon in get_polygons(outline_um):
        points = shapely.get_coordinates(polygon.exterior) / mpp - (box.left + 0.5, box.top + 0.5)
        cv2.fillPoly(mask, [points.round().astype(np.int32)], 1)
    return mask.view(bool)


def _find_lumens(inside: np.ndarray, is_clear: np.ndarray, mpp: float) -> np.ndarray:
    """Return the unstained spaces with what they enclose, without those that lie mostly outside the outline."""
    spaces = open_mask(is_clear, _MIN_LUMEN_WIDTH_UM / 2 / mpp)
    label_count, labels = cv2.connectedComponents(spaces.view(np.uint8), connectivity=4)
    inner_sizes, sizes = (np.bincount(labels[mask], minlength=label_count) for mask in (erode_mask(inside, 1), spaces))
    # The lumen of a duct that is torn, or cut by the edge of the slide, continues outside but reaches the centre.
    is_lumen = (inner_sizes > sizes / 2) | (np.bincount(labels[_find_center(inside)], minlength=label_count) > 0)
    return ndimage.binary_fill_holes(is_lumen.take(labels.astype(int)) & spaces & inside)


def _find_center(inside: np.ndarray) -> np.ndarray:
    depth = cv2.distanceTransform(inside.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_5)
    return depth >= depth.max() / 2


def _measure_lumens(
    inside: np.ndarray, is_clear: np.ndarray, mpp: float
) -> tuple[int, float, float | None, float | None]:
    """Return the count, area percentage, median diameter and median roundness of the enclosed unstained spaces."""
    spaces = _find_lumens(inside, is_clear, mpp)
    label_count, labels = cv2.connectedComponents(spaces.view(np.uint8), connectivity=4)
    areas_um2 = np.bincount(labels[spaces], minlength=label_count) * mpp**2
    depth_um = cv2.distanceTransform(spaces.view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE) * mpp
    radii_um = np.zeros(label_count)
    np.maximum.at(radii_um, labels[spaces], depth_um[spaces])
    is_lumen = areas_um2 >= MIN_LUMEN_UM2
    if not is_lumen.any():
        return 0, 0.0, None, None
    diameters_um = 2 * np.sqrt(areas_um2[is_lumen] / np.pi)
    roundness = np.minimum(2 * radii_um[is_lumen] / diameters_um, 1)
    percent = 100 * areas_um2[is_lumen].sum() / (inside.sum() * mpp**2)
    return int(is_lumen.sum()), float(percent), float(np.median(diameters_um)), float(np.median(roundness))
