"""Training the tissue model: labelled superpixels from masks and outlines, then one random forest for each scale."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from gpudcis.annotations import read_mask, read_outlines
from gpudcis.annotations.masks import EPITHELIUM, OTHER
from gpudcis.config import Settings
from gpudcis.errors import InputError
from gpudcis.kernels.device import CPU, Device
from gpudcis.kernels.statistics import compute_histograms
from gpudcis.manifest import ManifestEntry
from gpudcis.models.classifiers import TissueModel
from gpudcis.models.trees import TreeEnsemble
from gpudcis.slides.info import SlideInfo
from gpudcis.tissue.features import FINE_FEATURE_NAMES, MIDDLE_FEATURE_NAMES
from gpudcis.tissue.overview import read_overview
from gpudcis.tissue.stain import measure_stain
from gpudcis.tissue.superpixels import SuperpixelExtractor, SuperpixelLayer
from gpudcis.tissue.tissue_map import TISSUE_CLASSES, TissueClass
from gpudcis.training.augmentation import AugmentedSlide
from gpudcis.training.cache import Arrays
from gpudcis.training.estimators import fit_forest
from gpudcis.training.sampling import Sampler, SlideSample
from gpudcis.utils.geometry import Box, upsample_nearest
from gpudcis.utils.thread_pool import ThreadPool

MAX_BLOCK_SAMPLES_PER_CLASS = 150
MIN_LABELED_FRACTION, MIN_PURITY = 0.6, 0.6
"""A superpixel is a sample if this fraction of it is labelled, and this fraction of that has one class."""
FOREST_TREE_COUNT = 100
MIN_RESAMPLING_WEIGHT = 0.1
"""The weight of a sample that the pilot forest classifies perfectly; its error is added to this."""
MAX_SAMPLE_COUNT = 120_000
MIN_CLASS_SAMPLE_COUNT = 20
MIN_CLASS_FRACTION = 0.06
"""A rarer class is oversampled to about this fraction."""
_UNLABELED = 0
# Later entries take precedence where outlines overlap.
_TISSUE_CLASS_BY_OUTLINE_CLASS = {
    "stroma": TissueClass.STROMA,
    "fat": TissueClass.STROMA,
    "blood": TissueClass.STROMA,
    "vessel": TissueClass.STROMA,
    "epithelium": TissueClass.EPITHELIUM,
    "lymphocytes": TissueClass.LYMPHOCYTES,
    "necrosis": TissueClass.NECROSIS,
    "calcification": TissueClass.NECROSIS,
    "ignore": _UNLABELED,
}


class _GroundTruth(NamedTuple):
    mask: np.ndarray | None
    outlines: list[tuple[int, shapely.Geometry]]
    level0_size: tuple[int, int]

    def rasterize_box(self, slide: AugmentedSlide, box: Box, mpp: float) -> np.ndarray:
        """Return the uint8 `TissueClass` of each pixel of `box`, on the grid of `mpp` µm pixels of `slide`."""
        y, x = (np.mgrid[box.top : box.bottom, box.left : box.right].reshape(2, -1) + 0.5) * mpp
        points = slide.transform_to_level0(np.column_stack([x, y]))
        labels = np.zeros(len(points), np.uint8)
        if self.mask is not None:
            mask_size = np.array(self.mask.shape[::-1])
            columns, rows = np.clip(points * mask_size / self.level0_size, 0, mask_size - 1).astype(int).T
            values = self.mask[rows, columns]
            labels[values == EPITHELIUM], labels[values == OTHER] = TissueClass.EPITHELIUM, TissueClass.STROMA
        for tissue_class, geometry in self.outlines:
            labels[shapely.contains_xy(geometry, points)] = tissue_class
        return labels.reshape(box.shape)


def extract_tissue_samples(settings: Settings, entry: ManifestEntry, slide: AugmentedSlide) -> Arrays:
    """Return `SCALE_features` [n, F], `SCALE_labels` and `SCALE_weights` for the scales `middle` and `fine`.

    The weights compensate for the subsampling of frequent classes.
    """
    truth, pool, analysis = _read_ground_truth(settings, entry, slide.info), ThreadPool(), settings.analysis
    overview = read_overview(slide, analysis.map_mpp, pool)
    extractor = SuperpixelExtractor(overview.slide, measure_stain(overview.slide, overview, analysis, pool), analysis)
    device, rng = slide.device, np.random.default_rng(settings.training.seed)
    samples_by_scale = {
        scale: [(np.empty((0, len(names)), np.float32), np.empty(0, np.uint8), np.empty(0))]
        for scale, names in (("middle", MIDDLE_FEATURE_NAMES), ("fine", FINE_FEATURE_NAMES))
    }
    for core in extractor.plan_blocks(overview):
        has_labels = truth.rasterize_box(slide, core, analysis.map_mpp).any()
        if not has_labels or not (block := extractor.read_tissue_block(core)):
            continue
        class_map = np.zeros(block.box.shape, np.uint8)
        class_map[block.core.get_slices_within(block.box)] = truth.rasterize_box(slide, block.core, analysis.map_mpp)
        planes = extractor.compute_planes(block.rgb)
        if middle := extractor.extract_middle_layer(block, planes):
            samples_by_scale["middle"].append(_sample_superpixels(device, middle, class_map, rng))
            all_indices = device.xp.arange(len(middle.selected_labels))
            if fine := extractor.extract_fine_layer(block, planes, middle, all_indices):
                samples_by_scale["fine"].append(_sample_superpixels(device, fine, class_map, rng))
    return {
        f"{scale}_{name}": np.concatenate(parts)
        for scale, blocks in samples_by_scale.items()
        for name, parts in zip(("features", "labels", "weights"), zip(*blocks, strict=True), strict=True)
    }


def _read_ground_truth(settings: Settings, entry: ManifestEntry, info: SlideInfo) -> _GroundTruth:
    outlines = read_outlines(entry.annotations, info, settings.labels) if entry.annotations else {}
    unions = [
        (tissue_class, shapely.union_all(outlines[name]))
        for name, tissue_class in _TISSUE_CLASS_BY_OUTLINE_CLASS.items()
        if outlines.get(name)
    ]
    shapely.prepare([geometry for _, geometry in unions])
    return _GroundTruth(read_mask(entry.mask, info) if entry.mask else None, unions, (info.width, info.height))


def _sample_superpixels(
    device: Device, layer: SuperpixelLayer, class_map: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the features, labels and weights of at most `MAX_BLOCK_SAMPLES_PER_CLASS` superpixels of each class."""
    image = upsample_nearest(device.xp.asarray(class_map), len(layer.superpixels.labels) // len(class_map))
    histograms = compute_histograms(
        device, layer.superpixels, layer.selected_labels, image[None], len(TISSUE_CLASSES) + 1
    )
    fractions = device.to_host(histograms)[:, 0, 1:]
    labeled_fractions = fractions.sum(axis=1)
    is_usable = (labeled_fractions >= MIN_LABELED_FRACTION) & (fractions.max(axis=1) >= MIN_PURITY * labeled_fractions)
    labels = np.where(is_usable, fractions.argmax(axis=1) + 1, _UNLABELED).astype(np.uint8)
    indices = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:MAX_BLOCK_SAMPLES_PER_CLASS] for label in TISSUE_CLASSES]
    )
    weights = np.maximum(np.bincount(labels) / MAX_BLOCK_SAMPLES_PER_CLASS, 1)[labels[indices]]
    return device.to_host(layer.features[device.xp.asarray(indices)]), labels[indices], weights


def fit_tissue(sampler: Sampler, samples: Sequence[SlideSample]) -> TissueModel:
    """Fit both forests to the classes that have `MIN_CLASS_SAMPLE_COUNT` samples at both scales.

    Raises `InputError` if epithelium or stroma has fewer.
    """
    seed = sampler.settings.training.seed
    rng, scales = np.random.default_rng(seed), ("middle", "fine")
    scale_labels = [np.concatenate([sample.arrays[f"{scale}_labels"] for sample in samples]) for scale in scales]
    counts = {label: min((labels == label).sum() for labels in scale_labels) for label in TISSUE_CLASSES}
    classes = [label for label, count in counts.items() if count >= MIN_CLASS_SAMPLE_COUNT]
    for label in (TissueClass.EPITHELIUM, TissueClass.STROMA):
        if label not in classes:
            raise InputError(
                f"the masks and annotations mark too little {label.name.lower()}: {counts[label]} superpixels "
                f"(minimum {MIN_CLASS_SAMPLE_COUNT}); label more of it"
            )

    def fit_scale(scale: str) -> TreeEnsemble:
        """Fit a small pilot forest, then fit the final one to a resample that favours the pilot's errors."""
        sampler.report_progress("forests", scales.index(scale) / len(scales))
        features, labels = _resample_superpixels(samples, scale, classes, rng)
        targets = np.searchsorted(classes, labels)
        pilot = fit_forest(sampler.device, features, targets, seed, sampler.thread_count, FOREST_TREE_COUNT // 6)
        weights = MIN_RESAMPLING_WEIGHT + np.abs(pilot.predict_probabilities(CPU, features)[:, 0] - (targets == 0))
        indices = rng.choice(len(features), len(features), p=weights.astype(float) / weights.sum(dtype=float))
        indices[: len(classes)] = np.unique(targets, return_index=True)[1]
        return fit_forest(
            sampler.device, features[indices], targets[indices], seed, sampler.thread_count, FOREST_TREE_COUNT
        )

    middle, fine = map(fit_scale, scales)
    sampler.report_progress("forests", 1)
    return TissueModel(tuple(label.name.lower() for label in classes), middle, fine)


def _resample_superpixels(
    samples: Sequence[SlideSample], scale: str, classes: list[TissueClass], rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Draw features and labels in the tissue's class proportions; a slide counts by the square root of its area."""
    labels = np.concatenate([sample.arrays[f"{scale}_labels"] for sample in samples])
    slide_weights = [sample.arrays[f"{scale}_weights"] for sample in samples]
    weights = np.concatenate([array / np.sqrt(max(array.sum(), 1)) for array in slide_weights]) * np.isin(
        labels, classes
    )
    class_fractions = np.bincount(labels, weights)[labels] / weights.sum()
    weights *= np.maximum(MIN_CLASS_FRACTION / np.maximum(class_fractions, 1e-9), 1)
    indices = rng.choice(len(labels), min(MAX_SAMPLE_COUNT, len(labels)), p=weights / weights.sum())
    indices = np.sort([*indices, *((labels == label).argmax() for label in classes)])
    offsets = np.cumsum([0, *map(len, slide_weights)])
    slide_indices = np.split(indices, np.searchsorted(indices, offsets[1:-1]))
    features = [
        sample.arrays[f"{scale}_features"][selection - offset]
        for sample, selection, offset in zip(samples, slide_indices, offsets, strict=False)
    ]
    return np.concatenate(features), labels[indices]
