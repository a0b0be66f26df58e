"""A result's regions as arrays: rounded as they are stored, classified, measured and ordered."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import shapely
from shapely import GeometryType

from gpudcis.result import Result

_COORDINATE_DECIMALS = 2  # QuPath's precision
_DIRECTION_COUNT = 64  # underestimates a greatest width by at most 0.03%


class RankedRegions:
    """The regions of a result, indexed by rank - 1; empty unless its status is `ok`.

    Every file is derived from the rounded outlines, so loading a result and writing it again changes nothing.
    """

    def __init__(self, result: Result) -> None:
        regions = result.regions if result.status == "ok" else []
        exact_outlines = np.array([region.outline for region in regions], dtype=object)
        self.outlines = shapely.transform(exact_outlines, lambda points: points.round(_COORDINATE_DECIMALS))
        self.regions = [
            replace(region, outline=rounded) for region, rounded in zip(regions, self.outlines, strict=True)
        ]
        self.class_names = [result.classify(region) for region in regions]
        self.mpp = np.array(result.slide.mpp if result.slide else (1.0, 1.0))
        self.is_dcis = np.array([name == "DCIS" for name in self.class_names], bool)
        # As in `Result.invasive_flagged`, a region classified as DCIS can also be invasive.
        invasive_threshold = np.inf if result.invasive_threshold is None else result.invasive_threshold
        self.is_invasive = np.array([region.invasive_score >= invasive_threshold for region in regions], bool)
        self.is_unusual = np.array([region.unusual for region in regions], bool)
        self.bounds_um = shapely.bounds(self.outlines).reshape(-1, 4) * np.tile(self.mpp, 2)
        self._minima_mm, self._maxima_mm = _project_outlines(self.outlines, self.mpp / 1000)
        self.extents_mm = (self._maxima_mm - self._minima_mm).max(axis=0).round(4)

    def __len__(self) -> int:
        return len(self.regions)

    def compute_joint_extent_mm(self, mask: np.ndarray) -> float:
        """Return the greatest distance between two points of the regions selected by the boolean `mask`."""
        if not mask.any():
            return 0.0
        return round(float((self._maxima_mm[:, mask].max(axis=1) - self._minima_mm[:, mask].min(axis=1)).max()), 4)

    def interleave_ranks(self) -> list[int]:
        """Return region indices that alternate between the DCIS ranking and that of the invasive regions.

        The order does not depend on the DCIS threshold, so stored crops stay valid for any other threshold.
        """
        positions = 2 * np.arange(len(self))
        invasive = sorted(np.flatnonzero(self.is_invasive), key=lambda index: -self.regions[index].invasive_score)
        positions[invasive] = np.minimum(positions[invasive], 2 * np.arange(len(invasive)) + 1)
        return np.argsort(positions).tolist()

    def sort_flagged_first(self) -> list[int]:
        """Return the indices of `interleave_ranks`, with the flagged regions first and the unusual ones next."""
        groups = np.where(self.is_dcis | self.is_invasive, 0, np.where(self.is_unusual, 1, 2)).tolist()
        return sorted(self.interleave_ranks(), key=groups.__getitem__)

    def get_rings_um(self, indices: list[int] | slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the rings of the regions at `indices` as closed lines in µm, and each one's position in `indices`."""
        boundaries = self._boundaries_um[indices]
        # Most outlines have one ring, and `get_parts` would copy each of those while holding the GIL.
        ring_counts = shapely.get_num_geometries(boundaries)
        rings, has_several = (
            np.repeat(boundaries, ring_counts),
            shapely.get_type_id(boundaries) > GeometryType.LINEARRING,
        )
        rings[np.repeat(has_several, ring_counts)] = shapely.get_parts(boundaries[has_several])
        return rings, np.repeat(np.arange(len(boundaries)), ring_counts)

    @cached_property
    def _boundaries_um(self) -> np.ndarray:
        return shapely.transform(shapely.boundary(self.outlines), lambda points: points * self.mpp)


def _project_outlines(outlines: np.ndarray, scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each outline along each direction, as two (direction, outline) arrays."""
    points, outline_indices = shapely.get_coordinates(shapely.convex_hull(outlines), return_index=True)
    x, y = (points * scale).T.copy()
    starts = np.searchsorted(outline_indices, np.arange(len(outlines)))
    minima, maxima = np.empty((2, _DIRECTION_COUNT, len(outlines)))
    for row, angle in enumerate(np.linspace(0, np.pi, _DIRECTION_COUNT, endpoint=False)):
        projection = x * np.cos(angle) + y * np.sin(angle)
        minima[row], maxima[row] = np.minimum.reduceat(projection, starts), np.maximum.reduceat(projection, starts)
    return minima, maxima
