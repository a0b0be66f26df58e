"""The named sets of region features, and the extraction of just the features that a model uses."""

from collections.abc import Collection, Sequence

import numpy as np
from shapely import Geometry

from gpudcis.config.analysis import AnalysisSettings
from gpudcis.config.training import FeatureSet
from gpudcis.regions.extraction import extract_pixel_features
from gpudcis.regions.invasion import compute_invasion_evidence
from gpudcis.regions.network_features import NETWORK_FEATURE_NAMES, compute_network_features
from gpudcis.regions.pooling import PIXEL_FEATURE_NAMES
from gpudcis.slides.slide import Slide
from gpudcis.tissue.tissue_map import TissueMap
from gpudcis.utils.progress import FractionCallback
from gpudcis.utils.thread_pool import ThreadPool

FEATURE_NAMES = (*PIXEL_FEATURE_NAMES, *NETWORK_FEATURE_NAMES)
TEXTURE_FAMILIES = ("grey", "haralick", "lbp", "log", "gabor")


def get_feature_family(name: str) -> str:
    """Return the first component of a feature's dotted name."""
    return name.partition(".")[0]


def get_feature_set(name: str) -> FeatureSet:
    """Return the value of `training.features` that includes the feature."""
    if name in NETWORK_FEATURE_NAMES:
        return "network"
    if (family := get_feature_family(name)) in TEXTURE_FAMILIES:
        return "texture"
    return "architecture" if family == "architecture" else "additions"


def list_feature_names(feature_sets: Collection[FeatureSet]) -> tuple[str, ...]:
    """Return the names of the features in `feature_sets`."""
    return tuple(name for name in FEATURE_NAMES if get_feature_set(name) in feature_sets)


def select_features(feature_names: Sequence[str], columns: dict[str, np.ndarray], row_count: int) -> np.ndarray:
    """Return float32 [row_count, feature_names] from `columns` by name, with NaN for the names that it lacks."""
    missing = np.full(row_count, np.nan, np.float32)
    return np.column_stack([columns.get(name, missing) for name in feature_names])


def extract_region_features(
    slide: Slide,
    tissue: TissueMap,
    outlines_um: Sequence[Geometry],
    feature_names: Sequence[str],
    settings: AnalysisSettings,
    pool: ThreadPool,
    progress: FractionCallback,
) -> np.ndarray:
    """Return the float32 `feature_names`, one row per item of `outlines_um`, which must not overlap.

    The slide is read only if a feature needs its pixels.
    """
    columns: dict[str, np.ndarray] = {}
    feature_sets = set(map(get_feature_set, feature_names))
    if feature_sets - {"network"}:
        features = extract_pixel_features(
            slide, tissue, outlines_um, settings, "texture" in feature_sets, pool, progress
        )
        columns.update(zip(PIXEL_FEATURE_NAMES, features.T, strict=True))
    if "network" in feature_sets:
        features = compute_network_features(tissue, outlines_um, compute_invasion_evidence(tissue), pool.map)
        columns.update(zip(NETWORK_FEATURE_NAMES, features.T, strict=True))
    progress(1)
    return select_features(feature_names, columns, len(outlines_um))
