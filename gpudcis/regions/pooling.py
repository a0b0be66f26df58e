"""Pooling of a region's superpixel and nucleus measurements into one feature row."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gpudcis.kernels.circles import RADII_PX
from gpudcis.kernels.nuclei import NUCLEUS_FEATURE_NAMES, SCORE_WEIGHT_EXPONENT
from gpudcis.regions.architecture import (
    ARCHITECTURE_NAMES,
    SURROUNDINGS_UM,
    RegionRaster,
    compute_architecture_features,
    compute_depth_um,
)
from gpudcis.regions.rasterization import RasterOutline
from gpudcis.regions.texture import TEXTURE_NAMES
from gpudcis.tissue.tissue_map import TissueClass, TissueMap
from gpudcis.utils.geometry import add_halo, get_slices

MAX_RASTER_PIXELS = 1_000_000
"""A larger region's architecture is measured on a coarser grid."""
RIM_UM = 14
"""The depth of the layer that holds a duct's myoepithelial cells."""
_TEXTURE_PERCENTILES, _NUCLEUS_PERCENTILES = (5, 95), (15, 50, 85)
_RIM_CONTRAST_NAMES = ("radius", "elongation", "darkness", "spacing", "alignment")


def _build_pooled_names(names: tuple[str, ...], percentiles: tuple[int, ...]) -> list[str]:
    return [
        f"{name}.{pool}"
        for pool in ("mean", "std", *(f"p{percentile}" for percentile in percentiles))
        for name in names
    ]


PIXEL_FEATURE_NAMES = (
    *_build_pooled_names(TEXTURE_NAMES, _TEXTURE_PERCENTILES),
    *ARCHITECTURE_NAMES,
    *(f"nuclei.{name}" for name in _build_pooled_names(NUCLEUS_FEATURE_NAMES, _NUCLEUS_PERCENTILES)),
    *(f"rim.{name}_against_core" for name in _RIM_CONTRAST_NAMES),
    "rim.core_share",
    "nuclei.density",
    *(f"nuclei.share_of_radius{size}" for size in range(len(RADII_PX))),
)


class RegionMeasurements(NamedTuple):
    """One region's measurements in one block: a `texture` row per superpixel, and a `nuclei` row per nucleus."""

    texture: np.ndarray
    nuclei: np.ndarray
    nucleus_positions: np.ndarray
    """(y, x) in tissue-map pixels."""


def pool_region(
    outline: RasterOutline, rows: list[RegionMeasurements], tissue: TissueMap, stain_map: np.ndarray
) -> np.ndarray:
    """Return the float32 `PIXEL_FEATURE_NAMES` of one region; NaN for texture or nuclei if it has no such rows."""
    textures, nuclei, positions = (np.concatenate(part) for part in zip(*rows, strict=True))
    box = add_halo(outline.box, math.ceil(SURROUNDINGS_UM / tissue.mpp), tissue.class_map.shape)
    step = math.ceil(math.sqrt(math.prod(box.shape) / MAX_RASTER_PIXELS))
    class_map, stain_map = (
        np.ascontiguousarray(image[get_slices(box)][::step, ::step]) for image in (tissue.class_map, stain_map)
    )
    mask = np.zeros(class_map.shape, np.uint8)
    outline.rasterize_into(mask, box, 1, step)
    if not mask.any():
        return np.full(len(PIXEL_FEATURE_NAMES), np.nan, np.float32)
    raster = RegionRaster(
        mask.view(bool), compute_depth_um(mask, tissue.mpp * step), stain_map, class_map, tissue.mpp * step
    )
    y, x = ((positions - box[:2]) // step).T
    epithelium_um2 = max((class_map[raster.mask] == TissueClass.EPITHELIUM).sum(), 1) * raster.mpp**2
    weights = nuclei[:, NUCLEUS_FEATURE_NAMES.index("score")].astype(np.float64) ** SCORE_WEIGHT_EXPONENT
    sizes = np.searchsorted(RADII_PX, nuclei[:, NUCLEUS_FEATURE_NAMES.index("circle_radius")] - 0.01)
    covered = np.bincount(sizes, weights, len(RADII_PX)) * np.square(RADII_PX)
    parts: list[ArrayLike] = [
        _pool_rows(textures, _TEXTURE_PERCENTILES),
        compute_architecture_features(raster),
        _pool_weighted_rows(nuclei, weights, _NUCLEUS_PERCENTILES),
        _compare_rim_with_core(nuclei, weights, raster.depth_um[y, x] <= RIM_UM),
        [len(nuclei) * outline.sample_stride / epithelium_um2 * 1000],
        np.sqrt(covered / max(covered.sum(), 1e-9)),
    ]
    return np.concatenate(parts, dtype=np.float32)


def _pool_rows(rows: np.ndarray, percentiles: tuple[int, ...]) -> np.ndarray:
    if not len(rows):
        return np.full(rows.shape[1] * (2 + len(percentiles)), np.nan)
    ordered = np.sort(np.ascontiguousarray(rows.T)).astype(np.float64)
    fraction, below = np.modf(np.array(percentiles) / 100 * (len(rows) - 1))
    low, high = ordered[:, below.astype(int)], ordered[:, np.minimum(below.astype(int) + 1, len(rows) - 1)]
    return np.concatenate([ordered.mean(axis=1), ordered.std(axis=1), *(low + fraction * (high - low)).T])


def _pool_weighted_rows(rows: np.ndarray, weights: np.ndarray, percentiles: tuple[int, ...]) -> np.ndarray:
    if not len(rows):
        return _pool_rows(rows, percentiles)
    columns, weights = rows.T.astype(np.float64), weights / weights.sum()
    mean, order = columns @ weights, np.argsort(np.ascontiguousarray(rows.T), axis=1)
    # Each percentile is the mean over a band of a tenth, so that one nucleus more or less moves it little.
    below, ordered = np.cumsum(weights[order], axis=1), np.take_along_axis(columns, order, axis=1)
    bands = (np.diff(np.clip(below * 10 - (percentile / 10 - 0.5), 0, 1), prepend=0) for percentile in percentiles)
    spread = np.sqrt((columns - mean[:, None]) ** 2 @ weights)
    return np.concatenate([mean, spread, *((band * ordered).sum(axis=1) for band in bands)])


def _compare_rim_with_core(nuclei: np.ndarray, weights: np.ndarray, on_rim: np.ndarray) -> list[float]:
    """A myoepithelial rim has smaller, darker and flatter nuclei than the cells within it."""
    if not len(nuclei):
        return [np.nan] * (len(_RIM_CONTRAST_NAMES) + 1)
    values = nuclei[:, [NUCLEUS_FEATURE_NAMES.index(name) for name in _RIM_CONTRAST_NAMES]].astype(np.float64)
    # Each side gets three pseudo-observations at the overall mean, for regions that are all rim.
    weights = weights / weights.mean()
    prior = 3 * weights @ values / len(values)
    rim, core = (((weights * side) @ values + prior) / (weights @ side + 3) for side in (on_rim, ~on_rim))
    return [*np.log((rim + 1e-3) / (core + 1e-3)), 1 - on_rim.mean()]
